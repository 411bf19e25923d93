"""Carrying a callback's results from a spawned worker back to the process that called `fit`.

Under `ddp_spawn` and `ddp_fork` Lightning returns the weights and metrics, but nothing of the callbacks.
"""

import os
import tempfile
import uuid
import weakref
from pathlib import Path
from typing import Any

import torch


class SpawnResults:
    """A private temporary file, which exists only between a worker's `send` and the parent's `receive`."""

    def __init__(self) -> None:
        self._path = Path(tempfile.gettempdir()) / f"nnlab-{uuid.uuid4().hex}.pt"
        self._parent = os.getpid()
        weakref.finalize(self, _remove, self._path, self._parent)

    def in_worker(self) -> bool:
        return os.getpid() != self._parent

    def __deepcopy__(self, memo: object) -> "SpawnResults":
        return SpawnResults()

    def send(self, state: dict[str, Any]) -> None:
        self._path.touch(0o600)
        torch.save(state, self._path)

    def receive(self) -> dict[str, Any] | None:
        if not self._path.exists():
            return None
        state: dict[str, Any] = torch.load(self._path, weights_only=True)
        _remove(self._path, self._parent)
        return state


def _remove(path: Path, parent: int) -> None:
    if os.getpid() == parent:
        path.unlink(missing_ok=True)
