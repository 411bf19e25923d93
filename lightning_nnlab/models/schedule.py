"""Learning-rate schedules that stretch over one round of data, however many batches it has."""

import math
from collections.abc import Callable

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lightning_nnlab._torch.checks import check_choice


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def _one_cycle(progress: float) -> float:
    """Smith's schedule with torch's defaults: up from 1/25 of the peak over 30% of the way, then down."""
    if progress < 0.3:
        return 1 - 0.96 * _cosine(progress / 0.3)
    return _cosine((progress - 0.3) / 0.7)


def _linear(progress: float) -> float:
    """Up from 1/25 of the peak over 5% of the way, then straight down to 0."""
    return min(0.04 + 0.96 * progress / 0.05, (1 - progress) / 0.95)


SHAPES: dict[str, Callable[[float], float]] = {"cosine": _cosine, "one_cycle": _one_cycle, "linear": _linear}


class RoundSchedule(LRScheduler):
    """The initial rate times `shape(progress)`, where progress runs from 0 to 1 and then starts again.

    torch's schedules fix their number of steps in advance, which goes wrong once the training set grows.
    This one is told at each step how many remain.

    >>> import torch
    >>> optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=1.0)
    >>> schedule = RoundSchedule(optimizer, "cosine")
    >>> for steps_left in (2, 1, 0):
    ...     optimizer.step()
    ...     schedule.advance(steps_left)
    ...     print(round(optimizer.param_groups[0]["lr"], 2))
    0.75
    0.25
    1.0
    """

    def __init__(self, optimizer: Optimizer, shape: str) -> None:
        self.shape = check_choice("shape", shape, SHAPES)
        self.progress = 0.0
        super().__init__(optimizer)

    def advance(self, steps_left: int) -> None:
        """Move on after an optimiser step, with `steps_left` more to come in this round."""
        self.progress = self.progress + (1 - self.progress) / (steps_left + 1) if steps_left > 0 else 0.0
        self.step()

    def get_lr(self) -> list[float | Tensor]:
        return [base * SHAPES[self.shape](self.progress) for base in self.base_lrs]
