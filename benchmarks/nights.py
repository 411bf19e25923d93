"""`Retrain(epochs=...)` against a warm start and against training again, on every set-up of docs/retraining.md.

    python -m benchmarks.nights CIFAR10_FOLDER CIFAR10N_CSV AG_NEWS_CSV [--rows ...] [--seeds 3] [--jobs 2]

It needs timm and transformers. The CSVs have the columns path and random1, and split, clean, noisy and text. Finished
runs are kept in --folder. All methods share a row's recipe and first training. Each baseline is scored by its last
weights or by their average, whichever is better on validation data. The tuned warm start also has the best of three
learning rates on seed 0's validation data.
"""

import argparse
import contextlib
import csv
import io
import json
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from PIL import Image
from torch.optim.swa_utils import AveragedModel, update_bn
from torch.utils.data import DataLoader, Subset, TensorDataset

from benchmarks import _cifar
from lightning_nnlab import Retrain
from lightning_nnlab.data.images import augment
from lightning_nnlab.models.networks import convnet, reference_resnet

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEN = [(0, size) for size in range(2000, 20_001, 2000)]
RATES = 1.0, 0.5, 2.0


class Row(NamedTuple):
    days: list[tuple[int, int]]
    """The first and last sample of each day's training set."""
    epochs: float
    first_epochs: int = 12
    network: str = "resnet"
    lr: float = 0.05
    decay: float = 0.003
    augments: bool = True
    batch_size: int = 125
    twist: str = ""


ROWS = {
    "augmented": Row(TEN, 2.2),
    "augmented_4": Row(TEN, 4),
    "plain": Row(TEN, 4, decay=0.01, augments=False),
    "twenty_nights": Row([(0, size) for size in range(10_000, 20_001, 500)], 2, 36),
    "pretrained": Row(
        [(0, size) for size in range(1500, 3001, 500)], 2, 8, "pretrained", 1e-3, 0.05, True, 64
    ),
    "text": Row([(0, size) for size in range(1000, 1751, 250)], 1, 4, "text", 1e-4, 0.01, False, 32),
    "weak_decay": Row(TEN, 4, lr=0.1, decay=5e-4, augments=False),
    "no_batch_norm": Row(TEN, 4, network="convnet", lr=0.003, decay=0.01, augments=False),
    "new_classes": Row([(0, 10_000), (0, 10_000)], 2, twist="classes"),
    "shifted": Row([(0, 10_000), (0, 12_000), (0, 14_000)], 2, twist="shifted"),
    "sliding_window": Row([(start, start + 10_000) for start in range(0, 10_001, 2000)], 2),
}


class Model(pl.LightningModule):
    def __init__(self, row, classes, rate=1.0):
        super().__init__()
        self.row, self.lr = row, row.lr * rate
        if row.network == "text":
            from transformers import AutoModelForSequenceClassification

            self.net = AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=4).train()
            return
        if row.network == "pretrained":
            import timm

            self.net = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=classes)
        elif row.network == "convnet":
            self.net = convnet(classes, hidden=[32, 64, 128], strides=[2, 2, 2], batch_norm=False)
        else:
            self.net = reference_resnet(classes, stride=4)
            for weight in (p for p in self.net.parameters() if p.ndim > 1):
                weight.data.mul_(0.3)  # part of the recipe that was tuned for training from scratch
        self.net.to(memory_format=torch.channels_last)

    def forward(self, x):
        if self.row.network == "text":
            return self.net(input_ids=x, attention_mask=x != 0).logits
        x = (augment(x, True, 2) if self.training and self.row.augments else x) / 127.5 - 1
        x = F.interpolate(x, 64, mode="bilinear") if self.row.network == "pretrained" else x
        return self.net(x.contiguous(memory_format=torch.channels_last))

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        options = {"lr": self.lr, "weight_decay": self.row.decay, "fused": True}
        if self.row.network == "resnet":
            optimizer = torch.optim.SGD(self.parameters(), momentum=0.9, nesterov=True, **options)
        else:
            optimizer = torch.optim.AdamW(self.parameters(), **options)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, self.lr, total_steps=steps, cycle_momentum=False
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Average(pl.Callback):
    """Of the last third of a fit's steps."""

    model = None

    def on_train_batch_end(self, trainer, module, *_):
        if 3 * trainer.global_step > 2 * trainer.estimated_stepping_batches and trainer.global_step % 2:
            self.model = self.model or AveragedModel(module.net)
            self.model.update_parameters(module.net)


def shifted(images):
    """As from another camera: pale, with its colour channels exchanged, and mounted sideways."""
    return images.roll(1, 1).transpose(2, 3) // 2 + 100


@cache
def read_images(folder, labels):
    """Images, true labels and one person's labels: 30,000 of the training set, and the test set."""
    with labels.open(encoding="utf-8", newline="") as file:
        given, parts = {row["path"]: int(row["random1"]) for row in csv.DictReader(file)}, []
    for split, count in (("train", 30_000), ("test", 10_000)):
        files = [
            (x, at)
            for at, kind in enumerate(sorted((folder / split).iterdir()))
            for x in sorted(kind.iterdir())
        ]
        files = [
            files[at] for at in torch.randperm(len(files), generator=torch.Generator().manual_seed(0))[:count]
        ]
        images = torch.tensor(np.stack([Image.open(x).convert("RGB") for x, _ in files])).permute(0, 3, 1, 2)
        noisy = [given.get(x.relative_to(folder).as_posix(), label) for x, label in files]
        parts.append((images.contiguous(), torch.tensor([label for _, label in files]), torch.tensor(noisy)))
    return parts


@cache
def read_texts(path):
    from transformers import AutoTokenizer

    with path.open(encoding="utf-8", newline="") as file:
        rows, tokenizer, parts = list(csv.DictReader(file)), AutoTokenizer.from_pretrained(MINILM), []
    for chosen in ([x for x in rows if x["split"] == split] for split in ("train", "test")):
        options = {"max_length": 40, "truncation": True, "padding": "max_length", "return_tensors": "pt"}
        labels = (torch.tensor([int(x[kind] or x["clean"]) for x in chosen]) for kind in ("clean", "noisy"))
        parts.append((tokenizer([x["text"] for x in chosen], **options).input_ids, *labels))
    return parts


def datasets(row, paths):
    """Each day's training set, the validation set and the test set."""
    is_text, is_pretrained = row.network == "text", row.network in ("text", "pretrained")
    (x, true, noisy), (test_x, test_y, _) = (
        read_texts(paths.news) if is_text else read_images(paths.cifar, paths.labels)
    )
    held = slice(5000, 6000) if is_text else slice(20_000, 21_500 if is_pretrained else 25_000)
    scored = slice(3000 if is_pretrained else None)
    if row.twist == "shifted":
        x, test_x = x.clone(), test_x.clone()
        for images, at in (
            (x, slice(10_000, 20_000)),
            (x, slice(20_000, None, 2)),
            (test_x, slice(0, None, 2)),
        ):
            images[at] = shifted(images[at])
    data = TensorDataset(x, noisy if is_pretrained else true)
    days = [Subset(data, range(*day)) for day in row.days]
    if row.twist == "classes":
        days[0] = Subset(data, (true[: row.days[0][1]] < 8).nonzero()[:, 0].tolist())
    return days, TensorDataset(x[held], true[held]), TensorDataset(test_x[scored], test_y[scored])


def fit(model, data, *callbacks, validation=None, path=None, **options):
    quiet = (
        "logger",
        "enable_checkpointing",
        "enable_progress_bar",
        "enable_model_summary",
        "num_sanity_val_steps",
    )
    options |= dict.fromkeys(quiet, False) | {"check_val_every_n_epoch": 10**6, "accelerator": "cpu"}
    trainer = pl.Trainer(callbacks=list(callbacks), **options)
    loader = DataLoader(data, model.row.batch_size, shuffle=True, drop_last=True)
    trainer.fit(model, loader, validation and DataLoader(Subset(validation, range(400)), 100), ckpt_path=path)
    return trainer


def first_training(row, days, seed, folder):
    key = row.network, row.lr, row.decay, row.first_epochs, len(days[0]), seed
    if not (path := folder / f"{'_'.join(map(str, key))}.ckpt").exists():
        torch.manual_seed(seed)
        model = Model(row, 8 if row.twist == "classes" else 10)
        trainer = fit(model, days[0], Retrain(epochs=row.epochs), max_epochs=row.first_epochs)
        trainer.save_checkpoint(draft := path.with_suffix(f".{multiprocessing.current_process().pid}"))
        draft.replace(path)
    return path


def train(row, method, seed, days, validation, folder):
    """The model of the last day, and any average of its weights."""
    first, average = method != "scratch" and first_training(row, days, seed, folder), Average()
    torch.manual_seed(seed if method == "scratch" else 100 + seed)
    if method == "scratch":
        fit(model := Model(row, 10), days[-1], average, max_epochs=row.first_epochs)
    elif method == "retrain":
        path, last = first, folder / f"night_{multiprocessing.current_process().pid}.ckpt"
        for day in days[1:]:
            options = {"validation": validation, "path": path, "max_epochs": row.first_epochs}
            fit(model := Model(row, 10), day, Retrain(epochs=row.epochs), **options).save_checkpoint(
                path := last
            )
    else:
        model = Model(row, 10, float(method))
        for name, values in torch.load(first)["state_dict"].items():
            model.state_dict()[name][tuple(map(slice, values.shape))] = (
                values  # new classes keep their first rows
            )
        for day in days[1:]:
            steps = round(row.epochs * (len(day) // row.batch_size))
            fit(model, day, *[average] * (day is days[-1]), max_steps=steps)
    return model, average.model


def run(name, method, seed, paths):
    """Validation and test accuracy."""
    row = ROWS[name]
    name = "augmented" if (name, method) == ("augmented_4", "scratch") else name
    if not (path := paths.folder / f"{name}_{method}_{seed}.json").exists():
        torch.set_num_threads(1)
        warnings.simplefilter("ignore")
        days, validation, test = datasets(row, paths)
        with contextlib.redirect_stdout(io.StringIO()):
            model, average = train(row, method, seed, days, validation, paths.folder)
        scores = [[_cifar.accuracy(model, data, bf16=False) for data in (validation, test)]]
        if average is not None:
            model.net = average.module
            update_bn(DataLoader(Subset(days[-1], range(1000)), row.batch_size), model)
            if (score := _cifar.accuracy(model, validation, bf16=False)) > scores[0][0]:
                scores.append([score, _cifar.accuracy(model, test, bf16=False)])
        path.write_text(json.dumps(scores[-1]))
    return json.loads(path.read_text())


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("cifar", "labels", "news"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--methods", nargs="+", default=["scratch", "warm", "tuned", "retrain"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--folder", type=Path, default=Path("nnlab_logs/nights"))
    paths = parser.parse_args()
    paths.folder.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(paths.jobs, multiprocessing.get_context("spawn")) as pool:

        def started(name, method, seeds=paths.seeds):
            return [pool.submit(run, name, str(method), seed, paths) for seed in range(seeds)]

        plain = [x for x in paths.methods if x != "tuned"]
        runs = {
            (name, x): started(name, RATES[0] if x == "warm" else x) for x in plain for name in paths.rows
        }
        if "tuned" in paths.methods:
            trials = {name: {rate: started(name, rate, 1)[0] for rate in RATES} for name in paths.rows}
            for name, tried in trials.items():
                runs[name, "tuned"] = started(name, max(tried, key=lambda rate: tried[rate].result()[0]))
        print(f"| Row | {' | '.join(paths.methods)} |")
        for name in paths.rows:
            cells = (_cifar.spread([x.result()[1] for x in runs[name, method]]) for method in paths.methods)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
