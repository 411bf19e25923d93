"""Shrink and perturb the weights when new data arrives."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, Literal

from pytorch_lightning import LightningModule, Trainer
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_nnlab._trainer import loop, neighbours, optimizers, sharding
from lightning_nnlab._trainer.arrival import Arrivals
from lightning_nnlab._trainer.base import NNLabCallback, peers
from lightning_nnlab.functional._capture import eager
from lightning_nnlab.functional._checks import check_choice, check_int
from lightning_nnlab.functional._modules import Selector, check_selector, listing, named_layers, select
from lightning_nnlab.functional._random import derive_seed
from lightning_nnlab.functional.shrink_perturb import (
    PERTURB,
    SHRINK,
    Noise,
    check_arguments,
    default_shrink,
    shrink_layers_,
)

_GENTLE = 0.95  # a periodic event that keeps this much is a regulariser, not the start of a new round
_LONGEST_REFRESH = 100


class ShrinkAndPerturb(NNLabCallback):
    """Set θ ← shrink·θ + perturb·noise when new data arrives, so that a warm start generalises like a fresh one.

    Ash & Adams 2020, arXiv 1910.08475. An event comes just before a training step, and starts a new round:
    the optimiser state is cleared, the schedule restarts, and BatchNorm forgets its old statistics.

    Args:
        shrink: The share of each weight that is kept. The default is 0.3, or 0.6 for a transformer.
        perturb: The scale of the noise.
        noise: `"init"` is a fresh initialisation of each layer, `"gaussian"` is N(0, 1). A function either
            initialises the one module that it is given, or takes no argument and builds a new model.
        when: `"new_data"`: the training set has grown, or its `data_version` has changed. `"fit_start"`: each
            fit that is not a plain resume. A list: at the start of those epochs.
        every_n_train_steps: Fire after each n optimiser steps instead, as a regulariser.
        modules: Name patterns or module types. The default is the whole model.
        reset_optimizer: Clear the optimiser's state. The default is yes, except for a regulariser that keeps
            at least 0.95.
        restart_schedule: Put the learning rates and their schedules back to the start. The same default.
        seed: The noise depends only on this, the number of the event and the layer's name.
    """

    tag = "shrink_and_perturb"
    dashboard: ClassVar = {"Events so far": ["events"], "Training samples": ["samples"]}

    def __init__(
        self,
        shrink: float | None = None,
        perturb: float = PERTURB,
        *,
        noise: Noise = "init",
        when: Literal["new_data", "fit_start"] | Sequence[int] = "new_data",
        every_n_train_steps: int | None = None,
        modules: Selector = None,
        reset_optimizer: bool | None = None,
        restart_schedule: bool | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self._chooses_shrink = shrink is None
        shrink = SHRINK if shrink is None else shrink
        check_arguments(shrink, perturb, noise, seed)
        self.shrink, self.perturb, self.noise, self.seed = shrink, perturb, noise, seed
        self.when: str | list[int]
        if isinstance(when, (list, tuple, range)) and when:
            self.when = sorted(check_int("each epoch in when", epoch) for epoch in when)
        else:
            self.when = check_choice("when (unless it is a list of epochs)", when, ("new_data", "fit_start"))
        self.every_n_train_steps = every_n_train_steps
        if every_n_train_steps is not None:
            check_int("every_n_train_steps", every_n_train_steps, 1)
            if when != "new_data":
                raise ValueError(
                    f"pass when or every_n_train_steps but not both, got {when!r} and {every_n_train_steps}"
                )
        self.modules = check_selector(modules)
        self._new_round = every_n_train_steps is None or shrink < _GENTLE
        self.reset_optimizer = self._new_round if reset_optimizer is None else reset_optimizer
        self.restart_schedule = self._new_round if restart_schedule is None else restart_schedule

    def initial_state(self) -> dict[str, Any]:
        return {
            "events": [],
            "count": 0,
            "data": {},  # the arrival detector's record
            "started": False,  # whether this fit, or the one that it resumes, has trained
            "epoch": -1,
            "triggered": False,
            "batches_since": None,  # since the event, while BatchNorm is catching up
        }

    @property
    def events(self) -> list[int]:
        """The step of each event so far (the last 1,000), on TensorBoard's axis."""
        return list(self.results()["events"])

    def shrink_for(self, model: nn.Module) -> float:
        """The share that an event keeps of this model's weights."""
        return default_shrink(model) if self._chooses_shrink else self.shrink

    def trigger(self) -> None:
        """Ask for one event before the next optimiser step. Any one rank may call it."""
        self.results()["triggered"] = True

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        asked = (
            self.state["triggered"] and not self.state["started"]
        )  # before the resume, so not in the checkpoint
        super().load_state_dict(state_dict)
        self.state["triggered"] |= asked

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        asked = self.results()["triggered"]
        super().setup(trainer, pl_module, stage)
        if stage == "fit":
            self.state.update(
                started=False, triggered=asked
            )  # a checkpoint, which loads later, says otherwise

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_start(trainer, pl_module)
        select(pl_module, self.modules)
        self.shrink = self.shrink_for(pl_module)
        self.run.update(pristine=optimizers.Pristine(trainer), arrivals=Arrivals(self.warn))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        sharding.reshard(trainer)
        layers = select(pl_module, self.modules).values()
        # FSDP1 without `use_orig_params` leaves the layers only plain views of their weights.
        if not sharding.is_sharded(trainer) and not any(
            True for x in layers for _ in x.parameters(recurse=False)
        ):
            self.cannot_work(f"modules={self.modules} selects no layer that has parameters")
        self.run["first_batch"] = True

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self.step_cleanup.close()
        if loop.only_forwards(trainer):
            return
        if loop.opens_step(trainer):
            record = dict(self.state["data"])  # kept only if the event succeeds, so that a retry still fires
            if due := self._due(trainer, record):
                self._fire(trainer, pl_module)
            self.state.update(data=record, started=True, triggered=False, epoch=trainer.current_epoch)
            if self.run.pop("first_batch", False) or (
                due and (self._new_round or self.state["count"] % 100 == 1)
            ):
                self._log(trainer)
        if self.state["batches_since"] is not None:
            self._refresh_batch_norm(trainer, pl_module)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.step_cleanup.close()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.state["count"] and self.running:
            neighbours.fill_empty_averages(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.step_cleanup.close()
        self.on_validation_start(trainer, pl_module)
        self._log(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        if self.state["count"] or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        if self.every_n_train_steps is not None:
            why = f"it was shorter than every_n_train_steps={self.every_n_train_steps}"
        elif self.when == "new_data":
            why = (
                "no new data arrived. If the data grows during a fit, pass "
                "Trainer(reload_dataloaders_every_n_epochs=1). If it is replaced or streamed, set data_version "
                "on the datamodule or dataset, or call trigger(). If the weights were loaded from an earlier "
                "run, pass when='fit_start'"
            )
        else:
            why = f"no epoch in when={self.when} was trained"
        self.warn(f"this fit ended without an event: {why}")

    def _due(self, trainer: Trainer, record: dict[str, Any]) -> bool:
        state = self.state
        arrivals: Arrivals = self.run["arrivals"]
        arrived, triggered = arrivals.check(trainer, record, state["triggered"])
        if triggered:
            return True
        if self.every_n_train_steps is not None:
            return loop.step(trainer) > 0 and loop.step(trainer) % self.every_n_train_steps == 0
        if self.when == "new_data":
            return arrived
        if self.when == "fit_start":
            return not state["started"] or (arrived and "first_batch" in self.run)
        # With no record of our own, a resume in the middle of a listed epoch is not that epoch's start.
        entered = state["epoch"] != trainer.current_epoch if state["started"] else loop.opens_epoch(trainer)
        return entered and trainer.current_epoch in self.when

    def _fire(self, trainer: Trainer, pl_module: LightningModule) -> None:
        state = self.state
        sharding.reshard(trainer)
        layers = select(pl_module, self.modules)
        seed = derive_seed(self.seed, self.ordinal, state["count"])
        spare, visit = optimizers.untrained(trainer), partial(sharding.editable, trainer)
        changed = shrink_layers_(pl_module, layers, self.shrink, self.perturb, self.noise, seed, spare, visit)
        state.update(count=state["count"] + 1, events=[*state["events"][-999:], loop.step(trainer)])

        self._reset_optimizers(trainer, pl_module, changed)
        if self._new_round:
            state["batches_since"] = 0
            neighbours.forget_scores(trainer)
            frozen = [
                name
                for name, layer in layers.items()
                if isinstance(layer, _BatchNorm) and not layer.training and f"{name}.weight" in changed
            ]
            if frozen and self.shrink < 1:
                self.warn(
                    f"{listing(frozen)} are in eval mode, so their statistics will not follow the shrunk weights. "
                    "Train them, or leave that part of the model out with modules="
                )

    def _reset_optimizers(self, trainer: Trainer, pl_module: LightningModule, changed: list[str]) -> None:
        if not (self.reset_optimizer or self.restart_schedule):
            return
        pristine: optimizers.Pristine = self.run["pristine"]
        untouched = optimizers.untouched(pl_module, changed)
        before = optimizers.rates(trainer)
        restarted = []
        for position, optimizer in enumerate(trainer.optimizers):
            if all(id(parameter) in untouched for parameter in optimizers.parameters(optimizer)):
                continue
            if self.reset_optimizer:
                pristine.clear_state(optimizer, untouched)
            if self.restart_schedule and pristine.restart_schedule(trainer, position):
                restarted.append(position)
        for callback in peers(trainer, NNLabCallback):
            callback.on_schedule_restart(trainer, restarted)
        if optimizers.rates(trainer) != before:
            neighbours.relog_rates(trainer)

    def _refresh_batch_norm(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Average only the batches since the event, until the layer's own momentum forgets as fast as that."""
        seen = self.state["batches_since"]
        momentum, refreshing = 1 / (seen + 1), False
        for layer in named_layers(pl_module).values():
            if isinstance(layer, _BatchNorm) and layer.training and layer.num_batches_tracked is not None:
                if layer.momentum is None and not seen:
                    layer.num_batches_tracked.zero_()
                elif layer.momentum and layer.momentum < momentum and seen < _LONGEST_REFRESH:
                    self.step_cleanup.callback(setattr, layer, "momentum", layer.momentum)
                    layer.momentum, refreshing = momentum, True
        if refreshing:
            self.step_cleanup.enter_context(eager())  # each new momentum would recompile
        if refreshing or not seen:
            neighbours.restart_averages(trainer)
        self.state["batches_since"] = seen + 1 if refreshing else None

    def _log(self, trainer: Trainer) -> None:
        samples = {"samples": size} if (size := self.state["data"].get("size")) else {}
        self.log_scalars(trainer, {"events": self.state["count"], **samples})
