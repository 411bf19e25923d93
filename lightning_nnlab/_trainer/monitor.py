"""The bases of the monitors: they report instead of raising, and most look only at sampled steps."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from torch import nn

from lightning_nnlab._trainer import logs, loop, ranks
from lightning_nnlab._trainer.base import NNLabCallback, peers
from lightning_nnlab._trainer.findings import Finding, as_markdown, as_text
from lightning_nnlab._trainer.neighbours import monitored_tags
from lightning_nnlab.functional._capture import Capture
from lightning_nnlab.functional._checks import check_int
from lightning_nnlab.functional._modules import Selector, check_selector, listing, select

_MEASUREMENTS_PER_PICTURE = 10


class Monitor(NNLabCallback):
    """A callback that changes nothing, never ends a run, and says what it found at the end of a fit."""

    def initial_state(self) -> dict[str, Any]:
        return {"findings": {}}

    @property
    def findings(self) -> list[Finding]:
        """What held at the latest measurement, and what could not be measured."""
        return [Finding(*fields) for fields in self.results()["findings"].values()]

    @property
    def active(self) -> bool:
        """False once `cannot_work` has been called in this run."""
        return "given_up" not in self.run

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
        warn: bool = True,
    ) -> None:
        """One finding for all of `layers`, withdrawn if there are none."""
        finding = Finding(kind, listing([name or "the model" for name in layers]), evidence, remedy)
        self.report(topic or kind, finding if layers else None, warn=warn)

    def cannot_work(self, reason: str) -> None:
        """Warn, and stop for this run. All ranks must call it together."""
        self.run["given_up"] = reason
        self.warn(reason)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Turn an exception into a finding. Keep collectives outside, or the other ranks would wait."""
        try:
            yield
        except Exception as error:
            self.failed(error)

    def failed(self, error: Exception) -> None:
        self._speaks = True  # this may be the only rank that knows
        finding = Finding(
            "not_measured", self.name, f"a measurement failed ({error!r})", "training is not affected"
        )
        self.report("error", finding, warn=True)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        reason = self.run.get("given_up")
        self.report("given_up", reason and Finding("not_measured", self.name, "nothing was measured", reason))
        self.run["trained"] = True

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        monitors = peers(trainer, Monitor)
        if self is monitors[-1] and trainer.is_global_zero and "trained" in self.run:
            # One that gave up is named under "Not measured", and must not seem to vouch for the run.
            names = list(dict.fromkeys(monitor.name for monitor in monitors if monitor.active))
            findings = [finding for monitor in monitors for finding in monitor.findings]
            # A console that cannot show σ must not end the run.
            with self.guarded():
                logs.text(trainer, "findings", as_markdown(names, findings))
                print(as_text(names, findings))
                for writer in logs.writers(trainer)[:1]:
                    print(
                        f"For the charts, open {writer.log_dir} in TensorBoard, at Custom Scalars and Images"
                    )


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
                where = "the model has" if self.modules is None else f"modules={list(self.modules)} selects"
                self.cannot_work(f"{where} no {self.wanted}. Change modules=, or remove this callback")
        layers: dict[str, Any] = self.run["layers"]
        return layers

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self.layers(pl_module)
        self.run["monitored"] = any(tag.startswith(f"{self.group}/") for tag in monitored_tags(trainer))

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if "seen" in self.run:  # the module skipped the last batch, and its end hook with it
            self._abandon()
        if self.active and loop.opens_step(trainer) and self.due(trainer):
            seen = self.run.setdefault("seen", {})
            with self.guarded():
                self.watch(trainer, self.step_cleanup.enter_context(Capture(self.failed)), seen)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if "seen" not in self.run:
            return
        parts = self.gathered(trainer, self.run["seen"])
        self._abandon()
        self.state["measurements"] += 1
        self.run["undrawn"] = True
        with self.guarded():
            self.measure(trainer, parts)
        if self.state["measurements"] % _MEASUREMENTS_PER_PICTURE == 0:
            self._draw(trainer)

    def gathered(self, trainer: Trainer, seen: dict[Any, Any]) -> list[Any]:
        """What each rank collected, leaving out any rank that failed to."""
        part = None
        with self.guarded():
            part = self.collect(seen)
        return [part for part in ranks.gather(trainer, part) if part is not None]

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._abandon()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.active and not self.state["measurements"]:
            self.cannot_work("no training batch ran")
        self._draw(trainer)
        super().on_train_end(trainer, pl_module)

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
            with self.guarded():
                self.draw(trainer)

    def _abandon(self) -> None:
        self.run.pop("seen", None)
        self.step_cleanup.close()
