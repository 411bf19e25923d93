"""What `MemorizationMonitor` does around each step: pair up ids, labels and logits, and check that they belong."""

from collections import Counter
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_nnlab._lightning.data import batch_fields, loader_tap
from lightning_nnlab._methods.labels import logits
from lightning_nnlab._methods.labels.epoch_buffer import Table
from lightning_nnlab._methods.labels.label_places import LabelPlaces
from lightning_nnlab._methods.labels.tracker import SampleTracker
from lightning_nnlab._torch.capture import Guard
from lightning_nnlab._torch.modules import select

_FIRST_CHECKS = 8
_STEPS_PER_CHECK = 64
_MISSES = 3
# Searching ends after 3 steps that train something else, or 30 that train nothing.
_REFUTED, _MOST_DOUBT = 10, 30

NO_LOGITS = (
    "no layer's output is trained towards the batch's labels",
    "If the model is a classifier, let a module return the logits, with a row for each sample, and name the labels "
    "that the loss uses with target=",
)
MIXED = (
    "the loss mixes labels, as mixup, CutMix and soft labels do",
    "Switch that off for one run to check them",
)
CLASH = (
    "each rank has a dataset of its own, so a position does not say which sample it is. Put an id in each sample "
    "and name that field with sample_id="
)
NOT_UNIQUE = "samples with different labels have the same id. Name a field that is unique with sample_id="
UNSTABLE = (
    "the samples' labels change from epoch to epoch, so they have no history. If the dataset is reordered or "
    "draws its samples at random, put an id in each sample and name that field with sample_id="
)


class Unusable(ValueError):
    """This set-up cannot be followed. The message has the remedy."""


class OtherTask(Unusable):
    """The run is sound, but is not one of a class label for each sample. The arguments are why, and what to do."""

    def __str__(self) -> str:
        return ". ".join(self.args)


class NoTask(Unusable):
    """The run has no class labels at all."""


class _Part(NamedTuple):
    place: str
    loader: int
    ids: Tensor
    labels: Tensor
    marks: Tensor | None
    reader: logits.Reader | None
    probe: logits.Probe | None


class Notes(NamedTuple):
    """What one rank has learned since the ranks last met."""

    mixed: bool
    pulled: Counter[int]
    masked: Counter[int]
    names: dict[int, str]
    loaders: set[int]


class LabelWatch:
    """`sites` is checkpointed by the caller, so that a resumed run is compiled on the same steps."""

    def __init__(
        self,
        model: nn.Module,
        tap: loader_tap.SampleTap,
        sites: dict[str, tuple[Any, ...]],
        layer: str | None,
        target: batch_fields.Field,
        sample_id: batch_fields.Field,
        guard: Guard,
    ) -> None:
        self._guard = guard
        self._tap, self._sites, self._target, self._sample_id = tap, sites, target, sample_id
        self._layers = dict(model.named_modules())
        if layer is not None:
            try:
                chosen = set(map(id, select(model, layer).values()))
            except ValueError as error:
                raise Unusable(str(error).replace("modules=", "logits=", 1)) from None
            self._layers = {name: x for name, x in self._layers.items() if id(x) in chosen}
        for place in [place for place, site in sites.items() if site[0] not in self._layers]:
            del sites[place]
        self._places = LabelPlaces(tap, target, edits=False)
        self._doubts: Counter[str] = Counter()
        self._is_mixed = False
        self._misses: Counter[str] = Counter()
        self._readers: dict[str, logits.Reader] = {}
        self._parts: list[_Part] = []
        self._gradients: list[tuple[logits.LogitGradient, Tensor]] = []
        self._names: dict[int, str] = {}
        self._loaders: set[int] = set()

    def begin(self, step: int, stack: ExitStack) -> None:
        """Before the step. `stack` takes everything off the model again."""
        self._parts = []
        current = [part for part in self._tap.current() if part.batch is not None]
        check = step < _FIRST_CHECKS or step % _STEPS_PER_CHECK == 0
        for part in current:
            # When a loader runs out before the others, the step calls the model in another order.
            place = f"{part.loader} of {[x.loader for x in current]}"
            if (found := self._identify(part)) is None:
                continue
            reader = self._reader(place, stack)
            lost = reader is None or self._misses[place] >= _MISSES
            probe = None
            if lost and self._doubts[place] < _MOST_DOUBT:
                probe = logits.Probe(self._layers, found[1], stack, self._guard)
            elif check and reader is not None:
                probe = logits.Probe(self._layers, found[1], stack, self._guard, reader.site)
            self._parts.append(_Part(place, part.loader, *found, reader, probe))
        if reason := self._places.why_none:
            raise NoTask("no class labels") if self._target is None else Unusable(reason)

    def end(self, step: int, tracker: SampleTracker) -> None:
        """After the step."""
        parts, self._parts = self._parts, []
        taken: list[logits.Site] = []
        for part in parts:
            seen = None if part.reader is None else part.reader.logits(len(part.ids))
            if part.probe is not None and part.probe.site is None:
                found = self._search(part, part.probe, taken)
                seen = seen if found is None else found
            elif part.probe is not None and (pull := part.probe.check()) is not None:
                self._gradients.append((pull, part.labels))
            # A step may skip its batch. One that keeps giving no logits has changed, and is searched again.
            self._misses[part.place] = self._misses[part.place] + 1 if seen is None else 0
            if seen is not None:
                self._loaders.add(part.loader)
                tracker.update(part.ids, seen, part.labels, part.marks, step)

    def notes(self) -> Notes:
        """Hand over what the checks have shown. This waits for the device."""
        notes = Notes(False, Counter(), Counter(), self._names, self._loaders)
        for on_device, labels in self._gradients:
            pull = logits.LogitGradient(*(column.cpu() for column in on_device))
            notes.pulled.update(labels[pull.pulled].tolist())
            notes.masked.update(labels[pull.masked].tolist())
            if pull.is_of_logits() is False and pull.off_label.count_nonzero() > 1:
                notes = notes._replace(mixed=True)
        self._gradients, self._names, self._loaders = [], {}, set()
        return notes

    def why_nothing(self) -> Unusable:
        if any(doubt >= _REFUTED for doubt in self._doubts.values()):
            return OtherTask(*(MIXED if self._is_mixed else NO_LOGITS))
        return Unusable("no training batch gave finite logits and a gradient")

    def _reader(self, place: str, stack: ExitStack) -> logits.Reader | None:
        if place not in self._sites:
            return None
        site = logits.Site(*self._sites[place])
        if place not in self._readers or self._readers[place].site != site:
            self._readers[place] = logits.Reader(site)
        self._readers[place].attach(self._layers[site.layer], stack)
        return self._readers[place]

    def _search(self, part: _Part, probe: logits.Probe, taken: list[logits.Site]) -> Tensor | None:
        found = probe.search(taken)
        if not isinstance(found, bool):
            site, seen, pull = found
            self._sites[part.place], self._doubts[part.place] = tuple(site), 0
            self._gradients.append((pull, part.labels))
            taken.append(site)
            return seen
        self._doubts[part.place] += _REFUTED if found else 1
        self._is_mixed |= found and probe.ends_in_softmax()
        if self._doubts[part.place] >= _MOST_DOUBT and not self._sites:
            raise OtherTask(*(MIXED if self._is_mixed else NO_LOGITS))
        return None

    def _identify(self, part: loader_tap.Samples) -> tuple[Tensor, Tensor, Tensor | None] | None:
        """The ids, the labels, and which of them `LabelNoise` changed. `None` for a part with no labels."""
        try:
            if (path := self._places.of(part)) is None:
                return None
            labels = _labels(part.batch, path)
            keys, names = part.ids(self._tap.field_in(part.loader, self._sample_id))
        except Unusable:
            raise
        except ValueError as error:
            raise Unusable(str(error)) from None
        if len(ids := torch.from_numpy(keys)) != len(labels):
            raise OtherTask(
                f"the batch has {len(labels)} labels for {len(ids)} samples, so they cannot be matched",
                "Put an id for each label in the batch, and name that field with sample_id=",
            )
        if names is not None:  # they are followed by their hashes, and the table needs the strings
            self._names.update(zip(ids.tolist(), names, strict=True))
        marks = None if part.batch is part.original else labels != _labels(part.original, path)
        return (ids, labels, marks) if len(ids) else None


def without_copies(tables: list[Table]) -> list[Table]:
    """The ranks' visits, less those of ranks that share their batches, as under tensor parallelism."""
    kept: list[Table] = []
    for table in filter(None, tables):
        if not any(all(torch.equal(table[name], x[name]) for name in ("ids", "labels")) for x in kept):
            kept.append(table)
    return kept


def clash(tables: list[Table]) -> bool:
    """Whether the same ids are used for different samples, as their labels show."""
    if not tables:
        return False
    ids, order = torch.cat([table["ids"] for table in tables]).sort()
    labels, twice = torch.cat([table["labels"] for table in tables])[order], ids[1:] == ids[:-1]
    differ = int((twice & (labels[1:] != labels[:-1])).count_nonzero())
    return differ > max(4, 0.3 * int(twice.count_nonzero()))


def _labels(batch: Any, path: batch_fields.Place) -> Tensor:
    advice = "Only one class index for each sample can be scored. If the batch has such a field, name it with target="
    try:
        labels = batch_fields.class_labels(batch, path)
    except batch_fields.RealTargets:
        raise NoTask("the targets are real numbers") from None
    except batch_fields.OtherLabels as error:
        raise OtherTask(str(error), advice) from None
    if labels.numel() != len(labels):
        raise OtherTask(
            f"the labels have shape {tuple(labels.shape)}, and not one class label for each sample", advice
        )
    return labels.flatten().cpu().clone()  # the step may edit the batch in place
