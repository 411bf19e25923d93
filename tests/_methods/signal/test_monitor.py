"""SignalMonitor in a real Trainer: gradients against plain autograd, and each finding both ways."""

import copy
import math
import os
import warnings
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from pytorch_lightning.plugins import MixedPrecision
from torch import nn
from torch.distributed.fsdp import ShardingStrategy
from torch.utils.data import DataLoader

from lightning_nnlab._methods.signal.gradients import gradient_norms
from lightning_nnlab._methods.signal.monitor import SignalMonitor
from lightning_nnlab.models.networks import mlp
from lightning_nnlab.nn import ResidualNetwork
from tests import kit
from tests.conformance import promises, ranks_worker
from tests.conformance.ranks_worker import still
from tests.conformance.setups import Checkpointed

pytestmark = pytest.mark.filterwarnings("ignore::lightning_nnlab.NNLabWarning")


def watch(model, batch=24, steps=1, samples=96, arguments=None, **options):
    monitor = SignalMonitor(**arguments or {})
    module = model if isinstance(model, kit.Net) else kit.Net(model, still)
    loader = DataLoader(kit.blobs(samples), batch)
    trainer = kit.fit(monitor, model=module, data=loader, max_steps=steps, max_epochs=-1, **options)
    return monitor, trainer


def kinds(monitor):
    return [finding.kind for finding in monitor.findings]


def plain_net():
    """Without BatchNorm, the gradient of a batch is the mean of its parts'."""
    net = kit.conv_net(norm=partial(nn.GroupNorm, 2))
    net[1].bias.data[[2, 5]] = -50
    return net


def expected_norms(net, count=24):
    net, (x, y) = copy.deepcopy(net), kit.blobs()[:count]
    F.cross_entropy(net(x), y).backward()
    return {
        f"net.{name}": float(torch.cat([p.grad.flatten() for p in layer.parameters()]).norm())
        for name, layer in net.named_children()
        if list(layer.parameters())
    }


def scaler(scale):
    return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", scale))]}


class Accumulating(kit.Net):
    """Manual optimisation that accumulates over two batches and clips by itself."""

    def __init__(self, wrapped):
        super().__init__(plain_net, still)
        self.automatic_optimization, self.wrapped = False, wrapped

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch) / 2)
        if batch_idx % 2:
            nn.utils.clip_grad_norm_(self.parameters(), 1e-3)
            self.optimizers(self.wrapped).step()
            self.trainer.should_stop = True


def fused(module):
    return torch.optim.Adam(module.parameters(), 0.0, fused=True)


GRADIENTS = {
    "plain": lambda: (kit.Net(plain_net), {}),
    "accumulation": lambda: (kit.Net(plain_net), {"batch": 8, "accumulate_grad_batches": 3}),
    "clipping": lambda: (kit.Net(plain_net), {"gradient_clip_val": 1e-3}),
    "scaler": lambda: (kit.Net(plain_net), scaler(1024.0)),
    "scaler_left_to_a_fused_optimiser": lambda: (kit.Net(plain_net, fused), scaler(1024.0)),
    "two_optimisers": lambda: (kit.ManualNet(plain_net), {}),
    "manual_accumulation_and_clipping": lambda: (Accumulating(True), {"batch": 12}),
    "bare_optimiser": lambda: (Accumulating(False), {"batch": 12}),
    "closure": lambda: (kit.Net(plain_net, lambda m: torch.optim.LBFGS(m.parameters(), max_iter=3)), {}),
    "checkpointing": lambda: (Checkpointed(use_reentrant=False), {}),
    "reentrant_checkpointing": lambda: (Checkpointed(use_reentrant=True), {}),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradient_norms_are_those_of_plain_autograd(name):
    module, options = GRADIENTS[name]()
    expected, tolerance = expected_norms(module.net), 0.02 if "scaler" in name else 1e-4
    monitor, trainer = watch(module, **options)
    assert monitor.gradient_norms() == pytest.approx(expected, rel=tolerance)
    total = math.hypot(*expected.values())
    assert kit.last(trainer, "signal/gradient_norm") == pytest.approx(total, rel=tolerance)
    assert list(monitor.profile()) == ["net.0", "net.2", "net.3", "net.5", "net.8"]


def test_a_scalers_overflow_is_routine_and_the_next_good_step_is_read():
    monitor, trainer = watch(kit.Net(plain_net, still), steps=12, samples=24, **scaler(2.0**24))
    points = kit.scalars(trainer)["signal/gradient_norm"]
    assert 0 < min(points) < 11 and "non_finite" not in kinds(monitor)
    total = math.hypot(*expected_norms(kit.Net(plain_net).net).values())
    assert list(points.values()) == pytest.approx([total] * len(points), rel=0.02)


def test_the_function_counts_tied_and_sparse_weights_once():
    net = nn.Sequential(nn.Embedding(5, 3, sparse=True), nn.Linear(3, 3, False), nn.Linear(3, 3, False))
    net[2].weight = net[1].weight
    net(torch.tensor([1, 1, 4])).sum().backward()
    expected = {"0": float(net[0].weight.grad.to_dense().norm()), "1": float(net[1].weight.grad.norm())}
    assert gradient_norms(net) == pytest.approx(expected)


def _on_one_rank(rank, root):
    warnings.simplefilter("ignore")
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    dist.init_process_group("gloo", f"file://{root}/store", timedelta(minutes=2), 2, rank)
    strategies, found = dict(ranks_worker.STRATEGIES), {}

    def replicated(world):
        strategy = ranks_worker.CPUFSDP(use_orig_params=True)
        strategy.kwargs["sharding_strategy"] = ShardingStrategy.NO_SHARD
        return strategy

    for name, (strategy, module) in (strategies | {"no_shard": (replicated, kit.Net)}).items():
        for accumulate in (1, 2):
            monitor = SignalMonitor(min_samples=96 // accumulate)
            kit.fit(
                monitor,
                model=module(plain_net, still),
                data=kit.Growing((24,), build=lambda x, n=accumulate: ranks_worker.loader(x, 2 * n)),
                strategy=strategy(2),
                devices=2,
                plugins=[ranks_worker.Launched()],
                accumulate_grad_batches=accumulate,
                max_steps=1,
                logger=False,
            )
            found[name, accumulate] = monitor.profile(), monitor.gradient_norms()
    torch.save(found, f"{root}/{rank}.pt")


def test_two_ranks_report_the_global_batch_under_every_strategy(tmp_path):
    mp.start_processes(_on_one_rank, (tmp_path,), 2, start_method="fork")
    first, second = (torch.load(tmp_path / f"{rank}.pt", weights_only=False) for rank in range(2))
    assert first == second and len(first) == 10
    for (name, accumulate), (profile, norms) in first.items():
        alone, _ = watch(
            plain_net, 24 // accumulate, logger=False, arguments={"min_samples": 96 // accumulate}
        )
        assert norms == pytest.approx(expected_norms(kit.Net(plain_net).net), rel=1e-4), name
        assert list(profile) == list(alone.profile()) and profile["net.2"].dead == [2, 5], name
        for ours, theirs in zip(profile.values(), alone.profile().values(), strict=True):
            assert ours.variance == pytest.approx(theirs.variance, rel=1e-4), name
            assert ours.squared_mean == pytest.approx(theirs.squared_mean, rel=1e-4), name


def stack(depth, activation=nn.ReLU, width=32, norm=nn.Identity):
    layers = [x for _ in range(depth) for x in (nn.Linear(width, width), norm(width), activation())]
    return nn.Sequential(nn.Flatten(), nn.Linear(36, width), *layers, nn.Linear(width, kit.CLASSES))


def shifted(activation, bias, count=12):
    net = stack(1, activation)
    net[2].bias.data[:count] = bias
    return net


def with_nan():
    net = stack(2)
    net[5].weight.data[3, 3] = math.nan
    return net


class Root(nn.Module):
    """Finite forwards, and not backwards."""

    def forward(self, x):
        return x + (x * 0).sqrt()


@pytest.mark.parametrize(
    ("net", "kind", "words"),
    [
        (partial(shifted, nn.ReLU, -30), "dead", "net.4: 12 of 32 units after net.2"),
        (partial(shifted, nn.GELU, -8), "dead", "net.4: 12 of 32 units"),
        (partial(shifted, nn.Tanh, 9), "saturated", "net.4: 12 of 32 units"),
        (partial(ResidualNetwork, 36, 4, 24, 32, "none"), "exploding_signal", "SkipInit"),
        (partial(stack, 14, nn.Tanh), "vanishing_signal", "from 0."),
        (partial(stack, 12, nn.Sigmoid), "vanishing_gradient", "net.1, net.2"),
        (partial(stack, 70, norm=nn.BatchNorm1d), "exploding_gradient", "residual connections"),
        (with_nan, "non_finite", "net.5: the forward pass first"),
        (partial(stack, 1, Root), "non_finite", "net.1, net.2: the gradient"),
    ],
)
def test_a_planted_fault_is_named(net, kind, words, capsys):
    monitor, _ = watch(net, batch=1000 if kind == "dead" else 24, samples=1000, logger=False)
    (finding,) = [finding for finding in monitor.findings if finding.kind == kind]
    assert words in str(finding) and finding.subject in " ".join(capsys.readouterr().out.split())
    if kind in ("dead", "saturated", "non_finite"):
        assert kinds(monitor) == [kind]


class Transformer(nn.Module):
    def __init__(self, activation="gelu"):
        super().__init__()
        self.embed, self.position = nn.Linear(8, 16), nn.Parameter(0.02 * torch.randn(1, 8, 16))
        layer = nn.TransformerEncoderLayer(16, 2, 32, 0.1, activation, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(16, 10)

    def forward(self, x):
        return self.head(self.encoder(self.embed(x[:, 0]) + self.position).mean(1))


HEALTHY = {
    "resnet": partial(ResidualNetwork, 1, 10, 3, [8, 16], "batch_norm", "conv"),
    "skipinit": partial(ResidualNetwork, 64, 10, 6, 32),
    "mlp": partial(mlp, 64, 10, (64, 64)),
    "transformer": Transformer,
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_network_has_no_finding_at_any_step(name, seed):
    torch.manual_seed(seed)
    monitor, found = SignalMonitor(every_n_train_steps=4), []
    note = kit.hook("on_train_batch_end", lambda *_: found.extend(monitor.findings))
    module = kit.Net(HEALTHY[name], lambda m: torch.optim.Adam(m.parameters(), 3e-3), seed)
    kit.fit(
        monitor, note, model=module, data=DataLoader(kit.digits()[0], 64, True), max_epochs=1, logger=False
    )
    assert not found and not monitor.findings and monitor.state.measurements == 6


def test_a_layer_that_looks_dead_is_followed_until_that_is_settled():
    monitor, trainer = watch(partial(shifted, nn.ReLU, -30), batch=100, steps=20, samples=1000)
    tags = kit.scalars(trainer)
    assert tags["signal/dead"] == dict.fromkeys(range(9), 0) | {9: 12 / 32, 19: 12 / 32}
    assert tags["signal/silent"][0] == 12 / 32 and tags["signal/silent"][9] == 0
    assert monitor.dead_units() == {"net.4": list(range(12))} and kinds(monitor) == ["dead"]


def test_too_few_samples_are_said_to_be_too_few():
    monitor, _ = watch(partial(shifted, nn.ReLU, -30), steps=2, logger=False)
    assert not monitor.dead_units() and kinds(monitor) == ["too_few_samples"]


def test_small_batches_do_not_kill_sparse_units():
    net = nn.Sequential(nn.Flatten(), nn.Linear(36, 64), nn.ReLU(), nn.Linear(64, 4))
    net[1].bias.data -= net[:2](kit.blobs(400).tensors[0]).quantile(0.97, 0)
    monitor, trainer = watch(net, 8, 60, 400, {"every_n_train_steps": 1})
    assert set(kit.scalars(trainer)["signal/dead"].values()) == {0} and not monitor.findings


def test_a_unit_that_fires_again_is_no_longer_dead():
    def revive(trainer, module, *_):
        if trainer.global_step == 2:
            module.net[2].bias.data[:11] = 1

    monitor, module = (
        SignalMonitor(every_n_train_steps=1, min_samples=16),
        kit.Net(shifted(nn.ReLU, -30), still),
    )
    trainer = kit.fit(kit.hook("on_train_batch_start", revive), monitor, model=module, max_steps=3)
    assert kit.scalars(trainer)["signal/dead"][1] >= 12 / 32
    assert set(monitor.dead_units()["net.4"]) & set(range(12)) == {11} and not monitor.findings


def test_few_tags_on_a_hundred_layers():
    monitor, trainer = watch(partial(ResidualNetwork, 36, 4, 50, 8, "batch_norm"), batch=80, steps=2)
    tags, last = kit.scalars(trainer), monitor.profile()["net.blocks.49:add"]
    assert len([tag for tag in tags if tag.startswith("signal")]) == 9 + 5 * 4
    assert tags["signal_layers/variance/net.blocks.49:add"][1] == pytest.approx(last.variance)
    assert tags["signal_layers/branch_ratio/net.blocks.49:add"][1] == pytest.approx(last.branch_ratio)
    assert "signal/depth" in kit.images(trainer)


def test_only_the_training_step_is_traced_and_all_of_it():
    class Inline(kit.Net):
        def loss(self, batch):
            return F.cross_entropy(self.net[2](F.relu(self.net[1](batch[0].flatten(1)))), batch[1])

    monitor, module = SignalMonitor(), Inline(nn.Sequential(nn.Tanh(), nn.Linear(36, 8), nn.Linear(8, 4)))
    other = kit.hook("on_train_batch_start", lambda _, m, *args: m.net(torch.ones(2, 36)))
    kit.fit(monitor, other, model=module, max_steps=1, limit_val_batches=0, logger=False)
    assert list(monitor.profile()) == ["net.1", "relu", "net.2"]


def test_a_frozen_transformer_keeps_its_fused_kernel_and_is_named(capsys):
    class Probe(nn.Module):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, 1).eval().requires_grad_(False)
            self.head = mlp(36, 4, [8])

        def forward(self, x):
            padding = (torch.arange(6) > 3).expand(len(x), 6)
            padding = padding & (torch.arange(len(x)) > 0)[:, None]
            # Only the fused kernel gives zeros at padded positions.
            return self.head(self.encoder(x[:, 0], src_key_padding_mask=padding))

    watched, unwatched = kit.Net(Probe), kit.Net(Probe)
    monitor, _ = watch(watched, logger=False)
    kit.fit(model=unwatched, data=DataLoader(kit.blobs(), 24), max_steps=1, logger=False)
    promises.assert_identical(promises.everything(watched), promises.everything(unwatched))
    assert not monitor.findings and "SignalMonitor (net.encoder: ran as one fused" in capsys.readouterr().out
    assert "net.head.act1" in monitor.profile()


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_two_monitors_leave_nothing_after_an_error_inside_the_forward_pass(error):
    def fail(*_):
        raise error

    found = []
    for monitors in ([], [SignalMonitor(), SignalMonitor()]):
        module, trainer = kit.Net(), kit.trainer(*monitors, limit_val_batches=0, logger=False)
        module.net[3].register_forward_pre_hook(fail)
        with pytest.raises((error, SystemExit)), promises.restoring_ctrl_c():
            trainer.fit(module, kit.Growing())
        found.append(
            (promises.traces(trainer, module), len(trainer.optimizers[0]._optimizer_step_post_hooks))
        )
    assert found[0] == found[1]


def test_a_selection_with_nothing_to_read_is_reported():
    with kit.our_warnings() as said:
        monitor, _ = watch(kit.conv_net, arguments={"modules": nn.Flatten}, logger=False)
    assert kinds(monitor) == ["not_measured"] and len(said) == 1 and "modules=" in said[0]


@pytest.mark.parametrize("arguments", [{"min_samples": 0}, {"dormant_below": 2}, {"threshold": -1}])
def test_bad_arguments_are_named(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        SignalMonitor(**arguments)
