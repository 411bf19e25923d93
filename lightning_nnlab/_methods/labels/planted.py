"""The errors that `LabelNoise` plants in masks, sets of tags and real numbers. Each depends on an id alone."""

import numpy as np
from numpy.typing import NDArray

from lightning_nnlab._methods.labels.corruption import Corruption
from lightning_nnlab._torch.batches import Integers

Reals = NDArray[np.float64]


def in_regions(
    corruption: Corruption, masks: Integers, draws: Reals, classes: int
) -> tuple[Integers, Integers, Integers]:
    """All of a mask's pixels of one class are redrawn together, so no crop or flip changes which.

    It gives the new masks, and (samples, classes) the true and the given class of each region, or -1 if there is none.
    """
    true = np.tile(np.arange(classes), (len(masks), 1))
    given, counted = corruption(true, draws, classes), corruption.counted(masks)
    corruption(
        masks.max(where=counted, initial=0, keepdims=True), np.full((1, 1), -1.0), classes
    )  # checks them
    slots = np.where(counted, masks, classes)
    is_present = np.zeros((len(masks), classes + 1), bool)
    np.put_along_axis(is_present, slots, True, 1)
    noisy = np.where(counted, np.take_along_axis(given, np.minimum(slots, classes - 1), 1), masks)
    return noisy, np.where(is_present[:, :-1], true, -1), np.where(is_present[:, :-1], given, -1)


def in_tags(tags: Reals, draws: Reals) -> Reals:
    """A chosen sample loses one of its tags or, as often, gains one. `draws` is (samples, 1)."""
    half, lot = np.divmod(2 * draws, 1)
    drops = ((half == 0) & (tags == 1).any(1, keepdims=True)) | ~(tags == 0).any(1, keepdims=True)
    eligible = tags == drops
    is_flipped = eligible & (eligible.cumsum(1) == 1 + np.floor(lot * eligible.sum(1, keepdims=True)))
    return np.where(is_flipped & (draws >= 0), 1 - tags, tags)


def in_values(values: Reals, draws: Reals, quantiles: Reals) -> Reals:
    """A chosen value becomes one that lies a quarter to three quarters of the data away, counting round the ends.

    `quantiles` is (columns, points), evenly spaced.
    """
    noisy, shares = values.copy(), np.linspace(0, 1, quantiles.shape[1])
    for column, points in enumerate(quantiles):
        rank = (np.interp(values[:, column], points, shares) + 0.25 + draws[:, column] / 2) % 1
        is_chosen = (draws[:, column] >= 0) & np.isfinite(values[:, column])
        noisy[is_chosen, column] = np.interp(rank, shares, points)[is_chosen]
    return noisy
