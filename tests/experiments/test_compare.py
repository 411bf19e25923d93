import json
import shlex
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_nnlab.cli import main
from lightning_nnlab.experiments.compare import compare
from lightning_nnlab.experiments.report import Comparison, Run
from lightning_nnlab.models import ImageClassifier


class Watch(pl.Callback):
    """Keeps the weights as each round starts and ends, and the last round's batches."""

    def __init__(self):
        self.starts, self.ends, self.batches, self.rates = [], [], [], []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == 0 and trainer.current_epoch % 2 == 0:
            self.starts.append({name: value.clone() for name, value in module.named_parameters()})
            self.batches, self.rates = [], []
            assert not trainer.optimizers[0].state
        self.batches.append(batch)
        self.rates.append(trainer.optimizers[0].param_groups[0]["lr"])

    def on_train_epoch_end(self, trainer, module):
        if trainer.current_epoch % 2:
            self.ends.append({name: value.clone() for name, value in module.named_parameters()})
            self.final = {name: value.clone() for name, value in module.state_dict().items()}


def arguments(folder, *more):
    callbacks = [
        {"class_path": "ShrinkAndPerturb", "init_args": {"shrink": 0.5, "perturb": 0}},
        {"class_path": f"{__name__}.Watch"},
    ]
    return [
        *["--model=ImageClassifier", "--model.network=convnet", "--model.schedule=cosine", "--model.lr=0.01"],
        *["--data=DigitsData", "--data.rounds=[32,64]", "--data.epochs_per_round=2", "--data.batch_size=16"],
        *["--trainer.accelerator=cpu", f"--trainer.callbacks={json.dumps(callbacks)}"],
        f"--trainer.default_root_dir={folder}",
        *more,
    ]


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PL_GLOBAL_SEED", "0")
        patch.setenv("PL_SEED_WORKERS", "0")
        yield compare(arguments(tmp_path_factory.mktemp("it's $here"), "--seeds=2", "--scaled_control"))


def watch(comparison, method, seed=0):
    return comparison.by_method()[method][seed].callbacks[0]


def test_the_methods_differ_only_in_the_weights_that_start_a_round(comparison):
    scratch, warm, shrunk, scaled = (watch(comparison, method) for method in comparison.by_method())
    for name, initial in scratch.starts[0].items():
        assert torch.equal(scratch.starts[1][name], initial)
        assert torch.equal(warm.starts[1][name], scratch.ends[0][name])
        assert torch.equal(shrunk.starts[1][name], 0.5 * scratch.ends[0][name])
        assert all(torch.equal(start[name], 0.5 * initial) for start in scaled.starts)
    for other in (warm, shrunk, scaled):
        assert other.rates == scratch.rates
        assert all(torch.equal(a[0], b[0]) for a, b in zip(other.batches, scratch.batches, strict=True))


def test_scratch_equals_a_new_model_in_a_new_trainer(comparison):
    scratch = watch(comparison, "scratch", seed=1)
    torch.manual_seed(1)
    model = ImageClassifier("convnet", 10, (1, 8, 8), lr=0.01, schedule="cosine")
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    pl.Trainer(max_epochs=1, accelerator="cpu", limit_val_batches=0, **options).fit(
        model, torch.utils.data.DataLoader(scratch.batches, batch_size=None)
    )
    for name, parameter in model.named_parameters():
        assert torch.allclose(parameter, scratch.final[name], atol=1e-6), name


def test_seeds_draw_different_data(comparison):
    first, second = (watch(comparison, "scratch", seed).batches for seed in (0, 1))
    assert sum(batch[0].sum() for batch in first) != pytest.approx(sum(batch[0].sum() for batch in second))


def test_the_outputs_agree_with_the_logs(comparison):
    def logged(run, tag):
        return [event.value for event in EventAccumulator(str(comparison.folder / run)).Reload().Scalars(tag)]

    for method, runs in comparison.by_method().items():
        curves = torch.tensor([logged(f"{method}/seed_{seed}", "val/accuracy") for seed in (0, 1)])
        mean = logged(f"{method}/mean", "accuracy/validation_by_epoch")
        assert mean == pytest.approx((100 * curves.mean(dim=0)).tolist())
        assert [[run.accuracy] for run in runs] == [
            logged(f"{method}/seed_{i}", "test/accuracy") for i in (0, 1)
        ]
    assert (comparison.folder / "results.md").read_text(encoding="utf-8").strip() == comparison.table()
    assert Image.open(comparison.folder / "accuracy.png").width > 500
    assert shlex.split(comparison.where_to_look().splitlines()[-1])[1:] == [
        "--logdir",
        str(comparison.folder),
    ]


def test_the_table_pairs_differences_by_seed():
    scores = {"scratch": [0.5, 0.6, 0.7], "warm_start": [0.48, 0.57, 0.66]}
    runs = [Run(method, seed, scores[method][seed], {}) for seed in range(3) for method in scores]
    last = Comparison(Path(), "test", [1, 2], 1, 0.3, 0.01, runs).table().splitlines()[-1]
    assert [cell.strip() for cell in last.split("|")[1:-1]] == [
        "Warm start",
        "57.0 ± 9.0",
        "-3.0 ± 1.0",
        "48.0 57.0 66.0",
    ]


def test_a_folder_without_test_images_is_scored_on_validation(tmp_path, capsys):
    for shade, label in enumerate("ab"):
        (tmp_path / "photos" / label).mkdir(parents=True)
        for number in range(20):
            Image.new("L", (8, 8), 200 * shade + number).save(tmp_path / "photos" / label / f"{number}.png")
    data = {"root": str(tmp_path / "photos"), "image_size": 8, "rounds": 2, "epochs_per_round": 1}
    options = [f"--data.{key}={value}" for key, value in {**data, "val_fraction": 0.3}.items()]
    root = f"--trainer.default_root_dir={tmp_path}"
    main(["compare", "--model=ImageClassifier", "--data=ImageFolderData", *options, root, "--seeds=1"])
    assert "Validation accuracy" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--data.rounds=1", "arrives in rounds"),
        ("--trainer.max_epochs=3", "The rounds take 4 epochs"),
        ("--data.val_fraction=0", "needs validation data"),
        ("--seeds=0", "seeds must be at least 1"),
    ],
)
def test_a_config_that_cannot_be_compared_is_refused_before_training(option, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        compare(arguments(tmp_path, option))
    assert not list(tmp_path.iterdir())


def test_a_configured_retrain_is_one_more_method_and_touches_no_other(tmp_path):
    result = compare(arguments(tmp_path, "--seeds=1", "--trainer.callbacks+=Retrain"))
    assert list(result.by_method()) == ["scratch", "warm_start", "shrink_and_perturb", "retrain"]
    warm, retrained = (watch(result, method) for method in ("warm_start", "retrain"))
    assert all(torch.equal(warm.starts[1][name], value) for name, value in warm.ends[0].items())
    assert not all(torch.equal(retrained.ends[1][name], value) for name, value in warm.ends[1].items())
    assert "| Retrain " in result.table()


@pytest.mark.parametrize(
    "option",
    ["--retrain_epochs=0.5", '--trainer.callbacks+={"class_path": "Retrain", "init_args": {"epochs": 0.5}}'],
)
def test_retrain_with_epochs_runs_each_round_as_a_night(option, tmp_path):
    result = compare([*(x for x in arguments(tmp_path) if "Watch" not in x), "--seeds=1", option])
    (run,) = result.by_method()["retrain"]
    assert "| Retrain, 0.5 epochs in place of 2 " in result.table()
    assert list(run.curve) == [0, 1, 2]
    logged = EventAccumulator(f"{result.folder}/retrain/seed_0").Reload().Scalars("retrain/events")
    assert (logged[-1].step, logged[-1].value) == (5, 1)
