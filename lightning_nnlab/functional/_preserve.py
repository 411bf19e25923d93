"""Running other people's code, and then putting back what it changed."""

import copy
import random
from collections import deque
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_nnlab.functional._modules import named_layers

_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training", "_buffers"}
_MAX_FROZEN_VALUES = 2**26
_LONGEST_SEARCHED = 64  # a longer list holds data, and not transforms


class Snapshot(ExitStack):
    """Notes state now, and restores it on `close()`. Containers and tensors keep their identity."""

    def __init__(self) -> None:
        super().__init__()
        self._searched: set[int] = set()

    def module(self, model: nn.Module) -> "Snapshot":
        """Modes, buffers, metrics and plain attributes, and frozen weights such as a momentum encoder's."""
        frozen = [p for p in model.parameters() if not p.requires_grad and not nn.parameter.is_lazy(p)]
        if sum(p.numel() for p in frozen) <= _MAX_FROZEN_VALUES:
            for parameter in frozen:
                if type(parameter) is nn.Parameter and not hasattr(parameter, "_fsdp_flattened"):
                    self.callback(setattr, parameter, "data", parameter.data)
                    self.value(parameter.data)
        for parameter in model.parameters():
            if parameter.is_leaf:
                self.callback(setattr, parameter, "requires_grad", parameter.requires_grad)
        for layer in model.modules():
            self.callback(vars(layer).__setitem__, "training", layer.training)
        for layer in named_layers(model).values():
            if not hasattr(layer, "_initialize_hook"):  # a lazy layer cannot be made lazy again
                self.attributes(layer, _MODULE_INTERNALS)
        return self

    def attributes(self, owner: object, skip: frozenset[str] = frozenset()) -> "Snapshot":
        self.callback(_refill, vars(owner), dict(vars(owner)))
        for key, value in vars(owner).items():
            if key not in skip:
                self.value(value)
        return self

    def value(self, value: Any, depth: int = 3) -> None:
        if isinstance(value, Tensor):
            # FSDP leaves views of its parameters as attributes, and frees their storage.
            plain = type(value) is Tensor and value.layout == torch.strided and not value.is_inference()
            if plain and not value.requires_grad and value.untyped_storage().size():
                self.callback(_rewrite, value, value.clone())
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and type(value) is np.ndarray:
                self.callback(np.copyto, value, value.copy())
        elif isinstance(value, (dict, list, set, deque)):
            self.callback(_refill, value, dict(value) if isinstance(value, dict) else list(value))
            for item in value.values() if depth and isinstance(value, dict) else ():
                self.value(item, depth - 1)
        else:
            self.generators(value, 0)

    def generators(self, root: Any, depth: int = 5) -> "Snapshot":
        """The private random generators that an object holds, as a dataset does in its transforms."""
        if isinstance(root, torch.Generator):
            self.callback(root.set_state, root.get_state())
        elif isinstance(root, np.random.RandomState):
            self.callback(root.set_state, root.get_state(legacy=False))
        elif isinstance(root, np.random.Generator):
            self.callback(setattr, root.bit_generator, "state", copy.deepcopy(root.bit_generator.state))
        elif type(root) is random.Random:
            self.callback(root.setstate, root.getstate())
        elif depth and not isinstance(root, type) and id(root) not in self._searched:
            self._searched.add(id(root))
            inner = root if isinstance(root, (dict, list, tuple)) else getattr(root, "__dict__", ())
            if len(inner) <= _LONGEST_SEARCHED:
                for item in list(inner.values() if isinstance(inner, dict) else inner):
                    self.generators(item, depth - 1)
        return self


def _rewrite(tensor: Tensor, before: Tensor) -> None:
    if tensor.shape != before.shape:
        tensor.data = before
    elif 0 not in tensor.stride():  # an expanded tensor cannot be written
        tensor.data.copy_(before)  # a graph that saved it must not take this for a change


def _refill(container: Any, before: Any) -> None:
    if isinstance(container, dict):
        for key in container.keys() - before.keys():
            del container[key]
        for key, value in before.items():
            if key not in container or container[key] is not value:
                container[key] = value
    elif len(container) != len(before) or any(a is not b for a, b in zip(container, before, strict=True)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(before)
