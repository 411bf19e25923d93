"""The single-process rows of the support table. Each function returns how its set-up differs from a plain fit."""

from dataclasses import dataclass, field
from functools import partial

import lightning as L
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import (
    BackboneFinetuning,
    EarlyStopping,
    EMAWeightAveraging,
    LearningRateFinder,
    LearningRateMonitor,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.tuner import Tuner
from pytorch_lightning.utilities import CombinedLoader
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    Subset,
    WeightedRandomSampler,
    default_collate,
)

from tests import kit


def plain_fit(trainer, model, data):
    trainer.fit(model, data)


@dataclass
class Setup:
    model: object = field(default_factory=kit.Net)
    data: object = field(default_factory=kit.Growing)
    neighbours: list = field(default_factory=list)
    options: dict = field(default_factory=dict)
    run: object = plain_fit
    events: int = 2
    """How many times the data arrives."""
    unmeasured: tuple = ()
    """Monitors that do not apply here."""
    unused: tuple = ()
    """Interventions that have nothing to act on here."""
    exact: bool = True
    """Whether the inputs reach the module with enough digits to tell which samples they are."""


SETUPS = {}


def setup(function):
    SETUPS[function.__name__] = function
    return function


def with_options(name, events=2, exact=True, **options):
    SETUPS[name] = lambda: Setup(options=dict(options), events=events, exact=exact)


with_options("precision_64", precision="64-true")
with_options("precision_bf16_mixed", precision="bf16-mixed")
with_options("precision_bf16_true", precision="bf16-true")
with_options("accumulation", accumulate_grad_batches=2)
with_options("max_steps", max_epochs=-1, max_steps=13)
with_options("val_check_interval", val_check_interval=1)
with_options("limited_batches", limit_train_batches=2, limit_val_batches=1)
with_options("overfit_batches", overfit_batches=2)
with_options("no_validation", limit_val_batches=0)
with_options("no_logger", logger=False)
with_options("gradient_clipping", gradient_clip_val=0.5)


@setup
def precision_fp16_with_a_scaler():
    return Setup(options={"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 256.0))]})


@setup
def csv_logger():
    return Setup(options={"logger": CSVLogger("csv")})


@setup
def several_loggers():
    return Setup(options={"logger": [CSVLogger("csv"), TensorBoardLogger("board")]})


class UnifiedNet(kit.Steps, L.LightningModule):
    pass


class UnifiedData(kit.Rounds, L.LightningDataModule):
    pass


@setup
def unified_namespace():
    logger = L.pytorch.loggers.TensorBoardLogger("board")
    return Setup(UnifiedNet(), UnifiedData(), options={"kind": L.Trainer, "logger": logger})


@setup
def manual_optimisation_with_two_optimisers():
    return Setup(kit.ManualNet())


class Checkpointed(kit.Net):
    def __init__(self, **arguments):
        super().__init__()
        self.arguments = arguments
        self.net[2].inplace = False

    def forward(self, x):
        return checkpoint(self.net, x.requires_grad_(self.arguments["use_reentrant"]), **self.arguments)


def keep_products(context, operator, *args, **kwargs):
    aten = torch.ops.aten
    kept = (
        aten.mm.default,
        aten.addmm.default,
        aten.convolution.default,
        aten.mean.dim,
        aten.sum.dim_IntList,
    )
    return CheckpointPolicy.MUST_SAVE if operator in kept else CheckpointPolicy.PREFER_RECOMPUTE


@setup
def activation_checkpointing():
    return Setup(Checkpointed(use_reentrant=False))


@setup
def reentrant_checkpointing():
    return Setup(Checkpointed(use_reentrant=True))


@setup
def selective_checkpointing():
    return Setup(
        Checkpointed(
            use_reentrant=False, context_fn=partial(create_selective_checkpoint_contexts, keep_products)
        )
    )


@setup
def second_fit():
    def run(trainer, model, data):
        trainer.fit(model, data)
        trainer.fit_loop.max_epochs = 6
        trainer.fit(model, data)

    return Setup(options={"max_epochs": 4}, run=run)


@setup
def validate_before_fit():
    def run(trainer, model, data):
        trainer.validate(model, data, verbose=False)
        trainer.fit(model, data)
        trainer.validate(model, data, verbose=False)

    return Setup(run=run)


class Tunable(kit.Net):
    lr = 0.05

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


_SEARCH = {"min_lr": 1e-3, "max_lr": 0.1, "early_stop_threshold": None}


@setup
def lr_find():
    def run(trainer, model, data):
        Tuner(trainer).lr_find(model, datamodule=data, num_training=14, **_SEARCH)
        trainer.fit(model, data)

    return Setup(Tunable(), run=run)


@setup
def lr_finder_callback():
    return Setup(Tunable(), neighbours=[LearningRateFinder(num_training_steps=14, **_SEARCH)])


@setup
def one_cycle_from_estimated_steps():
    def optimizers(module):
        optimizer = kit.sgd(module)
        steps = module.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    return Setup(kit.Net(optimizers=optimizers))


@setup
def checkpoint_stopping_and_rate_monitor():
    saver, stopper = (
        ModelCheckpoint(monitor="val_loss", save_last=True),
        EarlyStopping("val_loss", patience=3),
    )
    return Setup(neighbours=[LearningRateMonitor(), stopper, saver])


@setup
def stochastic_weight_averaging():
    return Setup(neighbours=[StochasticWeightAveraging(0.01, swa_epoch_start=3, annealing_epochs=1)])


@setup
def exponential_moving_average():
    return Setup(neighbours=[EMAWeightAveraging(decay=0.9)])


class Finetuned(kit.Net):
    def __init__(self):
        super().__init__()
        self.backbone, self.net = self.net[:3], self.net[3:]

    def forward(self, x):
        return self.net(self.backbone(x))

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 0.05)


@setup
def backbone_finetuning():
    return Setup(Finetuned(), neighbours=[BackboneFinetuning(3)])


def with_loader(name, build, **others):
    SETUPS[name] = lambda: Setup(data=kit.Growing(build=build), **others)


def halves(data):
    return ConcatDataset([Subset(data, range(16)), Subset(data, range(16, len(data)))])


def sorted_by_brightness(samples):
    samples.sort(key=lambda sample: float(sample[0].sum()))
    return default_collate(samples)


class WholeBatches(Dataset):
    def __len__(self):
        return len(kit.blobs())

    def __getitem__(self, index):
        return kit.blobs()[index]

    __getitems__ = __getitem__


def as_it_is(batch):
    return batch


with_loader("shuffled", lambda data: DataLoader(data, 16, shuffle=True))
with_loader("concat_dataset", lambda data: DataLoader(halves(data), 16, shuffle=True))
with_loader(
    "weighted_sampler", lambda data: DataLoader(data, 16, sampler=WeightedRandomSampler([1] * len(data), 48))
)
with_loader(
    "batch_sampler", lambda data: DataLoader(data, batch_sampler=BatchSampler(RandomSampler(data), 16, False))
)
with_loader(
    "sorting_collate", lambda data: DataLoader(data, 16, shuffle=True, collate_fn=sorted_by_brightness)
)
with_loader("last_batch_of_one", lambda data: DataLoader(data, len(data) - 1, shuffle=True))
with_loader(
    "workers", lambda data: DataLoader(data, 16, shuffle=True, num_workers=2, persistent_workers=True)
)
with_loader(
    "dataset_of_whole_batches",
    lambda data: DataLoader(Subset(WholeBatches(), data.indices), 16, shuffle=True, collate_fn=as_it_is),
)
with_loader(
    "no_automatic_batching",
    lambda data: DataLoader(
        Subset(WholeBatches(), data.indices), None, sampler=BatchSampler(RandomSampler(data), 16, False)
    ),
)


class PairNet(kit.Net):
    def unpack(self, batch):
        return batch["labelled"]


@setup
def combined_loader():
    def build(data):
        unlabelled = DataLoader(kit.blobs().tensors[0][:16], 8)
        return CombinedLoader(
            {"labelled": DataLoader(data, 16, shuffle=True), "extra": unlabelled}, "max_size_cycle"
        )

    return Setup(PairNet(), kit.Growing(build=build))


class Stream(IterableDataset):
    def __init__(self, data):
        self.data, self.data_version = data, len(data)

    def __iter__(self):
        for index in torch.randperm(len(self.data)).tolist():
            yield {"image": self.data[index][0], "label": self.data[index][1], "id": f"sample-{index}"}


class DictNet(kit.Net):
    def unpack(self, batch):
        return batch["image"], batch["label"]


@setup
def iterable_dataset():
    return Setup(DictNet(), kit.Growing(build=lambda data: DataLoader(Stream(data), 16)))


class Enlarged(kit.Net):
    def forward(self, x):
        return self.net(nn.functional.interpolate(x, 16).expand(-1, 3, -1, -1))


@setup
def torchvision_resnet():
    from torchvision.models.resnet import BasicBlock, ResNet

    def build():
        net = ResNet(BasicBlock, [1, 1, 1, 1])
        net.layer3, net.layer4, net.fc = nn.Identity(), nn.Identity(), nn.Linear(128, kit.CLASSES)
        return net

    return Setup(Enlarged(build, lambda module: torch.optim.SGD(module.parameters(), 0.01)))


_WITHOUT_BATCH_NORM = {"unmeasured": ("BatchNormMonitor",), "unused": ("RecalibrateBatchNorm",)}


@setup
def torchvision_vit():
    from torchvision.models import VisionTransformer

    return Setup(
        Enlarged(partial(VisionTransformer, 16, 4, 2, 2, 16, 32, num_classes=kit.CLASSES)),
        **_WITHOUT_BATCH_NORM,
    )


def tokenised(samples):
    from transformers import BatchEncoding

    images, labels = default_collate(samples)
    tokens = (images.flatten(1)[:, 1:9] * 4 + 16).clamp(1, 31).long()
    return BatchEncoding({"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": labels})


class TextClassifier(pl.LightningModule):
    def __init__(self):
        from transformers import DistilBertConfig, DistilBertForSequenceClassification

        super().__init__()
        config = DistilBertConfig(
            vocab_size=32, dim=16, n_layers=2, n_heads=2, hidden_dim=32, num_labels=kit.CLASSES
        )
        self.model = DistilBertForSequenceClassification(config)

    def training_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-3)


@setup
def hugging_face_classifier():
    data = kit.Growing(build=lambda data: DataLoader(data, 16, shuffle=True, collate_fn=tokenised))
    return Setup(TextClassifier(), data, exact=False, **_WITHOUT_BATCH_NORM)
