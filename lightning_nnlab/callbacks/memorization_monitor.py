"""Which labels are wrong, from the run that you already do."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from pytorch_lightning import LightningModule, Trainer

from lightning_nnlab._trainer import datasets, logs, loop, ranks, samples
from lightning_nnlab._trainer.neighbours import callbacks
from lightning_nnlab.callbacks import (
    _label_findings,
    _label_pictures,
    _label_report,
    _label_watch,
)
from lightning_nnlab.callbacks._critical_samples import CriticalSamples
from lightning_nnlab.callbacks._label_report import LabelIssues, Roster
from lightning_nnlab.functional._checks import check_number
from lightning_nnlab.functional.sample_tracker import SampleDynamics, SampleTracker

_STEPS_PER_MEETING = 256
_SECONDS_PER_WRITE = 60.0


class MemorizationMonitor(CriticalSamples):
    """Rank the training labels by how likely they are to be wrong, flag the worst, and say when memorisation begins.

    It follows each sample's logits through the fit, as `functional.SampleTracker` describes, and writes
    `label_issues.csv` in the Trainer's log folder.

    Args:
        logits: The name or type of the layer that gives the logits. By default it is the last whose output the loss
            trains towards the labels.
        target: The key or position of the labels in the batch, where that is ambiguous.
        sample_id: The key or position of an id in the batch. Streams need one.
        critical_sample_radius: Also log the critical sample ratio of 256 validation samples, within this L∞
            distance in the units of the input. It costs eleven forward and backward passes a validation.
    """

    tag = "memorization"
    dashboard: ClassVar = {
        "Memorisation begins as separation falls": ["separation", "memorized"],
        "Share of labels that are wrong": ["noise_rate"],
        "Against injected noise": ["clean_accuracy", "corrupted_accuracy", "precision", "recall"],
    }

    def __init__(
        self,
        *,
        logits: str | None = None,
        target: int | str | None = None,
        sample_id: int | str | None = None,
        critical_sample_radius: float | None = None,
    ) -> None:
        super().__init__()
        for name, value in {"logits": logits, "target": target, "sample_id": sample_id}.items():
            if value is not None and type(value) not in ((str,) if name == "logits" else (str, int)):
                raise TypeError(
                    f"{name} must be a name{'' if name == 'logits' else ' or a position'}, got {value!r}"
                )
        if critical_sample_radius is not None:
            critical_sample_radius = check_number("critical_sample_radius", critical_sample_radius, 0)
        self.logits, self.target, self.sample_id = logits, target, sample_id
        self.critical_sample_radius = critical_sample_radius

    def initial_state(self) -> dict[str, Any]:
        return super().initial_state() | {
            "tracker": SampleTracker(),
            "steps": 0,
            "sites": {},  # where the logits are
            "pulled": Counter(),  # by class, the checked rows that the loss trained
            "masked": Counter(),  # and those that it left alone
            "loaders": [],
            "rosters": [],
            "paths": None,
            "names": {},
            "version": "",
            "peak": (-1.0, 0),
            "logged": {"separation": 0.0, "memorized": 0.0},
        }

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return state | {
            "tracker": state["tracker"].state_dict(),
            "rosters": list(map(tuple, state["rosters"])),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.state["tracker"] = SampleTracker()
        self.state["tracker"].load_state_dict(state_dict["tracker"])
        self.state["rosters"] = [Roster(*fields) for fields in self.state["rosters"]]

    def label_issues(self) -> LabelIssues:
        """The rows of `label_issues.csv`, the most suspect first. During a fit they are as of the last whole epoch."""
        state = self._measured()
        paths = state["paths"]
        if "loaders" in self.run:
            paths = _label_report.files(state["rosters"], self.run["loaders"])
        return _label_report.issues(state["tracker"], state["rosters"], paths, state["names"])

    def dynamics(self) -> SampleDynamics:
        """Each sample's margin, confidence, forgetting events and first-learned epoch, in `label_issues` order."""
        tracker: SampleTracker = self._measured()["tracker"]
        keys = _label_report.listed(tracker, self.state["rosters"])
        return tracker.dynamics(keys[_label_report.ranking(tracker, keys)])

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit" and self.active:
            self.run["tap"] = self.cleanup.enter_context(samples.tap(trainer))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        folder = str(trainer.log_dir or trainer.default_root_dir).rstrip("/")  # all ranks must ask
        if not self.active:
            return
        self.run.update(file=f"{folder}/label_issues{self.group.removeprefix(self.tag)}.csv", distinct=0)
        self.run["write_after"] = time.monotonic() + _SECONDS_PER_WRITE
        self.state["paths"] = None  # they would swell every checkpoint
        counts = [datasets.sample_count(loader) or 0 for loader in loop.train_loaders(trainer)]
        visits = self.state["tracker"].visits
        visits.expected_samples = max(visits.expected_samples, *ranks.gather(trainer, sum(counts)))
        # Whoever monitors these may look before the first epoch has ended.
        for name, value in self.state["logged"].items():
            trainer.callback_metrics.setdefault(
                f"{self.group}/{name}", torch.tensor(value, dtype=torch.float32)
            )
        with self._watching(trainer):
            arguments = self.state["sites"], self.logits, self.target, self.sample_id
            self.run["watch"] = _label_watch.LabelWatch(pl_module, self.run["tap"], *arguments)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self.step_cleanup.close()  # the module may have skipped the last batch, and its end hook with it
        if self._following(trainer):
            with self._watching(trainer):
                if "version" not in self.run:  # as of the epoch's start: a later one is of data still to come
                    self.run["version"] = _label_watch.data_version(trainer)
                self.run["watch"].begin(self.state["steps"], self.step_cleanup)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.step_cleanup.close()
        if self._following(trainer):
            with self._watching(trainer):
                self.run["watch"].end(self.state["steps"], self.state["tracker"])
        if not self.active:
            return
        self.state["steps"] += 1
        # Not in `on_train_epoch_end`: validation, and with it checkpoints and early stopping, come before that.
        if self.run["even"] and (trainer.is_last_batch or batch_idx + 1 >= trainer.num_training_batches):
            self._end_epoch(trainer)
        elif self.state["steps"] % _STEPS_PER_MEETING == 0:
            self.merge_ranks(trainer)
            # An endless epoch, or ranks whose epochs end apart: go by how often the samples have come round.
            visits, rounds = self.state["tracker"].visits, 3 if self.run["even"] else 2
            if len(visits) >= rounds * self.run["distinct"]:
                self.run["distinct"] = visits.distinct()
                if len(visits) >= rounds * self.run["distinct"] > 0:
                    self._end_epoch(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.step_cleanup.close()
        cut_short = (
            trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        )  # a resume will finish it
        if self.active and self.run["even"] and not cut_short:
            self._end_epoch(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.step_cleanup.close()
        if self.active:
            self._end_epoch(trainer)
        if self.active and not len(self.state["tracker"].ids):
            self.cannot_work(self.run["watch"].why_nothing())
        if self.active:
            with self.guarded():
                self._publish(trainer, final=True)
        super().on_train_end(trainer, pl_module)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        try:
            if self.active and "loaders" in self.run:  # keep what the finished epochs have shown
                with self.guarded():
                    self._publish(trainer, final=True)
        finally:
            super().on_exception(trainer, pl_module, exception)

    def merge_ranks(self, trainer: Trainer) -> None:
        """Every rank takes in every rank's batches, so any one of them holds the whole state."""
        if not self.active or "file" not in self.run:
            return
        state, table, notes = self.state, {}, None
        with self._watching(trainer):
            if "watch" in self.run:
                table, notes = state["tracker"].visits.collect(), self.run["watch"].notes()
        problems, tables, everyone = zip(
            *ranks.gather(trainer, (self.run.get("problem"), table, notes)), strict=True
        )
        visits = _label_watch.without_copies(list(tables))
        problem = next(filter(None, problems), None)
        problem = problem or (any(x.mixed for x in everyone) and _label_watch.MIXED)
        if problem := problem or (_label_watch.clash(visits) and _label_watch.CLASH):
            self.cannot_work(problem)
            return
        for notes in everyone:
            for name in ("pulled", "masked", "names"):
                state[name].update(getattr(notes, name))
            state["loaders"] = sorted({*state["loaders"], *notes.loaders})
        # A class that the loss never trains is its `ignore_index`, or has weight 0.
        ignored = [
            label for label, count in state["masked"].items() if count > 2 and not state["pulled"][label]
        ]
        state["tracker"].visits.accept(visits, ignored)

    def cannot_work(self, reason: str) -> None:
        """Also withdraw what was said so far, which the same fault may have spoiled."""
        if self.active:
            super().cannot_work(reason)
            self._state = self.initial_state()
            if "written" in self.run:
                with self.guarded():
                    _label_report.remove(self.run["file"])

    def _following(self, trainer: Trainer) -> bool:
        return self.active and "problem" not in self.run and not loop.only_forwards(trainer)

    @contextmanager
    def _watching(self, trainer: Trainer) -> Iterator[None]:
        """A rank that cannot go on stops looking. The others hear of it when they next meet."""
        try:
            yield
        except Exception as error:
            known = isinstance(error, _label_watch.Unusable)
            self.run["problem"] = (
                str(error) if known else f"a measurement failed ({error!r}). Training is not affected"
            )
            if trainer.world_size == 1:
                self.cannot_work(self.run["problem"])

    def _end_epoch(self, trainer: Trainer) -> None:
        self.merge_ranks(trainer)
        state, tracker = self.state, self.state["tracker"]
        if not self.active or not (len(tracker.visits) or tracker.visits.non_finite):
            return
        self.report("non_finite", _label_findings.non_finite(tracker.visits.non_finite), warn=True)
        tracker.visits.non_finite = self.run["distinct"] = 0
        self._call_the_roll(trainer)
        with self.guarded():
            known = len(tracker.ids)
            if (summary := tracker.end_epoch(trainer.current_epoch)) is None:
                return
            if tracker.replacements > 1:
                self.cannot_work(_label_watch.UNSTABLE)
                return
            if (
                summary.separation > state["peak"][0]
                or len(tracker.ids) > 1.1 * known
                or tracker.replacements
            ):
                state["peak"] = summary.separation, trainer.current_epoch
            # Usually they are the same numbers, which need be held and saved only once.
            state["rosters"] = [
                x._replace(keys=tracker.ids) if torch.equal(x.keys, tracker.ids) else x
                for x in state["rosters"]
            ]
            keys = _label_report.listed(tracker, state["rosters"])
            injected = bool(callbacks(trainer, "LabelNoise"))
            state["logged"] = _label_findings.scalars(tracker, summary, keys, injected=injected)
            self.log_scalars(trainer, state["logged"])
            file = self.run["file"].rpartition("/")[2]
            for topic, finding in _label_findings.findings(
                tracker, summary, keys, state["peak"], self.group, file
            ):
                self.report(topic, finding)
            if time.monotonic() > self.run["write_after"]:
                self._publish(trainer, final=False)

    def _call_the_roll(self, trainer: Trainer) -> None:
        """Note which samples the training data now has, and where. Collective."""
        state, rosters, version = self.state, [], self.run.pop("version", self.state["version"])
        self.run["loaders"] = loaders = list(map(samples.untapped, loop.train_loaders(trainer)))
        with self.guarded():
            if self.sample_id is None:
                rosters = _label_report.rosters(loaders, state["loaders"], self.run["tap"].keys)
        digests, versions = zip(*ranks.gather(trainer, (_label_report.digest(rosters), version)), strict=True)
        if len(set(digests)) > 1:  # each rank has its own part of the data, and positions mean nothing
            rosters = []
        if (
            rosters
            and versions[0] != state["version"]
            and digests[0] == _label_report.digest(state["rosters"])
        ):
            state["tracker"].forget()  # new data in the same places
        state["rosters"], state["version"] = rosters, versions[0]

    def _publish(self, trainer: Trainer, *, final: bool) -> None:
        """Write the table and the pictures. A long fit does so now and then, at a small share of its time."""
        state, start = self.state, time.monotonic()
        loaders = self.run.get("loaders")
        if final and loaders is not None:
            state["paths"] = _label_report.files(state["rosters"], loaders)
        if not trainer.is_global_zero or trainer.fast_dev_run or not len(state["tracker"].ids):  # type: ignore[attr-defined]
            return
        self.run["write_after"] = start + _SECONDS_PER_WRITE  # also if the writing fails
        _label_report.write_csv(table := self.label_issues(), self.run["file"])
        self.run["written"] = True
        if logs.writers(trainer):
            self.log_chart(trainer, "scores", lambda: _label_pictures.score_panels(table))
            data = {x.loader: loaders[x.loader].dataset for x in state["rosters"] if loaders}
            holders = [loop.datamodule(trainer), trainer.lightning_module]
            if data and (sheet := _label_pictures.suspects(table, data, holders)) is not None:
                logs.image(trainer, f"{self.group}/suspects", sheet)
        self.run["write_after"] += 200 * (time.monotonic() - start)

    def _measured(self) -> dict[str, Any]:
        if not len((state := self.results())["tracker"].ids):
            reasons = [finding.remedy for finding in self.findings if finding.kind == "not_measured"]
            raise RuntimeError(
                f"{self.name} has scored no labels: {(reasons or ['no epoch has ended yet'])[0]}"
            )
        return state
