"""The critical sample ratio of a stranger's module, on one validation batch."""

from typing import Any

from pytorch_lightning import LightningModule, Trainer
from torch import Tensor

from lightning_nnlab._trainer import batches, sharding
from lightning_nnlab.functional._capture import eager
from lightning_nnlab.functional._random import borrowed_rng
from lightning_nnlab.functional.memorization import critical_sample_ratio, evaluating

SAMPLES = 256


def search(
    trainer: Trainer, module: LightningModule, batch: Any, radius: float, most: int
) -> tuple[float, int]:
    """How many of the batch's first `most` samples are critical, and how many were tried."""
    if sharding.is_sharded(trainer):
        raise ValueError("a sharded model cannot be searched. Call critical_sample_ratio on a checkpoint")
    floats = (x for _, x in batches.fields(batch) if isinstance(x, Tensor) and x.is_floating_point())
    if (inputs := next((x[:most] for x in floats if x.ndim > 1), None)) is None:
        raise ValueError(f"the batch has no continuous input to move ({batches.describe(batch)})")

    def logits(x: Tensor) -> Tensor:
        output = module(x)
        path = batches.find(output, "logits") or next(batches.fields(output))[0]
        return batches.get(output, path)

    with eager(), borrowed_rng(), trainer.precision_plugin.forward_context(), evaluating(module):
        return critical_sample_ratio(logits, inputs, radius) * len(inputs), len(inputs)
