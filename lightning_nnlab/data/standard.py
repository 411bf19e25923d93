"""The standard image datasets: the embedded digits, and five from torchvision."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from lightning_nnlab._torch.checks import check_bool, check_choice
from lightning_nnlab.data.image_data import ImageData, Part, lot
from lightning_nnlab.data.images import TensorImages


class DigitsData(ImageData):
    """scikit-learn's 1,797 handwritten 8×8 digits (Alpaydin and Kaynak 1998). Nothing is downloaded.

    A fixed fifth of them is the test set. The other arguments are `ImageData`'s.

    >>> data = DigitsData(rounds=[300, 600], epochs_per_round=2)
    >>> [len(data.train_dataset(epoch)) for epoch in range(5)]
    [300, 300, 600, 600, 600]
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.classes = [str(digit) for digit in range(10)]
        self.image_shape = (1, 8, 8)

    @cached_property
    def _images(self) -> TensorImages:
        from sklearn.datasets import load_digits

        ink, labels = load_digits(return_X_y=True)  # Each pixel counts 0 to 16 dots.
        pixels = torch.from_numpy(ink).mul(255 / 16).round().to(torch.uint8)
        return TensorImages(pixels.reshape(-1, *self.image_shape), torch.from_numpy(labels))

    def load(self, split: str) -> Part:
        every = range(len(self._images))
        rows = [row for row in every if (lot("test", row) < 0.2) == (split == "test")]
        if split != "test":
            rows = self.in_arrival_order(self.divide(split, rows, every), every)
        return Part(self._images, rows)


_TORCHVISION = {  # name: (class in torchvision.datasets, number of classes, image shape)
    "mnist": ("MNIST", 10, (1, 28, 28)),
    "fashion_mnist": ("FashionMNIST", 10, (1, 28, 28)),
    "cifar10": ("CIFAR10", 10, (3, 32, 32)),
    "cifar100": ("CIFAR100", 100, (3, 32, 32)),
    "svhn": ("SVHN", 10, (3, 32, 32)),
}


class TorchvisionData(ImageData):
    """One of torchvision's small-image datasets, held in memory. The other arguments are `ImageData`'s.

    Args:
        name: "mnist", "fashion_mnist", "cifar10", "cifar100" or "svhn".
        root: The folder in which torchvision keeps its datasets.
        download: Fetch the dataset if it is not there.
    """

    def __init__(self, name: str, root: str = "datasets", download: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.name = check_choice("name", name, _TORCHVISION)
        self.root = Path(root).expanduser()
        self.download = check_bool("download", download)
        self._class_name, count, self.image_shape = _TORCHVISION[name]
        self.classes = [str(label) for label in range(count)]
        self._loaded: dict[bool, TensorImages] = {}

    def prepare_data(self) -> None:
        if self.download:
            for train in (True, False):
                self._images(train)

    def load(self, split: str) -> Part:
        images = self._images(train=split != "test")
        every = range(len(images))
        if split == "test":
            return Part(images, list(every))
        return Part(images, self.in_arrival_order(self.divide(split, every, every), every))

    def _images(self, train: bool) -> TensorImages:
        if train not in self._loaded:
            from torchvision import datasets

            half = {"split": "train" if train else "test"} if self.name == "svhn" else {"train": train}
            try:
                source = getattr(datasets, self._class_name)(self.root, download=self.download, **half)
            except (RuntimeError, OSError) as error:
                raise OSError(f"Could not load {self.name} into {self.root}: {error}") from error
            pixels = torch.as_tensor(source.data)
            if self.name in ("cifar10", "cifar100"):
                pixels = pixels.permute(0, 3, 1, 2)
            labels = torch.as_tensor(source.labels if self.name == "svhn" else source.targets)
            self._loaded[train] = TensorImages(pixels.reshape(-1, *self.image_shape), labels)
        return self._loaded[train]
