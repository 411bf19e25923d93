"""From predictions to a ranking of suspect labels, an estimate of how many are wrong, and flags.

The constants were chosen on runs other than those reported in docs/callbacks/memorization-monitor.md.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_nnlab._methods.labels import probabilities
from lightning_nnlab._methods.labels.probabilities import ClassProbabilities, chunks

_FIT_ELEMENTS = 2**19
_SAMPLES_PER_CLASS = 15
_SHARPEN = 2.0  # a network trained on noisy labels is less sure of the true class than it could be
_MOST_DOUBT = 0.18
_FEW_MISTAKES = 0.01


class LabelScores(NamedTuple):
    """A verdict on each label."""

    score: Tensor
    """Higher is more suspect. Above 0, another class is likelier than the given one."""
    suggested: Tensor
    """The likeliest class. For a flagged sample it is never the given one."""
    flagged: Tensor
    noise_rate: float
    """The estimated share of wrong labels, which is also the share flagged. NaN when the predictions are too
    weak to tell wrong labels from their own mistakes: nothing is flagged then, but `score` still ranks."""


def score_labels(logits: Tensor, labels: Tensor) -> LabelScores:
    """Rank the labels `(n,)` by how strongly the logits `(n, classes)` speak against them, and flag the worst.

    The logits should not have been fitted to these labels: use out-of-fold ones, or let `SampleTracker` average
    the epochs that come before memorisation.

    A network learns the noise too: if a third of the cats are labelled dog, it gives every cat a third of dog.
    So the classes are fitted again, as Gaussians with one covariance in the space of log-probabilities, together
    with a table J of how often each is given each label. With ℓ the log-density, the score of label y is

        max over k ≠ y of u(k) − u(y),  where u(k) = ℓ(k) + log J(k, y) + 2·log p(k).

    With too many classes or too few samples for that, it is the margin of log p alone.

    >>> true = torch.arange(300) % 3
    >>> logits = 6 * torch.eye(3)[true] + torch.randn(300, 3, generator=torch.Generator().manual_seed(0))
    >>> given = torch.where(torch.arange(300) < 30, (true + 1) % 3, true)
    >>> verdict = score_labels(logits, given)
    >>> bool(verdict.flagged[:30].all()), int(verdict.flagged.sum()), bool((verdict.suggested == true).all())
    (True, 30, True)
    """
    logits, labels = (x.cpu() for x in probabilities.check_batch(logits, labels))
    if ((labels < 0) | (labels >= logits.shape[1])).any():
        raise ValueError(
            f"labels must be in [0, {logits.shape[1] - 1}], got {labels.min()} to {labels.max()}"
        )
    predicted = probabilities.from_logits(logits, labels, whole=probabilities.fits_whole(*logits.shape))
    if predicted.log_p.isnan().any():
        raise ValueError("logits must not hold NaN or +inf")
    return score_probabilities(predicted, labels)


def score_probabilities(predicted: ClassProbabilities, labels: Tensor) -> LabelScores:
    count = len(labels)
    score, sureness = (torch.empty(count, dtype=torch.float32) for _ in range(2))
    rival, disputed = torch.empty_like(labels), torch.empty(count, dtype=torch.bool)
    classes = _fit_classes(predicted.log_p, labels) if predicted.classes is None else None
    for at in chunks(*predicted.log_p.shape):
        part, given = predicted.rows(at), labels[at].long()
        log_p = part.log_p.float()
        if classes is None:
            # About as sharp as the refit.
            blind = informed = ClassProbabilities(2 * _SHARPEN * log_p, part.classes)
        else:
            density = torch.addmm(classes.bias, log_p, classes.weight)
            blind = ClassProbabilities(density + classes.log_sizes, None)
            density.add_(classes.log_joint[given]).add_(log_p, alpha=_SHARPEN)
            informed = ClassProbabilities(density, None)
        own, other, rival[at] = informed.contest(given)
        score[at] = other - own
        best, slots = blind.log_p.max(1, keepdim=True)
        disputed[at] = slots[:, 0] != (given if blind.classes is None else 0)
        sureness[at] = best[:, 0] - blind.log_p.scatter_(1, slots, -math.inf).amax(1)
    rate = _noise_rate(disputed, sureness) if count else math.nan
    flagged = torch.zeros(count, dtype=torch.bool)
    if rate > 0:
        rate = min(rate, int((score > 0).count_nonzero()) / count)
        if wrong := round(rate * count):
            flagged = score >= _smallest(score, count - wrong)
    return LabelScores(score, torch.where(score > 0, rival, labels), flagged, rate)


class _Classes(NamedTuple):
    weight: Tensor
    bias: Tensor
    log_sizes: Tensor
    log_joint: Tensor
    """By given label, then true class."""


def _fit_classes(log_p: Tensor, labels: Tensor) -> _Classes | None:
    """Two steps of expectation-maximisation from the network's own predictions. More steps drift from them."""
    count, width = log_p.shape
    if count < _SAMPLES_PER_CLASS * int(labels.bincount().count_nonzero()) or count < 2 * width:
        return None
    if count > (enough := max(_FIT_ELEMENTS // width, 100 * width)):
        picks = torch.randint(count, (enough,), generator=torch.Generator().manual_seed(0))
        log_p, labels = log_p[picks], labels[picks]  # not a stride: labels often repeat with a period
    x, labels = log_p.float(), labels.long()
    member = (_SHARPEN * x).softmax(1)
    x = x - x.mean(1, keepdim=True)
    x -= (centre := x.mean(0))
    x64 = x.double()  # the scatter within classes is a small difference of large sums
    scatter = x64.T @ x64
    for last in (False, True):
        sizes = member.sum(0, dtype=torch.float64) + 1e-3
        means = member.T.double() @ x64 / sizes[:, None]
        within = (scatter - (means.T * sizes) @ means) / len(x)
        within.diagonal().add_(1e-3 * within.trace() / width + 1e-4)
        weight = torch.linalg.solve(within, means.T)
        weight -= weight.mean(0)  # so that log_p need not be centred again
        weight, bias = weight.float(), (-0.5 * (weight * means.T).sum(0)).float()
        log_joint = x.new_full((width, width), 10 / width).index_add_(0, labels, member).log_()
        if not last:
            member = torch.addmm(log_joint[labels].add_(bias), x, weight).softmax(1)
    return _Classes(weight, bias - centre @ weight, sizes.log().float(), log_joint)


def _smallest(values: Tensor, rank: int) -> float:
    return float(np.partition(values.numpy(), rank)[rank])  # torch's selection needs four times the memory


def _noise_rate(disputed: Tensor, sureness: Tensor) -> float:
    """A classifier's own mistakes lie where it is unsure, and wrong labels lie everywhere.

    So the estimate is the share of labels that it disputes once the least sure samples are left out. That still
    counts some mistakes, and on clean labels nothing else, so the very surest samples have to bear it out.
    """
    doubt = float(sureness.neg().sigmoid_().mean())  # the error rate that the classifier itself expects
    if doubt > _MOST_DOUBT:
        return math.nan

    def beyond(share: float) -> tuple[int, int]:
        sure = sureness >= _smallest(sureness, int(share * len(sureness)))
        return int((disputed & sure).count_nonzero()), int(sure.count_nonzero())

    hits, among = beyond(0.75 * math.sqrt(doubt))
    estimate = hits / among

    def borne_out(errors: float) -> float:
        hits, among = beyond(min(0.8, 3.5 * math.sqrt(errors)))
        # Less sampling noise, and less the mistakes that a weak classifier makes even here.
        certain = (hits - 1.5 * math.sqrt(hits)) / among - 1.5 * errors**2
        # Training on a wrong label makes the network less sure, so the surest hold under half their share of them.
        return max(0.0, min(estimate, 2.25 * certain))

    # The disputes that noise does not explain are its real error rate, which an overconfident one understates.
    # If most of the noise goes away once that is allowed for, it was those errors.
    mistakes = int(disputed.count_nonzero()) / len(disputed) - estimate
    rate = borne_out(doubt)
    strict = borne_out(mistakes) if mistakes > max(doubt, _FEW_MISTAKES) else rate
    return strict if strict < rate / 2 else rate
