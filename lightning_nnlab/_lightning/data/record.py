"""The one record of which samples a model has trained on, as checkpoints hold it."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from lightning_nnlab._lightning.data import classes
from lightning_nnlab._lightning.data.identity import known as tables
from lightning_nnlab._lightning.data.identity import sources
from lightning_nnlab._lightning.data.identity.known import NO_LABEL, PRESENT, Known
from lightning_nnlab._lightning.data.identity.sources import Source
from lightning_nnlab._lightning.data.loaded import Loaded

CHECKPOINT_KEY = "nnlab_samples"
_MOST_SOURCES = 1000


class Change(NamedTuple):
    """One arrival, over all ranks."""

    added: int = 0
    removed: int = 0
    relabelled: int = 0
    shifts_labels: bool = False
    labels: list[int] | None = None
    """Where classes have moved, come or gone: the new label of each old one, or -1."""
    classes: int = 0


@dataclass(frozen=True)
class Catalogue:
    """One rank's samples. The first `size` rows of `known` are those that it has loaded."""

    known: Known = field(default_factory=lambda: Known.joined([]))
    size: int = 0
    sources: list[Source] = field(default_factory=list)
    """The latest first."""
    numbers: dict[int, int] = field(default_factory=dict)
    """The source at each place among the loaders' datasets."""
    classes: list[str] = field(default_factory=list)

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {"known": self.known.state_dict(), "sources": list(map(tuple, self.sources))}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Catalogue":
        listed = [Source(*x) for x in state["sources"]]
        return replace(cls(**state), known=Known.from_state(state["known"]), sources=listed)


class Look(NamedTuple):
    """What a load has shown."""

    catalogue: Catalogue
    class_change: classes.ClassChange | None = None
    lost: int = 0
    """How many samples could not be followed, since their rows have moved."""
    has_same_sources: bool = False


@dataclass
class SampleRecord:
    """Shared by all the callbacks of a Trainer, and kept by them from one fit to the next."""

    catalogues: list[Catalogue] = field(default_factory=list)
    """One for each rank, or one for all if they hold the same data."""
    revisions: list[int] = field(default_factory=list)
    """A hash for the first data and for each arrival. A callback stores the last that it has dealt with."""
    change: Change = field(default_factory=Change)
    samples: int = 0
    """On all ranks together."""
    largest: int = 0
    """Of the ranks' parts."""
    ranks: int = 0
    versions: list[str] = field(default_factory=list)
    resamples: bool = False
    """Whether each load is another draw from the same data."""
    format_1: dict[str, Any] | None = None
    """What the callbacks of a format 1 checkpoint knew, until the data has been seen."""
    old_keys: Any = None
    """`(2, n)`: the samples whose keys differ from format 1's, ascending, and those keys."""

    def state_dict(self) -> dict[str, Any]:
        return vars(self) | {
            "catalogues": [x.state_dict() for x in self.catalogues],
            "change": tuple(self.change),
        }

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        vars(self).update(vars(SampleRecord()))
        if state is not None:
            catalogues = list(map(Catalogue.from_state, state["catalogues"]))
            vars(self).update(state, catalogues=catalogues, change=Change(*state["change"]))

    def catalogue_of(self, rank: int, world_size: int) -> Catalogue:
        """On another number of ranks, each starts from what all of them knew."""
        if len(self.catalogues) in (1, world_size):
            return self.catalogues[rank % len(self.catalogues)]
        if not self.catalogues:
            return Catalogue()
        known = Known.joined([x.known for x in self.catalogues])
        distinct = np.sort(np.unique(known.keys, return_index=True)[1])
        listed = [source for x in self.catalogues for source in x.sources]
        return replace(self.catalogues[0], known=known.rows(distinct), size=0, sources=listed)


def table_of(loaded: Loaded, described: list[Source]) -> Known:
    parts = zip(loaded.readings, described, strict=True)
    return Known.joined([Known.of(sources.names(x, source), x.contents, x.labels) for x, source in parts])


def look(
    before: Catalogue, loaded: Loaded, class_names: list[str], previous: Loaded | None, *, lenient: bool
) -> Look:
    """Find the samples of `before` in a new load. `previous` is the last load of this fit."""
    objects = {} if previous is None else dict(zip(previous.ordinals, previous.readings, strict=True))
    described: list[Source] = []
    recognised: list[slice] = []
    unused = max((x.number for x in before.sources), default=-1) + 1
    for reading, ordinal, span in zip(loaded.readings, loaded.ordinals, loaded.spans, strict=True):
        is_same = ordinal in objects and objects[ordinal].leaf is reading.leaf
        arguments = reading, before.sources, before.numbers.get(ordinal), {x.number for x in described}
        if (source := sources.recognise(*arguments, lenient=lenient, is_same_object=is_same)) is None:
            number = max(unused, ordinal)
            unused = number + 1
        else:
            number = source.number
            recognised.append(span)
        described.append(sources.describe(reading, number, source))

    known, now = before.known, table_of(loaded, described)
    found = tables.match(known, now, recognised) if len(known.keys) else np.full(len(now.keys), -1)
    step = 1 if class_names != before.classes else max(1, len(found) // 10_000)
    old, new = known.labels[found[::step][found[::step] >= 0]], now.labels[::step][found[::step] >= 0]
    if class_change := classes.compare(before.classes, class_names, old, new):
        known = known._replace(labels=class_change.translate(known.labels))
    elif len(old) > 16 and np.count_nonzero((old < 0) != (new < 0)) > 0.9 * len(old):
        known = known._replace(labels=np.full_like(known.labels, NO_LABEL))  # names before, and indices now

    numbers = dict(zip(loaded.ordinals, (x.number for x in described), strict=True))
    others = [x for x in before.sources if x.number not in numbers.values()][:_MOST_SOURCES]
    table = tables.updated(known, now, found, unused + len(known.keys))
    catalogue = Catalogue(table, loaded.size, described + others, numbers, class_names or before.classes)
    is_same = [x[:2] for x in described] == [x[:2] for x in before.sources[: len(described)]]
    return Look(catalogue, class_change, _lost(before, catalogue, now, found), is_same)


def _lost(before: Catalogue, after: Catalogue, now: Known, found: Any) -> int:
    """Samples that may still be there, in a dataset that has taken the place of theirs."""
    gone = set(before.numbers.values()) - set(after.numbers.values())
    fresh = set(after.numbers.values()) - {x.number for x in before.sources}
    if not (gone and fresh):
        return 0
    left = after.known.rows(slice(after.size, None))
    left = left.rows(left.has(PRESENT))
    could_be_found = left.contents.all() and now.contents[found < 0].all()
    return 0 if could_be_found and (found >= 0).any() else len(left.keys)
