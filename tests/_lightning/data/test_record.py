"""Every sample keeps its history through edits of the data, or loses it openly."""

import io
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, SubsetRandomSampler, TensorDataset
from torchvision.datasets import ImageFolder

from lightning_nnlab import LabelNoise, MemorizationMonitor, Retrain, ShrinkAndPerturb, WarmStartMonitor
from lightning_nnlab._lightning.data.identity import reading
from tests import kit
from tests._lightning.data import tables
from tests._lightning.data.tables import KINDS, Night, X, columns, rows

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def large(monkeypatch):
    """No dataset is small enough to read."""
    monkeypatch.setattr(reading, "MOST_READS", 0)
    monkeypatch.setattr(reading, "_MOST_BYTES", 0)


def edited(table, draw, unused):
    table = list(table)
    for edit in draw.sample(["add", "delete", "reorder", "relabel", "rename", "none"], draw.randint(1, 3)):
        chosen = draw.sample(range(len(table)), draw.randint(1, 12))
        if edit == "add":
            at = draw.choice([len(table), chosen[0]])
            table[at:at] = rows(unused.pop() for _ in chosen)
        elif edit == "delete":
            table = [row for at, row in enumerate(table) if at not in chosen]
        elif edit == "reorder":
            table.sort(key=draw.choice([lambda row: row.label, lambda _: draw.random()]))
        elif edit == "relabel":
            table = [x._replace(label=(x.label + 1) % 3) if at in chosen else x for at, x in enumerate(table)]
        elif edit == "rename":  # so that names pass from one sample to another
            table = [row._replace(name=table[at - 1].name) for at, row in enumerate(table)]
    return table


def random_nights(kind, seed):
    """Yields each night, what it should have counted, and each sample's visits if none were ever dropped."""
    draw, unused = random.Random(seed), list(range(90, 400))
    table, before, history, share = rows(range(90)), {}, {}, None
    for _ in range(5):
        data = KINDS[kind](table)
        if draw.random() < 0.3:
            share = draw.random()  # the split is drawn again
        if share is not None:
            data = Subset(data, random.Random(share).sample(range(len(data)), int(0.85 * len(data))))
        night = Night(data, sample_id=2 if kind == "ids" else None)
        samples = [data[at] for at in range(len(data))]
        now = {int((X[:, :-1] - x[0][:-1]).norm(dim=1).argmin()): int(x[1]) for x in samples}
        history = {n: history[n] + 1 if before.get(n) == label else 1 for n, label in now.items()}
        relabelled = sum(before.get(number, label) != label for number, label in now.items())
        yield (
            night,
            [len(now.keys() - before), len(before.keys() - now), relabelled] if before else [0] * 3,
            history,
        )
        before, table = now, edited(table, draw, unused)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", KINDS)
def test_random_edits_between_resumes_leave_every_history_right(kind, seed):
    events = 0
    for night, change, history in random_nights(kind, f"{kind} {seed}"):
        events += any(change)
        assert night.visits() == history and not night.said
        assert night.change == change and len(night.shrink.events) == events


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["tensors", "hidden", "arrays with their own generator", "folder"])
def test_in_data_too_large_to_read_a_history_is_right_or_openly_dropped(kind, seed, large):
    before = {}
    for night, _, history in random_nights(kind, f"{kind} {seed}"):
        visits = night.visits()
        dropped = [n for n in visits if history[n] > 1 and visits[n] == 1]
        assert all(visits[n] in (1, before.get(n, 0) + 1) for n in visits) and visits.keys() == history.keys()
        assert len(dropped) <= night.change[1] and len(night.said) <= 1
        assert kind == "folder" or bool(night.said) >= bool(dropped)
        before = visits


@pytest.mark.parametrize("kind", ["tensors", "hidden", "arrays with their own generator", "folder"])
def test_large_data_that_only_grows_keeps_its_history(kind, large):
    Night(KINDS[kind](rows(range(100))))
    night = Night(KINDS[kind](rows(range(130))))
    assert night.visits() == {n: 1 + (n < 100) for n in range(130)}
    assert night.change == [30, 0, 0] and not night.said


def test_large_data_whose_rows_moved_says_so_once(large):
    table = sorted(rows(range(300)), key=lambda row: row.label)
    Night(tables.hidden(table))
    night = Night(tables.hidden(table[1:] + table[-1:]), Retrain(), WarmStartMonitor())
    assert set(night.visits().values()) == {1}
    assert sum("300 samples could not be found again" in text for text in night.said) == 1


def test_data_that_outgrows_the_budget_keeps_its_history(monkeypatch):
    monkeypatch.setattr(reading, "MOST_READS", 110)
    nights = [Night(tables.hidden(rows(range(size)))) for size in (100, 120, 140)]
    assert nights[-1].visits() == {n: 1 + (n < 100) + (n < 120) for n in range(140)}
    assert [x.change for x in nights[1:]] == [[20, 0, 0]] * 2


def test_inputs_scaled_again_are_the_same_samples():
    x, y = columns(rows(range(200)))
    Night(TensorDataset(x[:150] / x[:150].std(), y[:150]))
    night = Night(TensorDataset(x / x.std(), y))
    assert night.change == [50, 0, 0] and night.monitor.dynamics().visits.sum() == 350 and not night.said


def test_other_inputs_under_the_same_periodic_labels_are_other_samples():
    labels = torch.arange(120) % 3
    Night(TensorDataset(X[:120], labels))
    assert Night(TensorDataset(X[120:240], labels)).change == [120, 120, 0]


def test_copies_of_one_input_are_told_apart_by_their_labels():
    table = rows(range(40))
    twins = [row._replace(label=(row.label + 1) % 3) for row in table[:5]]
    Night(KINDS["tensors"](table + twins))
    night = Night(KINDS["tensors"](twins + table[2:]))
    assert night.change == [0, 2, 0] and (night.monitor.dynamics().visits == 2).all()


def test_a_folder_that_is_moved_or_spelled_otherwise_is_the_same(large):
    data = tables.folder(rows(range(60)))
    Night(data)
    shutil.move("photos", "élsewhere")
    night = Night(ImageFolder(f"{Path.cwd()}/./élsewhere/", loader=data.loader))
    assert set(night.visits().values()) == {2} and not night.shrink.events and not night.said


@pytest.mark.parametrize("is_large", [False, True])
def test_the_same_names_in_two_roots_as_a_window_moves_over_them(is_large, request):
    is_large and request.getfixturevalue("large")
    days = [[x._replace(name=f"{x.number % 40}.png") for x in rows(range(n, n + 40))] for n in (0, 40, 80)]
    days = [tables.folder(day, f"day{at}") for at, day in enumerate(days)]
    Night(ConcatDataset(days[:2]))
    night = Night(ConcatDataset(days[1:]))
    assert night.visits() == {n: 1 + (n < 80) for n in range(40, 120)} and night.change == [40, 40, 0]


def test_several_samples_in_one_file():
    class Clips(TensorDataset):
        def __init__(self, table):
            super().__init__(*columns(table))
            self.samples = [(f"{row.number // 10}.wav", row.label, row.number % 10) for row in table]

    for number in range(6):
        Path(f"{number}.wav").write_text(str(number))
    Night(Clips(rows(range(60))))
    night = Night(Clips(rows(range(3, 60))))
    assert night.visits() == dict.fromkeys(range(3, 60), 2) and night.change == [0, 3, 0]


def test_windows_over_a_series_that_moves_on():
    class Windows(torch.utils.data.Dataset):
        def __init__(self, series):
            self.series = series

        def __len__(self):
            return len(self.series) - 8

        def __getitem__(self, at):
            return self.series[at : at + 8], int(self.series[at + 8] * 2.9)

    Night(Windows(X.flatten()[:200]))
    night = Night(Windows(X.flatten()[30:250]))
    assert night.change == [50, 30, 0] and night.monitor.dynamics().visits.bincount().tolist() == [0, 50, 162]


def test_ids_that_are_not_unique_are_named():
    data = TensorDataset(*columns(rows(range(60))), torch.arange(60) // 2 + 100)
    model = kit.Net(tables.frozen)
    with pytest.raises(ValueError, match="sample_id=2 is not unique: rows 0 and 1"):
        kit.fit(Retrain(sample_id=2), model=model, data=DataLoader(data, 16))
    with kit.our_warnings() as said:
        kit.fit(MemorizationMonitor(sample_id=2, target=1), model=model, data=DataLoader(data, 16))
    assert len(said) == 1 and "not unique" in said[0] and "failed" not in said[0]


def test_label_noise_and_its_record_follow_the_samples():
    found = []
    for table in (rows(range(100)), rows(range(119, 9, -1))):
        Night(KINDS["tensors"](table), noise := LabelNoise(0.3, 3))
        wrong = noise.corrupted()
        found.append({table[at].number: int(x) for at, x in zip(wrong.index, wrong.given, strict=True)})
        assert wrong.true.tolist() == [table[at].label for at in wrong.index]
    kept = [{n: label for n, label in night.items() if 10 <= n < 100} for night in found]
    assert kept[0] == kept[1] and len(kept[0]) > 15


def in_one_fit(loads, *callbacks, **options):
    shrink = ShrinkAndPerturb(1, 0)
    data = kit.Growing(build=lambda _: loads(data.trainer.current_epoch))
    options = {"max_epochs": 5, "limit_val_batches": 0, "model": kit.Net(tables.frozen)} | options
    return kit.fit(shrink, *callbacks, data=data, **options), shrink.events


def test_changes_within_a_fit_are_logged_and_another_order_is_none(capsys):
    table = rows(range(64))
    loads = [table, table[::-1], table[8:] + rows(range(64, 72))]
    loads += [[x._replace(label=(x.label + (at < 3)) % 3) for at, x in enumerate(loads[2])]] * 2
    trainer, events = in_one_fit(lambda epoch: DataLoader(KINDS["tensors"](loads[epoch]), 32))
    logged = {tag: values for tag, values in kit.scalars(trainer).items() if tag.startswith("data/")}
    assert events == [4, 6] and "8 added, 8 removed, 0 relabelled" in capsys.readouterr().out
    assert logged == {
        "data/added": {4: 8, 6: 0},
        "data/removed": {4: 8, 6: 0},
        "data/relabelled": {4: 0, 6: 3},
    }


def test_one_label_corrected_in_place_arrives_with_the_next_load():
    data = Subset(tables.Arrays(rows(range(64))), range(64))

    def load(epoch):
        data.dataset.labels[17] = (tables.Y[17] + (epoch >= 3)) % 3
        return DataLoader(data, 32)

    assert in_one_fit(load)[1] == [6]


def test_drawing_a_part_of_the_data_anew_in_each_epoch_restarts_only_once():
    data = KINDS["tensors"](rows(range(200)))
    part = lambda epoch: SubsetRandomSampler(random.Random(epoch).sample(range(200), 96))  # noqa: E731
    assert in_one_fit(lambda epoch: DataLoader(data, 48, sampler=part(epoch)), max_epochs=9)[1] == [2]


def test_growth_that_was_never_reloaded_is_named_and_is_no_arrival():
    data, shrink = KINDS["list"](rows(range(32))), ShrinkAndPerturb()
    grow = kit.hook("on_train_epoch_end", lambda *_: data.extend(KINDS["list"](rows([len(data)]))))
    with kit.our_warnings() as said:
        options = {"model": kit.Net(tables.frozen), "reload_dataloaders_every_n_epochs": 0}
        kit.fit(shrink, LabelNoise(0.2, 3), grow, data=DataLoader(data, 16, shuffle=True), **options)
    assert not shrink.events and len(said) == 1 and "from 32 to 33" in said[0]


def test_a_large_dataset_is_read_only_at_a_few_rows_and_once():
    reads = io.StringIO()  # nothing that is put back after a read

    def item(row):
        reads.write("x")
        return X[row.number], row.label

    def load(_):
        data = tables.hidden(rows(range(1999)), item, size=2_000_000)
        return DataLoader(data, 4, sampler=torch.utils.data.RandomSampler(data, True, 4))

    marks, seen = [], []
    note = kit.hook(
        "on_train_epoch_end", lambda *_: (marks.append(reads.tell()), seen.append(retrain.run.data.loaded))
    )
    trainer, _ = in_one_fit(load, retrain := Retrain(), note)
    assert marks[0] < 200 and max(np.diff(marks)) < 60 and len(set(map(id, seen))) == 1
    trainer.save_checkpoint("large.ckpt")
    assert Path("large.ckpt").stat().st_size < 9.1 * 2_000_000


def test_the_record_is_in_a_checkpoint_once_and_within_its_stated_size():
    sizes = []
    for count in (1000, 2000):
        callbacks = ShrinkAndPerturb(), Retrain(), WarmStartMonitor()
        data = DataLoader(KINDS["tensors"](rows(range(count))), 500)
        kit.fit(*callbacks, model=kit.Net(tables.frozen), data=data, max_epochs=1).save_checkpoint("a.ckpt")
        sizes.append(Path("a.ckpt").stat().st_size)
    assert 20 < (sizes[1] - sizes[0]) / 1000 < 22


def test_state_that_is_loaded_without_its_record_is_dropped_on_other_data():
    state = Night(KINDS["tensors"](rows(range(60)))).monitor.state_dict()
    (monitor := MemorizationMonitor()).load_state_dict(state)
    data = DataLoader(KINDS["tensors"](rows(range(1, 60))), 64)
    with kit.our_warnings() as said:
        kit.fit(monitor, model=kit.Net(tables.frozen), data=data, max_epochs=1)
    assert (monitor.dynamics().visits == 1).all() and len(said) == 1 and "dropped" in said[0]


@pytest.mark.parametrize(
    ("classes", "text", "relabelled"),
    [
        (["ant", "bee", "cow"], None, 0),
        (["ant", "zebra", "cat"], "renamed 'bee' to 'zebra'). Label 1 was 'bee' and is now 'cat'", 0),
        (["ant", "bee", "cat", "ape"], "added 'ape'). Label 1 was 'bee' and is now 'ape'", 0),
        (["ant", "cat", "cat"], "removed 'bee'). Label 1 was 'bee' and is now 'cat'", tables.Y[:60].count(1)),
    ],
)
def test_classes_that_shift_the_labels_are_named_before_the_first_step(classes, text, relabelled):
    table, said = rows(range(60)), []
    Night(tables.folder(table))
    table += [row._replace(label=3) for row in rows(range(60, 63))] * (len(classes) > 3)
    monitor = kit.hook("on_before_backward", lambda trainer, *_: said.extend(trainer.callbacks[0]._warned))
    night = Night(tables.folder(table, classes=classes), monitor)
    assert night.change == [len(table) - 60, 0, relabelled]
    assert [text in x for x in night.said] == [True] * len(said) == [True] * bool(text)
    assert set(night.visits().values()) == {1 if text else 2}


def test_folders_that_number_their_classes_differently_are_named():
    lacking = tables.folder([row for row in rows(range(60, 90)) if row.label], "validation")
    (said,) = Night(tables.folder(rows(range(60))), validation=lacking).said
    assert "class 'bee' has label 1 in one dataset and 0 in another" in said
