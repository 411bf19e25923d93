"""Points in the loop for which a callback has no hook: before, or after, all the callbacks have had theirs.

Work done there is the same in any order of callbacks. Between batches no monitor is watching the layers, so a
forward pass of ours is not taken for a step.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from pytorch_lightning import Trainer

from lightning_nnlab._lightning import internals
from lightning_nnlab._torch.patching import patched

Hook = AbstractContextManager[Any]


def _before(action: Callable[..., object], method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    action(*args[:1])
    return method(*args, **kwargs)


def between_batches(trainer: Trainer, action: Callable[[Any], None]) -> Hook:
    """Call `action(batch)` when a training or validation batch is on the device, before any of its hooks."""
    return patched(internals.logger_connector(trainer), "on_batch_start", partial(_before, action))


def before_step(trainer: Trainer, action: Callable[[Any], None]) -> Hook:
    """Call `action(batch)` after every `on_train_batch_start`, when the weights are those that the step uses."""
    return patched(trainer.strategy, "on_train_batch_start", partial(_before, action))


def before_validation(trainer: Trainer, action: Callable[[], None]) -> Hook:
    """Call `action()` before a validation of this fit has begun."""
    return patched(trainer.fit_loop.epoch_loop.val_loop, "run", partial(_before, action))


def after_training(trainer: Trainer, action: Callable[[], object]) -> Hook:
    """Call `action()` after every `on_train_end`, while the model is still on its device."""
    return patched(trainer.strategy, "on_train_end", partial(_before, action))
