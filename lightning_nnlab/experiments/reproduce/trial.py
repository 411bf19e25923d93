"""One fit of an experiment, from its config to the record of everything that it logged."""

import io
import json
import shutil
import time
import warnings
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import TensorBoardLogger

import lightning_nnlab
from lightning_nnlab import data, models
from lightning_nnlab.experiments.fields import assign
from lightning_nnlab.experiments.reproduce import probes
from lightning_nnlab.experiments.reproduce.classifier import Classifier
from lightning_nnlab.experiments.reproduce.plan import Config
from lightning_nnlab.experiments.reproduce.sources import RealImages, Sources
from lightning_nnlab.experiments.runner import StopOnDivergence, only_warnings

Record = dict[str, Any]
"""`curves` has each tag's values by step, and `final` its last one, with the closing validation and test."""

_TRAINER = {
    "accelerator": "cpu",
    "check_val_every_n_epoch": 10**6,  # the closing validation is enough, unless a study draws the curve
    "num_sanity_val_steps": 0,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class _Recorder(TensorBoardLogger):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, "", "", default_hp_metric=False)
        self.curves: dict[str, dict[int, float]] = {}

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        super().log_metrics(metrics, step)
        for tag, value in metrics.items():
            if "_layers/" not in tag:
                self.curves.setdefault(tag, {})[step or 0] = float(value)


@dataclass
class Trial:
    config: Config
    seed: int
    sources: Sources
    topic: Path
    place: Path
    save_weights: bool

    @property
    def result(self) -> Path:
        return self.topic / self.place / "result.json"

    def inputs(self) -> dict[str, Any]:
        """What a stored result must have been run with, to be kept."""
        return {"config": self.config, "seed": self.seed, "cifar10_folder": self.sources.cifar10}

    def run(self) -> None:
        shutil.rmtree(self.result.parent, ignore_errors=True)  # the logs of an interrupted attempt
        threads, start = torch.get_num_threads(), time.process_time()
        torch.set_num_threads(1)  # so that the figures do not depend on --jobs
        try:
            # The monitors' findings are in TensorBoard, and many of these runs are meant to go wrong.
            with only_warnings(), redirect_stdout(io.StringIO()):
                warnings.simplefilter("ignore", lightning_nnlab.NNLabWarning)
                record = self._fit()
        finally:
            torch.set_num_threads(threads)
        draft = self.result.with_suffix(".part")
        record |= {"inputs": self.inputs(), "cpu_seconds": time.process_time() - start}
        draft.write_text(json.dumps(record), encoding="utf-8")
        draft.replace(self.result)

    def _fit(self) -> Record:
        sections = self._sections()
        seed = pl.seed_everything(self.seed + sections.get("seed_offset", 0), verbose=False)
        model_args, data_args, options = sections["model"], sections["data"], _TRAINER | sections["trainer"]
        if "class" in data_args:
            datamodule = getattr(data, data_args.pop("class"))(**data_args)
            model = getattr(models, model_args.pop("class"))(**model_args)
        else:
            datamodule = RealImages(self.sources, seed=seed, **data_args)
            model_args |= {"num_classes": datamodule.num_classes, "image_shape": datamodule.image_shape}
            model = Classifier(**model_args)
            options.setdefault("max_epochs", datamodule.epochs)
        callbacks: list[pl.Callback] = [StopOnDivergence()]
        for name, arguments in sections["callbacks"].items():
            if arguments is not None:
                kind = getattr(lightning_nnlab if name in lightning_nnlab.__all__ else probes, name)
                callbacks.append(callback := kind(**arguments))
                if hasattr(callback, "seed"):
                    callback.seed += self.seed
        logger = _Recorder(self.result.parent)
        trainer = pl.Trainer(logger=logger, callbacks=callbacks, **options)
        trainer.fit(model, datamodule=datamodule)
        curves = {tag: dict(curve) for tag, curve in logger.curves.items()}
        trainer.validate(model, datamodule=datamodule, verbose=False)
        trainer.test(model, datamodule=datamodule, verbose=False)
        if self.save_weights:
            trainer.save_checkpoint(self.result.with_name("weights.ckpt"), weights_only=True)
        final = {tag: curve[max(curve)] for tag, curve in logger.curves.items()}
        return {"curves": curves, "final": final | {"parameters": sum(p.numel() for p in model.parameters())}}

    def _sections(self) -> dict[str, Any]:
        """The config as nested dicts. `weights:STUDY/ARM` becomes the checkpoint of that run with this seed."""
        sections: dict[str, Any] = {"model": {}, "data": {}, "trainer": {}, "callbacks": {}}
        for key, value in json.loads(json.dumps(self.config)).items():
            if isinstance(value, str) and value.startswith("weights:"):
                source = value.removeprefix("weights:")
                value = self.topic / source / f"seed_{self.seed}" / "weights.ckpt"
                if not value.exists():
                    raise FileNotFoundError(
                        f"This study needs the weights from {source.split('/')[0]}: run that too"
                    )
            assign(sections, key.split("."), value, key)
        return sections
