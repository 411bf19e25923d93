"""One call for all the monitors."""

from typing import Any

from torch import nn

from lightning_nnlab._methods.alignment.monitor import AlignmentMonitor
from lightning_nnlab._methods.batch_norm.drift import is_batch_norm
from lightning_nnlab._methods.batch_norm.monitor import BatchNormMonitor
from lightning_nnlab._methods.labels.monitor import MemorizationMonitor
from lightning_nnlab._methods.retraining.warm_start_monitor import WarmStartMonitor
from lightning_nnlab._methods.signal.monitor import SignalMonitor


def recommended_monitors(model: nn.Module | None = None) -> list[Any]:
    """A new list of the monitors at their defaults, for `Trainer(callbacks=...)`. None of them changes training.

    Given the `model`, it leaves out `BatchNormMonitor` if there is no such layer.

    >>> [type(monitor).__name__ for monitor in recommended_monitors(nn.Linear(2, 2))]
    ['SignalMonitor', 'AlignmentMonitor', 'MemorizationMonitor', 'WarmStartMonitor']
    """
    normalised = model is None or any(map(is_batch_norm, model.modules()))
    labels = MemorizationMonitor()
    labels.was_asked_for = False
    monitors = [BatchNormMonitor(), SignalMonitor(), AlignmentMonitor(), labels, WarmStartMonitor()]
    return monitors if normalised else monitors[1:]
