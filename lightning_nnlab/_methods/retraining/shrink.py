"""Shrink and perturb (Ash & Adams 2020, arXiv 1910.08475)."""

import signal
import threading
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lightning_nnlab._methods.retraining.fresh_weights import FreshValues
from lightning_nnlab._methods.retraining.pretrained import pretrained_layers
from lightning_nnlab._torch.checks import check_choice, check_int, check_number
from lightning_nnlab._torch.devices import wide_dtype
from lightning_nnlab._torch.modules import Layers, Selector, Visit, has_values, select
from lightning_nnlab._torch.random_state import keyed_generator
from lightning_nnlab._torch.sharded import full_tensor, laid_out_like

Noise = Literal["init", "gaussian"] | Callable[..., Any]
SHRINK, PERTURB = 0.3, 0.01  # the measurements are in docs/callbacks/shrink-and-perturb.md
_TRANSFORMER_SHRINK = 0.6


def default_shrink(model: nn.Module) -> float:
    """0.3, or 0.6 for a network with LayerNorm or RMSNorm and no BatchNorm. At 0.3 a transformer lost accuracy."""
    kinds = " ".join({kind.__name__ for layer in model.modules() for kind in type(layer).__mro__})
    per_token = "LayerNorm" in kinds or "RMSNorm" in kinds
    return _TRANSFORMER_SHRINK if per_token and "BatchNorm" not in kinds else SHRINK


def check_arguments(shrink: float, perturb: float, noise: Noise, seed: int) -> None:
    check_number("shrink", shrink, 0, 1)
    check_number("perturb", perturb, 0)
    check_int("seed", seed)
    if not callable(noise):
        check_choice("noise", noise, ("init", "gaussian"))
    if shrink == perturb == 0:
        raise ValueError("shrink and perturb must not both be 0, which sets every weight to 0")


def shrink_and_perturb_(
    model: nn.Module,
    shrink: float | None = None,
    perturb: float | None = None,
    *,
    noise: Noise = "init",
    modules: Selector = None,
    seed: int = 0,
) -> list[str]:
    """Set θ ← shrink·θ + perturb·noise in place, and return the names of the parameters changed.

    Frozen parameters stay as they are and tied ones change once. Those that a layer lists in
    `shape_parameters` move towards their starting value θ₀, without noise: θ ← θ₀ + shrink·(θ − θ₀).
    Buffers are not touched, so follow it with `recalibrate_batch_norm` before evaluating a BatchNorm network.
    If an initialiser fails, the model is unchanged.

    Args:
        model: The network.
        shrink: The share of each weight that is kept. The default is 0.3, or 0.6 for a transformer, and leaves
            pretrained layers alone.
        perturb: The scale of the noise. The default is 0.01, and none for the layers that are left alone.
        noise: `"init"` is a fresh initialisation of each layer, `"gaussian"` is N(0, 1). A function either
            initialises the one module that it is given, or takes no argument and builds a new model.
        modules: Name patterns or module types. The default is the whole model. Layers named here are shrunk
            even if they are pretrained.
        seed: The noise depends only on this and the layer's name. Use a new one for each call.

    >>> layer = nn.Linear(1, 1, bias=False)
    >>> _ = nn.init.constant_(layer.weight, 2.0)
    >>> shrink_and_perturb_(layer, 0.5, 0.0), layer.weight.item()
    (['weight'], 1.0)
    """
    usual = default_shrink(model) if shrink is None else shrink, PERTURB if perturb is None else perturb
    check_arguments(*usual, noise, seed)
    layers = select(model, modules)
    kept = pretrained_layers(model, layers, fresh=False) if shrink is None and modules is None else []
    changed = shrink_layers_(model, layers, *usual, noise, seed, kept=set(kept), kept_perturb=perturb or 0.0)
    if not changed:
        warnings.warn("every layer is pretrained, so none was shrunk. Pass shrink= to do so", stacklevel=2)
    return changed


def shrink_layers_(
    model: nn.Module,
    layers: Layers,
    shrink: float,
    perturb: float,
    noise: Noise,
    seed: int,
    spare: Collection[Tensor] = (),
    visit: Visit = dict.items,
    *,
    kept: Collection[str] = (),
    kept_perturb: float = 0.0,
) -> list[str]:
    """Shrink `layers`, except the parameters in `spare`. `visit` yields each layer while it can be edited.

    The layers named in `kept` are not shrunk, and get noise of scale `kept_perturb`.
    """
    fresh = FreshValues(model, noise if callable(noise) else None, seed)
    factors = {name: (1.0, kept_perturb) if name in kept else (shrink, perturb) for name in layers}

    def terms(
        name: str, layer: nn.Module, done: dict[int, Tensor]
    ) -> Iterator[tuple[str, Tensor, Tensor | None]]:
        """Each parameter to change, and what to add after shrinking it."""
        own = {
            key: parameter
            for key, parameter in layer.named_parameters(recurse=False)
            if parameter.requires_grad and has_values(parameter) and id(parameter) not in done
        }
        done.update({id(parameter): parameter for parameter in own.values()})
        if name in kept and not kept_perturb:  # a head that is tied to it is kept too
            return
        shrink, perturb = factors[name]
        anchored = set(getattr(layer, "shape_parameters", ()))
        drawn = fresh.draw(name, layer) if own and (anchored or (perturb and noise != "gaussian")) else {}
        for key, parameter in own.items():
            path = f"{name}.{key}".lstrip(".")
            if key in anchored:
                term = drawn[key].mul_(1 - shrink)
            elif not perturb:
                term = None
            elif key in drawn:
                term = drawn[key].mul_(perturb)
            else:
                # No initialiser is known (a class token, say), so its own spread stands in for one.
                term = torch.randn(
                    parameter.shape, generator=keyed_generator(seed, path), dtype=torch.float32
                )
                spread = 1 if noise == "gaussian" else full_tensor(parameter).float().std(correction=0)
                term.mul_(perturb * float(spread))
                if isinstance(layer, nn.Embedding) and layer.padding_idx is not None:
                    term[layer.padding_idx] = 0  # that row gets no gradient, so noise would stay for good
            yield path, parameter, term

    # Drawing twice finds any failure before the first write, without holding a second model in memory.
    done = {id(parameter): parameter for parameter in spare}
    rehearsed = dict(done)
    for name, layer in visit({name: layer for name, layer in layers.items() if fresh.can_fail(layer)}):
        for path, _, term in terms(name, layer, rehearsed):
            if callable(noise) and term is not None and not term.isfinite().all():
                raise ValueError(f"the noise function gave {path} values that are not finite")

    changed = []
    with interrupt_deferred():
        for name, layer in visit(layers):
            for path, parameter, term in terms(name, layer, done):
                scale_and_add_(parameter, factors[name][0], term)
                changed.append(path)
    if not changed and not kept:
        raise ValueError(
            "there is nothing to shrink: the selected layers have no parameter that is being trained"
        )
    return changed


@torch.no_grad()
def scale_and_add_(parameter: Any, shrink: float, term: Tensor | None) -> None:
    value = parameter.to(wide_dtype(parameter))  # half precision rounds only once
    if shrink:
        value.mul_(shrink)
    else:
        value.zero_()  # a diverged weight times 0 would stay NaN
    if term is not None:
        value.add_(laid_out_like(parameter, term.to(value.device, value.dtype)))
    if value is not parameter:
        parameter.copy_(value)


@contextmanager
def interrupt_deferred() -> Iterator[None]:
    """Hold back Ctrl-C until the end, so that it cannot leave half of the layers changed."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    previous = signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if caught:
            signal.raise_signal(signal.SIGINT)
