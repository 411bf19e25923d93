"""Fitting a schedule that was made for the whole fit into what is left of it after a restart."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from pytorch_lightning import Trainer

from lightning_nnlab._lightning import loop
from lightning_nnlab._lightning.optimizers import InitialOptimizerState
from lightning_nnlab._torch.patching import patched_by_class

Paces = dict[int, list[int]]
"""By the scheduler's position: its length, the steps that are to cover that, and how many of those have come."""
_MOST_OF_THE_FIT = 0.6  # a schedule for one of two equal rounds is half of the fit


def fit_steps(trainer: Trainer) -> float:
    """As `estimated_stepping_batches` counts them, without loading any data."""
    epochs = math.inf if trainer.max_epochs in (None, -1) else trainer.max_epochs
    steps = math.inf if trainer.max_steps < 0 else trainer.max_steps
    return min(steps, loop.steps_per_epoch(trainer) * (epochs or 1))


class Pacing:
    """Make it where `configure_optimizers` has just run."""

    def __init__(self, trainer: Trainer, initial: InitialOptimizerState, cleanup: ExitStack) -> None:
        self._trainer, self._initial, self._cleanup = trainer, initial, cleanup
        self._steps = fit_steps(trainer) if loop.train_loaders(trainer) else None
        self._lengths: dict[int, int] = {}
        self._paced: set[int] = set()
        self.paces: Paces = {}

    def start(self, paces: Paces) -> None:
        """`paces` is kept up to date, for the checkpoint."""
        self._steps, self.paces = self._steps or fit_steps(self._trainer), paces
        self._attach()

    def restart(self, optimizers: list[int], last_epoch: float, most_steps: float) -> None:
        """The schedules of these optimisers start again, for a round that ends by that epoch and within those steps."""
        trainer = self._trainer
        for position, config in enumerate(trainer.lr_scheduler_configs):
            if not any(config.scheduler.optimizer is trainer.optimizers[at] for at in optimizers):
                continue
            self.paces.pop(position, None)
            whole, left = self._steps or math.inf, min(most_steps, loop.steps_left(trainer, last_epoch))
            if config.interval == "epoch":
                whole, left = trainer.max_epochs or 0, left / loop.steps_per_epoch(trainer)
            if not (0 < whole < math.inf and left < math.inf):
                continue
            whole, left = math.ceil(whole / config.frequency), math.ceil(left / config.frequency)
            if id(config.scheduler) not in self._lengths:
                self._lengths[id(config.scheduler)] = self._initial.rehearsal(config.scheduler).length(
                    2 * whole
                )
            length = self._lengths[id(config.scheduler)]
            if _MOST_OF_THE_FIT * whole < length <= 1.05 * whole and length not in (left - 1, left):
                self.paces[position] = [length, left, 0]
        self._attach()

    def _attach(self) -> None:
        for position, config in enumerate(self._trainer.lr_scheduler_configs):
            if position in self.paces and id(config.scheduler) not in self._paced:
                self._paced.add(id(config.scheduler))
                self._cleanup.enter_context(
                    patched_by_class(config.scheduler, "step", partial(self._step, position))
                )

    def _step(self, position: int, step: Callable[..., None], *args: Any) -> None:
        if position not in self.paces:
            return step(*args)
        length, steps, done = self.paces[position]
        self.paces[position] = [length, steps, min(steps, done + 1)]
        for _ in range(length * min(steps, done + 1) // steps - length * done // steps):
            step()
        return None
