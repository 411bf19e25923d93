import json
import re
from pathlib import Path

import pytest

from lightning_nnlab.cli import main
from lightning_nnlab.experiments.reproduce import plan, tables, trial
from lightning_nnlab.experiments.reproduce.schedule import Scheduler
from lightning_nnlab.experiments.reproduce.sources import Sources
from tests import kit

pytestmark = pytest.mark.filterwarnings("ignore")
PAGES = "".join(x.read_text(encoding="utf-8") for x in (Path(__file__).parents[2] / "docs").glob("re*.md"))


@pytest.fixture(autouse=True)
def _seed_is_undone(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    monkeypatch.setenv("PL_SEED_WORKERS", "0")


@pytest.mark.parametrize("name", plan.topic_names())
def test_the_quick_form_writes_logs_a_figure_and_numbers(name, capsys):
    main(["reproduce", name, "--quick", "--jobs=1", "--out=out"])
    folder, studies = Path("out", f"{name}_quick"), plan.load_topic(name).studies
    text = (folder / "results.md").read_text(encoding="utf-8")
    assert re.findall("^## (.*)", text, re.M) == [study.name for study in studies]
    assert "test no claim" in capsys.readouterr().out and "nan" not in text
    assert (folder / "figure.png").read_bytes().startswith(b"\x89PNG")
    for result in folder.rglob("result.json"):
        logged = kit.scalars(result.parent)
        assert all(
            set(map(int, curve)) <= set(logged[tag])
            for tag, curve in json.loads(result.read_text())["curves"].items()
        )
    assert all(f"`{study.name}`" in PAGES for study in studies), "a study has no verdict in the docs"


def test_without_a_name_it_lists_them(capsys):
    main(["reproduce"])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == plan.topic_names()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["warmstart"], "warm_start"),
        (["rotation", "--only", "gap"], "representations"),
        (["rotation", "--jobs=0"], "--jobs"),
        (["memorization", "--cifar10=nowhere", "--jobs=1"], "nowhere does not exist"),
        (["alignment", "--quick", "--only", "initialisation", "--jobs=1"], "weights from labels"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(SystemExit, match=message):
        main(["reproduce", *options])


def study(**changes):
    config = {
        "data.name": "cifar10",
        "data.train_size": 256,
        "data.epochs_per_round": 3,
        "model.network": "logistic",
    }
    arm = plan.Arm(("One",), config | changes, {"model.lr": [1e-6, 0.05, 1e-5]})
    return plan.Study("study", "A study", ["Arm"], [arm], {"Accuracy": "test/accuracy"}, seeds=2)


def run(study, jobs=1):
    with Scheduler(Sources("", None, quick=True), jobs) as scheduler:
        return scheduler.run(study, Path("out").resolve())


def test_tuning_picks_by_validation_and_the_table_gives_the_spread():
    (outcome,) = run(study())
    assert outcome.settings == [{"model.lr": 0.05}] * 2
    a, b = (100 * kit.last(f"out/study/One_lr=0.05/seed_{seed}", "test/accuracy") for seed in (0, 1))
    assert f"| One | {(a + b) / 2:.1f} ± {abs(a - b) / 2**0.5:.1f} | lr 0.05  |" in tables.markdown(
        study(), [outcome]
    )


def test_an_interrupted_experiment_keeps_its_finished_runs(monkeypatch):
    fits, original = [], trial.Trial._fit

    def counted(self):
        fits.append(self.place)
        if len(fits) == 3:
            raise KeyboardInterrupt
        return original(self)

    monkeypatch.setattr(trial.Trial, "_fit", counted)
    with pytest.raises(KeyboardInterrupt):
        run(study())
    run(study())
    assert len(fits) == 5 and fits[2] == fits[3] and len(set(fits)) == 4
    run(study(**{"data.epochs_per_round": 2}))
    assert len(fits) == 9, "results of another config were kept"


def test_parallel_runs_give_the_same_numbers(tmp_path, monkeypatch):
    (alone,) = run(study())
    (tmp_path / "again").mkdir()
    monkeypatch.chdir(tmp_path / "again")
    (together,) = run(study(), jobs=2)
    assert [x["final"] for x in together.records] == [x["final"] for x in alone.records]
