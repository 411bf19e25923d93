"""Validation samples that the model has trained on."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_nnlab._lightning.data import datasets
from lightning_nnlab._lightning.data.identity import sources
from lightning_nnlab._lightning.data.identity.known import TRAINED, Known
from lightning_nnlab._lightning.data.loaded import Loaded
from lightning_nnlab._lightning.data.record import Catalogue
from lightning_nnlab._torch.sets import is_among


def can_be_checked(training: Sequence[Any], validation: Any) -> bool:
    """A sampler of the user's own may be what splits a dataset that both loaders hold."""
    own = set(map(id, datasets.leaves(getattr(validation, "dataset", None))))
    for loader in training:
        is_shared = not own.isdisjoint(map(id, datasets.leaves(getattr(loader, "dataset", None))))
        if is_shared and (datasets.may_skip_samples(loader) or datasets.may_skip_samples(validation)):
            return False
    return True


def count(catalogues: Sequence[Catalogue], own: Catalogue, training: Loaded, validation: Loaded) -> int:
    """How many of the validation samples are, or were, in the training set of any rank."""
    trained = _trained(own)
    everyone = [trained] if len(catalogues) == 1 else list(map(_trained, catalogues))
    contents = Known.joined(everyone).contents
    loaded = {id(x.leaf): source for x, source in zip(training.readings, own.sources, strict=False)}
    by_name = by_content = 0
    for reading in validation.readings:
        source = loaded.get(id(reading.leaf))
        if source is None or (source.root is None) != (reading.files is None):
            source = sources.recognise(reading, own.sources)
        is_named = np.zeros(len(reading.rows), bool)
        if source is not None:
            # A row may hold another sample by now, and then its content shows that.
            names = trained.names if reading.contents is None else trained.names[trained.contents == 0]
            is_named = is_among(sources.names(reading, source), names)
        by_name += int(is_named.sum())
        # Ids that count the rows of a dataset of its own say nothing about those of another.
        is_counted = id(reading.leaf) not in loaded and np.array_equal(reading.ids, reading.rows)  # type: ignore[arg-type]
        if reading.contents is not None and not is_counted:
            by_content += int(
                (is_among(reading.contents, contents) & (reading.contents != 0) & ~is_named).sum()
            )
    return by_name + (
        by_content if by_content and by_content > _by_chance(everyone[0], validation.size) else 0
    )


def _trained(catalogue: Catalogue) -> Known:
    is_trained = catalogue.known.has(TRAINED)
    return catalogue.known if is_trained.all() else catalogue.known.rows(is_trained)


def _by_chance(trained: Known, count: int) -> float:
    """Where training rows repeat each other, as in a table of a few categories, fresh rows repeat them as often."""
    contents = np.sort(trained.contents[trained.contents != 0])
    repeats = contents[1:] == contents[:-1]
    expected = (
        count
        * np.count_nonzero(np.append(repeats, False) | np.append(False, repeats))
        / max(1, len(contents))
    )
    return float(expected + 4 * math.sqrt(expected))
