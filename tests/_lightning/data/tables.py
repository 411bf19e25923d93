"""One table of samples, served in each of the ways that people hold their data, and a nightly fit on it."""

import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset
from torchvision.datasets import ImageFolder

from lightning_nnlab import MemorizationMonitor, ShrinkAndPerturb
from tests import kit

_DRAW = torch.Generator().manual_seed(0)
X = torch.randint(256, (2000, 8), generator=_DRAW) / 255
Y = torch.randint(3, (2000,), generator=_DRAW).tolist()
CLASSES = ["ant", "bee", "cat"]


class Row(NamedTuple):
    number: int
    label: int
    name: str


def rows(numbers):
    return [Row(number, Y[number], f"{number}.png") for number in numbers]


def columns(table):
    return X[[x.number for x in table]], torch.tensor([x.label for x in table])


def jittered(x, noise):
    """The model ignores the last input."""
    return torch.cat([x[:-1], torch.as_tensor([noise], dtype=x.dtype)])


class Arrays(Dataset):
    def __init__(self, table):
        self.x, self.labels = (column.numpy() for column in columns(table))
        self.draw = np.random.default_rng()

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return jittered(torch.from_numpy(self.x[index]), self.draw.random()), int(self.labels[index])


def hidden(table, item=lambda row: (X[row.number], row.label), size=None):
    """A dataset that shows nothing but its samples, as one over a database does."""
    methods = {
        "__len__": lambda _: size or len(table),
        "__getitem__": lambda _, at: item(table[at % len(table)]),
    }
    return type("Hidden", (Dataset,), methods)()


class Augmented(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        x, y = self.inner[index]
        return jittered(x, float(torch.rand(()))), y


def folder(table, root="photos", classes=CLASSES):
    shutil.rmtree(root, ignore_errors=True)
    for row in table:
        (place := Path(root, classes[row.label])).mkdir(parents=True, exist_ok=True)
        Image.fromarray((X[row.number] * 255).round().byte().view(2, 4).numpy()).save(place / row.name)
    return ImageFolder(root, loader=lambda path: torch.tensor(np.array(Image.open(path))).flatten() / 255)


def nested(table):
    first, second = TensorDataset(*columns(table[::2])), TensorDataset(*columns(table[1::2]))
    return Subset(ConcatDataset([Subset(first, range(len(first))), second]), list(range(len(table)))[::-1])


def with_ids(table):
    draw = np.random.default_rng()
    return hidden(table, lambda row: (jittered(X[row.number], draw.random()), row.label, f"id{row.number}"))


KINDS = {
    "tensors": lambda table: TensorDataset(*columns(table)),
    "numbered": lambda table: TensorDataset(*columns(table), torch.arange(len(table))),
    "list": lambda table: [(X[row.number], row.label) for row in table],
    "nested": nested,
    "arrays with their own generator": Arrays,
    "wrapped": lambda table: Augmented(Subset(TensorDataset(*columns(table)), range(len(table)))),
    "hidden": hidden,
    "hidden and augmented": lambda table: hidden(
        table, lambda x: (jittered(X[x.number], np.random.rand()), x.label)
    ),
    "folder": folder,
    "ids": with_ids,
}


def frozen():
    layer = nn.Linear(8, 4)
    layer.weight.data[:, -1] = 0
    return layer


class Night:
    """One epoch of a model that does not learn, so that a sample's margin is its own in every visit."""

    def __init__(
        self, data, *others, validation=None, sample_id=None, target=1, path="night.ckpt", **options
    ):
        done = torch.load(path)["epoch"] if Path(path).exists() else 0
        self.monitor = MemorizationMonitor(extra_passes=False, target=target, sample_id=sample_id)
        self.shrink = ShrinkAndPerturb(1, 0)
        self.model, self.data = kit.Net(frozen, lambda x: torch.optim.SGD(x.parameters(), 0.0)), data
        self.model.validation_step = lambda *_: None
        loaders = DataLoader(data, 64, shuffle=True), validation and DataLoader(validation, 64)
        options = {"max_epochs": done + 1, "ckpt_path": path if done else None, "logger": False} | options
        with kit.our_warnings() as self.said:
            self.trainer = kit.fit(
                self.monitor, self.shrink, *others, model=self.model, data=loaders, **options
            )
        self.trainer.save_checkpoint(path)
        self.change = [
            int(self.trainer.callback_metrics.get(f"data/{x}", 0)) for x in ("added", "removed", "relabelled")
        ]

    def visits(self):
        """By the sample's number. It fails if any sample's history holds a visit to another."""
        issues, history = self.monitor.label_issues(), self.monitor.dynamics()
        if issues.id is None:
            inputs = torch.stack([self.data[at][0] for at in issues.index.tolist()])
            numbers = torch.cdist(inputs[:, :-1], X[:, :-1]).argmin(1)
        else:
            numbers = torch.tensor([int(name[2:]) for name in issues.id])
        logits, given = self.model(X[numbers]).detach(), issues.given[:, None]
        margin = logits.gather(1, given)[:, 0] - logits.scatter(1, given, -torch.inf).amax(1)
        torch.testing.assert_close(history.margin, margin, atol=4e-3, rtol=0)
        return dict(zip(numbers.tolist(), history.visits.tolist(), strict=True))
