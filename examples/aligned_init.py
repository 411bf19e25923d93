"""Filters that start out aligned with the data: AlignmentMonitor shows it on the very first step.

python examples/aligned_init.py
"""

import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_nnlab import AlignedInit, AlignmentMonitor


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(1, 256, 3), nn.ReLU(), nn.Flatten(), nn.Linear(256 * 36, 10))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-3)


if __name__ == "__main__":
    data = load_digits()
    images = torch.tensor(data.images / 16, dtype=torch.float32)[:, None]
    loader = DataLoader(TensorDataset(images, torch.tensor(data.target)), 128, shuffle=True)
    for name, callbacks in {"usual": [], "aligned": [AlignedInit("Conv2d")]}.items():
        pl.seed_everything(0)
        trainer = pl.Trainer(max_steps=1, callbacks=[*callbacks, AlignmentMonitor()])
        trainer.fit(Classifier(), loader)
        print(f"{name}: misalignment ratio {trainer.callback_metrics['alignment/misalignment_ratio']:.2f}")
