"""Real inputs with a label for each token, pixel or tag, or with a real number, and errors planted in them."""

import csv
import zlib
from collections import Counter
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.feature_extraction.text import TfidfVectorizer
from torch import nn

from benchmarks.label_rows import read_fashion
from lightning_nnlab.models.networks import mlp

WRONG = 0.1
"""The share of the samples that get an error."""
LENGTH, BUCKETS = 40, 8192


class Row(NamedTuple):
    task: str
    data: Callable
    """From the paths and a generator to the inputs, the true labels and the given ones."""
    network: Callable
    loss: Callable
    epochs: int
    lr: float = 3e-3
    batch_size: int = 32


def chosen(count, generator):
    return (torch.rand(count, generator=generator) < WRONG).nonzero()[:, 0]


@cache
def sentences(folder, name, file, column):
    """Each word as three hashes, of itself, its end and its shape, with its tag less any B- or I-."""
    text = (folder / name / file).read_text("latin-1")
    rows = [[line.split() for line in x.splitlines()][:LENGTH] for x in text.split("\n\n") if x.strip()][
        :5000
    ]
    kinds = Counter(word[column].split("-")[-1] for row in rows for word in row)
    kinds = {kind: at for at, (kind, _) in enumerate(kinds.most_common())}
    x, tags = torch.zeros(len(rows), LENGTH, 3, dtype=torch.int64), torch.full((len(rows), LENGTH), -100)
    for at, row in enumerate(rows):
        parts = [(w.lower(), f"-{w[-3:]}", f"{w.istitle()}{w.isupper()}{w.isalpha()}") for w, *_ in row]
        x[at, : len(row)] = torch.tensor(
            [[1 + zlib.crc32(y.encode()) % (BUCKETS - 1) for y in z] for z in parts]
        )
        tags[at, : len(row)] = torch.tensor([kinds[word[column].split("-")[-1]] for word in row])
    return x, tags


def tokens(name, file, column, paths, generator):
    """One token gets another tag. Each of the sentence's tags is as likely to be hit, and new ones go by frequency."""
    x, true = sentences(paths.corpora, name, file, column)
    given, sizes = true.clone(), true[true >= 0].bincount().float()
    for at in chosen(len(x), generator):
        tags = true[at][true[at] >= 0]
        token = torch.multinomial(1 / tags.bincount()[tags], 1, generator=generator)
        given[at, token] = torch.multinomial(sizes.index_fill(0, tags[token], 0), 1, generator=generator)
    return x, true, given


class Tagger(nn.Module):
    def __init__(self, x, labels):
        super().__init__()
        self.embed = nn.Embedding(BUCKETS, 24, padding_idx=0)
        self.embed.weight.data.mul_(0.1)
        self.context = nn.Sequential(nn.Dropout(0.3), nn.Conv1d(72, 96, 5, padding=2), nn.ReLU())
        self.head = nn.Linear(96, int(labels.max()) + 1)

    def forward(self, x):
        return self.head(self.context(self.embed(x).flatten(2).mT).mT)


@cache
def stories(folder):
    listed = (folder / "reuters/cats.txt").read_text().splitlines()
    rows = [line.split() for line in listed if line.startswith("training")]
    texts = [(folder / "reuters" / name).read_text("latin-1") for name, *_ in rows]
    x = TfidfVectorizer(max_features=2000, sublinear_tf=True, stop_words="english").fit_transform(texts)
    topics = [topic for topic, _ in Counter(topic for row in rows for topic in row[1:]).most_common()]
    return 10 * torch.tensor(x.toarray()).float(), torch.tensor(
        [[y in row for y in topics] for row in rows]
    ).float()


def with_tag_errors(x, true, generator):
    """One tag is dropped, or one is added, and common ones more often."""
    given = true.clone()
    for at in chosen(len(x), generator):
        drops = true[at].any() and torch.rand((), generator=generator) < 0.5
        tag = torch.multinomial(true[at] if drops else true.sum(0) * (1 - true[at]), 1, generator=generator)
        given[at, tag] = 1 - true[at, tag]
    return x, true, given


def topics(paths, generator):
    return with_tag_errors(*stories(paths.corpora), generator)


def scenes(paths, count, generator):
    """One to three Fashion-MNIST items on a smooth random ground, and a mask of tops, trousers, shoes and bags."""
    images, kinds = read_fashion(paths.fashion)
    kinds = torch.tensor([1, 2, 1, 1, 1, 3, 1, 3, 4, 3])[kinds]
    x = F.interpolate(0.4 * torch.rand(count, 1, 6, 6, generator=generator), 56, mode="bicubic")
    items = torch.zeros(count, 56, 56, dtype=torch.int64)
    which = torch.randint(len(images), (count, 4), generator=generator)
    for at in range(count):
        for item in range(1, 2 + at % 3):
            top, left = torch.randint(29, (2,), generator=generator).tolist()
            image, box = images[which[at, item]].view(28, 28) / 255, np.s_[top : top + 28, left : left + 28]
            x[at, 0][box], items[at][box] = (
                image.where(image > 0.1, x[at, 0][box]),
                items[at][box].where(image <= 0.1, item),
            )
    return 3 * x - 1, items, kinds[which].index_fill(1, torch.tensor(0), 0)


def masks(paths, generator):
    """The topmost item gets another class, or is left out, or its mask is shifted by a third of its size."""
    x, items, kinds = scenes(paths, 2000, generator)
    true = kinds.gather(1, items.flatten(1)).view_as(items)
    given = true.clone()
    for number, at in enumerate(chosen(len(x), generator)):
        region, kind = items[at] == items[at].max(), int(kinds[at, items[at].max()])
        given[at][region] = (
            0 if number % 3 else 1 + (kind + int(torch.randint(3, (), generator=generator))) % 4
        )
        if number % 3 == 2:
            given[at][region.roll((7, 7), (0, 1))] = kind
    return x, true, given


def wardrobes(paths, generator):
    """Which of the ten kinds of item are among two."""
    images, kinds = read_fashion(paths.fashion)
    which = torch.randint(len(images), (8000, 2), generator=generator)
    x = images[which].view(-1, 2, 784) / 90 - 0.8
    return with_tag_errors(x, F.one_hot(kinds[which], 10).amax(1).float(), generator)


class Pooled(nn.Module):
    def __init__(self, x, labels):
        super().__init__()
        self.item, self.head = nn.Sequential(nn.Linear(784, 128), nn.ReLU()), mlp(128, labels.shape[1], [128])

    def forward(self, x):
        return self.head(self.item(x).amax(1))


class Segmenter(nn.Module):
    def __init__(self, x, labels):
        super().__init__()

        def block(inputs, outputs, stride=1, dilation=1):
            conv = nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation, bias=False)
            return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())

        self.fine = block(1, 12, 2)
        self.coarse = nn.Sequential(block(12, 24, 2), block(24, 48, 2), block(48, 48), nn.Conv2d(48, 12, 1))
        self.head = nn.Sequential(block(12, 12), nn.Conv2d(12, 5, 1), nn.Upsample(56, mode="bilinear"))
        self.to(memory_format=torch.channels_last)

    def forward(self, x):
        return self.head((x := self.fine(x)) + F.interpolate(self.coarse(x), 28, mode="bilinear"))


def with_value_errors(x, true, generator):
    """A sample gets another one's value."""
    given, rows = true.clone(), chosen(len(x), generator)[::2]
    given[rows] = true[torch.randint(len(x), (len(rows),), generator=generator)]
    return x, true, given


def diamonds(transform, paths, generator):
    with paths.diamonds.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))[::6]
    price = transform(torch.tensor([float(row.pop("price")) for row in rows]))
    columns = []
    for name in rows[0]:
        if name in ("cut", "color", "clarity"):
            columns.append(
                F.one_hot(torch.tensor(np.unique([x[name] for x in rows], return_inverse=True)[1]))
            )
        else:
            values = torch.tensor([[float(x[name])] for x in rows])
            columns.append(((values - values.mean()) / values.std()).clamp(-5, 5))
    return with_value_errors(torch.cat(columns, 1), (price - price.mean()) / price.std(), generator)


def uneven_noise(paths, generator):
    """The noise is eight times as large where two inputs, that the value does not depend on, are both high."""
    x = torch.randn(4000, 8, generator=generator)
    spread = torch.where((x[:, 6] > 0) & (x[:, 7] > 0.3), 0.8, 0.1)
    true = (
        x[:, 0]
        + torch.sin(2 * x[:, 1])
        + 0.5 * x[:, 2] * x[:, 3]
        + spread * torch.randn(4000, generator=generator)
    )
    return with_value_errors(x, true, generator)


def token_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def perceptron(x, labels, hidden=(128, 128)):
    return mlp(x.shape[1], labels[0].numel(), list(hidden))


def value_loss(output, values):
    return F.mse_loss(output[:, 0], values)


TAG_LOSS = F.binary_cross_entropy_with_logits
ROWS = {
    "entities": Row("tokens", partial(tokens, "conll2002", "esp.train", 2), Tagger, token_loss, 8),
    "phrases": Row("tokens", partial(tokens, "conll2000", "train.txt", 2), Tagger, token_loss, 8),
    "masks": Row("pixels", masks, Segmenter, F.cross_entropy, 12, 0.01),
    "topics": Row("tags", topics, partial(perceptron, hidden=[128]), TAG_LOSS, 12),
    "wardrobes": Row("tags", wardrobes, Pooled, TAG_LOSS, 20),
    "log_price": Row("regression", partial(diamonds, torch.log), perceptron, value_loss, 20, batch_size=64),
    "price": Row("regression", partial(diamonds, torch.clone), perceptron, value_loss, 20, batch_size=64),
    "uneven_noise": Row("regression", uneven_noise, perceptron, value_loss, 30, batch_size=64),
}


def train(row, x, labels, seed, observe=lambda ids, outputs: None, end_epoch=lambda: None, like=None):
    """The network after one cycle of AdamW. It is built for the labels `like`, if they are given."""
    torch.manual_seed(seed)
    net, batches = row.network(x, labels if like is None else like), -(-len(x) // row.batch_size)
    optimizer = torch.optim.AdamW(net.parameters(), row.lr, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, row.lr, total_steps=row.epochs * batches)
    for _ in range(row.epochs):
        for ids in torch.randperm(len(x)).tensor_split(batches):
            optimizer.zero_grad()
            row.loss(outputs := net(x[ids]), labels[ids]).backward()
            optimizer.step()
            schedule.step()
            observe(ids, outputs.detach())
        end_epoch()
    return net.eval()
