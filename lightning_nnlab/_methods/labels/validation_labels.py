"""Checking validation labels. The network has not trained on them, so the latest validation is evidence enough."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from pytorch_lightning import Trainer

from lightning_nnlab._lightning import loop, ranks
from lightning_nnlab._lightning.data import datasets, validation_tap
from lightning_nnlab._lightning.data.identity.probes import Fields
from lightning_nnlab._lightning.data.loaded import Loaded
from lightning_nnlab._methods.labels import batch_labels, class_count, issue_table, logits, merging, roster
from lightning_nnlab._methods.labels.batch_labels import Labelled, NoTask, OtherTask, Unusable
from lightning_nnlab._methods.labels.label_places import LabelPlaces
from lightning_nnlab._methods.labels.label_watch import Arguments, Sites
from lightning_nnlab._methods.labels.tracker import SampleTracker

_MOST_MISSES = 3
_NO_LOGITS = "no layer's output predicts the batch's labels", "Name them with logits= and target="


class ValidationLabels:
    """A set-up that cannot be read ends this part of the monitor alone, and `problem` says why."""

    def __init__(self, trainer: Trainer, tap: validation_tap.ValidationTap, arguments: Arguments) -> None:
        self._trainer, self._tap, self._arguments = trainer, tap, arguments
        self.problem: Unusable | None = None
        self.has_run = False
        self.classes: list[str] = []
        self.tracker = SampleTracker()
        self._reader: logits.Reader | None = None
        self._pending: tuple[int, Labelled, logits.Probe | None] | None = None
        self._misses = 0
        self._tried: logits.Site | None = None

    def open(self, sites: Sites, ignored: list[int]) -> None:
        """A validation begins. Its logits are first looked for where training's are."""
        self.tracker, self._ignored, self.has_run = SampleTracker(), ignored, True
        self._names: dict[int, str] = {}
        self._loaders: set[int] = set()
        self._places = LabelPlaces(self._trainer, lambda _: self._arguments.target, edits=False)
        with self._trying():
            self._layers = batch_labels.layers(self._trainer.lightning_module, self._arguments.logits)
            known = [logits.Site(*x) for x in sites.values() if x[0] in self._layers]  # type: ignore[arg-type]
            if known and known[0] != self._tried:
                self._tried, self._reader = known[0], logits.Reader(known[0]._replace(call=0))

    def begin(self, loader: int, number: int, stack: ExitStack) -> None:
        self._pending = None
        if self.problem or (part := self._tap.current(loader, number)) is None or part.batch is None:
            return
        with self._trying():
            if (place := self._places.of(part)) is None:
                return
            reader, sample_id = self._reader, self._arguments.sample_id if part.keys is None else None
            found = batch_labels.read(part, place, sample_id, reader.site.task if reader else None)
            if not len(found.ids) or (
                reader and self._loaders and found.readings[0].name != reader.site.task
            ):
                return
            probe = None
            if reader is not None and found.readings[0].name == reader.site.task:
                reader.attach(self._layers[reader.site.layer], stack)
            else:
                model, head = self._trainer.lightning_module, class_count.head_width(self._trainer)
                batch_labels.refuse_language_models(model, found.readings[0].name, head)
                # Losses and metrics have no parameters, and their outputs may well agree with the labels.
                layers = {
                    name: x
                    for name, x in self._layers.items()
                    if _has_parameters(x) or self._arguments.logits
                }
                probe = logits.Probe(layers, found.readings, stack, self._arguments.guard, gradients=False)
            self._pending = loader, found, probe

    def end(self) -> None:
        if self._pending is None:
            return
        (loader, found, probe), self._pending = self._pending, None
        labels, visits = found.readings[0], self.tracker.visits
        seen = self._reader.outputs(labels) if probe is None and self._reader else None
        with self._trying():
            if probe is not None and (best := probe.likeliest()) is not None:
                batch_labels.refuse_language_models(
                    self._trainer.lightning_module, best.site.task, best.rows.shape[-1]
                )
                self._reader, labels, seen = logits.Reader(best.site), best.labels, best.outputs
            if seen is None and not self._loaders:
                self._reader, self._misses = None, self._misses + 1
                if self._misses >= _MOST_MISSES:
                    raise self._why_nothing(labels.name)
            # The table is of one task. A later loader may be for another head.
            elif seen is not None and (not self._loaders or labels.width(seen) == visits.classes):
                self.tracker.switch_to(labels.name)
                labels.record(self.tracker.visits, found.ids, seen, None, 0, self._ignored)
                self._names |= found.names
                self._loaders.add(loader)

    def judge(self, classes: list[str]) -> issue_table.LabelIssues | None:
        """The table of the latest validation, on rank 0. Collective."""
        tracker, own = self.tracker, (self.tracker.task.name, self._names, self._loaders, self.problem)
        tables, notes = zip(*ranks.gather(self._trainer, (tracker.visits.collect(), own)), strict=True)
        visits = merging.without_copies(list(tables))
        self.problem = next(filter(None, (problem for *_, problem in notes)), None)
        if len({(task, int(x["tally"][0])) for x, (task, *_) in zip(tables, notes, strict=True) if x}) > 1:
            self.problem = OtherTask(*_NO_LOGITS)
        elif len(visits) > 1 and not tracker.task.may_move and merging.clash(visits):
            self.problem = Unusable("each rank has validation data of its own")
        if self.problem or not self._trainer.is_global_zero:
            return None
        tracker.visits.accept(visits, self._ignored)
        if tracker.end_epoch(trains=False) is None:
            self.problem = (
                NoTask("no labels") if self._places.why_none else self._why_nothing(tracker.task.name)
            )
            return None
        names = {key: name for _, part, _, _ in notes for key, name in part.items()}
        loaders = self._tap.loaders
        loaded, listing = Loaded(loaders, Fields(), checks_ids=False), []
        for at in sorted({at for _, _, part, _ in notes for at in part}):
            if (rows := loaded.loaders[at]) is not None:
                positions = torch.from_numpy(rows.positions)
                listing.append(roster.Roster(at, validation_tap.keys(at, positions), positions))
        if not torch.isin(tracker.ids, roster.listed(tracker, listing)).all():  # a stream, known by its ids
            listing = []
        holders = [part for x in loaders for part in datasets.nested(getattr(x, "dataset", x))]
        holders += [loop.datamodule(self._trainer), self._trainer.lightning_module]
        self.classes = classes or datasets.class_names(holders)
        return issue_table.issues(
            tracker, listing, roster.origins(loaded, listing, self.classes), names, by_id=False
        )

    @staticmethod
    def _why_nothing(task: str) -> Unusable:
        return (
            NoTask("no layer's output predicts the targets")
            if task == "regression"
            else OtherTask(*_NO_LOGITS)
        )

    @contextmanager
    def _trying(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self.problem = error if isinstance(error, Unusable) else Unusable(str(error))


def _has_parameters(layer: torch.nn.Module) -> bool:
    return next(layer.parameters(), None) is not None
