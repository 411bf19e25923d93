"""SignalMonitor's cost, the variance laws, and its findings on healthy networks.

python -m benchmarks.signal_monitor cost [--rounds 15]
python -m benchmarks.signal_monitor depth
python -m benchmarks.signal_monitor laws
python -m benchmarks.signal_monitor healthy CIFAR10_TRAIN_FOLDER [--seeds 3]
"""

import argparse
import contextlib
import io
import math
import statistics
import time
from functools import partial
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch.utils.data import TensorDataset
from torchvision.models import VisionTransformer

from benchmarks._cifar import Classifier, fit, loader, read
from benchmarks._timing import interleave, ratio
from lightning_nnlab.callbacks.signal_monitor import SignalMonitor
from lightning_nnlab.functional.signal_propagation import signal_profile
from lightning_nnlab.models.networks import mlp, reference_resnet
from lightning_nnlab.nn import ResidualNetwork


class StepClock(pl.Callback):
    """Splits a fit at the start of each step, and at its end."""

    def __init__(self) -> None:
        self.marks: list[float] = []

    def on_train_batch_start(self, *_) -> None:
        self.marks.append(time.perf_counter())

    def teardown(self, *_, **__) -> None:
        self.marks.append(time.perf_counter())


def cost(rounds: int) -> None:
    """The whole fit by the clock, and the first and last steps alone, which hold nearly all of the difference."""
    data = loader(TensorDataset(torch.randn(12800, 3, 32, 32), torch.randint(10, (12800,))))
    ends: dict[bool, list[float]] = {False: [], True: []}

    def run(watched: bool) -> None:
        clock = StepClock()
        with contextlib.redirect_stdout(io.StringIO()):
            fit(Classifier(), data, clock, *[SignalMonitor()] * watched, max_epochs=1)
        ends[watched].append(clock.marks[1] - clock.marks[0] + clock.marks[-1] - clock.marks[-2])

    seconds = interleave({"bare": partial(run, False), "watched": partial(run, True)}, rounds)
    bare = statistics.median(seconds["bare"])
    low, added, high = statistics.quantiles([a - b for a, b in zip(ends[True], ends[False], strict=True)][1:])
    print(f"Bare fit: {bare:.2f} s. Watched ÷ bare: {ratio(seconds['watched'], seconds['bare'])}")
    print(
        f"Added at the ends: {1e3 * added:.1f} ms ({1e3 * low:.1f} to {1e3 * high:.1f}), {added / bare:.2%}"
    )


def depth() -> None:
    for blocks in (100, 1000, 4000):
        net, x = ResidualNetwork(8, 2, blocks, 8, "batch_norm", branch_layers=1), torch.randn(16, 8)
        seconds = interleave({"profile": partial(signal_profile, net, [x])}, 2)["profile"]
        print(f"{blocks} blocks: {1e3 * min(seconds) / blocks:.2f} ms a block")


def laws(seeds: int) -> None:
    """At the input of block l, width 400, 1,000 standard normal inputs."""
    for scheme, activation, block, theory in [
        ("none", "relu", 20, f"log2 of the total {19}"),
        ("batch_norm", "identity", 40, "40, 0"),
        ("batch_norm", "relu", 40, f"{1 + 39 * (1 - 1 / math.pi):.1f}, {39 / math.pi:.1f}"),
    ]:
        found = []
        for seed in range(seeds):
            torch.manual_seed(seed)
            net = ResidualNetwork(400, 2, block - 1, 400, scheme, activation=activation, branch_layers=1)
            point = signal_profile(net, [torch.randn(1000, 400)])[f"blocks.{block - 2}:add"]
            moments = point.variance, point.squared_mean
            found.append([math.log2(sum(moments))] if scheme == "none" else moments)
        columns = zip(*found, strict=True)
        shown = ", ".join(f"{statistics.fmean(x):.1f} ± {statistics.stdev(x):.1f}" for x in columns)
        print(f"{scheme}, {activation}, l = {block}: {shown} (theory: {theory})")


def healthy(folder: Path, seeds: int) -> None:
    """300 steps of Adam at 0.001, batch 64."""
    data = loader(read(folder, 6400), 64)
    networks = {
        "ResNet": reference_resnet,
        "MLP": partial(mlp, 3072),
        "ViT": partial(VisionTransformer, 32, 8, 3, 2, 48, 96, num_classes=10),
    }
    for name, build in networks.items():
        for seed in range(seeds):
            torch.manual_seed(seed)
            monitor = SignalMonitor()
            with contextlib.redirect_stdout(io.StringIO()):
                fit(Classifier(build()), data, monitor, max_epochs=3)
            worst = max((len(x.dead) + len(x.silent)) / x.units for x in monitor.profile().values())
            print(f"{name}, seed {seed}: {[x.kind for x in monitor.findings]}, worst layer {worst:.1%} off")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["cost", "depth", "laws", "healthy"])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.part == "healthy" and arguments.folder is None:
        parser.error("healthy needs a folder of CIFAR-10's training images")
    parts = {
        "cost": partial(cost, arguments.rounds),
        "depth": depth,
        "laws": partial(laws, arguments.seeds),
        "healthy": partial(healthy, arguments.folder, arguments.seeds),
    }
    parts[arguments.part]()


if __name__ == "__main__":
    main()
