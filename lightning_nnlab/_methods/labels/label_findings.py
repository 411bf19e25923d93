"""What `MemorizationMonitor` logs and concludes at the end of an epoch."""

import math
from collections.abc import Iterator

from torch import Tensor

from lightning_nnlab._methods.labels.tracker import NOTABLE, EpochSummary, SampleTracker
from lightning_nnlab._report.findings import Finding

_SUBJECT = "training labels"
_FEWEST = 5
_MEMORIZED, _FALL = 0.3, 0.1


def scalars(
    tracker: SampleTracker, summary: EpochSummary, fair: Tensor | None, *, injected: bool
) -> dict[str, float]:
    """The summary tags, over the samples `fair` or else all. A share of nothing is left out."""
    flagged, seen = tracker.column("flagged", fair), tracker.column("labels", fair) >= 0
    values = {name: value for name, value in summary._asdict().items() if name != "noise_rate"}
    if not math.isnan(summary.noise_rate):
        values["noise_rate"] = _share(flagged, seen)
    if injected:
        corrupted, correct = tracker.column("marks", fair), tracker.column("correct", fair)
        values["clean_accuracy"] = _share(correct, seen & ~corrupted)
        values["corrupted_accuracy"] = _share(correct, corrupted)
        values["precision"], values["recall"] = _share(corrupted, flagged), _share(flagged, corrupted)
    return {name: value for name, value in values.items() if not math.isnan(value)}


def _share(hits: Tensor, among: Tensor) -> float:
    count = int(among.count_nonzero())
    return int((hits & among).count_nonzero()) / count if count else math.nan


def findings(
    tracker: SampleTracker,
    summary: EpochSummary,
    fair: Tensor | None,
    total: int,
    peak: tuple[float, int],
    group: str,
    file: str,
) -> Iterator[tuple[str, Finding | None]]:
    """Each topic with its finding, or `None`. `peak` is the best separation so far, with its epoch.

    `total` counts the training samples, if that is known.
    """
    flagged = int(tracker.column("flagged", fair).count_nonzero())
    seen = int((tracker.column("labels", fair) >= 0).count_nonzero())
    noisy = flagged >= max(_FEWEST, NOTABLE * seen)

    def finding(kind: str, holds: bool, evidence: str, remedy: str) -> tuple[str, Finding | None]:
        return kind, Finding(kind, _SUBJECT, evidence, remedy) if holds else None

    yield finding(
        "wrong_labels",
        noisy,
        f"{flagged:,} of {seen:,} ({flagged / max(seen, 1):.1%}) look wrong",
        f"review them from the top of {file}",
    )
    yield finding(
        "memorizing",
        noisy and summary.memorized >= _MEMORIZED and summary.separation <= peak[0] - _FALL,
        f"the network has memorised {summary.memorized:.0%} of the suspect ones, and did best at epoch {peak[1]}",
        f'correct them, or add EarlyStopping("{group}/separation", mode="max")',
    )
    yield finding(
        "inconclusive",
        math.isnan(summary.noise_rate),
        "the network is too weak so far to tell wrong ones from its own mistakes, so none is flagged",
        f"train longer, or go by the ranking in {file}",
    )
    yield finding(
        "unseen",
        total - seen > NOTABLE * total,
        f"{total - seen:,} of {total:,} were never trained on, or are ignored by the loss",
        "they have no score, so train on all the data to check them",
    )


def non_finite(count: int) -> Finding | None:
    evidence = f"NaN or infinite for {count:,} samples in the last epoch, which were left out"
    remedy = "lower the learning rate, or check the inputs"
    return Finding("non_finite", "logits", evidence, remedy) if count else None
