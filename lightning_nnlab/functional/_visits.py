"""The batches of an epoch in progress: held as they come, and compressed in bulk."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_nnlab.functional import _beliefs
from lightning_nnlab.functional._beliefs import Beliefs

Table = dict[str, Tensor]
"""Columns of one length."""

_RAW_ELEMENTS = 2**20
_RAW_BATCHES = 256


def take(table: Table, rows: Tensor | slice) -> tuple[Beliefs, Tensor]:
    """The predictions and labels in these rows."""
    return Beliefs(table["log_p"], table.get("classes")).rows(rows), table["labels"][rows]


def passes(ids: Tensor) -> Iterator[Tensor]:
    """The positions of each id's first visit, then of its second, for as long as most of the ids have one."""
    ordered, order = ids.sort(stable=True)
    starts = torch.nn.functional.pad(ordered[1:] != ordered[:-1], (1, 0), value=True)
    del ordered
    if starts.all():
        yield order
        return
    starts = starts.nonzero()[:, 0]
    lengths = starts.diff(append=torch.tensor([len(ids)]))
    for visit in range(int(lengths.median())):
        yield order[starts[lengths > visit] + visit]


def _join(tables: list[Table]) -> Table:
    """One table. The parts are emptied column by column, so that no second copy of them all exists."""
    return {name: torch.cat([table.pop(name) for table in tables]) for name in list(tables[0])}


def _on_cpu(table: Table) -> Table:
    return {name: column.cpu() for name, column in table.items()}


class Visits:
    """Batches move from `add` through `collect` to `accept`. Between those two, ranks can exchange them."""

    def __init__(self, expected_samples: int) -> None:
        self.expected_samples = expected_samples
        self.classes = 0
        self.non_finite = 0
        """How many rows have been skipped for NaN or infinity."""
        self._raw: list[tuple[Tensor, Tensor, Tensor, Tensor | None, int]] = []
        self._raw_elements = 0
        self._compressed: list[Table] = []
        self._accepted: list[Table] = []

    def __len__(self) -> int:
        """The rows accepted."""
        return sum(len(table["ids"]) for table in self._accepted)

    def add(self, ids: Tensor, logits: Tensor, labels: Tensor, marks: Tensor | None, time: int = 0) -> None:
        """Keep `logits`, which nobody may change, on their device. `time` orders the visits of several ranks."""
        if logits.shape[1] != self.classes:
            self._raw, self._compressed, self._accepted, self.classes = [], [], [], logits.shape[1]
        self._raw.append((ids.clone(), logits, labels.clone(), marks, time))
        self._raw_elements += logits.numel()
        if self._raw_elements >= _RAW_ELEMENTS or len(self._raw) >= _RAW_BATCHES:
            self._compress()

    def collect(self) -> Table:
        """Hand over the usable rows added since the last call, on the CPU."""
        self._compress()
        if not self._compressed:
            return {}
        tables, self._compressed = self._compressed, []
        table = _on_cpu(_join(tables))
        labelled = (table["labels"] >= 0) & (table["labels"] < self.classes)
        finite = ~table["log_p"][:, 0].isnan()
        usable = labelled & finite
        if not usable.all():
            table = {name: column[usable] for name, column in table.items()}
        return table | {"tally": torch.tensor([self.classes, int((labelled & ~finite).count_nonzero())])}

    def accept(self, tables: list[Table], ignored: Sequence[int] = ()) -> None:
        """Take what `collect` gave, here and on any other ranks, but for the rows with an `ignored` label."""
        if not (tables := [table for table in tables if table]):
            return
        for table in tables:
            self.classes, skipped = table.pop("tally").tolist()
            self.non_finite += skipped
        if any("classes" in table for table in [*tables, *self._accepted[:1]]):
            self.shorten(*tables, *self._accepted)
        table = _join(tables) if len(tables) > 1 else tables[0]
        time = table.pop("time")
        if len(tables) > 1:
            order = time.argsort(stable=True)
            table = {name: column[order] for name, column in table.items()}
        if ignored:
            wanted = ~torch.isin(table["labels"], torch.tensor(ignored, dtype=torch.int32))
            table = {name: column[wanted] for name, column in table.items()}
        if len(table["ids"]):
            self._accepted.append(table)

    def drain(self) -> Table:
        """Hand over everything, in the order in which it came."""
        self.accept([self.collect()])
        tables, self._accepted = self._accepted, []
        return _join(tables) if tables else {}

    def distinct(self) -> int:
        """How many samples the accepted rows are of."""
        return len(torch.cat([table["ids"] for table in self._accepted]).unique()) if self._accepted else 0

    @staticmethod
    def shorten(*tables: Table) -> None:
        """Keep only the likeliest classes, in those of the tables that have them all."""
        for table in tables:
            if "classes" not in table:
                rows = list(_beliefs.chunks(*table["log_p"].shape)) or [slice(0)]
                parts = [_beliefs.truncated(*take(table, at)) for at in rows]
                table["log_p"], table["classes"] = map(torch.cat, zip(*parts, strict=True))

    def state_dict(self) -> dict[str, Any]:
        self._compress()
        lists = {"compressed": self._compressed, "accepted": self._accepted}
        state = {name: [_on_cpu(table) for table in tables] for name, tables in lists.items()}
        return state | {"counts": (self.expected_samples, self.classes, self.non_finite)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.expected_samples, self.classes, self.non_finite = state["counts"]
        self._raw, self._raw_elements, self._accepted = [], 0, [_on_cpu(table) for table in state["accepted"]]
        self._compressed = [_on_cpu(table) for table in state["compressed"]]
        self.accept([self.collect()])

    def _compress(self) -> None:
        if not self._raw:
            return
        (ids, logits, labels, marks, times), self._raw, self._raw_elements = (
            zip(*self._raw, strict=True),
            [],
            0,
        )
        sizes = torch.tensor([len(part) for part in ids])
        table = {
            "ids": torch.cat(ids).long(),
            "labels": torch.cat(labels).clamp_(-1, self.classes).int(),
            "time": torch.tensor(times, dtype=torch.int32).repeat_interleave(sizes),
        }
        if all(part is None for part in marks):
            table["marks"] = torch.zeros(len(table["ids"]), dtype=torch.bool)
        else:
            pairs = zip(marks, ids, strict=True)
            table["marks"] = torch.cat(
                [torch.zeros_like(x) if part is None else part for part, x in pairs]
            ).bool()
        joined, whole = (
            torch.cat(logits),
            _beliefs.fits_whole(max(self.expected_samples, len(self)), self.classes),
        )
        given = table["labels"].clamp(0, self.classes - 1).to(joined.device, non_blocking=True)
        table["log_p"], classes = _beliefs.from_logits(joined, given, whole=whole)
        if classes is not None:
            table["classes"] = classes
        self._compressed.append(table)
