"""The base of the monitors that look at layers, on sampled steps only."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, final

from pytorch_lightning import Trainer
from torch import nn

from lightning_nnlab._lightning import loop, ranks
from lightning_nnlab._lightning.monitor import Monitor, MonitorRun, MonitorState
from lightning_nnlab._lightning.other_callbacks import monitored_tags
from lightning_nnlab._torch.capture import Capture
from lightning_nnlab._torch.checks import check_int
from lightning_nnlab._torch.modules import Selector, check_selector, listing, select


@dataclass
class SampledState(MonitorState):
    measurements: int = 0


@dataclass
class SampledRun(MonitorRun):
    layers: dict[str, Any] | None = None
    seen: Any = None
    """What `watch` returned, during a measured step."""
    is_monitored: bool = False


class SampledMonitor(Monitor):
    """Measures the first step, every n-th and the last. Other steps carry no hook and cost nothing.

    A subclass implements `wants`, `watch`, `collect` and `measure`, and perhaps `publish`.
    """

    state: SampledState
    run: SampledRun
    wanted: str
    """What `wants` accepts, in words."""

    def __init__(self, modules: Selector = None, every_n_train_steps: int = 100) -> None:
        super().__init__()
        self.modules = check_selector(modules)
        self.every_n_train_steps = check_int("every_n_train_steps", every_n_train_steps, 1)

    def wants(self, layer: nn.Module) -> bool:
        """Whether this is a kind of layer that the monitor can measure."""
        return True

    def ready(self, trainer: Trainer) -> None:
        """The layers are known, and the first batch comes next."""

    def watch(self, trainer: Trainer, capture: Capture) -> Any:
        """Add hooks for this batch, and return the object in which they put what they see."""
        raise NotImplementedError

    def collect(self, seen: Any) -> Any:
        """This rank's part of the measurement, on the CPU, to be sent to the others."""
        return seen

    def measure(self, trainer: Trainer, parts: list[Any]) -> None:
        """Pool what the ranks collected, then log and report. Every rank runs it on the same `parts`."""
        raise NotImplementedError

    def wants_extra_step(self) -> bool:
        """Whether to measure the coming step although it is not due. All ranks must agree."""
        return False

    def follow_up(self, trainer: Trainer) -> None:
        """Called after every batch, for a measurement that spans several."""

    def conclude(self) -> None:
        """Report on the fit as a whole."""

    def layers(self, trainer: Trainer) -> dict[str, Any]:
        """The layers to measure. They are looked up late, as SyncBatchNorm and FSDP replace some in set-up."""
        if self.run.layers is None:
            self.run.layers = {}
            try:
                chosen = select(trainer.lightning_module, self.modules)
            except ValueError as error:
                self.cannot_work(str(error))
                return {}
            self.run.layers = {name: layer for name, layer in chosen.items() if self.wants(layer)}
            if not self.run.layers:
                self.nothing_to_measure(f"no {self.wanted}")
        return self.run.layers

    def nothing_to_measure(self, reason: str) -> None:
        """That is a fault only if the user has chosen the layers."""
        if self.modules is None:
            self.does_not_apply(reason)
        else:
            self.cannot_work(
                f"modules={list(self.modules)} selects {reason}. Change it, or remove this callback"
            )

    def left_out(self, topic: str, layers: Sequence[str], reason: str, remedy: str) -> None:
        """Say that some layers were not measured: as a finding if the user chose them, and otherwise quietly."""
        if self.modules is not None:
            self.report_layers("not_measured", layers, reason, remedy, topic, warn=True)
        else:
            self.note(topic, f"{listing(layers, 2)}: {reason}" if layers else None)

    @final
    def start(self, trainer: Trainer) -> None:
        self.layers(trainer)
        self.run.is_monitored = any(tag.startswith(f"{self.group}/") for tag in monitored_tags(trainer))
        self.ready(trainer)

    @final
    def before_batch(self, trainer: Trainer, batch: Any) -> None:
        self.run.seen = None  # the module may have skipped the last batch, and its end hook with it
        if loop.opens_step(trainer) and (self._is_due(trainer) or self.wants_extra_step()):
            self.run.seen = self.watch(trainer, self.step_cleanup.enter_context(Capture(self.guard)))

    @final
    def after_batch(self, trainer: Trainer) -> None:
        seen, self.run.seen = self.run.seen, None
        if seen is not None:
            parts = ranks.gather(trainer, self.collect(seen))
            self.state.measurements += 1
            self.run.has_news = True
            self.measure(trainer, parts)
        self.follow_up(trainer)

    @final
    def finish(self, trainer: Trainer) -> None:
        if self.state.measurements:
            self.conclude()
        else:
            self.cannot_work("no training batch ran")

    def _is_due(self, trainer: Trainer) -> bool:
        if loop.step(trainer) % self.every_n_train_steps == 0 or not self.state.measurements:
            return True
        if not self.run.even:
            return False
        # Whoever monitors one of our tags needs a fresh value each time that it looks.
        looked_at = self.run.is_monitored and (
            loop.last_step_of_epoch(trainer) or loop.validates_after_step(trainer)
        )
        return looked_at or loop.last_step_of_fit(trainer)
