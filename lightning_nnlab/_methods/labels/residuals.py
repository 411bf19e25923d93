"""Which real-valued targets are wrong: those far from their predictions, for the noise of their region."""

import math

import torch
from torch import Tensor

from lightning_nnlab._methods.labels.probabilities import chunks, drawn
from lightning_nnlab._methods.labels.scores import LabelScores

_NORMAL = 1.4826  # a normal distribution's deviation, over its median absolute deviation
_FAR, _NEAR = 5.0, 0.7
_FITTED_ROWS, _BINS, _RIDGE, _NEIGHBOURS = 4096, 8, 100.0, 64
_LEAST_GAIN = 0.9


def deviation(errors: Tensor) -> Tensor:
    """Of each column of absolute errors, unmoved by the largest ones."""
    return (_NORMAL * errors.nanmedian(0).values).clamp_(min=1e-20)


def spread(values: Tensor) -> Tensor:
    """The same for values about their centre. Where most of them are equal, it is their mean distance from it."""
    usual = deviation(distances := (values - values.nanmedian(0).values).abs_())
    return usual.where(usual > 1e-19, distances.nanmean(0))


def score_values(values: Tensor, expected: Tensor, inputs: Tensor) -> LabelScores:
    """All are (samples, columns). The score is the error in local deviations, less 5, and `suggested` its column."""
    errors = (values - expected).abs_()
    # Noise cannot be smaller than a hundredth of the values' spread, or an exact formula would have errors.
    least = 0.01 * spread(values)
    columns = [
        _in_deviations(errors[:, at], expected[:, at], inputs, float(least[at])) for at in range(len(least))
    ]
    distance, column = torch.stack(columns, 1).max(1)
    if not _beats_a_constant(values, errors):
        return LabelScores(distance - _FAR, column, torch.zeros(len(values), dtype=torch.bool), math.nan)
    # Errors stand apart, while even heavy-tailed noise has more samples just below a limit than beyond it.
    limit = _FAR
    while 2 * int((distance > limit).count_nonzero()) < int((distance > _NEAR * limit).count_nonzero()):
        limit /= _NEAR
    flagged = distance > limit
    return LabelScores(distance - _FAR, column, flagged, float(flagged.float().mean()))


def _beats_a_constant(values: Tensor, errors: Tensor) -> bool:
    """In some column's mean error, in which no wild value counts for more than five spreads."""
    distances, most = (values - values.nanmedian(0).values).abs_(), _FAR * spread(values)
    return bool((errors.minimum(most).nanmean(0) < _LEAST_GAIN * distances.minimum(most).nanmean(0)).any())


def _in_deviations(errors: Tensor, expected: Tensor, inputs: Tensor, least: float) -> Tensor:
    """The log of the noise is fitted as a sum of steps in the prediction and in each input.

    That misses noise which depends on inputs jointly, so a large error is also compared with its neighbours'.
    """
    known = errors.isfinite().nonzero()[:, 0]
    if not len(picks := known[drawn(len(known), _FITTED_ROWS)]):
        return torch.zeros_like(errors)

    def features(rows: Tensor | slice) -> Tensor:
        return torch.cat([expected[rows, None], inputs[rows].float().nan_to_num(0)], 1)

    edges = features(picks).quantile(torch.arange(1, _BINS) / _BINS, 0).T.contiguous()

    def steps(rows: Tensor | slice) -> Tensor:
        return torch.searchsorted(edges, features(rows).T.contiguous()).T + _BINS * torch.arange(len(edges))

    design = torch.zeros(len(picks), _BINS * len(edges)).scatter_(1, steps(picks), 1)
    factor = torch.linalg.cholesky(design.T @ design + _RIDGE * torch.eye(design.shape[1]))
    target = logs = (errors[picks] + 0.3 * errors[picks].median() + 1e-20).log()
    for _ in range(2):  # the second fit is without the pull of the wrong values
        heights = torch.cholesky_solve(design.T @ (target - target.mean())[:, None], factor)[:, 0]
        target = logs.minimum(target.mean() + design @ heights + 1.2)
    noise = torch.cat([heights[steps(at)].sum(1).exp_() for at in chunks(len(errors), 4 * len(edges))])
    distance = (errors / (noise * deviation(errors[picks] / noise[picks])).clamp_(min=least)).nan_to_num_(0)
    large, around, usual = (distance > _NEAR * _FAR).nonzero()[:, 0], heights[steps(picks)], distance[picks]
    for at in chunks(len(large), len(picks) // 16):
        near = torch.cdist(heights[steps(large[at])], around).topk(
            min(_NEIGHBOURS, len(picks)), largest=False
        )
        distance[large[at]] /= deviation(usual[near.indices].T).clamp_(min=1)
    return distance
