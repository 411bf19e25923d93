"""Comparing lists of millions of 64-bit hashes, in the time of a sort."""

import numpy as np
from numpy.typing import NDArray

from lightning_nnlab._torch.batches import Integers


def _ordered(values: Integers) -> tuple[Integers, Integers]:
    """The stable order, and the values in it. The sort that is not stable is several times faster."""
    if (values[1:] >= values[:-1]).all():
        return np.arange(len(values)), values
    ordered = values[order := values.argsort()]
    tied = np.flatnonzero(ordered[1:] == ordered[:-1])
    tied = np.union1d(tied, tied + 1)
    order[tied] = order[tied][np.lexsort([order[tied], ordered[tied]])]
    return order, ordered


def pair(old: Integers, new: Integers) -> tuple[Integers, Integers]:
    """Positions in `old` and in `new` that hold equal values. Where a value repeats, they pair off in order."""
    common = min(len(old), len(new))
    if np.array_equal(old[:common], new[:common]):
        return (same := np.arange(common)), same
    (old_order, old), (new_order, new) = _ordered(old), _ordered(new)
    at = np.searchsorted(old, new)
    if (new[1:] == new[:-1]).any():
        at += np.arange(len(new)) - np.searchsorted(new, new)
    found = (at < len(old)) & (old[np.minimum(at, len(old) - 1)] == new)
    return old_order[at[found]], new_order[found]


def is_among(values: Integers, others: Integers) -> NDArray[np.bool_]:
    if not len(others) or not len(values):
        return np.zeros(len(values), bool)
    others, (order, ordered), found = np.sort(others), _ordered(values), np.empty(len(values), bool)
    found[order] = others[np.minimum(np.searchsorted(others, ordered), len(others) - 1)] == ordered
    return found
