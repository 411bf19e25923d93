"""A split whose sides do not change as the data does."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset, Subset

from lightning_nnlab._lightning.data import batch_fields, datasets
from lightning_nnlab._lightning.data.identity.probes import Fields
from lightning_nnlab._lightning.data.identity.reading import Budget, Reading, digests
from lightning_nnlab._torch.batches import Integers
from lightning_nnlab._torch.checks import check_int, check_number
from lightning_nnlab._torch.hashing import combine
from lightning_nnlab._torch.random_state import derive_seed

_REMEDY = "Name a field of ids with sample_id=, or list the ids with ids="


def stable_split(
    dataset: Dataset[Any],
    fractions: Sequence[float],
    *,
    sample_id: int | str | Callable[[Any], Any] | None = None,
    ids: Sequence[Any] | None = None,
    seed: int = 0,
) -> list[Subset[Any]]:
    """Like `random_split`, but a sample stays on its side as others are added, removed, reordered or relabelled.

    The side is drawn from the sample's file contents or its input, so a copy or a renamed file stays there too.
    The sizes are right on average, and vary as binomial counts do.

    Args:
        dataset: Any dataset with a length.
        fractions: The share of each side. They must add up to 1.
        sample_id: Draw from this field of each sample instead: a key, a position, or a function of a batch.
        ids: Or from these numbers or strings, one for each sample. Samples with the same id stay together.
        seed: Selects one split.

    >>> import torch
    >>> rows = torch.arange(2000.0).view(1000, 2)
    >>> before = stable_split(torch.utils.data.TensorDataset(rows[:800]), [0.8, 0.2])[1]
    >>> after = stable_split(torch.utils.data.TensorDataset(rows.flip(0)), [0.8, 0.2])[1]
    >>> {float(row[0]) for row, in before} < {float(row[0]) for row, in after}
    True
    """
    shares = [check_number("each of fractions", share, 0, 1) for share in fractions]
    if abs(sum(shares) - 1) > 1e-6:
        raise ValueError(f"fractions must add up to 1, got {list(fractions)}")
    if not datasets.is_indexed(dataset):
        raise TypeError(f"dataset must have a length and indices, got a {type(dataset).__name__}")
    count = len(dataset)  # type: ignore[arg-type]
    if ids is None:
        identities = _identities(dataset, count, batch_fields.check_field("sample_id", sample_id))
    elif sample_id is not None or len(ids) != count:
        raise ValueError(f"ids must come without sample_id and have {count} entries, got {len(ids)}")
    else:
        identities = digests(np.asarray(ids) if hasattr(ids, "iloc") else ids)
    draws = combine(identities, derive_seed("split", check_int("seed", seed))).view(np.uint64) / 2.0**64
    sides = np.searchsorted(np.cumsum(shares[:-1]), draws, side="right")
    return [Subset(dataset, np.flatnonzero(sides == side).tolist()) for side in range(len(shares))]


def _identities(dataset: Any, count: int, sample_id: batch_fields.Field) -> Integers:
    found = np.empty(count, np.int64)
    for leaf, rows, among in datasets.locate(dataset, np.arange(count)):
        distinct, back = np.unique(rows, return_inverse=True)
        reading, kind = (
            Reading(leaf, distinct, Fields(sample_id), Budget(None), checks_ids=False),
            type(leaf).__name__,
        )
        if sample_id is not None and reading.ids is None:
            raise ValueError(f"sample_id={sample_id!r} is not a field of the samples of the {kind}")
        if reading.contents is None or reading.is_random:
            problem = (
                f"the samples of the {kind} differ from one reading to the next, or cannot be told apart"
            )
            raise ValueError(f"{problem}. {_REMEDY}")
        if reading.ids is None and reading.files is not None and not reading.contents.all():
            unread = distinct[reading.contents == 0][:1]
            raise OSError(f"Cannot read {reading.files.take(unread)[0]}. {_REMEDY}")
        found[among] = (reading.contents if reading.ids is None else reading.ids)[back]
    return found
