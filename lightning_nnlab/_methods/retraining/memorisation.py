"""How much of what a model has fitted is memorised: its loss on old samples against that on held-out ones."""

from typing import Any, NamedTuple

import numpy as np
import torch
from pytorch_lightning import Trainer
from torch import Tensor

from lightning_nnlab._lightning import dry_run, loop, ranks
from lightning_nnlab._lightning.data import refetch
from lightning_nnlab._lightning.data.old_new_split import OldNewSplit, common_size
from lightning_nnlab._lightning.data.watch import DataWatch
from lightning_nnlab._torch.batches import cloned, fields
from lightning_nnlab._torch.feeding import Forward
from lightning_nnlab._torch.random_state import borrowed_rng
from lightning_nnlab._torch.sharded import full_tensor


class Losses(NamedTuple):
    old: float
    new: float
    """Of the classes that the model knows."""
    validation: float | None = None


def measure(trainer: Trainer, data: DataWatch, num_samples: int, *key: object) -> Losses | None:
    """The training loss, over all ranks. `None` without two old and two new samples. Collective."""
    split = OldNewSplit(data)
    groups = split.groups(trainer, num_samples, *key, of_old_classes=True)
    size, real = common_size(trainer, groups)
    if trainer.enable_validation:
        loop.load_validation(trainer)
    pairs: list[tuple[Any, ...]] = []
    held_out: list[Any] = []

    def draw() -> tuple[int, int]:
        pairs.extend(split.pairs(trainer, groups, size) if size and groups else [])
        held_out.extend(_validation_batches(trainer, pairs[0][0], len(pairs), *key) if pairs else [])
        return len(pairs), len(held_out)

    def work(forward: Forward) -> list[list[Any]]:
        rows = [(*pair, *held_out[at : at + 1][:validates]) for at, pair in enumerate(pairs[:count])]
        with torch.no_grad(), borrowed_rng(*key[:2]):
            return [[forward(cloned(batch)) for batch in row] for row in rows]

    count, available = map(min, zip(*ranks.run_on_all(trainer, draw), strict=True))
    if not count:
        return None
    validates = available >= count
    rows = [
        [float(full_tensor(loss).float().mean()) for loss in row]
        for row in dry_run.without_autograd(trainer, False, work)
        if all(isinstance(loss, Tensor) for loss in row)
    ]
    rows = [row for part in ranks.gather(trainer, rows * real) for row in part]
    return Losses(*np.mean(rows, 0).tolist()) if rows else None


def _validation_batches(trainer: Trainer, like: Any, count: int, *key: object) -> list[Any]:
    """As many as asked for, of the size of the training batch `like`. None unless they also have its form."""
    sources = refetch.sources_of(loop.validation_loaders(trainer)[:1]) if trainer.enable_validation else None
    if not sources or sources[0].batch_size is None or sources[0].groups is not None:
        return []
    size = refetch.size_of(like)
    rows = [row for batch in sources[0].shuffled(count * size, 1, *key) for row in batch]
    batches = sources[0].fetch(np.resize(rows, (count, size)).tolist())
    return batches if _form(batches[0]) == _form(like) else []


def _form(batch: Any) -> list[Any]:
    """The lengths of sequences may differ."""
    return [
        (path, type(x), getattr(x, "dtype", None), getattr(x, "shape", ())[2:]) for path, x in fields(batch)
    ]
