"""Finding wrong labels: MemorizationMonitor against aum and cleanlab.

    python -m benchmarks.wrong_labels cifar10n FOLDER LABELS.csv --labels random1 --seeds 0 1 2
    python -m benchmarks.wrong_labels fashion FOLDER --noise 0.2 --epochs 60 --seeds 0 1 2
    python -m benchmarks.wrong_labels memory

The peers are `pip install aum==1.0.2 cleanlab==2.9.0`. aum sees the same run as the monitor. cleanlab gets what its
documentation asks for, out-of-fold probabilities, from runs that stop before they memorise.
"""

import argparse
import csv
import gzip
import logging
import statistics
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import average_precision_score, roc_auc_score
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler

from lightning_nnlab import MemorizationMonitor
from lightning_nnlab._methods.labels.tracker import SampleTracker
from lightning_nnlab.functional import corrupt_labels
from lightning_nnlab.models.networks import mlp, reference_resnet


class Images(Dataset):
    """Tensors served a batch at a time, with flips and 2-pixel shifts. The index is there for aum."""

    def __init__(self, images, labels, augment):
        self.images, self.labels, self.augment = images, labels, augment

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        images = self.images[index]
        if self.augment and images.ndim == 4:
            images = torch.where(torch.rand(len(images), 1, 1, 1) < 0.5, images.flip(3), images)
            windows = F.pad(images, (2,) * 4, mode="reflect").unfold(2, 32, 1).unfold(3, 32, 1)
            down, right = torch.randint(5, (2, len(images)))
            images = windows[torch.arange(len(images)), :, down, right]
        return {"image": images, "label": self.labels[index], "index": torch.as_tensor(index)}


class Classifier(pl.LightningModule):
    """The reference ResNet with one-cycle SGD for colour images, and an MLP with Adam for grey ones."""

    def __init__(self, colour, aum):
        super().__init__()
        self.colour, self.aum = colour, aum
        self.net = reference_resnet().to(memory_format=torch.channels_last) if colour else mlp(784)

    def forward(self, images):
        return self.net(images.contiguous(memory_format=torch.channels_last))

    def training_step(self, batch):
        logits = self(batch["image"])
        if self.aum is not None:
            self.aum.update(logits.detach().float(), batch["label"], batch["index"].tolist())
        return F.cross_entropy(logits, batch["label"])

    def configure_optimizers(self):
        if not self.colour:
            return torch.optim.Adam(self.parameters(), 1e-3)
        optimizer = torch.optim.SGD(self.parameters(), 0.2, momentum=0.9, nesterov=True, weight_decay=5e-4)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 0.2, total_steps=steps, cycle_momentum=False
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def fit(images, labels, epochs, seed, folder, callbacks=(), aum=None):
    torch.manual_seed(seed)
    colour = images.shape[1] == 3
    data, model = Images(images, labels, colour), Classifier(colour, aum)
    pl.Trainer(
        accelerator="cpu",
        precision="bf16-mixed" if colour else "32-true",
        max_epochs=epochs,
        callbacks=list(callbacks),
        default_root_dir=folder,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(model, DataLoader(data, None, sampler=BatchSampler(RandomSampler(data), 128, False)))
    return model


def one_run(images, labels, epochs, seed):
    """Scores and flags from one training. aum has no threshold of its own, so it is cut at a margin of 0."""
    from aum import AUMCalculator

    with tempfile.TemporaryDirectory() as folder:
        monitor, aum = MemorizationMonitor(), AUMCalculator(folder)
        fit(images, labels, epochs, seed, folder, [monitor], aum)
    issues = monitor.label_issues()
    order = issues.index.argsort()
    margins = torch.tensor([aum.sums[index] / aum.counts[index] for index in range(len(labels))])
    return {
        "MemorizationMonitor": (issues.score[order], issues.flagged[order]),
        "aum": (-margins, margins < 0),
    }


def out_of_fold(images, labels, epochs, seed, folds):
    from cleanlab.filter import find_label_issues
    from cleanlab.rank import get_label_quality_scores
    from sklearn.model_selection import StratifiedKFold

    probabilities = torch.empty(len(labels), 10)
    for train, held in StratifiedKFold(folds, shuffle=True, random_state=seed).split(labels, labels):
        with tempfile.TemporaryDirectory() as folder:
            model = fit(images[train], labels[train], epochs, seed, folder).eval()
        with torch.no_grad():
            probabilities[held] = torch.cat([model(x).softmax(1) for x in images[held].split(500)])
    given = labels.numpy(), probabilities.double().numpy()
    flags = torch.tensor(find_label_issues(*given, n_jobs=1))
    return {f"cleanlab, {folds} folds": (-torch.tensor(get_label_quality_scores(*given)), flags)}


def figures(score, flagged, wrong):
    found = {"Flagged": float(flagged.float().mean())}
    if wrong.any():
        hits = int((flagged & wrong).sum())
        found |= {
            "AUROC": roc_auc_score(wrong, score),
            "Average precision": average_precision_score(wrong, score),
            "Precision": hits / max(1, int(flagged.sum())),
            "Recall": hits / int(wrong.sum()),
            "F1": 2 * hits / int(flagged.sum() + wrong.sum()),
        }
    return found


def compare(images, true, labels_for, args):
    results = defaultdict(list)
    images = (images - images.mean((0, 2, 3), keepdim=True)) / images.std((0, 2, 3), keepdim=True)
    for at, seed in enumerate(args.seeds):
        labels = labels_for(seed)
        found = one_run(images, labels, args.epochs, seed)
        if args.cleanlab_seeds is None or at < args.cleanlab_seeds:
            found |= out_of_fold(images, labels, args.cleanlab_epochs, seed, args.folds)
        for name, (score, flagged) in found.items():
            results[name].append(figures(score, flagged, labels != true))
    columns = list(results["aum"][0])
    print(
        f"\n{(labels != true).float().mean():.1%} of {len(true):,} labels are wrong. Mean ± standard deviation:\n"
    )
    print(f"| | Seeds | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 2)}")
    for name, runs in results.items():
        values = ([run[column] for run in runs] for column in columns)
        cells = (
            f"{statistics.mean(x):.3f}" + (f" ± {statistics.stdev(x):.3f}" if x[1:] else "") for x in values
        )
        print(f"| {name} | {len(runs)} | {' | '.join(cells)} |")


def cifar10n(args):
    with args.table.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))[: args.rows]
    pixels = np.stack([Image.open(args.folder / row["path"]).convert("RGB") for row in rows])
    true, given = (torch.tensor([int(row[name]) for row in rows]) for name in ("clean", args.labels))
    compare(torch.tensor(pixels).permute(0, 3, 1, 2).float(), true, lambda seed: given, args)


def fashion(args):
    def read(name, header):
        return torch.tensor(
            np.frombuffer(gzip.decompress((args.folder / name).read_bytes()), np.uint8)[header:]
        )

    images = read("train-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28)[: args.rows].float()
    true = read("train-labels-idx1-ubyte.gz", 8)[: args.rows].long()
    compare(images, true, lambda seed: corrupt_labels(true, args.noise, kind=args.kind, seed=seed), args)


def memory(args):
    """The rise in the process's peak resident memory over two epochs, a checkpoint's state and the scores."""
    import resource

    logits, labels = torch.randn(1000, 1000), torch.randint(1000, (1000,))
    logits[torch.arange(1000), labels.roll(1).where(torch.arange(1000) < 100, labels)] += 10

    def run(count):
        tracker = SampleTracker(count)
        for _ in range(2):
            for start in range(0, count, 1000):
                ids = torch.arange(start, start + 1000) * 7919 % count
                tracker.update(ids, logits[ids % 1000], labels[ids % 1000])
            tracker.state_dict()
            tracker.end_epoch()
        tracker.scores()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6

    before = run(2000)  # loads the libraries' code
    print(f"{args.samples:,} samples of 1,000 classes: {run(args.samples) - before:.0f} MB")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    parsers = {x: commands.add_parser(x.__name__) for x in (cifar10n, fashion, memory)}
    for command, sub in parsers.items():
        sub.set_defaults(command=command)
    for command, rows, short in ((cifar10n, 20_000, 12), (fashion, 10_000, 8)):
        add = parsers[command].add_argument
        add("folder", type=Path)
        add("--rows", type=int, default=rows)
        add("--epochs", type=int, default=12)
        add("--seeds", type=int, nargs="+", default=[0])
        add("--folds", type=int, default=5)
        add("--cleanlab-epochs", type=int, default=short)
        add("--cleanlab-seeds", type=int, help="run cleanlab on only so many of the seeds")
    parsers[cifar10n].add_argument(
        "table", type=Path, help="columns path, clean, aggregate, random1 and worst"
    )
    parsers[cifar10n].add_argument("--labels", default="random1")
    parsers[fashion].add_argument("--noise", type=float, default=0.2)
    parsers[fashion].add_argument("--kind", default="symmetric")
    parsers[memory].add_argument("--samples", type=int, default=1_000_000)
    args = parser.parse_args()
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    args.command(args)


if __name__ == "__main__":
    main()
