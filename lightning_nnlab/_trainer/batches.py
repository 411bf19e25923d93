"""Finding and replacing the fields of a batch, whatever holds them."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

Path = tuple[Any, ...]
Field = str | int | None
"""A key or position in the batch. Dots reach into nested ones: `"meta.label"`, `"1.0"`."""

_LABEL_NAMES = ("labels", "label", "target", "targets", "y", "class", "classes", "cls")


def _children(node: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(node, Mapping):
        return list(node.items())
    if isinstance(node, (tuple, list)):
        return list(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    if dataclasses.is_dataclass(node):
        return [(field.name, getattr(node, field.name)) for field in dataclasses.fields(node)]
    return None


def _is_column(node: Any) -> bool:
    """A plain list of numbers or strings, one for each sample."""
    if type(node) not in (list, tuple) or not node:
        return False
    return any(isinstance(node[0], kind) and all(isinstance(x, kind) for x in node) for kind in (str, Real))


def fields(batch: Any, path: Path = (), *, columns: bool = True) -> Iterator[tuple[Path, Any]]:
    """Every leaf with its path. With `columns`, a list of plain values inside the batch is one leaf."""
    children = None if columns and path and _is_column(batch) else _children(batch)
    if children is None:
        yield path, batch
    else:
        for key, child in children:
            yield from fields(child, (*path, key), columns=columns)


def get(batch: Any, path: Path) -> Any:
    for key in path:
        batch = batch[key] if isinstance(key, int) or isinstance(batch, Mapping) else getattr(batch, key)
    return batch


def replace(batch: Any, path: Path, value: Any) -> Any:
    """A batch of the same types with `value` at `path`. The original, which may be the dataset's own, is kept."""
    if not path:
        return value
    key = path[0]
    value = replace(get(batch, path[:1]), path[1:], value)
    if isinstance(batch, tuple):
        if hasattr(batch, "_replace"):
            return batch._replace(**{key: value})
        return type(batch)((*batch[:key], value, *batch[key + 1 :]))
    batch = copy.copy(batch)
    if isinstance(batch, (list, Mapping)):
        batch[key] = value  # type: ignore[index]
    else:
        setattr(batch, key, value)
    return batch


def spell(path: Path) -> str:
    return ".".join(map(str, path))


def find(batch: Any, field: str | int) -> Path | None:
    """The path that `field` names, if the batch has it."""
    path: Path = ()
    for part in [field] if isinstance(batch, Mapping) and field in batch else str(field).split("."):
        keys = [key for key, _ in _children(get(batch, path)) or []]
        named = [key for key in keys if str(key) == str(part)]
        if not named and isinstance(get(batch, path), (tuple, list)):
            named = [key for at, key in enumerate(keys) if str(part) in (str(at), str(at - len(keys)))]
        if not named:
            return None
        path = (*path, named[0])
    return path


def as_tensor(value: Any) -> Tensor | None:
    """A field that holds numbers, as a tensor."""
    if isinstance(value, Tensor):
        return value
    numeric = value.dtype.kind in "iufb" if isinstance(value, np.ndarray) else isinstance(value, Real)
    return torch.as_tensor(value) if numeric or (_is_column(value) and isinstance(value[0], Real)) else None


def like(original: Any, values: np.ndarray) -> Any:
    """`values`, in the type, dtype and place of the field `original`."""
    if isinstance(original, Tensor):
        tensor = torch.from_numpy(values.reshape(original.shape)).to(original)
        return tensor.pin_memory() if torch.cuda.is_initialized() and original.is_pinned() else tensor
    if isinstance(original, np.ndarray):
        return values.reshape(original.shape).astype(original.dtype)
    return type(original)(values.flatten().tolist() if isinstance(original, Sequence) else values.item())


def _is_plain(labels: Tensor) -> bool:
    """The usual form of labels, which needs none of the checks and conversions that each step would pay for."""
    return labels.dtype is torch.int64 and labels.ndim == 1


def is_integer(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not (value.is_floating_point() or value.is_complex() or value.dtype == torch.bool)
    return isinstance(value, (Integral, np.integer)) and not isinstance(value, bool)


def describe(batch: Any) -> str:
    """The batch's fields, for messages."""
    shapes = (
        (path, tuple(x.shape) if hasattr(x, "shape") else type(x).__name__) for path, x in fields(batch)
    )
    return ", ".join(f"{spell(path) or 'the batch'}: {shape}" for path, shape in list(shapes)[:12])


class NoLabels(ValueError):
    """The batch has no field that could be its labels."""


def find_labels(batch: Any, target: Field) -> Path:
    """Where the labels are: at `target`, under a usual name, second of a pair, or in the only integer vector."""
    if target is not None:
        if (path := find(batch, target)) is None:
            raise NoLabels(f"target={target!r} is not in the batch, whose fields are {describe(batch)}")
        return path
    numeric = {path: tensor for path, x in fields(batch) if path and (tensor := as_tensor(x)) is not None}
    candidates = [path for path in numeric if str(path[-1]).lower() in _LABEL_NAMES]
    if not candidates and isinstance(batch, (tuple, list)):
        second = find(batch, 1)
        if second in numeric and (len(batch) == 2 or _looks_like_targets(numeric[second])):
            candidates = [second]
    if not candidates:
        candidates = [path for path, x in numeric.items() if is_integer(x) and x.ndim and x.numel() == len(x)]
    if not candidates:
        raise NoLabels(f"found no class labels in the batch ({describe(batch)}). Name the field with target=")
    if len(candidates) > 1:
        options = " or ".join(f"target={path[0] if len(path) == 1 else spell(path)!r}" for path in candidates)
        raise ValueError(f"more than one field of the batch could be the labels. Pass {options}")
    return candidates[0]


def _looks_like_targets(x: Tensor) -> bool:
    """Floats that are targets and not a second input, so that a later index is not taken for the labels."""
    return x.is_floating_point() and (
        x.ndim == 1 or (x.ndim == 2 and (x.shape[1] == 1 or _is_distribution(x)))
    )


def _is_distribution(x: Tensor) -> bool:
    return x.ndim == 2 and x.shape[1] > 1 and bool((x >= 0).all() and ((x.sum(1) - 1).abs() < 1e-2).all())


def class_labels(batch: Any, path: Path) -> Tensor:
    """The labels at `path` as integers with one row for each sample. Soft labels are refused."""
    labels = as_tensor(get(batch, path))
    if labels is not None and _is_plain(labels):
        return labels
    if labels is None:
        raise ValueError(f"field {spell(path)} of the batch ({describe(batch)}) does not hold class indices")
    labels = labels if labels.ndim else labels[None]
    one_hot = labels.ndim == 2 and len(labels) > 1 and _is_distribution(labels)
    if one_hot or (labels.is_floating_point() and (labels.numel() > len(labels) or labels.frac().any())):
        raise ValueError(
            f"field {spell(path)} of the batch holds soft labels, one-hot labels or real numbers, not class indices. "
            "Apply mixup or label smoothing after the loader, or name another field with target="
        )
    return labels.long()
