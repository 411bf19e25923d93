"""Give some training samples a wrong label, and the same one every time."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pytorch_lightning import Trainer

from lightning_nnlab._lightning import loop, ranks
from lightning_nnlab._lightning.data import batch_fields, format_1, loader_tap
from lightning_nnlab._lightning.follower import Follower, FollowerRun
from lightning_nnlab._methods.labels import class_count, noise_record
from lightning_nnlab._methods.labels.corruption import Corruption, Kind
from lightning_nnlab._methods.labels.label_places import LabelPlaces
from lightning_nnlab._methods.labels.noise_record import CorruptedLabels, NoiseRecord, NoiseState
from lightning_nnlab._torch.batches import Integers
from lightning_nnlab._torch.checks import check_int

_ADVICE = {
    batch_fields.RealTargets: "Use it for classification",
    batch_fields.OtherLabels: "Turn the indices into these after the loader",
}


@dataclass
class NoiseRun(FollowerRun):
    tap: loader_tap.SampleTap = field(init=False)
    places: LabelPlaces = field(init=False)
    draws: dict[int, tuple[Integers, NDArray[np.float64]]] = field(default_factory=dict)
    """For each loader, its samples' keys and their random numbers."""
    loaded: object = None
    """The data that the record's indices refer to."""


class LabelNoise(Follower):
    """Corrupt a share of the training labels, as they leave the loader. The dataset and validation stay clean.

    A sample's label depends only on `seed` and the sample's identity, so it is the same in every epoch, on every
    rank and after the data has been edited.

    Args:
        rate: The chance that a sample's label is redrawn.
        num_classes: By default it is read from the dataset, datamodule or module, or else from the labels.
        kind: `"symmetric"` draws among the other classes and `"uniform"` among all, so that rate 1 gives random
            labels. `"pair"` gives the next class. With a matrix, row i holds the probabilities for class i.
        target: The key or position of the labels in the batch, where that is ambiguous, or a function that picks
            them out of the batch.
        sample_id: The same for an id of each sample. Streams need one.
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
        ignore_index: int = -100,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self._corruption = Corruption(rate, num_classes, kind, ignore_index)
        self.rate, self.kind = rate, kind
        self.target = batch_fields.check_field("target", target)
        self.sample_id = batch_fields.check_field("sample_id", sample_id)
        self.seed = check_int("seed", seed)
        self._record = NoiseRecord(self._corruption.counted)

    @property
    def num_classes(self) -> int | None:
        """As given, or as worked out when training started."""
        return self._corruption.num_classes or self.results().num_classes

    def corrupted(self) -> CorruptedLabels:
        """Which samples have been given a wrong label so far, with their true labels.

        On several ranks it covers them all once the fit has ended.
        """
        self._record.settle(self.state)
        return noise_record.as_columns(self.results().corrupted)

    def prepare(self, trainer: Trainer) -> None:
        self.state.corrupted = noise_record.NO_ROWS.clone()  # positions may differ in this fit's data
        self._record = NoiseRecord(self._corruption.counted)
        self.cleanup.callback(lambda: self._record.settle(self.state))
        self.run.tap = self.cleanup.enter_context(loader_tap.tap(trainer, partial(self._edit, trainer)))
        self.run.places = LabelPlaces(self.run.tap, self.target, edits=True)

    def start(self, trainer: Trainer) -> None:
        if self._corruption.num_classes is None and self.state.num_classes is None:
            target = partial(self.run.tap.field_in, field=self.target)
            self.state.num_classes = class_count.count(trainer, target, self._corruption.ignore_index)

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
        try:
            true = batch_fields.class_labels(part.batch, path).cpu().numpy()
        except (batch_fields.RealTargets, batch_fields.OtherLabels) as error:
            raise ValueError(f"{error}. {_ADVICE[type(error)]}, or name another field with target=") from None
        if not true.size:
            return
        ids, _ = part.ids(self.run.tap.field_in(part.loader, self.sample_id))
        if len(ids) != len(true):
            raise ValueError(
                f"the batch has {len(true)} labels for {len(ids)} samples, so they cannot be matched. Put an id "
                "for each row in the batch, and name that field with sample_id="
            )
        # Lightning fetches a stream's first batch before `on_train_start`.
        count = self._corruption.num_classes or self.state.num_classes or class_count.declared(trainer)
        if count is None:
            raise ValueError("the number of classes cannot be read from a stream. Pass num_classes")
        true = true.reshape(len(ids), -1)
        given = self._corruption(true, self._draws(part, ids, true.shape[1]), count)
        part.batch = batch_fields.write(part.batch, path, given)
        indices = ids if part.indices is None or len(part.indices) != len(ids) else part.indices
        if not part.is_dry_run:
            self._record.add(self.state, part.loader, indices, ids, true, given)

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
