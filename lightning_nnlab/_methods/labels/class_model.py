"""The classes, fitted again to a network's predictions, allowing for wrong labels and for the classes' sizes."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_nnlab._methods.labels.probabilities import ClassProbabilities, drawn

_FIT_ELEMENTS, _PRIOR_ELEMENTS = 2**19, 2**15
_SAMPLES_PER_CLASS = 15
_SHARPEN = 2.0  # a network trained on noisy labels is less sure of the true class than it could be
_UNEVEN = 2.0  # the largest class over the smallest
_PSEUDO_SAMPLES = 10  # added to each class, so that one of a few samples does not outweigh the rest


class Gaussians(NamedTuple):
    """With one covariance, so that their log-densities are linear in log p."""

    weight: Tensor
    bias: Tensor
    log_sizes: Tensor
    log_joint: Tensor
    """By given label, then true class."""
    likelihood: float

    def log_density(self, log_p: Tensor) -> Tensor:
        return torch.addmm(self.bias, log_p.float(), self.weight)


class ClassModel(NamedTuple):
    gaussians: Gaussians | None
    """`None` with too many classes or too few samples."""
    lost_prior: Tensor
    """What a balancing sampler or class weights took out of log p."""
    is_uneven: bool = False
    doubt: float = 0.0
    """For uneven classes, the error rate to expect if they were equally large."""

    def evidence(
        self, predicted: ClassProbabilities, labels: Tensor
    ) -> tuple[ClassProbabilities, ClassProbabilities]:
        """The log-odds of each true class: without the given label, and with it."""
        informed = predicted.shifted(self.lost_prior)
        if self.gaussians is None:
            informed.log_p.mul_(2 * _SHARPEN)  # about as sharp as the Gaussians
            return informed, informed
        density = self.gaussians.log_density(predicted.log_p)
        informed.log_p.mul_(_SHARPEN).add_(density).add_(self.gaussians.log_joint[labels])
        return ClassProbabilities(density.add_(self.gaussians.log_sizes), None), informed


def fit(predicted: ClassProbabilities, labels: Tensor) -> ClassModel:
    width = predicted.log_p.shape[1] if predicted.classes is None else int(predicted.classes.max()) + 1
    sizes = labels.bincount(minlength=width)
    weights = 1 / (sizes.where(sizes > 0, sizes.max()) + _PSEUDO_SAMPLES).float()
    weights *= len(labels) / (weights * sizes).sum()
    is_uneven = bool(weights.max() > _UNEVEN * weights.min())
    lost = _lost_prior(predicted, labels, -weights.log()) if is_uneven else torch.zeros_like(weights)
    fewest = max(_SAMPLES_PER_CLASS * int(sizes.count_nonzero()), 2 * width)
    if predicted.classes is not None or len(labels) < fewest:
        return ClassModel(None, lost)
    picks = drawn(len(labels), max(_FIT_ELEMENTS // width, 100 * width))
    log_p, labels = predicted.log_p[picks].float(), labels[picks].long()
    plain = _fit_from((_SHARPEN * (log_p + lost)).softmax(1), log_p, labels)
    if not is_uneven:
        return ClassModel(plain, lost)
    # A network seldom predicts a rare class that overlaps a common one, so `plain` takes most of it for wrong labels.
    # Two other starts offer another explanation: predictions at equal class sizes, and the labels as they are.
    balanced = _fit_from((_SHARPEN * (log_p + lost + weights.log())).softmax(1), log_p, labels)
    as_given = _fit_from(F.one_hot(labels, width).float(), log_p, labels)
    likeliest = max(plain, balanced, as_given, key=lambda gaussians: gaussians.likelihood)
    errors = likeliest.log_density(log_p).topk(2).values.diff()[:, 0].sigmoid_()
    doubt = float(errors @ weights[labels] / weights[labels].sum())
    return ClassModel(balanced if balanced.likelihood > plain.likelihood else plain, lost, True, doubt)


def _lost_prior(predicted: ClassProbabilities, labels: Tensor, log_sizes: Tensor) -> Tensor:
    """What a balancing sampler or class weights took out of log p: the multiple of `log_sizes` that fits best."""
    picks = drawn(len(labels), _PRIOR_ELEMENTS // predicted.log_p.shape[1])
    part, given = predicted.rows(picks), labels[picks].long()
    slots = given if part.classes is None else torch.zeros_like(given)
    candidates = [power * log_sizes for power in (0.0, 0.25, 0.5, 0.75, 1.0)]
    return min(candidates, key=lambda offsets: float(F.cross_entropy(part.shifted(offsets).log_p, slots)))


def _fit_from(member: Tensor, log_p: Tensor, labels: Tensor) -> Gaussians:
    """Two steps of expectation-maximisation. More steps drift from the network's predictions."""
    x, width = log_p - log_p.mean(1, keepdim=True), log_p.shape[1]
    x -= (centre := x.mean(0))
    x64 = x.double()  # the scatter within classes is a small difference of large sums
    scatter = x64.T @ x64 / len(x)
    for _ in range(2):
        sizes = member.sum(0, dtype=torch.float64) + 1e-3
        means = member.T.double() @ x64 / sizes[:, None]
        within = scatter - (means.T * sizes) @ means / len(x)
        within.diagonal().add_(1e-3 * within.trace() / width + 1e-4)
        weight = torch.linalg.solve(within, means.T)
        weight -= weight.mean(0)  # so that log_p need not be centred again
        weight, bias = weight.float(), (-0.5 * (weight * means.T).sum(0)).float()
        log_joint = x.new_full((width, width), 10 / width).index_add_(0, labels, member).log_()
        member = (evidence := torch.addmm(log_joint[labels].add_(bias), x, weight)).softmax(1)
    # The terms that all classes share. x sums to 0 in each row, so that direction is given a variance of 1.
    shared = (within + 1 / width).logdet() + torch.linalg.solve(within, scatter).trace()
    likelihood = float(evidence.logsumexp(1).mean() - shared / 2)
    return Gaussians(weight, bias - centre @ weight, sizes.log().float(), log_joint, likelihood)
