"""Every private name of Lightning's that the package uses. `check` runs in each callback's `setup`."""

import copy
from contextlib import ExitStack
from operator import attrgetter
from typing import Any

import pytorch_lightning
import torch
from lightning_fabric.utilities.distributed import DistributedSamplerWrapper
from pytorch_lightning import Trainer
from pytorch_lightning.strategies import launchers
from pytorch_lightning.utilities import CombinedLoader

from lightning_nnlab._torch import internals as torch_internals
from lightning_nnlab._torch.internals import UnsupportedVersion, absent

_OF_THE_TRAINER = (
    *(f"fit_loop.{name}" for name in ("_skip_backward", "_data_fetcher", "_combined_loader")),
    *(f"fit_loop.epoch_loop.{name}" for name in ("_batches_that_stepped", "_should_accumulate")),
    *(
        f"fit_loop.epoch_loop.val_loop.{name}"
        for name in ("_seen_batches_per_dataloader", "_combined_loader")
    ),
    "_logger_connector.on_batch_start",
    "_checkpoint_connector.restore_training_state",
    "lightning_module._on_before_batch_transfer",
    "strategy._forward_redirection",
)
_OF_CALLBACKS = {
    "ModelCheckpoint": ("_every_n_train_steps", "_train_time_interval"),
    "StochasticWeightAveraging": ("_average_model",),
    "WeightAveraging": ("_average_model", "_swap_models"),
}

step = attrgetter("fit_loop.epoch_loop._batches_that_stepped")
"""Lightning's own x-axis: optimiser steps taken, counted once however many optimisers there are."""
only_forwards = attrgetter("fit_loop._skip_backward")
"""Whether this is the extra epoch that SWA adds for BatchNorm, in which nothing trains."""
current_load = attrgetter("fit_loop._data_fetcher")
"""An object that is replaced whenever Lightning calls `train_dataloader()`."""
combined_loader = attrgetter("fit_loop._combined_loader")
validation_loader = attrgetter("fit_loop.epoch_loop.val_loop._combined_loader")
evaluation_loader = attrgetter("_combined_loader")
"""Of an evaluation loop."""
logger_connector, checkpoint_connector = attrgetter("_logger_connector"), attrgetter("_checkpoint_connector")
average_of, swapper_of = attrgetter("_average_model"), attrgetter("_swap_models")
wrapped_sampler = attrgetter("dataset._sampler")
"""Of a `DistributedSamplerWrapper`."""


def check(trainer: Trainer) -> None:
    if names := torch_internals.missing(trainer.lightning_module):
        raise UnsupportedVersion("torch", torch.__version__, names)
    iter(loader := CombinedLoader([[0]], "max_size_cycle"))
    names = absent(trainer, *_OF_THE_TRAINER) + absent(loader, "_iterator._idx", "_mode")
    names += absent(DistributedSamplerWrapper([0], num_replicas=1, rank=0), "dataset._sampler")
    names += absent(launchers, "_MultiProcessingLauncher")
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        for kind in type(callback).__mro__:
            names += absent(callback, *_OF_CALLBACKS.get(kind.__name__, ()))
    if names:
        raise UnsupportedVersion("Lightning", pytorch_lightning.__version__, names)


def is_accumulating(trainer: Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._should_accumulate()


def is_sequential(combined: Any) -> bool:
    """Whether each batch is of one of its loaders."""
    return bool(combined._mode == "sequential")


def batches_fetched(trainer: Trainer) -> int:
    """In this epoch. For streams it is one ahead of training."""
    iterator = combined_loader(trainer)._iterator
    return 0 if iterator is None else iterator._idx


def unload_training_data(trainer: Trainer) -> None:
    trainer.fit_loop._combined_loader = None


def count_step(trainer: Trainer) -> None:
    trainer.fit_loop.epoch_loop._batches_that_stepped += 1


def spawns_workers(trainer: Trainer) -> bool:
    return type(trainer.strategy.launcher).__name__ == "_MultiProcessingLauncher"


def parser_of(cli: Any) -> Any:
    """The parser of a `LightningCLI`'s subcommand, or else its own."""
    if names := absent(cli, "_subcommand_parsers") if cli.subcommand else []:
        raise UnsupportedVersion("Lightning", pytorch_lightning.__version__, names)
    return cli._subcommand_parsers[cli.subcommand] if cli.subcommand else cli.parser


def saves_between_validations(checkpointer: Any) -> bool:
    return bool(checkpointer._every_n_train_steps or checkpointer._train_time_interval)


def transfer(trainer: Trainer, batch: Any) -> Any:
    """Take a training batch to the device, through the module's hooks."""
    batch = trainer.lightning_module._on_before_batch_transfer(trainer.precision_plugin.convert_input(batch))
    return trainer.strategy.batch_to_device(batch, dataloader_idx=0)


def call_through_wrapper(trainer: Trainer, method: str, batch: Any) -> Any:
    """Call a method of the module as if it were the `forward` of FSDP's wrapper."""
    strategy: Any = trainer.strategy
    return strategy._forward_redirection(strategy.model, trainer.lightning_module, method, batch)


def restore_validation_progress(trainer: Trainer, stack: ExitStack) -> None:
    validation = trainer.fit_loop.epoch_loop.val_loop
    for name in ("batch_progress", "_seen_batches_per_dataloader"):
        stack.callback(setattr, validation, name, copy.deepcopy(getattr(validation, name)))
