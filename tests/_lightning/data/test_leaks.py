"""Validation samples that were trained on are counted, and `stable_split` has none."""

import random
import shutil

import pytest
import torch
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

from lightning_nnlab import Retrain, stable_split
from lightning_nnlab._lightning.data.identity import reading
from tests import kit
from tests._lightning.data import tables
from tests._lightning.data.tables import KINDS, Night, X, rows

pytestmark = pytest.mark.filterwarnings("ignore")


def numbers(dataset):
    return {int((X[:, :-1] - dataset[at][0][:-1]).norm(dim=1).argmin()) for at in range(len(dataset))}


@pytest.mark.parametrize("kind", KINDS)
def test_a_split_drawn_again_is_counted(kind):
    trained = set()
    for size in (100, 130):
        train, held = torch.utils.data.random_split(KINDS[kind](rows(range(size))), [size - 30, 30])
        night = Night(train, validation=held, sample_id=2 if kind == "ids" else None)
        leaked, trained = len(trained & numbers(held)), trained | numbers(train)
        assert [f"{leaked} of the 30 validation samples" in text for text in night.said] == [True] * bool(
            leaked
        )
    assert leaked


@pytest.mark.parametrize("kind", ["tensors", "folder"])
@pytest.mark.parametrize("is_large", [False, True])
def test_a_separate_validation_set(kind, is_large, monkeypatch):
    """Its files have the names of training files, and its rows have their positions."""
    if is_large:
        monkeypatch.setattr(reading, "MOST_READS", 0)
        monkeypatch.setattr(reading, "_MOST_BYTES", 0)
    make = (lambda table, _: KINDS["tensors"](table)) if kind == "tensors" else tables.folder
    train, held = rows(range(60)), [x._replace(name=f"{x.number - 60}.png") for x in rows(range(60, 120))]
    assert not Night(make(train, "a"), validation=make(held, "b")).said
    (said,) = Night(make(train, "a"), validation=Subset(make(train, "copy"), range(50, 57))).said
    assert "7 of the 7" in said


def test_rows_that_repeat_by_chance_are_no_leak():
    x = torch.randint(2, (400, 8), generator=torch.Generator().manual_seed(0)).float()
    y = torch.tensor(tables.Y[:400])
    assert not Night(TensorDataset(x[:300], y[:300]), validation=TensorDataset(x[300:], y[300:])).said


def test_ids_that_count_from_zero_in_both_sets_are_no_leak():
    train, held = KINDS["numbered"](rows(range(60))), KINDS["numbered"](rows(range(60, 90)))
    assert not Night(train, validation=held, sample_id=2).said


@pytest.mark.parametrize(
    ("sampler", "leaked"),
    [
        (SubsetRandomSampler(range(40)), 0),
        (list(range(45)), 5),
        (WeightedRandomSampler([1.0] * 40 + [0.0] * 20, 40), 0),
    ],
)
def test_one_dataset_that_samplers_split(sampler, leaked):
    data, model = KINDS["tensors"](rows(range(60))), kit.Net(tables.frozen)
    loaders = DataLoader(data, 20, sampler=sampler), DataLoader(data, 20, sampler=range(40, 60))
    with kit.our_warnings() as said:
        kit.fit(Retrain(), model=model, data=loaders, max_epochs=2)
    assert [f"{leaked} of the 20" in text for text in said] == [True] * bool(leaked)


def test_the_warning_comes_before_the_first_step():
    data, steps = DataLoader(KINDS["tensors"](rows(range(60))), 20), []
    step = kit.hook("on_before_backward", lambda *_: steps.append(len(retrain._warned)))
    options = {"model": kit.Net(tables.frozen), "reload_dataloaders_every_n_epochs": 0}
    kit.fit(retrain := Retrain(), step, data=(data, data), max_epochs=1, **options)
    assert steps == [1, 1, 1]


@pytest.mark.parametrize("kind", [x for x in KINDS if x != "hidden and augmented"])
def test_the_sides_of_a_stable_split_never_change(kind):
    before = rows(range(400))
    after = [x._replace(label=(x.label + 1) % 3, name=f"new{x.name}") for x in rows(range(100, 600))]
    random.Random(0).shuffle(after)
    options = {"sample_id": 2} if kind == "ids" else {}
    sides = [
        list(map(numbers, stable_split(KINDS[kind](x), [0.6, 0.3, 0.1], **options))) for x in (before, after)
    ]
    assert [side - set(range(100)) for side in sides[0]] == [side - set(range(400, 600)) for side in sides[1]]
    assert [len(side) for side in sides[1]] == pytest.approx([300, 150, 50], abs=35)
    assert sum(map(len, sides[1])) == 500


def test_a_copied_file_is_on_the_side_of_its_original():
    data = tables.folder(rows(range(60)))
    for path, _ in data.samples:
        shutil.copy(path, path.replace(".png", " copy.png"))
    train, held = stable_split(type(data)("photos", loader=data.loader), [0.5, 0.5])
    assert numbers(held) and not numbers(train) & numbers(held)


def test_groups_stay_together_and_the_seed_selects_the_split():
    data, ids = KINDS["tensors"](rows(range(300))), [f"patient {at // 10}" for at in range(300)]
    splits = [stable_split(data, [0.5, 0.5], ids=ids, seed=seed) for seed in (0, 1)]
    assert splits[0][0].indices != splits[1][0].indices
    assert not {ids[at] for at in splits[0][0].indices} & {ids[at] for at in splits[0][1].indices}


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (KINDS["hidden and augmented"](rows(range(30))), {}, "differ from one reading to the next"),
        (tables.hidden(rows(range(30)), size=1_000_001), {}, "the limit is 1,000,000"),
        (KINDS["tensors"](rows(range(30))), {"sample_id": "key"}, "not a field"),
        (KINDS["tensors"](rows(range(30))), {"ids": [1]}, "have 30 entries"),
        (KINDS["tensors"](rows(range(30))), {"fractions": [0.5, 0.4]}, "add up to 1"),
        (KINDS["tensors"](rows(range(30))), {"fractions": [20, 10]}, "each of fractions"),
    ],
)
def test_what_cannot_be_split_is_refused(data, options, message):
    with pytest.raises(ValueError, match=message):
        stable_split(data, **{"fractions": [0.5, 0.5]} | options)
