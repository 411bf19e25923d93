"""Extra passes, validation labels and the other kinds of label, on two ranks."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_nnlab import LabelNoise, MemorizationMonitor
from lightning_nnlab.functional import corrupt_labels
from tests import kit, tasks
from tests._methods.labels.test_logits import margins
from tests.conformance.ranks_worker import STRATEGIES, Launched, still

pytestmark = pytest.mark.filterwarnings("ignore")
X, TRUE = kit.blobs(95).tensors
GIVEN = corrupt_labels(TRUE, 0.1)


def without_batch_norm():
    return kit.conv_net(norm=lambda width: torch.nn.GroupNorm(2, width))


def halves(batch):
    return tuple((x + x.flip(0)) / 2 for x in (batch[0], F.one_hot(batch[1], 4)))


def _worker(rank, root):
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    dist.init_process_group("gloo", f"file://{root}/store", timedelta(minutes=5), 2, rank)
    found = {}

    def run(name, strategy, module, data, *others, **options):
        options |= {"strategy": strategy, "devices": 2, "plugins": [Launched()], "logger": False}
        loaders, monitor = (DataLoader(data, 16, True), DataLoader(data, 16)), MemorizationMonitor()
        with kit.our_warnings() as said:
            kit.fit(monitor, *others, model=module, data=loaders, enable_checkpointing=False, **options)
        found[name] = {"said": said, "train": monitor.label_issues()._asdict()} | monitor.dynamics()._asdict()
        found[name] |= {"validation": monitor.validation_issues()._asdict()} if rank == 0 else {}

    for name in ("ddp", "fsdp", "fsdp2"):
        for mixes in (False, True):
            make, kind = STRATEGIES[name]
            module = kind(without_batch_norm, still)
            if mixes:
                module.unpack = halves
            run(f"{name} {mixes}", make(2), module, TensorDataset(X, GIVEN), max_epochs=1)
    for name in ("tokens", "pixels", "tags", "regression"):
        (module, *data), noise = tasks.ALL[name](), LabelNoise(tasks.RATES[name])
        run(name, "ddp", module, TensorDataset(*data), noise, max_epochs=8, check_val_every_n_epoch=8)
        found[name]["planted"] = noise.corrupted().index.unique()
    torch.save(found, f"rank{rank}.pt")


def test_two_ranks(tmp_path):
    mp.start_processes(_worker, (str(tmp_path),), 2, start_method="fork")
    first, second = (torch.load(f"rank{rank}.pt") for rank in range(2))
    expected = margins(kit.Net(without_batch_norm)(X).detach(), GIVEN)
    for name, found in first.items():
        issues, count = found["train"], len(found["visits"])
        assert all("has trained on" in x for x in found["said"]) and torch.equal(
            issues["score"], second[name]["train"]["score"]
        ), name
        assert sorted(found["validation"]["index"].tolist()) == list(range(count))
        assert found["validation"]["score"].isfinite().all(), name
        if "planted" in found:
            flags, planted = issues["index"][issues["flagged"]], found["planted"]
            assert torch.isin(flags, planted).sum() >= 0.8 * max(len(flags), len(planted)), name
            assert not found["validation"]["flagged"].any()
        else:
            assert found["visits"].tolist() == [1 if name.endswith("True") else 2] * 95, name
            torch.testing.assert_close(found["margin"], expected[issues["index"]], atol=5e-3, rtol=0)
            assert torch.equal(found["validation"]["given"], GIVEN[found["validation"]["index"]])
