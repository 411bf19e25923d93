"""Every exported callback keeps every promise, alone and with all the others. Broken ones are caught."""

import inspect
from functools import partial
from typing import ClassVar

import pytest
import torch

from lightning_nnlab import BatchNormMonitor, ShrinkAndPerturb
from lightning_nnlab._lightning.monitor import Monitor
from tests import kit
from tests.conformance import promises
from tests.conformance.catalogue import CALLBACKS, MONITORS, build

GROUPS = {name: [name] for name in CALLBACKS} | {"monitors": MONITORS, "all": list(CALLBACKS)}
CASES = [
    pytest.param(names, promise, id=f"{group}-{promise.__name__}")
    for group, names in GROUPS.items()
    for promise in promises.PROMISES
    if promise is not promises.survives_divergence or set(names) <= set(MONITORS)
    if promise is not promises.is_never_silent or len(names) == 1
]


@pytest.mark.parametrize(("names", "promise"), CASES)
def test_promise(names, promise):
    promise(partial(build, *names))


def test_the_core_is_discovered():
    assert {"ShrinkAndPerturb", "StepDecay", "LabelNoise", "AlignmentMonitor", "BatchNormMonitor"} <= set(
        CALLBACKS
    )


@pytest.mark.parametrize(
    "name", [x for x, kind in CALLBACKS.items() if "modules" in inspect.signature(kind).parameters]
)
def test_a_selection_that_matches_nothing_is_named(name):
    (callback,) = build(name, **{name: {"modules": "encodr.*"}})
    if isinstance(callback, Monitor):
        with kit.our_warnings() as said:
            kit.fit(callback, max_epochs=2)
        assert len(said) == 1 and "encodr" in said[0] and "net.0" in said[0]
        assert [finding.kind for finding in callback.findings] == ["not_measured"]
    else:
        trainer = kit.trainer(callback)
        with pytest.raises(ValueError, match=r"encodr.*net\.0"):
            trainer.fit(kit.Net(), kit.Growing())
        assert trainer.global_step == 0


@pytest.mark.parametrize("name", CALLBACKS)
def test_a_later_state_format_is_refused(name):
    (callback,) = build(name)
    with pytest.raises(ValueError, match="Upgrade"):
        callback.load_state_dict(callback.state_dict() | {"format": 99})


class LeaksAHook(BatchNormMonitor):
    def ready(self, trainer):
        trainer.lightning_module.net[0].register_forward_hook(lambda *_: None)


class LeaksOnlyOnErrors(BatchNormMonitor):
    def interrupted(self, trainer):
        LeaksOnlyOnErrors.open.append(self.step_cleanup.pop_all())

    open: ClassVar = []


class DrawsGlobalRandomNumbers(BatchNormMonitor):
    def measure(self, trainer, parts):
        torch.rand(1)
        super().measure(trainer, parts)


class NudgesABuffer(BatchNormMonitor):
    def measure(self, trainer, parts):
        trainer.lightning_module.net[1].running_mean += 1e-6
        super().measure(trainer, parts)


class ForgetsItsState(ShrinkAndPerturb):
    def load_state_dict(self, state_dict):
        pass


class SaysNothing(BatchNormMonitor):
    def warn(self, message, topic=None):
        pass


class FindsNothing(BatchNormMonitor):
    def report(self, topic, finding, *, warn=False):
        pass


class LogsNothing(BatchNormMonitor):
    def log_scalars(self, trainer, summary, layers=None):
        pass


@pytest.mark.parametrize(
    ("broken", "promise"),
    [
        (LeaksAHook, promises.leaves_nothing_behind),
        (LeaksOnlyOnErrors, promises.leaves_nothing_behind),
        (DrawsGlobalRandomNumbers, promises.has_only_its_stated_effect),
        (NudgesABuffer, promises.has_only_its_stated_effect),
        (ForgetsItsState, promises.resumes_exactly),
        (SaysNothing, promises.is_never_silent),
        (FindsNothing, promises.survives_divergence),
        (LogsNothing, promises.is_drop_in),
        (LogsNothing, promises.is_readable),
    ],
)
def test_the_suite_catches(broken, promise):
    try:
        with pytest.raises(AssertionError):
            promise(lambda: [broken()])
    finally:
        while LeaksOnlyOnErrors.open:
            LeaksOnlyOnErrors.open.pop().close()
