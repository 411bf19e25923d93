"""What stale BatchNorm statistics cost an averaged model, and the one line that mends them.

python examples/recalibrate_batch_norm.py
"""

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EMAWeightAveraging
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_nnlab import RecalibrateBatchNorm


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        norm = nn.BatchNorm1d(128, momentum=0.01)
        self.layers = nn.Sequential(nn.Linear(64, 128), norm, nn.ReLU(), nn.Linear(128, 10))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("accuracy", (self.layers(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-2)


if __name__ == "__main__":
    pl.seed_everything(0)
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
    train, validation = TensorDataset(*digits[:1280]), TensorDataset(*digits[1280:])
    callbacks = [EMAWeightAveraging(decay=0.9), RecalibrateBatchNorm(compare="accuracy")]
    trainer = pl.Trainer(max_epochs=3, callbacks=callbacks)
    trainer.fit(Classifier(), DataLoader(train, 64, shuffle=True), DataLoader(validation, 128))
