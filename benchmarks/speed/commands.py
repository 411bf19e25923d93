"""Importing the package, and the command line, in fresh interpreters."""

import subprocess
import sys
import tempfile
from functools import partial

import numpy as np

from benchmarks.speed.timing import Ratio, Row, versus

_IMPORTS = {
    "`import lightning_nnlab`": "import lightning_nnlab",
    "Importing every callback": "from lightning_nnlab import *",
}
_SCRIPT = """
import pytorch_lightning as pl
from lightning_nnlab.data import DigitsData
from lightning_nnlab.models import ImageClassifier
pl.Trainer(max_epochs=5).fit(ImageClassifier("mlp", 10, (1, 8, 8)), DigitsData())
"""


def python(folder, *arguments):
    return subprocess.run(
        [sys.executable, *arguments], cwd=folder, check=True, capture_output=True, text=True
    ).stdout


def rows():
    with tempfile.TemporaryDirectory() as folder:
        run = partial(python, folder)
        for lightning in ("pytorch_lightning", "lightning"):
            laps = "".join(
                f"t = time.perf_counter(); {x}; print(time.perf_counter() - t); " for x in _IMPORTS.values()
            )
            seconds = np.cumsum(
                [[*map(float, run("-c", f"import time, {lightning}; {laps}").split())] for _ in range(3)], 1
            )
            for what, column in zip(_IMPORTS, seconds.T, strict=True):
                found = Ratio(np.median(column), column.min(), column.max())
                yield Row(f"{what}, in seconds", f"after `{lightning}`", "", found, 0.1)
        cli = ["-m", "lightning_nnlab.cli"]
        options = [
            "--model=ImageClassifier",
            "--model.network=mlp",
            "--data=DigitsData",
            "--trainer.max_epochs=5",
        ]
        yield versus(
            "`nnlab fit`",
            "5 epochs of digits",
            partial(run, *cli, "fit", *options),
            "the same as a script",
            partial(run, "-c", _SCRIPT),
            rounds=3,
        )
        for command in ("--help", "reproduce"):
            yield versus(
                f"`nnlab {command}`",
                "",
                partial(run, *cli, command),
                "`import torch`",
                partial(run, "-c", "import torch"),
                rounds=1,
            )
