"""Recalibration, aligned initialisation and the warm-start figures on two real processes, against one."""

import os
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from pytorch_lightning.callbacks import ModelCheckpoint
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader

from lightning_nnlab import AlignedInit, RecalibrateBatchNorm, WarmStartMonitor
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


def work(rank, root):
    warnings.simplefilter("ignore")
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    dist.init_process_group("gloo", f"file://{root}/store", timedelta(minutes=5), 2, rank)
    found = {}
    for split in (90, 96):
        for exact in (True, False):
            batches = X[:split].split(30) if rank == 0 else X[split:].split(30)[: split < 96]
            recalibrate_batch_norm(DistributedDataParallel(net := kit.Net().net), batches, exact=exact)
            found[split, exact] = kit.weights(net)
    with pytest.raises(RuntimeError, match="Kernel size"):
        recalibrate_batch_norm(net := kit.Net().net, [X[:, :, :2] if rank else X])
    found["failed"] = kit.weights(net)
    torch.save(found | {x: fit(root / x, 2, x) for x in STRATEGIES}, root / f"{rank}.pt")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    root = tmp_path_factory.mktemp("rehearsal")
    mp.start_processes(work, (root,), 2, start_method="fork")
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


def test_the_callbacks_give_what_one_process_gives(ranks, tmp_path):
    metrics, weights = fit(tmp_path, 1, None)
    for strategy in STRATEGIES:
        for rank in ranks:
            assert_close(rank[strategy][1], weights, rtol=1e-4, atol=1e-5)
            for tag in (tag for tag in metrics if tag.startswith("warm_start/")):
                assert rank[strategy][0][tag] == pytest.approx(metrics[tag], rel=1e-4), (strategy, tag)
    assert "warm_start/grad_norm_new" in metrics
