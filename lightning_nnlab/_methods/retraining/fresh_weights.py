"""What a layer's parameters would be if it were built anew, one layer at a time."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nnlab._torch.internals import MODULE_TABLES, initialiser
from lightning_nnlab._torch.modules import has_values, named_layers
from lightning_nnlab._torch.random_state import borrowed_rng


class FreshValues:
    """Draws fresh parameters on the CPU, in float32, keyed by `seed` and the layer's name.

    `init` is a function in the style of `Module.apply`, or one without arguments that builds a whole model.
    """

    def __init__(self, model: nn.Module, init: Callable[..., Any] | None, seed: int) -> None:
        self._seed = seed
        self._inits: dict[int, Callable[..., Any]] = {}
        self._built: dict[str, nn.Module] | None = None
        if init is None:
            # A Hugging Face model initialises its layers from the top, at scales far from torch's.
            for owner in named_layers(model).values():
                if hasattr(type(owner), "_init_weights") and hasattr(owner, "config"):
                    self._inits.update(dict.fromkeys(map(id, owner.modules()), owner._init_weights))  # type: ignore[arg-type]
        elif _takes_no_argument(init):
            with borrowed_rng(seed):
                built = init()
            if not isinstance(built, nn.Module):
                raise TypeError(f"a noise function without arguments must return a model, got {built!r}")
            self._built = named_layers(built)
        else:
            self._inits = dict.fromkeys(map(id, model.modules()), init)

    def can_fail(self, layer: nn.Module) -> bool:
        """Whether drawing for this layer runs code other than torch's."""
        foreign = not type(layer).__module__.startswith("torch.nn.")
        return foreign or id(layer) in self._inits or self._built is not None

    def draw(self, name: str, layer: nn.Module) -> dict[str, Tensor]:
        """The layer's own parameters, freshly drawn. Uninitialised ones are left out."""
        if self._built is not None:
            return _counterpart(self._built, name, layer)
        blank = _blank(layer, "cpu")
        values = {key: p.detach() for key, p in blank.named_parameters(recurse=False)}
        for value in values.values():
            value.view(-1)[:1] = torch.nan  # still there afterwards if no initialiser wrote this parameter
        try:
            with borrowed_rng(self._seed, name), torch.no_grad():
                if reset := initialiser(blank):
                    reset()
                if id(layer) in self._inits:
                    self._inits[id(layer)](blank)
        except Exception as error:
            raise RuntimeError(
                f"could not draw a fresh initialisation for {name or 'the model'} ({error!r}). "
                "noise must be 'init', 'gaussian', a function of one module, or a function that builds the model"
            ) from error
        values = {key: p.detach() for key, p in blank.named_parameters(recurse=False)}
        return {key: value for key, value in values.items() if not value.reshape(-1)[:1].isnan().any()}


def _takes_no_argument(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    return True


def _counterpart(built: dict[str, nn.Module], name: str, layer: nn.Module) -> dict[str, Tensor]:
    theirs = dict(built[name].named_parameters(recurse=False)) if name in built else {}
    for key, parameter in layer.named_parameters(recurse=False):
        if key not in theirs or theirs[key].shape != parameter.shape:
            raise ValueError(
                f"the model that the noise function built has no {name}.{key} of shape {tuple(parameter.shape)}. "
                "It must build the whole model that is being trained"
            )
    return {key: parameter.detach().to("cpu", copy=True) for key, parameter in theirs.items()}


def _blank(layer: nn.Module, device: str) -> nn.Module:
    """A stand-in that shares no tensor with the layer. Its children are on the meta device, and cost nothing."""

    def detached(value: Any) -> Any:
        return value.detach().to(device, copy=True) if isinstance(value, Tensor) else value

    def empty(parameter: Tensor) -> nn.Parameter | None:
        if not has_values(parameter):
            return None
        dtype = torch.complex64 if parameter.is_complex() else torch.float32
        return nn.Parameter(torch.zeros(parameter.shape, dtype=dtype, device=device))

    blank = object.__new__(type(layer))
    vars(blank).update({key: detached(x) for key, x in vars(layer).items() if key != "_is_hf_initialized"})
    for table, copied in zip(MODULE_TABLES, (empty, detached, lambda x: _blank(x, "meta")), strict=True):
        vars(blank)[table] = {key: None if x is None else copied(x) for key, x in vars(layer)[table].items()}
    return blank
