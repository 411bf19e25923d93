"""The vectors that a Linear or convolutional layer's filters really meet."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Filtering = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d


def filters(layer: Filtering, weight: Tensor) -> Tensor:
    """The layer's `weight` as (groups, filters in a group, dimensions)."""
    groups = getattr(layer, "groups", 1)
    return weight.reshape(groups, len(weight) // groups, -1)


def filter_width(layer: Filtering) -> int:
    if isinstance(layer, nn.Linear):
        return layer.in_features
    return layer.in_channels // layer.groups * math.prod(layer.kernel_size)


def input_patches(
    layer: Filtering, x: Tensor, limit: int | None = None, generator: torch.Generator | None = None
) -> Tensor:
    """The patches of input `x`, as (groups, patches, dimensions), with dimensions in the weight's order.

    Stride, padding, padding mode and dilation are the layer's. Where there are more than `limit` patches,
    that many are drawn at random, and the rest are never built.

    >>> input_patches(nn.Conv1d(1, 4, 2, stride=2), torch.arange(4.0).view(1, 1, 4))
    tensor([[[0., 1.],
             [2., 3.]]])
    """
    if isinstance(layer, nn.Linear):
        windows, leading = x[None], x.ndim
    else:
        windows, leading = _windows(layer, x), 1 + len(layer.kernel_size)
    grid = windows.shape[:leading]
    count = math.prod(grid)
    if limit is not None and count > limit:
        picks = torch.randint(count, (limit,), generator=generator).to(x.device)
        indices = []
        for size in reversed(grid):
            indices.append(picks % size)
            picks = picks // size
        windows, count = windows[tuple(reversed(indices))], limit
    else:
        windows = windows.clone(memory_format=torch.contiguous_format)
    groups = getattr(layer, "groups", 1)
    return windows.reshape(count, groups, filter_width(layer)).transpose(0, 1)


def _windows(layer: nn.Conv1d | nn.Conv2d | nn.Conv3d, x: Tensor) -> Tensor:
    """A view of shape (batch, *positions, channels, *kernel)."""
    rank = len(layer.kernel_size)
    if x.ndim == rank + 1:
        x = x[None]
    spans = [step * (size - 1) + 1 for size, step in zip(layer.kernel_size, layer.dilation, strict=True)]
    if layer.padding == "same":
        sides = [((span - 1) // 2, span // 2) for span in spans]
    else:
        sides = [] if isinstance(layer.padding, str) else [(width, width) for width in layer.padding]
    if any(widths := [width for side in reversed(sides) for width in side]):
        x = F.pad(x, widths, "constant" if layer.padding_mode == "zeros" else layer.padding_mode)
    for axis in range(rank):
        x = x.unfold(2 + axis, spans[axis], layer.stride[axis])[..., :: layer.dilation[axis]]
    return x.movedim(1, 1 + rank)
