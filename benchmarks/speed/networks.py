"""The networks and data that the callbacks and functions are timed on."""

from collections.abc import Callable
from typing import NamedTuple

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset

from lightning_nnlab.data.images import TensorImages, collate
from lightning_nnlab.models.networks import mlp, reference_resnet
from lightning_nnlab.nn import ResidualNetwork


def resnet50():
    from torchvision import models

    return models.resnet50(num_classes=10)


class Transformer(nn.Module):
    """Two layers of BERT-base's shape, 768 and 3,072 wide, on 16 patches."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Conv2d(3, 768, 8, 8), nn.Linear(768, 10)
        layer = nn.TransformerEncoderLayer(768, 12, 3072, 0.0, "gelu", batch_first=True, norm_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, images):
        return self.head(self.encoder(self.embed(images).flatten(2).mT).mean(1))


def deep(layers=1000):
    return ResidualNetwork(64, 10, layers // 2, 32, "batch_norm")


class Workload(NamedTuple):
    title: str
    build: Callable[[], nn.Module]
    shape: tuple[int, int, int]
    batch: int
    steps: int
    mixed: bool

    def images(self, steps):
        count = self.batch * steps
        return TensorImages(
            torch.randint(256, (count, *self.shape), dtype=torch.uint8), torch.randint(10, (count,))
        )


WORKLOADS = {
    "tiny": Workload("tiny MLP", lambda: mlp(64, 10, [64, 64], batch_norm=True), (1, 8, 8), 32, 1000, False),
    "reference": Workload("reference", reference_resnet, (3, 32, 32), 128, 1000, True),
    "resnet50": Workload("ResNet-50", resnet50, (3, 64, 64), 16, 1000, True),
    "transformer": Workload("transformer", Transformer, (3, 32, 32), 32, 1000, True),
    "deep": Workload("1,000 layers", deep, (1, 8, 8), 128, 1000, False),
}


class Classifier(pl.LightningModule):
    def __init__(self, network):
        super().__init__()
        self.network = network.to(memory_format=torch.channels_last)

    def forward(self, images):
        return self.network(images.contiguous(memory_format=torch.channels_last))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 1e-4, fused=True)


class Arriving(pl.LightningDataModule):
    """Two epochs, with half as much data again in the second, so that every callback has work to do."""

    num_classes = 10

    def __init__(self, images, batch):
        super().__init__()
        self.images, self.batch = images, batch

    def train_dataloader(self):
        size = len(self.images) * (2 + self.trainer.current_epoch) // 3
        return DataLoader(Subset(self.images, range(size)), self.batch, shuffle=True, collate_fn=collate)
