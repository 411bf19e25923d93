"""Writing to every logger of a Trainer. `pl_module.log` would drop or misdate values logged now and then."""

import re
from collections.abc import Mapping
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import torch
from fsspec.core import url_to_fs
from pytorch_lightning import Trainer

from lightning_nnlab._lightning import loop
from lightning_nnlab._report import loggers
from lightning_nnlab._report.charts import Picture
from lightning_nnlab._torch.random_state import borrowed_rng

Charts = Mapping[str, list[str]]
"""Chart titles, each with the regular expressions of the tags that it shows."""

_FOLDERS: "WeakKeyDictionary[Trainer, str]" = WeakKeyDictionary()


def as_metrics(values: Mapping[str, float]) -> dict[str, torch.Tensor]:
    return {tag: torch.tensor(float(x), dtype=torch.float32) for tag, x in values.items()}


def scalars(trainer: Trainer, summary: Mapping[str, float], detail: Mapping[str, float]) -> None:
    """Log both at Lightning's own step. `summary` can also be monitored by other callbacks."""
    trainer.callback_metrics.update(as_metrics(summary))
    if trainer.is_global_zero and (summary or detail):
        for logger in trainer.loggers:
            loggers.adapter(logger).scalars({**summary, **detail}, _step(trainer))


def viewers(trainer: Trainer) -> list[loggers.Adapter]:
    """The loggers that show pictures and text. Ranks other than 0 have none."""
    adapters = map(loggers.adapter, trainer.loggers if trainer.is_global_zero else ())
    return [x for x in adapters if x.shows_pictures]


def image(trainer: Trainer, tag: str, picture: Picture, *, upload: bool = True) -> None:
    """Log a picture. Without `upload` it stays out of the loggers that send it to a server."""
    with borrowed_rng():  # a client may draw names for its files
        for viewer in viewers(trainer):
            if upload or not viewer.uploads:
                viewer.image(tag, picture, _step(trainer))


def text(trainer: Trainer, tag: str, plain: str, markdown: str) -> None:
    with borrowed_rng():
        for viewer in viewers(trainer):
            viewer.text(tag, plain, markdown, _step(trainer))


def dashboard(trainer: Trainer, sections: Mapping[str, Charts]) -> None:
    """Write TensorBoard's Custom Scalars page. It shows only the last layout, so this is called once."""
    for viewer in viewers(trainer):
        viewer.dashboard(sections)


def folder(trainer: Trainer) -> str:
    """Where this run's files go: the folder of a TensorBoard or CSV logger, or else a new one. For rank 0."""
    if trainer not in _FOLDERS:
        adapters = [loggers.adapter(logger) for logger in trainer.loggers]
        own = next(filter(None, (x.folder() for x in adapters)), None)
        run_id = None if own else next(filter(None, (x.run_id() for x in adapters)), None)
        _FOLDERS[trainer] = own or _new_folder(trainer, run_id)
    return _FOLDERS[trainer]


def folder_in_use(trainer: Trainer) -> str | None:
    return _FOLDERS.get(trainer)


def _new_folder(trainer: Trainer, run_id: Any) -> str:
    root = f"{str(trainer.default_root_dir).rstrip('/')}/nnlab_logs"
    if run_id:
        return f"{root}/{re.sub(r'[^A-Za-z0-9_-]', '_', str(run_id))}"
    system, path = url_to_fs(root)
    names = (
        re.search(r"version_(\d+)/?$", x)
        for x in (system.ls(path, detail=False) if system.exists(path) else ())
    )
    numbers = count(max((int(match[1]) + 1 for match in names if match), default=0))
    while True:
        try:
            system.makedirs(f"{path}/{(name := f'version_{next(numbers)}')}", exist_ok=False)
        except FileExistsError:  # another run has just taken it
            continue
        return f"{root}/{name}"


def _step(trainer: Trainer) -> int:
    """Between batches Lightning has already counted on, and what is logged belongs to the step before."""
    in_step = loop.in_batch(trainer) or (trainer.validating and trainer.state.fn == "fit")
    return loop.step(trainer) if in_step else max(0, loop.step(trainer) - 1)
