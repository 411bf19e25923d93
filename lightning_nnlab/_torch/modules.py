"""Naming and selecting the layers of a model, whatever it has been wrapped in."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Any

from torch import Tensor, nn

from lightning_nnlab._torch.internals import FLAT_PARAMETER, WRAPPED

Selector = str | type[nn.Module] | Sequence[str | type[nn.Module]] | None
"""Name patterns (`"encoder.*"`), module types, or type names (`"Conv2d"`). `None` is the whole model."""
Layers = dict[str, Any]
Visit = Callable[[Layers], Iterable[tuple[str, Any]]]
"""Yields each layer while its parameters are whole and can be edited. `dict.items` does, unless they are sharded."""

_LIBRARY_FOLDERS = frozenset({"site-packages", "dist-packages", "hub", "huggingface"})


def named_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Every module once, under the name that it has without wrappers. The wrappers are left out.

    Keep modules in sets and dicts by their `id`: a torchmetrics metric changes its hash, and equals everything.
    """
    return {
        ".".join(part for part in name.split(".") if part not in WRAPPED): module
        for name, module in model.named_modules()
        if not is_wrapper(module)
    }


def leaf_layers(model: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(name, x) for name, x in named_layers(model).items() if next(x.children(), None) is None]


def each_parameter(layers: Iterable[tuple[str, nn.Module]]) -> Iterator[tuple[str, nn.Module, Any]]:
    """Each floating-point parameter of the layers, with its path and its layer. A tied one comes once."""
    seen: dict[int, Tensor] = {}
    for name, layer in layers:
        for key, parameter in layer.named_parameters(recurse=False):
            if key != FLAT_PARAMETER and id(parameter) not in seen and has_values(parameter):
                seen[id(parameter)] = parameter
                yield f"{name}.{key}".lstrip("."), layer, parameter


def has_values(tensor: Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and (tensor.is_floating_point() or tensor.is_complex())


def is_wrapper(module: nn.Module) -> bool:
    return any(name in WRAPPED for name, _ in module.named_children())


def network_layers(model: nn.Module) -> dict[str, nn.Module]:
    """`named_layers` without torchmetrics' modules and what they hold, which are no part of the network."""
    layers = named_layers(model)
    metrics = [x for x in layers.values() if any("torchmetrics." in k.__module__ for k in type(x).__mro__)]
    inside = {id(part) for metric in metrics for part in metric.modules()}
    return {name: layer for name, layer in layers.items() if id(layer) not in inside}


def is_installed(code: Any) -> bool:
    """Whether this class or function comes from a package that was installed or downloaded."""
    file = getattr(sys.modules.get(code.__module__), "__file__", None) or ""
    return not _LIBRARY_FOLDERS.isdisjoint(PurePath(file).parts)


def check_selector(modules: Selector) -> tuple[str | type[nn.Module], ...] | None:
    """Return `modules` as a tuple of patterns and types, or `None`."""
    if modules is None:
        return None
    items = tuple(modules) if isinstance(modules, (list, tuple)) else (modules,)
    for item in items:
        if not (isinstance(item, str) or (isinstance(item, type) and issubclass(item, nn.Module))):
            raise TypeError(f"modules must hold name patterns or module types, got {item!r}")
    if not items:
        raise ValueError(f"modules must not be empty (None selects the default), got {modules!r}")
    return items


def select(model: nn.Module, modules: Selector) -> dict[str, nn.Module]:
    """The layers that `modules` matches and everything inside them. Each item must match something.

    >>> list(select(nn.Sequential(nn.Sequential(nn.Linear(2, 2)), nn.ReLU(), nn.Tanh()), ["0", nn.Tanh]))
    ['0', '0.0', '2']
    """
    layers = network_layers(model)
    items = check_selector(modules)
    if items is None:
        return layers
    chosen: set[int] = set()
    for item in items:
        matches = _matches(layers, item)
        if not matches:
            raise ValueError(
                f"modules={item!r} matches no layer. The layers are {listing(list(layers)[1:], 12)}"
            )
        for match in matches:
            if id(match) not in chosen:
                chosen.update(map(id, match.modules()))
    return {name: layer for name, layer in layers.items() if id(layer) in chosen}


def _matches(layers: dict[str, nn.Module], item: str | type[nn.Module]) -> list[nn.Module]:
    if not isinstance(item, str):
        return [layer for layer in layers.values() if isinstance(layer, item)]
    by_name = [layer for name, layer in layers.items() if fnmatchcase(name, item)]
    return by_name or [layer for layer in layers.values() if item in _type_names(layer)]


def _type_names(layer: nn.Module) -> set[str]:
    """How a YAML file may spell the layer's type."""
    return {x + k.__name__ for k in type(layer).__mro__ for x in ("", "torch.nn.", f"{k.__module__}.")}


def listing(names: Sequence[object], limit: int = 4) -> str:
    """`a, b and 3 more`, for messages."""
    shown = ", ".join(str(name) or "the model" for name in names[:limit])
    return f"{shown} and {len(names) - limit} more" if len(names) > limit else shown
