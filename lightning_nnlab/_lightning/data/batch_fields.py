"""Finding the labels, and other named fields, in a stranger's batch."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_nnlab._torch import batches, internals
from lightning_nnlab._torch.batches import Integers, Path, as_tensor, fields, get, is_distribution

Field = str | int | Callable[[Any], Any] | None
"""A key or position in the batch, or a function of the batch. Dots reach into nested fields: `"meta.label"`."""
Place = Path | Callable[[Any], Any]

LABEL_NAMES = ("labels", "label", "target", "targets", "y", "class", "classes", "cls")
_MASK_NAMES = ("mask", "masks", "seg", "segmentation")


class Guess(tuple[Any, ...]):
    """The path of the first of two fields that are equal in this batch. A later batch will tell them apart."""


class NoLabels(ValueError):
    """The batch has no field that could be its labels."""


def check_field(name: str, field: Any) -> Field:
    if field is not None and type(field) not in (str, int) and not callable(field):
        raise TypeError(f"{name} must be a name, a position or a function of the batch, got {field!r}")
    return field


def spell(place: Place) -> str:
    return getattr(place, "__name__", "the function") if callable(place) else ".".join(map(str, place))


def find(batch: Any, field: str | int) -> Path | None:
    """The path that `field` names, if the batch has it."""
    path: Path = ()
    for part in [field] if isinstance(batch, Mapping) and field in batch else str(field).split("."):
        keys = [key for key, _ in batches.children(get(batch, path)) or []]
        named = [key for key in keys if str(key) == str(part)]
        if not named and isinstance(get(batch, path), (tuple, list)):
            named = [key for at, key in enumerate(keys) if str(part) in (str(at), str(at - len(keys)))]
        if not named:
            return None
        path = (*path, named[0])
    return path


def read(batch: Any, place: Place) -> Any:
    return place(batch) if callable(place) else get(batch, place)


def write(batch: Any, place: Place, values: np.ndarray) -> Any:
    """A batch of the same types with `values` at `place`. The original is kept."""
    old = read(batch, place)
    path = next((path for path, x in fields(batch) if x is old), None) if callable(place) else place
    if path is not None:
        return batches.replace(batch, path, _like(old, values))
    view = read(batch := batches.cloned(batch), place)
    if not isinstance(view, Tensor) or not any(
        internals.view_base(view) is x for x in batches.tensors_in(batch)
    ):
        raise ValueError("the target function must return a field of the batch or a slice of one, not a copy")
    view.copy_(_like(view, values))
    return batch


def _like(original: Any, values: np.ndarray) -> Any:
    """`values`, in the type, dtype and place of the field `original`."""
    if isinstance(original, Tensor):
        tensor = torch.from_numpy(values.reshape(original.shape)).to(original)
        return tensor.pin_memory() if torch.cuda.is_initialized() and original.is_pinned() else tensor
    if isinstance(original, np.ndarray):
        return values.reshape(original.shape).astype(original.dtype)
    return type(original)(values.flatten().tolist() if isinstance(original, Sequence) else values.item())


def is_integer(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not (value.is_floating_point() or value.is_complex() or value.dtype == torch.bool)
    return isinstance(value, (Integral, np.integer)) and not isinstance(value, bool)


def describe(batch: Any) -> str:
    """The batch's fields, for messages."""
    shapes = [(at, tuple(x.shape) if hasattr(x, "shape") else type(x).__name__) for at, x in fields(batch)]
    return ", ".join(f"{spell(path) or 'the batch'}: {shape}" for path, shape in shapes[:12])


def find_labels(batch: Any, target: Field, positions: Sequence[Integers] = (), classes: int = 0) -> Place:
    """Where the labels are: at `target`, under a usual name, second of a pair, in the only integer vector,
    or in a segmentation mask.

    A vector is an index, and not the labels, if it is one of `positions`, or if its values are all different and
    too large for `classes`.
    """
    if callable(target):
        if target(batch) is None:
            raise NoLabels("the target function returned None")
        return target
    if target is not None:
        if (path := find(batch, target)) is None:
            raise NoLabels(f"target={target!r} is not in the batch, whose fields are {describe(batch)}")
        return path
    numeric = {path: tensor for path, x in fields(batch) if path and (tensor := as_tensor(x)) is not None}
    candidates = [path for path in numeric if str(path[-1]).lower() in LABEL_NAMES]
    if not candidates and isinstance(batch, (tuple, list)) and (second := find(batch, 1)):
        if second in numeric and (len(batch) == 2 or _looks_like_targets(numeric[second])):
            candidates = [second]
        elif len(batch) == 2 and (first := (*second, 0)) in numeric and numeric[first].is_floating_point():
            candidates = [first]  # (inputs, (targets, weights))
    if not candidates:
        candidates = [path for path, x in numeric.items() if is_integer(x) and x.ndim and x.numel() == len(x)]
        masks = [path for path, x in numeric.items() if str(path[-1]).lower() in _MASK_NAMES and x.ndim > 2]
        if masks and all(_is_at(numeric[x], positions) or _are_ids(numeric[x], classes) for x in candidates):
            candidates = masks
    if not candidates:
        raise NoLabels(f"found no labels in the batch ({describe(batch)}). Name the field with target=")
    if len(candidates) > 1:
        candidates = [path for path in candidates if not _are_ids(numeric[path], classes)] or candidates
    if len(candidates) > 1:
        others = [path for path in candidates if not _is_at(numeric[path], positions)]
        if not others:  # unshuffled, the first labels may count up as the index does
            return Guess(candidates[0])
        candidates = others
    if len(candidates) > 1:
        options = " or ".join(f"target={path[0] if len(path) == 1 else spell(path)!r}" for path in candidates)
        raise ValueError(f"more than one field of the batch could be the labels. Pass {options}")
    return candidates[0]


def _is_at(x: Tensor, positions: Sequence[Integers]) -> bool:
    return any(np.array_equal(x.cpu().flatten(), y) for y in positions)


def _are_ids(x: Tensor, classes: int) -> bool:
    return is_integer(x) and x.numel() > 0 and 0 < classes <= int(x.max()) and len(x.unique()) == x.numel()


def _looks_like_targets(x: Tensor) -> bool:
    """Floats that are targets and not a second input, so that a later index is not taken for the labels."""
    is_single = x.ndim == 1 or (x.ndim == 2 and x.shape[1] == 1)
    return x.is_floating_point() and (is_single or is_distribution(x))


def labels_at(batch: Any, place: Place) -> Tensor:
    """The field at `place`, with one row for each sample."""
    if (labels := as_tensor(read(batch, place))) is None:
        raise ValueError(f"field {spell(place)} of the batch ({describe(batch)}) does not hold numbers")
    return labels if labels.ndim else labels[None]
