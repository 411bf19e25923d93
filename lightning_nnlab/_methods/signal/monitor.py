"""Follow the signal and the gradient through the network's depth, and count the units that do nothing."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Any, ClassVar

from pytorch_lightning import LightningModule, Trainer
from torch import nn
from torch.optim import Optimizer

from lightning_nnlab._lightning import loop, ranks
from lightning_nnlab._lightning.sampled_monitor import SampledMonitor, SampledRun, SampledState
from lightning_nnlab._methods.signal import findings as diagnose
from lightning_nnlab._methods.signal.gradients import norms_by_layer
from lightning_nnlab._methods.signal.profile import SignalPoint, signal_points
from lightning_nnlab._methods.signal.step_gradient import StepGradient
from lightning_nnlab._methods.signal.trace import SignalTrace
from lightning_nnlab._report.charts import Panel
from lightning_nnlab._report.findings import Finding
from lightning_nnlab._torch.capture import Capture
from lightning_nnlab._torch.checks import check_int, check_number
from lightning_nnlab._torch.modules import Selector, network_layers
from lightning_nnlab._torch.patching import patched

_UNIT_STATES = ("dead", "silent", "dormant", "saturated")
_KINDS = {"layer": "weight layer", "activation": "activation", "residual": "residual sum"}
_DETAILED_POINTS = 4
_FOLLOW_UP_STEPS = 64


@dataclass
class SignalState(SampledState):
    points: list[tuple[Any, ...]] = field(default_factory=list)
    history: dict[str, Any] = field(default_factory=dict)
    gradients: dict[str, float] = field(default_factory=dict)
    wants_gradient: bool = False
    follow_ups: dict[str, int] = field(default_factory=dict)
    """For each layer that has looked dead, on how many more steps to measure."""
    had_gradient: list[str] = field(default_factory=list)


@dataclass
class SignalRun(SampledRun):
    all: dict[str, nn.Module] = field(default_factory=dict)
    cut_off: list[str] = field(default_factory=list)
    gradient: StepGradient | None = None

    def drop_gradient(self) -> None:
        if self.gradient is not None:
            self.gradient.close()
        self.gradient = None


class SignalMonitor(SampledMonitor):
    """Log variance, squared channel mean, gradient norm, residual branch ratio and idle units, by depth.

    It follows torch's functions, so it sees functional, in-place and shared activations and any residual sum.
    Dead or saturated layers, exploding or vanishing signal or gradient, layers with no gradient and
    non-finite values are named.

    Args:
        modules: Name patterns or module types. The default is the whole model.
        every_n_train_steps: How often to measure. The first and last steps are measured too.
        min_samples: For how many measured samples in a row a unit must be off to be dead. An image or a
            sequence counts as four.
        dormant_below: A unit is dormant if its mean absolute output is at most this share of the layer's.
        threshold: The share of dead, or of saturated, units from which a layer is named.
    """

    state: SignalState
    run: SignalRun
    tag = "signal"
    wanted = "layer"
    dashboard: ClassVar = {
        "Share of units": list(_UNIT_STATES),
        "Last hidden layer": ["variance", "squared_mean"],
        "Gradient": ["gradient_norm", "gradient_ratio"],
        "Residual branch over skip path": ["branch_ratio"],
    }

    def __init__(
        self,
        modules: Selector = None,
        *,
        every_n_train_steps: int = 100,
        min_samples: int = 1000,
        dormant_below: float = 0.025,
        threshold: float = 0.25,
    ) -> None:
        super().__init__(modules, every_n_train_steps)
        self.min_samples = check_int("min_samples", min_samples, 1)
        self.dormant_below = check_number("dormant_below", dormant_below, 0, 1)
        self.threshold = check_number("threshold", threshold, 0, 1)

    def profile(self) -> dict[str, SignalPoint]:
        """The latest measurement of each weight layer, activation and residual sum, in forward order."""
        return {fields[0]: SignalPoint(*fields) for fields in self.results().points}

    def dead_units(self) -> dict[str, list[int]]:
        """The indices of the dead units, for each activation that has any."""
        return {name: list(point.dead) for name, point in self.profile().items() if point.dead}

    def gradient_norms(self) -> dict[str, float]:
        """The latest gradient norm of each layer's own parameters, before any clipping."""
        return dict(self.results().gradients)

    def ready(self, trainer: Trainer) -> None:
        self.run.all = network_layers(trainer.lightning_module)
        self.cleanup.callback(self.run.drop_gradient)
        self._await_gradient(trainer)

    def watch(self, trainer: Trainer, capture: Capture) -> SignalTrace:
        trace = SignalTrace(self.run.all, self.layers(trainer), self.guard, keep_fused=True)
        capture.enter_context(patched(trainer.strategy, "training_step", trace.around))
        self.state.wants_gradient = True
        self._await_gradient(trainer)
        return trace

    def collect(self, seen: SignalTrace) -> Any:
        return seen.readings(), seen.unseen(), seen.cut_off()

    def measure(self, trainer: Trainer, parts: list[Any]) -> None:
        readings = [reading for own, _, _ in parts for reading in own]
        unseen = list(dict.fromkeys(name for _, names, _ in parts for name in names))
        reason = "ran as one fused inference kernel, or has no known axis of units"
        self.left_out("not_measured", unseen, reason, "leave it out with modules=")
        self.run.cut_off = list(dict.fromkeys(name for _, _, names in parts for name in names))
        if not readings:  # the module may have skipped this batch
            return
        layers = self.run.all
        points = signal_points(readings, layers, self.state.history, self.min_samples, self.dormant_below)
        self.state.points = [tuple(point) for point in points]
        self._log_signal(trainer, points)
        self._report(diagnose.of_signal(points) | diagnose.of_units(points, self.threshold, self.min_samples))
        # A layer that looks dead is measured on the next steps too, until that is settled, and only once.
        counts = self.state.follow_ups
        doubtful = {x.name for x in diagnose.undecided(points, self.threshold)}
        for name in dict.fromkeys([*counts, *sorted(doubtful)]):
            counts[name] = max(0, counts.get(name, _FOLLOW_UP_STEPS + 1) - 1) if name in doubtful else 0

    def wants_extra_step(self) -> bool:
        return any(self.state.follow_ups.values())

    def _await_gradient(self, trainer: Trainer) -> None:
        if self.state.wants_gradient and self.run.gradient is None:
            self.run.gradient = StepGradient(trainer, self.run.all, self.layers(trainer), self.guard)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.run.gradient and (not pl_module.automatic_optimization or loop.closes_step(trainer)):
            self.run.gradient.read()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: Optimizer) -> None:
        if self.run.gradient:
            self.run.gradient.keep(optimizer)

    def follow_up(self, trainer: Trainer) -> None:
        if (gradient := self.run.gradient) is None or not ranks.any_rank(trainer, gradient.stepped):
            return
        self.run.drop_gradient()
        parts = ranks.gather(trainer, (gradient.squares(), gradient.trained_layers()))
        norms = norms_by_layer([squares for squares, _ in parts])
        trained = {name for _, names in parts for name in names}.intersection(self.layers(trainer))
        self._report_missing_gradients(norms, trained)
        self._measure_gradient(trainer, norms, gradient.is_scaled)
        self._await_gradient(trainer)

    def conclude(self) -> None:
        if not self.state.points:
            self.nothing_to_measure("no weight layer or activation that ran")
        missed = ["gradients"] * (self.active and self.state.wants_gradient and not self.state.gradients)
        evidence = "no optimiser step had a finite one"
        self.report_layers("not_measured", missed, evidence, "train for more steps", "gradients")

    def _report_missing_gradients(self, norms: dict[str, float], trained: set[str]) -> None:
        """A layer that had a gradient on any measured step is only skipped now and then, or takes turns."""
        had = self.state.had_gradient = sorted({*self.state.had_gradient, *norms})
        self.report_layers(
            "no_gradient",
            [name for name in self.run.cut_off if name in trained and name not in had],
            "trainable and in the optimiser, but got no gradient, so it does not learn",
            "remove the detach(), .data, .item() or .numpy() between it and the loss, or freeze it if that is meant",
        )

    def _measure_gradient(self, trainer: Trainer, norms: dict[str, float], is_scaled: bool) -> None:
        total = math.hypot(*norms.values())
        if is_scaled and not math.isfinite(total):
            return  # the scaler skips this step and lowers its scale, so look at the next
        self.state.wants_gradient = False
        if not norms:
            return
        self.state.gradients, self.run.has_news = norms, True
        by_depth = {point.module: norm for point, norm in self._gradient_by_depth()}
        summary = {"gradient_norm": total}
        if (ratio := diagnose.gradient_ratio(by_depth)) is not None:
            summary["gradient_ratio"] = ratio
        names = _spread(list(dict.fromkeys(x.module for x in self.profile().values() if x.kind == "layer")))
        detail = {f"gradient_norm/{name or 'model'}": by_depth[name] for name in names if name in by_depth}
        self.log_scalars(trainer, summary, detail)
        # A lookup table is one input among others, and its gradient says nothing of the depth below it.
        tables = nn.Embedding, nn.EmbeddingBag
        trunk = {name: x for name, x in by_depth.items() if not isinstance(self.run.all.get(name), tables)}
        self._report(diagnose.of_gradient(norms, trunk))

    def _gradient_by_depth(self) -> list[tuple[SignalPoint, float]]:
        norms = self.state.gradients
        layers = [point for point in self.profile().values() if point.kind == "layer"]
        squares = {point.module: 0.0 for point in layers}
        found = set()
        for name, norm in norms.items():
            # Attention's output layer is never called, and a parametrisation keeps the weights a level down.
            owner = name if name in squares else name.split(".parametrizations")[0].removesuffix(".out_proj")
            if owner in squares:
                squares[owner] += norm * norm
                found.add(owner)
        return [(point, math.sqrt(squares[point.module])) for point in layers if point.module in found]

    def _report(self, findings: Mapping[str, Finding | None]) -> None:
        """Only non-finite values warn at once: training often grows out of the rest."""
        for topic, finding in findings.items():
            follows = topic == "non_finite_gradient" and "non_finite" in self.state.findings
            self.report(topic, None if follows else finding, warn=topic.startswith("non_finite"))

    def _log_signal(self, trainer: Trainer, points: list[SignalPoint]) -> None:
        activations, sums = ([x for x in points if x.kind == kind] for kind in ("activation", "residual"))
        summary, detail = {}, {}
        if not math.isnan((last := diagnose.deepest(points)).variance) or not last.finite:
            summary = {"variance": last.variance, "squared_mean": last.squared_mean}
            for point in _spread(sums or activations or points):
                detail[f"variance/{point.name}"] = point.variance
                detail[f"squared_mean/{point.name}"] = point.squared_mean
        if sums:
            summary["branch_ratio"] = fmean(point.branch_ratio or 0.0 for point in sums)
            detail |= {f"branch_ratio/{point.name}": point.branch_ratio or 0.0 for point in _spread(sums)}
        for state in _UNIT_STATES if activations else ():
            count = sum(len(getattr(x, state)) for x in activations)
            summary[state] = count / sum(x.units for x in activations)
        # The picture has every layer and state. Each further tag would cost as much as reading a layer.
        detail |= {f"dead/{point.name}": _share(point, "dead") for point in _spread(activations)}
        self.log_scalars(trainer, summary, detail)

    def publish(self, trainer: Trainer) -> None:
        self.log_chart(trainer, "depth", self._panels)

    def _panels(self) -> list[Panel]:
        points = list(self.profile().values())
        gradients = {point.name: norm for point, norm in self._gradient_by_depth()}

        def panel(title: str, lines: dict[str, tuple[str, Any]], log: bool = True) -> Panel:
            values = {
                label: [value(x) if x.kind == kind else math.nan for x in points]
                for label, (kind, value) in lines.items()
            }
            return Panel(title, "Weight layers passed", [x.depth for x in points], values, False, log)

        present = {point.kind for point in points}
        trunk = next((kind for kind in ("residual", "activation") if kind in present), "layer")
        lines = {"variance": (trunk, lambda x: x.variance), "squared mean": (trunk, lambda x: x.squared_mean)}
        if trunk != "layer":
            lines["variance after weights"] = "layer", lambda x: x.variance
        panels = [panel(f"Signal after each {_KINDS[trunk]}", lines)]
        panels.append(panel("Gradient norm", {"": ("layer", lambda x: gradients.get(x.name, math.nan))}))
        if "activation" in present:
            states = ("dormant", "dead", "saturated", "silent")
            lines = {state: ("activation", partial(_share, state=state)) for state in states}
            panels.append(panel("Share of each activation's units", lines, log=False))
        if "residual" in present:
            panels.append(panel("Branch / skip path", {"": ("residual", lambda x: x.branch_ratio)}, False))
        return panels if points else []


def _share(point: SignalPoint, state: str) -> float:
    return len(getattr(point, state)) / point.units


def _spread(items: Sequence[Any]) -> list[Any]:
    """A few items, evenly spread from the first to the last."""
    count = min(len(items), _DETAILED_POINTS)
    return [items[round(slot * (len(items) - 1) / max(1, count - 1))] for slot in range(count)]
