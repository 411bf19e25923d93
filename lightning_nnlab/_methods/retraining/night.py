"""One night of `Retrain(epochs=...)`: a constant learning rate for so many epochs, and the average as its result."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from pytorch_lightning import Trainer

from lightning_nnlab._lightning import extra_hooks, loop, optimizers, other_callbacks, sharding
from lightning_nnlab._methods.retraining import averaging, comparison
from lightning_nnlab._methods.retraining.comparison import Scores
from lightning_nnlab._torch.patching import patched, patched_by_class

_SHARE_OF_PEAK = 0.5  # the mean of a linear, cosine or one-cycle schedule
_SCHEDULING_CALLBACKS = ("StepDecay", "StochasticWeightAveraging")


@dataclass
class NightState:
    is_open: bool = False
    """Whether a night has begun and not ended."""
    steps: int = 0
    epochs: float = 0.0
    carried: float = 0.0
    """The weight of the previous model in the average, where step t has weight t."""
    unaveraged: averaging.Unaveraged = field(default_factory=dict)
    previous: dict[str, Any] = field(default_factory=dict)
    """The `Scores` of the model that the night began with."""


def steady_options(trainer: Trainer, initial: optimizers.InitialOptimizerState) -> list[list[dict[str, Any]]]:
    """For each optimiser's groups: the rate and momentum midway between the ends of the user's schedule."""
    found: list[list[dict[str, Any]]] = []
    for optimizer in trainer.optimizers:
        groups = initial.options(optimizer)
        rehearsed = (initial.rehearsal(x).peaks() for x in optimizers.schedulers(trainer, optimizer))
        peaks: Any = next(filter(None, rehearsed), None)
        peaks = peaks or [x.get("initial_lr", x.get("lr")) for x in groups]
        peaks = [x.get("max_lr", peak) for x, peak in zip(groups, peaks, strict=True)]
        found.append([{} if x is None else {"lr": _SHARE_OF_PEAK * float(x)} for x in peaks])
        for group, own in zip(groups, found[-1], strict=True):
            if "base_momentum" in group:  # OneCycleLR and CyclicLR move it against the rate
                momentum = (group["base_momentum"] + group["max_momentum"]) / 2
                own |= (
                    {"betas": (momentum, *group["betas"][1:])} if "betas" in group else {"momentum": momentum}
                )
    return found


class Night:
    def __init__(
        self, trainer: Trainer, state: NightState, epochs: float, warn: Callable[[str, str], None]
    ) -> None:
        self._trainer, self._state, self._epochs = trainer, state, epochs
        self._average = averaging.WeightAverage(trainer, warn)
        self._options: list[list[dict[str, Any]]] = []
        self._is_idle = True
        """Whether no step is under way, so that the model may be run."""
        self._validated: dict[str, float] | None = None
        self.scores: Scores | None = None
        """Tonight's, once the night has ended."""

    def begin(self) -> None:
        """The module holds the previous model."""
        state = self._state
        state.previous = vars(comparison.measure(self._trainer))
        state.is_open, state.steps, state.epochs, state.carried = True, 0, 0.0, 0.0
        other_callbacks.forget_best_checkpoints(self._trainer)

    def take_up_training(
        self, shrink: Callable[[Collection[str] | None], None] = lambda _: None, previous: float = 0.0
    ) -> None:
        """Go on from the weights that training left, in place of their average. `shrink` gets the names to act on.

        `previous` is the share that the previous model is to have in tonight's average.
        """
        trainer, state = self._trainer, self._state
        if previous and math.isfinite(steps := max(1, self._epochs * loop.steps_per_epoch(trainer))):
            state.carried = previous / (1 - previous) * steps * (steps + 1) / 2
        unaveraged, state.unaveraged = averaging.still_valid(trainer, state.unaveraged), {}
        shrink(None)
        self._average.start_from_model()
        averaging.restore_(trainer, unaveraged)
        shrink(unaveraged.keys())

    @contextmanager
    def running(self, initial: optimizers.InitialOptimizerState) -> Iterator[None]:
        """Around Lightning's fit loop, whose limits have been lifted."""
        trainer = self._trainer
        if math.isinf(loop.steps_per_epoch(trainer)) and self._epochs % 1:
            raise ValueError(f"Retrain: epochs must be whole for data without a length, got {self._epochs}")
        self._options = steady_options(trainer, initial)
        # For progress bars. A resume in mid-epoch may need the one more.
        trainer.fit_loop.max_epochs = trainer.current_epoch + math.ceil(
            self._epochs - int(self._state.epochs)
        )
        trainer.fit_loop.max_epochs += not loop.is_between_epochs(trainer) or bool(self._state.steps)
        with ExitStack() as stack:
            stack.callback(setattr, trainer, "check_val_every_n_epoch", trainer.check_val_every_n_epoch)
            stack.enter_context(other_callbacks.set_aside(trainer, _SCHEDULING_CALLBACKS))
            for optimizer in trainer.optimizers:
                initial.restart_schedule(trainer, optimizer)
            for config in trainer.lr_scheduler_configs:
                stack.enter_context(patched_by_class(config.scheduler, "step", lambda *_, **__: None))
            self._hold_rates()
            for hook in (
                extra_hooks.between_batches(trainer, self._between_batches),
                extra_hooks.before_step(trainer, self._hold_rates),
                patched(trainer.fit_loop.epoch_loop.val_loop, "run", self._validate),
                patched(trainer, "save_checkpoint", self._save),
                patched(trainer.fit_loop, "on_run_end", self._end),
            ):
                stack.enter_context(hook)
            try:
                yield
            except BaseException:
                # Perhaps on this rank alone, so nothing may wait for the others.
                if self._state.steps and not sharding.is_sharded(trainer):
                    self._state.unaveraged = self._state.unaveraged or self._average.unaveraged()
                    self._average.deploy(may_run=trainer.world_size == 1 and self._is_idle)
                raise

    def _hold_rates(self, batch: Any = None) -> None:
        for optimizer, listed in zip(self._trainer.optimizers, self._options, strict=False):
            for group, options in zip(optimizer.param_groups, listed, strict=False):
                for key, value in options.items():
                    optimizers.set_option(group, key, value)

    def _between_batches(self, batch: Any) -> None:
        if self._trainer.training:
            self._is_idle = False
            self._hold_rates()
            self._average.statistics.note(batch)

    def after_batch(self) -> None:
        trainer, state = self._trainer, self._state
        self._is_idle, self._validated = True, None
        if not loop.closes_step(trainer):
            return
        state.steps += 1
        self._average.update(state.steps / (state.carried + state.steps * (state.steps + 1) / 2))
        self._average.note_modes()
        steps = loop.steps_per_epoch(trainer)
        state.epochs += trainer.is_last_batch if math.isinf(steps) else 1 / steps
        if state.epochs >= self._epochs - 0.5 / steps:
            state.is_open, trainer.should_stop = False, True
            if trainer.check_val_every_n_epoch is not None:
                trainer.check_val_every_n_epoch = 1

    def _validate(self, run: Callable[[], Any]) -> Any:
        with self._average.in_model():
            results = run()
        self._validated = {name: float(value) for found in results or () for name, value in found.items()}
        return results

    def _save(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not self._state.steps or self.scores is not None:
            save(*args, **kwargs)
            return
        self._state.unaveraged = self._average.unaveraged()
        try:
            with self._average.in_model(may_run=self._is_idle):
                save(*args, **kwargs)
        finally:
            self._state.unaveraged = {}

    def _end(self, end: Callable[[], None]) -> None:
        """Before anyone's `on_train_end`."""
        if self._state.steps:
            self._state.unaveraged = self._average.unaveraged()
            self._average.deploy()
            self.scores = comparison.measure(self._trainer, self._validated or None)
        end()
