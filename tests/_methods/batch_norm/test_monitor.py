import pytest
import torch
from pytorch_lightning.callbacks import EarlyStopping
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_nnlab import BatchNormMonitor
from lightning_nnlab.functional import batch_norm_drift
from tests import kit


def findings(monitor):
    return {finding.kind: finding.subject for finding in monitor.findings}


def on_digits(monitor, net, batch_size=64, validation=None, seed=0, steps=120):
    torch.manual_seed(seed)
    train, held_out = kit.digits()
    data = DataLoader(train, batch_size, shuffle=True), DataLoader(validation or held_out, batch_size)
    module = kit.Net(net, lambda m: torch.optim.Adam(m.parameters(), 1e-3), seed)
    options = {"val_check_interval": steps // 2, "check_val_every_n_epoch": None, "max_steps": steps}
    return kit.fit(monitor, model=module, data=data, **options)


def digits_net(**options):
    return lambda: kit.conv_net(10, 16, lambda width: nn.BatchNorm2d(width, **options))


def test_the_logged_figures_are_the_layers_own():
    module, x = kit.Net(), kit.blobs().tensors[0]
    layer = module.net[1]
    for tensor, low in [(layer.running_mean, -1), (layer.running_var, 1), (layer.weight, 2), (layer.bias, 3)]:
        nn.init.uniform_(tensor, low, low + 2)
    expected = {
        "running_mean": layer.running_mean.square().mean().sqrt().item(),
        "running_var": layer.running_var.mean().item(),
        "gamma": layer.weight.mean().item(),
        "beta": layer.bias.mean().item(),
        "drift": batch_norm_drift(layer, module.net[0](x)).drift,
    }
    with kit.our_warnings():
        trainer = kit.fit(
            BatchNormMonitor(), model=module, data=(DataLoader(kit.blobs(), 96),) * 2, max_epochs=1
        )
    expected["val_drift"] = batch_norm_drift(layer, module.net[0](x)).drift
    logs = {tag: points[0] for tag, points in kit.scalars(trainer).items()}
    assert {key: logs[f"batch_norm_layers/{key}/net.1"] for key in expected} == pytest.approx(
        expected, rel=1e-5
    )
    assert logs["batch_norm/drift"] == max(logs[f"batch_norm_layers/drift/net.{i}"] for i in (1, 4))
    assert logs["batch_norm/gamma"] == pytest.approx((expected["gamma"] + 1) / 2)


def test_every_kind_of_batch_norm():
    from torchvision.ops import FrozenBatchNorm2d

    shared = nn.BatchNorm1d(36, momentum=None, affine=False)
    layers = [
        nn.LazyBatchNorm2d(),
        FrozenBatchNorm2d(1),
        nn.Unflatten(1, (1, 1)),
        nn.BatchNorm3d(1),
        nn.Flatten(),
    ]
    layers += [shared, nn.Tanh(), shared, nn.BatchNorm1d(36, track_running_stats=False), nn.SyncBatchNorm(36)]
    monitor = BatchNormMonitor()
    with kit.our_warnings():
        logs = kit.scalars(
            kit.fit(monitor, model=kit.Net(nn.Sequential(*layers, nn.Linear(36, 4))), num_sanity_val_steps=0)
        )
    named = {
        key: {int(tag.split(".")[1]) for tag in logs if f"_layers/{key}/" in tag}
        for key in ("drift", "gamma")
    }
    assert named == {"drift": {0, 1, 3, 5, 9}, "gamma": {0, 1, 3, 8, 9}}
    assert "not_measured" not in findings(monitor)


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("batch_size", [4, 64])
def test_a_healthy_network_has_no_finding_even_on_sorted_validation_data(batch_size, seed):
    held_out, monitor = kit.digits()[1], BatchNormMonitor(every_n_train_steps=20)
    with kit.our_warnings() as said:
        trainer = on_digits(
            monitor, digits_net(), batch_size, Subset(held_out, held_out.tensors[1].argsort().tolist()), seed
        )
    assert not said and not monitor.findings
    assert kit.last(trainer, "batch_norm/drift") < 0.5 and kit.last(trainer, "batch_norm/val_drift") < 0.5


def test_stale_statistics_are_named_with_evidence_and_remedy(capsys):
    def net():
        layers = digits_net()()
        layers[4].momentum = 1e-4
        return layers

    monitor = BatchNormMonitor()
    with kit.our_warnings() as said:
        trainer = on_digits(monitor, net)
    assert findings(monitor) == {"stale": "net.4"} and not said
    drift = kit.last(trainer, "batch_norm/val_drift")
    sentence = f"net.4: running statistics are stale, drift {drift:.1f}σ on validation data; add RecalibrateBatchNorm()"
    assert (
        sentence in capsys.readouterr().out
        and f"{drift:.1f}σ".encode() in kit.texts(trainer)["findings/text_summary"]
    )


def test_validation_data_prepared_differently_shows_only_in_validation():
    x, y = kit.digits()[1].tensors
    monitor = BatchNormMonitor()
    with kit.our_warnings():
        trainer = on_digits(monitor, digits_net(), validation=TensorDataset(8 * (x + 1), y))
    assert kit.last(trainer, "batch_norm/drift") < 0.5 < 2 < kit.last(trainer, "batch_norm/val_drift")
    assert "prepared like training data" in monitor.findings[0].remedy


def test_validate_alone_measures_and_warns():
    module = kit.Net()
    module.net[4].running_mean += 5
    trainer = kit.trainer(BatchNormMonitor())
    with kit.our_warnings() as said:
        trainer.validate(module, DataLoader(kit.blobs(), 32), verbose=False)
    assert "net.4" in said[0] and kit.last(trainer, "batch_norm/val_drift") > 5


@pytest.mark.parametrize(
    "freeze", [lambda layer: layer.eval(), lambda layer: setattr(layer, "momentum", 0.0)]
)
def test_a_layer_that_is_never_updated_is_named(freeze):
    module, monitor = kit.Net(), BatchNormMonitor()
    freeze(module.net[4])
    with kit.our_warnings() as said:
        kit.fit(monitor, model=module)
    assert (
        findings(monitor)["never_updated"] == "net.4"
        and "net.4: running statistics were never updated" in said[0]
    )


def test_one_overflow_spoils_a_layer_for_good_and_is_named():
    """The loss stays finite, so nothing else would show it."""
    module, monitor = kit.Net(), BatchNormMonitor()
    spoil = kit.hook(
        "on_train_epoch_end", lambda t, m: t.current_epoch == 1 and m.net[4].running_var[0].fill_(torch.inf)
    )
    with kit.our_warnings() as said:
        trainer = kit.fit(spoil, monitor, model=module)
    assert trainer.callback_metrics["train_loss"].isfinite()
    assert (
        findings(monitor)["non_finite"] == "net.4" and sum("not finite" in message for message in said) == 1
    )


def test_a_model_without_batch_norm_gets_one_quiet_line(capsys):
    monitor, module = BatchNormMonitor(), kit.Net(nn.Sequential(nn.Flatten(), nn.Linear(36, 4)))
    with kit.our_warnings() as said:
        trainer = kit.fit(monitor, model=module)
        trainer.validate(module, kit.Growing(), verbose=False)
    assert not said and not monitor.findings
    assert capsys.readouterr().out == "Not applicable: BatchNormMonitor (no BatchNorm layer)\n"


def test_a_deep_network_keeps_to_a_bounded_number_of_tags():
    net = nn.Sequential(nn.Flatten(), *(nn.BatchNorm1d(36) for _ in range(100)), nn.Linear(36, 4))
    with kit.our_warnings():
        tags = kit.scalars(kit.fit(BatchNormMonitor(), model=kit.Net(net), max_epochs=1))
    assert len([tag for tag in tags if tag.startswith("batch_norm")]) <= 6 * 33


def test_a_monitored_tag_is_fresh_at_each_look():
    stopper = EarlyStopping("batch_norm/drift", patience=99)
    with kit.our_warnings():
        logs = kit.scalars(kit.fit(BatchNormMonitor(), stopper))
    assert list(logs["batch_norm/drift"]) == [0, 1, 3, 6, 9, 13, 17]


def test_activation_checkpointing_is_measured_once():
    from tests.conformance.setups import Checkpointed

    with kit.our_warnings():
        plain, recomputed = (
            kit.scalars(kit.fit(BatchNormMonitor(), model=x))
            for x in (kit.Net(), Checkpointed(use_reentrant=False))
        )
    assert recomputed["batch_norm/drift"][0] == plain["batch_norm/drift"][0]
