"""The base of the callbacks that follow samples. They share one record of those, which is checkpointed once."""

from dataclasses import dataclass, field
from typing import Any

from pytorch_lightning import LightningModule, Trainer

from lightning_nnlab._lightning import loop
from lightning_nnlab._lightning.callback import NNLabCallback, Run, State
from lightning_nnlab._lightning.data import batch_fields, format_1
from lightning_nnlab._lightning.data.identity.probes import Fields
from lightning_nnlab._lightning.data.record import CHECKPOINT_KEY, SampleRecord
from lightning_nnlab._lightning.data.watch import DataWatch, watching


@dataclass
class FollowerState(State):
    revision: int | None = None
    """Of the record, as this callback last dealt with it."""


@dataclass
class FollowerRun(Run):
    data: DataWatch = field(init=False)
    follows: bool = False


class Follower(NNLabCallback):
    """Call `has_arrived` before each optimiser step, and `catch_up` once the arrival has been dealt with."""

    state: FollowerState
    run: FollowerRun
    sample_id: batch_fields.Field = None
    target: batch_fields.Field = None

    def __init__(self) -> None:
        self._samples = SampleRecord()
        super().__init__()

    def forget_samples(self) -> None:
        """The keys in `state` are those of another record, and mean nothing in this one."""

    def has_arrived(self, trainer: Trainer) -> bool:
        """Whether samples have been added, removed or relabelled since `catch_up`. Collective."""
        self.run.data.check(self.warn)
        revision, revisions = self.state.revision, self._samples.revisions
        if revision is None or revision == revisions[-1]:
            return False
        if revision not in revisions:
            self.forget_samples()
            self.state.revision = None
        return self.state.revision is not None

    def catch_up(self) -> None:
        self.state.revision = self._samples.revisions[-1]

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.run.follows and not trainer.sanity_checking and not loop.only_forwards(trainer):
            self.run.data.check_validation(self.warn)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if state_dict["format"] == 1:
            format_1.inherit(self._samples, state_dict)
            self.state.revision = format_1.REVISION

    def forget_model(self) -> None:
        super().forget_model()
        self._samples = SampleRecord()

    def _join(self, trainer: Trainer) -> None:
        named = Fields(self.sample_id, self.target)
        self.run.data = self.cleanup.enter_context(watching(trainer, self._samples, named))
        self._samples, self.run.follows = self.run.data.record, True

    def _set_results_aside(self) -> None:
        super()._set_results_aside()
        if self._has_fitted:
            self.cleanup.callback(setattr, self, "_samples", self._samples)
            self._samples = SampleRecord()

    def _save_shared(self, checkpoint: dict[str, Any]) -> None:
        if self._samples.revisions and CHECKPOINT_KEY not in checkpoint:
            checkpoint[CHECKPOINT_KEY] = self._samples.state_dict()

    def _load_shared(self, checkpoint: dict[str, Any]) -> None:
        self._samples.load_state_dict(checkpoint.get(CHECKPOINT_KEY))
        if self.run.follows:
            self.run.data.start_over()
