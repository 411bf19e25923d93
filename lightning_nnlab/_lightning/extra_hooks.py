"""Points in the loop for which a callback has no hook: before, or after, all the callbacks have had theirs.

Work done there is the same in any order of callbacks. Between batches no monitor is watching the layers, so a
forward pass of ours is not taken for a step.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from pytorch_lightning import Trainer


class _ExtraHook:
    """Stands in for a method. Its users share it, so they may leave in any order."""

    def __init__(self, method: Callable[..., Any], patched: bool) -> None:
        self.method, self.patched = method, patched
        self.actions: list[Callable[..., object]] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for action in self.actions:
            action(*args[:1])
        return self.method(*args, **kwargs)


@contextmanager
def _before(owner: object, name: str, action: Callable[..., object]) -> Iterator[None]:
    own = vars(owner)
    if not isinstance(extra_hook := own.get(name), _ExtraHook):
        extra_hook = own[name] = _ExtraHook(getattr(owner, name), name in own)
    extra_hook.actions = [*extra_hook.actions, action]
    try:
        yield
    finally:
        extra_hook.actions = [x for x in extra_hook.actions if x is not action]
        if not extra_hook.actions:
            del own[name]
            if extra_hook.patched:
                own[name] = extra_hook.method


def between_batches(trainer: Trainer, action: Callable[[Any], None]) -> AbstractContextManager[None]:
    """Call `action(batch)` when a training or validation batch is on the device, before any of its hooks."""
    return _before(trainer._logger_connector, "on_batch_start", action)


def before_step(trainer: Trainer, action: Callable[[Any], None]) -> AbstractContextManager[None]:
    """Call `action(batch)` after every `on_train_batch_start`, when the weights are those that the step uses."""
    return _before(trainer.strategy, "on_train_batch_start", action)


def before_validation(trainer: Trainer, action: Callable[[], None]) -> AbstractContextManager[None]:
    """Call `action()` before a validation of this fit has begun."""
    return _before(trainer.fit_loop.epoch_loop.val_loop, "run", action)


def after_training(trainer: Trainer, action: Callable[[], object]) -> AbstractContextManager[None]:
    """Call `action()` after every `on_train_end`, while the model is still on its device."""
    return _before(trainer.strategy, "on_train_end", action)
