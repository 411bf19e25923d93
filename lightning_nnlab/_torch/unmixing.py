"""Switching off mixup and CutMix in code that we did not write, by making each sample its own partner."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_nnlab._torch import batches

_FLIPS, _ROLLS = (torch.flip, Tensor.flip), (torch.roll, Tensor.roll)


class Unmixed(TorchFunctionMode):
    """Inside, flipping, rolling or permuting the rows of a tensor with `count` rows leaves them in order."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self._count = count

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(x := args[0], Tensor) and x.ndim and len(x) == self._count:
            dims = kwargs.get("dims", args[-1])
            is_by_rows = dims in (0, (0,), [0]) if isinstance(dims, (int, tuple, list)) else False
            is_reordered = (function in _FLIPS and len(args) <= 2) or function in _ROLLS
            if function in (torch.flipud, Tensor.flipud) or (is_reordered and is_by_rows):
                return x.clone()
            if function is Tensor.__getitem__:
                first, *others = args[1] if isinstance(args[1], tuple) and args[1] else (args[1],)
                if self._is_permutation(first):
                    return x[(slice(None), *others)].clone()
            if function in (torch.index_select, Tensor.index_select) and len(args) == 3:
                return x.clone() if args[1] == 0 and self._is_permutation(args[2]) else function(*args)
        return function(*args, **kwargs)

    def _is_permutation(self, index: Any) -> bool:
        if not isinstance(index, (Tensor, np.ndarray, list)) or np.shape(index) != (self._count,):
            return False
        values = index if isinstance(index, list) else index.tolist()
        return type(values[0]) is int and sorted(values) == list(range(self._count))


def collate_apart(collate: Callable[[list[Any]], Any], samples: Sequence[Any]) -> Any:
    """The batch of `samples`, from a `collate` that mixes them: each is collated with itself alone."""
    pairs = [collate([sample, sample]) for sample in samples]
    batch = pairs[0]
    for path, value in list(batches.fields(batch)):
        if isinstance(value, Tensor) and value.ndim:
            batch = batches.replace(batch, path, torch.stack([batches.get(x, path)[0] for x in pairs]))
        elif batches.is_column(value):
            batch = batches.replace(batch, path, [batches.get(x, path)[0] for x in pairs])
    return batch
