"""After a restart, a schedule that was made for the whole fit anneals within the round."""

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Subset

from lightning_nnlab import Retrain, ShrinkAndPerturb, StepDecay
from tests import kit

pytestmark = pytest.mark.filterwarnings("ignore")
SCHEDULES = {
    "one cycle": lambda x, n: lr_scheduler.OneCycleLR(x, 0.05, total_steps=n),
    "cosine": lr_scheduler.CosineAnnealingLR,
    "warm-up and linear": lambda x, n: lr_scheduler.LambdaLR(
        x, lambda at: max(0, min(at / (n / 8), (n - at) / (n * 7 / 8)))
    ),
    "sequential": lambda x, n: lr_scheduler.SequentialLR(
        x, [lr_scheduler.LinearLR(x, 0.1, 1, n // 8), lr_scheduler.CosineAnnealingLR(x, n - n // 8)], [n // 8]
    ),
}


def fit(*callbacks, schedule="one cycle", interval="step", size=None, **options):
    def optimizers(module):
        optimizer, trainer = kit.sgd(module), module.trainer
        length = trainer.estimated_stepping_batches if interval == "step" else trainer.max_epochs
        return [optimizer], [{"scheduler": SCHEDULES[schedule](optimizer, length), "interval": interval}]

    data = DataLoader(Subset(kit.blobs(), range(size)), 8) if size else options.pop("data")
    trainer = kit.fit(
        *callbacks, spy := kit.Spy(), model=kit.Net(optimizers=optimizers), data=data, **options
    )
    return trainer, [rate for rates in spy.rates.values() for (rate,) in rates]


@pytest.mark.parametrize("callback", [Retrain, ShrinkAndPerturb])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_night_has_the_rates_of_a_fit_of_its_own_length(schedule, callback):
    fit(callback(), schedule=schedule, size=48, max_epochs=12)[0].save_checkpoint("a.ckpt")
    _, rates = fit(callback(), schedule=schedule, size=80, max_epochs=16, ckpt_path="a.ckpt")
    _, expected = fit(schedule=schedule, size=80, max_epochs=4)
    assert rates == pytest.approx(expected, abs=0.005) and rates[-1] < 0.002


def test_a_schedule_over_max_epochs():
    options = {"schedule": "cosine", "interval": "epoch"}
    fit(Retrain(), size=16, max_epochs=12, **options)[0].save_checkpoint("a.ckpt")
    _, rates = fit(Retrain(), size=32, max_epochs=16, ckpt_path="a.ckpt", **options)
    assert rates == pytest.approx(fit(size=32, max_epochs=4, **options)[1])


def test_data_that_grows_within_a_fit_does_not_outrun_the_schedule_and_a_resume_keeps_the_pace():
    def run(*others, **options):
        data = kit.Growing((16, 16, 96), batch_size=8)
        return fit(StepDecay(99), ShrinkAndPerturb(), *others, data=data, max_epochs=8, **options)

    trainer, rates = run(ModelCheckpoint("saved", "{epoch}", save_top_k=-1))
    assert len(rates) == 76 and max(rates[4:]) > 0.049 and rates[-1] < 0.002
    assert type(trainer.lr_scheduler_configs[0].scheduler) is torch.optim.lr_scheduler.OneCycleLR
    assert run(ckpt_path="saved/epoch=4.ckpt")[1] == rates[-36:]


def test_rounds_at_listed_epochs_each_anneal():
    _, rates = fit(ShrinkAndPerturb(when=[2, 5]), size=80, max_epochs=8)
    assert rates[20:50] == pytest.approx(rates[50:]) and rates[49] < 0.002
