"""What `MemorizationMonitor` logs and concludes at the end of an epoch."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lightning_nnlab._methods.labels.tracker import NOTABLE, EpochSummary, SampleTracker
from lightning_nnlab._report.findings import Finding

_SUBJECT = "training labels"
_FEWEST = 5
_MEMORIZED, _FALL = 0.3, 0.1
_MANY = 0.1
"""A share of one class, or of the disputed labels, that is too large to pass over."""
_LISTED = 3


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
    names: Sequence[str],
) -> Iterator[tuple[str, Finding | None]]:
    """Each topic with its finding, or `None`. `peak` is the best separation so far, with its epoch.

    `total` counts the training samples, if that is known. `names` are those of the classes.
    """
    is_flagged, labels = tracker.column("flagged", fair), tracker.column("labels", fair)
    flagged, seen = int(is_flagged.count_nonzero()), int((labels >= 0).count_nonzero())
    disputed = int((tracker.column("score", fair) > 0).count_nonzero())
    noisy = flagged >= max(_FEWEST, NOTABLE * seen)
    by_class, sizes = _by_class(is_flagged, labels)
    in_classes = _classes(by_class * ((by_class >= _FEWEST) & (by_class >= _MANY * sizes)), sizes, names)
    is_wrong = noisy or bool(in_classes)

    def finding(kind: str, holds: bool, evidence: str, remedy: str) -> tuple[str, Finding | None]:
        return kind, Finding(kind, _SUBJECT, evidence, remedy) if holds else None

    yield finding(
        "wrong_labels",
        is_wrong,
        f"{flagged:,} of {seen:,} ({flagged / max(seen, 1):.1%}) look wrong"
        + ("" if noisy else f", among them {in_classes}"),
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
        math.isnan(summary.noise_rate) or (not is_wrong and disputed >= max(_FEWEST, _MANY * seen)),
        f"the network disputes {disputed / max(seen, 1):.0%} of them, and is too weak so far to tell wrong ones from "
        "its own mistakes",
        f"train longer, or go by the ranking in {file}",
    )
    yield finding(
        "unseen",
        total - seen > NOTABLE * total,
        f"{total - seen:,} of {total:,} were never trained on, or are ignored by the loss",
        "they have no score, so train on all the data to check them",
    )


def overview(tracker: SampleTracker, fair: Tensor | None, file: str, names: Sequence[str]) -> Iterator[str]:
    """What the summary says of the table, whatever the findings."""
    labels, (score, suggested, flagged, _) = tracker.column("labels", fair), tracker.scores(fair)
    disputed, count, seen = (int(x.count_nonzero()) for x in (score > 0, flagged, labels >= 0))
    yield f"{file} ranks {seen:,} labels. The network disputes {disputed:,}, and {count:,} are flagged"
    if count:
        yield f"most flags: {_classes(*_by_class(flagged, labels), names)}"
        width = int(suggested.max()) + 1
        pairs, counts = (labels[flagged].long() * width + suggested[flagged]).unique(return_counts=True)
        listed = [(*divmod(int(pairs[at]), width), int(counts[at])) for at in _largest(counts)]
        mistakes = (
            f"{_name(true, names)} labelled {_name(given, names)} ({n:,})" for given, true, n in listed
        )
        yield f"likeliest mistakes: {', '.join(mistakes)}"


def _by_class(flagged: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The flags and the samples of each class."""
    sizes = labels[labels >= 0].bincount()
    return labels[flagged].bincount(minlength=len(sizes)), sizes


def _largest(counts: Tensor) -> list[int]:
    return [int(at) for at in torch.argsort(counts, descending=True, stable=True)[:_LISTED] if counts[at]]


def _classes(flags: Tensor, sizes: Tensor, names: Sequence[str]) -> str:
    listed = (
        f"{int(flags[at]):,} of {int(sizes[at]):,} labelled {_name(at, names)}" for at in _largest(flags)
    )
    return ", ".join(listed)


def _name(label: int, names: Sequence[str]) -> str:
    return repr(names[label]) if label < len(names) else f"class {label}"


def non_finite(count: int) -> Finding | None:
    evidence = f"NaN or infinite for {count:,} samples in the last epoch, which were left out"
    remedy = "lower the learning rate, or check the inputs"
    return Finding("non_finite", "logits", evidence, remedy) if count else None
