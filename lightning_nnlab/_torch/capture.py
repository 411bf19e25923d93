"""Watching forward passes without changing them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nnlab._torch import internals
from lightning_nnlab._torch.random_state import borrowed_rng
from lightning_nnlab._torch.snapshot import Snapshot

Guard = Callable[..., Any]
"""`guard(work, *args)` calls `work(*args)`. A monitor's catches any error, and then returns `None`."""

_eager_users = 0
_eager_stance = ExitStack()


def unguarded(work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return work(*args, **kwargs)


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
    with internals.without_function_modes(), torch.no_grad(), internals.without_autocast():
        if internals.count_dispatch_modes():
            with internals.without_dispatch_modes():
                yield
        else:
            yield


@contextmanager
def extra_pass(model: nn.Module, *others: Any, skip: Iterable[Any] = ()) -> Iterator[Snapshot]:
    """Run uncompiled. Afterwards the model, the `others` and the random state are as they were, but for `skip`."""
    with torch.inference_mode(False), eager(), borrowed_rng(), Snapshot(model, *others, skip=skip) as stack:
        # cuDNN keeps the random state of an RNN's dropout to itself, so torch's own kernels are used.
        if torch.backends.cudnn.enabled and any(
            isinstance(x, nn.RNNBase) and x.dropout for x in model.modules()
        ):
            stack.callback(setattr, torch.backends.cudnn, "enabled", True)
            torch.backends.cudnn.enabled = False
        yield stack


class Capture(ExitStack):
    """Temporary hooks, removed on `close()`. The model runs uncompiled until then. Each runs through `guard`."""

    def __init__(self, guard: Guard = unguarded) -> None:
        super().__init__()
        self._guard = guard
        self.enter_context(eager())

    def inputs(self, layer: nn.Module, observer: Callable[[Tensor], None]) -> None:
        """Show `observer` the layer's first tensor argument, before each call. It must copy what it keeps."""

        # A closure, so that a copy of the model made during the step does not copy the monitor.
        def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            self._guard(_observe, observer, args, kwargs)

        self.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))


def _observe(observer: Callable[[Tensor], None], args: Any, kwargs: dict[str, Any]) -> None:
    value = next((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), None)
    if value is not None and not internals.in_backward():
        with unobserved():
            observer(value.detach())
