"""Example LightningModules and their networks."""

from lightning_nnlab.models.classifier import ImageClassifier
from lightning_nnlab.models.meta_learner import MetaLearner
from lightning_nnlab.models.regressor import Regressor
from lightning_nnlab.models.rotation import RotationRegressor

__all__ = ["ImageClassifier", "MetaLearner", "Regressor", "RotationRegressor"]
