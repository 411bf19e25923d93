import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lightning_nnlab.nn import ACTIVATIONS, RescaleBlock, Residual, ResidualNetwork, SkipInit
from lightning_nnlab.nn.residual_network import SCHEMES


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_skipinit_starts_as_the_identity_and_only_alpha_learns():
    block, x = SkipInit(nn.Linear(3, 3)), torch.randn(5, 3)
    y = block(x)
    y.square().sum().backward()
    assert torch.equal(y, x)
    assert_close(block.alpha.grad[0], (2 * x * block.branch(x)).sum())
    assert not block.branch.weight.grad.any()


def test_any_branch():
    x, other = torch.randn(5, 3), torch.randn(5, 2)
    block = SkipInit(nn.Bilinear(3, 2, 4), 0.5, shortcut=nn.Linear(3, 4))
    assert_close(block(x, input2=other), block.shortcut(x) + 0.5 * block.branch(x, other))
    assert_close(SkipInit(nn.Sequential(nn.ReLU(inplace=True)), 0.5)(x.clone()), x + 0.5 * x.relu())
    with pytest.raises(ValueError, match="pass a `shortcut`"):
        SkipInit(nn.Linear(3, 1))(x)
    with pytest.raises(TypeError, match="must return a tensor"):
        Residual(nn.GRU(3, 3))(x)


class Constant(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def forward(self, x):
        return self.value


@pytest.mark.parametrize("c", [None, 9, 0.5])
def test_every_rescaled_branch_reaches_the_output_with_the_same_weight(c):
    basis = torch.eye(11)
    y = nn.Sequential(*(RescaleBlock(Constant(basis[k]), k, 10, c=c) for k in range(1, 11)))(basis[0])
    c = 10 if c is None else c
    assert_close(y, torch.tensor([c] + [1.0] * 10).div(10 + c).sqrt())


def test_a_thousand_rescaled_blocks_keep_their_schedule_under_autocast():
    one = torch.ones(1, dtype=torch.bfloat16)
    blocks = nn.Sequential(*(RescaleBlock(Constant(0 * one), k, 1000) for k in range(1, 1001)))
    with torch.autocast("cpu", torch.bfloat16):
        assert blocks(one).item() == pytest.approx(math.sqrt(0.5), rel=1e-3)


@pytest.mark.parametrize(
    ("scheme", "variance"),
    [("none", 2**12), ("sqrt2", 1), ("batch_norm", 13), ("skipinit", 1), ("rescale", 1)],
)
@pytest.mark.parametrize("reset", [False, True])
def test_the_variance_after_twelve_blocks_follows_the_theory(scheme, variance, reset):
    network = ResidualNetwork(100, 1, 12, 256, scheme, branch_layers=1)
    if reset:
        network.apply(lambda module: getattr(module, "reset_parameters", lambda: None)())
    measured = network.blocks(network.stem(torch.randn(128, 100))).square().mean().item()
    assert measured == pytest.approx(variance, rel=0.5 if scheme in ("none", "sqrt2") else 0.15)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_convolutional_stages_take_odd_sizes_and_use_every_parameter(scheme):
    network = ResidualNetwork(3, 5, 4, [4, 6, 6], scheme, "conv")
    assert network.blocks(network.stem(torch.randn(2, 3, 9, 7))).shape == (2, 6, 3, 2)
    network(torch.randn(2, 3, 9, 7)).sum().backward()
    assert all(p.grad is not None for p in network.parameters())  # as DDP requires
    regularised = scheme == "regularized_skipinit"
    assert all((m.bias is not None) == regularised for m in network.modules() if isinstance(m, nn.Conv2d))
    assert any(isinstance(m, nn.Dropout) for m in network.head) == regularised


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_rescaled_network_holds_its_scale_with_any_activation(name):
    network = ResidualNetwork(64, 1, 8, 128, "rescale", activation=name)
    assert 0.7 < network.blocks(network.stem(torch.randn(128, 64))).var() < 1.4


def test_a_thousand_blocks_have_finite_gradients_only_with_a_scheme():
    for scheme, finite in (("skipinit", True), ("none", False)):
        network = ResidualNetwork(4, 1, 1000, 8, scheme, activation="identity", branch_layers=1)
        network(torch.randn(4, 4)).square().sum().backward()
        assert network.stem.weight.grad.isfinite().all() == finite


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"scheme": "bn"}, "scheme must be one of"),
        ({"depth": 2, "width": [4, 4, 4]}, "stages"),
        ({"scheme": "rescale", "alpha": 0.1}, "no effect"),
        ({"dropout": 2}, "dropout must be in"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        ResidualNetwork(2, 2, **arguments)
