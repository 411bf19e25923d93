"""The base of the monitors: they report instead of raising."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pytorch_lightning import Callback, Trainer

from lightning_nnlab._lightning.callback import STATE_FORMAT, NewerFormat, NNLabCallback, Run, State
from lightning_nnlab._report.findings import CannotWork, Finding, NNLabWarning, Verdict
from lightning_nnlab._torch.modules import listing
from lightning_nnlab._torch.ranks import RankLeft, RanksApart, RollCall, check_in, world_size

_SECONDS_PER_PICTURE = 60.0
_STATE_HOOKS = ("state_dict", "load_state_dict")
_HOOKS = ("setup", "teardown", *_STATE_HOOKS, *(name for name in vars(Callback) if name.startswith("on_")))
# A monitor that is switched off still saves its state, joins in the summary and cleans up.
_ALWAYS = {"on_fit_end", "on_exception", "teardown", "setup", "on_load_checkpoint", *_STATE_HOOKS}
_BETWEEN_STEPS = {f"on_{loop}_batch_{end}" for loop in ("train", "validation") for end in ("start", "end")}
_PASS_THROUGH = (NNLabWarning, NewerFormat, RanksApart)  # the first only where the user made warnings errors
FAILED, CANNOT_WORK, NOT_APPLICABLE = "failed", "cannot_work", "not_applicable"
_HARMLESS = "it is switched off for the rest of this run, and training is not affected"


@dataclass
class MonitorState(State):
    findings: dict[str, tuple[str, ...]] = field(default_factory=dict)


@dataclass
class MonitorRun(Run):
    has_news: bool = False
    """Whether something has been measured since the last `publish`."""
    publish_after: float = field(default_factory=lambda: time.monotonic() + _SECONDS_PER_PICTURE)


class Monitor(NNLabCallback):
    """A callback that changes nothing, never ends a run, and says what it found at the end of a fit.

    Every hook, whichever class defines it, runs through `guard`. So must any function that a monitor hands to the
    model, the optimiser or the Trainer. An error there switches the monitor off for the rest of the run. The other
    ranks hear of it before their next collective, so a subclass needs no care about where it may fail.
    """

    state: MonitorState
    run: MonitorRun
    _off: tuple[str, str] | None
    """How and why it was switched off in this run."""
    _roll_call: RollCall | None

    def __init__(self) -> None:
        super().__init__()
        self._install_guards()

    def publish(self, trainer: Trainer) -> None:
        """Draw pictures and write files, if `run.has_news`: as the fit ends, and now and then after an epoch."""

    def publish_if_due(self, trainer: Trainer, *, now: bool = False) -> None:
        """At most once a minute, and for at most 1% of the time."""
        if self.run.has_news and (now or time.monotonic() > self.run.publish_after):
            self.run.has_news, start = False, time.monotonic()
            self.publish(trainer)
            self.run.publish_after = start + _SECONDS_PER_PICTURE + 100 * (time.monotonic() - start)

    @property
    def findings(self) -> list[Finding]:
        """What held at the latest measurement, and what could not be measured."""
        return [Finding(*fields) for fields in self.results().findings.values()]

    @property
    def active(self) -> bool:
        return self._off is None

    def verdict(self) -> Verdict:
        return Verdict(self.name, self.active, self.findings, list(self.run.notes.values()))

    def report(self, topic: str, finding: Finding | None, *, warn: bool = False) -> None:
        """Set the finding on `topic`, or withdraw it with `None`. `warn` also says it at once."""
        if finding is None:
            self.state.findings.pop(topic, None)
            return
        self.state.findings[topic] = tuple(finding)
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
        finding = Finding(kind, listing(layers), evidence, remedy)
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
        except CannotWork as error:
            self._switch_off(CANNOT_WORK, str(error))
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
            self.run.notes = {"off": reason}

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
        if self._off is None or name in _ALWAYS:
            result = self._catching(hook, self, *args, **kwargs)
        if name == "on_train_start":
            self._catching(self._report_status)
        elif name == "on_train_epoch_end":
            self.guard(self.publish_if_due, args[0])
        elif name == "on_train_end":
            self.guard(self.publish_if_due, args[0], now=True)
            self.guard(check_in)  # to hear of a rank that has failed since the last collective
        elif name in ("teardown", "on_exception"):
            self._catching(self._end_run)
        elif name in _BETWEEN_STEPS and self._off is not None:
            self._catching(self.step_cleanup.close)
        elif name == "state_dict" and result is None:
            return {"format": STATE_FORMAT, "findings": self.state.findings}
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
