"""Putting the visits of several ranks together, and noticing ids that do not name one sample each."""

import torch

from lightning_nnlab._methods.labels.epoch_buffer import Table

CLASH = (
    "each rank has a dataset of its own, so a position does not say which sample it is. Put an id in each sample "
    "and name that field with sample_id="
)
NOT_UNIQUE = "samples with different labels have the same id. Name a field that is unique with sample_id="
UNSTABLE = (
    "the samples' labels change from epoch to epoch, so they have no history. If the dataset is reordered or "
    "draws its samples at random, put an id in each sample and name that field with sample_id="
)


def without_copies(tables: list[Table]) -> list[Table]:
    """The ranks' visits, less those of ranks that share their batches, as under tensor parallelism."""
    kept: list[Table] = []
    for table in filter(None, tables):
        if not any(all(torch.equal(table[name], x[name]) for name in ("ids", "labels")) for x in kept):
            kept.append(table)
    return kept


def clash(tables: list[Table]) -> bool:
    """Whether the same ids are used for different samples, as their labels show."""
    if not tables:
        return False
    ids, order = torch.cat([table["ids"] for table in tables]).sort()
    labels, twice = torch.cat([table["labels"] for table in tables])[order], ids[1:] == ids[:-1]
    differ = int((twice & (labels[1:] != labels[:-1])).count_nonzero())
    return differ > max(4, 0.3 * int(twice.count_nonzero()))
