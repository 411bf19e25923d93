"""Track BatchNorm's statistics, and whether they still describe its inputs."""

import math
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Any, ClassVar

from pytorch_lightning import LightningModule, Trainer
from torch import Tensor, nn

from lightning_nnlab._lightning import loop, optimizers, other_callbacks, ranks, sharding
from lightning_nnlab._lightning.sampled_monitor import SampledMonitor, SampledRun, SampledState
from lightning_nnlab._methods.batch_norm import drift
from lightning_nnlab._methods.batch_norm import findings as diagnose
from lightning_nnlab._report.charts import Panel
from lightning_nnlab._torch.capture import Capture
from lightning_nnlab._torch.checks import check_int, check_number
from lightning_nnlab._torch.devices import in_float64
from lightning_nnlab._torch.modules import Selector
from lightning_nnlab._torch.sharded import full_tensor

_STATISTICS = {
    "running_mean": "running_mean",
    "running_var": "running_var",
    "gamma": "weight",
    "beta": "bias",
}
_DETAILED_LAYERS = 32
_GAPS_KEPT = 8


@dataclass
class BatchNormState(SampledState):
    modes: dict[str, str] = field(default_factory=dict)
    """How each layer normalised on the latest measured step."""
    frozen: dict[str, float] = field(default_factory=dict)
    """A checksum of γ and β, for layers that are frozen and still update their statistics."""
    gaps: dict[str, list[float]] = field(default_factory=dict)
    """The latest `single_sample_gap`s of the layers that are not `batched`: they have only had single samples."""
    batched: list[str] = field(default_factory=list)


@dataclass
class BatchNormRun(SampledRun):
    order: list[str] = field(default_factory=list)
    called: set[str] = field(default_factory=set)
    profile: dict[str, dict[str, float]] = field(default_factory=dict)
    validation: dict[str, Any] | None = None
    fresh_at: int | None = None


class BatchNormMonitor(SampledMonitor):
    """Log each BatchNorm layer's running statistics, γ and β, and the drift of its inputs from those statistics.

    Drift is in standard deviations, with sampling noise taken out, on training and on validation data. Layers
    whose statistics are not finite, never updated or stale are named, and so are those that go on changing in a
    frozen backbone, or that train on one sample at a time.

    Args:
        modules: Name patterns or module types. The default is every BatchNorm layer.
        every_n_train_steps: How often to measure. The first and last steps are measured too.
        val_batches: How many batches, spread over each validation, to measure. 0 measures none.
        threshold: The drift above which a layer is called stale.
    """

    state: BatchNormState
    run: BatchNormRun
    tag = "batch_norm"
    wanted = "BatchNorm layer"
    dashboard: ClassVar = {
        "Drift of the worst layer, in standard deviations": ["drift", "val_drift"],
        "Mean over layers": list(_STATISTICS),
    }

    def __init__(
        self,
        modules: Selector = None,
        *,
        every_n_train_steps: int = 100,
        val_batches: int = 4,
        threshold: float = 1.0,
    ) -> None:
        super().__init__(modules, every_n_train_steps)
        self.val_batches = check_int("val_batches", val_batches)
        self.threshold = check_number("threshold", threshold, 0)

    def wants(self, layer: nn.Module) -> bool:
        return drift.is_batch_norm(layer)

    def watch(self, trainer: Trainer, capture: Capture, seen: dict[str, Any] | None = None) -> dict[str, Any]:
        seen = {} if seen is None else seen
        for name, layer in self.layers(trainer).items():
            capture.inputs(layer, partial(self._see, seen, name, layer))
        return seen

    def _see(self, seen: dict[str, Any], name: str, layer: Any, x: Tensor) -> None:
        if name not in seen:
            # Before the layer updates them, and while FSDP holds γ and β whole.
            tensors = {key: getattr(layer, attribute, None) for key, attribute in _STATISTICS.items()}
            kept = {key: in_float64(full_tensor(x)).clone() for key, x in tensors.items() if x is not None}
            seen[name] = kept, [], diagnose.mode_of(layer)
        statistics, moments, _ = seen[name]
        if "running_mean" in statistics and x.numel():
            moments.append(drift.sample_moments(full_tensor(x), statistics["running_mean"]))

    def collect(self, seen: dict[Any, Any]) -> dict[str, Any]:
        return {
            name: ({key: x.cpu() for key, x in statistics.items()}, [x.cpu() for x in moments], mode)
            for name, (statistics, moments, mode) in seen.items()
        }

    def measure(self, trainer: Trainer, parts: list[Any]) -> None:
        statistics, drifts = self._pool(trainer, parts, clustered=False)
        profile = {
            key: {name: float(_size(key, found[key])) for name, found in statistics.items() if key in found}
            for key in _STATISTICS
        }
        self._log(trainer, profile | {"drift": {name: x.drift for name, x in drifts.items()}})
        self.run.order = list(statistics)

        layers = self.layers(trainer)
        self.run.called.update(statistics)
        silent = [name for name in layers if name not in self.run.called]
        self.left_out("not_measured", silent, "not called on a measured step", "leave it out with modules=")
        self.state.modes |= {name: found[2] for part in reversed(parts) for name, found in part.items()}
        # Read after the step, which has updated any layer that is able to.
        idle = [name for name in statistics if _at_initial_values(layers[name])]
        self.report("never_updated", diagnose.never_updated(idle, self.state.modes), warn=True)
        self._find_frozen(trainer, statistics)
        self._note_batch_sizes(trainer, parts)
        self._judge(trainer, parts, {name: x for name, x in drifts.items() if name not in idle}, "training")

    def _find_frozen(self, trainer: Trainer, statistics: dict[str, Any]) -> None:
        """A momentum encoder has no gradient either, but its γ and β move from one measurement to the next."""
        layers, before = self.layers(trainer), self.state.frozen
        untrained = set() if sharding.is_sharded(trainer) else set(map(id, optimizers.untrained(trainer)))
        self.state.frozen = now = {
            name: float(found["gamma"].square().sum() + found.get("beta", found["gamma"]).sum())
            for name, found in statistics.items()
            if self.state.modes[name] == diagnose.UPDATING and "gamma" in found
            if id(layers[name].weight) in untrained or _is_frozen(layers[name])
        }
        self.report("frozen_backbone", diagnose.frozen_backbone([x for x in now if now[x] == before.get(x)]))

    def _note_batch_sizes(self, trainer: Trainer, parts: list[Any]) -> None:
        layers, batched = self.layers(trainer), set(self.state.batched)
        for name, (_, moments, mode) in _each_layer(parts):
            pooled = trainer.world_size > 1 and isinstance(layers[name], nn.SyncBatchNorm)
            if pooled or any(sums[0, 0] > 1 for sums in moments):
                batched.add(name)
            if name in batched or mode == diagnose.EVALUATING:
                self.state.gaps.pop(name, None)
            elif loop.step(trainer):  # on the first step the running statistics are of nothing yet
                self.state.gaps.setdefault(name, [])
        self.state.batched = sorted(batched)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.step_cleanup.close()
        if self.val_batches and not trainer.sanity_checking and self.layers(trainer):
            self.run.validation = {}

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self.run.validation is None or dataloader_idx:
            return
        # Spread out, because validation data is often sorted by class.
        total = trainer.num_val_batches[0]
        stride = 1 if math.isinf(total) else max(1.0, total / self.val_batches)
        if any(batch_idx == int((slot + 0.5) * stride) for slot in range(self.val_batches)):
            self.watch(trainer, self.step_cleanup.enter_context(Capture(self.guard)), self.run.validation)

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self.step_cleanup.close()

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        seen, self.run.validation = self.run.validation, None
        if seen is None:
            return
        parts = ranks.gather(trainer, self.collect(seen))
        _, drifts = self._pool(trainer, parts, clustered=trainer.num_val_batches[0] > self.val_batches)
        self._log(trainer, {"val_drift": {name: x.drift for name, x in drifts.items()}})
        self._judge(trainer, parts, drifts, "validation")
        for finding in self.findings if trainer.state.fn != "fit" else ():  # there will be no summary
            if finding.kind == "stale":
                self.warn(str(finding), "stale")

    def _pool(
        self, trainer: Trainer, parts: list[Any], clustered: bool
    ) -> tuple[dict[str, Any], dict[str, drift.Drift]]:
        """Each layer's statistics on the first rank, which checkpoints hold, and its drift on the global batch."""
        layers = self.layers(trainer)
        statistics, drifts = {}, {}
        for name in dict.fromkeys(name for part in parts for name in part):
            found = [part[name] for part in parts if name in part]
            statistics[name] = first = found[0][0]
            batches = [
                (own["running_mean"] - first["running_mean"], x) for own, moments, _ in found for x in moments
            ]
            if sum(float(x[0, 0]) for _, x in batches) > 1:
                drifts[name] = drift.drift_from_moments(
                    batches, first["running_var"], layers[name].eps, clustered
                )
        return statistics, drifts

    def _log(self, trainer: Trainer, profile: dict[str, dict[str, float]]) -> None:
        self.run.profile.update(profile)
        summary, layers = {}, {}
        for key, values in profile.items():
            if values:
                column = list(values.values())
                worst = math.nan if any(map(math.isnan, column)) else max(column)
                summary[key] = worst if key.endswith("drift") else fmean(column)
                stride = math.ceil(len(values) / _DETAILED_LAYERS)
                layers.update({f"{key}/{name}": value for name, value in list(values.items())[::stride]})
        self.log_scalars(trainer, summary, layers)

    def _judge(self, trainer: Trainer, parts: list[Any], drifts: dict[str, drift.Drift], data: str) -> None:
        layers, gaps = self.layers(trainer), self.state.gaps
        broken: dict[str, None] = {}
        for name, (statistics, moments, _) in _each_layer(parts):
            if not all(x.isfinite().all() for x in statistics.values()):
                broken[name] = None
            elif name in gaps:
                new = [
                    drift.single_sample_gap(x, statistics["running_var"], layers[name].eps) for x in moments
                ]
                gaps[name] = [*gaps[name], *new][-_GAPS_KEPT:]
        self.report("non_finite", diagnose.non_finite(list(broken)), warn=True)
        self.report("batch_size_one", single := diagnose.batch_size_one(gaps, self.threshold))
        if not drifts:
            return
        modes = self.state.modes
        # In eval mode a layer trains with the statistics that it is evaluated with, however far off they are.
        used = {name: x for name, x in drifts.items() if modes.get(name) != diagnose.EVALUATING}
        stale = diagnose.stale_layers({} if single else used, self.threshold)
        if data == "training":
            self.run.fresh_at = None if stale else loop.step(trainer)
        is_recalibrated = self.run.is_fit and bool(other_callbacks.callbacks(trainer, "RecalibrateBatchNorm"))
        fits_training = is_recalibrated or self.run.fresh_at == loop.step(trainer)
        # Validation is the better witness: training's last word may be older, and precedes any recalibration.
        self.report("stale", diagnose.stale(stale, modes, data, fits_training=fits_training))

    def publish(self, trainer: Trainer) -> None:
        order, profile = self.run.order, self.run.profile
        axis = "BatchNorm layer, in the order of the forward pass"

        def panel(title: str, lines: dict[str, str], log: bool = False) -> Panel:
            values = {x: [profile.get(key, {}).get(at, math.nan) for at in order] for x, key in lines.items()}
            return Panel(title, axis, range(1, len(order) + 1), values, False, log)

        panels = [
            panel("Drift, in standard deviations", {"training": "drift", "validation": "val_drift"}),
            panel("Running statistics", {"variance": "running_var", "size of mean": "running_mean"}, True),
            panel("Scale", {"gamma": "gamma"}),
            panel("Shift", {"beta": "beta"}),
        ]
        self.log_chart(trainer, "depth", lambda: panels if order else [])


def _each_layer(parts: list[Any]) -> list[tuple[str, Any]]:
    return [item for part in parts for item in part.items()]


def _size(key: str, values: Tensor) -> Tensor:
    """One number for a layer. The channels' means have either sign, so theirs is the root mean square."""
    return values.square().mean().sqrt() if key == "running_mean" else values.mean()


def _is_frozen(layer: Any) -> bool:
    """Between steps FSDP leaves plain views in place of its parameters, and those say nothing."""
    return isinstance(layer.weight, nn.Parameter) and not layer.weight.requires_grad


def _at_initial_values(layer: Any) -> bool:
    mean, variance = layer.running_mean, layer.running_var
    return mean is not None and not mean.any() and bool((variance == 1).all())
