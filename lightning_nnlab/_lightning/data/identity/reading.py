"""Choosing what to know the samples of one dataset by, and reading that, within a budget."""

import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import TensorDataset

from lightning_nnlab._lightning.data.datasets import is_arrow
from lightning_nnlab._lightning.data.identity import columns as found_in
from lightning_nnlab._lightning.data.identity.columns import Column
from lightning_nnlab._lightning.data.identity.probes import Fields, SampleReader, label_codes, probe_rows
from lightning_nnlab._report.findings import CannotWork
from lightning_nnlab._torch.batches import Integers
from lightning_nnlab._torch.hashing import combine, digest, hash_file, hash_rows, hash_texts
from lightning_nnlab._torch.random_state import derive_seed

_SECONDS, MOST_READS, _MOST_BYTES = 2.0, 50_000, 2**30
_MOST_READS_ON_REQUEST = 1_000_000
_PROBES = 96
_LABEL_WORDS = ("label", "target", "class")
_ID_SALT = derive_seed("id")


@dataclass
class Budget:
    """What may be spent on all the datasets of one load. `None` for `samples` sets no limit."""

    samples: int | None
    agree: Callable[[bool], bool] = bool
    """Makes a choice that rests on a timing the same on all ranks."""

    def allows_reads(self, seconds_each: float) -> bool:
        if self.samples is None:
            return True
        return self.samples <= MOST_READS and self.agree(seconds_each * self.samples < _SECONDS)

    def allows(self, columns: list[Column]) -> bool:
        return self.samples is None or sum(x.cost() for x in columns) * self.samples <= _MOST_BYTES


class Reading:
    """Some rows of a dataset, each with a hash of what it holds if that can be had."""

    def __init__(
        self, leaf: Any, rows: Integers, named: Fields, budget: Budget, *, checks_ids: bool = True
    ) -> None:
        self.leaf, self.rows, self._named, self._budget = leaf, rows, named, budget
        self._share = len(rows) / (budget.samples or len(rows))
        self.probes = probe_rows(rows, max(8, round(_PROBES * self._share)))
        self.contents: Integers | None = None
        self.labels: NDArray[np.int32] | None = None
        self.files: Column | None = None
        """If a path, with any other fields of its entry in `samples`, tells every row from the others."""
        self.is_random = False
        """Whether the contents hold one draw of a random augmentation."""
        self._names: dict[str, Integers] = {}
        self._columns = found_in.find_columns(leaf)
        self.paths = found_in.file_column(self._columns, len(leaf))
        is_folder = self.paths is not None and self.paths.name == "samples.0" and not self.paths.is_inner
        label = self._column("samples.1") if is_folder else self._label_column()
        if label is not None:
            self.labels = _codes(label.take(rows))
        if self.paths is not None and _all_differ(self.file_names(self.root)):
            self.files = self.paths
        self.ids = None if named.sample_id is None else self._read_ids()
        """As the batches will give them."""
        if self.ids is not None:
            self.contents = combine(self.ids, _ID_SALT)
            if checks_ids:
                self._check_unique(self.ids)
        elif self.files is not None:
            self._read_files()
        else:
            self._read_contents(label)

    @cached_property
    def reader(self) -> SampleReader:
        return SampleReader(self.leaf, self.probes, self._named, self._share)

    @cached_property
    def _path_list(self) -> list[str]:
        paths = [] if self.paths is None else self.paths.take(np.arange(len(self.leaf)))
        if os.sep == "/" and type(paths) is list and set(map(type, paths)) == {str}:
            return paths
        return [str(path).replace(os.sep, "/") for path in paths]

    @cached_property
    def root(self) -> str:
        """The start that all the paths share, up to a folder."""
        paths, root = self._path_list, getattr(self.leaf, "root", None)
        if isinstance(root, (str, PurePath)) and str(root) and paths[0].startswith(str(root)):
            shared = paths[0][: len(str(root)) + 1]
        else:
            shared = os.path.commonprefix([min(paths), max(paths)])  # noqa: RUF071 (cut to a folder below)
        return shared[: max(shared.rfind("/"), shared.rfind("\\")) + 1]

    def file_names(self, root: str) -> Integers:
        """For every row of the dataset, a hash of its path below `root`."""
        if root not in self._names:
            paths, names = self._path_list, np.empty(len(self.leaf), np.int64)
            for start in range(0, len(paths), 4096):
                names[start : start + 4096] = hash_texts(paths[start : start + 4096], root)
            self._names[root] = self._with_details(names, np.arange(len(paths)))
        return self._names[root]

    def file_contents(self, rows: Integers) -> Integers:
        hashes = np.array([hash_file(self._path_list[row]) for row in rows.tolist()], np.int64)
        return np.where(hashes == 0, 0, self._with_details(hashes, rows))

    def _with_details(self, hashes: Integers, rows: Integers) -> Integers:
        """Several samples of one file differ in the rest of their entries, as in `(path, label, start)`."""
        for column in self._columns:
            if column.name.startswith("samples.") and column.name not in ("samples.0", "samples.1"):
                hashes = combine(hashes, hash_rows(column.take(rows)))
        return hashes

    def _column(self, name: str) -> Column | None:
        return next((x for x in self._columns if x.name == name), None)

    def _sampled(self, column: Column) -> list[int]:
        return [digest(x) for x in column.take(np.array(self.reader.rows, np.int64))]

    def _label_column(self) -> Column | None:
        """The column that the samples' labels follow. If they contradict it, the rows are in another order."""
        reader = self.reader
        if self._is_plain_tensors():
            return self._column(f"tensors.{(reader.label_field or ['none'])[0]}")
        named = [x for x in self._columns if _is_named_as_label(x)]
        if reader.label_field is None:
            return None
        labels = reader.values("label")
        for column in named + [x for x in self._columns if x.cost() <= 512]:
            values = self._sampled(column)
            follows = column in named and len(set(zip(values, labels, strict=True))) == len(set(values))
            if follows or (values == labels and len(set(labels)) > 1):
                return column
        if named or any(x.is_inner for x in self._columns):
            self._columns, self.paths = [], None
        return None

    def _is_plain_tensors(self) -> bool:
        return type(self.leaf).__getitem__ is TensorDataset.__getitem__ and bool(self._columns)

    def _read_ids(self) -> Integers | None:
        if not self.reader.has_ids:
            return None
        ids = self.reader.values("id")
        column = next((x for x in self._columns if x.cost() <= 1024 and self._sampled(x) == ids), None)
        if column is not None and self._budget.allows([column]):
            return digests(column.take(self.rows))
        if not self._budget.allows_reads(self.reader.seconds_each()):
            return None
        _, self.labels, found = self.reader.read_all(self.rows)
        return found

    def _check_unique(self, ids: Integers) -> None:
        """A sample may be listed twice, to be drawn more often."""
        if _all_differ(ids):
            return
        order = ids.argsort(kind="stable")
        twice = np.flatnonzero(np.diff(ids[order]) == 0)
        for at in twice[found_in.spread(len(twice), 16)]:
            pair = self.rows[order[at : at + 2]].tolist()
            if len(set(self.reader.probe(pair))) > 1:
                raise CannotWork(
                    f"sample_id={self._named.sample_id!r} is not unique: rows {pair[0]} and {pair[1]} of the "
                    f"{type(self.leaf).__name__} are different samples with the same id, and {len(twice):,} ids "
                    "are repeats. Name a field that is different for every sample"
                )

    def _read_files(self) -> None:
        times = []
        for row in self.probes[:8]:
            start = time.perf_counter()
            self.file_contents(np.array([row]))
            times.append(time.perf_counter() - start)
        if self._budget.allows_reads(statistics.median(times)):
            self.contents = self.file_contents(self.rows)

    def _read_contents(self, label: Column | None) -> None:
        reader, budget = self.reader, self._budget
        columns = self._content_columns(label)
        columns = columns if budget.allows(columns) else []
        prefers_columns = self._is_plain_tensors() or is_arrow(self.leaf) or not reader.is_fixed
        may_read = reader.has_content and not (columns and prefers_columns)
        if may_read and budget.samples is None and len(self.rows) > _MOST_READS_ON_REQUEST:
            raise ValueError(
                f"the {len(self.rows):,} samples of the {type(self.leaf).__name__} would all have to be read, and the "
                f"limit is {_MOST_READS_ON_REQUEST:,}. List their ids with ids="
            )
        if may_read and budget.allows_reads(reader.seconds_each()):
            self.contents, self.labels, _ = reader.read_all(self.rows)
            self.is_random = not reader.is_fixed
        elif columns:
            self.contents = np.empty(len(self.rows), np.int64)
            step = max(1, 2**26 // sum(x.cost() for x in columns))
            for start in range(0, len(self.rows), step):
                hashes = [hash_rows(x.take(self.rows[start : start + step])) for x in columns]
                for other in hashes[1:]:
                    hashes[0] = combine(hashes[0], other)
                self.contents[start : start + step] = hashes[0]

    def _content_columns(self, label: Column | None) -> list[Column]:
        """The largest array, list or table. Smaller ones may be weights or counts, which training changes."""
        if self._is_plain_tensors():
            wanted = [f"tensors.{path[0]}" for path in self.reader.content_fields]
            return [x for x in self._columns if x.name in wanted]
        rows, groups = np.array(self.probes, np.int64), dict[int, list[Column]]()
        for column in self._columns:
            if column is not label and not _is_named_as_label(column) and not _is_counter(column.take(rows)):
                groups.setdefault(id(column.holder), []).append(column)
        for group in sorted(groups.values(), key=lambda group: -sum(x.cost() for x in group)):
            distinct = len(set(zip(*(hash_rows(x.take(rows)).tolist() for x in group), strict=True)))
            if 2 * distinct > len(rows):
                return group
        return []


def _is_named_as_label(column: Column) -> bool:
    name = column.name.rpartition(".")[2].lower().strip("_")
    return column.name == "samples.1" or name in ("y", "ys") or any(word in name for word in _LABEL_WORDS)


def _is_counter(values: Any) -> bool:
    hashes = [digest(x) for x in values]
    return len(set(hashes)) == len(hashes) and all(0 <= x < 2**32 for x in hashes)


def _all_differ(values: Integers) -> bool:
    ordered = np.sort(values)
    return not (ordered[1:] == ordered[:-1]).any()


def _numbers(values: Any) -> NDArray[Any] | None:
    """The column as a vector, if it holds one number for each row."""
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = (values.double() if values.is_floating_point() else values).numpy()
    elif not isinstance(values, np.ndarray):
        kinds = set(map(type, values))
        values = (
            np.fromiter(values, np.int64 if kinds == {int} else float, len(values))
            if kinds <= {int, float, bool}
            else None
        )
    is_vector = values is not None and values.dtype.kind in "iubf" and values.size == len(values)
    return values.reshape(-1) if is_vector else None


def digests(values: Any) -> Integers:
    numbers = _numbers(values)
    if numbers is not None and numbers.dtype.kind != "f":
        return numbers.astype(np.int64)
    return np.fromiter(map(digest, values), np.int64, len(values))


def _codes(values: Any) -> Any:
    if (numbers := _numbers(values)) is None:
        return label_codes(hash_rows(values) | -(2**63))
    if numbers.dtype.kind != "f":
        return label_codes(numbers)
    is_whole = (np.abs(numbers) < 2**31) & (numbers == np.floor(numbers))
    return label_codes(
        np.where(is_whole, np.where(is_whole, numbers, 0).astype(np.int64), hash_rows(numbers))
    )
