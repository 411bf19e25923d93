"""A real number, or a few, for each sample."""

import math
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_nnlab._methods.labels import residuals
from lightning_nnlab._methods.labels.epoch_buffer import EpochBuffer, Table
from lightning_nnlab._methods.labels.scores import LabelScores
from lightning_nnlab._methods.labels.tasks.base import LogitGradient, Task, digest
from lightning_nnlab._torch.batches import tensors_in
from lightning_nnlab._torch.devices import upload

_MOST_COLUMNS = 12  # more are a signal or a picture, that nobody has labelled
_MOST_INPUTS = 128
_FITTED = 3.0


class Regression(Task):
    """A row has the sample's values, its mean prediction, and its inputs if they are few."""

    name, unit, has_logits = "regression", "values", False

    def __init__(self, labels: Tensor, inputs: Tensor) -> None:
        super().__init__(labels)
        self._inputs = inputs

    @classmethod
    def of(cls, field: Tensor, batch: Any = None) -> "Regression | None":
        if field.ndim > 2 or not 0 < math.prod(field.shape[1:]) <= _MOST_COLUMNS or not len(field):
            return None
        values = field.reshape(len(field), -1).cpu().to(torch.float32, copy=True)
        others = [
            x for x in tensors_in(batch) if x is not field and x.ndim in (1, 2) and len(x) == len(field)
        ]
        others = [
            x.reshape(len(field), -1) for x in others if x.is_floating_point() and x.layout == torch.strided
        ]
        others = [x.cpu() for x in others] if sum(x.shape[1] for x in others) <= _MOST_INPUTS else []
        if any(x.shape == values.shape and torch.equal(x.float(), values) for x in others):  # an autoencoder
            return None
        return cls(values, torch.cat([values[:, :0], *others], 1).bfloat16())

    def outputs(self, output: Tensor, variant: bool) -> Tensor | None:
        is_whole = output.numel() == self.labels.numel() and (
            output.ndim == 0 or len(output) == len(self.labels)
        )
        return output.reshape(self.labels.shape) if is_whole else None

    def width(self, outputs: Tensor) -> int:
        return outputs.shape[1]

    @property
    def probed_labels(self) -> Tensor:
        return torch.zeros(self.labels.numel(), dtype=torch.int64)

    def gradient(self, rows: Tensor, gradient: Tensor) -> LogitGradient:
        """Whatever the loss, it moves a prediction towards its target."""
        error, gradient = (
            (rows.float() - upload(self.labels, rows.device)).flatten(),
            gradient.float().flatten(),
        )
        pulled = (gradient != 0) & gradient.isfinite() & error.isfinite()
        is_clear = error.abs() > 0.01 * rows.float().abs().flatten()  # beyond bfloat16's rounding
        return LogitGradient(
            pulled, pulled & is_clear & (error * gradient.sign() < 0), torch.zeros_like(pulled)
        )

    def agreement(self, rows: Tensor) -> float:
        """The share of the values' spread that the rows explain."""
        spread = float((self.labels - self.labels.nanmean(0)).abs().nanmean())
        return 1 - float((self.labels - rows.cpu()).abs().nanmean()) / (spread or math.inf)

    def record(
        self,
        visits: EpochBuffer,
        ids: Tensor,
        outputs: Tensor,
        marks: Tensor | None,
        time: int,
        ignored: Collection[int] = (),
    ) -> None:
        is_known = self.labels.isfinite()
        labels = digest(self.labels.nan_to_num(0).view(torch.int32).long()).where(is_known.any(1), -1).int()
        expected = outputs.float().clone()
        log_p = (
            (expected * 0).sum(1, keepdim=True).expand(-1, 2).half()
        )  # so far only NaN, where the output is
        rows = {"labels": labels, "log_p": log_p, "classes": torch.zeros(len(ids), 2, dtype=torch.int8)}
        rows |= {"value": self.labels.where(is_known, math.nan), "expected": expected, "inputs": self._inputs}
        visits.add_rows(ids, rows, self.width(outputs), marks, time)

    @classmethod
    def prepare(cls, seen: Table) -> float:
        """A value counts as fitted within 3 of the epoch's deviations. The epoch's weight is its precision."""
        errors = (seen["value"] - seen["expected"]).abs_()
        scale = residuals.deviation(errors)
        beyond = (errors / scale).nan_to_num_(0).amax(1, keepdim=True).sub_(_FITTED).clamp_(max=60)
        seen["log_p"] = F.logsigmoid(torch.cat([-beyond, beyond], 1)).half()
        return float((residuals.spread(seen["value"]) / scale).nanmean().clamp(0.1, 10)) ** 2

    @classmethod
    def blend(cls, old: Table, new: Table, share: Tensor, is_first: Tensor, classes: int) -> Table:
        share = share.masked_fill(is_first, 1)[:, None]
        means = {name: old[name].float().lerp(new[name].float(), share) for name in ("log_p", "expected")}
        return {"log_p": means["log_p"].half(), "expected": means["expected"]} | {
            name: new[name] for name in ("value", "inputs")
        }

    @classmethod
    def judge(cls, table: Table, classes: int) -> LabelScores:
        return residuals.score_values(table["value"], table["expected"], table["inputs"])

    @classmethod
    def columns(cls, table: Table, classes: int) -> Table:
        """The tracker's `suggested` is the worst column."""
        column = table["suggested"].long()[:, None]
        given, expected = (table[name].gather(1, column)[:, 0] for name in ("value", "expected"))
        return {"given": given, "suggested": expected} | ({"column": column[:, 0]} if classes > 1 else {})
