"""Base classes that both `pytorch_lightning` and `lightning.pytorch` accept as their own.

The two packages hold the same code but separate classes, and each Trainer and CLI checks
`isinstance` against its own. Inheriting from both serves whichever the user imports.
"""

from importlib.util import find_spec
from typing import TYPE_CHECKING

import pytorch_lightning as pl

if TYPE_CHECKING or find_spec("lightning") is None:
    from pytorch_lightning import Callback, LightningDataModule, LightningModule
else:
    import lightning.pytorch as unified

    class Callback(pl.Callback, unified.Callback):
        pass

    class LightningModule(pl.LightningModule, unified.LightningModule):
        pass

    class LightningDataModule(pl.LightningDataModule, unified.LightningDataModule):
        pass


__all__ = ["Callback", "LightningDataModule", "LightningModule"]
