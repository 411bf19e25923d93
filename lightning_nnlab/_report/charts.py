"""Small line charts for TensorBoard.

They are drawn with Pillow: importing matplotlib and drawing one figure would cost a short fit several percent.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from PIL.Image import Image

_WIDTH, _HEIGHT = 420, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 404, 46, 210
_PAPER, _GRID, _INK = 255, 254, 0  # indices below 248 are the greys that smooth the text
_COLOURS = [(0, 114, 178), (213, 94, 0), (0, 158, 115), (204, 121, 167), (230, 159, 0), (86, 180, 233)]
_PALETTE = [level for grey in range(248) for level in [grey + 8] * 3] + [x for c in _COLOURS for x in c]
_PALETTE += [228] * 3 + [255] * 3


class Panel(NamedTuple):
    """One pair of axes. Text must be ASCII. Values that the axes cannot show are left out."""

    title: str
    x_label: str
    x: Sequence[float]
    lines: Mapping[str, Sequence[float]]
    log_x: bool = False
    log_y: bool = False


def draw(panels: Sequence[Panel]) -> "Image":
    """The panels in one column, since TensorBoard shrinks a picture to the width of its card."""
    from PIL import Image

    picture = Image.new("P", (_WIDTH, len(panels) * _HEIGHT), _PAPER)
    picture.putpalette(_PALETTE)
    for index, panel in enumerate(panels):
        picture.paste(_panel(panel), (0, index * _HEIGHT))
    return picture


def _panel(panel: Panel) -> "Image":
    from PIL import Image, ImageDraw

    def shown(value: float, log: bool) -> bool:
        return math.isfinite(value) and (value > 0 or not log)

    def write(words: str, x: float, y: float, align: float = 0) -> int:
        stamp = lettering(words)
        picture.paste(stamp, (round(x - align * stamp.width), round(y - stamp.height / 2)))
        return stamp.width

    picture = Image.new("P", (_WIDTH, _HEIGHT), _PAPER)
    pen = ImageDraw.Draw(picture)
    lines = {
        name: [
            (x, y)
            for x, y in zip(panel.x, ys, strict=True)
            if shown(x, panel.log_x) and shown(y, panel.log_y)
        ]
        for name, ys in panel.lines.items()
    }
    points = [point for line in lines.values() for point in line]
    write(panel.title, _LEFT, 14)
    if not points:
        write("nothing to show", (_LEFT + _RIGHT) / 2, (_TOP + _BOTTOM) / 2, 0.5)
        return picture
    xs, ys = [x for x, _ in points], [y for _, y in points]
    to_x, x_ticks = _axis(xs, panel.log_x, _LEFT, _RIGHT)
    to_y, y_ticks = _axis(ys if panel.log_y else [0.0, *ys], panel.log_y, _BOTTOM, _TOP)
    for tick in x_ticks:
        pen.line([to_x(tick), _TOP, to_x(tick), _BOTTOM], _GRID)
        write(f"{tick:.4g}", to_x(tick), _BOTTOM + 11, 0.5)
    for tick in y_ticks:
        pen.line([_LEFT, to_y(tick), _RIGHT, to_y(tick)], _GRID)
        write(f"{tick:.4g}", _LEFT - 5, to_y(tick), 1)
    pen.line([_LEFT, _TOP, _LEFT, _BOTTOM, _RIGHT, _BOTTOM], _INK)
    write(panel.x_label, (_LEFT + _RIGHT) / 2, _BOTTOM + 28, 0.5)
    legend = _LEFT
    for index, (name, line) in enumerate(lines.items()):
        colour, pixels = 248 + index % len(_COLOURS), [(to_x(x), to_y(y)) for x, y in line]
        pen.line(pixels, colour, 2)
        for x, y in pixels if len(pixels) <= 40 else []:
            pen.ellipse([x - 2.5, y - 2.5, x + 2.5, y + 2.5], colour)
        if name and line:
            pen.line([legend, 33, legend + 14, 33], colour, 3)
            legend += 30 + write(name, legend + 18, 32)
    return picture


def _axis(
    values: list[float], log: bool, start: int, end: int
) -> tuple[Callable[[float], float], list[float]]:
    """The map from values to pixels, and round values for the ticks."""
    scale: Callable[[float], float] = math.log10 if log else float
    low, high = scale(min(values)), scale(max(values))
    margin = 0.05 * (high - low) or 0.5
    low, high = low - margin, high + margin
    if log and high - low > 1:
        stride = math.ceil((high - low) / 6)
        powers = range(max(-307, math.floor(low)), min(308, math.ceil(high)), stride)
        ticks = [factor * 10.0**power for power in powers for factor in ((1, 3) if high - low < 3 else (1,))]
    else:
        first, last = (10**low, 10**high) if log else (low, high)
        unit = 10.0 ** math.floor(math.log10((last - first) / 6))
        gap = next(factor * unit for factor in (1, 2, 5, 10) if (last - first) / (factor * unit) <= 6.01)
        gap = max(gap, 1) if all(isinstance(value, int) for value in values) else gap
        ticks = [count * gap for count in range(math.ceil(first / gap), math.floor(last / gap) + 1)]
    ticks = [tick for tick in ticks if low <= scale(tick) <= high]
    return lambda value: start + (end - start) * (scale(value) - low) / (high - low), ticks


@lru_cache(maxsize=512)
def lettering(words: str) -> "Image":
    from PIL import Image, ImageDraw

    stamp = Image.new("L", (math.ceil(_font().getlength(words)) + 1, 16), 247)
    ImageDraw.Draw(stamp).text((0, 0), words, _INK, _font())
    return Image.frombytes("P", stamp.size, stamp.tobytes())


@cache
def _font() -> Any:
    from PIL import ImageFont

    return ImageFont.load_default(13)
