"""Reading a few samples of a dataset, to learn which field is what and whether they are the same each time."""

import statistics
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import default_collate

from lightning_nnlab._lightning.data import batch_fields
from lightning_nnlab._lightning.data.identity.columns import spread
from lightning_nnlab._torch.batches import Integers, Path, fields
from lightning_nnlab._torch.hashing import digest
from lightning_nnlab._torch.random_state import borrowed_rng, derive_seed, seed_cpu
from lightning_nnlab._torch.snapshot import Snapshot

NO_LABEL = -(2**31)
_ID = ("the sample_id function",)
_SECONDS = 0.5
_REPEATS = 8
Sample = dict[Path, int]
"""The hash of each field."""


class Fields(NamedTuple):
    """What the user has said about the fields of a batch."""

    sample_id: batch_fields.Field = None
    target: batch_fields.Field = None


def label_codes(hashes: Any) -> Any:
    """Labels as int32: a class index is itself, and anything else is a negative hash."""
    hashes = np.asarray(hashes, np.int64)
    if hashes.min() >= 0 and hashes.max() < 2**31:
        return hashes.astype(np.int32)
    return np.where((hashes >= 0) & (hashes < 2**31), hashes, -2 - (hashes & 2**30 - 1)).astype(np.int32)


def probe_rows(rows: Integers, count: int) -> list[int]:
    """Of these ascending rows: the last, which any deletion moves, then a spread, then a run before the last."""
    across = spread(len(rows), count // 2)
    across = across[np.argsort(np.arange(len(across)) * 0.618034 % 1)]  # so that any first few are spread too
    run = np.arange(len(rows) - 1, max(len(rows) - count // 2, 0) - 1, -1)
    return list(dict.fromkeys(rows[np.concatenate([run[:1], across, run])].tolist()))


class SampleReader:
    """Hashes samples, with the global generators seeded alike for each, and leaves the dataset as it was.

    Args:
        leaf: The dataset.
        rows: The samples to learn from, as far as the time allows.
        named: The user's names for the fields.
        share: This dataset's share of the time.
    """

    def __init__(self, leaf: Any, rows: list[int], named: Fields, share: float = 1.0) -> None:
        self._leaf, self._named, self._seconds = leaf, named, _SECONDS * share
        self._whole_numbers: dict[Path, bool] = {}
        self._id: Path | None = _ID if callable(named.sample_id) else None
        self._label: Path | None = None
        self._times: list[float] = []
        self._read: dict[int, Sample | None] = {}
        with self._borrowed():
            self.rows = [row for row in self._in_time(rows) if self._sample(row) is not None]
            samples = [self._read[row] or {} for row in self.rows]
            self._content = self._choose_fields(samples)
            repeated = self.rows[:_REPEATS]
            self.is_fixed = all(self._repeats(row, seed=1 + row) for row in self._in_time(repeated))
            """Whether there is no random augmentation."""
            is_repeatable = self.is_fixed or all(map(self._repeats, self._in_time(repeated)))
            if any(
                self._label_of(self._fetch(row, 0)) != self._label_of(self._read[row]) for row in repeated[:4]
            ):
                self._label = None
        if not is_repeatable or (len(samples) > 2 and len(set(map(self._content_of, samples))) == 1):
            self._content = []
        if not samples or any(self._id not in x for x in samples):
            self._id = None

    @property
    def has_content(self) -> bool:
        return bool(self._content)

    @property
    def content_fields(self) -> list[Path]:
        return self._content

    @property
    def label_field(self) -> Path | None:
        return self._label

    @property
    def has_ids(self) -> bool:
        return self._id is not None

    def seconds_each(self) -> float:
        return statistics.median(self._times)

    def probe(self, rows: list[int]) -> Iterator[tuple[int, int]]:
        """The content and label of each row in turn, until the time is up. 0 and `NO_LABEL` if unknown."""
        if missing := [row for row in rows[:1] if row not in self._read]:  # most candidates fail on this one
            with self._borrowed():
                self._sample(missing[0])
        yield from map(self._describe, rows[:1])
        if any(row not in self._read for row in rows):
            with self._borrowed():
                rows = [row for row in self._in_time(rows) if self._sample(row) or True]
        yield from map(self._describe, rows[1:])

    def read_all(self, rows: Integers) -> tuple[Integers, Any, Integers]:
        """The content, label and id of each row."""
        found = np.zeros((3, len(rows)), np.int64)
        with self._borrowed():
            for at, row in enumerate(rows.tolist()):
                sample = self._read.get(row) or self._fetch(row, 0) or {}
                found[:, at] = (
                    self._content_of(sample),
                    *(sample.get(x or (), 0) for x in (self._label, self._id)),
                )
        return found[0], None if self._label is None else label_codes(found[1]), found[2]

    def values(self, what: str) -> list[int]:
        """The `"label"` or `"id"` of each of `self.rows`."""
        path = self._label if what == "label" else self._id
        return [(self._read[row] or {}).get(path or (), 0) for row in self.rows]

    @contextmanager
    def _borrowed(self) -> Iterator[None]:
        with Snapshot(self._leaf, data=True), borrowed_rng("identity"):
            yield

    def _in_time(self, rows: Iterable[int]) -> Iterator[int]:
        end = time.monotonic() + self._seconds
        for count, row in enumerate(rows):
            if count >= 4 and time.monotonic() > end:
                return
            yield row

    def _sample(self, row: int) -> Sample | None:
        if row not in self._read:
            start = time.perf_counter()
            self._read[row] = self._fetch(row, 0) if row < len(self._leaf) else None
            self._times.append(time.perf_counter() - start)
        return self._read[row]

    def _fetch(self, row: int, seed: int) -> Sample | None:
        seed_cpu(seed)
        try:
            sample = self._leaf[row]
        except Exception:  # it may serve only whole batches, or only in a worker
            return None
        values = dict(fields(sample))
        if callable(self._named.sample_id):
            with suppress(Exception):  # it may need the user's own collate function
                (values[_ID],) = self._named.sample_id(default_collate([sample]))
        if not self._whole_numbers:
            self._whole_numbers = {path: _is_whole_number(x) for path, x in values.items()}
            self._id = self._id or _named_field(sample, self._named.sample_id)
            self._label = _named_field(sample, self._named.target)
        return {path: digest(x) for path, x in values.items()}

    def _repeats(self, row: int, seed: int = 0) -> bool:
        return self._content_of(self._fetch(row, seed) or {}) == self._content_of(self._read[row] or {})

    def _choose_fields(self, samples: list[Sample]) -> list[Path]:
        """Find the label. The content is the rest, less counters such as an index, which edits renumber."""
        paths = [path for path in self._whole_numbers if path not in (self._id, _ID)]
        numbers = [path for path in paths if self._whole_numbers[path]]
        distinct = {path: len({x.get(path) for x in samples}) for path in numbers}
        counters = [path for path in numbers if distinct[path] == len(samples) > 4]
        if self._label not in paths:
            named = [path for path in paths if path and str(path[-1]).lower() in batch_fields.LABEL_NAMES]
            second = [(1,)] if (1,) in paths and (len(paths) == 2 or (1,) in numbers) else []
            ranked = [x for x in (*second, *reversed(numbers)) if x not in counters and x]
            self._label = next(iter([*named, *ranked]), None)
        rest = [path for path in paths if path != self._label and any(x.get(path) for x in samples)]
        return [path for path in rest if path not in counters] or (rest if len(rest) > 1 else [])

    def _content_of(self, sample: Sample) -> int:
        return derive_seed(*map(sample.get, self._content)) if sample and self._content else 0

    def _label_of(self, sample: Sample | None) -> int:
        has_label = sample is not None and self._label in sample
        return int(label_codes(sample[self._label])) if has_label else NO_LABEL  # type: ignore[index]

    def _describe(self, row: int) -> tuple[int, int]:
        return self._content_of(self._read[row] or {}), self._label_of(self._read[row])


def _is_whole_number(value: Any) -> bool:
    if isinstance(value, (Tensor, np.ndarray)):
        return all(size == 1 for size in value.shape) and isinstance(value.item(), int)
    return isinstance(value, (int, np.integer))


def _named_field(sample: Any, field: batch_fields.Field) -> Path | None:
    """The default collate function gives a batch its samples' fields. With several loaders, a key comes first."""
    if field is None or callable(field):
        return None
    return batch_fields.find(sample, field) or batch_fields.find(sample, str(field).partition(".")[2])
