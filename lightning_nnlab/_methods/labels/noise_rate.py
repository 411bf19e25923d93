"""How many labels are wrong, from where a classifier disputes them.

A classifier's own mistakes lie where it is unsure, and wrong labels lie everywhere. So there are wrong labels if its
surest predictions hold more disputes than its own mistakes would put there.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_nnlab._torch.random_state import keyed_generator

MOST_DOUBT = 0.18
"""A classifier that expects more errors of itself cannot tell wrong labels from them."""
# Classes that are fitted to a network's own predictions expect too few errors: by these factors, usually and at most.
_UNDERSTATED, _MOST_UNDERSTATED = 2.0, 20.0
# Real data has easy samples, which leave its surest cleaner than Gaussian logits would. But mistakes on held-out
# samples are often sure ones, and so are early mistakes, which disputes that the network has since learned may be.
_EASY, _HARD = 0.85, 1.15
# The surest must hold this much of their share of the disputes, and may hold as little as the second figure of their
# share of the wrong labels. Training on a wrong label makes the network less sure of that sample.
_TRAINED_ON, _HELD_OUT = (0.25, 0.25), (0.4, 0.8)
_SIGMAS = 2.0
# For samples with many labels: how many far disputes for each near one, or which share of sure ones, are too many.
_SPOTS_TRAINED_ON, _SPOTS_HELD_OUT = (1.0, 0.06), (3.0, 0.25)
_FALSE_FLAGS = 0.4


def most_suspect(score: Tensor, count: int) -> Tensor:
    """The top of the ranking, and never below a score of 0."""
    values = score[score > 0].numpy()
    count = min(count, len(values))
    return score >= (float(np.partition(values, -count)[-count]) if count > 0 else math.inf)


class Predictions(NamedTuple):
    """What a classifier says of each sample without regard to its label."""

    likeliest: Tensor
    sureness: Tensor
    """The log-odds of that class against the next."""
    doubt: float
    """The error rate that it expects of itself."""


def estimate(given: Tensor, predictions: Predictions, suspect: float, fitted: Tensor | None) -> float:
    """The share of wrong labels: 0 if the surest samples show none, and NaN if the classifier is too weak to tell.

    `suspect` is the share of the samples whose scores speak against their labels. `fitted` are the labels that the
    network now fits, unless they are held out.
    """
    likeliest, sureness, doubt = predictions
    disputed, (least, shows) = (given != likeliest).numpy(), _HELD_OUT if fitted is None else _TRAINED_ON
    if doubt > MOST_DOUBT:
        return math.nan
    rate, classes = float(disputed.mean()), _confused_among(given, likeliest)
    errors = min(rate, _MOST_UNDERSTATED * doubt)
    surest = _surest(sureness.numpy(), errors)
    shown = surest[disputed[surest]]
    explained = max(_sure_mistakes(errors, classes, errors), least * min(rate, suspect))
    hard = 1.0 if fitted is None or not len(shown) else float(fitted.numpy()[shown].mean())
    if not _exceeds(len(shown), len(surest) * explained * (_EASY + hard * (_HARD - _EASY))):
        return 0.0
    own = min(_UNDERSTATED * doubt, rate)
    mistakes = len(surest) * _sure_mistakes(own, classes, errors)
    excess = max(0.0, len(shown) - mistakes - _SIGMAS * math.sqrt(mistakes)) / len(surest)
    return min(max((rate - own) / (1 - own), excess), excess / shows)


def _surest(sureness: np.ndarray, rate: float) -> np.ndarray:
    """The positions of the surest 40%, or of more where the error `rate` is low."""
    left_out = int(len(sureness) * min(0.6, 2 * math.sqrt(rate)))
    return np.argpartition(sureness, left_out)[left_out:]


def _confused_among(given: Tensor, likeliest: Tensor) -> int:
    """One more than the number of classes that a label's disputes are spread over, by how often two agree."""
    is_disputed = given != likeliest
    pairs = given[is_disputed].long() << 32 | likeliest[is_disputed]
    counts = (x.unique(return_counts=True)[1] for x in (pairs, pairs >> 32))
    same, possible = (float((n * (n - 1)).sum()) + 1 for n in counts)
    return min(10, round(1 + possible / same))


def _exceeds(count: int, expected: float) -> bool:
    """Beyond chance. The root of a count has a deviation of a half."""
    return 2 * (math.sqrt(count) - math.sqrt(expected + 0.4)) > _SIGMAS


@cache
def _gaussian_logits(classes: int) -> tuple[Tensor, Tensor, Tensor]:
    noise = torch.randn(2**14, classes, generator=keyed_generator("logits"))
    first, second = F.pad(noise[:, 1:], (0, 1), value=-99).topk(2).values.T
    return (first - noise[:, 0]).sort().values, noise[:, 0] - first, first - second


def _sure_mistakes(errors: float, classes: int, rate: float) -> float:
    """The error rate among the surest, of a classifier with this error rate whose logits have Gaussian noise."""
    needed, lead, gap = (x.numpy() for x in _gaussian_logits(classes))
    lead = lead + needed[min(len(needed) - 1, int((1 - errors) * len(needed)))]
    sureness = np.where(lead > 0, lead, np.minimum(-lead, gap))
    return float((lead[_surest(sureness, rate)] < 0).mean())


def in_repeated_classes(disputes: Sequence[int], expected: Sequence[float]) -> int:
    """How many labels are wrong in the rare classes that training repeats, as a balancing sampler does.

    The network fits those so soon that they are never among its surest. They count if they outnumber the mistakes to
    be expected both at the classes' own sizes and at equal ones, which is the order of each pair.
    """
    return disputes[1] if all(map(_exceeds, disputes, (1.5 * expected[0], expected[1]))) else 0


def beyond_own_mistakes(score: Tensor, usual: float, *, held_out: bool) -> Tensor:
    """The flags, from each sample's worst margin. `usual` is the lead by which a right label is predicted.

    Own mistakes thin out away from 0. There are wrong labels if most disputes lie far from it, or if more than a few
    are as sure as a usual prediction. The flags then go as far down as a Gaussian of the others explains few of them.
    """
    values = np.sort(score.numpy())[::-1]
    disputed, far, sure = (int((values > limit).sum()) for limit in (0, max(1.0, usual / 3), usual))
    for_each_near, share = _SPOTS_HELD_OUT if held_out else _SPOTS_TRAINED_ON
    if _exceeds(far, for_each_near * (disputed - far)):
        sure = int((values > usual / 2).sum())
    elif not _exceeds(sure, share * disputed):
        return most_suspect(score, 0)
    centre, upper = np.quantile(values, [0.5, 0.75])
    deviations = torch.tensor((values[:disputed] - centre) * 0.6745 / max(upper - centre, 1e-6))
    is_likely = len(values) * torch.special.ndtr(-deviations) < _FALSE_FLAGS * torch.arange(1, disputed + 1)
    return most_suspect(score, max([sure, *(is_likely.nonzero()[-1:, 0] + 1).tolist()]))
