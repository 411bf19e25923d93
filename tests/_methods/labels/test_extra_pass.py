"""One-epoch fits, and mixup and CutMix."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.data import DataLoader, default_collate
from torchvision.transforms import v2

from lightning_nnlab import MemorizationMonitor
from lightning_nnlab.functional import corrupt_labels
from tests import kit, tasks
from tests._methods.labels.test_logits import margins
from tests._methods.labels.test_monitor import Stream, kinds
from tests._methods.labels.test_tasks import assert_flags, fit

pytestmark = pytest.mark.filterwarnings("ignore")
_, X, TRUE = tasks.mixed_up()
GIVEN = corrupt_labels(TRUE, 0.1)
WRONG = (GIVEN != TRUE).nonzero()[:, 0]


def plain():
    return tasks.mixed_up(share=1.0)[0]


def permuted(draw):
    def both(pair):
        order = draw(len(pair[0]))
        return pair[0][order], pair[1][order]

    return both


@pytest.mark.parametrize(
    "partners",
    [
        lambda x: x.flip(0),
        lambda x: torch.roll(x, 1, dims=0),
        permuted(torch.randperm),
        permuted(np.random.permutation),
    ],
)
def test_a_pass_reads_the_logits_of_unmixed_samples(partners):
    monitor, _ = fit(module := tasks.mixed_up(partners)[0], (X, GIVEN), epochs=2)
    index = monitor.label_issues().index
    assert set(index[: len(WRONG)].tolist()) == set(WRONG.tolist())
    assert_close(monitor.dynamics().margin, margins(module(X).detach(), GIVEN)[index], atol=1e-2, rtol=0)


@pytest.mark.parametrize("mixing", [v2.MixUp, v2.CutMix])
@pytest.mark.parametrize("place", ["collate", "step", "transfer"])
def test_torchvisions_transforms_wherever_they_are(mixing, place):
    module, mix = tasks.Module(plain().net, F.cross_entropy), mixing(num_classes=4)
    if place == "step":
        module.unpack = lambda batch: mix(*batch)
    elif place == "transfer":
        module.on_after_batch_transfer = lambda batch, _: mix(*batch)
    collate = (lambda samples: mix(*default_collate(samples))) if place == "collate" else None
    monitor, _ = fit(module, (X, GIVEN), collate=collate, epochs=14)
    issues = assert_flags(monitor, WRONG)
    assert torch.equal(issues.given, GIVEN[issues.index]) and (monitor.dynamics().visits == 3).all()


def test_mixing_that_begins_late_drops_only_its_own_epoch():
    module, mix = tasks.Module(plain().net, F.cross_entropy), v2.MixUp(alpha=50.0, num_classes=4)
    module.unpack = lambda batch: mix(*batch) if module.global_step >= 62 else batch
    monitor, _ = fit(module, (X, GIVEN), epochs=8)
    assert_flags(monitor, WRONG)
    assert (monitor.dynamics().visits == 7).all()


def reversed_by_hand(x):
    return torch.stack([x[at] for at in reversed(range(len(x)))])


@pytest.mark.parametrize(
    ("partners", "arguments", "remedy"),
    [
        (reversed_by_hand, {}, "trainer.validate"),
        (lambda x: x.flip(0), {"extra_passes": False}, "extra_passes"),
    ],
)
def test_mixing_that_stays_on_gets_a_message_and_no_scores(partners, arguments, remedy, tmp_path):
    monitor, said = MemorizationMonitor(**arguments), []
    fit(tasks.mixed_up(partners)[0], (X, GIVEN), monitor=monitor, said=said, epochs=2)
    assert len(said) == 1 and "mixup" in said[0] and remedy in said[0] and kinds(monitor) == ["not_measured"]
    assert not list(tmp_path.rglob("*.csv"))


def test_one_epoch_is_enough():
    monitor, _ = fit(module := plain(), (X, GIVEN), epochs=1)
    assert_flags(monitor, WRONG)
    assert (monitor.dynamics().visits == 2).all() and module.training
    monitor, _ = fit(plain(), (X, GIVEN), epochs=1, monitor=MemorizationMonitor(extra_passes=False))
    assert (monitor.dynamics().visits == 1).all()


@pytest.mark.parametrize("mixes", [False, True])
def test_a_pass_is_no_longer_than_the_fit(mixes):
    monitor, _ = fit(tasks.mixed_up(share=0.5 if mixes else 1.0)[0], (X, GIVEN), max_steps=3)
    visits = monitor.dynamics().visits
    assert int((visits > 0).sum()) == 96 and visits.max() == (1 if mixes else 2)


def test_a_fit_that_was_told_to_stop_gets_no_pass():
    stop = kit.hook("on_train_batch_end", lambda trainer, *_: setattr(trainer, "should_stop", True))
    assert fit(plain(), (X, GIVEN), stop)[0].dynamics().visits.max() == 1


def test_a_stream_is_not_read_again():
    monitor = MemorizationMonitor(sample_id=2, target=1)
    kit.fit(monitor, data=DataLoader(Stream(int), 16), max_epochs=1, logger=False)
    assert (monitor.dynamics().visits == 1).all()


def test_a_pass_that_fails_leaves_the_first_epochs_table():
    module = tasks.Module(plain().net, F.cross_entropy)
    module.unpack = lambda batch: batch if module.global_step < 10 else 1 / 0
    monitor, _ = fit(module, (X, GIVEN), epochs=1, said=(said := []))
    assert len(said) == 1 and "ZeroDivisionError" in said[0] and (monitor.dynamics().visits == 1).all()
