"""Following every training sample through a run, in memory that does not depend on the number of classes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_nnlab._methods.labels import probabilities
from lightning_nnlab._methods.labels.epoch_buffer import (
    EpochBuffer,
    Table,
    is_among,
    passes,
    shorten,
    take,
    widen,
)
from lightning_nnlab._methods.labels.scores import LabelScores
from lightning_nnlab._methods.labels.tasks import TASKS, Task
from lightning_nnlab._torch.checks import check_choice

_POWER = 8  # an epoch whose separation is a tenth lower counts 0.43 times as much
_FIRST_VISIT = 0.3
_ARRIVAL = 4
_STILL_LEARNING = 0.03
_REPLACED = 0.3  # when more of the labels than this change at once, the ids name other samples
NOTABLE = 0.01
"""Even clean labels can get this share flagged."""

_COLUMNS = {
    "labels": torch.int32,
    "marks": torch.bool,
    "weight": torch.float32,
    "visits": torch.int32,
    "margin": torch.float32,
    "confidence": torch.float32,
    "forgetting_events": torch.int16,
    "first_learned": torch.int16,
    "correct": torch.bool,
    "score": torch.float32,
    "suggested": torch.int32,
    "flagged": torch.bool,
}


class SampleDynamics(NamedTuple):
    """How training went for each sample. One that was never seen has 0 visits, NaN and -1."""

    visits: Tensor
    margin: Tensor
    """The mean of the given label's logit less the largest other: the area under the margin (Pleiss et al. 2020)."""
    confidence: Tensor
    """The mean probability of the given label (Swayamdipta et al. 2020)."""
    forgetting_events: Tensor
    """How often it went from fitted to not fitted (Toneva et al. 2019)."""
    first_learned: Tensor
    """The first epoch in which it was fitted, or -1."""


class EpochSummary(NamedTuple):
    """What `SampleTracker.end_epoch` found."""

    noise_rate: float
    """As in `LabelScores`. Also NaN while a weak network is still improving fast."""
    memorized: float
    """The share of the labels flagged before this epoch that the network has now fitted."""
    separation: float
    """Accuracy on the other labels, less `memorized`. It peaks as memorisation begins."""
    forgotten: float
    """The share of samples that were fitted at their last visit and are not now."""


class SampleTracker:
    """Find wrong labels from the logits of an ordinary training loop.

    It averages each sample's predicted distribution over the epochs. An epoch's weight is s⁸, where s is the
    network's accuracy on the labels that the average so far agrees with, less its accuracy on those it disputes.
    That is low while the network is still poor and low again once it memorises, so the weights find the window.
    `score_labels` then judges the averages.

    Args:
        expected_samples: With 13 to 256 classes, every class's probability is kept only while they fit in 50 MB.
            Say how many samples there are, and a first epoch of millions does not exceed that either.
        task: The kind of label, with the shapes of the logits and the labels: `"classes"` (n, k) and (n,);
            `"tokens"` (n, length, k) and (n, length); `"pixels"` (n, k, h, w) and (n, h, w); `"tags"` (n, k) and
            (n, k) of 0 and 1; `"regression"` (n,) or (n, columns) for both.

    >>> true, generator = torch.arange(300) % 3, torch.Generator().manual_seed(0)
    >>> given = torch.where(torch.arange(300) < 30, (true + 1) % 3, true)
    >>> tracker = SampleTracker()
    >>> for fitted in [true] * 3 + [given] * 20:  # the network learns, and then memorises
    ...     logits = 6 * torch.eye(3)[fitted] + torch.randn(300, 3, generator=generator)
    ...     tracker.update(torch.arange(300), logits, given)
    ...     summary = tracker.end_epoch()
    >>> tracker.ids[tracker.scores().flagged].tolist() == list(range(30)), round(summary.memorized, 1)
    (True, 1.0)
    """

    def __init__(self, expected_samples: int = 0, task: str = "classes") -> None:
        self.visits = EpochBuffer(expected_samples, check_choice("task", task, tuple(TASKS)))
        """What has been seen since the last `end_epoch`."""
        self.epochs = 0
        self.replacements = 0
        """In how many epochs in a row so many labels changed that the histories had to start again."""
        self.labels_move = False
        """Whether augmentation moves the masks, so that an edit to one cannot be noticed."""
        self._table: Table = {"ids": torch.empty(0, dtype=torch.int64)}
        self._noise_rate = math.nan
        self._disputed = 1.0
        self._classes = 0

    @property
    def ids(self) -> Tensor:
        """Every sample seen up to the last `end_epoch`, ascending."""
        return self._table["ids"]

    @property
    def task(self) -> type[Task]:
        return TASKS[self.visits.task]

    def switch_to(self, task: str) -> None:
        """Start again, if the labels are now of another kind."""
        if task != self.visits.task:
            self.visits = EpochBuffer(self.visits.expected_samples, task)
            self.forget()

    def update(
        self,
        ids: Tensor,
        logits: Tensor,
        labels: Tensor,
        marks: Tensor | None = None,
        time: int = 0,
        *,
        inputs: Tensor | None = None,
    ) -> None:
        """Note one batch. It never waits for the device.

        Args:
            ids: `(n,)` integers, each the same for its sample in every epoch.
            logits: `(n, classes)`, or one logit for each sample of a binary task. Rows with NaN are skipped.
            labels: `(n,)` class indices. Any other value, such as -100, is skipped.
            marks: `(n,)` booleans to get back from `column("marks")`. They affect nothing.
            time: The step, by which the batches of several processes are put in order.
            inputs: For regression, `(n, features)`, from which it learns where the noise is larger.
        """
        if self.visits.task != "classes":
            batch = self.task.of(labels, inputs)
            if (
                batch is None
                or (outputs := batch.outputs(logits.detach(), False)) is None
                or len(ids) != len(labels)
            ):
                shapes = (f"{x.dtype} {tuple(x.shape)}" for x in (ids, logits, labels))
                raise ValueError(
                    f"ids, logits and labels do not fit task={self.task.name!r}: {', '.join(shapes)}"
                )
            batch.record(self.visits, ids.cpu(), outputs, marks, time)
            return
        logits, labels = probabilities.check_batch(logits, labels)
        if ids.shape != labels.shape or ids.is_floating_point():
            raise ValueError(f"ids must be {len(labels)} integers, got {ids.dtype} {tuple(ids.shape)}")
        self.visits.add(ids, logits.clone(), labels, marks, time)

    def end_epoch(
        self, epoch: int | None = None, fair: Tensor | None = None, *, trains: bool = True
    ) -> EpochSummary | None:
        """Take in the batches since the last call, and judge the labels again. `None` if there were none.

        A sample counts once in an epoch, so a sampler's padding is left out. An epoch in which most samples came
        several times counts as several. If some samples were kept for being suspect, `fair` lists the others:
        only they and this epoch's are judged again. `trains` is false for held-out samples.
        """
        seen = self.visits.drain()
        if not seen:
            return None
        if self._classes != self.visits.classes:  # a new head: the old predictions cannot be compared
            self._classes = self.visits.classes
            self.forget()
        worth = self.task.prepare(seen)
        for order in passes(seen["ids"]):
            summary = self._absorb(seen, order, self.epochs if epoch is None else epoch, worth)
        judged = None if fair is None else is_among(self.ids, torch.cat([fair, seen["ids"]]))
        del seen, order
        self.epochs += 1
        self.visits.expected_samples = max(self.visits.expected_samples, len(self.ids))
        self._judge(slice(None) if judged is None else judged, trains)
        return summary._replace(noise_rate=self._noise_rate)

    def keep(self, ids: Tensor) -> None:
        """Drop every sample but these, also from the epoch in progress."""
        if not (is_kept := is_among(self.ids, ids)).all():
            self._table = {name: column[is_kept] for name, column in self._table.items()}
        self.visits.keep(ids)

    def forget(self) -> None:
        """Drop every history, as when the ids have come to mean other samples. The epoch in progress stays."""
        self._table, self._noise_rate, self._disputed = {"ids": self.ids[:0].clone()}, math.nan, 1.0
        self.labels_move = False

    def scores(self, ids: Tensor | None = None) -> LabelScores:
        """The verdict on `ids`, by default on `self.ids`. A sample never seen has score NaN and suggestion -1."""
        score, suggested, flagged = self._columns(ids, score=math.nan, suggested=-1, flagged=False)
        return LabelScores(score, suggested.long(), flagged, self._noise_rate)

    def dynamics(self, ids: Tensor | None = None) -> SampleDynamics:
        """The history of `ids`, by default of `self.ids`."""
        visits, margin, confidence, forgetting, learned = self._columns(
            ids, visits=0, margin=0, confidence=0, forgetting_events=0, first_learned=-1
        )
        means = margin / visits, confidence / visits
        return SampleDynamics(visits.long(), *means, forgetting.long(), learned.long())

    def column(self, name: str, ids: Tensor | None = None) -> Tensor:
        """The latest `"labels"`, `"score"`, `"flagged"`, `"correct"` or `"marks"`: -1, NaN or False if none."""
        return self._columns(ids, **{name: {"labels": -1, "score": math.nan}.get(name, False)})[0]

    def described(self, ids: Tensor | None = None) -> Table:
        """The given and the suggested label of `ids`, and where in the sample those are. -1 or NaN if never seen."""
        table = self._table
        if not len(self.ids):
            return dict.fromkeys(("given", "suggested"), self.column("labels", ids).long())
        columns = self.task.columns(table, self._classes)
        if self.labels_move:
            del columns["region"]
        if ids is None:
            return columns
        rows = self._rows(ids)
        unknown = (self.ids[rows] != ids).nonzero()[:, 0]
        return {
            name: x[rows].index_fill_(0, unknown, math.nan if x.is_floating_point() else -1)
            for name, x in columns.items()
        }

    def state_dict(self) -> dict[str, Any]:
        """Tensors and numbers, including the epoch in progress. As with a module, they are not copies."""
        state = {name: value for name, value in vars(self).items() if name != "visits"}
        return state | {"_table": dict(self._table), "visits": self.visits.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state, visits=self.visits)
        self._table = {name: column.to("cpu", copy=True) for name, column in state["_table"].items()}
        self.visits.load_state_dict(state["visits"])

    def _rows(self, ids: Tensor) -> Tensor:
        """Where `ids` are in the table. For one that it lacks, some other row."""
        if torch.equal(ids, self.ids):
            return torch.arange(len(ids))
        return torch.searchsorted(self.ids, ids.contiguous()).clamp_(max=len(self.ids) - 1)

    def _columns(self, ids: Tensor | None, **absent: float) -> Sequence[Tensor]:
        ids = None if ids is None else ids.cpu()
        if len(self.ids) and (ids is None or torch.equal(ids, self.ids)):
            return [self._table[name].clone() for name in absent]
        ids = self.ids if ids is None else ids.long()
        found = [torch.full(ids.shape, value, dtype=_COLUMNS[name]) for name, value in absent.items()]
        for at in probabilities.chunks(len(ids), 4) if len(self.ids) else ():
            rows = self._rows(ids[at])
            known = self.ids[rows] == ids[at]
            for name, column in zip(absent, found, strict=True):
                column[at] = self._table[name][rows].where(known, column[at])
        return found

    def _admit(self, seen: Table, order: Tensor) -> Tensor:
        """The rows of the samples at `order`. A history belongs to a sample and its label, so new ones start one."""
        ids, labels = seen["ids"][order], seen["labels"][order]
        before = self.column("labels", ids)
        known = before >= 0
        changed = known & (before != labels)
        replaced = bool(changed.count_nonzero() > _REPLACED * known.count_nonzero())
        if self.labels_move or (replaced and self.task.may_move):
            self.labels_move, replaced = True, False
            changed.zero_()
        self.replacements = self.replacements + 1 if replaced else 0
        if replaced:
            self.forget()
            known.zero_()
        table = self._table
        if "log_p" not in table:
            table |= {name: torch.empty(0, dtype=dtype) for name, dtype in _COLUMNS.items()}
            table |= {name: seen[name][:0].clone() for name in _own(seen)}
        widen(table, seen)
        count = len(self.ids) + len(ids) - int(known.count_nonzero())
        if "classes" in seen or "classes" in table or not probabilities.fits_whole(count, self._classes):
            shorten(table)
            shorten(seen)
        if count > len(self.ids):
            everyone = torch.cat([self.ids, ids[~known]]).sort().values if len(self.ids) else ids
            old = torch.searchsorted(everyone, self.ids)
            for name, column in table.items():
                grown = everyone if name == "ids" else column.new_zeros(count, *column.shape[1:])
                table[name] = grown.index_copy_(0, old, column)
        rows, fresh = self._rows(ids), changed | ~known
        del ids, before
        for at in probabilities.chunks(len(rows), 8) if fresh.any() else ():
            for name in _COLUMNS:
                table[name].index_fill_(0, rows[at][fresh[at]], -1 if name == "first_learned" else 0)
            table["labels"][rows[at]] = labels[at]
        return rows

    def _absorb(self, seen: Table, order: Tensor, epoch: int, worth: float) -> EpochSummary:
        """Take in one visit to each of the samples at `order`, whose ids ascend."""
        rows, table = self._admit(seen, order), self._table
        parts = list(probabilities.chunks(len(rows), 4 * seen["log_p"].shape[1]))
        correct, disputed = torch.empty(2, len(rows), dtype=torch.bool)
        for at in parts:
            here, (new, labels) = rows[at], take(seen, order[at])
            own, other, _ = new.contest(labels)
            correct[at] = own > other
            table["margin"].index_add_(0, here, own - other)
            table["confidence"].index_add_(0, here, own.exp())
            own, other, _ = take(table, here)[0].contest(labels)
            disputed[at] = other > own
        visits = table["visits"][rows]
        disputed = table["flagged"][rows] if self.task.doubted == "flagged" else disputed
        weights = worth * _weights(visits, correct, disputed & (visits > 0), arrival=self.epochs > 0)
        for at in parts:
            here, weight = rows[at], weights[visits[at]]
            # Nothing says how good a first visit was, until the second.
            before = torch.maximum(table["weight"][here], _FIRST_VISIT * weight * (visits[at] == 1))
            table["weight"][here] = before + weight
            own_columns = ["labels", *_own(seen)]
            so_far, latest = (
                {name: x[name][y] for name in own_columns} for x, y in ((table, here), (seen, order[at]))
            )
            for name, column in self.task.blend(
                so_far, latest, weight / (before + weight), visits[at] == 0, self._classes
            ).items():
                table[name][here] = column
            learned = table["first_learned"][here]
            learned.masked_fill_(correct[at] & (learned < 0), min(epoch, 2**15 - 1))
            table["first_learned"][here] = learned
        forgotten, flagged = table["correct"][rows] & ~correct, table["flagged"][rows]
        table["forgetting_events"].index_add_(0, rows, forgotten.short())
        table["correct"][rows], table["visits"][rows] = correct, visits.add_(1)
        table["marks"][rows] = seen["marks"][order]
        suspects = int(flagged.count_nonzero())
        memorized = int((correct & flagged).count_nonzero()) / max(1, suspects)
        accuracy = int((correct & ~flagged).count_nonzero()) / max(1, len(rows) - suspects)
        # A few flags must not swing it.
        matters = min(1.0, max(0.0, (suspects - 2) / len(rows) / NOTABLE - 1))
        forgot = int(forgotten.count_nonzero()) / len(rows)
        return EpochSummary(math.nan, memorized, accuracy - matters * memorized, forgot)

    def _judge(self, rows: Tensor | slice, trains: bool) -> None:
        table = self._table
        columns = ["labels", *_own(table), *(["correct"] if trains else [])]
        verdict = self.task.judge({name: table[name][rows] for name in columns}, self._classes)
        for name in ("score", "suggested", "flagged"):
            table[name][rows] = getattr(verdict, name)
        self._noise_rate = verdict.noise_rate
        before, self._disputed = self._disputed, int((verdict.score > 0).count_nonzero()) / len(verdict.score)
        # A network that is still shedding mistakes fast, and has more to shed, makes confident ones too.
        if (
            trains
            and before - self._disputed > _STILL_LEARNING
            and self._disputed > 1.2 * verdict.noise_rate > 0
        ):
            self._noise_rate = math.nan
            table["flagged"][rows] = False


def _own(table: Table) -> list[str]:
    """The columns that are the task's."""
    return [name for name in table if name not in _COLUMNS and name != "ids"]


def _weights(visits: Tensor, correct: Tensor, disputed: Tensor, *, arrival: bool) -> Tensor:
    """The weight of this epoch, by the number of earlier visits: samples that arrived late are memorised late."""
    cells = visits.mul(2).add_(disputed).mul_(2).add_(correct)
    counts = cells.bincount(minlength=4 * int(visits.max()) + 4).view(-1, 2, 2).double()
    overall = counts.sum(0)
    overall = overall[:, 1] / (overall.sum(1) + 1)
    pull = torch.tensor([10.0, 3.0], dtype=torch.float64)  # a small group leans on the others
    accuracy = (counts[:, :, 1] + pull * overall) / (counts.sum(2) + pull)
    separation = (accuracy[:, 0] - accuracy[:, 1]).clamp_(min=0.02)
    separation[0] = accuracy[0, 0].clamp(min=0.02) if arrival else 0.01
    weights = (separation**_POWER).float()
    weights[0] *= _ARRIVAL  # a trained network that has yet to see the label is the best judge there will be
    return weights
