"""A nightly job: yesterday's checkpoint plus today's data. Three nights of handwritten digits stand in for yours."""

import tempfile
from pathlib import Path

import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_nnlab import Retrain

FIRST_EPOCHS, NIGHTLY_EPOCHS = 12, 4


class Classifier(pl.LightningModule):
    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps = steps
        self.net = nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        # The schedule spans tonight's steps alone. Retrain starts it again from here.
        optimizer = torch.optim.AdamW(self.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=self.steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def tonight(train: Subset, validation: Subset, checkpoint: Path) -> None:
    """Call it only when `train` has grown. Yesterday's samples must keep their positions, or their file paths."""
    yesterday = checkpoint if checkpoint.exists() else None
    done = torch.load(checkpoint, weights_only=True)["epoch"] if yesterday else 0
    epochs = NIGHTLY_EPOCHS if yesterday else FIRST_EPOCHS
    loader, retrain = DataLoader(train, 50, shuffle=True), Retrain()

    trainer = pl.Trainer(max_epochs=done + epochs, callbacks=[retrain], enable_checkpointing=False)
    trainer.fit(Classifier(epochs * len(loader)), loader, DataLoader(validation, 500), ckpt_path=yesterday)

    # A job that fails before the last line leaves yesterday's checkpoint as it was.
    trainer.save_checkpoint(draft := checkpoint.with_suffix(".new"))
    draft.replace(checkpoint)
    accuracy, kept = trainer.callback_metrics["val_accuracy"], [round(x, 2) for x in retrain.shrinks]
    print(
        f"{len(train)} samples, {epochs} epochs: {accuracy:.1%}. Share of the weights kept each night: {kept}"
    )


if __name__ == "__main__":
    pl.seed_everything(0)
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
    with tempfile.TemporaryDirectory() as folder:
        for size in (800, 1000, 1200):
            tonight(
                Subset(digits, range(size)), Subset(digits, range(1200, 1797)), Path(folder, "model.ckpt")
            )
