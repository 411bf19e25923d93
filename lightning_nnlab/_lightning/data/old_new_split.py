"""Telling the samples of the latest arrival from those that were there before."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Trainer
from torch import Tensor

from lightning_nnlab._lightning import loop, ranks
from lightning_nnlab._lightning.data import datasets, refetch
from lightning_nnlab._torch.batches import Integers
from lightning_nnlab._torch.random_state import keyed_generator

Groups = list[tuple[Integers, Integers]]
Pair = tuple[Any, Any]
KeysByRank = list[list[Tensor]]
"""For each rank and each loader, sorted sample keys. Where all ranks hold the same data it lists one rank."""


@dataclass
class SplitRecord:
    known: KeysByRank = field(default_factory=list)
    new: KeysByRank = field(default_factory=list)


class OldNewSplit:
    """This rank's view of which samples are `known`, and which of those are `new` in this round."""

    def __init__(self, trainer: Trainer, record: SplitRecord) -> None:
        self._keys = datasets.SampleKeys()
        self.sources: list[refetch.RefetchSource] | None = None
        self.known, self.new = _own_part(trainer, record.known), _own_part(trainer, record.new)
        self.load: object = None
        """The load of the data that `look` last read."""

    @property
    def shared(self) -> bool:
        return self.sources is not None and all(source.shared for source in self.sources)

    def look(self, trainer: Trainer, arrived: bool) -> None:
        """Read the loaded data. Samples not seen before are new if they `arrived`, and otherwise count as old."""
        if not arrived and self.load is loop.current_load(trainer):
            return
        self.load, self.sources = loop.current_load(trainer), refetch.sources(trainer)
        present = [self._present(position) for position in range(len(self.sources or ()))]
        known = [*self.known, *[np.empty(0, np.int64)] * len(present)]
        unseen = [now[~np.isin(now, before)] for now, before in zip(present, known, strict=False)]
        if arrived:
            self.new = [np.unique(keys) for keys in unseen]
        self.known = [np.union1d(x, keys) if len(keys) else x for x, keys in zip(known, unseen, strict=False)]

    def record(self, trainer: Trainer) -> SplitRecord:
        """For a checkpoint. Collective."""
        own = list(map(torch.from_numpy, self.known)), list(map(torch.from_numpy, self.new))
        parts = ranks.gather(trainer, own) if ranks.any_rank(trainer, not self.shared) else [own]
        return SplitRecord([known for known, _ in parts], [new for _, new in parts])

    def groups(self, trainer: Trainer, most: int, *key: object) -> Groups:
        """For each loader, the positions of up to `most` old samples and `most` new ones, in a keyed order."""
        self.sources, found = refetch.sources(trainer), []
        rows = zip(self.sources or (), self.new, self.known, strict=False)
        for position, (source, new, known) in enumerate(rows):
            pool = np.unique(source.pool)
            keys = refetch.key_table(self._keys, self.sources or (), position)[pool]
            is_new = np.isin(keys, new)
            old, new = (
                x[torch.randperm(len(x), generator=keyed_generator(*key, position))[:most].numpy()]
                for x in (pool[~is_new & np.isin(keys, known)], pool[is_new])
            )
            found.append((old, new))
        return found

    def coming(
        self, trainer: Trainer, position: int, arrives: bool
    ) -> tuple[refetch.RefetchSource, Integers, Integers] | None:
        """One loader's old and new positions, as they will be once `look` has seen it. `None` without both."""
        if position >= len(self.known) or not (sources := refetch.sources(trainer)):
            return None
        pool = np.unique(sources[position].pool)
        keys = refetch.key_table(self._keys, sources, position)[pool]
        is_new = ~np.isin(keys, self.known[position])
        if not (arrives and is_new.any()):
            is_new = np.isin(keys, self.new[position] if position < len(self.new) else [])
        return (sources[position], pool[~is_new], pool[is_new]) if 0 < is_new.sum() < len(pool) else None

    def pairs(self, trainer: Trainer, groups: Groups, size: int) -> list[Pair]:
        """Batches of old and of new samples, from the first `size` of each of `groups`."""
        sources, olds, news = self.sources or [], [], []
        for position, (source, (old, new)) in enumerate(zip(sources, groups, strict=True)):
            if min(len(old), len(new)) < size:  # this loader has not grown, and serves both groups alike
                old = new = np.resize(old if len(old) else new, size)
            width = min(size, source.batch_size or 1)
            count = size // width if source.batch_size else 1
            plan = [rows.tolist() for x in (old, new) for rows in x[: count * width].reshape(count, width)]
            fetched = refetch.fetch_as_trained(trainer, sources, position, plan)
            olds.append(fetched[:count])
            news.append(fetched[count:])
        return list(zip(refetch.combine(trainer, olds), refetch.combine(trainer, news), strict=False))

    def _present(self, position: int) -> Integers:
        """As `Arrivals` counts them: a sampler that draws only some in each epoch makes none of them new."""
        sources: Sequence[refetch.RefetchSource] = self.sources or ()
        table, source = refetch.key_table(self._keys, sources, position), sources[position]
        return table if datasets.sample_count(source.loader) == len(table) else table[source.pool]


def common_size(trainer: Trainer, groups: Groups) -> tuple[int, bool]:
    """How many samples of each kind every rank is to run, and whether this rank has both kinds. Collective."""
    own = min((size for old, new in groups if (size := min(len(old), len(new))) > 1), default=0)
    return min(filter(None, ranks.gather(trainer, own)), default=0), bool(own)


def _own_part(trainer: Trainer, roster: KeysByRank) -> list[Integers]:
    if len(roster) == trainer.world_size:
        return [keys.cpu().numpy() for keys in roster[trainer.global_rank]]
    return [torch.cat(parts).unique().cpu().numpy() for parts in zip(*roster, strict=False)]
