"""The table of every sample that has been loaded, and finding those samples again in a new load."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_nnlab._lightning.data.identity.probes import NO_LABEL
from lightning_nnlab._torch.batches import Integers
from lightning_nnlab._torch.hashing import combine
from lightning_nnlab._torch.sets import is_among, pair

PRESENT, TRAINED, NEW, RELABELLED = 1, 2, 4, 8
"""In the training set as the ranks last agreed on it; ever in it; added by the latest arrival; since then."""
_FEWEST_DEPARTED = 1_000_000


class Known(NamedTuple):
    """The columns have one entry for each sample, and are never changed in place."""

    keys: Integers
    """What the callbacks know it by. It never changes, and is never given to another."""
    names: Integers
    """Its latest position or path."""
    contents: Integers
    """0 if unknown."""
    labels: NDArray[np.int32]
    flags: NDArray[np.uint8]

    @classmethod
    def of(cls, names: Integers, contents: Integers | None = None, labels: Any = None) -> "Known":
        contents = np.zeros(len(names), np.int64) if contents is None else contents
        labels = np.full(len(names), NO_LABEL, np.int32) if labels is None else labels
        return cls(names, names, contents, labels, np.zeros(len(names), np.uint8))

    @classmethod
    def joined(cls, parts: list["Known"]) -> "Known":
        parts = [x for x in parts if len(x.keys)] or [cls.of(np.empty(0, np.int64))]
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, zip(*parts, strict=True)))

    def rows(self, which: Any) -> "Known":
        return Known(*(column[which] for column in self))

    def has(self, flag: int) -> NDArray[np.bool_]:
        return self.flags & flag != 0

    def identities(self) -> Integers:
        """For comparing the tables of different ranks."""
        return np.where(self.contents == 0, self.names, self.contents)

    def state_dict(self) -> dict[str, torch.Tensor]:
        """Without the columns that say nothing."""
        idle = {"names": self.keys, "contents": 0, "labels": NO_LABEL}
        columns = self._asdict().items()
        return {
            name: torch.from_numpy(x) for name, x in columns if name not in idle or (x != idle[name]).any()
        }

    @classmethod
    def from_state(cls, state: dict[str, torch.Tensor]) -> "Known":
        columns = {name: x.cpu().numpy() for name, x in state.items()}
        return cls.of(columns["keys"])._replace(**columns)


def match(known: Known, now: Known, recognised: list[slice]) -> Integers:
    """The row in `known` of each sample of `now`, or -1. Names count only in the `recognised` datasets."""
    found, free = np.full(len(now.keys), -1), np.ones(len(known.keys), bool)

    def accept(old: Integers, new: Integers) -> None:
        found[new], free[old] = old, False

    named = np.empty(0, np.int64), np.empty(0, np.int64)
    if recognised:
        old, new = named = pair(known.names, now.names)
        if known.contents.any() and now.contents.any():
            before, after = known.contents[old], now.contents[new]
            agree = (before == after) | (before == 0) | (after == 0)
            old, new = old[agree], new[agree]
        accept(old, new)
    old, new = np.flatnonzero(free & (known.contents != 0)), np.flatnonzero((found < 0) & (now.contents != 0))
    if len(old) and len(new):
        at_old, at_new = pair(known.contents[old], now.contents[new])
        at_old, at_new = old[at_old], new[at_new]
        accept(at_old, at_new)
        # Copies of one input may have different labels, and then the label says which is which.
        if len(doubtful := now.contents[at_new[known.labels[at_old] != now.labels[at_new]]]):
            old, new = (
                old[is_among(known.contents[old], doubtful)],
                new[is_among(now.contents[new], doubtful)],
            )
            found[new], free[old] = -1, True
            for labels in (1, 0):
                old, new = old[free[old]], new[found[new] < 0]
                values = (
                    combine(x.contents[at], labels * x.labels[at]) for x, at in ((known, old), (now, new))
                )
                at_old, at_new = pair(*values)
                accept(old[at_old], new[at_new])
    for part in recognised:
        if (found[part] < 0).all():  # the same rows, all preprocessed in another way
            is_own = (named[1] >= part.start) & (named[1] < part.stop) & free[named[0]]
            accept(named[0][is_own], named[1][is_own])
    return found


def updated(known: Known, now: Known, found: Integers, salt: int) -> Known:
    """The table with the samples of `now` first, in their order, and then those that have left."""
    if not len(known.keys):
        return now
    new, departed = np.flatnonzero(found < 0), np.ones(len(known.keys) + 1, bool)
    departed[found] = False
    keys, flags, labels = known.keys[found], known.flags[found], known.labels[found]
    keys[new] = np.where(is_among(now.keys[new], known.keys), combine(now.keys[new], salt), now.keys[new])
    flags[(labels != now.labels) & (labels != NO_LABEL) & (now.labels != NO_LABEL)] |= RELABELLED
    flags[new], contents = 0, now.contents
    if known.contents.any() and not contents.all():  # they have become too many to read
        contents = np.where((found < 0) | (contents != 0), contents, known.contents[found])
    gone = np.flatnonzero(departed[:-1])
    is_kept = known.has(PRESENT)[gone] | (np.arange(len(gone)) < max(_FEWEST_DEPARTED, len(keys)))
    return Known.joined([Known(keys, now.names, contents, now.labels, flags), known.rows(gone[is_kept])])
