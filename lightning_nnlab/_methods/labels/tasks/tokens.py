"""A label for each token."""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from lightning_nnlab._methods.labels.epoch_buffer import EpochBuffer, Table
from lightning_nnlab._methods.labels.probabilities import SLOTS
from lightning_nnlab._methods.labels.tasks.base import whole_numbers
from lightning_nnlab._methods.labels.tasks.spots import Spots, encoded
from lightning_nnlab._torch.batches import fields


class Tokens(Spots):
    """A token is known by its number among those that have labels, which no padding changes.

    The second variant has the classes before the tokens, as a convolution gives them.
    """

    name, unit = "tokens", "sequences"

    @classmethod
    def of(cls, field: Tensor, batch: Any = None) -> "Tokens | None":
        if field.ndim != 2 or (labels := whole_numbers(field)) is None:
            return None
        for path, mask in fields(batch):
            if path[-1:] == ("attention_mask",) and isinstance(mask, Tensor) and mask.shape == labels.shape:
                labels.masked_fill_(mask.cpu() == 0, -1)
        return cls(labels)

    def variants(self, output: Tensor) -> tuple[bool, ...]:
        return (True, False) if output.ndim == 3 else (False,)

    def outputs(self, output: Tensor, variant: bool) -> Tensor | None:
        if output.ndim == 2 and len(output) == self.labels.numel() and self.labels.shape[1] > 1:
            return output.unflatten(0, self.labels.shape)
        output = output.mT if variant and output.ndim == 3 else output
        return output if output.ndim == 3 and output.shape[:2] == self.labels.shape else None

    def record(
        self,
        visits: EpochBuffer,
        ids: Tensor,
        outputs: Tensor,
        marks: Tensor | None,
        time: int,
        ignored: Collection[int] = (),
    ) -> None:
        labels, given, margin, rival, rows = self.contest(ids, outputs, ignored)
        classes, (worst, at) = self.width(outputs), margin.topk(min(SLOTS - 1, margin.shape[1]))
        codes = encoded((given >= 0).cumsum(1) - 1, given, rival, classes).gather(1, at)
        unpadded = labels.gather(1, (labels < 0).byte().argsort(dim=1, stable=True))
        self.add(visits, ids, rows, unpadded, (worst, codes), classes, marks, time)

    @classmethod
    def columns(cls, table: Table, classes: int) -> Table:
        found = super().columns(table, classes)
        del found["place"]
        return found | {"tokens": cls.disputed_places(table, classes)}
