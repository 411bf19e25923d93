"""Callbacks that take one experiment's own measurement with the public functions, and log it."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback
from torch import Tensor, nn

from lightning_nnlab import functional as F
from lightning_nnlab._torch.files import load_weights
from lightning_nnlab.nn import ACTIVATIONS
from lightning_nnlab.optim import LearnedOptimizer


def _log(trainer: Any, rows: Iterable[Mapping[str, float]]) -> None:
    """One row a step, counted from 1."""
    for step, row in enumerate(rows, 1):
        trainer.logger.log_metrics(row, step)


def _samples(trainer: Any, count: int) -> tuple[Tensor, Tensor]:
    dataset = trainer.datamodule.train_dataset(trainer.current_epoch)
    batch = dataset.dataset.__getitems__(dataset.indices[:count])
    return batch.images, batch.labels


@torch.no_grad()
def _accuracy(model: nn.Module, batches: Iterable[Any]) -> float:
    return float(torch.cat([model.eval()(x).argmax(1) == y for x, y in batches]).float().mean())


class ShrinkSweep(Callback):
    """Training accuracy straight after a shrink, with stale and with recomputed BatchNorm statistics."""

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        batch, rows = _samples(trainer, 512), []
        for shrink in (0.1, 0.2, 0.3, 0.4, 0.6, 0.8, 1.0):
            F.shrink_and_perturb_(model := deepcopy(pl_module), shrink)
            rows.append({"kept/shrink": shrink, "kept/stale_accuracy": _accuracy(model, [batch])})
            if any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules()):
                F.recalibrate_batch_norm(model, [batch], exact=False)
            rows[-1]["kept/accuracy"] = _accuracy(model, [batch])
        _log(trainer, rows)


class LossSensitivity(Callback):
    """The Gini coefficient of the samples' influence, on real data or with random "inputs" or "labels"."""

    def __init__(self, random: str | None = None) -> None:
        self.random = random

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        images, labels = _samples(trainer, 1000)
        if self.random == "inputs":
            images = images.mean() + images.std() * torch.randn_like(images)
        if self.random == "labels":
            labels = torch.randint_like(labels, pl_module.num_classes)
        steps = 100 * trainer.max_epochs
        values = F.loss_sensitivity(pl_module, images, labels, steps=steps, lr=pl_module.lr, every=steps // 4)
        _log(trainer, [{"sensitivity/gini": F.gini(values)}])


class TransferFunction(Callback):
    """f(σ) of the first layer, once it is trained."""

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        images = (_samples(trainer, 512)[0] - pl_module.mean) / pl_module.std
        found = F.layer_alignment(pl_module.network[0], images)
        pairs = zip(found.sigma.tolist(), found.transfer.tolist(), strict=True)
        _log(trainer, [{"transfer/sigma": sigma, "transfer/f": f} for sigma, f in pairs])


class Pretrained(Callback):
    """Start the convolutions from a checkpoint's, each scaled back to the norm of a fresh one."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @torch.no_grad()
    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        saved = load_weights(self.path)["state_dict"]
        for name, weight in pl_module.named_parameters():
            if weight.ndim == 4:
                weight.copy_(saved[name] * weight.norm() / saved[name].norm())


class CompareStatistics(Callback):
    """Test accuracy with BatchNorm's statistics from the last batch, the moving average and the population."""

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, *_: Any) -> None:
        self.last = batch

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        test, model = trainer.datamodule.test_dataloader(), deepcopy(pl_module)
        row = {"statistics/moving_accuracy": _accuracy(model, test)}
        for name, batches in (("last", [self.last]), ("population", _samples(trainer, 2048)[0].split(256))):
            F.recalibrate_batch_norm(model, batches)
            row[f"statistics/{name}_accuracy"] = _accuracy(model, test)
        _log(trainer, [row])


class Profile(Callback):
    """The signal at each residual sum, or each activation, before the first step."""

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        images, model, means = _samples(trainer, 1024)[0], deepcopy(pl_module), []
        for layer in model.modules():
            if type(layer) in ACTIVATIONS.values():
                layer.register_forward_hook(lambda _, __, y: means.append(float(y.mean())))
        rows = []
        for point in F.signal_profile(model, [images]).values():
            if point.kind == self.kind:
                square = point.variance + point.squared_mean
                dead = 100 * len(point.dead) / point.units
                rows.append({"profile/mean_square": square, "profile/dead": dead})
                if self.kind == "activation":
                    mean = means[len(rows) - 1]
                    rows[-1] |= {"profile/mean": mean, "profile/variance": square - mean**2}
        _log(trainer, rows)


class Predictions(Callback):
    """A one-input regressor's answers on all splits, and its test error in the data's own units."""

    @torch.no_grad()
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        splits = trainer.datamodule.splits
        x = torch.cat([inputs for inputs, _ in splits.values()]).sort(0).values
        x = x[:: len(x) // 400 + 1]
        pairs = zip(x[:, 0].tolist(), pl_module(x)[:, 0].tolist(), strict=True)
        _log(trainer, [{"prediction/x": a, "prediction/y": b} for a, b in pairs])
        error = float(pl_module.batch_loss(splits["test"], "test").sqrt())
        _log(trainer, [{"prediction/rms_error": error * getattr(trainer.datamodule, "scale", 1)}])


class Episodes(Callback):
    """A `MetaLearner`'s episodes under "adam", "sgd" or the learned optimiser in a checkpoint."""

    def __init__(self, optimizer: str | Path, lr: float = 1.0) -> None:
        known: dict[object, Any] = {"adam": torch.optim.Adam, "sgd": partial(torch.optim.SGD, momentum=0.9)}
        self.make = partial(known.get(optimizer) or partial(LearnedOptimizer, network=optimizer), lr=lr)
        self.seed = 0

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        for split in ("val", "test"):
            episodes = enumerate(trainer.datamodule.splits[split], 100 * self.seed)
            curve = torch.tensor([pl_module.run_episode(x, self.make, seed) for seed, x in episodes]).mean(0)
            _log(trainer, [{f"episode/{split}_loss": loss} for loss in curve.tolist()])
            _log(trainer, [{f"episode/{split}_mean_loss": float(curve.mean())}])
