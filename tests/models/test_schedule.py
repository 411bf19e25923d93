import math

import pytest
import pytorch_lightning as pl
import torch

from lightning_nnlab import ShrinkAndPerturb
from lightning_nnlab.data import DigitsData
from lightning_nnlab.models import ImageClassifier

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class Rates(pl.Callback):
    def __init__(self):
        self.used = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.used.append(optimizer.param_groups[0]["lr"])


def rates(schedule, data, folder, ckpt_path=None, callbacks=(), **options):
    model = ImageClassifier("logistic", 10, (1, 8, 8), lr=0.1, schedule=schedule)
    record = Rates()
    trainer = pl.Trainer(
        callbacks=[*callbacks, record], default_root_dir=folder, limit_val_batches=0, **options, **QUIET
    )
    trainer.fit(model, datamodule=DigitsData(batch_size=10, **data), ckpt_path=ckpt_path)
    return record.used


def torchs(schedule, steps):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    if schedule == "cosine":
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    else:  # torch counts both ends of the cycle as steps.
        scheduler = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 0.1, steps + 1, pct_start=(0.3 * steps + 1) / (steps + 1), final_div_factor=math.inf
        )
    used = []
    for _ in range(steps):
        used.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return used


@pytest.mark.parametrize("schedule", ["cosine", "one_cycle"])
def test_each_round_gets_torchs_whole_schedule(schedule, tmp_path):
    used = rates(schedule, {"rounds": [30, 75], "epochs_per_round": 2}, tmp_path, max_epochs=4)
    assert used == pytest.approx(torchs(schedule, 6) + torchs(schedule, 16))


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"max_epochs": 2}, 10),
        ({"max_steps": 7}, 7),
        ({"max_epochs": 2, "accumulate_grad_batches": 2}, 6),
        ({"max_epochs": 2, "limit_train_batches": 4}, 8),
    ],
)
def test_without_rounds_it_spans_the_fit(options, steps, tmp_path):
    assert rates("cosine", {"train_size": 50}, tmp_path, **options) == pytest.approx(torchs("cosine", steps))


def test_a_resumed_fit_continues_the_schedule(tmp_path):
    data = {"rounds": [20, 40], "epochs_per_round": 2}
    every_epoch = pl.callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    whole = rates("one_cycle", data, tmp_path, callbacks=[every_epoch], max_epochs=4)
    for epoch, done in enumerate([2, 4, 8]):
        assert (
            rates("one_cycle", data, tmp_path, tmp_path / f"epoch={epoch}.ckpt", max_epochs=4) == whole[done:]
        )


def test_an_event_restarts_it_over_what_is_left(tmp_path):
    used = rates("cosine", {"train_size": 30}, tmp_path, callbacks=[ShrinkAndPerturb(when=[1])], max_epochs=3)
    assert used == pytest.approx(torchs("cosine", 9)[:3] + torchs("cosine", 6))


def test_a_fit_with_no_end_is_refused(tmp_path):
    with pytest.raises(ValueError, match="needs an end"):
        rates("cosine", {"train_size": 20}, tmp_path, max_epochs=-1)
