import shlex
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
import yaml
from PIL import Image
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.cli import LightningArgumentParser
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_nnlab.cli import main
from lightning_nnlab.data import TorchvisionData
from lightning_nnlab.data.images import TensorImages
from lightning_nnlab.experiments.runner import build_cli
from lightning_nnlab.models import ImageClassifier
from lightning_nnlab.models.networks import BasicBlock
from tests.conformance.promises import restoring_ctrl_c

CONFIGS = Path(__file__).parents[1] / "configs"
DIGITS = (CONFIGS / "digits.yaml").read_text(encoding="utf-8")
QUIET = ["--trainer.enable_progress_bar=false", "--trainer.enable_model_summary=false"]


@pytest.fixture(autouse=True)
def in_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # So that what seed_everything sets is undone.
    monkeypatch.setenv("PL_SEED_WORKERS", "0")


def write(text):
    Path("run.yaml").write_bytes(text.encode())
    return ["--config", "run.yaml", "--trainer.accelerator=cpu", "--trainer.devices=1", *QUIET]


def logged(version, tag):
    events = EventAccumulator(f"lightning_logs/version_{version}").Reload()
    return [event.value for event in events.Scalars(tag)]


def checkpoint(version):
    return str(next(Path(f"lightning_logs/version_{version}/checkpoints").iterdir()))


def test_fit_resume_validate_and_test():
    config = write(DIGITS)
    main(["fit", *config, "--trainer.max_epochs=2"])
    main(["fit", *config, "--trainer.max_epochs=3", "--ckpt_path", checkpoint(0)])
    assert logged(1, "epoch")[0] == 2
    saved = ["--config", "lightning_logs/version_1/config.yaml", "--ckpt_path", checkpoint(1)]
    main(["validate", *saved])
    main(["test", *saved])
    assert logged(2, "val/accuracy") == logged(1, "val/accuracy")
    assert logged(3, "test/accuracy")[0] > 0.8
    model = ImageClassifier.load_from_checkpoint(checkpoint(1), weights_only=True)
    assert model(torch.rand(2, 1, 8, 8)).shape == (2, 10)


def test_rounds_set_the_length_of_the_fit():
    config = write(DIGITS.replace("max_epochs: 15", "limit_val_batches: 0"))
    trainer = build_cli(
        ["fit", *config, "--data.rounds=[64,128]", "--data.epochs_per_round=2"], run=True
    ).trainer
    assert (trainer.current_epoch, trainer.global_step) == (4, 1 + 1 + 2 + 2)


def test_images_added_before_a_resume_are_new_data_and_labels_stay_put():
    config = [
        "--model=ImageClassifier",
        "--model.network=logistic",
        "--data=ImageFolderData",
        *photos(),
        *QUIET,
    ]
    config += ["--trainer.callbacks+=ShrinkAndPerturb", "--trainer.callbacks+=LabelNoise"]
    config += ["--trainer.callbacks.rate=0.5", "--trainer.accelerator=cpu", "--data.val_fraction=0.3"]

    def noisy_files(cli):
        samples = cli.datamodule.train_dataset(0).dataset.samples
        rows = cli.datamodule.train_dataset(0).indices
        return {samples[rows[position]][0] for position in cli.trainer.callbacks[1].corrupted().index}

    first = build_cli(["fit", *config, "--trainer.max_epochs=1"], run=True)
    for number in range(20):
        Image.new("L", (8, 8)).save(f"photos/día/0-new-{number}.png")
    second = build_cli(["fit", *config, "--trainer.max_epochs=2", "--ckpt_path", checkpoint(0)], run=True)
    assert len(second.trainer.callbacks[0].events) == 1
    assert {file for file in noisy_files(second) if "new" not in file} == noisy_files(first) != set()


def test_any_optimiser_can_be_named_and_a_checkpoints_arguments_win():
    config = [*write(DIGITS), "--trainer.max_epochs=1", "--data.train_size=64"]
    with pytest.warns(UserWarning, match="will be overridden"):
        cli = build_cli(["fit", *config, "--optimizer=RMSprop"], run=True)
    assert isinstance(cli.trainer.optimizers[0], torch.optim.RMSprop)
    cli = build_cli(["test", *config, "--model.activation=tanh", "--ckpt_path", checkpoint(0)], run=True)
    assert isinstance(cli.model.network.act1, torch.nn.ReLU)


def test_evaluating_without_a_checkpoint_says_so():
    with pytest.warns(UserWarning, match="untrained model"):
        main(["test", *write(DIGITS)])


def test_a_config_means_the_same_however_it_is_saved():
    edited = "\ufeff" + DIGITS.replace("0.003", "3e-3").replace("lightning_nnlab.data.", "").replace(
        "\n", "\r\n"
    )
    clean, messy = build_cli(write(DIGITS)), build_cli(write(edited))
    assert messy.model.hparams == clean.model.hparams
    assert messy.model.lr == 0.003


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("lr:", "rl:", "model: ImageClassifier: Option 'rl' is not accepted"),
        ("0.003", "0,003", "model: ImageClassifier: lr: Expected float. Got value: 0,003"),
        ("0.003", "-1", "lr must be finite and at least 0, got -1.0"),
        ("15", "ten", "trainer.max_epochs: Expected int. Got value: ten"),
        ("max_epochs", "max_epoch", "does not accept option 'trainer.max_epoch'"),
        ("    lr", "\tlr", "found a tab character that violates indentation at line 10"),
        ("  init_args:\n    batch_size", "  batch_size", "data: Arguments belong under init_args"),
        ("15", "15\n  callbacks: [EarlyStoping]", "trainer.callbacks: There is no class named EarlyStoping"),
        ("15", "15\ntrainer:\n  min_epochs: 1", "has 'trainer' twice, on lines 16 and 18"),
    ],
)
def test_a_faulty_config_gets_one_short_line(old, new, message):
    with pytest.raises(SystemExit) as stop:
        main(["fit", *write(DIGITS.replace(old, new))])
    assert message in stop.value.code
    assert len(stop.value.code) < 200 and "\n" not in stop.value.code


def test_the_traceback_can_be_asked_for(monkeypatch):
    monkeypatch.setenv("NNLAB_TRACEBACK", "1")
    with pytest.raises(FileNotFoundError):
        main(["test", *write(DIGITS), "--ckpt_path=missing.ckpt"])


class Faulty(Callback):
    def on_train_batch_start(self, *_):
        raise ValueError("my own mistake")


def test_an_error_in_the_users_own_code_keeps_its_traceback():
    with pytest.raises(ValueError, match="my own mistake"):
        main(["fit", *write(DIGITS), *QUIET, f"--trainer.callbacks+={__name__}.Faulty"])


def test_search_gets_its_own_arguments(monkeypatch):
    calls = []
    search = types.SimpleNamespace(main=calls.append)
    monkeypatch.setitem(sys.modules, "lightning_nnlab.experiments.search", search)
    main(["search", "--config", "a.yaml"])
    assert calls == [["--config", "a.yaml"]]


def test_help_and_unknown_commands_do_not_wait_for_torch():
    code = "from lightning_nnlab.cli import main, sys; main([]); print('torch' in sys.modules); main(['fti'])"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "demo" in done.stdout and done.stdout.endswith("False\n")
    assert done.returncode == 1 and "no command 'fti'" in done.stderr


def photos():
    for shade, label in enumerate(["night", "día"]):
        Path("photos", label).mkdir(parents=True)
        for number in range(30):
            Image.new("L", (40 + number, 40), 200 * shade + number).save(f"photos/{label}/{number}.PNG")
    return ["--data.root=photos", "--data.image_size=32"]


@pytest.mark.parametrize(
    ("name", "overrides"),
    [("image_folder", ["--model.pretrained=false"]), ("cifar10_rounds", ["--data.rounds=[8,16]"])],
)
def test_the_folder_configs_train(name, overrides):
    config = ["--config", str(CONFIGS / f"{name}.yaml"), *photos(), *overrides, "--data.val_fraction=0.3"]
    cli = build_cli(["fit", *config, "--trainer.fast_dev_run=1", *QUIET], run=True)
    assert cli.model.num_classes == 2
    assert cli.trainer.callback_metrics["val/loss"].isfinite()


@pytest.mark.parametrize("name", ["fashion_mnist", "cifar10_ddp", "cifar10_fsdp"])
def test_the_torchvision_configs_parse_and_train_on_the_cpu(name, monkeypatch):
    def pretend(self, train):
        return TensorImages(
            torch.randint(256, (60, *self.image_shape), dtype=torch.uint8), torch.arange(60) % 10
        )

    monkeypatch.setattr(TorchvisionData, "_images", pretend)
    on_cpu = {
        "accelerator": "cpu",
        "devices": 1,
        "strategy": "auto",
        "precision": 32,
        "sync_batchnorm": "false",
    }
    overrides = [f"--trainer.{key}={value}" for key, value in on_cpu.items()]
    config = ["--config", str(CONFIGS / f"{name}.yaml"), *overrides, "--trainer.fast_dev_run=1", *QUIET]
    assert build_cli(["fit", *config], run=True).trainer.callback_metrics["val/loss"].isfinite()


def test_the_fsdp_config_builds_its_strategy():
    parser = LightningArgumentParser(exit_on_error=False)
    parser.add_lightning_class_args(Trainer, "trainer")
    section = yaml.safe_load((CONFIGS / "cifar10_fsdp.yaml").read_text(encoding="utf-8"))["trainer"]
    strategy = parser.instantiate_classes(parser.parse_object({"trainer": section})).trainer.strategy
    assert strategy.kwargs["auto_wrap_policy"](BasicBlock(1, 1, 1), recurse=False)


class CtrlC(Callback):
    def on_train_epoch_start(self, trainer, pl_module):
        if trainer.current_epoch == 1 and not trainer.ckpt_path:
            raise KeyboardInterrupt


def test_ctrl_c_says_how_to_resume(capsys):
    command = ["fit", *write(DIGITS), "--trainer.max_epochs=2", f"--trainer.callbacks+={__name__}.CtrlC"]
    with pytest.raises(SystemExit), restoring_ctrl_c():
        main(command)
    main([*command, *shlex.split(capsys.readouterr().err.split("repeat the command with")[1])])
    assert len(logged(0, "val/accuracy")) == len(logged(1, "val/accuracy")) == 1


def test_a_misspelt_callback_is_named_in_a_line():
    with pytest.raises(SystemExit, match=r"callbacks: There is no class named Retrian$"):
        main(["fit", *write(DIGITS), "--trainer.callbacks+=Retrian"])


def test_a_night_on_a_folder_that_has_gained_a_class():
    def night(classes, *more):
        for label in classes:
            Path("photos", label).mkdir(parents=True, exist_ok=True)
            for number in range(20):
                Image.new("RGB", (8, 8), (number, 60 * "abc".index(label), 0)).save(
                    f"photos/{label}/{number}.png"
                )
        data = (
            "--data=ImageFolderData",
            "--data.root=photos",
            "--data.image_size=8",
            "--data.val_fraction=0.3",
        )
        retrain = "--trainer.callbacks+=Retrain", "--trainer.callbacks.epochs=1", "--trainer.max_epochs=3"
        main(["fit", "--model=ImageClassifier", "--model.network=convnet", *data, *retrain, *more])
        return max(Path("lightning_logs").glob("*/checkpoints/*.ckpt"))

    last = night("abc", f"--ckpt_path={night('bc')}")
    saved = torch.load(last, weights_only=True)
    assert saved["epoch"] == 3 and len(saved["state_dict"]["network.head.weight"]) == 3
    assert ImageClassifier.load_from_checkpoint(last).num_classes == 3
