"""Every public function gives on the device what it gives on the CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map

from lightning_nnlab import functional as lab
from lightning_nnlab import nn as layers
from tests import kit
from tests.conformance import promises
from tests.devices.simulator import DEVICE

X, Y = kit.blobs().tensors
CALLS = {}


def call(name):
    return lambda function: CALLS.setdefault(name, []).append(function)


def covariance(rows):
    return rows.T @ rows + torch.eye(rows.shape[1], device=rows.device)


def tracked(net, x, y):
    tracker = lab.SampleTracker()
    for _ in range(3):
        tracker.update(torch.arange(len(y), device=y.device), net(x), y, y > 1)
        tracker.end_epoch()
    return tracker.scores(), tracker.dynamics(torch.arange(5, device=y.device))


def gradients(net, x, y):
    F.cross_entropy(net(x), y).backward()
    return lab.gradient_norms(net)


call("aligned_init_")(lambda net, x, y: lab.aligned_init_(net, x.split(48)))
call("aligned_init_")(lambda net, x, y: lab.aligned_init_(net, like=copy.deepcopy(net)))
call("batch_norm_drift")(lambda net, x, y: lab.batch_norm_drift(net[1], net[0](x)))
call("corrupt_labels")(lambda net, x, y: lab.corrupt_labels(y, 0.5))
call("corrupt_labels")(
    lambda net, x, y: lab.corrupt_labels(y, 1.0, kind=torch.full((4, 4), 0.25, device=y.device))
)
call("covariance_spectrum")(lambda net, x, y: lab.covariance_spectrum(x[None, :, 0, 1], 3))
call("critical_sample_ratio")(lambda net, x, y: lab.critical_sample_ratio(net, x[:16], 0.1, steps=2))
call("gini")(lambda net, x, y: lab.gini(x.abs()))
call("gradient_norms")(gradients)
call("input_patches")(lambda net, x, y: lab.input_patches(net[0], x, 50, torch.Generator().manual_seed(0)))
call("layer_alignment")(lambda net, x, y: lab.layer_alignment(net[0], x))
call("loss_sensitivity")(
    lambda net, x, y: lab.loss_sensitivity(net[-1], x.flatten(1)[:8, :32], y[:8], steps=2)
)
call("misalignment")(lambda net, x, y: lab.misalignment(covariance(x[:, 0, 1]), covariance(x[:, 0, 2])))
call("recalibrate_batch_norm")(lambda net, x, y: lab.recalibrate_batch_norm(net, x.split(32)))
call("recalibrate_batch_norm")(lambda net, x, y: lab.recalibrate_batch_norm(net, x.split(32), exact=False))
call("SampleTracker")(tracked)
call("score_labels")(lambda net, x, y: lab.score_labels(net(x), y))
call("shrink_and_perturb_")(lambda net, x, y: lab.shrink_and_perturb_(net))
call("shrink_and_perturb_")(lambda net, x, y: lab.shrink_and_perturb_(net, 0.5, 0.1, noise="gaussian"))
call("signal_profile")(lambda net, x, y: lab.signal_profile(net, [x]))


def on_cpu(tree):
    def plain(x):
        return x.detach().cpu() if isinstance(x, torch.Tensor) else list(x) if isinstance(x, tuple) else x

    return tree_map(plain, tree)


def test_every_function_is_covered():
    results = {
        x for x in lab.__all__ if isinstance(getattr(lab, x), type) and issubclass(getattr(lab, x), tuple)
    }
    assert set(lab.__all__) - results - set(CALLS) == {"step_decay"}  # it takes no tensor


@pytest.mark.parametrize(("name", "at"), [(name, at) for name in CALLS for at in range(len(CALLS[name]))])
def test_function(name, at):
    found = []
    for device in ("cpu", DEVICE):
        net = kit.Net().net.to(device)
        found.append(on_cpu([CALLS[name][at](net, X.to(device), Y.to(device)), dict(net.state_dict())]))
    promises.assert_same_state(found[1], found[0], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "build",
    [layers.Snake, layers.Swish, layers.PreBias, lambda _: layers.Rational(), lambda _: layers.Sine()],
)
def test_layer(build):
    found = []
    for device in ("cpu", DEVICE):
        layer, x = build(6).to(device), X[:, 0].clone().to(device).requires_grad_()
        (y := layer(x)).square().sum().backward()
        found.append(on_cpu([y, x.grad, [p.grad for p in layer.parameters()]]))
    promises.assert_same_state(found[1], found[0], rtol=1e-3, atol=1e-3)


def test_the_devices_generator_is_left_as_it_was():
    net = promises.with_dropout().to(DEVICE)
    before = torch.sim.get_rng_state()
    lab.signal_profile(net, [X])
    assert torch.equal(torch.sim.get_rng_state(), before)
