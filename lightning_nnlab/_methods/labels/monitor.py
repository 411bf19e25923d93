"""Which labels are wrong, from the run that you already do."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import fsspec
import torch
from pytorch_lightning import LightningModule, Trainer

from lightning_nnlab._lightning import logs, loop, ranks
from lightning_nnlab._lightning.data import batch_fields, datasets, loader_tap
from lightning_nnlab._lightning.monitor import FAILED
from lightning_nnlab._lightning.other_callbacks import callbacks
from lightning_nnlab._methods.labels import issue_table, label_findings, label_watch, pictures
from lightning_nnlab._methods.labels.critical_samples import CriticalSamples
from lightning_nnlab._methods.labels.issue_table import LabelIssues, Roster
from lightning_nnlab._methods.labels.tracker import SampleDynamics, SampleTracker
from lightning_nnlab._torch.checks import check_bool, check_number

_STEPS_PER_MEETING = 256
_SECONDS_PER_WRITE = 60.0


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
        self.target, self.sample_id = (
            batch_fields.check_field("target", target),
            batch_fields.check_field("sample_id", sample_id),
        )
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
            paths = issue_table.files(state["rosters"], self.run["loaders"])
        return issue_table.issues(state["tracker"], state["rosters"], paths, state["names"])

    def dynamics(self) -> SampleDynamics:
        """Each sample's margin, confidence, forgetting events and first-learned epoch, in `label_issues` order."""
        tracker: SampleTracker = self._measured()["tracker"]
        keys = issue_table.listed(tracker, self.state["rosters"])
        return tracker.dynamics(keys[issue_table.ranking(tracker, keys)])

    def prepare(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.run["tap"] = self.cleanup.enter_context(loader_tap.tap(trainer))

    def start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.run.update(file=f"label_issues{self.group.removeprefix(self.tag)}.csv", distinct=0)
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
        with self._watching():
            arguments = self.state["sites"], self.logits, self.target, self.sample_id, self.guard
            self.run["watch"] = label_watch.LabelWatch(pl_module, self.run["tap"], *arguments)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self.step_cleanup.close()  # the module may have skipped the last batch, and its end hook with it
        if not loop.only_forwards(trainer):
            with self._watching():
                if "version" not in self.run:  # as of the epoch's start: a later one is of data still to come
                    self.run["version"] = label_watch.data_version(trainer)
                self.run["watch"].begin(self.state["steps"], self.step_cleanup)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.step_cleanup.close()
        if not loop.only_forwards(trainer):
            with self._watching():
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
        if self.run["even"] and not cut_short:
            self._end_epoch(trainer)

    def finish(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_epoch(trainer)
        if self.active and not len(self.state["tracker"].ids):
            self._give_up(self.run["watch"].why_nothing())
        if self.active:
            super().finish(trainer, pl_module)
            self._publish(trainer, final=True)

    def interrupted(self, trainer: Trainer) -> None:
        if "loaders" in self.run:  # keep what the finished epochs have shown
            self._publish(trainer, final=True)

    def merge_ranks(self, trainer: Trainer) -> None:
        """Every rank takes in every rank's batches, so any one of them holds the whole state."""
        if not self.active or "watch" not in self.run:
            return
        state = self.state
        own = state["tracker"].visits.collect(), self.run["watch"].notes()
        tables, everyone = zip(*ranks.gather(trainer, own), strict=True)
        visits = label_watch.without_copies(list(tables))
        if any(x.mixed for x in everyone):
            self._give_up(label_watch.OtherTask(*label_watch.MIXED))
        elif label_watch.clash(visits):
            self.cannot_work(label_watch.CLASH)
        if not self.active:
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

    def switched_off(self, how: str) -> None:
        """Unless the fault was our own, withdraw what was said so far, which the same cause may have spoiled."""
        if how != FAILED:
            self._state = self.initial_state()
            if "written" in self.run:
                issue_table.remove(self.run["written"])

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
        state, tracker = self.state, self.state["tracker"]
        if not self.active or not (len(tracker.visits) or tracker.visits.non_finite):
            return
        self.report("non_finite", label_findings.non_finite(tracker.visits.non_finite), warn=True)
        tracker.visits.non_finite = self.run["distinct"] = 0
        self._update_sample_index(trainer)
        known = len(tracker.ids)
        if (summary := tracker.end_epoch(trainer.current_epoch)) is None:
            return
        if tracker.replacements > 1:
            self.cannot_work(label_watch.UNSTABLE)
            return
        if summary.separation > state["peak"][0] or len(tracker.ids) > 1.1 * known or tracker.replacements:
            state["peak"] = summary.separation, trainer.current_epoch
        # Usually they are the same numbers, which need be held and saved only once.
        state["rosters"] = [
            x._replace(keys=tracker.ids) if torch.equal(x.keys, tracker.ids) else x for x in state["rosters"]
        ]
        keys = issue_table.listed(tracker, state["rosters"])
        injected = bool(callbacks(trainer, "LabelNoise"))
        state["logged"] = label_findings.scalars(tracker, summary, keys, injected=injected)
        self.log_scalars(trainer, state["logged"])
        found = label_findings.findings(tracker, summary, keys, state["peak"], self.group, self.run["file"])
        for topic, finding in found:
            self.report(topic, finding)
        if time.monotonic() > self.run["write_after"]:
            self._publish(trainer, final=False)

    def _update_sample_index(self, trainer: Trainer) -> None:
        """Note which samples the training data now has, and where. Collective."""
        state, rosters, version = self.state, [], self.run.pop("version", self.state["version"])
        self.run["loaders"] = loaders = list(map(loader_tap.untapped, loop.train_loaders(trainer)))
        if self.sample_id is None:
            rosters = issue_table.rosters(loaders, state["loaders"], self.run["tap"].keys)
        digests, versions = zip(*ranks.gather(trainer, (issue_table.digest(rosters), version)), strict=True)
        if len(set(digests)) > 1:  # each rank has its own part of the data, and positions mean nothing
            rosters = []
        if rosters and versions[0] != state["version"] and digests[0] == issue_table.digest(state["rosters"]):
            state["tracker"].forget()  # new data in the same places
        state["rosters"], state["version"] = rosters, versions[0]

    def _publish(self, trainer: Trainer, *, final: bool) -> None:
        """Write the table and the pictures. A long fit does so now and then, at a small share of its time."""
        state, start = self.state, time.monotonic()
        loaders = self.run.get("loaders")
        if final and loaders is not None:
            state["paths"] = issue_table.files(state["rosters"], loaders)
        if not trainer.is_global_zero or trainer.fast_dev_run or not len(state["tracker"].ids):  # type: ignore[attr-defined]
            return
        path = f"{logs.folder(trainer)}/{self.run['file']}"
        issue_table.write_csv(table := self.label_issues(), path)
        self.run["written"] = path
        if viewers := logs.viewers(trainer):
            self.log_chart(trainer, "scores", lambda: pictures.score_panels(table))
            data = {x.loader: loaders[x.loader].dataset for x in state["rosters"] if loaders}
            holders = [loop.datamodule(trainer), trainer.lightning_module]
            if data and (sheet := pictures.suspects(table, data, holders)) is not None:
                logs.image(trainer, f"{self.group}/suspects", sheet, upload=self.upload_samples)
                if not self.upload_samples and any(viewer.uploads for viewer in viewers):
                    with fsspec.open(f"{path.removesuffix('.csv')}.png", "wb") as file:
                        sheet.save(file, "PNG")
        self.run["write_after"] = start + _SECONDS_PER_WRITE + 200 * (time.monotonic() - start)

    def _measured(self) -> dict[str, Any]:
        if not len((state := self.results())["tracker"].ids):
            reasons = [finding.remedy for finding in self.findings if finding.kind == "not_measured"]
            reasons = [self._off[1]] if self._off else reasons
            raise RuntimeError(
                f"{self.name} has scored no labels: {(reasons or ['no epoch has ended yet'])[0]}"
            )
        return state
