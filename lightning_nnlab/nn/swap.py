"""Replace the activations of an existing model."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_nnlab._torch.checks import check_choice
from lightning_nnlab._torch.internals import own_children
from lightning_nnlab.nn.activations import ACTIVATIONS, activation

# Sigmoid and tanh are usually gates or outputs, whose range matters, so they are replaced only on request.
_HIDDEN = (
    *(kind for name, kind in ACTIVATIONS.items() if name not in ("sigmoid", "tanh", "identity")),
    *(nn.ReLU6, nn.CELU, nn.Mish, nn.Hardswish),
)
_TRANSFORMER_LAYERS = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
_FUNCTIONS: dict[Any, type[nn.Module]] = {F.relu: nn.ReLU, F.gelu: nn.GELU, F.silu: nn.SiLU}


def swap_activations(
    model: nn.Module,
    new: str | Callable[[], nn.Module],
    *,
    old: str | type[nn.Module] | Sequence[str | type[nn.Module]] | None = None,
    example: Tensor | tuple[Any, ...] | None = None,
    **options: Any,
) -> list[str]:
    """Replace activation modules in place, and return their names. Do this before building the optimiser.

    Each new module takes the device, dtype and mode of its place. Calls such as `F.relu(x)` inside a
    `forward` cannot be replaced, except in torch's Transformer layers. On any error the model is unchanged.

    Args:
        model: Any module.
        new: A name that `activation` knows, or a function that builds a module.
        old: The names or classes to replace. `None` is the ReLU family and this package's activations.
        example: An input, or a tuple of arguments, for one evaluation that finds each activation's channel
            count: PReLU, Snake and Swish then get a parameter per channel. Without it, and for a module used
            at several widths, they get a single one.
        options: Arguments for `activation`, such as `a=5.0` or `dim=-1`.

    >>> model = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 1), nn.Sigmoid())
    >>> swap_activations(model, "snake", example=torch.zeros(1, 2))
    ['1']
    >>> model[1]
    Snake(channels=8, dim=1)
    """
    if callable(new) and (options or example is not None):
        raise ValueError("`example` and options apply to an activation given by name, not to a function")
    if isinstance(new, nn.Module):
        raise TypeError(
            "`new` must be a name or build a module, since each place needs its own: got an instance"
        )
    kinds = _kinds(old)
    places = [
        (f"{prefix}.{name}".lstrip("."), parent, name, child)
        for prefix, parent in model.named_modules()
        for name, child in _children(parent)
        if isinstance(child, kinds)
    ]
    if not places:
        raise ValueError(
            "the model has no activation module to replace. Name its class in `old`; sigmoid and tanh are "
            "replaced only then, and calls such as F.relu(x) must first become modules"
        )
    widths = {} if example is None else _widths(model, example, [p[3] for p in places], options.get("dim", 1))
    built: dict[nn.Module, nn.Module] = {}
    for _, parent, name, child in places:
        if child in built:
            continue
        if callable(new):
            module = new()
        elif isinstance(parent, _TRANSFORMER_LAYERS) and name == "activation" and new in ("snake", "swish"):
            channels = None if example is None else parent.linear1.out_features
            module = activation(new, channels, **{**options, "dim": -1})
        else:
            module = activation(new, widths.get(child), **options)
        if not isinstance(module, nn.Module):
            raise TypeError(f"`new` must build a torch.nn.Module, got {module!r}")
        neighbours = chain(child.parameters(), parent.parameters(), model.parameters())
        if (like := next((p for p in neighbours if p.is_floating_point()), None)) is not None:
            module.to(like.device, like.dtype)
        built[child] = module.train(child.training)
    for _, parent, name, child in places:
        _install(model, parent, name, built[child])
    return [place[0] for place in places]


def _kinds(old: Any) -> tuple[type[nn.Module], ...]:
    if old is None:
        return _HIDDEN
    listed = [old] if isinstance(old, (str, type)) else old
    return tuple(
        x if isinstance(x, type) else ACTIVATIONS[check_choice("old", x, ACTIVATIONS)] for x in listed
    )


def _children(parent: nn.Module) -> Iterable[tuple[str, nn.Module]]:
    """Every child under every name, and a stand-in for a Transformer layer's activation function."""
    yield from ((name, child) for name, child in own_children(parent).items() if child is not None)
    holds_function = isinstance(parent, _TRANSFORMER_LAYERS) and "activation" not in own_children(parent)
    if holds_function and parent.activation in _FUNCTIONS:
        yield "activation", _FUNCTIONS[parent.activation]().train(parent.training)


def _widths(model: nn.Module, example: Any, targets: list[nn.Module], dim: int) -> dict[nn.Module, int]:
    """The size of dimension `dim` at each target that always sees the same one."""
    seen: dict[nn.Module, set[int]] = {}

    def note(module: nn.Module, _: Any, output: Tensor) -> None:
        seen.setdefault(module, set()).add(output.shape[dim] if -output.ndim <= dim < output.ndim else 0)

    modes = {module: module.training for module in model.modules()}
    hooks = [target.register_forward_hook(note) for target in targets]
    try:
        with torch.no_grad():
            model.eval()(*(example if isinstance(example, tuple) else (example,)))
    finally:
        for hook in hooks:
            hook.remove()
        for module, training in modes.items():
            module.training = training
    return {module: max(sizes) for module, sizes in seen.items() if len(sizes) == 1 and max(sizes)}


def _install(model: nn.Module, parent: nn.Module, name: str, module: nn.Module) -> None:
    setattr(parent, name, module)
    if isinstance(parent, nn.TransformerDecoderLayer) and name == "activation":
        vars(parent)[name] = module  # or a copy or pickle of the layer goes back to ReLU
    if isinstance(parent, nn.TransformerEncoderLayer) and name == "activation":
        # In evaluation, torch's fused path would apply ReLU or GELU without looking at the module.
        parent.activation_relu_or_gelu = 0
        for encoder in model.modules():
            if isinstance(encoder, nn.TransformerEncoder) and parent in encoder.layers:
                encoder.use_nested_tensor = False
