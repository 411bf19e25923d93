"""Taking many batches through a model in step, so that each layer is settled before any batch passes it.

Every round runs each batch up to its next chosen layer, and stops it there. A module that a batch has already
been through is not run again: its output is replayed. So a sweep costs little more than one pass, at any depth.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain, islice, takewhile
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from lightning_nnlab._torch import internals
from lightning_nnlab._torch.batches import cloned, size_in_bytes, tensors_in
from lightning_nnlab._torch.capture import eager, unobserved
from lightning_nnlab._torch.devices import spare_memory, values_at
from lightning_nnlab._torch.feeding import Forward, held
from lightning_nnlab._torch.internals import in_backward
from lightning_nnlab._torch.modules import named_layers
from lightning_nnlab._torch.patching import patched
from lightning_nnlab._torch.random_state import borrowed_rng
from lightning_nnlab._torch.ranks import RankLeft, RanksApart, run_on_all_ranks, world_size
from lightning_nnlab._torch.sharded import is_sharded
from lightning_nnlab._torch.snapshot import Snapshot

T = TypeVar("T")
Observer = Callable[[str, Tensor], None]
"""Gets a layer's name and its input."""

CACHE_MB = 1024
_PROBED_VALUES = 256


class Stop(BaseException):
    """Ends a forward pass. It is no `Exception`, so that the model's own handlers let it through."""


class _Unfaithful(Exception):
    """Replaying outputs does not give what the model computes."""


class _OnCollective(internals.DispatchMode):
    """Calls `action` before each operator that communicates with other ranks."""

    supports_higher_order_operators = True

    def __init__(self, action: Callable[[], object]) -> None:
        super().__init__()
        self._action = action

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in getattr(func, "namespace", ""):
            self._action()
        return func(*args, **(kwargs or {}))


def _until_collective(forward: Forward, batch: Any) -> bool:
    """Run a pass as far as its first collective, and say whether it has one."""
    reached = []

    def stop() -> None:
        reached.append(True)
        raise Stop

    try:
        with _OnCollective(stop):
            forward(batch)
    except Stop:
        if not reached:
            raise
    return bool(reached)


def pacing(
    model: nn.Module, layers: Iterable[nn.Module], first: list[Any], forward: Forward, sync: bool
) -> tuple[Forward, bool]:
    """The `forward` to use, and whether the ranks must go in lockstep: the same number of passes, each to its end.

    That is so if the pass communicates. Where it does so only after all of `layers`, as a loss does, it is cut
    short there instead. `first` holds this rank's first batch, if it has one.
    """
    if is_sharded(model):
        return forward, True
    if not sync or world_size() == 1:
        return forward, False
    if not any(run_on_all_ranks(lambda: any(_until_collective(forward, cloned(x)) for x in first))):
        return forward, False
    padding(first, sync)
    events: list[str] = []

    def needs_the_rest() -> bool:
        with ExitStack() as stack, _OnCollective(lambda: events.append("collective")):
            for layer in layers:
                stack.enter_context(layer.register_forward_pre_hook(lambda *_: events.append("layer")))
            forward(cloned(first[0]))
        return "layer" in events[events.index("collective") :]

    in_lockstep = any(run_on_all_ranks(needs_the_rest))
    return forward if in_lockstep else partial(_until_collective, forward), in_lockstep


@contextmanager
def in_evaluation(model: nn.Module, edited: Iterable[Tensor] = ()) -> Iterator[None]:
    """Eval mode, uncompiled and without autograd. Afterwards all but the `edited` tensors is as it was."""
    with torch.inference_mode(False), torch.no_grad(), eager(), borrowed_rng(0), Snapshot(model, skip=edited):
        for layer in model.modules():
            layer.training = False  # `eval()` may be overridden, to merge weights or to keep dropout on
        yield


def hold(batches: Iterable[Any], sync: bool) -> list[Any]:
    """Read the batches into a list. A rank whose loader fails tells the others."""
    kept: list[Any] = []
    run_on_all_ranks(lambda: kept.extend(held(batches)), sync)
    return kept


def padding(batches: list[Any], sync: bool) -> int:
    """How many passes this rank must add, to make as many as the busiest."""
    counts = run_on_all_ranks(partial(len, batches), sync)
    if max(counts) and not min(counts):
        raise ValueError(
            f"a model that is sharded or communicates needs a batch on every rank, but they have {counts}"
        )
    return max(counts) - len(batches)


class _Entry(NamedTuple):
    output: Any
    size: int
    modules: int
    """How many module calls had begun when this one returned."""
    calls: int
    """How many of those were to chosen layers."""


class Passes:
    """Sweeps of `batches` through `layers`. With `sync`, all ranks make the same calls, whatever their batches.

    `memory` is how many bytes of outputs may be kept, if the device can spare them. A batch that finds no room is
    computed again instead.
    """

    def __init__(
        self,
        model: nn.Module,
        layers: Mapping[str, nn.Module],
        batches: list[Any],
        forward: Forward,
        memory: int,
        sync: bool,
    ) -> None:
        self._model, self._batches, self._sync = model, batches, sync
        self._layers = list(layers.values())
        self._names = {id(layer): name for name, layer in layers.items()}
        self._forward, self._lockstep = pacing(model, self._layers, batches[:1], forward, sync)
        self._padding = padding(batches, sync) if self._lockstep else 0
        device = next(chain(model.parameters(), model.buffers())).device
        # The least of any rank, since they must all take the same way through `solve`.
        spare = partial(spare_memory, device, memory)
        self._memory = 0 if self._lockstep else min(run_on_all_ranks(spare, sync))
        self._probes: dict[int, Tensor] = {}
        self._latest: dict[tuple[int, int], tuple[int, int]] = {}

    def solve(self, work: Callable[[], T], undo: Callable[[], None]) -> T:
        """Do `work`, which sweeps. If the model cannot be replayed, `undo` it and do it again the slow way.

        That is so where modules talk through attributes, hooks or the random state, and not by their outputs.
        """
        if self._memory:
            try:
                result = work()
                if all(run_on_all_ranks(self._is_faithful, self._sync)):
                    return result
            except _Unfaithful:
                pass
            undo()
            self._memory = 0
        return work()

    def sweep(self, see: Observer, collect: Callable[[], T]) -> Generator[list[T], None, None]:
        """For each round, yield what every rank's `collect` made of what `see` saw. The caller then settles."""
        tapes: dict[int, dict[int, _Entry]] = {number: {} for number in range(len(self._batches))}
        self._free, self._probes, self._latest, self._target = self._memory, {}, {}, 0

        def advance() -> tuple[bool, T]:
            reached = False
            for number, tape in list(tapes.items()):
                if self._run(number, tape, see):
                    reached = True
                elif not self._lockstep:
                    self._free += sum(entry.size for entry in tapes.pop(number).values())
            for _ in range(self._padding):
                self._run(0, {}, lambda *_: None)
            return reached, collect()

        with self._standing_in():
            while True:
                try:
                    reached, parts = zip(*run_on_all_ranks(advance, self._sync), strict=True)
                except (RankLeft, RanksApart):
                    raise
                except Exception as error:
                    if self._memory:
                        raise _Unfaithful from error
                    raise
                if not any(reached):
                    return
                yield list(parts)
                self._target += 1

    def _is_faithful(self) -> bool:
        """Whether a plain pass of the first batch gives each layer the input that it had in the last sweep."""
        expected, self._probes, self._target, self._free = self._probes, {}, -1, 0
        if self._batches:
            with self._standing_in():
                self._run(0, {}, lambda *_: None)
        return all(call in self._probes and _close(self._probes[call], x) for call, x in expected.items())

    def _run(self, number: int, tape: dict[int, _Entry], see: Observer) -> bool:
        """Run one batch, and say whether it reached this round's layer."""
        self._number, self._tape, self._see = number, tape, see
        self._modules = self._calls = 0
        self._frames: list[list[Any]] = [[False, None]]
        with suppress(Stop), borrowed_rng("pass", number):
            self._forward(cloned(self._batches[number]))
        return self._calls > self._target

    @contextmanager
    def _standing_in(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in named_layers(self._model).values() if self._memory else self._layers:
                if not isinstance(layer, torch.jit.ScriptModule):
                    stack.enter_context(patched(layer, "forward", partial(self._call, layer)))
            yield

    def _call(self, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if in_backward():
            return forward(*args, **kwargs)
        position, frame = self._modules, self._frames[-1]
        previous, frame[1] = frame[1], position
        if (entry := self._tape.get(position)) is not None:
            self._modules, self._calls = entry.modules, entry.calls
            with unobserved():
                return cloned(entry.output)
        self._modules += 1
        if id(layer) in self._names:
            self._arrive(layer, next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)))
        self._frames.append([type(layer).forward is nn.Sequential.forward, None])
        if getattr(forward, "__func__", None) is nn.Sequential.forward and len(args) == 1:
            forward = partial(self._sequence, layer, position)
        try:
            output = forward(*args, **kwargs)
        finally:
            self._frames.pop()
        if self._memory and self._target >= 0:
            self._record(position, output, previous if frame[0] else None)
        return output

    def _sequence(self, layers: Any, position: int, x: Any) -> Any:
        """`Sequential.forward`, from the latest layer whose output is kept. Replaying each would be quadratic."""
        start, at = self._latest.get((self._number, position), (0, -1))
        if start and at in self._tape:
            self._modules, x = at, None
        else:
            start = 0
        for index, layer in islice(enumerate(layers), start, None):
            at = self._modules
            x = layer(x)
            if self._modules > at and at in self._tape and self._tape[at].output is not None:
                self._latest[self._number, position] = index, at
        return x

    def _arrive(self, layer: nn.Module, x: Tensor) -> None:
        call, self._calls = self._calls, self._calls + 1
        if self._target not in (call, -1):
            return
        with unobserved():
            if self._number == 0 and self._memory:
                spots = torch.arange(0, x.numel(), x.numel() // _PROBED_VALUES | 1, device="cpu")
                self._probes[call] = values_at(x, spots)
            if x.numel():
                self._see(self._names[id(layer)], x.detach())
        if call == self._target and not self._lockstep:
            raise Stop

    def _record(self, position: int, output: Any, spent: int | None) -> None:
        """Keep `output` in place of all from inside its module. In a Sequential the one before is `spent` too."""
        tensors, tape = tensors_in(output), self._tape
        inside = list(takewhile(lambda at: at > position, reversed(tape)))  # the tape is in order
        size = size_in_bytes(tensors)
        freed = sum(tape[at].size for at in (*inside, spent) if at in tape)
        if not tensors or size > self._free + freed:
            return
        for at in inside:
            del tape[at]
        if spent in tape:
            tape[spent] = tape[spent]._replace(output=None, size=0)
        with unobserved():
            tape[position] = _Entry(cloned(output), size, self._modules, self._calls)
        self._free += freed - size


def _close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape or not actual.numel():
        return actual.shape == expected.shape
    tolerance = max(1e-4, 4 * torch.finfo(expected.dtype).eps)
    actual, expected = actual.cpu().double(), expected.cpu().double()
    return bool((actual - expected).abs().max() <= tolerance * expected.abs().max())
