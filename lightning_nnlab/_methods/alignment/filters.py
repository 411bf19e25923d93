"""Giving random filters a covariance, and telling random filters from trained ones."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_nnlab._methods.alignment.spectrum import Spectrum

TRANSFERS: dict[str, Callable[[Tensor], Tensor]] = {
    "peaked": lambda sigma: (sigma + 0.1) / (sigma.square() + 1),
    "whiten": lambda sigma: (sigma.square() + 1).rsqrt(),
}
"""Our own choices of f. Their argument is σ ÷ its root mean square over all directions."""


def reshaped(weights: Tensor, spectrum: Spectrum, transfer: Callable[[Tensor], Tensor]) -> Tensor:
    """w ← Σᵢ f(σᵢ)·(vᵢᵀw)·vᵢ for `weights` (groups, filters, dimensions), scaled back to their norm.

    The coordinates vᵢᵀw of isotropic filters are the zᵢ of the method, so nothing new is drawn, and the result
    does not depend on the signs or order of the vᵢ. Directions that the spectrum lacks have σ = 0.
    """
    weights, directions = weights.double(), spectrum.directions
    unit = (spectrum.variances.sum(1, keepdim=True) / weights.shape[-1]).sqrt()
    sigma = torch.nn.functional.pad(spectrum.variances.sqrt() / unit.where(unit > 0, 1), (0, 1))
    gains = torch.as_tensor(transfer(sigma), dtype=torch.float64)
    if gains.shape != sigma.shape or not (gains.isfinite() & (gains >= 0)).all():
        raise ValueError("transfer must give one finite number, at least 0, for each σ, and σ can be 0")
    known, rest = gains[:, None, :-1], gains[:, None, -1:]
    new = rest * weights + ((weights @ directions.mT) * (known - rest)) @ directions
    before, after = (x.norm(dim=(1, 2), keepdim=True) for x in (weights, new))
    return torch.where((after > 0) & (unit[..., None] > 0), new * (before / after), weights)
