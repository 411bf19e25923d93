"""Interleaved timing: contenders take turns in one process, so drift in the machine cancels in the ratios."""

import statistics
import time
from collections.abc import Callable, Mapping


def interleave(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Seconds per call, `rounds` times each, after one warm-up. The order rotates from round to round."""
    names = list(contenders)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(-1, rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            start = time.perf_counter()
            contenders[name]()
            if turn >= 0:
                seconds[name].append(time.perf_counter() - start)
    return seconds


def ratio(times: list[float], baseline: list[float]) -> str:
    """The median of the round-by-round ratios, with its quartiles."""
    low, middle, high = statistics.quantiles([a / b for a, b in zip(times, baseline, strict=True)], n=4)
    return f"{middle:.3f} ({low:.3f} to {high:.3f})"


def print_ratios(seconds: Mapping[str, list[float]], baseline: str) -> None:
    """Print a Markdown table of each contender's time against `baseline`'s."""
    print(f"| | Median time | ÷ {baseline} (quartiles) |\n|---|---|---|")
    for name, times in seconds.items():
        print(f"| {name} | {statistics.median(times) * 1e3:.4g} ms | {ratio(times, seconds[baseline])} |")
