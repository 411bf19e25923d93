"""Finding and replacing the labels in batches of each usual form."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch

from lightning_nnlab._lightning.data import batch_fields

X, Y, INDEX = torch.zeros(3, 2), torch.tensor([1, 0, 1]), torch.tensor([7, 8, 9])


class Named(NamedTuple):
    image: Any
    label: Any


@dataclass(frozen=True)
class Frozen:
    image: Any
    target: Any


@pytest.mark.parametrize(
    ("batch", "target", "path"),
    [
        ((X, Y), None, (1,)),
        ([X, INDEX, Y], None, (2,)),
        ({"input_ids": torch.ones(3, 5).long(), "labels": Y}, None, ("labels",)),
        ({"image": X, "meta": {"kind": Y.numpy(), "other": Y}}, "meta.kind", ("meta", "kind")),
        (Named(X, Y.tolist()), None, ("label",)),
        (Frozen(X, Y.int()), None, ("target",)),
        ((X, Y.flip(0), Y), -1, (2,)),
    ],
)
def test_the_labels_are_found_and_replaced_in_a_copy(batch, target, path):
    assert batch_fields.find_labels(batch, target, [INDEX.numpy()]) == path
    edited = batch_fields.write(batch, path, np.array([0, 0, 0]))
    assert [batch_fields.labels_at(x, path).flatten().tolist() for x in (batch, edited)] == [
        [1, 0, 1],
        [0, 0, 0],
    ]
    old, new = (batch_fields.read(x, path) for x in (batch, edited))
    assert (type(edited), type(new)) == (type(batch), type(old))
    assert getattr(new, "dtype", None) == getattr(old, "dtype", None)


def test_two_candidates_are_refused_with_both_remedies():
    with pytest.raises(ValueError, match="target='a' or target='b'"):
        batch_fields.find_labels({"image": X, "a": Y, "b": 1 - Y}, None)


def test_a_mask_is_the_label_of_last_resort():
    masks = torch.zeros(3, 4, 4, dtype=torch.int64)
    batch = {"image": X, "mask": masks, "index": INDEX}
    assert batch_fields.find_labels(batch, None, [INDEX.numpy()]) == ("mask",)
    assert batch_fields.find_labels({"image": X, "mask": masks, "kind": Y}, None) == ("kind",)
