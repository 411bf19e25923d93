"""Reading a learning-rate schedule ahead of time, from a copy of its scheduler."""

import warnings
from collections.abc import Iterator
from copy import deepcopy
from itertools import islice
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lightning_nnlab._lightning import loop

_LONGEST_WARM_UP = 100_000


class Rehearsal:
    """A scheduler as it is now, on an optimiser of its own. One that cannot be stepped by itself has no rates."""

    def __init__(self, trainer: Trainer, scheduler: Any) -> None:
        self._outside = [trainer, trainer.lightning_module, loop.datamodule(trainer)]
        self._scheduler: Any = None
        if isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau):
            self._scheduler = self._copy(scheduler)

    def _copy(self, scheduler: Any) -> Any:
        optimizer = torch.optim.SGD([torch.zeros(1, device="cpu")])
        groups = scheduler.optimizer.param_groups
        optimizer.param_groups = [deepcopy(group | {"params": []}) for group in groups]
        try:
            return deepcopy(
                scheduler, {id(x): x for x in self._outside} | {id(scheduler.optimizer): optimizer}
            )
        except Exception:  # it holds something that cannot be copied
            return None

    def _rates(self) -> Iterator[list[float]]:
        scheduler = self._scheduler and self._copy(self._scheduler)
        while scheduler is not None:
            yield [float(group["lr"]) for group in scheduler.optimizer.param_groups]
            try:
                scheduler.step()
            except Exception:  # it has ended, as OneCycleLR does, or it needs an argument
                return

    def peaks(self) -> list[float] | None:
        """Each group's highest rate. `None` if stepping does not move the rates."""
        first = highest = None
        moves = False
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the optimiser has not stepped
            for rates in islice(self._rates(), _LONGEST_WARM_UP):
                first, highest = first or rates, list(map(max, highest or rates, rates))
                moves |= rates != first
                if sum(rates) < 0.99 * sum(highest):
                    break
        return highest if moves else None

    def length(self, most: int) -> int:
        """The step at which the rates first come to their lowest, among the first `most`."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            totals = torch.tensor([sum(x) for x in islice(self._rates(), most)] or [0], dtype=torch.float64)
        after_peak = totals.cummax(0).values > totals  # a warm-up may start from 0
        if not after_peak.any():
            return 0
        return int((after_peak & (totals <= totals[after_peak].min() + 1e-12 * totals.max())).nonzero()[0])
