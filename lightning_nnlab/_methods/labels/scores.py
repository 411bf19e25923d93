"""From predictions to a ranking of suspect labels, an estimate of how many are wrong, and flags.

The constants were chosen on runs other than those reported in docs/callbacks/memorization-monitor.md.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_nnlab._methods.labels import class_model, noise_rate, probabilities
from lightning_nnlab._methods.labels.probabilities import ClassProbabilities, chunks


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

    Where class sizes are uneven, any balancing in training is first taken out of p. Nothing is flagged unless the
    classes could be told apart at equal sizes: that a network seldom predicts a rare class says nothing against
    its labels.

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
    if not count:
        return LabelScores(score, rival, disputed, math.nan)
    model = class_model.fit(predicted, labels)
    for at in chunks(*predicted.log_p.shape):
        part, given = predicted.rows(at), labels[at].long()
        blind, informed = model.evidence(part, given)
        own, other, rival[at] = informed.contest(given)
        score[at] = other - own
        best, slots = blind.max(1, keepdim=True)
        disputed[at] = slots[:, 0] != (given if part.classes is None else 0)
        sureness[at] = best[:, 0] - blind.scatter_(1, slots, -math.inf).amax(1)
    weights = torch.ones(1).expand(count) if model.weights is None else model.weights.index_select(0, labels)
    is_too_weak = model.doubt > noise_rate.MOST_DOUBT
    rate = math.nan if is_too_weak else noise_rate.estimate(disputed, sureness, weights)
    flagged = torch.zeros(count, dtype=torch.bool)
    if rate > 0:
        flagged = noise_rate.most_suspect(score, weights, rate)
        rate = int(flagged.count_nonzero()) / count
    return LabelScores(score, torch.where(score > 0, rival, labels), flagged, rate)
