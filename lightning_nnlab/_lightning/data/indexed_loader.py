"""Iterating the user's own DataLoader, and knowing the position in the dataset of each row that it gives.

A loader returns batches in the order in which its sampler gave their indices, whatever the workers do. So while
its iterator is being made, its sampler and collate function are swapped for ones that take notes.
"""

import copy
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from lightning_nnlab._lightning.data import datasets
from lightning_nnlab._lightning.data.collate import Reordered, TracingCollate, single_values
from lightning_nnlab._torch import internals
from lightning_nnlab._torch.batches import Integers, fields
from lightning_nnlab._torch.capture import Guard
from lightning_nnlab._torch.internals import LOADER_WORKERS

Redirection = Callable[[], Integers | None]
_LONGEST_PREFETCH = 16


def library_class(loader: Any) -> Any:
    """The class whose `__iter__` draws from the sampler, if this is a loader of indexed samples."""
    if not (isinstance(loader, DataLoader) and datasets.is_indexed(loader.dataset)):
        return None
    kind = next(x for x in type(loader).__mro__ if x is DataLoader or x.__module__.startswith("torchdata."))
    return kind if internals.makes_its_iterator_as(loader, kind) else None


class IndexedLoader:
    """Iterate `open()` as the loader would be, and ask `indices_of` about each batch as it comes.

    Our own code runs through `guard`, and if that fails the batches are still those of the loader.
    """

    def __init__(
        self, loader: Any, guard: Guard, redirection: Redirection, may_restart_workers: bool
    ) -> None:
        self.loader, self.guard = loader, guard
        self.workers: Any = None
        """The iterator that holds persistent workers. It is ours, since they run our collate function."""
        self._kind, self._may_restart_workers = library_class(loader), may_restart_workers
        self._role = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._sampler = _NotingSampler(guard, redirection)
        self._delivered: deque[tuple[list[Any], Integers | None]] = deque(maxlen=_LONGEST_PREFETCH)
        self._is_plain = type(loader).__iter__ is self._kind.__iter__
        self._twin = None if self._is_plain else self._intercepting_twin()

    def open(self) -> Iterator[Any]:
        self._delivered.clear()
        return self._open_library_iterator() if self._twin is None else iter(self._twin)

    def indices_of(self, batch: Any) -> Integers | None:
        """A subclass with its own `__iter__` may skip, hold back or edit batches, so theirs are told by content."""
        if self._is_plain:
            return self._delivered.pop()[1] if self._delivered else None
        leaves = [x for _, x in fields(batch)]
        vectors, objects = single_values(leaves), {id(x) for x in leaves if isinstance(x, Tensor)}
        numbered = list(enumerate(self._delivered))
        found = [(at, x) for at, x in numbered if not objects.isdisjoint(map(id, x[0]))] or [
            (at, x) for at, x in numbered if any(vector in vectors for vector in single_values(x[0]))
        ]
        if len(found) != 1:
            return None
        ((at, (_, indices)),) = found
        del self._delivered[at]
        return indices

    def note(self, batch: Any, drawn: Any, order: Any) -> None:
        indices = np.asarray(drawn).reshape(-1)
        known = indices.dtype.kind in "iu" and order is not None
        leaves = [] if self._is_plain else [x for _, x in fields(batch)]
        self._delivered.append((leaves, indices[order].astype(np.int64) if known else None))

    def _intercepting_twin(self) -> Any:
        """The same loader, but its `super().__iter__()` comes here. They share their attributes."""
        owner = weakref.proxy(self)
        methods = {"__iter__": lambda _: owner._open_library_iterator()}
        intercepting = type("Intercepting", (self._kind,), methods)
        bases = type(self.loader), intercepting
        kind = type(bases[0].__name__, bases, {"__del__": lambda _: None})
        twin: Any = object.__new__(kind)
        object.__setattr__(twin, "__dict__", vars(self.loader))
        return twin

    def _open_library_iterator(self) -> Iterator[Any]:
        own, parts = vars(self.loader), self.guard(self._noting_parts) or {}
        before = {key: own[key] for key in parts if key in own}
        own.update(parts)
        try:
            iterator = self._kind.__iter__(self.loader)  # the workers start now, as they would without us
        finally:
            self.workers = own[LOADER_WORKERS] if LOADER_WORKERS in parts else self.workers
            own.update(before)
        return _Delivery(iterator, self, self._sampler.pending if parts else deque())

    def _noting_parts(self) -> dict[str, Any]:
        loader = self.loader
        sampler = getattr(loader, self._role)
        keeps_workers = loader.persistent_workers and self._kind is DataLoader
        if keeps_workers and vars(loader)[LOADER_WORKERS] is not None and not self._may_restart_workers:
            return {}  # the user has started them, and starting others would draw a random seed
        if getattr(loader, "next_iter_state", None) is not None and not _resumes_without_replay(loader):
            return {}
        self._sampler.begin(sampler, draws_at_once=loader.num_workers > 0)
        parts = {self._role: self._sampler, "in_order": True}
        if self._role == "batch_sampler" and loader.collate_fn is not default_collate:
            parts["collate_fn"] = TracingCollate(loader.collate_fn)
        return parts | {LOADER_WORKERS: self.workers} if keeps_workers else parts


def _resumes_without_replay(loader: Any) -> bool:
    """Otherwise a `StatefulDataLoader` draws indices for batches that it never delivers."""
    is_torchdatas = type(loader.batch_sampler).__module__.startswith("torchdata.")
    return is_torchdatas and loader.snapshot_every_n_steps == 1


class _Delivery(Iterator[Any]):
    """The library's iterator, with each batch's indices taken off the sampler's notes."""

    def __init__(self, iterator: Any, owner: IndexedLoader, pending: "deque[Any]") -> None:
        self._iterator, self._owner, self._pending = iterator, owner, pending

    def __next__(self) -> Any:
        try:
            batch = next(self._iterator)
        finally:  # a batch that fails has used up its indices too
            drawn = self._pending.popleft() if self._pending else None
        batch, order = batch if type(batch) is Reordered else (batch, slice(None))
        self._owner.guard(self._owner.note, batch, drawn, order)
        return batch

    def __len__(self) -> int:
        return len(self._iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_iterator"), name)


class _NotingSampler:
    def __init__(self, guard: Guard, redirection: Redirection) -> None:
        self.pending: deque[Any] = deque()
        self._guard, self._redirection = guard, redirection

    def begin(self, sampler: Any, *, draws_at_once: bool) -> None:
        """Workers are given indices while the loader's parts are swapped, so their redirection is asked for now."""
        served = self._redirection() if draws_at_once else None
        self._served = (lambda: served) if draws_at_once else self._redirection
        self._sampler, self.pending = sampler, deque()
        _lend_state(sampler, self)

    def __iter__(self) -> Iterator[Any]:
        return _Drawing(iter(self._sampler), self.pending, self._guard, self._served)

    def __len__(self) -> int:
        return len(self._sampler)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_sampler"), name)


class _Drawing(Iterator[Any]):
    def __init__(self, source: Any, pending: "deque[Any]", guard: Guard, redirection: Redirection) -> None:
        self._source, self._pending, self._guard = source, pending, guard
        self._redirection: Redirection | None = redirection
        self._served: Integers | None = None
        guard(_lend_state, source, self)

    def __next__(self) -> Any:
        if self._redirection is not None:
            self._served, self._redirection = self._guard(self._redirection), None
        drawn = next(self._source)
        indices = drawn if self._served is None else self._served[np.asarray(drawn)].tolist()
        self._pending.append(self._guard(copy.copy, indices))  # some samplers refill one list
        return indices


def _lend_state(inner: Any, wrapper: Any) -> None:
    """A `StatefulDataLoader` saves its sampler, and that sampler's iterator, if they have these methods."""
    names = [name for name in ("state_dict", "load_state_dict") if hasattr(inner, name)]
    vars(wrapper).update({name: getattr(inner, name) for name in names})
