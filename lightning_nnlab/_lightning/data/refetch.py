"""Training batches of our own choosing, fetched without touching the iterator that training uses."""

import copy
import math
import multiprocessing
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Trainer
from torch.utils import data

from lightning_nnlab._lightning import loop
from lightning_nnlab._lightning.data import datasets, loader_tap
from lightning_nnlab._lightning.data.collate import Reordered, TracingCollate
from lightning_nnlab._lightning.data.indexed_loader import library_class
from lightning_nnlab._torch.batches import Integers, cloned, map_tensors, size_in_bytes, tensors_in
from lightning_nnlab._torch.devices import spare_memory
from lightning_nnlab._torch.random_state import borrowed_rng, derive_seed, keyed_generator
from lightning_nnlab._torch.snapshot import Snapshot


class RefetchSource:
    """One training loader: which samples it draws from, and how to make a batch of any of them."""

    def __init__(self, loader: Any) -> None:
        self.loader, self.dataset, self.collate = loader, loader.dataset, loader.collate_fn
        self.batch_size: int | None = None
        """`None` if each item of the dataset is a whole batch."""
        self.shared = False
        """Whether all ranks hold this dataset, and a `DistributedSampler` deals it out."""
        self.pool: Integers = np.arange(len(self.dataset))
        """The positions that an epoch visits, on all ranks if `shared`."""
        self.groups: list[list[int]] | None = None
        """A custom batch sampler's batches. It may know that other samples do not collate together."""
        for sampler in datasets.samplers(loader):
            kind = type(sampler)
            if kind is data.BatchSampler:
                self.batch_size = sampler.batch_size
            elif kind is data.DistributedSampler or kind.__name__ == "DistributedSamplerWrapper":
                self.shared = True
            elif kind in (data.SequentialSampler, data.RandomSampler):
                self.pool = np.arange(len(sampler.data_source))
            else:
                self._listen_to(sampler)
                break

    def _listen_to(self, sampler: Any) -> None:
        """Run a copy for an epoch. It may leave samples out or repeat them, and so must we."""
        kept = {id(part): part for part in datasets.nested(self.dataset)}
        with Snapshot(sampler, data=True), borrowed_rng("sampler"):
            drawn = [copy.copy(x) for x in islice(copy.deepcopy(sampler, kept), len(self.dataset))]
        if not drawn:
            raise ValueError("the sampler has no samples left")
        if np.ndim(drawn[0]):
            self.groups = sorted([int(index) for index in group] for group in drawn)
            self.batch_size = int(np.median([len(group) for group in self.groups]))
            drawn = [index for group in self.groups for index in group]
        self.pool = np.sort(np.asarray(drawn).astype(np.int64, casting="same_kind"))

    def shuffled(self, count: int, least: int, *key: object) -> list[list[int]]:
        """At `least` so many batches, that hold `count` samples, or all if there are fewer."""
        generator, size = keyed_generator(*key), self.batch_size or 1
        if self.groups is not None:
            order = torch.randperm(len(self.groups), generator=generator)[: max(least, -(-count // size))]
            return [self.groups[at] for at in order]
        chosen = self.pool[torch.randperm(len(self.pool), generator=generator)[: max(least, count)].numpy()]
        parts = np.array_split(chosen, max(least, math.ceil(len(chosen) / size)))
        return [part.tolist() for part in parts if len(part)]

    def fetch(self, chosen: Sequence[list[int]], traced: bool = False) -> list[Any]:
        """The batches of these positions. Random augmentation depends only on the positions."""
        return list(self.stream(chosen, traced))

    def stream(self, chosen: Sequence[list[int]], traced: bool = False) -> Generator[Any, None, None]:
        """The same, one at a time. The global random state is borrowed until it is closed."""
        loader, collate = self.loader, self.collate
        if (
            traced
            and collate is loader.collate_fn
            and loader.batch_sampler is not None
            and collate is not data.default_collate
        ):
            collate = TracingCollate(collate)
        form = "rows" if loader.batch_sampler is not None else "list" if self.batch_size else "item"
        with Snapshot(self.dataset, loader.collate_fn, data=True), borrowed_rng():
            if not self._needs_workers(len(chosen)):
                fetcher = _Fetcher(self.dataset, chosen, collate, form)
                yield from (fetcher[at] for at in range(len(chosen)))
                return
            yield from (
                data.DataLoader(
                    _Fetcher(self.dataset, chosen, collate, form),
                    None,
                    num_workers=min(loader.num_workers, len(chosen)),
                    collate_fn=_as_it_is,
                    worker_init_fn=loader.worker_init_fn and partial(_start_worker, loader.worker_init_fn),
                    multiprocessing_context=loader.multiprocessing_context,
                    timeout=loader.timeout,
                    generator=keyed_generator("workers"),
                )
            )

    def _needs_workers(self, batches: int) -> bool:
        """Workers of our own, if the dataset is set up in them, or if the work is worth starting them."""
        if not self.loader.num_workers:
            return False
        setup = getattr(self.loader.worker_init_fn, "func", self.loader.worker_init_fn)
        if setup is not None and getattr(setup, "__name__", "") != "pl_worker_init_function":
            return True
        context = self.loader.multiprocessing_context
        method = context.get_start_method() if context else multiprocessing.get_start_method(allow_none=True)
        return batches > (4 if method == "fork" else 256)


class _Fetcher(data.Dataset[Any]):
    def __init__(self, dataset: Any, chosen: Sequence[list[int]], collate: Any, form: str) -> None:
        self.dataset, self.chosen, self.collate, self.form = dataset, chosen, collate, form

    def __len__(self) -> int:
        return len(self.chosen)

    def __getitem__(self, at: int) -> Any:
        indices, dataset = self.chosen[at], self.dataset
        with borrowed_rng(derive_seed(*indices)):
            if self.form != "rows":
                return self.collate(dataset[indices if self.form == "list" else indices[0]])
            several = getattr(dataset, "__getitems__", None)
            return self.collate(several(indices) if several else [dataset[index] for index in indices])


def _start_worker(setup: Callable[[int], None], worker: int) -> None:
    """`get_worker_info().dataset` must be the user's own, for their function to set it up."""
    info: Any = data.get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    setup(worker)


def _as_it_is(batch: Any) -> Any:
    return batch


def sources(trainer: Trainer) -> list[RefetchSource] | None:
    """A source for each training loader, or `None` if one of them can only be read in order."""
    found = sources_of([loader_tap.untapped(loader) for loader in loop.train_loaders(trainer)])
    for source in found or ():
        source.shared |= trainer.world_size == 1
    return found


def sources_of(loaders: Sequence[Any]) -> list[RefetchSource] | None:
    if not all(map(_is_plain, loaders)):
        return None
    try:
        return [RefetchSource(loader) for loader in loaders]
    except Exception:  # its sampler cannot be copied, or gives something other than positions
        return None


def _is_plain(loader: Any) -> bool:
    """A subclass that iterates in its own way may also edit the batches, and then only its own will do."""
    kind = library_class(loader)
    return kind is not None and type(loader).__iter__ is kind.__iter__ and len(loader.dataset) > 0


def combine(trainer: Trainer, parts: Sequence[Sequence[Any]]) -> list[Any]:
    """Batches in the form that `training_step` gets, from those of each loader. Shorter lists are cycled."""
    rows = [[part[at % len(part)] for part in parts] for at in range(max(map(len, parts)))]
    return [loop.as_one_batch(trainer, row) for row in rows if any(batch is not None for batch in row)]


def draw(trainer: Trainer, found: Sequence[RefetchSource], count: int, deal: bool) -> list[Any]:
    """Batches of `count` samples over all ranks, the same ones each time for the same data.

    With `deal` the ranks split the samples of a shared dataset. Otherwise each gets them all.
    """
    shared = all(source.shared for source in found)
    count = count if shared else -(-count // trainer.world_size)
    plans = []
    for position, source in enumerate(found):
        wanted = count
        if source.batch_size is None:  # the size of the dataset's own batches shows only in one
            wanted = -(-count // size_of(source.fetch([[int(source.pool[0])]])[0]))
        key = "draw", position, 0 if shared else trainer.global_rank
        plans.append(source.shuffled(wanted, trainer.world_size if shared and deal else 1, *key))
    numbers = range(len(max(zip(found, plans, strict=True), key=lambda x: len(x[0].pool))[1]))
    if shared and deal:
        numbers = numbers[trainer.global_rank :: trainer.world_size]
    if not numbers:
        return []
    parts = [x.fetch([plan[at % len(plan)] for at in numbers]) for x, plan in zip(found, plans, strict=True)]
    return combine(trainer, parts)


def fetch_as_trained(
    trainer: Trainer, found: Sequence[RefetchSource], position: int, chosen: list[list[int]]
) -> list[Any]:
    """A loader's batches with `LabelNoise`'s labels, and without its taking note of them."""
    tap = loader_tap.existing_tap(trainer)
    if tap is None or not any(tap.editors):
        return found[position].fetch(chosen)
    return [part.batch for part in as_trained(trainer, found[position], position, chosen)]


def as_trained(
    trainer: Trainer, source: RefetchSource, position: int, chosen: list[list[int]]
) -> Generator[loader_tap.Samples, None, None]:
    """The same one at a time, each with its samples' identities. The Trainer must have a tap."""
    tap: Any = loader_tap.existing_tap(trainer)
    with closing(source.stream(chosen, traced=True)) as batches:
        for rows, batch in zip(chosen, batches, strict=True):
            indices: Any = np.asarray(rows)
            if type(batch) is Reordered:
                batch, indices = batch.batch, None if batch.order is None else indices[batch.order]
            ids = None if indices is None else tap.data.keys(position, indices)
            part = loader_tap.Samples(batch, batch, position, source.dataset, indices, ids, is_dry_run=True)
            for editor in filter(None, tap.editors if batch is not None else ()):
                editor(part)
            yield part


def size_of(batch: Any) -> int:
    """How many samples a batch holds, going by its first tensor."""
    return max(1, next((len(x) for x in tensors_in(batch) if x.ndim), 1))


class Recent:
    """Copies of a stream's latest batches, as they were on the device. Reading ahead would take them from training.

    They wait on the host if the device cannot spare the memory.
    """

    def __init__(self, count: int) -> None:
        self._count, self._held = count, 0
        self._batches: deque[Any] = deque()
        self._home: torch.device | None = None
        self._fits = True

    def add(self, batch: Any, device: torch.device) -> None:
        if batch is None:
            return
        if self._home is None:
            needed = size_in_bytes(batch) * -(-self._count // size_of(batch))
            self._home, self._fits = device, spare_memory(device, needed) == needed
        kept = cloned(batch) if self._fits else map_tensors(batch, lambda x: x.detach().cpu().clone())
        self._batches.append(kept)
        self._held += size_of(batch)
        while self._held - size_of(self._batches[0]) >= self._count:
            self._held -= size_of(self._batches.popleft())

    def batches(self) -> list[Any]:
        return list(self._batches)

    def on_device(self, batch: Any) -> Any:
        return batch if self._fits else map_tensors(batch, lambda x: x.to(self._home))
