"""Track how a layer's weights line up with the covariance of its inputs."""

import math
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Any, ClassVar

import torch
from pytorch_lightning import Trainer
from torch import Tensor, nn

from lightning_nnlab._lightning import loop
from lightning_nnlab._lightning.sampled_monitor import SampledMonitor, SampledRun, SampledState
from lightning_nnlab._methods.alignment.measures import MAX_DIRECTIONS, Alignment, alignment
from lightning_nnlab._methods.alignment.patches import Filtering, filters, input_patches
from lightning_nnlab._methods.alignment.spectrum import Spectrum, covariance_spectrum
from lightning_nnlab._report.charts import Panel
from lightning_nnlab._torch.capture import Capture
from lightning_nnlab._torch.modules import Selector
from lightning_nnlab._torch.random_state import keyed_generator
from lightning_nnlab._torch.sharded import full_tensor

_MAX_WIDTH = 2**16  # inputs to all of a layer's groups together
_MAX_VALUES = 2**23  # in the patches, and in the filters, of one layer
_EXACT_WIDTH = 128  # up to here every direction is kept, and many patches are cheap
_KEEP = 0.9  # the weight of earlier measurements, which fades as the layers below change
_PANELS = 6
_FIGURES = {"misalignment": "misalignment", "misalignment_ratio": "ratio", "energy_ratio": "energy"}


@dataclass
class AlignmentState(SampledState):
    first: str | None = None
    """The first layer to run."""
    spectra: dict[str, tuple[Any, ...]] = field(default_factory=dict)


@dataclass
class AlignmentRun(SampledRun):
    latest: dict[str, Alignment] = field(default_factory=dict)


class AlignmentMonitor(SampledMonitor):
    """Compare the covariance of a layer's weights with that of its real inputs.

    Maennel et al. 2020, arXiv 2006.10455: training aligns their eigenspaces, even on random labels.

    Args:
        modules: Name patterns or module types, of which the Linear and Conv1d/2d/3d layers are measured.
            The default is the first such layer to run.
        every_n_train_steps: How often to measure. The first and last steps are measured too.
    """

    state: AlignmentState
    run: AlignmentRun
    tag = "alignment"
    wanted = "Linear or Conv1d/2d/3d layer"
    dashboard: ClassVar = {
        "Misalignment against a random basis (1 = untrained, 0 = aligned)": ["misalignment_ratio"],
        "Weight energy in the top data directions (1 = chance)": ["energy_ratio"],
    }

    def __init__(self, modules: Selector = None, *, every_n_train_steps: int = 100) -> None:
        super().__init__(modules, every_n_train_steps)

    def wants(self, layer: nn.Module) -> bool:
        return isinstance(layer, Filtering)

    def watch(self, trainer: Trainer, capture: Capture) -> dict[str, Any]:
        seen: dict[str, Any] = {}
        for name, layer in self._chosen(trainer).items():
            capture.inputs(layer, partial(self._see, trainer, seen, name, layer))
        return seen

    def _chosen(self, trainer: Trainer) -> dict[str, Filtering]:
        layers = self.layers(trainer)
        first = self.state.first
        return {first: layers[first]} if self.modules is None and first in layers else layers

    def _see(self, trainer: Trainer, seen: dict[str, Any], name: str, layer: Filtering, x: Tensor) -> None:
        if (self.modules is None and seen and name not in seen) or x.is_nested or not x.numel():
            return
        if name not in seen:
            # Only now, inside the forward pass, does FSDP hold the whole weight.
            weights = filters(layer, full_tensor(layer.weight))
            groups, _, width = weights.shape
            if groups * width > _MAX_WIDTH:
                seen[name] = None
                return
            seen[name] = weights[:, : max(1, _MAX_VALUES // (groups * width))].clone(), []
        if seen[name] is not None and len(calls := seen[name][1]) < 8:  # a shared layer is called again
            groups, _, width = seen[name][0].shape
            limit = min(4096 if width <= _EXACT_WIDTH else 256, _MAX_VALUES // (groups * width))
            generator = keyed_generator(name, loop.step(trainer), trainer.global_rank, len(calls))
            calls.append(input_patches(layer, full_tensor(x), max(limit // trainer.world_size, 1), generator))

    def collect(self, seen: dict[Any, Any]) -> dict[str, Any]:
        return {name: x and (x[0].cpu(), torch.cat(x[1], 1).cpu()) for name, x in seen.items()}

    def measure(self, trainer: Trainer, parts: list[Any]) -> None:
        names = list(dict.fromkeys(name for part in parts for name in part))
        if self.modules is None and names:
            self.state.first, names = names[0], names[:1]
        latest = self.run.latest
        wide, broken = [], []
        for name in names:
            found = [part[name] for part in parts if name in part]
            if found[0] is None:
                wide.append(name)
                continue
            weights, rows = found[0][0], torch.cat([rows for _, rows in found], 1)
            if weights.isfinite().all() and rows.isfinite().all():
                latest[name] = alignment(weights, self._spectrum(name, weights, rows))
            else:
                broken.append(name)
                latest[name] = Alignment(math.nan, math.nan, math.nan, 0, torch.empty(0), torch.empty(0))
        self._log(trainer, {name: latest[name] for name in names if name not in wide})

        silent = [name for name in self._chosen(trainer) if name not in latest and name not in wide]
        undefined = [name for name in names if name not in wide + broken and math.isnan(latest[name].ratio)]
        self.report_layers(
            "non_finite", broken, "weights or inputs are not finite", "lower the learning rate", warn=True
        )
        too_wide = f"not measured, being wider than {_MAX_WIDTH:,} inputs"
        no_ratio = "no misalignment ratio, which needs 8 independent filters and inputs that vary"
        remedy = "choose other layers with modules="
        self.report_layers("not_measured", wide, too_wide, remedy, "wide", warn=True)
        self.left_out("silent", silent, "not called on a measured step", remedy)
        self.left_out("undefined", undefined, no_ratio, remedy)

    def _spectrum(self, name: str, weights: Tensor, rows: Tensor) -> Spectrum:
        groups, per_group, width = weights.shape
        rank = width if width <= _EXACT_WIDTH else 2 * min(MAX_DIRECTIONS, groups * per_group // 4) + 16
        stored = self.state.spectra.get(name)
        previous = None if stored is None else Spectrum(*stored)
        spectrum = covariance_spectrum(rows, rank, previous, _KEEP)
        self.state.spectra[name] = tuple(spectrum)
        return spectrum

    def _log(self, trainer: Trainer, results: dict[str, Alignment]) -> None:
        summary, layers = {}, {}
        for tag, figure in _FIGURES.items():
            values = {name: getattr(result, figure) for name, result in results.items()}
            layers.update({f"{tag}/{name}": value for name, value in values.items()})
            if values:
                summary[tag] = fmean([x for x in values.values() if not math.isnan(x)] or [math.nan])
        self.log_scalars(trainer, summary, layers)

    def publish(self, trainer: Trainer) -> None:
        self.log_chart(trainer, "transfer_function", self._transfer_panels)
        if len(self.run.latest) > 1:
            self.log_chart(trainer, "depth", self._depth_panels)

    def _transfer_panels(self) -> list[Panel]:
        panels, label = [], "sigma: spread of the inputs along a direction"
        for name, x in list(self.run.latest.items())[:: math.ceil(len(self.run.latest) / _PANELS) or 1]:
            lines = {"spread of the weights": x.transfer.tolist()}
            panels.append(Panel(f"f(sigma) of {name}", label, x.sigma.tolist(), lines, True))
        return panels

    def _depth_panels(self) -> list[Panel]:
        latest = self.run.latest.values()
        order, label = range(1, len(latest) + 1), "layer, in the order of the forward pass"
        return [
            Panel("Misalignment / random basis", label, order, {"": [x.ratio for x in latest]}),
            Panel("Energy in top directions / chance", label, order, {"": [x.energy for x in latest]}),
        ]
