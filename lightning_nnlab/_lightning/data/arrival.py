"""Noticing that new training data has arrived."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pytorch_lightning import Trainer
from torch.utils.data import DistributedSampler

from lightning_nnlab._lightning import loop, ranks
from lightning_nnlab._lightning.data import datasets


@dataclass
class DataRecord:
    """The training data as last seen, for the caller to checkpoint."""

    size: int = 0
    version: list[str] = field(default_factory=list)
    ranks: int = 0
    largest: int = 0
    """Of the ranks' parts."""


def _holders(trainer: Trainer) -> list[Any]:
    return [loop.datamodule(trainer), *datasets.in_training(trainer)]


def _own_count(trainer: Trainer, loader: Any, count: int | None) -> int:
    """A dataset behind a DistributedSampler is the same on all ranks. Otherwise each rank holds a part."""
    is_shared = any(isinstance(x, DistributedSampler) for x in datasets.samplers(loader))
    return (count or 0) if trainer.is_global_zero or not is_shared else 0


def data_version(trainer: Trainer) -> str:
    return str([x.data_version for x in _holders(trainer) if hasattr(x, "data_version")])


def will_have_grown(trainer: Trainer, record: DataRecord) -> bool:
    """For use as a batch is drawn, where ranks cannot meet. Another draw of the same size is no arrival."""
    return sum(datasets.sample_count(loader) or 0 for loader in loop.train_loaders(trainer)) > record.size


class Arrivals:
    """Compares the training data with a record, at the start of each optimiser step.

    Other hooks will not do: a resume can skip the start of an epoch, and loads the data twice.
    """

    def __init__(self, warn: Callable[[str, str], None]) -> None:
        self._warn = warn
        self._load: object = None
        self._counts: list[int | None] = []
        self._holders: list[Any] = []
        self._versions: list[str] = []

    def check(self, trainer: Trainer, record: DataRecord, forced: bool = False) -> tuple[bool, bool]:
        """Whether the data has grown or changed its `data_version`, and whether any rank is `forced`. Collective."""
        changed = self._look(trainer)
        if not ranks.any_rank(trainer, changed or forced):
            return False, False
        own = sum(map(partial(_own_count, trainer), loop.train_loaders(trainer), self._counts))
        sizes, versions, triggers = zip(*ranks.gather(trainer, (own, self._versions, forced)), strict=True)
        size, version = sum(sizes), sorted({version for listed in versions for version in listed})
        grown = 0 < record.size < size
        if record.ranks != len(sizes):
            # Behind a sampler that we do not know, each rank may hold all the data, and more ranks are not more data.
            grown &= max(sizes) > record.largest
        # Ranks may learn of one new version at different steps, and it still counts once.
        renewed = bool(record.version) and not set(version) <= set(record.version)
        record.size, record.version, record.ranks, record.largest = size, version, len(sizes), max(sizes)
        return grown or renewed, any(triggers)

    def _look(self, trainer: Trainer) -> bool:
        """Read this rank's data, and say whether there is anything new to compare."""
        loaders = loop.train_loaders(trainer)
        reloaded = loop.current_load(trainer) is not self._load
        reloads = trainer.reload_dataloaders_every_n_epochs > 0  # type: ignore[attr-defined]
        if reloaded:
            self._load, self._counts = loop.current_load(trainer), [datasets.sample_count(x) for x in loaders]
            self._holders = _holders(trainer)
        elif reloads and None not in self._counts:
            return False  # whatever has changed reaches training with the next load
        elif not reloads and loop.opens_epoch(trainer):
            self._warn_if_unloaded(trainer)
        holders = enumerate(self._holders)
        versions = [f"{min(at, 1)}:{x.data_version}" for at, x in holders if hasattr(x, "data_version")]
        changed, self._versions = versions != self._versions, versions
        return reloaded or changed

    def _warn_if_unloaded(self, trainer: Trainer) -> None:
        for loader, count in zip(loop.train_loaders(trainer), self._counts, strict=False):
            if count is not None and (now := datasets.sample_count(loader) or 0) > count:
                message = (
                    f"the training set grew from {count} to {now} samples, but the Trainer has not reloaded it, so "
                    "this is not an arrival. Pass Trainer(reload_dataloaders_every_n_epochs=1)"
                )
                self._warn(message, "not_reloaded")
