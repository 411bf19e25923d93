"""One class for each sample."""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from lightning_nnlab._methods.labels.epoch_buffer import EpochBuffer, Table, take
from lightning_nnlab._methods.labels.probabilities import two_sided
from lightning_nnlab._methods.labels.scores import LabelScores, score_probabilities
from lightning_nnlab._methods.labels.tasks.base import Task, whole_numbers
from lightning_nnlab._torch.batches import is_distribution

_MOST_VIEWS = 16  # the logits may have rows besides this loader's: other views, or unlabelled samples
_ROUNDING = 1e-3


class Classes(Task):
    """The labels are indices, or one-hot with or without smoothing. The second variant reads the last rows."""

    name, unit = "classes", "labels"

    @classmethod
    def of(cls, field: Tensor, batch: Any = None) -> "Classes | None":
        if field.numel() == len(field):
            return None if (labels := whole_numbers(field)) is None else cls(labels.flatten())
        if not is_distribution(field := field.cpu()):
            return None
        found, second = cls(field.argmax(1)), field.float().topk(2).values[:, 1]
        is_binary_blend = field.shape[1] == 2 and second.max() - second.min() > _ROUNDING
        found.is_mixed = bool(is_binary_blend or (second - field.amin(1)).max() > _ROUNDING)
        return found

    def variants(self, output: Tensor) -> tuple[bool, ...]:
        return (True, False) if output.ndim and len(output) > len(self.labels) else (False,)

    def outputs(self, output: Tensor, variant: bool) -> Tensor | None:
        count = len(self.labels)
        if output.ndim == 0:  # a batch of one, squeezed
            output = output[None]
        if not count <= len(output) <= _MOST_VIEWS * max(count, 16) or any(n != 1 for n in output.shape[2:]):
            return None
        if output.ndim > 2:
            output = output.flatten(1)
        return output if len(output) == count else output[-count:] if variant else output[:count]

    def record(
        self,
        visits: EpochBuffer,
        ids: Tensor,
        outputs: Tensor,
        marks: Tensor | None,
        time: int,
        ignored: Collection[int] = (),
    ) -> None:
        visits.add(ids, two_sided(outputs).clone(), self.labels, marks, time)

    @classmethod
    def judge(cls, table: Table, classes: int) -> LabelScores:
        return score_probabilities(*take(table, slice(None)), table.get("correct"))
