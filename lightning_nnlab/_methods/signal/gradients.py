"""Each layer's gradient norm, for plain, replicated and sharded parameters."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_nnlab._torch import internals
from lightning_nnlab._torch.devices import l2_norm
from lightning_nnlab._torch.modules import Selector, named_layers, select
from lightning_nnlab._torch.ranks import gather, world_size
from lightning_nnlab._torch.sharded import fsdp1_units


class Share(NamedTuple):
    """This rank's part of one parameter's gradient. Over all ranks, `square` adds up to the squared norm."""

    layer: str
    holder: int
    """The `id` of the tensor that an optimiser holds for this parameter."""
    square: float


def gradient_shares(layers: Mapping[str, nn.Module], model: nn.Module) -> list[Share]:
    """The gradients of `layers` as they are now. `model` holds them, and includes any FSDP wrapper."""
    world = world_size()
    names = {id(layer): name for name, layer in layers.items()}
    shards = _fsdp1_shards(model)
    found, seen = [], set()
    for layer in layers.values():
        for parameter in layer.parameters(recurse=False):
            if parameter.grad is None or id(parameter) in seen:
                continue
            seen.add(id(parameter))  # a tied weight counts once
            pieces = internals.flat_pieces(parameter)
            parts = shards.get(id(layer), 1) if pieces is not None or internals.is_flattened(parameter) else 1
            flat = [(owner, parameter.grad.narrow(0, *span)) for owner, *span in pieces or ()]
            for owner, gradient in [(layer, parameter.grad)] if pieces is None else flat:
                local, mesh_parts = _local(gradient)
                found.append((names.get(id(owner), ""), id(parameter), local, world / (parts * mesh_parts)))
    norms = _norms([local for _, _, local, _ in found])
    return [
        Share(name, holder, norm * norm / copies)
        for (name, holder, _, copies), norm in zip(found, norms, strict=True)
    ]


@torch.no_grad()
def _norms(tensors: list[Tensor]) -> list[float]:
    """In float32 or better, and with one wait for the device."""
    norms = list(map(l2_norm, tensors))
    if len({norm.device for norm in norms}) == 1:
        return torch.stack(norms).tolist()
    return [float(norm) for norm in norms]


def squares_by_layer(shares: Iterable[Share]) -> dict[str, float]:
    """What this rank adds to each layer's squared norm."""
    squares: dict[str, float] = {}
    for share in shares:
        squares[share.layer] = squares.get(share.layer, 0.0) + share.square
    return squares


def norms_by_layer(parts: Iterable[dict[str, float]]) -> dict[str, float]:
    """The norms, from each rank's `squares_by_layer`."""
    squares: dict[str, float] = {}
    for part in parts:
        for layer, square in part.items():
            squares[layer] = squares.get(layer, 0.0) + square
    return {layer: math.sqrt(square) for layer, square in squares.items()}


def gradient_norms(model: nn.Module, modules: Selector = None) -> dict[str, float]:
    """The 2-norm of the gradient of each layer's own parameters. In a process group, all ranks must call it.

    >>> net = nn.Sequential(nn.Linear(2, 1, bias=False))
    >>> net(torch.tensor([3.0, 4.0])).backward()
    >>> gradient_norms(net)
    {'0': 5.0}
    """
    chosen = select(model, modules)
    shares = (x for x in gradient_shares(named_layers(model), model) if x.layer in chosen)
    return norms_by_layer(gather(squares_by_layer(shares)))


def _fsdp1_shards(model: nn.Module) -> dict[int, int]:
    """Over how many ranks each layer's parameters are spread. The innermost unit decides."""
    return {
        id(layer): 1 if unit.sharding_strategy.name == "NO_SHARD" else unit.world_size
        for unit in fsdp1_units(model)
        for layer in unit.modules()
    }


def _local(gradient: Any) -> tuple[Tensor, int]:
    """The values held here, and the number of different parts that a DTensor has."""
    if gradient.is_sparse:
        return gradient.coalesce().values(), 1
    if not hasattr(gradient, "placements"):
        return gradient, 1
    if any(placement.is_partial() for placement in gradient.placements):
        return gradient.full_tensor(), 1
    sizes = zip(gradient.device_mesh.shape, gradient.placements, strict=True)
    return gradient.to_local(), math.prod(size for size, placement in sizes if not placement.is_replicate())
