"""Step decay of the learning rate, on any optimiser and beside any scheduler."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

from pytorch_lightning import LightningModule, Trainer
from torch.optim import Optimizer

from lightning_nnlab._lightning import other_callbacks
from lightning_nnlab._lightning.callback import NNLabCallback, Run, State, peers
from lightning_nnlab._methods.step_decay.rates import ScaledRates
from lightning_nnlab._methods.step_decay.schedule import step_decay
from lightning_nnlab._torch.checks import check_int, check_number


@dataclass
class DecayState(State):
    """For each optimiser: the epoch that its schedule counts from, and each group's [base, decayed] rate."""

    origins: list[int] = field(default_factory=list)
    rates: list[list[list[float]]] = field(default_factory=list)


@dataclass
class DecayRun(Run):
    epoch: int = 0
    optimizers: list[Optimizer] = field(default_factory=list)
    rates: list[ScaledRates] = field(default_factory=list)
    hidden_from: set[Any] = field(default_factory=set)
    noted_epoch: int | None = None
    unlogged_rate: float | None = None


class StepDecay(NNLabCallback):
    """Multiply every learning rate by `gamma` at fixed epochs, as `StepLR` or `MultiStepLR` would.

    Beside a scheduler the two multiply. Epochs count from when the optimiser was built, or from the latest
    `ShrinkAndPerturb` event that restarted the schedule.

    Args:
        every_n_epochs: The period of the drops.
        gamma: The factor of each drop.
        milestones: Epochs at which to drop, in place of the period.
        min_lr: The decay stops here. A rate that is already lower is left alone.
    """

    state: DecayState
    run: DecayRun
    tag = "step_decay"
    dashboard: ClassVar = {"Learning rate": ["lr"]}

    def __init__(
        self,
        every_n_epochs: int = 50,
        gamma: float = 0.1,
        *,
        milestones: Sequence[int] | None = None,
        min_lr: float = 0.0,
    ) -> None:
        super().__init__()
        self.every_n_epochs = check_int("every_n_epochs", every_n_epochs, 1)
        self.gamma = check_number("gamma", gamma, 0, 1)
        if not gamma:
            raise ValueError("gamma must be above 0, got 0")
        if milestones is not None and not (isinstance(milestones, (list, tuple, range)) and milestones):
            raise ValueError(f"milestones must be a list of epochs, got {milestones!r}")
        self.milestones = [check_int("each of milestones", x) for x in milestones] if milestones else None
        self.min_lr = check_number("min_lr", min_lr, 0)

    def prepare(self, trainer: Trainer) -> None:
        self.reset_state()  # each fit builds new optimisers; a checkpoint loads later

    def start(self, trainer: Trainer) -> None:
        self._check_rates(trainer)
        # The first instance sets the rates for all, so that they do not take each other for outsiders.
        if self is not peers(trainer, StepDecay)[0]:
            return
        state = self.state
        if len(state.origins) != len(trainer.optimizers):
            state.origins = [0 if trainer.ckpt_path else trainer.current_epoch for _ in trainer.optimizers]
            state.rates = [[] for _ in trainer.optimizers]
        self.run.optimizers = list(trainer.optimizers)
        self.run.rates = list(map(partial(self._scaled, trainer), trainer.optimizers, state.rates))
        self._apply(trainer, trainer.current_epoch)

    def _check_rates(self, trainer: Trainer) -> None:
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        if not groups or any(group.get("lr") is None for group in groups):
            self.cannot_work("configure_optimizers must return optimisers that have a learning rate")

    def _scaled(self, trainer: Trainer, optimizer: Optimizer, pairs: list[list[float]]) -> ScaledRates:
        scale = partial(self._decayed, peers(trainer, StepDecay), optimizer)
        return ScaledRates(optimizer, pairs, scale, partial(self._foreign_write, trainer))

    def _follow_replacements(self, trainer: Trainer, epoch: int) -> None:
        """An optimiser that is made in mid-fit counts its epochs from now, as a new `StepLR` would."""
        state, run = self.state, self.run
        self._check_rates(trainer)
        records = zip(state.origins, state.rates, run.rates, strict=True)
        known = dict(zip(run.optimizers, records, strict=True))
        for optimizer in (x for x in trainer.optimizers if x not in known):
            pairs: list[list[float]] = []
            known[optimizer] = epoch, pairs, self._scaled(trainer, optimizer, pairs)
        run.optimizers = list(trainer.optimizers)
        columns = zip(*(known[optimizer] for optimizer in trainer.optimizers), strict=True)
        state.origins, state.rates, run.rates = map(list, columns)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._apply(trainer, trainer.current_epoch)

    def before_batch(self, trainer: Trainer, batch: Any) -> None:
        self._apply(trainer, trainer.current_epoch)
        self._note_rate(trainer)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: Optimizer) -> None:
        for rates in self.run.rates:
            rates.apply()

    def after_batch(self, trainer: Trainer) -> None:
        if (rate := self.run.unlogged_rate) is not None:
            self.run.unlogged_rate = None
            for decay in peers(trainer, StepDecay):
                decay.log_scalars(trainer, {"lr": rate})

    def after_epoch(self, trainer: Trainer) -> None:
        # Now and not at the next start, so that a LearningRateMonitor listed before us sees the new rate.
        self._apply(trainer, trainer.current_epoch + 1)

    def on_schedule_restart(self, trainer: Trainer, optimizers: Sequence[int]) -> None:
        if optimizers and self.run.rates and self.run.optimizers != trainer.optimizers:
            self._follow_replacements(trainer, trainer.current_epoch)
        for position in optimizers if self.run.rates else ():
            self.state.origins[position] = trainer.current_epoch
            self.run.rates[position].rebase()
            self._apply(trainer, trainer.current_epoch)
            self.run.noted_epoch = None
            self._note_rate(trainer)

    def _apply(self, trainer: Trainer, epoch: int) -> None:
        run = self.run
        if not run.rates:
            return
        run.epoch = epoch
        if run.optimizers != trainer.optimizers:
            self._follow_replacements(trainer, epoch)
        for scheduler in (x.scheduler for x in trainer.lr_scheduler_configs):  # SWA brings its own in mid-run
            if scheduler not in run.hidden_from and scheduler.optimizer in trainer.optimizers:
                run.hidden_from.add(scheduler)
                run.rates[trainer.optimizers.index(scheduler.optimizer)].hide_from(scheduler, self.cleanup)
        for rates in run.rates:
            rates.apply()

    def _note_rate(self, trainer: Trainer) -> None:
        """Once an epoch. It is logged when the batch ends, since a restart may still change it."""
        if self.run.rates and self.run.noted_epoch != trainer.current_epoch:
            self.run.noted_epoch, self.run.unlogged_rate = trainer.current_epoch, self.state.rates[0][0][1]

    def _decayed(self, decays: list["StepDecay"], optimizer: Optimizer, rate: float) -> float:
        if optimizer not in self.run.optimizers:  # it has been replaced, and its scheduler still steps
            return rate
        epoch = max(0, self.run.epoch - self.state.origins[self.run.optimizers.index(optimizer)])
        for x in decays:
            rate = step_decay(
                rate, epoch, x.every_n_epochs, x.gamma, milestones=x.milestones, min_lr=x.min_lr
            )
        return rate

    def _foreign_write(self, trainer: Trainer, ours: float, theirs: float) -> bool:
        if other_callbacks.callbacks(trainer, "BaseFinetuning"):
            return True  # it sets the backbone's rate as a share of the head's, which has been decayed
        self.warn(
            f"other code changed a decayed learning rate from {ours:g} to {theirs:g}. A value near the undecayed rate "
            "is decayed again, and any other is kept. For an exact product, return that schedule from "
            "configure_optimizers as a scheduler",
            "foreign_write",
        )
        return False
