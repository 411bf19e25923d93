"""Least-squares fits of a rational function to an activation's shape."""

from collections.abc import Callable

import torch
from torch import Tensor

from lightning_nnlab.nn._rational import pole_free

Coefficients = tuple[tuple[float, ...], tuple[float, ...]]


def fit_rational(
    target: Callable[[Tensor], Tensor],
    degrees: tuple[int, int],
    interval: tuple[float, float],
    safe: bool = True,
) -> Coefficients:
    """The numerator and denominator, lowest power first, that follow `target` on `interval`.

    Reweighted linear fits (Sanathanan and Koerner) give a start. Levenberg–Marquardt then refines the
    denominator inside the pole-free region, solving for the best numerator at each trial. `safe` says how
    `rational` will read an odd leading term; such a denominator without it has a root, which the fit keeps
    off the interval. Nothing here is random.

    >>> _, denominator = fit_rational(lambda x: x / (1 + 2 * x * x), (1, 2), (-3.0, 3.0))
    >>> round(denominator[2], 6)
    2.0
    """
    with torch.device("cpu"), torch.no_grad():
        x = torch.linspace(*interval, 601, dtype=torch.float64)
        y = target(x.clone())
        if not isinstance(y, Tensor) or y.shape != x.shape or not y.isfinite().all():
            raise ValueError(f"the shape to fit must give one finite value for each input in {interval}")
        y = y.double()
        reach = x.abs().max()  # powers of x/reach keep the columns comparable
        units = [reach ** -torch.arange(degree + 1.0, dtype=x.dtype) for degree in degrees]
        upper, lower = ((x / reach)[:, None] ** torch.arange(degree + 1) for degree in degrees)
        if degrees[1] % 2 and safe:
            lower[:, -1].abs_()
        bounded = torch.tensor([k % 2 == 1 and k < degrees[1] for k in range(degrees[1] + 1)])

        def complete(free: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            """The best numerator for b₁…bₙ = `free`, the guarded denominator, and the residual."""
            b = torch.cat([free.new_ones(1), free])
            # Start a little inside the guard: on its edge a coefficient would get no gradient.
            b = pole_free(torch.where(bounded, b * 1.001, b.abs().clamp_min(1e-3)) * units[1]) / units[1]
            b = torch.where(bounded, b / 1.001, b)
            q = lower @ b
            design = upper / q.clamp_min(1e-6)[:, None]
            a = _solve(design, y)
            return a, b, design @ a - y + 1e3 * (0.05 - q).relu() * (not safe)

        weights = torch.ones_like(x)
        for _ in range(10):
            design = torch.cat([upper, -y[:, None] * lower[:, 1:]], dim=1)
            linear = _solve(design * weights[:, None], y * weights)[degrees[0] + 1 :]
            weights = 1 / (1 + lower[:, 1:] @ linear).abs().clamp_min(1e-3)
        # The linear start can have poles, which the guard turns into a poor shape: also try 1 + x² + x⁴ + ….
        starts = linear, (torch.arange(degrees[1], dtype=x.dtype) % 2).clamp_min(0.01)
        fits = [complete(_minimise(lambda free: complete(free)[2], complete(s)[1][1:])) for s in starts]
        a, b, _ = min(fits, key=lambda fit: float(fit[2].square().sum()))
        return tuple((a * units[0]).tolist()), tuple((b * units[1]).tolist())


def _solve(matrix: Tensor, vector: Tensor) -> Tensor:
    return torch.linalg.lstsq(matrix, vector[:, None], driver="gelsd").solution[:, 0]


def _minimise(residual: Callable[[Tensor], Tensor], point: Tensor) -> Tensor:
    """Levenberg–Marquardt with a finite-difference Jacobian, which sees through the guard's clamps."""
    error, damping = residual(point), 1e-3
    for _ in range(40):
        steps = torch.diag(1e-6 * point.abs().clamp_min(1))
        jacobian = torch.stack([(residual(point + step) - error) / step.sum() for step in steps], dim=1)
        curvature = jacobian.T @ jacobian
        while damping < 1e6:
            trial = point - _solve(curvature + damping * curvature.diag().diag(), jacobian.T @ error)
            trial_error = residual(trial)
            if trial_error.norm() < error.norm():
                break
            damping *= 10
        else:
            break
        settled = trial_error.norm() > 0.9999 * error.norm()
        point, error, damping = trial, trial_error, damping / 10
        if settled:
            break
    return point
