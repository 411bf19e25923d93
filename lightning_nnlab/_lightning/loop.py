"""Where the fit loop stands."""

import copy
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from pytorch_lightning import Trainer

from lightning_nnlab._lightning import internals

step, only_forwards, current_load = internals.step, internals.only_forwards, internals.current_load


def in_batch(trainer: Trainer) -> bool:
    """Whether a training batch has started and not ended."""
    progress = trainer.fit_loop.epoch_loop.batch_progress.total
    return progress.ready > progress.completed


def opens_epoch(trainer: Trainer) -> bool:
    """Whether this is batch 0. After a resume an epoch can begin at a later one."""
    return trainer.fit_loop.epoch_loop.batch_idx == 0


def closes_epoch(trainer: Trainer) -> bool:
    return trainer.is_last_batch or trainer.fit_loop.epoch_loop.batch_idx + 1 >= trainer.num_training_batches


def opens_step(trainer: Trainer) -> bool:
    """Whether this training batch is the first of its gradient accumulation window."""
    return trainer.fit_loop.epoch_loop.batch_idx % trainer.accumulate_grad_batches == 0


def closes_step(trainer: Trainer) -> bool:
    """Whether the optimiser steps on this training batch."""
    return not internals.is_accumulating(trainer)


def last_step_of_epoch(trainer: Trainer) -> bool:
    """Whether the window that this batch opens ends the epoch. Never true of a stream."""
    end = trainer.fit_loop.epoch_loop.batch_idx + trainer.accumulate_grad_batches
    return end >= trainer.num_training_batches


def last_step_of_fit(trainer: Trainer) -> bool:
    """Whether the window that this batch opens reaches `max_steps` or `max_epochs`."""
    if 0 <= trainer.max_steps <= trainer.global_step + max(1, len(trainer.optimizers)):
        return True
    return trainer.current_epoch + 1 == trainer.max_epochs and last_step_of_epoch(trainer)


def steps_per_epoch(trainer: Trainer) -> float:
    """Infinite for a stream."""
    batches = trainer.num_training_batches
    return batches if math.isinf(batches) else math.ceil(batches / trainer.accumulate_grad_batches)


def steps_left(trainer: Trainer, last_epoch: float = math.inf) -> float:
    """From the one that this batch opens, until the fit ends or `last_epoch` has."""
    limit = math.inf if trainer.max_epochs is None or trainer.max_epochs < 0 else trainer.max_epochs
    done = trainer.fit_loop.epoch_loop.batch_idx // trainer.accumulate_grad_batches
    left = (min(limit, last_epoch + 1) - trainer.current_epoch) * steps_per_epoch(trainer) - done
    return left if trainer.max_steps < 0 else min(left, trainer.max_steps - trainer.global_step)


def is_between_epochs(trainer: Trainer) -> bool:
    progress: Any = trainer.fit_loop.epoch_progress.current
    return bool(progress.ready == progress.processed)


def close_epoch(trainer: Trainer) -> None:
    """After a checkpoint has been restored, count the epoch that it was saved in as over, wherever that stood."""
    fit_loop = trainer.fit_loop
    if not is_between_epochs(trainer):
        internals.count_step(trainer)  # Lightning does that after the step's validation and checkpoint
    counters: tuple[Any, ...] = (
        fit_loop.epoch_progress.current,
        fit_loop.epoch_progress.total,
        fit_loop.epoch_loop.batch_progress.total,
    )
    for counter in counters:
        counter.started = counter.processed = counter.completed = counter.ready
    fit_loop.epoch_loop.batch_progress.reset_on_run()
    fit_loop.restarting = False


@contextmanager
def limits_lifted(trainer: Trainer) -> Iterator[None]:
    """Without the Trainer's least and most epochs and steps."""
    fit_loop = trainer.fit_loop
    with ExitStack() as stack:
        for owner, unit in ((fit_loop, "epochs"), (fit_loop.epoch_loop, "steps")):
            for name, value in ((f"max_{unit}", -1), (f"min_{unit}", None)):
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
        yield


def load_validation(trainer: Trainer) -> None:
    """Load the validation data now, if this epoch's validation would. Collective."""
    stage, trainer.validating = trainer.state.stage, True
    try:
        trainer.fit_loop.epoch_loop.val_loop.setup_data()
    finally:
        trainer.state.stage = stage


def validates_after_step(trainer: Trainer) -> bool:
    """Whether `val_check_interval` puts a validation inside or after the window that this batch opens."""
    interval, epoch_loop = trainer.val_check_batch, trainer.fit_loop.epoch_loop
    if not interval or math.isinf(interval):
        return False
    done = epoch_loop.total_batch_idx if trainer.check_val_every_n_epoch is None else epoch_loop.batch_idx
    return done % interval + trainer.accumulate_grad_batches >= interval


def train_loaders(trainer: Trainer) -> list[Any]:
    """The training loaders, flattened. Empty before they are loaded."""
    combined = internals.combined_loader(trainer)
    return [] if combined is None else combined.flattened


def validation_loaders(trainer: Trainer) -> list[Any]:
    """Those of this fit, flattened. Empty before they are loaded."""
    combined = internals.validation_loader(trainer)
    return [] if combined is None else combined.flattened


def as_one_batch(trainer: Trainer, parts: list[Any]) -> Any:
    """One item for each training loader, in the form in which `training_step` gets their batches."""
    combined = copy.copy(internals.combined_loader(trainer))
    combined.flattened = parts
    return combined.iterables


def datamodule(trainer: Trainer) -> Any:
    return getattr(trainer, "datamodule", None)
