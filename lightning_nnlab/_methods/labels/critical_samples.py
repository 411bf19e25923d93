"""The critical sample ratio of a stranger's module, on one validation batch."""

from dataclasses import dataclass
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from torch import Tensor

from lightning_nnlab._lightning import dry_run, ranks, sharding
from lightning_nnlab._lightning.data import batch_fields
from lightning_nnlab._lightning.monitor import Monitor, MonitorRun
from lightning_nnlab._methods.labels.measures import critical_sample_ratio, evaluating
from lightning_nnlab._report.findings import Finding
from lightning_nnlab._torch.batches import fields, get

SAMPLES = 256


def search(
    trainer: Trainer, module: LightningModule, batch: Any, radius: float, most: int
) -> tuple[float, int]:
    """How many of the batch's first `most` samples are critical, and how many were tried."""
    if sharding.is_sharded(trainer):
        raise ValueError("a sharded model cannot be searched. Call critical_sample_ratio on a checkpoint")
    floats = (x for _, x in fields(batch) if isinstance(x, Tensor) and x.is_floating_point())
    if (inputs := next((x[:most] for x in floats if x.ndim > 1), None)) is None:
        raise ValueError(f"the batch has no continuous input to move ({batch_fields.describe(batch)})")

    def logits(x: Tensor) -> Tensor:
        output = module(x)
        path = batch_fields.find(output, "logits") or next(fields(output))[0]
        return get(output, path)

    with dry_run.muted(trainer), trainer.precision_plugin.forward_context(), evaluating(module):
        return critical_sample_ratio(logits, inputs, radius) * len(inputs), len(inputs)


@dataclass
class CriticalRun(MonitorRun):
    critical: float = 0.0
    tried: int = 0
    has_validated: bool = False


class CriticalSamples(Monitor):
    """Logs `critical_sample_ratio` at each validation, if there is a radius."""

    run: CriticalRun
    critical_sample_radius: float | None

    def on_validation_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self.critical_sample_radius is None or trainer.sanity_checking or dataloader_idx:
            return
        if (most := SAMPLES // trainer.world_size - self.run.tried) > 0:
            try:
                found, tried = search(trainer, module, batch, self.critical_sample_radius, most)
                self.run.critical, self.run.tried = self.run.critical + found, self.run.tried + tried
            except Exception as error:
                self._no_critical_samples(str(error))

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.critical_sample_radius is not None and not trainer.sanity_checking:
            parts = ranks.gather(trainer, (self.run.critical, self.run.tried))
            found, tried = map(sum, zip(*parts, strict=True))
            if tried:
                self.report("critical", None)
                self.log_scalars(trainer, {"critical_sample_ratio": found / tried})
            self.run.critical, self.run.tried, self.run.has_validated = 0.0, 0, True

    def report_if_unvalidated(self) -> None:
        if self.critical_sample_radius is not None and not self.run.has_validated:
            self._no_critical_samples("it needs validation data, and no validation ran")

    def _no_critical_samples(self, reason: str) -> None:
        finding = Finding("not_measured", "critical sample ratio", reason, "remove critical_sample_radius=")
        self.report("critical", finding, warn=True)
