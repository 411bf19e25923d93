"""A second round of data, as a plain warm start and then with ShrinkAndPerturb. The monitor tells them apart.

python examples/warm_start_damage.py && tensorboard --logdir lightning_logs
"""

import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_nnlab import LabelNoise, ShrinkAndPerturb, WarmStartMonitor

images, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 10))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)

    def train_dataloader(self):
        return DataLoader(Subset(digits, range(256 if self.current_epoch < 40 else 512)), 128, shuffle=True)


if __name__ == "__main__":
    for remedy in ([], [ShrinkAndPerturb()]):
        pl.seed_everything(0)
        callbacks = [WarmStartMonitor(every_n_train_steps=10), LabelNoise(0.2, num_classes=10), *remedy]
        pl.Trainer(max_epochs=60, reload_dataloaders_every_n_epochs=1, callbacks=callbacks).fit(Classifier())
