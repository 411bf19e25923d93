"""The most suspect samples as a captioned sheet, and the spread of the scores."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import ImageDraw
from PIL.Image import Image, fromarray
from torch import Tensor

from lightning_nnlab._methods.labels.issue_table import LabelIssues
from lightning_nnlab._report import charts
from lightning_nnlab._torch.batches import as_tensor, fields
from lightning_nnlab._torch.random_state import borrowed_rng
from lightning_nnlab._torch.snapshot import Snapshot

_SHOWN = 24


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


def suspects(table: LabelIssues, data: dict[int, Any], positions: Tensor) -> charts.Picture | None:
    """The top of the ranking, if the samples of `data`, the datasets by loader, hold pictures.

    `positions` has each row's place in its dataset.
    """
    if table.region is not None and table.region.shape[1] > 4:  # a volume
        return None
    images, captions = [], []
    with Snapshot(*data.values(), data=True), borrowed_rng("suspects"):
        for at in range(min(_SHOWN, int(table.score.isfinite().count_nonzero()))):
            dataset = data[next(iter(data)) if table.loader is None else int(table.loader[at])]
            if (image := _image(dataset, int(positions[at]))) is None:
                return None
            index = int(table.index[at]) if table.id is None else int(positions[at])
            images.append(image if table.region is None else _outlined(image, table.region[at].tolist()))
            captions.append([f"#{index}{'' if table.flagged[at] else ' unflagged'}", *_labels(table, at)])
    return charts.sheet(images, captions) if images else None


def _labels(table: LabelIssues, at: int) -> list[str]:
    if table.tag is not None:
        return [_name(table.tag_name, table.tag, at), "is given" if table.given[at] else "is not given"]
    if table.given.is_floating_point():
        return [f"given {table.given[at]:.4g}", f"likely {table.suggested[at]:.4g}"]
    given, likely = _name(table.given_name, table.given, at), _name(table.suggested_name, table.suggested, at)
    return [f"given {given}", f"likely {likely}"]


def _outlined(image: charts.Picture, region: list[int]) -> charts.Picture:
    picture, (top, left, bottom, right) = fromarray(np.ascontiguousarray(image)), region[:4]
    ImageDraw.Draw(picture).rectangle(
        (left, top, right, bottom), outline="red", width=1 + max(picture.size) // 100
    )
    return np.asarray(picture)


def _name(names: Sequence[str] | None, labels: Tensor, at: int) -> str:
    return names[at] if names and names[at] and charts.can_write(names[at]) else str(int(labels[at]))


def _image(dataset: Any, index: int) -> charts.Picture | None:
    """The sample's first field that is a picture. Whatever normalisation was applied is stretched away."""
    try:
        sample = dataset[index]
    except (TypeError, NotImplementedError):  # it serves only whole batches
        return None
    for _, value in fields(sample):
        if isinstance(value, Image):
            return np.asarray(value.convert("RGB"))
        if (x := as_tensor(value)) is None or x.ndim not in (2, 3):
            continue
        x = x[..., None] if x.ndim == 2 else x.permute(1, 2, 0) if len(x) in (1, 3) else x
        if x.shape[2] in (1, 3) and min(x.shape[:2]) >= 4:
            pixels = x.detach().cpu().expand(-1, -1, 3).float().nan_to_num(0, 0, 0)
            if x.is_floating_point() or x.element_size() > 1:
                pixels = (pixels - pixels.min()) * (255 / max(float(pixels.max() - pixels.min()), 1e-12))
            return pixels.byte().numpy()
    return None
