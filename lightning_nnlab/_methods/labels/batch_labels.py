"""The ids and labels of a batch, and the reasons for which a run's labels cannot be checked."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from lightning_nnlab._lightning.data import batch_fields, loader_tap
from lightning_nnlab._methods.labels.tasks import TASKS, Task
from lightning_nnlab._torch.modules import select

NO_LOGITS = (
    "no layer's output is trained towards the batch's labels",
    "Let a module return the logits, and name the labels that the loss uses with target=",
)
MIXED = (
    "the loss mixes labels, as mixup and soft labels do",
    "That could not be switched off for an extra pass, so call trainer.validate(model, train_loader) to check them",
)


class Unusable(ValueError):
    """This set-up cannot be followed. The message has the remedy."""


class OtherTask(Unusable):
    """The run is sound, but its labels are not of a known kind. The arguments are why, and what to do."""

    def __str__(self) -> str:
        return ". ".join(self.args)


class NoTask(Unusable):
    """The run has no labels that someone could have got wrong."""


class Labelled(NamedTuple):
    ids: Tensor
    readings: list[Task]
    """The labels, as each task that they could be of."""
    marks: Tensor | None
    """Which samples `LabelNoise` changed."""
    names: dict[int, str]
    """String ids, by the hashes by which they are followed."""


def layers(model: nn.Module, chosen: str | None) -> dict[str, nn.Module]:
    """Those that may give the logits."""
    if chosen is None:
        return dict(model.named_modules())
    try:
        wanted = set(map(id, select(model, chosen).values()))
    except ValueError as error:
        raise Unusable(str(error).replace("modules=", "logits=", 1)) from None
    return {name: x for name, x in model.named_modules() if id(x) in wanted}


def read(
    part: loader_tap.Samples, place: batch_fields.Place, sample_id: batch_fields.Field, task: str | None
) -> Labelled:
    """The labels are read as those of `task` if they can be, and otherwise as those of every task."""
    field = batch_fields.labels_at(part.batch, place)
    known = None if task is None else TASKS[task].of(field, part.batch)
    found = [known] if known is not None else [kind.of(field, part.batch) for kind in TASKS.values()]
    if not (readings := [labels for labels in found if labels is not None]):
        raise NoTask(f"the targets, of shape {tuple(field.shape)}, are not labels")
    keys, names = part.ids(sample_id)
    if len(keys) != len(field):
        raise OtherTask(
            f"the batch has {len(field)} labels for {len(keys)} samples, so they cannot be matched",
            "Put an id for each label in the batch, and name that field with sample_id=",
        )
    marks = None
    if part.batch is not part.original and len(field):
        before = batch_fields.labels_at(part.original, place).cpu()  # some batches go to the device in place
        marks = ((field.cpu() != before) & ~before.isnan()).reshape(len(field), -1).any(1)
    return Labelled(
        torch.from_numpy(keys), readings, marks, dict(zip(keys.tolist(), names, strict=True)) if names else {}
    )


def refuse_language_models(model: nn.Module, task: str, classes: int) -> None:
    """They choose among the rows of one of their own embeddings. Two rows are a BERT's kinds of sentence."""
    sizes = (x.num_embeddings for x in model.modules() if isinstance(x, nn.Embedding))
    if task == "tokens" and classes > 2 and classes in sizes:
        raise NoTask("a language model has no labels")
