"""The maths, on tensors and modules. Nothing here imports Lightning."""

from lightning_nnlab._methods.alignment.initialize import aligned_init_
from lightning_nnlab._methods.alignment.measures import Alignment, layer_alignment, misalignment
from lightning_nnlab._methods.alignment.patches import input_patches
from lightning_nnlab._methods.alignment.spectrum import Spectrum, covariance_spectrum
from lightning_nnlab._methods.batch_norm.drift import Drift, batch_norm_drift
from lightning_nnlab._methods.labels.corruption import corrupt_labels
from lightning_nnlab._methods.labels.measures import critical_sample_ratio, gini, loss_sensitivity
from lightning_nnlab._methods.labels.scores import LabelScores, score_labels
from lightning_nnlab._methods.labels.tracker import SampleDynamics, SampleTracker
from lightning_nnlab._methods.retraining.shrink import shrink_and_perturb_
from lightning_nnlab._methods.signal.gradients import gradient_norms
from lightning_nnlab._methods.signal.profile import SignalPoint, signal_profile
from lightning_nnlab._methods.step_decay.schedule import step_decay
from lightning_nnlab._torch.recalibrate import recalibrate_batch_norm
from lightning_nnlab.functional import rational as rational

__all__ = [
    "Alignment",
    "Drift",
    "LabelScores",
    "SampleDynamics",
    "SampleTracker",
    "SignalPoint",
    "Spectrum",
    "aligned_init_",
    "batch_norm_drift",
    "corrupt_labels",
    "covariance_spectrum",
    "critical_sample_ratio",
    "gini",
    "gradient_norms",
    "input_patches",
    "layer_alignment",
    "loss_sensitivity",
    "misalignment",
    "recalibrate_batch_norm",
    "score_labels",
    "shrink_and_perturb_",
    "signal_profile",
    "step_decay",
]
