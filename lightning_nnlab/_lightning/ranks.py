"""Agreement across a Trainer's processes. Every rank must make the same calls in the same order."""

from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist
from pytorch_lightning import Trainer

from lightning_nnlab._torch import ranks

T = TypeVar("T")


def gather(trainer: Trainer, value: T) -> list[T]:
    """Each rank's `value`, in rank order. Tensors in it should be on the CPU."""
    return [value] if trainer.world_size == 1 else ranks.gather(value)


def run_on_all(trainer: Trainer, action: Callable[[], T]) -> list[T]:
    """The result of `action` on each rank. If it fails on one, it fails on all."""
    return ranks.run_on_all_ranks(action, trainer.world_size > 1)


def any_rank(trainer: Trainer, flag: bool) -> bool:
    """Whether `flag` is true on any rank."""
    if trainer.world_size == 1:
        return flag
    if ranks.RollCall.current is not None:
        return ranks.RollCall.current.meet(flag)
    with torch.inference_mode(False):
        count = torch.tensor(int(flag), device=trainer.strategy.root_device)
        dist.all_reduce(count)
    return bool(count)
