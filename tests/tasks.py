"""Small tasks with other kinds of label than one class. Each function gives a module, inputs and true labels."""

import torch
import torch.nn.functional as F
from torch import nn

from tests import kit


class Module(kit.Net):
    """`criterion(outputs, labels)` is its loss, in training and in validation."""

    def __init__(self, net, criterion, lr=0.02):
        super().__init__(net, lambda module: torch.optim.Adam(module.parameters(), lr))
        self.criterion = criterion

    def loss(self, batch):
        x, y = self.unpack(batch)
        return self.criterion(self(x), y)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch), batch_size=1)


def seeded():
    return torch.Generator().manual_seed(0)


def token_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def tokens(criterion=token_loss, classes=4, count=320):
    """A word's tag is its number modulo the classes. Sequences have 3 to 9 words, and word 0 is padding."""
    words = torch.randint(1, 40, (count, 9), generator=seeded())
    words[torch.arange(9) >= 3 + torch.arange(count)[:, None] % 7] = 0
    module = Module(lambda: nn.Sequential(nn.Embedding(40, 16), nn.Linear(16, classes)), criterion)
    return module, words, torch.where(words > 0, words % max(2, classes), -100)


def squares(count, size):
    """A square of class 1 or 2 on a ground of class 0, and each square's top, left, bottom and right pixel."""
    corners = torch.randint(size // 2, (count, 2), generator=seeded())
    boxes, at = torch.cat([corners, corners + size // 2 - 1], 1), torch.arange(size)
    rows, columns = ((at >= boxes[:, [dim]]) & (at <= boxes[:, [dim + 2]]) for dim in range(2))
    return (rows[:, :, None] & columns[:, None]) * (1 + torch.arange(count) % 2)[:, None, None], boxes


def pixels(criterion=F.cross_entropy, classes=3, count=160, size=16, stride=1):
    masks = squares(count, size)[0]
    images = F.one_hot(masks).movedim(3, 1) + 0.2 * torch.randn(count, 3, size, size, generator=seeded())

    def net():
        return nn.Sequential(nn.Conv2d(3, 8, stride, stride), nn.ReLU(), nn.Conv2d(8, classes, 1))

    return Module(net, criterion, 0.03 / stride), images, masks


def tags(count=480):
    true = (torch.rand(count, 6, generator=seeded()) < 0.3).float()
    x = F.pad(2 * true - 1, (0, 4)) + 0.2 * torch.randn(count, 10, generator=seeded())
    return Module(lambda: nn.Linear(10, 6), F.binary_cross_entropy_with_logits, 0.1), x, true


def regression(criterion=F.smooth_l1_loss, columns=1, count=640):
    x = torch.randn(count, 6, generator=seeded())
    values = (
        x[:, :columns]
        + 0.5 * x[:, 3:4]
        + 0.05 * torch.randn(count, columns, generator=torch.Generator().manual_seed(1))
    )
    return Module(lambda: nn.Linear(6, columns), criterion, 0.03), x, values


def mixed_up(partners=lambda x: x.flip(0), share=None):
    """A classifier whose step mixes each sample with one of `partners`."""

    class MixedUp(Module):
        def training_step(self, batch, batch_idx):
            (x, y), weight = batch, share or float(torch.rand(()))
            other_x, other_y = partners((x, y)) if partners.__name__ == "both" else map(partners, (x, y))
            logits = self(weight * x + (1 - weight) * other_x)
            return weight * F.cross_entropy(logits, y) + (1 - weight) * F.cross_entropy(logits, other_y)

    return MixedUp(
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(36, kit.CLASSES)), F.cross_entropy
    ), *kit.blobs(320).tensors


ALL = {"tokens": tokens, "pixels": pixels, "tags": tags, "regression": regression, "mixed_up": mixed_up}
RATES = {"tokens": 0.02, "pixels": 0.05, "tags": 0.1, "regression": 0.1, "mixed_up": 0.1}
"""At which `LabelNoise` changes about a tenth of the samples."""
