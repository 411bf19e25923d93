"""Five of the callbacks on a LightningModule that knows nothing about them.

python examples/add_to_your_trainer.py && tensorboard --logdir lightning_logs
"""

import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_nnlab import AlignmentMonitor, BatchNormMonitor, LabelNoise, ShrinkAndPerturb, StepDecay

images, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("accuracy", (self.layers(batch[0]).argmax(1) == batch[1]).float().mean(), prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)

    def train_dataloader(self):
        arrived = 640 if self.current_epoch < 8 else 1280
        return DataLoader(Subset(digits, range(arrived)), 64, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Subset(digits, range(1280, len(digits))), 128)


if __name__ == "__main__":
    callbacks = [ShrinkAndPerturb(), StepDecay(6), LabelNoise(0.2), AlignmentMonitor(), BatchNormMonitor()]
    trainer = pl.Trainer(max_epochs=16, reload_dataloaders_every_n_epochs=1, callbacks=callbacks)
    trainer.fit(Classifier())
