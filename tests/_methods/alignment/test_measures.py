import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import minimize
from torch import nn
from torch.testing import assert_close

from lightning_nnlab._methods.alignment.patches import filters
from lightning_nnlab.functional import covariance_spectrum, input_patches, layer_alignment, misalignment


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("eigenvalues", "spaces"), [([4.0, 3, 2, 1], [0, 1, 2, 3]), ([4.0, 2, 2, 1], [0, 1, 1, 2])]
)
def test_misalignment_is_the_minimum_in_its_definition(eigenvalues, spaces):
    basis = torch.linalg.qr(torch.randn(4, 4, dtype=torch.float64)).Q.numpy()
    b = torch.randn(12, 4, dtype=torch.float64).T.cov().numpy()

    def cost(logs):
        aligned = basis @ np.diag(np.exp(logs)[spaces]) @ basis.T
        return np.trace(np.linalg.solve(aligned, b) + np.linalg.solve(b, aligned)) / 2 - 4

    a = torch.tensor(basis @ np.diag(eigenvalues) @ basis.T)
    assert misalignment(a, torch.tensor(b)) == pytest.approx(
        minimize(cost, np.zeros(4), tol=1e-12).fun, abs=1e-7
    )


def test_a_singular_weight_covariance_is_refused():
    with pytest.raises(ValueError, match="more filters than dimensions"):
        misalignment(torch.eye(3), torch.ones(3, 3))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=80, derandomize=True, deadline=None)
@given(st.data(), st.integers(1, 3), st.sampled_from([1, 2, 4]), st.booleans())
def test_patches_times_filters_is_the_convolution(data, rank, groups, batched):
    def sizes(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * rank))

    padding = data.draw(st.sampled_from(["same", "valid", sizes(0, 2)]))
    mode = data.draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"]))
    stride = 1 if padding == "same" else sizes(1, 3)
    kind = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[rank - 1]
    layer = kind(4, 8, sizes(1, 3), stride, padding, sizes(1, 2), groups, bias=False, padding_mode=mode)
    x = torch.randn(2, 4, *sizes(5, 7))
    expected = (layer(x) if batched else layer(x[0])[None]).movedim(1, -1).flatten(0, -2)
    x = x if batched else x[0]
    products = (input_patches(layer, x) @ filters(layer, layer.weight).mT).transpose(0, 1).flatten(1)
    assert_close(products, expected, atol=1e-5, rtol=1e-4)
    some = (input_patches(layer, x, 3) @ filters(layer, layer.weight).mT).transpose(0, 1).flatten(1)
    assert (some[:, None] - expected).abs().amax(-1).amin(1).max() < 1e-4


def test_patches_of_a_linear_layer_are_copies_of_its_rows():
    x = torch.randn(3, 5, 4)
    patches = input_patches(nn.Linear(4, 2), x)
    assert torch.equal(patches[0], x.flatten(0, 1)) and patches.data_ptr() != x.data_ptr()
    assert input_patches(nn.Linear(4, 2), x[0, 0]).shape == (1, 1, 4)


@pytest.mark.parametrize("width", [6, 50])
def test_a_streamed_spectrum_is_the_dense_covariance(width):
    rows = (
        torch.randn(40, width) * torch.linspace(1, 3, width) + 1000 + torch.arange(40)[:, None] / 10
    ).double()
    spectrum = None
    for chunk in rows.split([1, 9, 30]):
        spectrum = covariance_spectrum(chunk[None], previous=spectrum)
    directions = spectrum.directions[0]
    assert_close(directions.T @ (spectrum.variances[0, :, None] * directions), rows.T.cov(correction=0))


def test_a_truncated_spectrum_finds_the_leading_directions():
    rows, spectrum = torch.randn(2000, 300) * 0.7 ** torch.arange(300.0).clamp(max=12), None
    for chunk in rows.split(100):
        spectrum = covariance_spectrum(chunk[None], 20, spectrum)
    values, vectors = torch.linalg.eigh(rows.double().T.cov(correction=0))
    assert spectrum.directions.shape == (1, 20, 300)
    assert_close(spectrum.variances[0, :5], values.flip(0)[:5], rtol=1e-3, atol=0)
    assert (spectrum.directions[0, :5] @ vectors.flip(1)[:, :5]).diagonal().abs().min() > 0.999


def test_layer_figures_against_a_dense_computation():
    layer, x = (
        nn.Linear(30, 40),
        torch.randn(500, 30) * 0.8 ** torch.arange(30.0) @ torch.linalg.qr(torch.randn(30, 30)).Q,
    )
    values, vectors = torch.linalg.eigh(x.double().T.cov(correction=0))
    weight = layer.weight.detach().double()
    top = weight @ vectors[:, -10:]
    b = top.T @ top
    found = layer_alignment(layer, x)
    assert found.directions == 10
    assert found.misalignment == pytest.approx(
        float(((b.diagonal() * b.inverse().diagonal()).sqrt() - 1).sum())
    )
    assert found.energy == pytest.approx(float(b.trace() / weight.square().sum() / (10 / 30)))
    assert_close(found.sigma, values.flip(0).sqrt())
    assert_close(found.transfer, (weight @ vectors.flip(1)).square().mean(0).sqrt())


def test_each_group_is_compared_with_its_own_inputs():
    layer, scales = nn.Conv1d(32, 256, 1, groups=2), 0.7 ** torch.arange(16.0)
    bases = torch.linalg.qr(torch.randn(2, 16, 16)).Q
    x = (torch.randn(2, 4000, 16) * scales @ bases).transpose(0, 1).reshape(4000, 32, 1)
    assert 0.7 < layer_alignment(layer, x).ratio < 1.3
    layer.weight.data = (torch.randn(2, 128, 16) * scales @ bases).reshape(256, 16, 1)
    assert layer_alignment(layer, x).ratio < 0.05


def test_undefined_figures_are_nan():
    assert math.isnan(layer_alignment(nn.Linear(5, 3), torch.randn(20, 5)).ratio)
    assert math.isnan(layer_alignment(nn.Linear(5, 30), torch.ones(20, 5)).energy)
