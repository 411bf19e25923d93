"""What a search varies: fields of a config, and the values that each may take."""

import itertools
import json
import math
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from lightning_nnlab._torch.checks import check_number
from lightning_nnlab.experiments.fields import assign

MAX_TRIALS = 10_000


class Space:
    """Maps dotted fields to a list of choices or to `{low, high, log}`.

    Optuna and TensorBoard take only scalars, of one type a field. So a choice is known by its label: itself
    in a list of numbers, and its text otherwise.

    >>> space = Space({"model.lr": [0.1, 0.01], "model.width": [[8], [8, 8]]})
    >>> points = list(space.points("grid", None, 0))
    >>> points[1]
    {'model.lr': 0.1, 'model.width': '[8, 8]'}
    >>> space.apply(points[1], {"model": {"class_path": "Net", "init_args": {"lr": 1.0, "width": None}}})["model"]
    {'class_path': 'Net', 'init_args': {'lr': 0.1, 'width': [8, 8]}}
    """

    def __init__(self, fields: dict[str, Any]) -> None:
        if not fields:
            raise ValueError("search.space is empty. Give it fields such as {model.lr: [0.01, 0.001]}")
        self.choices: dict[str, dict[Any, Any]] = {}
        self.distributions: dict[str, BaseDistribution] = {}
        for field, values in fields.items():
            if isinstance(values, list) and values:
                numeric = all(type(value) in (int, float) for value in values)
                labels = [v if numeric or isinstance(v, str) else json.dumps(v) for v in values]
                if len(set(labels)) < len(labels):
                    raise ValueError(f"{field} lists a value twice: {values}")
                self.choices[field] = dict(zip(labels, values, strict=True))
                self.distributions[field] = CategoricalDistribution(labels)
            else:
                self.distributions[field] = _range(field, values)

    def points(self, sampler: str, trials: int | None, seed: int) -> Iterator[dict[str, Any]]:
        """Each trial's labels. The sequence is fixed, and more `trials` only extend it."""
        if sampler == "grid":
            if ranges := [field for field in self.distributions if field not in self.choices]:
                raise ValueError(
                    f"a grid needs a list for {ranges[0]}. For a range, set search.sampler to random"
                )
            count = min(math.prod(map(len, self.choices.values())), trials or math.inf)
            grid = (
                dict(zip(self.choices, labels, strict=True))
                for labels in itertools.product(*self.choices.values())
            )
            points: Iterator[dict[str, Any]] = grid
        else:
            count = trials or 20
            study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
            points = (study.ask(self.distributions).params for _ in itertools.count())
        if count > MAX_TRIALS:
            raise ValueError(f"a search can have at most {MAX_TRIALS:,} trials, and this one has {count:,}")
        return itertools.islice(points, int(count))

    def probes(self) -> Iterator[dict[str, Any]]:
        """Points that between them hold every choice and both ends of every range."""
        labels = {
            field: list(self.choices[field]) if field in self.choices else [each.low, each.high]  # type: ignore[attr-defined]
            for field, each in self.distributions.items()
        }
        for index in range(max(map(len, labels.values()))):
            yield {field: values[index % len(values)] for field, values in labels.items()}

    def apply(self, point: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
        """A copy of `config` with the point's values."""
        config = deepcopy(config)
        for field, label in point.items():
            value = self.choices[field][label] if field in self.choices else label
            assign(config, field.split("."), deepcopy(value), field)
        return config


def _range(field: str, bounds: Any) -> BaseDistribution:
    if not isinstance(bounds, dict) or not {"low", "high"} <= set(bounds) <= {"low", "high", "log"}:
        raise ValueError(f"{field} needs a list of values, or {{low: …, high: …, log: true}}, got {bounds!r}")
    low, high, log = bounds["low"], bounds["high"], bounds.get("log", False)
    check_number(f"high of {field}", high, check_number(f"low of {field}", low))
    if not isinstance(log, bool) or (log and low <= 0):
        raise ValueError(f"log of {field} must be true or false, and needs a low above 0, got {bounds!r}")
    if isinstance(low, int) and isinstance(high, int):
        return IntDistribution(low, high, log=log)
    return FloatDistribution(low, high, log=log)
