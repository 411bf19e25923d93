"""The batches of an epoch in progress: held as they come, and compressed in bulk."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_nnlab._methods.labels import probabilities
from lightning_nnlab._methods.labels.probabilities import ClassProbabilities
from lightning_nnlab._torch import sets
from lightning_nnlab._torch.devices import upload

Table = dict[str, Tensor]
"""Columns of one length."""

_RAW_ELEMENTS = 2**19
_RAW_BATCHES = 256
_PADDING = 4096  # room for the samples that a distributed sampler repeats


def take(table: Table, rows: Tensor | slice) -> tuple[ClassProbabilities, Tensor]:
    """The predictions and labels in these rows."""
    return ClassProbabilities(table["log_p"], table.get("classes")).rows(rows), table["labels"][rows]


def is_among(ids: Tensor, others: Tensor) -> Tensor:
    return torch.from_numpy(sets.is_among(ids.numpy(), others.numpy()))


def passes(ids: Tensor) -> Iterator[Tensor]:
    """The positions of each id's first visit, then of its second, for as long as most of the ids have one."""
    order = torch.from_numpy(ids.numpy().argsort(kind="stable"))  # torch's sort needs three times the memory
    starts = torch.ones(len(ids), dtype=torch.bool)
    for at in probabilities.chunks(len(ids) - 1, 4):
        starts[1:][at] = ids[order[1:][at]] != ids[order[:-1][at]]
    if 2 * int(starts.count_nonzero()) > len(ids):
        order = order if starts.all() else order[starts]
        yield order
        return
    starts = starts.nonzero()[:, 0]
    lengths = starts.diff(append=torch.tensor([len(ids)]))
    for visit in range(int(lengths.median())):
        yield order[starts[lengths > visit] + visit]


def shorten(table: Table) -> None:
    """Keep only the likeliest classes, if the table has them all."""
    if table and "classes" not in table:
        rows = list(probabilities.chunks(*table["log_p"].shape)) or [slice(0)]
        parts = [probabilities.truncated(*take(table, at)) for at in rows]
        table["log_p"], table["classes"] = map(torch.cat, zip(*parts, strict=True))


def widen(*tables: Table) -> None:
    """Pad the inputs of a regression with zeros, since their number may differ from batch to batch."""
    holders = [table for table in tables if "inputs" in table]
    width = max((table["inputs"].shape[1] for table in holders), default=0)
    for table in holders:
        if missing := width - table["inputs"].shape[1]:
            table["inputs"] = torch.nn.functional.pad(table["inputs"], (0, missing))


def _on_cpu(table: Table) -> Table:
    return {name: column.to("cpu", copy=True) for name, column in table.items()}


class _Pile:
    """A table that grows in place. Kept as many small tensors, it fragments the heap to five times its size."""

    def __init__(self) -> None:
        self.columns: Table = {}
        self.count = 0

    def view(self) -> Table:
        return {name: column[: self.count] for name, column in self.columns.items()}

    def add(self, table: Table, room: int = 0) -> None:
        if not table:
            return
        if self.columns and ("classes" in table) != ("classes" in self.columns):
            self.columns = self.view()
            shorten(self.columns)
            shorten(table)
        widen(self.columns, table)
        end = self.count + len(table["ids"])
        for name, part in table.items():
            old = self.columns.get(name, part[:0])
            if end > len(old) or name not in self.columns:
                self.columns[name] = part.new_empty(max(end, room, 2 * len(old)), *part.shape[1:])
                self.columns[name][: self.count] = old[: self.count]
            self.columns[name][self.count : end] = part
        self.count = end


class EpochBuffer:
    """Batches move from `add` through `collect` to `accept`. Between those two, ranks can exchange them."""

    _compressed: _Pile
    _accepted: _Pile

    def __init__(self, expected_samples: int, task: str) -> None:
        self.expected_samples, self.task = expected_samples, task
        self.classes = 0
        self.non_finite = 0
        """How many rows have been skipped for NaN or infinity."""
        self.clear()

    def __len__(self) -> int:
        """The rows accepted."""
        return self._accepted.count

    def add(self, ids: Tensor, logits: Tensor, labels: Tensor, marks: Tensor | None, time: int = 0) -> None:
        """Keep `logits`, which nobody may change, on their device. `time` orders the visits of several ranks."""
        self._expect(logits.shape[1])
        self._raw.append((ids.clone(), logits, labels.clone(), marks, time))
        self._raw_elements += logits.numel()
        if self._raw_elements >= _RAW_ELEMENTS or len(self._raw) >= _RAW_BATCHES:
            self._compress()

    def add_rows(self, ids: Tensor, rows: Table, classes: int, marks: Tensor | None, time: int) -> None:
        """Keep rows that a task has made, where they are. A negative entry in `labels` leaves its row out."""
        self._expect(classes)
        marks = torch.zeros(len(ids), dtype=torch.bool) if marks is None else marks
        times = torch.full((len(ids),), time, dtype=torch.int32)
        self._compressed.add(rows | {"ids": ids.long(), "marks": marks, "time": times})

    def collect(self) -> Table:
        """Hand over the usable rows added since the last call, on the CPU."""
        self._compress()
        table, self._compressed = {name: x.cpu() for name, x in self._compressed.view().items()}, _Pile()
        if not table:
            return {}
        labelled = table["labels"] >= 0
        finite = ~table["log_p"][:, 0].isnan()
        if not (usable := labelled & finite).all():
            table = {name: column[usable] for name, column in table.items()}
        return table | {"tally": torch.tensor([self.classes, int((labelled & ~finite).count_nonzero())])}

    def accept(self, tables: list[Table], ignored: Sequence[int] = ()) -> None:
        """Take what `collect` gave, here and on any other ranks, but for the rows with an `ignored` label."""
        if not (tables := [table for table in tables if table]):
            return
        for table in tables:
            self.classes, skipped = table.pop("tally").tolist()
            self.non_finite += skipped
        table = tables[0]
        if len(tables) > 1:
            widen(*tables)
            order = torch.cat([part["time"] for part in tables]).argsort(stable=True)
            table = {name: torch.cat([part[name] for part in tables])[order] for name in table}
        del table["time"]
        if ignored and self.task == "classes":
            wanted = ~torch.isin(table["labels"], torch.tensor(ignored, dtype=torch.int32))
            table = {name: column[wanted] for name, column in table.items()}
        self._accepted.add(table, self.expected_samples + _PADDING)

    def drain(self) -> Table:
        """Hand over everything, in the order in which it came."""
        self.accept([self.collect()])
        table, self._accepted = self._accepted.view() if len(self) else {}, _Pile()
        return table

    def keep(self, ids: Tensor) -> None:
        """Drop the accepted rows of all other samples."""
        if len(self) and not (is_kept := is_among((table := self._accepted.view())["ids"], ids)).all():
            self._accepted = _Pile()
            self._accepted.add({name: column[is_kept] for name, column in table.items()})

    def ids(self) -> Tensor:
        """Of the accepted rows."""
        return self._accepted.view().get("ids", torch.empty(0, dtype=torch.int64))

    def distinct(self) -> int:
        """How many samples the accepted rows are of."""
        return len(np.unique(self.ids().numpy()))

    def state_dict(self) -> dict[str, Any]:
        self._compress()
        return {
            "compressed": _on_cpu(self._compressed.view()),
            "accepted": _on_cpu(self._accepted.view()),  # a view would be saved with all the room behind it
            "counts": (self.expected_samples, self.classes, self.non_finite),
            "task": self.task,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.expected_samples, self.classes, self.non_finite = state["counts"]
        self.task = state.get("task", "classes")
        self.clear()
        self._accepted.add(_on_cpu(state["accepted"]), self.expected_samples + _PADDING)
        if (waiting := _on_cpu(state["compressed"])) and "task" not in state:  # format 1 marks them otherwise
            waiting["labels"].masked_fill_(waiting["labels"] >= self.classes, -1)
        self._compressed.add(waiting)
        self.accept([self.collect()])

    def _expect(self, classes: int) -> None:
        if classes != self.classes:
            self.classes = classes
            self.clear()

    def clear(self) -> None:
        self._raw: list[tuple[Tensor, Tensor, Tensor, Tensor | None, int]] = []
        self._raw_elements = 0
        self._compressed, self._accepted = _Pile(), _Pile()

    def _compress(self) -> None:
        if not self._raw:
            return
        ids, logits, labels, marks, times = zip(*self._raw, strict=True)
        self._raw, self._raw_elements = [], 0
        sizes = torch.tensor([len(part) for part in ids])
        given = torch.cat(labels)
        table = {
            "ids": torch.cat(ids).long(),
            "labels": given.masked_fill_(given >= self.classes, -1).clamp_(min=-1).int(),
            "time": torch.tensor(times, dtype=torch.int32).repeat_interleave(sizes),
        }
        if all(part is None for part in marks):
            table["marks"] = torch.zeros(len(table["ids"]), dtype=torch.bool)
        else:
            pairs = zip(marks, ids, strict=True)
            table["marks"] = torch.cat([torch.zeros_like(x) if y is None else y for y, x in pairs]).bool()
        joined, whole = (
            torch.cat(logits),
            probabilities.fits_whole(max(self.expected_samples, len(self)), self.classes),
        )
        given = upload(table["labels"].clamp(min=0), joined.device)
        table["log_p"], classes = probabilities.from_logits(joined, given, whole=whole)
        if classes is not None:
            table["classes"] = classes
        self._compressed.add(table)
