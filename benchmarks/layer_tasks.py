"""What the layers achieve on the example tasks: python -m benchmarks.layer_tasks TASK

Every contender gets a grid of the same size, run on one seed and judged on validation data. Its best
setting is then run on new seeds and scored on the test data. The loops are plain, to keep the grids cheap.
"""

import argparse
import math
import statistics
from functools import partial

import pytorch_lightning as pl
import torch
from torch import nn

from lightning_nnlab import nn as layers
from lightning_nnlab.data.episodes import EpisodeData, _digits
from lightning_nnlab.data.point_clouds import PointCloudData
from lightning_nnlab.data.regression import MaunaLoaData, PeriodicData, SolitonData
from lightning_nnlab.models.meta_learner import MetaLearner
from lightning_nnlab.models.regressor import Regressor
from lightning_nnlab.models.rotation import RotationRegressor
from lightning_nnlab.nn.residual_network import SCHEMES
from lightning_nnlab.optim import LearnedOptimizer

TUNING_SEED = 100


def spread(values):
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def tune(name, run, grid, seeds):
    """`run(seed, **setting)` gives a validation and a test score, of which lower is better."""
    scores = [run(TUNING_SEED, **setting)[0] for setting in grid]
    best = grid[min(range(len(grid)), key=lambda i: scores[i] if math.isfinite(scores[i]) else math.inf)]
    val, test = zip(*(run(seed, **best) for seed in range(seeds)), strict=True)
    print(f"| {name} | {best} | {spread(val)} | {spread(test)} |", flush=True)


def descend(optimizer, loss, tensors, batch_size, steps):
    """Minibatch training under a cosine schedule, which stops if the loss is not finite."""
    peak, batches = optimizer.defaults["lr"], []
    for step in range(steps):
        batches = batches or list(torch.randperm(len(tensors[0])).split(batch_size))
        rows = batches.pop()
        for group in optimizer.param_groups:
            group["lr"] = peak * (1 + math.cos(math.pi * step / steps)) / 2
        optimizer.zero_grad()
        value = loss([tensor[rows] for tensor in tensors])
        if not value.isfinite():
            return
        value.backward()
        optimizer.step()


def fit(build, data, steps, score, seed, **setting):
    torch.manual_seed(seed)
    model = build(**setting)
    optimizer = torch.optim.Adam(model.parameters(), model.lr, fused=True)
    descend(optimizer, partial(model.batch_loss, stage="train"), data.splits["train"], data.batch_size, steps)
    with torch.no_grad():
        return [score(model.eval(), data.splits[split]) for split in ("val", "test")]


def squared_error(model, batch):
    return model.batch_loss(batch, "test").item()


def periodic(data, score=squared_error):
    rates = (0.01, 0.03, 0.1)
    grids = {
        "snake": [{"lr": lr, "activation_options": {"a": a}} for lr in rates for a in (10, 20)],
        "sine": [{"lr": lr / 10, "activation_options": {"omega": w}} for lr in rates for w in (30, 80)],
        **{
            name: [{"lr": lr, "depth": depth} for lr in rates for depth in (1, 2)]
            for name in ("relu", "tanh")
        },
    }
    for name, grid in grids.items():
        tune(name, partial(fit, partial(Regressor, activation=name, depth=1), data, 2000, score), grid, 5)


def seasonal():
    data = MaunaLoaData()
    periodic(data, lambda model, batch: math.sqrt(squared_error(model, batch)) * data.scale)


def smooth():
    for name in ("rational", "sine", "tanh", "swish", "relu"):
        build = partial(Regressor, 2, width=50, depth=4, activation=name)
        rates = (1e-4, 3e-4, 1e-3) if name == "sine" else (3e-3, 1e-2, 3e-2)  # SIREN's ω multiplies its rate
        tune(name, partial(fit, build, SolitonData(), 2000, squared_error), [{"lr": lr} for lr in rates], 3)


def rotation():
    def degrees(model, batch):
        return layers.geodesic_angle(model(*batch[:2]), batch[2], degrees=True).mean().item()

    data = PointCloudData()
    for name in ("svd", "svd_inference", "6d", "quaternion", "axis_angle", "euler"):
        tune(
            name,
            partial(fit, partial(RotationRegressor, name), data, 512, degrees),
            [{"lr": 3e-3}, {"lr": 1e-2}],
            3,
        )


def residual():
    def run(scheme, seed, lr):
        torch.manual_seed(seed)
        net = layers.ResidualNetwork(64, 10, depth=100, width=32, scheme=scheme, branch_layers=1)
        optimizer = torch.optim.SGD(layers.parameter_groups(net, 5e-4), lr, momentum=0.9, foreach=True)
        descend(optimizer, lambda b: nn.functional.cross_entropy(net(b[0]), b[1]), _digits("train"), 64, 150)
        with torch.no_grad():
            splits = map(_digits, ("val", "test"))
            return [100 * (net.eval()(x).argmax(1) != y).float().mean().item() for x, y in splits]

    for scheme in SCHEMES:
        tune(scheme, partial(run, scheme), [{"lr": lr} for lr in (0.003, 0.01, 0.03, 0.1)], 3)


def scale():
    """The second moment after 50 Snake layers of width 512, and the gradient's gain through them."""
    for a in (0.5, 5.0):
        for correction in ("none", "variance", "second_moment", "stable"):
            moments, gains = [], []
            for seed in range(5):
                torch.manual_seed(seed)
                y = x = torch.randn(32, 512, requires_grad=True)
                for _ in range(50):
                    linear = nn.Linear(512, 512).requires_grad_(False)
                    layers.snake_init_(linear, a, correction)
                    y = linear(layers.Snake(a=a)(y))
                moments.append(y.square().mean(1).median().item())
                gains.append(
                    torch.autograd.grad(y, x, torch.randn_like(y))[0].square().mean(1).median().item()
                )
            print(f"| {a} | {correction} | {spread(moments)} | {spread(gains)} |", flush=True)


def optimizer():
    """Three meta-trainings as in configs/learned_optimizer.yaml, against tuned Adam and SGD."""
    data, trained = EpisodeData(), []
    for seed in range(3):
        pl.seed_everything(seed, verbose=False)
        trained.append(MetaLearner())
        pl.Trainer(max_epochs=2, barebones=True, limit_val_batches=0, devices=1).fit(trained[-1], data)
    for activation, steps in (("sigmoid", 100), ("relu", 100), ("sigmoid", 400)):
        judge, episodes = MetaLearner(activation=activation), EpisodeData(steps=steps, eval_episodes=3).splits

        def losses(make, split, judge=judge, episodes=episodes):
            runs = [judge.run_episode(episode, make, seed) for seed, episode in enumerate(episodes[split])]
            curve = torch.tensor(runs).mean(0)
            return curve.mean().item(), curve[-10:].mean().item()

        results = [losses(partial(LearnedOptimizer, network=each.network), "test") for each in trained]
        print(
            f"| {activation}, {steps} | learned |", " | ".join(map(spread, zip(*results, strict=True))), "|"
        )
        sgd = partial(torch.optim.SGD, momentum=0.9)
        for name, kind, rates in (
            ("Adam", torch.optim.Adam, (0.02, 0.05, 0.1, 0.2)),
            ("SGD", sgd, (0.2, 0.5, 1, 2, 4)),
        ):
            lr = min(rates, key=lambda lr, kind=kind: losses(partial(kind, lr=lr), "val")[0])
            mean, final = losses(partial(kind, lr=lr), "test")
            print(f"| {activation}, {steps} | {name}, lr {lr} | {mean:.3g} | {final:.3g} |", flush=True)


if __name__ == "__main__":
    tasks = {"periodic": lambda: periodic(PeriodicData())}
    tasks |= {task.__name__: task for task in (seasonal, smooth, rotation, residual, scale, optimizer)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=tasks)
    for task in parser.parse_args().tasks:
        print(f"\n{task}")
        tasks[task]()
