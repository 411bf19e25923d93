"""Two networks that train badly and one that does not, and what SignalMonitor says about each.

python examples/watch_signal.py && tensorboard --logdir lightning_logs
"""

import pytorch_lightning as pl
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_nnlab import SignalMonitor
from lightning_nnlab.models.networks import mlp
from lightning_nnlab.nn import ResidualNetwork


class Classifier(pl.LightningModule):
    def __init__(self, net, lr):
        super().__init__()
        self.net, self.lr = net, lr

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


if __name__ == "__main__":
    torch.manual_seed(0)
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels))
    runs = {
        "A learning rate that is far too high": Classifier(mlp(64, 10, [64, 64, 64]), 0.1),
        "30 residual blocks without normalisation": Classifier(
            ResidualNetwork(64, 10, 30, scheme="none"), 1e-4
        ),
        "The same with SkipInit": Classifier(ResidualNetwork(64, 10, 30, scheme="skipinit"), 1e-3),
    }
    for title, model in runs.items():
        print(f"\n{title}")
        trainer = pl.Trainer(
            max_epochs=2,
            callbacks=[SignalMonitor(every_n_train_steps=10)],
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        trainer.fit(model, DataLoader(digits, 128, shuffle=True))
