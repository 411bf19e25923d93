import math

import mpmath
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.testing import assert_close

from benchmarks.speed.layers import saved_inputs
from lightning_nnlab.nn import MLP, Sine, Snake, Swish, snake_init_
from lightning_nnlab.nn._snake import snake, snake_moments

seeded = settings(derandomize=True, deadline=None, max_examples=30, database=None)


def formula(x, a):
    return x + torch.sin(a * x) ** 2 / a


def check_against_float64(layer, x, shape, tolerance=2e-5):
    x = x.detach().requires_grad_()
    wide, a = x.detach().double().requires_grad_(), layer.a.detach().double().requires_grad_()
    y, expected, weights = layer(x), formula(wide, a.view(shape)), torch.randn(x.shape).to(x.dtype)
    got, wanted = grad(y, (x, layer.a), weights), grad(expected, (wide, a), weights.double())
    assert y.dtype == x.dtype
    assert_close((y.double(), got[0].double()), (expected, wanted[0]), atol=tolerance, rtol=tolerance)
    assert_close(got[1].double(), wanted[1], atol=2e-5 * math.sqrt(x.numel()), rtol=1e-4)


@seeded
@given(
    st.lists(st.integers(1, 4), min_size=1, max_size=5),
    st.data(),
    st.floats(1e-6, 4),
    st.sampled_from([1, -1]),
)
def test_any_rank_and_channel_dimension(shape, data, size, sign):
    torch.manual_seed(0)
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    view = [1] * len(shape)
    view[dim] = shape[dim]
    layer = Snake(shape[dim], sign * size * (0.5 + torch.rand(shape[dim])), dim=dim)
    check_against_float64(layer, torch.randn(shape), view)


@pytest.mark.parametrize(
    ("make", "dim"),
    [
        (lambda: torch.randn(3, 5, 22_000), 1),
        (lambda: torch.randn(1, 2, 270_000), 1),
        (lambda: torch.randn(1400, 200), -1),
        (lambda: torch.randn(2, 7, 150, 150).contiguous(memory_format=torch.channels_last), 1),
        (lambda: torch.randn(800, 800).T[::2], 0),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_large_inputs_in_any_layout(make, dim, dtype):
    torch.manual_seed(0)
    x = make().to(dtype)
    view = [1] * x.ndim
    view[dim] = x.shape[dim]
    layer = Snake(x.shape[dim], 3 * torch.randn(x.shape[dim]), dim=dim)
    check_against_float64(layer, x, view, 2e-5 if dtype == torch.float32 else 8e-3)
    assert layer(x).stride() == torch.empty_like(x).stride()


def test_large_inputs_are_the_only_thing_saved():
    assert saved_inputs(Snake(4), torch.randn(8, 4, 4096, requires_grad=True)) < 1.01


@pytest.mark.parametrize("a", [0.0, 1e-38, -1e-20, -1e-9, 1e-6, 1e-3, 0.011, 0.03])
@pytest.mark.parametrize("copies", [1, 70_000])
def test_value_and_two_derivatives_near_zero_frequency(a, copies):
    with mpmath.workdps(60):
        curve = [
            float(mpmath.diff(lambda b: 1.5 + 2.25 * b * mpmath.sinc(1.5 * b) ** 2, a, n)) for n in range(3)
        ]
    layer = Snake(a=a)
    y = layer(torch.full((copies,), 1.5)).mean()
    (quick,) = grad(y, layer.a, retain_graph=True)
    (slope,) = grad(y, layer.a, create_graph=True)
    (bend,) = grad(slope, layer.a)
    assert [y.item(), quick.item(), slope.item()] == pytest.approx([curve[0], curve[1], curve[1]], rel=1e-5)
    assert bend.item() == pytest.approx(curve[2], abs=1e-4)


def test_full_derivative_checks_at_zero():
    x = torch.tensor([[0.0, 1.0, -2.0], [0.3, 0.0, 5.0]], dtype=torch.float64, requires_grad=True)
    a = torch.tensor([0.0, 1e-9, 0.7], dtype=torch.float64, requires_grad=True)
    assert gradcheck(snake, (x, a))
    assert gradgradcheck(snake, (x, a))


@pytest.mark.parametrize("kind", [Snake, Swish])
@pytest.mark.parametrize(
    ("channels", "shape"), [(3, (3, 1)), (3, (2, 4, 3)), (1, (2, 5)), (3, (3,)), (3, ())]
)
def test_a_wrong_channel_count_is_never_broadcast(kind, channels, shape):
    with pytest.raises(ValueError, match=f"expects {channels} channels in dimension 1"):
        kind(channels)(torch.zeros(shape))


def test_scalars_extremes_and_a_fixed_frequency():
    assert Snake(a=0.0)(torch.tensor(2.0)).shape == ()
    assert Snake(a=30.0)(torch.tensor([6e4, -6e4]).half()).tolist() == [6e4, -6e4]
    assert Snake(a=0.0)(torch.tensor([1e30])).item() == pytest.approx(1e30)
    fixed = Snake(2, learnable=False)
    assert not list(fixed.parameters())
    fixed.load_state_dict(Snake(2, 3.0).state_dict())
    x = torch.randn(40_000, 2, requires_grad=True)
    assert_close(grad(fixed(x).sum(), x)[0], 1 + torch.sin(6 * x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Snake(0), "channels must be at least 1"),
        (lambda: Snake(0.5), "channels must be an integer"),
        (lambda: Snake(a=math.nan), "a must be finite"),
        (lambda: Snake(3, [1.0, 2.0]), "a has 2 values"),
        (lambda: Snake()(torch.arange(3)), "floating-point"),
        (lambda: snake_init_(nn.Linear(2, 2, bias=False)), "needs a layer with a bias"),
        (lambda: snake_init_(nn.ConvTranspose1d(2, 2, 1)), "Linear or Conv"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("a", [1e-8, 0.2, 0.5, -1.0, 5.0])
def test_moments_match_quadrature(a):
    z = torch.linspace(-9, 9, 20001, dtype=torch.float64)
    density, y = torch.softmax(-z * z / 2, 0), formula(z, a)
    assert snake_moments(a) == pytest.approx([(density @ y).item(), (density @ y**2).item()], abs=1e-9)


def after_fifty_layers(a, correction):
    torch.manual_seed(0)
    y = x = torch.randn(8, 384, requires_grad=True)
    for _ in range(50):
        linear = nn.utils.skip_init(nn.Linear, 384, 384).requires_grad_(False)
        snake_init_(linear, a, correction)
        y = linear(Snake(a=a)(y))
    return y.square().mean(1).median(), grad(y, x, torch.randn_like(y))[0].square().mean(1).median()


@pytest.mark.parametrize("a", [0.5, 1.0, 20.0])
def test_the_default_correction_holds_signal_and_gradient_over_fifty_layers(a):
    moment, gradient = after_fifty_layers(a, "stable")
    assert 0.25 < moment < 2
    assert 0.005 < gradient < 20


def test_the_other_corrections_behave_as_their_recursions_predict():
    assert after_fifty_layers(0.5, "none")[0].item() == pytest.approx(72, rel=0.5)
    assert after_fifty_layers(0.5, "variance")[0].item() == pytest.approx(7.2, rel=0.5)
    assert after_fifty_layers(1.0, "second_moment")[0].item() == pytest.approx(1, rel=0.3)


@seeded
@given(st.floats(-50, 50, width=32), st.floats(-4, 4, width=32))
def test_sine_and_swish_follow_their_formulas(x, rate):
    assert Sine(rate)(torch.tensor(x)).item() == pytest.approx(math.sin(rate * x), abs=2e-5)
    assert Swish(beta=rate)(torch.tensor(x)).item() == pytest.approx(x / (1 + math.exp(-rate * x)), abs=2e-5)


def test_a_siren_keeps_its_distribution_with_depth_and_after_a_reset():
    torch.manual_seed(0)
    siren = MLP(2, 1, 256, 10, "sine")
    for linear in siren[::2]:
        linear.reset_parameters()
    assert siren[0].weight.abs().max().item() == pytest.approx(1 / 2, rel=0.02)
    assert siren[2].weight.abs().max().item() == pytest.approx(math.sqrt(6 / 256) / 30, rel=0.02)
    assert siren[:-1](2 * torch.rand(200, 2) - 1).var().item() == pytest.approx(
        0.5, abs=0.06
    )  # the arcsine law


@pytest.mark.parametrize(("init", "low", "high"), [("auto", 0.7, 1.4), ("torch", 0, 0.05)])
def test_a_selu_network_normalises_itself_only_with_lecun_weights(init, low, high):
    torch.manual_seed(0)
    network = MLP(256, 1, 256, 50, "selu", init=init, dropout=0.05).train(init == "auto")
    assert low < network[:-1](torch.randn(32, 256)).square().mean() < high
