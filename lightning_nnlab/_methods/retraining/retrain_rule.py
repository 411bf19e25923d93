"""The arithmetic of `Retrain`: how far to shrink, which weights, and which samples to show more often."""

import math
from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from lightning_nnlab._methods.retraining.shrink import SHRINK, interrupt_deferred, scale_and_add_
from lightning_nnlab._torch.batches import Integers
from lightning_nnlab._torch.devices import l2_norm
from lightning_nnlab._torch.internals import BatchNorm
from lightning_nnlab._torch.modules import Layers, Visit, each_parameter, leaf_layers
from lightning_nnlab._torch.random_state import keyed_generator
from lightning_nnlab._torch.sharded import full_tensor

_LEAST_SIGNAL = 1 / 16


def shrink_for_losses(old: float, new: float) -> float | None:
    """√(old ÷ new), kept between 0.3 and 1. `None` for losses that have no such ratio.

    >>> [shrink_for_losses(*x) for x in [(0.25, 1.0), (0.0, 2.0), (1.1, 1.0), (0.0, 0.0), (-3.0, 1.0)]]
    [0.5, 0.3, 1.0, 1.0, None]
    """
    if not (0 <= old < math.inf and 0 <= new < math.inf):
        return None
    return 1.0 if old >= new else max(SHRINK, math.sqrt(old / new))


def shrink_for_night(shrink: float, epochs: float, first_epochs: float) -> float:
    """A night must rebuild what is shrunk. One that is a third as long as the first training can rebuild all.

    >>> [round(shrink_for_night(0.25, epochs, 12), 2) for epochs in (1, 2, 4, 12)]
    [0.71, 0.5, 0.25, 0.25]
    """
    return float(shrink ** min(1.0, 3 * epochs / max(1, first_epochs)))


def previous_share(changed: int, samples: int, shrink: float) -> float:
    """Of the previous model in tonight's average: two thirds if next to nothing has changed, and none from a tenth.

    A model that had memorised is worth less. With no count of the changes, as for a stream, it is none.

    >>> [round(previous_share(changed, 1000, 1.0), 2) for changed in (1, 25, 100, 0)]
    [0.66, 0.5, 0.0, 0.0]
    """
    return 2 / 3 * max(0.0, 1 - 10 * changed / samples) * shrink**2 if changed and samples else 0.0


def weight_norms(layers: Layers, visit: Visit) -> dict[str, float]:
    """The L2 norm of each matrix and kernel."""
    return {path: _norm(weight) for path, _, weight in _weights(layers, visit)}


def shrink_weights_(
    model: nn.Module,
    layers: Layers,
    shrink: float,
    first_norms: Mapping[str, float],
    spare: Collection[Tensor],
    visit: Visit,
    only: Collection[str] | None = None,
    *,
    may_weaken: bool = False,
) -> None:
    """Multiply each trained matrix and kernel by `shrink`, as far as its floor. `only` names them.

    The floor is the tensor's first norm, since a stack of smaller layers would lose its signal. A layer that is
    normalised straight after computes the same at any scale, and may go down to 0.3 of that. If the stack
    `may_weaken`, the other layers may go down to a half, and to a sixteenth all together.
    """
    normalised = {id(layer) for (_, layer), (_, after) in pairwise(leaf_layers(model)) if _normalises(after)}
    depth = sum(id(layer) not in normalised for _, layer, _ in _weights(layers, visit)) if may_weaken else 0
    lowest = max(0.5, _LEAST_SIGNAL ** (1 / depth)) if depth else 1.0
    spared = set(map(id, spare))
    with interrupt_deferred():
        for path, layer, weight in _weights(layers, visit):
            if only is not None and path not in only:
                continue
            if weight.requires_grad and id(weight) not in spared and (norm := _norm(weight)) > 0:
                floor = first_norms.get(path, norm) * (SHRINK if id(layer) in normalised else lowest)
                scale_and_add_(weight, min(1.0, max(shrink, floor / norm)), None)


def _normalises(layer: nn.Module) -> bool:
    return isinstance(layer, nn.GroupNorm) or (isinstance(layer, BatchNorm) and layer.training)


def _weights(layers: Layers, visit: Visit) -> Iterator[tuple[str, nn.Module, Tensor]]:
    for path, layer, weight in each_parameter(visit(layers)):
        if weight.ndim > 1 and path.rpartition(".")[2] not in getattr(layer, "shape_parameters", ()):
            yield path, layer, weight


def _norm(weight: Tensor) -> float:
    return float(full_tensor(l2_norm(weight.detach())))


def replacements(
    old: Integers, new: Integers, weight: float, epoch: int, seed: int
) -> tuple[Integers, Integers]:
    """Old samples to leave out of an epoch and new ones to repeat, so that a new one comes `weight` times as often.

    Both go round their group from epoch to epoch, so every sample gets its share.

    >>> left_out, repeated = replacements(np.arange(8), np.array([8, 9]), 6.0, epoch=0, seed=0)
    >>> len(left_out), sorted(repeated.tolist())
    (4, [8, 8, 9, 9])
    """
    count = round(len(new) * len(old) * (weight - 1) / (len(old) + weight * len(new)))
    turn = epoch * count + np.arange(count)
    left_out, repeated = (
        x[torch.randperm(len(x), generator=keyed_generator("retrain", seed)).numpy()[turn % len(x)]]
        for x in (old, new)
    )
    return left_out, repeated
