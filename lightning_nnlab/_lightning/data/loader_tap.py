"""Knowing which samples are in each training batch, and editing batches before the module sees them.

No callback hook can do either. So `strategy.process_dataloader`, which sees every training loader after
Lightning has added its sampler, is wrapped to return a stand-in.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, proxy

import numpy as np
from pytorch_lightning import Trainer

from lightning_nnlab._lightning import internals, loop
from lightning_nnlab._lightning.data import batch_fields, datasets
from lightning_nnlab._lightning.data.indexed_loader import IndexedLoader, library_class
from lightning_nnlab._lightning.data.watch import watch_of
from lightning_nnlab._torch.batches import Integers, as_tensor, fields, get
from lightning_nnlab._torch.internals import LOADER_WORKERS
from lightning_nnlab._torch.patching import patched
from lightning_nnlab._torch.random_state import derive_seed

_NO_IDS = (
    "the samples have no ids, and the rows of a batch cannot be matched to them: they come from a stream, or "
    "collate_fn reorders them, or the loader iterates, in a way that cannot be traced"
)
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
    """Each row's identity, which survives any edit of the data. `None` for a stream."""
    table: Integers | None = None
    """The keys of the whole dataset, as the same object throughout an epoch."""
    is_dry_run: bool = False
    """Whether the batch was drawn for a measurement, so that editors should keep no record of it."""

    def ids(self, field: batch_fields.Field) -> tuple[Integers, list[str] | None]:
        """Each row's identity, and the strings that those are hashes of, if they are.

        It is the batch's `field` if that is given, else `keys`, else a field with a usual name.
        """
        if field is None and self.keys is not None:
            return self.keys, None
        if callable(field):
            values = [field(self.original)]
        else:
            paths = map(partial(batch_fields.find, self.original), ID_NAMES if field is None else [field])
            values = [get(self.original, path) for path in paths if path is not None]
        for value in values:
            if (numbers := as_tensor(value)) is None and value is not None:
                names = [value] if isinstance(value, str) else list(map(str, value))
                return np.array(list(map(derive_seed, names)), dtype=np.int64), names
            if batch_fields.is_integer(numbers):
                return numbers.reshape(-1).cpu().long().numpy(), None  # type: ignore[union-attr]
        problem = f"sample_id={field!r} is not a field of ids" if field is not None else _NO_IDS
        raise ValueError(
            f"{problem}. Put an integer or string id in each sample and name that field with sample_id=. "
            f"The batch has {batch_fields.describe(self.original)}"
        )

    def positions(self) -> list[Integers]:
        """What a field would hold that is each sample's index, in this dataset or in the one behind a split."""
        return (
            [] if self.indices is None else [self.indices, datasets.rows_behind(self.dataset, self.indices)]
        )


Editor = Callable[[Samples], None]
"""Sets `samples.batch`, and leaves the old one as it was."""

Redirect = Callable[[int], Integers | None]
"""For the loader at this position: which sample to serve in this epoch for each that its sampler draws."""

_TAPS: "WeakKeyDictionary[Trainer, SampleTap]" = WeakKeyDictionary()


@contextmanager
def tap(
    trainer: Trainer, editor: Editor | None = None, redirect: Redirect | None = None
) -> Iterator["SampleTap"]:
    """The Trainer's one tap. Enter this in `setup("fit")`, and leave it when the fit ends."""
    shared = _TAPS.get(trainer) or _TAPS.setdefault(trainer, SampleTap(trainer))
    shared.editors.append(editor)
    try:
        shared.redirect = redirect or shared.redirect
        shared.take_over_loaded()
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
        self.data = watch_of(trainer)
        self.redirect: Redirect | None = None
        self._error: Exception | None = None
        self._patch = ExitStack()
        self._patch.enter_context(patched(trainer.strategy, "process_dataloader", self._process_dataloader))

    @property
    def intervenes(self) -> bool:
        return self.redirect is not None or any(self.editors)

    def guard(self, work: Callable[..., Any], /, *args: Any) -> Any:
        """Where only monitors listen, an error of ours lets the batches pass, and is raised by `current`."""
        try:
            return None if self._error is not None else work(*args)
        except Exception as error:
            if self.intervenes:
                raise
            self._error = error
            return None

    def current(self) -> list[Samples]:
        """The parts of the batch being trained on, one for each loader. For the batch hooks."""
        if self._error is not None:
            raise self._error
        number = internals.batches_fetched(self.trainer) - 1 - len(loop.current_load(self.trainer).batches)
        return [loader.recent[number] for loader in _stand_ins(self.trainer) if number in loader.recent]

    def field_in(self, loader: int, field: batch_fields.Field) -> batch_fields.Field:
        """`field`, less the key of this loader in front of it, if the batch is a collection of several."""
        if not isinstance(field, str):
            return field
        markers = [object() for _ in loop.train_loaders(self.trainer)]
        places = fields(loop.as_one_batch(self.trainer, markers))
        path = next(path for path, x in places if x is markers[loader])
        return field.removeprefix("".join(f"{key}." for key in path))

    def take_over_loaded(self) -> None:
        """A datamodule's `setup` may have had the data loaded already. Only an intervention has it loaded again."""
        if (combined := internals.combined_loader(self.trainer)) is None:
            return
        if self.intervenes:
            internals.unload_training_data(self.trainer)
        else:  # the first epoch's iterator has been made, and that epoch goes unseen
            combined.flattened = [LoaderStandIn(untapped(loader), self) for loader in combined.flattened]

    def remove(self) -> None:
        self._patch.close()
        # Lightning has written the stand-ins into the user's own CombinedLoader.
        if (combined := internals.combined_loader(self.trainer)) is not None:
            combined.flattened = [untapped(loader) for loader in combined.flattened]

    def _process_dataloader(self, process: Callable[[Any], Any], dataloader: Any) -> object:
        # Outside the guard, so it calls nothing of ours.
        loader = process(dataloader.original if type(dataloader) is LoaderStandIn else dataloader)
        stand_in = self.guard(self._stand_in, loader) if self.trainer.training else None
        return loader if stand_in is None else stand_in

    def _stand_in(self, loader: Any) -> "LoaderStandIn":
        """The same loader gets the same stand-in, so that a reload keeps its persistent workers."""
        known = (x for x in _stand_ins(self.trainer) if x.original is loader)
        return next(known, None) or LoaderStandIn(loader, self)


def _stand_ins(trainer: Trainer) -> list["LoaderStandIn"]:
    return [loader for loader in loop.train_loaders(trainer) if type(loader) is LoaderStandIn]


def untapped(loader: Any) -> Any:
    """The user's own loader. Iterating it applies no edit and disturbs no record."""
    return loader.original if type(loader) is LoaderStandIn else loader


class LoaderStandIn:
    """Stands in for a loader, and passes for it in `isinstance` and attribute access."""

    original: Any
    recent: dict[int, Samples]
    _tap: SampleTap
    _indexed: IndexedLoader | None
    _is_first_batch: bool

    def __init__(self, loader: Any, tap: SampleTap) -> None:
        vars(self).update(original=loader, recent={}, _tap=tap, _is_first_batch=True, _indexed=None)
        if library_class(loader) is not None:
            # No cycle, so that persistent workers stop as soon as a reload drops this loader.
            redirection = partial(type(self)._redirection, proxy(self))
            vars(self)["_indexed"] = IndexedLoader(loader, tap.guard, redirection, tap.intervenes)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.original)

    def __getattr__(self, name: str) -> Any:
        if name == LOADER_WORKERS and self._indexed is not None and self._indexed.workers is not None:
            return self._indexed.workers  # Lightning looks here for workers to stop
        return getattr(self.original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == LOADER_WORKERS and self._indexed is not None:
            self._indexed.workers = value
        setattr(self.original, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return untapped, (self.original,)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self.original)

    def __iter__(self) -> Iterator[Any]:
        vars(self)["_is_first_batch"] = True
        return self._passing(iter(self.original) if self._indexed is None else self._indexed.open())

    def _passing(self, iterator: Iterator[Any]) -> Iterator[Any]:
        for batch in iterator:
            samples = self._tap.guard(self._follow, batch)
            yield batch if samples is None else samples.batch

    def _follow(self, batch: Any) -> Samples:
        indices = None if self._indexed is None else self._indexed.indices_of(batch)
        data, position = self._tap.data, self._position()
        if self._is_first_batch and indices is not None:
            data.look(again=True)  # a Subset's indices may have been changed in place
            vars(self)["_is_first_batch"] = False
        keys = None if indices is None else data.keys(position, indices)
        dataset, table = (
            getattr(self.original, "dataset", None),
            None if keys is None else data.table(position),
        )
        samples = Samples(batch, batch, position, dataset, indices, keys, table)
        for editor in self._tap.editors if batch is not None else ():
            if editor is not None:
                editor(samples)
        number = internals.batches_fetched(self._tap.trainer)
        vars(self)["recent"] = {n: x for n, x in self.recent.items() if n == number - 1} | {number: samples}
        return samples

    def _position(self) -> int:
        loaders = enumerate(loop.train_loaders(self._tap.trainer))
        return next((at for at, x in loaders if type(x) is LoaderStandIn and vars(x) is vars(self)), 0)

    def _redirection(self) -> Integers | None:
        return None if self._tap.redirect is None else self._tap.redirect(self._position())
