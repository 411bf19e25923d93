"""One load of some loaders: which rows of which datasets they draw from, and what those rows are known by."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_nnlab._lightning.data import datasets
from lightning_nnlab._lightning.data.identity import columns
from lightning_nnlab._lightning.data.identity.probes import Fields, SampleReader
from lightning_nnlab._lightning.data.identity.reading import MOST_READS, Budget, Reading
from lightning_nnlab._torch.batches import Integers

MOST_SAMPLES = 50_000_000
"""A longer dataset is treated as a stream."""
_GLANCED_INDICES = 4096


class LoaderRows(NamedTuple):
    dataset: Any
    positions: Integers
    """Those that the sampler draws from, ascending."""
    slots: Integers
    """The place of each among the rows of all the readings."""


class Loaded:
    """`loaders[i]` is `None` for a stream. The samplers of the loaders at the places `whole` are not believed."""

    def __init__(
        self,
        loaders: Sequence[Any],
        named: Fields,
        agree: Callable[[bool], bool] = bool,
        whole: Collection[int] = (),
        *,
        checks_ids: bool = True,
    ) -> None:
        data = [getattr(loader, "dataset", None) for loader in loaders]
        leaves = {id(leaf): leaf for dataset in data for leaf in datasets.leaves(dataset)}
        chosen = [_positions(loader, at in whole) for at, loader in enumerate(loaders)]
        parts = [
            [] if at is None else list(datasets.locate(x, at)) for x, at in zip(data, chosen, strict=True)
        ]
        by_leaf: dict[int, list[Integers]] = {key: [] for key in leaves}
        for part in (part for listed in parts for part in listed):
            by_leaf[id(part.leaf)].append(part.rows)
        rows = {key: _distinct(np.concatenate(x) if x[1:] else x[0]) for key, x in by_leaf.items() if x}
        budget = Budget(sum(map(len, rows.values())), agree)
        self.readings = [
            Reading(leaves[key], x, named, budget, checks_ids=checks_ids) for key, x in rows.items()
        ]
        self.ordinals = [at for at, key in enumerate(leaves) if key in rows]
        """The place of each reading's dataset among all, streams included."""
        ends = np.cumsum([len(x) for x in rows.values()]).tolist()
        self.spans = [slice(end - len(x), end) for end, x in zip(ends, rows.values(), strict=True)]
        """The slots of each reading."""
        starts = {key: span.start for key, span in zip(rows, self.spans, strict=True)}
        self.loaders: list[LoaderRows | None] = []
        for dataset, positions, listed in zip(data, chosen, parts, strict=True):
            slots = np.empty(0 if positions is None else len(positions), np.int64)
            for part in listed:
                slots[part.among] = starts[id(part.leaf)] + _places(rows[id(part.leaf)], part.rows)
            self.loaders.append(None if positions is None else LoaderRows(dataset, positions, slots))

    @property
    def size(self) -> int:
        return self.spans[-1].stop if self.spans else 0

    def by_slot(self, of_reading: Callable[[Reading], NDArray[Any]]) -> NDArray[Any]:
        return np.concatenate([of_reading(x) for x in self.readings])


def _positions(loader: Any, is_whole: bool) -> Integers | None:
    if datasets.sample_count(loader) is None or len(loader.dataset) > MOST_SAMPLES:
        return None
    indices = None if is_whole else datasets.chosen_indices(loader)
    if indices is None:
        return np.arange(len(loader.dataset))
    return _distinct(datasets.as_integers(indices) % max(1, len(loader.dataset)))


def _distinct(rows: Integers) -> Integers:
    if (rows[1:] > rows[:-1]).all():
        return rows
    rows = np.sort(rows)
    return rows[np.append(True, rows[1:] != rows[:-1])]


def _places(distinct: Integers, rows: Integers) -> Integers:
    if distinct is rows:
        return np.arange(len(rows))
    if distinct[-1] > 8 * len(rows):
        return np.searchsorted(distinct, rows)
    places = np.empty(distinct[-1] + 1, np.int64)
    places[distinct] = np.arange(len(distinct))
    return places[rows]


class Glance:
    """What can be seen of some loaders' data in a time that does not grow with it. Equal if nothing has changed."""

    def __init__(self, loaders: Sequence[Any]) -> None:
        self.seen: list[Any] = []
        self._held: list[Any] = []  # so that no other object gets one of their ids
        for loader in loaders:
            self.seen.append(count := datasets.sample_count(loader))
            if count:
                self._note_indices(datasets.chosen_indices(loader))
                for part in datasets.nested(loader.dataset):
                    self.seen.append((type(part).__qualname__, len(part)))
                    self._note_indices(part.indices if isinstance(part, datasets.Subset) else None)
                for leaf in filter(len, datasets.leaves(loader.dataset)):
                    self._note_leaf(leaf)

    def _note_indices(self, indices: Any) -> None:
        if isinstance(indices, range) or indices is None:
            self.seen.append(indices)
            return
        rows = columns.spread(len(indices), _GLANCED_INDICES)
        self._held.append(indices)
        self.seen.append(datasets.as_integers(columns.take(indices, rows)).tobytes())
        self.seen.append(id(indices) if len(rows) < len(indices) else None)

    def _note_leaf(self, leaf: Any) -> None:
        if found := columns.find_columns(leaf):
            self._held.append(found)
            self.seen += columns.glance(found, len(leaf))
        else:
            self._held.append(leaf)
            reader = SampleReader(leaf, columns.spread(len(leaf), 4).tolist(), Fields())
            # Another object may differ in any sample, but of a large one only a few would be read anyway.
            self.seen += [id(leaf) if len(leaf) <= MOST_READS else None, *reader.probe(reader.rows)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Glance) and self.seen == other.seen
