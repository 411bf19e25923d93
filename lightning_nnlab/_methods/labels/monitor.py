"""Which labels are wrong, from the run that you already do."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

import fsspec
import torch
from PIL import Image
from pytorch_lightning import Trainer

from lightning_nnlab._lightning import logs, loop, ranks
from lightning_nnlab._lightning.data import arrival, batch_fields, datasets, loader_tap
from lightning_nnlab._lightning.monitor import FAILED, MonitorState
from lightning_nnlab._lightning.other_callbacks import callbacks
from lightning_nnlab._methods.labels import issue_table, label_findings, label_watch, pictures
from lightning_nnlab._methods.labels.critical_samples import CriticalRun, CriticalSamples
from lightning_nnlab._methods.labels.issue_table import LabelIssues, Roster
from lightning_nnlab._methods.labels.tracker import SampleDynamics, SampleTracker
from lightning_nnlab._torch.checks import check_bool, check_number

_STEPS_PER_MEETING = 256


@dataclass
class MemorizationState(MonitorState):
    tracker: SampleTracker = field(default_factory=SampleTracker)
    steps: int = 0
    sites: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    """Where the logits are."""
    pulled: Counter[int] = field(default_factory=Counter)
    masked: Counter[int] = field(default_factory=Counter)
    """By class, the checked rows that the loss trained, and those that it left alone."""
    loaders: list[int] = field(default_factory=list)
    """The positions of the training loaders that have labels."""
    rosters: list[Roster] = field(default_factory=list)
    paths: list[str] | None = None
    names: dict[int, str] = field(default_factory=dict)
    version: str = ""
    peak: tuple[float, int] = (-1.0, 0)
    logged: dict[str, float] = field(default_factory=lambda: {"separation": 0.0, "memorized": 0.0})


@dataclass
class MemorizationRun(CriticalRun):
    tap: loader_tap.SampleTap = field(init=False)
    watch: label_watch.LabelWatch = field(init=False)
    is_watching: bool = False
    data: list[Any] | None = None
    """The training loaders, as of the last whole epoch."""
    version: str | None = None
    """As of this epoch's start: a later one is of data still to come."""
    distinct: int = 0
    written: str | None = None


class MemorizationMonitor(CriticalSamples):
    """Rank the training labels by how likely they are to be wrong, flag the worst, and say when memorisation begins.

    It follows each sample's logits through the fit, as `functional.SampleTracker` describes, and writes
    `label_issues.csv` in the run's folder, which the summary names.

    Args:
        logits: The name or type of the layer that gives the logits. By default it is the last whose output the loss
            trains towards the labels.
        target: The key or position of the labels in the batch, where that is ambiguous, or a function of the batch
            that returns them.
        sample_id: The same for an id of each sample. Streams need one.
        critical_sample_radius: Also log the critical sample ratio of 256 validation samples, within this L∞
            distance in the units of the input. It costs eleven forward and backward passes a validation.
        upload_samples: Send the picture of the most suspect samples to Weights & Biases, MLflow and Comet too. It
            shows training data, so by default it is saved beside the table instead.
    """

    state: MemorizationState
    run: MemorizationRun
    tag = "memorization"
    dashboard: ClassVar = {
        "Memorisation begins as separation falls": ["separation", "memorized"],
        "Share of labels that are wrong": ["noise_rate"],
        "Against injected noise": ["clean_accuracy", "corrupted_accuracy", "precision", "recall"],
    }
    was_asked_for = True
    """If not, as in `recommended_monitors`, labels that it cannot score get a quiet line and no warning."""

    def __init__(
        self,
        *,
        logits: str | None = None,
        target: int | str | Callable[[Any], Any] | None = None,
        sample_id: int | str | Callable[[Any], Any] | None = None,
        critical_sample_radius: float | None = None,
        upload_samples: bool = False,
    ) -> None:
        super().__init__()
        if logits is not None and not isinstance(logits, str):
            raise TypeError(f"logits must be a name, got {logits!r}")
        if critical_sample_radius is not None:
            critical_sample_radius = check_number("critical_sample_radius", critical_sample_radius, 0)
        self.logits, self.upload_samples = logits, check_bool("upload_samples", upload_samples)
        self.target = batch_fields.check_field("target", target)
        self.sample_id = batch_fields.check_field("sample_id", sample_id)
        self.critical_sample_radius = critical_sample_radius

    def state_dict(self) -> dict[str, Any]:
        plain, state = super().state_dict(), self.state
        return plain | {"tracker": state.tracker.state_dict(), "rosters": list(map(tuple, state.rosters))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.state.tracker = SampleTracker()
        self.state.tracker.load_state_dict(state_dict["tracker"])
        self.state.rosters = [Roster(*fields) for fields in self.state.rosters]

    def label_issues(self) -> LabelIssues:
        """The rows of `label_issues.csv`, the most suspect first. During a fit they are as of the last whole epoch."""
        state = self._measured()
        return issue_table.issues(state.tracker, state.rosters, self._paths(), state.names)

    def dynamics(self) -> SampleDynamics:
        """Each sample's margin, confidence, forgetting events and first-learned epoch, in `label_issues` order."""
        tracker = self._measured().tracker
        keys = issue_table.listed(tracker, self.state.rosters)
        return tracker.dynamics(keys[issue_table.ranking(tracker, keys)])

    def prepare(self, trainer: Trainer) -> None:
        self.run.tap = self.cleanup.enter_context(loader_tap.tap(trainer))

    def start(self, trainer: Trainer) -> None:
        self.state.paths = None  # they would swell every checkpoint
        counts = [datasets.sample_count(loader) or 0 for loader in loop.train_loaders(trainer)]
        visits = self.state.tracker.visits
        visits.expected_samples = max(visits.expected_samples, *ranks.gather(trainer, sum(counts)))
        # Whoever monitors these may look before the first epoch has ended.
        for tag, value in logs.as_metrics(self.state.logged).items():
            trainer.callback_metrics.setdefault(f"{self.group}/{tag}", value)
        with self._watching():
            arguments = self.state.sites, self.logits, self.target, self.sample_id, self.guard
            self.run.watch = label_watch.LabelWatch(trainer.lightning_module, self.run.tap, *arguments)
            self.run.is_watching = True

    def before_batch(self, trainer: Trainer, batch: Any) -> None:
        if not loop.only_forwards(trainer):
            with self._watching():
                self.run.version = self.run.version or arrival.data_version(trainer)
                self.run.watch.begin(self.state.steps, self.step_cleanup)

    def after_batch(self, trainer: Trainer) -> None:
        if not loop.only_forwards(trainer):
            with self._watching():
                self.run.watch.end(self.state.steps, self.state.tracker)
        if not self.active:
            return
        self.state.steps += 1
        # Not in `on_train_epoch_end`: validation, and with it checkpoints and early stopping, come before that.
        if self.run.even and loop.closes_epoch(trainer):
            self._end_epoch(trainer)
        elif self.state.steps % _STEPS_PER_MEETING == 0:
            self.merge_ranks(trainer)
            # An endless epoch, or ranks whose epochs end apart: go by how often the samples have come round.
            visits, rounds = self.state.tracker.visits, 3 if self.run.even else 2
            if len(visits) >= rounds * self.run.distinct:
                self.run.distinct = visits.distinct()
                if len(visits) >= rounds * self.run.distinct > 0:
                    self._end_epoch(trainer)
                    self.publish_if_due(trainer)

    def after_epoch(self, trainer: Trainer) -> None:
        cut_short = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if self.run.even and not cut_short:  # otherwise a resume will finish it
            self._end_epoch(trainer)

    def finish(self, trainer: Trainer) -> None:
        self._end_epoch(trainer)
        if self.active and not len(self.state.tracker.ids):
            self._give_up(self.run.watch.why_nothing())
        if self.active:
            self.report_if_unvalidated()
            self.state.paths, self.run.has_news = self._paths(), True

    def interrupted(self, trainer: Trainer) -> None:
        self.state.paths = self._paths()
        self.publish_if_due(trainer, now=True)  # keep what the finished epochs have shown

    def merge_ranks(self, trainer: Trainer) -> None:
        """Every rank takes in every rank's batches, so any one of them holds the whole state."""
        if not self.active or not self.run.is_watching:
            return
        state = self.state
        own = state.tracker.visits.collect(), self.run.watch.notes()
        tables, everyone = zip(*ranks.gather(trainer, own), strict=True)
        visits = label_watch.without_copies(list(tables))
        if any(x.mixed for x in everyone):
            self._give_up(label_watch.OtherTask(*label_watch.MIXED))
        elif label_watch.clash(visits):
            self.cannot_work(label_watch.CLASH)
        if not self.active:
            return
        for notes in everyone:
            state.pulled.update(notes.pulled)
            state.masked.update(notes.masked)
            state.names.update(notes.names)
            state.loaders = sorted({*state.loaders, *notes.loaders})
        # A class that the loss never trains is its `ignore_index`, or has weight 0.
        ignored = [label for label, count in state.masked.items() if count > 2 and not state.pulled[label]]
        state.tracker.visits.accept(visits, ignored)

    def switched_off(self, how: str) -> None:
        """Unless the fault was our own, withdraw what was said so far, which the same cause may have spoiled."""
        if how != FAILED:
            self.reset_state()
            if self.run.written:
                issue_table.remove(self.run.written)

    @contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except label_watch.Unusable as reason:
            self._give_up(reason)

    def _give_up(self, reason: label_watch.Unusable) -> None:
        is_other = isinstance(reason, label_watch.OtherTask) and not self.was_asked_for
        if is_other or isinstance(reason, label_watch.NoTask):
            self.does_not_apply(reason.args[0])
        else:
            self.cannot_work(str(reason))

    def _end_epoch(self, trainer: Trainer) -> None:
        self.merge_ranks(trainer)
        state, tracker = self.state, self.state.tracker
        if not self.active or not (len(tracker.visits) or tracker.visits.non_finite):
            return
        self.report("non_finite", label_findings.non_finite(tracker.visits.non_finite), warn=True)
        tracker.visits.non_finite = self.run.distinct = 0
        self._update_sample_index(trainer)
        known = len(tracker.ids)
        if (summary := tracker.end_epoch(trainer.current_epoch)) is None:
            return
        if tracker.replacements > 1:
            self.cannot_work(label_watch.UNSTABLE)
            return
        if summary.separation > state.peak[0] or len(tracker.ids) > 1.1 * known or tracker.replacements:
            state.peak = summary.separation, trainer.current_epoch
        # Usually they are the same numbers, which need be held and saved only once.
        state.rosters = [
            x._replace(keys=tracker.ids) if torch.equal(x.keys, tracker.ids) else x for x in state.rosters
        ]
        keys = issue_table.listed(tracker, state.rosters)
        injected = bool(callbacks(trainer, "LabelNoise"))
        state.logged = label_findings.scalars(tracker, summary, keys, injected=injected)
        self.log_scalars(trainer, state.logged)
        found = label_findings.findings(tracker, summary, keys, state.peak, self.group, self._file)
        for topic, finding in found:
            self.report(topic, finding)
        self.run.has_news = True

    def _update_sample_index(self, trainer: Trainer) -> None:
        """Note which samples the training data now has, and where. Collective."""
        state, rosters, version = self.state, [], self.run.version or self.state.version
        self.run.version, self.run.data = None, list(map(loader_tap.untapped, loop.train_loaders(trainer)))
        if self.sample_id is None:
            rosters = issue_table.rosters(self.run.data, state.loaders, self.run.tap.keys)
        digests, versions = zip(*ranks.gather(trainer, (issue_table.digest(rosters), version)), strict=True)
        if len(set(digests)) > 1:  # each rank has its own part of the data, and positions mean nothing
            rosters = []
        if rosters and versions[0] != state.version and digests[0] == issue_table.digest(state.rosters):
            state.tracker.forget()  # new data in the same places
        state.rosters, state.version = rosters, versions[0]

    @property
    def _file(self) -> str:
        return f"label_issues{self.group.removeprefix(self.tag)}.csv"

    def _paths(self) -> list[str] | None:
        return issue_table.files(self.state.rosters, self.run.data) if self.run.data else self.state.paths

    def publish(self, trainer: Trainer) -> None:
        state, loaders = self.state, self.run.data
        if not trainer.is_global_zero or trainer.fast_dev_run or not len(state.tracker.ids):  # type: ignore[attr-defined]
            return
        path = f"{logs.folder(trainer)}/{self._file}"
        issue_table.write_csv(table := self.label_issues(), path)
        self.run.written = path
        if viewers := logs.viewers(trainer):
            self.log_chart(trainer, "scores", lambda: pictures.score_panels(table))
            data = {x.loader: loaders[x.loader].dataset for x in state.rosters if loaders}
            holders = [loop.datamodule(trainer), trainer.lightning_module]
            if data and (sheet := pictures.suspects(table, data, holders)) is not None:
                logs.image(trainer, f"{self.group}/suspects", sheet, upload=self.upload_samples)
                if not self.upload_samples and any(viewer.uploads for viewer in viewers):
                    with fsspec.open(f"{path.removesuffix('.csv')}.png", "wb") as file:
                        Image.fromarray(sheet).save(file, "PNG")

    def _measured(self) -> MemorizationState:
        if not len(self.results().tracker.ids):
            reasons = [finding.remedy for finding in self.findings if finding.kind == "not_measured"]
            reasons = [self._off[1]] if self._off else reasons
            raise RuntimeError(
                f"{self.name} has scored no labels: {(reasons or ['no epoch has ended yet'])[0]}"
            )
        return self.state
