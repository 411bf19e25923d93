"""Samples with many labels. Of each, only its five most suspect spots are followed, whatever its size.

A spot's margin is its strongest rival's logit less that of its label, and is averaged over the epochs. Each sample
also follows one of its classes, the witness, from which comes the margin by which each class is usually predicted.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_nnlab._methods.labels import noise_rate
from lightning_nnlab._methods.labels.epoch_buffer import EpochBuffer, Table
from lightning_nnlab._methods.labels.probabilities import SLOTS, chunks
from lightning_nnlab._methods.labels.scores import LabelScores
from lightning_nnlab._methods.labels.tasks.base import Task, digest
from lightning_nnlab._torch.devices import upload
from lightning_nnlab._torch.random_state import keyed_generator

NONE = -1000.0
"""The margin of a place that has no label."""
_PROBED = 256
_PRIME = 8191
_LEAST_LEAD, _MOST_DISPUTED = 1.0, 0.3
"""A network whose witnesses are predicted less well, or that disputes most samples, is too weak to tell."""


class Contest(NamedTuple):
    """A batch's labels against their rivals, as (samples, places)."""

    labels: Tensor
    """On the CPU, with -1 where there is none."""
    given: Tensor
    """The same on the device, where the next two are."""
    margin: Tensor
    rival: Tensor
    rows: Table
    """Each sample's witness, which is the same at every visit, and the mean lead of that class in it."""


class Spots(Task):
    """`labels` is (samples, places), and outputs are (samples, places, classes).

    In a row, `classes` holds (place × classes + given) × classes + rival for each spot, and `log_p` its margin plus
    the entry in front of them, which is the log-probability of the worst spot's label.
    """

    doubted = (
        "flagged"  # a network that is still learning its rarer classes also goes on to fit what it disputed
    )
    is_probed_whole = False
    _picks: tuple[Tensor, Tensor] | None = None

    def probed(self, output: Tensor, variant: bool) -> Tensor | None:
        outputs = self.outputs(output, variant)
        return None if outputs is None else outputs[tuple(upload(x, output.device) for x in self.picked())]

    @property
    def probed_labels(self) -> Tensor:
        return self.labels[self.picked()]

    def picked(self) -> tuple[Tensor, Tensor]:
        """Labelled places, about as many of each class: a background alone would show little."""
        if self._picks is None:
            samples, places = (self.labels >= 0).nonzero(as_tuple=True)
            _, kinds, sizes = self.labels[samples, places].unique(return_inverse=True, return_counts=True)
            turns = torch.rand(len(kinds), generator=keyed_generator("spots")) * sizes[kinds]
            chosen = turns.topk(min(_PROBED, len(turns)), largest=False).indices
            self._picks = samples[chosen], places[chosen]
        return self._picks

    def contest(self, ids: Tensor, outputs: Tensor, ignored: Collection[int]) -> Contest:
        logits = F.pad(outputs.float(), (1, 0)) if outputs.shape[2] == 1 else outputs.float()
        is_absent = (self.labels < 0) | (self.labels >= logits.shape[2])
        if ignored:
            is_absent |= torch.isin(self.labels, torch.tensor(list(ignored)))
        labels = self.labels.masked_fill(is_absent, -1)
        kinds = self.kinds(torch.arange(labels.shape[1]).expand_as(labels), labels)
        is_present = torch.zeros(len(ids), int(kinds.max()) + 2, dtype=torch.bool).scatter_(
            1, kinds + 1, True
        )
        lots = torch.arange(is_present.shape[1]) * (ids[:, None] % (_PRIME - 1) + 1) % _PRIME
        witness = (lots * lots * lots % _PRIME * is_present).argmax(1, keepdim=True) - 1
        given, is_witness = upload(torch.stack([labels, kinds == witness]), logits.device)  # a copy may wait
        column = given.clamp(min=0)[..., None]
        other, rival = logits.scatter(2, column, -torch.inf).max(2)
        margin = (
            (other - logits.gather(2, column)[..., 0])
            .clamp_(NONE / 2, -NONE / 2)
            .masked_fill_(given < 0, NONE)
        )
        lead = -(margin * is_witness).sum(1) / is_witness.sum(1).clamp_(min=1)
        return Contest(labels, given, margin, rival, {"witness": witness[:, 0].int(), "lead": lead})

    @staticmethod
    def add(
        visits: EpochBuffer,
        ids: Tensor,
        rows: Table,
        labels: Tensor,
        worst: tuple[Tensor, Tensor],
        classes: int,
        marks: Tensor | None,
        time: int,
    ) -> None:
        """`worst` are the margins and codes of up to five spots, worst first."""
        missing = SLOTS - 1 - worst[0].shape[1]
        margins, codes = F.pad(worst[0], (0, missing), value=NONE), F.pad(worst[1], (1, missing), value=-1)
        rows |= {"log_p": _as_log_p(margins), "classes": codes}
        rows["labels"] = digest(labels + 1).where((labels >= 0).any(1), -1).int()
        visits.add_rows(ids, rows, classes, marks, time)

    @classmethod
    def prepare(cls, seen: Table) -> float:
        """With the tracker's own factor this is f⁴·(1 − f), for the share f of the samples that are fitted."""
        fitted = max(0.05, float((seen["log_p"][:, 0] > seen["log_p"][:, 1]).float().mean()))
        return max(1 - fitted, 0.03) / fitted**4

    @classmethod
    def blend(cls, old: Table, new: Table, share: Tensor, is_first: Tensor, classes: int) -> Table:
        """A spot that a list lacks counts there as the least suspect one that it has."""
        share, fresh = share.masked_fill(is_first, 1)[:, None], is_first[:, None]
        a, b = _margins(old).where(~fresh, _margins(new)), _margins(new)
        ours, theirs = old["classes"][:, 1:].where(~fresh, new["classes"][:, 1:]), new["classes"][:, 1:]
        same = (ours // classes)[:, :, None] == (theirs // classes)[:, None, :]
        same &= (a > NONE / 1.5)[:, :, None] & (b > NONE / 1.5)[:, None, :]
        is_shared, match = same.max(2)
        least_a, least_b = (x.where(x > NONE / 1.5, x[:, :1]).amin(1, keepdim=True) for x in (a, b))
        partner = b.gather(1, match).where(is_shared, least_b)
        ours = theirs.gather(1, match).where(is_shared & (share > 0.05) & (partner > a), ours)
        kept = a.lerp(partner, share).where(a > NONE / 1.5, NONE)
        added = least_a.lerp(b, share).where((b > NONE / 1.5) & ~same.any(1), NONE)
        margins, order = torch.cat([kept, added], 1).sort(dim=1, descending=True, stable=True)
        codes = torch.cat([ours, theirs], 1).gather(1, order[:, : SLOTS - 1])
        is_same = ~is_first & (old["witness"] == new["witness"])
        return {
            "log_p": _as_log_p(margins[:, : SLOTS - 1]),
            "classes": F.pad(codes, (1, 0), value=-1),
            "witness": new["witness"],
            "lead": old["lead"].lerp(new["lead"], share[:, 0]).where(is_same, new["lead"]),
        }

    @classmethod
    def kinds(cls, places: Tensor, given: Tensor) -> Tensor:
        """The witnesses that speak for these spots, or -1 for none."""
        return given

    @classmethod
    def judge(cls, table: Table, classes: int) -> LabelScores:
        """A class that the network predicts less surely than most gets the benefit of that difference."""
        has_one = table["witness"] >= 0
        kinds, leads = table["witness"][has_one].long(), table["lead"][has_one]
        usual = float(leads.median()) if len(leads) else 0.0
        # The last two entries are for classes without a witness, and for spots that need none.
        size = int(kinds.max()) + 2 if len(kinds) else 1
        means = kinds.bincount(leads, size).float() / kinds.bincount(minlength=size).clamp_(min=1)
        benefit = F.pad((usual - means).clamp_(min=0), (0, 1))
        score, slot = torch.empty(len(has_one)), torch.empty(len(has_one), dtype=torch.int64)
        for at in chunks(len(score), 4 * SLOTS):
            part = {name: table[name][at] for name in ("log_p", "classes")}
            places, given, _ = decoded(part["classes"][:, 1:], classes)
            score[at], slot[at] = (
                _margins(part) - benefit[cls.kinds(places, given).clamp(-1, size - 1)]
            ).max(1)
        if usual < _LEAST_LEAD or (leads < 0).float().mean() > _MOST_DISPUTED or score.median() > 0:
            return LabelScores(score, slot, torch.zeros(len(score), dtype=torch.bool), math.nan)
        flagged = noise_rate.beyond_own_mistakes(score, usual, held_out="correct" not in table)
        return LabelScores(score, slot, flagged, float(flagged.float().mean()))

    @classmethod
    def columns(cls, table: Table, classes: int) -> Table:
        """The tracker's `suggested` is the slot of the worst spot."""
        slot = table["suggested"].long()[:, None] + 1
        place, given, rival = decoded(table["classes"].gather(1, slot)[:, 0], classes)
        return {"given": given, "suggested": rival.where(table["score"] > 0, given), "place": place}

    @staticmethod
    def disputed_places(table: Table, classes: int) -> Tensor:
        """(samples, 5): the worst place, then any others that are disputed, then -1."""
        slot = table["suggested"].long()[:, None]
        margins, order = _margins(table).scatter(1, slot, math.inf).sort(dim=1, descending=True)
        return decoded(table["classes"][:, 1:], classes)[0].gather(1, order).where(margins > 0, -1)


def encoded(place: Tensor | int, given: Tensor, rival: Tensor | int, classes: int) -> Tensor:
    return (place * classes + given) * classes + rival


def decoded(codes: Tensor, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    return codes // classes**2, codes // classes % classes, codes % classes


def _as_log_p(margins: Tensor) -> Tensor:
    return (F.pad(margins, (1, 0)) + F.logsigmoid(-margins[:, :1])).half()


def _margins(table: Table) -> Tensor:
    return table["log_p"][:, 1:].float() - table["log_p"][:, :1].float()
