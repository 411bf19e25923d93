"""Forward and backward time of Snake and Rational against the plain formulas and the published packages.

python -m benchmarks.layers eager
python -m benchmarks.layers fused   # needs a C++ compiler and the packages below

pip install --no-deps --target peers torch-snake==1.0.1 rational-activations==0.2.0
export PYTHONPATH=peers
"""

import argparse
import statistics

import torch
from torch import nn

from benchmarks._timing import interleave, ratio
from lightning_nnlab.nn import Rational, Snake

LARGE = (16, 128, 2048)
SMALL = [(40, 64, 32), (32, 64, 32), (256, 64), (8, 16)]


class PlainSnake(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.a = nn.Parameter(torch.full((shape[1],) + (1,) * (len(shape) - 2), 0.5))

    def forward(self, x):
        return x + torch.sin(self.a * x) ** 2 / self.a


class ScriptedSnake(PlainSnake):
    """The form in audio codecs: TorchScript, with a reciprocal guarded by an epsilon."""

    def __init__(self, shape):
        super().__init__(shape)

        def formula(x, a):
            return x + (a + 1e-9).reciprocal() * torch.sin(a * x).pow(2)

        self.formula = torch.jit.script(formula)

    def forward(self, x):
        return self.formula(x, self.a)


class PlainRational(nn.Module):
    """Horner's rule on the paper's seven coefficients, with no guard."""

    def __init__(self):
        super().__init__()
        self.a, self.b = Rational().parameters()

    def forward(self, x):
        a, b = self.a, self.b
        return (((a[3] * x + a[2]) * x + a[1]) * x + a[0]) / ((b[2] * x + b[1]) * x + b[0])


def saved_inputs(layer, x):
    """The memory that the forward pass keeps for the backward one, in multiples of the input's."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        y = layer(x)
    del y
    return sum(storages.values()) / x.untyped_storage().nbytes()


def compare(title, layers, shape, rounds):
    """Print each layer's time, and how many times slower it is than the first."""
    x, grad = torch.randn(shape, requires_grad=True), torch.randn(shape)
    repeats = max(1, min(100, 2**21 // x.numel()))

    def runner(layer):
        inputs = [x, *layer.parameters()]

        def run():
            for _ in range(repeats):
                torch.autograd.grad(layer(x), inputs, grad)

        for _ in range(3):  # TorchScript optimises on its third call
            run()
        return run

    seconds = interleave({name: runner(layer) for name, layer in layers.items()}, rounds)
    ours = next(iter(seconds.values()))
    for name, layer in layers.items():
        milliseconds = statistics.median(seconds[name]) / repeats * 1e3
        print(
            f"| {title} | {'×'.join(map(str, shape))} | {name} | {milliseconds:.3g} ms "
            f"| {ratio(seconds[name], ours)} | {saved_inputs(layer, x):.1f} |",
            flush=True,
        )


def eager(rounds):
    for shape in [LARGE, *SMALL]:
        compare("Snake", {"ours": Snake(shape[1]), "plain": PlainSnake(shape)}, shape, rounds)
        compare("Rational (3, 2)", {"ours": Rational(), "plain": PlainRational()}, shape, rounds)


def fused(rounds):
    from rational.torch import Rational as PublishedRational
    from snake.activations import Snake as PublishedSnake

    channels = LARGE[1]
    snakes = {
        "ours, compiled": torch.compile(Snake(channels), fullgraph=True),
        "ours, eager": Snake(channels),
        "TorchScript": ScriptedSnake(LARGE),
        "torch-snake": PublishedSnake([channels, 1], a=0.5),
        "plain, compiled": torch.compile(PlainSnake(LARGE)),
    }
    compare("Snake", snakes, LARGE, rounds)
    rationals = {
        "ours, compiled": torch.compile(Rational((5, 4)), fullgraph=True, dynamic=False),
        "ours, eager": Rational((5, 4)),
        "rational-activations": PublishedRational(cuda=False),  # it has no other degrees
    }
    compare("Rational (5, 4)", rationals, LARGE, rounds)
    rationals = {
        "ours, compiled": torch.compile(Rational(), fullgraph=True, dynamic=False),
        "plain, compiled": torch.compile(PlainRational()),
    }
    compare("Rational (3, 2)", rationals, LARGE, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mode", choices=["eager", "fused"])
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print(
        "| Layer | Input | Implementation | Time | ÷ ours (quartiles) | Saved × input |\n" + "|---" * 6 + "|"
    )
    {"eager": eager, "fused": fused}[arguments.mode](arguments.rounds)
