"""A fixed sample of a model's weights, to follow how far they have moved."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nnlab._torch.devices import values_at
from lightning_nnlab._torch.modules import full_tensor, named_layers
from lightning_nnlab._torch.random_state import keyed_generator

MAX_VALUES = 2**16
Visit = Callable[[dict[str, nn.Module]], Iterable[tuple[str, nn.Module]]]


def _weights(model: nn.Module, visit: Visit) -> Iterable[tuple[str, Any]]:
    """Each parameter once, under a name that no wrapper changes."""
    done: dict[int, Tensor] = {}
    for name, layer in visit(named_layers(model)):
        for key, parameter in layer.named_parameters(recurse=False):
            if key != "_flat_param" and id(parameter) not in done and not nn.parameter.is_lazy(parameter):
                done[id(parameter)] = parameter
                yield f"{name}.{key}".lstrip("."), parameter


def quotas(model: nn.Module, visit: Visit = dict.items) -> dict[str, int]:
    """How many values to take from each trained weight matrix, in proportion to its size.

    Biases and normalisation scales are left out: scales near 1 among weights near 0 would pass for correlation.
    """
    shapes = {
        name: p.shape for name, p in _weights(model, visit) if p.requires_grad and p.is_floating_point()
    }
    sizes = {name: shape.numel() for name, shape in shapes.items() if len(shape) > 1}
    sizes = sizes or {name: shape.numel() for name, shape in shapes.items()}
    share = min(1.0, MAX_VALUES / max(1, sum(sizes.values())))
    return {name: math.ceil(share * size) for name, size in sizes.items() if size}


def sample(model: nn.Module, counts: Mapping[str, int], visit: Visit = dict.items) -> dict[str, Tensor]:
    """The values at places that depend only on each weight's name and size, in float32 on the CPU."""
    values = {}
    for name, parameter in _weights(model, visit):
        if name in counts:
            weight = full_tensor(parameter)
            if counts[name] < weight.numel():
                spots = torch.randint(
                    weight.numel(), (counts[name],), generator=keyed_generator("sample", name)
                )
                weight = values_at(weight, spots)
            values[name] = weight.flatten().to("cpu", torch.float32, copy=True)
    return {name: values[name] for name in counts if name in values}


def correlation(before: Tensor, after: Tensor) -> float:
    """Pearson's. NaN if either is constant."""
    before, after = before.cpu().double(), after.cpu().double()
    before, after = before - before.mean(), after - after.mean()
    return float(before @ after / (before.norm() * after.norm()))
