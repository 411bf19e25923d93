"""Carry on from the last model when data arrives, shrinking it as far as it has memorised."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
from pytorch_lightning import Trainer
from torch import nn

from lightning_nnlab._lightning import (
    dry_run,
    extra_hooks,
    internals,
    loop,
    optimizers,
    other_callbacks,
    sharding,
)
from lightning_nnlab._lightning.callback import peers
from lightning_nnlab._lightning.data import arrival, format_1, loader_tap, refetch
from lightning_nnlab._lightning.data.old_new_split import old_and_new
from lightning_nnlab._methods.retraining import comparison, memorisation, retrain_rule
from lightning_nnlab._methods.retraining.head import Head
from lightning_nnlab._methods.retraining.night import Night, NightState
from lightning_nnlab._methods.retraining.restart import Restarting, RestartRun, RestartState
from lightning_nnlab._report.findings import Finding, Verdict
from lightning_nnlab._torch.batches import Integers
from lightning_nnlab._torch.checks import check_int, check_number
from lightning_nnlab._torch.internals import own_parameters
from lightning_nnlab._torch.modules import Selector, select
from lightning_nnlab._torch.patching import patched

_UNMEASURED = 0.6  # what Ash & Adams keep in their online experiment


@dataclass
class RetrainState(RestartState):
    norms: dict[str, float] = field(default_factory=dict)
    """Of each weight, before the first step."""
    shrinks: list[float] = field(default_factory=list)
    new_loss: float | None = None
    """At the latest arrival that was measured."""
    head_revision: int | None = None
    """Of the data whose classes the last layer has."""
    has_trained: bool = False
    """Whether the first training has come to its end."""
    first_epochs: int = 0
    night: NightState = field(default_factory=NightState)
    findings: list[tuple[str, ...]] = field(default_factory=list)


@dataclass
class RetrainRun(RestartRun):
    head: Head = field(init=False)
    night: Night | None = None
    losses: memorisation.Losses | None = None
    is_last_step: bool = False
    results: list[str] = field(default_factory=list)


class Retrain(Restarting):
    """Carry on from the last model when the data has changed, in a few epochs.

    With `epochs`, one script serves every night. A fit without a checkpoint is the ordinary first training. A resumed
    one trains `epochs` epochs at half of the schedule's peak learning rate, and then stops. What it validates, saves
    and leaves in the module is the average of the night's weights. If the data has not changed, it trains nothing.

    First it undoes as much fitting as has gone into memorising. The weights are multiplied by √(loss on old samples ÷
    loss on held-out ones): near 1 for a network that generalises, and down to 0.3 for one that has memorised.

    Args:
        epochs: The length of a night. A fraction is allowed. Without it the Trainer sets the length, the optimiser
            and its schedule start again at each arrival, and nothing is averaged.
        new_weight: How many times as often a new sample is drawn as an old one, until the next arrival. An epoch
            keeps its length. 1 leaves the sampling alone.
        when: `"new_data"`: samples have been added, removed or relabelled, or a `data_version` has changed.
            `"fit_start"`: each fit that is not a plain resume. A list: at the start of those epochs.
        modules: Name patterns or module types. The default is all but the pretrained layers.
        num_samples: How many old samples, and how many new ones, the two losses come from.
        sample_id: The key or position of an id in each sample, or a function of the batch that returns the ids.
        seed: Chooses those samples, and the ones that are repeated.
    """

    state: RetrainState
    run: RetrainRun
    tag = "retrain"
    dashboard: ClassVar = {
        "Share of the weights kept": ["shrink"],
        "Loss at each arrival": ["loss_old", "loss_new", "loss_validation"],
        "Training samples": ["samples"],
    }

    def __init__(
        self,
        *,
        epochs: float | None = None,
        new_weight: float = 1.0,
        when: Literal["new_data", "fit_start"] | Sequence[int] = "new_data",
        modules: Selector = None,
        num_samples: int = 256,
        sample_id: int | str | Callable[[Any], Any] | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(when, modules, sample_id, seed)
        self.epochs = None if epochs is None else check_number("epochs", epochs, 0)
        if self.epochs == 0:
            raise ValueError("epochs must be above 0, got 0")
        if epochs is not None and isinstance(self.when, list):
            raise ValueError(f"pass epochs or a list for when, but not both, got {epochs} and {when!r}")
        self.new_weight = check_number("new_weight", new_weight, 1, 100)
        self.num_samples = check_int("num_samples", num_samples, 2)

    @property
    def shrinks(self) -> list[float]:
        """The factor chosen at each of `events`."""
        return list(self.results().shrinks)

    @property
    def findings(self) -> list[Finding]:
        """`worse_than_previous`, if the latest night's model is."""
        return [Finding(*fields) for fields in self.results().findings]

    @property
    def keeps_optimizers(self) -> bool:
        return self.run.night is not None

    def verdict(self) -> Verdict:
        findings = self.findings if self.run.results else []
        return Verdict(self.name, bool(findings), findings, list(self.run.notes.values()), self.run.results)

    def attach(self, trainer: Trainer) -> None:
        self.run.head, self.run.data.moves_head = Head(trainer), True
        connector = internals.checkpoint_connector(trainer)
        hooks = [
            patched(trainer.strategy, "load_checkpoint", self.run.head.load_checkpoint),
            patched(connector, "restore_training_state", partial(self._restore, trainer)),
            *[patched(trainer.fit_loop, "run", partial(self._fit, trainer))] * (self.epochs is not None),
        ]
        for hook in hooks:
            self.cleanup.enter_context(hook)
        if self.new_weight > 1:
            self.cleanup.enter_context(loader_tap.tap(trainer, redirect=partial(self._redirect, trainer)))

    def _restore(self, trainer: Trainer, restore: Callable[[], None]) -> None:
        """Lightning refuses a checkpoint that is past `max_epochs`, as every later night's is."""
        with nullcontext() if self.epochs is None else loop.limits_lifted(trainer):
            restore()
        self.run.head.reset_moments(list(self.run.head.resized))

    def _fit(self, trainer: Trainer, fit: Callable[[], None]) -> None:
        """In place of Lightning's fit loop: the first training, a night, or nothing."""
        state = self.state
        is_first = state.revision is None and not trainer.global_step and self.when == "new_data"
        is_tuning = self not in peers(trainer, Retrain)  # a search for the rate or the batch size
        if is_first or is_tuning or trainer.fast_dev_run or not trainer.limit_train_batches:  # type: ignore[attr-defined]
            return fit()
        is_at_rest = state.has_trained and not state.night.is_open
        with loop.limits_lifted(trainer):
            if is_at_rest:
                loop.close_epoch(trainer)
            trainer.fit_loop.setup_data()
            decision = self.decide(trainer)
            if state.revision is None:  # the checkpoint does not say what it was trained on
                self.run.decision = decision = decision._replace(is_due=True)
            if decision.is_due or state.night.is_open:
                return self._run_night(trainer, fit, is_new=decision.is_due)
        self.run.decision = None
        if is_at_rest or trainer.fit_loop.done:
            other_callbacks.swap_average(trainer)
            other_callbacks.overwrite_averages(trainer)
            self.say("the training data has not changed, so there is nothing to train")
            return None
        return fit()

    def _run_night(self, trainer: Trainer, fit: Callable[[], None], *, is_new: bool) -> None:
        state = self.state
        self.run.night = night = Night(trainer, state.night, self.epochs or 0, self.warn)
        other_callbacks.swap_average(trainer)
        if is_new:
            loop.close_epoch(trainer)
            self._follow_classes(trainer)
        other_callbacks.overwrite_averages(trainer)
        if is_new and not state.has_trained and state.revision not in (None, format_1.REVISION):
            self.say(
                "this checkpoint is from before the end of the first training, and tonight does not finish that"
            )
        if is_new:
            night.begin()
        else:
            night.take_up_training()
        state.has_trained, state.findings = True, []
        state.first_epochs = state.first_epochs or trainer.current_epoch
        with night.running(self.run.initial):
            fit()

    def ready(self, trainer: Trainer) -> None:
        if reason := dry_run.obstacle(trainer):
            self.cannot_work(reason)
        if self.run.night is None:
            self.state.night = NightState()
        self.cleanup.enter_context(extra_hooks.between_batches(trainer, partial(self._look, trainer)))

    def _look(self, trainer: Trainer, batch: Any) -> None:
        """The losses are taken between batches, where no monitor mistakes our passes for a step."""
        state, run = self.state, self.run
        if not trainer.training or loop.only_forwards(trainer) or not loop.opens_step(trainer):
            return
        decision, run.is_last_step = self.decide(trainer), loop.last_step_of_fit(trainer)
        if run.night is not None and not run.is_first_step:  # what arrives within a night is only trained on
            run.decision = decision = decision._replace(is_due=False)
        if run.is_first_step and not state.norms:
            layers = select(trainer.lightning_module, self.modules)
            state.norms = retrain_rule.weight_norms(layers, partial(sharding.editable, trainer))
        self._follow_classes(trainer)
        run.losses = None
        if decision.is_due and decision.has_arrived:
            run.losses = memorisation.measure(
                trainer, run.data, self.num_samples, "retrain", self.seed, state.count
            )

    def _follow_classes(self, trainer: Trainer) -> None:
        record = self.run.data.record
        if not self.decide(trainer).has_arrived or self.state.head_revision == record.revisions[-1]:
            return
        if record.change.labels is not None:
            changed = self.run.head.follow(record.change.labels, record.change.classes)
            for name in changed:
                self.state.night.unaveraged.pop(name, None)
            if record.change.shifts_labels and not changed:
                self.warn(
                    "the labels have shifted, and no layer with a row for each class was found to move with them"
                )
        self.state.head_revision = record.revisions[-1]

    def after_batch(self, trainer: Trainer) -> None:
        if self.run.night is not None:
            self.run.night.after_batch()
        elif loop.closes_step(trainer):
            self.state.has_trained, self.state.first_epochs = self.run.is_last_step, trainer.current_epoch + 1

    def merge_ranks(self, trainer: Trainer) -> None:
        if other_callbacks.has_stopped_early(trainer):
            self.state.has_trained, self.state.night.is_open = True, False

    def finish(self, trainer: Trainer) -> None:
        state, night = self.state, self.run.night
        if night is not None and night.scores is not None:
            previous = comparison.Scores(**state.night.previous)
            self.run.results = list(comparison.lines(previous, night.scores))
            state.findings = [tuple(x) for x in [comparison.finding(trainer, previous, night.scores)] if x]
            self.note(
                "validation", None if self.run.results else "no validation, so no comparison of the models"
            )
        state.has_trained |= not trainer.should_stop
        if self.epochs is None:
            super().finish(trainer)

    def _shrink(self, trainer: Trainer) -> float:
        """Held-out samples of another distribution have a high loss too, so the lowest of three estimates counts."""
        state, losses = self.state, self.run.losses
        if losses is not None:
            held_out = min(x for x in (losses.new, losses.validation, state.new_loss) if x is not None)
            if (shrink := retrain_rule.shrink_for_losses(losses.old, held_out)) is not None:
                state.new_loss = losses.new
                return shrink
        is_known = self.decide(trainer).has_arrived and any(self.run.data.record.change)
        if self.run.night is not None or (losses is None and is_known):
            return 1.0  # with nothing to show that it has memorised, it is a plain warm start
        why = "losses on old and new samples are negative or not finite"
        why = why if losses else "old and new samples cannot be told apart"
        self.warn(
            f"the {why}, so it keeps a fixed {_UNMEASURED} of the weights. To choose that share yourself, use "
            "ShrinkAndPerturb"
        )
        return _UNMEASURED

    def change(self, trainer: Trainer, layers: dict[str, nn.Module]) -> list[str]:
        losses, shrink = self.run.losses, self._shrink(trainer)
        model, visit = trainer.lightning_module, partial(sharding.editable, trainer)
        kept = set(self.pretrained())
        layers = {name: layer for name, layer in layers.items() if name not in kept}
        spare = optimizers.untrained(trainer)
        record, night, state = self.run.data.record, self.run.night, self.state
        if night is None:
            retrain_rule.shrink_weights_(model, layers, shrink, state.norms, spare, visit)
        else:
            shrink = retrain_rule.shrink_for_night(shrink, self.epochs or 0, state.first_epochs)
            is_like_before = self.decide(trainer).has_arrived and not (
                record.change.labels or self.run.head.resized
            )
            previous = retrain_rule.previous_share(sum(record.change[:3]), record.samples, shrink)
            arguments = model, layers, shrink, state.norms, spare, visit
            apply = partial(retrain_rule.shrink_weights_, *arguments, may_weaken=True)
            night.take_up_training(apply, previous if is_like_before else 0.0)
        self.state.shrinks = [*self.state.shrinks[-999:], shrink]
        measured = {
            f"loss_{name}": x for name, x in (losses._asdict() if losses else {}).items() if x is not None
        }
        self.log_scalars(trainer, {"shrink": shrink, **measured})
        # Biases are not shrunk, but their optimiser starts again with the rest.
        return [f"{name}.{key}".lstrip(".") for name, x in layers.items() for key in own_parameters(x)]

    def _redirect(self, trainer: Trainer, position: int) -> Integers | None:
        """Asked as an epoch's first batch is drawn, which is before `_look` has seen its data."""
        data = self.run.data
        data.look()
        is_coming = bool(data.record.revisions) and arrival.is_pending(data.catalogue)
        is_coming &= self.when == "new_data" or not self.state.started
        if not (is_coming or self.state.count) or not (sources := refetch.sources(trainer)):
            return None
        old, new = old_and_new(data, position, (source := sources[position]).pool, coming=is_coming)
        if not (len(old) and len(new)):
            return None
        if source.groups is not None or len(np.unique(source.pool)) < len(source.pool):
            self.warn(
                "new samples are not drawn more often, since the loader's own sampler chooses or weights its "
                "batches. Weight them there, and pass new_weight=1"
            )
            return None
        served = np.arange(len(source.dataset))
        epoch = self.state.epoch + 1
        left_out, repeated = retrain_rule.replacements(old, new, self.new_weight, epoch, self.seed)
        served[left_out] = repeated
        return served
