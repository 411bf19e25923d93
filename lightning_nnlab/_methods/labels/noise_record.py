"""`LabelNoise`'s record of the labels that it has changed."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_nnlab._lightning.follower import FollowerState
from lightning_nnlab._torch.batches import Integers


class CorruptedLabels(NamedTuple):
    """One entry for each label that training has seen changed, in order of `loader` and `index`."""

    index: Tensor  # type: ignore[assignment]
    """The sample's position in the training dataset. For a stream, its id."""
    true: Tensor
    given: Tensor
    position: Tensor
    """Which of the sample's labels it is, where it has several. For a mask's region it is the true class."""
    loader: Tensor
    """Which training loader it came from, when there are several. Otherwise 0."""


NO_ROWS = torch.empty(0, len(CorruptedLabels._fields) + 1, dtype=torch.int64)
"""The record as checkpoints hold it: a column for each field of `CorruptedLabels`, then the sample's id."""
_WAITING_LABELS = 2**18


@dataclass
class NoiseState(FollowerState):
    num_classes: int | None = None
    corrupted: Tensor = field(default_factory=NO_ROWS.clone)
    quantiles: Tensor | None = None
    """Of real-valued targets. `corrupted` then holds the bits of their float64 values."""


def as_columns(state: NoiseState) -> CorruptedLabels:
    found = CorruptedLabels(*state.corrupted.T[:-1].clone(memory_format=torch.contiguous_format))
    if state.quantiles is None:
        return found
    return found._replace(true=found.true.view(torch.float64), given=found.given.view(torch.float64))


def merged(blocks: Sequence[Tensor]) -> Tensor:
    """The rows of all blocks in order, keeping the latest for each label."""
    rows = torch.cat(list(blocks)).numpy()
    rows = rows[np.lexsort(rows.T[3:])]  # stable, by id, loader and position
    rows = rows[np.append((rows[1:, 3:] != rows[:-1, 3:]).any(1), True)[: len(rows)]]
    return torch.from_numpy(rows[np.lexsort(rows.T[[3, 0, 4]])])


def moved(rows: Tensor, loader: int, positions: Integers, ids: Integers) -> Tensor:
    """The record once this loader has these ids at these positions. Samples that have gone are left out."""
    order, found = ids.argsort(kind="stable"), rows.numpy().copy()
    at = order[np.minimum(np.searchsorted(ids[order], found[:, -1]), len(ids) - 1)]
    is_own = found[:, -2] == loader
    found[is_own, 0] = positions[at[is_own]]
    return merged([torch.from_numpy(found[~is_own | (ids[at] == found[:, -1])])])


class NoiseRecord:
    """Keeps batches as they come, and compares them in bulk into `state.corrupted`."""

    def __init__(self) -> None:
        self._waiting: dict[tuple[int, int], list[tuple[Integers, ...]]] = defaultdict(list)
        self._size = 0
        self._counts = np.zeros(2)

    def add(
        self,
        state: NoiseState,
        loader: int,
        indices: Integers,
        ids: Integers,
        true: Integers,
        given: Integers,
        chances: int,
    ) -> None:
        """`true` and `given` are (samples, labels of each), of which `chances` could have been changed.

        They are copied, as the module may edit its batch.
        """
        self._counts[1] += chances
        self._waiting[loader, true.shape[1]].append((indices, ids.copy(), true.copy(), given.copy()))
        self._size += max(true.size, 64)
        if self._size > max(_WAITING_LABELS, len(state.corrupted)):  # so the sorting stays in proportion
            self.settle(state)

    def settle(self, state: NoiseState) -> None:
        blocks = []
        for (loader, _), waiting in self._waiting.items():
            indices, ids, true, given = (np.concatenate(column) for column in zip(*waiting, strict=True))
            rows, positions = np.nonzero(true != given)
            columns = indices[rows], true[rows, positions], given[rows, positions], positions
            blocks.append(torch.from_numpy(np.stack([*columns, np.full_like(rows, loader), ids[rows]], 1)))
            self._counts[0] += len(rows)
        if blocks:
            state.corrupted = merged([state.corrupted, *blocks])
        self._waiting.clear()
        self._size = 0

    def take_counts(self, state: NoiseState) -> NDArray[np.float64]:
        """How many labels were changed, and how many seen, since the last call."""
        self.settle(state)
        counts, self._counts = self._counts, np.zeros(2)
        return counts
