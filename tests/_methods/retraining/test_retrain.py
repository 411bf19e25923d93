import copy
import math
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, WeightedRandomSampler

from lightning_nnlab import LabelNoise, Retrain
from lightning_nnlab.functional import corrupt_labels
from tests import kit

pytestmark = pytest.mark.filterwarnings("ignore")


def plain():
    return nn.Sequential(nn.Flatten(), nn.Linear(36, 32), nn.ReLU(), nn.Linear(32, kit.CLASSES))


class Watch(kit.Spy):
    """The samples of each epoch, and the network at the end of one epoch and the start of the next."""

    def __init__(self):
        super().__init__()
        self.visits, self.before, self.after = {}, {}, {}

    def on_train_epoch_start(self, trainer, module):
        self.before[trainer.current_epoch] = copy.deepcopy(module.net)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        super().on_train_batch_start(trainer, module, batch, batch_idx)
        self.visits.setdefault(trainer.current_epoch, Counter()).update(kit.indices_of(batch[0]))
        if batch_idx == 0:
            self.after[trainer.current_epoch] = copy.deepcopy(module.net)


def fit(*callbacks, net=plain, sizes=(48,) * 20 + (96,), lr=0.05, **options):
    model = kit.Net(net, lambda module: torch.optim.Adam(module.parameters(), lr))
    options = {"data": kit.Growing(sizes), "max_epochs": len(sizes), "limit_val_batches": 0} | options
    return kit.fit(*callbacks, watch := Watch(), model=model, **options), watch


def test_the_shrink_is_the_root_of_the_loss_ratio():
    trainer, watch = fit(retrain := Retrain(), sizes=(48, 48, 96), lr=0.003)
    images, labels = kit.blobs().tensors
    old, new = (
        F.cross_entropy(watch.before[2](images[at]), labels[at]).item() for at in (slice(48), slice(48, 96))
    )
    assert 0.3 < retrain.shrinks[0] == pytest.approx(math.sqrt(old / new), rel=1e-5) and old < new
    logged = [kit.scalars(trainer)[f"retrain/{tag}"][6] for tag in ("loss_old", "loss_new", "shrink")]
    assert logged == pytest.approx([old, new, retrain.shrinks[0]], rel=1e-5) and retrain.events == [6]


def test_a_network_that_has_memorised_is_shrunk_most_and_keeps_its_features():
    _, watch = fit(LabelNoise(0.6, 4), retrain := Retrain(), net=kit.conv_net)
    before, after = watch.before[20], watch.after[20]
    assert retrain.shrinks == [0.3]
    assert_close(after[3].weight, 0.3 * before[3].weight)
    for name, value in before.named_parameters():
        assert value.ndim > 1 or torch.equal(value, after.get_parameter(name))
    images = kit.blobs().tensors[0]
    assert_close(after[:-1](images), before[:-1](images), atol=0.01, rtol=0.01)


def test_without_normalisation_no_layer_goes_below_its_first_norm():
    _, watch = fit(LabelNoise(0.6, 4), retrain := Retrain(), lr=0.01)
    first, before, after = (
        net[1].weight.norm().item() for net in (watch.before[0], watch.before[20], watch.after[20])
    )
    assert retrain.shrinks[0] * before < first == pytest.approx(after) and after < before


def test_frozen_and_unselected_layers_stay():
    def partly_frozen():
        (net := kit.conv_net())[0].requires_grad_(False)
        return net

    _, watch = fit(LabelNoise(0.6, 4), Retrain(modules=["net.0", "net.3"]), net=partly_frozen)
    same = [torch.equal(watch.before[20][at].weight, watch.after[20][at].weight) for at in (0, 3, 8)]
    assert same == [True, False, True]


@pytest.mark.parametrize("workers", [0, 1])
def test_new_samples_come_twice_as_often_from_the_first_epoch(workers):
    data = kit.Growing((48, 72), lambda x: DataLoader(x, 16, shuffle=True, num_workers=workers))
    _, watch = fit(LabelNoise(0.3, 4), Retrain(new_weight=2), data=data, max_epochs=5)
    assert watch.visits[0] == Counter(range(48))
    assert all(
        watch.visits[epoch].total() == 72 and max(watch.visits[epoch].values()) == 2 for epoch in range(1, 5)
    )
    assert sum(watch.visits.values(), Counter()) == {index: 4 if index < 48 else 6 for index in range(72)}
    noisy = corrupt_labels(kit.blobs().tensors[1], 0.3).tolist()
    assert watch.labels == {index: {noisy[index]} for index in range(72)}


def test_a_night_of_corrections_restarts_and_shrinks_nothing():
    images, labels = kit.blobs().tensors
    model, retrain = kit.Net(plain, lambda module: torch.optim.Adam(module.parameters(), 0.05)), Retrain()
    with kit.our_warnings() as said:
        for given, epochs in ((corrupt_labels(labels, 0.3), 10), (labels, 1)):
            kit.fit(
                retrain, model=model, data=DataLoader(TensorDataset(images, given), 16), max_epochs=epochs
            )
    assert retrain.shrinks == [1.0] and not said


def test_by_default_the_sampling_is_left_alone():
    _, watch = fit(Retrain(), sizes=(48, 72))
    assert watch.visits[1] == Counter(range(72))


def test_a_users_own_weighting_is_kept_and_named():
    def balanced(data):
        return DataLoader(data, 16, sampler=WeightedRandomSampler([1.0] * (len(data) - 1) + [0.0], len(data)))

    with kit.our_warnings() as said:
        _, watch = fit(retrain := Retrain(new_weight=2), data=kit.Growing((48, 72), balanced), max_epochs=3)
    assert len(said) == 1 and "own sampler" in said[0]
    assert len(retrain.events) == 1 and 71 not in watch.visits[2]


def test_a_nightly_job_in_new_objects_knows_what_is_new():
    def night(size, epochs, path):
        data = DataLoader(Subset(kit.blobs(), range(size)), 16, shuffle=True)
        trainer, watch = fit(retrain := Retrain(new_weight=2), data=data, max_epochs=epochs, ckpt_path=path)
        trainer.save_checkpoint("model.ckpt")
        return retrain, watch

    night(48, 6, None)
    night(64, 8, "model.ckpt")
    retrain, watch = night(80, 10, "model.ckpt")
    assert retrain.events == [18, 26] and len(retrain.shrinks) == 2
    assert {index for index, count in watch.visits[8].items() if count > 1} <= set(range(64, 80))
    assert sum(watch.visits[8][index] for index in range(64, 80)) == round(80 * 32 / 96)


def test_a_stream_gets_a_fixed_shrink_and_a_warning():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(Subset(kit.blobs(), range(32)))

    with kit.our_warnings() as said:
        fit(retrain := Retrain(when=[1]), data=DataLoader(Stream(), 16), max_epochs=2)
    assert retrain.shrinks == [0.6] and len(said) == 1 and "cannot be told apart" in said[0]


def test_a_negative_loss_gets_a_fixed_shrink_and_a_warning():
    class Negative(kit.Net):
        def loss(self, batch):
            return super().loss(batch) - 10

    with kit.our_warnings() as said:
        kit.fit(retrain := Retrain(), model=Negative(), max_epochs=3)
    assert retrain.shrinks == [0.6] and len(said) == 1 and "negative" in said[0]


def test_a_trigger_from_a_hook_is_not_lost():
    retrain = Retrain()
    ask = kit.hook("on_train_batch_start", lambda trainer, *_: trainer.global_step == 1 and retrain.trigger())
    fit(ask, retrain, sizes=(48, 48))
    assert retrain.events == [2]


def test_a_failed_measurement_leaves_the_weights():
    class Fails(kit.Net):
        def loss(self, batch):
            if self.current_epoch == 2:
                raise ZeroDivisionError
            return super().loss(batch)

    with pytest.raises(ZeroDivisionError):
        kit.fit(retrain := Retrain(), watch := Watch(), model=(model := Fails()))
    assert_close(model.net.state_dict(), watch.before[2].state_dict(), atol=0, rtol=0)
    assert not retrain.events


@pytest.mark.parametrize(
    "arguments", [{"new_weight": 0.5}, {"num_samples": 1}, {"when": "never"}, {"seed": -1}]
)
def test_bad_arguments_are_named(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        Retrain(**arguments)
