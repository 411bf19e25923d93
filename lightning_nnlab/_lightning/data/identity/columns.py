"""The arrays, lists and tables in which a dataset keeps one entry for each sample.

They can be read far faster than the samples, and hold them before any random augmentation.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from operator import itemgetter
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from lightning_nnlab._lightning.data import datasets
from lightning_nnlab._lightning.data.datasets import is_arrow
from lightning_nnlab._torch import internals
from lightning_nnlab._torch.batches import Integers
from lightning_nnlab._torch.hashing import hash_rows

_WIDEST_RECORD = 16
_TEXT_COST, _OBJECT_COST = 300, 20_000
_GLANCE_COST = 2**20


class Column(NamedTuple):
    name: str
    """Such as `"targets"`, `"samples.0"` or `"frame.label"`."""
    holder: Any
    take: Callable[[Integers], Any]
    """The entries of some rows, as a tensor, an array or a list."""
    is_inner: bool = False
    """Whether it belongs to a dataset that this one wraps."""

    def cost(self) -> int:
        """The time to hash one entry, as the bytes of an array that take as long."""
        first = self.take(np.zeros(1, np.int64))
        if isinstance(first, Tensor) or (isinstance(first, np.ndarray) and first.dtype.kind not in "OUS"):
            return max(8, first.nbytes)
        entry = first[0]
        if isinstance(entry, (str, PurePath, int, float)):
            return _TEXT_COST + 2 * len(str(entry))
        return _OBJECT_COST + 4 * _size(entry)


def _size(entry: Any) -> int:
    if isinstance(entry, Mapping):
        return sum(map(_size, entry.values()))
    if isinstance(entry, (list, tuple)):
        return len(entry) * (16 + _size(entry[0])) if entry else 0
    return len(entry) if isinstance(entry, (bytes, str)) else getattr(entry, "nbytes", 0)


def _is_frame(x: Any) -> bool:
    return hasattr(type(x), "iloc")


def _run(rows: Integers) -> slice | None:
    is_run = len(rows) > 0 and rows[-1] - rows[0] + 1 == len(rows) and bool((rows[1:] > rows[:-1]).all())
    return slice(int(rows[0]), int(rows[-1]) + 1) if is_run else None


def take(values: Any, rows: Integers) -> Any:
    """The entries of a tensor, an array or a list. A run of rows is not copied."""
    if (run := _run(rows)) is not None:
        return values[run]
    if isinstance(values, Tensor):
        return values[torch.from_numpy(rows).to(values.device)]
    return values[rows] if isinstance(values, np.ndarray) else [values[row] for row in rows.tolist()]


def _take_field(records: Any, key: Any, rows: Integers) -> Any:
    is_all = len(rows) == len(records) and _run(rows) is not None
    return list(map(itemgetter(key), records if is_all else take(records, rows)))


def _take_from_frame(frame: Any, column: int | None, rows: Integers) -> Any:
    chosen = _run(rows) or rows
    return (frame.iloc[chosen] if column is None else frame.iloc[chosen, column]).to_numpy()


def _take_from_arrow(table: Any, name: str, rows: Integers) -> Any:
    values = table.select_columns([name]).with_format("arrow")[_run(rows) or rows.tolist()].column(0)
    return values.to_pylist() if values.type.num_fields else values.to_numpy()


def _take_through(column: Column, dataset: Any, rows: Integers) -> Any:
    return column.take(datasets.rows_behind(dataset, rows))


def _attributes(leaf: Any) -> dict[str, Any]:
    is_table = isinstance(leaf, (list, tuple, np.ndarray, Tensor)) or is_arrow(leaf)
    own = {} if is_arrow(leaf) else getattr(leaf, "__dict__", {})
    return own | {"": leaf} if is_table else dict(own)


def wrapped(leaf: Any) -> Any:
    """The dataset of the same length inside one that only adds a transform, if it has a single source."""
    inner = [x for x in _attributes(leaf).values() if isinstance(x, Dataset) and x is not leaf]
    inner = [x for x in inner if datasets.is_indexed(x) and len(x) == len(leaf)]  # type: ignore[arg-type]
    return inner[0] if len(inner) == 1 and len(datasets.leaves(inner[0])) == 1 else None


def find_columns(leaf: Any) -> list[Column]:
    held = {id(x): (name, x) for name, x in reversed(_attributes(leaf).items())}
    found = [column for name, x in reversed(held.values()) for column in _columns(name, x, len(leaf))]
    if (inner := wrapped(leaf)) is not None:
        for column in find_columns(datasets.leaves(inner)[0]):
            found.append(Column(column.name, column.holder, partial(_take_through, column, inner), True))
    return found


def _columns(name: str, x: Any, count: int, is_nested: bool = False) -> Iterator[Column]:
    if isinstance(x, (Tensor, np.ndarray)):
        is_plain = isinstance(x, np.ndarray) or (x.layout == torch.strided and not (x.is_nested or x.is_meta))
        if is_plain and x.shape[:1] == (count,):
            yield Column(name, x, partial(take, x))
    elif _is_frame(x) and len(x) == count:
        for at, title in enumerate(x.columns) if x.ndim > 1 else [(None, "")]:
            yield Column(f"{name}.{title}".strip("."), x, partial(_take_from_frame, x, at))
    elif is_arrow(x) and datasets.is_indexed(x) and len(x) == count:
        yield from (Column(f"{name}.{key}", x, partial(_take_from_arrow, x, key)) for key in x.column_names)
    elif isinstance(x, (list, tuple)) and len(x) == count and not _holds_columns(x, count):
        if keys := _record_keys(x[0], x[-1]):
            yield from (Column(f"{name}.{key}", x, partial(_take_field, x, key)) for key in keys)
        else:
            yield Column(name, x, partial(take, x))
    elif isinstance(x, (list, tuple, Mapping)) and len(x) <= _WIDEST_RECORD and not is_nested:
        for key, inner in x.items() if isinstance(x, Mapping) else enumerate(x):
            yield from _columns(f"{name}.{key}", inner, count, is_nested=True)


def _holds_columns(x: Sequence[Any], count: int) -> bool:
    """Two tensors of two samples each, as in a very small `TensorDataset`, are not two samples."""
    return isinstance(x, tuple) and all(isinstance(y, Tensor) and y.shape[:1] == (count,) for y in x)


def _record_keys(first: Any, last: Any) -> list[Any]:
    """The fields of a list of pairs, such as `(path, label)`, or of dicts. A list of tokens has none."""
    if isinstance(first, dict) and isinstance(last, dict):
        return list(first) if first.keys() == last.keys() else []
    if not (isinstance(first, (tuple, list)) and type(last) is type(first) and len(first) == len(last)):
        return []
    is_record = isinstance(first, tuple) or len(set(map(type, first))) > 1
    return list(range(len(first))) if is_record and len(first) <= _WIDEST_RECORD else []


def file_column(columns: Sequence[Column], count: int) -> Column | None:
    """The paths in `samples`, as `ImageFolder` has them, or else the first column of files that exist."""
    for column in sorted(columns, key=lambda x: x.name != "samples.0"):
        ends = column.take(np.array([0, count - 1]))
        if all(isinstance(x, (str, PurePath)) for x in ends) and (
            column.name == "samples.0" or any(map(os.path.isfile, ends))
        ):
            return column
    return None


def source_rows(leaf: Any, rows: Integers) -> Integers:
    """The rows in the user's own table: behind a wrapper, a DataFrame's index, or Hugging Face's `select`."""
    if (inner := wrapped(leaf)) is not None:
        return source_rows(datasets.leaves(inner)[0], datasets.rows_behind(inner, rows))
    for x in _attributes(leaf).values():
        if _is_frame(x) and len(x) == len(leaf) and x.index.dtype.kind in "iu":
            return datasets.as_integers(x.index.to_numpy()[rows])
        if is_arrow(x) and len(x) == len(leaf) and (mapping := internals.arrow_indices(x)) is not None:
            return datasets.as_integers(mapping.column(0).to_numpy()[rows])
    return rows


def spread(count: int, most: int) -> Integers:
    """At `most` so many evenly spaced numbers below `count`, with the first and the last."""
    return np.linspace(0, count - 1, min(count, max(2, most))).round().astype(np.int64)


def glance(columns: Sequence[Column], count: int) -> list[Any]:
    """Values that change if the columns are replaced, or if most edits are made in place. The time is bounded."""
    found: list[Any] = []
    for column in columns:
        holder = column.holder
        if isinstance(holder, Tensor):
            found.append((holder.data_ptr(), 0 if holder.is_inference() else internals.version_of(holder)))
        else:
            found.append(holder.ctypes.data if isinstance(holder, np.ndarray) else id(holder))
        if not is_arrow(holder):  # which cannot be edited
            rows = spread(count, _GLANCE_COST // len(columns) // column.cost())
            found.append(hash_rows(column.take(rows)).tobytes())
    return found
