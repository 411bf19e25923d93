"""The maths, on tensors and modules. Nothing here imports Lightning."""

from lightning_nnlab.functional.aligned_init import aligned_init_
from lightning_nnlab.functional.alignment import Alignment, layer_alignment, misalignment
from lightning_nnlab.functional.decay import step_decay
from lightning_nnlab.functional.drift import Drift, batch_norm_drift
from lightning_nnlab.functional.gradients import gradient_norms
from lightning_nnlab.functional.label_noise import corrupt_labels
from lightning_nnlab.functional.label_scores import LabelScores, score_labels
from lightning_nnlab.functional.memorization import critical_sample_ratio, gini, loss_sensitivity
from lightning_nnlab.functional.patches import input_patches
from lightning_nnlab.functional.recalibrate import recalibrate_batch_norm
from lightning_nnlab.functional.sample_tracker import SampleDynamics, SampleTracker
from lightning_nnlab.functional.shrink_perturb import shrink_and_perturb_
from lightning_nnlab.functional.signal_propagation import SignalPoint, signal_profile
from lightning_nnlab.functional.spectrum import Spectrum, covariance_spectrum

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
