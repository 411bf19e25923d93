"""A checkpoint written by each release must open in every later one.

`python -m tests.test_checkpoint_format PATH` writes one. Add it to tests/fixtures/ at a release, and keep the old ones.
"""

import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

from lightning_nnlab import nn as layers
from lightning_nnlab._torch.random_state import derive_seed
from lightning_nnlab.functional import corrupt_labels
from tests import kit
from tests.conformance import promises
from tests.conformance.catalogue import CALLBACKS, build

FIXTURES = sorted((Path(__file__).parent / "fixtures").glob("*.ckpt"))
NOW_SHARED = ("format", "data", "cohorts", "paths", "version")
"""What format 1 kept about the data in each callback. The resume shows that it has reached the one record."""


def network():
    branches = [nn.Sequential(layers.PreBias(8), nn.Linear(8, 8)), nn.Linear(8, 8)]
    return nn.Sequential(
        *kit.conv_net(classes=8),
        layers.Snake(8),
        layers.SkipInit(branches[0]),
        layers.Rational(),
        layers.RescaleBlock(branches[1], 1, 2),
        layers.Swish(8),
        nn.Linear(8, kit.CLASSES),
    )


def as_far_as(state, stored):
    """`state`, less the fields that were added after `stored` was written."""
    return {key: as_far_as(state[key], x) for key, x in stored.items()} if isinstance(stored, dict) else state


@pytest.mark.parametrize("task", ["tokens", "pixels", "tags", "regression"])
def test_the_state_of_each_kind_of_label_gives_the_table_that_it_gave(task):
    state, table = torch.load(FIXTURES[0].with_name("format-2-tasks.pt"), weights_only=True)[task]
    (monitor := build("MemorizationMonitor")[0]).load_state_dict(state)
    promises.assert_same_state(as_far_as(monitor.label_issues()._asdict(), table), table)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.stem)
def test_a_released_checkpoint_opens_whole_and_resumes(path):
    stored = torch.load(path, weights_only=True)["callbacks"]
    callbacks = {name: build(name)[0] for name in stored}
    for name, callback in callbacks.items():
        callback.load_state_dict(stored[name])
        own = {
            key: x for key, x in stored[name].items() if stored[name]["format"] > 1 or key not in NOW_SHARED
        }
        promises.assert_same_state(as_far_as(callback.state_dict(), own), own)
    assert len(callbacks["MemorizationMonitor"].label_issues().index) == 48
    old = callbacks["LabelNoise"].corrupted()
    assert torch.equal(corrupt_labels(kit.blobs().tensors[1], 0.3)[old.index], old.given), (
        "the noise has changed"
    )

    spy = kit.Spy()
    trainer = kit.fit(*callbacks.values(), spy, model=kit.Net(network), ckpt_path=path)
    promises.assert_at_work([x for x in callbacks.values() if x.name != "AlignedInit"], kit.scalars(trainer))
    assert callbacks["ShrinkAndPerturb"].events == [4, 10] and spy.first_rates() == [0.025, 0.05, 0.025]
    assert callbacks["Retrain"].events == [4, 10] if "Retrain" in callbacks else path.stem == "0.1.0"
    assert [kit.scalars(trainer)[f"data/{tag}"] for tag in ("added", "removed")] == [{10: 16}, {10: 0}]
    noisy = corrupt_labels(kit.blobs().tensors[1], 0.3).tolist()
    assert spy.labels == {index: {noisy[index]} for index in range(64)}
    issues, visits = (
        callbacks["MemorizationMonitor"].label_issues(),
        callbacks["MemorizationMonitor"].dynamics().visits,
    )
    assert visits[issues.index < 32].float().mean() > 5 and visits[issues.index >= 48].max() == 2


@pytest.mark.filterwarnings("ignore")
def test_a_stored_record_finds_its_samples_in_another_order():
    *others, monitor = build("ShrinkAndPerturb", "LabelNoise", "MemorizationMonitor")
    rows = torch.arange(47, 3, -1)
    data, options = (
        DataLoader(TensorDataset(*kit.blobs()[rows]), 16),
        {"ckpt_path": FIXTURES[2], "max_epochs": 4},
    )
    logged = kit.fit(*others, monitor, model=kit.Net(network), data=data, **options).callback_metrics
    assert [logged[f"data/{tag}"] for tag in ("added", "removed", "relabelled")] == [0, 4, 0]
    assert (monitor.dynamics().visits[rows[monitor.label_issues().index] < 32] >= 3).all()


def resumed_on(data, *names):
    """The callbacks of 0.2.0's fixture, and the warnings, after one more epoch on `data`."""
    checkpoint = torch.load(FIXTURES[1], weights_only=True)
    checkpoint["callbacks"] = {name: checkpoint["callbacks"][name] for name in names}
    torch.save(checkpoint, "part.ckpt")
    callbacks, spy = build(*names), kit.Spy()
    with kit.our_warnings() as said:
        kit.fit(
            *callbacks,
            spy,
            model=kit.Net(network),
            data=DataLoader(data, 16),
            ckpt_path="part.ckpt",
            max_epochs=4,
        )
    return callbacks, spy, said


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("rows", "events"), [(range(48), [4]), (range(60), [4, 7])])
def test_format_1_with_only_a_size_to_go_by(rows, events):
    (shrink,), _, said = resumed_on(Subset(kit.blobs(), rows), "ShrinkAndPerturb")
    assert shrink.events == events and not said


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("rows", [slice(4, 44), slice(1, 96)])
def test_format_1_on_rows_that_have_moved_drops_the_history(rows):
    (monitor,), _, said = resumed_on(TensorDataset(*kit.blobs()[rows]), "MemorizationMonitor")
    assert (monitor.dynamics().visits == 1).all() and len(said) == 1 and "history is dropped" in said[0]


@pytest.mark.filterwarnings("ignore")
def test_format_1_on_files_keeps_the_noise_also_in_later_resumes():
    """0.2.0 drew from a hash of the path below the root, which two folders can share."""
    days = [TensorDataset(*kit.blobs()[start : start + 48]) for start in (0, 48)]
    for number, day in enumerate(days):
        day.root, day.samples = f"day{number}", [(f"day{number}/{at}.png", at % 4) for at in range(48)]
    ids = torch.tensor([derive_seed(f"{at % 48}.png") for at in range(96)])
    noisy = corrupt_labels(kit.blobs().tensors[1], 0.3, ids=ids).tolist()
    data, path = ConcatDataset([days[0], Subset(days[1], range(20))]), FIXTURES[1]
    for epochs in (4, 5):
        options = {"data": DataLoader(data, 16), "ckpt_path": path, "max_epochs": epochs}
        trainer = kit.fit(*build("LabelNoise"), spy := kit.Spy(), model=kit.Net(network), **options)
        trainer.save_checkpoint(path := "next.ckpt")
        assert spy.labels == {index: {noisy[index]} for index in range(68)}


def test_there_is_a_fixture():
    assert FIXTURES


if __name__ == "__main__":
    kit.fit(*build(*CALLBACKS), model=kit.Net(network), max_epochs=3, logger=False).save_checkpoint(
        sys.argv[1]
    )
