"""Per-channel means and variances that pool exactly, whatever the size of the mean."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_nnlab._torch.devices import in_float64, wide_dtype

_CANCELLING = 30  # mean² ÷ variance, beyond which float32 sums lose digits that matter


class Moments(NamedTuple):
    values: int
    """How many there are in each channel."""
    mean: Tensor
    variance: Tensor
    """Divided by `values`, not by one less."""

    def cpu(self) -> "Moments":
        return Moments(self.values, self.mean.cpu(), self.variance.cpu())


def moments(x: Tensor) -> Moments:
    """Of `x` (samples, channels, ...), to the last digits of its type. The second sum corrects the first."""
    axes, count = (0, *range(2, x.ndim)), x.numel() // x.shape[1]
    x = x.to(wide_dtype(x))
    rough = x.mean(axes, keepdim=True)
    x = x - rough
    rough, rest, power = in_float64(torch.stack([rough.flatten(), x.mean(axes), x.square_().mean(axes)]))
    return Moments(count, rough + rest, (power - rest.square()).clamp_(min=0))


def quick_moments(x: Tensor) -> Moments:
    """The same to about five digits, by the fastest kernel for the layout."""
    count, wide = x.numel() // x.shape[1], wide_dtype(x)
    if x.is_cpu and x.dtype == wide and x.ndim > 2 and x.is_contiguous():
        rows = x.flatten(2)  # torch's own kernel for this layout is not vectorised
        mean = rows.sum(2).mean(0) / rows.shape[2]
        power = torch.linalg.vector_norm(rows, dim=2).square_().mean(0) / rows.shape[2]
        variance = power.addcmul_(mean, mean, value=-1)
    elif x.is_cpu or x.is_cuda:
        scratch = x.new_zeros(x.shape[1], dtype=wide)  # its type becomes that of the results
        mean, variance = torch.batch_norm_update_stats(x, scratch, scratch.clone(), 0.0)
    else:
        return moments(x)
    # CUDA's kernel is Welford's, and needs no check that would wait for the device.
    if x.is_cpu and float(variance.addcmul(mean, mean, value=-1 / _CANCELLING).min()) < 0:
        return moments(x)
    return Moments(count, mean, variance)


def pooled(parts: Iterable[Moments]) -> Moments:
    """The variance within the parts plus that between them, in float64."""
    counts, means, variances = zip(*parts, strict=True)
    mean, variance = in_float64(torch.stack(means)), in_float64(torch.stack(variances))
    shares = mean.new_tensor(counts)[:, None] / sum(counts)
    centre = (shares * mean).sum(0)
    return Moments(sum(counts), centre, (shares * (variance + (mean - centre).square())).sum(0))
