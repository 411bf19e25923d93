"""Working out how many classes a stranger's task has."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import nn
from torch.utils.data import DataLoader

from lightning_nnlab._trainer import batches, datasets, loop, ranks, samples
from lightning_nnlab.functional._random import borrowed_rng

_SCANNED_SAMPLES = 2048


def count(trainer: Trainer, target: Callable[[int], batches.Field], ignore_index: int) -> int | None:
    """The declared count, or else one from the labels at `target(loader)`. Collective."""
    found = declared(trainer)
    if found is None:
        loaders = map(samples.untapped, loop.train_loaders(trainer))
        labels = [_largest_label(loader, target(at), ignore_index) for at, loader in enumerate(loaders)]
        found = max((max(2, label + 1) for label in labels if label is not None), default=0)
    found = max(ranks.gather(trainer, found))
    if declared(trainer) is None and found:
        # The labels read may lack the last classes, but a head far wider than them is a pretrained one's.
        heads = [x.out_features for x in trainer.lightning_module.modules() if isinstance(x, nn.Linear)]
        if heads and found < heads[-1] <= 1.25 * found:
            return heads[-1]
    return found or None


def declared(trainer: Trainer) -> int | None:
    """The count that the datasets, the datamodule or the module state."""
    module = trainer.lightning_module
    data = [
        part for x in loop.train_loaders(trainer) for part in datasets.nested(getattr(x, "dataset", None))
    ]
    configs = [getattr(layer, "config", None) for layer in module.modules() if hasattr(layer, "num_labels")]
    for holders in (data, [loop.datamodule(trainer)], [module, module.hparams, *configs]):
        counts = [
            getattr(x, name, None) for x in holders for name in ("num_classes", "n_classes", "num_labels")
        ]
        counts += [
            len(names) for x in holders if isinstance(names := getattr(x, "classes", None), (list, tuple))
        ]
        if known := [int(count) for count in counts if isinstance(count, Integral)]:
            return max(2, *known)
    return None


def _largest_label(loader: Any, target: batches.Field, ignore_index: int) -> int | None:
    """The largest label among a bounded draw of the loader's samples, or `None` if there is none to read."""
    if not (isinstance(loader, DataLoader) and datasets.is_indexed(loader.dataset)):
        return None
    largest = None
    with borrowed_rng("classes"):
        picks = torch.randperm(len(loader.dataset))[:_SCANNED_SAMPLES]  # type: ignore[arg-type]
        chunks = [chunk.tolist() for chunk in picks.split(loader.batch_size or 64)]
        if loader.batch_sampler is not None:
            probe = DataLoader(loader.dataset, batch_sampler=chunks, collate_fn=loader.collate_fn)
        else:
            whole_batches = hasattr(loader.sampler, "batch_size")
            order = chunks if whole_batches else picks.tolist()
            probe = DataLoader(loader.dataset, None, sampler=order, collate_fn=loader.collate_fn)
        for batch in probe:
            try:
                labels = batches.class_labels(batch, batches.find_labels(batch, target))
            except batches.NoLabels:
                continue
            labels = labels[labels != ignore_index]
            largest = max(largest or 0, int(labels.max()) if labels.numel() else 0)
    return largest
