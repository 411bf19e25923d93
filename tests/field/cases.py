"""Modules and batches as their own libraries define them. Each function builds one case, with a new module."""

import copy
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

import lightning as L
import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from tests import kit

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ALWAYS = ("ShrinkAndPerturb", "Retrain", "StepDecay")
CASES = {}


@dataclass
class Case:
    module: object
    loader: Callable[[float], object]
    """The training loader for this share of the data."""
    epochs: int
    measured: tuple = ()
    """The monitors that apply, besides `SignalMonitor` and `WarmStartMonitor`."""
    interventions: tuple = ()
    """Those that apply, besides `ALWAYS`."""
    validation: object = None
    kind: type = pl.Trainer
    options: dict = field(default_factory=dict)
    is_cut_short: bool = False
    """Whether its epochs are too few for a verdict on the labels."""


def case(function):
    CASES[function.__name__] = function
    return function


def shares(dataset, batch_size, kind=DataLoader, **options):
    return lambda share: kind(
        Subset(dataset, range(int(share * len(dataset)))), batch_size, shuffle=True, **options
    )


def photos(count, size):
    images, labels = kit.digits()[0][:count]
    return F.interpolate(images, size, mode="bilinear").expand(-1, 3, -1, -1).clone(), labels


class Wrapped(pl.LightningModule):
    """The few lines that a user writes around a library's network."""

    def __init__(self, model, loss, lr=1e-3):
        super().__init__()
        self.model, self.loss, self.lr = model.train(), loss, lr

    def training_step(self, batch):
        self.log("train_loss", loss := self.loss(self.model, batch), batch_size=1)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], self.lr)


@case
def lightning_boring_model():
    from pytorch_lightning.demos.boring_classes import BoringModel, RandomDataset

    return Case(BoringModel(), shares(RandomDataset(32, 128), 8), 2, ("AlignmentMonitor",), ("AlignedInit",))


@case
def lightning_manual_optimisation():
    from lightning.pytorch.demos.boring_classes import ManualOptimBoringModel, RandomDataset

    return Case(ManualOptimBoringModel(), shares(RandomDataset(32, 128), 8), 2, kind=L.Trainer)


def text_windows(count):
    tokens = (torch.arange(count)[:, None] * 7 + torch.arange(13) * 3) % 50
    return TensorDataset(tokens[:, :-1].clone(), tokens[:, 1:].clone())


@case
def lightning_transformer():
    from pytorch_lightning.demos import LightningTransformer

    module = LightningTransformer(50)
    module.prepare_data = lambda: None  # it would download WikiText-2
    return Case(module, shares(text_windows(64), 8), 2, ("AlignmentMonitor",), ("LabelNoise",))


@case
def lightning_lstm():
    """It carries its hidden state from step to step, and has a batch sampler of its own."""
    from pytorch_lightning.demos.lstm import LightningLSTM, SequenceSampler, SimpleLSTM

    module = LightningLSTM(50)
    module.model, module.prepare_data = SimpleLSTM(50, 32, 32, 2), lambda: None
    module.configure_optimizers = lambda: torch.optim.SGD(module.parameters(), 1.0)

    def loader(share):
        data = Subset(text_windows(128), range(int(128 * share)))
        return DataLoader(data, batch_sampler=SequenceSampler(data, 32))

    return Case(module, loader, 3)


class Tutorial(L.LightningModule):
    def __init__(self, lr=3e-3):
        super().__init__()
        self.save_hyperparameters()
        self.model = kit.conv_net(10, 32).insert(-1, nn.Dropout(0.1))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=10)
        scores = {"f1": torchmetrics.F1Score("multiclass", num_classes=10)}
        scores["auroc"] = torchmetrics.AUROC("multiclass", num_classes=10)
        self.train_scores = torchmetrics.MetricCollection(scores, prefix="train_")
        self.val_scores = self.train_scores.clone(prefix="val_")

    def forward(self, x):
        return F.log_softmax(self.model(x), dim=1)

    def training_step(self, batch, batch_idx):
        x, y = batch
        self.accuracy(logits := self(x), y)
        self.log("train_acc", self.accuracy, on_step=True, on_epoch=True)
        self.log_dict(self.train_scores(logits, y))
        return F.nll_loss(logits, y)

    def validation_step(self, batch, batch_idx):
        self.val_scores.update(self(batch[0]), batch[1])
        self.log_dict(self.val_scores)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)]


CLASSIFIER = ("AlignmentMonitor", "MemorizationMonitor")
WITH_BATCH_NORM = ("LabelNoise", "RecalibrateBatchNorm", "AlignedInit")


@case
def tutorial_classifier():
    train, held_out = kit.digits()
    measured = (*CLASSIFIER, "BatchNormMonitor")
    return Case(
        Tutorial(), shares(train, 64), 8, measured, WITH_BATCH_NORM, DataLoader(held_out, 128), L.Trainer
    )


@case
def timm_with_mixup():
    import timm
    from timm.data import Mixup
    from timm.loss import SoftTargetCrossEntropy

    mixup, criterion = Mixup(0.8, 1.0, num_classes=10), SoftTargetCrossEntropy()

    def loss(model, batch):
        x, y = mixup(*batch)
        return criterion(model(x), y)

    module = Wrapped(timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10), loss, 3e-4)
    loader = shares(TensorDataset(*photos(256, 32)), 32, drop_last=True)
    return Case(
        module,
        loader,
        3,
        (*CLASSIFIER, "BatchNormMonitor"),
        ("LabelNoise", "RecalibrateBatchNorm"),
        is_cut_short=True,
    )


@case
def timm_with_mixup_in_collate(count=256, relabel=torch.clone):
    import timm
    from timm.data import FastCollateMixup

    images, labels = photos(count, 16)
    samples = list(zip(((images + 1) * 127).byte().numpy(), relabel(labels).tolist(), strict=True))
    model = timm.create_model("test_vit", num_classes=10, img_size=16, patch_size=4, drop_path_rate=0.1)
    module = Wrapped(model, lambda model, batch: F.cross_entropy(model(batch[0] / 127 - 1), batch[1]))
    loader = shares(samples, 32, drop_last=True, collate_fn=FastCollateMixup(0.8, 1.0, num_classes=10))
    return Case(module, loader, 2, CLASSIFIER, ("AlignedInit",), is_cut_short=True)


TOPICS = [
    ["goal", "match", "striker", "league", "coach", "stadium"],
    ["shares", "profit", "bank", "investor", "market", "dividend"],
    ["soup", "garlic", "oven", "recipe", "butter", "noodles"],
]
FILLER = ["the", "a", "about", "with", "today", "new", "and", "of"]


@cache
def sentences(count):
    """Lists of words, their topic, and for each word its topic + 1, or 0."""
    draw, rows = random.Random(0), []
    for topic in (number % 3 for number in range(count)):
        words = draw.sample(TOPICS[topic], 3) + draw.choices(FILLER, k=draw.randint(1, 5))
        draw.shuffle(words)
        rows.append(
            {"words": words, "label": topic, "tags": [(topic + 1) * (x not in FILLER) for x in words]}
        )
    return rows


def hugging_face_loader(dataset, collator):
    return lambda share: DataLoader(
        dataset.select(range(int(share * len(dataset)))), 16, True, collate_fn=collator
    )


def hugging_face_loss(model, batch):
    return model(**batch).loss


@case
def hugging_face_with_lora():
    import datasets
    import peft
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    data = datasets.Dataset.from_list(sentences(192))
    data = data.map(lambda row: tokenizer(" ".join(row["words"])), remove_columns=["words", "tags"])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=3)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=4, lora_dropout=0.1))
    loader = hugging_face_loader(data, transformers.DataCollatorWithPadding(tokenizer))
    return Case(Wrapped(model, hugging_face_loss, 3e-3), loader, 4, CLASSIFIER, ("LabelNoise",))


@case
def hugging_face_token_classifier():
    import datasets
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)

    def encode(row):
        tokens = tokenizer(row["words"], is_split_into_words=True)
        return {**tokens, "labels": [-100 if at is None else row["tags"][at] for at in tokens.word_ids()]}

    data = datasets.Dataset.from_list(sentences(64)).map(encode, remove_columns=["words", "tags", "label"])
    model = transformers.AutoModelForTokenClassification.from_pretrained(MINILM, num_labels=4)
    loader = hugging_face_loader(data, transformers.DataCollatorForTokenClassification(tokenizer))
    return Case(Wrapped(model, hugging_face_loss, 1e-4), loader, 2, CLASSIFIER, ("LabelNoise",))


@case
def forecasting():
    import pandas as pd
    from pytorch_forecasting import TemporalFusionTransformer, TimeSeriesDataSet

    time, series = np.tile(np.arange(48), 4), np.repeat(np.arange(4), 48)
    values = 5 + series + np.sin(time / 3 + series) + 0.1 * np.random.default_rng(0).normal(size=len(time))
    table = pd.DataFrame({"time": time, "series": series.astype(str), "value": values})
    columns = {"static_categoricals": ["series"], "time_varying_unknown_reals": ["value"]}
    data = TimeSeriesDataSet(
        table,
        "time",
        "value",
        ["series"],
        max_encoder_length=12,
        max_prediction_length=4,
        add_relative_time_idx=True,
        **columns,
    )

    def loader(share):
        return TimeSeriesDataSet.from_dataset(data, table[: int(share * len(table))]).to_dataloader(
            batch_size=16
        )

    module = TemporalFusionTransformer.from_dataset(
        data, hidden_size=16, learning_rate=0.01, optimizer="adam"
    )
    other = table.assign(value=values + 0.1 * np.random.default_rng(1).normal(size=len(time)))
    validation = TimeSeriesDataSet.from_dataset(data, other).to_dataloader(train=False, batch_size=64)
    return Case(module, loader, 2, validation=validation, kind=L.Trainer)


@case
def tabular():
    import pandas as pd
    from pytorch_tabular import TabularModel
    from pytorch_tabular.config import DataConfig, OptimizerConfig, TrainerConfig
    from pytorch_tabular.models import CategoryEmbeddingModelConfig
    from sklearn.datasets import load_wine

    table = (
        load_wine(as_frame=True)
        .frame.sample(frac=1, random_state=0)
        .rename(columns=lambda x: x.replace("/", "_"))
    )
    numbers = list(table.columns[:-1])
    table = pd.concat([table, (table.alcohol > 13).astype(str).rename("strong")], axis=1)
    model = TabularModel(
        data_config=DataConfig(["target"], numbers, ["strong"], validation_split=0.17),
        model_config=CategoryEmbeddingModelConfig(
            "classification", layers="32-32", learning_rate=0.01, use_batch_norm=True
        ),
        optimizer_config=OptimizerConfig(),
        trainer_config=TrainerConfig(batch_size=16, accelerator="cpu"),
        verbose=False,
    )
    data = model.prepare_dataloader(table)
    loader = shares(data.train_dataloader().dataset, 16)
    measured = (*CLASSIFIER, "BatchNormMonitor")
    return Case(model.prepare_model(data), loader, 8, measured, WITH_BATCH_NORM, data.val_dataloader())


class MoCo(pl.LightningModule):
    """A momentum encoder and a memory bank, both updated in the step."""

    def __init__(self):
        from lightly.loss import NTXentLoss
        from lightly.models.modules import MoCoProjectionHead
        from lightly.models.utils import deactivate_requires_grad

        super().__init__()
        self.encoder = nn.Sequential(*kit.conv_net(width=16)[:-1], MoCoProjectionHead(64, 64, 16))
        deactivate_requires_grad(momentum := copy.deepcopy(self.encoder))
        self.momentum_encoder, self.criterion = momentum, NTXentLoss(memory_bank_size=(256, 16))

    def training_step(self, batch, batch_idx):
        from lightly.models.utils import update_momentum

        update_momentum(self.encoder, self.momentum_encoder, m=0.99)
        query, key = batch[0]
        return self.criterion(self.encoder(query), self.momentum_encoder(key).detach())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


@case
def lightly_moco():
    from lightly.data import LightlyDataset
    from lightly.transforms.multi_view_transform import MultiViewTransform
    from torchvision.transforms import RandomResizedCrop

    views = MultiViewTransform([RandomResizedCrop(8, (0.6, 1.0))] * 2)

    class Digits(torch.utils.data.Dataset):
        transform = None

        def __len__(self):
            return 512

        def __getitem__(self, index):
            image, label = kit.digits()[0][index]
            return self.transform(image), int(label)

    loader = shares(LightlyDataset.from_torch_dataset(Digits(), views), 32, drop_last=True)
    return Case(MoCo(), loader, 3, ("AlignmentMonitor", "BatchNormMonitor"), ("RecalibrateBatchNorm",))


@case
def segmentation():
    import segmentation_models_pytorch as smp

    images, _ = photos(96, 32)
    model = smp.Unet("tu-resnet18.a1_in1k", encoder_depth=3, decoder_channels=(32, 16, 16), classes=3)
    dice = smp.losses.DiceLoss("multiclass")
    samples = [{"image": x, "mask": (x[0] > -0.5).long() + (x[0] > 0.5)} for x in images]
    module = Wrapped(model, lambda model, batch: dice(model(batch["image"]), batch["mask"]))
    return Case(
        module,
        shares(samples, 8),
        4,
        (*CLASSIFIER, "BatchNormMonitor"),
        ("LabelNoise", "RecalibrateBatchNorm"),
        is_cut_short=True,
    )


def graphs(count):
    """Rings, stars and chains."""
    from torch_geometric.data import Data
    from torch_geometric.utils import degree, to_undirected

    for number in range(count):
        size, shape = 5 + number % 7, number % 3
        ends = torch.arange(1, size + (shape == 0))
        edges = to_undirected(torch.stack([(ends - 1) * (shape != 1), ends % size]))
        x = F.one_hot(degree(edges[0], dtype=torch.long).clamp(max=3), 4) + 0.05 * torch.randn(size, 4)
        yield Data(x, edges, y=torch.tensor([shape]))


@case
def graph_classifier():
    from torch_geometric.loader import DataLoader as GraphLoader
    from torch_geometric.nn import GIN, global_max_pool

    def loss(model, batch):
        nodes = model["gin"](batch.x, batch.edge_index)
        return F.cross_entropy(model["head"](global_max_pool(nodes, batch.batch)), batch.y)

    model = nn.ModuleDict({"gin": GIN(4, 32, 2, norm="batch_norm"), "head": nn.Linear(32, 3)})
    loader = shares(list(graphs(256)), 32, GraphLoader)
    return Case(Wrapped(model, loss, 3e-3), loader, 8, (*CLASSIFIER, "BatchNormMonitor"), WITH_BATCH_NORM)


@case
def node_classifier():
    from torch_geometric.loader import DataLoader as GraphLoader
    from torch_geometric.nn import GCN

    data = list(graphs(128))
    for graph in data:
        graph.y = graph.x.argmax(1)
    module = Wrapped(
        GCN(4, 16, 2, 4), lambda model, batch: F.cross_entropy(model(batch.x, batch.edge_index), batch.y)
    )
    return Case(module, shares(data, 16, GraphLoader), 2)
