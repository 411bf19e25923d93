"""WarmStartMonitor on CIFAR-10: what it finds, and what it costs.

python -m benchmarks.warm_start finding CIFAR10_FOLDER --seeds 0 1 2
python -m benchmarks.warm_start cost
"""

import argparse
import contextlib
import copy
import io
import time
from collections import defaultdict
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch.utils.data import TensorDataset

from benchmarks import _cifar
from benchmarks._timing import interleave, print_ratios
from lightning_nnlab import ShrinkAndPerturb, WarmStartMonitor


class Halves(pl.LightningDataModule):
    def __init__(self, data, epochs):
        super().__init__()
        self.data, self.epochs = data, epochs

    def train_dataloader(self):
        count = len(self.data) // (2 if self.trainer.current_epoch < self.epochs else 1)
        return _cifar.loader(TensorDataset(*self.data[:count]))


def fit(model, data, first, second, *callbacks):
    with contextlib.redirect_stdout(io.StringIO()):
        options = {"max_epochs": first + second, "reload_dataloaders_every_n_epochs": 1}
        return _cifar.fit(model, Halves(data, first), *callbacks, **options)


def finding(args):
    """Half of the images, then all. Each way of going on starts from the same first round."""
    train, test = _cifar.read(args.folder / "train", args.images), _cifar.read(args.folder / "test", 2000)
    results = defaultdict(list)
    for seed in args.seeds:
        torch.manual_seed(seed)
        fitted = fit(_cifar.Classifier(), train, args.epochs, 0)
        for name, others in {"Warm start": [], "ShrinkAndPerturb()": [ShrinkAndPerturb()]}.items():
            # One more epoch on the first half shows the callbacks what is old.
            model = fit(copy.deepcopy(fitted), train, 1, args.epochs, monitor := WarmStartMonitor(), *others)
            state = monitor.results()
            found = any(x.kind == "warm_start" for x in monitor.findings)
            figures = state["opening"]["grad_ratio"], state["history"][-1]["weight_correlation"]
            results[name].append((*figures, found, _cifar.accuracy(model, test)))
    print(
        "| | Opening gradient ratio | Final correlation | Finding | Test accuracy, % |\n|---|---|---|---|---|"
    )
    for name, runs in results.items():
        ratios, correlations, found, accuracies = zip(*runs, strict=True)
        cells = (
            f"{min(ratios):.1f} to {max(ratios):.1f}",
            _cifar.spread(correlations, 2),
            f"{sum(found)} of {len(runs)}",
        )
        print(f"| {name} | {' | '.join(cells)} | {_cifar.spread(accuracies)} |")


class Timed(WarmStartMonitor):
    """Adds up the processor time in its own code, which is far less noisy than the difference of two fits."""

    seconds, depth = 0.0, 0


def timed(method):
    def wrapper(self, *args, **kwargs):
        start, self.depth = time.process_time(), self.depth + 1
        method(self, *args, **kwargs)
        self.depth -= 1
        self.seconds += 0 if self.depth else time.process_time() - start

    return wrapper


for hook in (
    "setup",
    "on_train_start",
    "_before_step",
    "_between_batches",
    "on_train_epoch_end",
    "on_train_end",
    "on_fit_end",
):
    setattr(Timed, hook, timed(getattr(WarmStartMonitor, hook)))


def cost(args):
    data = TensorDataset(torch.randn(10_240, 3, 32, 32), torch.randint(10, (10_240,)))

    def run(*callbacks, epochs=args.epochs):
        fit(_cifar.Classifier(), data, epochs, epochs, *callbacks)

    fit(
        _cifar.Classifier(), TensorDataset(*data[:256]), 1, 1, WarmStartMonitor()
    )  # loads the libraries' code
    start = time.process_time()
    run(monitor := Timed())
    total = time.process_time() - start
    print(
        f"{120 * args.epochs} steps in {total:.1f} s: {total / (total - monitor.seconds):.4f} times the rest of the fit"
    )
    if args.rounds:
        print_ratios(
            interleave({"bare": run, "WarmStartMonitor": lambda: run(WarmStartMonitor())}, args.rounds),
            "bare",
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    parsers = {x: commands.add_parser(x.__name__) for x in (finding, cost)}
    for command, sub in parsers.items():
        sub.set_defaults(command=command)
        sub.add_argument("--epochs", type=int, default=15 if command is finding else 4, help="in each round")
    parsers[finding].add_argument("folder", type=Path)
    parsers[finding].add_argument("--images", type=int, default=2048)
    parsers[finding].add_argument("--seeds", type=int, nargs="+", default=[0])
    parsers[cost].add_argument("--rounds", type=int, default=0, help="also time so many pairs of whole fits")
    args = parser.parse_args()
    args.command(args)


if __name__ == "__main__":
    main()
