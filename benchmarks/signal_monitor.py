"""SignalMonitor's cost, the variance laws, and its findings on healthy networks.

python -m benchmarks.signal_monitor cost [--rounds 15] [--steps 100]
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
from itertools import pairwise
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

_NETWORKS = ["ResNet", "MLP", "ViT"]


class StepClock(pl.Callback):
    """Splits a fit at the start of each step, and at its end."""

    def __init__(self) -> None:
        self.marks: list[float] = []

    def on_train_batch_start(self, *_) -> None:
        self.marks.append(time.perf_counter())

    def teardown(self, *_, **__) -> None:
        self.marks.append(time.perf_counter())


def cost(rounds: int, steps: int) -> None:
    """The whole fit by the clock, and the first and last steps alone, which hold nearly all of the difference."""
    data = loader(TensorDataset(torch.randn(128 * steps, 3, 32, 32), torch.randint(10, (128 * steps,))))
    ends: dict[bool, list[float]] = {False: [], True: []}
    plain_steps: list[float] = []

    def run(watched: bool) -> None:
        clock = StepClock()
        with contextlib.redirect_stdout(io.StringIO()):
            fit(Classifier(), data, clock, *[SignalMonitor()] * watched, max_epochs=1)
        plain_steps.extend(b - a for a, b in pairwise(clock.marks[1:-1]))
        ends[watched].append(clock.marks[1] - clock.marks[0] + clock.marks[-1] - clock.marks[-2])

    seconds = interleave({"bare": partial(run, False), "watched": partial(run, True)}, rounds)
    bare = statistics.median(seconds["bare"])
    low, added, high = statistics.quantiles([a - b for a, b in zip(ends[True], ends[False], strict=True)][1:])
    step = statistics.median(plain_steps)
    print(f"Bare fit: {bare:.2f} s. Watched ÷ bare: {ratio(seconds['watched'], seconds['bare'])}")
    print(f"Added at the ends: {1e3 * added:.1f} ms ({1e3 * low:.1f} to {1e3 * high:.1f})")
    print(f"That is {added / step / 100:.2%} of 100 steps of {1e3 * step:.1f} ms")


def depth() -> None:
    for blocks in (10, 250, 1000, 4000):
        net, x = ResidualNetwork(8, 2, blocks, 8, "batch_norm", branch_layers=1), torch.randn(16, 8)
        start = time.process_time()
        signal_profile(net, [x])
        print(f"{blocks} blocks: {1e3 * (time.process_time() - start) / blocks:.2f} ms of CPU a block")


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


def healthy(folder: Path, seeds: int, only: list[str]) -> None:
    """300 steps of Adam at 0.001, batch 64."""
    data = loader(read(folder, 6400), 64)
    networks = {
        "ResNet": reference_resnet,
        "MLP": partial(mlp, 3072),
        "ViT": partial(VisionTransformer, 32, 8, 3, 2, 48, 96, num_classes=10),
    }
    for name in only:
        build, precision = networks[name], "bf16-mixed" if name == "ResNet" else "32-true"
        for seed in range(seeds):
            torch.manual_seed(seed)
            monitor = SignalMonitor()
            with contextlib.redirect_stdout(io.StringIO()):
                fit(Classifier(build()), data, monitor, max_epochs=3, precision=precision)
            worst = max((len(x.dead) + len(x.silent)) / x.units for x in monitor.profile().values())
            print(f"{name}, seed {seed}: {[x.kind for x in monitor.findings]}, worst layer {worst:.1%} off")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["cost", "depth", "laws", "healthy"])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=_NETWORKS, default=_NETWORKS)
    arguments = parser.parse_args()
    if arguments.part == "healthy" and arguments.folder is None:
        parser.error("healthy needs a folder of CIFAR-10's training images")
    parts = {
        "cost": partial(cost, arguments.rounds, arguments.steps),
        "depth": depth,
        "laws": partial(laws, arguments.seeds),
        "healthy": partial(healthy, arguments.folder, arguments.seeds, arguments.only),
    }
    parts[arguments.part]()


if __name__ == "__main__":
    main()
