"""Multi-label: a yes or a no for each tag."""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from lightning_nnlab._methods.labels.epoch_buffer import EpochBuffer, Table
from lightning_nnlab._methods.labels.probabilities import SLOTS
from lightning_nnlab._methods.labels.tasks.base import whole_numbers
from lightning_nnlab._methods.labels.tasks.spots import Spots, encoded


class Tags(Spots):
    """A tag that is NaN or negative is unknown, and is passed over."""

    name, unit = "tags", "sets of tags"

    @classmethod
    def of(cls, field: Tensor, batch: Any = None) -> "Tags | None":
        if (
            field.ndim != 2
            or field.shape[1] < 2
            or (labels := whole_numbers(field.cpu().nan_to_num(-1))) is None
        ):
            return None
        return None if (labels > 1).any() else cls(labels)

    def outputs(self, output: Tensor, variant: bool) -> Tensor | None:
        return output[..., None] if output.shape == self.labels.shape else None

    def record(
        self,
        visits: EpochBuffer,
        ids: Tensor,
        outputs: Tensor,
        marks: Tensor | None,
        time: int,
        ignored: Collection[int] = (),
    ) -> None:
        labels, given, margin, _, rows = self.contest(ids, outputs, ())
        worst, at = margin.topk(min(SLOTS - 1, margin.shape[1]))
        given = given.gather(1, at).clamp_(min=0)
        self.add(visits, ids, rows, labels, (worst, encoded(at, given, 1 - given, 2)), 2, marks, time)

    @classmethod
    def kinds(cls, places: Tensor, given: Tensor) -> Tensor:
        """That a tag is absent is always easy to predict."""
        return places.where(given == 1, -1)

    @classmethod
    def columns(cls, table: Table, classes: int) -> Table:
        found = super().columns(table, classes)
        found["tag"] = found.pop("place")
        return found
