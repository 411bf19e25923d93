"""A Lightning or torch that lacks a private name gives "not supported", and never a wrong diagnosis."""

import re
from pathlib import Path

import pytest

import lightning_nnlab
from lightning_nnlab import StepDecay, recommended_monitors
from lightning_nnlab._lightning import internals
from lightning_nnlab._torch import internals as torch_internals
from tests import kit


@pytest.fixture(params=["Lightning", "torch"])
def library(request, monkeypatch):
    if request.param == "torch":
        monkeypatch.setattr(torch_internals, "_ABSENT", ["torch._C._renamed"])
    else:
        monkeypatch.setattr(internals, "_OF_THE_TRAINER", (*internals._OF_THE_TRAINER, "fit_loop._renamed"))
    return request.param


def test_an_intervention_refuses_before_the_first_step(library):
    trainer = kit.trainer(StepDecay())
    with pytest.raises(RuntimeError, match=rf"this version of {library} \(.*\) is not supported.*_renamed"):
        trainer.fit(kit.Net(), kit.Growing())
    assert trainer.global_step == 0


def test_the_monitors_say_so_and_the_fit_goes_on(library):
    with kit.our_warnings() as said:
        trainer = kit.fit(*(monitors := recommended_monitors()), max_epochs=1)
    assert trainer.global_step and len(said) == len(monitors)
    assert all(f"this version of {library}" in message for message in said)
    assert all([x.kind for x in monitor.findings] == ["not_measured"] for monitor in monitors)


def test_a_function_that_needs_an_absent_name_says_so(monkeypatch):
    monkeypatch.setattr(torch_internals, "_ABSENT", [])
    with pytest.raises(RuntimeError, match=r"not supported, since it lacks torch\._C\._renamed"):
        torch_internals._private("torch._C", "_renamed")()


def test_no_other_module_uses_another_objects_private_name():
    foreign = re.compile(r"(?<!\bself)(?<!lightning_nnlab)(?<=[\w)\]])\._(?!_|replace|asdict|fields)\w+")
    found = {
        (path.name, name)
        for path in Path(lightning_nnlab.__file__).parent.rglob("*.py")
        for line in path.read_text(encoding="utf-8").splitlines()
        if path.name != "internals.py" and not line.lstrip().startswith("from ")
        for name in foreign.findall(line)
    }
    ours = {"._open_library_iterator", "._redirection", "._charts", "._loader", "._set_results_aside"}
    # Both are documented places for a subclass to extend: torch's, and transformers'.
    assert {name for _, name in found} == ours | {"._load_from_state_dict", "._init_weights"}
