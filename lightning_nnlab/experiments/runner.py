"""One run from one config: LightningCLI, with what the data already knows filled in."""

import logging
import os
import shlex
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace
from pytorch_lightning.cli import ArgsType, LightningCLI

import lightning_nnlab
from lightning_nnlab._lightning import internals
from lightning_nnlab._lightning.namespaces import Callback
from lightning_nnlab._torch.files import load_weights

_FROM_DATA = ("num_classes", "image_shape")
_NOISE = (
    "LightningCLI's args parameter",
    "does not have many workers",  # The images are in memory.
    "smaller than the logging interval",  # The examples log by epoch.
    "Total length of `list` across ranks is zero",  # val_fraction=0
    # Lightning's use of names that torch and jsonargparse are retiring.
    "LeafSpec",
    "deprecated in v4",
    "JSONARGPARSE_DEPRECATION",
)


@contextmanager
def quiet_warnings() -> Iterator[None]:
    """Hide the warnings that a user of `nnlab` has no reason or no way to act on."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", f"(?s).*({'|'.join(_NOISE)})")
        yield


@contextmanager
def only_warnings() -> Iterator[None]:
    """Hide what Lightning announces for each Trainer."""
    logging.disable(logging.INFO)
    try:
        with quiet_warnings():
            yield
    finally:
        logging.disable(logging.NOTSET)


class StopOnDivergence(Callback):
    """Looks at the weights, since an accuracy stays finite when they are not."""

    diverged = False

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if not all(parameter.isfinite().all() for parameter in pl_module.parameters()):
            self.diverged = trainer.should_stop = True


def _refuse_repeated_keys(node: yaml.Node | None, file: str) -> None:
    """YAML keeps only the last of two equal keys, so a pasted `trainer:` would silently erase the first."""
    if isinstance(node, yaml.MappingNode):
        lines: dict[str, int] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if key.value in lines:
                raise ValueError(f"{file} has {key.value!r} twice, on lines {lines[key.value]} and {line}")
            lines[key.value] = line
            _refuse_repeated_keys(value, file)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _refuse_repeated_keys(item, file)


class NnlabCLI(LightningCLI):
    """LightningCLI that raises `ArgumentError` for a bad config, instead of printing its usage."""

    def __init__(self, args: ArgsType = None, run: bool = True, **kwargs: Any) -> None:
        # Once a class is imported, a config can name it without its package: `class_path: StepDecay`.
        for name in (*lightning_nnlab.__all__, "data", "models"):
            getattr(lightning_nnlab, name)
        kwargs.setdefault("seed_everything_default", 0)
        kwargs["parser_kwargs"] = {"prog": "nnlab", "exit_on_error": False, **kwargs.get("parser_kwargs", {})}
        with quiet_warnings():
            try:
                super().__init__(args=args, run=run, **kwargs)
            except Exception:
                # Lightning reads the checkpoint straight after parsing, and its error does not name the file.
                config = (
                    self.config.get(self.config.get("subcommand") or "") if "config" in vars(self) else None
                )
                if "model" not in vars(self) and config and Path(config.get("ckpt_path") or "").is_file():
                    load_weights(config.ckpt_path)
                raise

    @property
    def run_config(self) -> Namespace:
        """The config of this run, without the level that names the subcommand."""
        return self.config[self.subcommand] if self.subcommand else self.config

    def before_instantiate_classes(self) -> None:
        for file in map(os.fspath, filter(None, self.run_config.get("config") or [])):
            if Path(file).is_file():
                _refuse_repeated_keys(yaml.compose(Path(file).read_bytes(), yaml.SafeLoader), file)
        if self.run_config.get("data"):
            self._fill_in_from_data(self.run_config)

    def _fill_in_from_data(self, config: Namespace) -> None:
        """Give the model the data's class count and image shape, and the Trainer the length of its rounds."""
        parser = internals.parser_of(self)
        data = parser.instantiate_classes(Namespace(data=config.data.clone())).data
        vars(self).pop("config_dump", None)  # Lightning's copy for the checkpoint predates these values.
        arguments = config.model.get("init_args", {})
        for name in _FROM_DATA:
            if name in arguments and arguments[name] is None and hasattr(data, name):
                value = getattr(data, name)
                arguments[name] = list(value) if isinstance(value, tuple) else value
        trainer = config.trainer
        listed = trainer.callbacks if isinstance(trainer.callbacks, list) else [trainer.callbacks]
        if config.get("ckpt_path") and any(getattr(x, "class_path", "").endswith(".Retrain") for x in listed):
            # Lightning has taken the model's arguments from the checkpoint, and classes may have come or gone since.
            for given in (arguments, config.model.get("dict_kwargs", {})) if self.subcommand == "fit" else ():
                if "num_classes" in given:
                    given["num_classes"] = getattr(data, "num_classes", given["num_classes"])
        if getattr(data, "num_rounds", 1) > 1 and trainer.max_epochs is None and trainer.max_steps == -1:
            trainer.max_epochs = data.num_rounds * data.epochs_per_round

    def fit(self, **kwargs: Any) -> None:
        try:
            self.trainer.fit(**kwargs)
        finally:
            saver: Any = self.trainer.checkpoint_callback
            saved = getattr(saver, "last_model_path", "") or getattr(saver, "best_model_path", "")
            if self.trainer.interrupted and self.trainer.is_global_zero and saved:
                print(f"To resume, repeat the command with --ckpt_path {shlex.quote(saved)}", file=sys.stderr)

    def after_instantiate_classes(self) -> None:
        if self.subcommand not in (None, "fit") and self.run_config.get("ckpt_path") is None:
            warnings.warn(f"With no --ckpt_path, {self.subcommand} runs an untrained model.", stacklevel=1)


def on_one_device(command: str) -> dict[str, Any]:
    """The arguments of `NnlabCLI` for a command that makes many runs."""
    return {"trainer_defaults": {"devices": 1}, "parser_kwargs": {"prog": f"nnlab {command}"}}


def build_cli(args: ArgsType, run: bool = False, **kwargs: Any) -> NnlabCLI:
    """Parse `args` and build `.model`, `.datamodule` and `.trainer`. `kwargs` go to LightningCLI.

    With `run=False`, `args` is a list such as `["--config", "a.yaml", "--model.lr=0.1"]` or a config as a
    dict, and nothing is trained. With `run=True` it starts with a subcommand, which is then run.

    >>> cli = build_cli(["--model=ImageClassifier", "--model.network=logistic", "--data=DigitsData"])
    >>> cli.model.network.head
    Linear(in_features=64, out_features=10, bias=True)
    """
    return NnlabCLI(args, run, **kwargs)
