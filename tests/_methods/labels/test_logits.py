"""Finding the logits of modules that were not written for it, seen through `MemorizationMonitor`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning.utilities import CombinedLoader
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_nnlab import MemorizationMonitor
from tests import kit

X, Y = kit.blobs().tensors
pytestmark = pytest.mark.filterwarnings("ignore")


class Module(kit.Net):
    """Never learns, so a sample's margin is known from the outside. `step(self, x, y)` gives the loss."""

    def __init__(self, step, outputs=kit.CLASSES):
        torch.manual_seed(0)
        net = nn.Sequential(
            nn.Flatten(), nn.Linear(36, kit.CLASSES), nn.Tanh(), nn.Linear(kit.CLASSES, outputs)
        )
        super().__init__(net, lambda module: torch.optim.SGD(module.parameters(), 0.0))
        self.step, self.other = step, nn.Sequential(nn.Flatten(), nn.Linear(36, kit.CLASSES))
        self.softmax, self.sigmoid, self.nested = nn.Softmax(1), nn.Sigmoid(), Nested(self.net)

    def training_step(self, batch, batch_idx):
        return self.step(self, *batch)


class Nested(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.layers = [net]

    def forward(self, x):
        return {"features": x, "heads": (None, F.linear(x.flatten(1), self.layers[0][1].weight))}


def run(module, labels=Y, data=None, epochs=2, **arguments):
    monitor = MemorizationMonitor(**arguments)
    with kit.our_warnings() as said:
        data = DataLoader(TensorDataset(X, labels), 16, shuffle=True) if data is None else data
        kit.fit(monitor, model=module, data=data, max_epochs=epochs, logger=False, limit_val_batches=0)
    return monitor, said


def margins(logits, labels=Y):
    hidden = logits.masked_fill(F.one_hot(labels, logits.shape[1]).bool(), -torch.inf)
    return logits.gather(1, labels[:, None])[:, 0] - hidden.amax(1)


def assert_reads(monitor, logits, labels=Y, visits=2):
    index, found = monitor.label_issues().index, monitor.dynamics()
    assert found.visits.tolist() == [visits] * len(labels)
    assert_close(found.margin, margins(logits.detach(), labels)[index], atol=5e-3, rtol=0)


def focal(logits, y):
    log_p = logits.log_softmax(1).gather(1, y[:, None])
    return -((1 - log_p.exp()) ** 2 * log_p).mean()


def in_place(m, x, y):
    loss = F.cross_entropy(m(x), y.clone())
    y.zero_()
    return loss


STEPS = {
    "through a child": lambda m, x, y: F.cross_entropy(m.net(x), y),
    "calling forward": lambda m, x, y: F.cross_entropy(m.net.forward(x), y),
    "smoothed": lambda m, x, y: F.cross_entropy(m(x), y, label_smoothing=0.2),
    "weighted": lambda m, x, y: F.cross_entropy(m(x), y, torch.tensor([0.1, 1, 5, 1])),
    "focal": lambda m, x, y: focal(m(x), y),
    "hinge": lambda m, x, y: F.multi_margin_loss(m(x), y),
    "one against all": lambda m, x, y: F.binary_cross_entropy_with_logits(m(x), F.one_hot(y, 4).float()),
    "softmax layer": lambda m, x, y: F.nll_loss(m.softmax(m(x)).log(), y),
    "auxiliary head": lambda m, x, y: 0.3 * F.cross_entropy(m.other(x), y) + F.cross_entropy(m(x), y),
    "another task": lambda m, x, y: F.cross_entropy(m(x), y) + F.cross_entropy(m.other(x), (y + 1) % 4),
    "a teacher's pass": lambda m, x, y: 0 * m(-x).detach().sum() + F.cross_entropy(m(x), y),
    "unlabelled rows after": lambda m, x, y: F.cross_entropy(m(torch.cat([x, -x]))[: len(y)], y),
    "unlabelled rows before": lambda m, x, y: F.cross_entropy(m(torch.cat([-x, x]))[len(y) :], y),
    "labels edited in place": in_place,
}


@pytest.mark.parametrize("name", STEPS)
def test_found_in(name):
    monitor, said = run(module := Module(STEPS[name]))
    assert not said
    assert_reads(monitor, module(X))


def test_found_deep_in_an_output():
    monitor, _ = run(module := Module(lambda m, x, y: F.cross_entropy(m.nested(x)["heads"][1], y)))
    assert_reads(monitor, module.nested(X)["heads"][1])


@pytest.mark.parametrize(
    "step",
    [
        lambda m, x, y: F.binary_cross_entropy_with_logits(m(x)[:, 0], y),
        lambda m, x, y: F.binary_cross_entropy(m.sigmoid(m(x)), y[:, None]),
    ],
)
def test_one_logit_and_float_labels(step):
    monitor, _ = run(module := Module(step, 1), (Y % 2).float())
    assert_reads(monitor, F.pad(module(X), (1, 0)), Y % 2)


def test_logits_names_the_layer():
    monitor, _ = run(module := Module(STEPS["auxiliary head"]), logits="other")
    assert_reads(monitor, module.other(X))
    _, said = run(module, logits="hed")
    assert len(said) == 1 and "logits='hed' matches no layer" in said[0]


@pytest.mark.parametrize(
    ("ignored", "labels"), [(0, Y), (255, Y.where(Y > 0, 255)), (-100, Y.where(Y > 0, -100))]
)
def test_a_class_that_the_loss_ignores_is_not_judged(ignored, labels):
    monitor, _ = run(Module(lambda m, x, y: F.cross_entropy(m(x), y, ignore_index=ignored)), labels)
    issues = monitor.label_issues()
    assert torch.equal(issues.score.isnan(), Y[issues.index] == 0) and (issues.given[-24:] == -1).all()


def test_skipped_batches_and_a_step_that_changes():
    def step(m, x, y):
        if m.current_epoch == 1:
            return None
        return F.cross_entropy((m.net if m.current_epoch == 0 else m.other)(x), y)

    monitor, said = run(Module(step), epochs=3)
    assert not said and (monitor.dynamics().visits == 2).all()


def test_two_labelled_loaders():
    class Both(Module):
        def training_step(self, batch, batch_idx):
            return sum(F.cross_entropy(self(part[0]), part[1]) for part in batch if part is not None)

    loaders = [DataLoader(Subset(kit.blobs(), rows), 16) for rows in (range(32), range(32, 96))]
    monitor, said = run(module := Both(None), data=CombinedLoader(loaders, "max_size"))
    issues = monitor.label_issues()
    assert not said and len(issues.index) == 96
    expected = margins(module(X).detach())[issues.index + 32 * issues.loader]
    assert_close(monitor.dynamics().margin, expected, atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    ("step", "labels", "message"),
    [
        (lambda m, x, y: F.cross_entropy(m(x), 3 - y), Y, "mixup"),
        (
            lambda m, x, y: F.cross_entropy(m(x), y),
            0.6 * torch.eye(4)[Y] + 0.4 * torch.eye(4)[3 - Y],
            "soft labels",
        ),
        (lambda m, x, y: m(x).sum(), Y, "no layer's output is trained towards"),
        (lambda m, x, y: m(x).sum(), torch.stack([Y, Y], 1) + 1, "no layer's output is trained towards"),
    ],
)
def test_a_step_that_trains_something_else_gets_a_message_and_no_scores(step, labels, message, tmp_path):
    monitor, said = run(Module(step), labels)
    assert len(said) == 1 and message in said[0]
    assert [finding.kind for finding in monitor.findings] == ["not_measured"]
    assert not list(tmp_path.rglob("*.csv"))
    with pytest.raises(RuntimeError, match=message):
        monitor.label_issues()


def test_a_copy_made_during_the_step_is_its_own_model():
    def step(m, x, y):
        copies.append(copy.deepcopy(m.net))
        return F.cross_entropy(m(x), y)

    copies = []
    run(Module(step))
    for net in (copies[0], copies[-1]):
        nn.init.zeros_(net[3].weight), nn.init.zeros_(net[3].bias)
        assert not net(X).any()


def test_a_step_compiled_whole_stays_compiled_and_is_read_on_every_step():
    """The graph has no break, and has already run without the monitor."""
    torch._dynamo.reset()
    counter, runs = CompileCounterWithBackend("aot_eager"), []

    def backend(graph, inputs):
        compiled = counter(graph, inputs)
        return lambda *args: runs.append(1) or compiled(*args)

    module = Module(
        torch.compile(lambda m, x, y: F.cross_entropy(m.net(x), y), backend=backend, fullgraph=True)
    )
    module.step(module, X[:16].clone(), Y[:16].clone())
    monitor, said = run(module, epochs=5)
    assert not said and counter.frame_count <= 2 and len(runs) == 1 + 30 - 8
    assert_reads(monitor, module(X), visits=5)
