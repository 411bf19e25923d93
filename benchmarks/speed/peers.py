"""Against delve, lightning-bolts, fvcore and cleanlab, which `make bench` installs."""

import contextlib
import io
import sys
import tempfile
from functools import partial
from importlib import util
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytorch_lightning as pl
import torch

import lightning_nnlab as lab
from benchmarks import wrong_labels
from benchmarks.speed.fits import time_fits
from benchmarks.speed.networks import WORKLOADS, Classifier
from benchmarks.speed.timing import DEVICE, Row, fit_ratio, interleave, ratio, took, versus
from lightning_nnlab.functional import recalibrate_batch_norm


def one_file(package, path):
    """A peer's own file, without the rest of a package that does not import beside today's Lightning."""
    if (found := util.find_spec(package)) is None:
        sys.exit(f"This needs {package}, which `make bench` installs in .venv/peers")
    spec = util.spec_from_file_location(Path(path).stem, Path(found.origin).parent / path)
    spec.loader.exec_module(module := util.module_from_spec(spec))
    return module


def bolts():
    stubs = {
        "_WANDB_AVAILABLE": False,
        "under_review": lambda: lambda x: x,
        "warn_missing_pkg": lambda _: None,
    }
    for name in ("utils", "utils.stability", "utils.warnings"):
        sys.modules[f"pl_bolts.{name}"] = SimpleNamespace(**stubs)
    import lightning_utilities

    sys.modules["pytorch_lightning.utilities.apply_func"] = lightning_utilities
    return [one_file("pl_bolts", "callbacks/data_monitor.py").ModuleDataMonitor(True, log_every_n_steps=50)]


class Delve(pl.Callback):
    def on_train_start(self, trainer, pl_module):
        from delve import SaturationTracker

        self.tracker = SaturationTracker(f"{trainer.log_dir}/delve", "csv", pl_module.network, device=DEVICE)

    def on_train_epoch_end(self, trainer, pl_module):
        self.tracker.add_saturations()


def monitors():
    contenders = {
        "AlignmentMonitor": lambda: [lab.AlignmentMonitor("*")],
        "SignalMonitor": lambda: [lab.SignalMonitor()],
        "delve": lambda: [Delve()],
        "bolts": bolts,
    }
    seconds = time_fits(WORKLOADS["reference"], contenders, 1)
    added = {name: turns - seconds["bare"] for name, turns in seconds.items()}
    for ours, peer in (("AlignmentMonitor", "delve"), ("SignalMonitor", "bolts")):
        a, b = (fit_ratio(seconds[name], seconds["bare"]).middle for name in (ours, peer))
        found = fit_ratio(added[ours], added[peer])
        yield Row(
            f"{ours} on every layer, added time",
            "reference",
            peer,
            found,
            0.25,
            f"{a:.3f} and {b:.2f} × bare",
        )


def statistics():
    fvcore = one_file("fvcore", "nn/precise_bn.py").update_bn_stats
    for key, count, mixed in (
        ("reference", 16, False),
        ("reference", 16, True),
        ("resnet50", 4, True),
        ("deep", 4, False),
    ):
        workload = WORKLOADS[key]
        model = (Classifier(workload.build()) if mixed else workload.build()).to(DEVICE)
        batches = list(torch.randn(count, workload.batch, *workload.shape, device=DEVICE))
        contenders = {
            exact: partial(recalibrate_batch_norm, model, batches, exact=exact) for exact in (False, True)
        }
        with torch.autocast(DEVICE, torch.bfloat16, mixed):
            seconds = interleave(contenders | {"fvcore": partial(fvcore, model, batches, count)}, 5)
        for exact in (False, True):
            what, input = f"`recalibrate_batch_norm(exact={exact})`", workload.title + ", bf16" * mixed
            yield Row(
                what, input, "fvcore", ratio(seconds[exact], seconds["fvcore"]), 1, took(seconds[exact])
            )


def labels():
    images, given = torch.randn(2560, 3, 32, 32), torch.tensor(np.arange(2560) % 10)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        row = versus(
            "Wrong labels, training included",
            "reference, 2 epochs",
            lambda: wrong_labels.fit(images, given, 2, 0, folder, [lab.MemorizationMonitor()]),
            "cleanlab, 5 folds",
            partial(wrong_labels.out_of_fold, images, given, 2, 0, 5),
            0.25,
            rounds=3,
        )
    yield row


def rows(*only):
    for part in (monitors, statistics, labels):
        if part.__name__ in (only or [part.__name__]):
            yield from part()
