"""The average of a night's weights, which is the model to deploy, beside the weights that go on training."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import Tensor
from torch.optim.swa_utils import get_ema_multi_avg_fn

from lightning_nnlab._lightning import optimizers, other_callbacks, ranks, sharding
from lightning_nnlab._lightning.recalibration import Recalibration
from lightning_nnlab._methods.retraining.shrink import interrupt_deferred
from lightning_nnlab._torch import internals
from lightning_nnlab._torch.batch_norm import has_statistics, is_updated
from lightning_nnlab._torch.devices import l2_norm, wide_dtype
from lightning_nnlab._torch.modules import each_parameter, has_values, named_layers
from lightning_nnlab._torch.sharded import fsdp1_units, full_tensor, laid_out_like

_STATISTICS_SAMPLES = 1024
Unaveraged = dict[str, tuple[Tensor, float]]
"""By name: a weight as training left it, and the norm of the average that was deployed in its place."""


class WeightAverage:
    """Step t of the night has weight t in it, so that the night's start counts least.

    Each rank averages its own shards.
    """

    def __init__(self, trainer: Trainer, warn: Callable[[str, str], None]) -> None:
        self._trainer = trainer
        self._means: dict[int, Tensor] = {}
        self._live: list[tuple[Tensor, Tensor]] | None = None
        """While the average is in the model."""
        self.statistics = Recalibration(trainer, _STATISTICS_SAMPLES, None, warn)
        layers = named_layers(trainer.lightning_module).items()
        self._norms = {name: layer for name, layer in layers if has_statistics(layer)}
        self._updated: list[str] = []
        self._is_stale = False

    def _trained(self) -> list[Tensor]:
        found = {id(p): p for x in self._trainer.optimizers for p in optimizers.parameters(x)}
        return [p for p in found.values() if p.requires_grad and has_values(p)]

    @torch.no_grad()
    def update(self, share: float) -> None:
        """Take in the weights as this `share` of the average. A parameter that is new to it is copied."""
        groups: dict[Any, tuple[list[Tensor], list[Tensor]]] = {}
        for parameter in self._trained():
            values = _local(parameter).to(wide_dtype(parameter))
            if share == 1 or id(parameter) not in self._means:
                self._means[id(parameter)] = values.clone()
            elif values.numel():
                means, latest = groups.setdefault((values.device, values.dtype), ([], []))
                means.append(self._means[id(parameter)])
                latest.append(values)
        for means, latest in groups.values():
            get_ema_multi_avg_fn(1 - share)(means, latest, None)
        self._is_stale = True

    def note_modes(self) -> None:
        """Only a training step shows which BatchNorm layers are frozen."""
        self._updated = [name for name, layer in self._norms.items() if is_updated(layer)]

    @contextmanager
    def in_model(self, *, may_run: bool = True) -> Iterator[None]:
        """Collective if it `may_run` the model, for BatchNorm's statistics."""
        was_live = self._live is None
        try:
            self.deploy(may_run=may_run)
            yield
        finally:
            if was_live:
                self._withdraw()

    @torch.no_grad()
    def deploy(self, *, may_run: bool = True) -> None:
        trainer = self._trainer
        if self._live is None:
            self._free_gathered()
            averaged = [p for p in self._trained() if id(p) in self._means]
            live = [(p, _local(p).to("cpu", copy=True)) for p in averaged]
            with interrupt_deferred():
                self._live = live
                for parameter in averaged:
                    _local(parameter).copy_(self._means[id(parameter)])
        if may_run and self._is_stale:
            self._is_stale = False
            updated = {name for names in ranks.gather(trainer, self._updated) for name in names}
            if layers := {name: layer for name, layer in self._norms.items() if name in updated}:
                self.statistics.run(layers)
        other_callbacks.overwrite_averages(trainer)

    @torch.no_grad()
    def _withdraw(self) -> None:
        if self._live is not None:
            self._free_gathered()
            with interrupt_deferred():
                for parameter, values in self._live:
                    _local(parameter).copy_(values)
                self._live = None

    def _free_gathered(self) -> None:
        """So that FSDP sees edits to the shards."""
        sharding.reshard(self._trainer)
        for unit in fsdp1_units(self._trainer.model):  # type: ignore[arg-type]
            internals.free_gathered(unit)

    def unaveraged(self) -> Unaveraged:
        """For a checkpoint. Collective under FSDP."""
        was_deployed, trainer = self._live is not None, self._trainer
        self._withdraw()
        live = {
            name: full_tensor(p).to("cpu", copy=True) for name, p in _each_weight(trainer) if p.requires_grad
        }
        self.deploy(may_run=False)
        found = {name: (live[name], _norm(p)) for name, p in _each_weight(trainer) if name in live}
        if not was_deployed:
            self._withdraw()
        return found

    def start_from_model(self) -> None:
        """Take what the model holds for the average so far."""
        self._free_gathered()
        self.update(1)
        self._is_stale = False


def still_valid(trainer: Trainer, unaveraged: Unaveraged) -> dict[str, Tensor]:
    """Those whose average the model still holds. The user may have changed it since. Collective."""
    found = {}
    for name, parameter in _each_weight(trainer) if unaveraged else ():
        values, norm = unaveraged.get(name, (None, 0.0))
        if (
            values is not None
            and values.shape == parameter.shape
            and math.isclose(_norm(parameter), norm, rel_tol=1e-5)
        ):
            found[name] = values
    return found


@torch.no_grad()
def restore_(trainer: Trainer, weights: dict[str, Tensor]) -> None:
    for name, parameter in _each_weight(trainer) if weights else ():
        if name in weights:
            parameter.copy_(laid_out_like(parameter, weights[name].to(parameter.device, parameter.dtype)))


def _each_weight(trainer: Trainer) -> Iterator[tuple[str, Any]]:
    layers = sharding.editable(trainer, named_layers(trainer.lightning_module))
    return ((name, parameter) for name, _, parameter in each_parameter(layers))


def _norm(parameter: Tensor) -> float:
    return float(l2_norm(full_tensor(parameter)))


def _local(parameter: Any) -> Tensor:
    values: Tensor = parameter.to_local() if hasattr(parameter, "to_local") else parameter.data
    return values
