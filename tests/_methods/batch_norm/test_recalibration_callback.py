import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning.callbacks import EMAWeightAveraging, ModelCheckpoint, StochasticWeightAveraging
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from lightning_nnlab import RecalibrateBatchNorm
from lightning_nnlab.functional import recalibrate_batch_norm
from tests import kit
from tests.conformance import promises

X, Y = kit.blobs().tensors
ORDER = Y.argsort(stable=True)
SORTED = TensorDataset(X[ORDER] + Y[ORDER, None, None, None], Y[ORDER])


def loaders():
    return DataLoader(SORTED, 24), DataLoader(SORTED, 48)


def is_calibrated(state, x=SORTED.tensors[0]):
    """Then eval mode gives what train mode gives on all the data at once."""
    net = kit.Net()
    net.load_state_dict(state)
    return torch.allclose(net.eval()(x), net.train()(x), atol=1e-4)


class Witness(kit.Net):
    def __init__(self):
        super().__init__()
        self.validated = []

    def validation_step(self, batch, batch_idx):
        if not self.trainer.sanity_checking and not batch_idx:
            self.validated.append(kit.weights(self))
        super().validation_step(batch, batch_idx)


NEIGHBOURS = {
    "none": lambda: [],
    "ema": lambda: [EMAWeightAveraging(decay=0.8)],
    "ema_without_buffers": lambda: [EMAWeightAveraging(decay=0.8, use_buffers=False)],
    "swa": lambda: [StochasticWeightAveraging(0.01, swa_epoch_start=1, annealing_epochs=1)],
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("neighbour", NEIGHBOURS)
def test_validation_checkpoints_and_the_final_model(neighbour, first, tmp_path):
    bare, module = Witness(), Witness()
    options = {"data": loaders(), "max_epochs": 3, "check_val_every_n_epoch": 2, "logger": False}
    kit.fit(*NEIGHBOURS[neighbour](), model=bare, **options)
    callbacks = [RecalibrateBatchNorm(), *NEIGHBOURS[neighbour]()][:: 1 if first else -1]
    savers = [
        ModelCheckpoint(tmp_path / "saved", "{epoch}", save_top_k=-1, save_on_train_epoch_end=True),
        ModelCheckpoint(tmp_path / "saved", "{step}", save_top_k=-1, every_n_train_steps=5),
    ]
    kit.fit(*callbacks, *savers, model=module, **options)
    load = partial(torch.load, weights_only=False)  # torch 2.9's SWA schedule pickles a function
    saved = [load(path)["state_dict"] for path in (tmp_path / "saved").iterdir()]
    assert len(saved) >= 5 and module.validated
    assert all(map(is_calibrated, [*saved, *module.validated, module.state_dict()]))
    assert not any(map(is_calibrated, [*bare.validated, bare.state_dict()]))
    promises.assert_identical(list(module.parameters()), list(bare.parameters()))


@pytest.mark.parametrize("first", [True, False])
def test_the_end_of_a_fit_without_validation_or_checkpoints(first):
    callbacks, module = (
        [RecalibrateBatchNorm(), EMAWeightAveraging(decay=0.8)][:: 1 if first else -1],
        kit.Net(),
    )
    trainer = kit.fit(*callbacks, model=module, data=loaders()[0], max_steps=6)
    assert is_calibrated(module.state_dict()) and kit.last(trainer, "recalibrate_batch_norm/shift") > 0.1
    trainer.save_checkpoint("after.ckpt")
    assert is_calibrated(torch.load("after.ckpt")["state_dict"])


def test_one_pass_over_large_batches_is_close_although_the_loader_is_sorted():
    module = kit.Net()
    kit.fit(RecalibrateBatchNorm(), model=module, data=DataLoader(SORTED, 48), max_epochs=2)
    moved = recalibrate_batch_norm(module, [SORTED.tensors[0]])
    assert moved["net.1"] < 1e-4 < moved["net.4"] < 0.05


def test_the_work_is_bounded_and_not_repeated():
    class Counting(TensorDataset):
        reads = []  # noqa: RUF012

        def __getitem__(self, index):
            self.reads.append(index)
            return super().__getitem__(index)

    data = DataLoader(Counting(X, Y), 16), loaders()[1]
    kit.fit(RecalibrateBatchNorm(num_samples=20), ModelCheckpoint(save_last=True), data=data, max_epochs=2)
    assert len(Counting.reads) == 2 * (96 + 20)


@pytest.mark.parametrize("ema", [False, True])
def test_what_staleness_was_costing(ema, capsys):
    def fit(*callbacks):
        return kit.fit(*callbacks, *NEIGHBOURS["ema" if ema else "none"](), data=loaders(), max_epochs=1)

    stale, fresh = (kit.last(fit(*x), "val_loss") for x in ([], [RecalibrateBatchNorm()]))
    logs = kit.scalars(fit(callback := RecalibrateBatchNorm(compare="val_loss")))
    assert stale != pytest.approx(fresh, rel=1e-2)
    assert callback.comparisons == [(3, pytest.approx(stale), pytest.approx(fresh))]
    assert logs["recalibrate_batch_norm/before"] == {3: pytest.approx(stale)}
    assert logs["recalibrate_batch_norm/after"] == logs["val_loss"] == {3: pytest.approx(fresh)}
    assert f"val_loss was {stale:.4g}" in capsys.readouterr().out


def test_a_metric_that_is_not_there():
    with kit.our_warnings() as said:
        kit.fit(RecalibrateBatchNorm(compare="accuracy"), max_epochs=2)
    assert len(said) == 1 and "val_acc" in said[0]
    with pytest.raises(RuntimeError, match="needs validation"):
        kit.fit(RecalibrateBatchNorm(compare="val_acc"), limit_val_batches=0)


def test_a_stream_is_read_once_and_its_latest_batches_are_used():
    class Once(IterableDataset):
        samples = iter(SORTED)

        def __iter__(self):
            return self.samples

    module, spy = kit.Net(), []
    note = kit.hook("on_train_batch_start", lambda _, __, batch, ___: spy.append(batch[0].clone()))
    kit.fit(
        RecalibrateBatchNorm(num_samples=48), note, model=module, data=DataLoader(Once(), 16), max_epochs=1
    )
    assert torch.equal(torch.cat(spy), SORTED.tensors[0])
    assert is_calibrated(module.state_dict(), SORTED.tensors[0][48:])


def test_a_layer_frozen_in_training_is_left_alone():
    class Freezing(kit.Net):
        def on_train_epoch_start(self):
            self.net[1].eval()

    module = Freezing()
    kit.fit(RecalibrateBatchNorm(), model=module, data=loaders(), max_epochs=2)
    assert not module.net[1].running_mean.any()
    inputs = copy.deepcopy(module.net).eval()[:4](SORTED.tensors[0])
    torch.testing.assert_close(module.net[4].running_mean, inputs.mean((0, 2, 3)))
    with kit.our_warnings() as said:
        kit.fit(RecalibrateBatchNorm(), model=kit.Net().eval(), max_epochs=2)
    assert len(said) == 1 and "frozen" in said[0]


def test_a_step_that_needs_train_mode_and_gradients():
    class Detector(kit.Net):
        def forward(self, x):
            return {"logits": self.net(x)} if self.training else self.net(x)

        def loss(self, batch):
            logits = self(batch[0].requires_grad_())["logits"]
            (slope,) = torch.autograd.grad(logits.sum(), batch[0], create_graph=True)
            return F.cross_entropy(logits, batch[1]) + slope.square().mean()

    module = Detector()
    kit.fit(RecalibrateBatchNorm(), model=module, data=loaders(), max_epochs=1)
    assert is_calibrated(module.state_dict())


def test_a_diverged_model_does_not_end_the_run():
    module = kit.Net()
    module.net[3].weight.data.fill_(torch.nan)
    with kit.our_warnings() as said:
        kit.fit(RecalibrateBatchNorm(), model=module, max_epochs=2)
    assert len(said) == 1 and "not finite" in said[0]


def test_a_model_without_batch_norm_is_refused_before_training():
    trainer = kit.trainer(RecalibrateBatchNorm())
    with pytest.raises(ValueError, match="no BatchNorm layer"):
        trainer.fit(kit.Net(kit.conv_net(norm=nn.Identity)), kit.Growing())
    assert trainer.global_step == 0
