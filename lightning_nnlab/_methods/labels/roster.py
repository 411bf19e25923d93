"""Which samples the table of label issues lists, and where each comes from."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_nnlab._lightning.data.identity import columns
from lightning_nnlab._lightning.data.identity.reading import Reading
from lightning_nnlab._lightning.data.loaded import Loaded
from lightning_nnlab._lightning.data.watch import DataWatch
from lightning_nnlab._methods.labels.tracker import SampleTracker


class Roster(NamedTuple):
    """The samples of one loader."""

    loader: int
    keys: Tensor
    """Their ids in the tracker."""
    positions: Tensor | None
    """Theirs in the dataset, if a sampler draws from only a part of it."""

    def rows(self) -> Tensor:
        return torch.arange(len(self.keys)) if self.positions is None else self.positions


Listing = Sequence[Roster]


class Origins(NamedTuple):
    """For each listed sample, what leads to it in the user's own data."""

    paths: list[str] | None = None
    rows: Tensor | None = None
    sources: Tensor | None = None
    classes: Sequence[str] = ()


def rosters(data: DataWatch, labelled: Sequence[int], *, by_id: bool) -> list[Roster]:
    """The samples of the loaders at the positions `labelled`.

    There are none if one is a stream, or if each rank has its own part of the data, so that positions mean nothing.
    """
    if len(data.record.catalogues) > 1:
        return []
    loaders, found = (data.loaded or data.look()).loaders, []
    for at in (at for at in labelled if at < len(loaders)):
        rows, keys = loaders[at], data.ids(at) if by_id else data.present(at)
        if rows is None or keys is None:
            return []
        is_whole = len(rows.positions) == len(rows.dataset)
        found.append(
            Roster(at, torch.from_numpy(keys), None if is_whole else torch.from_numpy(rows.positions))
        )
    return found


def present(data: DataWatch, listing: Listing, *, by_id: bool) -> Tensor | None:
    """The ids of all the ranks' training samples, if they are known."""
    if listing:
        return torch.cat([x.keys for x in listing])
    own = [x.known.keys[: x.size] for x in data.record.catalogues]
    return None if by_id or not own else torch.from_numpy(np.concatenate(own))


def listed(tracker: SampleTracker, listing: Listing) -> Tensor:
    """The ids of the samples to report on. Without rosters, all that have been seen."""
    return torch.cat([x.keys for x in listing]) if listing else tracker.ids


def origins(loaded: Loaded, listing: Listing, classes: list[str]) -> Origins:
    if not listing:
        return Origins(classes=classes)
    slots = np.concatenate([drawn.slots for x in listing if (drawn := loaded.loaders[x.loader])])
    ordinals = dict(zip(loaded.readings, loaded.ordinals, strict=True))
    rows = torch.from_numpy(loaded.by_slot(lambda x: columns.source_rows(x.leaf, x.rows))[slots])
    sources = torch.from_numpy(loaded.by_slot(lambda x: np.full(len(x.rows), ordinals[x], np.int32))[slots])
    has_paths = any(x.paths is not None for x in loaded.readings)
    paths = loaded.by_slot(_paths)[slots].tolist() if has_paths else None
    return Origins(paths, rows, sources if sources.any() else None, classes)


def _paths(reading: Reading) -> np.ndarray:
    paths = [""] * len(reading.rows) if reading.paths is None else reading.paths.take(reading.rows)
    return np.array(list(map(str, paths)), object)
