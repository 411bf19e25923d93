"""One call for all the monitors."""

from typing import Any

from torch import nn

from lightning_nnlab.callbacks.alignment_monitor import AlignmentMonitor
from lightning_nnlab.callbacks.batch_norm_monitor import BatchNormMonitor
from lightning_nnlab.callbacks.memorization_monitor import MemorizationMonitor
from lightning_nnlab.callbacks.signal_monitor import SignalMonitor
from lightning_nnlab.callbacks.warm_start_monitor import WarmStartMonitor
from lightning_nnlab.functional.drift import is_batch_norm


def recommended_monitors(model: nn.Module | None = None) -> list[Any]:
    """A new list of the monitors at their defaults, for `Trainer(callbacks=...)`. None of them changes training.

    Given the `model`, it leaves out `BatchNormMonitor` if there is no such layer.

    >>> [type(monitor).__name__ for monitor in recommended_monitors(nn.Linear(2, 2))]
    ['SignalMonitor', 'AlignmentMonitor', 'MemorizationMonitor', 'WarmStartMonitor']
    """
    normalised = model is None or any(map(is_batch_norm, model.modules()))
    labels = MemorizationMonitor()
    labels.was_asked_for = False
    return [
        *([BatchNormMonitor()] if normalised else []),
        SignalMonitor(),
        AlignmentMonitor(),
        labels,
        WarmStartMonitor(),
    ]
