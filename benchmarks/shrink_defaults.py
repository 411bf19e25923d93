"""Validation accuracy after an arrival, for a grid of `shrink` and `perturb`, on three kinds of network.

    python -m benchmarks.shrink_defaults CIFAR10_FOLDER

Each seed trains on half of the images once. Every setting then resumes that checkpoint on all of them.
"""

import argparse
import logging
import statistics
import tempfile
import warnings
from pathlib import Path

import pytorch_lightning as pl
from torchvision.models import VisionTransformer

from lightning_nnlab import ShrinkAndPerturb
from lightning_nnlab.data import ImageFolderData
from lightning_nnlab.models import ImageClassifier

SIZES, EPOCHS = [2000, 4000], 12
SETTINGS = [
    (1, 0),
    (0, 1),
    (0.6, 0.01),
    (0.5, 0.01),
    (0.4, 0.1),
    (0.3, 0.01),
    (0.3, 0.1),
    (0.1, 0.01),
    (0.1, 0.1),
]


def build(network: str) -> ImageClassifier:
    own = network != "transformer"
    model = ImageClassifier(
        network if own else "logistic", 10, (3, 32, 32), lr=2e-3, schedule="one_cycle", channels_last=True
    )
    if not own:
        model.network = VisionTransformer(32, 8, 3, 4, hidden_dim=64, mlp_dim=128, num_classes=10)
    return model


def fit(
    network: str, data: ImageFolderData, setting: tuple[float, float], seed: int, **options
) -> pl.Trainer:
    pl.seed_everything(seed, verbose=False)
    trainer = pl.Trainer(
        callbacks=[ShrinkAndPerturb(*setting, seed=seed)],
        max_epochs=EPOCHS * (2 if options else 1),
        check_val_every_n_epoch=EPOCHS,
        precision="bf16-mixed",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(build(network), data, **options)
    return trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--networks", nargs="+", default=["mlp", "transformer", "reference_resnet"])
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    data = ImageFolderData(arguments.folder, 32, rounds=SIZES, epochs_per_round=EPOCHS, val_fraction=0.08)
    print("| shrink, perturb |", " | ".join(f"{a}, {b}" for a, b in SETTINGS), "|")
    for network in arguments.networks:
        scores: dict[tuple[float, float], list[float]] = {setting: [] for setting in SETTINGS}
        for seed in range(arguments.seeds):
            data.reseed(seed)
            with tempfile.TemporaryDirectory() as folder:
                fit(network, data, (1, 0), seed).save_checkpoint(path := Path(folder) / "first.ckpt")
                for setting in SETTINGS:
                    trainer = fit(network, data, setting, seed, ckpt_path=path)
                    scores[setting].append(100 * float(trainer.callback_metrics["val/accuracy"]))
        cells = [f"{statistics.fmean(x):.1f} ± {statistics.stdev(x):.1f}" for x in scores.values()]
        print(f"| {network} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
