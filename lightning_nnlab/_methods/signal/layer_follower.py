"""A function mode that knows which layer is running, and steps aside for those that would otherwise run fused."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_nnlab._torch import internals
from lightning_nnlab._torch.capture import Guard
from lightning_nnlab._torch.internals import in_backward

Finish = Callable[[Tensor], None]
"""Takes the output of a function or layer whose input has been seen."""
_FUSED = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)


def plain_tensors(values: Any) -> list[Tensor]:
    """The ordinary tensors among arguments or results, and in lists of them."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            if value.layout == torch.strided and not value.is_nested:
                found.append(value)
        elif isinstance(value, (list, tuple)):
            found += plain_tensors(value)
    return found


class LayerFollower(TorchFunctionMode):
    """Inside `running()`, `_stack` has the name of each layer that has been entered, the innermost last."""

    def __init__(
        self, layers: Mapping[str, nn.Module], selected: Collection[str], guard: Guard, keep_fused: bool
    ) -> None:
        super().__init__()
        followed = {
            name: layer
            for name, layer in layers.items()
            if "parametrizations" not in name.split(".") and not isinstance(layer, torch.jit.ScriptModule)
        }
        self._layers, self._names = list(followed.values()), {id(x): name for name, x in followed.items()}
        self._selected, self._guard, self._keep_fused = selected, guard, keep_fused
        self._hooks: dict[int, list[Any]] = {}
        self._stack: list[tuple[str, Finish | None]] = [("", None)]
        self._fused: nn.Module | None = None
        self._unseen: dict[str, None] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._unhook, self._layers)
            stack.callback(self._withdraw)
            self._hook(self._layers)
            internals.push_mode(self)
            yield

    def _entered(self, layer: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Finish | None:
        """What to do with the layer's output, if anything."""
        raise NotImplementedError

    def _left(self, finish: Finish, output: Tensor) -> None:
        raise NotImplementedError

    def _enter(self, layer: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if in_backward() or id(layer) not in self._names:  # a copy made during the step has the hooks too
            return
        self._resume()
        name = self._names[id(layer)]
        if self._keep_fused and _may_fuse(layer):
            if name in self._selected:
                self._unseen[name] = None
            self._fused = layer
            self._withdraw()
            self._unhook(layer.modules())
            return
        self._stack.append((name, None))
        self._stack[-1] = name, self._entered(layer, args, kwargs)

    def _leave(self, layer: nn.Module, args: Sequence[Any], output: Any) -> None:
        if in_backward():
            return
        self._resume()
        if len(self._stack) > 1 and self._stack[-1][0] == self._names.get(id(layer)):
            if (finish := self._stack[-1][1]) is not None and isinstance(output, Tensor):
                self._left(finish, output)
            self._stack.pop()

    def _resume(self) -> None:
        """A fused layer has no hook to say that it has returned, so the next hook of any other does."""
        if self._fused is not None:
            self._hook([layer for layer in self._fused.modules() if id(layer) in self._names])
            self._fused = None
            internals.push_mode(self)

    def _withdraw(self) -> None:
        """Leave the stack of modes, from wherever in it."""
        modes = internals.function_modes()
        for _ in modes:
            internals.pop_mode()
        for mode in modes:
            if mode is not self:
                internals.push_mode(mode)

    def _hook(self, layers: Any) -> None:
        def enter(*args: Any) -> None:
            self._guard(self._enter, *args)

        def leave(*args: Any) -> None:
            self._guard(self._leave, *args)

        for layer in layers:
            self._hooks[id(layer)] = [
                layer.register_forward_pre_hook(enter, with_kwargs=True),
                layer.register_forward_hook(leave, always_call=True),
            ]

    def _unhook(self, layers: Any) -> None:
        for layer in layers:
            for handle in self._hooks.pop(id(layer), ()):
                handle.remove()


def _may_fuse(layer: nn.Module) -> bool:
    if not isinstance(layer, _FUSED) or layer.training:
        return False
    if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in layer.parameters()):
        return False
    return any(getattr(part, "batch_first", False) for part in layer.modules())
