"""The part of `MemorizationMonitor` that follows the training labels through a fit."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from pytorch_lightning import Trainer

from lightning_nnlab._lightning import logs, loop, ranks
from lightning_nnlab._lightning.data import datasets, loader_tap
from lightning_nnlab._lightning.data.loaded import Loaded
from lightning_nnlab._lightning.follower import Follower, FollowerRun, FollowerState
from lightning_nnlab._lightning.monitor import FAILED, MonitorState
from lightning_nnlab._lightning.other_callbacks import callbacks
from lightning_nnlab._methods.labels import (
    extra_pass,
    issue_table,
    label_findings,
    label_watch,
    merging,
    roster,
    streams,
)
from lightning_nnlab._methods.labels.batch_labels import OtherTask, Unusable
from lightning_nnlab._methods.labels.critical_samples import CriticalRun, CriticalSamples
from lightning_nnlab._methods.labels.roster import Origins, Roster
from lightning_nnlab._methods.labels.tracker import SampleTracker
from lightning_nnlab._methods.labels.validation_monitor import ValidationMonitor, ValidationRun
from lightning_nnlab._torch.ranks import RankLeft, RanksApart

_STEPS_PER_MEETING = 256
_PASSES_OFF = "To check them, leave extra_passes on"


@dataclass
class MemorizationState(FollowerState, MonitorState):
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
    origins: Origins | None = None
    """Kept only once the fit has ended, since they would swell every checkpoint."""
    names: dict[int, str] = field(default_factory=dict)
    thinning: int = 0
    """How often a long stream's samples have been halved."""
    by_id: bool = False
    off_label: tuple[str, str] | None = None
    """If the steps mix their samples, what to say should that prove impossible to switch off."""
    mixes_in_collate: bool = False
    passed: int = 0
    """After how many epochs the latest extra pass was."""
    limits: tuple[int | None, int] | None = None
    """The fit's `max_epochs` and `max_steps`, by which a resume is told from another fit."""
    peak: tuple[float, int] = (-1.0, 0)
    logged: dict[str, float] = field(default_factory=lambda: {"separation": 0.0, "memorized": 0.0})


@dataclass
class MemorizationRun(FollowerRun, CriticalRun, ValidationRun):
    tap: loader_tap.SampleTap = field(init=False)
    watch: label_watch.LabelWatch = field(init=False)
    is_watching: bool = False
    loaded: Loaded | None = None
    """The training data, as of the last whole epoch."""
    has_removals: bool = False
    distinct: int = 0
    written: str | None = None
    passes: extra_pass.ExtraPass | None = None
    """Once it is known that they switch the mixing off."""
    has_trained: bool = False
    """Since the latest extra pass."""


class TrainingMonitor(Follower, ValidationMonitor, CriticalSamples):
    """Each step's logits go to the tracker, the ranks merge them, and each epoch is judged."""

    state: MemorizationState
    run: MemorizationRun
    extra_passes: bool

    def prepare(self, trainer: Trainer) -> None:
        self.run.tap = self.cleanup.enter_context(loader_tap.tap(trainer))
        self.prepare_validation(trainer)

    def start(self, trainer: Trainer) -> None:
        self.state.origins, limits = None, (trainer.max_epochs, trainer.max_steps)
        if limits != self.state.limits or not trainer.global_step:
            self.state.limits, self.state.off_label, self.state.passed = limits, None, 0
            self._doubt_masks()
        counts = [datasets.sample_count(loader) or 0 for loader in loop.train_loaders(trainer)]
        visits = self.state.tracker.visits
        visits.expected_samples = max(visits.expected_samples, *ranks.gather(trainer, sum(counts)))
        # Whoever monitors these may look before the first epoch has ended.
        for tag, value in logs.as_metrics(self.state.logged).items():
            trainer.callback_metrics.setdefault(f"{self.group}/{tag}", value)
        with self._watching():
            self.run.watch = label_watch.LabelWatch(trainer, self.run.tap, self.state.sites, self)
            self.run.watch.ignored, self.run.watch.off_label = self.ignored(), self.state.off_label
            self.run.is_watching = True

    def before_batch(self, trainer: Trainer, batch: Any) -> None:
        if not loop.only_forwards(trainer):
            if loop.opens_step(trainer):
                if self.has_arrived(trainer):
                    self._note_arrival()
                self.catch_up()
            with self._watching():
                check = label_watch.is_checked(self.state.steps)
                self.run.watch.begin(self.run.tap.current(), self.step_cleanup, check=check)

    def after_batch(self, trainer: Trainer) -> None:
        if not loop.only_forwards(trainer):
            with self._watching():
                self.run.watch.end(self.state.steps, self.state.tracker)
        if not self.active:
            return
        self.state.steps, self.run.has_trained = self.state.steps + 1, True
        # Not in `on_train_epoch_end`: validation, and with it checkpoints and early stopping, come before that.
        if self.run.even and loop.closes_epoch(trainer):
            self._end_epoch(trainer)
        elif self.state.steps % _STEPS_PER_MEETING == 0:
            self.merge_ranks(trainer)
            # An endless epoch, or ranks whose epochs end apart: go by how often the samples have come round.
            visits, rounds = self.state.tracker.visits, 3 if self.run.even else 2
            if len(visits) >= rounds * self.run.distinct:
                self.run.distinct = visits.distinct()
            has_come_round = len(visits) >= rounds * self.run.distinct > 0
            if has_come_round or (len(visits) >= streams.WINDOW and self._is_stream()):
                self._end_epoch(trainer)
                self.publish_if_due(trainer)

    def after_epoch(self, trainer: Trainer) -> None:
        cut_short = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        if self.run.even and not cut_short:  # otherwise a resume will finish it
            self._end_epoch(trainer)
            if self._can_unmix(trainer) and extra_pass.is_due(
                trainer.current_epoch + 1, trainer.max_epochs, self.state.passed
            ):
                self._pass(trainer)

    def finish(self, trainer: Trainer) -> None:
        self._end_epoch(trainer)
        tracker = self.state.tracker
        is_first_epoch = self.active and tracker.epochs == 1 and len(tracker.ids) and not self.state.off_label
        is_stopped = trainer.should_stop and len(tracker.ids)  # perhaps by a time limit
        if self.run.has_trained and not is_stopped and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            if self._can_unmix(trainer):
                self._pass(trainer)
            elif is_first_epoch and self.extra_passes:
                self._pass_after_one_epoch(trainer)
        if self.active and not len(self.state.tracker.ids):
            off_label = self.state.off_label
            self._give_up(OtherTask(*off_label) if off_label else self.run.watch.why_nothing())
        if self.active:
            self.report_if_unvalidated()
            self.state.origins, self.run.has_news = self._origins(), True
            self.judge_validation(trainer, self._class_names())

    def sites(self) -> label_watch.Sites:
        return self.state.sites

    def ignored(self) -> list[int]:
        return label_watch.ignored_classes(self.state.pulled, self.state.masked)

    def _can_unmix(self, trainer: Trainer) -> bool:
        """Whether the steps mix their samples, and extra passes need not. Collective."""
        if not self.active or not self.state.off_label:
            return False
        if self.run.passes is None:
            passes = extra_pass.ExtraPass(trainer, self.run.tap, self.state.sites, self)
            if passes.is_possible() and passes.can_unmix(in_collate=self.state.mixes_in_collate):
                self.run.passes = passes
            else:
                self._give_up(OtherTask(*self.state.off_label))
        return self.run.passes is not None

    def _pass(self, trainer: Trainer, passes: extra_pass.ExtraPass | None = None) -> None:
        state, passes = self.state, passes or self.run.passes
        notes = passes.run(state.tracker, state.steps, self.ignored(), is_mixed=bool(state.off_label))  # type: ignore[union-attr]
        state.passed, self.run.has_trained = trainer.current_epoch + 1, False
        self._take_in(ranks.gather(trainer, (state.tracker.visits.collect(), notes)))
        self._judge_epoch(trainer)

    def _pass_after_one_epoch(self, trainer: Trainer) -> None:
        """The first epoch's own ranking stands if the step cannot be run again."""
        passes = extra_pass.ExtraPass(trainer, self.run.tap, self.state.sites, self)
        try:
            if passes.is_possible():
                self._pass(trainer, passes)
        except (RankLeft, RanksApart):
            raise
        except Exception as error:
            self.state.tracker.visits.clear()
            self.warn(
                f"the labels are ranked from the first epoch alone, since an extra pass failed ({error!r})"
            )

    def _doubt_masks(self) -> None:
        """Where augmentation moves the masks, an edit to one cannot be noticed. So new data starts a new history."""
        if self.state.tracker.labels_move:
            self.state.tracker.forget()

    def interrupted(self, trainer: Trainer) -> None:
        """Keep what the finished epochs have shown. If there are none, or in a stream, add this rank's latest steps."""
        state = self.state
        if (
            self.run.is_watching
            and self.run.data.loaded
            and (not len(state.tracker.ids) or self._is_stream())
        ):
            self._take_in([(state.tracker.visits.collect(), self.run.watch.notes())])
            self._judge_epoch(trainer)
        state.origins = self._origins()
        self.publish_if_due(trainer, now=True)

    def forget_samples(self) -> None:
        if len(self.state.tracker.ids):
            self.warn("its history is of other data than the checkpoint's record of samples, and is dropped")
        self.state.tracker.keep(torch.empty(0, dtype=torch.int64))
        self.state.rosters = []

    def _note_arrival(self) -> None:
        change = self.run.data.record.change
        self.run.has_removals |= change.removed > 0
        self._doubt_masks()
        if change.shifts_labels:  # the old predictions are of other classes
            self.state.tracker.keep(torch.empty(0, dtype=torch.int64))

    def _is_stream(self) -> bool:
        loaders = self.run.data.loaded.loaders if self.run.data.loaded else []
        return any(loaders[at] is None for at in self.state.loaders if at < len(loaders))

    def merge_ranks(self, trainer: Trainer) -> None:
        """Every rank takes in every rank's batches, so any one of them holds the whole state."""
        if not self.active or not self.run.is_watching:
            return
        self._take_in(ranks.gather(trainer, (self.state.tracker.visits.collect(), self.run.watch.notes())))

    def _take_in(self, parts: list[tuple[Any, label_watch.Notes]]) -> None:
        state, (tables, everyone) = self.state, zip(*parts, strict=True)
        off_label = next(filter(None, (notes.off_label for notes in everyone)), None)
        task = next(filter(None, (notes.task for notes in everyone)), None)
        state.tracker.switch_to(task or state.tracker.task.name)
        visits = [] if off_label else merging.without_copies(list(tables))
        # Augmented masks differ from visit to visit, so their ids are doubted only if the ranks' data differs too.
        is_comparable = not state.tracker.task.may_move or len(self._samples.catalogues) > 1
        if off_label and (not self.extra_passes or task not in (None, "classes")):
            self._give_up(OtherTask(*off_label if self.extra_passes else (off_label[0], _PASSES_OFF)))
        elif is_comparable and self.sample_id is not None and merging.clash(visits):
            self.cannot_work(merging.NOT_UNIQUE)
        elif is_comparable and len(visits) > 1 and merging.clash(visits):
            self.cannot_work(merging.CLASH)
        if not self.active:
            return
        if off_label and not state.off_label:  # this epoch's earlier steps may have been mixed too
            state.off_label = self.run.watch.off_label = off_label
            state.mixes_in_collate = any(notes.is_in_batch for notes in everyone)
            state.tracker.visits.clear()
        for notes in everyone:
            state.pulled.update(notes.pulled)
            state.masked.update(notes.masked)
            state.names.update(notes.names)
            state.loaders = sorted({*state.loaders, *notes.loaders})
        self.run.watch.ignored = self.ignored()
        state.tracker.visits.accept(visits, self.ignored())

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
        except Unusable as reason:
            self._give_up(reason)

    def _give_up(self, reason: Unusable) -> None:
        if self.is_no_fault(reason):
            self.does_not_apply(reason.args[0])
        else:
            self.cannot_work(str(reason))

    def _end_epoch(self, trainer: Trainer) -> None:
        self.merge_ranks(trainer)
        self._judge_epoch(trainer)

    def _judge_epoch(self, trainer: Trainer) -> None:
        state, tracker = self.state, self.state.tracker
        if not self.active or not (len(tracker.visits) or tracker.visits.non_finite):
            return
        self.report("non_finite", label_findings.non_finite(tracker.visits.non_finite), warn=True)
        tracker.visits.non_finite = self.run.distinct = 0
        self._update_rosters()
        known = len(tracker.ids)
        if (
            summary := tracker.end_epoch(trainer.current_epoch, streams.fair(tracker.ids, state.thinning))
        ) is None:
            return
        if tracker.replacements > 1:
            self.cannot_work(merging.UNSTABLE)
            return
        if summary.separation > state.peak[0] or len(tracker.ids) > 1.1 * known or tracker.replacements:
            state.peak = summary.separation, trainer.current_epoch
        # Usually they are the same numbers, which need be held and saved only once.
        state.rosters = [
            x._replace(keys=tracker.ids) if torch.equal(x.keys, tracker.ids) else x for x in state.rosters
        ]
        if self._is_stream() and len(tracker.ids) > streams.MOST:
            state.thinning = streams.thin(tracker, state.names, state.thinning)
        if state.thinning:
            self.note(
                "stream",
                f"of so long a stream it keeps 1 sample in {2**state.thinning}, and the most suspect",
            )
        fair, total = streams.fair(tracker.ids, state.thinning), sum(len(x.keys) for x in state.rosters)
        injected = bool(callbacks(trainer, "LabelNoise"))
        state.logged = label_findings.scalars(tracker, summary, fair, injected=injected)
        self.log_scalars(trainer, state.logged)
        found = label_findings.findings(
            tracker, summary, fair, total, state.peak, self.group, self._file, self._class_names()
        )
        for topic, finding in found:
            self.report(topic, finding)
        self.run.has_news = True

    def _update_rosters(self) -> None:
        """Note which samples the training data now has, and where, and drop the others."""
        state, data, by_id = self.state, self.run.data, self.sample_id is not None
        if data.loaded is self.run.loaded and state.rosters:
            return
        state.rosters, state.by_id = roster.rosters(data, state.loaders, by_id=by_id), by_id
        if data.loaded is not self.run.loaded and not data.record.resamples and not self._is_stream():
            present = roster.present(data, state.rosters, by_id=by_id)
            if present is not None or self.run.has_removals:
                state.tracker.keep(state.tracker.visits.ids() if present is None else present)
        self.run.loaded, self.run.has_removals = data.loaded, False

    @property
    def _file(self) -> str:
        return f"label_issues{self.group.removeprefix(self.tag)}.csv"

    def _origins(self) -> Origins:
        if self.run.loaded is None:
            return self.state.origins or Origins()
        return roster.origins(self.run.loaded, self.state.rosters, self._class_names())

    def _class_names(self) -> list[str]:
        data = self.run.data
        return data.catalogue.classes or datasets.class_names([data.trainer.lightning_module])
