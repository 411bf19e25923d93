"""Noticing that new training data has arrived."""

from collections.abc import Callable
from typing import Any

from pytorch_lightning import Trainer
from torch.utils.data import DistributedSampler

from lightning_nnlab._lightning import loop, ranks
from lightning_nnlab._lightning.data import datasets

_ABSENT = object()


class Arrivals:
    """Compares the training data with a record, at the start of each optimiser step.

    Other hooks will not do: a resume can skip the start of an epoch, and loads the data twice. The record is
    the caller's to checkpoint, and starts as an empty dict.
    """

    def __init__(self, warn: Callable[[str, str], None]) -> None:
        self._warn = warn
        self._load: object = None
        self._counts: list[int | None] = []
        self._holders: list[Any] = []
        self._versions: list[str] = []

    def check(self, trainer: Trainer, record: dict[str, Any], forced: bool = False) -> tuple[bool, bool]:
        """Whether the data has grown or changed its `data_version`, and whether any rank is `forced`. Collective."""
        changed = self._look(trainer)
        if not ranks.any_rank(trainer, changed or forced):
            return False, False
        loaders = loop.train_loaders(trainer)
        shared = [
            any(isinstance(x, DistributedSampler) for x in datasets.samplers(loader)) for loader in loaders
        ]
        # A dataset behind a DistributedSampler is the same on all ranks. Otherwise each rank holds a part.
        own = sum(
            n or 0
            for n, whole in zip(self._counts, shared, strict=True)
            if trainer.is_global_zero or not whole
        )
        sizes, versions, triggers = zip(*ranks.gather(trainer, (own, self._versions, forced)), strict=True)
        size, version = sum(sizes), sorted({version for listed in versions for version in listed})
        grown = 0 < record.get("size", 0) < size
        if record.get("ranks") != len(sizes):
            # Behind a sampler that we do not know, each rank may hold all the data, and more ranks are not more data.
            grown &= max(sizes) > record.get("largest", 0)
        # Ranks may learn of one new version at different steps, and it still counts once.
        renewed = bool(record.get("version")) and not set(version) <= set(record["version"])
        record.update(size=size, version=version, ranks=len(sizes), largest=max(sizes))
        return grown or renewed, any(triggers)

    def _look(self, trainer: Trainer) -> bool:
        """Read this rank's data, and say whether there is anything new to compare."""
        loaders = loop.train_loaders(trainer)
        reloaded = loop.current_load(trainer) is not self._load
        reloads = trainer.reload_dataloaders_every_n_epochs > 0  # type: ignore[attr-defined]
        if reloaded:
            self._load, self._counts = loop.current_load(trainer), [datasets.sample_count(x) for x in loaders]
            inner = [part for x in loaders for part in datasets.nested(getattr(x, "dataset", x))]
            self._holders = [loop.datamodule(trainer), *inner]
        elif reloads and None not in self._counts:
            return False  # whatever has changed reaches training with the next load
        elif not reloads and loop.opens_epoch(trainer):
            self._warn_if_unloaded(trainer)
        found = (
            (place, getattr(holder, "data_version", _ABSENT)) for place, holder in enumerate(self._holders)
        )
        versions = [f"{min(place, 1)}:{version}" for place, version in found if version is not _ABSENT]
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
