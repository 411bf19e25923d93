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
    everyone = Known.joined([x.known.rows(x.known.has(TRAINED)) for x in catalogues])
    trained = everyone if len(catalogues) == 1 else own.known.rows(own.known.has(TRAINED))
    contents = np.sort(everyone.contents[everyone.contents != 0])
    if len(catalogues) > 1:  # the ranks' parts may overlap
        contents = np.unique(contents)
    loaded = {id(x.leaf): source for x, source in zip(training.readings, own.sources, strict=False)}
    by_name = by_content = 0
    for reading in validation.readings:
        source = loaded.get(id(reading.leaf))
        if source is None or (source.root is None) != (reading.files is None):
            source = sources.recognise(reading, own.sources)
        is_named = np.zeros(len(reading.rows), bool)
        if source is not None:
            # A row may hold another sample by now, and then its content shows that.
            names = sources.names(reading, source)
            is_named = is_among(names, trained.names[trained.contents == 0])
            is_named |= is_among(names, trained.names) & (reading.contents is None)
        by_name += int(is_named.sum())
        # Ids that count the rows of a dataset of its own say nothing about those of another.
        is_counted = id(reading.leaf) not in loaded and np.array_equal(reading.ids, reading.rows)  # type: ignore[arg-type]
        if reading.contents is not None and not is_counted:
            by_content += int((is_among(reading.contents, contents) & ~is_named).sum())
    # Where training rows repeat each other, as in a table of a few categories, fresh rows repeat them as often.
    repeats = contents[1:] == contents[:-1]
    share = np.count_nonzero(np.append(repeats, False) | np.append(False, repeats)) / max(1, len(contents))
    chance = share * validation.size
    return by_name + (by_content if by_content > chance + 4 * math.sqrt(chance) else 0)
