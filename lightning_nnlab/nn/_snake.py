"""Snake, x + sin²(ax)/a (Ziyin, Hartwig and Ueda 2020, arXiv 2006.08195), and its moments."""

import math
from typing import Any

import torch
from torch import Tensor

from lightning_nnlab._torch.checks import check_choice, check_number
from lightning_nnlab._torch.elementwise import blocks, is_eager, is_plain, is_plain_backward, working_dtype

_SMALL = 1 << 16  # elements


def snake(x: Tensor, a: Tensor) -> Tensor:
    """x + sin²(ax)/a, which is x at a = 0. `a` must broadcast to the shape of `x`.

    Half-precision input is computed in float32, and the result has the dtype of `x`.

    >>> snake(torch.tensor([0.0, 1.0, 2.0]), torch.tensor(0.0))
    tensor([0., 1., 2.])
    """
    if _is_small(x, a):
        sine = (a * x).sin()
        return x + sine * sine / a
    a = a.to(working_dtype(x))
    if not is_plain(x, a):
        return _formula(x, a)
    a.expand_as(x)  # raises if `a` would enlarge the result
    # Type promotion ignores a scalar, and would leave half precision as it is.
    return _Kernel.apply(x, a[None] if x.ndim and not a.ndim else a)


def _is_small(x: Tensor, a: Tensor) -> bool:
    """Whether Python's overhead would outweigh the kernel's savings, and dividing by `a` is accurate."""
    if not (is_eager() and type(x) is Tensor and x.is_cpu and 0 < x.numel() <= _SMALL):
        return False
    return x.dtype is a.dtype and x.itemsize >= 4 and a.data.abs().min().item() > 0.01


def _formula(x: Tensor, a: Tensor) -> Tensor:
    """Snake as x + x·sin(u)·sinc(u) with u = ax, which autograd can differentiate any number of times."""
    wide = x.to(a.dtype)
    angle = a * wide
    sine = angle.sin()
    return (wide + wide * sine * _sinc(angle, sine)).to(x.dtype)


def _sinc(u: Tensor, sine: Tensor) -> Tensor:
    """sin(u)/u. The series takes over near 0, where the quotient's derivatives cancel to noise."""
    near = u.abs() < 0.05
    small = torch.where(near, u, 0.0).square()
    series = 1 + small * (-1 / 6 + small * (1 / 120 - small * (1 / 5040)))
    return torch.where(near, series, sine / torch.where(near, 1.0, u))


class _Kernel(torch.autograd.Function):
    """Works in place on cache-sized blocks, and keeps only its inputs for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor) -> Tensor:
        ctx.save_for_backward(x, a)
        # Moving a off 0 changes nothing that rounding leaves visible, and sin(ax)/a then has its limit, x.
        tiny = 1e-20 if a.dtype == torch.float32 else 1e-150
        ctx.nonzero = nonzero = a.masked_fill(a.abs() < tiny, tiny)
        y = torch.empty_like(x)
        for x_part, y_part, a_part, divisor in blocks(x, y, a, nonzero):
            sine = (x_part * a_part).sin_()
            torch.addcdiv(x_part, sine.square_(), divisor, out=y_part)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """∂/∂x = 1 + 2·sin(u)·cos(u), and ∂/∂a = r·(2x·cos(u) − r) with r = sin(u)/a."""
        x, a = ctx.saved_tensors
        learnable = ctx.needs_input_grad[1]
        if not is_plain_backward(grad):
            wide = x.to(a.dtype)
            angle = a * wide
            sine, cosine = angle.sin(), angle.cos()
            grad_x = torch.addcmul(grad, grad, sine * cosine, value=2)
            if not learnable:
                return grad_x, None
            ratio = wide * _sinc(angle, sine)
            return grad_x, (grad * ratio * (2 * wide * cosine - ratio)).sum_to_size(a.shape)
        grad_x, grad_a = torch.empty_like(x), torch.zeros_like(a)
        for x_part, g, out_x, a_part, out_a in blocks(x, grad, grad_x, ctx.nonzero, grad_a):
            angle = x_part * a_part
            sine, cosine = angle.sin(), angle.cos_()
            torch.addcmul(g, g, sine * cosine, value=2, out=out_x)
            if learnable:
                ratio = sine.div_(a_part)
                torch.addcmul(ratio, x_part, cosine, value=-2, out=cosine)
                out_a -= cosine.mul_(ratio).mul_(g).sum_to_size(a_part.shape)
        return grad_x, grad_a if learnable else None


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


def snake_scales(a: float, correction: str = "stable") -> tuple[float, float]:
    """The weights' gain and the biases' standard deviation for a layer that is fed by Snake.

    With m(q) the second moment of Snake's output for an input of variance q, a wide layer maps q to
    gain²·m(q) + std². "none" has gain 1, "variance" divides by the output's variance, and "second_moment" by
    m(1), which makes q = 1 a fixed point. But for a below 0.66 the map's slope there exceeds 1, so at any
    real width the signal drifts off, mostly to zero; and at any a the gradient grows with depth. "stable"
    takes the largest gain at which neither happens, and makes up the rest of the variance with the biases.

    >>> [round(value, 3) for value in snake_scales(0.5)], round(snake_scales(0.5, "second_moment")[0], 3)
    ([0.824, 0.282], 0.859)
    """
    mean, moment = snake_moments(check_number("a", a))
    slope = 1 + math.exp(-2 * a * a) - math.exp(-8 * a * a)  # m′(1)
    gradient = 1 - math.expm1(-8 * a * a) / 2  # E[snake′(z)²]
    divisors = {
        "stable": max(moment, slope, gradient),
        "second_moment": moment,
        "variance": moment - mean**2,
        "none": 1.0,
    }
    divisor = divisors[check_choice("correction", correction, divisors)]
    return divisor**-0.5, math.sqrt(1 - moment / divisor) if correction == "stable" else 0.0
