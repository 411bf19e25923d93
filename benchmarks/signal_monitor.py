"""The variance laws as SignalMonitor measures them, and its findings on healthy networks.

python -m benchmarks.signal_monitor laws
python -m benchmarks.signal_monitor healthy CIFAR10_TRAIN_FOLDER [--seeds 3]
"""

import argparse
import contextlib
import io
import math
import statistics
from functools import partial
from pathlib import Path

import torch
from torchvision.models import VisionTransformer

from benchmarks._cifar import Classifier, fit, loader, read
from lightning_nnlab._methods.signal.monitor import SignalMonitor
from lightning_nnlab._methods.signal.profile import signal_profile
from lightning_nnlab.models.networks import mlp, reference_resnet
from lightning_nnlab.nn import ResidualNetwork

_NETWORKS = ["ResNet", "MLP", "ViT"]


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
    parser.add_argument("part", choices=["laws", "healthy"])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=_NETWORKS, default=_NETWORKS)
    arguments = parser.parse_args()
    if arguments.part == "healthy" and arguments.folder is None:
        parser.error("healthy needs a folder of CIFAR-10's training images")
    parts = {
        "laws": partial(laws, arguments.seeds),
        "healthy": partial(healthy, arguments.folder, arguments.seeds, arguments.only),
    }
    parts[arguments.part]()


if __name__ == "__main__":
    main()
