"""`nnlab search`: grid and random search over the fields of a `fit` config."""

import gc
import json
import math
import shlex
import shutil
from argparse import SUPPRESS
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pytorch_lightning as pl
import torch
import yaml
from filelock import FileLock, Timeout
from jsonargparse import Namespace
from pytorch_lightning.cli import ArgsType, LightningArgumentParser
from pytorch_lightning.loggers import TensorBoardLogger
from tensorboard.plugins.hparams.summary_v2 import hparams_pb

from lightning_nnlab._torch.checks import check_int
from lightning_nnlab.experiments.runner import NnlabCLI, StopOnDivergence, on_one_device, only_warnings

if TYPE_CHECKING:
    import optuna

    from lightning_nnlab.experiments.search_space import Space

_FIT_ONLY = ("ckpt_path", "weights_only")  # in the config.yaml that `nnlab fit` saves


@dataclass
class Search:
    """What to search.

    Args:
        space: Maps each dotted field of the config to a list of values, or to {low, high, log}.
        sampler: grid tries every combination, and random draws them.
        trials: How many to run. By default the whole grid, or 20 random ones.
        monitor: The logged value whose last reading scores a trial.
        mode: Whether low or high is good. auto takes a loss or an error as min, and an accuracy as max.
        name: The search's folder in lightning_logs. Running it again resumes it.
        seed: Seeds the random sampler.
    """

    space: dict[str, Any] = field(default_factory=dict)
    sampler: Literal["grid", "random"] = "grid"
    trials: int | None = None
    monitor: str = "val/loss"
    mode: Literal["auto", "min", "max"] = "auto"
    name: str = "search"
    seed: int = 0

    def direction(self) -> Literal["minimize", "maximize"]:
        lower = any(word in self.monitor.lower() for word in ("loss", "error", "degrees"))
        if self.mode == "auto" and lower == ("acc" in self.monitor.lower()):
            raise ValueError(
                f"set search.mode to min or max: the name {self.monitor!r} does not say which is good"
            )
        return "minimize" if self.mode == "min" or (self.mode == "auto" and lower) else "maximize"


class _Reader(NnlabCLI):
    """Parses the command line into the search and the config that it varies, and builds nothing."""

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(Search, "search")
        for name in _FIT_ONLY:
            parser.add_argument(f"--{name}", type=Any, help=SUPPRESS)

    def parse_arguments(self, parser: LightningArgumentParser, args: ArgsType) -> None:
        super().parse_arguments(parser, args)
        if self.config.ckpt_path is not None:
            raise ValueError("every trial starts from scratch: remove ckpt_path from the config")
        self.base = json.loads(parser.dump(self.config, format="json", skip_none=False))
        self.search = Search(**self.base.pop("search"))
        for name in _FIT_ONLY:
            self.base.pop(name, None)

    def _fill_in_from_data(self, config: Namespace) -> None:
        """Each trial does this, since the search may vary the data."""

    def instantiate_classes(self) -> None:
        pass


class _TrialLogger(TensorBoardLogger):
    """Shows only the searched fields in HParams, which reads one set of them from a run."""

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        pass

    def conclude(self, point: dict[str, Any], status: str, score: float | None) -> None:
        self.log_metrics({"search/score": math.nan if score is None else score}, 0)
        self.experiment.file_writer.add_summary(hparams_pb({**point, "status": status}, str(self.version)))
        self.finalize("success")


class _Misconfigured(ValueError):
    """A fault that every trial would have, and so ends the search."""


def _train(config: dict[str, Any], logger: _TrialLogger, monitor: str) -> float | None:
    """Run one trial, and return the last value of `monitor`, or `None` if it diverged."""

    class TrialCLI(NnlabCLI):
        def instantiate_trainer(self, **kwargs: Any) -> pl.Trainer:
            return super().instantiate_trainer(logger=logger, enable_model_summary=False, **kwargs)

    cli = TrialCLI(config, run=False, trainer_defaults={"callbacks": [stop := StopOnDivergence()]})
    if cli.trainer.world_size > 1:
        raise _Misconfigured("a search runs each trial on one device: set trainer.devices to 1")
    cli.trainer.fit(cli.model, datamodule=cli.datamodule)
    logged = cli.trainer.callback_metrics
    if stop.diverged:
        return None
    if monitor not in logged:
        raise _Misconfigured(f"search.monitor is {monitor!r}, but the run logged only {sorted(logged)}")
    return score if math.isfinite(score := float(logged[monitor])) else None


def search(args: Sequence[str]) -> "optuna.Study":
    """Run the trials that `args` describe and that have not run yet. Returns the study."""
    if find_spec("optuna") is None:
        raise ValueError('a search needs Optuna: pip install "lightning-nnlab[search]"')
    import optuna

    from lightning_nnlab.experiments.search_space import Space

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with only_warnings():
        reader = _Reader(list(args), run=False, **on_one_device("search"))
        settings, base, space = reader.search, reader.base, Space(reader.search.space)
        trials = None if settings.trials is None else check_int("search.trials", settings.trials, 1)
        points = list(space.points(settings.sampler, trials, check_int("search.seed", settings.seed)))
        for point in space.probes():  # a misspelt field or value is found before any training
            reader.parser.parse_object(space.apply(point, base))
        if Path(settings.name).name != settings.name or settings.name in ("", ".."):
            raise ValueError(f"search.name must be a plain folder name, got {settings.name!r}")
        folder = Path(base["trainer"]["default_root_dir"] or ".", "lightning_logs", settings.name)

        with _opened_study(folder, settings, base) as study:
            done = {trial.user_attrs["index"] for trial in study.trials}
            errors = [
                error
                for index, point in enumerate(points)
                if index not in done and (error := _run_trial(study, space, index, point, reader, folder))
            ]
            if all(trial.value is None for trial in study.trials):
                raise ValueError(
                    f"no trial finished: {'the first ' + errors[0] if errors else 'all diverged'}"
                )
            best = study.best_trial
            config = yaml.safe_dump(space.apply(best.params, base), sort_keys=False)
            (folder / "best.yaml").write_text(config, encoding="utf-8")
    score = f"{settings.monitor} = {best.value:.5g}"
    print(f"Best: trial_{best.user_attrs['index']}  {_describe(best.params)}  {score}")
    if errors:
        print(f"{len(errors)} failed, and will be tried again if you repeat the command.")
    print(f"Its config: {folder / 'best.yaml'}\nAll trials: tensorboard --logdir {shlex.quote(str(folder))}")
    return study


def _run_trial(
    study: "optuna.Study", space: "Space", index: int, point: dict[str, Any], reader: _Reader, folder: Path
) -> str | None:
    """Train and record one point. A trial that raises stays out of the study, and its error is returned."""
    from optuna.trial import TrialState, create_trial

    logger = _TrialLogger(folder, name="", version=f"trial_{index}", default_hp_metric=False)
    shutil.rmtree(logger.log_dir, ignore_errors=True)  # what an interrupted attempt left
    score, status, outcome = None, "diverged", "diverged"
    try:
        if (score := _train(space.apply(point, reader.base), logger, reader.search.monitor)) is not None:
            status, outcome = "complete", f"{reader.search.monitor} = {score:.5g}"
    except _Misconfigured:
        raise
    except Exception as error:  # such as running out of memory, which other trials may not
        status, outcome = "failed", f"failed with {type(error).__name__}: {error}"
    if torch.cuda.is_initialized():
        gc.collect()  # a Trainer and its model refer to each other, and would keep the GPU's memory
    logger.conclude(point, status, score)
    print(f"trial_{index}  {_describe(point)}  {outcome}", flush=True)
    if status == "failed":
        return outcome
    # Added whole, so that an interruption never leaves a trial marked as running.
    state = TrialState.FAIL if score is None else TrialState.COMPLETE
    where: dict[str, Any] = {"params": point, "distributions": space.distributions}
    study.add_trial(create_trial(state=state, value=score, user_attrs={"index": index}, **where))
    return None


@contextmanager
def _opened_study(folder: Path, settings: Search, base: dict[str, Any]) -> Iterator["optuna.Study"]:
    """The folder's study, for this process alone. One with results must come from the same config and search."""
    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalStorage

    direction, journal, lock = settings.direction(), folder / "study.log", FileLock(folder / "running.lock")
    identity = json.dumps({**asdict(settings), "trials": None, "config": base})
    if not journal.exists() and any(folder.glob("trial_*")):
        raise ValueError(f"{folder} holds trials but no study.log. Choose another search.name")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        raise ValueError(f"another search is running in {folder}. Choose another search.name") from None
    with held:
        _check_journal(journal)
        place: dict[str, Any] = {
            "storage": JournalStorage(JournalFileBackend(str(journal))),
            "study_name": "search",
        }
        study = optuna.create_study(direction=direction, load_if_exists=True, **place)
        if study.user_attrs.get("identity") != identity:
            if study.trials:
                raise ValueError(
                    f"{folder} holds a search with another config or settings; only search.trials may "
                    "change on resuming. Choose another search.name"
                )
            for leftover in folder.glob("trial_*"):
                shutil.rmtree(leftover)
            optuna.delete_study(**place)
            study = optuna.create_study(direction=direction, **place)
            study.set_user_attr("identity", identity)
        yield study


def _check_journal(journal: Path) -> None:
    """Optuna would append to a line that is cut off, and then be unable to read either."""
    lines = journal.read_bytes().splitlines(keepends=True) if journal.exists() else []
    for number, line in enumerate(lines, 1):
        try:
            is_whole = isinstance(json.loads(line), dict) and line.endswith(b"\n")
        except ValueError:
            is_whole = False
        if not is_whole:
            raise ValueError(
                f"{journal} is cut off or damaged at line {number}. Delete that line and any after it to resume "
                "from the trials before, or choose another search.name"
            )


def _describe(point: dict[str, Any]) -> str:
    return " ".join(
        f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}" for key, value in point.items()
    )


def main(argv: Sequence[str]) -> None:
    search(argv)
