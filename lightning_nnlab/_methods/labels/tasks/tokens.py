"""A label for each token."""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from lightning_nnlab._methods.labels.epoch_buffer import EpochBuffer, Table
from lightning_nnlab._methods.labels.probabilities import SLOTS
from lightning_nnlab._methods.labels.tasks.base import whole_numbers
from lightning_nnlab._methods.labels.tasks.spots import Spots, encoded
from lightning_nnlab._torch.batches import fields
from lightning_nnlab._torch.devices import upload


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
        labels, margin, rival = self.contest(outputs, ignored)
        classes, is_labelled = self.width(outputs), labels >= 0
        numbers = is_labelled.cumsum(1) - 1
        worst, at = margin.topk(min(SLOTS - 1, margin.shape[1]))
        codes = (upload(encoded(numbers, labels, 0, classes), at.device) + rival).gather(1, at)
        packed = labels.gather(1, (~is_labelled).byte().argsort(dim=1, stable=True))
        self.add(visits, ids, self.witness(ids, labels, margin), packed, (worst, codes), classes, marks, time)

    @classmethod
    def columns(cls, table: Table, classes: int) -> Table:
        found = super().columns(table, classes)
        del found["place"]
        return found | {"tokens": cls.disputed_places(table, classes)}
