import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import grad, gradgradcheck
from torch.testing import assert_close

from benchmarks.speed.layers import saved_inputs
from lightning_nnlab.nn import Rational, activation
from lightning_nnlab.nn._rational import _is_pole_free, pole_free, rational

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
coefficients = st.lists(st.floats(-100, 100, width=32), min_size=2, max_size=9)


def formula(x, a, b, fold=False):
    terms = [c * (x.abs() if fold and k == len(b) - 1 else x) ** k for k, c in enumerate(b)]
    return sum(c * x**k for k, c in enumerate(a)) / sum(terms)


def test_the_default_is_the_papers():
    layer, x = Rational(), torch.linspace(-10, 10, 101)
    assert sum(p.numel() for p in layer.parameters()) == 7
    assert_close(layer(x), (1.1915 * x**3 + 1.5957 * x**2 + 0.5 * x + 0.0218) / (2.383 * x**2 + 1))
    for degrees, error in (((3, 2), 0.0219), ((5, 4), 0.0043)):
        assert (Rational(degrees)(x / 10) - (x / 10).relu()).abs().max().item() == pytest.approx(
            error, abs=2e-4
        )


def test_all_seven_coefficients_learn_from_the_first_step():
    layer = Rational()
    layer(torch.linspace(-1, 2, 9)).sum().backward()
    assert all(p.grad.abs().min() > 0.01 for p in layer.parameters())


@pytest.mark.parametrize("degrees", [(1, 1), (3, 2), (2, 3), (5, 4), (1, 6)])
@pytest.mark.parametrize("path", ["small", "blocks", "twice", "formula"])
def test_every_path_matches_float64(degrees, path):
    torch.manual_seed(0)
    x = 2 * torch.randn(600, 500).T if path == "blocks" else 2 * torch.randn(50)
    a, b = torch.randn(degrees[0] + 1), 1 + torch.rand(degrees[1] + 1)
    b[1::2] *= 0.3
    inputs, weights = [t.requires_grad_() for t in (x, a, b)], torch.randn(x.shape)
    wide = [t.detach().double().requires_grad_() for t in inputs]
    expected = formula(*wide, fold=degrees[1] % 2)
    if path == "formula":
        y, pull = torch.func.vjp(rational, *inputs)
        gradients = pull(weights)
    else:
        y = rational(*inputs)
        gradients = grad(y, inputs, weights, create_graph=path == "twice")
    assert_close(y.double(), expected, atol=1e-5, rtol=1e-5)
    for got, wanted in zip(gradients, grad(expected, wide, weights.double()), strict=True):
        assert_close(got.double(), wanted, atol=1e-5 * wanted.abs().max().item(), rtol=1e-4)


@seeded
@given(coefficients)
def test_no_coefficients_give_a_pole(b):
    guarded = pole_free(torch.tensor(b, dtype=torch.float64))
    even_degree = guarded.numpy()[: len(b) - (len(b) % 2 == 0)]
    roots = np.polynomial.polynomial.polyroots(even_degree)
    assert (np.abs(roots.imag) > 1e-3 * np.abs(roots)).all()
    assert guarded[0] > 0 and guarded[-1] > 0
    if _is_pole_free(b):
        assert guarded.tolist() == b
    inputs = [torch.linspace(-50, 50, 1001), torch.ones(4), torch.tensor(b)]
    y = rational(*(t.requires_grad_() for t in inputs))
    assert all(t.isfinite().all() for t in (y, *grad(y.sum(), inputs)))


def test_the_guard_keeps_the_function_smooth_and_can_be_turned_off():
    x = torch.tensor([0.0, 1.0, -0.5], dtype=torch.float64, requires_grad=True)
    a = torch.ones(4, dtype=torch.float64, requires_grad=True)
    b = torch.tensor([1.0, 5.0, -2.0], dtype=torch.float64, requires_grad=True)
    assert gradgradcheck(rational, (x, a, b))
    assert_close(rational(x, a, b, safe=False), formula(x, a, b))


@pytest.mark.parametrize("degrees", [(3, 2), (5, 4), (9, 8)])
@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float16, 6e4), (torch.bfloat16, 1e30), (torch.float32, 1e30)]
)
def test_large_inputs_stay_finite_and_right(degrees, dtype, size):
    layer = Rational(degrees)
    x = torch.tensor([-size, -100.0, 0.0, 10.0, size], dtype=dtype, requires_grad=True)
    y = layer(x)
    assert_close(
        y,
        formula(x.double(), layer.numerator.double(), layer.denominator.double()).to(dtype),
        rtol=1e-2,
        atol=1e-4,
    )
    assert grad(y.sum(), x)[0][0].item() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("degrees", "name", "error"),
    [
        ((3, 2), "tanh", 5e-3),
        ((3, 2), "gelu", 0.03),
        ((5, 4), "leaky_relu", 0.04),
        ((5, 4), "elu", 5e-3),
        ((3, 3), "sigmoid", 2e-4),
        ((7, 6), "relu", 0.015),
    ],
)
def test_fits_other_degrees_and_shapes(degrees, name, error):
    state, x = torch.get_rng_state(), torch.linspace(-3, 3, 777)
    assert (Rational(degrees, name)(x) - activation(name)(x)).abs().max() < error
    assert torch.equal(state, torch.get_rng_state())


def test_fits_a_function_on_an_interval():
    x = torch.linspace(0, 20, 99)
    assert_close(Rational((4, 4), torch.log1p, interval=(0, 20))(x), x.log1p(), atol=0.05, rtol=0)
    x = torch.linspace(-3, 3, 99)
    assert_close(Rational((3, 3), "elu", safe=False)(x), activation("elu")(x), atol=0.05, rtol=0)


def test_large_inputs_are_the_only_thing_saved():
    assert saved_inputs(Rational(), torch.randn(50_000, requires_grad=True)) < 1.01


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"degrees": 3}, "degrees must be a pair"),
        ({"degrees": (3, 0)}, "at least 1"),
        ({"degrees": (10**9, 2)}, "at most 10"),
        ({"init": "rleu"}, "init must be one of"),
        ({"init": torch.log}, "one finite value"),
        ({"interval": (1, -1)}, "low to high"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        Rational(**arguments)
