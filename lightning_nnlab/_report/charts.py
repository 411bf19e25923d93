"""Line charts and sheets of samples, as pictures for the loggers."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Picture = NDArray[np.uint8]
"""(height, width, 3)."""
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_COLUMNS, _CAPTION_LENGTH = 6, 21


class Panel(NamedTuple):
    """One pair of axes. Values that the axes cannot show are left out."""

    title: str
    x_label: str
    x: Sequence[float]
    lines: Mapping[str, Sequence[float]]
    log_x: bool = False
    log_y: bool = False


def draw(panels: Sequence[Panel]) -> Picture:
    """The panels in one column as wide as TensorBoard's card, which would blur a wider picture."""
    from matplotlib import ticker

    figure, count = _figure(3.5, 2.25 * len(panels)), len(panels)
    for at, panel in enumerate(panels):
        axes = figure.add_axes((0.16, (count - at - 0.8) / count, 0.81, 0.68 / count))
        axes.set(xscale="log" if panel.log_x else "linear", yscale="log" if panel.log_y else "linear")
        for colour, (name, ys) in zip(_COLOURS, panel.lines.items(), strict=False):
            pairs = zip(panel.x, ys, strict=True)
            if points := [(x, y) for x, y in pairs if _fits(x, panel.log_x) and _fits(y, panel.log_y)]:
                style = ".-" if len(points) <= 40 else "-"
                axes.plot(*zip(*points, strict=True), style, color=colour, label=name)
        if not panel.log_y:
            axes.axhline(0, color="0.6", linewidth=0.6)
        for axis, is_log in ((axes.xaxis, panel.log_x), (axes.yaxis, panel.log_y)):
            axis.set_major_formatter("{x:.4g}")
            axis.set_minor_locator(ticker.NullLocator())
            decades = np.ptp(np.log10(axis.get_view_interval())) if is_log else 0
            if decades < 0.7:
                axis.set_major_locator(ticker.MaxNLocator(5, integer=axis is axes.xaxis and not is_log))
            elif decades < 2.5:
                axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        title = panel.title if can_write(panel.title) else panel.title.encode("ascii", "replace").decode()
        axes.set_title(title, loc="left", fontsize=9, x=-0.15, y=1, parse_math=False)
        axes.set_xlabel(panel.x_label, fontsize=8)
        axes.tick_params(labelsize=8)
        axes.grid(color="0.9")
        if axes.get_legend_handles_labels()[0]:
            axes.legend(fontsize=8, framealpha=0.6)
    return _rendered(figure)


def sheet(images: Sequence[Picture], captions: Sequence[Sequence[str]]) -> Picture:
    """The images in rows, each above its lines of text."""
    columns, rows = min(len(images), _COLUMNS), math.ceil(len(images) / _COLUMNS)
    axes = _figure(1.5 * columns, 1.8 * rows).add_axes((0, 0, 1, 1))
    for at, (image, lines) in enumerate(zip(images, captions, strict=True)):
        left, top = 1.5 * (at % columns) + 0.1, 1.8 * (at // columns) + 0.1
        height, width = np.array(image.shape[:2]) * 1.1 / max(image.shape[:2])
        axes.imshow(image, extent=(left, left + width, top + height, top))
        cut = [x if len(x) <= _CAPTION_LENGTH else f"{x[: _CAPTION_LENGTH - 1]}…" for x in lines]
        axes.text(left, top + 1.15, "\n".join(cut), fontsize=8, va="top", parse_math=False)
    axes.set(xlim=(0, 1.5 * columns), ylim=(1.8 * rows, 0))
    axes.set_axis_off()
    return _rendered(axes.figure)


def can_write(text: str) -> bool:
    """Whether matplotlib's font has these characters. Its `font.family` setting may name one that has more."""
    from matplotlib import font_manager

    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    return all(font.get_char_index(ord(character)) for character in text)


def _fits(value: float, is_log: bool) -> bool:
    return value == 0 if not is_log and not value else 1e-100 < (value if is_log else abs(value)) < 1e100


def _figure(width: float, height: float) -> Any:
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    return FigureCanvasAgg(Figure((width, height), dpi=100, facecolor="white")).figure


def _rendered(figure: Any) -> Picture:
    figure.canvas.draw()
    return np.asarray(figure.canvas.buffer_rgba())[..., :3].copy()
