"""Example LightningModules and their networks."""

from lightning_nnlab.models.classifier import ImageClassifier

__all__ = ["ImageClassifier"]
