"""PyTorch Lightning callbacks for retraining, noisy labels and seeing inside a network."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_nnlab._lightning.data.split import stable_split as stable_split
    from lightning_nnlab._methods.alignment.aligned_init import AlignedInit as AlignedInit
    from lightning_nnlab._methods.alignment.monitor import AlignmentMonitor as AlignmentMonitor
    from lightning_nnlab._methods.batch_norm.monitor import BatchNormMonitor as BatchNormMonitor
    from lightning_nnlab._methods.batch_norm.recalibration_callback import (
        RecalibrateBatchNorm as RecalibrateBatchNorm,
    )
    from lightning_nnlab._methods.labels.monitor import MemorizationMonitor as MemorizationMonitor
    from lightning_nnlab._methods.labels.noise import LabelNoise as LabelNoise
    from lightning_nnlab._methods.retraining.retrain import Retrain as Retrain
    from lightning_nnlab._methods.retraining.shrink_and_perturb import ShrinkAndPerturb as ShrinkAndPerturb
    from lightning_nnlab._methods.retraining.warm_start_monitor import WarmStartMonitor as WarmStartMonitor
    from lightning_nnlab._methods.signal.monitor import SignalMonitor as SignalMonitor
    from lightning_nnlab._methods.step_decay.callback import StepDecay as StepDecay
    from lightning_nnlab._recommended import recommended_monitors as recommended_monitors
    from lightning_nnlab._report.findings import Finding as Finding
    from lightning_nnlab._report.findings import NNLabWarning as NNLabWarning

# Names load on first use, so that `lightning_nnlab.nn` and `.functional` do not import Lightning.
_HOMES = {
    "AlignedInit": "_methods.alignment.aligned_init",
    "AlignmentMonitor": "_methods.alignment.monitor",
    "BatchNormMonitor": "_methods.batch_norm.monitor",
    "Finding": "_report.findings",
    "LabelNoise": "_methods.labels.noise",
    "MemorizationMonitor": "_methods.labels.monitor",
    "NNLabWarning": "_report.findings",
    "RecalibrateBatchNorm": "_methods.batch_norm.recalibration_callback",
    "Retrain": "_methods.retraining.retrain",
    "ShrinkAndPerturb": "_methods.retraining.shrink_and_perturb",
    "SignalMonitor": "_methods.signal.monitor",
    "StepDecay": "_methods.step_decay.callback",
    "WarmStartMonitor": "_methods.retraining.warm_start_monitor",
    "recommended_monitors": "_recommended",
    "stable_split": "_lightning.data.split",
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
