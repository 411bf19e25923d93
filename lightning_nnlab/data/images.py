"""Labelled images held as bytes, fetched and augmented a whole batch at a time."""

import copy
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.data import Dataset, default_collate

_Images = TypeVar("_Images", bound="Images")


class FetchedBatch(Sequence[Any]):
    """A stacked batch that also reads as a list of samples, so that any `collate_fn` accepts it."""

    def __init__(self, images: Tensor, labels: Tensor) -> None:
        self.images = images
        self.labels = labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Any) -> tuple[Tensor, Tensor]:
        return self.images[index], self.labels[index]


def collate(batch: Any) -> Any:
    """`default_collate`, without taking apart and restacking a batch that was fetched whole."""
    return [batch.images, batch.labels] if isinstance(batch, FetchedBatch) else default_collate(batch)


def augment(images: Tensor, flip: bool, shift: int) -> Tensor:
    """Mirror half of the (N, C, H, W) images, and move each by up to `shift` pixels along both axes.

    Each image gets the distribution of torchvision's `RandomCrop(size, padding=shift)` and
    `RandomHorizontalFlip()`. The input is not changed.
    """
    count, _, height, width = images.shape
    if shift:
        windows = pad(images, [shift] * 4).unfold(2, height, 1).unfold(3, width, 1)
        top, left = torch.randint(2 * shift + 1, (2, count))
        images = windows[torch.arange(count), :, top, left]
    if flip:
        chosen = torch.randint(2, (count,)).nonzero().flatten()
        images = images.index_copy(0, chosen, images.index_select(0, chosen).flip(-1))
    return images


class Images(Dataset[tuple[Tensor, Tensor]]):
    """A dataset of (float32 image in [0, 1], label). Subclasses say where the pixels come from."""

    targets: Tensor
    flip = False
    shift = 0

    def pixels(self, indices: Tensor) -> Tensor:
        """The (N, C, H, W) uint8 images at `indices`."""
        raise NotImplementedError

    def hold(self, indices: Sequence[int]) -> None:
        """Get ready to serve `indices` many times."""

    def augmented(self: _Images, flip: bool, shift: int) -> _Images:
        """A view that shares this dataset's pixels and augments them."""
        view = copy.copy(self)
        view.flip, view.shift = flip, shift
        return view

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> FetchedBatch:
        rows = torch.as_tensor(indices, dtype=torch.int64)
        labels = self.targets[rows]
        images = augment(self.pixels(rows % len(self)), self.flip, self.shift)
        return FetchedBatch(images.to(torch.float32).div_(255), labels)


class TensorImages(Images):
    """Images that are all in memory, as one (N, C, H, W) uint8 tensor.

    >>> data = TensorImages(torch.full((5, 1, 8, 8), 255, dtype=torch.uint8), torch.arange(5))
    >>> image, label = data[3]
    >>> image.shape, float(image.max()), int(label)
    (torch.Size([1, 8, 8]), 1.0, 3)
    """

    def __init__(self, images: Tensor, targets: Tensor) -> None:
        if images.dtype != torch.uint8 or images.ndim != 4:
            raise ValueError(f"images must be uint8 (N, C, H, W), got {images.dtype} {tuple(images.shape)}")
        if targets.shape != images.shape[:1]:
            raise ValueError(f"targets must have shape ({len(images)},), got {tuple(targets.shape)}")
        self.images = images.contiguous()
        self.targets = targets.long()

    def pixels(self, indices: Tensor) -> Tensor:
        return self.images.index_select(0, indices)
