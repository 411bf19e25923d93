"""What differs from one kind of device to another."""

import torch
from torch import Tensor

_SHARE_OF_FREE_MEMORY = 0.25  # the rest is for the pass itself, and for fragmentation


def in_float64(x: Tensor) -> Tensor:
    """On the tensor's own device if that has the type. Apple's has not."""
    return x.cpu().double() if x.is_mps else x.double()


def wide_dtype(x: Tensor) -> torch.dtype:
    """The tensor's own type, but at least float32."""
    return torch.promote_types(x.dtype, torch.float32)


def l2_norm(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dtype=wide_dtype(x))


def upload(x: Tensor, device: torch.device) -> Tensor:
    """Copy without waiting where that is safe. MPS may read the source after it has been freed."""
    return x.to(device, non_blocking=torch.empty(0, device=device).is_cuda)


def values_at(x: Tensor, spots: Tensor) -> Tensor:
    """`x.take(spots)`, which MPS lacks. `spots` are on the CPU."""
    if not x.ndim:
        return x.expand(len(spots)).clone()
    if x.is_contiguous():
        return x.view(-1)[spots.to(x.device)]
    return x[tuple(index.to(x.device) for index in torch.unravel_index(spots, x.shape))]


def spare_memory(device: torch.device, wanted: int) -> int:
    """How many of `wanted` bytes may be held on `device` without starving the model."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + cached
    elif device.type == "mps":
        free = torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    else:
        return wanted
    return max(0, min(wanted, int(_SHARE_OF_FREE_MEMORY * free)))


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has an exception type for it."""
    words = ("out of memory", "can't allocate memory")
    return isinstance(error, (MemoryError, torch.OutOfMemoryError)) or any(x in str(error) for x in words)
