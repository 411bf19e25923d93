"""Samples are followed through edits of a DataFrame and of a Hugging Face dataset."""

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import Dataset

from lightning_nnlab import stable_split
from lightning_nnlab._lightning.data.identity import reading
from tests._lightning.data import tables
from tests._lightning.data.tables import CLASSES, Night, X, Y

pytestmark = pytest.mark.filterwarnings("ignore")
FEATURES = list("abcdefgh")


class Frame(Dataset):
    def __init__(self, frame, augments):
        self.frame, self.augments, self.classes = frame, augments, CLASSES

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, index):
        row = self.frame.iloc[index]
        x = torch.tensor(row[FEATURES].to_numpy(np.float32))
        return tables.jittered(x, np.random.rand()) if self.augments else x, CLASSES.index(row["label"])


def frame(count):
    labels = [CLASSES[label] for label in Y[:count]]
    return pd.DataFrame(X[:count].numpy(), columns=FEATURES).assign(label=labels, row=range(count))


@pytest.mark.parametrize(("augments", "reads"), [(False, 1000), (False, 0), (True, 1000)])
def test_a_data_frame_that_is_cleaned_sorted_and_extended(augments, reads, monkeypatch):
    monkeypatch.setattr(reading, "MOST_READS", reads)
    Night(Frame(frame(100), augments))
    later = frame(120).drop(index=[3, 50]).sort_values("a").assign(row=range(118))
    later.loc[7, "label"] = CLASSES[(Y[7] + 1) % 3]
    night = Night(Frame(later, augments))
    assert night.change == [20, 2, 1] and not night.said
    assert night.visits() == {n: 1 + (n < 100 and n != 7) for n in later.index}
    issues = night.monitor.label_issues()
    assert later.loc[issues.source_row.tolist(), "label"].tolist() == issues.given_name


class Pairs(Dataset):
    def __init__(self, table):
        self.table = table

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        return torch.tensor(self.table[index]["x"]), self.table[index]["label"]


def arrow(count):
    table = datasets.Dataset.from_dict({"x": X[:count].tolist(), "label": Y[:count]})
    return table.cast_column("label", datasets.ClassLabel(names=CLASSES))


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_hugging_face_dataset_that_is_filtered_shuffled_and_split(is_wrapped, monkeypatch):
    def night(table, **options):
        if not is_wrapped:
            monkeypatch.setattr(
                tables.kit.Net, "unpack", lambda _, batch: (batch["x"], batch["label"]), False
            )
        serve = Pairs if is_wrapped else lambda x: x.with_format("torch")
        options = {key: serve(x) for key, x in options.items()}
        return Night(serve(table), target=None, **options)

    night(arrow(100))
    parts = arrow(130).filter(lambda _, row: row >= 5, with_indices=True).train_test_split(25, seed=0)
    later = night(parts["train"], validation=parts["test"])
    issues = later.monitor.label_issues()
    assert later.monitor.dynamics().visits.tolist() == [1 + (row < 100) for row in issues.source_row.tolist()]
    assert issues.given.tolist() == [Y[row] for row in issues.source_row]
    assert issues.given_name == [CLASSES[label] for label in issues.given]
    old = int((issues.source_row < 100).sum())
    assert later.change == [100 - old, 100 - old, 0]
    assert [f"{95 - old} of the 25 validation" in text for text in later.said] == [True]


@pytest.mark.parametrize("kind", ["frame", "arrow"])
def test_stable_split(kind):
    sides = []
    for numbers in (list(range(200)), list(range(299, 49, -1))):
        data = Frame(frame(300).loc[numbers], True) if kind == "frame" else arrow(300).select(numbers)
        sides.append({numbers[at] for at in stable_split(data, [0.7, 0.3])[1].indices} & set(range(50, 200)))
    assert sides[0] == sides[1] and 25 < len(sides[0]) < 65
