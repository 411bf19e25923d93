"""Snake, x + sin²(ax)/a (Ziyin, Hartwig and Ueda 2020, arXiv 2006.08195), and its moments."""

import math

import torch
from torch import Tensor

from lightning_nnlab.functional._elementwise import working_dtype


def snake(x: Tensor, a: Tensor) -> Tensor:
    """x + sin²(ax)/a, which is x at a = 0. `a` must broadcast to the shape of `x`.

    Half-precision input is computed in float32, and the result has the dtype of `x`.

    >>> snake(torch.tensor([0.0, 1.0, 2.0]), torch.tensor(0.0))
    tensor([0., 1., 2.])
    """
    dtype = working_dtype(x)
    if a.dtype != dtype:
        a = a.to(dtype)
    wide = x.to(dtype)
    angle = a * wide
    return (wide + wide * angle.sin() * _sinc(angle)).to(x.dtype)


def _sinc(u: Tensor) -> Tensor:
    """sin(u)/u. The series takes over near 0, where the quotient's derivatives cancel to noise."""
    near = u.abs() < 0.05
    small, large = torch.where(near, u, 0.0).square(), torch.where(near, 1.0, u)
    return torch.where(near, 1 - small / 6 * (1 - small / 20 * (1 - small / 42)), large.sin() / large)


def snake_moments(a: float) -> tuple[float, float]:
    """The mean and the second moment of Snake's output for a standard normal input.

    >>> [round(moment, 4) for moment in snake_moments(0.5)]
    [0.3935, 1.3546]
    """
    square = a * a
    if square < 1e-12:
        return a, 1.0
    return -math.expm1(-2 * square) / (2 * a), 1 + (math.expm1(-8 * square) - 4 * math.expm1(-2 * square)) / (
        8 * square
    )
