"""`Retrain(epochs=...)`: one script, every night."""

import copy
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from pytorch_lightning.callbacks import (
    EarlyStopping,
    EMAWeightAveraging,
    LearningRateFinder,
    LearningRateMonitor,
    ModelCheckpoint,
    OnExceptionCheckpoint,
    StochasticWeightAveraging,
)
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from lightning_nnlab import RecalibrateBatchNorm, Retrain, StepDecay, recommended_monitors
from tests import kit
from tests.conformance import promises

pytestmark = pytest.mark.filterwarnings("ignore")
X, Y = kit.blobs().tensors


def one_cycle(module):
    optimizer = kit.sgd(module)
    schedule = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=module.trainer.estimated_stepping_batches)
    return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Steps(kit.Spy):
    """The parameters after each step, and the network as each validation saw it."""

    def __init__(self):
        super().__init__()
        self.first, self.after, self.validated = None, [], []

    def on_before_backward(self, trainer, module, loss):
        self.first = self.first or {name: p.detach().clone() for name, p in module.named_parameters()}

    def on_train_batch_end(self, trainer, module, *_):
        self.after.append({name: p.detach().clone() for name, p in module.named_parameters()})

    def on_validation_batch_end(self, trainer, module, *_):
        self.validated.append(kit.weights(module))


def loaders(size, data=None):
    data = Subset(kit.blobs(), range(size)) if data is None else data
    return DataLoader(data, 16), DataLoader(kit.blobs(32, seed=1), 16)


def night(size, *others, epochs=2, model=None, path="last.ckpt", data=None, save=True, **options):
    model = kit.Net(optimizers=one_cycle) if model is None else model
    options = {"max_epochs": 4, "reload_dataloaders_every_n_epochs": 0, "num_sanity_val_steps": 0} | options
    resumed = path if path and Path(path).exists() else None
    callbacks = retrain, steps = Retrain(epochs=epochs), Steps()
    trainer = kit.fit(
        *callbacks, *others, model=model, data=data or loaders(size), ckpt_path=resumed, **options
    )
    if save:
        trainer.save_checkpoint("last.ckpt")
    steps.retrain, steps.trainer, steps.model = retrain, trainer, model
    return steps


def test_the_first_training_is_the_ordinary_one():
    kit.fit(model=(bare := kit.Net(optimizers=one_cycle)), data=loaders(48), max_epochs=4)
    promises.assert_identical(kit.weights(night(48).model), kit.weights(bare))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_epochs": 1},
        {"max_epochs": 50, "min_epochs": 40},
        {"max_steps": 12},
        {"check_val_every_n_epoch": 7},
    ],
)
def test_a_night_has_its_own_length_whatever_the_trainer_says(options):
    night(48)
    for size, epochs, steps in [(64, 2, 8), (80, 0.4, 2), (96, 1.5, 9), (80, 0.01, 1), (64, 1, 4)]:
        tonight = night(size, epochs=epochs, **options)
        assert len(tonight.after) == steps and tonight.validated
        assert {rate for rates in tonight.rates.values() for (rate,) in rates} == {0.05}
        assert min(tonight.labels) == 0, "it began in the middle of an epoch"
    assert tonight.retrain.events == [12, 20, 22, 31, 32]
    assert tonight.trainer.max_epochs == options.get("max_epochs", 4)


def test_with_accumulation_an_epoch_is_still_an_epoch():
    night(48, accumulate_grad_batches=2)
    assert len(night(80, accumulate_grad_batches=2).after) == 10


@pytest.mark.parametrize("first", ["whole", "stopped early", "a night"])
def test_unchanged_data_trains_nothing(first, capsys):
    stopper = [EarlyStopping("val_loss", min_delta=9, patience=1)] * (first == "stopped early")
    last = night(48, *stopper, ModelCheckpoint("saved", "last"), save=first == "a night")
    if first == "a night":
        last = night(64, ModelCheckpoint("saved", "last", enable_version_counter=False))
    tonight = night(64 if first == "a night" else 48, path="saved/last.ckpt", max_epochs=9)
    assert not tonight.after and "has not changed" in capsys.readouterr().out
    promises.assert_identical(kit.weights(tonight.model), kit.weights(last.model))
    assert len(night(80).after) == 10


def test_a_search_for_the_rate_is_no_night():
    (model := kit.Net()).lr = 0.05
    first = night(48, LearningRateFinder(num_training_steps=12), model=model, max_epochs=3)
    assert len(first.after) == 9 and not first.retrain.events


def test_an_interrupted_first_training_goes_on():
    whole = night(48, ModelCheckpoint("saved", "{epoch}", save_top_k=-1))
    promises.assert_identical(
        kit.weights(night(48, path="saved/epoch=1.ckpt").model), kit.weights(whole.model)
    )


def test_what_is_validated_saved_and_left_is_the_average_with_its_own_statistics():
    night(48)
    saver = ModelCheckpoint("saved", "weights", save_weights_only=True)
    tonight = night(64, saver, ModelCheckpoint("saved", "full", monitor="step", mode="max"))
    deployed, total = kit.weights(tonight.model), sum(range(9))
    for name in tonight.after[0]:
        assert_close(deployed[name], sum(step * x[name] for step, x in enumerate(tonight.after, 1)) / total)
    inputs = tonight.model.net[0](X[:64]).detach()
    assert_close(deployed["net.1.running_mean"], inputs.mean((0, 2, 3)), atol=1e-5, rtol=1e-4)
    assert_close(deployed["net.1.running_var"], inputs.var((0, 2, 3)), atol=1e-5, rtol=1e-3)
    for other in (
        tonight.validated[-1],
        *(torch.load(x)["state_dict"] for x in ("last.ckpt", *Path("saved").iterdir())),
    ):
        promises.assert_identical(dict(other), deployed)


def test_a_short_night_shrinks_less_and_a_small_change_keeps_part_of_the_previous_model(monkeypatch):
    monkeypatch.setattr("lightning_nnlab._methods.retraining.retrain_rule.shrink_for_losses", lambda *_: 0.5)
    night(48, max_epochs=24)
    last = night(78)
    tonight = night(80, ModelCheckpoint("saved", "{epoch}", save_top_k=-1))
    shrink, name = 0.5**0.25, "net.3.weight"
    assert tonight.retrain.shrinks == pytest.approx([shrink] * 2)
    assert_close(tonight.first[name], shrink * last.after[-1][name])
    own = sum(step * x[name] for step, x in enumerate(tonight.after, 1)) / sum(range(11))
    share = 0.5 * shrink**2
    expected = share * shrink * kit.weights(last.model)[name] + (1 - share) * own
    assert_close(kit.weights(tonight.model)[name], expected)
    assert_close(kit.weights(night(80, path="saved/epoch=26.ckpt").model)[name], expected)


@pytest.mark.parametrize("route", ["checkpoint", "same objects", "edited"])
def test_training_goes_on_from_the_weights_and_not_from_their_average(route, monkeypatch):
    monkeypatch.setattr("lightning_nnlab._methods.retraining.retrain_rule.shrink_for_losses", lambda *_: 1.0)
    night(48)
    last = night(64)
    if route == "checkpoint":
        tonight = night(80)
    else:
        if route == "edited":
            last.after[-1]["net.0.weight"] = last.model.net[0].weight.data.mul_(2).clone()
        kit.fit(last.retrain, tonight := Steps(), model=last.model, data=loaders(80))
    promises.assert_identical(tonight.first, last.after[-1])
    assert len(tonight.after) == 10


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("saved", ["at steps", "at validations", "at epoch ends"])
def test_an_interrupted_night_resumes_exactly(saved, precision):
    night(48, precision=precision)
    when = {"at steps": {"every_n_train_steps": 4}, "at validations": {"save_on_train_epoch_end": False}}
    saver = ModelCheckpoint("saved", "{step}", save_top_k=-1, **when.get(saved, {}))
    whole = night(64, saver, epochs=2.5, precision=precision)
    for step in (16, 20):
        resumed = night(64, epochs=2.5, path=f"saved/step={step}.ckpt", precision=precision)
        assert len(resumed.after) == 22 - step and resumed.retrain.events == [12]
        assert_close(kit.weights(resumed.model), kit.weights(whole.model), atol=1e-6, rtol=1e-5)
        assert resumed.retrain.state.night.previous == whole.retrain.state.night.previous


@pytest.mark.parametrize("how", ["error", "time limit"])
def test_a_night_that_is_cut_short_in_mid_epoch_finishes_later(how):
    def stop(trainer, *_):
        if trainer.global_step == 14 and how == "error":
            raise ZeroDivisionError
        trainer.should_stop = trainer.global_step == 13 and how != "error"

    night(48)
    others = kit.hook("on_before_backward", stop), OnExceptionCheckpoint(".", "last")
    try:
        night(64, *others)
    except ZeroDivisionError:
        assert how == "error"
    assert len(night(64).after) == 6 and not night(64).after


def noam(optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 500, 10 / (step + 1) ** 0.5) / 5)


@pytest.mark.parametrize(
    ("schedule", "interval", "peak"),
    [
        (None, None, 0.05),
        (lambda x: lr_scheduler.CosineAnnealingLR(x, 4), "epoch", 0.05),
        (lambda x: lr_scheduler.LinearLR(x, 0.01, 1.0, 30), "step", 0.05),
        (noam, "step", 0.05 * max(min(n / 500, 10 / n**0.5) for n in range(1, 999)) / 5),
        (lambda x: lr_scheduler.ReduceLROnPlateau(x, patience=0, threshold=0.9), "epoch", 0.05),
    ],
)
def test_the_rate_is_half_of_the_schedules_peak(schedule, interval, peak):
    def optimizers(module):
        optimizer = kit.sgd(module)
        config = schedule and {"scheduler": schedule(optimizer), "interval": interval, "monitor": "val_loss"}
        return ([optimizer], [config]) if config else optimizer

    for size in (48, 64):
        with kit.our_warnings() as said:
            others = StepDecay(1, 0.5), LearningRateMonitor("step")
            tonight = night(size, *others, model=kit.Net(optimizers=optimizers), log_every_n_steps=1)
    logged = kit.scalars(tonight.trainer)["lr-SGD"].values()
    assert [*tonight.first_rates(), *logged] == pytest.approx([peak / 2] * 10) and not said


def test_manual_optimisation_with_two_optimisers():
    for size in (48, 64):
        tonight = night(size, model=kit.ManualNet())
    assert len(tonight.after) == 8 and tonight.rates[4][0] == [0.025, 0.005]


@pytest.mark.parametrize(
    "other",
    [
        lambda: EMAWeightAveraging(decay=0.9),
        lambda: StochasticWeightAveraging(0.01, 0.5),
        RecalibrateBatchNorm,
    ],
)
def test_beside_the_users_own_averaging(other, capsys):
    for size in (48, 64, 80):
        saver = ModelCheckpoint(f"saved{size}", "a")
        before = kit.weights(tonight.model) if size > 48 else None  # noqa: F821
        tonight = night(size, other(), saver, model=kit.Net())
    deployed = kit.weights(tonight.model)
    expected = sum(step * x["net.0.weight"] for step, x in enumerate(tonight.after, 1)) / sum(range(11))
    assert_close(deployed["net.0.weight"], expected)
    for same in (
        tonight.validated[-1],
        *(torch.load(x)["state_dict"] for x in ("last.ckpt", "saved80/a.ckpt")),
    ):
        assert_close(dict(same), deployed)
    (previous := kit.Net()).load_state_dict(before)
    loss = previous.eval().loss(kit.blobs(32, seed=1).tensors)
    assert f"the previous model's is {loss:.4g}" in capsys.readouterr().out.splitlines()[-2]


def test_the_monitors_change_nothing_and_nothing_is_left_behind():
    outcomes = []
    for monitors in (list, recommended_monitors):
        Path("last.ckpt").unlink(missing_ok=True)
        with kit.our_warnings() as said:
            for size in (48, 64):
                promises.seed_everything()
                tonight = night(size, *monitors(), model=kit.Net(promises.with_dropout, one_cycle))
        outcomes.append((kit.weights(tonight.model), promises.random_state()))
    promises.assert_identical(outcomes[0][0], outcomes[1][0])
    trainer = kit.fit(model=(bare := kit.Net(promises.with_dropout, one_cycle)), data=loaders(64))
    assert promises.traces(tonight.trainer, tonight.model) == promises.traces(trainer, bare) and not said
    assert outcomes[0][1] == outcomes[1][1] and "save_checkpoint" not in vars(tonight.trainer)


def test_a_checkpoint_written_without_the_callback_gets_a_night_and_no_shrink():
    kit.fit(model=kit.Net(optimizers=one_cycle), data=loaders(48), max_epochs=4).save_checkpoint("last.ckpt")
    tonight = night(48)
    assert len(tonight.after) == 6 and tonight.retrain.shrinks == [1.0]


def test_a_worse_score_on_other_data_does_not_keep_tonights_model_from_being_saved():
    for size in (48, 64):
        saver = ModelCheckpoint("saved", "{step}", monitor="step", mode="min", save_last=True)
        night(size, saver, epochs=1, path="saved/last.ckpt", save=False, max_epochs=1)
    assert torch.load("saved/last.ckpt")["global_step"] == 7 and saver.best_model_path.endswith("=7.ckpt")


def test_a_stream_with_a_new_version():
    class Stream(IterableDataset):
        def __init__(self, version):
            self.data_version = version

        def __iter__(self):
            return iter(Subset(kit.blobs(), range(48)))

    for version, steps in [(0, 12), (1, 6), (1, 0), (2, 6)]:
        assert len(night(0, data=loaders(0, Stream(version)), model=kit.Net()).after) == steps
    with pytest.raises(ValueError, match="epochs must be whole"):
        night(0, data=loaders(0, Stream(3)), model=kit.Net(), epochs=0.5)


def test_data_that_depends_on_the_epoch():
    options = {"reload_dataloaders_every_n_epochs": 1, "model": kit.Net()}
    night(0, ModelCheckpoint("saved", "a"), data=kit.Growing((32, 32, 32, 32, 48, 64)), **options)
    tonight = night(0, path="saved/a.ckpt", data=kit.Growing((32, 32, 32, 32, 48, 64)), **options)
    assert len(tonight.after) == 7 and len(tonight.retrain.events) == 1


class Scored(kit.Net):
    """It logs only when the validation ends, from a torchmetrics metric."""

    def __init__(self):
        super().__init__(lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), lambda x: kit.sgd(x))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=10)

    def validation_step(self, batch, batch_idx):
        self.accuracy.update(self(batch[0]), batch[1])

    def on_validation_epoch_end(self):
        self.log("val_acc", self.accuracy.compute())
        self.accuracy.reset()


@pytest.mark.parametrize("spoiled", [False, True])
def test_the_summary_compares_with_the_previous_model(spoiled, capsys):
    (images, labels), held_out, right = kit.digits()[0].tensors, kit.digits()[1], []
    given = torch.where((torch.arange(1280) >= 400) & spoiled & (labels < 4), (labels + 1) % 4, labels)
    for size in (400, 1280):
        data = DataLoader(TensorDataset(images[:size], given[:size]), 32), DataLoader(held_out, 600)
        tonight = night(0, data=data, model=Scored())
        right.append((tonight.model(held_out.tensors[0]).argmax(1) == held_out.tensors[1]).float())
    out = capsys.readouterr().out
    assert f"val_acc is {right[1].mean():.4g}, and the previous model's is {right[0].mean():.4g}" in out
    error = float(out.split("standard error of the difference ")[1].split(")")[0])
    assert error == pytest.approx(float((right[1] - right[0]).std()) / math.sqrt(len(held_out)), rel=0.4)
    assert [x.kind for x in tonight.retrain.findings] == ["worse_than_previous"] * spoiled
    assert ("keep the previous checkpoint" in out) == spoiled
    assert b"previous model" in kit.texts(tonight.trainer)["findings/text_summary"]


def named(classes, size):
    """The blobs of these classes, which are letters from "a" to "d". A capital is the same class renamed."""
    kept = [at for at in range(size) if "abcd"[Y[at]] in classes.lower()]
    data = TensorDataset(X[kept], torch.tensor([classes.lower().index("abcd"[Y[at]]) for at in kept]))
    data.classes = list(classes)
    return DataLoader(data, 16), None


@pytest.mark.parametrize("epochs", [None, 2])
@pytest.mark.parametrize("classes", ["abcd", "bcda", "cDb", "bd", "cba"])
def test_classes_keep_their_rows_of_the_head_by_name(classes, epochs, monkeypatch):
    monkeypatch.setattr("lightning_nnlab._methods.retraining.retrain_rule.shrink_for_losses", lambda *_: 1.0)

    def model(count):
        module = kit.Net(
            lambda: kit.conv_net(count), lambda x: torch.optim.Adam(x.parameters(), 0.01, fused=True)
        )
        module.register_buffer("class_weights", torch.ones(count))
        return module

    night(0, data=named("bcd", 48), model=model(3), epochs=epochs)
    old = kit.weights(night(0, data=named("bcd", 64), model=model(3), epochs=epochs, max_epochs=6).model)
    with kit.our_warnings() as said:
        tonight = night(0, data=named(classes, 96), model=model(len(classes)), epochs=epochs, max_epochs=8)
    for name in ("net.8.weight", "net.8.bias"):
        rows = [old[name]["bcd".index(x)] if x != "a" else old[name].mean(0) for x in classes.lower()]
        assert_close(tonight.first[name], torch.stack(rows))
    assert not said and all(x.isfinite().all() for x in tonight.after[-1].values())


def test_a_head_that_grows_without_class_names_keeps_its_rows_by_position():
    for count in (3, 4):
        before = kit.weights(tonight.model) if count == 4 else None  # noqa: F821
        data = DataLoader(TensorDataset(X[count > Y], Y[count > Y]), 16), None
        tonight = night(0, data=data, model=kit.Net(lambda count=count: kit.conv_net(count)))
    assert tonight.retrain.shrinks == [1.0], "a new class was taken for memorisation"
    assert_close(tonight.first["net.8.weight"][:3], before["net.8.weight"])


def test_another_architecture_is_still_an_error():
    night(48)
    with pytest.raises(RuntimeError, match="size mismatch"):
        night(64, model=kit.Net(lambda: kit.conv_net(width=9)))


def test_shifted_data_is_not_taken_for_memorisation():
    (images, labels), held_out = kit.digits()[0].tensors, kit.digits()[1]
    images = torch.cat([images[:1000], images[1000:].flip(-2)])
    for size in (1000, 1280):
        data = DataLoader(TensorDataset(images[:size], labels[:size]), 50), DataLoader(held_out, 50)
        before = copy.deepcopy(tonight.model) if size > 1000 else None  # noqa: F821
        tonight = night(0, data=data, model=Scored(), max_epochs=2)
    shifted, old = (
        F.cross_entropy(before(images[at]), labels[at]) for at in (slice(1000, None), slice(1000))
    )
    assert shifted > 8 * old and tonight.retrain.shrinks[0] > 0.8


@pytest.mark.parametrize(
    "arguments", [{"epochs": 0}, {"epochs": -1}, {"epochs": "2"}, {"epochs": 1, "when": [3]}]
)
def test_bad_arguments_are_named(arguments):
    with pytest.raises((ValueError, TypeError), match="epochs"):
        Retrain(**arguments)
