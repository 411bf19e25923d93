import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from lightning_nnlab.nn import PreBias
from tests import kit


def batches(count=5):
    generator = torch.Generator().manual_seed(0)
    return [index + torch.randn(4 + index, 3, 2, generator=generator) for index in range(count)]


def mean_of(parts):
    return torch.stack([part.double().mean((0, 2)) for part in parts]).mean(0).float()


@pytest.mark.parametrize("compiled", [False, True])
def test_the_mean_is_that_of_the_first_batches_and_then_stays(compiled):
    torch.compiler.reset()
    layer, data = PreBias(3, batches=3), batches(12)
    nn.init.ones_(layer.bias)
    call = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=True) if compiled else layer
    for index, x in enumerate(data):
        bias = 0.01 if index < 2 else 1.0
        assert_close(call(x), x + bias - mean_of(data[: min(index + 1, 3)])[:, None])


def test_evaluation_and_unusable_batches_do_not_count():
    layer, data = PreBias(3), batches()
    layer.eval()(data[0])
    layer.train()(data[0][:0])
    layer(data[1] * torch.inf)
    layer(data[2])
    assert layer.count == 1
    assert_close(layer.mean, mean_of(data[2:3]))


def test_half_precision_sums_do_not_overflow():
    layer = PreBias(1)
    assert not layer(torch.full((5000, 1), 100.0, dtype=torch.float16)).any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_counts_a_batch_once(reentrant):
    layer = PreBias(3)
    for x in batches(2):
        checkpoint(lambda x: layer(x).square(), x.requires_grad_(), use_reentrant=reentrant).sum().backward()
    assert layer.count == 2
    assert_close(x.grad, 2 * (x.detach() - mean_of(batches(2))[:, None]))


def test_loading_an_earlier_state_reopens_the_mean():
    layer, data = PreBias(3, batches=2), batches()
    layer(data[0])
    state = kit.weights(layer)
    layer(data[1])
    layer.load_state_dict(state)
    layer(data[4])
    assert_close(layer.mean, mean_of([data[0], data[4]]))


def test_a_trainer_shows_it_only_training_data_and_resumes_it():
    images, labels = kit.blobs(48).tensors
    loaders = (
        DataLoader(TensorDataset(images, labels), 16),
        DataLoader(TensorDataset(images + 100, labels), 16),
    )

    def fit(*callbacks, **options):
        model = kit.Net(lambda: nn.Sequential(nn.Flatten(), PreBias(36, batches=6), nn.Linear(36, 4)))
        kit.fit(*callbacks, model=model, data=loaders, max_epochs=3, **options)
        return model

    whole = fit(ModelCheckpoint("saved", "{epoch}", save_top_k=-1))
    assert_close(whole.net[1].mean, images.flatten(1).mean(0))
    assert_close(kit.weights(fit(ckpt_path="saved/epoch=0.ckpt")), kit.weights(whole), atol=0, rtol=0)


# Gloo's threads stop only when the group is freed. One that is still letting go of a tensor as Python exits aborts
# the process. DDP holds the group, and so do the default arguments of `torch.distributed.nn`, if DDP imports that.
EACH_RANK = """
import pathlib, sys, weakref, torch, torch.distributed.nn
from lightning_nnlab.nn import PreBias

rank, store = int(sys.argv[1]), pathlib.Path("store").absolute().as_uri()
torch.distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
layer = PreBias(3, batches=3)
model = torch.nn.parallel.DistributedDataParallel(layer)
for x in torch.load("batches.pt"):
    model(x[:1] if rank else x[1:]).sum().backward()  # unequal shares
    torch.save(layer.mean, f"{rank}-{int(layer.count)}.pt")
group = weakref.ref(torch.distributed.group.WORLD)
del model
torch.distributed.destroy_process_group()
assert group() is None
"""


def test_ranks_agree_with_one_process_at_every_step(monkeypatch):
    if sys.platform == "linux":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    torch.save(batches(), "batches.pt")
    ranks = [subprocess.Popen([sys.executable, "-c", EACH_RANK, rank]) for rank in "01"]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for count in (1, 2, 3):
        means = [torch.load(f"{rank}-{count}.pt") for rank in range(2)]
        assert torch.equal(*means)
        assert_close(means[0], mean_of(batches(count)))
