"""Give some training samples a wrong label, and the same one every time."""

from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor

from lightning_nnlab._trainer import batches, classes, ranks, samples
from lightning_nnlab._trainer.base import NNLabCallback
from lightning_nnlab.functional._checks import check_int
from lightning_nnlab.functional._random import derive_seed
from lightning_nnlab.functional.label_noise import Corruption, Integers, Kind


class CorruptedLabels(NamedTuple):
    """One entry for each label that training has seen changed, in order of `loader` and `index`."""

    index: Tensor  # type: ignore[assignment]
    """The sample's position in the training dataset. For a stream, its id."""
    true: Tensor
    given: Tensor
    position: Tensor
    """Which of the sample's labels it is, when there is one for each token or pixel. Otherwise 0."""
    loader: Tensor
    """Which training loader it came from, when there are several. Otherwise 0."""


_COLUMNS = len(CorruptedLabels._fields) + 1  # and the sample's id
_PENDING_BATCHES = 1024


class LabelNoise(NNLabCallback):
    """Corrupt a share of the training labels, as they leave the loader. The dataset and validation stay clean.

    A sample's label depends only on `seed` and the sample's identity, so it is the same in every epoch, on every
    rank and after the data grows.

    Args:
        rate: The chance that a sample's label is redrawn.
        num_classes: By default it is read from the dataset, datamodule or module, or else from the labels.
        kind: `"symmetric"` draws among the other classes and `"uniform"` among all, so that rate 1 gives random
            labels. `"pair"` gives the next class. With a matrix, row i holds the probabilities for class i.
        target: The key or position of the labels in the batch, where that is ambiguous.
        sample_id: The key or position of an id in the batch. Streams need one.
        ignore_index: Labels that equal this, and negative ones, are kept.
        seed: Selects one pattern of noise.
    """

    tag = "label_noise"
    dashboard: ClassVar = {"Share of labels changed": ["rate"]}

    def __init__(
        self,
        rate: float,
        num_classes: int | None = None,
        *,
        kind: Kind = "symmetric",
        target: int | str | None = None,
        sample_id: int | str | None = None,
        ignore_index: int = -100,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self._corruption = Corruption(rate, num_classes, kind, ignore_index)
        self.rate, self.kind, self.target, self.sample_id = rate, kind, target, sample_id
        self.seed = check_int("seed", seed)
        self._pending: list[Integers] = []

    def initial_state(self) -> dict[str, Any]:
        return {"num_classes": None, "corrupted": torch.empty(0, _COLUMNS, dtype=torch.int64)}

    @property
    def num_classes(self) -> int | None:
        """As given, or as worked out when training started."""
        return self._corruption.num_classes or self.results()["num_classes"]

    def corrupted(self) -> CorruptedLabels:
        """Which samples have been given a wrong label so far, with their true labels.

        On several ranks it covers them all once the fit has ended.
        """
        self.results()
        self._absorb(self._pending)
        return CorruptedLabels(*self.state["corrupted"].T[:-1].clone())

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit":
            self._pending = []
            self.state["corrupted"] = self.initial_state()[
                "corrupted"
            ]  # positions may differ in this fit's data
            self.run.update(paths={}, counts=np.zeros(2), seed=derive_seed(self.seed + self.ordinal * 2**32))
            self.run["tap"] = self.cleanup.enter_context(samples.tap(trainer, partial(self._edit, trainer)))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        if self._corruption.num_classes is None and self.state["num_classes"] is None:
            self.state["num_classes"] = classes.count(
                trainer, partial(self._field, self.target), self._ignored
            )

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        paths = self.run["paths"]
        if paths and not any(isinstance(path, tuple) for path in paths.values()):
            raise ValueError(f"{self.name}: {next(iter(paths.values()))}")
        if not paths and batch is not None:
            self.cannot_work("the training batches did not pass through it, so their labels are still clean")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        counts = self.run["counts"]
        changed, seen = sum(ranks.gather(trainer, counts)) if self.run["even"] else counts
        if seen:
            self.log_scalars(trainer, {"rate": changed / seen})
        counts[:] = 0

    def merge_ranks(self, trainer: Trainer) -> None:
        self._absorb(self._pending)
        if trainer.world_size > 1:
            self._absorb([rows.numpy() for rows in ranks.gather(trainer, self.state["corrupted"])])

    @property
    def _ignored(self) -> int:
        return self._corruption.ignore_index

    def _field(self, field: batches.Field, loader: int) -> batches.Field:
        tap: samples.SampleTap = self.run["tap"]
        return tap.field_in(loader, field)

    def _edit(self, trainer: Trainer, part: samples.Samples) -> None:
        try:
            self._corrupt(trainer, part)
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from None

    def _corrupt(self, trainer: Trainer, part: samples.Samples) -> None:
        paths = self.run["paths"]
        if part.loader not in paths:
            try:
                paths[part.loader] = batches.find_labels(part.batch, self._field(self.target, part.loader))
            except batches.NoLabels as error:  # fine for one loader of several
                paths[part.loader] = str(error)
        if isinstance(path := paths[part.loader], str):
            return
        true = batches.class_labels(part.batch, path).cpu().numpy()
        if not true.size:
            return
        ids = part.ids(None if self.sample_id is None else self._field(self.sample_id, part.loader))
        if len(ids) != len(true):
            raise ValueError(
                f"the batch has {len(true)} labels for {len(ids)} samples, so they cannot be matched. Put an id "
                "for each row in the batch, and name that field with sample_id="
            )
        # Lightning fetches a stream's first batch before `on_train_start`.
        count = self._corruption.num_classes or self.state["num_classes"] or classes.declared(trainer)
        if count is None:
            raise ValueError("the number of classes cannot be read from a stream. Pass num_classes")
        given = self._corruption(true, ids, count, self.run["seed"])
        part.batch = batches.replace(
            part.batch, path, batches.like(batches.get(part.batch, path), torch.from_numpy(given))
        )

        true, given = true.reshape(len(ids), -1), given.reshape(len(ids), -1)
        rows, positions = np.nonzero(true != given)
        indices = ids if part.indices is None or len(part.indices) != len(ids) else part.indices
        columns = indices[rows], true[rows, positions], given[rows, positions], positions
        self._pending.append(np.stack([*columns, np.full_like(rows, part.loader), ids[rows]], 1))
        self.run["counts"] += len(rows), np.count_nonzero((true >= 0) & (true != self._ignored))
        if len(self._pending) >= max(_PENDING_BATCHES, len(self.state["corrupted"]) // (len(rows) + 1)):
            self._absorb(self._pending)

    def _absorb(self, blocks: list[Integers]) -> None:
        """Move `blocks` into the record, keeping the latest row for each label."""
        if not blocks:
            return
        rows = np.concatenate([self.state["corrupted"].numpy(), *blocks])
        blocks.clear()
        rows = rows[np.lexsort(rows.T[3:])]  # stable, by id, loader and position
        rows = rows[np.append((rows[1:, 3:] != rows[:-1, 3:]).any(1), True)[: len(rows)]]
        self.state["corrupted"] = torch.from_numpy(rows[np.lexsort(rows.T[[3, 0, 4]])])
