"""Recalibration, aligned initialisation and the warm-start figures on two real processes, against one."""

import itertools
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from pytorch_lightning.callbacks import ModelCheckpoint
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader

from lightning_nnlab import AlignedInit, RecalibrateBatchNorm, Retrain, WarmStartMonitor
from lightning_nnlab.functional import recalibrate_batch_norm
from tests import kit
from tests.conformance import promises, ranks_worker

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.xdist_group("ranks")]
X = kit.blobs().tensors[0]
STRATEGIES = ["ddp", "fsdp_flat", "fsdp2"]


def fit(folder, world, strategy):
    """Three batches, so that one rank has fewer to recalibrate on. Only the checkpoint asks for that."""
    callbacks = [AlignedInit(), RecalibrateBatchNorm(exact=False), WarmStartMonitor()]
    saver = ModelCheckpoint(folder, "last")
    data = kit.Growing((24, 72), build=lambda x: DataLoader(x, 24))
    options = {"data": data, "optimizers": ranks_worker.still, "max_epochs": 2, "limit_val_batches": 0}
    result = ranks_worker.fit(folder, world, strategy, callbacks, saver, **options)
    saved = torch.load(saver.best_model_path)["state_dict"]
    return result["metrics"], {name: x for name, x in saved.items() if x.is_floating_point()}


class Communicating(kit.Net):
    """A collective in the loss, as detectors have, or before the layers, as MoCo's shuffle is."""

    early = False

    def loss(self, batch):
        if self.early and dist.is_initialized():
            self.all_gather(torch.ones(1))
        loss = super().loss(batch) + super().loss((batch[0].flip(2), batch[1]))
        if dist.is_initialized():
            dist.all_reduce(torch.ones(1))
        return loss


def fit_communicating(folder, world):
    found = {}
    for early, exact in itertools.product((False, True), repeat=2):
        module = Communicating(optimizers=ranks_worker.still)
        module.early, data = early, kit.Growing((24, 72), build=lambda x: DataLoader(x, 24))
        callbacks = [
            AlignedInit(),
            RecalibrateBatchNorm(exact=exact),
            WarmStartMonitor(),
            Retrain(modules="net.1"),
        ]
        ranks_worker.fit(
            folder, world, "ddp", callbacks, model=module, data=data, max_epochs=2, limit_val_batches=0
        )
        found[early, exact] = {name: x for name, x in kit.weights(module).items() if x.is_floating_point()}
    return found


def work(rank, root, port):
    warnings.simplefilter("ignore")
    ranks_worker.join(rank, 2, port)
    found = {}
    for split in (90, 96):
        for exact in (True, False):
            batches = X[:split].split(30) if rank == 0 else X[split:].split(30)[: split < 96]
            recalibrate_batch_norm(DistributedDataParallel(net := kit.Net().net), batches, exact=exact)
            found[split, exact] = kit.weights(net)
    with pytest.raises(RuntimeError, match="Kernel size"):
        recalibrate_batch_norm(net := kit.Net().net, [X[:, :, :2] if rank else X])
    found["failed"] = kit.weights(net)
    found["communicating"] = fit_communicating(root / "communicating", 2)
    torch.save(found | {x: fit(root / x, 2, x) for x in STRATEGIES}, root / f"{rank}.pt")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    root = tmp_path_factory.mktemp("rehearsal")
    mp.start_processes(work, (root, ranks_worker.free_port()), 2, start_method="fork")
    return [torch.load(root / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("split", [90, 96])
def test_ranks_with_more_fewer_or_no_batches_end_alike(ranks, split, exact):
    recalibrate_batch_norm(net := kit.Net().net, X.split(30), exact=exact)
    promises.assert_identical(ranks[0][split, exact], ranks[1][split, exact])
    assert_close(ranks[0][split, exact], kit.weights(net))


def test_a_failure_on_one_rank_changes_none(ranks):
    for rank in ranks:
        promises.assert_identical(rank["failed"], kit.weights(kit.Net().net))


def test_a_step_with_collectives_and_uneven_batches_gives_what_one_process_gives(ranks, tmp_path):
    expected = fit_communicating(tmp_path, 1)
    for rank in ranks:
        assert_close(rank["communicating"], expected, rtol=1e-3, atol=1e-4)


def test_the_callbacks_give_what_one_process_gives(ranks, tmp_path):
    metrics, weights = fit(tmp_path, 1, None)
    for strategy in STRATEGIES:
        for rank in ranks:
            assert_close(rank[strategy][1], weights, rtol=1e-4, atol=1e-5)
            for tag in (tag for tag in metrics if tag.startswith("warm_start/")):
                assert rank[strategy][0][tag] == pytest.approx(metrics[tag], rel=1e-4), (strategy, tag)
    assert "warm_start/grad_norm_new" in metrics
