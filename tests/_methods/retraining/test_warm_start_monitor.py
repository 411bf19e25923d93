import copy
import io
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_nnlab import LabelNoise, ShrinkAndPerturb, WarmStartMonitor
from lightning_nnlab._methods.retraining import weight_sample
from lightning_nnlab.functional import corrupt_labels
from tests import kit
from tests.conformance.setups import DictNet, Stream

pytestmark = pytest.mark.filterwarnings("ignore")
X, Y = kit.blobs().tensors


class Listed(pl.LightningDataModule):
    def __init__(self, rounds, data=None, batch_size=16):
        super().__init__()
        self.rounds, self.data, self.batch_size = rounds, data or kit.blobs(), batch_size

    def train_dataloader(self):
        rows = self.rounds[min(self.trainer.current_epoch, len(self.rounds) - 1)]
        return DataLoader(Subset(self.data, list(rows)), self.batch_size)


def by_hand(net, rows, labels):
    net = copy.deepcopy(net)
    loss = F.cross_entropy(net(X[rows]), labels[rows])
    return loss.item(), torch.cat(
        [x.flatten() for x in torch.autograd.grad(loss, net.parameters())]
    ).norm().item()


def matrices(net):
    return torch.cat([p.detach().flatten() for p in net.parameters() if p.ndim > 1])


@pytest.mark.parametrize("noisy", [False, True])
def test_the_figures_are_those_of_the_old_and_the_new_samples(noisy):
    """The new samples are dealt in among the old, so that positions say nothing."""
    old, new, nets = list(range(0, 32, 2)), list(range(1, 32, 2)), {}
    keep = kit.hook(
        "on_train_batch_start", lambda t, m, *_: nets.update({t.global_step: copy.deepcopy(m.net)})
    )
    noise = [LabelNoise(0.5, 4)] * noisy
    logs = kit.scalars(
        kit.fit(
            WarmStartMonitor(every_n_train_steps=3), keep, *noise, data=Listed([old, range(32)]), max_epochs=4
        )
    )
    labels = corrupt_labels(Y, 0.5, 4) if noisy else Y
    assert list(logs["warm_start/loss_old"]) == [2, 5]
    for step in (2, 5):
        for group, rows in (("old", old), ("new", new)):
            found = logs[f"warm_start/loss_{group}"][step], logs[f"warm_start/grad_norm_{group}"][step]
            assert found == pytest.approx(by_hand(nets[step], rows, labels), rel=1e-4)
        ratio = by_hand(nets[step], new, labels)[1] / by_hand(nets[step], old, labels)[1]
        assert logs["warm_start/grad_ratio"][step] == pytest.approx(ratio, rel=1e-4)
    pearson = np.corrcoef(matrices(nets[1]), matrices(nets[5]))[0, 1]
    assert logs["warm_start/weight_correlation"][5] == pytest.approx(pearson, abs=1e-6)


def test_the_groups_are_of_equal_size():
    class Sizes(kit.Net):
        seen = []  # noqa: RUF012

        def loss(self, batch):
            self.seen.append(kit.indices_of(batch[0]))
            return super().loss(batch)

    kit.fit(WarmStartMonitor(), model=Sizes(), data=Listed([range(32), range(37)]), max_epochs=2)
    old, new = Sizes.seen[3:5]
    assert sorted(new) == list(range(32, 37)) and len(set(old)) == 5 and max(old) < 32


def test_a_round_starts_after_the_shrink_in_either_order():
    runs = []
    for order in (1, -1):
        runs.append(kit.scalars(kit.fit(*[WarmStartMonitor(), ShrinkAndPerturb(0.0, 1.0)][::order])))
    assert runs[0] == runs[1] and min(runs[0]["warm_start/weight_correlation"].values()) > 0.5


def test_every_checkpoint_resumes_with_the_same_groups():
    def run(*others, **options):
        monitor, data = (
            WarmStartMonitor(every_n_train_steps=2),
            Listed([range(48), range(47, -1, -1), range(96)]),
        )
        trainer = kit.fit(monitor, *others, data=data, max_epochs=4, **options)
        return monitor.arrivals, kit.scalars(trainer)["warm_start/loss_new"]

    arrivals, expected = run(ModelCheckpoint("saved", "{epoch}", save_top_k=-1))
    for path in sorted(Path("saved").iterdir())[:-1]:
        again, found = run(ckpt_path=path)
        assert again == arrivals == [6] and found.items() <= expected.items() and max(found) == max(expected)


def test_a_second_fit_on_more_data_is_an_arrival(capsys):
    monitor, module = WarmStartMonitor(), kit.Net()
    kit.fit(monitor, model=module, data=Listed([range(32)]), max_epochs=2)
    assert not monitor.findings and "WarmStartMonitor (no new data arrived)" in capsys.readouterr().out
    trainer = kit.fit(monitor, model=module, data=Listed([range(64)]), max_epochs=1)
    assert monitor.arrivals == [0] and "warm_start/grad_ratio" in kit.scalars(trainer)
    assert "not_measured" not in [x.kind for x in monitor.findings]


def test_a_stream_compares_batches_from_before_and_after():
    flipped = TensorDataset(X[:80], (Y[:80] + 1) % 4)
    data = kit.Growing((64,) * 5 + (80,), lambda x: DataLoader(Stream(x if len(x) == 64 else flipped), 16))
    trainer = kit.fit(monitor := WarmStartMonitor(), model=DictNet(), data=data)
    assert monitor.arrivals == [20]
    assert kit.last(trainer, "warm_start/loss_new") > 2 * kit.last(trainer, "warm_start/loss_old")


def test_no_old_sample_is_left():
    kit.fit(monitor := WarmStartMonitor(), data=Listed([range(16), range(16, 64)]), max_epochs=2)
    assert [x.kind for x in monitor.findings] == ["not_measured"]


def test_a_large_model_is_followed_by_a_bounded_sample():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Flatten(), nn.Linear(36, 900), nn.Linear(900, 900), nn.Linear(900, 4))
    counts, before = weight_sample.quotas(net), matrices(net)
    start = torch.cat(list(weight_sample.sample(net, counts).values()))
    for parameter in net.parameters():
        parameter.data += 0.03 * torch.randn_like(parameter)
    found = weight_sample.correlation(start, torch.cat(list(weight_sample.sample(net, counts).values())))
    assert found == pytest.approx(np.corrcoef(before, matrices(net))[0, 1], abs=0.01)
    kit.fit(monitor := WarmStartMonitor(), model=kit.Net(net), max_epochs=3, logger=False)
    torch.save(monitor.state_dict(), file := io.BytesIO())
    assert 2**18 < file.tell() < 300_000


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("epochs", "shrink", "damaged"), [(25, False, True), (25, True, False), (1, False, False)]
)
def test_damage_is_found_after_a_fitted_round_and_not_after_a_shrink(seed, epochs, shrink, damaged):
    images, labels = kit.digits()[0].tensors
    data = TensorDataset(images, corrupt_labels(labels, 0.2, seed=seed))
    module = kit.Net(lambda: kit.conv_net(10, 16), lambda x: torch.optim.Adam(x.parameters(), 0.02), seed)
    monitor, rounds = WarmStartMonitor(), Listed([range(128)] * epochs + [range(256)], data, 64)
    kit.fit(
        monitor,
        *[ShrinkAndPerturb()] * shrink,
        model=module,
        data=rounds,
        max_epochs=epochs + 1,
        logger=False,
    )
    assert [(x.kind, x.remedy) for x in monitor.findings] == [
        ("warm_start", "add ShrinkAndPerturb(), and train each round for as long as the first")
    ] * damaged


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def transformer():
    block = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)
    return nn.Sequential(nn.Flatten(1, 2), nn.Linear(8, 16), block, nn.Flatten(), nn.Linear(128, 10))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("shrink", [False, True])
@pytest.mark.parametrize("net", [mlp, transformer])
def test_the_finding_on_other_networks(net, shrink, seed):
    module = kit.Net(net, lambda x: torch.optim.Adam(x.parameters(), 0.02), seed)
    monitor, rounds = WarmStartMonitor(), Listed([range(64)] * 25 + [range(128)], kit.digits()[0], 64)
    kit.fit(monitor, *[ShrinkAndPerturb()] * shrink, model=module, data=rounds, max_epochs=26, logger=False)
    assert [x.kind for x in monitor.findings] == ["warm_start"] * (not shrink)
