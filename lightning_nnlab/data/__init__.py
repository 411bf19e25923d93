"""LightningDataModules for the example models."""

from lightning_nnlab._lightning.data.split import stable_split
from lightning_nnlab.data.episodes import EpisodeData
from lightning_nnlab.data.folder import ImageFolderData
from lightning_nnlab.data.image_data import ImageData
from lightning_nnlab.data.point_clouds import PointCloudData
from lightning_nnlab.data.regression import MaunaLoaData, PeriodicData, SolitonData
from lightning_nnlab.data.standard import DigitsData, TorchvisionData

__all__ = [
    "DigitsData",
    "EpisodeData",
    "ImageData",
    "ImageFolderData",
    "MaunaLoaData",
    "PeriodicData",
    "PointCloudData",
    "SolitonData",
    "TorchvisionData",
    "stable_split",
]
