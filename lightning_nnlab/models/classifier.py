"""An image classifier over any of the example networks or torchvision's."""

import difflib
import math
from collections.abc import Sequence
from functools import partial
from os import PathLike
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torchmetrics import Metric
from torchmetrics.classification import MulticlassAccuracy

from lightning_nnlab import nn as layers
from lightning_nnlab._lightning.namespaces import LightningModule
from lightning_nnlab._torch.checks import check_bool, check_choice, check_int, check_number
from lightning_nnlab.models import networks, torchvision_networks
from lightning_nnlab.models.schedule import SHAPES, RoundSchedule

_OWN_NETWORKS = ("logistic", "mlp", "convnet", "reference_resnet", "residual")


class _MeanLoss(Metric):
    """The mean over samples. Unlike `MeanMetric`, it reports a NaN and never waits for the device."""

    total: Tensor
    count: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("total", torch.zeros((), dtype=torch.float32), dist_reduce_fx="sum")
        self.add_state("count", torch.zeros((), dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, loss: Tensor, samples: int) -> None:
        self.total = self.total + loss.float() * samples
        self.count = self.count + samples

    def compute(self) -> Tensor:
        return self.total / self.count


class ImageClassifier(LightningModule):
    """Classifies batches of images in [0, 1]. Logs `loss` and `accuracy` under `train/`, `val/` and `test/`.

    Args:
        network: "logistic", "mlp", "convnet", "reference_resnet", "residual" (`nn.ResidualNetwork`), or a
            torchvision model such as "resnet18".
        num_classes: Number of classes. `nnlab` takes it from the data.
        image_shape: Channels, height and width. `nnlab` takes them from the data.
        network_args: Further arguments of the network, such as `{"hidden": [512, 512]}` for "mlp".
        activation: A name that `lightning_nnlab.nn.activation` knows. By default, the network's own.
        pretrained: For a torchvision model: true to download its weights, or the path of a state dict.
        optimizer: "adam", "adamw" or "sgd".
        lr: The learning rate, or the peak of its schedule.
        momentum: Nesterov momentum of "sgd".
        weight_decay: Spares the shape parameters of activations and the gates of residual blocks.
        schedule: "constant", "cosine", "one_cycle" or "linear". It spans each round of data, or else the fit.
        channels_last: Use the memory layout in which convolutions are fastest under mixed precision.

    >>> model = ImageClassifier("mlp", num_classes=10, image_shape=(1, 8, 8))
    >>> model(torch.rand(5, 1, 8, 8)).shape
    torch.Size([5, 10])
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        network: str = "reference_resnet",
        num_classes: int | None = None,
        image_shape: Sequence[int] | None = None,
        network_args: dict[str, Any] | None = None,
        activation: str | None = None,
        pretrained: bool | str = False,
        optimizer: str = "adam",
        lr: float = 1e-3,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        schedule: str = "constant",
        channels_last: bool = False,
    ) -> None:
        super().__init__()
        if num_classes is None or image_shape is None:
            raise ValueError(
                "ImageClassifier needs num_classes and image_shape. The data modules have both as attributes."
            )
        self.num_classes = check_int("num_classes", num_classes, 2)
        self.image_shape = tuple(check_int("each size in image_shape", size, 1) for size in image_shape)
        if len(self.image_shape) != 3:
            raise ValueError(f"image_shape must be (channels, height, width), got {image_shape!r}")
        self.optimizer_name = check_choice("optimizer", optimizer, ("adam", "adamw", "sgd"))
        self.lr = check_number("lr", lr, 0)
        self.momentum = check_number("momentum", momentum, 0, 1)
        self.weight_decay = check_number("weight_decay", weight_decay, 0)
        self.schedule = check_choice("schedule", schedule, ("constant", *SHAPES))
        self.channels_last = check_bool("channels_last", channels_last)
        if not isinstance(pretrained, (str, PathLike)) or str(pretrained).lower() in ("true", "false"):
            check_bool("pretrained (unless it is a path)", pretrained)
        self.save_hyperparameters()

        options = network_args or {}
        self.network = _build(network, num_classes, self.image_shape, options, activation, pretrained)
        if channels_last:
            self.network.to(memory_format=torch.channels_last)
        # torchvision's three statistics also broadcast a grey image to the three channels it expects.
        mean, std = (
            ((0.5,), (0.5,)) if network in _OWN_NETWORKS else torchvision_networks.input_statistics(network)
        )
        self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(-1, 1, 1))
        self.metrics = nn.ModuleDict()
        for stage in ("train", "val", "test"):
            self.metrics[f"{stage}/loss"] = _MeanLoss()
            accuracy = MulticlassAccuracy(num_classes, average="micro", validate_args=False)
            self.metrics[f"{stage}/accuracy"] = accuracy
        self._batches_done = 0

    def forward(self, images: Tensor) -> Tensor:
        images = (images - self.mean) / self.std
        if self.channels_last:
            images = images.contiguous(memory_format=torch.channels_last)
        return self.network(images)

    def setup(self, stage: str) -> None:
        for metric in self.metrics.values():  # An interrupted run leaves them half full.
            cast(Metric, metric).reset()
        in_data = getattr(self._datamodule, "num_classes", self.num_classes)
        if in_data != self.num_classes:
            raise ValueError(
                f"The model has num_classes={self.num_classes}, but the data has {in_data} classes"
            )

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        self._batches_done = batch_idx + 1
        return self._step(batch, "train")

    def validation_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        return self._step(batch, "val")

    def test_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        return self._step(batch, "test")

    def predict_step(self, batch: Sequence[Tensor] | Tensor, batch_idx: int) -> Tensor:
        """Class probabilities."""
        return self(batch if isinstance(batch, Tensor) else batch[0]).float().softmax(dim=1)

    def configure_optimizers(self) -> Any:
        groups: Any = self.parameters()
        if self.weight_decay:
            groups = layers.parameter_groups(self, self.weight_decay)
        optimizer: torch.optim.Optimizer
        if self.optimizer_name == "sgd":
            optimizer = torch.optim.SGD(groups, self.lr, momentum=self.momentum, nesterov=self.momentum > 0)
        else:
            adam = torch.optim.AdamW if self.optimizer_name == "adamw" else torch.optim.Adam
            optimizer = adam(groups, self.lr, weight_decay=0.0)
        if self.schedule == "constant":
            return optimizer
        scheduler = {"scheduler": RoundSchedule(optimizer, self.schedule), "interval": "step"}
        return {"optimizer": optimizer, "lr_scheduler": scheduler}

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if isinstance(scheduler, RoundSchedule):
            scheduler.advance(self._steps_left_in_round())
        else:
            super().lr_scheduler_step(scheduler, metric)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # The checkpoint has all the weights, so loading it needs neither the download nor the file.
        if "hyper_parameters" in checkpoint:
            checkpoint["hyper_parameters"]["pretrained"] = False

    @property
    def _datamodule(self) -> object:
        return getattr(self.trainer, "datamodule", None)

    def _step(self, batch: Sequence[Tensor], stage: str) -> Tensor:
        images, labels = batch
        logits = self(images)
        loss = cross_entropy(logits, labels)
        inputs = {"loss": (loss.detach(), len(labels)), "accuracy": (logits.argmax(dim=1), labels)}
        for name, arguments in inputs.items():
            metric = cast(Metric, self.metrics[f"{stage}/{name}"])
            metric.update(*arguments)
            # Lightning computes and resets a logged Metric when the epoch ends, so one call is enough.
            # A call at every step would take a fifth of a small network's time.
            if metric.update_count == 1:
                self.log(f"{stage}/{name}", metric, on_step=False, on_epoch=True, prog_bar=stage != "test")
        return loss

    def _steps_left_in_round(self) -> int:
        trainer, epoch = self.trainer, self.current_epoch
        left = trainer.max_steps - trainer.global_step if trainer.max_steps > 0 else math.inf
        end = trainer.max_epochs if trainer.max_epochs and trainer.max_epochs > 0 else math.inf
        if getattr(self._datamodule, "num_rounds", 1) > 1:
            span = self._datamodule.epochs_per_round  # type: ignore[attr-defined]
            end = min(end, (epoch // span + 1) * span)
        if math.isfinite(end + trainer.num_training_batches):
            per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
            done = math.ceil(self._batches_done / trainer.accumulate_grad_batches)
            left = min(left, (end - epoch) * per_epoch - done)
        if math.isinf(left):
            raise ValueError(
                f"schedule={self.schedule!r} needs an end: set max_epochs, or max_steps for a stream"
            )
        return int(left)


def _build(
    name: str,
    classes: int,
    shape: tuple[int, ...],
    options: dict[str, Any],
    activation: str | None,
    pretrained: bool | str,
) -> nn.Module:
    if name not in _OWN_NETWORKS:
        known = torchvision_networks.torchvision_names()
        if name not in known:
            close = difflib.get_close_matches(str(name).lower(), [*_OWN_NETWORKS, *known], n=1)
            raise ValueError(
                f"network must be one of {', '.join(_OWN_NETWORKS)} or a torchvision classifier, got {name!r}"
                + (f". Did you mean {close[0]!r}?" if close else "")
            )
        network = torchvision_networks.torchvision_network(name, classes, shape[-1], pretrained, **options)
        if activation is not None:
            layers.swap_activations(network, activation)
        return network
    if pretrained:
        raise ValueError(f"pretrained needs a torchvision network, got network={name!r}")
    if name == "residual":
        options = {"kind": "conv", "activation": activation or "relu", **options}
        inputs = shape[0] if options["kind"] == "conv" else math.prod(shape)
        return layers.ResidualNetwork(inputs, classes, **options)
    if activation is not None:
        options = {"activation": partial(layers.activation, activation), **options}
    if name == "logistic":
        return networks.mlp(math.prod(shape), classes, hidden=(), **options)
    if name == "mlp":
        return networks.mlp(math.prod(shape), classes, **options)
    return getattr(networks, name)(classes, shape[0], **options)
