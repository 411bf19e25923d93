"""An experiment's figure, with the panels that its studies ask for."""

import math
import textwrap
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from lightning_nnlab.experiments.reproduce.plan import Study
from lightning_nnlab.experiments.reproduce.schedule import Outcome
from lightning_nnlab.experiments.reproduce.tables import unit, value

_COLOURS = ("#555555", "#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")


def draw(results: list[tuple[Study, list[Outcome]]]) -> Figure:
    """Lines and points are the mean over seeds, or the median, and bands and bars are their range."""
    panels = [(study, outcomes, panel) for study, outcomes in results for panel in study.panels]
    columns = 2 if len(panels) == 4 else min(3, max(1, len(panels)))
    rows = max(1, math.ceil(len(panels) / columns))
    figure = Figure(figsize=(4.8 * columns, 3.7 * rows), layout="constrained")
    for position, (study, outcomes, panel) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, position)
        axes.set_prop_cycle(color=_COLOURS)
        only = panel.get("only")
        shown = [x for x in outcomes if not only or only in x.labels]
        shown = [replace(x, labels=tuple(y for y in x.labels if y != only)) for x in shown]
        (_curves if "x" in panel else _points)(axes, study, shown, panel)
        axes.set_title(textwrap.fill(panel.get("title", study.title), 52), loc="left", fontsize=10)
        axes.set(**panel.get("axes", {}))
        axes.spines[["top", "right"]].set_visible(False)
        if len(axes.get_legend_handles_labels()[0]) > 1:
            axes.legend(fontsize=8, frameon=False)
    return figure


def _summary(study: Study, seeds: Any) -> tuple[Any, Any, Any]:
    seeds = np.where(np.isfinite(seeds), seeds, np.nan)
    return (np.median if study.median else np.mean)(seeds, axis=0), seeds.min(0), seeds.max(0)


def _curves(axes: Any, study: Study, outcomes: list[Outcome], panel: dict[str, Any]) -> None:
    """`y` against `x`, which is another tag or "step"."""
    for outcome in outcomes:
        curves = [record["curves"] for record in outcome.records]
        steps = [x for x in curves[0].get(panel["y"], {}) if all(x in y.get(panel["y"], {}) for y in curves)]
        x = [int(step) if panel["x"] == "step" else curves[0][panel["x"]][step] for step in steps]
        seeds = unit(panel["y"]) * np.array([[curve[panel["y"]][step] for step in steps] for curve in curves])
        middle, low, high = _summary(study, seeds)
        (line,) = axes.plot(np.add(x, panel["x"] == "epoch"), middle, label=", ".join(outcome.labels))
        if panel.get("band", True):
            axes.fill_between(line.get_xdata(), low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    if panel["x"] in ("step", "epoch"):
        axes.locator_params(axis="x", integer=True)
    axes.set(xlabel=panel["x"].capitalize(), ylabel=panel["y"])


def _points(axes: Any, study: Study, outcomes: list[Outcome], panel: dict[str, Any]) -> None:
    """A reported measure against the study's last axis, with a series for each choice on the others."""
    wanted = panel.get("y", next(iter(study.report)))
    labels = wanted if isinstance(wanted, list) else [wanted]
    ticks = list(dict.fromkeys(x.labels[-1] for x in outcomes))
    numeric = all(tick.replace(".", "").isdecimal() for tick in ticks)
    series = list(dict.fromkeys((x.labels[:-1], label) for x in outcomes for label in labels))
    for index, (start, label) in enumerate(series):
        members = [x for x in outcomes if x.labels[:-1] == start]
        seeds = np.array([[value(record, study.report[label]) for record in x.records] for x in members]).T
        middle, low, high = _summary(study, seeds)
        dodge = (0.02 if numeric else 0.06) * (index - (len(series) - 1) / 2)
        where = [ticks.index(x.labels[-1]) + dodge for x in members]
        style = "o-" if numeric or (len(series) > 1 and len(ticks) == 2) else "o"
        name = ", ".join(start) or label
        errors = np.abs([middle - low, high - middle])
        axes.errorbar(where, middle, errors, fmt=style, markersize=4, label=name)
    slanted = {"rotation": 35, "ha": "right"} if sum(map(len, ticks)) > 44 else {}
    axes.set_xticks(range(len(ticks)), ticks, fontsize=9, **slanted)
    axes.set(xlabel=study.axes[-1] if numeric else "", ylabel=labels[0], xlim=(-0.5, len(ticks) - 0.5))
