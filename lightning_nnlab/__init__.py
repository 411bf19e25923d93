"""PyTorch Lightning callbacks for retraining, noisy labels and seeing inside a network."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_nnlab._trainer.findings import Finding as Finding
    from lightning_nnlab._trainer.findings import NNLabWarning as NNLabWarning
    from lightning_nnlab.callbacks.aligned_init import AlignedInit as AlignedInit
    from lightning_nnlab.callbacks.alignment_monitor import AlignmentMonitor as AlignmentMonitor
    from lightning_nnlab.callbacks.batch_norm_monitor import BatchNormMonitor as BatchNormMonitor
    from lightning_nnlab.callbacks.label_noise import LabelNoise as LabelNoise
    from lightning_nnlab.callbacks.memorization_monitor import MemorizationMonitor as MemorizationMonitor
    from lightning_nnlab.callbacks.recalibrate_batch_norm import RecalibrateBatchNorm as RecalibrateBatchNorm
    from lightning_nnlab.callbacks.recommended import recommended_monitors as recommended_monitors
    from lightning_nnlab.callbacks.retrain import Retrain as Retrain
    from lightning_nnlab.callbacks.shrink_and_perturb import ShrinkAndPerturb as ShrinkAndPerturb
    from lightning_nnlab.callbacks.signal_monitor import SignalMonitor as SignalMonitor
    from lightning_nnlab.callbacks.step_decay import StepDecay as StepDecay
    from lightning_nnlab.callbacks.warm_start_monitor import WarmStartMonitor as WarmStartMonitor

# Names load on first use, so that `lightning_nnlab.nn` and `.functional` do not import Lightning.
_HOMES = {
    "AlignedInit": "callbacks.aligned_init",
    "AlignmentMonitor": "callbacks.alignment_monitor",
    "BatchNormMonitor": "callbacks.batch_norm_monitor",
    "Finding": "_trainer.findings",
    "LabelNoise": "callbacks.label_noise",
    "MemorizationMonitor": "callbacks.memorization_monitor",
    "NNLabWarning": "_trainer.findings",
    "RecalibrateBatchNorm": "callbacks.recalibrate_batch_norm",
    "Retrain": "callbacks.retrain",
    "ShrinkAndPerturb": "callbacks.shrink_and_perturb",
    "SignalMonitor": "callbacks.signal_monitor",
    "StepDecay": "callbacks.step_decay",
    "WarmStartMonitor": "callbacks.warm_start_monitor",
    "recommended_monitors": "callbacks.recommended",
}
_PACKAGES = ("data", "functional", "models", "nn", "optim")

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in _PACKAGES:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *_HOMES, *_PACKAGES]
