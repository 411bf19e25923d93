"""Deciding, alike on every rank, whether the training data has changed, and how."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from pytorch_lightning import Trainer

from lightning_nnlab._lightning import ranks
from lightning_nnlab._lightning.data.classes import ClassChange
from lightning_nnlab._lightning.data.identity import sources
from lightning_nnlab._lightning.data.identity.known import NEW, PRESENT, RELABELLED, TRAINED
from lightning_nnlab._lightning.data.record import Catalogue, Change, Look, SampleRecord
from lightning_nnlab._torch.hashing import combine
from lightning_nnlab._torch.random_state import derive_seed
from lightning_nnlab._torch.sets import is_among

_MOST_REVISIONS = 1000


class Report(NamedTuple):
    """What one rank tells the others."""

    samples: int
    """Its own, so that the ranks' add up to the whole."""
    versions: list[str]
    digest: int
    has_changed: bool
    class_change: ClassChange | None
    has_same_sources: bool


def digest(catalogue: Catalogue) -> int:
    """Of the loaded samples, in any order."""
    loaded = catalogue.known.rows(slice(catalogue.size))
    total = int(combine(loaded.keys, loaded.contents + loaded.labels).sum())
    return derive_seed(total, sources.fingerprint(catalogue.sources[: len(catalogue.numbers)]))


def is_pending(catalogue: Catalogue) -> bool:
    """Whether the loaded samples differ from those that the ranks last agreed on."""
    flags, size = catalogue.known.flags & (PRESENT | RELABELLED), catalogue.size
    return bool((flags[:size] != PRESENT).any() or (flags[size:] & PRESENT).any())


def agree(
    trainer: Trainer, record: SampleRecord, look: Look, report: Report, *, is_first_step: bool
) -> SampleRecord:
    """The record with every rank's latest look taken in. It has one more revision if data has arrived. Collective."""
    reports = ranks.gather(trainer, report)
    sizes, versions = [x.samples for x in reports], sorted({x for other in reports for x in other.versions})
    samples, catalogues = sum(sizes), list(record.catalogues)
    grown = 0 < record.samples < samples
    if record.ranks != len(sizes):
        # Behind a sampler that we do not know, each rank may hold all the data, and more ranks are not more data.
        grown &= max(sizes) > record.largest
    # Ranks may learn of one new version at different steps, and it still counts once.
    renewed = bool(record.versions) and not set(versions) <= set(record.versions)
    change, resamples, arrived = record.change, record.resamples, grown or renewed
    if any(x.has_changed for x in reports) or arrived:
        is_shared = len({x.digest for x in reports}) == 1
        catalogues = [look.catalogue] if is_shared else ranks.gather(trainer, look.catalogue)
        found, returned, new = _compare(catalogues)
        classes = next(filter(None, (x.class_change for x in reports)), None)
        if classes is not None and (classes.shifts or len(classes.before) != len(classes.after)):
            found = found._replace(
                shifts_labels=classes.shifts, labels=classes.labels, classes=len(classes.after)
            )
        # Samples that left come back among others that are new, as when a large class is drawn from anew.
        is_redrawn = all(x.has_same_sources for x in reports) and samples == record.samples
        resamples = is_redrawn and (resamples or (not is_first_step and 0 < returned < found.added))
        arrived |= bool(found.relabelled or found.labels or (any(found) and not resamples))
        arrived &= bool(record.revisions)
        change = found if arrived else change
        catalogues = [_settled(x, y if arrived else None) for x, y in zip(catalogues, new, strict=True)]
    revisions = record.revisions
    if arrived or not revisions:
        revision = derive_seed(revisions[-1:], sorted({x.digest for x in reports}), versions, samples)
        revisions = [*revisions[1 - _MOST_REVISIONS :], revision]
    counts = {"samples": samples, "largest": max(sizes), "ranks": len(sizes), "versions": versions}
    return replace(
        record,
        catalogues=catalogues,
        revisions=revisions,
        change=change,
        resamples=resamples,
        format_1=None,
        **counts,  # type: ignore[arg-type]
    )


def _compare(catalogues: Sequence[Catalogue]) -> tuple[Change, int, list[np.ndarray]]:
    """The change, how many of the added samples had been there before, and which of each rank's are new."""
    if len(catalogues) == 1:
        known, size = catalogues[0].known, catalogues[0].size
        present, trained = known.has(PRESENT), known.has(TRAINED)[:size]
        added, relabelled = ~present[:size], present[:size] & known.has(RELABELLED)[:size]
        counts = (int(np.count_nonzero(x)) for x in (added, present[size:], relabelled))
        return Change(*counts), int(np.count_nonzero(added & trained)), [~trained]  # type: ignore[arg-type]
    return _compare_ranks(catalogues)


def _compare_ranks(catalogues: Sequence[Catalogue]) -> tuple[Change, int, list[np.ndarray]]:
    """A sample that has gone from one rank to another has neither come nor left."""
    identities = [x.known.identities() for x in catalogues]
    now = np.unique(np.concatenate([ids[: x.size] for ids, x in zip(identities, catalogues, strict=True)]))
    before, trained, relabelled = (
        np.unique(
            np.concatenate([ids[x.known.has(flag)] for ids, x in zip(identities, catalogues, strict=True)])
        )
        for flag in (PRESENT, TRAINED, RELABELLED)
    )
    added = now[~is_among(now, before)]
    change = Change(len(added), int((~is_among(before, now)).sum()), int(is_among(relabelled, before).sum()))
    new = [~is_among(ids[: x.size], trained) for ids, x in zip(identities, catalogues, strict=True)]
    return change, int(is_among(added, trained).sum()), new


def _settled(catalogue: Catalogue, new: np.ndarray | None) -> Catalogue:
    flags = catalogue.known.flags & np.uint8(TRAINED | NEW if new is None else TRAINED)
    flags[: catalogue.size] |= np.uint8(PRESENT | TRAINED)
    if new is not None:
        flags[: catalogue.size] |= new * np.uint8(NEW)
    return replace(catalogue, known=catalogue.known._replace(flags=flags))
