"""Following samples through a collate function that sorts, drops or repeats them, from its one real call.

A batch holds copies of what its samples held: labels, ids, tokens or pixels. Those show which sample each row is.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_nnlab._torch.batches import as_tensor, fields, get, is_column

Matches = NDArray[np.bool_]
"""(rows of the batch, samples): whether the row could be the sample."""

_CONVINCING = 30 * math.log(2)  # labels that stayed in order against odds of a billion to one
_MOST_UNCHECKED = 256  # samples taken to be in order, before batches that never show it are refused
_PROBES = 64


class Reordered(NamedTuple):
    batch: Any
    order: list[int] | None
    """For each row of the batch, which of the fetched samples it is. `None` if that could not be found."""


class TracingCollate:
    """Calls the user's function, in the worker, and says so if the rows are not the samples in order."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self.collate = collate
        self._evidence = 0.0
        """The log of the odds against the labels having kept their order by chance."""
        self._rearranges = False
        self._unchecked = 0

    def __call__(self, samples: Any) -> Any:
        if type(samples) is not list:
            return self.collate(samples)
        fetched = list(samples)
        try:
            held = _Samples(fetched)  # now, as the function may empty them
        except Exception:
            held = None
        batch = self.collate(samples)
        try:
            order = None if held is None else self._order(held, samples, batch)
        except Exception:
            order = None
        return batch if order == list(range(len(fetched))) else Reordered(batch, order)

    def _order(self, held: "_Samples", after: list[Any], batch: Any) -> list[int] | None:
        if not held.columns:  # nothing to tell samples by: the list is a whole batch's fields, or is empty
            return list(range(len(held.fetched)))
        guess, rows = held.order_in(after), _Rows(batch)
        shown = [x for x in held.singles if [x[at] for at in guess] in rows.singles]
        self._evidence += max(map(_log_arrangements, shown), default=0)
        if shown and self._evidence > _CONVINCING and not self._rearranges:
            order: list[int] | None = guess
        elif not shown and _are_padded_in_order(held, rows, guess):
            order = guess
        elif (matches := _matches(held, rows)) is None:
            order = self._by_codes(held, rows, guess)
        elif len(matches) == len(guess) and matches[range(len(guess)), guess].all() and not self._rearranges:
            order = guess
        else:
            order = _assignment(matches, held)
            self._rearranges |= order != guess
        return None if order is None else [held.positions[at] for at in order]

    def _by_codes(self, held: "_Samples", rows: "_Rows", guess: list[int]) -> list[int] | None:
        """Nothing was copied as it stood. But where class names become numbers, equal names get equal numbers."""
        names = [[x[at] for at in guess] for x in held.singles if 1 < len(set(x)) < len(x)]
        codes = [x for x in rows.singles if len(x) == len(guess) and len(set(x)) > 1]
        pairs = [(name, code) for name in names for code in codes]
        if any(len(set(zip(name, code, strict=True))) == len(set(name)) for name, code in pairs):
            self._unchecked = 0
        else:
            self._rearranges |= any(_class_sizes(name) == _class_sizes(code) for name, code in pairs)
            self._unchecked += len(guess) * (not self._evidence)
        return None if self._rearranges or self._unchecked > _MOST_UNCHECKED else guess


class _Samples:
    """The fields of the samples that are not `None`, each as a list with one value for each sample."""

    def __init__(self, fetched: list[Any]) -> None:
        self.fetched = fetched
        self.positions = [at for at, sample in enumerate(fetched) if sample is not None]
        self.columns: list[list[Any]] = []
        self.singles: list[list[Any]] = []
        """Those that hold one number or string."""
        for path, first in fields(fetched[self.positions[0]]) if self.positions else ():
            if isinstance(first, str) or as_tensor(first) is not None:
                try:
                    self.columns.append(values := [get(fetched[at], path) for at in self.positions])
                except (LookupError, AttributeError, TypeError):  # the samples are not all alike
                    continue
                if all(
                    isinstance(x, (str, int, float)) or math.prod(getattr(x, "shape", [0])) == 1
                    for x in values
                ):
                    self.singles.append([_plain(x) for x in values])

    def order_in(self, after: list[Any]) -> list[int]:
        """Their order in the list that the function was given, which it may have sorted in place."""
        number = {id(self.fetched[at]): n for n, at in enumerate(self.positions)}
        order = [number[id(sample)] for sample in after if id(sample) in number]
        unchanged = list(range(len(self.positions)))
        return order if sorted(order) == unchanged else unchanged

    def arrays(self) -> Iterator[list[Tensor]]:
        for values in self.columns:
            tensors = [x for x in map(as_tensor, values) if x is not None and x.ndim]
            if len(tensors) == len(values) and any(x.numel() > 1 for x in tensors):
                yield [x.detach().cpu() for x in tensors]

    def are_alike(self, first: int, second: int) -> bool:
        pairs: Any = ((values[first], values[second]) for values in self.columns)
        return all(
            a == b if isinstance(a, str) else torch.as_tensor(a).equal(torch.as_tensor(b)) for a, b in pairs
        )


class _Rows:
    """The fields of a batch."""

    def __init__(self, batch: Any) -> None:
        self.leaves = [x for _, x in fields(batch)]
        self.singles = single_values(self.leaves)

    def arrays(self) -> Iterator[Tensor]:
        for tensor in map(as_tensor, self.leaves):
            if tensor is not None and tensor.ndim > 1 and tensor.layout == torch.strided:
                yield tensor.detach().cpu()
                yield tensor.detach().cpu().transpose(0, 1)  # sequences may be padded with time first


def single_values(leaves: Sequence[Any]) -> list[list[Any]]:
    """Those of a batch's leaves that have one number or string for each row."""
    arrays = (x for x in leaves if isinstance(x, (Tensor, np.ndarray)) and x.ndim)
    vectors = [x.reshape(-1).tolist() for x in arrays if math.prod(x.shape) == len(x) > 0]
    return [
        vector if type(vector[0]) is int else [_plain(x) for x in vector]
        for vector in (*vectors, *map(list, filter(is_column, leaves)))
    ]


def _plain(value: Any) -> Any:
    """A number or string that compares equal after the usual cast to float32."""
    value = value.item() if hasattr(value, "item") else value
    return float(np.float32(value)) if isinstance(value, float) and not value.is_integer() else value


def _log_arrangements(values: list[Any]) -> float:
    return math.lgamma(len(values) + 1) - sum(math.lgamma(n + 1) for n in Counter(values).values())


def _class_sizes(values: list[Any]) -> list[int]:
    return sorted(Counter(values).values())


def _are_padded_in_order(held: _Samples, rows: _Rows, order: list[int]) -> bool:
    """Whether the rows of some field start, or end, with sequences of the samples that all differ."""
    for tensors in (x for x in held.arrays() if x[0].ndim == 1):
        sequences = [tensors[at].tolist() for at in order]
        if len(set(map(tuple, sequences))) < len(sequences):
            continue
        for column in (x.tolist() for x in rows.arrays() if x.ndim == 2 and len(x) == len(order)):
            pairs = list(zip(column, sequences, strict=True))
            if all(row[: len(x)] == x for row, x in pairs) or all(row[-len(x) :] == x for row, x in pairs):
                return True
    return False


def _matches(held: _Samples, rows: _Rows) -> Matches | None:
    """What the fields that were copied agree on. The one that tells most rows apart overrules any coincidence."""
    count, found = len(held.positions), []
    for values in held.singles:
        for column in rows.singles:
            if Counter(column) == Counter(values) if len(column) == count else set(column) <= set(values):
                found.append(np.array(column, object)[:, None] == np.array(values, object))
    for tensors in held.arrays():
        columns = [x for x in rows.arrays() if x.ndim == tensors[0].ndim + 1]
        found += [np.stack([_holds(column, x) for x in tensors], 1) for column in columns]
    found = [x for x in found if x.any(1).all() and (len(x) != count or x.any(0).all())]
    if not found:
        return None
    matches, *others = sorted(found, key=lambda x: (len(np.unique(x, axis=0)), len(x) == count), reverse=True)
    for other in others:
        if other.shape == matches.shape and (matches & other).any(1).all():
            matches = matches & other
    return matches


def _holds(column: Tensor, sample: Tensor) -> Matches:
    """Which rows begin with the sample's values. The rest of a row may be padding."""
    corner = tuple(slice(min(a, b)) for a, b in zip(sample.shape, column.shape[1:], strict=True))
    column, sample = column[(slice(None), *corner)], sample[corner].to(column.dtype)
    if not sample.numel():
        return np.ones(len(column), bool)
    spots: Any = np.unravel_index(np.arange(0, sample.numel(), sample.numel() // _PROBES | 1), sample.shape)
    hits = (column[(slice(None), *spots)] == sample[spots]).all(1).numpy()
    for row in hits.nonzero()[0] if hits.sum() > 1 else ():
        hits[row] = torch.equal(column[row], sample)
    return hits


def _assignment(matches: Matches, held: _Samples) -> list[int] | None:
    """The sample of each row, if nothing is left to chance but which of two equal samples is which."""
    order, free = [0] * len(matches), np.ones(matches.shape[1], bool)
    for row in matches.sum(1).argsort(kind="stable"):
        unused = matches[row] & free
        first, *others = (unused if unused.any() else matches[row]).nonzero()[0].tolist()
        if not all(held.are_alike(first, other) for other in others):
            return None
        order[row], free[first] = first, False
    return order
