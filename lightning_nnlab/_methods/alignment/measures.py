"""Alignment of a layer's weights with its inputs (Maennel et al. 2020, arXiv 2006.10455)."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_nnlab._methods.alignment.patches import Filtering, filters, input_patches
from lightning_nnlab._methods.alignment.spectrum import Spectrum, covariance_spectrum
from lightning_nnlab._torch.random_state import keyed_generator

MAX_DIRECTIONS = 64
_RANDOM_BASES = 32
_SAME_EIGENVALUE = 0.05  # closer than this, sampling noise decides the individual eigenvectors


class Alignment(NamedTuple):
    """A layer's figures, taken in its top `directions` data directions. One that is undefined is NaN."""

    misalignment: float
    """The paper's M(Σx, Σw). 0 when the eigenspaces agree."""
    ratio: float
    """`misalignment` ÷ its mean over random bases. About 1 for an untrained layer."""
    energy: float
    """The weights' share of energy in these directions ÷ chance. About 1 for an untrained layer."""
    directions: int
    sigma: Tensor
    """The data's standard deviation along each known direction, largest first."""
    transfer: Tensor
    """f(σ): the weights' root mean square along the same directions."""


def misalignment(data_covariance: Tensor, weight_covariance: Tensor, tolerance: float = 1e-6) -> float:
    """M(A, B) = Σᵢ [√(tr(PᵢB)·tr(PᵢB⁻¹)) − dᵢ], over A's eigenspaces Pᵢ of dimension dᵢ.

    Eigenvalues of A within a relative `tolerance` share an eigenspace. B must be positive definite.

    >>> round(misalignment(torch.diag(torch.tensor([2.0, 1])), torch.tensor([[5.0, 3], [3, 5]])), 6)
    0.5
    """
    if (
        data_covariance.ndim != 2
        or not data_covariance.shape == data_covariance.mT.shape == weight_covariance.shape
    ):
        shapes = tuple(data_covariance.shape), tuple(weight_covariance.shape)
        raise ValueError(f"the covariances must be square and of one size, got {shapes[0]} and {shapes[1]}")
    values, vectors = torch.linalg.eigh(data_covariance.cpu().double())
    directions = vectors.flip(-1).mT[None]
    scores = _misalignments(weight_covariance.cpu().double(), directions, values.flip(-1), tolerance)
    if scores is None:
        raise ValueError(
            "weight_covariance must be positive definite, which takes more filters than dimensions"
        )
    return float(scores)


def layer_alignment(layer: Filtering, x: Tensor, max_patches: int = 8192) -> Alignment:
    """Measure a Linear or Conv1d/2d/3d layer against a batch `x` of its inputs."""
    if not isinstance(layer, Filtering):
        raise TypeError(f"layer must be a Linear or Conv1d/2d/3d, got {type(layer).__name__}")
    rows = input_patches(layer, x.detach(), max_patches, keyed_generator("alignment")).cpu()
    if not (rows.numel() and rows.isfinite().all()):
        raise ValueError("x must be finite and not empty")
    return alignment(filters(layer, layer.weight.detach().cpu()), covariance_spectrum(rows))


def alignment(weights: Tensor, spectrum: Spectrum) -> Alignment:
    """Measure `weights` (groups, filters, dimensions) against the spectrum of their inputs.

    Σw is singular in most real layers, so the filters are projected on the top min(dimensions, filters/4, 64)
    data directions. Each group is projected on its own directions, and the groups are then pooled.
    """
    weights = weights.double()
    groups, per_group, _ = weights.shape
    variances = spectrum.variances.mean(0)
    known = int((variances > 0).sum())
    coordinates = (weights @ spectrum.directions[:, :known].mT).flatten(0, 1)
    power = coordinates.square().mean(0)
    k = min(known, max(1, groups * per_group // 4), MAX_DIRECTIONS)
    energy = float(power[:k].mean() / weights.square().mean())
    score = control = math.nan
    if k > 1:
        top = coordinates[:, :k]
        scores = _misalignments(top.T @ top, _bases(k).to(top.device), variances[:k], _SAME_EIGENVALUE)
        if scores is not None:
            score, control = float(scores[0]), float(scores[1:].mean())
    ratio = score / control if control > 1e-12 else math.nan
    return Alignment(score, ratio, energy, k, variances[:known].sqrt(), power.sqrt())


def _misalignments(covariance: Tensor, bases: Tensor, eigenvalues: Tensor, tolerance: float) -> Tensor | None:
    """M for each of `bases` (count, k, k), whose rows stand for the descending `eigenvalues`."""
    cholesky, failed = torch.linalg.cholesky_ex(covariance)
    if failed or cholesky.diagonal().min() < 1e-7 * cholesky.diagonal().max():
        return None
    spaces, first, count = [], math.inf, -1
    for value in eigenvalues.tolist():
        if value < first * (1 - tolerance):
            first, count = value, count + 1
        spaces.append(count)
    members = nn.functional.one_hot(torch.tensor(spaces)).to(covariance)
    direct = ((bases @ covariance) * bases).sum(-1) @ members
    inverse = ((bases @ torch.cholesky_inverse(cholesky)) * bases).sum(-1) @ members
    return ((direct * inverse).sqrt().sum(-1) - len(eigenvalues)).clamp(min=0)


@lru_cache(maxsize=8)
def _bases(k: int) -> Tensor:
    """The identity, followed by random orthonormal bases."""
    draws = torch.randn(_RANDOM_BASES, k, k, dtype=torch.float64, generator=keyed_generator("bases"))
    return torch.cat([torch.eye(k, dtype=torch.float64)[None], torch.linalg.qr(draws).Q.mT])
