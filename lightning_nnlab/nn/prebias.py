"""RescaleNet's pre-bias: a bias before the weights, which starts at minus the data's mean."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lightning_nnlab._torch.checks import check_int
from lightning_nnlab._torch.elementwise import along, working_dtype
from lightning_nnlab._torch.internals import in_backward, in_transform


def _observe(x: Tensor, mean: Tensor, count: Tensor, dim: int, batches: int) -> None:
    """Fold this batch, pooled over all ranks, into `mean`, unless `batches` of them are in already."""
    if in_backward() or int(count) >= batches:
        return
    rows = x.movedim(dim, -1).reshape(-1, len(mean))
    sums = rows.sum(0, dtype=working_dtype(x))
    pooled = torch.cat([sums, sums.new_full((1,), len(rows))])
    if dist.is_available() and dist.is_initialized():
        dist.all_reduce(pooled)
    batch_mean = pooled[:-1] / pooled[-1]
    if batch_mean.isfinite().all():  # an empty or overflowed batch would spoil the mean for good
        count += 1
        mean.copy_(mean + (batch_mean - mean) / count)


# Opaque to torch.compile, so one graph serves both during and after the first batches.
_observe_op = torch.library.custom_op("lightning_nnlab::pre_bias", _observe, mutates_args=("mean", "count"))


class PreBias(nn.Module):
    """x + b − μ per channel, to put before a bias-free layer (Shao et al. 2020, RescaleNet).

    μ is the mean of the first `batches` training batches over all ranks, and then stays fixed. b is trained;
    while μ is incomplete it counts a hundredth. Evaluation never changes μ. Both μ and the count are buffers.

    Args:
        channels: The size of dimension `dim`.
        batches: How many training batches make the mean.
        dim: The channel dimension.

    >>> PreBias(2)(torch.tensor([[1.0, 10.0], [3.0, 30.0]])).detach()
    tensor([[ -1., -10.],
            [  1.,  10.]])
    """

    shape_parameters = ("bias",)
    mean: Tensor
    count: Tensor

    def __init__(self, channels: int, batches: int = 8, *, dim: int = 1) -> None:
        super().__init__()
        self.channels = check_int("channels", channels, 1)
        self.batches = check_int("batches", batches, 1)
        self.dim = check_int("dim", dim, -64)
        self.bias = nn.Parameter(torch.empty(channels))
        self.register_buffer("mean", torch.empty(channels))
        self.register_buffer("count", torch.empty((), dtype=torch.long))
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        """Forget μ, so that the next training batches measure it again."""
        self.mean.zero_()
        self.count.zero_()
        self._complete = False  # mirrors the count, which on a GPU is slow to read

    def reset_parameters(self) -> None:
        """Zero b and, as BatchNorm does, forget the statistics."""
        nn.init.zeros_(self.bias)
        self.reset_running_stats()

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._complete = False

    def forward(self, x: Tensor) -> Tensor:
        dtype = working_dtype(x)
        mean = along(self.mean, x, self.dim, "PreBias")
        if self.training and not self._complete and not x.is_meta and not in_transform():
            if torch.compiler.is_compiling():
                _observe_op(x.detach(), self.mean, self.count, self.dim, self.batches)
                mean = self.mean.view_as(mean)
            else:
                _observe(x.detach(), self.mean, self.count, self.dim, self.batches)
                self._complete = int(self.count) >= self.batches
        measuring = (self.count > 0) & (self.count < self.batches)
        bias = torch.where(measuring, 0.01 * self.bias, self.bias).view_as(mean)
        return (x - (mean.to(dtype) - bias)).to(x.dtype)

    def extra_repr(self) -> str:
        return f"{self.channels}, batches={self.batches}, dim={self.dim}"
