"""Knowing which samples are in each validation batch. The loaders have stand-ins only while they are opened."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from pytorch_lightning import Trainer

from lightning_nnlab._lightning import internals
from lightning_nnlab._lightning.data.loader_tap import LoaderStandIn, Samples
from lightning_nnlab._torch.patching import patched

_TAPS: "WeakKeyDictionary[Trainer, ValidationTap]" = WeakKeyDictionary()
_POSITION_BITS = 40


@contextmanager
def tap(trainer: Trainer) -> Iterator["ValidationTap"]:
    """The one tap of this `fit` or `validate`. Enter it in `setup`."""
    shared = _TAPS.get(trainer) or _TAPS.setdefault(trainer, ValidationTap(trainer))
    shared.users += 1
    try:
        yield shared
    finally:
        shared.users -= 1
        if not shared.users:
            _TAPS.pop(trainer).patch.close()


def keys(loader: int, positions: Any) -> Any:
    """A validation sample has no history, so its place is identity enough."""
    return positions + (loader << _POSITION_BITS)


class ValidationTap:
    intervenes = False

    def __init__(self, trainer: Trainer) -> None:
        self.users, self.patch = 0, ExitStack()
        self._loop = (
            trainer.fit_loop.epoch_loop.val_loop if trainer.state.fn == "fit" else trainer.validate_loop
        )
        self._stand_ins: list[_ValidationStandIn] = []
        self._error: Exception | None = None
        self.patch.enter_context(patched(self._loop, "reset", self._reset))

    @property
    def loaders(self) -> list[Any]:
        return [x.original for x in self._stand_ins]

    def current(self, loader: int, number: int) -> Samples | None:
        """For the batch hooks. `None` where several loaders make up one batch."""
        if self._error is not None:
            raise self._error
        return self._stand_ins[loader].recent.get(number) if loader < len(self._stand_ins) else None

    def guard(self, work: Callable[..., Any], /, *args: Any) -> Any:
        """An error of ours lets the batches pass, and is raised by `current`."""
        try:
            return None if self._error is not None else work(*args)
        except Exception as error:
            self._error = error
            return None

    def _reset(self, reset: Callable[[], None]) -> None:
        with ExitStack() as stack:
            self.guard(self._lend, stack)
            reset()

    def _lend(self, stack: ExitStack) -> None:
        """The same loader gets the same stand-in, which holds its persistent workers."""
        combined, known = internals.evaluation_loader(self._loop), self._stand_ins
        if not internals.is_sequential(combined):
            self._stand_ins = []
        elif not all(isinstance(x, list) for x in combined.flattened):  # as in a dry run
            self._stand_ins = [
                next((x for x in known[at : at + 1] if x.original is loader), None)
                or _ValidationStandIn(loader, self, at)
                for at, loader in enumerate(combined.flattened)
            ]
            stack.callback(setattr, combined, "flattened", combined.flattened)
            combined.flattened = list(self._stand_ins)


class _ValidationStandIn(LoaderStandIn):
    _at: int

    def __init__(self, loader: Any, tap: ValidationTap, at: int) -> None:
        super().__init__(loader, tap)  # type: ignore[arg-type]
        vars(self)["_at"] = at

    def _follow(self, batch: Any) -> Samples:
        indices = None if self._indexed is None else self._indexed.indices_of(batch)
        dataset, found = (
            getattr(self.original, "dataset", None),
            None if indices is None else keys(self._at, indices),
        )
        samples = Samples(batch, batch, self._at, dataset, indices, found)
        number = 0 if self._is_first_batch else max(self.recent) + 1
        earlier = {n: x for n, x in self.recent.items() if n == number - 1}  # a stream is fetched one ahead
        vars(self).update(recent=earlier | {number: samples}, _is_first_batch=False)
        return samples

    def _redirection(self) -> None:
        return None
