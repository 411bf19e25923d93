"""A user's own images, one subfolder per class."""

import json
import os
import unicodedata
import warnings
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lightning_nnlab._torch.checks import check_int
from lightning_nnlab._torch.hashing import hash_file
from lightning_nnlab.data.image_data import ImageData, Part, lot
from lightning_nnlab.data.image_files import FileImages, find_images, subfolders

_SPLIT_FOLDERS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}


class _File(NamedTuple):
    path: str
    modified: int


def _composed(name: str) -> str:
    """One spelling for a name, whether the file system stores "é" as one code point or two."""
    return unicodedata.normalize("NFC", name)


class ImageFolderData(ImageData):
    """Images in `root/CLASS/`, or in `root/train/CLASS/` with optional `root/val/` and `root/test/`.

    Without `val/`, a file's contents decide whether it is held out for validation. It stays on its side when
    other images come and go, and when it is renamed, copied or moved. The folder is read again at each `fit`.
    The other arguments are `ImageData`'s.

    Args:
        root: The folder.
        image_size: Images are scaled and centre-cropped to a square of this side.
        channels: 3 for colour, 1 for grey.
        cache_mb: Memory for decoded images, per split folder and process. The rest are decoded at each use.
    """

    def __init__(
        self, root: str, image_size: int = 224, channels: int = 3, cache_mb: int = 4096, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        if check_int("channels", channels) not in (1, 3):
            raise ValueError(f"channels must be 1 or 3, got {channels}")
        self.image_shape = (channels, check_int("image_size", image_size, 1), image_size)
        self.cache_mb = check_int("cache_mb", cache_mb)
        if not root:
            raise ValueError(f"root must name the image folder, got {root!r}")
        self.root = Path(root).expanduser()
        if not self.root.is_dir():
            raise FileNotFoundError(f"The image folder {self.root} does not exist")
        self._folders = self._find_splits()
        self.has_test_set = "test" in self._folders and bool(subfolders(self._folders["test"]))
        self.classes = sorted(_composed(folder.name) for folder in subfolders(self._folders["train"]))
        if len(self.classes) < 2:
            raise ValueError(
                f"{self._folders['train']} needs at least two class subfolders, and has {self.classes}"
            )
        # Every training file ever seen, as "class/name". Its place here is its index in the dataset: new files
        # are appended, and a deleted one keeps its place.
        self._known: list[str] = []
        self._lots: list[float] = []
        """For each of those, the draw that is compared with `val_fraction`."""
        self._contents: list[int] = []
        self._hashes: dict[_File, int] = {}
        self._packed: bytes | None = None
        self._scans: dict[str, dict[str, _File]] = {}
        self._datasets: dict[str, FileImages] = {}

    def setup(self, stage: str) -> None:
        super().setup(stage)
        for split in list(self._scans):
            if self._scan(split) != self._scans[split]:
                self._forget()
                break

    def load(self, split: str) -> Part:
        if split == "test" and not self.has_test_set:
            raise FileNotFoundError(
                f"{self.root} has no test images: they belong in test/CLASS/, beside train/"
            )
        source = split if split in self._folders else "train"
        if source not in self._datasets:
            self._open(source)
        images = self._datasets[source]
        if source != "train":
            return Part(images, list(range(len(images))))
        rows = [row for row, name in enumerate(self._known) if name in self._scans["train"]]
        if "val" not in self._folders:
            rows = [row for row in rows if (self._lots[row] < self.val_fraction) == (split == "val")]
        if split == "train" and rows:
            for label in sorted(set(range(self.num_classes)) - set(images.targets[rows].tolist())):
                warnings.warn(
                    f"Every image of class {self.classes[label]!r} is held out for validation, so the class "
                    "cannot be learnt. Add images, or lower val_fraction.",
                    stacklevel=2,
                )
        return Part(images, self.in_arrival_order(rows, self._known))

    def state_dict(self) -> dict[str, Any]:
        if self._packed is None:
            self._packed = zlib.compress(json.dumps(self._known).encode())
        sides = {
            "lots": torch.tensor(self._lots, dtype=torch.float64),
            "contents": torch.tensor(self._contents),
        }
        return {**super().state_dict(), "files": self._packed, **sides}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        known = json.loads(zlib.decompress(state_dict["files"]))
        if "lots" in state_dict:
            lots, contents = state_dict["lots"].tolist(), state_dict["contents"].tolist()
        else:  # format 1 drew from the name, and the model has trained on that side
            lots, contents = [lot("split", name.partition("/")[2]) for name in known], [0] * len(known)
        if known != self._known[: len(known)] or lots != self._lots[: len(lots)]:
            self._known, self._lots, self._contents = known, lots, contents
            self._forget()

    def _draw_lots(self, files: dict[str, _File]) -> None:
        """A file goes where its contents have been before, or else where the file that it replaces was."""
        self._hashes = {file: self._hashes.get(file) or hash_file(file.path) for file in files.values()}
        now = [self._hashes[files[name]] if name in files else 0 for name in self._known]
        before: dict[int, float] = {}
        moved = {}  # gone under a name from format 1, which kept no contents
        for name, old, new, drawn in zip(self._known, self._contents, now, self._lots, strict=False):
            before[old or new] = max(
                drawn, before.get(old or new, 0.0)
            )  # of two copies, training has seen one
            if not old and not new:
                moved[name.partition("/")[2]] = drawn
        for row, (name, content) in enumerate(zip(self._known, now, strict=True)):
            if row == len(self._lots):
                self._lots.append(moved.get(name.partition("/")[2], lot("split", content)))
                self._contents.append(content)
            if content:
                self._lots[row], self._contents[row] = before.setdefault(content, self._lots[row]), content

    def _find_splits(self) -> dict[str, Path]:
        present = {folder.name.lower(): folder for folder in subfolders(self.root)}
        found = {split: present[x] for split, names in _SPLIT_FOLDERS.items() for x in names if x in present}
        # "train" can also be a class, next to "bus" and "car". A split holds class folders, not images.
        if "train" in found and subfolders(found["train"]):
            beside = [folder for folder in present.values() if folder not in found.values()]
            if len(found) == 1 and (rival := next(filter(find_images, beside), None)):
                raise ValueError(
                    f"{found['train']} could be a split, or a class like {rival.name!r}. If it is the split, "
                    "give it as root. If it is a class, rename it."
                )
            return found
        for folder in found.values():
            if subfolders(folder):
                raise ValueError(
                    f"{folder} looks like a split, so the training classes belong in {self.root}/train"
                )
        if len(found) > 1 and "train" in found:
            raise ValueError(f"{found['train']} needs one subfolder per class, and has none")
        return {"train": self.root}

    def _scan(self, split: str) -> dict[str, _File]:
        """The files of a split folder, by "class/name"."""
        files = {}
        for folder in subfolders(self._folders[split]):
            label = _composed(folder.name)
            if label not in self.classes:
                raise ValueError(
                    f"{folder} is not one of the {self.num_classes} classes that training began with"
                )
            names = find_images(folder)
            if not names and split == "train":
                raise ValueError(f"The class folder {folder} has no images. Add some, or remove it.")
            for name in names:
                key = f"{label}/{_composed(name)}"
                path = f"{folder}/{name}"
                files[key if key not in files else f"{key} (2)"] = _File(path, os.lstat(path).st_mtime_ns)
        if not files:
            raise ValueError(f"{self._folders[split]} has no images in class subfolders")
        return files

    def _open(self, split: str) -> None:
        files = self._scans[split] = self._scan(split)
        names = list(files)
        if split == "train":
            names = self._known = list(dict.fromkeys(self._known + names))
            self._packed = None
            if "val" not in self._folders:
                self._draw_lots(files)
        labels = {label: index for index, label in enumerate(self.classes)}
        folder = self._folders[split]
        samples = [
            (files[name].path if name in files else f"{folder}/{name}", labels.get(name.partition("/")[0], 0))
            for name in names
        ]
        self._datasets[split] = FileImages(samples, self.classes, self.image_shape, self.cache_mb * 2**20)

    def _forget(self) -> None:
        self._parts, self._scans, self._datasets, self._packed = {}, {}, {}, None
