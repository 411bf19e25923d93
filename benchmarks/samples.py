"""What it costs to know ten million samples, and to follow an endless stream.

    python -m benchmarks.samples [--samples N]

Each row is a first fit and then a resume on edited data, in a process of its own. The times are processor seconds
beyond those of the same fit without the callback.
"""

import argparse
import contextlib
import io
import itertools
import logging
import multiprocessing
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler, TensorDataset

from benchmarks.speed.growth import peak_rise
from lightning_nnlab import MemorizationMonitor, ShrinkAndPerturb

POOL = torch.randn(9973, 8, generator=torch.Generator().manual_seed(0))
HELD_OUT = TensorDataset(-POOL, torch.arange(len(POOL)) % 4)
QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Timed(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.marks = torch.nn.Linear(8, 4), [time.process_time()]

    def training_step(self, batch, index):
        if not index:
            self.marks.append(time.process_time())
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Lazy(Dataset):
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return POOL[index % len(POOL)] + index, index % 4


class Files(Lazy):
    def __init__(self, numbers):
        self.root, self.samples = (
            "/data/photos",
            [(f"/data/photos/{n % 4}/image_{n}.jpg", n % 4) for n in numbers],
        )
        self.count = len(self.samples)


class Endless(IterableDataset):
    def __iter__(self):
        for start in itertools.count(0, 256):
            x = POOL[start % 9000 :][:256]
            yield (
                x,
                x[:, :4].argmax(1),
                [f"shard-{n // 10_000:05}/sample-{n:09}" for n in range(start, start + 256)],
            )


def nights(kind, count):
    if kind == "read on demand":
        return Lazy(count), Lazy(count + count // 100)
    if kind == "files":
        return Files(range(count)), Files(range(count // 100, count + count // 100))
    x, y = torch.randn(count, 8), torch.randint(4, (count,))
    order = torch.randperm(count)[count // 100 :]
    return TensorDataset(x, y), TensorDataset(x[order], y[order])


def fit(data, callbacks, epochs, path=None):
    options = {
        "limit_train_batches": 2,
        "limit_val_batches": 1,
        "reload_dataloaders_every_n_epochs": 1,
        "accelerator": "cpu",
    }
    trainer, model = pl.Trainer(max_epochs=epochs, callbacks=callbacks, **options, **QUIET), Timed()
    trainer.fit(
        model,
        DataLoader(data, 64, sampler=RandomSampler(data, True, 128)),
        DataLoader(HELD_OUT, 64),
        ckpt_path=path,
    )
    return trainer, torch.tensor(model.marks, dtype=torch.float64).diff()


def measure(kind, count):
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        if kind == "stream":
            options = {"max_steps": count // 256, "default_root_dir": folder, "accelerator": "cpu"}
            trainer = pl.Trainer(callbacks=[MemorizationMonitor(sample_id=2)], **options, **QUIET)
            megabytes = peak_rise(lambda: trainer.fit(Timed(), DataLoader(Endless(), None)))
            return f"A stream of {count:,} string ids: {megabytes:.0f} MB"
        first, second = nights(kind, count)
        bare = [fit(first, [], 3)[1] for _ in range(2)][1]
        trainer, times = fit(first, [ShrinkAndPerturb()], 3)
        trainer.save_checkpoint(path := Path(folder, "a.ckpt"))
        resumed = fit(second, [ShrinkAndPerturb()], 4, path)[1]
        seconds = times[0] - bare[0], resumed[0] - bare[0], times[1] - bare[1]
        cells = *(f"{x:.1f} s" for x in seconds), f"{1e3 * (times[2] - bare[2]):.0f} ms"
        return f"| {kind} | {' | '.join(cells)} | {path.stat().st_size / count:.0f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=10_000_000)
    count = parser.parse_args().samples
    print(
        "| Data | Before the first step | After edits | Leak check | Each epoch | Checkpoint, bytes a sample |"
    )
    jobs = [(kind, count) for kind in ("read on demand", "tensors", "files")]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for job in [*jobs, ("stream", 1_500_000), ("stream", 4_500_000)]:
            print(pool.submit(measure, *job).result(), flush=True)
