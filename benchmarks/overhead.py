"""What the callbacks cost at their defaults: the time of `fit` ÷ the same `fit` without them.

    python -m benchmarks.overhead [--model reference|tiny] [--steps 100] [--rounds 9] [--only core monitors]

The clock's ratio is as noisy as the machine. So the time spent inside the callbacks' own code (hooks, captures and
label edits) is also added up, which resolves a tenth of a percent but misses any effect on the caches.
"""

import argparse
import contextlib
import io
import logging
import statistics
import tempfile
import time
import warnings
from functools import partial, wraps

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import TensorBoardLogger
from torch.utils.data import DataLoader

import lightning_nnlab as lab
from benchmarks._timing import interleave, ratio
from lightning_nnlab.data.images import TensorImages, collate
from lightning_nnlab.functional._capture import Capture
from lightning_nnlab.functional._signal_trace import SignalTrace
from lightning_nnlab.models.networks import mlp, reference_resnet

CORE = {
    "ShrinkAndPerturb": lab.ShrinkAndPerturb,
    "StepDecay": lab.StepDecay,
    "LabelNoise": partial(lab.LabelNoise, 0.2),
    "AlignmentMonitor": lab.AlignmentMonitor,
    "BatchNormMonitor": lab.BatchNormMonitor,
}
SINGLE = CORE | {x: getattr(lab, x) for x in ("SignalMonitor", "MemorizationMonitor", "WarmStartMonitor")}
GROUPS = {"core": lambda: [make() for make in CORE.values()], "monitors": lab.recommended_monitors}
GROUPS |= {name: lambda make=make: [make()] for name, make in SINGLE.items()}


class Classifier(pl.LightningModule):
    def __init__(self, model: str) -> None:
        super().__init__()
        self.network = reference_resnet() if model == "reference" else mlp(64, 10, [64, 64], batch_norm=True)
        self.to(memory_format=torch.channels_last)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        logits = self.network(batch[0].contiguous(memory_format=torch.channels_last))
        return torch.nn.functional.cross_entropy(logits, batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-3)


class Stopwatch:
    """Adds up the time inside the functions that it wraps, counting nested calls once."""

    def __init__(self) -> None:
        self.seconds, self._depth = 0.0, 0

    def wrap(self, owner: type, name: str) -> None:
        function = getattr(owner, name)

        @wraps(function)
        def timed(*args, **kwargs):
            self._depth += 1
            start = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                self._depth -= 1
                self.seconds += 0 if self._depth else time.perf_counter() - start

        setattr(owner, name, timed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["reference", "tiny"], default="reference")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)

    count, shape = 128 * arguments.steps, (3, 32, 32) if arguments.model == "reference" else (1, 8, 8)
    data = TensorImages(torch.randint(256, (count, *shape), dtype=torch.uint8), torch.randint(10, (count,)))
    watch = Stopwatch()
    watch.wrap(Capture, "observe")
    watch.wrap(SignalTrace, "_safely")
    watch.wrap(lab.LabelNoise, "_edit")
    for kind in {type(callback) for group in GROUPS.values() for callback in group()}:
        for name in dir(pl.Callback):
            hook = name.startswith("on_") or name in ("setup", "teardown")
            if hook and getattr(kind, name) is not getattr(pl.Callback, name):
                watch.wrap(kind, name)
    inside: dict[str, list[float]] = {}

    def fit(name: str) -> None:
        watch.seconds = 0.0
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            pl.Trainer(
                callbacks=GROUPS[name]() if name in GROUPS else [],
                logger=TensorBoardLogger(folder),
                max_epochs=1,
                precision="bf16-mixed" if arguments.model == "reference" else "32-true",
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            ).fit(Classifier(arguments.model), DataLoader(data, 128, shuffle=True, collate_fn=collate))
        inside.setdefault(name, []).append(watch.seconds)

    seconds = interleave({name: partial(fit, name) for name in ["bare", *arguments.only]}, arguments.rounds)
    bare = statistics.median(seconds["bare"])
    print(
        f"A bare fit takes {bare:.2f} s.\n\n| Callbacks | ÷ bare, by the clock (quartiles) | Inside the callbacks |"
    )
    print("|---|---|---|")
    for name in arguments.only:
        own = statistics.median(inside[name][1:])
        print(f"| {name} | {ratio(seconds[name], seconds['bare'])} | {1e3 * own:.1f} ms, {own / bare:.1%} |")


if __name__ == "__main__":
    main()
