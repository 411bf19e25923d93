"""Forward and backward time of the layers, against the plain formulas. `layers:compiled` needs a C++ compiler."""

import torch
from torch import nn

from benchmarks.speed.timing import DEVICE, versus
from lightning_nnlab import nn as layers
from lightning_nnlab.nn import Rational, Snake
from lightning_nnlab.optim import CoordinateLSTM, LearnedOptimizer

LARGE, SMALL = (16, 128, 2048), (32, 64, 32)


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


class Formula(nn.Module):
    """A function of the input and one trained number."""

    def __init__(self, function):
        super().__init__()
        self.function, self.number = function, nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.function(x, self.number)


def plain_rotation(x, _):
    u, _, vh = torch.linalg.svd(x.view(-1, 3, 3))
    signs = torch.ones_like(x[:, :3]).index_copy(
        1, torch.tensor([2], device=x.device), (u @ vh).det()[:, None]
    )
    return (u * signs[:, None]) @ vh


def compare(what, ours, against, other, shape, dtype=torch.float32):
    x = torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=True)
    repeats = max(1, min(50, 2**19 // x.numel()))

    def runner(layer):
        inputs = [x, *layer.to(DEVICE).parameters()]
        grad = torch.randn_like(layer(x))

        def run():
            for _ in range(repeats):
                torch.autograd.grad(layer(x), inputs, grad, allow_unused=True)

        for _ in range(3):  # TorchScript optimises on its third call
            run()
        return run

    input = "×".join(map(str, shape)) + ", bf16" * (dtype == torch.bfloat16)
    row = versus(what, input, runner(ours), against, runner(other), rounds=11)
    return row._replace(
        note=f"keeps {saved_inputs(ours, x):.0f} and {saved_inputs(other, x):.0f} × the input"
    )


def eager():
    plain = "the plain formula"
    for shape, dtype in ((LARGE, torch.float32), (SMALL, torch.float32), (SMALL, torch.bfloat16)):
        yield compare("`Snake`", Snake(shape[1]), plain, PlainSnake(shape), shape, dtype)
        yield compare("`Rational`", Rational(), plain, PlainRational(), shape, dtype)
    yield compare("`Snake`", Snake(LARGE[1]), "TorchScript", ScriptedSnake(LARGE), LARGE)
    for shape in (LARGE, SMALL):
        pairs = {
            "Swish": (layers.Swish(), lambda x, beta: x * (beta * x).sigmoid()),
            "Sine": (layers.Sine(), lambda x, _: (30 * x).sin()),
            "SkipInit": (layers.SkipInit(nn.ReLU()), lambda x, alpha: x + alpha * x.relu()),
            "RescaleBlock": (
                layers.RescaleBlock(nn.ReLU(), 1, 3),
                lambda x, m: 0.866 * x + (0.5 * m) * x.relu(),
            ),
            "PreBias": (layers.PreBias(shape[1], 1), lambda x, b: x + (b - 0.1)),
        }
        for name, (ours, formula) in pairs.items():
            yield compare(f"`{name}`", ours, plain, Formula(formula), shape)
    for count in (65_536, 64):
        ours = Formula(lambda x, _: layers.to_rotation(x, "svd"))
        yield compare(
            "`to_rotation`", ours, "`torch.linalg.svd`", Formula(plain_rotation), (count, 9)
        )._replace(note="")
    for count in (1500, 100_000):
        weight = nn.Parameter(torch.randn(count, device=DEVICE))
        weight.grad = torch.randn_like(weight)
        learned, adam = LearnedOptimizer([weight], CoordinateLSTM()), torch.optim.Adam([weight])
        yield versus("`LearnedOptimizer.step`", f"{count:,} weights", learned.step, "Adam", adam.step)


def compiled():
    for what, ours, other in (
        ("Snake", Snake(LARGE[1]), PlainSnake(LARGE)),
        ("Rational", Rational(), PlainRational()),
    ):
        pair = [torch.compile(x.to(DEVICE), fullgraph=True, dynamic=False) for x in (ours, other)]
        yield compare(f"`{what}`, compiled", pair[0], "the plain formula, compiled", pair[1], LARGE)


def rows(*only):
    for part in (eager, compiled):
        if part.__name__ in (only or [part.__name__]):
            yield from part()
