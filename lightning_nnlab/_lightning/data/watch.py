"""Keeping the record of samples up to date through one fit. A Trainer has one watch, which its callbacks share."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from pytorch_lightning import Trainer
from torch.utils.data import DistributedSampler

from lightning_nnlab._lightning import logs, loop, ranks, summary
from lightning_nnlab._lightning.data import arrival, classes, datasets, format_1, leaks
from lightning_nnlab._lightning.data.identity.probes import Fields
from lightning_nnlab._lightning.data.loaded import Glance, Loaded
from lightning_nnlab._lightning.data.record import Catalogue, Look, SampleRecord, look
from lightning_nnlab._torch.batches import Integers
from lightning_nnlab._torch.ranks import Ballot

Warn = Callable[[str, str], None]
"""Takes a message and its topic."""
NO_KEY = np.iinfo(np.int64).min
_WATCHES: "WeakKeyDictionary[Trainer, DataWatch]" = WeakKeyDictionary()


@contextmanager
def watching(trainer: Trainer, record: SampleRecord, named: Fields) -> Iterator["DataWatch"]:
    """The Trainer's watch, with the first `record` that knows any data. Enter it in `setup("fit")`. Collective."""
    name = ranks.gather(trainer, uuid.uuid4().hex)[0]
    watch = _WATCHES.get(trainer) or DataWatch(trainer, record, name)
    if record.revisions and not watch.record.revisions:
        vars(watch.record).update(vars(record))
    watch.named = Fields(*(own if own is not None else x for own, x in zip(watch.named, named, strict=True)))
    _WATCHES[trainer], watch.users = watch, watch.users + 1
    try:
        yield watch
    finally:
        watch.users -= 1
        if not watch.users:
            del _WATCHES[trainer]


def watch_of(trainer: Trainer) -> "DataWatch":
    return _WATCHES[trainer]


class DataWatch:
    """`look` reads this rank's data, at any time. `check` has the ranks agree on it, before an optimiser step."""

    def __init__(self, trainer: Trainer, record: SampleRecord, name: str) -> None:
        self.trainer, self.record, self.named, self.users = trainer, record, Fields(), 0
        self.moves_head = False
        """Whether a callback sees to it that the model follows its classes."""
        self._name = name
        self._arrivals, self._choices = self.ballot("arrivals"), self.ballot("choices")
        self._warned: set[str] = set()
        self._checked: int | None = None
        self._vote: tuple[int | None, bool] = None, False
        self.start_over()

    def start_over(self) -> None:
        """The record has been replaced by a checkpoint's."""
        self.loaded: Loaded | None = None
        self._look: Look | None = None
        self._glance: Glance | None = None
        self._validation: tuple[int, Glance] | None = None
        self._tables: dict[int, Integers] = {}
        self._whole: set[int] = set()
        self._looked: tuple[object, int, list[str]] = None, -1, []
        self._load: object = None
        self._counts: list[int | None] = []
        self._holders: list[Any] = []
        self._versions: list[str] = []
        self._digest, self._is_unreported, self._is_due = 0, False, False

    def ballot(self, topic: str) -> Ballot:
        return Ballot(f"{self._name}/{topic}" if self.trainer.world_size > 1 else None)

    @property
    def catalogue(self) -> Catalogue:
        """This rank's samples, as of the latest look."""
        if self._look is not None:
            return self._look.catalogue
        return self.record.catalogue_of(self.trainer.global_rank, self.trainer.world_size)

    def look(self, *, again: bool = False) -> Loaded:
        """Read the loaded data, if a glance shows that it has changed. It glances once an epoch, unless `again`."""
        trainer = self.trainer
        loaders, versions = loop.train_loaders(trainer), self._read_versions(self._find_holders())
        moment = loop.current_load(trainer), trainer.current_epoch, versions
        if self.loaded is not None and moment == self._looked and not again:
            return self.loaded
        glance = Glance(loaders)
        if self.loaded is None or glance != self._glance or versions != self._looked[2]:
            self._read(loaders, lenient=set(versions) <= set(self.record.versions))
        self._glance, self._looked = glance, moment
        return self.loaded  # type: ignore[return-value]

    def _read(self, loaders: list[Any], *, lenient: bool) -> None:
        loaded = Loaded(loaders, self.named, self._choices.first, self._whole)
        names = datasets.class_names([*datasets.in_training(self.trainer), loop.datamodule(self.trainer)])
        found, old_keys = (
            look(self.catalogue, loaded, names, self.loaded, lenient=lenient),
            self.record.old_keys,
        )
        if self.record.format_1 is not None and self._look is None:
            found, old_keys = format_1.first_look(self.record, found, loaded)
        elif self._look is not None and self._is_unreported:
            earlier = self._look
            found = found._replace(
                class_change=found.class_change or earlier.class_change, lost=found.lost + earlier.lost
            )
        self._digest, self.record.old_keys = arrival.digest(found.catalogue), old_keys
        self.loaded, self._look, self._tables, self._is_unreported = loaded, found, {}, True
        if self.trainer.world_size == 1:
            self.record.catalogues = [found.catalogue]

    def table(self, loader: int) -> Integers | None:
        """The key at each position of a training loader's dataset, as the same object until the data changes."""
        if loader not in self._tables and (rows := (self.loaded or self.look()).loaders[loader]) is not None:
            table = np.full(len(rows.dataset), NO_KEY)
            table[rows.positions] = self.present(loader)
            self._tables[loader] = table
        return self._tables.get(loader)

    def present(self, loader: int) -> Integers | None:
        """The key at each position that a training loader draws from. `None` for a stream."""
        rows = (self.loaded or self.look()).loaders[loader]
        return None if rows is None else self.catalogue.known.keys[rows.slots]

    def ids(self, loader: int) -> Integers | None:
        """The `sample_id` at each position that the loader draws from, if they could all be read."""
        loaded = self.loaded or self.look()
        if (rows := loaded.loaders[loader]) is None or any(x.ids is None for x in loaded.readings):
            return None
        return loaded.by_slot(lambda x: x.ids)[rows.slots]  # type: ignore[arg-type, return-value]

    def keys(self, loader: int, positions: Integers) -> Integers | None:
        """Those of one batch. The dataset may have grown, and a sampler may draw what it did not list."""
        for attempt in range(3):
            if (table := self.table(loader)) is None:
                return None
            is_inside = len(table) == len(self.loaded.loaders[loader].dataset)  # type: ignore[union-attr]
            if is_inside and (keys := table[positions]).min(initial=0) != NO_KEY:
                return keys
            if attempt:
                self._whole.add(loader)
            self._glance = None
            self.look(again=True)
        raise ValueError("the length of the dataset changes from one call to the next")

    def check(self, warn: Warn) -> None:
        """Bring the record up to date, once for each optimiser step. The ranks meet only if one has news.

        Other hooks will not do: a resume can skip the start of an epoch, and loads the data twice.
        """
        batch = self.trainer.fit_loop.epoch_loop.total_batch_idx
        if batch == self._checked:
            return
        if batch != self._vote[0]:  # a monitor may fail further on, and the next callback then asks again
            self._note_loads(warn)
            self._vote = batch, self._arrivals.poll(self._is_due)
        if self._vote[1]:
            self._meet(warn)
        self._checked = batch

    def _find_holders(self) -> list[Any]:
        return [loop.datamodule(self.trainer), *datasets.in_training(self.trainer)]

    @staticmethod
    def _read_versions(holders: list[Any]) -> list[str]:
        return [
            f"{min(at, 1)}:{x.data_version}" for at, x in enumerate(holders) if hasattr(x, "data_version")
        ]

    def _note_loads(self, warn: Warn) -> None:
        """Whatever is changed in place reaches training with the next load, unless the data is a stream."""
        trainer, load = self.trainer, loop.current_load(self.trainer)
        reloads = trainer.reload_dataloaders_every_n_epochs > 0  # type: ignore[attr-defined]
        if load is not self._load:
            self._counts = [datasets.sample_count(x) for x in loop.train_loaders(trainer)]
            self._holders = self._find_holders()
            # Streams end their epochs at different steps on each rank, and have nothing to compare.
            self._is_due |= self._load is None or any(count is not None for count in self._counts)
            self._load = load
        elif reloads and None not in self._counts:
            return
        elif not reloads and loop.opens_epoch(trainer):
            self._warn_if_unloaded(warn)
        if (versions := self._read_versions(self._holders)) != self._versions:
            self._versions, self._is_due = versions, True

    def _warn_if_unloaded(self, warn: Warn) -> None:
        for loader, count in zip(loop.train_loaders(self.trainer), self._counts, strict=False):
            if count is not None and (now := datasets.sample_count(loader) or 0) > count:
                message = (
                    f"the training set grew from {count} to {now} samples, but the Trainer has not reloaded it, so "
                    "this is not an arrival. Pass Trainer(reload_dataloaders_every_n_epochs=1)"
                )
                self._warn(warn, message, "not_reloaded")

    def _meet(self, warn: Warn) -> None:
        trainer, record = self.trainer, self.record
        self.look()
        found = self._look or Look(self.catalogue)
        counted = zip(loop.train_loaders(trainer), self._counts, strict=False)
        samples = sum(
            count or 0 for loader, count in counted if trainer.is_global_zero or not _is_dealt(loader)
        )
        is_news = self._is_unreported
        report = arrival.Report(
            samples, self._versions, self._digest, is_news, found.class_change, found.has_same_sources
        )
        agreed = arrival.agree(trainer, record, found, report, is_first_step=self._checked is None)
        catalogue = agreed.catalogue_of(trainer.global_rank, trainer.world_size)
        if is_news:
            self._report_look(warn, found)
        if record.revisions and agreed.revisions != record.revisions:
            self._report_arrival(agreed)
        vars(record).update(vars(agreed))
        self._look, self._is_unreported, self._is_due = Look(catalogue, has_same_sources=True), False, False
        if not trainer.reload_dataloaders_every_n_epochs:  # type: ignore[attr-defined]
            self.check_validation(warn)  # otherwise these loaders may be replaced before they are used

    def _report_look(self, warn: Warn, found: Look) -> None:
        if found.lost:
            message = (
                f"the rows of the training data are not the ones that they were, and {found.lost:,} samples could not "
                "be found again, so their history is dropped. If they are still there, put an id in each sample and "
                "name that field with sample_id="
            )
            self._warn(warn, message, "lost")
        if found.class_change is not None and found.class_change.shifts and not self.moves_head:
            remedy = (
                "The model has the old labels: keep their order, or add Retrain(), which moves its last layer"
            )
            self._warn(warn, f"{found.class_change}. {remedy}", f"classes {found.class_change}")
        elif found.class_change is not None and self.trainer.is_global_zero:
            summary.say(f"Training data: {found.class_change}")

    def _report_arrival(self, record: SampleRecord) -> None:
        counts = dict(zip(("added", "removed", "relabelled"), record.change[:3], strict=True))
        if any(counts.values()):
            logs.scalars(self.trainer, {f"data/{name}": count for name, count in counts.items()}, {})
            if self.trainer.is_global_zero:
                summary.say(
                    f"Training data: {', '.join(f'{count:,} {name}' for name, count in counts.items())}"
                )

    def check_validation(self, warn: Warn) -> None:
        """Warn of a leak, if the training or the validation data has changed. Only rank 0 looks."""
        trainer = self.trainer
        if (
            not trainer.is_global_zero
            or self.loaded is None
            or not self.record.revisions
            or "leak" in self._warned
        ):
            return
        training = loop.train_loaders(trainer)
        loaders = [x for x in loop.validation_loaders(trainer) if leaks.can_be_checked(training, x)]
        if (moment := (self._digest, Glance(loaders))) == self._validation:
            return
        self._validation = moment
        data = [leaf for x in (*training, *loaders) for leaf in datasets.leaves(getattr(x, "dataset", None))]
        if problem := classes.disagreement(data):
            self._warn(warn, problem, "classes differ")
        # One graph with masks is both the training and the validation set.
        if trainer.overfit_batches or self.loaded.size < 2 or not loaders:  # type: ignore[attr-defined]
            return
        validation = Loaded(loaders, self.named._replace(target=None), checks_ids=False)
        if leaked := leaks.count(self.record.catalogues, self.catalogue, self.loaded, validation):
            message = (
                f"{leaked:,} of the {validation.size:,} validation samples are ones that this model trains or has "
                "trained on, so its validation scores are too good. Split the data with lightning_nnlab.stable_split, "
                "whose sides do not change as the data does, and train from the start"
            )
            self._warn(warn, message, "leak")

    def _warn(self, warn: Warn, message: str, topic: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message, f"{topic} {self._name}")


def _is_dealt(loader: Any) -> bool:
    """A dataset behind a DistributedSampler is the same on all ranks. Otherwise each rank holds a part."""
    return any(isinstance(x, DistributedSampler) for x in datasets.samplers(loader))
