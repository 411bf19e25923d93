"""A study's numbers as a Markdown table."""

import math

import numpy as np

from lightning_nnlab.experiments.report import markdown_table
from lightning_nnlab.experiments.reproduce.plan import Config, Study
from lightning_nnlab.experiments.reproduce.schedule import Outcome
from lightning_nnlab.experiments.reproduce.trial import Record


def unit(tag: str) -> int:
    """Accuracies are shown in per cent."""
    return 100 if "accuracy" in tag else 1


def value(record: Record, measure: str) -> float:
    """`TAG` is its final value, `max TAG` its largest, and `at N TAG` its N-th, counted from 1.

    >>> record = {"curves": {"loss": {"0": 3.0, "5": 4.0, "9": 1.0}}, "final": {"loss": 1.0}}
    >>> [value(record, x) for x in ("loss", "max loss", "at 1 loss", "at 7 loss", "absent")]
    [1.0, 4.0, 3.0, nan, nan]
    """
    *how, tag = measure.split()
    if not how:
        return unit(tag) * record["final"].get(tag, math.nan)
    curve = list(record["curves"].get(tag, {}).values())
    chosen = curve if how == ["max"] else curve[int(how[1]) - 1 : int(how[1])]
    return unit(tag) * max(chosen, default=math.nan)


def _cell(study: Study, outcome: Outcome, measure: str) -> str:
    values = np.array([value(record, measure) for record in outcome.records])
    if np.isnan(values).all():
        return ""
    if study.median and values.min() < values.max():
        return f"{np.median(values):.3g} ({values.min():.3g} to {values.max():.3g})"
    form = ".1f" if unit(measure) == 100 else ".3g" if abs(values.mean()) < 1e3 else ".0f"
    if values.min() == values.max():
        return f"{values[0]:{form}}"
    return f"{values.mean():{form}} ± {values.std(ddof=1):{'.2g' if form == '.3g' else form}}"


def _setting(setting: Config) -> str:
    return ", ".join(f"{key.split('.')[-1]} {x}" for key, x in setting.items())


def markdown(study: Study, outcomes: list[Outcome]) -> str:
    """One row an arm or, with one measure and several axes, the last axis across the columns."""
    tuned = any(outcome.settings[0] for outcome in outcomes) and not study.tune_each_seed
    (label, measure), *others = study.report.items()
    if others or len(study.axes) == 1:
        title, rows = study.title, [[*study.axes, *study.report, *["Tuned to"] * tuned]]
        for x in outcomes:
            cells = [_cell(study, x, each) for each in study.report.values()]
            rows.append([*x.labels, *cells, *[_setting(x.settings[0])] * tuned])
    else:
        columns = list(dict.fromkeys(x.labels[-1] for x in outcomes))
        tuning = {x.labels: f" at {_setting(x.settings[0])}" for x in outcomes if x.settings[0] and tuned}
        found = {x.labels: _cell(study, x, measure) + tuning.get(x.labels, "") for x in outcomes}
        title, rows = f"{study.title}: {label}, by {study.axes[-1].lower()}", [[*study.axes[:-1], *columns]]
        for start in dict.fromkeys(x.labels[:-1] for x in outcomes):
            rows.append([*start, *(found.get((*start, column), "") for column in columns)])
    return f"## {study.name}\n\n{title}. Seeds: {study.seeds}.\n\n{markdown_table(rows)}"
