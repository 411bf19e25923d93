"""Reading and writing BatchNorm's running statistics."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from lightning_nnlab._torch.internals import BatchNorm
from lightning_nnlab._torch.moments import Moments


def has_statistics(layer: nn.Module) -> bool:
    return isinstance(layer, BatchNorm) and layer.running_mean is not None


def is_updated(layer: Any) -> bool:
    """Whether a forward pass, in the layer's present mode, would move its statistics."""
    return bool(layer.training and layer.track_running_stats and layer.momentum != 0)


def unfrozen(model: nn.Module, layers: Mapping[str, Any]) -> Mapping[str, Any]:
    if any(layer.training for layer in model.modules()):
        return {name: layer for name, layer in layers.items() if is_updated(layer)}
    # The modes say nothing, so a layer is frozen if its γ is while that of others is not.
    return {name: x for name, x in layers.items() if x.weight is None or x.weight.requires_grad} or layers


def write_statistics(layer: Any, statistics: Moments) -> None:
    """In place, so that optimisers, averaged copies and compiled code keep the buffers that they know."""
    layer.running_mean.data.copy_(statistics.mean.to(layer.running_mean.dtype))
    layer.running_var.data.copy_(statistics.variance.to(layer.running_var.dtype))
