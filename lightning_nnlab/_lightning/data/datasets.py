"""Looking through loaders, `Subset` and `ConcatDataset` to the datasets that hold the samples."""

from collections.abc import Iterable, Iterator, Sized
from typing import Any, NamedTuple

import numpy as np
from pytorch_lightning import Trainer
from torch import Tensor
from torch.utils import data
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from lightning_nnlab._lightning import internals, loop
from lightning_nnlab._torch.batches import Integers

_DRAW_FROM_ALL = (data.SequentialSampler, data.RandomSampler, data.BatchSampler, data.DistributedSampler)


class Part(NamedTuple):
    """Where some positions of a dataset lead."""

    leaf: Any
    rows: Integers
    """In `leaf`."""
    among: Integers | slice
    """Which of the positions they are."""


def is_indexed(dataset: Any) -> bool:
    return isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)


def is_arrow(x: Any) -> bool:
    """Whether this is a Hugging Face `datasets.Dataset`."""
    return hasattr(type(x), "with_format") and hasattr(type(x), "features")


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


def as_integers(indices: Any) -> Integers:
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop, indices.step, dtype=np.int64)
    return np.asarray(indices.cpu() if isinstance(indices, Tensor) else indices, dtype=np.int64).reshape(-1)


def locate(dataset: Any, positions: Integers, among: Integers | slice = slice(None)) -> Iterator[Part]:
    """The rows behind these positions of `dataset`."""
    if len(positions) and positions.min() < 0:
        positions = np.where(positions < 0, positions + len(dataset), positions)
    if isinstance(dataset, Subset):
        indices = dataset.indices
        is_few = 8 * len(positions) < len(indices)
        rows = as_integers([indices[at] for at in positions.tolist()]) if is_few else None
        yield from locate(dataset.dataset, as_integers(indices)[positions] if rows is None else rows, among)
    elif isinstance(dataset, ConcatDataset):
        which = np.searchsorted(dataset.cumulative_sizes, positions, side="right")
        order = which.argsort(kind="stable")
        groups = np.split(order, np.bincount(which, minlength=len(dataset.datasets)).cumsum()[:-1])
        for part, start, group in zip(dataset.datasets, [0, *dataset.cumulative_sizes], groups, strict=False):
            yield from locate(
                part, positions[group] - start, group if isinstance(among, slice) else among[group]
            )
    elif len(positions):
        yield Part(dataset, positions, among)


def rows_behind(dataset: Any, positions: Integers) -> Integers:
    """The index of each position in the dataset that holds it."""
    rows = np.empty_like(positions)
    for part in locate(dataset, positions):
        rows[part.among] = part.rows
    return rows


def class_names(holders: Iterable[Any]) -> list[str]:
    """Those of the first dataset, datamodule or module that lists any."""
    return next(filter(None, map(_own_class_names, holders)), [])


def _own_class_names(holder: Any) -> list[str]:
    found = [getattr(holder, name, None) for name in ("classes", "class_names")]
    for table in filter(is_arrow, [holder, *getattr(holder, "__dict__", {}).values()]):
        found += [getattr((table.features or {}).get(name), "names", None) for name in ("label", "labels")]
    listed = (x for x in found if isinstance(x, (list, tuple)) or (isinstance(x, np.ndarray) and x.ndim == 1))
    return list(map(str, next(listed, ())))


def chosen_indices(loader: Any) -> Any:
    """The positions that the loader's sampler draws from, if it lists them."""
    for sampler in samplers(loader):
        is_list = isinstance(sampler, (list, tuple, range, np.ndarray, Tensor))
        indices = sampler if is_list else getattr(sampler, "indices", None)
        if isinstance(indices, (list, tuple, range, np.ndarray, Tensor)) and not np.ndim(indices[:1]) > 1:
            return indices
    return None


def may_skip_samples(loader: Any) -> bool:
    """Whether a sampler of the user's own may leave out samples, without listing those that it draws."""
    known = (isinstance(x, _DRAW_FROM_ALL) for x in samplers(loader))
    return chosen_indices(loader) is None and not all(known)


def sample_count(loader: Any) -> int | None:
    """How many samples the loader draws from, on all ranks together if it has a `DistributedSampler`."""
    if not is_indexed(dataset := getattr(loader, "dataset", None)):
        return None
    return len(dataset if (indices := chosen_indices(loader)) is None else indices)  # type: ignore[arg-type]


def samplers(loader: Any) -> Iterator[Any]:
    """The loader's sampler, then each that it wraps. The last link is Lightning's `DistributedSamplerWrapper`."""
    sampler = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader, "sampler", None) if sampler is None else sampler
    while sampler is not None:
        yield sampler
        is_wrapper = type(sampler).__name__ == "DistributedSamplerWrapper"
        sampler = internals.wrapped_sampler(sampler) if is_wrapper else getattr(sampler, "sampler", None)
