"""Classes that were added, removed or renamed, which shifts the labels of the others."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_nnlab._lightning.data import datasets
from lightning_nnlab._torch.modules import listing


class ClassChange(NamedTuple):
    before: list[str]
    after: list[str]
    labels: list[int]
    """The new label of each old class, or -1 if it has gone."""

    @property
    def shifts(self) -> bool:
        """Whether any label has come to mean another class."""
        return any(new != old and (new >= 0 or old < len(self.after)) for old, new in enumerate(self.labels))

    def translate(self, labels: NDArray[np.int32]) -> NDArray[np.int32]:
        is_class = (labels >= 0) & (labels < len(self.labels))
        return np.where(is_class, np.array(self.labels, np.int32)[labels * is_class], labels)

    def __str__(self) -> str:
        pairs = list(zip(self.before, self.labels, strict=True))
        parts = {
            "added": [repr(name) for at, name in enumerate(self.after) if at not in self.labels],
            "removed": [repr(name) for name, new in pairs if new < 0],
            "renamed": [
                f"{x!r} to {self.after[new]!r}" for x, new in pairs if new >= 0 and self.after[new] != x
            ],
        }
        text = "; ".join(f"{verb} {listing(names)}" for verb, names in parts.items() if names) or "reordered"
        moved = [at for at, name in enumerate(self.before[: len(self.after)]) if self.labels[at] != at]
        example = "".join(
            f". Label {at} was {self.before[at]!r} and is now {self.after[at]!r}" for at in moved[:1]
        )
        return f"the classes have changed ({text}){example}"


def compare(before: list[str], after: list[str], old: NDArray[Any], new: NDArray[Any]) -> ClassChange | None:
    """`old` and `new` are the labels of the samples in both loads. A renamed class takes most of its own along."""
    if not before or not after or before == after:
        return None
    places = {name: at for at, name in enumerate(after)}
    labels = [places.get(name, -1) for name in before]
    for label in [at for at, place in enumerate(labels) if place < 0]:
        votes = np.bincount(new[(old == label) & (new >= 0) & (new < len(after))], minlength=1)
        if 2 * votes.max() > votes.sum() and int(votes.argmax()) not in labels:
            labels[label] = int(votes.argmax())
    return ClassChange(before, after, labels)


def disagreement(data: Sequence[Any]) -> str | None:
    """A class that has one label in one dataset and another in the next, as when a folder lacks a class."""
    places: dict[str, int] = {}
    for dataset in (x for x in data if getattr(x, "target_transform", None) is None):
        for at, name in enumerate(names := datasets.class_names([dataset])):
            if len(set(names)) == len(names) and places.setdefault(name, at) != at:
                return (
                    f"class {name!r} has label {places[name]} in one dataset and {at} in another, since they list "
                    "different classes. Give them all the same classes"
                )
    return None
