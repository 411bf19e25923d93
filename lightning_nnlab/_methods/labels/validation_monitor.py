"""The part of `MemorizationMonitor` that reports on validation labels."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pytorch_lightning import LightningModule, Trainer

from lightning_nnlab._lightning import logs, summary
from lightning_nnlab._lightning.data import batch_fields, validation_tap
from lightning_nnlab._lightning.monitor import Monitor, MonitorRun
from lightning_nnlab._methods.labels import issue_table, label_findings
from lightning_nnlab._methods.labels.batch_labels import NoTask, OtherTask, Unusable
from lightning_nnlab._methods.labels.issue_table import LabelIssues
from lightning_nnlab._methods.labels.label_watch import Sites
from lightning_nnlab._methods.labels.validation_labels import ValidationLabels
from lightning_nnlab._report.findings import Finding, Verdict


@dataclass
class ValidationRun(MonitorRun):
    validation: ValidationLabels | None = None
    overview: dict[str, list[str]] = field(default_factory=lambda: {"training": [], "validation": []})


class ValidationMonitor(Monitor):
    """Its results are in `unsaved`: they need no history, and a `validate` must leave the fit's state alone."""

    run: ValidationRun
    logits: str | None
    target: batch_fields.Field
    sample_id: batch_fields.Field
    was_asked_for = True
    """If not, as in `recommended_monitors`, labels that it cannot score get a quiet line and no warning."""

    def sites(self) -> Sites:
        """Where training's logits are."""
        raise NotImplementedError

    def ignored(self) -> list[int]:
        """The classes that the loss passes over."""
        raise NotImplementedError

    def validation_issues(self) -> LabelIssues:
        """The rows of `validation_label_issues.csv`, from the last validation of a fit or from `trainer.validate()`.

        On several ranks, only rank 0 has them.
        """
        self.results()
        if "table" not in self.unsaved:
            reason = self.unsaved.get(
                "problem", "no fit with validation, and no trainer.validate(), has ended"
            )
            raise RuntimeError(f"{self.name} has scored no validation labels: {reason}")
        return LabelIssues(**self.unsaved["table"])

    @property
    def findings(self) -> list[Finding]:
        return [*super().findings, *self._validation_findings()]

    def verdict(self) -> Verdict:
        lines = [line for part in self.run.overview.values() for line in part]
        return super().verdict()._replace(results=lines if self.active else ())

    def is_no_fault(self, reason: Unusable) -> bool:
        return isinstance(reason, NoTask) or (isinstance(reason, OtherTask) and not self.was_asked_for)

    def prepare_validation(self, trainer: Trainer) -> None:
        tap = self.cleanup.enter_context(validation_tap.tap(trainer))
        self.run.validation, self.unsaved = ValidationLabels(trainer, tap, self), {}

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.run.validation is not None and not trainer.sanity_checking:
            self.run.validation.open(self.sites(), self.ignored())

    def on_validation_batch_start(
        self, trainer: Trainer, module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self.run.validation is not None and not trainer.sanity_checking:
            self.run.validation.begin(dataloader_idx, batch_idx, self.step_cleanup)

    def on_validation_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self.step_cleanup.close()
        if self.run.validation is not None:
            self.run.validation.end()
        super().on_validation_batch_end(trainer, *args, **kwargs)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" or self.run.validation is None:
            return
        self.judge_validation(trainer, [])
        if (problem := self.run.validation.problem) is not None and not self.is_no_fault(problem):
            self.warn(str(problem))
        elif problem is None and trainer.is_global_zero:
            own = Verdict(
                self.name, True, list(self._validation_findings()), [], self.run.overview["validation"]
            )
            summary.summarise(trainer, [own], charts=False)

    def judge_validation(self, trainer: Trainer, classes: list[str]) -> None:
        """Score the latest validation, and write its table. Collective."""
        if (labels := self.run.validation) is None or not labels.has_run or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        if (table := labels.judge(classes)) is None:
            if labels.problem is not None:
                self.unsaved = {"problem": str(labels.problem)}
                self.note("validation", f"validation labels: {labels.problem.args[0]}")
            return
        file, tracker = f"validation_label_issues{self.group.removeprefix(self.tag)}.csv", labels.tracker
        found = dict(
            label_findings.verdict(tracker, None, f"validation {tracker.task.unit}", file, labels.classes)
        )
        lines = list(label_findings.overview(tracker, None, file, labels.classes))
        if (
            trainer.state.fn == "fit"
        ):  # the training labels have the details, and say if the network is too weak
            lines, found["inconclusive"] = lines[:1], None
        self.unsaved = {"table": table._asdict(), "findings": [tuple(x) for x in found.values() if x]}
        issue_table.write_csv(table, f"{logs.folder(trainer)}/{file}")
        self.run.overview["validation"] = lines

    def _validation_findings(self) -> Iterator[Finding]:
        return (Finding(*fields) for fields in self.unsaved.get("findings", ()))
