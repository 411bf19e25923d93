import math

import pytest
import pytorch_lightning as pl

from lightning_nnlab import BatchNormMonitor, Finding
from lightning_nnlab._trainer import charts
from lightning_nnlab._trainer.findings import as_markdown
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
    assert picture.size == (420, 750) and len(picture.getcolors()) > 2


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


@pytest.mark.parametrize("method", ["_see", "collect", "measure", "draw"])
def test_a_fault_in_a_monitor_is_a_finding_and_not_the_end_of_the_run(method, monkeypatch):
    monkeypatch.setattr(BatchNormMonitor, method, lambda *_: 1 / 0)
    monitor = BatchNormMonitor(every_n_train_steps=2)
    with kit.our_warnings() as said:
        assert kit.fit(monitor).state.status == pl.trainer.states.TrainerStatus.FINISHED
    assert sum("ZeroDivisionError" in message for message in said) == 1
    assert "not_measured" in [finding.kind for finding in monitor.findings]
