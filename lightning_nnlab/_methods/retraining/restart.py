"""What `ShrinkAndPerturb` and `Retrain` share: when a new round starts, and all that must restart with it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_nnlab._lightning import loop, optimizers, other_callbacks, ranks, sharding
from lightning_nnlab._lightning.callback import NNLabCallback, peers
from lightning_nnlab._lightning.data.arrival import Arrivals
from lightning_nnlab._methods.retraining.pretrained import pretrained_layers
from lightning_nnlab._torch.capture import eager
from lightning_nnlab._torch.checks import check_choice, check_int
from lightning_nnlab._torch.modules import Selector, check_selector, listing, named_layers, select

_LONGEST_REFRESH = 100


class Restarting(NNLabCallback):
    """Calls `change` just before a training step, and then restarts the optimiser, the schedule and BatchNorm."""

    every_n_train_steps: int | None = None
    reset_optimizer = restart_schedule = _new_round = True

    def __init__(self, when: str | Sequence[int], modules: Selector, seed: int) -> None:
        super().__init__()
        self.when: str | list[int]
        if isinstance(when, (list, tuple, range)) and when:
            self.when = sorted(check_int("each epoch in when", epoch) for epoch in when)
        else:
            self.when = check_choice("when (unless it is a list of epochs)", when, ("new_data", "fit_start"))
        self.modules, self.seed = check_selector(modules), check_int("seed", seed)

    def change(self, trainer: Trainer, layers: dict[str, nn.Module]) -> list[str]:
        """Edit the weights, and name the parameters whose training starts anew. Collective."""
        raise NotImplementedError

    @property
    def keeps_pretrained(self) -> bool:
        """Whether pretrained layers are left alone. They are not if the user has said what to change."""
        return self.modules is None

    def initial_state(self) -> dict[str, Any]:
        return {
            "events": [],
            "count": 0,
            "data": {},  # the arrival detector's record
            "started": False,  # whether this fit, or the one that it resumes, has trained
            "epoch": -1,
            "triggered": False,
            "batches_since": None,  # since the event, while BatchNorm is catching up
            "pretrained": None,  # the names of such layers, found before the first step
        }

    @property
    def events(self) -> list[int]:
        """The step of each event so far (the last 1,000), on TensorBoard's axis."""
        return list(self.results()["events"])

    def trigger(self) -> None:
        """Ask for one event before the next optimiser step. Any one rank may call it."""
        self.results()["triggered"] = True

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        asked = (
            self.state["triggered"] and not self.state["started"]
        )  # before the resume, so not in the checkpoint
        super().load_state_dict(state_dict)
        self.state["triggered"] |= asked

    def prepare(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.state["started"] = False  # a checkpoint, which loads later, says otherwise

    def forget_model(self) -> None:
        asked = self.state["triggered"]
        super().forget_model()
        self.state["triggered"] = asked

    def before_training(self, trainer: Trainer, pl_module: LightningModule) -> None:
        select(pl_module, self.modules)
        self.run.update(pristine=optimizers.InitialOptimizerState(trainer), arrivals=Arrivals(self.warn))

    def start(self, trainer: Trainer, pl_module: LightningModule) -> None:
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
            self.run["pristine"].note_new(trainer)
            record = dict(self.state["data"])  # kept only if the event succeeds, so that a retry still fires
            due = self._due(trainer, record)
            if self.keeps_pretrained and self.state["pretrained"] is None:
                self._find_pretrained(trainer, fresh=not (due or trainer.global_step))
            if due:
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
            other_callbacks.fill_empty_averages(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.step_cleanup.close()
        self.on_validation_start(trainer, pl_module)
        self._log(trainer)

    def finish(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.state["count"] or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        if self.every_n_train_steps is not None:
            self.warn(
                f"this fit ended without an event: it was shorter than every_n_train_steps={self.every_n_train_steps}"
            )
        elif self.when == "new_data":
            self.note("no event", "no new data arrived")
        else:
            self.warn(f"this fit ended without an event: no epoch in when={self.when} was trained")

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

    def _find_pretrained(self, trainer: Trainer, *, fresh: bool) -> None:
        model, visit = trainer.lightning_module, partial(sharding.editable, trainer)
        # AlignedInit makes filters alike, as training does.
        aligned = {
            name for x in other_callbacks.callbacks(trainer, "AlignedInit") for name in x.layers if fresh
        }
        layers = {name: layer for name, layer in named_layers(model).items() if name not in aligned}
        self.state["pretrained"] = ranks.gather(
            trainer, pretrained_layers(model, layers, visit, fresh=fresh)
        )[0]
        if not fresh and not self.state["pretrained"]:
            self.say(
                "taking these weights to have been trained from scratch on your data. If some are pretrained, name "
                "the other layers with modules="
            )

    def pretrained(self) -> list[str]:
        """The layers that events leave alone because they are pretrained."""
        return list(self.results()["pretrained"] or ()) if self.keeps_pretrained else []

    def _fire(self, trainer: Trainer, pl_module: LightningModule) -> None:
        state = self.state
        sharding.reshard(trainer)
        changed = self.change(trainer, select(pl_module, self.modules))
        if kept := self.pretrained():
            weighted = {
                name
                for name, x in named_layers(pl_module).items()
                if any(map(torch.is_tensor, x._parameters.values()))
            }
            self.note(
                "pretrained",
                f"pretrained layers are left alone: {listing([x for x in kept if x in weighted], 2)}",
            )
        state.update(count=state["count"] + 1, events=[*state["events"][-999:], loop.step(trainer)])

        self._reset_optimizers(trainer, pl_module, changed)
        if self._new_round:
            state["batches_since"] = 0
            other_callbacks.forget_scores(trainer)

    def _reset_optimizers(self, trainer: Trainer, pl_module: LightningModule, changed: list[str]) -> None:
        if not (self.reset_optimizer or self.restart_schedule):
            return
        pristine: optimizers.InitialOptimizerState = self.run["pristine"]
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
                pristine.clear_state(optimizer, untouched)
            if self.restart_schedule and pristine.restart_schedule(trainer, optimizer):
                restarted.append(position)
        for callback in peers(trainer, NNLabCallback):
            callback.on_schedule_restart(trainer, restarted)
        if optimizers.rates(trainer) != before:
            other_callbacks.relog_rates(trainer)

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
            other_callbacks.restart_averages(trainer)
        self.state["batches_since"] = seen + 1 if refreshing else None

    def _log(self, trainer: Trainer) -> None:
        samples = {"samples": size} if (size := self.state["data"].get("size")) else {}
        self.log_scalars(trainer, {"events": self.state["count"], **samples})
