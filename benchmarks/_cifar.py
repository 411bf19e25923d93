"""Part of CIFAR-10 as tensors, and the reference network in a LightningModule."""

import logging
import statistics
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler, TensorDataset

from lightning_nnlab.models.networks import reference_resnet

logging.disable(logging.INFO)
warnings.filterwarnings("ignore", module="pytorch_lightning")


def read(folder: Path, count: int) -> TensorDataset:
    """`count` images from a folder with one subfolder for each class, shuffled and standardised."""
    classes = sorted(folder.iterdir())
    files = [(x, label) for label, kind in enumerate(classes) for x in sorted(kind.iterdir())]
    order = torch.randperm(len(files), generator=torch.Generator().manual_seed(0))[:count]
    pixels = np.stack([Image.open(files[at][0]).convert("RGB") for at in order])
    images = (torch.tensor(pixels).permute(0, 3, 1, 2) / 255 - 0.47) / 0.25
    return TensorDataset(images, torch.tensor([files[at][1] for at in order]))


def loader(data, batch_size=128, shuffle=True):
    sampler = (RandomSampler if shuffle else SequentialSampler)(data)
    return DataLoader(data, None, sampler=BatchSampler(sampler, batch_size, False))


class Classifier(pl.LightningModule):
    def __init__(self, net=None, lr=1e-3, sgd=False):
        super().__init__()
        self.net = (net or reference_resnet()).to(memory_format=torch.channels_last)
        self.lr, self.sgd = lr, sgd

    def forward(self, images):
        return self.net(images.contiguous(memory_format=torch.channels_last))

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        if self.sgd:
            return torch.optim.SGD(self.parameters(), self.lr, momentum=0.9)
        return torch.optim.Adam(self.parameters(), self.lr)


def fit(model, data, *callbacks, **options):
    with tempfile.TemporaryDirectory() as folder:
        quiet = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        options = {"accelerator": "cpu", "precision": "bf16-mixed", "default_root_dir": folder} | options
        pl.Trainer(callbacks=list(callbacks), **quiet, **options).fit(model, data)
    return model


@torch.no_grad()
def accuracy(model, data, bf16=True) -> float:
    """In eval mode, in percent."""
    model.eval()
    with torch.autocast("cpu", enabled=bf16):
        right = sum(int((model(x).argmax(1) == y).sum()) for x, y in loader(data, 250, shuffle=False))
    model.train()
    return 100 * right / len(data)


def spread(values, digits=1):
    """The mean ± the standard deviation."""
    deviation = f" ± {statistics.stdev(values):.{digits}f}" if values[1:] else ""
    return f"{statistics.mean(values):.{digits}f}{deviation}"
