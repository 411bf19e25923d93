from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from PIL import Image
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, default_collate, random_split

from lightning_nnlab import LabelNoise
from lightning_nnlab.functional import corrupt_labels
from tests import kit

TRUE = torch.arange(48) % 4
NOISY = corrupt_labels(TRUE, 0.5)


class Sink(pl.LightningModule):
    """Keeps the batches that its steps are given."""

    def __init__(self):
        super().__init__()
        self.weight, self.batches, self.validated = torch.nn.Parameter(torch.ones(1)), [], []

    def training_step(self, batch):
        self.batches.append(batch)
        return self.weight.sum()

    def validation_step(self, batch):
        self.validated.append(batch)

    def configure_optimizers(self):
        return kit.sgd(self)


def run(data, *noises, epochs=1):
    module = Sink()
    kit.fit(*noises or [LabelNoise(0.5)], model=module, data=data, max_epochs=epochs, logger=False)
    return module


def samples(make=lambda x, y: (x, y), count=48):
    """Samples whose input is their index."""
    return [make(torch.tensor([float(index), 0.5]), index % 4) for index in range(count)]


def labels_seen(batches):
    seen = defaultdict(set)
    for x, y in batches:
        for index, label in zip(x[:, 0].long().tolist(), y.tolist(), strict=True):
            seen[index].add(label)
    return seen


def assert_noisy(batches):
    seen = labels_seen(batches)
    assert len(seen) > 10 and seen == {index: {NOISY[index].item()} for index in seen}


Pair = namedtuple("Pair", "first label")


@dataclass
class Record:
    x: torch.Tensor
    y: torch.Tensor


@pytest.mark.parametrize(
    ("form", "read", "target"),
    [
        (lambda x, y: (x, y), lambda b: b[1], None),
        (lambda x, y: [x, x, y], lambda b: b[2], None),
        (lambda x, y: (x.long(), x.bool(), y), lambda b: b[2], None),
        (lambda x, y: (x, y[:, None].float()), lambda b: b[1][:, 0], None),
        (lambda x, y: (x, y.to(torch.uint8), ["name"] * len(y)), lambda b: b[1], None),
        (lambda x, y: (x.numpy(), y.numpy()), lambda b: b[1], None),
        (lambda x, y: (x, y.tolist()), lambda b: b[1], None),
        (Pair, lambda b: b.label, None),
        (Record, lambda b: b.y, None),
        (lambda x, y: {"id": y + 7, "labels": y}, lambda b: b["labels"], None),
        (lambda x, y: OrderedDict(x=x, meta={"digit": y}), lambda b: b["meta"]["digit"], None),
        (lambda x, y: (x, y * 0, y), lambda b: b[2], 2),
        (lambda x, y: (x, y * 0, y), lambda b: b[2], -1),
        (lambda x, y: {"a": y * 0, "b": [y * 0, y]}, lambda b: b["b"][1], "b.1"),
    ],
)
def test_batch_formats_keep_their_types(form, read, target):
    loader = DataLoader(samples(), 48, collate_fn=lambda x: form(*default_collate(x)))
    (batch,), (clean,) = run(loader, LabelNoise(0.5, target=target)).batches, loader
    assert type(batch) is type(clean) and type(read(batch)) is type(read(clean))
    assert getattr(read(batch), "dtype", None) == getattr(read(clean), "dtype", None)
    assert list(map(int, read(batch))) == NOISY.tolist()


def test_validation_on_the_same_loader_stays_clean_and_so_does_the_dataset():
    whole = [(torch.arange(48.0)[:, None], TRUE.clone())]
    loader = DataLoader(whole, None, sampler=[0], collate_fn=lambda batch: (*batch, torch.arange(48)))
    module = run((loader, loader), LabelNoise(0.5, 4, target=1, sample_id=2), epochs=2)
    assert all(torch.equal(batch[1], NOISY) for batch in module.batches)
    assert all(torch.equal(batch[1], TRUE) for batch in module.validated) and torch.equal(whole[0][1], TRUE)


def test_a_sample_is_the_same_in_any_split_or_concatenation():
    data = samples()
    a, b = random_split(data, [20, 28])
    for view in (
        a,
        ConcatDataset([b, a]),
        Subset(ConcatDataset([a, b]), np.arange(5, 40)),
        ConcatDataset([data, data]),
    ):
        assert_noisy(run(DataLoader(view, 7, shuffle=True), epochs=2).batches)
    later = [(x + 100, y) for x, y in data]
    seen = labels_seen(run(DataLoader(ConcatDataset([data, later]), 7)).batches)
    assert [seen[i] for i in range(48)] == [{y} for y in NOISY.tolist()] != [seen[100 + i] for i in range(48)]


def test_a_file_keeps_its_label_when_others_are_added_and_the_folder_moves(tmp_path):
    from torchvision.datasets import ImageFolder

    def labels(root, numbers):
        for number in numbers:
            (folder := tmp_path / root / "abcd"[number % 4]).mkdir(parents=True, exist_ok=True)
            Image.new("L", (1, 1), number).save(folder / f"{number}.png")
        data = ImageFolder(tmp_path / root, lambda image: torch.tensor([float(image.getpixel((0, 0))[0])]))
        return labels_seen(run(DataLoader(data, 8, shuffle=True)).batches)

    before, after = labels("monday", range(20, 40)), labels("tuesday", range(60))
    assert (
        before == {number: after[number] for number in before} != {number: {number % 4} for number in before}
    )


def by_length(batch):
    batch.sort(key=lambda sample: float(sample[0][0]) % 7)
    return default_collate(batch)


def recoded(batch):
    x, y = by_length(batch)
    return x, y.float()


@pytest.mark.parametrize(
    "collate",
    [by_length, recoded, lambda x: default_collate(x[::2]), lambda x: default_collate(x + x)],
    ids=["sorts", "sorts_and_casts", "drops", "repeats"],
)
def test_a_collate_function_that_rearranges_samples(collate):
    assert_noisy(run(DataLoader(samples(), 12, shuffle=True, collate_fn=collate), epochs=3).batches)


@pytest.mark.parametrize("spell", [str, float])
def test_labels_that_only_collate_turns_into_integers(spell):
    def loader(collate):
        data = samples(lambda x, y: (x, spell(y)))
        return DataLoader(data, 12, True, collate_fn=lambda batch: collate([(x, int(y)) for x, y in batch]))

    torch.manual_seed(0)
    assert_noisy(run(loader(default_collate), epochs=3).batches)
    assert_noisy(run(loader(by_length), epochs=3).batches)


def test_unreadable_samples_dropped_in_collate():
    data = [None if index % 5 == 0 else sample for index, sample in enumerate(samples())]
    loader = DataLoader(data, 12, True, collate_fn=lambda x: default_collate([s for s in x if s is not None]))
    assert_noisy(run(loader, epochs=2).batches)


def test_a_loader_class_with_its_own_iter():
    class Doubling(DataLoader):
        def __iter__(self):
            for x, y in super().__iter__():
                yield x.double(), y

    module = Sink()
    check = kit.hook("on_train_start", lambda trainer, _: seen.append(trainer.train_dataloader))
    seen, loader = [], Doubling(samples(), 8, shuffle=True)
    kit.fit(LabelNoise(0.5), check, model=module, data=loader)
    assert_noisy(module.batches)
    assert isinstance(seen[0], Doubling) and seen[0].dataset is loader.dataset and seen[0].batch_size == 8


def test_a_combined_loader_is_not_corrupted_twice_or_left_changed():
    loaders = {"a": DataLoader(samples(), 8, True), "b": DataLoader(samples(lambda x, y: x, 8), 4)}
    combined = CombinedLoader(loaders, "max_size_cycle")
    for target in (None, "a.1"):
        assert_noisy(batch["a"] for batch in run(combined, LabelNoise(0.5, target=target), epochs=3).batches)
    assert combined.iterables == loaders and type(combined.iterables["a"]) is DataLoader


def test_a_loader_that_a_datamodule_had_loaded_during_setup():
    class Early(pl.LightningDataModule):
        def setup(self, stage):
            assert self.trainer.estimated_stepping_batches == 6

        def train_dataloader(self):
            return DataLoader(samples(), 8)

    assert_noisy(run(Early()).batches)


def test_the_record_of_corrupted_samples_and_the_logged_rate():
    noise, order = LabelNoise(0.5), torch.arange(47, 7, -1)
    trainer = kit.fit(
        noise, model=Sink(), data=DataLoader(Subset(samples(), order.tolist()), 7, True), max_epochs=3
    )
    found, changed = noise.corrupted(), (NOISY != TRUE)[order].nonzero()[:, 0]
    assert torch.equal(found.index, changed)
    assert torch.equal(found.true, TRUE[order][changed]) and torch.equal(found.given, NOISY[order][changed])
    assert kit.scalars(trainer)["label_noise/rate"] == pytest.approx(
        dict.fromkeys([5, 11, 17], len(changed) / 40)
    )


def test_token_labels_with_ignored_positions():
    noise = LabelNoise(1.0, kind="pair")
    data = samples(lambda x, y: {"input_ids": x.long(), "labels": torch.tensor([y, -100, 0])})
    (batch,) = run(DataLoader(data, 48), noise).batches
    assert batch["labels"].tolist() == [[(y + 1) % 4, -100, 1] for y in TRUE.tolist()]
    assert noise.corrupted().position.tolist() == [0, 2] * 48


def corrupted(labels, rate, **arguments):
    """The labels that training sees, and the callback."""
    data, noise = (
        [(torch.tensor([float(at), 0.5]), y) for at, y in enumerate(labels)],
        LabelNoise(rate, **arguments),
    )
    batches = run(DataLoader(data, 50), noise, epochs=2).batches
    first, second = torch.cat([y for _, y in batches]).chunk(2)
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    assert first.dtype == labels.dtype
    return first, noise


def test_a_masks_pixels_of_one_class_are_redrawn_together():
    masks = torch.randint(3, (400, 4, 4), generator=torch.Generator().manual_seed(0))
    masks[:, 0, 0] = 255
    given, noise = corrupted(masks, 0.2, num_classes=5, ignore_index=255)
    record, expected = noise.corrupted(), masks.clone()
    for index, true, new in zip(record.index, record.true, record.given, strict=True):
        expected[index][masks[index] == true] = new
    assert torch.equal(given, expected) and len(record.index) == pytest.approx(0.2 * 1200, abs=45)
    assert torch.equal(corrupted(masks.flip(2), 0.2, num_classes=5, ignore_index=255)[0], given.flip(2))
    each_alone = corrupted(masks, 0.2, num_classes=5, ignore_index=255, regions=False)[0]
    assert torch.equal(each_alone, corrupt_labels(masks, 0.2, 5, ignore_index=255))
    with pytest.raises(ValueError, match="below num_classes=5, got 255"):
        corrupted(masks, 0.2, num_classes=5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool])
def test_a_set_of_tags_loses_or_gains_one(dtype):
    tags = (torch.rand(600, 20, generator=torch.Generator().manual_seed(0)) < 0.2).to(dtype)
    given, noise = corrupted(tags, 0.3)
    record = noise.corrupted()
    assert torch.equal((given != tags).nonzero(), torch.stack([record.index, record.position], 1))
    assert len(record.index.unique()) == len(record.index) == pytest.approx(180, abs=35)
    assert record.given.float().mean() == pytest.approx(0.5, abs=0.12) and len(record.position.unique()) == 20


def test_a_real_number_gets_a_value_from_elsewhere_in_its_range():
    values = torch.randn(600, 2, generator=torch.Generator().manual_seed(0)).exp() * torch.tensor([1, 1000])
    values[:50, 0] = torch.nan
    given, noise = corrupted(values, 0.3)
    record = noise.corrupted()
    assert len(record.index) == int(((given - values).abs() > 0).sum()) == pytest.approx(345, abs=50)
    assert given[:50, 0].isnan().all() and torch.equal(
        record.true.float(), values[record.index, record.position]
    )
    assert torch.equal(record.given.float(), given[record.index, record.position])
    true, new = ((values[:, record.position] < x).float().mean(0) for x in (record.true, record.given))
    assert (true - new).abs().min() > 0.2 and given[:, 1].min() >= values[:, 1].min()


def test_the_number_of_classes():
    class Named(list):
        classes = tuple("abcdefg")

    def count(data, head=None):
        module, noise = Sink(), LabelNoise(0.5)
        module.head = head and torch.nn.Linear(1, head)
        kit.fit(noise, model=module, data=DataLoader(data, 8), max_epochs=1, logger=False)
        return noise.num_classes

    by_class = sorted(samples(count=4000), key=lambda sample: sample[1])
    assert [count(by_class), count(Named(samples())), count(by_class, 5), count(samples(), 1000)] == [
        4,
        7,
        5,
        4,
    ]


def test_a_class_that_arrives_later_does_not_change_earlier_labels():
    noise, module = LabelNoise(0.5), Sink()
    kit.fit(noise, model=module, data=DataLoader(samples(), 8), max_epochs=1)
    with pytest.raises(ValueError, match="below num_classes=4, got 4"):
        kit.fit(noise, model=module, data=DataLoader([*samples(), (torch.zeros(2), 4)], 8), max_epochs=1)


class Streamed(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return (self.data[index] for index in torch.randperm(len(self.data)))


def test_a_stream_with_ids():
    data = Streamed(samples(lambda x, y: {"x": x, "y": y, "index": int(x[0])}))
    assert_noisy((b["x"], b["y"]) for b in run(DataLoader(data, 8), LabelNoise(0.5, 4), epochs=2).batches)


def mixup(batch):
    x, y = default_collate(batch)
    return x, 0.7 * F.one_hot(y, 4) + 0.3 * F.one_hot(y.roll(1), 4), torch.arange(len(y))


def by_label(batch):
    x, y = default_collate(sorted(batch, key=lambda sample: sample[1]))
    return x + 0.25, y


@pytest.mark.parametrize(
    ("loader", "arguments", "message"),
    [
        (DataLoader(samples(), 8, collate_fn=mixup), {}, "soft labels"),
        (DataLoader(samples(), 8, collate_fn=mixup), {"num_classes": 4}, "soft labels"),
        (DataLoader(samples(lambda x, y: (x, F.one_hot(torch.tensor(y), 4))), 8), {}, "one-hot"),
        (DataLoader(samples(lambda x, y: (x, y / 3)), 8), {"num_classes": 4}, "real numbers"),
        (DataLoader(samples(lambda x, y: (x, y / 3)), 8), {"kind": "pair"}, "kind= is for class labels"),
        (DataLoader(Streamed(samples(lambda x, y: {"y": y / 3, "id": 1})), 8), {}, "in an indexed dataset"),
        (DataLoader(samples(lambda x, y: (x, y, y)), 8), {}, "target=1 or target=2"),
        (DataLoader(samples(lambda x, y: x), 8), {}, "found no labels"),
        (DataLoader(samples(), 8), {"target": "label"}, r"target='label' is not in the batch.*1: \(8,\)"),
        (DataLoader(samples(), 8), {"sample_id": 0}, "sample_id=0 is not a field of ids"),
        (DataLoader(samples(), 8, collate_fn=by_label), {}, "collate_fn reorders them"),
        (DataLoader(Streamed(samples()), 8), {"num_classes": 4}, "no ids.*sample_id="),
        (DataLoader(Streamed(samples(lambda x, y: {"y": y, "id": 1})), 8), {}, "Pass num_classes"),
    ],
)
def test_what_it_cannot_do_is_refused_before_any_step(loader, arguments, message):
    module = Sink()
    with pytest.raises(ValueError, match=message):
        kit.fit(LabelNoise(0.5, **arguments), model=module, data=loader, logger=False)
    assert not module.batches


def test_it_notices_if_lightning_stops_passing_loaders_through_it():
    bypass = kit.hook(
        "on_fit_start", lambda trainer, _: setattr(trainer.strategy, "process_dataloader", lambda x: x)
    )
    with pytest.raises(RuntimeError, match="still clean"):
        run(DataLoader(samples(), 8), LabelNoise(0.5), bypass)
