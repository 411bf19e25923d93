"""Label noise that is a function of the sample's id, so a sample keeps its label wherever it turns up."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_nnlab._torch.batches import Integers
from lightning_nnlab._torch.checks import check_choice, check_int, check_number
from lightning_nnlab._torch.hashing import GOLDEN, mix
from lightning_nnlab._torch.random_state import derive_seed

Kind = Literal["symmetric", "uniform", "pair"] | Sequence[Sequence[float]]


class Corruption:
    """A checked noise model. `corrupt_labels` explains the arguments."""

    def __init__(self, rate: float, num_classes: int | None, kind: Kind, ignore_index: int) -> None:
        self.rate = check_number("rate", rate, 0, 1)
        self.num_classes = None if num_classes is None else check_int("num_classes", num_classes, 2)
        self.ignore_index = check_int("ignore_index", ignore_index, -(2**63))
        self.kind = (
            check_choice("kind", kind, ("symmetric", "uniform", "pair")) if isinstance(kind, str) else None
        )
        if self.kind is None:
            matrix = _checked_matrix(kind)
            if self.num_classes not in (None, len(matrix)):
                raise ValueError(f"num_classes must equal the matrix's {len(matrix)} rows, got {num_classes}")
            self.num_classes = len(matrix)
            # Row i's running sum is shifted by i, so one sorted search serves all rows.
            running = matrix.cumsum(1)
            self._edges = (running / running[:, -1:] + np.arange(len(matrix))[:, None]).ravel()

    def draws(self, ids: Integers, seed: int, width: int = 1) -> NDArray[np.float64]:
        """(samples, width) numbers, one for each label: uniform in [0, 1) if it is redrawn, otherwise −1."""
        bits = mix(ids.astype(np.uint64)[:, None] * GOLDEN + np.uint64(derive_seed(seed)))
        bits = mix(bits + np.arange(width, dtype=np.uint64) * GOLDEN)
        # The two halves are independent: a sample's wrong label does not change with the rate.
        chosen = (bits >> np.uint64(32)) < self.rate * 2.0**32
        return np.where(chosen, (bits & np.uint64(2**32 - 1)) * 2.0**-32, -1.0)

    def counted(self, labels: Integers) -> NDArray[np.bool_]:
        return labels >= 0 if self.ignore_index < 0 else (labels >= 0) & (labels != self.ignore_index)

    def __call__(self, labels: Integers, draws: NDArray[np.float64], num_classes: int) -> Integers:
        """A noisy copy of `labels`, which have the shape of their `draws`."""
        counted = self.counted(labels)
        if labels.max() >= num_classes and (largest := labels.max(where=counted, initial=0)) >= num_classes:
            raise ValueError(
                f"labels must be below num_classes={num_classes}, got {largest}. Pass the true num_classes, "
                "or ignore_index if that value marks unlabelled samples"
            )
        if self.kind == "symmetric":
            other = (labels + (draws * (num_classes - 1) + 1).astype(np.int64)) % num_classes
        elif self.kind == "uniform":
            other = (draws * num_classes).astype(np.int64)
        elif self.kind == "pair":
            other = (labels + 1) % num_classes
        else:
            other = np.searchsorted(self._edges, labels + draws, side="right") - labels * num_classes
        return np.where(counted & (draws >= 0), other, labels)


def corrupt_labels(
    labels: Tensor,
    rate: float,
    num_classes: int | None = None,
    *,
    kind: Kind = "symmetric",
    ids: Tensor | None = None,
    ignore_index: int = -100,
    seed: int = 0,
) -> Tensor:
    """Return a copy of `labels` in which each is redrawn with probability `rate`.

    Args:
        labels: Class indices, of shape (samples, ...).
        rate: The chance that a label is redrawn.
        num_classes: The default is the largest label plus one.
        kind: `"symmetric"` draws among the other classes and `"uniform"` among all. `"pair"` gives the next
            class. With a matrix, row i holds the probabilities of each new label for class i.
        ids: One integer for each sample, which alone decides its fate. The default is its position.
        ignore_index: Labels that equal this, and negative ones, are kept.
        seed: Selects one pattern of noise.

    >>> corrupt_labels(torch.tensor([0, 1, 2, -100]), 1.0, kind="pair").tolist()
    [1, 2, 0, -100]
    """
    corruption = Corruption(rate, num_classes, kind, ignore_index)
    if labels.is_floating_point() or labels.ndim == 0:
        raise ValueError(
            f"labels must be class indices with one row per sample, got {labels.dtype} {labels.shape}"
        )
    ids = torch.arange(len(labels)) if ids is None else torch.as_tensor(ids)
    if ids.shape != labels.shape[:1]:
        raise ValueError(f"ids must have shape ({len(labels)},), got {tuple(ids.shape)}")
    if not labels.numel():
        return labels.clone()
    values = labels.cpu().long().reshape(len(labels), -1).numpy()
    largest = int(values.max(where=corruption.counted(values), initial=0))
    classes = corruption.num_classes or max(2, largest + 1)
    draws = corruption.draws(ids.cpu().long().numpy(), check_int("seed", seed), values.shape[1])
    return torch.from_numpy(corruption(values, draws, classes)).to(labels).view(labels.shape)


def _checked_matrix(kind: Any) -> NDArray[np.float64]:
    try:
        matrix = np.array(kind.tolist() if isinstance(kind, Tensor) else kind, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"kind must be a name or a square matrix of probabilities, got {kind!r}") from error
    if matrix.ndim != 2 or not 2 <= matrix.shape[0] == matrix.shape[1]:
        raise ValueError(f"kind must be a square matrix of at least 2 rows, got shape {matrix.shape}")
    for index, row in enumerate(matrix):
        if not (row.min() >= 0 and abs(row.sum() - 1) < 1e-3):
            raise ValueError(
                f"each row of kind must be probabilities that sum to 1, got {row} in row {index}"
            )
    return matrix
