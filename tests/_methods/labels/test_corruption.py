import pytest
import torch
from scipy.stats import chisquare

from lightning_nnlab.functional import corrupt_labels

LABELS = torch.arange(60_000) % 3
EYE = torch.eye(3)
MATRIX = [[0.5, 0.5, 0.0], [0.0, 1.0, 0.0], [0.1, 0.2, 0.7]]


@pytest.mark.parametrize(
    ("kind", "redrawn"),
    [
        ("symmetric", (1 - EYE) / 2),
        ("uniform", torch.full((3, 3), 1 / 3)),
        ("pair", EYE.roll(1, 1)),
        (MATRIX, torch.tensor(MATRIX)),
    ],
)
@pytest.mark.parametrize("rate", [0.0, 0.3, 1.0])
def test_the_transitions_are_the_stated_ones(kind, redrawn, rate):
    counts = torch.bincount(3 * LABELS + corrupt_labels(LABELS, rate, kind=kind), minlength=9).double()
    expected = ((1 - rate) * EYE + rate * redrawn).flatten().double()
    assert not counts[expected == 0].any()
    assert (
        chisquare(counts[expected > 0], expected[expected > 0] / expected.sum() * len(LABELS)).pvalue > 1e-4
    )


def test_a_label_depends_on_its_id_alone():
    noisy, order = corrupt_labels(LABELS, 0.4), torch.randperm(60_000)[:100]
    assert torch.equal(corrupt_labels(LABELS[order], 0.4, 3, ids=order), noisy[order])


def test_seeds_and_neighbours_are_independent():
    first, second = (corrupt_labels(LABELS, 0.5, seed=seed) != LABELS for seed in (0, 1))
    for a, b in [
        (first, second),
        (first[1:], second[:-1]),
        (first[:-1], second[1:]),
        (first[1:], first[:-1]),
    ]:
        assert (a & b).float().mean().item() == pytest.approx(0.25, abs=0.01)


def test_a_higher_rate_only_adds_errors():
    low, high = corrupt_labels(LABELS, 0.2), corrupt_labels(LABELS, 0.5)
    assert torch.equal(low[low != LABELS], high[low != LABELS])


def test_ignored_labels_and_the_dtype_are_kept():
    noisy = corrupt_labels(torch.tensor([[0, -100, 255, -1]], dtype=torch.int16), 1, 2, ignore_index=255)
    assert noisy.tolist() == [[1, -100, 255, -1]] and noisy.dtype == torch.int16


def test_a_token_keeps_its_label_under_any_padding():
    tokens = LABELS[:400].view(20, 20)
    assert torch.equal(corrupt_labels(tokens, 0.5)[:, :7], corrupt_labels(tokens[:, :7], 0.5))
    assert (corrupt_labels(tokens, 0.5) != tokens).float().std(1).min() > 0.3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rate": 20}, r"rate must be in \[0, 1\], got 20"),
        ({"num_classes": 1}, "num_classes must be at least 2"),
        ({"num_classes": 2}, "below num_classes=2, got 2"),
        ({"kind": "flip"}, "kind must be one of"),
        ({"kind": [[1.0, 0.0]]}, "square"),
        ({"kind": [[1.0, 0.0], [1.0]]}, "square"),
        ({"kind": [[1.0, 0.0], [0.5, 0.6]]}, "row 1"),
        ({"kind": MATRIX, "num_classes": 4}, "3 rows"),
        ({"ids": torch.arange(3)}, "ids must have shape"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        corrupt_labels(LABELS, **{"rate": 0.1} | arguments)
