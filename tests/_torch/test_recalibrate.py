import copy
import dataclasses
import io
from collections import defaultdict
from itertools import count

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from lightning_nnlab._torch import feeding
from lightning_nnlab.functional import recalibrate_batch_norm
from lightning_nnlab.models.networks import BasicBlock
from tests import kit
from tests.conformance import promises

both_ways = pytest.mark.parametrize("exact", [True, False])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def norms(model):
    return [layer for layer in model.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]


def statistics(model):
    return [(layer.running_mean.double(), layer.running_var.double()) for layer in norms(model)]


def oracle(model, x):
    """In train mode, on all the data as one float64 batch, each layer normalises by the population."""
    model, found = copy.deepcopy(model).double().eval(), {}
    for layer in norms(model):
        layer.train().register_forward_pre_hook(lambda layer, args: found.update({layer: of(args[0])}))
    model(x.double())
    return [found[layer] for layer in norms(model)]


def of(x):
    rows = x.detach().double().transpose(0, 1).flatten(1)
    return rows.mean(1), rows.var(1, correction=0)


def seen_in_eval(model, batches):
    """The statistics of all that each layer receives, with the statistics that it has."""
    model, inputs = copy.deepcopy(model).double().eval(), defaultdict(list)
    for layer in norms(model):
        layer.register_forward_pre_hook(lambda layer, args: inputs[layer].append(args[0].clone()))
    for batch in batches:
        model(batch.double())
    return [of(torch.cat(inputs[layer])) for layer in norms(model)]


def deep():
    blocks = BasicBlock(4, 4, 1), nn.Dropout(0.5), BasicBlock(4, 6, 2), BasicBlock(6, 6, 1)
    return nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), *blocks)


def by_class():
    x, y = kit.blobs().tensors
    return x[y.argsort(stable=True)] + y.sort().values[:, None, None, None]


@pytest.mark.parametrize("cache_mb", [1024, 0.03, 0])
def test_sorted_uneven_batches_through_a_deep_network(cache_mb):
    model, x = deep(), by_class()
    expected = oracle(model, x)
    moved = recalibrate_batch_norm(model, x.split([24, 40, 1, 29, 2]), cache_mb=cache_mb)
    assert_close(statistics(model), expected, rtol=1e-5, atol=1e-6)
    assert len(moved) == 8 and min(moved.values()) > 0.1
    assert max(recalibrate_batch_norm(model, [x]).values()) < 1e-5


def test_a_torchvision_network_in_float64():
    from torchvision.models.resnet import Bottleneck, ResNet

    model, x = ResNet(Bottleneck, [2, 1, 1, 1], width_per_group=4), torch.randn(6, 3, 12, 12).double()
    model.layer2 = model.layer3 = model.layer4 = model.fc = nn.Identity()
    expected = oracle(model, x)
    recalibrate_batch_norm(model.double(), x.split(4))
    assert_close(statistics(model), expected, rtol=1e-10, atol=1e-12)


def test_one_pass_is_close_on_shuffled_batches_and_not_on_sorted_ones():
    def error(x):
        recalibrate_batch_norm(model, x.split(48), exact=False)
        assert_close(statistics(model)[0], oracle(model, x)[0], rtol=1e-4, atol=1e-5)
        return max(recalibrate_batch_norm(model, [x]).values())

    model = deep()
    assert error(by_class()[torch.randperm(96)]) < 0.05 < error(by_class())


class Counted(nn.Linear):
    calls = 0

    def forward(self, x):
        Counted.calls += 1
        return super().forward(x)


def test_the_work_is_linear_in_depth():
    model = nn.Sequential(*(nn.Sequential(Counted(4, 4), nn.BatchNorm1d(4), nn.Tanh()) for _ in range(20)))
    Counted.calls = 0
    recalibrate_batch_norm(model, torch.randn(64, 4).split(16))
    assert Counted.calls <= 20 * (2 * 4 + 1)  # every layer anew from the input would take 920


@both_ways
def test_batches_count_by_their_size(exact):
    layer = nn.BatchNorm1d(1)
    recalibrate_batch_norm(
        layer, [torch.zeros(64, 1), torch.empty(0, 1), torch.full((2, 1), 10.0)], exact=exact
    )
    assert float(layer.running_mean) == pytest.approx(20 / 66)
    assert float(layer.running_var) == pytest.approx(200 / 66 - (20 / 66) ** 2)


@both_ways
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_large_mean_and_dropout(exact, layout):
    x = (1000 + 0.1 * torch.randn(64, 3, 16, 16)).contiguous(memory_format=layout)
    model = nn.Sequential(nn.Dropout(0.5), nn.BatchNorm2d(3))
    recalibrate_batch_norm(model, x.split(32), exact=exact)
    assert_close(statistics(model), [of(x)], rtol=1e-5, atol=0)


@both_ways
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_accumulates_in_more(exact, dtype):
    x, layer = (3 + torch.randn(4096, 2)).to(dtype), nn.BatchNorm1d(2).to(dtype)
    recalibrate_batch_norm(layer, x.split(64 if exact else 14), exact=exact)
    assert_close(statistics(layer), [of(x)], rtol=torch.finfo(dtype).eps, atol=0)


class Siamese(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3), nn.ReLU(), nn.BatchNorm1d(3))

    def forward(self, x):
        return self.net(x) - self.net(2 * x + 3)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear, self.last = nn.BatchNorm1d(3), nn.Linear(3, 3), nn.BatchNorm1d(3)

    def forward(self, x):
        for _ in range(4):
            x = 3 * self.linear(self.norm(x).relu())
        return self.last(x)


class Routed(Siamese):
    def __init__(self):
        super().__init__()
        self.extra = nn.BatchNorm1d(3)

    def forward(self, x):
        return self.net(self.extra(x) if len(x) % 2 else x)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [Siamese, Recurrent, Routed])
def test_shared_layers_get_the_statistics_that_they_then_see(kind):
    model, batches = kind(), (2 + 3 * torch.randn(61, 3)).split([40, 21])
    recalibrate_batch_norm(model, batches)
    assert_close(statistics(model), seen_in_eval(model, batches), rtol=1e-4, atol=1e-4)
    recalibrate_batch_norm(model, batches, exact=False)
    assert all(x.isfinite().all() for pair in statistics(model) for x in pair)


class SideChannel(nn.Module):
    """Its skip connection goes through a hook, which a replayed output would miss."""

    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
        self.middle, self.up = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
        self.down[0].register_forward_hook(self.keep)

    def keep(self, layer, args, output):
        self.skip = output

    def forward(self, x):
        return self.up(self.middle(self.down(x)).relu() + self.skip)


@pytest.mark.parametrize("sizes", [[20, 20], [30, 10]])
def test_modules_that_talk_through_attributes(sizes):
    model, x = SideChannel(), torch.randn(40, 3).sort(0).values
    expected = oracle(model, x)
    recalibrate_batch_norm(model, x.split(sizes))
    assert_close(statistics(model), expected, rtol=1e-5, atol=1e-6)


@both_ways
@pytest.mark.parametrize(
    "freeze",
    [
        nn.Module.eval,
        lambda x: setattr(x, "momentum", 0.0),
        lambda x: setattr(x, "track_running_stats", False),
    ],
)
def test_frozen_layers_keep_their_statistics(exact, freeze):
    model, x = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2)), 5 + torch.randn(32, 2)
    freeze(model[0])
    modes = [layer.training for layer in model.modules()]
    assert list(recalibrate_batch_norm(model, x.split(16), exact=exact)) == ["1"]
    assert not model[0].running_mean.any() and [layer.training for layer in model.modules()] == modes
    assert_close(statistics(model)[1], of(x), rtol=1e-4, atol=0)


def test_it_is_never_a_silent_no_op():
    model, batches = kit.conv_net(), [by_class()]
    assert list(recalibrate_batch_norm(model.eval(), batches)) == ["1", "4"] and not model.training
    model[1].requires_grad_(False)
    assert list(recalibrate_batch_norm(model, batches)) == ["4"]
    assert list(recalibrate_batch_norm(model.requires_grad_(False), batches)) == ["1", "4"]
    assert list(recalibrate_batch_norm(model, batches, modules="4")) == ["4"]
    model[0].train()
    with pytest.raises(ValueError, match="frozen"):
        recalibrate_batch_norm(model, batches)
    with pytest.raises(ValueError, match="no BatchNorm layer"):
        recalibrate_batch_norm(nn.BatchNorm2d(1, track_running_stats=False), batches)
    model.train()[0].unused = nn.BatchNorm2d(1)
    with pytest.warns(UserWarning, match="0.unused did not run"):
        recalibrate_batch_norm(model, batches)


@both_ways
def test_a_layer_without_statistics_beside_one_with(exact):
    model = nn.Sequential(nn.BatchNorm1d(2, track_running_stats=False), nn.BatchNorm1d(2))
    assert list(recalibrate_batch_norm(model, [torch.randn(8, 2)], exact=exact)) == ["1"]


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(2)

    def forward(self, x, mask, scale=1):
        return self.norm(input=x.mul_(mask))


@dataclasses.dataclass
class Record:
    x: torch.Tensor


@both_ways
def test_batch_formats(exact):
    x, y, mask = torch.randn(8, 2), torch.arange(8), torch.rand(8, 2)
    plain, masked, before = nn.BatchNorm1d(2), Masked(), x.clone()
    for model, batch, forward in [
        (plain, (x * mask, y), None),
        (plain, {"image": x * mask, "label": y}, None),
        (plain, Record(x * mask), lambda batch: plain(batch.x)),
        (masked, [x, mask, y], None),
        (masked, ((x, mask), y), None),
        (masked, {"mask": mask, "x": x, "label": y}, None),
    ]:
        norms(model)[0].reset_running_stats()
        recalibrate_batch_norm(model, iter([None, batch]), exact=exact, forward=forward)
        assert_close(statistics(model), [of(x * mask)], rtol=1e-5, atol=1e-6)
    assert torch.equal(x, before)
    with pytest.raises(ValueError, match="forward=lambda"):
        recalibrate_batch_norm(masked, [{"a": x, "b": mask}], exact=exact)
    with pytest.raises(TypeError, match="single batch in a list"):
        recalibrate_batch_norm(plain, x, exact=exact)


@both_ways
def test_a_one_shot_iterator_that_refills_one_buffer(exact):
    x, buffer, layer = torch.randn(32, 2), torch.empty(8, 2), nn.BatchNorm1d(2)
    recalibrate_batch_norm(layer, (buffer.copy_(part) for part in x.split(8)), exact=exact)
    assert_close(statistics(layer), [of(x)], rtol=1e-5, atol=1e-6)


def test_an_endless_iterator_is_refused(monkeypatch):
    monkeypatch.setattr(feeding, "_MAX_HELD_BYTES", 2**12)
    with pytest.raises(ValueError, match="islice"):
        recalibrate_batch_norm(nn.BatchNorm1d(2), (torch.zeros(8, 2) for _ in count()))


def broken_loader():
    yield by_class()
    raise OSError("unreadable")


def interrupted():
    yield by_class()
    raise KeyboardInterrupt


@both_ways
@pytest.mark.parametrize(
    ("batches", "error", "words"),
    [
        (list, ValueError, "empty"),
        (broken_loader, OSError, "unreadable"),
        (interrupted, KeyboardInterrupt, None),
        (lambda: [by_class(), torch.zeros(4, 1, 2, 2)], RuntimeError, "Kernel size"),
        (lambda: [by_class(), by_class() / 0], ValueError, "1's inputs are not finite"),
        (lambda: [torch.ones(1, 1, 3, 3)], ValueError, "one value"),
    ],
)
def test_an_error_leaves_the_model_as_it_was(exact, batches, error, words):
    model = kit.conv_net()
    model(by_class())
    before, attributes = promises.everything(model), [set(vars(layer)) for layer in model.modules()]
    with pytest.raises(error, match=words):
        recalibrate_batch_norm(model, batches(), exact=exact)
    promises.assert_identical(promises.everything(model), before)
    assert [set(vars(layer)) for layer in model.modules()] == attributes
    assert not any(layer._forward_pre_hooks for layer in model.modules())
    torch.save(model, io.BytesIO())


@both_ways
def test_it_mends_overflowed_statistics_under_inference_mode(exact):
    model = kit.conv_net()
    model[1].running_var.fill_(torch.nan)
    buffers, state = list(model.buffers()), promises.random_state()
    with torch.inference_mode():
        moved = recalibrate_batch_norm(model, [by_class()], exact=exact)
    assert moved["1"] == torch.inf and promises.random_state() == state
    assert all(a is b and not a.is_inference() for a, b in zip(model.buffers(), buffers, strict=True))
    assert_close(statistics(model), oracle(model, by_class()), rtol=1e-4, atol=1e-5)
    model(by_class()).sum().backward()


def test_a_long_sequence_is_not_replayed_from_its_start():
    model, calls = nn.Sequential(*(nn.BatchNorm1d(2) for _ in range(60))), []
    for layer in model:
        layer.register_forward_pre_hook(lambda *_: calls.append(None))
    recalibrate_batch_norm(model, [x := 3 * torch.randn(50, 2) + 1])
    assert len(calls) < 5 * len(model)
    assert_close(model[0].running_mean, x.mean(0))
    assert_close(model[-1].running_var, torch.ones(2), atol=1e-3, rtol=0)
