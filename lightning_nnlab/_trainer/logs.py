"""Writing to every logger of a Trainer. `pl_module.log` would drop or misdate values logged now and then."""

import io
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from pytorch_lightning import Trainer

from lightning_nnlab._trainer import loop

if TYPE_CHECKING:
    from PIL.Image import Image

Charts = Mapping[str, list[str]]
"""Chart titles, each with the regular expressions of the tags that it shows."""


def scalars(trainer: Trainer, summary: Mapping[str, float], detail: Mapping[str, float]) -> None:
    """Log both at Lightning's own step. `summary` can also be monitored by other callbacks."""
    trainer.callback_metrics.update(
        {tag: torch.tensor(float(x), dtype=torch.float32) for tag, x in summary.items()}
    )
    if trainer.is_global_zero and (summary or detail):
        for logger in trainer.loggers:
            logger.log_metrics({**summary, **detail}, step=_step(trainer))


def writers(trainer: Trainer) -> list[Any]:
    """The TensorBoard writers. Ranks other than 0 have none."""
    if not trainer.is_global_zero:
        return []
    boards = [
        x for x in trainer.loggers if any(kind.__name__ == "TensorBoardLogger" for kind in type(x).__mro__)
    ]
    return [board.experiment for board in boards]  # type: ignore[attr-defined]


def image(trainer: Trainer, tag: str, picture: "Image") -> None:
    """Log a picture. `add_image` would spend five times as long, on conversions and compression."""
    from tensorboard.compat.proto.summary_pb2 import Summary

    picture.save(png := io.BytesIO(), "PNG", compress_level=1)
    encoded = Summary.Image(width=picture.width, height=picture.height, encoded_image_string=png.getvalue())
    for writer in writers(trainer):
        writer._get_file_writer().add_summary(
            Summary(value=[Summary.Value(tag=tag, image=encoded)]), _step(trainer)
        )


def text(trainer: Trainer, tag: str, markdown: str) -> None:
    for writer in writers(trainer):
        writer.add_text(tag, markdown, _step(trainer))


def dashboard(trainer: Trainer, sections: Mapping[str, Charts]) -> None:
    """Write the Custom Scalars page. TensorBoard shows only the last layout, so this is called once."""
    layout = {
        name: {title: ["Multiline", tags] for title, tags in charts.items()}
        for name, charts in sections.items()
    }
    for writer in writers(trainer):
        writer.add_custom_scalars(layout)


def _step(trainer: Trainer) -> int:
    """Between batches Lightning has already counted on, and what is logged belongs to the step before."""
    in_step = loop.in_batch(trainer) or (trainer.validating and trainer.state.fn == "fit")
    return loop.step(trainer) if in_step else max(0, loop.step(trainer) - 1)
