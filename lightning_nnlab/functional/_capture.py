"""Watching forward passes without changing them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

_eager_users = 0
_eager_stance = ExitStack()


@contextmanager
def eager() -> Iterator[None]:
    """Run compiled code uncompiled: it ignores hooks added after it was traced.

    The stance is process-wide and its users may leave in any order, so they are counted.
    """
    global _eager_users
    if not _eager_users:
        _eager_stance.enter_context(torch.compiler.set_stance("force_eager"))
    _eager_users += 1
    try:
        yield
    finally:
        _eager_users -= 1
        if not _eager_users:
            _eager_stance.close()


@contextmanager
def unobserved() -> Iterator[None]:
    """Compute inside a forward pass, hidden from autograd, autocast, and function and dispatch modes.

    Selective activation checkpointing counts operators through a dispatch mode, and an extra one that it
    can see corrupts the gradients.
    """
    with torch._C.DisableTorchFunction(), torch.no_grad(), torch._C._DisableAutocast():
        if torch._C._len_torch_dispatch_stack():
            with _disable_current_modes():
                yield
        else:
            yield


def in_backward() -> bool:
    """Whether this forward call is activation checkpointing's second pass."""
    return torch._C._current_graph_task_id() != -1


class Capture(ExitStack):
    """Temporary hooks, removed on `close()`. The model runs uncompiled until then.

    An observer's exception goes to `on_error` where that is given, and otherwise up through the model.
    """

    def __init__(self, on_error: Callable[[Exception], None] | None = None) -> None:
        super().__init__()
        self._on_error = on_error
        self.enter_context(eager())

    def inputs(self, layer: nn.Module, observer: Callable[[Tensor], None]) -> None:
        """Show `observer` the layer's first tensor argument, before each call. It must copy what it keeps."""

        def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            self.observe(
                observer, next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
            )

        self.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))

    def outputs(self, layer: nn.Module, observer: Callable[[Tensor], None]) -> None:
        """Show `observer` the layer's output (of a tuple, the first item), after each call."""

        def hook(_: nn.Module, args: tuple[Any, ...], output: Any) -> None:
            self.observe(observer, output[0] if isinstance(output, (tuple, list)) and output else output)

        self.enter_context(layer.register_forward_hook(hook))

    def observe(self, observer: Callable[[Tensor], None], value: object) -> None:
        """Call `observer` on a tensor of the forward pass, safely."""
        if not isinstance(value, Tensor) or in_backward():
            return
        try:
            with unobserved():
                observer(value.detach())
        except Exception as error:
            if self._on_error is None:
                raise
            self._on_error(error)
