"""Reading an experiment's YAML file. docs/reproduce.md describes the format."""

import itertools
import math
import random
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

import yaml

Config = dict[str, Any]
"""Dotted fields under `model`, `data`, `trainer` and `callbacks`."""

_TOPICS = files(__package__) / "topics"
_QUICK = {"trainer.limit_train_batches": 2, "trainer.limit_val_batches": 1, "trainer.limit_test_batches": 1}
_QUICK_AT_MOST = {
    "trainer.max_epochs": 2,
    "trainer.check_val_every_n_epoch": 1,
    "data.epochs_per_round": 1,
    "data.first_epochs": 1,
    "data.rounds": 2,
    "data.batch_size": 16,
    "data.samples": 64,
    "data.steps": 3,
    "model.network_args.depth": 4,
}


@dataclass
class Arm:
    """One contender: a label on each of the study's axes, its config, and the values to tune it over."""

    labels: tuple[str, ...]
    config: Config
    tune: dict[str, Any]

    def candidates(self, seed: int) -> list[Config]:
        """A grid over lists or, where `trials` is given, log-uniform draws between each pair of bounds.

        >>> Arm((), {}, {"model.lr": [1, 2], "model.width": [8]}).candidates(0)
        [{'model.lr': 1, 'model.width': 8}, {'model.lr': 2, 'model.width': 8}]
        """
        space = {key: values for key, values in self.tune.items() if key != "trials"}
        if "trials" not in self.tune:
            return [dict(zip(space, point, strict=True)) for point in itertools.product(*space.values())]
        draw = random.Random(seed).uniform
        return [
            {key: float(f"{math.exp(draw(*map(math.log, ends))):.3g}") for key, ends in space.items()}
            for _ in range(self.tune["trials"])
        ]


@dataclass
class Study:
    """The runs that test one claim, and how to show them."""

    name: str
    title: str
    axes: list[str]
    arms: list[Arm]
    report: dict[str, str]
    panels: list[dict[str, Any]] = field(default_factory=lambda: [{}])
    seeds: int = 3
    tune_by: str = "val/accuracy"
    tune_each_seed: bool = False
    median: bool = False
    save_weights: bool = False


@dataclass
class Topic:
    name: str
    title: str
    studies: list[Study]


def topic_names() -> list[str]:
    return sorted(file.name.removesuffix(".yaml") for file in _TOPICS.iterdir())


def load_topic(name: str, quick: bool = False) -> Topic:
    source = yaml.safe_load((_TOPICS / f"{name}.yaml").read_bytes())
    studies = [_study(key, source.get("set", {}), dict(x), quick) for key, x in source["studies"].items()]
    return Topic(name, source["title"], studies)


def _study(name: str, shared: Config, spec: dict[str, Any], quick: bool) -> Study:
    base, axes = {**shared, **spec.pop("set", {})}, spec.pop("vary")
    arms = []
    for choice in itertools.product(*(axis.items() for axis in axes.values())):
        config = base | {key: value for _, changes in choice for key, value in changes.items()}
        if set(config.pop("skip", ())) & {label for label, _ in choice}:
            continue
        tune = config.pop("tune", None) or {}
        if quick:
            config |= {k: min(config[k], x) for k, x in _QUICK_AT_MOST.items() if type(config.get(k)) is int}
            config |= _QUICK
            tune = tune | {"trials": 2} if "trials" in tune else {key: x[:1] for key, x in tune.items()}
        arms.append(Arm(tuple(str(label) for label, _ in choice), config, tune))
    if quick:
        spec["seeds"] = 1
    return Study(name, axes=list(axes), arms=arms, **spec)
