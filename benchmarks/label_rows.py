"""The set-ups on which the verdict on labels is judged: their data, their recipes, and a record of their logits."""

import csv
import gzip
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn

from benchmarks.nights import MINILM, read_texts
from lightning_nnlab._methods.labels.extra_pass import is_due
from lightning_nnlab.data.images import augment
from lightning_nnlab.functional import corrupt_labels
from lightning_nnlab.models.networks import mlp, reference_resnet


class Recipe(NamedTuple):
    network: Callable[[torch.Tensor, int], nn.Module]
    """From the inputs and the number of classes."""
    lr: float
    batch_size: int = 128
    decay: float = 0.0
    sgd: bool = False
    one_cycle: bool = True


class Row(NamedTuple):
    data: Callable
    """From the paths and a seed to the inputs, the true labels and the given ones."""
    recipe: Recipe
    epochs: int
    balanced: bool = False
    """Whether classes are drawn equally often, as by `WeightedRandomSampler`."""
    has_control: bool = True
    """False where its clean run would be that of the row above."""
    mixes: bool = False
    """Whether each batch gets mixup, so that only the monitor's extra passes are scored."""
    held_out: bool = False
    """Whether the network trains on half of the rows, and only the other half is scored."""


class Photos(nn.Module):
    def __init__(self, net, size):
        super().__init__()
        self.net, self.size = net.to(memory_format=torch.channels_last), size

    def forward(self, x):
        x = (augment(x, True, 2) if self.training else x) / 64 - 1.9
        x = x if self.size == 32 else F.interpolate(x, self.size, mode="bilinear")
        return self.net(x.contiguous(memory_format=torch.channels_last))


class Texts(nn.Module):
    def __init__(self, inputs, classes):
        from transformers import AutoModelForSequenceClassification

        super().__init__()
        self.net = AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=classes)

    def forward(self, x):
        return self.net(input_ids=x, attention_mask=x != 0).logits


def resnet(stride):
    return Recipe(lambda x, k: Photos(reference_resnet(k, stride=stride), 32), 0.2, decay=5e-4, sgd=True)


def pretrained(size):
    def network(inputs, classes):
        import timm

        return Photos(timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=classes), size)

    return Recipe(network, 1e-3, 64, 0.05)


def transformer(inputs, classes):
    from torchvision.models import VisionTransformer

    return nn.Sequential(nn.Conv2d(1, 3, 1), VisionTransformer(8, 4, 2, 2, 32, 64, num_classes=classes))


def perceptron(hidden, lr=1e-3, batch_size=128):
    return Recipe(lambda x, k: mlp(x[0].numel(), k, hidden), lr, batch_size, one_cycle=False)


@cache
def _cifar(folder, table, count):
    with table.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))[:count]
    pixels = np.stack([Image.open(folder / row["path"]).convert("RGB") for row in rows])
    return torch.tensor(pixels).permute(0, 3, 1, 2).contiguous(), rows


def cifar(count, labels, paths, seed):
    images, rows = _cifar(paths.cifar, paths.labels, count)
    return images, *(torch.tensor([int(row[name]) for row in rows]) for name in ("clean", labels))


def news(count, planted, paths, seed):
    x, true, given = (column[:count] for column in read_texts(paths.news)[0])
    return x, true, corrupt_labels(true, planted, seed=seed) if planted else given


def agreed_news(paths, seed):
    """AG News's own labels have errors. These are the rows on which the annotators' vote confirms them."""
    x, true, given = read_texts(paths.news)[0]
    rows = (true == given).nonzero()[:4000, 0]
    return x[rows], true[rows], true[rows]


@cache
def read_fashion(folder):
    def read(name, header):
        return torch.tensor(np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8)[header:])

    images = read("train-images-idx3-ubyte.gz", 16).view(-1, 784)
    return images, read("train-labels-idx1-ubyte.gz", 8).long()


def fashion(count, paths, seed):
    images, true = (column[:count] for column in read_fashion(paths.fashion))
    return images / 90 - 0.8, true, corrupt_labels(true, 0.2, seed=seed)


def bags(paths, seed):
    """120 bags among 8,040 clothes, of which 40 are labelled as bags."""
    images, kinds = read_fashion(paths.fashion)
    order = torch.randperm(len(kinds), generator=torch.Generator().manual_seed(seed))
    clothes = torch.isin(kinds[order], torch.tensor([0, 1, 2, 3, 4, 6]))
    rows, at = torch.cat([order[kinds[order] == 8][:120], order[clothes][:8040]]), torch.arange(8160)
    return images[rows] / 90 - 0.8, (at < 120).long(), (at < 160).long()


def gaussians(ratio, distance, wrong, paths, seed):
    """Two classes in ten dimensions. The share `wrong` of the rare label is given to the common class."""
    x, at = torch.randn(4080, 10, generator=torch.Generator().manual_seed(seed)), torch.arange(4080)
    rare = len(x) / (1 + ratio)
    x[:, 0] += distance * (true := (at < rare * (1 - wrong)).long())
    return x, true, (at < rare).long()


def long_tail(paths, seed):
    """The largest class is 100 times the smallest. A fifth of the labels are drawn again, in the same proportions."""
    (images, true), generator = read_fashion(paths.fashion), torch.Generator().manual_seed(seed)
    rank = torch.randperm(10, generator=generator)[true]
    rows = torch.rand(len(true), generator=generator) < 0.25 * 100 ** (-rank / 9)
    images, true = images[rows], true[rows]
    is_redrawn = torch.rand(len(true), generator=generator) < 0.2
    other = true[torch.randperm(len(true), generator=generator)]
    return images / 90 - 0.8, true, other.where(is_redrawn, true)


def digits(paths, seed):
    data = load_digits()
    rows = torch.randperm(len(data.target), generator=torch.Generator().manual_seed(0))[:1280]
    true = torch.tensor(data.target)[rows]
    return torch.tensor(data.images).float()[rows, None] / 8 - 1, true, corrupt_labels(true, 0.1, seed=seed)


def three_digits(paths, seed):
    """1,000 classes: three digits side by side. A fifth of the labels have one digit wrong."""
    data, generator = load_digits(), torch.Generator().manual_seed(seed)
    rows = torch.randint(len(data.target), (20_000, 3), generator=generator)
    x, true = torch.tensor(data.data).float()[rows].flatten(1) / 8 - 1, torch.tensor(data.target)[rows]
    place = F.one_hot(torch.randint(3, (len(x),), generator=generator), 3)
    shift = torch.randint(1, 10, (len(x), 1), generator=generator) * (
        torch.rand(len(x), 1, generator=generator) < 0.2
    )
    return x, *((y * torch.tensor([100, 10, 1])).sum(1) for y in (true, (true + place * shift) % 10))


FASHION = perceptron([256, 256])
TEXT, SMALL = Recipe(Texts, 1e-4, 32, 0.01), perceptron([128], batch_size=64)
ROWS = {
    "reference": Row(partial(cifar, 20_000, "random1"), resnet(2), 12),
    "reference_aggregate": Row(partial(cifar, 10_000, "aggregate"), resnet(2), 12),
    "reference_worst": Row(partial(cifar, 10_000, "worst"), resnet(2), 12, has_control=False),
    "pretrained": Row(partial(cifar, 5000, "random1"), pretrained(64), 5),
    "pretrained_aggregate": Row(partial(cifar, 5000, "aggregate"), pretrained(64), 5, has_control=False),
    "pretrained_small": Row(partial(cifar, 1800, "random1"), pretrained(48), 6),
    "text": Row(partial(news, 4000, 0), TEXT, 4),
    "text_one_epoch": Row(partial(news, 640, 0.1), TEXT, 1),
    "text_agreed": Row(agreed_news, TEXT, 4),
    "fashion": Row(partial(fashion, 10_000), FASHION, 20),
    "fashion_long": Row(partial(fashion, 10_000), FASHION, 60),
    "fashion_one_epoch": Row(partial(fashion, 30_000), FASHION, 1),
    "fashion_mixup": Row(partial(fashion, 10_000), FASHION, 20, mixes=True),
    "fashion_validation": Row(partial(fashion, 20_000), FASHION, 20, held_out=True),
    "thousand_classes": Row(three_digits, perceptron([128], 3e-3), 12),
    "long_tail": Row(long_tail, perceptron([128]), 10),
    "bags": Row(bags, perceptron([128]), 8),
    "bags_balanced": Row(bags, perceptron([128]), 8, balanced=True),
    "rare_class": Row(partial(gaussians, 50, 6, 0.25), perceptron([128], 3e-3, 64), 8),
    "rare_class_mostly_wrong": Row(partial(gaussians, 10, 4, 0.8), SMALL, 8),
    "overlap_10": Row(partial(gaussians, 10, 1, 0), SMALL, 8),
    "overlap_50": Row(partial(gaussians, 50, 2, 0), SMALL, 8),
    "digits_transformer": Row(digits, Recipe(transformer, 2e-3, one_cycle=False), 12),
}


def train(row, x, labels, classes, seed):
    """The network, and the epoch, samples and logits of each step and of each of the monitor's extra passes."""
    torch.manual_seed(seed)
    recipe, steps, passed = row.recipe, [], 0
    net = recipe.network(x, classes).train()
    kind = partial(torch.optim.SGD, momentum=0.9, nesterov=True) if recipe.sgd else torch.optim.AdamW
    optimizer = kind(net.parameters(), recipe.lr, weight_decay=recipe.decay, fused=True)
    total = row.epochs * -(-len(x) // recipe.batch_size)
    schedule = recipe.one_cycle and torch.optim.lr_scheduler.OneCycleLR(
        optimizer, recipe.lr, total_steps=total, cycle_momentum=False
    )
    weights = 1 / labels.bincount()[labels]
    for epoch in range(row.epochs):
        order = torch.multinomial(weights, len(x), True) if row.balanced else torch.randperm(len(x))
        for ids in order.tensor_split(total // row.epochs):
            optimizer.zero_grad()
            share = float(torch.distributions.Beta(0.8, 0.8).sample()) if row.mixes else 1.0
            logits = net(share * x[ids] + (1 - share) * x[ids.flip(0)] if row.mixes else x[ids])
            F.cross_entropy(logits, labels[ids.flip(0)]).lerp(
                F.cross_entropy(logits, labels[ids]), share
            ).backward()
            optimizer.step()
            if schedule:
                schedule.step()
            steps += [] if row.mixes else [(epoch, ids.clone(), logits.detach())]
        is_last = epoch + 1 == row.epochs
        if row.epochs == 1 or (row.mixes and (is_last or is_due(epoch + 1, row.epochs, passed))):
            passed = epoch + 1
            steps.append((epoch + 0.5, torch.arange(len(x)), predict(net.eval(), x)))
            net.train()
    return net.eval(), steps


@torch.no_grad()
def predict(net, x):
    return torch.cat([net(part) for part in x.split(250)])
