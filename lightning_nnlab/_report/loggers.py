"""One adapter for each logger. They are matched by class name, since each namespace has its own classes."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from lightning_nnlab._report.charts import Picture


class Adapter:
    """Any logger takes scalars."""

    shows_pictures: ClassVar[bool] = False
    uploads: ClassVar[bool] = False
    """Whether what it is given may leave this machine."""

    def __init__(self, logger: Any) -> None:
        self.logger = logger

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        self.logger.log_metrics(dict(values), step=step)

    def image(self, tag: str, picture: Picture, step: int) -> None:
        pass

    def text(self, tag: str, plain: str, markdown: str, step: int) -> None:
        pass

    def dashboard(self, sections: Mapping[str, Mapping[str, list[str]]]) -> None:
        pass

    def folder(self) -> str | None:
        """The folder that it keeps for this run alone."""
        return None

    def run_id(self) -> Any:
        return self.logger.version if self.uploads else None


class _CSV(Adapter):
    def folder(self) -> str:
        return str(self.logger.log_dir).rstrip("/")


class _TensorBoard(_CSV):
    shows_pictures = True

    def image(self, tag: str, picture: Picture, step: int) -> None:
        self.logger.experiment.add_image(tag, picture, step, dataformats="HWC")

    def text(self, tag: str, plain: str, markdown: str, step: int) -> None:
        self.logger.experiment.add_text(tag, markdown, step)

    def dashboard(self, sections: Mapping[str, Mapping[str, list[str]]]) -> None:
        layout = {name: {title: ["Multiline", x[title]] for title in x} for name, x in sections.items()}
        self.logger.experiment.add_custom_scalars(layout)


class _Wandb(Adapter):
    shows_pictures = uploads = True

    def image(self, tag: str, picture: Picture, step: int) -> None:
        self.logger.log_image(tag, [picture], step=step)

    def text(self, tag: str, plain: str, markdown: str, step: int) -> None:
        self.logger.log_text(tag, columns=["summary"], data=[[x] for x in plain.splitlines()], step=step)


class _MLflow(Adapter):
    shows_pictures = uploads = True

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        """Lightning warns of any other character, such as the colon in `block:relu`."""
        renamed = {re.sub(r"[^\w/. -]", "_", x, flags=re.A).rstrip("/"): values[x] for x in values}
        super().scalars(renamed, step)

    def image(self, tag: str, picture: Picture, step: int) -> None:
        client, run = self.logger.experiment, self.logger.run_id
        client.log_image(run, picture, key=tag, step=step, synchronous=True)

    def text(self, tag: str, plain: str, markdown: str, step: int) -> None:
        self.logger.experiment.log_text(self.logger.run_id, markdown, f"{tag}.md")


class _Comet(Adapter):
    shows_pictures = uploads = True

    def image(self, tag: str, picture: Picture, step: int) -> None:
        self.logger.experiment.log_image(picture, name=tag, step=step)

    def text(self, tag: str, plain: str, markdown: str, step: int) -> None:
        self.logger.experiment.log_text(plain, step=step, metadata={"name": tag})


_ADAPTERS = {
    "CSVLogger": _CSV,
    "TensorBoardLogger": _TensorBoard,
    "WandbLogger": _Wandb,
    "MLFlowLogger": _MLflow,
    "CometLogger": _Comet,
}


def adapter(logger: Any) -> Adapter:
    known = (_ADAPTERS[kind.__name__] for kind in type(logger).__mro__ if kind.__name__ in _ADAPTERS)
    return next(known, Adapter)(logger)
