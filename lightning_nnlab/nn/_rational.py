"""Rational activations P(x)/Q(x) (Boullé, Nakatsukasa and Townsend 2020, arXiv 2004.01902).

Coefficients are listed lowest power first throughout.
"""

import math
from typing import Any

import torch
from torch import Tensor

from lightning_nnlab._torch.elementwise import blocks, is_plain, is_plain_backward, working_dtype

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
    if numerator.dtype != dtype or denominator.dtype != dtype:
        numerator, denominator = numerator.to(dtype), denominator.to(dtype)
    plain = is_plain(x, numerator, denominator)
    if safe and not (plain and denominator.is_cpu and _is_pole_free(denominator.tolist())):
        denominator = pole_free(denominator)
    fold = safe and denominator.shape[0] % 2 == 0
    if plain and _powers_fit(x, max(numerator.shape[0], denominator.shape[0]) - 1):
        return _Kernel.apply(x, numerator, denominator, fold)
    return _formula(x, numerator, denominator, fold)


def _is_pole_free(b: list[float]) -> bool:
    """Whether `pole_free` would change nothing: a microsecond's work that saves it a dozen operations."""
    top = len(b) - 1
    if b[0] < MIN_CONSTANT or min(b[2::2] + b[-1:]) < MIN_EVEN:
        return False
    return all(abs(b[k]) < _odd_limit(k, top) * math.sqrt(b[k - 1] * b[k + 1]) for k in range(1, top, 2))


def _powers_fit(x: Tensor, degree: int) -> bool:
    """Whether x to this power stays well inside float32, so that Horner's rule needs no rescaling."""
    if not x.is_cpu:
        return degree <= 6  # looking would stall the device; this covers all of float16's range
    if not (x.numel() and x.ndim):
        return False
    low, high = x.detach().aminmax()
    return max(-low.item(), high.item()) < 1e30 ** (1 / degree)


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


def _horner(coefficients: tuple[Tensor, ...], x: Tensor, first: Tensor) -> Tensor:
    """The polynomial at `x`. The leading coefficient meets `first`, which is x or |x|."""
    total = (first * coefficients[-1]).add_(coefficients[-2])  # addcmul is slow with two scalars
    for coefficient in coefficients[-3::-1]:
        torch.addcmul(coefficient, total, x, out=total)
    return total


class _Kernel(torch.autograd.Function):
    """Works in place on cache-sized blocks, and keeps only its inputs for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, numerator: Tensor, denominator: Tensor, fold: bool) -> Tensor:
        ctx.save_for_backward(x, numerator, denominator)
        ctx.fold = fold
        a, b = numerator.unbind(), denominator.unbind()
        y = torch.empty_like(x)
        for part, out in blocks(x, y):
            if part.dtype != numerator.dtype:
                part = part.to(numerator.dtype)
            torch.div(_horner(a, part, part), _horner(b, part, part.abs() if fold else part), out=out)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, numerator, denominator = ctx.saved_tensors
        upper, lower = numerator.shape[0], denominator.shape[0]
        a, b = numerator.unbind(), denominator.unbind()
        if is_plain_backward(grad):
            grad_x = torch.empty_like(x)
            parts = [_gradients(part, g, a, b, ctx.fold, out)[1] for part, g, out in blocks(x, grad, grad_x)]
            sums = parts[0] if len(parts) == 1 else torch.stack(parts).sum(0)
        else:
            grad_x, sums = _gradients(x, grad, a, b, ctx.fold, None)
        grad_a, grad_b = sums.split_with_sizes((upper, lower))
        return grad_x, grad_a, -grad_b, None


def _gradients(
    x: Tensor, grad: Tensor, a: tuple[Tensor, ...], b: tuple[Tensor, ...], fold: bool, out: Tensor | None
) -> tuple[Tensor, Tensor]:
    """With w = grad/Q and v = w·P/Q: the input's gradient w·P′ − v·Q′, and the sums of w·xᵏ, then of v·xᵏ.

    Given `out`, it works in place. Without, autograd can differentiate it again.
    """
    in_place = out is not None
    if x.dtype != a[0].dtype:
        x = x.to(a[0].dtype)
    p, p_slope = _with_slope(a, x, False, in_place)
    q, q_slope = _with_slope(b, x, fold, in_place)
    y = torch.div(p, q, out=p if in_place else None)
    w = torch.div(grad, q, out=q if in_place else None)
    grad_x = torch.mul(torch.addcmul(p_slope, y, q_slope, value=-1), w, out=out)
    v = torch.mul(y, w, out=y if in_place else None)
    sums = []
    for weight, count, folded in ((w, len(a), False), (v, len(b), fold)):
        for power in range(count):
            if power:
                factor = x.abs() if folded and power == count - 1 else x
                weight = weight.mul_(factor) if in_place else weight * factor
            sums.append(weight.sum())
    return grad_x, torch.stack(sums)


def _with_slope(c: tuple[Tensor, ...], x: Tensor, fold: bool, in_place: bool) -> tuple[Tensor, Tensor]:
    """A polynomial and its derivative, by Horner's rule on both."""
    slope = c[-1] * x.sign() if fold else c[-1]
    value = (x * slope).add_(c[-2])
    for step, coefficient in enumerate(c[-3::-1]):
        slope = torch.addcmul(value, slope, x, out=slope if in_place and step else None)
        value = torch.addcmul(coefficient, value, x, out=value if in_place else None)
    return value, slope
