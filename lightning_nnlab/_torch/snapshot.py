"""Running other people's code, and then putting back what it changed."""

import copy
import random
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from lightning_nnlab._torch import internals
from lightning_nnlab._torch.batches import tensors_in
from lightning_nnlab._torch.modules import is_installed, is_wrapper

_HOOKS = frozenset(vars(nn.Module())) - {"training", *internals.MODULE_TABLES}
_COPIED_BYTES = 2**26  # tensors beyond this much are copied only when something writes to them
_SMALL_BYTES = 2**16  # always copied, as BatchNorm writes its statistics without declaring it
_LONGEST_SEARCHED = 2048  # a longer container holds data, of which only what is appended is taken back
_DEEPEST = 7
# Objects of these packages run the training, or talk to other threads. Winding them back would break them.
_MACHINERY = sys.stdlib_module_names | {
    *("torch", "lightning", "pytorch_lightning", "lightning_fabric", "lightning_nnlab", "numpy", "pandas"),
    *("pyarrow", "wandb", "mlflow", "comet_ml", "tensorboard", "tqdm", "rich", "optuna", "fsspec", "_pytest"),
}
_STATEFUL = ("torch.optim", "torch.utils.data.dataset", "torch.utils.data.sampler", "types", "argparse")


class Snapshot(ExitStack):
    """Notes all the state that can be reached from some objects, and restores it on `close()`.

    That is attributes, containers, tensors, arrays and random generators, also through the closures and globals
    of the user's functions. Everything keeps its identity.

    Args:
        roots: Modules, datasets, functions or any other objects.
        skip: Objects not to look into. Changes to a tensor listed here last.
        data: The roots hold the samples. Their large tensors and arrays are taken to be only read.
    """

    def __init__(self, *roots: Any, skip: Iterable[Any] = (), data: bool = False) -> None:
        super().__init__()
        self._seen = {id(x): x for x in skip}
        self._data, self._room = data, _COPIED_BYTES
        self._watched: dict[int, list[Tensor]] = {}
        try:
            level = list(roots)
            for _ in range(_DEEPEST):
                level = [inner for x in level for inner in self._note(x)]
            if self._watched:
                self.enter_context(_CopyOnWrite(self._watched, self._copy))
        except BaseException:
            self.close()
            raise

    def _attributes(self, owner: object, skip: Collection[str] = ()) -> list[Any]:
        """Restore which objects the attributes name, and return those."""
        own = vars(owner)
        self.callback(_refill, own, dict(own))
        values = [value for key, value in own.items() if key not in skip]
        own.update({key: _Withheld(key) for key, value in own.items() if _is_used_up_by_reading(value)})
        return values

    def _note(self, x: Any) -> Iterable[Any]:
        """Note the state of `x` itself, and return the objects that it holds."""
        if x is None or type(x) in (int, float, bool, str, bytes) or id(x) in self._seen:
            return ()
        self._seen[id(x)] = x
        if isinstance(x, Tensor):
            self._tensor(x)
        elif isinstance(x, nn.Module):
            return self._module(x)
        elif isinstance(x, (dict, list, set, deque, tuple)):
            return self._container(x)
        elif isinstance(x, torch.Generator):
            self.callback(x.set_state, x.get_state())
        elif isinstance(x, np.random.RandomState):
            self.callback(x.set_state, x.get_state(legacy=False))
        elif isinstance(x, np.random.Generator):
            self.callback(setattr, x.bit_generator, "state", copy.deepcopy(x.bit_generator.state))
        elif type(x) is random.Random:
            self.callback(x.setstate, x.getstate())
        elif type(x) is np.ndarray:
            if x.flags.writeable and x.nbytes <= (
                _SMALL_BYTES if self._data else max(self._room, _SMALL_BYTES)
            ):
                self._room -= x.nbytes
                self.callback(np.copyto, x, x.copy())
        elif isinstance(x, (FunctionType, MethodType, partial, type)):
            return self._code(x)
        elif _holds_state(x):
            return [*self._attributes(x), type(x)]
        return ()

    def _module(self, model: nn.Module) -> list[Any]:
        inner: list[Any] = []
        for layer in model.modules():
            if layer is not model and id(layer) in self._seen:
                continue
            self._seen[id(layer)] = layer
            # A wrapper's attributes are FSDP's or the compiler's, and a lazy layer cannot be made lazy again.
            if is_wrapper(layer) or (isinstance(layer, LazyModuleMixin) and layer.has_uninitialized_params()):
                self.callback(vars(layer).__setitem__, "training", layer.training)
            else:
                inner += [*self._attributes(layer, _HOOKS), type(layer)]
        for tensor in chain(model.buffers(), model.parameters()):
            self._note(tensor)
        return inner

    def _container(self, x: Any) -> Iterable[Any]:
        if len(x) > _LONGEST_SEARCHED and isinstance(x, (dict, list, tuple)):
            if not isinstance(x, tuple):
                self.callback(_truncate, x, len(x))
            return ()
        items = dict(x) if isinstance(x, dict) else list(x)
        if not isinstance(x, tuple):
            self.callback(_refill, x, items)
        if self._data and len(x) > 64:  # samples, and not transforms
            return ()
        return items.values() if isinstance(items, dict) else items

    def _code(self, x: Any) -> list[Any]:
        if isinstance(x, MethodType):
            return [x.__self__, x.__func__]
        if isinstance(x, partial):
            return [x.func, x.args, x.keywords]
        if isinstance(x, type):
            kinds = [kind for kind in x.__mro__ if _is_the_users(kind)]
            shared = [getattr(value, "__func__", value) for kind in kinds for value in vars(kind).values()]
            return [value for value in shared if not isinstance(value, (list, dict, set))]  # not registries
        if _package(x) in _MACHINERY:
            return []
        inner = [x.__defaults__, x.__kwdefaults__]
        for cell in x.__closure__ or ():
            if cell != CellType():
                self.callback(setattr, cell, "cell_contents", cell.cell_contents)
                inner.append(cell.cell_contents)
                if _is_used_up_by_reading(cell.cell_contents):
                    cell.cell_contents = _Withheld(f"a variable of {x.__name__}")
        if _is_the_users(x):
            used = {name: x.__globals__[name] for name in _names(x.__code__) if name in x.__globals__}
            self.callback(x.__globals__.update, used)
            inner += used.values()
        return inner

    def _tensor(self, tensor: Any) -> None:
        if nn.parameter.is_lazy(tensor) or (tensor.requires_grad and internals.view_base(tensor) is not None):
            return  # FSDP leaves such views in place of parameters, and even `is_leaf` may raise on them
        if not tensor.is_leaf or tensor.layout != torch.strided or tensor.is_meta:
            return
        if tensor.is_inference() or (self._data and tensor.numel() * tensor.element_size() > _SMALL_BYTES):
            return
        self.callback(setattr, tensor, "requires_grad", tensor.requires_grad)
        if hasattr(tensor, "to_local"):
            values = tensor.detach().to_local()
        elif type(tensor) not in (Tensor, nn.Parameter) or tensor.is_nested:
            return
        else:
            values = tensor.data
            if not internals.is_flattened(tensor):  # FSDP moves these itself
                self.callback(_rebind, tensor, values, tensor.grad)
                tensor.grad = None
        if not values.untyped_storage().size() or 0 in values.stride():  # freed, or expanded and read-only
            return
        if (size := values.numel() * values.element_size()) <= max(self._room, _SMALL_BYTES):
            self._room -= size
            self._copy(values)
        else:
            self._watched.setdefault(values.untyped_storage().data_ptr(), []).append(values)

    def _copy(self, values: Tensor) -> None:
        before = values.clone()
        # Through `data`, so that a graph which saved the tensor does not take this for a change.
        self.callback(lambda: values.untyped_storage().size() and values.data.copy_(before))


class _CopyOnWrite(internals.DispatchMode):
    """Calls `copy` on each watched tensor just before the first operator that writes to its memory."""

    supports_higher_order_operators = True

    def __init__(self, watched: dict[int, list[Tensor]], copy: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._watched, self._copy = watched, copy

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in tensors_in(internals.written_arguments(func, args, kwargs)):
            tensor = tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor  # type: ignore[attr-defined]
            if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided:
                for values in self._watched.pop(tensor.untyped_storage().data_ptr(), ()):
                    self._copy(values)
        return func(*args, **kwargs)


class _Withheld(Iterator[Any]):
    """Stands in for an iterator, whose items could not be given back."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __next__(self) -> Any:
        raise RuntimeError(
            f"the code takes items from an iterator of its own ({self._name}), so it cannot be run an extra time "
            "without changing the training. Return that data from train_dataloader"
        )


def _is_used_up_by_reading(x: Any) -> bool:
    # Not a file or a cursor.
    plain = type(x).__module__ in ("builtins", "itertools", "torch.utils.data.dataloader")
    return plain and hasattr(type(x), "__next__")


def _package(x: Any) -> str:
    return str(getattr(x, "__module__", "")).partition(".")[0]


def _is_the_users(code: Any) -> bool:
    return _package(code) not in _MACHINERY and not is_installed(code)


def _holds_state(x: Any) -> bool:
    """Whether this is an object of plain attributes, which only the code that we run will change."""
    kind = type(x)
    if isinstance(x, ModuleType) or not isinstance(getattr(x, "__dict__", None), dict):
        return False
    if _package(kind) in _MACHINERY and not kind.__module__.startswith(_STATEFUL):
        return False
    return not any(type(value).__module__ in ("threading", "_thread", "queue") for value in vars(x).values())


def _names(code: Any) -> set[str]:
    return set(code.co_names).union(*(_names(x) for x in code.co_consts if hasattr(x, "co_names")))


def _rebind(tensor: Tensor, values: Tensor, gradient: Tensor | None) -> None:
    tensor.grad, tensor.data = None, values
    tensor.grad = gradient


def _truncate(container: Any, length: int) -> None:
    while len(container) > length:
        container.popitem() if isinstance(container, dict) else container.pop()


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
