"""Each callback logs on the device what it logs on the CPU, and does not wait for the device on ordinary steps."""

import numpy as np
import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_nnlab import LabelNoise, MemorizationMonitor, RecalibrateBatchNorm, Retrain
from lightning_nnlab._lightning.data import refetch
from tests import kit, tasks
from tests.conformance import promises
from tests.conformance.catalogue import CALLBACKS, build
from tests.conformance.setups import SETUPS

OPTIONS = {
    "MemorizationMonitor": {"critical_sample_radius": 0.1},
    "RecalibrateBatchNorm": {"compare": "val_loss"},
}


def wide():
    """Large enough that the monitors take samples of its weights and activations."""
    body = nn.Conv2d(1, 32, 3, bias=False), nn.BatchNorm2d(32), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*body, nn.Linear(512, 160), nn.Tanh(), nn.Linear(160, kit.CLASSES))


@pytest.mark.parametrize("name", CALLBACKS)
def test_a_fit_and_a_resume_log_what_they_log_on_the_cpu(name):
    logs = []
    for folder, place in (("cpu", {"strategy": "auto"}), ("device", {})):
        saver = ModelCheckpoint(folder, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
        for others, path in (([saver], None), ([], f"{folder}/epoch=2.ckpt")):
            with kit.our_warnings() as said:
                trainer = kit.fit(
                    *build(name, **OPTIONS), *others, model=kit.Net(wide), ckpt_path=path, **place
                )
            assert not said
            logs.append(kit.scalars(trainer))
    for expected, found in zip(logs[:2], logs[2:], strict=True):
        assert found.keys() == expected.keys() and any("/" in tag for tag in found)
        for tag in expected:
            assert found[tag] == pytest.approx(expected[tag], rel=1e-3, abs=1e-5, nan_ok=True), tag


def test_nights_deploy_the_model_that_they_do_on_the_cpu_and_do_not_wait_on_ordinary_steps(ledger):
    weights, totals = [], []
    count = kit.hook(
        "on_train_batch_start", lambda *_: totals.append(sum(n for x, n in ledger.waits.items() if x[0]))
    )
    for folder, place in (("cpu", {"strategy": "auto"}), ("device", {})):
        path = None
        for size, classes in ((48, 4), (72, 4), (96, 5)):
            data = DataLoader(Subset(kit.blobs(), range(size)), 8), DataLoader(kit.blobs(32, seed=1), 16)
            model = kit.Net(lambda classes=classes: kit.conv_net(classes))
            trainer = kit.fit(
                count, Retrain(epochs=1), model=model, data=data, ckpt_path=path, max_epochs=2, **place
            )
            trainer.save_checkpoint(path := f"{folder}.ckpt")
        weights.append({name: x.cpu() for name, x in kit.weights(model).items()})
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-5)
    assert not np.diff(totals)[-10:].any()


def test_no_wait_on_steps_that_log_nothing(ledger, request):
    if request.config.getoption("device") == "mps":
        pytest.skip("the same code runs")
    totals = []
    count = kit.hook(
        "on_train_batch_start", lambda *_: totals.append(sum(n for x, n in ledger.waits.items() if x[0]))
    )
    callbacks = [kind(0.2) if name == "LabelNoise" else kind() for name, kind in CALLBACKS.items()]
    kit.fit(count, *callbacks, data=DataLoader(kit.blobs(), 4), max_epochs=1)
    assert totals[0] > 0 and not np.diff(totals)[10:-1].any()


@pytest.mark.parametrize("name", tasks.ALL)
def test_each_kind_of_label_is_scored_as_on_the_cpu_without_a_wait_on_ordinary_steps(name, ledger, request):
    tables, totals = [], []
    count = kit.hook(
        "on_train_batch_start", lambda *_: totals.append(sum(n for x, n in ledger.waits.items() if x[0]))
    )
    for place in ({"strategy": "auto"}, {}):
        module, *data = tasks.mixed_up(share=0.6) if name == "mixed_up" else tasks.ALL[name]()
        loader, monitor = DataLoader(TensorDataset(*(x[:120] for x in data)), 8), MemorizationMonitor()
        options = {"model": module, "data": (loader, loader), "max_epochs": 2, "limit_val_batches": 2}
        with kit.our_warnings() as said:
            kit.fit(count, LabelNoise(tasks.RATES[name]), monitor, **options, **place)
        assert len(said) == 1 and "has trained on" in said[0]
        tables.append(
            [x.score[x.index.argsort()] for x in (monitor.label_issues(), monitor.validation_issues())]
        )
    torch.testing.assert_close(*tables, rtol=0.02, atol=0.1, equal_nan=True)
    # Apple's device waits for the one copy of the labels to it.
    assert np.diff(totals)[-13:].max() <= (request.config.getoption("device") == "mps")


def test_a_streams_batches_wait_on_the_host_when_the_device_is_full(monkeypatch):
    def fit():
        promises.seed_everything()
        setup, held = SETUPS["iterable_dataset"](), []
        callback = RecalibrateBatchNorm()
        note = kit.hook(
            "on_train_epoch_end",
            lambda *_: held.append(callback.run.recalibration._recent.batches()[0]["image"]),
        )
        kit.fit(callback, note, model=setup.model, data=setup.data, max_epochs=2)
        return kit.weights(setup.model), held[-1].device

    roomy = fit()
    monkeypatch.setattr(refetch, "spare_memory", lambda device, wanted: 0)
    full = fit()
    promises.assert_identical(full[0], roomy[0])
    assert full[1] == torch.device("cpu") != roomy[1]
