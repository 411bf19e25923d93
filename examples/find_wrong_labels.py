"""Find the wrong labels in a dataset with one ordinary fit: `python examples/find_wrong_labels.py`.

A tenth of the digits get a wrong label here, and the network trains until it has memorised them.
"""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_nnlab import MemorizationMonitor
from lightning_nnlab.functional import corrupt_labels


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Flatten(), nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))

    def training_step(self, batch):
        images, labels = batch
        return F.cross_entropy(self.net(images), labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def main():
    pl.seed_everything(0)
    digits = load_digits()
    images, true = (
        torch.tensor(digits.images, dtype=torch.float32)[:, None] / 8 - 1,
        torch.tensor(digits.target),
    )
    loader = DataLoader(TensorDataset(images, corrupt_labels(true, 0.1)), batch_size=128, shuffle=True)

    monitor = MemorizationMonitor()
    trainer = pl.Trainer(max_epochs=60, callbacks=[monitor], devices=1, log_every_n_steps=10)
    trainer.fit(Classifier(), loader)

    issues = monitor.label_issues()
    for index, given, suggested in zip(issues.index[:5], issues.given[:5], issues.suggested[:5], strict=True):
        print(f"Sample {index} is labelled {given}, looks like {suggested} and really is {true[index]}")
    wrong = issues.given != true[issues.index]
    print(
        f"{issues.flagged.sum()} flagged, of which {(issues.flagged & wrong).sum()} are among the {wrong.sum()} wrong"
    )
    print(
        f"The table is {trainer.log_dir}/label_issues.csv. For the pictures: tensorboard --logdir {trainer.log_dir}"
    )


if __name__ == "__main__":
    main()
