"""What `MemorizationMonitor` does around each step: pair up ids, labels and logits, and check that they belong."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple, Protocol

from pytorch_lightning import Trainer
from torch import Tensor

from lightning_nnlab._lightning.data import batch_fields, loader_tap
from lightning_nnlab._methods.labels import batch_labels, class_count, logits
from lightning_nnlab._methods.labels.batch_labels import (
    MIXED,
    NO_LOGITS,
    Labelled,
    NoTask,
    OtherTask,
    Unusable,
)
from lightning_nnlab._methods.labels.label_places import LabelPlaces
from lightning_nnlab._methods.labels.tasks.base import LogitGradient
from lightning_nnlab._methods.labels.tracker import SampleTracker
from lightning_nnlab._torch.capture import Guard

_FIRST_CHECKS = 8
_STEPS_PER_CHECK = 64
_MISSES = 3
# Searching ends after 3 steps that train something else, or 30 that train nothing.
_REFUTED, _MOST_DOUBT = 10, 30
_NO_PREDICTION = "no layer's output predicts the real-valued targets"
_UNMARKED = (
    "the loss passes over tokens whose labels do not show that",
    "Give them the label -100, or put the mask in the batch as attention_mask",
)

Sites = dict[str, tuple[object, ...]]


class Arguments(Protocol):
    """The monitor's."""

    logits: str | None
    target: batch_fields.Field
    sample_id: batch_fields.Field

    @property
    def guard(self) -> Guard: ...


class _Part(NamedTuple):
    place: str
    loader: int
    found: Labelled
    reader: logits.Reader | None
    probe: logits.Probe | None


class Notes(NamedTuple):
    """What one rank has learned since the ranks last met."""

    task: str | None
    off_label: tuple[str, str] | None
    """Why the steps' logits cannot be used, if they cannot, and the remedy."""
    is_in_batch: bool
    """Whether the labels were mixed before the step."""
    pulled: Counter[int]
    masked: Counter[int]
    names: dict[int, str]
    loaders: set[int]


def ignored_classes(pulled: Counter[int], masked: Counter[int]) -> list[int]:
    """A class that the loss never trains is its `ignore_index`, or has weight 0."""
    return [label for label, count in masked.items() if count > 2 and not pulled[label]]


def is_checked(step: int) -> bool:
    return step < _FIRST_CHECKS or step % _STEPS_PER_CHECK == 0


class LabelWatch:
    """`sites` is checkpointed by the caller, so that a resumed run is compiled on the same steps."""

    def __init__(
        self, trainer: Trainer, tap: loader_tap.SampleTap, sites: Sites, arguments: Arguments
    ) -> None:
        self._trainer, self._tap, self._sites, self._arguments = trainer, tap, sites, arguments
        self._layers = batch_labels.layers(trainer.lightning_module, arguments.logits)
        for place in [place for place, site in sites.items() if site[0] not in self._layers]:
            del sites[place]
        self._places = LabelPlaces(trainer, partial(tap.field_in, field=arguments.target), edits=False)
        self.ignored: Collection[int] = ()
        self.off_label: tuple[str, str] | None = None
        """Set once the steps are known to train something other than their samples' classes alone."""
        self._doubts: Counter[str] = Counter()
        self._ends_in_softmax = self._are_real = self._is_in_batch = False
        self._misses: Counter[str] = Counter()
        self._readers: dict[str, logits.Reader] = {}
        self._parts: list[_Part] = []
        self._gradients: list[tuple[LogitGradient, Tensor]] = []
        self._names: dict[int, str] = {}
        self._loaders: set[int] = set()
        self._task: str | None = None

    def begin(self, current: Sequence[loader_tap.Samples], stack: ExitStack, *, check: bool) -> None:
        """Before the step. `stack` takes everything off the model again."""
        self._parts = []
        current = [part for part in current if part.batch is not None]
        for part in () if self.off_label else current:
            # When a loader runs out before the others, the step calls the model in another order.
            place = f"{part.loader} of {[x.loader for x in current]}"
            if (found := self._identify(part, place)) is None:
                continue
            if found.readings[0].is_mixed:
                self.off_label, self._is_in_batch, self._parts = MIXED, True, []
                self._loaders.add(part.loader)
                return
            reader, probe = self._reader(place, stack), None
            lost = reader is None or self._misses[place] >= _MISSES
            if lost and self._doubts[place] < _MOST_DOUBT:
                head = class_count.head_width(self._trainer)
                batch_labels.refuse_language_models(
                    self._trainer.lightning_module, found.readings[0].name, head
                )
                probe = logits.Probe(self._layers, found.readings, stack, self._arguments.guard)
            elif check and reader is not None:
                probe = logits.Probe(self._layers, found.readings, stack, self._arguments.guard, reader.site)
            self._parts.append(_Part(place, part.loader, found, reader, probe))
        if reason := self._places.why_none:
            raise NoTask("no labels") if self._arguments.target is None else Unusable(reason)

    def end(self, step: int, tracker: SampleTracker | None) -> None:
        """After the step."""
        parts, self._parts = self._parts, []
        taken: list[logits.Site] = []
        for part in parts:
            labels = part.found.readings[0]
            seen = None if part.reader is None else part.reader.outputs(labels)
            if part.probe is not None and part.probe.site is None:
                if (found := self._search(part, part.probe, taken)) is not None:
                    labels, seen = found.labels, found.outputs
            elif part.probe is not None and (checked := part.probe.check()) is not None:
                self._gradients.append((checked.pull(), labels.probed_labels))
            # A step may skip its batch. One that keeps giving no logits has changed, and is searched again.
            self._misses[part.place] = self._misses[part.place] + 1 if seen is None else 0
            # The table is of one task, so of several loaders the first decides.
            if (
                seen is not None
                and tracker is not None
                and (part is parts[0] or self._task in (None, labels.name))
            ):
                self._loaders.add(part.loader)
                tracker.switch_to(labels.name)
                labels.record(tracker.visits, part.found.ids, seen, part.found.marks, step, self.ignored)
                self._task = labels.name

    def notes(self) -> Notes:
        """Hand over what the checks have shown. This waits for the device."""
        pulled, masked = Counter[int](), Counter[int]()
        for on_device, labels in self._gradients:
            pull = LogitGradient(*(column.cpu() for column in on_device))
            pulled.update(labels[pull.pulled].tolist())
            masked.update(labels[pull.masked].tolist())
            if pull.is_of_logits() is False and pull.off_label.count_nonzero() > 1:
                self.off_label = MIXED if self._task in (None, "classes", "tags") else NO_LOGITS
        unmarked = sum(count for label, count in masked.items() if pulled[label])
        if self._task == "tokens" and unmarked > 0.02 * pulled.total():
            self.off_label = _UNMARKED
        notes = Notes(
            self._task, self.off_label, self._is_in_batch, pulled, masked, self._names, self._loaders
        )
        self._gradients, self._names, self._loaders = [], {}, set()
        return notes

    def why_nothing(self) -> Unusable:
        if self._are_real:
            return NoTask(_NO_PREDICTION)
        if any(doubt >= _REFUTED for doubt in self._doubts.values()):
            return OtherTask(*(MIXED if self._ends_in_softmax else NO_LOGITS))
        return Unusable("no training batch gave finite logits and a gradient")

    def _reader(self, place: str, stack: ExitStack) -> logits.Reader | None:
        if place not in self._sites:
            return None
        site = logits.Site(*self._sites[place])  # type: ignore[arg-type]
        if place not in self._readers or self._readers[place].site != site:
            self._readers[place] = logits.Reader(site)
        self._readers[place].attach(self._layers[site.layer], stack)
        return self._readers[place]

    def _search(self, part: _Part, probe: logits.Probe, taken: list[logits.Site]) -> logits.Candidate | None:
        found, readings = probe.search(taken), part.found.readings
        if not isinstance(found, bool):
            batch_labels.refuse_language_models(
                self._trainer.lightning_module, found.site.task, found.rows.shape[-1]
            )
            self._sites[part.place], self._doubts[part.place] = tuple(found.site), 0
            pull, labels = found.pull(), found.labels.probed_labels
            self._gradients.append((pull, labels))
            counts = (Counter(labels[rows.cpu()].tolist()) for rows in (pull.pulled, pull.masked))
            self.ignored = self.ignored or ignored_classes(*counts)
            taken.append(found.site)
            return found
        self._doubts[part.place] += _REFUTED if found else 1
        self._ends_in_softmax |= found and readings[0].name == "classes" and probe.ends_in_softmax()
        self._are_real = readings[0].name == "regression"
        if self._doubts[part.place] >= _MOST_DOUBT and not self._sites:
            reason = self.why_nothing()
            if not isinstance(reason, OtherTask) or readings[0].name != "classes":
                raise reason if isinstance(reason, NoTask) else OtherTask(*NO_LOGITS)
            self.off_label = reason.args
            self._loaders.add(part.loader)
        return None

    def _identify(self, part: loader_tap.Samples, place: str) -> Labelled | None:
        """`None` for a part with no labels."""
        task = logits.Site(*self._sites[place]).task if place in self._sites else None  # type: ignore[arg-type]
        try:
            if (path := self._places.of(part)) is None:
                return None
            found = batch_labels.read(
                part, path, self._tap.field_in(part.loader, self._arguments.sample_id), task
            )
        except Unusable:
            raise
        except ValueError as error:
            raise Unusable(str(error)) from None
        if (
            task is not None and found.readings[0].name != task
        ):  # the first batches looked like another task's
            del self._sites[place]
        self._names |= found.names
        return found if len(found.ids) else None
