"""Comparing lists of millions of 64-bit hashes, in the time of a sort."""

import numpy as np
from numpy.typing import NDArray

from lightning_nnlab._torch.batches import Integers


def _ordered(values: Integers) -> tuple[Integers, Integers]:
    """The stable order, and the values in it.

    A plain sort is many times faster than an `argsort`, so each value's position rides in its lowest bits.
    """
    if (values[1:] >= values[:-1]).all():
        return np.arange(len(values)), values
    low = (1 << len(values).bit_length()) - 1
    order = values & ~low
    order |= np.arange(len(values))
    order.sort()
    order &= low
    ordered = values[order]
    if len(wrong := np.flatnonzero(ordered[1:] < ordered[:-1])):  # they differ only in those bits
        groups = np.unique(ordered[wrong] & ~low)
        starts, ends = np.searchsorted(ordered, groups), np.searchsorted(ordered, groups | low, side="right")
        tied = np.repeat(ends - (ends - starts).cumsum(), ends - starts) + np.arange((ends - starts).sum())
        within = tied[ordered[tied].argsort(kind="stable")]
        order[tied], ordered[tied] = order[within], ordered[within]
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
    found = at < len(old)
    found &= old.take(at, mode="clip") == new
    return old_order[at[found]], new_order[found]


def _may_be_among(many: Integers, few: Integers) -> NDArray[np.bool_]:
    """A sieve on the last bits, which spares most of a sort."""
    sieve = np.zeros(2**22, bool)
    sieve[few & 2**22 - 1] = True
    return sieve[many & 2**22 - 1]


def is_among(values: Integers, others: Integers) -> NDArray[np.bool_]:
    if not len(others) or not len(values):
        return np.zeros(len(values), bool)
    if len(others) < len(values) / 64:
        found = _may_be_among(values, others)
        found[found] = np.isin(values[found], others)
        return found
    if len(values) < len(others) / 64:
        return np.isin(values, others[_may_be_among(others, values)])
    others, (order, ordered), found = np.sort(others), _ordered(values), np.empty(len(values), bool)
    found[order] = others[np.minimum(np.searchsorted(others, ordered), len(others) - 1)] == ordered
    return found
