"""What the layers share: precision, channel alignment, and when a hand-written kernel may run."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from lightning_nnlab._torch import internals
from lightning_nnlab._torch.internals import in_transform

# Elements per block on the CPU. A few float32 blocks stay in cache, so a chain of in-place operations
# reads main memory once, and allocates nothing of the input's size but its result.
BLOCK = 1 << 18


def working_dtype(x: Tensor) -> torch.dtype:
    """The precision to compute in: that of `x`, but at least float32."""
    if not x.is_floating_point():
        raise TypeError(f"the input must be a floating-point tensor, got {x.dtype}")
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def full_precision(x: Tensor) -> AbstractContextManager[Any]:
    """A context with autocast off on the device of `x`."""
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


def along(values: Tensor, x: Tensor, dim: int, owner: str) -> Tensor:
    """View `values`, one per channel, so that they line up with dimension `dim` of `x`."""
    channels = values.shape[0]
    if not -x.ndim <= dim < x.ndim or x.shape[dim] != channels:
        raise ValueError(
            f"{owner} expects {channels} channels in dimension {dim}, got an input of shape {tuple(x.shape)}"
        )
    trailing = x.ndim - 1 - dim % x.ndim
    return values.view(channels, *[1] * trailing) if trailing else values


def is_eager() -> bool:
    """Whether no compiler, tracer or transform is at work. Those need the formula, and cannot read values."""
    return not (torch.compiler.is_compiling() or torch.jit.is_tracing() or in_transform())


def is_plain(*tensors: Tensor) -> bool:
    """Whether these are ordinary tensors in eager mode."""
    if not is_eager():
        return False
    for tensor in tensors:
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_meta or tensor.is_nested:
            return False
        if unpack_dual(tensor).tangent is not None:
            return False
    return True


def is_plain_backward(grad: Tensor) -> bool:
    """Whether a backward pass may work in place: it is neither differentiated again nor batched."""
    return not torch.is_grad_enabled() and is_plain(grad) and not internals.is_batched(grad)


def blocks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Matching views of about `BLOCK` elements, cut along the first tensor's outermost dimensions.

    The others broadcast against it, and are left whole where they do. Only the CPU
    gains from blocks: elsewhere the tensors come back as they are.
    """
    lead = tensors[0]
    if lead.numel() <= BLOCK or not lead.is_cpu:
        yield tensors
        return
    dim = max((d for d in range(-lead.ndim, 0) if lead.shape[d] > 1), key=lead.stride)
    size = lead.shape[dim]
    step = max(1, BLOCK * size // lead.numel())
    count = math.ceil(size / step)
    parts = (t.split(step, dim) if t.ndim >= -dim and t.shape[dim] > 1 else [t] * count for t in tensors)
    for group in zip(*parts, strict=True):
        yield from blocks(*group)
