"""The maths, on tensors and modules. Nothing here imports Lightning."""

from lightning_nnlab.functional.aligned_init import aligned_init_
from lightning_nnlab.functional.alignment import Alignment, layer_alignment, misalignment
from lightning_nnlab.functional.decay import step_decay
from lightning_nnlab.functional.drift import Drift, batch_norm_drift
from lightning_nnlab.functional.label_noise import corrupt_labels
from lightning_nnlab.functional.patches import input_patches
from lightning_nnlab.functional.recalibrate import recalibrate_batch_norm
from lightning_nnlab.functional.shrink_perturb import shrink_and_perturb_
from lightning_nnlab.functional.spectrum import Spectrum, covariance_spectrum

__all__ = [
    "Alignment",
    "Drift",
    "Spectrum",
    "aligned_init_",
    "batch_norm_drift",
    "corrupt_labels",
    "covariance_spectrum",
    "input_patches",
    "layer_alignment",
    "misalignment",
    "recalibrate_batch_norm",
    "shrink_and_perturb_",
    "step_decay",
]
