"""Which labels are wrong, from the run that you already do."""

from collections.abc import Callable
from typing import Any, ClassVar

import fsspec
import torch
from PIL import Image
from pytorch_lightning import Trainer

from lightning_nnlab._lightning import logs
from lightning_nnlab._lightning.data import batch_fields
from lightning_nnlab._methods.labels import (
    issue_table,
    label_findings,
    pictures,
    roster,
    streams,
)
from lightning_nnlab._methods.labels.issue_table import LabelIssues
from lightning_nnlab._methods.labels.roster import Origins, Roster
from lightning_nnlab._methods.labels.tracker import SampleDynamics, SampleTracker
from lightning_nnlab._methods.labels.training_monitor import MemorizationState, TrainingMonitor
from lightning_nnlab._torch.checks import check_bool, check_number


class MemorizationMonitor(TrainingMonitor):
    """Rank the training labels by how likely they are to be wrong, flag the worst, and say when memorisation begins.

    It follows each sample's logits through the fit, as `functional.SampleTracker` describes, and writes
    `label_issues.csv` in the run's folder, which the summary names. The labels may be one class for each sample, token
    or pixel, sets of tags, or real numbers. Those of the last validation, or of `trainer.validate()`, go to
    `validation_label_issues.csv`.

    Args:
        logits: The name or type of the layer that gives the logits. By default it is the last whose output the loss
            trains towards the labels.
        target: The key or position of the labels in the batch, where that is ambiguous, or a function of the batch
            that returns them.
        sample_id: The same for an id of each sample. Streams need one.
        extra_passes: Run the training data through the network again, without gradients, where the steps' own logits
            will not do: once after a fit of one epoch, and under mixup or CutMix after epochs 3, 9, 27, ... and the
            last. A pass costs about a third of an epoch.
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

    def __init__(
        self,
        *,
        logits: str | None = None,
        target: int | str | Callable[[Any], Any] | None = None,
        sample_id: int | str | Callable[[Any], Any] | None = None,
        extra_passes: bool = True,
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
        self.extra_passes = check_bool("extra_passes", extra_passes)
        self.critical_sample_radius = critical_sample_radius

    def state_dict(self) -> dict[str, Any]:
        plain, state = super().state_dict(), self.state
        rosters, origins = list(map(tuple, state.rosters)), state.origins and tuple(state.origins)
        return plain | {"tracker": state.tracker.state_dict(), "rosters": rosters, "origins": origins}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        state = self.state
        state.tracker = SampleTracker()
        state.tracker.load_state_dict(state_dict["tracker"])
        state.rosters = [Roster(*fields) for fields in state.rosters]
        state.origins = Origins(*state.origins) if state.origins else Origins(state_dict.get("paths"))

    def label_issues(self) -> LabelIssues:
        """The rows of `label_issues.csv`, the most suspect first. During a fit they are as of the last whole epoch."""
        state = self._measured()
        return issue_table.issues(
            state.tracker, state.rosters, self._origins(), state.names, by_id=state.by_id
        )

    def dynamics(self) -> SampleDynamics:
        """Each sample's margin, confidence, forgetting events and first-learned epoch, in `label_issues` order."""
        tracker = self._measured().tracker
        keys = roster.listed(tracker, self.state.rosters)
        return tracker.dynamics(keys[issue_table.ranking(tracker, keys)])

    def publish(self, trainer: Trainer) -> None:
        state, loaded = self.state, self.run.loaded
        if not trainer.is_global_zero or trainer.fast_dev_run or not len(state.tracker.ids):  # type: ignore[attr-defined]
            return
        path = f"{logs.folder(trainer)}/{self._file}"
        issue_table.write_csv(table := self.label_issues(), path)
        self.run.written, fair = path, streams.fair(state.tracker.ids, state.thinning)
        self.run.overview["training"] = list(
            label_findings.overview(state.tracker, fair, self._file, self._class_names())
        )
        if viewers := logs.viewers(trainer):
            self.log_chart(trainer, "scores", lambda: pictures.score_panels(table))
            data = {
                x.loader: rows.dataset for x in state.rosters if loaded and (rows := loaded.loaders[x.loader])
            }
            if data and (sheet := pictures.suspects(table, data, self._positions())) is not None:
                logs.image(trainer, f"{self.group}/suspects", sheet, upload=self.upload_samples)
                if not self.upload_samples and any(viewer.uploads for viewer in viewers):
                    with fsspec.open(f"{path.removesuffix('.csv')}.png", "wb") as file:
                        Image.fromarray(sheet).save(file, "PNG")

    def _positions(self) -> torch.Tensor:
        """Of the table's rows, each in its dataset."""
        tracker, rosters = self.state.tracker, self.state.rosters
        return torch.cat([x.rows() for x in rosters])[
            issue_table.ranking(tracker, roster.listed(tracker, rosters))
        ]

    def _measured(self) -> MemorizationState:
        if not len(self.results().tracker.ids):
            reasons = [finding.remedy for finding in self.findings if finding.kind == "not_measured"]
            reasons = [self._off[1]] if self._off else reasons
            raise RuntimeError(
                f"{self.name} has scored no labels: {(reasons or ['no epoch has ended yet'])[0]}"
            )
        return self.state
