"""Knowing which samples are in each training batch, and editing batches before the module sees them.

No callback hook can do either. So `strategy.process_dataloader`, which sees every training loader after
Lightning has added its sampler, is wrapped to return a stand-in. That iterates a copy of the loader whose
sampler keeps a note of the indices that it hands out. The dataset and the workers are not touched.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from pytorch_lightning import Trainer
from pytorch_lightning.utilities.combined_loader import _shutdown_workers_and_reset_iterator
from torch.utils._pytree import tree_flatten_with_path
from torch.utils.data import DataLoader, default_collate

from lightning_nnlab._trainer import batches, datasets, loop
from lightning_nnlab._trainer.collate import Reordered, TracingCollate
from lightning_nnlab.functional._random import derive_seed
from lightning_nnlab.functional.label_noise import Integers

_NO_IDS = "the samples have no ids: they come from a stream, or collate_fn reorders them in a way that cannot be traced"
ID_NAMES = ("sample_id", "id", "idx", "index", "uid", "__key__")


@dataclass
class Samples:
    """One loader's part of a training batch, as it was before it went to the device."""

    batch: Any
    """With the editors' changes."""
    original: Any
    """As the loader gave it."""
    loader: int
    """The loader's position among the training loaders."""
    dataset: Any
    indices: Integers | None
    """Each row's position in `dataset`. `None` for a stream."""
    keys: Integers | None
    """Each row's identity, which survives splitting and growth. `None` for a stream."""
    table: Integers | None = None
    """The keys of the whole dataset, as the same object throughout an epoch."""
    rehearsed: bool = False
    """Whether the batch was drawn for a measurement, so that editors should keep no record of it."""

    def ids(self, field: batches.Field) -> Integers:
        """Each row's identity: the batch's `field` if that is given, else `keys`, else a field with a usual name."""
        if field is None and self.keys is not None:
            return self.keys
        for name in ID_NAMES if field is None else [field]:
            if (path := batches.find(self.original, name)) is not None:
                value = batches.get(self.original, path)
                if (numbers := batches.as_tensor(value)) is None:
                    names = [value] if isinstance(value, str) else value
                    return np.array([derive_seed(str(name)) for name in names], dtype=np.int64)
                if batches.is_integer(numbers):
                    return numbers.reshape(-1).long().cpu().numpy()
        problem = f"sample_id={field!r} is not a field of ids" if field is not None else _NO_IDS
        raise ValueError(
            f"{problem}. Put an integer or string id in each sample and name that field with sample_id=. "
            f"The batch has {batches.describe(self.original)}"
        )


Editor = Callable[[Samples], None]
"""Sets `samples.batch`, and leaves the old one as it was."""

Redirect = Callable[[int], Integers | None]
"""For the loader at this position: which sample to serve in this epoch for each that its sampler draws."""

_TAPS: "WeakKeyDictionary[Trainer, SampleTap]" = WeakKeyDictionary()


@contextmanager
def tap(trainer: Trainer, editor: Editor | None = None) -> Iterator["SampleTap"]:
    """The Trainer's one tap. Enter this in `setup("fit")`, and leave it when the fit ends."""
    shared = _TAPS.get(trainer) or _TAPS.setdefault(trainer, SampleTap(trainer))
    shared.editors.append(editor)
    try:
        yield shared
    finally:
        shared.editors.remove(editor)
        if not shared.editors:
            _TAPS.pop(trainer).remove()


def existing_tap(trainer: Trainer) -> "SampleTap | None":
    return _TAPS.get(trainer)


class SampleTap:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.editors: list[Editor | None] = []
        self.keys = datasets.SampleKeys()
        self.redirect: Redirect | None = None
        self._patched = vars(trainer.strategy).get("process_dataloader")
        self._process = trainer.strategy.process_dataloader
        trainer.strategy.process_dataloader = self._wrap  # type: ignore[method-assign]
        trainer.fit_loop._combined_loader = None  # a datamodule's `setup` may have had it loaded already

    def current(self) -> list[Samples]:
        """The parts of the batch being trained on, one for each loader. For the batch hooks."""
        number = self.fetched() - 1 - len(getattr(loop.current_load(self.trainer), "batches", ()))
        loaders = [loader for loader in loop.train_loaders(self.trainer) if type(loader) is _Tapped]
        return [loader.recent[number] for loader in loaders if number in loader.recent]

    def fetched(self) -> int:
        """How many batches Lightning has fetched in this epoch. For streams it is one ahead of training."""
        return getattr(getattr(self.trainer.fit_loop._combined_loader, "_iterator", None), "_idx", 0)

    def field_in(self, loader: int, field: batches.Field) -> batches.Field:
        """`field`, less the key of this loader in front of it, if the batch is a collection of several."""
        combined: Any = self.trainer.fit_loop._combined_loader
        path = tree_flatten_with_path(combined.iterables)[0][loader][0]
        prefix = "".join(f"{getattr(part, 'key', getattr(part, 'idx', ''))}." for part in path)
        return field.removeprefix(prefix) if isinstance(field, str) else field

    def remove(self) -> None:
        del self.trainer.strategy.process_dataloader
        if self._patched is not None:
            self.trainer.strategy.process_dataloader = self._patched  # type: ignore[method-assign]
        # Lightning has written the stand-ins into the user's own CombinedLoader.
        if (combined := self.trainer.fit_loop._combined_loader) is not None:
            for loader in combined.flattened:
                if type(loader) is _Tapped:
                    _shutdown_workers_and_reset_iterator(loader)
            combined.flattened = [untapped(loader) for loader in combined.flattened]

    def _wrap(self, dataloader: object) -> object:
        loader = self._process(untapped(dataloader))
        if not self.trainer.training:
            return loader
        # The same loader gets the same stand-in, so that a reload keeps its persistent workers.
        known = (x for x in loop.train_loaders(self.trainer) if type(x) is _Tapped and x.original is loader)
        return next(known, None) or _Tapped(loader, self)


def untapped(loader: Any) -> Any:
    """The user's own loader. Iterating it applies no edit and disturbs no record."""
    return loader.original if type(loader) is _Tapped else loader


class _Tapped:
    """Stands in for a loader, and passes for it in `isinstance` and attribute access."""

    original: Any
    recent: dict[int, Samples]
    _working: Any
    _tap: SampleTap
    _notes: "_NotingSampler | None"
    _table: Integers | None

    def __init__(self, loader: Any, tap: SampleTap) -> None:
        working, notes = loader, None
        if isinstance(loader, DataLoader) and datasets.is_indexed(loader.dataset):
            working = copy.copy(loader)
            role = "sampler" if loader.batch_sampler is None else "batch_sampler"
            notes = _NotingSampler(getattr(loader, role))
            vars(working).update({role: notes, "_iterator": None, "in_order": True})
            if role == "batch_sampler" and loader.collate_fn is not default_collate:
                working.collate_fn = TracingCollate(loader.collate_fn)
        vars(self).update(original=loader, recent={}, _working=working, _tap=tap, _notes=notes, _table=None)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.original)

    def __getattr__(self, name: str) -> Any:
        return getattr(
            self.original if name in ("sampler", "batch_sampler", "collate_fn") else self._working, name
        )

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._working, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return untapped, (self.original,)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self.original)

    def __iter__(self) -> Iterator[Any]:
        vars(self)["_table"] = None  # a Subset's indices may have been changed in place
        pending = None if self._notes is None else self._notes.begin(self._redirection)
        return self._follow(iter(self._working), pending)  # the workers start now, as they would without us

    def _follow(self, iterator: Iterator[Any], pending: "deque[Any] | None") -> Iterator[Any]:
        tap, position = self._tap, self._position()
        dataset = getattr(self.original, "dataset", None)
        for batch in iterator:
            indices = keys = None
            if pending:
                indices = np.asarray(pending.popleft()).reshape(-1)
                known = indices.dtype.kind in "iu"
                if type(batch) is Reordered:
                    known &= batch.order is not None
                    batch, indices = batch.batch, indices[batch.order]
                indices = indices.astype(np.int64) if known else None
                keys = None if indices is None else self._keys()[indices]
            samples = Samples(batch, batch, position, dataset, indices, keys, self._table)
            for editor in tap.editors if batch is not None else ():
                if editor is not None:
                    editor(samples)
            number = tap.fetched()
            vars(self)["recent"] = {n: x for n, x in self.recent.items() if n == number - 1} | {
                number: samples
            }
            yield samples.batch
        if pending:
            raise RuntimeError(
                f"{type(self.original).__name__} gave fewer batches than its sampler, so its samples cannot be "
                "identified. Drop samples in the sampler or in collate_fn instead"
            )

    def _position(self) -> int:
        return next((at for at, x in enumerate(loop.train_loaders(self._tap.trainer)) if x is self), 0)

    def _redirection(self) -> Integers | None:
        return None if self._tap.redirect is None else self._tap.redirect(self._position())

    def _keys(self) -> Integers:
        dataset = self.original.dataset
        if self._table is None or len(self._table) != len(dataset):
            loaders = [*loop.train_loaders(self._tap.trainer), self]
            sources = [source for x in loaders for source in datasets.sources(getattr(x, "dataset", None))]
            vars(self)["_table"] = self._tap.keys.table(dataset, sources)
        return self._table  # type: ignore[return-value]


class _NotingSampler:
    """A loader returns batches in the order in which its sampler gave their indices, whatever the workers do."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self._pending: deque[Any] = deque()
        self._redirection: Callable[[], Integers | None] = lambda: None

    def begin(self, redirection: Callable[[], Integers | None]) -> "deque[Any]":
        """The queue that the next iteration fills."""
        self._pending, self._redirection = deque(), redirection
        return self._pending

    def __iter__(self) -> Iterator[Any]:
        return self._noting(iter(self._sampler), self._pending)

    def _noting(self, source: Iterable[Any], pending: "deque[Any]") -> Iterator[Any]:
        served = self._redirection()
        for drawn in source:
            indices = drawn if served is None else served[np.asarray(drawn)].tolist()
            pending.append(copy.copy(indices))  # some samplers refill one list
            yield indices

    def __len__(self) -> int:
        return len(self._sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_sampler"), name)
