"""Regression with an MLP and any activation."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_nnlab._lightning.namespaces import LightningModule
from lightning_nnlab._torch.checks import check_choice, check_number
from lightning_nnlab.models.schedule import SHAPES
from lightning_nnlab.nn import MLP, parameter_groups


class Supervised(LightningModule):
    """What the small examples share: AdamW that spares shape parameters, and a loss logged by epoch."""

    def __init__(self, lr: float, weight_decay: float, schedule: str) -> None:
        super().__init__()
        self.lr = check_number("lr", lr, 0)
        self.weight_decay = check_number("weight_decay", weight_decay, 0)
        self.schedule = check_choice("schedule", schedule, ("constant", "cosine"))

    def batch_loss(self, batch: Sequence[Tensor], stage: str) -> Tensor:
        raise NotImplementedError

    def _step(self, batch: Sequence[Tensor], stage: str) -> Tensor:
        loss = self.batch_loss(batch, stage)
        options: dict[str, Any] = {"on_step": False, "on_epoch": True, "batch_size": len(batch[0])}
        self.log(f"{stage}/loss", loss, prog_bar=True, sync_dist=True, **options)
        return loss

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        return self._step(batch, "train")

    def validation_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        return self._step(batch, "val")

    def test_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        return self._step(batch, "test")

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(parameter_groups(self, self.weight_decay), self.lr)
        if self.schedule == "constant":
            return optimizer
        steps = self.trainer.estimated_stepping_batches
        if not 0 < steps < math.inf:
            raise ValueError("schedule='cosine' needs an end: set max_epochs or max_steps")
        # A function of the step alone, so that a run resumed with a later end gets a longer cosine, not a zero rate.
        cosine = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: SHAPES["cosine"](n / steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cosine, "interval": "step"}}


class Regressor(Supervised):
    """Fits `nn.MLP` to (inputs, targets) by mean squared error, logged as `loss` under `train/`, `val/`, `test/`.

    Args:
        in_features: Inputs.
        out_features: Targets.
        width: Units in each hidden layer.
        depth: Hidden layers.
        activation: A name that `lightning_nnlab.nn.activation` knows.
        activation_options: Arguments for its constructor, such as `{a: 20}` for Snake.
        init: "auto" pairs the activation with its initialisation; "torch" is torch's default.
        dropout: The drop rate after each hidden layer; AlphaDropout's with SELU.
        lr: AdamW's learning rate, or the peak of its schedule.
        weight_decay: Spares the activations' shape parameters.
        schedule: "cosine" or "constant".

    >>> Regressor(activation="rational")(torch.zeros(5, 1)).shape
    torch.Size([5, 1])
    """

    def __init__(
        self,
        in_features: int = 1,
        out_features: int = 1,
        width: int = 64,
        depth: int = 2,
        activation: str = "snake",
        activation_options: dict[str, Any] | None = None,
        init: str = "auto",
        dropout: float = 0.0,
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        schedule: str = "cosine",
    ) -> None:
        super().__init__(lr, weight_decay, schedule)
        self.save_hyperparameters()
        options: dict[str, Any] = {"activation_options": activation_options, "init": init, "dropout": dropout}
        self.network = MLP(in_features, out_features, width, depth, activation, **options)
        self.sizes = (in_features, out_features)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.network(inputs)

    def predict_step(self, batch: Sequence[Tensor] | Tensor, batch_idx: int) -> Tensor:
        return self(batch if isinstance(batch, Tensor) else batch[0])

    def batch_loss(self, batch: Sequence[Tensor], stage: str) -> Tensor:
        inputs, targets = batch
        if (inputs.shape[1:], targets.shape[1:]) != ((self.sizes[0],), (self.sizes[1],)):
            raise ValueError(
                f"the model has in_features={self.sizes[0]} and out_features={self.sizes[1]}, but the batch "
                f"has inputs of shape {tuple(inputs.shape)} and targets of shape {tuple(targets.shape)}"
            )
        return (self(inputs) - targets).square().mean()
