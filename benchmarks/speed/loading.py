"""Loaders: what LabelNoise and sample ids cost them, and image folders against torchvision's."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from PIL import Image
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from benchmarks.speed.timing import Row, fit_ratio, lockstep, versus
from lightning_nnlab import LabelNoise
from lightning_nnlab.data import ImageFolderData
from lightning_nnlab.models import ImageClassifier

_AUGMENT = [transforms.RandomHorizontalFlip(), transforms.ToTensor()]


class Idle(pl.LightningModule):
    """Takes batches and does nothing, so a fit is as fast as its loader and Lightning's loop."""

    def __init__(self):
        super().__init__()
        self.weight, self.automatic_optimization = torch.nn.Parameter(torch.zeros(1)), False

    def training_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def fit(model, loader, *callbacks, epochs=1, **options):
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = pl.Trainer(
        max_epochs=epochs, devices=1, limit_val_batches=0, callbacks=list(callbacks), **quiet, **options
    )
    trainer.fit(model, loader)


def write_folder(root, count, size):
    """JPEG files of smooth noise, which compress about as photographs do."""
    generator = np.random.default_rng(0)
    for index in range(count):
        coarse = Image.fromarray(
            generator.integers(256, size=(size[1] // 4, size[0] // 4, 3), dtype=np.uint8)
        )
        (folder := Path(root, f"class{index % 4}")).mkdir(parents=True, exist_ok=True)
        coarse.resize(size, Image.Resampling.BICUBIC).save(folder / f"{index}.jpg", quality=90)
    return str(root)


def noise(root):
    data = TensorDataset(torch.randn(25_600, 3, 32, 32), torch.randint(4, (25_600,)))
    files = ImageFolder(write_folder(root, 2560, (32, 32)), transforms.Compose(_AUGMENT))
    loaders = {
        "image files": lambda: DataLoader(files, 128, shuffle=True),
        "tensors": lambda: DataLoader(data, 128, shuffle=True),
        "whole batches": lambda: DataLoader(
            data, None, sampler=BatchSampler(RandomSampler(data), 128, False)
        ),
    }
    for name, make in loaders.items():
        rounds = [
            lockstep(
                {
                    "bare": partial(fit, Idle(), make(), epochs=3),
                    "ours": partial(fit, Idle(), make(), LabelNoise(0.2, 4), epochs=3),
                },
                turn,
            )
            for turn in range(4)
        ][1:]
        ours, bare = (np.array([each[key] for each in rounds]) for key in ("ours", "bare"))
        note = f"{1e6 * np.median(ours - bare):.0f} µs more for a batch of {1e3 * np.median(bare):.2g} ms"
        yield Row(
            "`LabelNoise` and sample ids", name, "the loader alone", fit_ratio(ours, bare), 1 / 0.97, note
        )


def folders(root):
    for title, count, stored, size in (
        ("32×32 files", 2560, (32, 32), 32),
        ("500×375 files at 64×64", 512, (500, 375), 64),
    ):
        place = write_folder(Path(root, str(size)), count, stored)
        data = ImageFolderData(place, size, val_fraction=0, flip=True, shift=2)
        steps = [transforms.Resize(size), transforms.CenterCrop(size)] * (stored != (size, size))
        usual = ImageFolder(place, transforms.Compose([*steps, transforms.RandomCrop(size, 2), *_AUGMENT]))
        loaders = data.train_dataloader(), DataLoader(usual, 128, shuffle=True)
        model = ImageClassifier("reference_resnet", 4, data.image_shape, channels_last=True)
        jobs = {
            "`ImageFolderData`, loading": list,
            "`ImageClassifier`, training": partial(fit, model, precision="bf16-mixed"),
        }
        for what, job in jobs.items():
            ours, other = (partial(job, loader) for loader in loaders)
            yield versus(what, title, ours, "`ImageFolder`", other, None if job is list else 0.5, rounds=3)


def rows(*only):
    for part in (noise, folders):
        if part.__name__ in (only or [part.__name__]):
            with tempfile.TemporaryDirectory() as root:
                yield from part(root)
