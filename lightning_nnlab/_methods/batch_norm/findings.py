"""What `BatchNormMonitor` concludes, each with the remedy that works for the way in which the layer normalises."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from lightning_nnlab._methods.batch_norm.drift import Drift
from lightning_nnlab._report.findings import Finding
from lightning_nnlab._torch.modules import listing

UPDATING = "updating"
"""It normalises by the batch, and moves its running statistics."""
UNTRACKED = "untracked"
"""It normalises by the batch, and leaves them alone. Lightning's `freeze(train_bn=False)` gives this."""
EVALUATING = "evaluating"
"""It normalises by its running statistics."""

_NOISE_MARGIN = 2  # a finding needs this many times the drift that sampling alone gives


def mode_of(layer: Any) -> str:
    if not (layer.training and hasattr(layer, "track_running_stats")):
        return EVALUATING
    return UPDATING if layer.track_running_stats and layer.momentum != 0 else UNTRACKED


def _finding(kind: str, layers: Sequence[str], evidence: str, remedy: str) -> Finding | None:
    return Finding(kind, listing(layers), evidence, remedy) if layers else None


def non_finite(layers: Sequence[str]) -> Finding | None:
    evidence = "statistics are not finite, so the model is broken in eval mode"
    return _finding(
        "non_finite", layers, evidence, "look for an overflow or a bad input, then add RecalibrateBatchNorm()"
    )


def never_updated(layers: Sequence[str], modes: Mapping[str, str]) -> Finding | None:
    remedy = "call .train() on the layer, or load pretrained statistics"
    if any(modes[name] == UNTRACKED for name in layers):
        remedy = "give it track_running_stats=True and a momentum above 0. With Lightning's freeze, pass train_bn=True"
    return _finding("never_updated", layers, "running statistics were never updated from 0 and 1", remedy)


def frozen_backbone(layers: Sequence[str]) -> Finding | None:
    evidence = "its weights are frozen, but it is in train mode, so its running statistics go on changing"
    remedy = "to keep the frozen part as it was, call .eval() on it before the fit"
    return _finding("frozen_backbone", layers, evidence, remedy)


def batch_size_one(gaps: Mapping[str, Sequence[float]], threshold: float) -> Finding | None:
    sizes = {name: math.sqrt(fmean(values)) for name, values in gaps.items() if values}
    layers = sorted((name for name in sizes if sizes[name] > threshold), key=sizes.__getitem__, reverse=True)
    evidence = (
        "it trains on one sample at a time, so its outputs in train and eval mode differ by "
        f"{max(sizes.values(), default=0):.1f}σ"
    )
    return _finding("batch_size_one", layers, evidence, "use larger batches, or GroupNorm in its place")


def stale_layers(drifts: Mapping[str, Drift], threshold: float) -> dict[str, float]:
    """The layers whose drift is beyond both `threshold` and noise, the worst first."""
    over = {name: x.drift for name, x in drifts.items() if x.drift > max(threshold, _NOISE_MARGIN * x.noise)}
    return dict(sorted(over.items(), key=lambda item: -item[1]))


def stale(
    drifts: Mapping[str, float], modes: Mapping[str, str], data: str, *, fits_training: bool
) -> Finding | None:
    """`fits_training` says that the statistics are, or will be made, those of the training data."""
    untracked = [name for name in drifts if modes.get(name) == UNTRACKED]
    if untracked:
        remedy = (
            "it trains with each batch's statistics and evaluates with fixed ones, so call .eval() on it before the "
            "fit. With Lightning's freeze, train_bn=True also works"
        )
    elif not fits_training:
        remedy = "add RecalibrateBatchNorm()"
    elif data == "validation":
        remedy = "they fit the training data, so check that validation data is prepared like training data"
    else:
        return None
    layers = untracked or list(drifts)
    evidence = (
        f"running statistics are stale, drift {max(map(drifts.get, layers), default=0):.1f}σ on {data} data"  # type: ignore[type-var]
    )
    return _finding("stale", layers, evidence, remedy)
