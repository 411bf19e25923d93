"""A label for each pixel, or voxel."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_nnlab._methods.labels.epoch_buffer import EpochBuffer, Table
from lightning_nnlab._methods.labels.tasks.base import whole_numbers
from lightning_nnlab._methods.labels.tasks.spots import Spots, encoded
from lightning_nnlab._torch.devices import upload

_GRID = {2: 64, 3: 24}
"""The most points along each side. No more of a mask or its logits is read, so the cost does not grow with them."""
_WINDOWS = 12  # along a side. An error much thinner than one, as at an outline, is averaged away
_COARSEST = 16


class Pixels(Spots):
    """Augmentation moves the pixels, so a sample's one spot is a pair of classes: one is taken for the other there."""

    name, unit, may_move = "pixels", "masks", True
    mixing = math.inf  # Dice losses pull several classes up

    def __init__(self, grid: Tensor, sides: Sequence[int]) -> None:
        super().__init__(grid.flatten(1))
        self._grid, self._sides = tuple(grid.shape[1:]), tuple(sides)

    @classmethod
    def of(cls, field: Tensor, batch: Any = None) -> "Pixels | None":
        field = field[:, 0] if field.ndim > 3 and field.shape[1] == 1 else field
        if (most := _GRID.get(field.ndim - 1)) is None or not field.numel():
            return None
        grid = whole_numbers(_sampled(field, [min(most, side) for side in field.shape[1:]]))
        return None if grid is None else cls(grid, field.shape[1:])

    def outputs(self, output: Tensor, variant: bool) -> Tensor | None:
        maps = self._maps(output)
        return None if maps is None else _sampled(maps, self._grid).flatten(2).mT

    def probed(self, output: Tensor, variant: bool) -> Tensor | None:
        """Without the whole grid, which for a deep layer's features would be large."""
        if (maps := self._maps(output)) is None:
            return None
        samples, places = self.picked()
        cells = zip(torch.unravel_index(places, self._grid), self._grid, maps.shape[2:], strict=True)
        spots = torch.stack([samples, *(_centres(at, points, side) for at, points, side in cells)])
        return maps.movedim(1, -1)[tuple(upload(spots, maps.device))]

    def _maps(self, output: Tensor) -> Tensor | None:
        """The logits may be coarser than the mask by a whole factor, as the loss may scale them up."""
        output = output[:, None] if output.shape[1:] == self._sides else output
        if output.ndim != len(self._sides) + 2 or len(output) != len(self.labels) or not output.numel():
            return None
        factor = round(self._sides[-1] / output.shape[-1])
        pairs = zip(self._sides, output.shape[2:], strict=True)
        if not 1 <= factor <= _COARSEST or any(abs(side / factor - own) >= 1 for side, own in pairs):
            return None
        return output

    def record(
        self,
        visits: EpochBuffer,
        ids: Tensor,
        outputs: Tensor,
        marks: Tensor | None,
        time: int,
        ignored: Collection[int] = (),
    ) -> None:
        labels, given, margin, rival, rows = self.contest(ids, outputs, ignored)
        classes = self.width(outputs)
        window = [2 * round(side / _WINDOWS / 2) + 1 for side in self._grid]
        pool = F.avg_pool2d if len(window) == 2 else F.avg_pool3d
        inside = margin.masked_fill(given < 0, 0).view(-1, 1, *self._grid)
        local = pool(inside, window, 1, [side // 2 for side in window], count_include_pad=False).flatten(1)
        local = local.minimum(margin)  # not at a point that is itself right, or has no label
        worst, at = local.max(1, keepdim=True)
        codes = encoded(0, given, rival, classes)
        code = codes.gather(1, at)
        region = (codes == code) & (local >= torch.minimum(worst, worst / 3))
        rows["region"] = self._box(region.view(-1, *self._grid), window)
        self.add(visits, ids, rows, labels, (worst, code), classes, marks, time)

    def _box(self, region: Tensor, window: Sequence[int]) -> Tensor:
        """The first and the last pixel along each side, as (top, left, bottom, right)."""
        starts, ends = [], []
        for dim, (points, side) in enumerate(zip(self._grid, self._sides, strict=True)):
            hits = region.movedim(dim + 1, 1).flatten(2).any(2).byte()
            starts.append((hits.argmax(1) - window[dim] // 2).clamp_(min=0) * side // points)
            ends.append(
                (points - hits.flip(1).argmax(1) + window[dim] // 2).clamp_(max=points) * side // points - 1
            )
        return torch.stack(starts + ends, 1).int()

    @classmethod
    def blend(cls, old: Table, new: Table, share: Tensor, is_first: Tensor, classes: int) -> Table:
        """The spot, and its region, are those of the latest visit that had some weight and disputed as much."""
        before, latest = (x["log_p"][:, 1].float() - x["log_p"][:, 0].float() for x in (old, new))
        is_newer = (is_first | ((share > 0.05) & (latest > torch.minimum(before, before / 2))))[:, None]
        codes = new["classes"].where(is_newer, old["classes"])
        rows = super().blend(old | {"classes": codes}, new | {"classes": codes}, share, is_first, classes)
        return rows | {"region": new["region"].where(is_newer, old["region"])}

    @classmethod
    def columns(cls, table: Table, classes: int) -> Table:
        found = super().columns(table, classes)
        del found["place"]
        return found | {"region": table["region"].long()}


def _sampled(x: Tensor, grid: Sequence[int]) -> Tensor:
    """The centres of a grid's cells over the last dimensions."""
    for dim, points in enumerate(grid, -len(grid)):
        if x.shape[dim] != points:
            x = x.index_select(dim, _centres(torch.arange(points, device=x.device), points, x.shape[dim]))
    return x


def _centres(cells: Tensor, points: int, side: int) -> Tensor:
    return (2 * cells + 1) * side // (2 * points)
