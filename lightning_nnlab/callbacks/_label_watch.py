"""What `MemorizationMonitor` does around each step: pair up ids, labels and logits, and check that they belong."""

from collections import Counter
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from pytorch_lightning import Trainer
from torch import Tensor, nn

from lightning_nnlab._trainer import batches, datasets, logits, loop, samples
from lightning_nnlab.functional._modules import select
from lightning_nnlab.functional._visits import Table
from lightning_nnlab.functional.sample_tracker import SampleTracker

_FIRST_CHECKS = 8
_STEPS_PER_CHECK = 64
_MISSES = 3
_REFUTED, _MOST_DOUBT = (
    10,
    30,
)  # searching ends after 3 steps that train something else, or 30 that train nothing

NO_LOGITS = (
    "no layer's output is trained towards the batch's labels. If the model is no classifier, remove this callback. "
    "Under mixup, CutMix or soft labels, switch those off for one run. Otherwise let a module return the logits, "
    "with a row for each sample, and name the labels that the loss uses with target="
)
MIXED = (
    "the loss mixes each sample's label with others, as mixup, CutMix and soft labels do, so its scores would be "
    "wrong. Switch that off for one run"
)
CLASH = (
    "each rank has a dataset of its own, so a position does not say which sample it is. Put an id in each sample "
    "and name that field with sample_id="
)
UNSTABLE = (
    "the samples' labels change from epoch to epoch, so they have no history. If the dataset is reordered or "
    "draws its samples at random, put an id in each sample and name that field with sample_id="
)


class Unusable(ValueError):
    """This set-up cannot be followed. The message has the remedy."""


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
        tap: samples.SampleTap,
        sites: dict[str, tuple[Any, ...]],
        layer: str | None,
        target: batches.Field,
        sample_id: batches.Field,
    ) -> None:
        self._tap, self._sites, self._target, self._sample_id = tap, sites, target, sample_id
        self._layers = dict(model.named_modules())
        if layer is not None:
            try:
                chosen = set(select(model, layer).values())
            except ValueError as error:
                raise Unusable(str(error).replace("modules=", "logits=", 1)) from None
            self._layers = {name: x for name, x in self._layers.items() if x in chosen}
        for place in [place for place, site in sites.items() if site[0] not in self._layers]:
            del sites[place]
        self._paths: dict[int, batches.Path | str] = {}
        self._doubts: Counter[str] = Counter()
        self._misses: Counter[str] = Counter()
        self._readers: dict[str, logits.Reader] = {}
        self._parts: list[_Part] = []
        self._pulls: list[tuple[logits.Pull, Tensor]] = []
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
                probe = logits.Probe(self._layers, found[1], stack)
            elif check and reader is not None:
                probe = logits.Probe(self._layers, found[1], stack, reader.site)
            self._parts.append(_Part(place, part.loader, *found, reader, probe))
        if self._paths and all(isinstance(path, str) for path in self._paths.values()):
            raise Unusable(next(iter(self._paths.values())))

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
                self._pulls.append((pull, part.labels))
            # A step may skip its batch. One that keeps giving no logits has changed, and is searched again.
            self._misses[part.place] = self._misses[part.place] + 1 if seen is None else 0
            if seen is not None:
                self._loaders.add(part.loader)
                tracker.update(part.ids, seen, part.labels, part.marks, step)

    def notes(self) -> Notes:
        """Hand over what the checks have shown. This waits for the device."""
        notes = Notes(False, Counter(), Counter(), self._names, self._loaders)
        for on_device, labels in self._pulls:
            pull = logits.Pull(*(column.cpu() for column in on_device))
            notes.pulled.update(labels[pull.pulled].tolist())
            notes.masked.update(labels[pull.masked].tolist())
            if pull.is_of_logits() is False and pull.astray.count_nonzero() > 1:
                notes = notes._replace(mixed=True)
        self._pulls, self._names, self._loaders = [], {}, set()
        return notes

    def why_nothing(self) -> str:
        refuted = any(doubt >= _REFUTED for doubt in self._doubts.values())
        return NO_LOGITS if refuted else "no training batch gave finite logits and a gradient"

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
            self._pulls.append((pull, part.labels))
            taken.append(site)
            return seen
        self._doubts[part.place] += _REFUTED if found else 1
        if self._doubts[part.place] >= _MOST_DOUBT and not self._sites:
            raise Unusable(NO_LOGITS)
        return None

    def _identify(self, part: samples.Samples) -> tuple[Tensor, Tensor, Tensor | None] | None:
        """The ids, the labels, and which of them `LabelNoise` changed. `None` for a part with no labels."""
        try:
            if part.loader not in self._paths:
                try:
                    target = self._tap.field_in(part.loader, self._target)
                    self._paths[part.loader] = batches.find_labels(part.batch, target)
                except batches.NoLabels as error:  # fine for one loader of several
                    self._paths[part.loader] = str(error)
            if isinstance(path := self._paths[part.loader], str):
                return None
            labels = _labels(part.batch, path)
            field = None if self._sample_id is None else self._tap.field_in(part.loader, self._sample_id)
            ids = torch.from_numpy(part.ids(field))
        except ValueError as error:
            raise Unusable(str(error)) from None
        if len(ids) != len(labels):
            raise Unusable(
                f"the batch has {len(labels)} labels for {len(ids)} samples, so they cannot be matched. Put an id "
                "for each row in the batch, and name that field with sample_id="
            )
        if field is not None or part.keys is None:
            self._note_names(part, field, ids)
        marks = None if part.batch is part.original else labels != _labels(part.original, path)
        return (ids, labels, marks) if len(ids) else None

    def _note_names(self, part: samples.Samples, field: batches.Field, ids: Tensor) -> None:
        """String ids are followed by their hashes, and the report needs the strings."""
        for name in samples.ID_NAMES if field is None else [field]:
            if (path := batches.find(part.original, name)) is not None:
                if batches.as_tensor(value := batches.get(part.original, path)) is None:
                    names = [value] if isinstance(value, str) else map(str, value)
                    self._names.update(zip(ids.tolist(), names, strict=True))
                return


def data_version(trainer: Trainer) -> str:
    data = [
        part for x in loop.train_loaders(trainer) for part in datasets.nested(getattr(x, "dataset", None))
    ]
    return str([x.data_version for x in (loop.datamodule(trainer), *data) if hasattr(x, "data_version")])


def without_copies(tables: list[Table]) -> list[Table]:
    """The ranks' visits, less those of ranks that share their batches, as under tensor parallelism."""
    kept: list[Table] = []
    for table in filter(None, tables):
        if not any(all(torch.equal(table[name], x[name]) for name in ("ids", "labels")) for x in kept):
            kept.append(table)
    return kept


def clash(tables: list[Table]) -> bool:
    """Whether the ranks use the same ids for different samples, as their labels show."""
    if len(tables) < 2:
        return False
    ids, order = torch.cat([table["ids"] for table in tables]).sort()
    labels, twice = torch.cat([table["labels"] for table in tables])[order], ids[1:] == ids[:-1]
    differ = int((twice & (labels[1:] != labels[:-1])).count_nonzero())
    return differ > max(4, 0.3 * int(twice.count_nonzero()))


def _labels(batch: Any, path: batches.Path) -> Tensor:
    try:
        labels = batches.class_labels(batch, path)
    except ValueError as error:
        if "soft labels" not in str(error):
            raise
        raise ValueError(
            f"field {batches.spell(path)} of the batch holds soft labels, one-hot labels or real numbers, and only "
            "class indices can be scored. Switch mixup off for one run, or name another field with target="
        ) from None
    if labels.numel() != len(labels):
        raise ValueError(
            f"field {batches.spell(path)} of the batch has shape {tuple(labels.shape)}, and only one class label "
            "for each sample can be scored. Name such a field with target="
        )
    return labels.flatten().cpu().clone()  # the step may edit the batch in place
