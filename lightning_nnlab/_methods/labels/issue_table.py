"""The table of label issues: which rows it has, and writing it out."""

import csv
import os
import uuid
import zlib
from collections.abc import Iterable, Mapping, Sequence, Sized
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from fsspec.core import url_to_fs
from numpy.typing import NDArray
from torch import Tensor

from lightning_nnlab._lightning.data import datasets
from lightning_nnlab._methods.labels.tracker import SampleTracker

_ROWS_AT_ONCE = 2**14
_FORMULA = ("=", "+", "-", "@", "\t", "\r")


class LabelIssues(NamedTuple):
    """One entry for each training sample, the most suspect first, as in `label_issues.csv`.

    A sample that was never trained on, or whose label is ignored, comes last: its labels are -1 and its score NaN.
    """

    index: Tensor  # type: ignore[assignment]
    """The sample's position in the training dataset. For a stream, or with `sample_id=`, its id."""
    given: Tensor
    suggested: Tensor
    score: Tensor
    """Higher is more suspect. Above 0, another class is likelier than the given one."""
    flagged: Tensor
    path: list[str] | None = None
    """The sample's file, where the dataset has files."""
    id: list[str] | None = None
    """The sample's id, where ids are strings. `index` is then only a hash of it."""
    loader: Tensor | None = None
    """Which training loader it belongs to, where several have labels."""


class Roster(NamedTuple):
    """The samples of one loader."""

    loader: int
    keys: Tensor
    """Their ids in the tracker."""
    positions: Tensor | None
    """Theirs in the dataset, if a sampler draws from only a part of it."""

    def rows(self) -> Tensor:
        return torch.arange(len(self.keys)) if self.positions is None else self.positions


def rosters(loaders: Sequence[Any], labelled: Sequence[int], keys: datasets.SampleKeys) -> list[Roster]:
    """The samples of the loaders at the positions `labelled`. None at all if one is a stream."""
    data = [getattr(loader, "dataset", None) for loader in loaders]
    sources, found = [source for dataset in data for source in datasets.leaves(dataset)], []
    for at in (at for at in labelled if at < len(loaders)):
        if not datasets.is_indexed(data[at]):
            return []
        table = torch.from_numpy(keys.table(data[at], sources))
        drawn = (getattr(sampler, "indices", None) for sampler in datasets.samplers(loaders[at]))
        indices = next((x for x in drawn if isinstance(x, Sized)), None)
        positions = None if indices is None else torch.as_tensor(indices, dtype=torch.int64).unique()
        found.append(Roster(at, table if positions is None else table[positions], positions))
    return found


def digest(rosters: Sequence[Roster]) -> tuple[int, ...]:
    return tuple(zlib.crc32(roster.keys.numpy()) for roster in rosters)  # type: ignore[arg-type]


def listed(tracker: SampleTracker, rosters: Sequence[Roster]) -> Tensor:
    """The ids of the samples to report on. Without rosters, all that have been seen."""
    return torch.cat([x.keys for x in rosters]) if rosters else tracker.ids


def ranking(tracker: SampleTracker, keys: Tensor) -> Tensor:
    """The order from most suspect to least. Samples with no score come last."""
    return torch.from_numpy(tracker.column("score", keys).neg_().numpy().argsort(kind="stable"))


def files(rosters: Sequence[Roster], loaders: Sequence[Any]) -> list[str] | None:
    """The file of each listed sample, or `None` if no dataset has any."""
    data = [loaders[x.loader].dataset for x in rosters]
    if all(datasets.file_list(source) is None for dataset in data for source in datasets.leaves(dataset)):
        return None

    def of_leaf(leaf: Any) -> NDArray[Any]:
        return np.array([os.fspath(x[0]) for x in datasets.file_list(leaf) or [("",)] * len(leaf)], object)

    parts = zip((datasets.per_sample(x, of_leaf) for x in data), rosters, strict=True)
    return [path for paths, x in parts for path in paths[x.rows().numpy()]]


def issues(
    tracker: SampleTracker, rosters: Sequence[Roster], paths: Sequence[str] | None, names: Mapping[int, str]
) -> LabelIssues:
    index = keys = listed(tracker, rosters)
    order = ranking(tracker, keys)
    if rosters:
        index = torch.cat([x.rows() for x in rosters])
    loader = None
    if len(rosters) > 1:
        loader = torch.cat([torch.full_like(x.keys, x.loader) for x in rosters])[order]
    keys, index = keys[order], index[order]
    score, suggested, flagged, _ = tracker.scores(keys)
    files = None if paths is None else [paths[row] for row in order.numpy()]
    ids = [names.get(key, "") for key in keys.tolist()] if names else None
    given = tracker.column("labels", keys).long()
    return LabelIssues(index, given, suggested, score, flagged, files, ids, loader)


def write_csv(table: LabelIssues, path: str) -> None:
    """Replace the file at `path` in one move, so that a reader or a crash never meets half of it."""
    system, target = url_to_fs(path)
    draft = f"{target}.{uuid.uuid4().hex[:8]}.tmp"
    system.makedirs(target.rpartition("/")[0], exist_ok=True)
    try:
        with system.open(draft, "w", encoding="utf-8", errors="surrogateescape", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            columns = {name: column for name, column in table._asdict().items() if column is not None}
            writer.writerow(columns)
            for start in range(0, len(table.index), _ROWS_AT_ONCE):
                cells = (_cells(name, x[start : start + _ROWS_AT_ONCE]) for name, x in columns.items())
                writer.writerows(zip(*cells, strict=True))
        system.mv(draft, target)
    finally:
        remove(system.unstrip_protocol(draft))


def _cells(name: str, column: Any) -> Iterable[Any]:
    """A spreadsheet would run text that starts like a formula. With ./ in front, a path is still the same path."""
    if not isinstance(column, Tensor):
        guard = "./" if name == "path" else "'"
        return (guard + text if text.startswith(_FORMULA) else text for text in column)
    return (f"{x:.6g}" for x in column.tolist()) if column.is_floating_point() else column.long().tolist()


def remove(path: str) -> None:
    system, target = url_to_fs(path)
    with suppress(FileNotFoundError):
        system.rm_file(target)
