import pytest
import torch
from pytorch_lightning.callbacks import BackboneFinetuning, LearningRateMonitor, ModelCheckpoint
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from lightning_nnlab import ShrinkAndPerturb, StepDecay
from tests import kit
from tests.conformance.promises import assert_close
from tests.conformance.setups import Finetuned

FIXED = {"data": DataLoader(kit.blobs(32), 16)}


def two_groups(module):
    groups = [{"params": module.net[:-1].parameters()}, {"params": module.net[-1].parameters(), "lr": 0.01}]
    return torch.optim.SGD(groups, 0.1, momentum=0.9)


def scheduled(make, interval="epoch", base=two_groups):
    def optimizers(module):
        optimizer = base(module)
        return [optimizer], [{"scheduler": make(optimizer), "interval": interval, "monitor": "train_loss"}]

    return optimizers


def rates(*callbacks, optimizers=two_groups, model=None, **options):
    """Every update's rates, as (updates, groups)."""
    spy = kit.Spy()
    kit.fit(
        *callbacks, spy, model=kit.Net(optimizers=optimizers) if model is None else model, **FIXED | options
    )
    return torch.tensor([row for rows in spy.rates.values() for row in rows], dtype=torch.float64)


HALVINGS = 0.5 ** (torch.arange(12, dtype=torch.float64) // 4)[:, None]


@pytest.mark.parametrize(
    ("ours", "torchs"),
    [
        (lambda: StepDecay(2, 0.5), lambda x: lr_scheduler.StepLR(x, 2, 0.5)),
        (
            lambda: StepDecay(gamma=0.5, milestones=[4, 1, 4, 0]),
            lambda x: lr_scheduler.MultiStepLR(x, [0, 1, 4, 4], 0.5),
        ),
    ],
)
def test_it_trains_the_same_weights_as_torchs_scheduler(ours, torchs):
    modules = kit.Net(optimizers=two_groups), kit.Net(optimizers=scheduled(torchs))
    trainers = kit.fit(ours(), model=modules[0], **FIXED), kit.fit(model=modules[1], **FIXED)
    for trainer, module in zip(trainers, modules, strict=True):
        trainer.fit_loop.max_epochs = 9  # a second fit builds a new optimiser, and a new schedule with it
        trainer.fit(module, FIXED["data"])
    assert_close(*map(kit.weights, modules), rtol=0, atol=0)
    assert len({trainer.optimizers[0].param_groups[1]["lr"] for trainer in trainers}) == 1


def test_manual_optimisation_with_two_optimisers():
    assert_close(
        rates(StepDecay(2, 0.5), model=kit.ManualNet())[::2], HALVINGS * torch.tensor([0.05, 0.01]).double()
    )


SCHEDULES = {
    "exponential": scheduled(lambda x: lr_scheduler.ExponentialLR(x, 0.9)),
    "cosine_with_a_floor": scheduled(lambda x: lr_scheduler.CosineAnnealingLR(x, 6, 0.005)),
    "lambda": scheduled(lambda x: lr_scheduler.LambdaLR(x, lambda epoch: 1 / (1 + epoch))),
    "constant_lambda": scheduled(lambda x: lr_scheduler.LambdaLR(x, lambda epoch: 1)),
    "warm_restarts": scheduled(lambda x: lr_scheduler.CosineAnnealingWarmRestarts(x, 3), "step"),
    "one_cycle": scheduled(lambda x: lr_scheduler.OneCycleLR(x, 0.1, 12), "step"),
    "plateau": scheduled(lambda x: lr_scheduler.ReduceLROnPlateau(x, factor=0.3, patience=1, threshold=0.99)),
    "tensor_rate": scheduled(
        lambda x: lr_scheduler.ExponentialLR(x, 0.9),
        base=lambda m: torch.optim.Adam(m.parameters(), torch.tensor(0.01)),
    ),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_it_multiplies_a_users_schedule_and_resumes(name):
    expected = rates(optimizers=SCHEDULES[name]) * HALVINGS
    saver = ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    assert_close(rates(StepDecay(2, 0.5), saver, optimizers=SCHEDULES[name]), expected, rtol=1e-6, atol=0)
    if name != "plateau":  # Lightning saves before it steps this one
        found = rates(StepDecay(2, 0.5), optimizers=SCHEDULES[name], ckpt_path="saved/epoch=2.ckpt")
        assert_close(found, expected[6:], rtol=1e-6, atol=0)


def test_a_scheduler_stepped_by_hand():
    class Stepping(kit.ManualNet):
        def training_step(self, batch, batch_idx):
            super().training_step(batch, batch_idx)
            self.lr_schedulers().step()

        def configure_optimizers(self):
            optimizers = super().configure_optimizers()
            return optimizers, [lr_scheduler.LambdaLR(optimizers[1], lambda step: 1 + step)]

    assert_close(rates(StepDecay(2, 0.5), model=Stepping())[::2], rates(model=Stepping())[::2] * HALVINGS)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("interval", [None, "epoch", "step"])
def test_the_rate_monitor_shows_the_rate_used(order, interval):
    monitor, spy, module = LearningRateMonitor(interval), kit.Spy(), kit.Net(optimizers=SCHEDULES["lambda"])
    logs = kit.scalars(
        kit.fit(*[monitor, StepDecay(2, 0.5)][::order], spy, model=module, log_every_n_steps=1, **FIXED)
    )
    used = {step: spy.rates[epoch][0][0] for step, epoch in spy.epochs.items()}
    for tag in ("lr-SGD/pg1", "step_decay/lr"):
        assert len(logs[tag]) >= 6 and logs[tag] == pytest.approx({step: used[step] for step in logs[tag]})


def test_min_lr_is_a_floor_that_never_raises_a_rate():
    assert rates(StepDecay(2, 0.1, min_lr=0.02))[::4].tolist() == [[0.1, 0.01], [0.02, 0.01], [0.02, 0.01]]


def test_two_instances_multiply():
    found = rates(StepDecay(2, 0.5), StepDecay(gamma=0.1, milestones=[3]))[::2, 0]
    assert found.tolist() == pytest.approx([0.1, 0.1, 0.05, 0.005, 0.0025, 0.0025])


@pytest.mark.parametrize("order", [1, -1])
def test_it_restarts_with_a_new_round(order):
    spy = kit.Spy()
    trainer = kit.fit(*[StepDecay(1, 0.5), ShrinkAndPerturb()][::order], spy)
    assert spy.first_rates() == [0.05, 0.025] * 3
    assert list(kit.scalars(trainer)["step_decay/lr"].values()) == pytest.approx([0.05, 0.025] * 3)


def test_a_rate_written_by_the_module_does_not_undo_it():
    class WarmingUp(kit.Net):
        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            for group in optimizer.param_groups:
                group["lr"] = 0.1 * min(1, (self.global_step + 1) / 3)
            optimizer.step(closure)

    with kit.our_warnings() as said:
        assert_close(rates(StepDecay(2, 0.5), model=WarmingUp()), rates(model=WarmingUp()) * HALVINGS)
    assert len(said) == 1 and "other code changed" in said[0]


def test_backbone_finetuning_sees_what_it_would_beside_step_lr():
    class Scheduled(Finetuned):
        def configure_optimizers(self):
            return [x := super().configure_optimizers()], [lr_scheduler.StepLR(x, 2, 0.5)]

    spies = kit.Spy(), kit.Spy()
    kit.fit(BackboneFinetuning(3), StepDecay(2, 0.5), spies[0], model=Finetuned(), max_epochs=8, **FIXED)
    kit.fit(BackboneFinetuning(3), spies[1], model=Scheduled(), max_epochs=8, **FIXED)
    assert_close(spies[0].rates, spies[1].rates)


def test_a_checkpoint_saved_after_the_fit_and_one_from_without_the_callback():
    for earlier in ([StepDecay(2, 0.5)], []):
        kit.fit(*earlier, model=kit.Net(optimizers=two_groups), max_epochs=3, **FIXED).save_checkpoint(
            "a.ckpt"
        )
        assert rates(StepDecay(2, 0.5), ckpt_path="a.ckpt")[::2, 0].tolist() == [0.05, 0.025, 0.025]


@pytest.mark.filterwarnings("ignore:.*returned `None`")
def test_no_optimiser_is_refused():
    with pytest.raises(RuntimeError, match="learning rate"):
        kit.fit(StepDecay(), model=kit.Net(optimizers=lambda _: None))


@pytest.mark.parametrize(
    "arguments",
    [
        {"every_n_epochs": 0},
        {"gamma": 0},
        {"gamma": 10},
        {"milestones": []},
        {"milestones": 5},
        {"min_lr": -1},
    ],
)
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        StepDecay(**arguments)


@pytest.mark.parametrize("restarts", [False, True])
def test_an_optimiser_that_is_replaced_in_mid_fit_counts_from_then(restarts):
    class Unfreezing(kit.Net):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                self.trainer.optimizers = [torch.optim.SGD(self.parameters(), 0.08, momentum=0.9)]

    def scheduled(module):
        return [optimizer := kit.sgd(module)], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]

    others, spy = [ShrinkAndPerturb(when=[4])] * restarts, kit.Spy()
    kit.fit(*others, StepDecay(2, 0.5), spy, model=Unfreezing(optimizers=scheduled), max_epochs=7)
    expected = [0.05, 0.08, 0.08, 0.04, *([0.08, 0.08, 0.04] if restarts else [0.04, 0.02, 0.02])]
    assert spy.first_rates() == pytest.approx(expected)
