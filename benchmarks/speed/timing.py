"""Interleaved timing: contenders take turns in one process, so drift in the machine cancels in the ratios."""

import statistics
import time
from typing import NamedTuple

import numpy as np
import pytorch_lightning as pl
import torch
from greenlet import getcurrent, greenlet

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def now():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class Ratio(NamedTuple):
    middle: float
    low: float
    high: float


class Row(NamedTuple):
    """Ours ÷ the other, in time unless the row says otherwise. `target` is the most that it should be."""

    what: str
    input: str
    against: str
    ratio: Ratio
    target: float | None = None
    note: str = ""

    def __str__(self):
        digits = 3 if self.ratio.middle < 1.3 else 2
        middle, low, high = (f"{x:.{digits}f}" for x in self.ratio)
        spread = f" ({low} to {high})" * bool(self.ratio.low != self.ratio.high)
        target = (
            f"{self.target:.3g}" + " **missed**" * bool(self.ratio.middle > self.target)
            if self.target
            else ""
        )
        return f"| {self.what} | {self.input} | {self.against} | {middle}{spread} | {target} | {self.note} |"


def interleave(contenders, rounds):
    """Seconds per call, `rounds` times each, after one warm-up. The order rotates from round to round."""
    names = list(contenders)
    seconds = {name: [] for name in names}
    for turn in range(-1, rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            start = now()
            contenders[name]()
            if turn >= 0:
                seconds[name].append(now() - start)
    return seconds


def ratio(times, baseline):
    """The median of the round-by-round ratios, with its quartiles."""
    return Ratio(*np.quantile(np.divide(times, baseline), [0.5, 0.25, 0.75]))


def took(times):
    seconds = statistics.median(times)
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1e3 * seconds:.3g} ms"


def versus(what, input, ours, against, other, target=None, rounds=7):
    seconds = interleave({"ours": ours, "other": other}, rounds)
    return Row(what, input, against, ratio(*seconds.values()), target, took(seconds["ours"]))


class _Yield(pl.Callback):
    def on_train_batch_end(self, *_):
        getcurrent().parent.switch()


def lockstep(fits, seed):
    """Run whole fits side by side, each taking one step in turn, and give the seconds of each one's turns.

    Two fits run one after the other differ by several percent on a shared machine. Steps that are
    milliseconds apart do not. Each of `fits` takes a callback, which it puts last in its Trainer.
    """
    running = {name: greenlet(lambda fit=fit: fit(_Yield())) for name, fit in fits.items()}
    seconds, order = {name: [] for name in fits}, np.random.default_rng(seed)
    while running:
        for name in order.permutation(list(running)):
            start = now()
            running[name].switch()
            seconds[name].append(now() - start)
            if running[name].dead:
                del running[name]
    return seconds


def fit_ratio(turns, baseline):
    """Of two (rounds, turns) arrays: the median and the range of the rounds' ratios."""
    rounds = np.sum(turns, 1) / np.sum(baseline, 1)
    return Ratio(np.median(rounds), rounds.min(), rounds.max())
