"""Each callback at its defaults: the time of a whole `fit` ÷ the same `fit` without it."""

import contextlib
import gc
import io
import tempfile
from functools import partial
from unittest import mock

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import TensorBoardLogger

import lightning_nnlab as lab
from benchmarks.speed.networks import WORKLOADS, Arriving, Classifier
from benchmarks.speed.timing import Row, fit_ratio, lockstep
from lightning_nnlab._lightning import monitor

SINGLE = {
    name: lambda name=name: [lab.LabelNoise(0.2) if name == "LabelNoise" else getattr(lab, name)()]
    for name in lab.__all__
    if isinstance(kind := getattr(lab, name), type) and issubclass(kind, pl.Callback)
}
GROUPS = {
    "All monitors": lab.recommended_monitors,
    "No callback (the noise)": list,
}


def trainer(workload, folder, callbacks, **options):
    return pl.Trainer(
        callbacks=callbacks,
        logger=TensorBoardLogger(tempfile.mkdtemp(dir=folder)),
        precision="bf16-mixed" if workload.mixed else "32-true",
        reload_dataloaders_every_n_epochs=1,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"max_epochs": 2, "devices": 1} | options,
    )


def time_fits(workload, contenders, rounds, **options):
    """The seconds of each turn, as a (rounds, turns) array for "bare" and for each contender."""

    def fit(model, make, images, last):
        trainer(workload, folder, [*make(), last], **options).fit(model, Arriving(images, workload.batch))

    results = []
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        for turn, steps in enumerate([5] + [workload.steps] * rounds):  # the first loads the libraries' code
            images, fits = workload.images(steps * 3 // 5 * options.get("devices", 1)), {}
            for name, make in ({"bare": list} | contenders).items():
                torch.manual_seed(turn)
                fits[name] = partial(fit, Classifier(workload.build()), make, images)
            gc.collect()
            gc.freeze()  # a collection in one fit would otherwise walk all the others' objects
            # Pictures are paced by the clock, of which each fit gets only its share.
            with mock.patch.object(monitor, "_SECONDS_PER_PICTURE", monitor._SECONDS_PER_PICTURE * len(fits)):
                results.append(lockstep(fits, turn))
            gc.unfreeze()
    return {name: np.array([result[name] for result in results[1:]]) for name in results[0]}


def table(workload, contenders, rounds, title, **options):
    seconds = time_fits(workload, contenders, rounds, **options)
    bare = np.median(seconds["bare"].sum(1))
    for name in contenders:
        target = 1.02 if "onitor" in name else None
        note = f"a bare fit takes {bare:.3g} s" if name.startswith("No callback") else ""
        yield Row(name, title, "a bare fit", fit_ratio(seconds[name], seconds["bare"]), target, note)


def rows(*only):
    """The large networks time all the monitors, unless callbacks are named, as in `fits:deep:SignalMonitor`."""
    for key, workload in WORKLOADS.items():
        if key in (only[:1] or WORKLOADS):
            names = only[1:] or (SINGLE | GROUPS if key in ("tiny", "reference") else ["All monitors"])
            contenders = {name: (SINGLE | GROUPS)[name] for name in names}
            yield from table(workload, contenders, 3 if key == "tiny" else 1, workload.title)
