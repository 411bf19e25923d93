"""ImageFolderData against torchvision's ImageFolder with per-image transforms, after the first epoch.

    python -m benchmarks.image_folder FOLDER [--image-size 32] [--samples 2560] [--network reference_resnet]

FOLDER has one subfolder per class. Both sides read the same files, and flip and shift them alike.
"""

import argparse
import logging
import statistics
import time
import warnings
from functools import partial

import pytorch_lightning as pl
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from benchmarks._timing import interleave, ratio
from lightning_nnlab.data import ImageFolderData
from lightning_nnlab.experiments.runner import quiet_warnings
from lightning_nnlab.models import ImageClassifier

OURS = "ImageFolderData"


def read(loader):
    for _ in loader:
        pass


def train(model, loader):
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    pl.Trainer(max_epochs=1, precision="bf16-mixed", devices=1, limit_val_batches=0, **quiet).fit(
        model, loader
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--image-size", type=int, default=32)
    parser.add_argument("--samples", type=int, default=2560)
    parser.add_argument("--network", default="reference_resnet")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    logging.disable(logging.INFO)

    size = args.image_size
    start = time.perf_counter()
    data = ImageFolderData(args.folder, size, train_size=args.samples, flip=True, shift=2)
    loaders = {OURS: data.train_dataloader()}
    print(
        f"Listing the folder and decoding {args.samples} images once: {time.perf_counter() - start:.2f} s\n"
    )

    steps = [transforms.Resize(size), transforms.CenterCrop(size)]
    ours = loaders[OURS].dataset
    folder = ImageFolder(args.folder)
    folder.samples = [ours.dataset.samples[row] for row in ours.indices]
    if all(image.size == (size, size) for image, _ in folder):
        steps = []  # Nobody resizes images that already have the right size.
    folder.transform = transforms.Compose(
        [*steps, transforms.RandomCrop(size, 2), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    )
    for workers in (0, 2):
        loaders[f"ImageFolder, {workers} workers"] = DataLoader(
            folder, data.batch_size, shuffle=True, num_workers=workers, persistent_workers=workers > 0
        )

    model = ImageClassifier(args.network, data.num_classes, data.image_shape, channels_last=True)
    print(f"| Job | Loader | Samples per second | Time ÷ {OURS}'s (quartiles) |\n|---|---|---|---|")
    for job, work in {"Loading alone": read, f"Training {args.network}": partial(train, model)}.items():
        seconds = interleave({name: partial(work, loader) for name, loader in loaders.items()}, args.rounds)
        for name, times in seconds.items():
            speed = args.samples / statistics.median(times)
            print(f"| {job} | {name} | {speed:,.0f} | {ratio(times, seconds[OURS])} |")


if __name__ == "__main__":
    with quiet_warnings():
        warnings.filterwarnings("ignore", "You defined a `validation_step`")
        main()
