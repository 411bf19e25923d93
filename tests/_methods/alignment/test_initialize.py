import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from lightning_nnlab._torch.trained import looks_trained
from lightning_nnlab.functional import aligned_init_, layer_alignment
from tests import kit
from tests.conformance import promises


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def correlated(count=400, width=6):
    return torch.randn(count, width) @ torch.randn(width, width) + 2


def expected(weight, rows, f):
    """W·f(Σ^½) at W's norm, by way of a dense float64 covariance."""
    values, vectors = torch.linalg.eigh(torch.cov(rows.double().T, correction=0))
    values = values.clamp(min=0)
    new = weight.detach().double().flatten(1) @ (vectors * f((values / values.mean()).sqrt())) @ vectors.T
    return (new * weight.norm() / new.norm()).view_as(weight).float().detach()


@pytest.mark.parametrize(
    ("transfer", "f"),
    [
        ("whiten", lambda s: (s * s + 1) ** -0.5),
        ("peaked", lambda s: (s + 0.1) / (s * s + 1)),
        (torch.exp,) * 2,
    ],
)
def test_layer_after_layer(transfer, f):
    model = nn.Sequential(nn.Linear(6, 9), nn.BatchNorm1d(9), nn.ReLU(), nn.Dropout(), nn.Linear(9, 5))
    x, before, state = correlated().sort(0).values, copy.deepcopy(model), promises.random_state()
    assert aligned_init_(model, iter(x.split([100, 1, 299])), transfer=transfer) == ["0", "4"]
    assert_close(model[0].weight, expected(before[0].weight, x, f))
    hidden = F.batch_norm(model[0](x), None, None, training=True).relu().detach()
    assert_close(model[4].weight, expected(before[4].weight, hidden, f), rtol=1e-4, atol=1e-5)
    for name, value in before.state_dict().items():
        assert name in ("0.weight", "4.weight") or torch.equal(model.state_dict()[name], value)
    assert model.training and promises.random_state() == state


def test_a_grouped_convolution_and_fewer_samples_than_dimensions():
    layer, x = nn.Conv2d(4, 6, 3, groups=2), torch.randn(3, 4, 4, 4)
    before = layer.weight.clone()
    aligned_init_(layer, [x], transfer="whiten")
    for group in range(2):
        rows = F.unfold(x[:, 2 * group : 2 * group + 2], 3).mT.flatten(0, 1)
        filters = slice(3 * group, 3 * group + 3)
        assert_close(layer.weight[filters], expected(before[filters], rows, lambda s: (s * s + 1) ** -0.5))


def test_the_result_is_aligned_whatever_the_batch_size():
    x = kit.digits()[0].tensors[0][:256]
    layer = nn.Conv2d(1, 512, 3)
    other = copy.deepcopy(layer)
    assert layer_alignment(layer, x).ratio > 0.5
    aligned_init_(layer, x.split(100), transfer=lambda sigma: sigma)
    aligned_init_(other, x.split(7), transfer=lambda sigma: sigma)
    assert layer_alignment(layer, x).ratio < 0.1 and torch.equal(layer.weight, other.weight)


@pytest.mark.parametrize("as_dict", [False, True])
def test_filters_drawn_like_a_trained_networks(as_dict):
    teacher, model = (nn.Sequential(nn.Linear(6, width), nn.Linear(width, 2)) for width in (10, 20_000))
    teacher[0].weight.data = correlated(10)
    norm = model[0].weight.norm()
    assert aligned_init_(model, like=teacher.state_dict() if as_dict else teacher) == ["0"]
    moments = [(w.T @ w / w.square().sum()).detach() for w in (model[0].weight, teacher[0].weight)]
    assert_close(*moments, atol=0.01, rtol=0)
    assert_close(model[0].weight.norm(), norm)
    with pytest.raises(ValueError, match="no weight for 1"):
        aligned_init_(model, like=teacher, modules="1")
    with pytest.raises(ValueError, match="none of the layers"):
        aligned_init_(model, like={"other.weight": torch.ones(2, 2)}, overwrite=True)


def test_frozen_tied_parametrised_and_zero_weights_are_kept():
    model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(6)))
    model[0].requires_grad_(False)
    model[2].weight = model[1].weight
    nn.utils.parametrizations.weight_norm(model[3])
    nn.init.zeros_(model[5].weight)
    before = kit.weights(model)
    aligned_init_(model, [correlated()])
    assert [name for name, x in model.state_dict().items() if not torch.equal(x, before[name])] == [
        "4.weight"
    ]
    with pytest.raises(ValueError, match="selects no Linear"):
        aligned_init_(model, [correlated()], modules="0")


def test_fresh_weights_never_look_trained():
    inits = nn.init.kaiming_normal_, nn.init.xavier_uniform_, nn.init.orthogonal_, nn.init.zeros_
    for shape in [(1, 9), (2, 500), (3, 3), (8, 1, 3, 3), (32, 3, 3, 3), (64, 64), (300, 2), (10, 128)]:
        assert not any(looks_trained(init(torch.empty(shape))) for init in inits for _ in range(25)), shape


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.Identity])
def test_trained_weights_are_not_overwritten(norm):
    model, (x, y) = kit.conv_net(10, 16, norm), kit.digits()[0].tensors
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for rows in torch.arange(1280).split(32):
        optimizer.zero_grad()
        F.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    before = kit.weights(model)
    with pytest.raises(ValueError, match="look trained"):
        aligned_init_(model, [x[:64]])
    promises.assert_identical(kit.weights(model), before)
    assert aligned_init_(model, [x[:64]], overwrite=True)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_failure_at_a_later_layer_undoes_the_earlier(error):
    def fail(*_):
        raise error

    model = kit.conv_net()
    model[5].register_forward_hook(fail)
    before = promises.everything(model)
    with pytest.raises(error):
        aligned_init_(model, [kit.blobs().tensors[0]])
    promises.assert_identical(promises.everything(model), before)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, "either batches or like"),
        ({"batches": []}, "empty"),
        ({"batches": [torch.full((4, 6), torch.nan)]}, "not finite"),
        ({"batches": [torch.eye(6)], "transfer": "linear"}, "transfer must be one of"),
        ({"batches": [torch.eye(6)], "transfer": torch.reciprocal}, "σ can be 0"),
    ],
)
def test_bad_input(arguments, words):
    layer = nn.Linear(6, 3)
    before = kit.weights(layer)
    with pytest.raises(ValueError, match=words):
        aligned_init_(layer, **arguments)
    promises.assert_identical(kit.weights(layer), before)


def test_a_network_built_with_the_same_seed_gets_new_filters():
    torch.manual_seed(0)
    model = nn.Linear(256, 64)
    teacher = copy.deepcopy(model)
    teacher.weight.data += 0.01 * torch.randn(64, 256)
    aligned_init_(model, like=teacher)
    assert abs(torch.cosine_similarity(model.weight, teacher.weight).mean()) < 0.1
