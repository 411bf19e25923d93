"""A fixed sample of a model's weights, to follow how far they have moved."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lightning_nnlab._torch.devices import values_at
from lightning_nnlab._torch.modules import Visit, each_parameter, named_layers
from lightning_nnlab._torch.random_state import keyed_generator
from lightning_nnlab._torch.sharded import full_tensor

MAX_VALUES = 2**16


def quotas(model: nn.Module, visit: Visit = dict.items) -> dict[str, int]:
    """How many values to take from each trained weight matrix, in proportion to its size.

    Biases and normalisation scales are left out: scales near 1 among weights near 0 would pass for correlation.
    """
    found = each_parameter(visit(named_layers(model)))
    shapes = {name: p.shape for name, _, p in found if p.requires_grad and p.is_floating_point()}
    sizes = {name: shape.numel() for name, shape in shapes.items() if len(shape) > 1}
    sizes = sizes or {name: shape.numel() for name, shape in shapes.items()}
    share = min(1.0, MAX_VALUES / max(1, sum(sizes.values())))
    return {name: math.ceil(share * size) for name, size in sizes.items() if size}


def sample(model: nn.Module, counts: Mapping[str, int], visit: Visit = dict.items) -> dict[str, Tensor]:
    """The values at places that depend only on each weight's name and size, in float32 on the CPU."""
    values = {}
    for name, _, parameter in each_parameter(visit(named_layers(model))):
        if name in counts:
            weight = full_tensor(parameter)
            if counts[name] < weight.numel():
                generator = keyed_generator("sample", name)
                weight = values_at(
                    weight, torch.randint(weight.numel(), (counts[name],), generator=generator)
                )
            values[name] = weight.flatten().to("cpu", torch.float32, copy=True)
    return {name: values[name] for name in counts if name in values}


def correlation(before: Tensor, after: Tensor) -> float:
    """Pearson's. NaN if either is constant."""
    before, after = before.cpu().double(), after.cpu().double()
    before, after = before - before.mean(), after - after.mean()
    return float(before @ after / (before.norm() * after.norm()))
