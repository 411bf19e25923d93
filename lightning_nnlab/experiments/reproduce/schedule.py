"""Tuning each arm of a study and running its seeds, in parallel, without repeating a finished run."""

import json
import math
import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from lightning_nnlab.experiments.reproduce.plan import Arm, Config, Study
from lightning_nnlab.experiments.reproduce.sources import Sources
from lightning_nnlab.experiments.reproduce.trial import Record, Trial


@dataclass
class Outcome:
    """An arm's records, and the setting that tuning chose for it, by seed."""

    labels: tuple[str, ...]
    settings: list[Config]
    records: list[Record]


class Scheduler:
    def __init__(self, sources: Sources, jobs: int) -> None:
        self._sources = sources
        self._known: dict[str, Trial] = {}  # studies that share a baseline run it once
        self._pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) if jobs > 1 else None

    def __enter__(self) -> "Scheduler":
        return self

    def __exit__(self, *exception: Any) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def run(self, study: Study, folder: Path) -> list[Outcome]:
        """Tuning sees only validation data, and only seed 0 unless the study tunes each seed."""

        def trial(arm: Arm, setting: Config, seed: int) -> Trial:
            names = [*arm.labels, *(f"{key.split('.')[-1]}={value}" for key, value in setting.items())]
            name = re.sub(r"[^\w.=+-]+", "_", " ".join(names))
            place = Path(study.name, name, f"seed_{seed}")
            made = Trial(arm.config | setting, seed, self._sources, folder, place, study.save_weights)
            return self._known.setdefault(json.dumps([str(folder), made.inputs()], sort_keys=True), made)

        def badness(arm: Arm, seed: int, setting: Config) -> float:
            score = _load(trial(arm, setting, seed))["final"].get(study.tune_by, math.nan)
            return math.inf if math.isnan(score) else -score if "accuracy" in study.tune_by else score

        seeds = range(study.seeds)
        tuned = seeds if study.tune_each_seed else [0]
        self._finish(study, [trial(x, y, n) for x in study.arms for n in tuned for y in x.candidates(n)])
        chosen = []
        for arm in study.arms:
            best = [min(arm.candidates(seed), key=partial(badness, arm, seed)) for seed in tuned]
            chosen.append(best if study.tune_each_seed else best * study.seeds)
        runs = [[trial(arm, x[n], n) for n in seeds] for arm, x in zip(study.arms, chosen, strict=True)]
        self._finish(study, [each for trials in runs for each in trials])
        return [
            Outcome(arm.labels, settings, [_load(each) for each in trials])
            for arm, settings, trials in zip(study.arms, chosen, runs, strict=True)
        ]

    def _finish(self, study: Study, trials: list[Trial]) -> None:
        due = [x for x in trials if not (x.result.exists() and _load(x)["inputs"] == x.inputs())]
        if due:
            done = (self._pool.map if self._pool else map)(Trial.run, due)
            for _ in tqdm(done, study.name, len(due), leave=False, file=sys.stderr, unit="run", disable=None):
                pass


def _load(trial: Trial) -> Record:
    return json.loads(trial.result.read_bytes())
