from statistics import fmean

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lightning_nnlab._methods.batch_norm.drift import drift_from_moments, sample_moments
from lightning_nnlab.functional import batch_norm_drift


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("shift", "scale"), [(0.5, 1), (0, 3), (0, 0.3), (-2, 2)])
def test_the_value_on_a_known_change(shift, scale):
    expected = ((shift**2 + (scale - 1) ** 2) / scale) ** 0.5
    found = batch_norm_drift(nn.BatchNorm2d(16), shift + scale * torch.randn(512, 16, 4, 4))
    assert found.drift == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("samples", [2, 4, 16, 128])
@pytest.mark.parametrize("shape", [(), (8, 8)])
def test_sampling_noise_is_not_drift(samples, shape):
    """The positions of a sample are all alike here, so counting them as independent would understate the noise."""
    batches = [torch.randn(samples, 32, *[1] * len(shape)).expand(-1, -1, *shape) for _ in range(40)]
    found = [batch_norm_drift(nn.BatchNorm1d(32), x) for x in batches]
    naive = fmean(float(x.mean(0).square().mean().sqrt()) for x in batches)
    assert fmean(x.drift for x in found) < 0.6 * naive
    assert all(x.drift < 2 * x.noise for x in found)


def test_a_large_mean_in_low_precision_sums():
    layer = nn.BatchNorm1d(4, eps=1e-9)
    layer.running_mean += 1000
    layer.running_var *= 0.01
    assert batch_norm_drift(layer, 1000 + 0.1 * torch.randn(4096, 4)).drift < 0.05
    assert batch_norm_drift(
        nn.BatchNorm1d(4), (torch.randn(4096, 4, 64) + 1).bfloat16()
    ).drift == pytest.approx(1, rel=0.01)


def test_batches_about_different_centres_pool_exactly():
    x, zero, centre = torch.randn(40, 3, 5).double() + 1, torch.zeros(3), torch.tensor([1.0, -2, 3]).double()
    parts = [(0.0, sample_moments(x[:15], zero)), (centre, sample_moments(x[15:], centre))]
    pooled = drift_from_moments(parts, torch.ones(3), 1e-5)
    assert_close(tuple(pooled), tuple(batch_norm_drift(nn.BatchNorm1d(3), x)))


def test_sorted_batches_count_as_noise():
    batches = [
        (0.0, sample_moments(torch.randn(64) + 0.1 * torch.randn(100, 64), torch.zeros(64))) for _ in range(4)
    ]
    clustered, independent = (
        drift_from_moments(batches, torch.ones(64), 1e-5, flag) for flag in (True, False)
    )
    assert clustered.drift < 2 * clustered.noise and independent.drift > 5 * independent.noise


def test_bad_input():
    with pytest.raises(TypeError, match="tracks running statistics"):
        batch_norm_drift(nn.BatchNorm1d(3, track_running_stats=False), torch.randn(4, 3))
    with pytest.raises(ValueError, match="2 or more, 3"):
        batch_norm_drift(nn.BatchNorm1d(3), torch.randn(1, 3))
