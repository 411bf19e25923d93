import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lightning_nnlab import nn as layers
from lightning_nnlab.nn import Rational, Snake, activation, parameter_groups, swap_activations


def test_activations_by_name_are_torchs_own_or_ours():
    assert type(activation("rrelu")) is nn.RReLU
    assert activation("prelu", 5).weight.shape == activation("swish", 5).beta.shape == (5,)
    assert activation("sine").omega == 1
    with pytest.raises(ValueError, match=r"activation must be one of .*'snake'.* got 'Snake'"):
        activation("Snake")


def test_weight_decay_moves_weights_and_no_shape():
    linear = nn.Linear(3, 3)
    shapes = [Snake(3), Rational(), layers.Swish(), nn.PReLU(), layers.PreBias(3)]
    model = nn.Sequential(*shapes, layers.SkipInit(linear, 0.5), layers.RescaleBlock(linear, 1, 1))
    nn.init.ones_(model[4].bias)
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    optimizer = torch.optim.AdamW(parameter_groups(model, 0.5), lr=1.0)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    for name, parameter in model.named_parameters():
        assert_close(parameter.detach(), before[name] * (0.5 if "branch" in name else 1))
    assert parameter_groups(model, 0.5, decay_vectors=False)[0]["params"] == [linear.weight]


def test_swapping_a_resnet_gives_channels_only_where_they_are_fixed():
    from torchvision.models.resnet import Bottleneck

    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(True), Bottleneck(8, 2), nn.Sigmoid()).double()
    model[2].bn1.eval()
    x, state = torch.randn(2, 3, 4, 4, dtype=torch.float64), copy.deepcopy(model.state_dict())
    assert swap_activations(model, "snake", example=x, a=2.0) == ["1", "2.relu"]
    assert (model[1].channels, model[2].relu.channels, model[1].a.dtype) == (8, None, torch.float64)
    assert model.training and not model[2].bn1.training
    assert_close({key: model.state_dict()[key] for key in state}, state, atol=0, rtol=0)
    model(x).sum().backward()
    assert model[2].relu.a.grad != 0
    assert swap_activations(model, Rational, old=["sigmoid"]) == ["3"]


def test_a_module_in_two_places_is_replaced_in_both():
    model = nn.Sequential(*[nn.ReLU()] * 2)
    assert swap_activations(model, "rational") == ["0", "1"]
    assert model[0] is model[1] and isinstance(model[1], Rational)


@pytest.mark.parametrize("new", ["snake", "prelu"])
@pytest.mark.parametrize("given", ["relu", nn.GELU()])
def test_a_transformer_uses_the_new_activation_in_evaluation_and_in_copies(given, new):
    torch.manual_seed(0)
    model = nn.Transformer(8, 2, 1, 1, 16, dropout=0.0, activation=given, batch_first=True)
    inputs = torch.randn(2, 5, 8), torch.randn(2, 5, 8)
    masks = {"src_key_padding_mask": torch.arange(5) >= torch.tensor([[5], [4]])}
    before = model(*inputs, **masks)
    assert len(swap_activations(model, new, example=inputs)) == 2
    after = model(*inputs, **masks)
    assert not torch.allclose(before, after, atol=1e-3)
    with torch.no_grad():
        assert_close(copy.deepcopy(model).eval()(*inputs, **masks), after)
    assert model.decoder.layers[0].activation is dict(model.named_modules())["decoder.layers.0.activation"]
    assert len(list(model.decoder.layers[0].activation.parameters())) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"new": "snek"}, "activation must be one of"),
        ({"new": Snake()}, "its own"),
        ({"new": "snake", "old": "tanh"}, "no activation module"),
        ({"new": "snake", "example": torch.zeros(1, 9)}, "shapes cannot be multiplied"),
        ({"new": iter([Snake(), None]).__next__}, "must build"),
    ],
)
def test_a_failed_swap_changes_nothing(arguments, message):
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.ReLU())
    before = list(model)
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        swap_activations(model, **arguments)
    assert list(model) == before and model.training and not model[1]._forward_hooks
