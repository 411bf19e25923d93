"""Rational activations P(x)/Q(x) (Boullé, Nakatsukasa and Townsend 2020, arXiv 2004.01902).

Coefficients are listed lowest power first throughout.
"""

import torch
from torch import Tensor

from lightning_nnlab.functional._elementwise import working_dtype

MIN_CONSTANT = 1e-3  # the least b₀, and so the scale of the least denominator
MIN_EVEN = 1e-12  # the least b₂, b₄, …: keeps the square root in the bound differentiable
MAX_SHARE = 0.95  # how much of its even neighbours an odd term may cancel


def pole_free(denominator: Tensor) -> Tensor:
    """Move a denominator's coefficients, only if need be, to where it is positive on the whole line.

    Even coefficients are made positive. Each odd one is clamped so that it cancels at most 95% of its two
    even neighbours, by |b₁x| ≤ 0.95·(b₀ + b₂x²) when |b₁| ≤ 0.95·2√(b₀b₂); an even term between two odd
    ones lends half to each. The guard acts on the coefficients and not on Q(x), so the activation stays
    smooth. A leading odd term has no upper neighbour: it is made positive, and `rational` takes |x|ⁿ for it.

    >>> pole_free(torch.tensor([1.0, 0.5, 4.0]))
    tensor([1.0000, 0.5000, 4.0000])
    >>> pole_free(torch.tensor([1.0, 9.0, -4.0]))
    tensor([1.0000, 3.8000, 4.0000])
    """
    b = list(denominator.unbind())
    top = len(b) - 1
    for k in range(top + 1):
        if k % 2 == 0 or k == top:
            b[k] = b[k].abs().clamp_min(MIN_EVEN if k else MIN_CONSTANT)
    for k in range(1, top, 2):
        bound = _odd_limit(k, top) * b[k - 1].sqrt() * b[k + 1].sqrt()
        b[k] = b[k].clamp(-bound, bound)
    return torch.stack(b)


def _odd_limit(k: int, top: int) -> float:
    """The largest |b[k]| / √(b[k−1]·b[k+1]) allowed in a denominator of degree `top`."""
    shared_neighbours = (k > 1) + (k + 2 < top)
    return 2 * MAX_SHARE * 0.5 ** (shared_neighbours / 2)


def rational(x: Tensor, numerator: Tensor, denominator: Tensor, *, safe: bool = True) -> Tensor:
    """P(x)/Q(x), elementwise. With `safe`, Q's coefficients pass through `pole_free` first.

    Half-precision input is computed in float32, and the result has the dtype of `x`.

    >>> rational(torch.tensor([1.0, 2.0]), torch.tensor([0.0, 1.0]), torch.tensor([1.0, 0.0, 1.0]))
    tensor([0.5000, 0.4000])
    """
    dtype = working_dtype(x)
    numerator, denominator = numerator.to(dtype), denominator.to(dtype)
    if safe:
        denominator = pole_free(denominator)
    return _formula(x, numerator, denominator, safe and len(denominator) % 2 == 0)


def _formula(x: Tensor, numerator: Tensor, denominator: Tensor, fold: bool) -> Tensor:
    """P/Q with both divided by powers of s = max(1, |x|), so that no power of x overflows.

    The value does not depend on s, so treating s as a constant leaves every derivative exact.
    `fold` takes |x|ⁿ for the denominator's leading term.
    """
    wide = x.to(numerator.dtype)
    scale = wide.detach().abs().clamp_min(1)
    inverse = scale.reciprocal()
    unit = wide * inverse

    def horner(coefficients: Tensor, first: Tensor) -> Tensor:
        *lower, total = coefficients.unbind()
        power = inverse
        for step, coefficient in enumerate(reversed(lower)):
            total = total * (unit if step else first) + coefficient * power
            power = power * inverse
        return total

    y = horner(numerator, unit) / horner(denominator, unit.abs() if fold else unit)
    excess = len(numerator) - len(denominator)
    for _ in range(abs(excess)):
        y = y * (scale if excess > 0 else inverse)
    return y.to(x.dtype)
