"""Taking over what the callbacks of a format 1 checkpoint knew about the data, each in its own state.

They knew a sample by its position, or by a hash of its path, and kept nothing to check that by but its label.
"""

import os
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from lightning_nnlab._lightning.data.identity.known import NEW, NO_LABEL, PRESENT, TRAINED, Known
from lightning_nnlab._lightning.data.identity.reading import Reading
from lightning_nnlab._lightning.data.identity.sources import ROW_BITS, shows_shifts
from lightning_nnlab._lightning.data.loaded import Loaded
from lightning_nnlab._lightning.data.record import Look, SampleRecord
from lightning_nnlab._torch import sets
from lightning_nnlab._torch.batches import Integers
from lightning_nnlab._torch.hashing import combine
from lightning_nnlab._torch.random_state import derive_seed

REVISION = 1
_NONE = torch.empty(0, dtype=torch.int64)


def inherit(record: SampleRecord, state: dict[str, Any]) -> None:
    """Add one callback's knowledge to a record that has none of its own."""
    if record.revisions and record.format_1 is None:
        return
    found = record.format_1 or dict.fromkeys(("known", "new", "labelled", "labels"), _NONE)
    if (data := state.get("data")) and data["size"] >= record.samples:
        record.samples, record.versions = data["size"], data["version"]
        record.ranks, record.largest = data["ranks"], data["largest"]
    listed = {
        name: [x for rank in state.get("cohorts", {}).get(name, []) for x in rank]
        for name in ("known", "new")
    }
    listed["known"] += [roster[1] for roster in state.get("rosters", [])]
    found |= {
        name: torch.cat([found[name], *(x.cpu() for x in keys)]).unique() for name, keys in listed.items()
    }
    if state.get("rosters") and "labels" in (table := state["tracker"]["_table"]):
        is_own = ~table["marks"]  # and not LabelNoise's
        found |= {"labelled": table["ids"][is_own].cpu(), "labels": table["labels"][is_own].cpu()}
    record.format_1, record.revisions = found, [REVISION]


def first_look(record: SampleRecord, look: Look, loaded: Loaded) -> tuple[Look, Any]:
    """Give the samples of a first `look` their old keys. Also returns `SampleRecord.old_keys`."""
    if not loaded.size:
        return look, None
    old = {name: x.cpu().numpy() for name, x in (record.format_1 or {}).items()}
    table, keys = look.catalogue.known, np.empty(loaded.size, np.int64)
    is_trusted = np.empty(loaded.size, bool)
    for reading, ordinal, span in zip(loaded.readings, loaded.ordinals, loaded.spans, strict=True):
        keys[span] = _old_keys(reading, ordinal)
        is_trusted[span] = _is_folder(reading) or _has_not_moved(reading, ordinal, keys[span], old)
    _, which, counts = np.unique(keys, return_inverse=True, return_counts=True)
    is_trusted &= counts[which] == 1  # files of the same name in two folders shared one history
    own = np.where(is_trusted, keys, combine(table.keys, REVISION))
    # A callback that kept no keys, or had yet to see the latest, leaves only the size to go by.
    is_listed = len(old["known"]) >= max(1, record.samples)
    was_there = is_trusted & sets.is_among(keys, old["known"]) if is_listed else np.ones(len(keys), bool)
    flags = was_there * np.uint8(PRESENT | TRAINED) + sets.is_among(own, old["new"]) * np.uint8(NEW)
    gone = Known.of(np.setdiff1d(old["known"], own))
    lost = int(sets.is_among(keys[~is_trusted], old["known"]).sum())
    gone = gone._replace(names=combine(gone.keys, REVISION))
    catalogue = replace(look.catalogue, known=Known.joined([table._replace(keys=own, flags=flags), gone]))
    order = own[~is_trusted].argsort()
    renamed = torch.from_numpy(np.stack([own[~is_trusted][order], keys[~is_trusted][order]]))
    return Look(catalogue, lost=lost), renamed if len(order) else None


def _is_folder(reading: Reading) -> bool:
    return reading.paths is not None and reading.paths.name == "samples.0" and not reading.paths.is_inner


def _old_keys(reading: Reading, ordinal: int) -> Integers:
    if reading.paths is None or not _is_folder(reading):
        return reading.rows + (ordinal << ROW_BITS)
    root = getattr(reading.leaf, "root", None)
    prefix = os.fspath(root) if isinstance(root, (str, PurePath)) else ""
    paths = map(os.fspath, reading.paths.take(reading.rows))
    names = (path.removeprefix(prefix).replace("\\", "/").lstrip("/") for path in paths)
    return np.fromiter(map(derive_seed, names), np.int64, len(reading.rows))


def _has_not_moved(reading: Reading, ordinal: int, keys: Integers, old: dict[str, Integers]) -> bool:
    own = old["known"][old["known"] >> ROW_BITS == ordinal]
    if len(own) and own.max() - (ordinal << ROW_BITS) >= len(reading.leaf):
        return False
    if reading.labels is None:
        return True
    at_old, at_new = sets.pair(old["labelled"], keys)
    before, after = old["labels"][at_old], reading.labels[at_new]
    if (after < 0).all() or NO_LABEL in after:
        return True
    changed = int((before != after).sum())
    # Rows that have moved change the labels at the end, and corrections change a few anywhere.
    is_corrected = shows_shifts(before[-32:], 1) and int((before[-32:] != after[-32:]).sum()) < 4
    return not changed or (is_corrected and changed < 0.1 * len(before))


def as_keyed_then(record: SampleRecord, keys: Integers) -> Integers:
    """The keys from which `LabelNoise` draws, so that a resumed run keeps its labels."""
    if record.old_keys is None:
        return keys
    own, old = record.old_keys.cpu().numpy()
    at = np.minimum(np.searchsorted(own, keys), len(own) - 1)
    return np.where(own[at] == keys, old[at], keys)
