"""Keeping Lightning's own callbacks right when the weights jump. Classes are matched by name, for both namespaces."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import nn
from torch.optim.swa_utils import AveragedModel

from lightning_nnlab._lightning import internals, loop


def callbacks(trainer: Trainer, class_name: str) -> list[Any]:
    everyone = trainer.callbacks  # type: ignore[attr-defined]
    return [x for x in everyone if any(kind.__name__ == class_name for kind in type(x).__mro__)]


def monitored_tags(trainer: Trainer) -> list[str]:
    """The tags that early stopping, checkpointing or a plateau schedule depends on."""
    watchers = [*trainer.callbacks, *trainer.lr_scheduler_configs]  # type: ignore[attr-defined]
    return [tag for watcher in watchers if isinstance(tag := getattr(watcher, "monitor", None), str)]


def forget_scores(trainer: Trainer) -> None:
    """Scores earned by the old weights must neither stop the new round nor be credited to the new weights."""
    for stopper in callbacks(trainer, "EarlyStopping"):
        stopper.wait_count = 0
        stopper.best_score = torch.tensor(math.inf if stopper.mode == "min" else -math.inf)
    for saver in callbacks(trainer, "ModelCheckpoint"):
        # One that saves between validations waits for the next one when its metric is missing.
        if internals.saves_between_validations(saver):
            trainer.callback_metrics.pop(saver.monitor, None)


def forget_best_checkpoints(trainer: Trainer) -> None:
    """Scores on other data must not keep the new round's model from being saved. The old files stay."""
    for saver in (x for x in callbacks(trainer, "ModelCheckpoint") if x.monitor is not None):
        saver.best_k_models, saver.best_model_score = {}, None


def has_stopped_early(trainer: Trainer) -> bool:
    return trainer.should_stop and any(
        x.wait_count >= x.patience for x in callbacks(trainer, "EarlyStopping")
    )


@contextmanager
def set_aside(trainer: Trainer, class_names: Sequence[str]) -> Iterator[None]:
    """Callbacks of these classes hear of nothing that happens inside."""
    everyone = trainer.callbacks  # type: ignore[attr-defined]
    absent = [x for name in class_names for x in callbacks(trainer, name)]
    trainer.callbacks = [x for x in everyone if x not in absent]  # type: ignore[attr-defined]
    try:
        yield
    finally:
        trainer.callbacks = everyone  # type: ignore[attr-defined]


def _weight_averagers(trainer: Trainer) -> list[Any]:
    return [x for x in callbacks(trainer, "WeightAveraging") if internals.average_of(x) is not None]


def swap_average(trainer: Trainer) -> None:
    """Exchange the model's weights with `WeightAveraging`'s, if there is one."""
    for averager in _weight_averagers(trainer)[-1:]:
        internals.swapper_of(averager)(trainer.lightning_module)


def overwrite_averages(trainer: Trainer) -> None:
    """Make the model that `WeightAveraging` validates and saves the one that is in place."""
    for averager in _weight_averagers(trainer):
        internals.average_of(averager).module.load_state_dict(trainer.lightning_module.state_dict())


def relog_rates(trainer: Trainer) -> None:
    """Have `LearningRateMonitor` correct what it logged for this step, before the rates changed."""
    for monitor in callbacks(trainer, "LearningRateMonitor"):
        if loop.opens_epoch(trainer) or monitor.logging_interval == "epoch":
            counts = {name: len(rates) for name, rates in monitor.lrs.items()}
            monitor.on_train_epoch_start(trainer)
            for name, rates in monitor.lrs.items():
                if loop.opens_epoch(trainer) and 0 < counts.get(name, 0) < len(rates):
                    del rates[-2]


def restart_averages(trainer: Trainer) -> None:
    """Make SWA and EMA start again, so that their next update copies the live weights."""
    for _, count in _averages(trainer):
        count.zero_()


@torch.no_grad()
def fill_empty_averages(trainer: Trainer) -> None:
    """Copy the live weights into any average that has restarted and not been updated since."""
    if loop.only_forwards(trainer):
        return
    live = trainer.lightning_module
    for average, count in _averages(trainer):
        if type(average) is type(live) and not count:
            average.load_state_dict(live.state_dict())


def averaged_copies(trainer: Trainer) -> list[nn.Module]:
    return [average for average, _ in _averages(trainer)]


def _averages(trainer: Trainer) -> Iterator[tuple[nn.Module, torch.Tensor]]:
    """Each averaged copy of the model, with its count of updates."""
    for swa in callbacks(trainer, "StochasticWeightAveraging"):
        if swa.n_averaged is not None:
            yield internals.average_of(swa), swa.n_averaged
    held = [value for callback in trainer.callbacks for value in vars(callback).values()]  # type: ignore[attr-defined]
    for value in (*held, *trainer.lightning_module.children()):
        if isinstance(value, AveragedModel):
            yield value.module, value.n_averaged
