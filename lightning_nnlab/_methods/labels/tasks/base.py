"""What the monitor and the tracker need to know about a kind of label."""

from collections.abc import Collection
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from lightning_nnlab._methods.labels import probabilities
from lightning_nnlab._methods.labels.epoch_buffer import EpochBuffer, Table, take
from lightning_nnlab._methods.labels.scores import LabelScores
from lightning_nnlab._torch.devices import upload

_TOLERATED = 0.15


class LogitGradient(NamedTuple):
    """What the loss did to each row of a tensor. All are on its device."""

    pulled: Tensor
    """The row got a gradient."""
    off_label: Tensor
    """It was pushed towards something other than its label alone."""
    masked: Tensor
    """It did not fit its label, and the loss left it alone."""

    def is_of_logits(self) -> bool | None:
        """Whether the rows are being trained towards their labels. `None` if they got no usable gradient."""
        pulled = int(self.pulled.count_nonzero())
        return int(self.off_label.count_nonzero()) <= _TOLERATED * pulled if pulled else None


class Task:
    """An instance is one batch's labels, on the CPU. The class methods are for the rows that the tracker keeps.

    The methods here are for labels that are class indices, and for rows that hold log-probabilities.
    """

    name: ClassVar[str]
    unit: ClassVar[str]
    """What the summary calls the things that the table ranks."""
    has_logits: ClassVar[bool] = True
    """If so, a softmax or sigmoid of them is not the output to read."""
    doubted: ClassVar[str] = "disputed"
    """Or `"flagged"`: the labels whose being fitted shows that the network memorises."""
    is_probed_whole: ClassVar[bool] = True
    may_move: ClassVar[bool] = False
    """Whether augmentation can change the labels."""
    mixing: ClassVar[float] = 0.25
    """A row is off its label if another class is pulled up by this share of its own pull."""
    is_mixed = False
    """Whether some label has weight on a second class, so that it may not even be its own sample's."""

    def __init__(self, labels: Tensor) -> None:
        self.labels = labels

    @classmethod
    def of(cls, field: Tensor, batch: Any = None) -> "Task | None":
        """`None` if this field of the batch cannot be the task's labels. The step may edit it, so it is copied."""
        raise NotImplementedError

    def variants(self, output: Tensor) -> tuple[bool, ...]:
        """A task may have two ways of reading an output."""
        return (False,)

    def outputs(self, output: Tensor, variant: bool) -> Tensor | None:
        """A layer's output with the samples first and any classes last, if its shape goes with the labels."""
        raise NotImplementedError

    def width(self, outputs: Tensor) -> int:
        """How many classes, tags or columns they are of."""
        return max(2, outputs.shape[-1]) if outputs.ndim > 1 else 2

    def probed(self, output: Tensor, variant: bool) -> Tensor | None:
        """A bounded number of the rows of `outputs`, on which to test whether they are the logits."""
        return self.outputs(output, variant)

    @property
    def probed_labels(self) -> Tensor:
        return self.labels

    def gradient(self, rows: Tensor, gradient: Tensor) -> LogitGradient:
        """What the loss did to the probed rows."""
        logits, gradient = probabilities.two_sided(rows).float(), gradient.float()
        if gradient.shape != logits.shape:
            gradient = torch.stack([-gradient.flatten(), gradient.flatten()], 1)
        labels = upload(self.probed_labels, logits.device)
        valid = (labels >= 0) & (labels < logits.shape[1])
        column = (labels * valid)[:, None]
        own, other = gradient.gather(1, column)[:, 0], gradient.scatter(1, column, torch.inf).amin(1)
        size = gradient.abs().amax(1)
        pulled = (size > 0) & size.isfinite()
        # Label smoothing pushes a row that fits too well back, and a little towards every class. Neither is mixing.
        fits = valid & (logits.softmax(1).gather(1, column)[:, 0] >= 0.5)
        straight = valid & (own < 0) & (other > self.mixing * own)
        return LogitGradient(pulled, pulled & ~fits & ~straight, valid & ~fits & (size == 0))

    def agreement(self, rows: Tensor) -> float:
        """The share of the probed rows that predict their labels. It is negative if they cannot be predictions."""
        logits, labels = probabilities.two_sided(rows), self.probed_labels
        if (labels >= logits.shape[1]).float().mean() > 0.5:  # a few may be an `ignore_index`
            return -1.0
        return float((logits.argmax(1).cpu() == labels).float().mean())

    def record(
        self,
        visits: EpochBuffer,
        ids: Tensor,
        outputs: Tensor,
        marks: Tensor | None,
        time: int,
        ignored: Collection[int] = (),
    ) -> None:
        """Add a row for each sample, without waiting for the device. The loss passes over `ignored` classes."""
        raise NotImplementedError

    @classmethod
    def prepare(cls, seen: Table) -> float:
        """Complete an epoch's rows before they are taken in, and give a factor for the epoch's weight."""
        return 1.0

    @classmethod
    def blend(cls, old: Table, new: Table, share: Tensor, is_first: Tensor, classes: int) -> Table:
        """The running means of the task's own columns, after a visit that has this `share` of the weight."""
        before, latest = take(old, slice(None))[0], take(new, slice(None))[0]
        if before.classes is not None and latest.classes is not None:
            before = before._replace(classes=torch.where(is_first[:, None], latest.classes, before.classes))
        log_p, listed = probabilities.mixed(before, latest, share)
        return {"log_p": log_p} if listed is None else {"log_p": log_p, "classes": listed}

    @classmethod
    def judge(cls, table: Table, classes: int) -> LabelScores:
        """`correct` says which labels the latest visit fitted, unless the samples are held out."""
        raise NotImplementedError

    @classmethod
    def columns(cls, table: Table, classes: int) -> Table:
        """`given`, `suggested` and any further fields of `LabelIssues`, for rows that have been judged."""
        return {"given": table["labels"].long(), "suggested": table["suggested"].long()}


def whole_numbers(field: Tensor) -> Tensor | None:
    """A copy on the CPU as int64, unless the field has fractions."""
    field = field.cpu()
    return None if field.is_floating_point() and field.frac().any() else field.to(torch.int64, copy=True)


def digest(values: Tensor) -> Tensor:
    """For each row of integers, a number in [0, 2³¹) that changes if they do. Zeros at the end make no difference."""
    places = torch.arange(1, values.shape[1] + 1) * 48271 % 65537
    return (values * (places * places % 1_000_003 + 1)).sum(1) % (2**31 - 1)
