"""The leading eigenvectors of a covariance, from a stream of rows and in bounded memory."""

from typing import NamedTuple

import torch
from torch import Tensor

from lightning_nnlab._torch.devices import in_float64


class Spectrum(NamedTuple):
    """The covariance of each group of a layer's inputs, as its leading eigenpairs, in float64."""

    variances: Tensor
    """(groups, rank), largest first."""
    directions: Tensor
    """(groups, rank, dimensions). Unit rows, or zero where the data has no variance."""
    mean: Tensor
    """(groups, dimensions)."""
    weight: float
    """How many rows it stands for."""


def covariance_spectrum(
    rows: Tensor, rank: int | None = None, previous: Spectrum | None = None, keep: float = 1.0
) -> Spectrum:
    """The spectrum of `rows` (groups, count, dimensions), pooled with `keep` times the `previous` one.

    With `rank` below the dimensions this is incremental PCA, and no matrix of dimensions² is built unless
    there are more rows than dimensions. At full rank it is exact.

    >>> covariance_spectrum(torch.tensor([[[2.0, 0], [-2, 0], [0, 1], [0, -1]]])).variances
    tensor([[2.0000, 0.5000]], dtype=torch.float64)
    """
    rows = in_float64(rows)
    weight, mean = float(rows.shape[1]), rows.mean(1)
    factor = rows - mean[:, None]  # the scatter matrix is factorᵀ·factor
    if previous is not None:
        old, new = keep * previous.weight, weight
        weight = old + new
        shift = (mean - previous.mean) * (old * new / weight) ** 0.5
        scaled = (old * previous.variances).sqrt()[..., None] * previous.directions
        factor = torch.cat([scaled, factor, shift[:, None]], 1)
        mean = (old * previous.mean + new * mean) / weight
    tall = factor.shape[1] >= factor.shape[2]
    values, vectors = torch.linalg.eigh(factor.mT @ factor if tall else factor @ factor.mT)
    values, directions = values.flip(-1)[:, :rank], vectors.flip(-1)[..., :rank].mT
    values = values * (values > 1e-12 * values[:, :1])  # the rest is rounding error
    if not tall:
        directions = torch.nn.functional.normalize(directions @ factor, dim=-1)
    # A fixed rule for the signs makes results repeatable, and lets alike groups be pooled.
    ramp = torch.linspace(1, 2, directions.shape[-1], dtype=torch.float64, device=rows.device).square()
    signs = torch.where(directions @ ramp < 0, -1.0, 1.0) * (values > 0)
    return Spectrum(values / weight, directions * signs[..., None], mean, weight)
