"""torchvision's own readers run on tiny files in each dataset's format."""

import pickle
import struct

import numpy as np
import pytest
import scipy.io
import torch
from sklearn.datasets import load_digits
from torchvision import datasets
from torchvision.transforms.functional import to_tensor

from lightning_nnlab.data import DigitsData, TorchvisionData

RANDOM = np.random.default_rng(0)


def write_idx(root, source):
    raw = root / source.__name__ / "raw"
    raw.mkdir(parents=True)
    for half in ("train", "t10k"):
        (raw / f"{half}-images-idx3-ubyte").write_bytes(
            struct.pack(">4i", 2051, 40, 28, 28) + RANDOM.bytes(40 * 784)
        )
        (raw / f"{half}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 40) + bytes(range(10)) * 4)


def write_cifar(root, source):
    folder = root / source.base_folder
    folder.mkdir()
    (folder / source.meta["filename"]).write_bytes(pickle.dumps({source.meta["key"]: []}))
    for name, _ in source.train_list + source.test_list:
        batch = {"data": RANDOM.integers(256, size=(20, 3072), dtype=np.uint8), "labels": [*range(10)] * 2}
        (folder / name).write_bytes(pickle.dumps(batch))


def write_svhn(root, source):
    for half in ("train", "test"):
        pixels = RANDOM.integers(256, size=(32, 32, 3, 40), dtype=np.uint8)
        scipy.io.savemat(root / f"{half}_32x32.mat", {"X": pixels, "y": np.arange(40)[:, None] % 10 + 1})


@pytest.mark.parametrize(
    ("name", "source", "write", "classes"),
    [
        ("mnist", datasets.MNIST, write_idx, 10),
        ("fashion_mnist", datasets.FashionMNIST, write_idx, 10),
        ("cifar10", datasets.CIFAR10, write_cifar, 10),
        ("cifar100", datasets.CIFAR100, write_cifar, 100),
        ("svhn", datasets.SVHN, write_svhn, 10),
    ],
)
def test_samples_equal_torchvisions(name, source, write, classes, tmp_path, monkeypatch):
    for module in (datasets.cifar, datasets.svhn):
        monkeypatch.setattr(module, "check_integrity", lambda *_: True)
    write(tmp_path, source)
    data = TorchvisionData(name, str(tmp_path), download=False, val_fraction=0.3)
    assert data.num_classes == classes
    for split in ("train", "val", "test"):
        train = split != "test"
        half = {"split": "train" if train else "test"} if name == "svhn" else {"train": train}
        oracle = source(tmp_path, transform=to_tensor, **half)
        images, rows = data.load(split)
        assert rows
        for row in rows:
            assert images[row][0].shape == data.image_shape
            assert torch.equal(images[row][0], oracle[row][0])
            assert images[row][1] == oracle[row][1]
    assert not set(data.load("train").rows) & set(data.load("val").rows)


def test_a_missing_dataset_is_named(tmp_path):
    with pytest.raises(OSError, match="Could not load mnist into"):
        TorchvisionData("mnist", str(tmp_path), download=False).train_dataloader()


def test_digits_equal_scikit_learns():
    digits, images = load_digits(), DigitsData().load("train").images
    assert np.allclose(images.images[:, 0].numpy() / 255, digits.images / 16, atol=0.51 / 255)
    assert images.targets.tolist() == digits.target.tolist()
