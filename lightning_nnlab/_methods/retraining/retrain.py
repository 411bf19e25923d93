"""Carry on from the last model when data arrives, shrinking it as far as it has memorised."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from pytorch_lightning import Trainer
from torch import Tensor, nn

from lightning_nnlab._lightning import dry_run, extra_hooks, loop, optimizers, ranks, sharding
from lightning_nnlab._lightning.data import arrival, loader_tap, refetch
from lightning_nnlab._lightning.data.old_new_split import OldNewSplit, Pair, common_size, old_and_new
from lightning_nnlab._methods.retraining import retrain_rule
from lightning_nnlab._methods.retraining.restart import Restarting, RestartRun, RestartState
from lightning_nnlab._torch.batches import Integers, cloned
from lightning_nnlab._torch.checks import check_int, check_number
from lightning_nnlab._torch.feeding import Forward
from lightning_nnlab._torch.internals import own_parameters
from lightning_nnlab._torch.modules import Selector, select
from lightning_nnlab._torch.random_state import borrowed_rng
from lightning_nnlab._torch.sharded import full_tensor

_UNMEASURED = 0.6  # what Ash & Adams keep in their online experiment


@dataclass
class RetrainState(RestartState):
    norms: dict[str, float] = field(default_factory=dict)
    """Of each weight, before the first step."""
    shrinks: list[float] = field(default_factory=list)


@dataclass
class RetrainRun(RestartRun):
    losses: tuple[float, float] | None = None


class Retrain(Restarting):
    """When new data arrives, undo as much fitting as has gone into memorising, and favour the new samples.

    The new samples are held-out data until the first step on them. So the weights are multiplied by
    √(loss on old samples ÷ loss on new ones): near 1 for a network that generalises, and down to 0.3 for one that
    has memorised. Biases and normalisation layers are kept. The optimiser and the schedule then start again.

    Args:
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
        "Loss at each arrival": ["loss_old", "loss_new"],
        "Training samples": ["samples"],
    }

    def __init__(
        self,
        *,
        new_weight: float = 2.0,
        when: Literal["new_data", "fit_start"] | Sequence[int] = "new_data",
        modules: Selector = None,
        num_samples: int = 256,
        sample_id: int | str | Callable[[Any], Any] | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(when, modules, sample_id, seed)
        self.new_weight = check_number("new_weight", new_weight, 1, 100)
        self.num_samples = check_int("num_samples", num_samples, 2)

    @property
    def shrinks(self) -> list[float]:
        """The factor chosen at each of `events`."""
        return list(self.results().shrinks)

    def attach(self, trainer: Trainer) -> None:
        if self.new_weight > 1:
            self.cleanup.enter_context(loader_tap.tap(trainer, redirect=partial(self._redirect, trainer)))

    def ready(self, trainer: Trainer) -> None:
        if reason := dry_run.obstacle(trainer):
            self.cannot_work(reason)
        self.cleanup.enter_context(extra_hooks.between_batches(trainer, partial(self._look, trainer)))

    def _look(self, trainer: Trainer, batch: Any) -> None:
        """The losses are taken between batches, where no monitor mistakes our passes for a step."""
        if not trainer.training or loop.only_forwards(trainer) or not loop.opens_step(trainer):
            return
        decision = self.decide(trainer)
        if self.run.is_first_step and not self.state.norms:
            layers = select(trainer.lightning_module, self.modules)
            self.state.norms = retrain_rule.weight_norms(layers, partial(sharding.editable, trainer))
        self.run.losses = self._losses(trainer) if decision.is_due and decision.has_arrived else None

    def _losses(self, trainer: Trainer) -> tuple[float, float] | None:
        """On old samples and on new ones, over all ranks. Each makes the same number of passes."""
        split = OldNewSplit(self.run.data)
        groups = split.groups(trainer, self.num_samples, "retrain", self.seed, self.state.count)
        size, real = common_size(trainer, groups)
        pairs: list[Pair] = []

        def draw() -> int:
            pairs.extend(split.pairs(trainer, groups, size) if size and groups else [])
            return len(pairs)

        def work(forward: Forward) -> list[list[Any]]:
            with torch.no_grad(), borrowed_rng("retrain", self.seed):
                return [[forward(cloned(batch)) for batch in pair] for pair in pairs[:count]]

        if not (count := min(ranks.run_on_all(trainer, draw))):
            return None
        rows = [
            [float(full_tensor(loss).float().mean()) for loss in pair]
            for pair in dry_run.without_autograd(trainer, False, work)
            if all(isinstance(loss, Tensor) for loss in pair)
        ]
        rows = [row for part in ranks.gather(trainer, rows * real) for row in part]
        return tuple(np.mean(rows, 0).tolist()) if rows else None

    def change(self, trainer: Trainer, layers: dict[str, nn.Module]) -> list[str]:
        losses = self.run.losses
        change = self.run.data.record.change
        shrink = None if losses is None else retrain_rule.shrink_for_losses(*losses)
        if losses is None and self.decide(trainer).has_arrived and any(change) and change.added < 2:
            shrink = 1.0  # corrections and deletions bring no held-out samples to measure on
        elif shrink is None:
            shrink = _UNMEASURED
            why = "cannot be told apart, or there are too few of them"
            why = "are negative or not finite" if losses else why
            self.warn(
                f"the {'losses on ' * bool(losses)}old and new samples {why}, so it keeps a fixed {shrink} of the "
                "weights. To choose that share yourself, use ShrinkAndPerturb"
            )
        model, visit = trainer.lightning_module, partial(sharding.editable, trainer)
        kept = set(self.pretrained())
        layers = {name: layer for name, layer in layers.items() if name not in kept}
        spare = optimizers.untrained(trainer)
        retrain_rule.shrink_weights_(model, layers, shrink, self.state.norms, spare, visit)
        self.state.shrinks = [*self.state.shrinks[-999:], shrink]
        self.log_scalars(
            trainer, {"shrink": shrink, **dict(zip(("loss_old", "loss_new"), losses or (), strict=False))}
        )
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
