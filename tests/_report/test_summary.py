import io
import math
import sys
from pathlib import Path

import pytest
import torch
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.loggers.logger import DummyLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_nnlab import (
    BatchNormMonitor,
    Finding,
    MemorizationMonitor,
    ShrinkAndPerturb,
    recommended_monitors,
)
from lightning_nnlab._report import charts
from lightning_nnlab._report.findings import as_markdown
from tests import kit


def test_names_in_a_finding_stay_text():
    text = as_markdown(["X"], [Finding("stale", "<img src=x>\n*a*_[b](c)", "e", "r")])
    assert text.splitlines()[-1] == r"- **&lt;img src=x&gt; \*a\*\_\[b\](c)**: e; r"


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize(
    "values",
    [
        [],
        [0.0],
        [math.nan, math.inf],
        [1.0, 1.0],
        [1e-300, 1e300],
        [-1, 2.5, 1e-9],
        [1.0, 1.0 + 1e-15],
        [3e38, 1],
    ],
)
def test_a_chart_takes_any_values(values, log):
    picture = charts.draw([charts.Panel("título 層", "x", values, {"y": values}, log, log)] * 3)
    assert picture.shape == (675, 350, 3) and len(set(picture.flat)) > 2


def test_values_are_logged_on_lightnings_own_step_axis():
    """`global_step` would run twice as fast here."""

    class Logging(kit.ManualNet):
        def training_step(self, batch, batch_idx):
            self.log("gamma", (self.net[1].weight.mean() + self.net[4].weight.mean()) / 2)
            super().training_step(batch, batch_idx)

    with kit.our_warnings():
        logs = kit.scalars(
            kit.fit(BatchNormMonitor(every_n_train_steps=5), model=Logging(), log_every_n_steps=1)
        )
    assert logs["batch_norm/gamma"] == pytest.approx(
        {step: logs["gamma"][step] for step in (0, 5, 10, 15, 17)}
    )
    assert list(logs["batch_norm/val_drift"]) == list(logs["val_loss"])


def test_a_healthy_fit_has_no_warning_and_one_line_for_what_does_not_apply(capsys):
    monitors, module = recommended_monitors(), kit.Net(lambda: nn.Sequential(nn.Flatten(), nn.Linear(36, 4)))
    with kit.our_warnings() as said:
        kit.fit(*monitors, ShrinkAndPerturb(), model=module, data=DataLoader(kit.blobs(), 16), logger=False)
    assert not said and not [x for monitor in monitors for x in monitor.findings]
    table, verdict, quiet, files = capsys.readouterr().out.splitlines()
    assert table.startswith("MemorizationMonitor: label_issues.csv ranks 96 labels")
    assert verdict == "No findings from SignalMonitor, AlignmentMonitor, MemorizationMonitor"
    assert all(
        x in quiet
        for x in ("no BatchNorm layer", "WarmStartMonitor (no new data", "ShrinkAndPerturb (no new")
    )
    assert (Path(files.rpartition(" ")[2]) / "label_issues.csv").exists()


@pytest.mark.parametrize("targets", [torch.randn(96), torch.randn(96, 3), torch.arange(96.0) % 7])
@pytest.mark.parametrize("make", [recommended_monitors, lambda: [MemorizationMonitor()]])
def test_regression_is_not_told_about_mixup(targets, make, capsys):
    class Regression(kit.Net):
        def loss(self, batch):
            return nn.functional.mse_loss(self(batch[0]), batch[1].view(len(batch[1]), -1))

    torch.manual_seed(0)
    module = Regression(
        lambda: kit.conv_net(targets[0].numel()), lambda x: torch.optim.SGD(x.parameters(), 0.01)
    )
    with kit.our_warnings() as said:
        kit.fit(*make(), model=module, data=DataLoader(TensorDataset(kit.blobs().tensors[0], targets), 16))
    assert "mixup" not in capsys.readouterr().out + "".join(said)
    assert not said or (make is not recommended_monitors and not targets.frac().any())


def test_runs_without_a_folder_of_their_own_get_one():
    for _ in range(2):
        kit.fit(MemorizationMonitor(), logger=False, max_epochs=1)
    kit.fit(MemorizationMonitor(), logger=[DummyLogger(), CSVLogger("csv")], max_epochs=1)
    assert sorted(x.parent.as_posix() for x in Path().rglob("label_issues.csv")) == [
        "csv/lightning_logs/version_0",
        "nnlab_logs/version_0",
        "nnlab_logs/version_1",
    ]


def test_a_console_that_has_no_greek_letters_gets_the_summary(monkeypatch):
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "ascii"))
    module = kit.Net()
    module.net[1].momentum, module.net[1].running_mean[:] = 1e-6, 9
    kit.fit(BatchNormMonitor(), model=module)
    console.seek(0)
    assert "net.1" in console.read()
