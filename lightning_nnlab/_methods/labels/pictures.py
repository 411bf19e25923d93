"""The most suspect samples as a captioned sheet, and the spread of the scores."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lightning_nnlab._lightning.data import datasets
from lightning_nnlab._methods.labels.issue_table import LabelIssues
from lightning_nnlab._report import charts
from lightning_nnlab._torch.batches import as_tensor, fields
from lightning_nnlab._torch.random_state import borrowed_rng
from lightning_nnlab._torch.snapshot import Snapshot

if TYPE_CHECKING:
    from PIL.Image import Image

_SHOWN, _COLUMNS = 24, 8
_SIDE, _GAP, _LINE = 96, 10, 16
_WHITEN = bytes(min(255, level + 8) for level in range(256))  # from the charts' palette to greys


def score_panels(table: LabelIssues) -> list[charts.Panel]:
    scores = table.score[~table.score.isnan()]
    if not len(scores):
        return []
    low, high = float(scores[-1]), max(float(scores[0]), float(scores[-1]) + 1)
    flagged = int(table.flagged.count_nonzero())
    parts = {"not flagged": scores[flagged:], "flagged": scores[:flagged]}
    counts = {name: part.histc(30, low, high).tolist() for name, part in parts.items() if len(part)}
    centres = [low + (high - low) * (at + 0.5) / 30 for at in range(30)]
    return [charts.Panel("Samples by score", "score (higher is more suspect)", centres, counts, log_y=True)]


def suspects(table: LabelIssues, data: dict[int, Any], holders: Sequence[Any]) -> "Image | None":
    """The top of the ranking, if the samples of `data`, the datasets by loader, hold pictures."""
    from PIL import Image

    count = min(_SHOWN, int(table.score.isfinite().count_nonzero()))
    homes = [next(iter(data))] * count if table.loader is None else table.loader[:count].tolist()
    pictures = []
    with Snapshot(*data.values(), data=True), borrowed_rng("suspects"):
        for home, index in zip(homes, table.index[:count].tolist(), strict=True):
            if (picture := _picture(data[home], index)) is None:
                return None
            pictures.append(picture)
    if not pictures:
        return None
    class_names = {home: _class_names([*datasets.nested(x), *holders]) for home, x in data.items()}
    width, height = _SIDE + _GAP, _SIDE + 3 * _LINE + _GAP
    size = min(count, _COLUMNS) * width + _GAP, math.ceil(count / _COLUMNS) * height + _GAP
    grey = all(picture.mode == "L" for picture in pictures)
    sheet = Image.new("L" if grey else "RGB", size, "white")
    for at, picture in enumerate(pictures):
        left, top = _GAP + at % _COLUMNS * width, _GAP + at // _COLUMNS * height
        scale = _SIDE / max(picture.size)
        shape = max(1, round(picture.width * scale)), max(1, round(picture.height * scale))
        sheet.paste(
            picture.resize(shape, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BOX),
            (left, top),
        )
        names = class_names[homes[at]]
        given, suggested = (_name(names, int(column[at])) for column in (table.given, table.suggested))
        number = f"#{int(table.index[at])}" + ("" if table.flagged[at] else " unflagged")
        for line, words in enumerate([number, f"given {given}", f"likely {suggested}"]):
            stamp = charts.lettering(words)
            stamp = Image.frombytes("L", stamp.size, stamp.tobytes().translate(_WHITEN))
            sheet.paste(
                stamp.crop((0, 0, min(stamp.width, width - 3), _LINE)), (left, top + _SIDE + line * _LINE)
            )
    return sheet


def _class_names(holders: Sequence[Any]) -> Sequence[Any]:
    found = (getattr(holder, name, None) for holder in holders for name in ("classes", "class_names"))
    return next((names for names in found if isinstance(names, (list, tuple))), ())


def _name(names: Sequence[Any], label: int) -> str:
    """The built-in font has only ASCII."""
    name = str(names[label]) if label < len(names) else ""
    return name[:20] if name and name.isascii() and name.isprintable() else str(label)


def _picture(dataset: Any, index: int) -> "Image | None":
    from PIL import Image

    try:
        sample = dataset[index]
    except (TypeError, NotImplementedError):  # it serves only whole batches
        return None
    for _, value in fields(sample):
        if isinstance(value, Image.Image):
            return value.convert("RGB")
        if (pixels := as_tensor(value)) is not None and (pixels := _pixels(pixels)) is not None:
            return Image.fromarray(pixels.numpy())
    return None


def _pixels(x: Tensor) -> Tensor | None:
    """`(height, width)` or `(height, width, 3)` bytes. Whatever normalisation was applied is stretched away."""
    if x.ndim == 3 and x.shape[0] in (1, 3):
        x = x.permute(1, 2, 0)
    if x.ndim == 3 and x.shape[2] == 1:
        x = x[:, :, 0]
    if not (x.ndim == 2 or (x.ndim == 3 and x.shape[2] == 3)) or min(x.shape[:2]) < 4:
        return None
    x = x.detach().cpu()
    if x.dtype != torch.uint8:
        x = x.float().nan_to_num(0, 0, 0)
        x = (x - x.min()) * (255 / max(float(x.max() - x.min()), 1e-12))
    return x.byte().contiguous()
