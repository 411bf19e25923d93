"""A stranger's module and data, and the means to run them and read the logs back."""

import tempfile
import warnings
from collections import defaultdict
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch import nn
from torch.utils.data import DataLoader, Sampler, Subset, TensorDataset

from lightning_nnlab import NNLabWarning

CLASSES = 4


@cache
def blobs(count=96, seed=0):
    """6×6 images of four classes. The first pixel is the sample's index ÷ 1024, so a batch shows who is in it."""
    generator = torch.Generator().manual_seed(seed)
    centres = torch.randn(CLASSES, 1, 6, 6, generator=torch.Generator().manual_seed(99))
    labels = torch.arange(count) % CLASSES
    images = centres[labels] + 0.7 * torch.randn(count, 1, 6, 6, generator=generator)
    images[:, 0, 0, 0] = torch.arange(count) / 1024
    return TensorDataset(images, labels)


def indices_of(images):
    return (images[:, 0, 0, 0].cpu().double() * 1024).round().long().tolist()


@cache
def digits():
    """Training and validation sets of real 8×8 digits."""
    from sklearn.datasets import load_digits

    data = load_digits()
    order = torch.randperm(len(data.target), generator=torch.Generator().manual_seed(0))
    images, labels = (
        torch.tensor(data.images, dtype=torch.float32)[order, None] / 8 - 1,
        torch.tensor(data.target)[order],
    )
    return TensorDataset(images[:1280], labels[:1280]), TensorDataset(images[1280:], labels[1280:])


def conv_net(classes=CLASSES, width=8, norm=nn.BatchNorm2d):
    return nn.Sequential(
        nn.Conv2d(1, width, 3, padding=1, bias=False),
        norm(width),
        nn.ReLU(inplace=True),
        nn.Conv2d(width, width, 3, stride=2, bias=False),
        norm(width),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(4 * width, classes),
    )


def sgd(module):
    return torch.optim.SGD(module.parameters(), 0.05, momentum=0.9)


class Steps:
    """What a user's module does, for either namespace. `optimizers` is its `configure_optimizers`."""

    def __init__(self, net=None, optimizers=sgd, seed=0):
        super().__init__()
        if net is None or not isinstance(net, nn.Module):
            with torch.random.fork_rng([]):
                torch.manual_seed(seed)
                net = (net or conv_net)()
        self.net, self.make_optimizers = net, optimizers

    def forward(self, x):
        return self.net(x)

    def unpack(self, batch):
        return batch[0], batch[1]

    def loss(self, batch):
        x, y = self.unpack(batch)
        return F.cross_entropy(self(x), y)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss, batch_size=1)
        return loss

    def validation_step(self, batch, batch_idx):
        x, y = batch
        logits = self(x)
        self.log("val_loss", F.cross_entropy(logits, y), batch_size=len(y), sync_dist=True)
        self.log("val_acc", (logits.argmax(1) == y).float().mean(), batch_size=len(y), sync_dist=True)

    def configure_optimizers(self):
        return self.make_optimizers(self)


class Net(Steps, pl.LightningModule):
    pass


class ManualNet(Net):
    """Manual optimisation, with one optimiser for the head and one for the rest."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [sgd(self.net[:-1]), torch.optim.Adam(self.net[-1].parameters(), 0.01)]


class EpochShuffle(Sampler):
    """An order that depends only on the epoch, so that a resumed run sees the same batches."""

    def __init__(self, count, epoch):
        self.count, self.epoch = count, epoch

    def __iter__(self):
        return iter(torch.randperm(self.count, generator=torch.Generator().manual_seed(self.epoch)).tolist())

    def __len__(self):
        return self.count


class Rounds:
    """Data that grows: `sizes[epoch]` samples, and the last size from then on. `build` makes the loader."""

    def __init__(self, sizes=(32, 32, 48, 48, 64), build=None, batch_size=16):
        super().__init__()
        self.sizes, self.build, self.batch_size = sizes, build, batch_size

    def train_dataloader(self):
        epoch = self.trainer.current_epoch
        dataset = Subset(blobs(), range(self.sizes[min(epoch, len(self.sizes) - 1)]))
        if self.build is not None:
            return self.build(dataset)
        sampler = EpochShuffle(len(dataset), epoch) if self.trainer.world_size == 1 else None
        return DataLoader(dataset, self.batch_size, sampler=sampler)

    def val_dataloader(self):
        return DataLoader(blobs(32, seed=1), 16)


class Growing(Rounds, pl.LightningDataModule):
    pass


def place_on_device(options):
    """Replaced under `--device`."""
    return options


def trainer(*callbacks, kind=pl.Trainer, **options):
    """A quiet CPU Trainer that reloads its data each epoch and logs to a new TensorBoard folder."""
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 6,
        "reload_dataloaders_every_n_epochs": 1,
        "enable_checkpointing": any("Checkpoint" in type(callback).__name__ for callback in callbacks),
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "callbacks": list(callbacks),
    }
    if "logger" not in options:
        defaults["logger"] = TensorBoardLogger(tempfile.mkdtemp(dir=Path.cwd()), default_hp_metric=False)
    return kind(**place_on_device(defaults | options) if kind is pl.Trainer else defaults | options)


def fit(*callbacks, model=None, data=None, ckpt_path=None, **options):
    """Fit, and return the Trainer. `data` is a datamodule, a training loader or a pair of loaders."""
    result = trainer(*callbacks, **options)
    data = Growing() if data is None else data
    result.fit(
        Net() if model is None else model,
        *(data if isinstance(data, tuple) else (data,)),
        ckpt_path=ckpt_path,
    )
    return result


def summaries(source):
    """`(step, value)` for everything in the event files of a Trainer or a folder."""
    folder = Path(source if isinstance(source, (str, Path)) else source.logger.log_dir)
    for file in sorted(folder.glob("events.*")):
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                yield event.step, value


def scalars(source):
    """`{tag: {step: value}}`, read back from the event files."""
    found = defaultdict(dict)
    for step, value in summaries(source):
        if value.HasField("simple_value"):
            found[value.tag][step] = value.simple_value
    return dict(found)


def last(source, tag):
    return list(scalars(source)[tag].values())[-1]


def images(source):
    """`{tag: the latest PNG}`."""
    return {
        value.tag: value.image.encoded_image_string
        for _, value in summaries(source)
        if value.HasField("image")
    }


def texts(source):
    return {
        value.tag: value.tensor.string_val[0] for _, value in summaries(source) if value.tensor.string_val
    }


@contextmanager
def our_warnings():
    """A list that holds the messages of this package's warnings when the block ends."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages.extend(str(warning.message) for warning in caught if warning.category is NNLabWarning)


class Spy(pl.Callback):
    """Notes, from outside, the rates that each update used and the labels that each batch carried."""

    def __init__(self):
        self.rates, self.labels, self.epochs = {}, defaultdict(set), {}

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        rates = [float(group["lr"]) for each in trainer.optimizers for group in each.param_groups]
        self.rates.setdefault(trainer.current_epoch, []).append(rates)

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.epochs[trainer.fit_loop.epoch_loop._batches_that_stepped] = trainer.current_epoch
        x, y = pl_module.unpack(batch)
        for index, label in zip(indices_of(x), y.tolist(), strict=True):
            self.labels[index].add(label)

    def first_rates(self, column=0):
        return [rates[0][column] for rates in self.rates.values()]


def hook(name, function):
    """A callback that calls `function(trainer, pl_module, ...)` from one hook."""
    return type(
        f"On_{name}", (pl.Callback,), {name: lambda self, *args, **kwargs: function(*args, **kwargs)}
    )()


def weights(module):
    return {name: value.detach().clone() for name, value in module.state_dict().items()}
