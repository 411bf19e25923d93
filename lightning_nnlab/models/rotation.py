"""Predicts the rotation between two point clouds."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nnlab import nn as layers
from lightning_nnlab._torch.checks import check_int
from lightning_nnlab.models.regressor import Supervised
from lightning_nnlab.nn.metrics import GeodesicError


class RotationRegressor(Supervised):
    """One point encoder for both clouds, then a `RotationHead`, as in Levinson et al. 2020 but smaller.

    It takes batches of (clouds, rotated clouds, rotations), and logs the Frobenius `loss` and, for
    validation and test, the mean geodesic error in `degrees`.

    Args:
        representation: "svd", "svd_inference", "6d", "quaternion", "axis_angle" or "euler".
        width: Features of a cloud. The hidden layers have half and twice as many.
        activation: A name that `lightning_nnlab.nn.activation` knows.
        activation_options: Arguments for its constructor.
        lr: AdamW's learning rate, or the peak of its schedule.
        weight_decay: Spares the activations' shape parameters.
        schedule: "cosine" or "constant".

    >>> RotationRegressor()(torch.randn(5, 32, 3), torch.randn(5, 32, 3)).shape
    torch.Size([5, 3, 3])
    """

    def __init__(
        self,
        representation: str = "svd",
        width: int = 64,
        activation: str = "leaky_relu",
        activation_options: dict[str, Any] | None = None,
        lr: float = 3e-3,
        weight_decay: float = 0.0,
        schedule: str = "cosine",
    ) -> None:
        super().__init__(lr, weight_decay, schedule)
        self.save_hyperparameters()
        half, double = check_int("width", width, 2) // 2, 2 * width
        self.encoder = layers.MLP(3, width, half, 1, activation, activation_options=activation_options)
        self.trunk = layers.MLP(double, 1, double, 2, activation, activation_options=activation_options)[:-1]
        self.trunk.insert(0, nn.BatchNorm1d(double))  # maxima share an offset that swamps their variation
        self.head = layers.RotationHead(double, representation)
        self.errors = nn.ModuleDict({stage: GeodesicError() for stage in ("val", "test")})

    def forward(self, clouds: Tensor, rotated: Tensor) -> Tensor:
        """Rotations (batch, 3, 3) from two clouds of shape (batch, points, 3)."""
        encoded = (self.encoder(x.flatten(0, 1)).unflatten(0, x.shape[:2]) for x in (clouds, rotated))
        features = [x.max(1).values for x in encoded]
        return self.head(self.trunk(torch.cat(features, dim=1)))

    def predict_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        return self(batch[0], batch[1])

    def batch_loss(self, batch: Sequence[Tensor], stage: str) -> Tensor:
        clouds, rotated, rotations = batch
        predicted = self(clouds, rotated)
        if stage != "train":
            error: Any = self.errors[stage]
            error.update(predicted, rotations)
            self.log(f"{stage}/degrees", error, prog_bar=True)
        return layers.frobenius_loss(predicted, rotations)
