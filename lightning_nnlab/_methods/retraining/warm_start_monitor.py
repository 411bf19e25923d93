"""Show whether training on from old weights is doing harm."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from pytorch_lightning import Trainer
from torch import nn

from lightning_nnlab._lightning import dry_run, extra_hooks, loop, ranks, sharding
from lightning_nnlab._lightning.callback import peers
from lightning_nnlab._lightning.data import batch_fields, refetch
from lightning_nnlab._lightning.data.old_new_split import Groups, OldNewSplit, Pair, common_size
from lightning_nnlab._lightning.follower import Follower, FollowerRun, FollowerState
from lightning_nnlab._lightning.monitor import Monitor, MonitorRun, MonitorState
from lightning_nnlab._methods.retraining import weight_sample
from lightning_nnlab._methods.retraining.pretrained import pretrained_layers
from lightning_nnlab._methods.retraining.restart import candidates
from lightning_nnlab._methods.retraining.retrain import Retrain
from lightning_nnlab._methods.retraining.shrink_and_perturb import ShrinkAndPerturb
from lightning_nnlab._report.charts import Panel
from lightning_nnlab._report.findings import Finding
from lightning_nnlab._torch.batches import fields, map_tensors
from lightning_nnlab._torch.checks import check_int, check_number

_MAX_POINTS = 1000
_STEPS_PER_BATCH = 200
_DETAILED_WEIGHTS = 32
_TESTED_LAYERS = 4
_STREAM_BATCHES = 4  # the oldest of these stands for the old data: the latest has only just been trained on


class Figures(NamedTuple):
    loss_old: float
    loss_new: float
    grad_norm_old: float
    grad_norm_new: float
    grad_ratio: float


@dataclass
class WarmStartState(FollowerState, MonitorState):
    arrivals: list[int] = field(default_factory=list)
    start: dict[str, torch.Tensor] = field(default_factory=dict)
    """A sample of the weights that the round began with."""
    due: int | None = None
    """The step of the next measurement."""
    batches: int = 1
    """By which the period is multiplied, where a measurement takes many."""
    opening: dict[str, float] | None = None
    """The round's first `Figures`. Empty if there were none to be had."""
    history: list[dict[str, float]] = field(default_factory=list)
    pretrained: bool | None = None


@dataclass
class WarmStartRun(FollowerRun, MonitorRun):
    has_looked: bool = False
    recent: list[Any] = field(default_factory=list)
    old_batch: Any = None
    groups: tuple[object, OldNewSplit, Groups] | None = None
    """With what they were chosen from, since choosing takes time in proportion to the data."""


class WarmStartMonitor(Follower, Monitor):
    """After new data arrives, log the loss and gradient norm on old and on new samples, and the weights' correlation.

    Ash & Adams 2020, arXiv 1910.08475: a warm start has fitted the old samples, so the new ones supply nearly all
    of the gradient, the weights stay near where they were, and the model generalises worse than a fresh one.

    Args:
        every_n_train_steps: How often to measure within a round. The default is 200, and 400 more for each further
            batch that `num_samples` fills, which keeps the cost under 1%. The first time is after the round's
            first step, and the correlation is also logged at the end of each epoch.
        num_samples: The size of the old group and of the new one.
        threshold: The ratio of the gradient norms, at the start of a round, above which damage is reported.
        sample_id: The key or position of an id in each sample, or a function of the batch that returns the ids.
    """

    state: WarmStartState
    run: WarmStartRun
    tag = "warm_start"
    dashboard: ClassVar = {
        "Loss on old and new samples": ["loss_old", "loss_new"],
        "Gradient norm on new samples / on old (1 = balanced)": ["grad_ratio"],
        "Correlation of the weights with those at the start of the round": ["weight_correlation"],
    }

    def __init__(
        self,
        *,
        every_n_train_steps: int | None = None,
        num_samples: int = 64,
        threshold: float = 2.0,
        sample_id: int | str | Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__()
        self._paces_itself = every_n_train_steps is None
        period = _STEPS_PER_BATCH if every_n_train_steps is None else every_n_train_steps
        self.every_n_train_steps = check_int("every_n_train_steps", period, 1)
        self.num_samples = check_int("num_samples", num_samples, 2)
        self.threshold = check_number("threshold", threshold, 1)
        self.sample_id = batch_fields.check_field("sample_id", sample_id)

    @property
    def arrivals(self) -> list[int]:
        """The step at which each round after the first began (the last 1,000)."""
        return list(self.results().arrivals)

    def start(self, trainer: Trainer) -> None:
        if reason := dry_run.obstacle(trainer):
            self.cannot_work(reason)
            return
        if self.state.due is not None:  # a new Trainer counts its steps from 0
            wait = self.every_n_train_steps * self.state.batches
            self.state.due = min(self.state.due, loop.step(trainer) + wait)
        for hook, action in [
            (extra_hooks.between_batches, self._between_batches),
            (extra_hooks.before_step, self._before_step),
        ]:
            self.cleanup.enter_context(hook(trainer, partial(self.guard, action, trainer)))

    def _before_step(self, trainer: Trainer, batch: Any) -> None:
        """Every callback has had its turn, so a round starts from the weights after any shrink."""
        state, run = self.state, self.run
        if loop.opens_step(trainer) and not loop.only_forwards(trainer):
            arrived = self.has_arrived(trainer)
            self.catch_up()
            run.has_looked = True
            if state.pretrained is None:
                state.pretrained = _is_pretrained(trainer, fresh=not (arrived or trainer.global_step))
            if arrived:
                step = loop.step(trainer)
                state.arrivals, state.due, state.opening = [*state.arrivals[-999:], step], step + 1, None
                run.old_batch, run.recent = next(iter(run.recent), None), []
                model, visit = trainer.lightning_module, partial(sharding.editable, trainer)
                state.start = weight_sample.sample(model, weight_sample.quotas(model, visit), visit)
        # Data that is streamed or replaced cannot be read again once it is old.
        if run.data.record.versions:
            run.recent = [*run.recent[1 - _STREAM_BATCHES :], self._cut(batch, self.num_samples)]

    def _between_batches(self, trainer: Trainer, batch: Any) -> None:
        due = self.state.due
        if trainer.training and due is not None and loop.step(trainer) >= due and loop.opens_step(trainer):
            self._measure(trainer, batch)

    def after_epoch(self, trainer: Trainer) -> None:
        if self.run.has_looked and self.run.even and self.state.arrivals:
            if self.state.opening is None:
                self._measure(trainer, next(reversed(self.run.recent), None))
            else:
                self._log(trainer, None)

    def finish(self, trainer: Trainer) -> None:
        if not self.state.arrivals:
            self.does_not_apply("no new data arrived")
        elif not self.state.history:
            self.does_not_apply("the fit ended with the first step on the new data")

    def publish(self, trainer: Trainer) -> None:
        self.log_chart(trainer, "rounds", self._panels)

    def _measure(self, trainer: Trainer, batch: Any) -> None:
        """Every rank makes the same number of passes, which sharding and SyncBatchNorm need."""
        pairs, on_device, real = self._pairs(trainer, batch)
        counts = ranks.gather(trainer, (len(pairs), real))
        if self._paces_itself:
            # A single pair is at most two batches, and in large batches less than one.
            self.state.batches = max(1, 2 * min(count for count, _ in counts) - 1)
        self.state.due = loop.step(trainer) + self.every_n_train_steps * self.state.batches
        ranks_with_both, passes = sum(x for _, x in counts), min(count for count, _ in counts)

        def compare() -> list[tuple[float, ...]]:
            found: list[tuple[float, ...]] = []
            for pair in pairs[:passes] if ranks_with_both else ():
                weight = real * trainer.world_size / ranks_with_both
                old, new = (dry_run.loss_and_gradient(trainer, x, on_device, weight) for x in pair)
                found += [(old[0], new[0], old[1], new[1])] * real
            return found

        figures = None
        if rows := [row for part in ranks.run_on_all(trainer, compare) for row in part]:
            loss_old, loss_new, old, new = map(fmean, np.where(np.isfinite(rows), rows, math.nan).T)
            figures = Figures(loss_old, loss_new, old, new, new / old if old else math.inf if new else 1.0)
        if self.state.opening is None:
            self.state.opening = figures._asdict() if figures else {}
        missing = Finding(
            "not_measured",
            self.name,
            "old and new samples were not compared, as there were not two of each to hand",
            "keep the old samples in the training set. "
            "A stream's old samples are not saved, so a resumed round has none",
        )
        change = self.run.data.record.change
        has_no_new = any(change) and change.added < 2
        self.note("groups", "the latest change added no samples" if has_no_new else None)
        self.report("groups", None if ranks_with_both or has_no_new else missing, warn=True)
        self._log(trainer, figures)

    def _pairs(self, trainer: Trainer, batch: Any) -> tuple[list[Pair], bool, bool]:
        """Batches of old and of new samples, of equal size; whether they are on the device; whether they count."""
        run, key = self.run, (self.run.data.loaded, self.state.revision)
        if run.groups is None or run.groups[0] != key:
            split = OldNewSplit(run.data)
            run.groups = (
                key,
                split,
                split.groups(trainer, self.num_samples, "warm start", len(self.state.arrivals)),
            )
        _, split, groups = run.groups
        size, real = common_size(trainer, groups)
        if size and groups:
            return split.pairs(trainer, groups, size), False, real
        if batch is not None and (before := self.run.old_batch) is not None:
            size = min(refetch.size_of(before), refetch.size_of(batch))
            return [(self._cut(before, size), self._cut(batch, size))], True, size > 1
        return [], False, False

    @staticmethod
    def _cut(batch: Any, size: int) -> Any:
        """A copy of the first `size` samples, if the batch is plainly one row for each. Otherwise of all."""
        full = refetch.size_of(batch)
        plain = all(isinstance(x, torch.Tensor) and x.ndim and len(x) == full for _, x in fields(batch))
        return map_tensors(batch, lambda x: (x[:size] if plain else x).detach().clone())

    def _log(self, trainer: Trainer, figures: Figures | None) -> None:
        start, layers, correlation = self.state.start, {}, None
        values = figures._asdict() if figures else {}
        counts = {name: len(values) for name, values in start.items()}
        now = weight_sample.sample(trainer.lightning_module, counts, partial(sharding.editable, trainer))
        if now:
            pairs = torch.cat([start[name].cpu() for name in now]), torch.cat(list(now.values()))
            values["weight_correlation"] = correlation = weight_sample.correlation(*pairs)
            for name in list(now)[:: math.ceil(len(now) / _DETAILED_WEIGHTS)]:
                layers[f"weight_correlation/{name}"] = weight_sample.correlation(start[name], now[name])
        self.log_scalars(trainer, values, layers)
        history = [*self.state.history, {"step": loop.step(trainer), **values}]
        self.state.history = history[-1::-2][::-1] if len(history) > _MAX_POINTS else history
        self.run.has_news = True
        subject = f"the round from step {self.state.arrivals[-1]}"
        if figures:
            broken = [subject] * any(map(math.isnan, figures))
            evidence = "the loss or gradient is not finite"
            self.report_layers("non_finite", broken, evidence, "lower the learning rate")
        self.report("warm_start", self._damage(trainer, subject, correlation))

    def _damage(self, trainer: Trainer, subject: str, correlation: float | None) -> Finding | None:
        # A fine-tuned model has always fitted its old samples, and neither shrinking nor starting again helps it.
        # Retrain has shrunk the weights by as much as these losses call for.
        if not self.state.opening or self.state.pretrained or peers(trainer, Retrain):
            return None
        opening = Figures(**self.state.opening)
        if not (opening.grad_ratio > self.threshold and opening.loss_new > opening.loss_old):
            return None
        evidence = (
            f"it began with the old samples already fitted, so new ones gave {opening.grad_ratio:.1f} times their "
            f"gradient (loss {opening.loss_new:.3g} against {opening.loss_old:.3g})"
        )
        if correlation is not None:
            evidence += f", and the weights still correlate {correlation:.2f} with its start"
        evidence += ". Such a warm start tends to generalise worse than a fresh one"
        remedy = "add ShrinkAndPerturb(), and train each round for as long as the first"
        if peers(trainer, ShrinkAndPerturb):
            remedy = "let ShrinkAndPerturb act on new data, with a lower shrink"
        return Finding("warm_start", subject, evidence, remedy)

    def _panels(self) -> list[Panel]:
        def panel(title: str, lines: dict[str, str], log: bool) -> Panel:
            points = [x for x in self.state.history if all(key in x for key in lines.values())]
            values = {label: [x[key] for x in points] for label, key in lines.items()}
            log = log and all(value > 0 for line in values.values() for value in line)
            return Panel(title, "step", [x["step"] for x in points], values, False, log)

        panels = [
            panel("Loss", {"old samples": "loss_old", "new samples": "loss_new"}, True),
            panel("Gradient norm", {"old samples": "grad_norm_old", "new samples": "grad_norm_new"}, True),
            panel("Gradient norm, new / old", {"": "grad_ratio"}, True),
            panel("Weight correlation with the start of the round", {"": "weight_correlation"}, False),
        ]
        return panels if self.state.history else []


def _is_pretrained(trainer: Trainer, *, fresh: bool) -> bool:
    """Going by a few layers from the first to the last, since testing one takes about 10 ms."""
    kinds = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding
    layers = [(name, x) for name, x in candidates(trainer, fresh=fresh).items() if isinstance(x, kinds)]
    tested: dict[str, nn.Module] = dict(layers[:: max(1, len(layers) // _TESTED_LAYERS)])
    visit = partial(sharding.editable, trainer)
    found = pretrained_layers(trainer.lightning_module, tested, visit, fresh=fresh)
    return ranks.any_rank(trainer, bool(found))
