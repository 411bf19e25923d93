"""Give BatchNorm the statistics of the weights that are validated and saved."""

import math
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Any, ClassVar

import torch
from pytorch_lightning import LightningModule, Trainer

from lightning_nnlab._lightning import dry_run, extra_hooks, loop, ranks, sharding
from lightning_nnlab._lightning.callback import NNLabCallback, Run, State
from lightning_nnlab._lightning.recalibration import Recalibration
from lightning_nnlab._torch import recalibrate
from lightning_nnlab._torch.batch_norm import is_updated
from lightning_nnlab._torch.checks import check_bool, check_int
from lightning_nnlab._torch.devices import l2_norm
from lightning_nnlab._torch.modules import Selector, check_selector, has_values, listing


@dataclass
class RecalibrationState(State):
    comparisons: list[tuple[int, float, float]] = field(default_factory=list)
    frozen: list[str] | None = None


@dataclass
class RecalibrationRun(Run):
    layers: dict[str, Any] = field(default_factory=dict)
    """Empty until training starts."""
    recalibration: Recalibration = field(init=False)
    idle: bool = False
    """Whether no step is under way, so that the model may be run."""
    validation_due: bool = False
    stale_metric: float | None = None
    fingerprint: list[float] | None = None
    """Of the model as the last recalibration left it."""


class RecalibrateBatchNorm(NNLabCallback):
    """Recompute BatchNorm's statistics from training data before each validation and checkpoint, and at the end.

    Training normalises by each batch's own statistics, so its course does not change. Beside weight averaging
    the statistics are those of the averaged weights. Frozen layers are left alone.

    Args:
        modules: Name patterns or module types. The default is every BatchNorm layer.
        num_samples: How many training samples to use, over all ranks. They are the same ones each time.
        exact: Settle the layers one after another. `False` makes one pass, in which each batch is normalised by
            its own statistics. The default is one pass where that is as good: on shuffled batches of 32 or more.
        compare: The name of a validation metric. Each validation then also runs before recalibrating, to show
            what the stale statistics were costing.
    """

    state: RecalibrationState
    run: RecalibrationRun
    tag = "recalibrate_batch_norm"
    dashboard: ClassVar = {
        "How far the statistics moved, in standard deviations": ["shift", "mean_shift"],
        "Validation metric": ["before", "after"],
    }

    def __init__(
        self,
        modules: Selector = None,
        *,
        num_samples: int = 2048,
        exact: bool | None = None,
        compare: str | None = None,
    ) -> None:
        super().__init__()
        self.modules = check_selector(modules)
        self.num_samples = check_int("num_samples", num_samples, 2)
        if compare is not None and not isinstance(compare, str):
            raise TypeError(f"compare must be the name of a validation metric, got {compare!r}")
        self.exact, self.compare = None if exact is None else check_bool("exact", exact), compare

    @property
    def comparisons(self) -> list[tuple[int, float, float]]:
        """The step, and the `compare` metric before and after recalibrating, for the last 1,000 validations."""
        return list(self.results().comparisons)

    def before_training(self, trainer: Trainer) -> None:
        recalibrate.tracking_layers(trainer.lightning_module, self.modules)
        if reason := dry_run.obstacle(trainer):
            self.cannot_work(reason)

    def start(self, trainer: Trainer) -> None:
        if self.compare is not None and not trainer.enable_validation:
            self.cannot_work(f"compare={self.compare!r} needs validation, and this fit has none")
        self.run.recalibration = Recalibration(trainer, self.num_samples, self.exact, self.warn)
        self.run.layers = recalibrate.tracking_layers(trainer.lightning_module, self.modules)
        self.run.idle = True
        if self.state.frozen is None:
            self._note_frozen()
        for extra_hook in (
            extra_hooks.between_batches(trainer, partial(self._between_batches, trainer)),
            extra_hooks.before_validation(trainer, partial(self._validate_stale, trainer)),
            extra_hooks.after_training(trainer, partial(self._refresh, trainer)),
        ):
            self.cleanup.enter_context(extra_hook)

    def _between_batches(self, trainer: Trainer, batch: Any) -> None:
        self.run.idle = False
        if not trainer.training:
            self._refresh_if_due(trainer)  # only now has weight averaging surely swapped
        else:
            self.run.recalibration.note(batch)

    def after_batch(self, trainer: Trainer) -> None:
        self._note_frozen()
        self.run.idle = True

    def after_epoch(self, trainer: Trainer) -> None:
        self.run.idle = True

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.run.validation_due = bool(self.run.layers)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._refresh_if_due(trainer)  # if this rank had no batch, the others are waiting

    def _refresh_if_due(self, trainer: Trainer) -> None:
        if self.run.validation_due:
            self.run.validation_due = False
            self._refresh(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.run.idle, before, self.run.stale_metric = True, self.run.stale_metric, None
        if before is not None and self.compare is not None:
            pair = before, float(trainer.callback_metrics.get(self.compare, math.nan))
            before, after = map(fmean, zip(*ranks.gather(trainer, pair), strict=True))
            self.state.comparisons = [*self.state.comparisons[-999:], (loop.step(trainer), before, after)]
            self.log_scalars(trainer, {"before": before, "after": after})

    def before_saving(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        # A save in the middle of a step comes from a signal or an exception, and cannot have the model run.
        if self.run.layers and not ranks.any_rank(trainer, not self.run.idle):
            refreshed = self._refresh_saved_model(trainer)
            # Elsewhere the checkpoint's tensors are the model's own.
            if refreshed and sharding.is_sharded(trainer):
                checkpoint["state_dict"].update(trainer.strategy.lightning_module_state_dict())

    def finish(self, trainer: Trainer) -> None:
        self._refresh_saved_model(trainer)
        if self.compare is not None and self.state.comparisons:
            _, before, after = self.state.comparisons[-1]
            self.say(f"{self.compare} was {before:.4g} with the running statistics, and is {after:.4g}")

    def _note_frozen(self) -> None:
        """Only a training step shows this: validation puts every layer in eval mode."""
        self.state.frozen = [name for name, layer in self.run.layers.items() if not is_updated(layer)]

    def _validate_stale(self, trainer: Trainer) -> None:
        if self.compare is None or trainer.fit_loop.epoch_loop.val_loop.restarting:
            return
        self.run.idle = False
        metrics = dry_run.validation_metrics(trainer)
        if self.compare in metrics:
            self.run.stale_metric = float(metrics[self.compare])
        else:
            self.warn(
                f"compare={self.compare!r} is not logged by validation, which logs {listing(list(metrics), 12)}"
            )

    def _refresh_saved_model(self, trainer: Trainer) -> bool:
        self.run.idle = False
        with dry_run.averaged_weights(trainer):
            refreshed = self._refresh(trainer)
        self.run.idle = True
        return refreshed

    def _refresh(self, trainer: Trainer) -> bool:
        """Recalibrate the model that is in place, unless that is how the last time left it. Collective."""
        if not ranks.any_rank(trainer, self.run.fingerprint != _fingerprint(trainer)):
            return False
        frozen = {name for names in ranks.gather(trainer, self.state.frozen or []) for name in names}
        layers = {name: layer for name, layer in self.run.layers.items() if name not in frozen}
        if not layers:
            self.warn(
                "every BatchNorm layer is frozen, so none is recalibrated. Call model.train() to train them"
            )
            return False
        if not (moved := self.run.recalibration.run(layers)):
            return False
        self.run.fingerprint = _fingerprint(trainer)
        self.log_scalars(trainer, {"shift": max(moved.values()), "mean_shift": fmean(moved.values())})
        return True


@torch.no_grad()
def _fingerprint(trainer: Trainer) -> list[float]:
    """Changes with any weight or buffer on this rank, whoever changed it."""
    sharding.reshard(trainer)
    model = trainer.lightning_module
    tensors = [x for x in (*model.parameters(), *model.buffers()) if has_values(x)]
    tensors = [getattr(x, "to_local", x.detach)() for x in tensors]
    norms = [l2_norm(x).to(model.device, torch.float32) for x in tensors if x.untyped_storage().size()]
    return torch.stack(norms).tolist()
