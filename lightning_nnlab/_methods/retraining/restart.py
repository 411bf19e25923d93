"""What `ShrinkAndPerturb` and `Retrain` share: when a new round starts, and all that must restart with it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, final

from pytorch_lightning import LightningModule, Trainer
from torch import nn

from lightning_nnlab._lightning import loop, optimizers, other_callbacks, ranks, sharding
from lightning_nnlab._lightning.callback import NNLabCallback, peers
from lightning_nnlab._lightning.data import batch_fields
from lightning_nnlab._lightning.follower import Follower, FollowerRun, FollowerState
from lightning_nnlab._methods.retraining.pacing import Paces, Pacing
from lightning_nnlab._methods.retraining.pretrained import pretrained_layers
from lightning_nnlab._torch.capture import eager
from lightning_nnlab._torch.checks import check_choice, check_int
from lightning_nnlab._torch.internals import BatchNorm
from lightning_nnlab._torch.modules import Selector, check_selector, listing, named_layers, select
from lightning_nnlab._torch.ranks import Ballot

_LONGEST_REFRESH = 100


@dataclass
class RestartState(FollowerState):
    events: list[int] = field(default_factory=list)
    count: int = 0
    started: bool = False
    """Whether this fit, or the one that it resumes, has trained."""
    epoch: int = -1
    triggered: bool = False
    batches_since: int | None = None
    """Since the event, while BatchNorm is catching up."""
    pretrained: list[str] | None = None
    """The names of such layers, found before the first step."""
    paces: Paces = field(default_factory=dict)


class Decision(NamedTuple):
    """What is to happen before this step. It enters the state only once it has, so that a retry still fires."""

    is_due: bool
    has_arrived: bool
    was_triggered: bool


@dataclass
class RestartRun(FollowerRun):
    initial: optimizers.InitialOptimizerState = field(init=False)
    pacing: Pacing = field(init=False)
    triggers: Ballot | None = None
    decision: Decision | None = None
    is_first_step: bool = True


def candidates(trainer: Trainer, *, fresh: bool) -> dict[str, nn.Module]:
    """The layers that may be pretrained. Not those of `AlignedInit`, which makes filters alike as training does."""
    aligned = {name for x in other_callbacks.callbacks(trainer, "AlignedInit") for name in x.layers if fresh}
    return {name: x for name, x in named_layers(trainer.lightning_module).items() if name not in aligned}


class Restarting(Follower):
    """Calls `change` just before a training step, and then restarts the optimiser, the schedule and BatchNorm."""

    state: RestartState
    run: RestartRun
    every_n_train_steps: int | None = None
    reset_optimizer = restart_schedule = _new_round = True

    def __init__(
        self, when: str | Sequence[int], modules: Selector, sample_id: batch_fields.Field, seed: int
    ) -> None:
        super().__init__()
        self.sample_id = batch_fields.check_field("sample_id", sample_id)
        self.when: str | list[int]
        if isinstance(when, (list, tuple, range)) and when:
            self.when = sorted(check_int("each epoch in when", epoch) for epoch in when)
        else:
            self.when = check_choice("when (unless it is a list of epochs)", when, ("new_data", "fit_start"))
        self.modules, self.seed = check_selector(modules), check_int("seed", seed)

    def attach(self, trainer: Trainer) -> None:
        """A fit is being set up."""

    def ready(self, trainer: Trainer) -> None:
        """The first batch comes next."""

    def change(self, trainer: Trainer, layers: dict[str, nn.Module]) -> list[str]:
        """Edit the weights, and name the parameters whose training starts anew. Collective."""
        raise NotImplementedError

    @property
    def keeps_pretrained(self) -> bool:
        """Whether pretrained layers are left alone. They are not if the user has said what to change."""
        return self.modules is None

    @property
    def keeps_optimizers(self) -> bool:
        """Whether this event leaves them, and their schedules, to the subclass."""
        return False

    @property
    def events(self) -> list[int]:
        """The step of each event so far (the last 1,000), on TensorBoard's axis."""
        return list(self.results().events)

    def trigger(self) -> None:
        """Ask for one event before the next optimiser step. If only some ranks ask, it may come a step later."""
        self.results().triggered = True
        if self.run.triggers is not None and self.run.decision is None:
            self.run.triggers.ask()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        asked = self.state.triggered and not self.state.started  # before the resume, so not in the checkpoint
        super().load_state_dict(state_dict)
        self.state.triggered |= asked

    @final
    def prepare(self, trainer: Trainer) -> None:
        self.state.started, self.state.paces = False, {}  # a checkpoint, which loads later, says otherwise
        self.attach(trainer)

    def forget_model(self) -> None:
        asked = self.state.triggered
        super().forget_model()
        self.state.triggered = asked

    @final
    def before_training(self, trainer: Trainer) -> None:
        select(trainer.lightning_module, self.modules)
        self.run.initial = optimizers.InitialOptimizerState(trainer)
        self.run.pacing = Pacing(trainer, self.run.initial, self.cleanup)
        self.run.triggers = self.run.data.ballot(self.state_key)

    @final
    def start(self, trainer: Trainer) -> None:
        sharding.reshard(trainer)
        layers = select(trainer.lightning_module, self.modules).values()
        # FSDP1 without `use_orig_params` leaves the layers only plain views of their weights.
        if not sharding.is_sharded(trainer) and not any(list(x.parameters(recurse=False)) for x in layers):
            self.cannot_work(f"modules={self.modules} selects no layer that has parameters")
        self.run.pacing.start(self.state.paces)
        self.ready(trainer)

    def decide(self, trainer: Trainer) -> Decision:
        """Once for each step: as it starts, unless a subclass has asked sooner. Collective."""
        if self.run.decision is None:
            arrived = self.has_arrived(trainer)
            triggered = self.run.triggers is not None and self.run.triggers.poll(self.state.triggered)
            self.run.decision = Decision(triggered or self._is_due(trainer, arrived), arrived, triggered)
        return self.run.decision

    @final
    def before_batch(self, trainer: Trainer, batch: Any) -> None:
        state, run = self.state, self.run
        if loop.only_forwards(trainer):
            return
        if loop.opens_step(trainer):
            run.initial.note_new(trainer)
            is_due, _, was_triggered = self.decide(trainer)
            if self.keeps_pretrained and state.pretrained is None:
                self._find_pretrained(trainer, fresh=not (is_due or trainer.global_step))
            if is_due:
                self._fire(trainer, trainer.lightning_module)
            self.catch_up()
            state.started, state.epoch = True, trainer.current_epoch
            state.triggered &= not was_triggered
            if run.is_first_step or (is_due and (self._new_round or state.count % 100 == 1)):
                self._log(trainer)
            run.decision, run.is_first_step = None, False
        if state.batches_since is not None:
            self._refresh_batch_norm(trainer, state.batches_since)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_start(trainer, pl_module)
        self._fill_averages(trainer)

    def _fill_averages(self, trainer: Trainer) -> None:
        if self.state.count and self.run.is_fit:
            other_callbacks.fill_empty_averages(trainer)

    def after_epoch(self, trainer: Trainer) -> None:
        self._fill_averages(trainer)
        self._log(trainer)

    def finish(self, trainer: Trainer) -> None:
        if self.state.count or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        if self.every_n_train_steps is not None:
            self.warn(
                f"this fit ended without an event: it was shorter than every_n_train_steps={self.every_n_train_steps}"
            )
        elif self.when == "new_data":
            self.note("no event", "no new data arrived")
        else:
            self.warn(f"this fit ended without an event: no epoch in when={self.when} was trained")

    def _is_due(self, trainer: Trainer, arrived: bool) -> bool:
        state = self.state
        if self.every_n_train_steps is not None:
            return loop.step(trainer) > 0 and loop.step(trainer) % self.every_n_train_steps == 0
        if self.when == "new_data":
            return arrived
        if self.when == "fit_start":
            return not state.started or (arrived and self.run.is_first_step)
        # With no record of our own, a resume in the middle of a listed epoch is not that epoch's start.
        entered = state.epoch != trainer.current_epoch if state.started else loop.opens_epoch(trainer)
        return entered and trainer.current_epoch in self.when

    def _find_pretrained(self, trainer: Trainer, *, fresh: bool) -> None:
        model, visit = trainer.lightning_module, partial(sharding.editable, trainer)
        layers = candidates(trainer, fresh=fresh)
        self.state.pretrained = ranks.gather(trainer, pretrained_layers(model, layers, visit, fresh=fresh))[0]
        if not fresh and not self.state.pretrained:
            self.say(
                "taking these weights to have been trained from scratch on your data. If some are pretrained, name "
                "the other layers with modules="
            )

    def pretrained(self) -> list[str]:
        """The layers that events leave alone because they are pretrained."""
        return list(self.results().pretrained or ()) if self.keeps_pretrained else []

    def _fire(self, trainer: Trainer, pl_module: LightningModule) -> None:
        state = self.state
        sharding.reshard(trainer)
        changed = self.change(trainer, select(pl_module, self.modules))
        if kept := self.pretrained():
            weighted = [
                name for name, x in named_layers(pl_module).items() if any(True for _ in x.parameters(False))
            ]
            self.note(
                "pretrained",
                f"pretrained layers are left alone: {listing([x for x in kept if x in weighted], 2)}",
            )
        state.count, state.events = state.count + 1, [*state.events[-999:], loop.step(trainer)]
        self._reset_optimizers(trainer, pl_module, changed)
        if self._new_round:
            state.batches_since = 0
            other_callbacks.forget_scores(trainer)

    def _reset_optimizers(self, trainer: Trainer, pl_module: LightningModule, changed: list[str]) -> None:
        if self.keeps_optimizers or not (self.reset_optimizer or self.restart_schedule):
            return
        untouched = optimizers.untouched(pl_module, changed)
        # Pretrained layers keep their weights and moments, but they too need a schedule for the new round.
        layers = named_layers(pl_module)
        kept = {id(p) for name in layers.keys() & self.pretrained() for p in layers[name].parameters(False)}
        outside = untouched - kept
        before = optimizers.rates(trainer)
        restarted = []
        for position, optimizer in enumerate(trainer.optimizers):
            if all(id(parameter) in outside for parameter in optimizers.parameters(optimizer)):
                continue
            if self.reset_optimizer:
                self.run.initial.clear_state(optimizer, untouched)
            if self.restart_schedule and self.run.initial.restart_schedule(trainer, optimizer):
                restarted.append(position)
        listed = self.when if isinstance(self.when, list) else []
        last_epoch = min((epoch - 1 for epoch in listed if epoch > trainer.current_epoch), default=math.inf)
        self.run.pacing.restart(restarted, last_epoch, self.every_n_train_steps or math.inf)
        for callback in peers(trainer, NNLabCallback):
            callback.on_schedule_restart(trainer, restarted)
        if optimizers.rates(trainer) != before:
            other_callbacks.relog_rates(trainer)

    def _refresh_batch_norm(self, trainer: Trainer, seen: int) -> None:
        """Average only the batches since the event, until the layer's own momentum forgets as fast as that."""
        momentum, refreshing = 1 / (seen + 1), False
        for layer in named_layers(trainer.lightning_module).values():
            if isinstance(layer, BatchNorm) and layer.training and layer.num_batches_tracked is not None:
                if layer.momentum is None and not seen:
                    layer.num_batches_tracked.zero_()
                elif layer.momentum and layer.momentum < momentum and seen < _LONGEST_REFRESH:
                    self.step_cleanup.callback(setattr, layer, "momentum", layer.momentum)
                    layer.momentum, refreshing = momentum, True
        if refreshing:
            self.step_cleanup.enter_context(eager())  # each new momentum would recompile
        if refreshing or not seen:
            other_callbacks.restart_averages(trainer)
        self.state.batches_since = seen + 1 if refreshing else None

    def _log(self, trainer: Trainer) -> None:
        samples = {"samples": size} if (size := self.run.data.record.samples) else {}
        self.log_scalars(trainer, {"events": self.state.count, **samples})
