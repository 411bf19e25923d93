import json
import math
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import yaml
from filelock import FileLock
from tensorboard.plugins.hparams import metadata
from torch.utils.data import DataLoader

from lightning_nnlab import cli
from lightning_nnlab.experiments.runner import build_cli
from lightning_nnlab.experiments.search import search
from lightning_nnlab.experiments.search_space import Space
from tests import kit

FOLDER = Path("lightning_logs/search")


class Bowl(pl.LightningModule):
    """One step of SGD on (w − 1)² from 0, which leaves a loss of (2·lr − 1)²."""

    started = []  # noqa: RUF012
    accidents = {}  # noqa: RUF012

    def __init__(self, lr: float = 0.1, label: str | None = None):
        super().__init__()
        self.save_hyperparameters()
        self.w = torch.nn.Parameter(torch.zeros(1))

    def train_dataloader(self):
        return DataLoader([0])

    val_dataloader = train_dataloader

    def training_step(self, batch):
        self.started.append(self.hparams.lr)
        if accident := self.accidents.pop(self.hparams.lr, None):
            raise accident
        return (self.w - 1).square().sum()

    def validation_step(self, batch):
        self.log_dict({"val/loss": (self.w - 1).square().sum(), "val/acc": float(self.hparams.lr)})

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
    Bowl.started.clear()
    Bowl.accidents.clear()
    config = {"model": {"class_path": f"{__name__}.Bowl"}, "trainer": {"max_epochs": 1, "accelerator": "cpu"}}
    Path("run.yaml").write_text(yaml.safe_dump(config))


def arguments(space, **settings):
    return [
        "--config=run.yaml",
        f"--search.space={json.dumps(space)}",
        *(f"--search.{k}={v}" for k, v in settings.items()),
    ]


def hparams(index):
    """What TensorBoard's HParams tab reads from a trial."""
    found = [
        v for _, v in kit.summaries(FOLDER / f"trial_{index}") if v.tag == metadata.SESSION_START_INFO_TAG
    ]
    (info,) = [metadata.parse_session_start_info_plugin_data(v.metadata.plugin_data.content) for v in found]
    return {key: getattr(value, value.WhichOneof("kind")) for key, value in info.hparams.items()}


def test_a_grid_outlives_divergence_and_leaves_a_config_that_trains(capsys):
    cli.main(["search", *arguments({"model.lr": [1e30, 0.4], "model.label": [None, "b"]})])
    assert Bowl.started == [1e30, 1e30, 0.4, 0.4]
    assert hparams(0) == {"model.lr": 1e30, "model.label": "null", "status": "diverged"}
    assert hparams(3) == {"model.lr": 0.4, "model.label": "b", "status": "complete"}
    assert math.isnan(kit.last(FOLDER / "trial_0", "search/score"))
    assert kit.last(FOLDER / "trial_3", "search/score") == pytest.approx(0.04)
    assert "Best: trial_2" in capsys.readouterr().out
    best = build_cli(["fit", "--config", str(FOLDER / "best.yaml")], run=True)
    assert best.trainer.callback_metrics["val/loss"].item() == pytest.approx(0.04)
    saved_by_fit = f"--config={best.trainer.log_dir}/config.yaml"
    assert search([saved_by_fit, "--search.name=again", "--search.space={model.lr: [5e-1]}"]).best_value == 0


def test_infinite_weights_cannot_win_on_a_finite_accuracy():
    assert search(arguments({"model.lr": [0.1, 3e38, 0.2]}, monitor="val/acc")).best_params == {
        "model.lr": 0.2
    }


def test_a_random_search_resumes_where_it_stopped_and_can_be_extended():
    space = {"model.lr": {"low": 0.01, "high": 1.0, "log": True}}
    rates = [point["model.lr"] for point in Space(space).points("random", 4, 0)]
    assert len(set(rates)) == 4
    Bowl.accidents.update({rates[0]: MemoryError("no room"), rates[2]: SystemExit(1)})
    with pytest.raises(SystemExit):
        search(arguments(space, sampler="random", trials=3))
    assert hparams(0)["status"] == "failed"
    study = search(arguments(space, sampler="random", trials=4))
    assert Bowl.started == [rates[index] for index in (0, 1, 2, 0, 2, 3)]
    assert hparams(0)["status"] == "complete"
    assert study.best_value == pytest.approx(min((2 * lr - 1) ** 2 for lr in rates), rel=1e-4)
    with pytest.raises(ValueError, match="another config"):
        search([*arguments(space, sampler="random"), "--trainer.max_epochs=2"])
    with FileLock(FOLDER / "running.lock"), pytest.raises(ValueError, match="another search is running"):
        search(arguments(space, sampler="random"))


@pytest.mark.parametrize(
    ("space", "settings", "message"),
    [
        ({"model.lrr": [0.1]}, {}, "lrr"),
        ({"model.lr": [0.1, "fast"]}, {}, "fast"),
        ({"model.lr": {"low": 0.1, "high": 1}}, {}, "a grid needs a list"),
        ({name: list(range(100)) for name in "abcdef"}, {}, "at most 10,000 trials"),
        ({"model.lr": [0.1]}, {"name": "../up"}, "plain folder name"),
        ({"model.lr": [0.1]}, {"monitor": "val/f1"}, "set search.mode"),
    ],
)
def test_a_faulty_search_stops_before_training(space, settings, message):
    with pytest.raises(SystemExit, match=message):
        cli.main(["search", *arguments(space, **settings)])
    assert not Bowl.started and not FOLDER.exists()


def test_a_misspelt_monitor_costs_one_trial_and_can_be_corrected():
    with pytest.raises(ValueError, match=r"logged only .*val/loss"):
        search(arguments({"model.lr": [0.1, 0.2]}, monitor="val_loss"))
    assert Bowl.started == [0.1]
    assert search(arguments({"model.lr": [0.1]})).best_value == pytest.approx(0.64)


def test_fields_inside_lists_and_fields_that_change_together():
    config = {
        "model": {"class_path": "m.Net", "init_args": {"a": 0, "b": 0, "options": None}},
        "trainer": {
            "callbacks": [{"class_path": "m.First"}, {"class_path": "m.Second", "init_args": {"x": 0}}]
        },
    }
    space = Space(
        {
            "model": [{"a": 1, "options.k": 2}],
            "trainer.callbacks.Second.x": [3],
            "trainer.callbacks.0.y": [True],
        }
    )
    result = space.apply(next(space.points("grid", None, 0)), config)
    assert result["model"]["init_args"] == {"a": 1, "b": 0, "options": {"k": 2}}
    assert [item["init_args"] for item in result["trainer"]["callbacks"]] == [{"y": True}, {"x": 3}]
    assert config["model"]["init_args"]["a"] == 0


def test_the_example_search_runs():
    configs = [
        f"--config={Path(__file__).parents[2] / 'configs' / name}.yaml" for name in ("digits", "search")
    ]
    study = search([*configs, "--search.trials=1", "--trainer.max_epochs=1", "--trainer.accelerator=cpu"])
    assert study.best_value > 0.3


@pytest.mark.parametrize("cut", [1, 20])
def test_a_journal_that_is_cut_off_is_named_and_left_as_it_is(cut):
    command = ["search", *arguments({"model.lr": [0.1, 0.2]})]
    cli.main(command)
    (journal := FOLDER / "study.log").write_bytes(damaged := journal.read_bytes()[:-cut])
    with pytest.raises(SystemExit, match=r"study\.log is cut off or damaged at line \d+"):
        cli.main(command)
    assert journal.read_bytes() == damaged
    journal.write_bytes(damaged[: damaged.rindex(b"\n") + 1])
    cli.main(command)
