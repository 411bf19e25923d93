"""Borrowing the generators, against a stand-in that behaves as torch's CUDA generator does in its source."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from lightning_nnlab._torch import devices
from lightning_nnlab._torch.random_state import borrowed_rng
from lightning_nnlab.functional import signal_profile


class CudaGenerator:
    """Seeding it, or setting its state, has cuDNN draw a new dropout state. Swapping its state object does not."""

    def __init__(self, state):
        self.state, self.resets_cudnn = state, False

    def manual_seed(self, seed):
        self.state.update(seed=seed, offset=0)
        self.resets_cudnn = True
        return self

    def clone_state(self):
        return CudaGenerator(dict(self.state))

    def graphsafe_get_state(self):
        return CudaGenerator(self.state)

    def graphsafe_set_state(self, other):
        self.state = other.state


@pytest.mark.parametrize("key", [(), ("key",)])
def test_cudas_generator_is_put_back_without_resetting_cudnn(key, monkeypatch):
    generator = CudaGenerator({"seed": 7, "offset": 40})
    backend = SimpleNamespace(
        default_generators=[generator],
        current_device=lambda: 0,
        is_initialized=lambda: True,
        is_available=None,
    )
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch, "get_device_module", lambda _: backend)
    with borrowed_rng(*key):
        assert (generator.state == {"seed": 7, "offset": 40}) == (not key)
        generator.state["offset"] += 4
    assert generator.state == {"seed": 7, "offset": 40} and not generator.resets_cudnn


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_an_extra_pass_keeps_an_rnns_dropout_out_of_cudnn(dropout):
    net, enabled = nn.LSTM(4, 4, 2, dropout=dropout), []
    net.register_forward_pre_hook(lambda *_: enabled.append(torch.backends.cudnn.enabled))
    signal_profile(net, [torch.randn(3, 2, 4)])
    assert enabled == [not dropout] and torch.backends.cudnn.enabled


def test_memory_is_held_only_where_it_can_be_spared(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (300, 8000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 5000)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 4900)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 1000)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 1200)
    spare = [devices.spare_memory(torch.device(kind), 1000) for kind in ("cuda", "mps", "cpu")]
    assert spare == [100, 0, 1000]
