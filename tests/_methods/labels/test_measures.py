import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_nnlab._methods.labels.measures import critical_sample_ratio, gini, loss_sensitivity
from tests import kit


def test_gini_is_half_the_relative_mean_difference():
    values = torch.rand(50, generator=torch.Generator().manual_seed(0)).double() ** 3
    assert gini(values) == pytest.approx(float((values[:, None] - values).abs().mean() / (2 * values.mean())))
    assert gini(torch.zeros(3)) == 0


@pytest.mark.parametrize("values", [[], [1.0, -1.0], [1.0, math.nan], [math.inf]])
def test_gini_refuses(values):
    with pytest.raises(ValueError, match="values must be"):
        gini(torch.tensor(values))


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize("scale", [1, 1000])
def test_the_ratio_of_a_linear_model_is_known(outputs, scale):
    """A point can be flipped exactly when its margin is below radius × ‖w‖₁, however sure the model is."""
    torch.manual_seed(0)
    model, x = nn.Linear(4, outputs), torch.randn(500, 4)
    with torch.no_grad():
        model.weight *= scale
        signs = torch.tensor([-1.0, 1.0][-outputs:])
        exact = float(((model(x) @ signs).abs() < 0.3 * (signs @ model.weight).abs().sum()).float().mean())
    assert 0.2 < exact < 0.8
    assert exact - 0.01 <= critical_sample_ratio(model, x, 0.3, batch_size=128) <= exact + 1e-6


def test_the_search_leaves_the_model_and_the_generator_alone():
    model, x = kit.Net(), kit.blobs().tensors[0]
    model.net[1].eval()
    before, state = kit.weights(model), torch.get_rng_state()
    with torch.inference_mode():
        first = critical_sample_ratio(model, x.clone(), 0.5)
    assert first == critical_sample_ratio(model, x, 0.5) and critical_sample_ratio(model, x, 0) == 0
    torch.testing.assert_close(kit.weights(model), before, rtol=0, atol=0)
    assert model.training and not model.net[1].training and all(p.grad is None for p in model.parameters())
    assert torch.equal(state, torch.get_rng_state())
    assert math.isnan(critical_sample_ratio(model, x * math.nan, 0.5))


def test_sensitivity_equals_finite_differences_of_real_training():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3)).double()
    x, y, before = torch.randn(5, 2).double(), torch.tensor([0, 1, 2, 0, 1]), kit.weights(model)

    def losses(inputs):
        trained, found = copy.deepcopy(model), []
        optimizer = torch.optim.SGD(trained.parameters(), 0.5)
        for _ in range(4):
            optimizer.zero_grad()
            F.cross_entropy(trained(inputs), y).backward()
            optimizer.step()
            found.append(F.cross_entropy(trained(inputs), y).detach())
        return torch.stack(found)

    nudges = 1e-6 * torch.eye(10).double().view(10, 5, 2)
    norms = torch.stack([(losses(x + h) - losses(x - h)) / 2e-6 for h in nudges]).view(5, 2, 4).abs().sum(1)
    torch.testing.assert_close(loss_sensitivity(model, x, y, steps=4, lr=0.5, every=1), norms.mean(1))
    torch.testing.assert_close(
        loss_sensitivity(model, x, y, steps=4, lr=0.5, every=2), norms[:, 1::2].mean(1)
    )
    torch.testing.assert_close(kit.weights(model), before, rtol=0, atol=0)


def test_sensitivity_is_more_unequal_on_real_labels():
    x, y = kit.digits()[0][:300]
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 10))
    real, random = (
        gini(loss_sensitivity(model, x, labels, steps=100, lr=0.3, batch_size=100, every=50))
        for labels in (y, y[torch.randperm(300)])
    )
    assert real > random + 0.1


def test_bad_arguments_are_named():
    model = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="inputs must be floats"):
        critical_sample_ratio(model, torch.ones(3, 2).long(), 0.1)
    with pytest.raises(ValueError, match="radius"):
        critical_sample_ratio(model, torch.ones(3, 2), -1)
    with pytest.raises(ValueError, match="must return logits"):
        critical_sample_ratio(lambda x: (x,), torch.ones(3, 2), 1)
    with pytest.raises(ValueError, match="labels must be 3 class indices"):
        loss_sensitivity(model, torch.ones(3, 2), torch.ones(3))
