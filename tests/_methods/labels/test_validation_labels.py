"""Validation labels, in a fit and under `trainer.validate()`."""

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from pytorch_lightning.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_nnlab import LabelNoise, MemorizationMonitor, recommended_monitors
from lightning_nnlab.functional import corrupt_labels
from tests import kit, tasks
from tests._methods.labels.test_monitor import Stream, table
from tests._methods.labels.test_tasks import fit
from tests.conformance import promises

pytestmark = pytest.mark.filterwarnings("ignore")
X, TRUE = kit.blobs(400, seed=1).tensors
GIVEN = corrupt_labels(TRUE, 0.1)
HELD_OUT = TensorDataset(X, GIVEN)
FILE = "validation_label_issues.csv"


def classifier():
    module = tasks.Module(tasks.mixed_up()[0].net, F.cross_entropy)
    module.validation_step = lambda batch, batch_idx, dataloader_idx=0: module.loss(batch)
    return module


def trained():
    fit(module := classifier(), kit.blobs(320), epochs=4)
    return module


def assert_found(issues, rows=slice(None)):
    assert torch.equal(issues.given, GIVEN[rows][issues.index])
    assert torch.equal(issues.flagged, (GIVEN != TRUE)[rows][issues.index])


def test_a_fit_checks_its_validation_labels_too(capsys):
    data = DataLoader(kit.blobs(320), 32, True), DataLoader(Subset(HELD_OUT, range(50, 400)), 64)
    trainer = kit.fit(monitor := MemorizationMonitor(), model=classifier(), data=data, max_epochs=4)
    assert_found(issues := monitor.validation_issues(), slice(50, None))
    assert [int(row["source_row"]) for row in table(trainer, FILE)] == (issues.index + 50).tolist()
    assert [finding[:2] for finding in monitor.findings] == [("wrong_labels", "validation labels")]
    assert f"{FILE} ranks 350 labels" in capsys.readouterr().out and not monitor.label_issues().flagged.any()


@pytest.mark.parametrize(
    "options", [{}, {"shuffle": True}, {"shuffle": True, "num_workers": 1, "persistent_workers": True}]
)
def test_validate_needs_no_fit(options, capsys):
    module, states = trained(), []
    capsys.readouterr()
    for callbacks in ([], [monitor := MemorizationMonitor()]):
        promises.seed_everything()
        (trainer := kit.trainer(*callbacks)).validate(
            module, DataLoader(HELD_OUT, 64, **options), verbose=False
        )
        states.append((promises.random_state(), promises.traces(trainer, module)))
    assert states[0] == states[1] and "reset" not in vars(trainer.validate_loop)
    assert_found(monitor.validation_issues())
    assert len(table(trainer, FILE)) == 400 and "validation labels: " in capsys.readouterr().out


def test_the_logits_are_told_from_features_probabilities_metrics_and_another_head():
    module, scores = trained(), []
    module.other, module.softmax = nn.Linear(36, 4), nn.Sequential(module.net, nn.Softmax(1))
    module.recall = torchmetrics.Recall("multiclass", num_classes=4, average=None)

    def busy(batch, batch_idx):
        module.recall(module.softmax(batch[0]), batch[1])
        module.other(batch[0].flatten(1))

    for step in (module.validation_step, busy):
        module.validation_step, monitor = step, MemorizationMonitor()
        kit.trainer(monitor).validate(module, DataLoader(HELD_OUT, 64), verbose=False)
        scores.append(monitor.validation_issues().score)
    assert torch.equal(*scores)


@pytest.mark.parametrize("name", ["tokens", "pixels", "tags", "regression"])
def test_validate_on_other_kinds_of_label(name):
    module, x, true = tasks.ALL[name]()
    fit(module, (x, true))
    given = true.clone()
    given[:12] = (
        true[:12].where(true[:12] < 0, (true[:12] + 1) % 2) if name != "regression" else true[:12] + 3
    )
    kit.trainer(monitor := MemorizationMonitor()).validate(
        module, DataLoader(TensorDataset(x, given), 50), verbose=False
    )
    issues = monitor.validation_issues()
    assert set(issues.index[issues.flagged].tolist()) == set(range(12))


def test_several_loaders_share_a_table_and_label_noise_stays_out():
    loaders = [DataLoader(Subset(HELD_OUT, rows), 64) for rows in (range(150), range(150, 400))]
    monitor, data = MemorizationMonitor(), (DataLoader(kit.blobs(320), 32, True), loaders)
    kit.fit(LabelNoise(0.1), monitor, MemorizationMonitor(), model=classifier(), data=data, max_epochs=4)
    issues = monitor.validation_issues()
    assert len(issues.index) == 400 and torch.equal(issues.given, GIVEN[issues.index + 150 * issues.loader])


def test_a_stream_needs_ids():
    module, loader = trained(), DataLoader(Stream(lambda index: f"n{index}"), 16)
    kit.trainer(monitor := MemorizationMonitor(target=1, sample_id=2)).validate(module, loader, verbose=False)
    assert sorted(monitor.validation_issues().id) == sorted(f"n{index}" for index in range(96))
    with kit.our_warnings() as said:
        kit.trainer(monitor := MemorizationMonitor(target=1)).validate(module, loader, verbose=False)
    assert len(said) == 1 and "sample_id=" in said[0]
    with pytest.raises(RuntimeError, match="sample_id="):
        monitor.validation_issues()


@pytest.mark.parametrize(
    "loader",
    [
        DataLoader(Stream(str), 16),
        DataLoader(X, 64),
        CombinedLoader([DataLoader(HELD_OUT, 64)] * 2, "min_size"),
    ],
)
def test_validation_that_cannot_be_read_leaves_the_fits_verdict_alone(loader):
    module, monitors = classifier(), recommended_monitors()
    module.validation_step = lambda batch, batch_idx: None
    with kit.our_warnings() as said:
        kit.fit(*monitors, model=module, data=(DataLoader(kit.blobs(320), 32, True), loader), max_epochs=4)
    assert not said and not monitors[3].findings and len(monitors[3].label_issues().index) == 320
    with pytest.raises(RuntimeError, match="no validation labels"):
        monitors[3].validation_issues()


@pytest.mark.parametrize("task", ["classes", "tags"])
def test_a_network_that_has_memorised_noise_does_not_blame_clean_validation_labels(task):
    (x, y), held_out = kit.digits()[0][:400], kit.digits()[1].tensors
    y, criterion = corrupt_labels(y, 0.2), F.cross_entropy
    if task == "tags":  # the digit's bits
        y, bits = ((labels[:, None] >> torch.arange(4) & 1).float() for labels in (y, held_out[1]))
        held_out, criterion = (held_out[0], bits), F.binary_cross_entropy_with_logits
    outputs = 4 if task == "tags" else 10
    module = tasks.Module(
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, outputs)),
        criterion,
        0.01,
    )
    fit(module, (x, y), epochs=40)
    kit.trainer(monitor := MemorizationMonitor()).validate(
        module, DataLoader(TensorDataset(*held_out), 128), verbose=False
    )
    issues = monitor.validation_issues()
    assert (issues.score > 0).float().mean() > 0.03 and not issues.flagged.any()
    assert [finding.kind for finding in monitor.findings] == ["inconclusive"]


def test_an_untrained_model_is_inconclusive():
    kit.trainer(monitor := MemorizationMonitor()).validate(
        classifier(), DataLoader(HELD_OUT, 64), verbose=False
    )
    assert [finding.kind for finding in monitor.findings] == ["inconclusive"]
