"""`ImageClassifier` with the rival methods that the experiments test, and the package does not offer."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from lightning_nnlab import nn as layers
from lightning_nnlab.models import ImageClassifier


class Classifier(ImageClassifier):
    """Takes `ImageClassifier`'s arguments, and these.

    Args:
        confidence_penalty: The weight of minus the entropy of the predictions (Pereyra et al. 2017).
        adversarial: Also train on images moved this far up the gradient's sign (Goodfellow et al. 2015).
        stack: Arguments of `plain_stack`, which then replaces the network.
    """

    def __init__(
        self,
        confidence_penalty: float = 0.0,
        adversarial: float = 0.0,
        stack: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.confidence_penalty, self.adversarial = confidence_penalty, adversarial
        if stack:
            self.network = plain_stack(math.prod(self.image_shape), self.num_classes, **stack)

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        if not (self.confidence_penalty or self.adversarial):
            return super().training_step(batch, batch_idx)
        self._batches_done = batch_idx + 1
        images, labels = batch[0].requires_grad_(self.adversarial > 0), batch[1]
        logits = self(images).float()
        loss = cross_entropy(logits, labels)
        if self.adversarial:
            (slope,) = torch.autograd.grad(loss, images, retain_graph=True)
            loss = (loss + cross_entropy(self(images.detach() + self.adversarial * slope.sign()), labels)) / 2
        return loss - self.confidence_penalty * cross_entropy(logits, logits.softmax(1))


def plain_stack(
    inputs: int, classes: int, depth: int, width: int, activation: str, gain: float, pre_bias: bool = False
) -> nn.Sequential:
    """An MLP without skips or normalisation, with weights N(0, gain²/fan_in)."""
    linear = partial(layers.InitializedLinear, init=partial(layers.lecun_normal_, gain=gain))
    network = nn.Sequential(nn.Flatten())
    for size in [inputs] + [width] * (depth - 1):
        if pre_bias:
            network.append(layers.PreBias(size))
        network.extend([linear(size, width), layers.activation(activation)])
    return network.append(nn.Linear(width, classes))
