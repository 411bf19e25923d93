import io
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from lightning_nnlab._methods.labels.scores import score_labels
from lightning_nnlab._methods.labels.tracker import SampleTracker


def task(count=600, classes=5, noise=0.2, seed=0):
    """True and given labels, and a function giving noisy logits that favour any labels by `height`."""
    generator = torch.Generator().manual_seed(seed)
    true = torch.randint(classes, (count,), generator=generator)
    other = (true + torch.randint(1, classes, (count,), generator=generator)) % classes
    given = torch.where(torch.rand(count, generator=generator) < noise, other, true)

    def logits(fitted, height=6.0):
        return height * F.one_hot(fitted, classes) + torch.randn(count, classes, generator=generator)

    return true, given, logits


def follow(epochs, labels, ids=None, tracker=None):
    tracker, summaries = tracker or SampleTracker(), []
    ids = torch.arange(len(labels)) if ids is None else ids
    for logits in epochs:
        for rows in torch.randperm(len(labels), generator=torch.Generator().manual_seed(0)).split(128):
            tracker.update(ids[rows], logits[rows], labels[rows])
        summaries.append(tracker.end_epoch())
    return tracker, summaries


def f1(flagged, wrong):
    return float(2 * (flagged & wrong).sum() / (flagged.sum() + wrong.sum()))


@pytest.mark.parametrize("classes", [2, 5, 40, 300])
def test_dynamics_equal_those_of_the_whole_history(classes):
    true, given, logits = task(200, classes)
    history = torch.stack([logits(true, height) for height in (0, 1, 3, 1, 2, 4)])
    ids = torch.randperm(200, generator=torch.Generator().manual_seed(0)) * 2**40 - 2**45
    found = follow(history, given, ids)[0].dynamics(ids)

    own = history[:, range(200), given]
    margins = own - history.masked_fill(F.one_hot(given, classes).bool(), -math.inf).amax(2)
    clear = (margins.abs() > 0.02).all(0)  # beyond float16's rounding
    fitted = margins > 0
    assert (found.visits == 6).all() and clear.sum() > 150
    assert_close(found.margin, margins.mean(0), atol=5e-3, rtol=0)
    assert_close(found.confidence, history.softmax(2)[:, range(200), given].mean(0), atol=1e-3, rtol=0)
    assert torch.equal(found.forgetting_events[clear], (fitted[:-1] & ~fitted[1:]).sum(0)[clear])
    assert torch.equal(
        found.first_learned[clear], torch.where(fitted.any(0), fitted.byte().argmax(0), -1)[clear]
    )


@pytest.mark.parametrize("classes", [2, 10, 300])
def test_a_long_stretch_of_memorisation_changes_nothing(classes):
    true, given, logits = task(classes=classes)
    epochs = [logits(true, height) for height in (0, 4, 8, 9, 9)] + [logits(given, 12) for _ in range(25)]
    tracker, summaries = follow(epochs, given)
    verdict = tracker.scores()
    assert f1(verdict.flagged, given != true) > 0.97
    assert (verdict.suggested == true).float().mean() > 0.99
    assert verdict.noise_rate == pytest.approx(float((given != true).float().mean()), abs=0.015)
    assert (tracker.dynamics().margin > 0).all()  # the area under the margin has lost them
    assert summaries[4].separation > 0.9 > 0.1 > summaries[5].separation and summaries[5].memorized > 0.9


def test_samples_that_arrive_late_have_a_window_of_their_own():
    true, given, logits = task()
    tracker, _ = follow([logits(x)[:300] for x in [true] * 3 + [given] * 10], given[:300])
    mixed = torch.cat([given[:300], true[300:]])
    follow([logits(x) for x in [mixed] * 2 + [given] * 10], given, tracker=tracker)
    assert f1(tracker.scores().flagged, given != true) > 0.97


@pytest.mark.parametrize("height", [2.5, 3, 6])
def test_a_classifiers_own_mistakes_are_not_flagged(height):
    true, _, logits = task(5000, 10)
    guesses = logits(true, height)
    assert height == 6 or (guesses.argmax(1) != true).float().mean() > 0.08
    assert score_labels(guesses, true).flagged.float().mean() < 0.005


def test_predictions_that_know_nothing_flag_nothing():
    _, given, logits = task(2000, 10)
    verdict = score_labels(logits(given, 0), given)
    assert math.isnan(verdict.noise_rate) and not verdict.flagged.any() and verdict.score.isfinite().all()


def test_noise_that_the_network_has_learned_is_undone():
    """With 40% of each class labelled as the next, the network's margin between the two is all but gone."""
    true, _, logits = task(3000)
    given = torch.where(torch.arange(3000) % 5 < 2, (true + 1) % 5, true)
    learned = logits(true, 7) + 6.6 * F.one_hot((true + 1) % 5)
    assert f1(learned.argmax(1) != given, given != true) < 0.7
    assert f1(score_labels(learned, given).flagged, given != true) > 0.9


def test_one_logit_is_a_binary_task():
    true, given, logits = task(classes=2)
    both = logits(true)
    assert_close(
        score_labels(both[:, 1] - both[:, 0], given).score,
        score_labels(both, given).score,
        atol=0.1,
        rtol=0.01,
    )


def test_padding_is_left_out_and_whole_repeats_are_not():
    true, given, logits = task(10)
    first, second, tracker = logits(true), logits(true), SampleTracker()
    tracker.update(torch.arange(10), first, given)
    tracker.update(torch.arange(3), -first[:3], given[:3])
    tracker.end_epoch()
    assert_close(tracker.dynamics(), follow([first], given)[0].dynamics())
    tracker = SampleTracker()
    tracker.update(torch.arange(10).repeat(2), torch.cat([first, second]), given.repeat(2))
    tracker.end_epoch()
    assert_close(tracker.dynamics().margin, follow([first, second], given)[0].dynamics().margin)


@pytest.mark.parametrize("classes", [5, 300])
def test_ignored_labels_and_bad_rows_spoil_nothing(classes):
    true, given, logits = task(classes=classes)
    given[:2] = torch.tensor([-100, 999])
    epochs = [logits(true, 9) for _ in range(3)]
    epochs[0][2, 1], epochs[1][3, 0] = math.nan, math.inf
    epochs[2][4, (true[4] + 1) % classes] = -math.inf  # a masked class is no fault
    tracker, _ = follow(epochs, given)
    assert tracker.dynamics(torch.arange(5)).visits.tolist() == [0, 0, 2, 2, 3]
    assert tracker.visits.non_finite == 2 and tracker.scores().score.isfinite().all()
    assert tracker.scores(torch.arange(2)).score.isnan().all()


def test_a_corrected_label_starts_a_new_history():
    true, given, logits = task(noise=0.1)
    tracker, _ = follow([logits(true) for _ in range(3)], given)
    follow([logits(true)], true, tracker=tracker)
    assert torch.equal(tracker.dynamics().visits, torch.where(given == true, 4, 1))
    assert not tracker.scores().flagged.any()
    follow([logits(true)[:100]], true.roll(1)[:100], tracker=tracker)  # other data under the same ids
    assert tracker.dynamics().visits.tolist() == [1] * 100


@pytest.mark.parametrize("classes", [5, 300])
def test_state_saved_in_mid_epoch(classes):
    true, given, logits = task(classes=classes)
    tracker, _ = follow([logits(true) for _ in range(2)], given)
    last, ids = logits(true), torch.arange(600)
    tracker.update(ids[:250], last[:250], given[:250])
    torch.save(tracker.state_dict(), file := io.BytesIO())
    resumed = SampleTracker()
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for each in (tracker, resumed):
        each.update(ids[250:], last[250:], given[250:])
        each.end_epoch()
    assert_close(
        (resumed.scores(), resumed.dynamics()), (tracker.scores(), tracker.dynamics()), rtol=0, atol=0
    )


def test_size_does_not_depend_on_the_classes():
    true, given, logits = task(2000, 1000)
    torch.save(follow([logits(true)] * 2, given)[0].state_dict(), file := io.BytesIO())
    assert len(file.getvalue()) < 80 * 2000


def test_outgrowing_the_room_for_every_class(monkeypatch):
    monkeypatch.setattr(
        "lightning_nnlab._methods.labels.probabilities.fits_whole", lambda samples, classes: samples <= 400
    )
    true, given, logits = task(classes=20)
    tracker, _ = follow([logits(true, 8)[:300] for _ in range(2)], given[:300])
    follow([logits(true, 8) for _ in range(2)], given, tracker=tracker)
    assert tracker.state_dict()["_table"]["log_p"].shape == (600, 6)
    assert f1(tracker.scores().flagged, given != true) > 0.97


@pytest.mark.parametrize(
    ("ids", "logits", "labels", "message"),
    [
        (torch.arange(4), torch.zeros(4, 3), torch.rand(4, 3), "Soft or mixed labels"),
        (torch.arange(4), torch.zeros(4, 3, 2), torch.arange(4), r"shape \(samples, classes\)"),
        (torch.arange(3), torch.zeros(4, 5), torch.arange(4), "ids must be 4 integers"),
    ],
)
def test_bad_batches_are_named(ids, logits, labels, message):
    with pytest.raises(ValueError, match=message):
        SampleTracker().update(ids, logits, labels)


def test_scoring_refuses_what_it_cannot_rank():
    with pytest.raises(ValueError, match=r"labels must be in \[0, 2\]"):
        score_labels(torch.zeros(2, 3), torch.tensor([0, 3]))
    with pytest.raises(ValueError, match="NaN"):
        score_labels(torch.full((2, 3), math.nan), torch.tensor([0, 1]))
    assert not len(score_labels(torch.zeros(0, 3), torch.zeros(0, dtype=torch.int64)).score)
