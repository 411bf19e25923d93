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


def score_probabilities(
    predicted: ClassProbabilities, labels: Tensor, fitted: Tensor | None = None
) -> LabelScores:
    """`fitted` says which labels the network now fits, if it has gone on training on them."""
    count = len(labels)
    score, sureness = (torch.empty(count, dtype=torch.float32) for _ in range(2))
    rival, likeliest = torch.empty_like(labels), torch.empty_like(labels)
    if not count:
        return LabelScores(score, rival, torch.empty(0, dtype=torch.bool), math.nan)
    model, doubt = class_model.fit(predicted, labels), 0.0
    for at in chunks(*predicted.log_p.shape):
        part, given = predicted.rows(at), labels[at].long()
        blind, informed = model.evidence(part, given)
        own, other, rival[at] = informed.contest(given)
        score[at] = other - own
        likeliest[at], sureness[at] = blind.likeliest()
        doubt += float(sureness[at].neg().sigmoid_().sum()) / count
        if (
            model.is_uneven
        ):  # a rare class's Gaussian takes in the fringe of a common one, so the network must agree
            predicts, sureness[at] = part.shifted(model.lost_prior).likeliest()
            likeliest[at] = predicts.where(likeliest[at] != given, given)
    # The samples of a rare class that the network seldom predicts are all close calls.
    suspect = int((score > (math.log(10) if model.is_uneven else 0)).count_nonzero()) / count
    rate = noise_rate.estimate(labels, noise_rate.Predictions(likeliest, sureness, doubt), suspect, fitted)
    if model.doubt > noise_rate.MOST_DOUBT or math.isnan(rate):
        flagged, rate = torch.zeros(count, dtype=torch.bool), math.nan
    else:
        flagged = noise_rate.most_suspect(
            score, max(round(rate * count), _repeated(model, predicted, labels))
        )
        rate = int(flagged.count_nonzero()) / count
    return LabelScores(score, torch.where(score > 0, rival, labels), flagged, rate)


def _repeated(model: class_model.ClassModel, predicted: ClassProbabilities, labels: Tensor) -> int:
    """The wrong labels in classes that training has shown at least four times as often as their sizes would."""
    is_repeated = model.lost_prior < model.lost_prior.max() - math.log(4)
    if model.gaussians is None or not is_repeated.any():
        return 0
    disputes, mistakes = [0, 0], 0.0
    for at in chunks(*predicted.log_p.shape):
        density, is_rare = model.gaussians.log_density(predicted.log_p[at]), is_repeated[labels[at].long()]
        likeliest, sureness = ClassProbabilities(density + model.gaussians.log_sizes, None).likeliest()
        mistakes += float(sureness[~is_repeated[likeliest]].neg().sigmoid_().sum())
        for number, guess in enumerate((likeliest, density.argmax(1))):
            disputes[number] += int((is_rare & ~is_repeated[guess]).count_nonzero())
    rare = int(is_repeated[labels.long()].count_nonzero())
    return noise_rate.in_repeated_classes(disputes, (mistakes, model.doubt * rare))
