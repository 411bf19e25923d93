"""Accuracy of a pretrained model after two nights of new data, with `ShrinkAndPerturb`'s defaults and without.

    python -m benchmarks.pretrained_defaults resnet CIFAR10_FOLDER
    python -m benchmarks.pretrained_defaults text AG_NEWS_CSV

It needs timm and transformers. The CSV has the columns split, clean and text. Each seed fine-tunes once, and every
method goes on from those weights with the same schedule and order of batches. Nothing is tuned.
"""

import argparse
import copy
import csv
import warnings
from functools import partial
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch.utils.data import Subset, TensorDataset

from benchmarks import _cifar
from lightning_nnlab import ShrinkAndPerturb

FIRST_EPOCHS, NIGHTLY_EPOCHS, HELD_OUT = 4, 2, 2000
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
METHODS = {
    "warm start": None,
    "ShrinkAndPerturb()": ShrinkAndPerturb,
    'ShrinkAndPerturb(when="fit_start")': partial(ShrinkAndPerturb, when="fit_start"),
    "ShrinkAndPerturb(0.6)": partial(ShrinkAndPerturb, 0.6),
    "ShrinkAndPerturb(0.3)": partial(ShrinkAndPerturb, 0.3),
}


class FineTuned(pl.LightningModule):
    def __init__(self, row):
        super().__init__()
        self.row = row
        if row == "resnet":
            import timm

            net = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
            self.net = net.to(memory_format=torch.channels_last)
        else:
            from transformers import AutoModelForSequenceClassification

            self.net = AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=4).train()

    def forward(self, x):
        if self.row == "resnet":
            x = F.interpolate(x, 64, mode="bilinear")
            return self.net(x.contiguous(memory_format=torch.channels_last))
        return self.net(input_ids=x, attention_mask=x != 0).logits

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        peak, decay = (1e-3, 0.05) if self.row == "resnet" else (1e-4, 0.01)
        optimizer = torch.optim.AdamW(self.parameters(), peak, weight_decay=decay, fused=True)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, peak, total_steps=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def read(row, path):
    """The training set, the held-out set, the size of the first on each day, and the batch size."""
    if row == "resnet":
        train, held_out = _cifar.read(path / "train", 2500), _cifar.read(path / "test", HELD_OUT)
        return train, held_out, (1500, 2000, 2500), 64
    from transformers import AutoTokenizer

    tokenizer, parts = AutoTokenizer.from_pretrained(MINILM), []
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    for split, count in (("train", 1500), ("test", HELD_OUT)):
        chosen = [x for x in rows if x["split"] == split][:count]
        texts = [x["text"] for x in chosen]
        tokens = tokenizer(texts, max_length=40, truncation=True, padding="max_length", return_tensors="pt")
        parts.append(TensorDataset(tokens.input_ids, torch.tensor([int(x["clean"]) for x in chosen])))
    return *parts, (1000, 1250, 1500), 32


def scores(row, data, seed):
    """Yields each method and its accuracy."""
    train, held_out, sizes, batch_size = data

    def fit(model, day, epochs, *callbacks):
        torch.manual_seed(100 * seed + day)
        loader = _cifar.loader(Subset(train, range(sizes[day])), batch_size)
        return _cifar.fit(model, loader, *callbacks, max_epochs=epochs, logger=False)

    torch.manual_seed(seed)
    model = FineTuned(row)
    pretrained = copy.deepcopy(model)
    # These see the first fit, in which they do nothing. The one with "fit_start" meets only its weights.
    callbacks = {name: make() for name, make in METHODS.items() if make and "fit_start" not in name}
    fit(model, 0, FIRST_EPOCHS, *callbacks.values())
    first = copy.deepcopy(model.state_dict())
    for name, make in METHODS.items():
        model.load_state_dict(first)
        for day in (1, 2):
            fit(model, day, NIGHTLY_EPOCHS, *([callbacks.get(name) or make()] if make else []))
        yield name, _cifar.accuracy(model, held_out)
    yield (
        f"fine-tuned again, {FIRST_EPOCHS} epochs",
        _cifar.accuracy(fit(pretrained, 2, FIRST_EPOCHS), held_out),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", choices=["resnet", "text"])
    parser.add_argument("path", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    data, found = read(arguments.row, arguments.path), {}
    for seed in range(arguments.seeds):
        for name, accuracy in scores(arguments.row, data, seed):
            found.setdefault(name, []).append(accuracy)
            print(f"seed {seed}, {name}: {accuracy:.2f}", flush=True)
    for name, values in found.items():
        worst = min(x - warm for x, warm in zip(values, found["warm start"], strict=True))
        print(f"| {name} | {_cifar.spread(values)} | {worst:+.1f} at worst |")


if __name__ == "__main__":
    main()
