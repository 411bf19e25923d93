"""`signal_profile` against theory, dense float64 statistics and planted faults."""

import copy
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torchvision.models.resnet import Bottleneck

from lightning_nnlab._methods.signal import profile
from lightning_nnlab._methods.signal.trace import SignalTrace
from lightning_nnlab.nn import Rational, RescaleBlock, ResidualNetwork, Sine, SkipInit, Snake, Swish
from lightning_nnlab.nn.residual_network import SCHEMES


def signal_profile(model, batches, *args, **kwargs):
    """The function under test, which here also takes a lone batch."""
    lone = isinstance(batches, (torch.Tensor, dict))
    return profile.signal_profile(model, [batches] if lone else batches, *args, **kwargs)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Written(nn.Module):
    """A module whose forward is `function(self, *inputs)`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def of_kind(profile, kind):
    return [point for point in profile.values() if point.kind == kind]


def dead(profile):
    return {name: point.dead for name, point in profile.items() if point.dead}


def rms(x):
    return float(x.detach().double().square().mean().sqrt())


def biased(values, inputs=6):
    layer = nn.Linear(inputs, len(values))
    layer.bias.data = torch.tensor(values, dtype=torch.float32)
    return layer


def sandwich(function, biases):
    return Written(lambda m, x: m.b(function(m.a(x))), a=biased(biases), b=nn.Linear(len(biases), 2))


def stream(scheme, depth, activation="relu"):
    net = ResidualNetwork(400, 2, depth, 400, scheme, activation=activation, branch_layers=1)
    return of_kind(signal_profile(net, torch.randn(400, 400)), "residual")


def test_variance_doubles_at_each_block_without_normalisation():
    for block, point in enumerate(stream("none", 12), 1):
        assert math.log2(point.variance + point.squared_mean) == pytest.approx(block, abs=0.6)
        assert point.branch_ratio == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(("activation", "mean_share"), [("identity", 0), ("relu", 1 / math.pi)])
def test_variance_grows_by_one_at_each_block_with_batch_norm(activation, mean_share):
    for block, point in enumerate(stream("batch_norm", 20, activation), 1):
        assert point.variance == pytest.approx(1 + block * (1 - mean_share), rel=0.05)
        assert point.squared_mean == pytest.approx(block * mean_share, rel=0.2, abs=0.01)
        assert point.branch_ratio == pytest.approx(block**-0.5, rel=0.08)


def test_dead_units_in_a_bottleneck_with_its_shared_in_place_relu():
    block = Bottleneck(32, 8)
    block.bn1.bias.data[[1, 5]] = block.bn2.bias.data[2] = block.bn3.bias.data[[0, 17, 31]] = -50
    profile = signal_profile(block, torch.randn(250, 32, 4, 4))
    assert dead(profile) == {"relu": [1, 5], "relu#2": [2], "relu#3": [0, 17, 31]}
    assert [point.source for point in of_kind(profile, "activation")] == ["bn1", "bn2", "bn3"]


@pytest.mark.parametrize("activation", ["relu", "gelu"])
@pytest.mark.parametrize(
    ("batch_first", "norm_first", "training"), [(True, False, False), (False, True, True)]
)
def test_dead_units_in_a_transformer_layer(activation, batch_first, norm_first, training):
    layer = nn.TransformerEncoderLayer(
        8, 2, 24, 0.1, activation, batch_first=batch_first, norm_first=norm_first
    )
    layer.linear1.bias.data[[0, 7, 23]] = -10
    profile = signal_profile(
        layer.train(training), torch.randn(11, 24, 24, 8).unbind()
    )  # 24 tokens, 24 units
    assert dead(profile) == {activation: [0, 7, 23]}
    assert [point.source for point in of_kind(profile, "residual")] == ["self_attn", "linear2"]


def tanh_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))))


RECTIFIERS = {
    "functional": F.relu,
    "in_place": lambda x: x.relu_(),
    "keyword": lambda x: torch.relu(input=x),
    "clamp": lambda x: x.clamp(min=0),
    "relu6": nn.ReLU6(),
    "gelu": F.gelu,
    "silu": nn.SiLU(inplace=True),
    "mish": F.mish,
    "hardswish": F.hardswish,
    "softplus": F.softplus,
    "swish": Swish(),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "tanh_gelu": tanh_gelu,
}


@pytest.mark.parametrize("name", RECTIFIERS)
def test_a_rectifier_is_dead_when_near_silent_and_not_when_always_on(name):
    profile = signal_profile(sandwich(RECTIFIERS[name], [0, -12, 0, 3, -0.5]), torch.randn(250, 5, 6))
    (point,) = of_kind(profile, "activation")
    assert (point.units, point.dead, point.saturated) == (5, [1], [])


def test_a_gelu_that_is_always_a_little_negative_still_works():
    net = sandwich(F.gelu, [-1.0, 0.0])
    net.a.weight.data *= 0.1
    assert not dead(signal_profile(net, torch.randn(1000, 6)))


@pytest.mark.parametrize(
    ("function", "expected"),
    [(torch.tanh, [1, 3]), (torch.sigmoid, [1, 3]), (F.hardtanh, [1, 3]), (F.elu, [1]), (F.relu6, [3])],
)
def test_saturated_units(function, expected):
    (point,) = of_kind(signal_profile(sandwich(function, [0, -12, 0, 12]), torch.randn(64, 6)), "activation")
    assert point.saturated == expected and not point.dead


def test_an_output_probability_and_a_hinge_loss_are_not_hidden_units():
    net = Written(lambda m, x: (m.a(x).sigmoid(), F.relu(1 - m.a(x))), a=biased([50, 50]))
    assert not of_kind(signal_profile(net, torch.randn(8, 6)), "activation")


def test_dormant_units_follow_the_published_score():
    net, x = sandwich(F.leaky_relu, [0.0] * 8), torch.randn(200, 6)
    net.a.weight.data *= torch.tensor([1, 0.001, 1, 0.05, 1, 1, 0, 1])[:, None]
    size = F.leaky_relu(net.a(x)).abs().mean(0)
    for limit, count in [(0.025, 2), (0.1, 3)]:
        point = signal_profile(net, x, dormant_below=limit, min_samples=200)["leaky_relu"]
        assert point.dormant == (size / size.mean() <= limit).nonzero().flatten().tolist()
        assert len(point.dormant) == count and point.dead == [6]


def test_too_few_samples_make_a_unit_silent_and_not_dead():
    net = sandwich(F.relu, [0, -50])
    few, many = (signal_profile(net, torch.randn(count, 10, 6).unbind())["relu"] for count in (99, 100))
    assert (few.dead, few.silent, many.dead, many.silent) == ([], [1], [1], [])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_subsample_misses_neither_one_firing_nor_one_nan(layout):
    net = nn.Sequential(nn.Conv2d(1, 4, 1), nn.ReLU()).to(memory_format=layout)
    net[0].weight.data.fill_(1)
    net[0].bias.data = torch.tensor([0.0, -50, -500, 0])
    x = torch.randn(250, 1, 16, 16)
    x[77, 0, 3, 9] = 100
    assert dead(signal_profile(net, x)) == {"1": [2]}
    x[77, 0, 3, 9] = math.nan
    assert not signal_profile(net, x)["0"].finite


@pytest.mark.parametrize(("samples", "tolerance"), [(8, 1e-4), (512, 0.05)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_moments_are_those_of_a_dense_calculation(samples, tolerance, dtype):
    net = nn.Sequential(nn.Conv2d(3, 16, 3)).to(dtype)
    net[0].bias.data += 30
    x = torch.randn(samples, 3, 8, 8).to(dtype)
    x[: samples // 2] += 2  # two batches that differ
    y = net(x).detach().double()
    point = signal_profile(net, x.chunk(2))["0"]
    assert point.variance == pytest.approx(float(y.var((0, 2, 3), correction=0).mean()), rel=tolerance)
    assert point.squared_mean == pytest.approx(float(y.mean((0, 2, 3)).square().mean()), rel=tolerance)


@pytest.mark.parametrize(
    "rearrange",
    [
        lambda x: x.transpose(1, 2),
        lambda x: x.permute(2, 0, 1).contiguous(),
        lambda x: x.mT * 2,
        lambda x: x.reshape(-1, 4),
        lambda x: x.mT.reshape(-1, 4, 2, 2),
        lambda x: x[:, 0],
        lambda x: x.mean(1),
        lambda x: x[None],
    ],
)
def test_units_are_followed_through_a_change_of_shape(rearrange):
    net = nn.Sequential(biased([0, 0, -50, 0]), Written(lambda _, x: rearrange(x)), nn.ReLU())
    assert dead(signal_profile(net, torch.randn(4, 4, 6), min_samples=1)) == {"2": [2]}


def test_a_loop_is_one_point_and_its_gates_are_separate():
    def run(m, x):
        state = torch.zeros(len(x), 3)
        for step in x.unbind(1):
            gate, new = (m.a(step) + m.b(state)).chunk(2, 1)
            state = gate.tanh() * new.tanh()
        return m.b(state)

    net = Written(run, a=biased([0, 30, 0, 0, 0, 30]), b=nn.Linear(3, 6))
    profile = signal_profile(net, torch.randn(16, 40, 6))
    assert {name: x.saturated for name, x in profile.items() if x.kind != "layer"} == {
        "tanh": [1],
        "tanh#2": [2],
    }


def in_place(skip, branch):
    branch += skip
    return branch


@pytest.mark.parametrize(
    ("combine", "scale"),
    [
        (lambda x, f: x + f, 1),
        (lambda x, f: f + x, 1),
        (in_place, 1),
        (lambda x, f: x.clone().add_(f), 1),
        (lambda x, f: torch.add(x, f, alpha=0.1), 0.1),
        (lambda x, f: 0.5 * x + f * 0.1, 0.2),
        (lambda x, f: x.double() + f, 1),
    ],
)
@pytest.mark.parametrize("projected", [False, True])
def test_the_branch_ratio_of_any_residual_sum(combine, scale, projected):
    shortcut = nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6)) if projected else nn.Identity()
    branch = nn.Sequential(nn.Linear(6, 9), nn.ReLU(), nn.Linear(9, 6))
    net, x = Written(lambda m, x: combine(m.p(x), m.f(x)), p=shortcut, f=branch), torch.randn(5, 7, 6)
    (point,) = of_kind(signal_profile(net, x), "residual")
    assert point.branch_ratio == pytest.approx(scale * rms(branch(x)) / rms(shortcut(x)), rel=1e-5)


@pytest.mark.parametrize("position", ["parameter", "embedding", "input"])
def test_a_positional_code_is_no_skip_path_even_if_added_at_every_layer(position):
    def run(m, x, given):
        codes = {"parameter": m.code, "embedding": m.table(torch.arange(7).expand(5, 7)), "input": given}
        for layer in m.layers:
            x = x + layer(x + codes[position])
        return x

    layers = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))
    net = Written(run, layers=layers, code=nn.Parameter(torch.randn(5, 7, 6)), table=nn.Embedding(7, 6))
    profile = signal_profile(
        net, [(torch.randn(5, 7, 6), torch.randn(5, 7, 6))], forward=lambda batch: net(*batch)
    )
    assert [point.source for point in of_kind(profile, "residual")] == ["layers.0", "layers.1", "layers.2"]


def test_masks_and_parallel_layers_are_no_skip_paths():
    def run(m, x, mask):
        for _ in range(3):
            x = (m.a(x) @ m.b(x).mT + mask).softmax(-1) @ (m.a(x) + m.b(x))
        return x

    net = Written(run, a=nn.Linear(6, 6), b=nn.Linear(6, 6))
    profile = signal_profile(net, [(torch.randn(5, 6, 6), torch.zeros(5, 6, 6))], forward=lambda x: net(*x))
    assert not of_kind(profile, "residual")


def test_a_hugging_face_model_with_a_hand_written_gelu():
    from transformers import GPT2Config, GPT2Model

    net = GPT2Model(GPT2Config(vocab_size=30, n_embd=8, n_layer=2, n_head=2))
    net.h[1].mlp.c_fc.bias.data[[3, 4]] = -8
    profile = signal_profile(net, {"input_ids": torch.randint(30, (250, 7))})
    assert dead(profile) == {"h.1.mlp.act": [3, 4]}
    assert [x.name for x in of_kind(profile, "residual")] == ["h.0:add", "h.0:add#2", "h.1:add", "h.1:add#2"]
    assert not any(point.saturated for point in profile.values())


@pytest.mark.parametrize("activation", [Snake(4, dim=-1), Sine(), Rational(), Swish(4, 0.05, dim=-1)])
def test_the_packages_activations_are_single_points_that_stay_alive(activation):
    net, x = nn.Sequential(biased([0, -20, 0, 20]), activation, nn.Linear(4, 2)), torch.randn(250, 2, 6)
    profile = signal_profile(net, x, min_samples=1)
    assert list(profile) == ["0", "1", "2"] and not profile["1"].dead and not profile["1"].saturated
    expected = net[:2](x).detach().var((0, 1), correction=0).mean()
    assert profile["1"].variance == pytest.approx(float(expected), rel=1e-4)


def test_the_packages_blocks_report_their_scaled_paths():
    branch, x = nn.Linear(6, 6), torch.randn(32, 6)
    plain = rms(branch(x)) / rms(x)
    for block, scale in [
        (SkipInit(branch), 0),
        (SkipInit(branch, 0.3), 0.3),
        (RescaleBlock(branch, 1, 4), 0.5),
    ]:
        assert signal_profile(block, x)["add"].branch_ratio == pytest.approx(scale * plain, rel=1e-5)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_block_of_a_residual_network_is_found_and_nothing_changes(scheme):
    net = ResidualNetwork(3, 2, 4, [4, 6], scheme, "conv", branch_layers=1)
    batches, twin, state = torch.randn(8, 2, 3, 4, 4).unbind(), copy.deepcopy(net), torch.get_rng_state()
    sums = of_kind(signal_profile(net, batches), "residual")
    assert [(x.name, x.units) for x in sums] == [(f"blocks.{i}:add", 4 + i // 2 * 2) for i in range(4)]
    assert torch.equal(state, torch.get_rng_state())
    for each in (net, twin):
        each(batches[0])
    assert_close(net.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_selecting_a_layer_brings_the_activation_that_it_feeds():
    net = nn.Sequential(nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 6), nn.ReLU())
    assert list(signal_profile(net, torch.randn(4, 6), "2")) == ["2", "3"]


def test_a_thousand_layers():
    net = nn.Sequential(*(SkipInit(nn.Linear(4, 4), 0.01) for _ in range(1000)))
    assert [x.depth for x in of_kind(signal_profile(net, torch.randn(4, 4)), "residual")] == [*range(1, 1001)]


def test_the_trace_keeps_no_activation_alive():
    net = nn.Sequential(nn.Linear(6, 6), nn.ReLU())
    with (trace := SignalTrace(dict(net.named_modules()), {"0", "1"})).running():
        output = weakref.ref(net(torch.randn(4, 6)))
        assert output() is None
    assert len(trace.readings()) == 2


def test_errors_name_their_cause_and_leave_nothing_behind():
    net = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(5, 5))
    with pytest.raises(RuntimeError, match="shapes"):
        signal_profile(net, torch.randn(4, 6))
    assert not net[0].num_batches_tracked and not net[1]._forward_hooks
    assert not torch._C._len_torch_function_stack()
    with pytest.raises(ValueError, match="batches is empty"):
        signal_profile(net, [])
    with pytest.raises(ValueError, match="min_samples"):
        signal_profile(net, [], min_samples=0)
