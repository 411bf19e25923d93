"""Walking a batch, whatever holds its fields: tuples, lists, mappings, dataclasses or objects with attributes."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

Integers = NDArray[np.int64]
Path = tuple[Any, ...]


def children(node: Any) -> list[tuple[Any, Any]] | None:
    """The keys and values one level down. `None` for a leaf."""
    if isinstance(node, (Tensor, np.ndarray, str, Real, type, nn.Module)) or node is None:
        return None
    if isinstance(node, Mapping):
        return list(node.items())
    if isinstance(node, (tuple, list)):
        return list(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    if dataclasses.is_dataclass(node):
        return [(field.name, getattr(node, field.name)) for field in dataclasses.fields(node)]
    if hasattr(type(node), "__array__"):  # a table, whose keys are its rows or columns
        return None
    # A graph library keeps its attributes in a store, and lists them in `keys`.
    listed = node.keys() if callable(getattr(type(node), "keys", None)) else ()
    names = dict.fromkeys([*getattr(node, "__dict__", ()), *getattr(node, "__slots__", ()), *listed])
    public = [x for x in names if isinstance(x, str) and not x.startswith("_") and hasattr(node, x)]
    found = [(name, getattr(node, name)) for name in public]
    return found if any(isinstance(x, (Tensor, np.ndarray)) for _, x in found) else None


def is_column(node: Any) -> bool:
    """A plain list of numbers or strings, one for each sample."""
    if type(node) not in (list, tuple) or not node:
        return False
    return any(isinstance(node[0], kind) and all(isinstance(x, kind) for x in node) for kind in (str, Real))


def fields(batch: Any, path: Path = (), above: tuple[int, ...] = ()) -> Iterator[tuple[Path, Any]]:
    """Every leaf with its path. A list of plain values inside the batch is one leaf, as is a way back up."""
    inner = None if id(batch) in above or (path and is_column(batch)) else children(batch)
    if inner is None:
        yield path, batch
    else:
        for key, child in inner:
            yield from fields(child, (*path, key), (*above, id(batch)))


def get(batch: Any, path: Path) -> Any:
    for key in path:
        batch = batch[key] if isinstance(key, int) or isinstance(batch, Mapping) else getattr(batch, key)
    return batch


def replace(batch: Any, path: Path, value: Any) -> Any:
    """A batch of the same types with `value` at `path`. The original, which may be the dataset's own, is kept."""
    return _with(batch, {path[0]: replace(get(batch, path[:1]), path[1:], value)}) if path else value


def _with(node: Any, changes: dict[Any, Any]) -> Any:
    if isinstance(node, tuple):
        if hasattr(node, "_replace"):
            return node._replace(**changes)
        return type(node)(changes.get(at, item) for at, item in enumerate(node))
    node = copy.copy(node)
    for key, value in changes.items():
        if isinstance(node, (list, Mapping)):
            node[key] = value  # type: ignore[index]
        else:
            try:
                setattr(node, key, value)
            except AttributeError:  # it is frozen, but this copy is our own
                object.__setattr__(node, key, value)
    return node


def map_tensors(batch: Any, function: Callable[[Tensor], Any], above: tuple[int, ...] = ()) -> Any:
    """A batch of the same types, with `function` applied to each tensor. The original is kept."""
    if isinstance(batch, Tensor):
        return function(batch)
    if id(batch) in above:
        return batch
    if (inner := children(batch)) is None:
        return batch.clone() if hasattr(batch, "clone") else batch
    return _with(batch, {key: map_tensors(child, function, (*above, id(batch))) for key, child in inner})


def tensors_in(batch: Any) -> list[Tensor]:
    return [x for _, x in fields(batch) if isinstance(x, Tensor)]


def size_in_bytes(batch: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(batch))


def cloned(batch: Any) -> Any:
    """A copy that a model may edit in place."""
    return map_tensors(batch, lambda tensor: tensor.detach().clone())


def is_distribution(x: Tensor) -> bool:
    """Whether each row holds the probabilities of several classes."""
    return x.ndim == 2 and x.shape[1] > 1 and bool((x >= 0).all() and ((x.sum(1) - 1).abs() < 1e-2).all())


def as_tensor(value: Any) -> Tensor | None:
    """A field that holds numbers, as a tensor."""
    if isinstance(value, Tensor):
        return value
    numeric = value.dtype.kind in "iufb" if isinstance(value, np.ndarray) else isinstance(value, Real)
    return torch.as_tensor(value) if numeric or (is_column(value) and isinstance(value[0], Real)) else None
