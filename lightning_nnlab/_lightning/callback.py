"""The base of every callback: identity, state, clean-up and logging."""

import math
import re
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, is_dataclass
from functools import cache
from typing import Any, ClassVar, TypeVar, final, get_type_hints

from pytorch_lightning import LightningModule, Trainer

from lightning_nnlab._lightning import internals, logs, ranks, summary
from lightning_nnlab._lightning.namespaces import Callback
from lightning_nnlab._lightning.spawn_results import SpawnResults
from lightning_nnlab._lightning.support import tensor_parallel, unsupported
from lightning_nnlab._report import charts
from lightning_nnlab._report.findings import NNLabWarning, Verdict
from lightning_nnlab._torch.internals import UnsupportedVersion

STATE_FORMAT = 2
C = TypeVar("C", bound="NNLabCallback")


class NewerFormat(ValueError):
    """Going on without this state would drop it from the next checkpoint, so even a monitor refuses."""


def peers(trainer: Trainer, kind: type[C]) -> list[C]:
    """The Trainer's callbacks of this kind, in order."""
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]  # type: ignore[attr-defined]


@dataclass
class State:
    """All that a checkpoint must hold: types that load under `weights_only=True`, and dataclasses of those."""


@dataclass
class Run:
    """The live objects of one `fit` or `validate`, such as layers and loaders. It is never pickled."""

    is_fit: bool = False
    even: bool = True
    """Whether all ranks end their epochs at the same step, and so may meet there."""
    has_ended: bool = False
    notes: dict[str, str] = field(default_factory=dict)


_annotations: Callable[[type], dict[str, Any]] = cache(get_type_hints)


class NNLabCallback(Callback):
    """See docs/architecture.md. The hooks here are final, and call the empty methods above them in a fixed order.

    A subclass annotates `state` and `run` with its own dataclasses, and the base makes them.
    """

    state: State
    """On resuming it is in place by `start`, and not always sooner."""
    run: Run
    tag: ClassVar[str]
    """The group of the summary tags. Per-layer detail goes under `{tag}_layers/`."""
    dashboard: ClassVar[logs.Charts] = {}
    """Charts for the shared dashboard, with tags written as in `log_scalars`."""

    def __init__(self) -> None:
        self._ordinal: int | None = None
        self._spawn_results = SpawnResults()
        self._model: weakref.ref[LightningModule] | None = None
        self._warned: set[str] = set()
        self._speaks = True
        self._has_fitted = False
        self.unsaved: dict[str, Any] = {}
        """Results of the latest run that no checkpoint holds. They too come back from a spawned worker."""
        self.reset_state()
        self._new_run()

    def reset_state(self) -> None:
        self.state = _annotations(type(self))["state"]()

    def forget_model(self) -> None:
        """The history is another model's."""
        self.reset_state()

    def prepare(self, trainer: Trainer) -> None:
        """A fit is being set up. No checkpoint has been read, and no loader made."""

    def prepare_validation(self, trainer: Trainer) -> None:
        """The same for `trainer.validate()`."""

    def before_training(self, trainer: Trainer) -> None:
        """The model is wrapped, and its optimisers are as they were built. Refuse a set-up here."""

    def start(self, trainer: Trainer) -> None:
        """The state and the loaders are in place, and the first batch comes next."""

    def before_batch(self, trainer: Trainer, batch: Any) -> None:
        """A training batch is on the device. What goes on `step_cleanup` is undone as it ends."""

    def after_batch(self, trainer: Trainer) -> None:
        """It has been trained on."""

    def after_epoch(self, trainer: Trainer) -> None:
        """A training epoch, and its validation, have ended."""

    def before_saving(self, trainer: Trainer, checkpoint: dict[str, Any]) -> None:
        """A checkpoint of this fit is being written."""

    def finish(self, trainer: Trainer) -> None:
        """Training has ended."""

    def interrupted(self, trainer: Trainer) -> None:
        """An exception or Ctrl-C is ending the run, perhaps on this rank alone."""

    def merge_ranks(self, trainer: Trainer) -> None:
        """Bring what this rank alone knows into `state`. All ranks call it, before a save and at the end."""

    def on_schedule_restart(self, trainer: Trainer, optimizers: Sequence[int]) -> None:
        """The rates of the optimisers at these positions have been put back to their first values."""

    @property
    def active(self) -> bool:
        """False once a monitor has switched itself off for this run."""
        return True

    def verdict(self) -> Verdict:
        return Verdict(self.name, False, [], list(self.run.notes.values()))

    def results(self) -> Any:
        """`state`, for methods that users call: after a spawned fit it is fetched from the worker."""
        if (sent := self._spawn_results.receive()) is not None:
            self._load_shared(sent)
            self.load_state_dict(sent["state"])
            self._has_fitted, self.unsaved = True, sent["unsaved"]
        return self.state

    def state_dict(self) -> dict[str, Any]:
        saved = {key: dict(vars(x)) if is_dataclass(x) else x for key, x in vars(self.results()).items()}
        return {"format": STATE_FORMAT, **saved}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["format"] > STATE_FORMAT:
            raise NewerFormat(
                f"{self.name}'s state in this checkpoint has format {state_dict['format']}, and this version reads "
                f"up to {STATE_FORMAT}. Upgrade lightning-nnlab"
            )
        self.reset_state()
        for key, default in vars(self.state).items():
            if key in state_dict:
                kind, value = type(default), state_dict[key]
                setattr(self.state, key, kind(**value) if is_dataclass(kind) else value)

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def ordinal(self) -> int:
        """0 for the first callback of this class in the Trainer, 1 for the second."""
        return self._ordinal or 0

    @property
    def state_key(self) -> str:
        """The class and its ordinal, so that arguments can change between a checkpoint and its resume."""
        if self._ordinal is None:  # the Trainer demands distinct keys before it shows us our neighbours
            return f"{self.name}@{id(self):x}"
        return f"{self.name}[{self._ordinal + 1}]" if self._ordinal else self.name

    @property
    def group(self) -> str:
        return f"{self.tag}_{self.ordinal + 1}" if self.ordinal else self.tag

    @final
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()
        self._speaks = trainer.is_global_zero
        self._ordinal = [x for x in peers(trainer, type(self)) if x.name == self.name].index(self)
        self.results()
        try:
            internals.check(trainer)
        except UnsupportedVersion as error:
            self.cannot_work(str(error))
            return
        is_another_model = self._model is not None and self._model() is not pl_module
        if stage != "fit":
            if is_another_model:
                self._set_results_aside()
            if stage == "validate" and not unsupported(trainer):
                self.prepare_validation(trainer)
            return
        if is_another_model:
            self.forget_model()
            self._warned.clear()
        self._model = weakref.ref(pl_module)
        if culprit := unsupported(trainer):
            remedy = "Use one device, DDP, FSDP or ModelParallelStrategy"
            self.cannot_work(f"{culprit} is not supported. {remedy}")
        else:
            self._join(trainer)
            self.prepare(trainer)

    def _join(self, trainer: Trainer) -> None:
        """Take part in what the Trainer's callbacks share. With the next two, this is for `Follower`."""

    def _save_shared(self, checkpoint: dict[str, Any]) -> None:
        """Write that into the checkpoint, unless another callback has."""

    def _load_shared(self, checkpoint: dict[str, Any]) -> None:
        """Read it, before any callback's own state is loaded."""

    @final
    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn != "fit":
            self._set_results_aside()
        self._load_shared(checkpoint)

    def _set_results_aside(self) -> None:
        """Until this `validate` or `test` ends: it is of other weights than those that the fit ended with."""
        if self._has_fitted:
            self.cleanup.callback(setattr, self, "state", self.state)
            self.reset_state()

    def cannot_work(self, reason: str) -> None:
        """An intervention refuses. A monitor overrides this to warn."""
        raise RuntimeError(f"{self.name}: {reason}")

    @final
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.run.is_fit = True
        if trainer.world_size > 1 and tensor_parallel(trainer):
            self.cannot_work(
                "tensor parallelism is not supported. Use ModelParallelStrategy(tensor_parallel_size=1)"
            )
        else:
            self.before_training(trainer)

    @final
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_fitted = True
        lengths = set(ranks.gather(trainer, trainer.num_training_batches))
        self.run.even = trainer.world_size == 1 or (len(lengths) == 1 and math.inf not in lengths)
        everyone = [callback for callback in peers(trainer, NNLabCallback) if callback.active]
        if self is everyone[0] and (sections := {x.group: x._charts() for x in everyone if x.dashboard}):
            logs.dashboard(trainer, sections)
        self.start(trainer)

    @final
    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self.step_cleanup.close()  # the module may have skipped the last batch, and its end hook with it
        self.before_batch(trainer, batch)

    @final
    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self.step_cleanup.close()
        self.after_batch(trainer)

    @final
    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.step_cleanup.close()
        self.after_epoch(trainer)

    @final
    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self.run.is_fit and trainer.state.fn == "fit":
            self.before_saving(trainer, checkpoint)
            self.merge_ranks(trainer)
            checkpoint["callbacks"][self.state_key] = self.state_dict()
        self._save_shared(checkpoint)

    @final
    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.step_cleanup.close()
        self.merge_ranks(trainer)
        self.finish(trainer)
        self.run.has_ended = True

    @final
    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        everyone = peers(trainer, NNLabCallback)
        ran = any(x.run.has_ended or not x.active for x in everyone)
        if self is everyone[-1] and trainer.is_global_zero and ran:
            summary.summarise(trainer, [callback.verdict() for callback in everyone])

    @final
    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()
        if trainer.is_global_zero and self._spawn_results.in_worker() and internals.spawns_workers(trainer):
            self._save_shared(sent := {"state": self.state_dict(), "unsaved": self.unsaved})
            self._spawn_results.send(sent)

    @final
    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        try:
            if self.active:
                self.interrupted(trainer)
        finally:
            self._close()

    def __getstate__(self) -> dict[str, Any]:
        self.results()
        # Lightning lends each callback the module's `log`, which would bring the module along.
        transient = {"log", "log_dict", "cleanup", "step_cleanup", "run"}
        return {key: value for key, value in vars(self).items() if key not in transient} | {"_model": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._new_run()

    def _new_run(self) -> None:
        self.cleanup = ExitStack()
        """Unwound when `fit` or `validate` ends, however it ends."""
        self.step_cleanup = ExitStack()
        """The same, and also as each training batch ends."""
        self.run = _annotations(type(self))["run"]()

    def _close(self) -> None:
        with self.cleanup, self.step_cleanup:
            self._new_run()

    def warn(self, message: str, topic: str | None = None) -> None:
        """Warn once for each topic (by default, each message), from rank 0."""
        if (topic := topic or message) not in self._warned:
            self._warned.add(topic)
            if self._speaks:
                warnings.warn(f"{self.name}: {message}", NNLabWarning, stacklevel=2)

    def note(self, topic: str, text: str | None) -> None:
        """Say in the summary's one quiet line that something did not apply, or withdraw that with `None`."""
        if text is None:
            self.run.notes.pop(topic, None)
        else:
            self.run.notes[topic] = text

    def say(self, message: str) -> None:
        """Print a line, from rank 0."""
        if self._speaks:
            summary.say(f"{self.name}: {message}")

    def log_scalars(
        self, trainer: Trainer, values: Mapping[str, float], layers: Mapping[str, float] | None = None
    ) -> None:
        """Log `{group}/key` and `{group}_layers/key`. `monitor=` can use the first, so call it on every rank."""
        detail = {f"{self.group}_layers/{key}": value for key, value in (layers or {}).items()}
        logs.scalars(trainer, {f"{self.group}/{key}": value for key, value in values.items()}, detail)

    def log_chart(self, trainer: Trainer, key: str, panels: Callable[[], Sequence[charts.Panel]]) -> None:
        """Draw `panels()` as `{group}/key`, if there is a logger to show it."""
        if logs.viewers(trainer) and (shown := panels()):
            logs.image(trainer, f"{self.group}/{key}", charts.draw(shown))

    def _charts(self) -> logs.Charts:
        return {
            title: [f"^{re.escape(self.group)}/{key}$" for key in keys]
            for title, keys in self.dashboard.items()
        }
