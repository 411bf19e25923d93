"""All callbacks together, in each single-process set-up."""

import csv
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
from lightning.pytorch.cli import LightningCLI as UnifiedCLI
from pytorch_lightning.cli import LightningCLI
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.data import DataLoader

from lightning_nnlab.functional import corrupt_labels
from tests import kit
from tests.conformance import promises
from tests.conformance.catalogue import ARGUMENTS, CALLBACKS, INTERVENTIONS, MONITORS, build
from tests.conformance.setups import SETUPS, UnifiedData, UnifiedNet

MARKS = {
    "precision_64": pytest.mark.not_simulated("MPS has no float64", "mps"),
    "precision_fp16_with_a_scaler": pytest.mark.not_simulated(
        "torch's scaler looks for the real device's name", "mps"
    ),
    "torchvision_vit": pytest.mark.not_simulated(
        "torch's fused attention looks for the real device's name", "mps"
    ),
}


def run(name, names):
    promises.seed_everything()
    setup = SETUPS[name]()
    callbacks = {x.name: x for x in build(*(name for name in names if name not in setup.unused))}
    spy = kit.Spy()
    trainer = kit.trainer(
        *setup.neighbours, *callbacks.values(), *([spy] if setup.exact else []), **setup.options
    )
    setup.run(trainer, setup.model, setup.data)
    return setup, trainer, callbacks, spy


def logged_tags(trainer):
    """The tags in each logger's files. With no logger, those that `monitor=` can use."""
    for logger in trainer.loggers:
        if type(logger).__name__ == "CSVLogger":
            yield next(csv.reader((Path(logger.log_dir) / "metrics.csv").read_text().splitlines()))
        else:
            yield kit.scalars(logger.log_dir)
    if not trainer.loggers:
        yield trainer.callback_metrics


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, ())) for name in SETUPS])
def test_all_callbacks_work_in(name):
    unwatched, plain, *_ = run(name, INTERVENTIONS)
    random_state = promises.random_state()
    setup, trainer, callbacks, spy = run(name, CALLBACKS)

    assert promises.random_state() == random_state
    promises.assert_identical(promises.everything(setup.model), promises.everything(unwatched.model))
    assert all(parameter.isfinite().all() for parameter in setup.model.parameters())
    assert promises.traces(trainer, setup.model) == promises.traces(plain, unwatched.model)
    assert not promises.traces(trainer, setup.model)["hooks"]
    for tags in logged_tags(trainer):
        promises.assert_at_work(callbacks.values(), tags, setup.unmeasured)

    assert len(callbacks["ShrinkAndPerturb"].events) == setup.events
    corrupted = callbacks["LabelNoise"].corrupted()
    assert len(corrupted.index) > 3 and (corrupted.true != corrupted.given).all()
    if setup.exact:
        assert all(len(labels) == 1 for labels in spy.labels.values()), "a sample's label changed"
        if name != "iterable_dataset":
            expected = corrupt_labels(kit.blobs().tensors[1], 0.3, kit.CLASSES).tolist()
            assert spy.labels == {index: {expected[index]} for index in spy.labels}


def test_two_of_each_keep_their_own_tags_and_state():
    callbacks = build(*CALLBACKS, *CALLBACKS)
    trainer = kit.fit(*callbacks)
    assert len({callback.group for callback in callbacks}) == len(callbacks)
    promises.assert_at_work(callbacks, kit.scalars(trainer))
    trainer.save_checkpoint("two.ckpt")
    again = build(*CALLBACKS, *CALLBACKS)
    kit.fit(*again, ckpt_path="two.ckpt")
    promises.assert_same_state([x.state_dict() for x in again], [x.state_dict() for x in callbacks])


def test_fast_dev_run():
    with kit.our_warnings() as said:
        trainer = kit.fit(*build(*CALLBACKS), fast_dev_run=True)
    assert trainer.global_step == 1
    assert not [message for message in said if "failed" in message or "without an event" in message]


def test_barebones():
    callbacks = build(*CALLBACKS)
    trainer = kit.fit(*callbacks, barebones=True, logger=False)
    promises.assert_at_work(callbacks, trainer.callback_metrics)


def test_a_module_that_skips_batches():
    class Skipping(kit.Net):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if (self.current_epoch, batch_idx) in [(0, 0), (2, 1)] else None

        def training_step(self, batch, batch_idx):
            return None if batch_idx == 2 else super().training_step(batch, batch_idx)

    callbacks, module = build(*CALLBACKS), Skipping()
    trainer = kit.fit(*callbacks, model=module)
    promises.assert_at_work(callbacks, kit.scalars(trainer))
    assert not promises.traces(trainer, module)["hooks"]


def test_callbacks_and_model_pickle_in_mid_fit():
    callbacks, copies = build(*CALLBACKS), []
    kit.fit(
        *callbacks,
        kit.hook("on_train_epoch_end", lambda _, module: copies.append(pickle.dumps((callbacks, module)))),
    )
    assert [type(x) for x in pickle.loads(copies[-1])[0]] == [type(x) for x in callbacks]


NAMESPACES = [
    (pl.Trainer, LightningCLI, kit.Net, kit.Growing),
    (L.Trainer, UnifiedCLI, UnifiedNet, UnifiedData),
]


@pytest.mark.parametrize(("kind", "_", "module", "data"), NAMESPACES)
def test_a_bare_callback(kind, _, module, data):
    for callback in build(*CALLBACKS):
        trainer = kit.trainer(kind=kind, callbacks=callback, logger=False, max_epochs=3)
        trainer.fit(module(), data())
        promises.assert_at_work([callback], trainer.callback_metrics)


@pytest.mark.parametrize(("_", "cli", "module", "data"), NAMESPACES)
def test_a_users_own_cli(_, cli, module, data, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    listed = [
        {"class_path": f"lightning_nnlab.{name}", "init_args": ARGUMENTS.get(name, {})} for name in CALLBACKS
    ]
    options = {
        "callbacks": listed,
        "max_epochs": 3,
        "reload_dataloaders_every_n_epochs": 1,
        "accelerator": "cpu",
    }
    config = {
        "trainer": options | {"enable_progress_bar": False},
        "model": f"{module.__module__}.{module.__name__}",
    }
    result = cli(args=config, run=False, save_config_callback=None)
    result.trainer.fit(result.model, data())
    ours = [x for x in result.trainer.callbacks if type(x).__name__ in CALLBACKS]
    assert len(ours) == len(CALLBACKS)
    promises.assert_at_work(ours, kit.scalars(result.trainer))


def test_without_the_lightning_package_and_without_heavy_imports():
    script = """
import sys
import lightning_nnlab.functional, lightning_nnlab.nn
assert not [name for name in sys.modules if "lightning" in name and "nnlab" not in name]
sys.modules["lightning"] = None
import pytorch_lightning
import builtins
asked, real = set(), builtins.__import__
def noting(name, scope=None, *args, **kwargs):
    if (scope or {}).get("__name__", "").startswith("lightning_nnlab"):
        asked.add(name.partition(".")[0])
    return real(name, scope, *args, **kwargs)
builtins.__import__ = noting  # Lightning has loaded some of them already, so sys.modules would not show ours
from tests.conformance.catalogue import CALLBACKS, build
assert "torch" in asked and not {"matplotlib", "sklearn", "torchvision", "roma", "optuna"} & asked
from tests import kit
callbacks = build(*CALLBACKS)
kit.fit(*callbacks)
print(*(len(callback.events) for callback in callbacks if callback.name == "ShrinkAndPerturb"))
"""
    root = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(root)!r})\n{script}"],
        capture_output=True,
        text=True,
    )
    assert done.stdout.split()[-1:] == ["2"], done.stderr


def test_spawned_workers():
    loader = DataLoader(
        kit.blobs(), 16, True, num_workers=1, persistent_workers=True, multiprocessing_context="spawn"
    )
    callbacks, spy = build(*(name for name in CALLBACKS if name != "WarmStartMonitor")), kit.Spy()
    with kit.our_warnings():
        trainer = kit.fit(*callbacks, spy, data=(loader, DataLoader(kit.blobs(), 48)), max_epochs=3)
    promises.assert_at_work(callbacks, kit.scalars(trainer))
    assert spy.labels == {i: {y} for i, y in enumerate(corrupt_labels(kit.blobs().tensors[1], 0.3).tolist())}


class Unlogged(kit.Net):
    """`self.log` in a compiled step makes Lightning recompile by itself."""

    def log(self, *args, **kwargs):
        pass


def compile_whole(module, **options):
    return torch.compile(module, **options)


def compile_part(module, **options):
    module.net = torch.compile(module.net, fullgraph=True, **options)
    return module


def compile_in_place(module, **options):
    module.net.compile(fullgraph=True, **options)
    return module


def compile_and_run(module, **options):
    compile_part(module, **options)
    before = kit.weights(module)
    module(kit.blobs().tensors[0][:16].clone())
    module.load_state_dict(before)
    return module


@pytest.mark.filterwarnings("ignore")
@pytest.mark.not_simulated("the simulator has no compiler")
@pytest.mark.parametrize("how", [compile_whole, compile_part, compile_in_place, compile_and_run])
def test_compiled(how):
    """The figures are those of an uncompiled run, from no more graphs than compiling alone builds."""
    fit = partial(kit.fit, data=kit.Growing((32, 48)), max_epochs=8)
    expected = kit.scalars(fit(*build(*CALLBACKS), model=Unlogged()))
    graphs = []
    for callbacks in ([], build(*CALLBACKS)):
        torch._dynamo.reset()
        counter = CompileCounterWithBackend("eager")
        found = kit.scalars(fit(*callbacks, model=how(Unlogged(), backend=counter)))
        graphs.append(counter.frame_count)
    promises.assert_at_work(callbacks, found)
    assert 0 < graphs[1] <= graphs[0] + 1
    for group in (callback.group for callback in callbacks if callback.name in MONITORS):
        for tag in (tag for tag in expected if tag.startswith(group)):
            assert found[tag] == pytest.approx(expected[tag], rel=1e-3, abs=1e-4, nan_ok=True), tag
