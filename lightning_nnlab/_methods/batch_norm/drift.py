"""How far a BatchNorm layer's running statistics are from its inputs, beyond sampling noise."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lightning_nnlab._torch.devices import in_float64, wide_dtype
from lightning_nnlab._torch.internals import BatchNorm


def is_batch_norm(layer: nn.Module) -> bool:
    """Torch's kinds, and the frozen ones of torchvision, timm and the detection libraries."""
    return isinstance(layer, BatchNorm) or (
        "FrozenBatchNorm" in type(layer).__name__ and hasattr(layer, "running_var")
    )


class Drift(NamedTuple):
    """How far running statistics are from a layer's inputs."""

    drift: float
    """The distance in standard deviations, with the expected sampling noise taken out."""
    noise: float
    """The distance that sampling alone would give."""


def sample_moments(x: Tensor, centre: Tensor) -> Tensor:
    """Sums over the samples of `x` (samples, channels, ...), as (6, channels) in float64.

    With m and q a sample's mean and mean square about `centre`, they are the sums of 1, m, q, m², q² and m·q.
    Sums add across batches and ranks. Samples are the unit because the positions in one are correlated.
    """
    shape = (len(x), x.shape[1], -1)
    # About the running mean, a large mean does not cancel the variance in float32.
    x = x.reshape(shape).to(wide_dtype(x), copy=True)
    x.sub_(centre.to(x.dtype).to(x.device)[:, None])
    m, q = in_float64(torch.stack([x.mean(-1), x.square_().mean(-1)]))
    return torch.stack([torch.ones_like(m), m, q, m * m, q * q, m * q]).sum(1)


def drift_from_moments(
    batches: Sequence[tuple[Tensor | float, Tensor]], running_var: Tensor, eps: float, clustered: bool = False
) -> Drift:
    """Compare pooled `sample_moments` with the running statistics. Each comes with its centre less the running mean.

    drift² is the mean over channels of (Δμ² + Δσ² − their sampling variance) ÷ (σ·σ_running). `clustered`
    says that the batches are a few of many that may be sorted, so their disagreement counts as noise too.
    """
    # NumPy, because on arrays this small each of torch's operations takes several times as long.
    with np.errstate(all="ignore"):
        moments = np.stack([_recentred(sums.cpu().numpy(), offset) for offset, sums in batches])
        total = moments.sum(0)
        count = total[0, 0]
        _, m, q, mm, qq, mq = total / count
        variance, running = np.maximum(q - m * m, 0) + eps, running_var.cpu().double().numpy() + eps
        # To first order the estimate of σ is the mean of (qᵢ − 2·m·mᵢ)/2σ.
        spread = (qq - q * q) - 4 * m * (mq - m * q) + 4 * m * m * (mm - m * m)
        noise = np.maximum((mm - m * m) + spread / (4 * variance), 0) / (count - 1)
        # A handful of samples can miss most of the spread, and then understate their own noise as well.
        missed = np.maximum(running - variance, 0) * (2 / count) ** 2
        sigma, running_sigma, noise = np.sqrt(variance + missed), np.sqrt(running), noise + 2 * missed / count
        if clustered and len(moments) > 1:
            means, squares = moments[:, 1] / moments[:, 0], moments[:, 2] / moments[:, 0]
            between = means.var(0, ddof=1) + ((squares - 2 * m * means) / (2 * sigma)).var(0, ddof=1)
            noise = np.maximum(noise, between / len(moments))
        scale = sigma * running_sigma
        distance, floor = ((m * m + (sigma - running_sigma) ** 2) / scale).mean(), (noise / scale).mean()
        return Drift(float(np.sqrt(np.maximum(distance - floor, 0))), float(np.sqrt(floor)))


def single_sample_gap(sums: Tensor, running_var: Tensor, eps: float) -> float:
    """The mean squared difference between normalising each sample by its own statistics and by the running ones.

    For one sample it is (m² + (σ − σ_running)²) ÷ σ_running². `sums` are its `sample_moments`, or several's.
    """
    _, _, q, mm, _, _ = sums.cpu() / sums[0, 0].cpu()
    running = running_var.cpu().double() + eps
    return float(((mm + (((q - mm).clamp(min=0) + eps).sqrt() - running.sqrt()).square()) / running).mean())


def _recentred(sums: NDArray[np.float64], offset: Tensor | float) -> NDArray[np.float64]:
    """The sums after adding c to every value: m → m + c and q → q + 2cm + c²."""
    c = np.asarray(offset)
    if not c.any():
        return sums
    n, m, q, mm, qq, mq = sums
    rest = 2 * c * m + c * c * n
    qq = qq + 4 * c * mq + 4 * c * c * mm + 2 * c * c * q + 4 * c**3 * m + c**4 * n
    mq = mq + 2 * c * mm + c * q + 3 * c * c * m + c**3 * n
    return np.stack([n, m + c * n, q + rest, mm + rest, qq, mq])


def batch_norm_drift(layer: Any, x: Tensor) -> Drift:
    """The drift of a BatchNorm layer on a batch `x` of its inputs, which needs at least two samples.

    >>> x = torch.randn(4096, 8, generator=torch.Generator().manual_seed(0))
    >>> [round(batch_norm_drift(nn.BatchNorm1d(8), x + shift).drift, 1) for shift in (0, 2)]
    [0.0, 2.0]
    """
    if not is_batch_norm(layer) or layer.running_mean is None:
        raise TypeError(f"layer must be a BatchNorm that tracks running statistics, got {layer!r}")
    if x.ndim < 2 or len(x) < 2 or x.shape[1] != len(layer.running_mean):
        raise ValueError(
            f"x must have shape (2 or more, {len(layer.running_mean)}, ...), got {tuple(x.shape)}"
        )
    sums = sample_moments(x.detach(), layer.running_mean)
    return drift_from_moments([(0.0, sums)], layer.running_var, layer.eps)
