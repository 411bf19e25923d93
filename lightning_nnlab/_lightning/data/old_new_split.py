"""Batches of the samples that the latest arrival added, and of those that were there before."""

from typing import Any

import numpy as np
from pytorch_lightning import Trainer

from lightning_nnlab._lightning import ranks
from lightning_nnlab._lightning.data import refetch
from lightning_nnlab._lightning.data.identity.known import NEW, RELABELLED, TRAINED
from lightning_nnlab._lightning.data.watch import DataWatch
from lightning_nnlab._torch.batches import Integers
from lightning_nnlab._torch.random_state import derive_seed

Groups = list[tuple[Integers, Integers]]
Pair = tuple[Any, Any]


def old_and_new(
    watch: DataWatch, loader: int, pool: Integers, *, coming: bool = False, of_old_classes: bool = False
) -> tuple[Integers, Integers]:
    """Those positions of `pool`. With `coming`, as they will be once the ranks have agreed on the loaded data."""
    if (rows := watch.look().loaders[loader]) is None:
        return pool[:0], pool[:0]
    flags = np.zeros(len(rows.dataset), np.uint8)
    flags[rows.positions] = watch.catalogue.known.flags[rows.slots] | RELABELLED  # so that none is 0
    drawn = np.zeros(len(flags), bool)
    drawn[pool] = True
    drawn &= flags != 0
    is_new = flags & TRAINED == 0 if coming else flags & NEW != 0
    if of_old_classes:
        labels = np.full(len(flags), -1, np.int32)
        labels[rows.positions] = watch.catalogue.known.labels[rows.slots]
        drawn &= (labels < 0) | np.isin(labels, np.unique(labels[drawn & ~is_new]))
    return np.flatnonzero(drawn & ~is_new), np.flatnonzero(drawn & is_new)


class OldNewSplit:
    def __init__(self, watch: DataWatch) -> None:
        self._watch = watch
        self._sources: list[refetch.RefetchSource] = []

    def groups(self, trainer: Trainer, most: int, *key: object, of_old_classes: bool = False) -> Groups:
        """For each loader, the positions of up to `most` old samples and `most` new ones, in a keyed order."""
        self._sources, found = refetch.sources(trainer) or [], []
        for position, source in enumerate(self._sources):
            old, new = (
                np.random.default_rng(derive_seed(*key, position)).choice(x, min(most, len(x)), replace=False)
                for x in old_and_new(self._watch, position, source.pool, of_old_classes=of_old_classes)
            )
            found.append((old, new))
        return found

    def pairs(self, trainer: Trainer, groups: Groups, size: int) -> list[Pair]:
        """Batches of old and of new samples, from the first `size` of each of `groups`."""
        sources, olds, news = self._sources, [], []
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


def common_size(trainer: Trainer, groups: Groups) -> tuple[int, bool]:
    """How many samples of each kind every rank is to run, and whether this rank has both kinds. Collective."""
    own = min((size for old, new in groups if (size := min(len(old), len(new))) > 1), default=0)
    return min(filter(None, ranks.gather(trainer, own)), default=0), bool(own)
