"""Recognising a dataset from an earlier load, so that its positions or paths can be trusted."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from lightning_nnlab._lightning.data.identity.probes import NO_LABEL
from lightning_nnlab._lightning.data.identity.reading import Reading
from lightning_nnlab._torch.batches import Integers
from lightning_nnlab._torch.hashing import combine, digest
from lightning_nnlab._torch.sets import is_among

ROW_BITS = 40
_FILE_PROBES = 32
_MOST_RELABELLED = 0.1


class Source(NamedTuple):
    """A dataset as it was when last loaded."""

    number: int
    size: int
    root: str | None
    """Of its files, if its samples are known by their paths."""
    places: list[int]
    """Some rows, or the hashes of some paths."""
    contents: list[int]
    labels: list[int]
    anchor: int = 0
    """The content of row 0, by which it is found among many."""


def names(reading: Reading, source: Source) -> Integers:
    """Each row's position or path, made unique across sources."""
    if source.root is None:
        return reading.rows + (source.number << ROW_BITS)
    return combine(reading.file_names(source.root)[reading.rows], source.number)


def describe(reading: Reading, number: int, before: Source | None) -> Source:
    """`before` is what the dataset was recognised as."""
    size = len(reading.leaf)
    if reading.files is not None:
        root = reading.root if before is None or before.root is None else before.root
        rows = np.array(reading.probes[:_FILE_PROBES])
        places = reading.file_names(root)[rows].tolist()
        return Source(number, size, root, places, reading.file_contents(rows).tolist(), [])
    # Rows that have left the training set must stay checked: they may come back, or turn up in validation.
    last = [] if before is None else before.places[:1]
    places = list(dict.fromkeys([max(reading.probes[:1] + last), *reading.reader.rows]))
    contents, labels = map(list, zip(*reading.reader.probe(places), strict=True))
    return Source(number, size, None, places[: len(contents)], contents, labels, _anchor(reading))


def _anchor(reading: Reading) -> int:
    return next(reading.reader.probe([0]))[0]


def recognise(
    reading: Reading,
    known: Sequence[Source],
    likeliest: int | None = None,
    taken: Collection[int] = (),
    *,
    lenient: bool = False,
    is_same_object: bool = False,
) -> Source | None:
    """The source whose rows this dataset still has, in the same places.

    Args:
        reading: The dataset.
        known: The sources, the latest first.
        likeliest: The number of the one that had its place among the loaders.
        taken: The numbers of those that other datasets have been recognised as.
        lenient: For that one, let the labels decide where the samples cannot.
        is_same_object: It is the very dataset that was that source.
    """
    for source in sorted(known, key=lambda x: x.number != likeliest):
        if source.number in taken or (source.root is None) != (reading.files is None):
            continue
        in_place = source.number == likeliest
        if source.root is not None:
            for root in dict.fromkeys(
                [source.root, reading.root]
            ):  # more folders have come, or all have moved
                if _has_files(reading, source, root, lenient and in_place):
                    return source._replace(root=root)
        elif in_place and lenient:
            if _has_rows(reading, source) or _has_labels(reading, source, is_same_object):
                return source
        elif (in_place or source.anchor == _anchor(reading)) and _has_rows(reading, source):
            return source
    return None


def _has_files(reading: Reading, source: Source, root: str, may_be_unreadable: bool) -> bool:
    paths = reading.file_names(root)
    before = dict(zip(source.places, source.contents, strict=True))
    rows = np.flatnonzero(is_among(paths, np.array(source.places))).tolist()
    expected = [before[int(paths[row])] for row in rows]
    if not rows or not (may_be_unreadable or any(expected)):
        return False
    return all(reading.file_contents(np.array([row]))[0] == x for row, x in zip(rows, expected, strict=True))


def _has_rows(reading: Reading, source: Source) -> bool:
    pairs = zip(reading.reader.probe(source.places), source.contents, strict=False)
    return any(source.contents) and all(now == before for (now, _), before in pairs)


def _has_labels(reading: Reading, source: Source, is_same_object: bool) -> bool:
    """The samples are random, unreadable or differently preprocessed. Labels can still show that no row moved."""
    size = len(reading.leaf)
    if size <= source.places[0]:
        return False
    contents, labels = map(list, zip(*reading.reader.probe(source.places), strict=True))
    changed = sum(now != before for now, before in zip(labels, source.labels, strict=False))
    order = np.argsort(source.places[: len(labels)])
    in_order = np.array(labels)[order][len(order) // 2 :]  # the run of rows at the end
    if any(contents) and any(source.contents):
        is_partly_same = any(now == before for now, before in zip(contents, source.contents, strict=False))
        is_shown = shows_shifts(in_order, len(in_order) // 2) or (is_same_object and size == source.size)
        return is_shown and not changed and not is_partly_same
    if shows_shifts(in_order, 1):
        return changed <= _MOST_RELABELLED * len(labels)
    return not changed and (size == source.size or (is_same_object and size > source.size))


def shows_shifts(labels: Integers, longest: int) -> bool:
    """Whether moving these labels by up to `longest` rows would change many: they are not sorted or periodic."""
    shifts = range(1, max(1, longest) + 1)
    differences = (np.count_nonzero(labels[shift:] != labels[:-shift]) for shift in shifts)
    return len(labels) >= 16 and NO_LABEL not in labels and int(min(differences)) >= len(labels) / 8


def fingerprint(sources: Sequence[Source]) -> int:
    return digest([x.anchor for x in sources])
