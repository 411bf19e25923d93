import pickle

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from lightning_nnlab.data import DigitsData
from lightning_nnlab.models import ImageClassifier

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class Sizes(pl.Callback):
    def __init__(self):
        self.seen = {}

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.seen[trainer.current_epoch] = self.seen.get(trainer.current_epoch, 0) + len(batch[1])


def fit(data, folder, ckpt_path=None, network="logistic", **options):
    sizes = Sizes()
    trainer = pl.Trainer(callbacks=[sizes], default_root_dir=folder, **{**QUIET, **options})
    args = {"batch_norm": True} if network == "mlp" else {}
    trainer.fit(ImageClassifier(network, 10, data.image_shape, args), datamodule=data, ckpt_path=ckpt_path)
    return trainer, sizes.seen


def test_the_splits_partition_the_digits_whatever_the_seed():
    one, other = DigitsData(seed=0), DigitsData(seed=1)
    train, val, test = (one.load(split).rows for split in ("train", "val", "test"))
    assert sorted(train + val + test) == list(range(1797))
    assert len(test) / 1797 == pytest.approx(0.2, abs=0.03)
    assert len(val) / len(train + val) == pytest.approx(0.1, abs=0.02)
    assert other.load("train").rows != train
    assert sorted(other.load("train").rows) == sorted(train)
    assert sorted(other.load("test").rows) == sorted(test)


def test_rounds_are_nested_subsets_of_one_dataset():
    data = DigitsData(rounds=3, epochs_per_round=1, train_size=100)
    rounds = [data.train_dataset(epoch) for epoch in range(3)]
    assert [len(subset) for subset in rounds] == [33, 66, 100]
    assert all(subset.indices == rounds[-1].indices[: len(subset)] for subset in rounds)
    assert all(subset.dataset.images is rounds[0].dataset.images for subset in rounds)


def test_data_grows_in_a_default_trainer_and_after_a_resume(tmp_path):
    options = {"rounds": [20, 50, 90], "epochs_per_round": 2, "batch_size": 16}
    with pytest.warns(UserWarning, match="All 3 rounds take max_epochs=6"):
        trainer, seen = fit(DigitsData(**options), tmp_path, max_epochs=2)
    assert seen == {0: 20, 1: 20}
    _, seen = fit(DigitsData(**options), tmp_path, trainer.checkpoint_callback.best_model_path, max_epochs=7)
    assert seen == {2: 50, 3: 50, 4: 90, 5: 90, 6: 90}


def test_a_longer_reload_period_is_refused(tmp_path):
    with pytest.raises(ValueError, match="reload_dataloaders_every_n_epochs=1, got 2"):
        fit(DigitsData(rounds=2), tmp_path, max_epochs=20, reload_dataloaders_every_n_epochs=2)


def test_a_last_batch_of_one_does_not_reach_batch_norm(tmp_path):
    _, seen = fit(DigitsData(train_size=33, batch_size=16), tmp_path, network="mlp", max_epochs=1)
    assert seen == {0: 32}


def test_training_without_validation(tmp_path):
    trainer, _ = fit(DigitsData(val_fraction=0, train_size=20), tmp_path, max_epochs=1)
    assert set(trainer.callback_metrics) == {"train/loss", "train/accuracy"}


def test_only_training_images_are_augmented():
    data = DigitsData(flip=True, shift=2, batch_size=2000)
    for loader in (data.val_dataloader(), data.test_dataloader()):
        assert torch.equal(next(iter(loader))[0], loader.dataset.dataset.images[loader.dataset.indices] / 255)
    train = data.train_dataset(0)
    assert not torch.equal(
        train.__getitems__(list(range(9))).images, train.dataset.images[train.indices[:9]] / 255
    )


def test_a_spawned_worker_serves_the_same_batches():
    loader = pickle.loads(pickle.dumps(DigitsData())).val_dataloader()
    spawned = DataLoader(
        loader.dataset, 128, collate_fn=loader.collate_fn, num_workers=1, multiprocessing_context="spawn"
    )
    for ours, theirs in zip(loader, spawned, strict=True):
        assert all(map(torch.equal, ours, theirs))


class RecordRows(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        loader = trainer.train_dataloader
        rows = [loader.dataset.indices[position] for position in loader.sampler]
        torch.save(rows, f"{trainer.default_root_dir}/{trainer.current_epoch}-{trainer.global_rank}.pt")


def test_two_ranks_divide_each_round(tmp_path):
    data = DigitsData(rounds=[20, 40], epochs_per_round=1, batch_size=8, shift=1)
    model = ImageClassifier("logistic", 10, data.image_shape, schedule="cosine")
    options = {"strategy": "ddp_fork", "devices": 2, "max_epochs": 2, "default_root_dir": tmp_path}
    pl.Trainer(callbacks=[RecordRows()], **options, **QUIET).fit(model, datamodule=data)
    for epoch in range(2):
        first, second = (torch.load(tmp_path / f"{epoch}-{rank}.pt") for rank in range(2))
        assert sorted(first + second) == sorted(data.train_dataset(epoch).indices)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rounds": [50, 50]}, "growing training-set sizes"),
        ({"rounds": []}, "growing training-set sizes"),
        ({"rounds": 0}, "rounds must be at least 1"),
        ({"rounds": [10, 20], "train_size": 30}, "give only one"),
        ({"rounds": [10, 5000]}, "at least 5000 training images"),
        ({"rounds": 5, "train_size": 3}, "cannot arrive in 5 rounds"),
        ({"val_fraction": 10}, r"val_fraction must be in \[0, 1\]"),
        ({"val_fraction": 1}, "there are 0 with val_fraction=1"),
    ],
)
def test_impossible_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        DigitsData(**options).train_dataloader()
