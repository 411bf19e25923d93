"""Following samples through a collate function that sorts, drops or repeats them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lightning_nnlab._trainer import batches
from lightning_nnlab.functional._random import borrowed_rng

_TRACES_TO_TRUST = 4


class Reordered(NamedTuple):
    batch: Any
    order: list[int] | None
    """For each row of the batch, which of the fetched samples it is. `None` if that could not be found."""


class TracingCollate:
    """Calls the user's function, in the worker, and says so if the rows are not the samples in order.

    An integer that every sample carries, usually its label, shows whether they are. If not, the function runs
    once more with row numbers in place of that integer.
    """

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self.collate = collate
        self._traced_in_order = 0.0

    def __call__(self, samples: Any) -> Any:
        if type(samples) is not list or self._traced_in_order >= _TRACES_TO_TRUST:
            return self.collate(samples)
        rows = [row for row, sample in enumerate(samples) if sample is not None]
        paths = _integer_fields(samples[rows[0]]) if rows else []
        batch = self.collate(list(samples))  # it may sort the list in place
        vectors = {path: vector.tolist() for path, vector in _vectors(batch).items()}
        columns = [[int(batches.get(samples[row], path)) for row in rows] for path in paths]
        unchanged = list(range(len(samples)))
        if any(column in vectors.values() for column in columns):
            return batch if rows == unchanged else Reordered(batch, rows)
        order = self._trace(samples, paths, vectors)
        if order is None and not any(sorted(x) in map(sorted, vectors.values()) for x in columns):
            # The labels are not integers, or were recoded.
            order = None if self._rearranges(samples, vectors) else rows
        self._traced_in_order += 1 if order == unchanged else -math.inf
        return batch if order == unchanged else Reordered(batch, order)

    def _rearranges(self, samples: list[Any], vectors: dict[Any, list[int]]) -> bool:
        """Given the samples backwards, a function that keeps their order gives the same vectors backwards."""
        try:
            with borrowed_rng():
                again = {path: x.tolist() for path, x in _vectors(self.collate(samples[::-1])).items()}
        except Exception:  # the list is a whole batch's fields, and not its samples
            return False
        pairs = [(x, again[path]) for path, x in vectors.items() if sorted(x) == sorted(again.get(path, []))]
        verdicts = [x[::-1] == y for x, y in pairs if x != x[::-1] and x != list(range(len(x)))]
        return bool(verdicts) and not any(verdicts)

    def _trace(
        self, samples: list[Any], paths: list[batches.Path], vectors: dict[Any, list[int]]
    ) -> list[int] | None:
        for path in paths:

            def numbered(row: int, sample: Any, path: batches.Path = path) -> Any:
                return batches.replace(sample, path, batches.like(batches.get(sample, path), np.array(row)))

            try:
                with borrowed_rng():
                    traced = self.collate(
                        [x if x is None else numbered(row, x) for row, x in enumerate(samples)]
                    )
            except Exception:  # it looks the labels up, and row numbers are not among them
                continue
            for where, vector in _vectors(traced).items():
                order = vector.long().tolist()
                if all(0 <= row < len(samples) and samples[row] is not None for row in order) and vectors.get(
                    where
                ) == [int(batches.get(samples[row], path)) for row in order]:
                    return list(order)
        return None


def _integer_fields(sample: Any) -> list[batches.Path]:
    """Paths of the single integers in a sample. A list of them inside it is a token sequence, not a label."""
    single = [(path, x) for path, x in batches.fields(sample) if path and getattr(x, "ndim", 0) == 0]
    return [path for path, x in single if batches.is_integer(x)]


def _vectors(batch: Any) -> dict[batches.Path, Tensor]:
    tensors = ((path, batches.as_tensor(value)) for path, value in batches.fields(batch))
    return {path: x.flatten() for path, x in tensors if x is not None and x.ndim and x.numel() == len(x)}
