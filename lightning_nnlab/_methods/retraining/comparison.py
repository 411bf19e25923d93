"""Tonight's model against the previous one, on the same validation samples."""

import math
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pytorch_lightning import Trainer

from lightning_nnlab._lightning import dry_run, loop, ranks
from lightning_nnlab._lightning.data import refetch
from lightning_nnlab._report.findings import Finding

_PARTS, _PART_SIZE = 16, 64
_STANDARD_ERRORS = 3  # a job that runs every night, with several metrics, must seldom cry wolf
_LOWER = r"loss|err|(?<![a-z])(r?mse|mae|mape|nll|wer|cer|ppl)(?![a-z])|perplexity"
_HIGHER = r"acc|f1|auc|auroc|iou|dice|jaccard|precision|recall|kappa|mcc|bleu|(?<![a-z])(m?ap|r2)(?![a-z])"


@dataclass
class Scores:
    """What validation logs for one model."""

    whole: dict[str, float] = field(default_factory=dict)
    parts: dict[str, list[float]] = field(default_factory=dict)
    """On each of some small, disjoint parts of the data. Their spread gives the sampling noise of any metric."""
    share: float = 0.0
    """Of the data in one part."""


def measure(trainer: Trainer, whole: dict[str, float] | None = None) -> Scores:
    """Of the model that is in place. `whole` spares a validation that has just run. Collective."""
    if not trainer.enable_validation:
        return Scores()
    loop.load_validation(trainer)
    if not sum(trainer.num_val_batches):
        return Scores()
    scores = Scores(_numbers(dry_run.validation_metrics(trainer)) if whole is None else whole)
    sources = refetch.sources_of(loop.validation_loaders(trainer)) or []
    plans = [_plan(source) for source in sources]
    count = min(ranks.gather(trainer, min(map(len, plans), default=0)))
    for part in range(count):
        batches = [source.fetch(plan[part]) for source, plan in zip(sources, plans, strict=True)]
        try:
            found = _numbers(dry_run.validation_metrics(trainer, batches))
        except Exception:  # the whole has just worked, so this code needs more samples, or every class
            return Scores(scores.whole)
        for name, value in found.items():
            scores.parts.setdefault(name, []).append(value)
    for source, plan, batches_run in zip(
        sources, plans if count else (), trainer.num_val_batches, strict=False
    ):
        validated = min(len(source.pool), batches_run * (source.batch_size or 1) * trainer.world_size)
        scores.share = max(scores.share, sum(map(len, plan[0])) / max(1, validated))
    return scores


def _numbers(metrics: dict[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in metrics.items()}


def _plan(source: refetch.RefetchSource) -> list[list[list[int]]]:
    """The batches of each part."""
    size = source.batch_size or 1
    if source.groups is not None or source.batch_size is None:
        return [[batch] for batch in source.shuffled(_PARTS * size, 1, "comparison")[:_PARTS]]
    width = max(2, min(_PART_SIZE, len(source.pool) // _PARTS))
    rows = [row for batch in source.shuffled(_PARTS * width, 1, "comparison") for row in batch]
    parts = np.array(rows[: len(rows) // width * width], np.int64).reshape(-1, width)
    return [[x.tolist() for x in np.array_split(part, math.ceil(width / size))] for part in parts]


def _sign(trainer: Trainer, name: str) -> int:
    """1 if higher is better, -1 if lower is, and 0 if nothing says which."""
    for watcher in trainer.callbacks:  # type: ignore[attr-defined]
        if getattr(watcher, "monitor", None) == name and getattr(watcher, "mode", None) in ("min", "max"):
            return 1 if watcher.mode == "max" else -1
    return -1 if re.search(_LOWER, name.lower()) else 1 if re.search(_HIGHER, name.lower()) else 0


def _noise(before: Scores, after: Scores, name: str) -> float | None:
    """The standard error of the difference."""
    pairs = zip(before.parts.get(name, ()), after.parts.get(name, ()), strict=False)
    differences = [y - x for x, y in pairs if math.isfinite(y - x)]
    return statistics.stdev(differences) * math.sqrt(after.share) if len(differences) > 3 else None


def lines(before: Scores, after: Scores) -> Iterator[str]:
    for name in (name for name in after.whole if name in before.whole):
        noise = _noise(before, after, name)
        spread = "" if noise is None else f" (standard error of the difference {noise:.2g})"
        yield f"{name} is {after.whole[name]:.4g}, and the previous model's is {before.whole[name]:.4g}{spread}"


def finding(trainer: Trainer, before: Scores, after: Scores) -> Finding | None:
    worse = []
    for name in (name for name in after.whole if math.isfinite(before.whole.get(name, math.nan))):
        fall, noise = (
            _sign(trainer, name) * (before.whole[name] - after.whole[name]),
            _noise(before, after, name),
        )
        if not math.isfinite(after.whole[name]) or (
            noise is not None and fall > _STANDARD_ERRORS * noise > 0
        ):
            worse.append(f"{name} went from {before.whole[name]:.4g} to {after.whole[name]:.4g}")
    evidence = f"{', '.join(worse)}, which is more than sampling noise"
    remedy = "keep the previous checkpoint, and check tonight's data and its labels"
    return Finding("worse_than_previous", "tonight's model", evidence, remedy) if worse else None
