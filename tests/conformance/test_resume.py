"""Resuming from every checkpoint of a run whose data grows twice."""

import multiprocessing
import os
import signal
from pathlib import Path

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint

from tests import kit
from tests.conformance import promises
from tests.conformance.catalogue import CALLBACKS, build

KINDS = {
    "step": {"every_n_train_steps": 1},
    "epoch_end": {"save_on_train_epoch_end": True},
    "validation_end": {"save_on_train_epoch_end": False},
}


def run(*others, ckpt_path=None):
    callbacks, spy = {x.name: x for x in build(*CALLBACKS)}, kit.Spy()
    module = kit.Net(optimizers=promises.scheduled)
    trainer = kit.fit(*callbacks.values(), spy, *others, model=module, ckpt_path=ckpt_path)
    return trainer, callbacks, spy


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_every_checkpoint(kind):
    _, whole, expected = run(ModelCheckpoint("saved", "{step:02d}", save_top_k=-1, **KINDS[kind]))
    events = whole["ShrinkAndPerturb"].events
    assert [expected.epochs[step] for step in events] == [2, 4]
    paths = sorted(Path("saved").iterdir())
    assert len(paths) == (18 if kind == "step" else 6)
    for path in paths[:-1]:
        saved_at = torch.load(path, weights_only=True)["global_step"]
        trainer, callbacks, spy = run(ckpt_path=path)
        # Lightning can shorten the epoch after a resume, so events are compared by epoch and not by step.
        epochs = {step: epoch for step, epoch in expected.epochs.items() if step < saved_at} | spy.epochs
        assert [epochs[step] for step in callbacks["ShrinkAndPerturb"].events] == [2, 4], path
        for epoch, rates in spy.rates.items():
            assert all(rate == pytest.approx(expected.rates[epoch][0]) for rate in rates), (path, epoch)
        assert spy.labels == {index: expected.labels[index] for index in spy.labels}, path
        ours = [points for tag, points in kit.scalars(trainer).items() if "/" in tag]
        assert ours and min(min(points) for points in ours) >= saved_at - 1, path


def _killed_at_step_9():
    def kill(trainer, *_):
        if trainer.global_step == 9:
            os.kill(os.getpid(), signal.SIGKILL)

    run(
        ModelCheckpoint("saved", "latest", save_on_train_epoch_end=True),
        kit.hook("on_train_batch_start", kill),
    )


@pytest.mark.filterwarnings("ignore")
def test_after_a_killed_process():
    process = multiprocessing.get_context("fork").Process(target=_killed_at_step_9)
    process.start()
    process.join(120)
    assert process.exitcode == -signal.SIGKILL
    (whole, expected, _), (resumed, callbacks, _) = run(), run(ckpt_path="saved/latest.ckpt")
    promises.assert_identical(kit.weights(resumed.lightning_module), kit.weights(whole.lightning_module))
    assert callbacks["ShrinkAndPerturb"].events == expected["ShrinkAndPerturb"].events == [4, 10]
