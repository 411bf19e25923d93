"""The regression and rotation examples, through their configs."""

from pathlib import Path

import pytest
import torch

from lightning_nnlab.data.point_clouds import PointCloudData
from lightning_nnlab.data.regression import SolitonData
from lightning_nnlab.experiments.runner import build_cli
from lightning_nnlab.models.meta_learner import MetaLearner
from lightning_nnlab.models.regressor import Regressor
from lightning_nnlab.models.rotation import RotationRegressor
from lightning_nnlab.nn import ACTIVATIONS
from lightning_nnlab.optim import LearnedOptimizer
from tests import kit

CONFIGS = Path(__file__).parents[2] / "configs"
QUIET = [
    "--trainer.enable_progress_bar=false",
    "--trainer.enable_model_summary=false",
    "--trainer.accelerator=cpu",
]


@pytest.fixture(autouse=True)
def keep_the_seed_out_of_the_environment(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    monkeypatch.setenv("PL_SEED_WORKERS", "0")


def fit(name, *overrides):
    return build_cli(["fit", "--config", str(CONFIGS / f"{name}.yaml"), *overrides, *QUIET], run=True)


@pytest.mark.parametrize(
    ("name", "overrides", "tag", "limit"),
    [
        ("periodic", ["--trainer.max_epochs=300"], "train/loss", 0.25),  # the mean alone scores 0.5
        ("seasonal", ["--trainer.max_epochs=100"], "train/loss", 0.3),  # and here 1
        ("smooth", ["--trainer.max_epochs=25"], "val/loss", 0.01),  # 0.05
        ("rotation", ["--trainer.max_epochs=1", "--data.samples=6400"], "val/degrees", 90),  # chance is 126
        ("residual", ["--trainer.max_epochs=1", "--model.network_args.depth=20"], "val/loss", 2.0),
    ],
)
def test_the_configs_learn(name, overrides, tag, limit):
    assert kit.last(fit(name, *overrides).trainer, tag) < limit


def test_a_meta_trained_checkpoint_serves_another_config():
    meta = fit("learned_optimizer", "--data.episodes=1", "--data.eval_episodes=1", "--data.steps=3")
    path = meta.trainer.checkpoint_callback.best_model_path
    optimizer = ["--optimizer=lightning_nnlab.optim.LearnedOptimizer", f"--optimizer.network={path}"]
    (used,) = fit("digits", *optimizer, "--trainer.fast_dev_run=1").trainer.optimizers
    assert isinstance(used, LearnedOptimizer)
    assert torch.equal(used.network.output.weight, meta.model.network.output.weight)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_model_takes_every_activation(name):
    clouds = torch.randn(2, 8, 3)
    for model, inputs in (
        (Regressor(activation=name), [torch.randn(2, 1)]),
        (RotationRegressor(activation=name), [clouds, clouds]),
        (MetaLearner(activation=name).new_learner(0), [torch.randn(2, 64)]),
    ):
        assert any(type(module) is ACTIVATIONS[name] for module in model.modules())
        assert model(*inputs).isfinite().all()


def test_logged_figures_weigh_unequal_batches_and_survive_a_reload():
    model, data = RotationRegressor("svd_inference"), PointCloudData(samples=8, batch_size=600)
    trainer = kit.fit(model=model, data=data, max_epochs=1)
    trainer.save_checkpoint("model.ckpt")
    clouds, rotated, rotations = data.splits["val"]
    predicted = RotationRegressor.load_from_checkpoint("model.ckpt").eval()(clouds, rotated)
    angles = (((predicted * rotations).sum((1, 2)) - 1) / 2).clamp(-1, 1).acos()
    assert kit.last(trainer, "val/degrees") == pytest.approx(angles.rad2deg().mean().item(), rel=1e-4)
    assert kit.last(trainer, "val/loss") == pytest.approx(
        (4 * (angles / 2).sin() ** 2).mean().item(), rel=1e-4
    )


def test_data_of_the_wrong_shape_is_not_broadcast():
    with pytest.raises(ValueError, match="out_features=3"):
        kit.fit(model=Regressor(2, 3), data=SolitonData())
