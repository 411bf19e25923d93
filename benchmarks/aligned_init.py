"""Whether AlignedInit speeds up early training, on CIFAR-10.

    python -m benchmarks.aligned_init CIFAR10_FOLDER --seeds 0 1 2

Each start gets the same learning rates to choose from, on validation images, with the first seed.
"""

import argparse
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks import _cifar
from lightning_nnlab import AlignedInit


def network():
    """Four He-initialised convolutions without normalisation, where the start matters most."""
    layers = []
    for inputs, outputs in [(3, 32), (32, 64), (64, 64), (64, 128)]:
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.ReLU()]
        nn.init.kaiming_normal_(layers[-2].weight)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 10))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-3, 3e-3])
    args = parser.parse_args()
    images, test = _cifar.read(args.folder / "train", 7000), _cifar.read(args.folder / "test", 2000)
    train, validation = TensorDataset(*images[:6000]), TensorDataset(*images[6000:])

    def fit(seed, rate, options, steps=args.steps):
        torch.manual_seed(seed)
        callbacks = [] if options is None else [AlignedInit(**options)]
        model = _cifar.Classifier(network(), rate)
        return _cifar.fit(model, _cifar.loader(train), *callbacks, max_steps=steps, logger=False)

    starts = {
        "He initialisation": None,
        "AlignedInit()": {},
        'transfer="peaked"': {"transfer": "peaked"},
        "like= a trained network, first layer": {
            "like": fit(99, 2e-3, None, 4 * args.steps),
            "modules": "net.0",
        },
    }
    print(f"| Start | Adam's rate | Test accuracy after {args.steps} steps, % |\n|---|---|---|")
    for name, options in starts.items():
        tried = {rate: fit(args.seeds[0], rate, options) for rate in args.rates}
        rate = max(tried, key=lambda x: _cifar.accuracy(tried[x], validation))
        models = [tried[rate], *(fit(seed, rate, options) for seed in args.seeds[1:])]
        print(
            f"| {name} | {rate:g} | {_cifar.spread([_cifar.accuracy(x, test) for x in models])} |", flush=True
        )


if __name__ == "__main__":
    main()
