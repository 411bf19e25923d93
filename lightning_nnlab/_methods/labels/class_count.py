"""Working out how many classes a stranger's task has, or how its real-valued targets are spread."""

from collections.abc import Callable, Generator
from contextlib import closing
from numbers import Integral
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_nnlab._lightning import loop, ranks
from lightning_nnlab._lightning.data import batch_fields, datasets, loader_tap
from lightning_nnlab._torch.batches import is_distribution
from lightning_nnlab._torch.random_state import borrowed_rng
from lightning_nnlab._torch.snapshot import Snapshot

_SCANNED_SAMPLES = 2048
_COUNT_NAMES = ("num_classes", "n_classes", "num_labels")


def count(trainer: Trainer, target: Callable[[int], batch_fields.Field], ignore_index: int) -> int | None:
    """The declared count, or else one from the labels at `target(loader)`. Collective."""
    found = declared(trainer) or 0
    if not found:
        found = max(
            (_scanned(x, target(at), ignore_index, head_width(trainer)) for at, x in _indexed(trainer)),
            default=0,
        )
    return max(ranks.gather(trainer, found)) or None


def quantiles(trainer: Trainer, target: Callable[[int], batch_fields.Field]) -> Tensor | None:
    """(columns, 65) of the targets of rank 0's first indexed loader, if they are real numbers. Collective."""
    heads = [x.out_features for x in trainer.lightning_module.modules() if isinstance(x, nn.Linear)]
    found, has_classes = (
        None,
        declared(trainer) and heads[-1:] != [1],
    )  # one output may be declared as one label
    for at, loader in [] if has_classes else _indexed(trainer)[:1]:
        with closing(_draw(loader, target(at), head_width(trainer))) as parts:
            if (
                (first := next(parts, None)) is not None
                and first.ndim < 3
                and kind_of(first, head_width(trainer)) == "regression"
            ):
                values = torch.cat([x.reshape(len(x), -1).cpu().double() for x in (first, *parts)])
                found = values.nanquantile(torch.linspace(0, 1, 65).double(), 0).T.contiguous()
    return ranks.gather(trainer, found)[0]


def kind_of(labels: Tensor, head: int) -> str:
    """`"classes"`, also for each token or pixel, `"tags"`, `"regression"`, or `"soft"` for mixed and one-hot ones."""
    if labels.ndim == 1 and not labels.is_floating_point():
        return "classes"
    is_table = labels.ndim == 2 and labels.shape[1] > 1
    if is_distribution(labels) and (len(labels) > 1 or labels.is_floating_point()):
        return "soft"
    if labels.is_floating_point() and labels.nan_to_num(0).frac().any():
        return "regression"
    if is_table and (labels.is_floating_point() or labels.dtype == torch.bool or labels.shape[1] == head):
        is_binary = bool((labels.float().nan_to_num(0) <= 1).all())
        return "tags" if is_binary else "regression" if labels.is_floating_point() else "classes"
    return "classes"


def _indexed(trainer: Trainer) -> list[tuple[int, Any]]:
    loaders = enumerate(map(loader_tap.untapped, loop.train_loaders(trainer)))
    return [(at, x) for at, x in loaders if isinstance(x, DataLoader) and datasets.is_indexed(x.dataset)]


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
    with closing(_draw(loader, target, head)) as parts:
        for labels in parts:
            if kind_of(labels, head) != "classes":
                return 0
            labels = labels[labels != ignore_index]
            if (found := max(found, 2, int(labels.max()) + 1 if labels.numel() else 0)) == head:
                break
    # A draw may lack the last classes, but a head far wider than its labels is a pretrained one's.
    return head if len(loader.dataset) > _SCANNED_SAMPLES and found < head <= 1.25 * found else found


def _draw(loader: Any, target: batch_fields.Field, head: int) -> Generator[Tensor, None, None]:
    """The labels of a bounded draw of the loader's samples, a batch at a time."""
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
            except batch_fields.NoLabels:
                continue
            yield batch_fields.labels_at(batch, place)
