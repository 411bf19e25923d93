"""Looking through `Subset` and `ConcatDataset` to the samples themselves."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pytorch_lightning import Trainer
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from lightning_nnlab._lightning import internals, loop
from lightning_nnlab._torch.batches import Integers
from lightning_nnlab._torch.random_state import derive_seed

_INDEX_BITS = 40


def is_indexed(dataset: Any) -> bool:
    return isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)


def nested(dataset: Any) -> Iterator[Any]:
    """The dataset and all those inside it, outermost first."""
    yield dataset
    inner = [dataset.dataset] if isinstance(dataset, Subset) else []
    for part in dataset.datasets if isinstance(dataset, ConcatDataset) else inner:
        yield from nested(part)


def in_training(trainer: Trainer) -> list[Any]:
    return [part for x in loop.train_loaders(trainer) for part in nested(getattr(x, "dataset", x))]


def leaves(dataset: Any) -> list[Any]:
    """The datasets that hold the samples."""
    return [part for part in nested(dataset) if not isinstance(part, (Subset, ConcatDataset))]


def per_sample(dataset: Any, of_leaf: Callable[[Any], NDArray[Any]]) -> NDArray[Any]:
    """One value for each position of `dataset`, given one for each row of the datasets that hold its samples."""
    if isinstance(dataset, Subset):
        return per_sample(dataset.dataset, of_leaf)[np.asarray(dataset.indices, dtype=np.int64)]
    if isinstance(dataset, ConcatDataset):
        return np.concatenate([per_sample(part, of_leaf) for part in dataset.datasets])
    return of_leaf(dataset)


def class_names(holders: Iterable[Any]) -> list[str]:
    """Those of the first dataset, datamodule or module that lists any."""
    found = (getattr(holder, name, None) for holder in holders for name in ("classes", "class_names"))
    return list(map(str, next((names for names in found if isinstance(names, (list, tuple))), ())))


def sample_count(loader: Any) -> int | None:
    """How many samples the loader draws from, on all ranks together if it has a `DistributedSampler`."""
    if not is_indexed(dataset := getattr(loader, "dataset", None)):
        return None
    for sampler in samplers(loader):
        if isinstance(indices := getattr(sampler, "indices", None), Sized):
            return len(indices)
    return len(dataset)  # type: ignore[arg-type]


def samplers(loader: Any) -> Iterator[Any]:
    """The loader's sampler, then each that it wraps. The last link is Lightning's `DistributedSamplerWrapper`."""
    sampler = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader, "sampler", None) if sampler is None else sampler
    while sampler is not None:
        yield sampler
        is_wrapper = type(sampler).__name__ == "DistributedSamplerWrapper"
        sampler = internals.wrapped_sampler(sampler) if is_wrapper else getattr(sampler, "sampler", None)


def file_list(source: Any) -> Sequence[Any] | None:
    """The `(path, class)` pairs of a dataset in the style of torchvision's `ImageFolder`."""
    samples = getattr(source, "samples", None)
    if isinstance(samples, Sequence) and len(samples) == len(source) > 0:
        first = samples[0]
        if isinstance(first, (tuple, list)) and first and isinstance(first[0], (str, PurePath)):
            return samples
    return None


def rows(keys: Integers) -> Integers:
    """The index in its source of each sample, from its key. Those of files mean nothing."""
    return keys & ((1 << _INDEX_BITS) - 1)


class SampleKeys:
    """Gives each sample a number that stays the same however the data is split, joined or extended.

    It is the sample's index in its source. For files it is a hash of the path, since adding one shifts the indices.
    """

    def __init__(self) -> None:
        self._hashes: dict[int, tuple[Sequence[Any], Integers]] = {}

    def table(self, dataset: Any, every_source: Sequence[Any]) -> Integers:
        """The key at each position of `dataset`. A source is known by its place among `every_source`."""
        places = list(dict.fromkeys(map(id, every_source)))

        def keys(leaf: Any) -> Integers:
            if (files := file_list(leaf)) is not None:
                return self._hashed(files, getattr(leaf, "root", None))
            return np.arange(len(leaf), dtype=np.int64) + (places.index(id(leaf)) << _INDEX_BITS)

        return per_sample(dataset, keys)

    def _hashed(self, files: Sequence[Any], root: Any) -> Integers:
        if id(files) not in self._hashes or len(self._hashes[id(files)][1]) != len(files):
            prefix = os.fspath(root) if isinstance(root, (str, PurePath)) else ""  # the folder may be moved
            names = (os.fspath(file[0]).removeprefix(prefix).replace("\\", "/").lstrip("/") for file in files)
            if len(self._hashes) >= 16:
                del self._hashes[next(iter(self._hashes))]
            self._hashes[id(files)] = files, np.fromiter(map(derive_seed, names), np.int64, len(files))
        return self._hashes[id(files)][1]
