"""The simulator matches the CPU, and is as strict as a real device."""

import numpy as np
import pytest
import torch

from tests import kit
from tests.conformance import promises
from tests.devices import simulator


def test_a_bare_fit_gives_the_cpus_weights():
    seen, modules = [], (kit.Net(), kit.Net())
    kit.fit(kit.hook("on_train_start", lambda _, module: seen.append(module.device)), model=modules[0])
    kit.fit(model=modules[1], strategy="auto")
    assert seen == [simulator.DEVICE]
    promises.assert_identical(*map(kit.weights, modules))


@pytest.mark.parametrize(
    ("kind", "action", "words"),
    [
        ("cuda", lambda x: x + torch.ones(4), "on the CPU"),
        ("cuda", lambda x: np.asarray(x), "numpy"),
        ("cuda", lambda x: torch.randn(2, device=x.device, generator=torch.Generator()), "CPU generator"),
        ("mps", lambda x: x.double(), "float64"),
        ("mps", lambda x: x.take(x.long()), "not implemented"),
    ],
)
def test_it_refuses(kind, action, words):
    with simulator.simulated(kind), pytest.raises(Exception, match=words):
        action(torch.zeros(4, device=simulator.DEVICE))
