import copy
import math
import signal

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lightning_nnlab._methods.retraining import shrink
from lightning_nnlab.functional import shrink_and_perturb_
from tests import kit
from tests.conformance.promises import restoring_ctrl_c


def noise_of(model, **options):
    """What was added, when nothing is kept and the noise is at full scale."""
    shrink_and_perturb_(model, 0.0, 1.0, **options)
    return model


def test_the_rule_is_linear_in_both_numbers():
    model = kit.Net().net
    before, noise = kit.weights(model), kit.weights(noise_of(copy.deepcopy(model), seed=3))
    shrink_and_perturb_(model, 0.6, 0.1, seed=3)
    for name, parameter in model.named_parameters():
        assert_close(
            parameter.double(), 0.6 * before[name].double() + 0.1 * noise[name].double(), rtol=0, atol=1e-7
        )


def test_init_noise_is_a_fresh_layer_and_gaussian_noise_is_standard():
    weight = noise_of(nn.Linear(400, 300)).weight
    assert weight.abs().max() <= 1 / 20 and weight.std().item() == pytest.approx(
        1 / math.sqrt(3 * 400), rel=0.02
    )
    assert noise_of(nn.Linear(400, 300), noise="gaussian").weight.std().item() == pytest.approx(1, rel=0.02)


def test_batch_norm_moves_towards_1_and_0_and_keeps_its_buffers():
    layer = nn.BatchNorm1d(3)
    layer(torch.randn(8, 3))
    nn.init.constant_(layer.weight, 2), nn.init.constant_(layer.bias, 2)
    before = kit.weights(layer)
    shrink_and_perturb_(layer, 0.5, 0.25)
    assert_close(kit.weights(layer), before | {"weight": torch.full((3,), 1.25), "bias": torch.ones(3)})


def test_frozen_parameters_stay_and_tied_ones_change_once():
    model = nn.Sequential(
        nn.Embedding(5, 4), nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 5, bias=False)
    )
    model[2].weight = model[0].weight
    before = kit.weights(model)
    assert shrink_and_perturb_(model, 0.5, 0.0) == ["0.weight"]
    assert_close(kit.weights(model), before | {key: before[key] / 2 for key in ("0.weight", "2.weight")})


@pytest.mark.parametrize("modules", ["8", ["8"], "[6-9]", nn.Linear, "Linear", "torch.nn.Linear"])
def test_selection(modules):
    assert shrink_and_perturb_(kit.conv_net(), modules=modules) == ["8.weight", "8.bias"]


def test_the_noise_depends_on_the_seed_and_name_alone():
    state = torch.get_rng_state()
    first, second = (
        noise_of(kit.Net(seed=seed).net, modules=modules) for seed, modules in [(0, None), (1, "3")]
    )
    assert torch.equal(first[3].weight, second[3].weight) and torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(first[3].weight, noise_of(second, seed=1)[3].weight)


def test_layers_without_reset_parameters():
    model = nn.TransformerEncoderLayer(64, 4)
    model.token = nn.Parameter(0.02 * torch.randn(4096))
    attention = noise_of(model).self_attn
    assert attention.in_proj_weight.std().item() == pytest.approx(math.sqrt(2 / (64 + 192)), rel=0.03)
    assert not attention.in_proj_bias.any()
    assert model.token.std().item() == pytest.approx(0.02, rel=0.1)


def test_an_initialiser_that_reaches_into_children_does_not_touch_the_model():
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.child = nn.Parameter(torch.ones(2)), nn.Linear(2, 2)

        def reset_parameters(self):
            nn.init.ones_(self.gain), nn.init.constant_(self.child.weight, 7)

    model = Parent()
    before = model.child.weight.detach().clone()
    shrink_and_perturb_(model, 1.0, 1e-9)
    assert_close(model.child.weight, before)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.LSTM(3, 4),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 4)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Conv1d(3, 4, 2)),
        lambda: nn.Linear(3, 4, dtype=torch.complex64),
        lambda: nn.Linear(3, 4, dtype=torch.bfloat16),
        lambda: nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last),
    ],
)
def test_unusual_layers(build):
    model = build()
    before = [parameter.detach().clone() for parameter in model.parameters()]
    shrink_and_perturb_(model, 0.5, 1e-4)
    for old, new in zip(before, model.parameters(), strict=True):
        assert new.stride() == old.stride()
        assert_close(new, old / 2, atol=2e-3, rtol=0)


@pytest.mark.parametrize("noise", ["init", "gaussian"])
def test_an_embeddings_padding_row_stays_zero(noise):
    weight = noise_of(nn.Embedding(4, 8, padding_idx=2), noise=noise).weight
    assert weight.abs().sum(1).bool().tolist() == [True, True, False, True]


def test_a_hugging_face_model_gets_its_own_initialisation():
    from tests.conformance.setups import TextClassifier

    embeddings = noise_of(TextClassifier()).model.distilbert.embeddings
    assert embeddings.position_embeddings.weight.std().item() == pytest.approx(
        0.02, rel=0.1
    )  # torch's would be 1


def test_a_users_init_function_and_model_factory():
    def init(module):
        if isinstance(module, nn.Linear):
            nn.init.constant_(module.weight, 3)

    for noise in (init, lambda: kit.conv_net().apply(init)):
        model = noise_of(kit.conv_net(), noise=noise)
        assert (model[8].weight == 3).all() and (model[1].weight == 1).all()


@pytest.mark.parametrize(
    ("noise", "message"),
    [
        (lambda m: isinstance(m, nn.Linear) and 1 / 0, "fresh initialisation for 8"),
        (
            lambda m: isinstance(m, nn.Linear) and m.weight.fill_(math.inf),
            "8.weight values that are not finite",
        ),
        (lambda: kit.conv_net(classes=5), r"no 8.weight of shape \(4, 32\)"),
        (lambda: None, "must return a model"),
        (nn.init.xavier_uniform_, "a function of one module"),
    ],
)
def test_a_failure_at_the_last_layer_leaves_the_model_as_it_was(noise, message):
    model = kit.conv_net()
    before = kit.weights(model)
    with pytest.raises((RuntimeError, ValueError, TypeError), match=message):
        shrink_and_perturb_(model, noise=noise)
    assert_close(kit.weights(model), before, rtol=0, atol=0)


def test_ctrl_c_waits_for_the_last_layer(monkeypatch):
    edit = shrink.scale_and_add_
    monkeypatch.setattr(shrink, "scale_and_add_", lambda *x: (edit(*x), signal.raise_signal(signal.SIGINT)))
    model = kit.conv_net()
    before = model[8].bias.detach().clone()
    with pytest.raises(KeyboardInterrupt), restoring_ctrl_c():
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
        shrink_and_perturb_(model, 0.5, 0.0)
    assert_close(model[8].bias, before / 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shrink": 1.5}, r"shrink must be in \[0, 1\], got 1.5"),
        ({"shrink": math.nan}, "shrink must be"),
        ({"perturb": -1}, "perturb must be"),
        ({"perturb": "1e-3"}, "perturb must be a number"),
        ({"shrink": 0, "perturb": 0}, "every weight to 0"),
        ({"noise": "normal"}, "noise must be one of"),
        ({"modules": []}, "must not be empty"),
        ({"modules": [nn.Linear(1, 1)]}, "patterns or module types"),
        ({"modules": nn.ReLU}, "nothing to shrink"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        shrink_and_perturb_(kit.conv_net(), **arguments)
