"""Recomputing BatchNorm statistics: recalibrate_batch_norm against fvcore and torch's update_bn.

    python -m benchmarks.recalibrate correctness
    python -m benchmarks.recalibrate accuracy CIFAR10_FOLDER --seeds 0 1 2

The peer is `pip install fvcore`. It is given bare inputs and the right `num_iters`, except in the rows about those.
"""

import argparse
import copy
import warnings
from collections import defaultdict
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import torch
from torch import nn
from torch.optim.swa_utils import update_bn

from benchmarks import _cifar
from benchmarks.speed.peers import one_file
from lightning_nnlab.functional import recalibrate_batch_norm


@cache
def precise_bn():
    return one_file("fvcore", "nn/precise_bn.py")


def fvcore(model, batches):
    counted = {"num_iters": len(batches)} if isinstance(batches, (list, tuple)) else {}
    precise_bn().update_bn_stats(model, batches, **counted)


TOOLS = {
    "update_bn": lambda model, batches: update_bn(batches, model),
    "fvcore": fvcore,
    "ours, exact=False": partial(recalibrate_batch_norm, exact=False),
    "ours": recalibrate_batch_norm,
}
ROWS = {}


def row(title):
    return lambda function: ROWS.setdefault(title, function)


def verdict(found, true, tolerance=0.01):
    found, true = float(found), float(true)
    return "right" if abs(found - true) <= tolerance * abs(true) else f"**{found:.3g}**, not {true:.3g}"


def two_classes():
    return [torch.randn(512, 1) - 5, torch.randn(512, 1) + 5]


@row("Sorted batches: variance of the first layer")
def _(tool):
    tool(layer := nn.BatchNorm1d(1), batches := two_classes())
    return verdict(layer.running_var, torch.cat(batches).var())


@row("Sorted batches: variance of the second layer")
def _(tool):
    tool(model := nn.Sequential(nn.BatchNorm1d(1), nn.ReLU(), nn.BatchNorm1d(1)), batches := two_classes())
    x = torch.cat(batches)
    return verdict(model[2].running_var, ((x - x.mean()) / x.std()).relu().var())


@row("64 zeros, then 2 tens: mean")
def _(tool):
    tool(layer := nn.BatchNorm1d(1), [torch.zeros(64, 1), torch.full((2, 1), 10.0)])
    return verdict(layer.running_mean, 20 / 66)


@row("Dropout before the layer: variance")
def _(tool):
    tool(model := nn.Sequential(nn.Dropout(), nn.BatchNorm1d(1)), (x := torch.randn(8192, 1)).split(1024))
    return verdict(model[1].running_var, x.var())


@row("Mean 1000: variance")
def _(tool):
    tool(layer := nn.BatchNorm1d(1), (x := 1000 + 0.1 * torch.randn(8192, 1)).split(256))
    return verdict(layer.running_var, x.double().var())


@row("A frozen layer")
def _(tool):
    tool(model := nn.Sequential(nn.BatchNorm1d(1).eval(), nn.BatchNorm1d(1)), two_classes())
    return "**overwritten**" if model[0].running_var != 1 or model[0].training else "right"


@row("A model wholly in eval mode")
def _(tool):
    tool(layer := nn.BatchNorm1d(1).eval(), [torch.randn(512, 1) + 5])
    return "right" if layer.running_mean > 4 else "**nothing done**"


def unharmed(tool, batches):
    layer = nn.BatchNorm1d(1)
    layer.running_mean.fill_(7)
    with suppress(Exception):
        tool(layer, batches)
    kept = layer.running_mean == 7 and layer.momentum == 0.1 and not layer._forward_pre_hooks
    return "right" if kept else "**model damaged**"


row("An error part-way")(lambda tool: unharmed(tool, [torch.randn(8, 1), torch.randn(8, 2)]))
row("No batches")(lambda tool: unharmed(tool, iter([])))


@row("An iterator of fewer than 200 batches")
def _(tool):
    tool(layer := nn.BatchNorm1d(1), iter([x := torch.randn(512, 1) + 5]))
    return verdict(layer.running_mean, x.mean())


for title, wrap in {"(x, y)": lambda x: (x, x > 0), "Dict": lambda x: {"x": x, "y": x > 0}}.items():

    @row(f"{title} batches")
    def _(tool, wrap=wrap):
        tool(layer := nn.BatchNorm1d(1), [wrap(x := torch.randn(512, 1) + 5)])
        return verdict(layer.running_mean, x.mean())


@row("A layer called twice: variance")
def _(tool):
    layer, x = nn.BatchNorm1d(1), 3 * torch.randn(4096, 1)
    tool(nn.Sequential(layer, layer), [x])
    return verdict(layer.running_var, torch.cat([x, layer.eval()(x).detach()]).var())


@row("A layer with track_running_stats=False")
def _(tool):
    model = nn.Sequential(nn.BatchNorm1d(1), nn.BatchNorm1d(1, track_running_stats=False))
    tool(model, [x := torch.randn(512, 1) + 5])
    return verdict(model[0].running_mean, x.mean())


@row("Called in inference mode, then trained")
def _(tool):
    layer = nn.BatchNorm1d(1)
    with torch.inference_mode():
        tool(layer, two_classes())
    layer(torch.randn(8, 1)).sum().backward()
    return "right"


def correctness(args):
    warnings.simplefilter("ignore")
    precise_bn()
    print(f"| Input | {' | '.join(TOOLS)} |\n|{'---|' * (len(TOOLS) + 1)}")
    for title, check in ROWS.items():
        cells = []
        for tool in TOOLS.values():
            torch.manual_seed(0)
            try:
                cells.append(check(tool))
            except Exception as error:
                cells.append(f"**{type(error).__name__}**")
        print(f"| {title} | {' | '.join(cells)} |")


def accuracy(args):
    """Test accuracy after three epochs at a constant rate, with statistics from 1,024 training images."""
    train, test = _cifar.read(args.folder / "train", 5000), _cifar.read(args.folder / "test", 2000)
    results = defaultdict(list)
    for seed in args.seeds:
        torch.manual_seed(seed)
        model = _cifar.fit(_cifar.Classifier(lr=3e-3), _cifar.loader(train), max_epochs=3, logger=False)
        results["Running averages"].append(_cifar.accuracy(model, test))
        x, y = train[torch.randperm(len(train))[:1024]]
        orders = {"128": x.split(128), "4": x.split(4), "128, sorted by class": x[y.argsort()].split(128)}
        for order, batches in orders.items():
            for name in ("ours, exact=False", "ours"):
                with torch.autocast("cpu"):
                    TOOLS[name](twin := copy.deepcopy(model), batches)
                results[f"{name}, batches of {order}"].append(_cifar.accuracy(twin, test))
    print("| Statistics | Test accuracy, % |\n|---|---|")
    for name, values in results.items():
        print(f"| {name} | {_cifar.spread(values)} |")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    parsers = {x: commands.add_parser(x.__name__) for x in (correctness, accuracy)}
    for command, sub in parsers.items():
        sub.set_defaults(command=command)
    parsers[accuracy].add_argument("folder", type=Path)
    parsers[accuracy].add_argument("--seeds", type=int, nargs="+", default=[0])
    args = parser.parse_args()
    args.command(args)


if __name__ == "__main__":
    main()
