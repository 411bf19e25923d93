"""What only CUDA can show. Run with `make test-gpu`; the multi-device tests need two GPUs."""

import os

import pytest
import torch
from pytorch_lightning.strategies import DDPStrategy, FSDPStrategy
from torch import nn
from torch.utils.data import DataLoader

from lightning_nnlab.functional import corrupt_labels
from tests import kit
from tests.conformance import promises
from tests.conformance.catalogue import CALLBACKS, MONITORS, build
from tests.conformance.ranks_worker import Launched, on_two_ranks, still

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore")]
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
half_precisions = pytest.mark.parametrize("precision", ["16-mixed", "bf16-mixed"])


@half_precisions
def test_one_gpu(precision):
    callbacks, spy = build(*CALLBACKS), kit.Spy()
    trainer = kit.fit(*callbacks, spy, accelerator="cuda", devices=1, precision=precision)
    promises.assert_at_work(callbacks, kit.scalars(trainer))
    assert spy.labels == {
        i: {y} for i, y in enumerate(corrupt_labels(kit.blobs().tensors[1][:64], 0.3).tolist())
    }


def test_an_event_gives_the_weights_that_it_gives_on_a_cpu():
    modules = {accelerator: kit.Net(optimizers=still) for accelerator in ("cpu", "cuda")}
    for accelerator, module in modules.items():
        kit.fit(*build("ShrinkAndPerturb"), model=module, accelerator=accelerator, devices=1)
    torch.testing.assert_close(*(dict(module.named_parameters()) for module in modules.values()))


def test_the_monitors_leave_an_rnns_dropout_as_it_was():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = (
                nn.LSTM(6, 16, 2, dropout=0.5, batch_first=True),
                nn.Linear(16, kit.CLASSES),
            )

        def forward(self, x):
            return self.head(self.lstm(x[:, 0])[0][:, -1])

    modules = [kit.Net(Recurrent), kit.Net(Recurrent)]
    for module, names in zip(modules, ([], MONITORS), strict=True):
        promises.seed_everything()
        kit.fit(*build(*names), model=module, accelerator="cuda", devices=1)
    torch.testing.assert_close(*map(kit.weights, modules))


def _rank(rank, folder, strategy, precision):
    os.environ["LOCAL_RANK"] = str(rank)
    torch.cuda.set_device(rank)
    torch.distributed.init_process_group("nccl", f"file://{folder}/store", world_size=2, rank=rank)
    callbacks = {x.name: x for x in build(*CALLBACKS)}
    trainer = kit.fit(
        *callbacks.values(),
        data=kit.Growing((24, 24, 48, 48, 72), on_two_ranks),
        strategy=FSDPStrategy(auto_wrap_policy={nn.Conv2d}) if strategy == "fsdp" else DDPStrategy(),
        sync_batchnorm="sync" in strategy,
        plugins=[Launched()],
        accelerator="cuda",
        devices=2,
        precision=precision,
    )
    promises.assert_at_work(callbacks.values(), trainer.callback_metrics)
    torch.save(callbacks["ShrinkAndPerturb"].events, f"{folder}/{rank}.pt")


@two_gpus
@half_precisions
@pytest.mark.parametrize("strategy", ["ddp", "ddp_with_sync_batch_norm", "fsdp"])
def test_two_gpus(strategy, precision, tmp_path):
    torch.multiprocessing.spawn(_rank, (str(tmp_path), strategy, precision), 2)
    assert [torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)] == [[2, 6], [2, 6]]


def test_no_synchronisation_on_steps_that_log_nothing():
    """From the first callback's batch-start hook to the last one's batch-end hook, waiting for the GPU is an error."""
    guarded = []

    def forbid(trainer, module, batch, batch_idx):
        if 2 <= batch_idx < 10:
            guarded.append(batch_idx)
            torch.cuda.set_sync_debug_mode("error")

    class Quiet(kit.Net):
        def training_step(self, batch, batch_idx):
            return self.loss(batch)

    callbacks = [kind(0.2) if name == "LabelNoise" else kind() for name, kind in CALLBACKS.items()]
    allow = kit.hook("on_train_batch_end", lambda *_: torch.cuda.set_sync_debug_mode("default"))
    callbacks = [kit.hook("on_train_batch_start", forbid), *callbacks, allow]
    try:
        kit.fit(
            *callbacks,
            model=Quiet(),
            data=DataLoader(kit.blobs(), 8),
            accelerator="cuda",
            devices=1,
            max_epochs=1,
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(guarded) == 8
    assert not [
        x for callback in callbacks for x in getattr(callback, "findings", []) if "failed" in x.evidence
    ]
