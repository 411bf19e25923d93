"""Agreement across processes. Every rank must make the same calls in the same order, whatever its data."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from pytorch_lightning import Trainer
from torch import Tensor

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


def add_up(trainer: Trainer, sums: Mapping[T, Tensor]) -> dict[T, Tensor]:
    """Sum small tensors by key, on the CPU. A key that only some ranks have is kept."""
    totals: dict[T, Tensor] = {}
    for part in gather(trainer, {key: value.cpu() for key, value in sums.items()}):
        for key, value in part.items():
            totals[key] = totals[key] + value if key in totals else value
    return totals
