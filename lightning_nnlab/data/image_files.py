"""Finding image files, and decoding them as a viewer would show them."""

import os
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from lightning_nnlab.data.images import Images

# Formats that Pillow needs a plug-in for are listed too: such a file is named as unreadable, not dropped.
EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".tga", ".heic", ".heif", ".jxl"),
)
_OVERSHOOT = 4  # floats up to this were meant to end at 1, and would be black on a scale of 255


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not _is_hidden(path.name))


def find_images(folder: Path, _above: frozenset[Path] = frozenset()) -> list[str]:
    """The images at any depth under `folder`, as sorted relative paths with forward slashes."""
    real = folder.resolve()
    if real in _above:  # A link that leads back up.
        return []
    found: list[str] = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if _is_hidden(entry.name):
                continue
            if entry.is_dir():
                found += [f"{entry.name}/{name}" for name in find_images(Path(entry), _above | {real})]
            elif entry.name.lower().endswith(EXTENSIONS):
                found.append(entry.name)
    return sorted(found)


def read_image(path: str, size: int, channels: int) -> np.ndarray:
    """The upright central square of an image, as (channels, size, size) uint8. Transparency turns white."""
    try:
        with Image.open(path) as opened:
            opened.draft(None, (2 * size, 2 * size))  # A large JPEG decodes at down to 1/8 scale.
            ImageOps.exif_transpose(opened, in_place=True)
            image = _to_eight_bits(opened)
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            image = image.convert("RGB" if channels == 3 else "L")
    except Exception as error:  # Pillow's decoders raise many unrelated types.
        raise OSError(f"Cannot read the image {path}: {error}. Repair or remove it.") from error
    if image.size != (size, size):
        image = ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(size, size, channels).transpose(2, 0, 1)


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Rescale 16-bit, 32-bit and floating-point grey, which Pillow's own conversion clips to white or black.

    Such a file does not say which value is white, so it is 1 or 255 for floats, and 255 or 65,535 for integers:
    the first that holds them all.
    """
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image, dtype=np.float32)
    low, high, is_float = values.min(), values.max(), image.mode == "F"
    white = 1 if is_float and high <= _OVERSHOOT else 255 if is_float or high <= 255 else 65535
    if not (low >= 0 and high <= white):
        raise ValueError(f"its values run from {low:g} to {high:g}, outside 0 to {white}")
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))


class FileImages(Images):
    """Image files, decoded once and kept at their training size for as long as `cache_bytes` lasts.

    `samples` lists (path, class index) and `classes` the names, as in torchvision's `ImageFolder`.
    """

    @torch.inference_mode(
        False
    )  # `validate` may be the first to open the folder, and `fit` then adds to the cache
    def __init__(
        self,
        samples: list[tuple[str, int]],
        classes: list[str],
        shape: tuple[int, int, int],
        cache_bytes: int,
    ) -> None:
        self.samples = samples
        self.classes = classes
        self.targets = torch.tensor([label for _, label in samples], dtype=torch.int64)
        self._shape = shape
        capacity = min(len(samples), cache_bytes // int(np.prod(shape)))
        self._cache = torch.empty((capacity, *shape), dtype=torch.uint8)  # Costs memory only once written.
        self._slots = torch.full((len(samples),), -1)

    def hold(self, indices: Sequence[int]) -> None:
        rows = torch.as_tensor(indices, dtype=torch.int64)
        rows = rows[self._slots[rows] < 0]
        used = int((self._slots >= 0).sum())
        room = len(self._cache) - used
        if len(rows) > room and len(self._cache):
            warnings.warn(
                f"{len(rows) - room} images do not fit in cache_mb and will be decoded again in every epoch. "
                "Raise cache_mb, or set num_workers.",
                stacklevel=2,
            )
        rows = rows[:room]
        self._decode(rows.tolist(), self._cache[used:], threads=min(torch.get_num_threads(), 8))
        self._slots[rows] = torch.arange(used, used + len(rows))

    def pixels(self, indices: Tensor) -> Tensor:
        slots = self._slots[indices]
        held = slots >= 0
        if held.all():
            return self._cache.index_select(0, slots)
        images = torch.empty((len(indices), *self._shape), dtype=torch.uint8)
        decoded = torch.empty_like(images[~held])
        self._decode(indices[~held].tolist(), decoded, threads=1)
        images[held], images[~held] = self._cache[slots[held]], decoded
        return images

    def _decode(self, rows: list[int], into: Tensor, threads: int) -> None:
        """Decode `rows` into the start of `into`, with one full-size image in memory per thread."""
        channels, size, _ = self._shape
        target = into.numpy()

        def decode(positions: range) -> None:
            for position in positions:
                target[position] = read_image(self.samples[rows[position]][0], size, channels)

        every = range(len(rows))
        if threads == 1:
            decode(every)
            return
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(decode, [every[start : start + 16] for start in every[::16]]))
