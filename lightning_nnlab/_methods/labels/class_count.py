"""Working out how many classes a stranger's task has."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Trainer
from torch import nn
from torch.utils.data import DataLoader

from lightning_nnlab._lightning import loop, ranks
from lightning_nnlab._lightning.data import batch_fields, datasets, loader_tap
from lightning_nnlab._torch.random_state import borrowed_rng
from lightning_nnlab._torch.snapshot import Snapshot

_SCANNED_SAMPLES = 2048
_COUNT_NAMES = ("num_classes", "n_classes", "num_labels")


def count(trainer: Trainer, target: Callable[[int], batch_fields.Field], ignore_index: int) -> int | None:
    """The declared count, or else one from the labels at `target(loader)`. Collective."""
    found = declared(trainer) or 0
    if not found:
        for at, loader in enumerate(map(loader_tap.untapped, loop.train_loaders(trainer))):
            if isinstance(loader, DataLoader) and datasets.is_indexed(loader.dataset):
                found = max(found, _scanned(loader, target(at), ignore_index, head_width(trainer)))
    return max(ranks.gather(trainer, found)) or None


def head_width(trainer: Trainer) -> int:
    """The most classes that the last Linear layer could tell apart, or 0 if there is none."""
    heads = [x.out_features for x in trainer.lightning_module.modules() if isinstance(x, nn.Linear)]
    return max(2, heads[-1]) if heads else 0


def declared(trainer: Trainer) -> int | None:
    """The count that the datasets, the datamodule or the module state."""
    module = trainer.lightning_module
    data = datasets.in_training(trainer)
    configs = [getattr(layer, "config", None) for layer in module.modules() if hasattr(layer, "num_labels")]
    for holders in (data, [loop.datamodule(trainer)], [module, module.hparams, *configs]):
        counts = [getattr(x, name, None) for x in holders for name in _COUNT_NAMES]
        counts += [len(y) for x in holders if isinstance(y := getattr(x, "classes", 0), (list, tuple))]
        if known := [int(count) for count in counts if isinstance(count, Integral)]:
            return max(2, *known)
    return None


def _scanned(loader: Any, target: batch_fields.Field, ignore_index: int, head: int) -> int:
    """The classes among a bounded draw of the loader's samples, or 0. `head` is the model's last width."""
    found = 0
    with Snapshot(loader.dataset, loader.collate_fn, data=True), borrowed_rng("classes"):
        picks = torch.randperm(len(loader.dataset))[:_SCANNED_SAMPLES]
        chunks = [chunk.tolist() for chunk in picks.split(loader.batch_size or 64)]
        order: list[Any] = chunks
        if loader.batch_sampler is not None:
            probe = DataLoader(loader.dataset, batch_sampler=chunks, collate_fn=loader.collate_fn)
        else:
            whole_batches = hasattr(loader.sampler, "batch_size")
            order = chunks if whole_batches else picks.tolist()
            probe = DataLoader(loader.dataset, None, sampler=order, collate_fn=loader.collate_fn)
        for chunk, batch in zip(chunks if order is chunks else picks[:, None].tolist(), probe, strict=True):
            try:
                rows = datasets.rows_behind(loader.dataset, np.asarray(chunk))
                place = batch_fields.find_labels(batch, target, [np.asarray(chunk), rows], head)
                labels = batch_fields.class_labels(batch, place)
            except batch_fields.NoLabels:
                continue
            except (batch_fields.RealTargets, batch_fields.OtherLabels):
                return 0  # the first batch is refused for that, with its remedy
            labels = labels[labels != ignore_index]
            found = max(found, 2, int(labels.max()) + 1 if labels.numel() else 0)
            if found == head:
                break
    # A draw may lack the last classes, but a head far wider than its labels is a pretrained one's.
    return head if len(picks) < len(loader.dataset) and found < head <= 1.25 * found else found
