"""What every image source shares: the validation split, arrival in rounds, and the loaders."""

import hashlib
import math
import warnings
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Subset

from lightning_nnlab._lightning.namespaces import LightningDataModule
from lightning_nnlab._lightning.other_callbacks import callbacks
from lightning_nnlab._torch.checks import check_bool, check_int, check_number
from lightning_nnlab.data.images import Images, collate


def lot(purpose: str, name: object) -> float:
    """A number in [0, 1) that depends on its arguments alone, so adding samples never moves another's."""
    digest = hashlib.blake2b(f"{purpose}/{name}".encode(errors="surrogatepass"), digest_size=6).digest()
    return int.from_bytes(digest, "big") / 2**48


class Part(NamedTuple):
    """Some rows of a dataset."""

    images: Images
    rows: list[int]


class ImageData(LightningDataModule):
    """Base class of the image sources. Batches are (float32 images in [0, 1], labels).

    Args:
        batch_size: Samples per batch on each device.
        rounds: How the training set arrives: a number of equal instalments, or its size in each round,
            such as `[5000, 10000]`. Each round keeps all earlier samples.
        epochs_per_round: Epochs from one arrival to the next.
        train_size: Train on only this many samples. By default, on all.
        val_fraction: Share of the training data that is held out for validation.
        flip: Mirror training images at random.
        shift: Move training images by up to this many pixels.
        num_workers: Loader processes. Images that are held in memory need none.
        seed: Chooses the order of arrival. It does not change the validation split.
    """

    classes: list[str]
    image_shape: tuple[int, int, int]
    has_test_set = True

    def __init__(
        self,
        *,
        batch_size: int = 128,
        rounds: int | list[int] = 1,
        epochs_per_round: int = 10,
        train_size: int | None = None,
        val_fraction: float = 0.1,
        flip: bool = False,
        shift: int = 0,
        num_workers: int = 0,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.batch_size = check_int("batch_size", batch_size, 1)
        self.epochs_per_round = check_int("epochs_per_round", epochs_per_round, 1)
        self.train_size = None if train_size is None else check_int("train_size", train_size, 1)
        self.val_fraction = check_number("val_fraction", val_fraction, 0, 1)
        self.flip = check_bool("flip", flip)
        self.shift = check_int("shift", shift)
        self.num_workers = check_int("num_workers", num_workers)
        self.seed = check_int("seed", seed)
        self.rounds: int | list[int]
        if isinstance(rounds, list | tuple):
            self.rounds = [check_int("each size in rounds", size, 1) for size in rounds]
            if not rounds or any(after <= before for before, after in pairwise(rounds)):
                raise ValueError(f"rounds must list growing training-set sizes, got {rounds!r}")
            if train_size not in (None, rounds[-1]):
                raise ValueError(
                    f"train_size is {train_size}, but rounds ends at {rounds[-1]}: give only one"
                )
            self.train_size = rounds[-1]
        else:
            self.rounds = check_int("rounds", rounds, 1)
        self._parts: dict[str, Part] = {}

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    @property
    def num_rounds(self) -> int:
        return self.rounds if isinstance(self.rounds, int) else len(self.rounds)

    @property
    def round_sizes(self) -> list[int]:
        """The size of the training set in each round."""
        if isinstance(self.rounds, list):
            return self.rounds
        total = len(self._part("train").rows)
        return [total * (done + 1) // self.rounds for done in range(self.rounds)]

    def reseed(self, seed: int) -> None:
        """Draw another order of arrival, keeping the images that are already decoded."""
        self.seed = check_int("seed", seed)
        self._parts.pop("train", None)

    def load(self, split: str) -> Part:
        """The samples of "train" (in order of arrival), "val" or "test"."""
        raise NotImplementedError

    def divide(self, split: str, rows: Iterable[int], names: Sequence[object]) -> list[int]:
        """Those of `rows` that fall to "train" or to "val", by a lot drawn from each one's name."""
        return [row for row in rows if (lot("split", names[row]) < self.val_fraction) == (split == "val")]

    def in_arrival_order(self, rows: Iterable[int], names: Sequence[object]) -> list[int]:
        return sorted(rows, key=lambda row: lot(f"arrival {self.seed}", names[row]))

    def setup(self, stage: str) -> None:
        if stage != "fit" or self.trainer is None or self.num_rounds == 1:
            return
        period = self.trainer.reload_dataloaders_every_n_epochs  # type: ignore[attr-defined]
        if period > 1:  # Lightning shifts a longer period when it resumes, and data would come late.
            raise ValueError(f"Data in rounds needs reload_dataloaders_every_n_epochs=1, got {period}")
        self.trainer.reload_dataloaders_every_n_epochs = 1  # type: ignore[attr-defined]
        last_arrival = (self.num_rounds - 1) * self.epochs_per_round
        if 0 <= (self.trainer.max_epochs or -1) <= last_arrival:
            warnings.warn(
                f"max_epochs={self.trainer.max_epochs} ends this fit before the last round of data. "
                f"All {self.num_rounds} rounds take max_epochs={last_arrival + self.epochs_per_round}.",
                stacklevel=2,
            )

    def train_dataset(self, epoch: int) -> Subset[Any]:
        """The samples that have arrived by `epoch`. A sample's index in the base dataset never changes."""
        images, rows = self._part("train")
        size = self.round_sizes[min(epoch // self.epochs_per_round, self.num_rounds - 1)]
        return Subset(images.augmented(self.flip, self.shift), rows[:size])

    def train_dataloader(self) -> DataLoader[Any]:
        return self.loader_at(self.trainer.current_epoch if self.trainer else 0)

    def loader_at(self, epoch: int) -> DataLoader[Any]:
        """The training loader of the samples that have arrived by `epoch`."""
        dataset, ranks = self.train_dataset(epoch), self.trainer.world_size if self.trainer else 1
        per_rank = math.ceil(len(dataset) / ranks)
        # BatchNorm cannot train on a last batch of one sample.
        return self._loader(dataset, shuffle=True, drop_last=per_rank > 1 and per_rank % self.batch_size == 1)

    def val_dataloader(self) -> DataLoader[Any] | list[DataLoader[Any]]:
        images, rows = self._part("val")
        if not rows and self.val_fraction:
            raise ValueError(
                f"val_fraction={self.val_fraction} holds out no image of so few, copies counted once. Raise it, or "
                "set it to 0."
            )
        return self._loader(Subset(images, rows)) if rows else []

    def test_dataloader(self) -> DataLoader[Any]:
        return self._loader(Subset(*self._part("test")))

    def state_dict(self) -> dict[str, Any]:
        return {"classes": list(self.classes)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        is_fit = self.trainer is not None and self.trainer.state.fn == "fit"
        if state_dict["classes"] != self.classes and not (is_fit and callbacks(self.trainer, "Retrain")):  # type: ignore[arg-type]
            changed = sorted(set(state_dict["classes"]) ^ set(self.classes))
            raise ValueError(
                f"The checkpoint and the data have different classes, so labels would not match: "
                f"{changed[:10]} are in only one of them. Restore the classes, or fit with Retrain."
            )

    def _part(self, split: str) -> Part:
        if split not in self._parts:
            images, rows = self.load(split)
            if split == "train":
                needed = max(self.train_size or 0, self.num_rounds)
                if len(rows) < needed:
                    raise ValueError(
                        f"rounds and train_size ask for at least {needed} training images, but there are "
                        f"{len(rows)} with val_fraction={self.val_fraction}"
                    )
                rows = rows[: self.train_size]
                if len(rows) < self.num_rounds:
                    raise ValueError(
                        f"train_size={self.train_size} cannot arrive in {self.num_rounds} rounds"
                    )
            images.hold(rows)
            self._parts[split] = Part(images, rows)
        return self._parts[split]

    def _loader(
        self, dataset: Subset[Any], shuffle: bool = False, drop_last: bool = False
    ) -> DataLoader[Any]:
        return DataLoader(
            dataset,
            batch_size=self.batch_size,
            collate_fn=collate,
            num_workers=self.num_workers,
            persistent_workers=self.num_workers > 0,
            pin_memory=self.trainer is not None and self.trainer.strategy.root_device.type == "cuda",
            shuffle=shuffle,
            drop_last=drop_last,
        )
