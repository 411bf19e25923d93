"""`nnlab compare`: train one config from scratch, warm and with shrink-and-perturb as its data arrives."""

import io
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.cli import LightningArgumentParser
from pytorch_lightning.loggers import TensorBoardLogger
from tqdm import tqdm

from lightning_nnlab import LabelNoise, Retrain, ShrinkAndPerturb
from lightning_nnlab._lightning.namespaces import Callback
from lightning_nnlab._torch.checks import check_int
from lightning_nnlab.data import ImageData
from lightning_nnlab.experiments.report import Comparison, Run
from lightning_nnlab.experiments.runner import NnlabCLI, on_one_device, only_warnings


class _StartOver(Callback):
    """Begins every round from the weights of the newly built model, times `scale`."""

    def __init__(self, model: pl.LightningModule, epochs_per_round: int, scale: float) -> None:
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.mul_(scale if parameter.requires_grad else 1)
        self.initial = {key: value.clone() for key, value in model.state_dict().items()}
        self.epochs_per_round = epochs_per_round

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.current_epoch % self.epochs_per_round == 0:
            pl_module.load_state_dict(self.initial)


class _Record(Callback):
    """Notes the validation accuracy of each epoch, and moves the progress bar that all runs share."""

    def __init__(self, bar: "tqdm[Any]") -> None:
        self.bar = bar
        self.accuracy: dict[int, float] = {}
        self.skipped = 0
        """The epochs that `Retrain` has saved so far, so that its rounds line up with the others'."""

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.bar.update()

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            if "val/accuracy" not in trainer.callback_metrics:
                raise ValueError("The comparison needs a model that logs val/accuracy")
            self.accuracy[trainer.current_epoch + self.skipped] = float(
                trainer.callback_metrics["val/accuracy"]
            )


class _CompareCLI(NnlabCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--seeds", type=int, default=3, help="Run seeds 0, 1, ... up to this many.")
        parser.add_argument(
            "--retrain_epochs",
            type=float | None,
            default=None,
            help="Also run Retrain, for so many epochs a round, or for a whole round if that is shorter.",
        )
        parser.add_argument(
            "--scaled_control",
            action="store_true",
            help="Also train from scratch with the initial weights times the shrink factor.",
        )

    def instantiate_trainer(self, **kwargs: Any) -> pl.Trainer:
        # A Trainer adds its default callbacks to the list that it is given, so it gets a copy.
        return super().instantiate_trainer(**{"callbacks": _configured_callbacks(self), **kwargs})


def compare(args: Sequence[str], name: str = "compare") -> Comparison:
    """Run a `fit` config once per method and seed, and write the logs, a table and a figure.

    The methods differ only in the weights with which a round starts: all of them clear the optimiser and
    restart the schedule, but for a `Retrain` that has its own `epochs`.
    Within a seed they share their initial weights and the order in which data arrives.
    """
    with only_warnings():
        cli = _CompareCLI(list(args), run=False, save_config_callback=None, **on_one_device(name))
        data, epochs = _checked_rounds(cli)
        seeds = range(check_int("seeds", cli.config.seeds, 1))
        methods = ["scratch", "warm_start", "shrink_and_perturb"]
        methods += ["scaled_scratch"] * cli.config.scaled_control
        retrain = _configured_retrain(cli)
        methods += ["retrain"] * (retrain is not None)
        if (short := None if retrain is None else retrain.epochs) and short > data.epochs_per_round:
            raise ValueError(f"Retrain's epochs must be at most data.epochs_per_round, got {short:g}")
        # Reading the evaluation data now finds its faults before any training is spent.
        split = "test" if data.has_test_set else "val"
        if data.has_test_set:
            data.test_dataloader()
        root = Path(cli.trainer.default_root_dir, "lightning_logs")
        folder = Path(TensorBoardLogger(root, name).log_dir)
        restart = _configured_restart(cli)
        comparison = Comparison(
            folder, split, data.round_sizes, data.epochs_per_round, restart.shrink, restart.perturb
        )
        comparison.retrain_epochs = short
        folder.mkdir(parents=True)
        cli.parser.save(cli.config, folder / "config.yaml", multifile=False)
        total = len(seeds) * len(methods) * epochs
        with tqdm(total=total, unit="epoch", leave=False, file=sys.stderr) as bar:
            for seed in seeds:
                data.reseed(seed)
                for method in methods:
                    bar.set_description(f"seed {seed}, {method}")
                    comparison.runs.append(_run(cli, data, method, seed, comparison, _Record(bar)))
        comparison.write()
    return comparison


def _checked_rounds(cli: NnlabCLI) -> tuple[ImageData, int]:
    data, trainer = cli.datamodule, cli.trainer
    if not isinstance(data, ImageData) or data.num_rounds < 2:
        raise ValueError(
            "The comparison needs image data that arrives in rounds: set data.rounds to 2 or more"
        )
    epochs = data.num_rounds * data.epochs_per_round
    if trainer.max_epochs != epochs or trainer.max_steps != -1:
        raise ValueError(
            f"The rounds take {epochs} epochs: remove trainer.max_epochs and trainer.max_steps, and set "
            "data.epochs_per_round instead"
        )
    if trainer.world_size > 1:
        raise ValueError("The comparison runs on one device: set trainer.devices to 1")
    if not data.val_dataloader():
        raise ValueError("The comparison needs validation data: set data.val_fraction above 0")
    return data, epochs


def _configured_callbacks(cli: NnlabCLI) -> list[Any]:
    """The config's callbacks, without progress bars and summaries."""
    given = cli.config_init.trainer.callbacks or []
    given = given if isinstance(given, list) else [given]
    return [x for x in given if not isinstance(x, pl.callbacks.ProgressBar | pl.callbacks.ModelSummary)]


def _configured_restart(cli: NnlabCLI) -> ShrinkAndPerturb:
    found = [each for each in _configured_callbacks(cli) if isinstance(each, ShrinkAndPerturb)]
    if len(found) > 1:
        raise ValueError(f"The comparison takes one ShrinkAndPerturb, but the config has {len(found)}")
    restart = found[0] if found else ShrinkAndPerturb()
    restart.shrink = restart.shrink_for(cli.model)
    return restart


def _configured_retrain(cli: NnlabCLI) -> Retrain | None:
    found = [each for each in _configured_callbacks(cli) if isinstance(each, Retrain)]
    if cli.config.retrain_epochs is not None:
        found.append(Retrain(epochs=min(cli.config.retrain_epochs, cli.datamodule.epochs_per_round)))
    if len(found) > 1:
        raise ValueError("The comparison takes one Retrain, from the config or from --retrain_epochs")
    return next(iter(found), None)


def _night_by_night(
    make_trainer: Callable[..., pl.Trainer], model: Any, data: ImageData, record: _Record
) -> pl.Trainer:
    """Each round is a fit of its own, from the checkpoint of the one before."""
    with tempfile.TemporaryDirectory() as folder:
        path, done = None, 0
        for start in range(0, data.num_rounds * data.epochs_per_round, data.epochs_per_round):
            trainer, record.skipped = make_trainer(max_epochs=data.epochs_per_round), start - done
            trainer.fit(model, data.loader_at(start), data.val_dataloader(), ckpt_path=path)
            trainer.save_checkpoint(path := Path(folder, "last.ckpt"))
            done = trainer.current_epoch
    record.bar.update(data.num_rounds * data.epochs_per_round - done)
    return trainer


def _run(cli: NnlabCLI, data: ImageData, method: str, seed: int, into: Comparison, record: _Record) -> Run:
    pl.seed_everything(seed, workers=True)
    cli.instantiate_classes()
    model, restart = cli.model, _configured_restart(cli)
    retrains = list(filter(None, [_configured_retrain(cli)]))
    own: dict[str, list[Any]] = {"shrink_and_perturb": [restart], "retrain": retrains}
    starts = list(own.get(method, [ShrinkAndPerturb(1, 0)]))
    if method.endswith("scratch"):
        scale = 1 if method == "scratch" else restart.shrink
        starts.insert(0, _StartOver(model, data.epochs_per_round, scale))
    others = [each for each in _configured_callbacks(cli) if each not in (restart, *retrains)]
    for each in (restart, *retrains, *others):
        if isinstance(each, LabelNoise | Retrain | ShrinkAndPerturb):
            each.seed += seed
    logger = TensorBoardLogger(into.folder, method, f"seed_{seed}", default_hp_metric=False)

    def make_trainer(**options: Any) -> pl.Trainer:
        return cli.instantiate_trainer(
            callbacks=[*starts, *others, record],
            logger=logger,
            enable_checkpointing=any(isinstance(each, pl.callbacks.Checkpoint) for each in others),
            enable_progress_bar=False,
            enable_model_summary=False,
            num_sanity_val_steps=0,
            **options,
        )

    with redirect_stdout(io.StringIO()):  # The monitors print their findings, which TensorBoard has too.
        if method == "retrain" and into.retrain_epochs:
            trainer = _night_by_night(make_trainer, model, data, record)
        else:
            (trainer := make_trainer()).fit(model, datamodule=data)
            if trainer.current_epoch != trainer.max_epochs:
                raise ValueError(
                    f"{method} stopped after {trainer.current_epoch} epochs, so it cannot be compared"
                )
    evaluate = trainer.test if into.split == "test" else trainer.validate
    (metrics,) = evaluate(model, datamodule=data, verbose=False)
    dataset = data.train_dataset(data.num_rounds * data.epochs_per_round)
    return Run(method, seed, metrics[f"{into.split}/accuracy"], record.accuracy, others, dataset)


def main(argv: Sequence[str]) -> None:
    comparison = compare(argv)
    print(f"{comparison.table()}\n\n{comparison.where_to_look()}")
