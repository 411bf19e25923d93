"""LightningDataModules for the example models."""

from lightning_nnlab.data.folder import ImageFolderData
from lightning_nnlab.data.image_data import ImageData
from lightning_nnlab.data.standard import DigitsData, TorchvisionData

__all__ = ["DigitsData", "ImageData", "ImageFolderData", "TorchvisionData"]
