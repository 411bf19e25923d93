"""The real images of the experiments, read once in each process."""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Subset

from lightning_nnlab.data import DigitsData, ImageData, ImageFolderData, TorchvisionData
from lightning_nnlab.data.image_data import Part, lot
from lightning_nnlab.data.images import TensorImages, collate


@dataclass(frozen=True)
class Sources:
    root: str
    cifar10: str | None
    quick: bool


@cache
def _open(sources: Sources, name: str) -> ImageData:
    if sources.quick:
        return DigitsData()
    if name == "cifar10" and sources.cifar10:
        return ImageFolderData(sources.cifar10, image_size=32)
    return TorchvisionData(name, sources.root)


@cache
def _load(sources: Sources, name: str, split: str, seed: int) -> Part:
    source = _open(sources, name)
    source.reseed(seed)
    images, rows = source.load(split)
    if sources.quick and split == "train":  # repeated, so that there are as many as a config asks for
        chosen = torch.tensor(rows * 20)
        return Part(TensorImages(images.pixels(chosen), images.targets[chosen]), list(range(len(chosen))))
    return Part(images, rows)


class RealImages(ImageData):
    """CIFAR-10 or Fashion-MNIST. `first_epochs` gives the first round a length of its own."""

    def __init__(
        self, sources: Sources, name: str, first_epochs: int | None = None, val_every: int = 1, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self._sources, self._name, self._val_every = sources, name, val_every
        self.classes, self.image_shape = _open(sources, name).classes, _open(sources, name).image_shape
        self._early = 0 if first_epochs is None else self.epochs_per_round - first_epochs
        self.epochs = self.num_rounds * self.epochs_per_round - self._early

    def load(self, split: str) -> Part:
        images, rows = _load(self._sources, self._name, split, self.seed if split == "train" else 0)
        if split == "val":  # a folder lists them by class, and some measurements take only the first few
            rows = sorted(rows[:: self._val_every], key=partial(lot, "validation"))
        return Part(images, rows)

    def train_dataset(self, epoch: int) -> Subset[Any]:
        return super().train_dataset(epoch + self._early)

    def _loader(
        self, dataset: Subset[Any], shuffle: bool = False, drop_last: bool = False
    ) -> DataLoader[Any]:
        if shuffle:
            return super()._loader(dataset, shuffle, drop_last)
        return DataLoader(dataset, 256, collate_fn=collate)  # the training batch may be tiny
