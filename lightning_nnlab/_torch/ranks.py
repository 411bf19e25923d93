"""Agreement across processes, in which a rank that fails never leaves the others waiting.

A collective cannot be called off once one rank is in it. So ours are preceded by a roll call on the process group's
key-value store. A rank that has failed writes that there and goes on, and the others read it at their next roll call.
"""

import pickle
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
_PATIENCE = timedelta(minutes=5)
_REMEMBERED = 10_000  # answers of a ballot: no rank falls this far behind rank 0
_VOTE = 1 << 32  # one counter holds the ranks present in its low bits, and their votes above


class RankFailed(RuntimeError):
    """Another rank failed in the same `run_on_all_ranks`."""


class RankLeft(RuntimeError):
    """A rank will answer no more roll calls. The message is its reason."""


class RanksApart(RuntimeError):
    """The other ranks are waiting in a collective of the user's that this one will never make."""


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


class RollCall:
    """A series of meetings of all ranks. Making one is a collective."""

    current: "RollCall | None" = None

    def __init__(self) -> None:
        name = _all_gather(uuid.uuid4().hex)[0]
        self._store = dist.PrefixStore(f"nnlab/{name}", dist.group.WORLD.get_group_store())  # type: ignore[union-attr]
        self._turn = 0
        self._left: str | None = None
        self.shared_error: BaseException | None = None

    def meet(self, vote: bool = False, patience: timedelta | None = None) -> bool:
        """Wait for every rank, and say whether any voted yes. It does not wait for the device."""
        if self._left is not None:
            raise RankLeft(self._left)
        store, turn = self._store, self._turn
        self._turn += 1
        votes, present = divmod(store.add(f"{turn}/count", 1 + _VOTE * vote), _VOTE)
        if present == world_size():
            store.set(f"{turn}/answer", "yes" if votes else "no")
            for key in ("count", "answer"):
                store.delete_key(f"{turn - 1}/{key}")
        if patience is not None:
            store.wait([f"{turn}/answer"], patience)
        answer, _, reason = store.get(f"{turn}/answer").decode().partition(" ")
        if answer == "left":
            self._left = reason
            raise RankLeft(reason)
        if answer == "failed":
            raise RankFailed(reason)
        return answer == "yes"

    def fail(self, error: Exception) -> None:
        """Answer the next roll call with an error, without waiting for it."""
        self._store.set(f"{self._turn}/answer", f"failed rank {dist.get_rank()} failed with {error!r}")
        self._turn += 1

    def leave(self, reason: str) -> None:
        """Answer the next roll call for good, without waiting for it."""
        if self._left is None:
            self._left = reason
            with suppress(RuntimeError):  # the store has gone with its process, and nobody is waiting
                self._store.set(f"{self._turn}/answer", f"left {reason}".encode(errors="replace"))  # type: ignore[arg-type]


class Ballot:
    """A series of yes-or-no questions that get the same answer on all ranks, though none waits for another.

    The first rank to reach a question decides it. `name` must be the same on all ranks, or `None` for one alone.
    """

    def __init__(self, name: str | None) -> None:
        self._store: Any = None
        if name is not None and world_size() > 1:
            self._store = dist.PrefixStore(f"nnlab/{name}", dist.group.WORLD.get_group_store())  # type: ignore[union-attr]
        self._turn = 0

    def first(self, answer: bool) -> bool:
        """The next question's answer, which is this one if no rank has given any."""
        if self._store is None:
            return answer
        self._turn += 1
        if self._turn > _REMEMBERED and not dist.get_rank():
            self._store.delete_key(str(self._turn - _REMEMBERED))
        return self._decide(self._turn, answer)

    def poll(self, wish: bool) -> bool:
        """Like `first`, but a wish that comes too late is granted at a later question."""
        if not (answer := self.first(wish)) and wish:
            self.ask()
        return answer

    def ask(self) -> None:
        """Have the answer be yes, at the first question that no rank has reached."""
        turn = self._turn + 1
        while self._store is not None and not self._decide(turn, True):
            turn += 1

    def _decide(self, turn: int, answer: bool) -> bool:
        return bool(self._store.compare_set(str(turn), "", "yes" if answer else "no") == b"yes")


@contextmanager
def answering(roll_call: RollCall | None) -> Iterator[None]:
    """Have `roll_call` precede the collectives inside."""
    before, RollCall.current = RollCall.current, roll_call
    try:
        yield
    finally:
        RollCall.current = before


def check_in() -> None:
    """Call this just before a collective that is not one of this module's."""
    if RollCall.current is not None:
        RollCall.current.meet()


def gather(value: T) -> list[T]:
    """Each rank's `value`, in rank order. Tensors in it should be on the CPU."""
    if world_size() == 1:
        return [value]
    pickled = pickle.dumps(value)  # this can fail, and so comes before the roll call
    check_in()
    return [pickle.loads(part) for part in _all_gather(pickled)]


def run_on_all_ranks(action: Callable[[], T], sync: bool = True) -> list[T]:
    """The result of `action` on each rank. If it fails on one, it fails on all."""
    if not sync or world_size() == 1:
        return [action()]
    roll_call = RollCall.current or RollCall()
    with answering(roll_call):
        roll_call.meet()
        try:
            return gather(action())
        except (RankLeft, RanksApart):
            raise
        except Exception as error:
            if error is not roll_call.shared_error:
                roll_call.shared_error = error
                _regroup(roll_call, error)
            raise


def _regroup(roll_call: RollCall, error: Exception) -> None:
    """Going on is safe only once every rank is out of the action, which may hold collectives of the user's."""
    if not isinstance(error, RankFailed):
        roll_call.fail(error)
    try:
        roll_call.meet(patience=_PATIENCE)
    except RankLeft:
        raise
    except RuntimeError:
        raise RanksApart(
            f"rank {dist.get_rank()} failed with {error!r} in an extra pass of the model, and the others are "
            "waiting for it inside that pass"
        ) from error


def _all_gather(value: Any) -> list[Any]:
    values: list[Any] = [None] * world_size()
    with torch.inference_mode(False):  # gloo writes its results from another thread
        dist.all_gather_object(values, value)
    return values
