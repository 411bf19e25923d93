"""Screen ways to retrain cheaply, on validation data, in a plain loop. What wins becomes a callback.

    python -m benchmarks.retraining_leads CIFAR10_FOLDER "epochs=12 rounds=1" "epochs=4 shrink=0.6"

Each quoted recipe sets fields of `Recipe`. Compute is counted in epochs of the last round: a forward and
backward pass over a sample is 1, and a forward pass alone is 1/3.
"""

import copy
import math
import sys
from dataclasses import dataclass, replace
from functools import cache

import torch
import torch.nn.functional as F
import yaml
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from lightning_nnlab.data import ImageFolderData
from lightning_nnlab.data.images import augment
from lightning_nnlab.models.networks import reference_resnet

SIZE, BATCH = 20_000, 128


@dataclass(frozen=True)
class Recipe:
    epochs: float = 4  # in each round, with every extra pass paid out of them
    rounds: int = 10  # 1 is from scratch
    after: int = 7  # rounds that all recipes share, as plain warm starts with these defaults
    augment: bool = False
    optimizer: str = "sgd"
    lr: float = 0.2
    decay: float = 2e-3
    warmup: float = 0.3  # share of the round
    linear: bool = False  # fall along a line, not a cosine
    scale: float = 1.0  # of the initial weights
    smoothing: float = 0.0
    shrink: float = 1.0
    last_shrink: float | None = None  # shrink by depth: from `shrink` at the stem to this at the head
    only_weights: bool = False  # spare biases and BatchNorm
    norm: float = 0.0  # scale each weight tensor to this multiple of its initial norm
    adapt: float = 0.0  # shrink by (loss on old samples ÷ loss on new ones) to this power
    perturb: float = 0.0
    dash: float = 0.0  # the least that DASH keeps
    fire: bool = False
    l2_init: float = 0.0
    distil: float = 0.0  # weight of the teacher's term
    temperature: float = 2.0
    cached: bool = False  # ask the teacher once a round, not at each step
    new_weight: float = 1.0  # how much more often a new sample is drawn
    easy_weight: float = 1.0  # the same for the 40% of old samples that were easiest
    hard_weight: float = 1.0  # and for the hardest 10%
    average: float = 0.0  # span of the moving average of the weights, as a share of the round
    seed: int = 0


def load(folder):
    data = ImageFolderData(folder, image_size=32, train_size=SIZE)
    parts = [data.train_dataset(0), data.val_dataloader().dataset]
    return [(x.dataset.pixels(rows := torch.tensor(x.indices)), x.dataset.targets[rows]) for x in parts]


def logits(net, images):
    with torch.autocast("cpu"):
        return net((images.contiguous(memory_format=torch.channels_last) - 127.5) / 127.5).float()


@torch.no_grad()
def predict(net, images):
    net.eval()
    return torch.cat([logits(net, chunk) for chunk in images.split(250)])


def dash_(net, chunks, least):
    """Shin et al. 2024: keep what points along a moving average of the chunks' descent directions."""
    descent = [torch.zeros_like(p) for p in net.parameters()]
    for images, labels in chunks:
        grads = torch.autograd.grad(F.cross_entropy(logits(net, images), labels), list(net.parameters()))
        for mean, grad in zip(descent, grads, strict=True):
            mean.lerp_(-grad, 0.3)
    for layer in net.modules():
        for p in layer.parameters(recurse=False):
            mean = descent.pop(0)
            if not isinstance(layer, nn.BatchNorm2d):
                over = (2, 3) if p.ndim == 4 else (-1,)
                dot, a, b = (x.sum(over, keepdim=True) for x in (p.data * mean, p.data**2, mean**2))
                p.data.mul_((dot / (a * b).sqrt().clamp(min=1e-20)).clamp(min=least))


def fire_(weight):
    """Han et al. 2026: ten Newton-Schulz steps towards an orthogonal matrix, at each kernel position."""
    outputs, inputs = weight.shape[:2]
    x = weight.reshape(outputs, inputs, -1).permute(2, 0, 1)
    x = x / x.norm(dim=(1, 2), keepdim=True)
    for _ in range(10):
        x = 1.5 * x - 0.5 * x @ x.mT @ x
    weight.copy_((x * math.sqrt(outputs / inputs) / len(x)).permute(1, 2, 0).reshape(weight.shape))


@torch.no_grad()
def restart_(net, initial, r):
    fresh = list(reference_resnet(stride=4).parameters())
    for depth, (p, start, noise) in enumerate(zip(net.parameters(), initial, fresh, strict=True)):
        keep = r.shrink
        if r.last_shrink is not None:
            keep += (r.last_shrink - r.shrink) * depth / (len(fresh) - 1)
        if p.ndim > 1 and r.fire:
            fire_(p)
        if p.ndim > 1 and r.norm:
            keep = r.norm * start.norm() / p.norm()
        if p.ndim > 1 or not r.only_weights:
            p.mul_(keep).add_(noise, alpha=r.perturb)


def draw(weights, count):
    """`count` indices, an epoch at a time, each as near to its share as whole numbers allow."""
    edges = weights.double().cumsum(0) * len(weights) / weights.sum()
    epochs = []
    for _ in range(math.ceil(count / len(weights))):
        points = torch.arange(len(weights)) + torch.rand(())
        epochs.append(torch.searchsorted(edges, points.double())[torch.randperm(len(weights))])
    return torch.cat(epochs)[:count].clamp(max=len(weights) - 1)


def train_round(net, initial, images, labels, old, ease, r):
    size, budget = len(labels), r.epochs * len(labels)
    teacher = copy.deepcopy(net).eval() if old and r.distil else None
    if teacher and r.cached:
        answers, budget = predict(teacher, images), budget - size / 3
    elif teacher:
        budget *= 3 / 4
    if old and r.dash:
        chunk = size - old
        dash_(net.train(), zip(images.split(chunk), labels.split(chunk), strict=True), r.dash)
        budget -= size
    if old and r.adapt:
        fitted, unseen = (
            F.cross_entropy(predict(net, augment(images[rows], r.augment, 2 * r.augment)), labels[rows])
            for rows in (torch.randperm(old)[:512], slice(old, old + 512))
        )
        r, budget = replace(r, shrink=float((fitted / unseen).pow(r.adapt).clamp(0.3, 1))), budget - 1024 / 3
    if old:
        restart_(net, initial, r)

    weights, rank = torch.ones(size), ease[:old].argsort()
    weights[old:] = r.new_weight
    weights[rank[: old // 10]], weights[rank[old * 6 // 10 :]] = r.hard_weight, r.easy_weight
    batches = draw(weights, int(budget) // BATCH * BATCH).view(-1, BATCH)
    parameters, state = list(net.parameters()), [x for x in net.state_dict().values() if x.ndim]
    if r.optimizer == "sgd":
        optimizer = torch.optim.SGD(parameters, r.lr, 0.9, weight_decay=r.decay, nesterov=True, foreach=True)
    else:
        optimizer = torch.optim.AdamW(parameters, r.lr, weight_decay=r.decay, foreach=True)
    mean = [x.clone() for x in state]
    net.train()
    for step, rows in enumerate(batches):
        at = step / len(batches)
        rising = at < r.warmup
        height = at / r.warmup if rising else (1 - at) / (1 - r.warmup)
        height = height if r.linear else (1 - math.cos(math.pi * height)) / 2
        optimizer.param_groups[0]["lr"] = r.lr * (0.04 + 0.96 * height if rising else height)
        x = augment(images[rows], r.augment, 2 * r.augment)
        out = logits(net, x)
        loss = F.cross_entropy(out, labels[rows], label_smoothing=r.smoothing)
        if teacher:
            soft = ((answers[rows] if r.cached else predict(teacher, x)) / r.temperature).softmax(1)
            loss = loss.lerp(F.cross_entropy(out / r.temperature, soft) * r.temperature**2, r.distil)
        optimizer.zero_grad()
        loss.backward()
        with torch.no_grad():
            ease[rows] = ease[rows].lerp(out.softmax(1).gather(1, labels[rows, None])[:, 0], 0.3)
            if r.l2_init:
                for p, start in zip(parameters, initial, strict=True):
                    p.grad.add_(p - start, alpha=r.l2_init)
            optimizer.step()
            if r.average:
                get_ema_multi_avg_fn(1 - 1 / min(step + 1, r.average * len(batches)))(mean, state, None)
    if r.average:
        torch._foreach_copy_(state, mean)


@cache
def train(data, r, rounds):
    """The network after so many rounds, its initial weights, and how easy it finds each sample."""
    images, labels = (x[torch.randperm(SIZE, generator=torch.Generator().manual_seed(r.seed))] for x in data)
    chunk = SIZE // r.rounds
    if not rounds:
        torch.manual_seed(r.seed)
        net = reference_resnet(stride=4).to(memory_format=torch.channels_last)
        initial = [p.data.mul_(r.scale if p.ndim > 1 else 1).clone() for p in net.parameters()]
        return net, initial, torch.full((SIZE,), 0.5)
    before = r
    if rounds == r.after + 1 > 1:
        shared = ("epochs", "rounds", "augment", "seed")
        before = Recipe(after=0, **{key: getattr(r, key) for key in shared})
    net, initial, ease = copy.deepcopy(train(data, before, rounds - 1))
    torch.manual_seed(100 * r.seed + rounds)
    size = rounds * chunk
    train_round(net, initial, images[:size], labels[:size], size - chunk, ease, r)
    return net, initial, ease


def run(r, data, val):
    """Accuracy after the last round, on the validation images and on 5,000 training images."""
    net = train(data, r, r.rounds)[0]
    splits = val, [x[:5000] for x in data]
    return [100 * (predict(net, x).argmax(1) == y).float().mean().item() for x, y in splits]


def parse(text):
    return Recipe(**{key: yaml.safe_load(value) for key, value in (x.split("=") for x in text.split())})


if __name__ == "__main__":
    data = load(sys.argv[1])
    for text in sys.argv[2:]:
        print("{:.1f} (training {:.1f})".format(*run(parse(text), *data)), text, flush=True)
