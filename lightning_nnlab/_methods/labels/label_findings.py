"""What `MemorizationMonitor` logs and concludes at the end of an epoch."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lightning_nnlab._methods.labels.epoch_buffer import Table
from lightning_nnlab._methods.labels.tracker import NOTABLE, EpochSummary, SampleTracker
from lightning_nnlab._report.findings import Finding

_FEWEST = 5
_MEMORIZED, _FALL = 0.3, 0.1
_OF_A_CLASS = 0.1
_DISPUTED, _STILL_DISPUTED, _DISPUTED_OF_A_CLASS = 0.1, 0.02, 0.2
"""With more disputes than these, and no flags, the labels cannot be vouched for."""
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
    subject = f"training {tracker.task.unit}"
    yield from verdict(tracker, fair, subject, file, names)
    flagged, seen = (
        int(x.count_nonzero()) for x in (tracker.column("flagged", fair), tracker.column("labels", fair) >= 0)
    )

    def finding(kind: str, holds: bool, evidence: str, remedy: str) -> tuple[str, Finding | None]:
        return kind, Finding(kind, subject, evidence, remedy) if holds else None

    yield finding(
        "memorizing",
        _is_notable(flagged, seen)
        and summary.memorized >= _MEMORIZED
        and summary.separation <= peak[0] - _FALL,
        f"the network has memorised {summary.memorized:.0%} of the suspect ones, and did best at epoch {peak[1]}",
        f'correct them, or add EarlyStopping("{group}/separation", mode="max")',
    )
    yield finding(
        "unseen",
        total - seen > NOTABLE * total,
        f"{total - seen:,} of {total:,} were never trained on, or are ignored by the loss",
        "they have no score, so train on all the data to check them",
    )


def verdict(
    tracker: SampleTracker, fair: Tensor | None, subject: str, file: str, names: Sequence[str]
) -> Iterator[tuple[str, Finding | None]]:
    """Whether labels are wrong, or the network cannot tell."""
    labels, (score, _, is_flagged, rate) = tracker.column("labels", fair), tracker.scores(fair)
    flagged, disputed, seen = (int(x.count_nonzero()) for x in (is_flagged, score > 0, labels >= 0))

    def in_classes(chosen: Tensor, share: float) -> str:
        if tracker.task.name != "classes":
            return ""
        counts, sizes = _by_class(chosen, labels)
        listed = _classes(counts * ((counts >= _FEWEST) & (counts >= share * sizes)), sizes, names)
        return listed and f", among them {listed}"

    wrong = unsure = None
    if (is_notable := _is_notable(flagged, seen)) or (among := in_classes(is_flagged, _OF_A_CLASS)):
        evidence = f"{flagged:,} of {seen:,} ({flagged / seen:.1%}) look wrong{'' if is_notable else among}"
        wrong = Finding("wrong_labels", subject, evidence, f"review them from the top of {file}")
    elif tracker.task.name == "regression":
        evidence = "the network predicts them too poorly so far to tell which are wrong"
        unsure = Finding("inconclusive", subject, evidence, f"train longer, or review the top of {file}")
        unsure = unsure if math.isnan(rate) else None
    else:
        unfitted = int(((score > 0) & ~tracker.column("correct", fair)).count_nonzero())
        is_many = disputed >= max(_FEWEST, _DISPUTED * seen) or unfitted >= max(
            _FEWEST, _STILL_DISPUTED * seen
        )
        is_many |= math.isnan(rate)
        if among := ("" if is_many else in_classes(score > 0, _DISPUTED_OF_A_CLASS)):
            among += ","
        share = f"{disputed / max(seen, 1):.1%}"
        evidence = (
            f"the network disputes {share} of them{among} and cannot tell wrong ones from its own mistakes"
        )
        if is_many or among:
            unsure = Finding("inconclusive", subject, evidence, f"train longer, or review the top of {file}")
    yield from (("wrong_labels", wrong), ("inconclusive", unsure))


def _is_notable(flagged: int, seen: int) -> bool:
    return flagged >= max(_FEWEST, NOTABLE * seen)


def overview(tracker: SampleTracker, fair: Tensor | None, file: str, names: Sequence[str]) -> Iterator[str]:
    """What the summary says of the table, whatever the findings."""
    labels, (score, _, flagged, _) = tracker.column("labels", fair), tracker.scores(fair)
    disputed, count, seen = (int(x.count_nonzero()) for x in (score > 0, flagged, labels >= 0))
    yield f"{file} ranks {seen:,} {tracker.task.unit}. The network disputes {disputed:,}, and {count:,} are flagged"
    if count and tracker.task.name == "classes":
        yield f"most flags: {_classes(*_by_class(flagged, labels), names)}"
    if count and tracker.task.name != "regression":
        described = {name: column[flagged] for name, column in tracker.described(fair).items()}
        yield f"likeliest mistakes: {', '.join(_mistakes(described, names))}"


def _mistakes(described: Table, names: Sequence[str]) -> Iterator[str]:
    true = described.get("tag", described["suggested"])
    pairs, counts = (described["given"] << 32 | true).unique(return_counts=True)
    for at in _largest(counts):
        given, name = int(pairs[at]) >> 32, int(pairs[at]) & 2**32 - 1
        if "tag" in described:
            mistake = f"{_name(name, names, 'tag')} {'wrongly given' if given else 'missing'}"
        else:
            mistake = f"{_name(name, names)} labelled {_name(given, names)}"
        yield f"{mistake} ({int(counts[at]):,})"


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


def _name(label: int, names: Sequence[str], kind: str = "class") -> str:
    return repr(names[label]) if label < len(names) else f"{kind} {label}"


def non_finite(count: int) -> Finding | None:
    evidence = f"NaN or infinite for {count:,} samples in the last epoch, which were left out"
    remedy = "lower the learning rate, or check the inputs"
    return Finding("non_finite", "logits", evidence, remedy) if count else None
