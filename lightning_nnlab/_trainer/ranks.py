"""Agreement across processes. Every rank must make the same calls in the same order, whatever its data."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from pytorch_lightning import Trainer

T = TypeVar("T")


def gather(trainer: Trainer, value: T) -> list[T]:
    """Each rank's `value`, in rank order. Tensors in it should be on the CPU."""
    if trainer.world_size == 1:
        return [value]
    values: list[Any] = [None] * trainer.world_size
    with torch.inference_mode(False):  # gloo writes its results from another thread
        dist.all_gather_object(values, value)
    return values


def any_rank(trainer: Trainer, flag: bool) -> bool:
    """Whether `flag` is true on any rank."""
    if trainer.world_size == 1:
        return flag
    with torch.inference_mode(False):
        count = torch.tensor(int(flag), device=trainer.strategy.root_device)
        dist.all_reduce(count)
    return bool(count)
