"""Drawing batches and dry_running steps, through the three callbacks that do so."""

import copy
import itertools
from collections import defaultdict

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import (
    DataLoader,
    Dataset,
    Sampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    default_collate,
)
from torchmetrics import MeanMetric

from lightning_nnlab import AlignedInit, LabelNoise, RecalibrateBatchNorm, WarmStartMonitor
from lightning_nnlab._lightning.data import refetch
from lightning_nnlab._torch import snapshot
from tests import kit
from tests.conformance import promises
from tests.conformance.catalogue import MONITORS, build

pytestmark = pytest.mark.filterwarnings("ignore")


class Busy(kit.Net):
    """No `forward`, and a step with every kind of side effect."""

    forward = nn.Module.forward

    def __init__(self):
        super().__init__(promises.with_dropout)
        self.mean, self.losses, self.by_size, self.steps = MeanMetric(), [], defaultdict(list), 0
        self.total, self.generator = torch.zeros(()), torch.Generator().manual_seed(1)
        self.teacher = nn.Parameter(torch.zeros(()), requires_grad=False)
        self.register_buffer("queue", torch.zeros(4))

    def on_after_batch_transfer(self, batch, dataloader_idx):
        if self.trainer.training:
            batch[0] = batch[0].mul_(2)
        return batch

    def loss(self, batch):
        x = batch[0] + 0.1 * torch.randn(1, generator=self.generator) + 0.1 * np.random.rand()
        self.steps += 1
        self.teacher.data = self.teacher.data + 1
        loss = F.cross_entropy(self.net(x), batch[1])
        self.losses.append(float(loss))
        self.by_size[len(x)].append(float(loss))
        self.total += loss.detach()
        self.queue[self.steps % 4] = loss.detach()
        self.mean.update(loss.detach())
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        self.logger.log_metrics({"direct": float(loss)}, 1000 + self.steps)
        return loss

    def validation_step(self, batch, batch_idx):
        self.steps += 1
        self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]))


class Accumulating(Busy):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        self.toggle_optimizer(optimizer)
        if batch_idx == 0:
            optimizer.zero_grad()
        optimizer.step(lambda: self.manual_backward(self.loss(batch)))
        self.untoggle_optimizer(optimizer)


class Augmented(Dataset):
    def __init__(self, data, generator):
        self.data, self.transforms = data, [{"generator": generator}]

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        x, y = self.data[index]
        return x + 0.1 * self.transforms[0]["generator"].random() + 0.1 * torch.rand(()), y


@pytest.mark.parametrize("kind", [Busy, Accumulating])
def test_training_goes_exactly_as_it_would_have(kind):
    outcomes = []
    for callbacks in (
        [],
        [RecalibrateBatchNorm(compare="val_loss"), WarmStartMonitor(every_n_train_steps=2)],
    ):
        promises.seed_everything()
        module, generator, order = kind(), np.random.default_rng(0), torch.Generator().manual_seed(0)
        data = kit.Growing(build=lambda x: DataLoader(Augmented(x, generator), 16, True, generator=order))  # noqa: B023
        trainer = kit.fit(*callbacks, model=module, data=data, log_every_n_steps=1)
        logs = kit.scalars(trainer)
        promises.assert_at_work(callbacks, logs)
        tensors = [*module.parameters(), module.total, module.queue], promises.everything(module)[1]
        theirs = {tag: x for tag, x in logs.items() if "/" not in tag and tag != "val_loss"}
        plain = (
            module.losses,
            module.by_size,
            module.steps,
            trainer.global_step,
            list(logs["val_loss"]),
            theirs,
        )
        outcomes.append((tensors, plain, promises.random_state()))
    promises.assert_identical(outcomes[1][0], outcomes[0][0])
    assert outcomes[1][1:] == outcomes[0][1:]


def test_other_monitors_and_label_noise_do_not_see_a_rehearsal():
    others = ["LabelNoise", *(name for name in MONITORS if name != "WarmStartMonitor")]
    alone = kit.scalars(kit.fit(*build(*others)))
    beside = kit.scalars(kit.fit(*build(*others), WarmStartMonitor(every_n_train_steps=1)))
    promises.assert_same_state({tag: beside[tag] for tag in alone}, alone)


class Pairs(Sampler):
    def __iter__(self):
        return iter([[0, 5], [1, 6], [2, 7]])

    def __len__(self):
        return 3


class Stateful(Sampler):
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(range(10, 30))

    def __len__(self):
        return 20


def drawn(loader, count=1000):
    trainer = kit.fit(data=loader, max_epochs=1, limit_train_batches=1, logger=False)
    return [kit.indices_of(x) for x, _ in refetch.draw(trainer, refetch.sources(trainer), count, deal=True)]


def test_the_samples_are_those_that_training_draws_from():
    data, stateful = kit.blobs(), Stateful()
    few = drawn(DataLoader(data, 8), 20)
    assert [len(x) for x in few] == [7, 7, 6] and max(map(max, few)) > 60
    assert few == drawn(DataLoader(data, 8, shuffle=True, num_workers=1), 20)
    for sampler, allowed in [
        (SubsetRandomSampler(range(50, 60)), range(50, 60)),
        (WeightedRandomSampler([0] * 94 + [1, 1], 40), [94, 95]),
        (stateful, range(10, 30)),
    ]:
        assert {x for batch in drawn(DataLoader(data, 8, sampler=sampler)) for x in batch} == set(allowed)
    assert stateful.epoch == 1
    assert sorted(drawn(DataLoader(data, batch_sampler=Pairs()))) == list(Pairs())


class Opened(Dataset):
    handle = None

    def __len__(self):
        return 16

    def __getitem__(self, index):
        self.handle = self.handle or "opened here"
        return kit.blobs()[index + 16 * (self.handle == "opened for the worker")]


def open_for_worker(_):
    torch.utils.data.get_worker_info().dataset.handle = "opened for the worker"


def test_a_dataset_that_is_set_up_in_its_workers():
    data = Opened()
    assert min(map(min, drawn(DataLoader(data, 8, num_workers=1, worker_init_fn=open_for_worker)))) == 16
    assert max(map(max, drawn(DataLoader(data, 8, num_workers=1)))) == 15 and data.handle is None


def test_a_step_that_takes_the_iterator_is_refused():
    class Own(kit.Net):
        def training_step(self, dataloader_iter):
            return self.loss(next(dataloader_iter)[0])

    for callback in (RecalibrateBatchNorm(), AlignedInit()):
        with pytest.raises(RuntimeError, match="dataloader_iter"):
            kit.fit(callback, model=Own())
    kit.fit(monitor := WarmStartMonitor(), model=Own(), max_epochs=1)
    assert "dataloader_iter" in str(monitor.findings[0])


GLOBAL_GENERATOR = np.random.default_rng(0)


class Shadow:
    """An average in the style of torch_ema: a plain object, whose tensors the module does not know of."""

    def __init__(self, net):
        self.weights, self.updates = [p.detach().clone() for p in net.parameters()], 0

    def update(self, net):
        self.updates += 1
        torch._foreach_lerp_(self.weights, [p.detach() for p in net.parameters()], 1 / (1 + self.updates))


class Averager(pl.Callback):
    def on_fit_start(self, trainer, module):
        self.average = AveragedModel(module.net)


class Teaching(kit.Net):
    """Every way of keeping a teacher, each updated in the step."""

    def __init__(self):
        super().__init__()
        self.trainable, self.hidden, self.shadow = (
            copy.deepcopy(self.net),
            [copy.deepcopy(self.net)],
            Shadow(self.net),
        )

    def loss(self, batch):
        for teacher in (self.trainable, self.hidden[0]):
            for slow, fast in zip(teacher.parameters(), self.net.parameters(), strict=True):
                slow.data.lerp_(fast.data, 0.1 * GLOBAL_GENERATOR.random())
        self.shadow.update(self.net)
        self.trainer.callbacks[0].average.update_parameters(self.net)
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.99
        self.net[0].weight.data.clamp_(-0.3, 0.3)
        return super().loss(batch) + F.mse_loss(self(batch[0]), self.hidden[0](batch[0]).detach())

    def validation_step(self, *_):
        pass


@pytest.mark.parametrize("copied_bytes", [2**26, 0], ids=["copied", "copied on write"])
def test_teachers_averages_and_private_generators_are_put_back(copied_bytes, monkeypatch):
    monkeypatch.setattr(snapshot, "_COPIED_BYTES", copied_bytes)
    monkeypatch.setattr(snapshot, "_SMALL_BYTES", 64)
    outcomes = []
    for callbacks in ([], [WarmStartMonitor(every_n_train_steps=2), RecalibrateBatchNorm(), LabelNoise(0.0)]):
        promises.seed_everything()
        GLOBAL_GENERATOR.bit_generator.state = np.random.default_rng(0).bit_generator.state
        generator, calls = torch.Generator().manual_seed(0), 0

        def collate(samples, generator=generator):
            nonlocal calls
            calls += 1
            x, y = default_collate(samples)
            return x + torch.randn(x.shape, generator=generator) / calls, y

        module, data = (
            Teaching(),
            kit.Growing(build=lambda x, collate=collate: DataLoader(x, 16, collate_fn=collate)),
        )
        promises.assert_at_work(
            callbacks, kit.scalars(kit.fit(held := Averager(), *callbacks, model=module, data=data))
        )
        copies = [kit.weights(module.hidden[0]), module.shadow.weights, list(held.average.parameters())]
        outcomes.append([list(module.parameters()), copies, module.shadow.updates, calls])
    promises.assert_identical(*outcomes)


def test_large_weights_are_copied_only_if_they_are_written_to(monkeypatch):
    monkeypatch.setattr(snapshot, "_COPIED_BYTES", 0)
    net, copied, original = (
        nn.Sequential(nn.Linear(200, 200), nn.Linear(200, 300)),
        [],
        snapshot.Snapshot._copy,
    )
    monkeypatch.setattr(
        snapshot.Snapshot, "_copy", lambda self, x: copied.append(x.shape) or original(self, x)
    )
    before = kit.weights(net)
    with snapshot.Snapshot(net):
        net(torch.ones(200))
        net[1].weight.data[5].zero_()
    assert [shape for shape in copied if len(shape) == 2] == [(300, 200)]
    promises.assert_identical(kit.weights(net), before)


def test_a_step_that_reads_an_iterator_of_its_own_is_not_run_again():
    class SemiSupervised(kit.Net):
        def loss(self, batch):
            return super().loss(batch) * (1 + next(self.extra) / 100)

    outcomes = []
    for callbacks in ([], [WarmStartMonitor()]):
        module = SemiSupervised()
        module.extra = itertools.count()
        with kit.our_warnings() as said:
            kit.fit(*callbacks, model=module)
        outcomes.append(kit.weights(module))
    promises.assert_identical(*outcomes)
    assert len(said) == 1 and "an iterator of its own (extra)" in said[0]


def test_a_pass_that_runs_out_of_memory_is_not_tried_again_with_autograd():
    class Hungry(kit.Net):
        attempts = []  # noqa: RUF012

        def loss(self, batch):
            if "manual_backward" in vars(self):
                self.attempts.append(torch.is_grad_enabled())
                raise RuntimeError("MPS backend out of memory")
            return super().loss(batch)

    with pytest.raises(RuntimeError, match="out of memory"):
        kit.fit(RecalibrateBatchNorm(exact=False), model=Hungry())
    assert Hungry.attempts == [False]
