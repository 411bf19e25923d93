"""The bases of the monitors: they report instead of raising, and most look only at sampled steps."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from torch import nn

from lightning_nnlab._lightning import loop, ranks
from lightning_nnlab._lightning.callback import STATE_FORMAT, NewerFormat, NNLabCallback
from lightning_nnlab._lightning.other_callbacks import monitored_tags
from lightning_nnlab._report.findings import Finding, NNLabWarning
from lightning_nnlab._torch.capture import Capture
from lightning_nnlab._torch.checks import check_int
from lightning_nnlab._torch.modules import Selector, check_selector, listing, select
from lightning_nnlab._torch.ranks import RankLeft, RanksApart, RollCall, world_size

_MEASUREMENTS_PER_PICTURE = 10
_HOOKS = [x for x in vars(Callback) if x.startswith("on_")] + [
    "setup",
    "teardown",
    "state_dict",
    "load_state_dict",
]
# A monitor that is switched off still saves its state, joins in the summary and cleans up.
_ALWAYS = {"on_fit_end", "on_exception", "teardown", "state_dict", "load_state_dict", "on_load_checkpoint"}
_BETWEEN_STEPS = {f"on_{loop}_batch_{end}" for loop in ("train", "validation") for end in ("start", "end")}
_PASS_THROUGH = (NNLabWarning, NewerFormat, RanksApart)  # the first only where the user made warnings errors
FAILED, CANNOT_WORK, NOT_APPLICABLE = "failed", "cannot_work", "not_applicable"
_HARMLESS = "it is switched off for the rest of this run, and training is not affected"


class Monitor(NNLabCallback):
    """A callback that changes nothing, never ends a run, and says what it found at the end of a fit.

    Every hook, whichever class defines it, runs through `guard`. So must any function that a monitor hands to the
    model, the optimiser or the Trainer. An error there switches the monitor off for the rest of the run. The other
    ranks hear of it before their next collective, so a subclass needs no care about where it may fail.
    """

    _off: tuple[str, str] | None
    """How and why it was switched off in this run."""
    _roll_call: RollCall | None

    def __init__(self) -> None:
        super().__init__()
        self._install_guards()

    def initial_state(self) -> dict[str, Any]:
        return {"findings": {}}

    @property
    def findings(self) -> list[Finding]:
        """What held at the latest measurement, and what could not be measured."""
        return [Finding(*fields) for fields in self.results()["findings"].values()]

    @property
    def active(self) -> bool:
        return self._off is None

    def conclusions(self) -> tuple[bool, list[Finding]]:
        return self.active, self.findings

    def report(self, topic: str, finding: Finding | None, *, warn: bool = False) -> None:
        """Set the finding on `topic`, or withdraw it with `None`. `warn` also says it at once."""
        if finding is None:
            self.state["findings"].pop(topic, None)
            return
        self.state["findings"][topic] = tuple(finding)
        if warn:
            self.warn(str(finding), topic)

    def report_layers(
        self,
        kind: str,
        layers: Sequence[str],
        evidence: str,
        remedy: str,
        topic: str = "",
        *,
        warn: bool = False,
    ) -> None:
        """One finding for all of `layers`, withdrawn if there are none."""
        finding = Finding(kind, listing([name or "the model" for name in layers]), evidence, remedy)
        self.report(topic or kind, finding if layers else None, warn=warn)

    def cannot_work(self, reason: str) -> None:
        """Warn, and stop for this run. The reason names the remedy. Any one rank may call it."""
        self._switch_off(CANNOT_WORK, reason)

    def does_not_apply(self, reason: str) -> None:
        """Stop for this run, which has nothing of the kind that this monitor measures. That is no fault."""
        self._switch_off(NOT_APPLICABLE, reason)

    def switched_off(self, how: str) -> None:
        """Called on each rank as it learns of it, with `FAILED`, `CANNOT_WORK` or `NOT_APPLICABLE`."""

    def guard(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `work`, unless the monitor is off. If it fails, switch the monitor off and return `None`."""
        return self._catching(work, *args, **kwargs) if self._off is None else None

    def _catching(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer, RollCall.current = RollCall.current, self._roll_call
        try:
            return work(*args, **kwargs)
        except _PASS_THROUGH:
            raise
        except RankLeft as left:
            self._switch_off(*str(left).split(" ", 1))
        except Exception as error:
            self._switch_off(FAILED, f"a measurement failed ({error!r})")
        finally:
            RollCall.current = outer
        return None

    def _switch_off(self, how: str, reason: str) -> None:
        if self._off is not None:
            return
        self._off = how, reason
        if self._roll_call is not None:
            self._roll_call.leave(f"{how} {reason}")
        with suppress(Exception):
            self.switched_off(how)
        self._report_status()
        if how != NOT_APPLICABLE:
            self.warn(reason if how == CANNOT_WORK else f"{reason}; {_HARMLESS}")

    def _report_status(self) -> None:
        """Why the monitor is off, in place of what an earlier run or a checkpoint had to say about that."""
        how, reason = self._off or ("", "")
        failure = Finding("not_measured", self.name, reason, _HARMLESS)
        refusal = Finding("not_measured", self.name, "nothing was measured", reason)
        self.report("error", failure if how == FAILED else None)
        self.report("given_up", refusal if how == CANNOT_WORK else None)
        if how == NOT_APPLICABLE:
            self._notes = {"off": reason}

    def _install_guards(self) -> None:
        self._off = self._roll_call = None
        for name in _HOOKS:
            if name in _BETWEEN_STEPS or getattr(type(self), name) is not getattr(Callback, name):
                setattr(self, name, partial(self._hook, name))

    def _hook(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if name == "setup":
            self._off = self._roll_call = None
            self._catching(self._open_roll_call, *args[:1])
        hook, result = getattr(type(self), name), None
        if self._off is None or name in _ALWAYS or name == "setup":
            result = self._catching(hook, self, *args, **kwargs)
        if name == "on_train_start":
            self._catching(self._report_status)
        elif name == "on_train_end" and self._roll_call is not None:
            self.guard(self._roll_call.meet)  # to hear of a rank that has failed since the last collective
        elif name in ("teardown", "on_exception"):
            self._catching(self._end_run)
        elif name in _BETWEEN_STEPS and self._off is not None:
            self._catching(self.step_cleanup.close)
        elif name == "state_dict" and result is None:
            return {"format": STATE_FORMAT, "findings": self._state["findings"]}
        return result

    def _open_roll_call(self, trainer: Trainer | None = None) -> None:
        if trainer is not None and trainer.world_size > 1 and world_size() > 1:
            self._roll_call = RollCall()

    def _end_run(self) -> None:
        if self._roll_call is not None:
            self._roll_call.leave(f"{FAILED} another rank's run has ended")
        self._roll_call = None
        self._close()

    def __getstate__(self) -> dict[str, Any]:
        return {key: x for key, x in super().__getstate__().items() if key not in (*_HOOKS, "_roll_call")}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        self._install_guards()


class SampledMonitor(Monitor):
    """Measures the first step, every n-th and the last. Other steps carry no hook and cost nothing.

    A subclass implements `wants`, `watch`, `collect`, `measure` and `draw`.
    """

    wanted: str
    """What `wants` accepts, in words."""

    def __init__(self, modules: Selector, every_n_train_steps: int) -> None:
        super().__init__()
        self.modules = check_selector(modules)
        self.every_n_train_steps = check_int("every_n_train_steps", every_n_train_steps, 1)

    def initial_state(self) -> dict[str, Any]:
        return super().initial_state() | {"measurements": 0}

    def wants(self, layer: nn.Module) -> bool:
        """Whether this is a kind of layer that the monitor can measure."""
        raise NotImplementedError

    def watch(self, trainer: Trainer, capture: Capture, seen: dict[Any, Any]) -> None:
        """Add hooks for this batch. They put what they see in `seen`."""
        raise NotImplementedError

    def collect(self, seen: dict[Any, Any]) -> Any:
        """This rank's part of the measurement, on the CPU, to be sent to the others."""
        raise NotImplementedError

    def measure(self, trainer: Trainer, parts: list[Any]) -> None:
        """Pool what the ranks collected, then log and report. Every rank runs it on the same `parts`."""
        raise NotImplementedError

    def draw(self, trainer: Trainer) -> None:
        """Log pictures of the latest measurement."""

    def layers(self, pl_module: LightningModule) -> dict[str, Any]:
        """The layers to measure. They are looked up late, as SyncBatchNorm and FSDP replace some in set-up."""
        if "layers" not in self.run:
            self.run["layers"] = {}
            try:
                chosen = select(pl_module, self.modules)
            except ValueError as error:
                self.cannot_work(str(error))
                return {}
            self.run["layers"] = {name: layer for name, layer in chosen.items() if self.wants(layer)}
            if not self.run["layers"]:
                self.nothing_to_measure(f"no {self.wanted}")
        layers: dict[str, Any] = self.run["layers"]
        return layers

    def nothing_to_measure(self, reason: str) -> None:
        """That is a fault only if the user has chosen the layers."""
        if self.modules is None:
            self.does_not_apply(reason)
        else:
            self.cannot_work(
                f"modules={list(self.modules)} selects {reason}. Change it, or remove this callback"
            )

    def left_out(self, topic: str, layers: Sequence[str], reason: str, remedy: str) -> None:
        """Say that some layers were not measured: as a finding if the user chose them, and otherwise quietly."""
        if self.modules is None:
            self.note(
                topic, f"{listing([x or 'the model' for x in layers], 2)}: {reason}" if layers else None
            )
        else:
            self.report_layers("not_measured", layers, reason, remedy, topic, warn=True)

    def start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.layers(pl_module)
        self.run["monitored"] = any(tag.startswith(f"{self.group}/") for tag in monitored_tags(trainer))

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if "seen" in self.run:  # the module skipped the last batch, and its end hook with it
            self._abandon()
        if loop.opens_step(trainer) and self.due(trainer):
            self.watch(
                trainer, self.step_cleanup.enter_context(Capture(self.guard)), self.run.setdefault("seen", {})
            )

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if "seen" not in self.run:
            return
        seen = self.run["seen"]
        self._abandon()
        parts = ranks.gather(trainer, self.collect(seen))
        self.state["measurements"] += 1
        self.run["undrawn"] = True
        self.measure(trainer, parts)
        if self.state["measurements"] % _MEASUREMENTS_PER_PICTURE == 0:
            self._draw(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._abandon()

    def finish(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.state["measurements"]:
            self.cannot_work("no training batch ran")
        self._draw(trainer)

    def due(self, trainer: Trainer) -> bool:
        """Whether to measure the step that is opening. All ranks must agree."""
        if loop.step(trainer) % self.every_n_train_steps == 0 or not self.state["measurements"]:
            return True
        if not self.run["even"]:
            return False
        # Whoever monitors one of our tags needs a fresh value each time that it looks.
        looked_at = self.run["monitored"] and (
            loop.last_step_of_epoch(trainer) or loop.validates_after_step(trainer)
        )
        return looked_at or loop.last_step_of_fit(trainer)

    def _draw(self, trainer: Trainer) -> None:
        if self.run.pop("undrawn", False):
            self.draw(trainer)

    def _abandon(self) -> None:
        self.run.pop("seen", None)
        self.step_cleanup.close()
