import copy

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import (
    EarlyStopping,
    EMAWeightAveraging,
    LearningRateMonitor,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler

from lightning_nnlab import ShrinkAndPerturb
from lightning_nnlab.functional import shrink_and_perturb_
from tests import kit
from tests.conformance.promises import assert_identical
from tests.conformance.setups import DictNet, Stream

pytestmark = pytest.mark.filterwarnings("ignore::lightning_nnlab.NNLabWarning")


def still(module):
    return torch.optim.SGD(module.parameters(), 0.0)


def cosine(module, lr=0.5):
    optimizer = torch.optim.SGD(module.parameters(), lr)
    return [optimizer], [lr_scheduler.CosineAnnealingLR(optimizer, 2)]


def first(count):
    return DataLoader(Subset(kit.blobs(), range(count)), 16)


def kept(module):
    """The share of the initial head that is left, when nothing trains."""
    return (module.net[-1].weight.norm() / kit.Net().net[-1].weight.norm()).item()


def test_it_fires_once_for_each_arrival_within_a_fit():
    shrink, module = ShrinkAndPerturb(0.5, 0.0), kit.Net(optimizers=still)
    logs = kit.scalars(kit.fit(shrink, model=module))
    assert shrink.events == [4, 10] and kept(module) == pytest.approx(0.25)
    assert logs["shrink_and_perturb/events"] == {0: 0, 1: 0, 3: 0, 4: 1, 6: 1, 9: 1, 10: 2, 13: 2, 17: 2}
    assert [logs["shrink_and_perturb/samples"][step] for step in (3, 4, 9, 10)] == [32, 48, 48, 64]


@pytest.mark.parametrize(
    ("norm", "expected"), [(nn.BatchNorm1d, 0.3), (nn.Identity, 0.3), (nn.LayerNorm, 0.6)]
)
def test_the_default_keeps_more_of_a_transformer(norm, expected):
    module = kit.Net(nn.Sequential(nn.Flatten(), norm(36), nn.Linear(36, 4)), still)
    before = module.net[2].weight.detach().clone()
    kit.fit(ShrinkAndPerturb(perturb=0.0, when="fit_start"), model=module, max_epochs=1)
    shrink_and_perturb_(module, perturb=0.0)
    assert_close(module.net[2].weight, expected**2 * before)


def test_each_event_draws_new_noise():
    noises = []
    note = kit.hook(
        "on_train_epoch_end", lambda _, module: noises.append(module.net[0].weight.detach().clone())
    )
    kit.fit(ShrinkAndPerturb(0.0, 1.0), note, model=kit.Net(optimizers=still))
    assert torch.equal(noises[2], noises[3]) and not torch.equal(noises[3], noises[4])


def test_growth_between_two_fits_with_a_new_trainer():
    shrink, module = ShrinkAndPerturb(0.5, 0.0), kit.Net(optimizers=still)
    for count, expected in [(32, 1), (32, 1), (48, 0.5), (16, 0.25)]:
        kit.fit(shrink, model=module, data=first(count), max_epochs=1)
        assert kept(module) == pytest.approx(expected)
    fresh = kit.Net(optimizers=still)
    kit.fit(shrink, model=fresh, data=first(96), max_epochs=1)
    assert kept(fresh) == 1, "another model is a first start"


@pytest.mark.parametrize(("count", "epochs", "expected"), [(32, 4, 1), (48, 4, 0.5), (48, 2, 1)])
def test_between_a_checkpoint_and_its_resume(count, epochs, expected):
    """The last case has no training left."""
    kit.fit(
        ShrinkAndPerturb(), model=kit.Net(optimizers=still), data=first(32), max_epochs=2
    ).save_checkpoint("a.ckpt")
    module = kit.Net(optimizers=still)
    kit.fit(
        ShrinkAndPerturb(0.5, 0.0), model=module, data=first(count), max_epochs=epochs, ckpt_path="a.ckpt"
    )
    assert kept(module) == pytest.approx(expected)


def test_growth_through_a_sampler_but_not_a_new_batch_size():
    shrink = ShrinkAndPerturb()
    kit.fit(
        shrink,
        data=kit.Growing(build=lambda x: DataLoader(kit.blobs(), 16, sampler=SubsetRandomSampler(x.indices))),
    )
    assert shrink.events == [4, 10]
    sizes = iter([16, 8, 4])
    kit.fit(shrink, data=kit.Growing((32,), build=lambda x: DataLoader(x, next(sizes))), max_epochs=3)
    assert shrink.events == []


@pytest.mark.parametrize(("reload", "expected"), [(0, [3]), (1, [4])])
@pytest.mark.parametrize("holder", ["datamodule", "dataset"])
def test_data_version(holder, reload, expected):
    """Where loaders are reloaded, new data reaches training only then."""
    dataset = Subset(kit.blobs(), range(32))
    data, shrink = kit.Growing(build=lambda _: DataLoader(Subset(dataset, range(32)), 16)), ShrinkAndPerturb()
    owner = data if holder == "datamodule" else dataset
    owner.data_version = None
    bump = kit.hook(
        "on_train_batch_end", lambda t, *_: t.global_step == 3 and setattr(owner, "data_version", "b")
    )
    kit.fit(shrink, bump, data=data, reload_dataloaders_every_n_epochs=reload)
    assert shrink.events == expected


def test_growth_a_new_version_and_a_trigger_together_are_one_event():
    shrink = ShrinkAndPerturb()

    def build(data):
        if len(data) == 48 and not shrink.events:
            shrink.trigger()
        data.data_version = len(data)
        return DataLoader(data, 16)

    kit.fit(shrink, data=kit.Growing(build=build))
    assert shrink.events == [4, 10]


def test_a_trigger_waits_for_the_end_of_an_accumulation_window():
    shrink, windows = ShrinkAndPerturb(), []
    ask = kit.hook("on_train_batch_end", lambda t, m, o, b, index: index == 2 and shrink.trigger())
    note = kit.hook("on_train_batch_start", lambda *_: windows.append(len(shrink.events)))
    stream = DataLoader(Stream(kit.blobs()), 16)
    kit.fit(shrink, ask, note, model=DictNet(), data=stream, accumulate_grad_batches=2, max_epochs=1)
    assert windows == [0, 0, 0, 0, 1, 1]


def test_a_trigger_before_a_resume_is_kept():
    kit.fit(ShrinkAndPerturb(), data=first(32), max_epochs=1).save_checkpoint("a.ckpt")
    (shrink := ShrinkAndPerturb()).trigger()
    kit.fit(shrink, data=first(32), max_epochs=2, ckpt_path="a.ckpt")
    assert shrink.events == [2]


def test_fit_start_fires_for_loaded_weights_and_not_again_on_a_resume():
    def night(count, **options):
        module = kit.Net(optimizers=still)
        return kit.fit(
            ShrinkAndPerturb(0.5, 0.0, when="fit_start"), model=module, data=first(count), **options
        ), module

    trainer, module = night(32, max_epochs=1)
    trainer.save_checkpoint("a.ckpt")
    assert kept(module) == 0.5
    assert kept(night(32, max_epochs=2, ckpt_path="a.ckpt")[1]) == 0.5
    assert kept(night(48, max_epochs=2, ckpt_path="a.ckpt")[1]) == 0.25
    trainer.fit(module, first(32))
    assert kept(module) == 0.5, "no training was left"


def test_listed_epochs_fire_once_across_a_resume():
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
    for path, others in [(None, [saver]), ("saved/step=4.ckpt", [])]:
        shrink = ShrinkAndPerturb(when=[1, 3])
        kit.fit(shrink, *others, data=first(48), max_epochs=4, ckpt_path=path)
        assert shrink.events == [3, 9]


def test_as_a_regulariser_it_leaves_the_optimiser_and_schedule_running():
    runs = []
    for callbacks in ([], [ShrinkAndPerturb(1.0, 0.0, every_n_train_steps=2)]):
        module = kit.Net(optimizers=lambda m: ([x := kit.sgd(m)], [lr_scheduler.ExponentialLR(x, 0.5)]))
        kit.fit(*callbacks, model=module, data=first(96), max_epochs=3, accumulate_grad_batches=2)
        runs.append(kit.weights(module))
    assert callbacks[0].events == [2, 4, 6, 8]
    assert_identical(*runs)


def test_it_says_when_it_can_never_fire(capsys):
    indices = list(range(32))
    grow = kit.hook("on_train_epoch_end", lambda *_: indices.extend(range(len(indices), len(indices) + 8)))
    shrink = ShrinkAndPerturb()
    with kit.our_warnings() as said:
        kit.fit(
            shrink,
            grow,
            data=DataLoader(Subset(kit.blobs(), indices), 16),
            reload_dataloaders_every_n_epochs=0,
        )
    assert not shrink.events and len(said) == 1
    assert "grew from 32 to 40" in said[0] and "reload_dataloaders_every_n_epochs=1" in said[0]
    assert "Not applicable: ShrinkAndPerturb (no new data arrived)" in capsys.readouterr().out
    with kit.our_warnings() as said:
        kit.fit(ShrinkAndPerturb())
    assert not said


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.Adagrad, torch.optim.RMSprop])
def test_a_new_round_is_the_same_as_a_new_optimiser_and_schedule(kind):
    def optimizers(module):
        optimizer = kind(module.parameters(), 0.01)
        warm_up = [
            lr_scheduler.LinearLR(optimizer, 0.1, total_iters=2),
            lr_scheduler.CosineAnnealingLR(optimizer, 3),
        ]
        return [optimizer], [
            {"scheduler": lr_scheduler.SequentialLR(optimizer, warm_up, [2]), "interval": "step"}
        ]

    together, apart = kit.Net(optimizers=optimizers), kit.Net(optimizers=optimizers)
    kit.fit(
        ShrinkAndPerturb(1.0, 0.0),
        model=together,
        data=kit.Growing((32, 32, 48), lambda x: DataLoader(x, 16)),
        max_epochs=4,
    )
    for count in (32, 48):
        kit.fit(model=apart, data=first(count), max_epochs=2)
    assert_identical(dict(together.named_parameters()), dict(apart.named_parameters()))


def test_both_resets_can_be_turned_off():
    modules = [
        kit.Net(optimizers=lambda m: ([x := kit.sgd(m)], [lr_scheduler.ExponentialLR(x, 0.5)])) for _ in "ab"
    ]
    kit.fit(model=modules[0])
    kit.fit(ShrinkAndPerturb(1.0, 0.0, reset_optimizer=False, restart_schedule=False), model=modules[1])
    assert_identical(*(dict(module.named_parameters()) for module in modules))


def test_a_finished_cosine_restarts_at_the_newly_configured_rate():
    kit.fit(
        ShrinkAndPerturb(), model=kit.Net(optimizers=cosine), data=first(32), max_epochs=2
    ).save_checkpoint("a.ckpt")
    spy, monitor, module = kit.Spy(), LearningRateMonitor(), kit.Net(optimizers=lambda m: cosine(m, 0.2))
    trainer = kit.fit(
        monitor, ShrinkAndPerturb(), spy, model=module, data=first(48), max_epochs=4, ckpt_path="a.ckpt"
    )
    assert spy.first_rates() == pytest.approx([0.2, 0.1]) == monitor.lrs["lr-SGD"]
    assert kit.scalars(trainer)["lr-SGD"] == pytest.approx({4: 0.2, 7: 0.1})


def test_other_layers_keep_their_weights_and_optimiser_state():
    module = kit.ManualNet()
    trainer = kit.fit(ShrinkAndPerturb(modules="net.0"), model=module)
    assert {int(state["step"]) for state in trainer.optimizers[1].state.values()} == {18}


def test_a_network_that_no_optimiser_trains_is_spared():
    module = kit.Net(optimizers=lambda m: kit.sgd(m.net))
    module.teacher = copy.deepcopy(module.net)
    before = kit.weights(module.teacher)
    kit.fit(ShrinkAndPerturb(), model=module)
    assert_identical(kit.weights(module.teacher), before)


def test_a_failed_event_changes_nothing_and_is_not_forgotten():
    def init(layer):
        if broken and isinstance(layer, nn.Linear):
            raise OSError

    broken, shrink, module = True, ShrinkAndPerturb(0.5, 1e-9, noise=init), kit.Net(optimizers=still)
    kit.fit(shrink, model=module, data=first(32), max_epochs=1)
    before = kit.weights(module)
    with pytest.raises(RuntimeError, match=r"net\.8"):
        kit.fit(shrink, model=module, data=first(48), max_epochs=1)
    assert_identical(kit.weights(module), before)
    broken = False
    kit.fit(shrink, model=module, data=first(48), max_epochs=1)
    assert kept(module) == pytest.approx(0.5)


class Digits(pl.LightningDataModule):
    """Half of the digits for five epochs, then all."""

    def train_dataloader(self):
        count = 640 if self.trainer.current_epoch < 5 else 1280
        return DataLoader(Subset(kit.digits()[0], range(count)), 64)

    def val_dataloader(self):
        return DataLoader(kit.digits()[1], 600)


def digits_net(momentum=0.1):
    net = lambda: kit.conv_net(10, 16, lambda width: nn.BatchNorm2d(width, momentum=momentum))  # noqa: E731
    return kit.Net(net, lambda module: torch.optim.Adam(module.parameters(), 5e-3))


@pytest.mark.parametrize("momentum", [0.1, None])
def test_a_validation_one_step_later_sees_fresh_batch_norm_statistics(momentum):
    module, naive = digits_net(momentum), []
    keep = kit.hook(
        "on_train_batch_start", lambda t, m, *_: t.global_step == 50 and naive.append(copy.deepcopy(m.net))
    )
    options = {"val_check_interval": 51, "check_val_every_n_epoch": None, "max_steps": 51}
    trainer = kit.fit(ShrinkAndPerturb(), keep, model=module, data=Digits(), **options)
    x, y = kit.digits()[1].tensors
    assert (naive[0].eval()(x).argmax(1) == y).float().mean() < 0.4
    assert kit.last(trainer, "val_acc") > 0.7
    assert module.net[1].momentum == momentum


@pytest.mark.parametrize("options", [{}, {"every_n_train_steps": 17}])
def test_the_best_checkpoint_earned_its_score(options):
    """With saves between validations, the first after the event must not get the old weights' score."""
    saver = ModelCheckpoint(monitor="val_loss", **options)
    kit.fit(ShrinkAndPerturb(), saver, model=digits_net(), data=Digits(), max_epochs=6)
    trainer = kit.trainer(logger=False)
    (found,) = trainer.validate(digits_net(), Digits(), ckpt_path=saver.best_model_path, verbose=False)
    assert found["val_loss"] <= saver.best_model_score.item() + 1e-5


def test_early_stopping_gives_the_new_round_its_patience():
    stopper = EarlyStopping("val_loss", patience=1)
    assert (
        kit.fit(ShrinkAndPerturb(), stopper, model=digits_net(), data=Digits(), max_epochs=8).current_epoch
        == 8
    )


class EpochAveraging(EMAWeightAveraging):
    def should_update(self, step_idx=None, epoch_idx=None):
        return epoch_idx is not None


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("epochs", [5, 7])
@pytest.mark.parametrize(
    "average",
    [lambda: EMAWeightAveraging(decay=0.999), EpochAveraging, lambda: StochasticWeightAveraging(1e-12, 1)],
)
def test_an_averaged_copy_does_not_hide_the_shrink(average, epochs, order):
    module, shrink = kit.Net(optimizers=still), ShrinkAndPerturb(0.5, 0.0)
    kit.fit(*[shrink, average()][::order], model=module, max_epochs=epochs)
    assert kept(module) == pytest.approx(0.25, rel=1e-4)


def test_no_event_in_the_epoch_that_swa_adds_for_batch_norm():
    shrink, module = ShrinkAndPerturb(0.5, 0.0), kit.Net(optimizers=still)
    kit.fit(shrink, StochasticWeightAveraging(1e-12, 1), model=module, max_epochs=4)
    assert shrink.events == [4]
    assert_close(kept(module), 0.5)


@pytest.mark.parametrize(
    "arguments",
    [
        {"when": "epoch"},
        {"when": 3},
        {"when": []},
        {"when": [-1]},
        {"every_n_train_steps": 0},
        {"when": [1], "every_n_train_steps": 2},
    ],
)
def test_bad_timing_arguments(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        ShrinkAndPerturb(**arguments)
