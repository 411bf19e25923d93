import logging

import pytest
import torch

torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cuda", "mps"], help="run every Trainer on this simulated device")


def pytest_ignore_collect(collection_path, config):
    """The simulator changes torch for good, and the field suite needs other packages. Each has a run of its own."""
    if collection_path.name == "devices" and not config.getoption("device"):
        return True
    if collection_path.name == "field" and not any("field" in argument for argument in config.args):
        return True
    return None


def pytest_configure(config):
    if config.getoption("device"):
        from tests import kit
        from tests.devices import simulator

        kit.place_on_device = simulator.placed


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("pytorch_lightning", "lightning.pytorch", "lightning_fabric", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)


@pytest.fixture(autouse=True)
def ledger(request):
    """What the simulated device has seen, if there is one. A fault of the package's fails the test even if caught."""
    if not (kind := request.config.getoption("device")):
        yield None
        return
    from tests.devices import simulator

    with simulator.simulated(kind) as seen:
        yield seen
    assert not [fault for fault in seen.faults if fault[0]]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    for marker in item.iter_markers("not_simulated"):
        if item.config.getoption("device") in (marker.args[1:] or ("cuda", "mps")):
            pytest.skip(marker.args[0])
