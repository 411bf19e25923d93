"""Models and tensors that FSDP has sharded."""

import sys
from typing import Any

from torch import Tensor, nn

from lightning_nnlab._torch.internals import is_flattened
from lightning_nnlab._torch.ranks import check_in


def fsdp1_units(model: nn.Module) -> list[Any]:
    """The model's `FullyShardedDataParallel` wrappers, outermost first. Without any, nothing is imported."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [] if fsdp is None else fsdp.FullyShardedDataParallel.fsdp_modules(model)


def is_sharded(model: nn.Module) -> bool:
    """Whether a forward pass waits for other ranks, so that all must make the same ones, to the end."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    kinds = () if fsdp is None else (fsdp.FullyShardedDataParallel, fsdp.FSDPModule)
    return any(isinstance(layer, kinds) for layer in model.modules()) or any(
        hasattr(parameter, "device_mesh") or is_flattened(parameter) for parameter in model.parameters()
    )


def full_tensor(tensor: Any) -> Tensor:
    """The tensor, detached. A sharded one is gathered, which every rank must do together."""
    tensor = tensor.detach()
    if not hasattr(tensor, "full_tensor"):
        return tensor
    check_in()
    return tensor.full_tensor()


def laid_out_like(parameter: Any, value: Tensor) -> Tensor:
    """The inverse of `whole`: this rank's part of a full `value` that every rank holds."""
    if not hasattr(parameter, "device_mesh"):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
