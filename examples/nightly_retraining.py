"""One script for every night. A table of handwritten digits, whose rows come and go, stands in for your data."""

import tempfile
from pathlib import Path

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_nnlab import Retrain, stable_split


class Classifier(pl.LightningModule):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, classes))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        optimizer, steps = torch.optim.AdamW(self.parameters()), self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def tonight(images: torch.Tensor, names: list[str], folder: Path) -> Classifier:
    """The whole job. The first call trains for 12 epochs, and each later one for 2 if the data has changed."""
    classes = sorted(set(names))
    data = TensorDataset(images, torch.tensor([classes.index(name) for name in names]))
    data.classes = classes
    train, validation = stable_split(data, [0.8, 0.2])
    loaders = DataLoader(train, 32, shuffle=True, drop_last=True), DataLoader(validation, 256)

    model, last = Classifier(len(classes)), folder / "model.ckpt"
    saver = ModelCheckpoint(folder, last.stem, enable_version_counter=False)
    trainer = pl.Trainer(max_epochs=12, callbacks=[Retrain(epochs=2), saver], enable_progress_bar=False)
    trainer.fit(model, *loaders, ckpt_path=last if last.exists() else None)
    return model


if __name__ == "__main__":
    pl.seed_everything(0)
    pixels, digits = load_digits(return_X_y=True)
    with tempfile.TemporaryDirectory() as scratch:
        for rows in (slice(0, 1000), slice(0, 1300), slice(0, 1300), slice(200, 1797)):
            tonight(torch.tensor(pixels[rows] / 16).float(), list(map(str, digits[rows])), Path(scratch))
