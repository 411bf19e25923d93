"""Each finding's remedy is applied, and must cure what was found."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning.callbacks import BaseFinetuning, EarlyStopping
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import lightning_nnlab as lab
from lightning_nnlab.functional import corrupt_labels
from lightning_nnlab.models.networks import convnet
from lightning_nnlab.nn import SkipInit
from tests import kit
from tests.conformance import promises

pytestmark = pytest.mark.filterwarnings("ignore::lightning_nnlab.NNLabWarning")
(X, Y), HELD_OUT = kit.digits()[0].tensors, kit.digits()[1].tensors


def run(
    monitor, net, *others, data=(X, Y), held_out=HELD_OUT, size=64, lr=3e-3, kind=torch.optim.Adam, **options
):
    """The findings by kind, and the accuracy in eval mode."""
    torch.manual_seed(0)
    module = kit.Net(net, lambda m: kind(m.parameters(), lr))
    loaders = DataLoader(TensorDataset(*data), size, shuffle=True), DataLoader(TensorDataset(*held_out), 128)
    kit.fit(monitor, *others, model=module, data=loaders, logger=False, **{"max_epochs": 4} | options)
    accuracy = (module.eval()(held_out[0]).argmax(1) == held_out[1]).float().mean().item()
    return {x.kind: x for x in monitor.findings}, accuracy


def conv(**options):
    torch.manual_seed(0)
    return kit.conv_net(10, 16, partial(nn.BatchNorm2d, **options))


def pretrained():
    run(lab.BatchNormMonitor(), net := conv())
    return net.train()


def shifted(data):
    return 3 * data[0] + 2, data[1]


def test_stale_statistics():
    found, before = run(lab.BatchNormMonitor(), conv(momentum=1e-4))
    assert found["stale"].remedy == "add RecalibrateBatchNorm()"
    found, after = run(lab.BatchNormMonitor(), conv(momentum=1e-4), lab.RecalibrateBatchNorm())
    assert not found and after > before + 0.2


@pytest.mark.parametrize("recalibrated", [False, True])
def test_validation_data_that_is_prepared_differently_is_not_sent_to_recalibration(recalibrated):
    others = [lab.RecalibrateBatchNorm()] * recalibrated
    found, before = run(lab.BatchNormMonitor(), conv(), *others, held_out=shifted(HELD_OUT))
    assert (
        "prepared like training data" in found["stale"].remedy and "Recalibrate" not in found["stale"].remedy
    )
    found, after = run(lab.BatchNormMonitor(), conv())
    assert not found and after > before + 0.2


def test_a_backbone_frozen_by_lightning_without_train_bn():
    def fine_tune(train_bn, then=lambda part: part):
        net = pretrained()
        BaseFinetuning.freeze(net[:-1], train_bn)
        then(net[:-1])
        return run(
            lab.BatchNormMonitor(),
            net,
            data=shifted((X, Y)),
            held_out=shifted(HELD_OUT),
            lr=0.01,
            max_epochs=8,
        )

    found, before = fine_tune(False)
    assert (
        list(found) == ["stale"]
        and ".eval()" in found["stale"].remedy
        and "train_bn=True" in found["stale"].remedy
    )
    for found, after in (fine_tune(False, nn.Module.eval), fine_tune(True)):
        assert not found and after > before + 0.2


def test_batch_norm_that_goes_on_learning_in_a_frozen_backbone():
    def fine_tune(then):
        net = pretrained()
        before = kit.weights(then(net[:-1].requires_grad_(False)))
        found, _ = run(lab.BatchNormMonitor(), net, data=shifted((X, Y)), held_out=shifted(HELD_OUT))
        return found, all(map(torch.equal, before.values(), kit.weights(net[:-1]).values()))

    found, is_intact = fine_tune(nn.Module.train)
    assert not is_intact and found["frozen_backbone"].subject == "net.1, net.4"
    assert ".eval()" in found["frozen_backbone"].remedy
    assert fine_tune(nn.Module.eval) == ({}, True)


def test_statistics_that_were_never_updated():
    assert ".train()" in run(lab.BatchNormMonitor(), conv().eval())[0]["never_updated"].remedy
    BaseFinetuning.freeze((net := conv())[:-1], train_bn=False)
    assert "train_bn=True" in run(lab.BatchNormMonitor(), net)[0]["never_updated"].remedy
    BaseFinetuning.freeze((net := conv())[:-1], train_bn=True)
    assert not run(lab.BatchNormMonitor(), net)[0] and not run(lab.BatchNormMonitor(), conv())[0]


def test_statistics_that_are_not_finite():
    def spoilt():
        (net := conv())[1].running_var[0] = torch.nan
        return net

    found, before = run(lab.BatchNormMonitor(), spoilt())
    assert "RecalibrateBatchNorm()" in found["non_finite"].remedy
    found, after = run(lab.BatchNormMonitor(), spoilt(), lab.RecalibrateBatchNorm())
    assert not found and after > before + 0.5


def test_batches_of_one():
    def spikes(count):
        y, x = torch.randint(2, (count,)), 0.2 * torch.randn(count, 1, 32) + 4 * torch.randn(count, 1, 1)
        x[torch.arange(count), 0, torch.randint(2, 30, (count,))] += 6.0 * y - 3
        return x, y

    def fit(norm, size, epochs):
        torch.manual_seed(0)
        pool = nn.AdaptiveMaxPool1d(1), nn.Flatten()
        net = nn.Sequential(nn.Conv1d(1, 6, 3), norm, nn.ReLU(), *pool, nn.Linear(6, 2))
        options = {
            "data": spikes(128),
            "held_out": spikes(256),
            "size": size,
            "lr": 0.02,
            "max_epochs": epochs,
        }
        return run(lab.BatchNormMonitor(), net, **options)

    found, before = fit(nn.BatchNorm1d(6), 1, 3)
    assert list(found) == ["batch_size_one"] and found["batch_size_one"].subject == "net.1"
    for found, after in (fit(nn.BatchNorm1d(6), 32, 30), fit(nn.GroupNorm(1, 6), 1, 3)):
        assert not found and after > before + 0.1


class Cut(nn.Module):
    def __init__(self, cut):
        super().__init__()
        self.body, self.head, self.spare, self.cut = nn.Linear(64, 6), nn.Linear(6, 10), nn.Linear(6, 6), cut

    def forward(self, x):
        self.spare(features := self.body(x.flatten(1)))  # an output that nobody uses, like BERT's pooler
        return self.head(self.cut(features))


@pytest.mark.parametrize(
    "cut",
    [torch.Tensor.detach, lambda x: x.data, lambda x: torch.tensor(x.tolist()), lambda x: (x > 0).float()],
)
def test_a_layer_without_a_gradient(cut):
    found, before = run(lab.SignalMonitor(), partial(Cut, cut), lr=0.01)
    assert found["no_gradient"].subject == "net.body"
    found, after = run(lab.SignalMonitor(), partial(Cut, nn.Identity()), lr=0.01)
    assert not found and after > before + 0.2
    (frozen := Cut(cut)).body.requires_grad_(False)
    assert not run(lab.SignalMonitor(), frozen, max_epochs=1)[0]


def test_a_backbone_run_without_autograd_is_meant_to_have_none():
    net = Cut(nn.Identity())
    net.body.forward = torch.no_grad()(net.body.forward)
    assert not run(lab.SignalMonitor(), net, max_epochs=1)[0]


def stack(depth, activation=nn.ReLU, gain=None, norm=None, block=lambda x: x):
    def build():
        blocks = []
        for _ in range(depth):
            linear = nn.Linear(64, 64, bias=gain is None)
            if gain is not None:
                nn.init.normal_(linear.weight, std=gain / 8)
            blocks.append(block(nn.Sequential(linear, *([norm(64)] if norm else []), activation())))
        return nn.Sequential(nn.Flatten(), *blocks, nn.Linear(64, 10))

    return build


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


SGD = {"kind": torch.optim.SGD, "lr": 0.03}
SIGNAL_FAULTS = {
    "dead": (
        (stack(2), {"lr": 0.1}),
        [(stack(2), {}), (stack(2, norm=nn.BatchNorm1d), {"lr": 0.1}), (stack(2, nn.LeakyReLU), {"lr": 0.1})],
    ),
    "saturated": (
        (stack(3, nn.Tanh, 60), {}),
        [(stack(3, nn.Tanh, 60, nn.BatchNorm1d), {"lr": 0.03}), (stack(3, nn.Tanh, 1), {})],
    ),
    "exploding_signal": (
        (stack(16, gain=1.4, block=Residual), {"lr": 1e-6}),
        [
            (stack(16, gain=1.4, norm=nn.BatchNorm1d, block=Residual), {}),
            (stack(16, gain=1.4, block=SkipInit), {}),
        ],
    ),
    "vanishing_signal": (
        (stack(10, gain=0.4), SGD),
        [
            (stack(10, gain=1.41), SGD),
            (stack(10, gain=0.4, norm=nn.BatchNorm1d), SGD),
            (stack(10, gain=0.4, block=Residual), SGD),
        ],
    ),
    "vanishing_gradient": (
        (stack(16, nn.Sigmoid), SGD),
        [(stack(16, nn.Sigmoid, norm=nn.BatchNorm1d), SGD | {"lr": 0.3})],
    ),
    "exploding_gradient": (
        (stack(60, nn.Tanh, 3.5), SGD | {"lr": 0.0}),
        [(stack(60, nn.Tanh, 1), SGD), (stack(60, nn.Tanh, 3.5, block=SkipInit), SGD)],
    ),
    "non_finite": (
        (stack(3, nn.Identity), SGD | {"lr": 30.0}),
        [(stack(3, nn.Identity), SGD)],
    ),
}


@pytest.mark.parametrize("kind", SIGNAL_FAULTS)
def test_faults_of_the_signal(kind):
    (net, options), cures = SIGNAL_FAULTS[kind]
    found, before = run(lab.SignalMonitor(every_n_train_steps=5), net, **options)
    assert kind in found
    for net, options in cures:
        found, after = run(lab.SignalMonitor(every_n_train_steps=5), net, **options)
        assert kind not in found and after > before, (after, before)


def test_wrong_labels_and_memorisation():
    def fit(labels, *others):
        return run(
            monitor := lab.MemorizationMonitor(), wide, *others, data=(X[:640], labels), max_epochs=80
        ), monitor

    def wide():
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 10))

    noisy = corrupt_labels(Y[:640], 0.3)
    (found, before), monitor = fit(noisy)
    assert 'EarlyStopping("memorization/separation", mode="max")' in found["memorizing"].remedy
    (found, stopped), _ = fit(noisy, EarlyStopping("memorization/separation", mode="max"))
    assert "memorizing" not in found and stopped > before + 0.05
    issues = monitor.label_issues()
    noisy[issues.index[issues.flagged]] = Y[issues.index[issues.flagged]]
    assert fit(noisy)[0][1] > before + 0.1


def test_an_inconclusive_ranking():
    noisy = X, corrupt_labels(Y, 0.2)
    assert (
        "train longer"
        in run(lab.MemorizationMonitor(), conv(), data=noisy, max_epochs=1, lr=1e-3)[0]["inconclusive"].remedy
    )
    assert list(run(lab.MemorizationMonitor(), conv(), data=noisy, max_epochs=20)[0]) == ["wrong_labels"]


def warm_start(*others, net=None, seed=0):
    """Held-out loss after a night's training on twice the data, and the finding."""
    promises.seed_everything(seed)
    data, monitor = TensorDataset(X, corrupt_labels(Y, 0.2, seed=seed)), lab.WarmStartMonitor()
    module = kit.Net(net or partial(convnet, 10, 1), lambda x: torch.optim.Adam(x.parameters(), 5e-3), seed)
    for size in (128, 256):
        loader = DataLoader(Subset(data, range(size)), 64, shuffle=True)
        kit.fit(monitor, *others, model=module, data=loader, max_epochs=30, logger=False)
    return [x.remedy for x in monitor.findings], F.cross_entropy(
        module.eval()(HELD_OUT[0]), HELD_OUT[1]
    ).item()


def test_a_warm_start_from_scratch():
    plain, shrunk = (
        [warm_start(*make(), seed=seed) for seed in range(3)]
        for make in (list, lambda: [lab.ShrinkAndPerturb()])
    )
    assert {x for remedies, _ in plain for x in remedies} == {
        "add ShrinkAndPerturb(), and train each round for as long as the first"
    }
    assert not any(x[0] for x in shrunk) and sum(x[1] for x in shrunk) < sum(x[1] for x in plain)
    assert "lower shrink" in warm_start(lab.ShrinkAndPerturb(0.99, 0.0, reset_optimizer=False))[0][0]


def test_a_pretrained_model_is_not_told_to_shrink():
    run(lab.SignalMonitor(), net := conv(), lr=0.02, max_epochs=10)
    assert warm_start(net=net.train())[0] == []
