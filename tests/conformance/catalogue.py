"""Every exported callback, found by looking, and how the suite builds it."""

import pytorch_lightning as pl

import lightning_nnlab
from lightning_nnlab._lightning.monitor import Monitor

# Arguments that make a callback act within a fit of about twenty steps. One that needs none needs no entry.
ARGUMENTS = {
    "AlignmentMonitor": {"every_n_train_steps": 3},
    "BatchNormMonitor": {"every_n_train_steps": 3},
    "LabelNoise": {"rate": 0.3, "num_classes": 4},
    "SignalMonitor": {"every_n_train_steps": 3},
    "StepDecay": {"every_n_epochs": 1, "gamma": 0.5},
}

_EXPORTS = {name: getattr(lightning_nnlab, name) for name in lightning_nnlab.__all__}
CALLBACKS = {name: x for name, x in _EXPORTS.items() if isinstance(x, type) and issubclass(x, pl.Callback)}
MONITORS = [name for name, kind in CALLBACKS.items() if issubclass(kind, Monitor)]
INTERVENTIONS = [name for name in CALLBACKS if name not in MONITORS]


def build(*names, **changes):
    """The named callbacks. `changes` holds further arguments by class name."""
    return [CALLBACKS[name](**ARGUMENTS.get(name, {}) | changes.get(name, {})) for name in names]
