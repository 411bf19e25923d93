import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_nnlab._torch import hashing, sets

numbers = st.builds(lambda high, low: (high << 40) + low, st.integers(-1, 1), st.integers(-3, 20))
lists = st.lists(numbers, max_size=40).map(lambda x: np.array(x, np.int64))


@settings(derandomize=True, database=None)
@given(lists, lists)
def test_equal_values_pair_off_in_order(old, new):
    free, expected = list(enumerate(old)), set()
    for at, value in enumerate(new):
        if found := next((x for x in free if x[1] == value), None):
            free.remove(found)
            expected.add((found[0], at))
    assert set(zip(*sets.pair(old, new), strict=True)) == expected
    assert sets.is_among(new, old).tolist() == np.isin(new, old).tolist()


def test_a_few_values_among_many():
    many, few = np.arange(-500, 500) << 21, np.array([3 << 21, 5, 2 << 40, -(1 << 21)])
    assert sets.is_among(few, many).tolist() == [True, False, False, True]
    assert np.flatnonzero(sets.is_among(many, few)).tolist() == [499, 503]


def test_rows_that_differ_in_signs_or_places_have_different_hashes():
    signs = torch.tensor([[1.0 - 2 * (row >> bit & 1) for bit in range(16)] for row in range(2**16)])
    for rows in (signs, signs.double(), signs.bfloat16(), torch.eye(3000), (signs > 0).numpy()):
        assert len(set(hashing.hash_rows(rows).tolist())) == len(rows)


def test_a_hash_does_not_depend_on_the_other_rows():
    texts = ["a", "猫", "b" * 3_000_000, "\udc80", "", "a\0b", None, 3]
    assert hashing.hash_rows(texts).tolist() == [hashing.hash_rows([x])[0] for x in texts]
    rows = torch.randn(50, 7).T
    assert hashing.hash_rows(rows).tolist() == [hashing.hash_rows(x[None].numpy())[0] for x in rows]


def test_the_hashes_that_checkpoints_hold_stay_as_they_are(tmp_path):
    (file := tmp_path / "a").write_bytes(bytes(range(256)) * 400)
    found = hashing.hash_rows(["a"])[0], hashing.hash_rows(torch.ones(1, 3))[0], hashing.digest(torch.ones(3))
    assert [int(x) % 10**6 for x in (*found, hashing.hash_file(file))] == [259250, 112187, 850834, 834537]
