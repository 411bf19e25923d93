"""Give some training samples a wrong label, and the same one every time."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from pytorch_lightning import Trainer
from torch import Tensor

from lightning_nnlab._lightning import loop, ranks
from lightning_nnlab._lightning.data import batch_fields, format_1, loader_tap
from lightning_nnlab._lightning.follower import Follower, FollowerRun
from lightning_nnlab._methods.labels import class_count, noise_record, planted
from lightning_nnlab._methods.labels.corruption import Corruption, Kind
from lightning_nnlab._methods.labels.label_places import LabelPlaces
from lightning_nnlab._methods.labels.noise_record import CorruptedLabels, NoiseRecord, NoiseState
from lightning_nnlab._torch.batches import Integers
from lightning_nnlab._torch.checks import check_bool, check_int


@dataclass
class NoiseRun(FollowerRun):
    tap: loader_tap.SampleTap = field(init=False)
    places: LabelPlaces = field(init=False)
    draws: dict[int, tuple[Integers, NDArray[np.float64]]] = field(default_factory=dict)
    """For each loader, its samples' keys and their random numbers."""
    kinds: dict[int, str] = field(default_factory=dict)
    """For each loader, what `class_count.kind_of` made of its first labels."""
    loaded: object = None
    """The data that the record's indices refer to."""


class LabelNoise(Follower):
    """Corrupt a share of the training labels, as they leave the loader. The dataset and validation stay clean.

    A sample's label depends only on `seed` and the sample's identity, so it is the same in every epoch, on every
    rank and after the data has been edited.

    Labels for tokens are redrawn one by one, and those of a mask a class at a time. A set of tags loses or gains one.
    A real-valued target gets a value from another part of the targets' range.

    Args:
        rate: The chance that a sample's label is redrawn.
        num_classes: By default it is read from the dataset, datamodule or module, or else from the labels.
        kind: `"symmetric"` draws among the other classes and `"uniform"` among all, so that rate 1 gives random
            labels. `"pair"` gives the next class. With a matrix, row i holds the probabilities for class i.
        target: The key or position of the labels in the batch, where that is ambiguous, or a function that picks
            them out of the batch.
        sample_id: The same for an id of each sample. Streams need one.
        regions: Redraw all of a mask's pixels of one class together, and not each pixel alone.
        ignore_index: Labels that equal this, and negative ones, are kept.
        seed: Selects one pattern of noise.
    """

    state: NoiseState
    run: NoiseRun
    tag = "label_noise"
    dashboard: ClassVar = {"Share of labels changed": ["rate"]}

    def __init__(
        self,
        rate: float,
        num_classes: int | None = None,
        *,
        kind: Kind = "symmetric",
        target: int | str | Callable[[Any], Any] | None = None,
        sample_id: int | str | Callable[[Any], Any] | None = None,
        regions: bool = True,
        ignore_index: int = -100,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self._corruption = Corruption(rate, num_classes, kind, ignore_index)
        self.rate, self.kind = rate, kind
        self.target = batch_fields.check_field("target", target)
        self.sample_id = batch_fields.check_field("sample_id", sample_id)
        self.seed = check_int("seed", seed)
        self.regions = check_bool("regions", regions)
        self._record = NoiseRecord()

    @property
    def num_classes(self) -> int | None:
        """As given, or as worked out when training started."""
        return self._corruption.num_classes or self.results().num_classes

    def corrupted(self) -> CorruptedLabels:
        """Which samples have been given a wrong label so far, with their true labels.

        On several ranks it covers them all once the fit has ended.
        """
        self._record.settle(self.state)
        return noise_record.as_columns(self.results())

    def prepare(self, trainer: Trainer) -> None:
        self.state.corrupted = noise_record.NO_ROWS.clone()  # positions may differ in this fit's data
        self._record = NoiseRecord()
        self.cleanup.callback(lambda: self._record.settle(self.state))
        self.run.tap = self.cleanup.enter_context(loader_tap.tap(trainer, partial(self._edit, trainer)))
        self.run.places = LabelPlaces(trainer, partial(self.run.tap.field_in, field=self.target), edits=True)

    def start(self, trainer: Trainer) -> None:
        state, target = self.state, partial(self.run.tap.field_in, field=self.target)
        if self._corruption.num_classes is None and state.num_classes is None and state.quantiles is None:
            state.quantiles = class_count.quantiles(trainer, target)
            if state.quantiles is None:
                state.num_classes = class_count.count(trainer, target, self._corruption.ignore_index)

    def before_batch(self, trainer: Trainer, batch: Any) -> None:
        places = self.run.places
        if places.why_none:
            raise ValueError(f"{self.name}: {places.why_none}")
        if not places.saw_a_batch and batch is not None:
            self.cannot_work("the training batches did not pass through it, so their labels are still clean")
        if loop.opens_step(trainer):
            self.has_arrived(trainer)
            self.catch_up()
        if (loaded := self.run.data.loaded) is not self.run.loaded and loaded is not None:
            self.run.loaded = loaded
            self._record.settle(self.state)
            for at, rows in enumerate(loaded.loaders if len(self.state.corrupted) else ()):
                ids = self.run.data.present(at) if self.sample_id is None else self.run.data.ids(at)
                if rows is not None and ids is not None and len(ids):
                    self.state.corrupted = noise_record.moved(self.state.corrupted, at, rows.positions, ids)

    def after_epoch(self, trainer: Trainer) -> None:
        counts = self._record.take_counts(self.state)
        changed, seen = np.sum(ranks.gather(trainer, counts), 0) if self.run.even else counts
        if seen:
            self.log_scalars(trainer, {"rate": changed / seen})

    def merge_ranks(self, trainer: Trainer) -> None:
        self._record.settle(self.state)
        if trainer.world_size > 1:
            self.state.corrupted = noise_record.merged(ranks.gather(trainer, self.state.corrupted))

    def _edit(self, trainer: Trainer, part: loader_tap.Samples) -> None:
        try:
            self._corrupt(trainer, part)
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from None

    def _corrupt(self, trainer: Trainer, part: loader_tap.Samples) -> None:
        if (path := self.run.places.of(part)) is None:
            return
        if not (true := batch_fields.labels_at(part.batch, path)).numel():
            return
        ids, _ = part.ids(self.run.tap.field_in(part.loader, self.sample_id))
        if len(ids) != len(true):
            raise ValueError(
                f"the batch has {len(true)} labels for {len(ids)} samples, so they cannot be matched. Put an id "
                "for each row in the batch, and name that field with sample_id="
            )
        kind, rows = self._kind(trainer, part.loader, true, path), true.cpu().reshape(len(ids), -1)
        if kind == "classes":
            given, *record = self._in_classes(trainer, part, ids, rows.long().numpy(), true.ndim > 2)
            chances = int(self._corruption.counted(record[0]).sum())
        elif kind == "tags":
            given = planted.in_tags(tags := rows.double().numpy(), self._draws(part, ids, 1))
            record, chances = [np.nan_to_num(x, nan=-1).astype(np.int64) for x in (tags, given)], len(ids)
        else:
            draws, quantiles = self._draws(part, ids, rows.shape[1]), self.state.quantiles.numpy()  # type: ignore[union-attr]
            exact = planted.in_values(values := rows.double().contiguous().numpy(), draws, quantiles)
            given = torch.from_numpy(exact).to(rows.dtype).double().numpy()
            record, chances = [values.view(np.int64), given.view(np.int64)], int(np.isfinite(values).sum())
        part.batch = batch_fields.write(part.batch, path, given)
        indices = ids if part.indices is None or len(part.indices) != len(ids) else part.indices
        if not part.is_dry_run:
            self._record.add(self.state, part.loader, indices, ids, record[0], record[1], chances)

    def _kind(self, trainer: Trainer, loader: int, labels: Tensor, place: batch_fields.Place) -> str:
        """One batch of tags may look one-hot, and one of real numbers whole. So the first decides."""
        kind, field = self.run.kinds.get(loader), f"field {batch_fields.spell(place)} of the batch"
        if self.state.quantiles is not None:
            kind = "regression"
        elif kind is None or (kind == "classes" and labels.is_floating_point()):
            kind = self.run.kinds[loader] = class_count.kind_of(labels, class_count.head_width(trainer))
        if kind == "soft":
            raise ValueError(
                f"{field} holds soft labels, as from mixup, or one-hot labels, and not class indices. Turn the indices "
                "into these after the loader, or name another field with target="
            )
        if kind == "regression" and (self.state.quantiles is None or labels.ndim > 2):
            raise ValueError(
                f"{field} holds real numbers. Those are redrawn only if there are a few for each sample, in an indexed "
                "dataset and without num_classes. Or name another field with target="
            )
        if kind != "classes" and self.kind != "symmetric":
            raise ValueError(
                f"kind= is for class labels, and {field} holds {'tags' if kind == 'tags' else 'real numbers'}"
            )
        return kind

    def _in_classes(
        self, trainer: Trainer, part: loader_tap.Samples, ids: Integers, true: Integers, is_mask: bool
    ) -> tuple[NDArray[Any], Integers, Integers]:
        """The new labels, and the true and the given ones to record."""
        # Lightning fetches a stream's first batch before `on_train_start`.
        count = self._corruption.num_classes or self.state.num_classes or class_count.declared(trainer)
        if count is None:
            raise ValueError("the number of classes cannot be read from a stream. Pass num_classes")
        if is_mask and self.regions:
            return planted.in_regions(self._corruption, true, self._draws(part, ids, count), count)
        given = self._corruption(true, self._draws(part, ids, true.shape[1]), count)
        return given, true, given

    def _draws(self, part: loader_tap.Samples, ids: Integers, width: int) -> NDArray[np.float64]:
        """Hashing a whole dataset once an epoch costs far less than hashing each batch."""
        seed = self.seed + self.ordinal * 2**32
        as_keyed = partial(format_1.as_keyed_then, self.run.data.record)
        if part.table is None or ids is not part.keys or width > 1:
            return self._corruption.draws(as_keyed(ids) if ids is part.keys else ids, seed, width)
        known = self.run.draws
        if part.loader not in known or known[part.loader][0] is not part.table:
            known[part.loader] = part.table, self._corruption.draws(as_keyed(part.table), seed)
        draws: NDArray[np.float64] = known[part.loader][1][part.indices]
        return draws
