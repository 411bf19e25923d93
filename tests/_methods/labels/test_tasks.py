"""Labels for tokens, pixels and tags, and real numbers."""

import io

import pytest
import torch
import torch.nn.functional as F
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset, default_collate

from lightning_nnlab import LabelNoise, MemorizationMonitor, recommended_monitors
from lightning_nnlab.functional import SampleTracker
from tests import kit, tasks
from tests._methods.labels.test_monitor import kinds, table
from tests.conformance import promises

pytestmark = pytest.mark.filterwarnings("ignore")
every_task = pytest.mark.parametrize("name", tasks.ALL)


def fit(module, data, *callbacks, epochs=8, shuffle=True, collate=None, **options):
    """The monitor and the Trainer. Any warning of ours is a failure, unless a list to collect them is given."""
    promises.seed_everything()
    data = TensorDataset(*data) if isinstance(data, tuple) else data
    monitor, wanted = options.pop("monitor", None) or MemorizationMonitor(), options.pop("said", None)
    options = {"logger": False, "limit_val_batches": 0, "max_epochs": epochs} | options
    with kit.our_warnings() as said:
        loader = DataLoader(data, 32, shuffle, collate_fn=collate)
        trainer = kit.fit(monitor, *callbacks, model=module, data=loader, **options)
    assert wanted is not None or not said, said
    (wanted if wanted is not None else []).extend(said)
    return monitor, trainer


def assert_flags(monitor, wrong, least=0.9):
    issues = monitor.label_issues()
    hits = int(torch.isin(issues.index[issues.flagged], wrong).sum())
    assert 2 * hits / (int(issues.flagged.sum()) + len(wrong)) >= least and "wrong_labels" in kinds(monitor)
    return issues


@every_task
def test_the_errors_that_label_noise_plants_are_found(name):
    (module, *data), noise = tasks.ALL[name](), LabelNoise(tasks.RATES[name])
    monitor, trainer = fit(module, tuple(data), noise, logger=kit.TensorBoardLogger("logs"))
    planted = noise.corrupted()
    issues = assert_flags(monitor, planted.index.unique())
    assert (
        kit.last(trainer, "memorization/precision") > 0.9 and kit.last(trainer, "memorization/recall") > 0.8
    )
    errors = dict(
        zip(
            zip(planted.index.tolist(), planted.position.tolist(), strict=True),
            zip(planted.given.tolist(), planted.true.tolist(), strict=True),
            strict=True,
        )
    )
    places = {
        "tokens": issues.tokens is not None and issues.tokens[:, 0],
        "pixels": issues.suggested,
        "tags": issues.tag,
    }
    places = places.get(name, torch.zeros_like(issues.index))
    for at in range(8):
        given, true = errors[int(issues.index[at]), int(places[at])]
        assert (float(issues.given[at]), float(issues.suggested[at])) == pytest.approx((given, true), abs=0.3)
    columns = {"tokens": ["tokens"], "pixels": ["region"], "tags": ["tag"]}.get(name, [])
    assert list(table(trainer)[0]) == [
        "index",
        "given",
        "suggested",
        "score",
        "flagged",
        "source_row",
        *columns,
    ]


@every_task
def test_clean_labels_give_no_finding_and_training_is_unchanged(name):
    module, *data = tasks.ALL[name]()
    monitor, _ = fit(module, tuple(data))
    assert not monitor.findings and not monitor.label_issues().flagged.any()
    watched = promises.everything(module), promises.random_state()
    fit(bare := tasks.ALL[name]()[0], tuple(data), monitor=kit.hook("on_fit_start", lambda *_: None))
    promises.assert_identical(promises.everything(bare), watched[0])
    assert promises.random_state() == watched[1]


@every_task
@pytest.mark.parametrize("validates", [0, 1])
def test_resuming_is_exact(name, validates):
    def run(*callbacks, **options):
        module, *data = tasks.mixed_up(share=0.6) if name == "mixed_up" else tasks.ALL[name]()
        loader, monitor = DataLoader(TensorDataset(*data), 32), MemorizationMonitor()
        options |= {"max_epochs": 5, "limit_val_batches": validates, "logger": False}
        kit.fit(
            LabelNoise(tasks.RATES[name]), monitor, *callbacks, model=module, data=(loader, loader), **options
        )
        return monitor

    whole = run(ModelCheckpoint("saved", "{epoch}", save_top_k=-1))
    for epoch in (1, 2):
        torch.load(path := f"saved/epoch={epoch}.ckpt", weights_only=True)
        promises.assert_same_state(run(ckpt_path=path).state_dict(), whole.state_dict())


@pytest.mark.parametrize("name", ["tokens", "pixels", "tags", "regression"])
def test_a_corrected_sample_starts_a_new_history(name):
    module, x, true = tasks.ALL[name]()
    given = true.clone()
    given[:12] = (
        true[:12].where(true[:12] < 0, (true[:12] + 1) % 2) if name != "regression" else true[:12] + 3
    )
    monitor, trainer = fit(module, (x, given), epochs=6)
    assert set(monitor.label_issues().index[:12].tolist()) == set(range(12))
    trainer.save_checkpoint("last.ckpt")
    given[:6] = true[:6]
    monitor, _ = fit(tasks.ALL[name]()[0], (x, given), epochs=8, ckpt_path="last.ckpt")
    issues = monitor.label_issues()
    assert set(issues.index[issues.flagged].tolist()) == set(range(6, 12))


def with_wrong_tokens(labels, classes=4):
    """Token 2 of every tenth sequence."""
    given, wrong = labels.clone(), torch.arange(0, len(labels), 10)
    given[wrong, 2] = (given[wrong, 2] + 1) % classes
    return given, wrong


def assert_tokens(monitor, wrong):
    issues = assert_flags(monitor, wrong, 1)
    assert issues.tokens[: len(wrong)].tolist() == [[2, -1, -1, -1, -1]] * len(wrong)


class Turned(nn.Module):
    def __init__(self, turn):
        super().__init__()
        self.embed, self.head, self.turn = nn.Embedding(40, 16), nn.Conv1d(16, 4, 1), turn

    def forward(self, x):
        return self.turn(self.head(self.embed(x).mT))


@pytest.mark.parametrize(
    ("turn", "criterion"),
    [
        (lambda z: z, F.cross_entropy),
        (lambda z: z.mT.flatten(0, 1), lambda z, y: F.cross_entropy(z, y.flatten())),
    ],
)
def test_token_logits_in_other_layouts(turn, criterion):
    _, words, labels = tasks.tokens()
    given, wrong = with_wrong_tokens(labels)
    assert_tokens(fit(tasks.Module(lambda: Turned(turn), criterion), (words, given))[0], wrong)


def test_one_logit_for_each_token():
    module, words, labels = tasks.tokens(
        lambda z, y: F.binary_cross_entropy_with_logits(z[..., 0][y >= 0], y[y >= 0].float()), 1
    )
    given, wrong = with_wrong_tokens(labels, 2)
    assert_tokens(fit(module, (words, given))[0], wrong)


@pytest.mark.parametrize(("side", "padding"), [("right", -100), ("left", -100), ("right", 4)])
def test_padding_of_any_length_side_and_label(side, padding):
    def collate(samples):
        columns = zip(zip(*samples, strict=True), (0, padding), strict=True)
        longer = int(samples[0][0][0]) % 3
        return [
            F.pad(
                pad_sequence(list(x), True, fill, side),
                (0, longer) if side == "right" else (longer, 0),
                value=fill,
            )
            for x, fill in columns
        ]

    module, words, labels = tasks.tokens(lambda z, y: F.cross_entropy(z.mT, y, ignore_index=padding), 5)
    given, wrong = with_wrong_tokens(labels % 4)
    samples = [(x[x > 0], y[x > 0]) for x, y in zip(words, given, strict=True)]
    monitor, _ = fit(module, samples, collate=collate)
    assert_tokens(monitor, wrong)
    assert (monitor.dynamics().visits == 8).all()


@pytest.mark.parametrize("key", ["attention_mask", "real"])
def test_padding_that_only_a_mask_shows(key):
    module, words, labels = tasks.tokens()
    given, wrong = with_wrong_tokens(labels.clamp(min=0))
    module.loss = lambda batch: F.cross_entropy(module(batch["x"])[batch[key]], batch["labels"][batch[key]])
    samples = [{"x": x, "labels": y, key: x > 0} for x, y in zip(words, given, strict=True)]
    monitor, _ = fit(module, samples, said=(said := []))
    if key == "real":
        assert len(said) == 1 and "label -100" in said[0] and kinds(monitor) == ["not_measured"]
    else:
        assert_tokens(monitor, wrong)


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_language_model_is_passed_over(is_tied, capsys, tmp_path):
    class Tied(nn.Embedding):
        def forward(self, x):
            return F.linear(super().forward(x), self.weight)

    module, words, _ = tasks.tokens(classes=40)
    module = tasks.Module(lambda: Tied(40, 8), tasks.token_loss) if is_tied else module
    monitor, _ = fit(module, (words[:, :-1], words[:, 1:]), epochs=1)
    assert not monitor.findings and "a language model has no labels" in capsys.readouterr().out
    assert not list(tmp_path.rglob("*.csv"))


def test_the_margins_of_few_tokens_are_the_means_of_their_whole_history():
    labels, tracker = torch.randint(3, (50, 5), generator=tasks.seeded()), SampleTracker(task="tokens")
    logits = torch.randn(50, 5, 3, generator=tasks.seeded())
    for _ in range(3):
        tracker.update(torch.arange(50), logits, labels)
        tracker.end_epoch()
    own = logits.gather(2, labels[..., None])[..., 0]
    margins = logits.masked_fill(F.one_hot(labels).bool(), -99).amax(2) - own
    assert_close(tracker.dynamics().margin, -margins.amax(1), atol=5e-3, rtol=0)
    listed = tracker.described()["tokens"]
    for row, places in zip(margins, listed, strict=True):
        assert set(places[1:].tolist()) - {-1} == set((row > 0).nonzero()[:, 0].tolist()) - {int(places[0])}


def test_a_token_that_stays_disputed_outranks_others_that_take_turns():
    labels, tracker = torch.zeros(1, 12, dtype=torch.int64), SampleTracker(task="tokens")
    for epoch in range(8):
        margins = torch.full((1, 12), -6.0)
        margins[0, 11], margins[0, epoch] = 2, 4
        tracker.update(torch.arange(1), margins[..., None], labels)
        tracker.end_epoch()
    assert tracker.described()["tokens"][0].tolist() == [11, -1, -1, -1, -1]


def dice(logits, masks):
    p, y = logits.softmax(1), F.one_hot(masks, 3).movedim(3, 1)
    return 1 - (2 * (p * y).sum((0, 2, 3)) / (p + y).sum((0, 2, 3))).mean()


def upsampled(logits, masks):
    return F.cross_entropy(F.interpolate(logits, masks.shape[1:], mode="bilinear"), masks)


@pytest.mark.parametrize(
    ("criterion", "options"),
    [(F.cross_entropy, {}), (dice, {}), (upsampled, {"size": 96, "stride": 4})],
)
def test_the_region_of_a_mask_is_the_square_that_has_another_class(criterion, options):
    module, images, masks = tasks.pixels(criterion, **options)
    wrong, size = torch.arange(0, 160, 9), masks.shape[1]
    masks[wrong] = (3 - masks[wrong]) % 3
    monitor, trainer = fit(module, (images, masks), logger=kit.TensorBoardLogger("logs"))
    issues = assert_flags(monitor, wrong)
    boxes = tasks.squares(160, size)[1][issues.index[:12]]
    assert (issues.region[:12] - boxes).abs().max() <= 1 + size / 16
    assert table(trainer)[0]["region"] == " ".join(map(str, issues.region[0].tolist()))
    assert "memorization/suspects" in kit.images(trainer)


def test_binary_masks_with_a_channel_and_void_pixels():
    module, images, masks = tasks.pixels(F.binary_cross_entropy_with_logits, 1)
    masks, wrong = (masks > 0).float()[:, None], torch.arange(0, 160, 9)
    masks[wrong] = 0
    issues = assert_flags(fit(module, (images, masks))[0], wrong)
    assert (issues.given[:12] == 0).all() and (issues.suggested[:12] == 1).all()

    module, images, masks = tasks.pixels(lambda z, y: F.cross_entropy(z, y, ignore_index=255))
    masks[wrong, :8] = 255
    assert not fit(module, (images, masks))[0].findings


def test_a_volume():
    masks = tasks.squares(80, 8)[0][:, None].repeat(1, 6, 1, 1)
    volumes, wrong = F.one_hot(masks).movedim(4, 1).float(), torch.arange(0, 80, 9)
    volumes += 0.1 * torch.randn(volumes.shape, generator=tasks.seeded())
    masks[wrong] = (3 - masks[wrong]) % 3
    module = tasks.Module(lambda: nn.Conv3d(3, 3, 1), F.cross_entropy, 0.2)
    assert assert_flags(fit(module, (volumes, masks))[0], wrong).region.shape == (80, 6)


class Flipped(TensorDataset):
    def __getitem__(self, index):
        image, mask = super().__getitem__(index)
        return (image.flip(-1), mask.flip(-1)) if torch.rand(()) < 0.5 else (image, mask)


def test_augmented_masks_have_no_region_and_their_edits_are_not_missed():
    module, images, true = tasks.pixels()
    masks, wrong = true.clone(), torch.arange(0, 160, 9)
    masks[wrong] = (3 - masks[wrong]) % 3
    monitor, trainer = fit(module, Flipped(images, masks))
    assert assert_flags(monitor, wrong).region is None and (monitor.dynamics().visits >= 7).all()
    trainer.save_checkpoint("last.ckpt")
    monitor, _ = fit(tasks.pixels()[0], Flipped(images, true), epochs=10, ckpt_path="last.ckpt")
    assert not monitor.label_issues().flagged.any()


@pytest.mark.parametrize(("side", "classes"), [(8, 2), (256, 40)])
def test_the_state_does_not_grow_with_pixels_or_classes(side, classes):
    tracker, logits = SampleTracker(task="pixels"), torch.zeros(1, classes, side, side).expand(50, -1, -1, -1)
    for start in range(0, 400, 50):
        tracker.update(
            torch.arange(start, start + 50), logits, torch.zeros(50, side, side, dtype=torch.int64)
        )
    tracker.end_epoch()
    torch.save(tracker.state_dict(), file := io.BytesIO())
    assert len(file.getvalue()) < 6000 + 140 * 400


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_tags_are_named_as_missing_or_wrong(dtype, capsys):
    module, x, true = tasks.tags()
    module.criterion = lambda z, y: F.binary_cross_entropy_with_logits(z, y.float())
    missing, extra = true[:, 2].nonzero()[:20, 0], (true[:, 2:5].sum(1) == 0).nonzero()[:10, 0]
    true[missing, 2], true[extra, 4] = 0, 1
    (data := TensorDataset(x, true.to(dtype))).classes = list("abcdef")
    issues = assert_flags(fit(module, data)[0], torch.cat([missing, extra]))
    assert set(issues.tag_name[:28]) == {"c", "e"} and issues.given_name is None
    assert (
        f"mistakes: 'c' missing ({int(issues.flagged.sum()) - 10}), 'e' wrongly given (10)"
        in capsys.readouterr().out
    )


def test_tags_whose_first_batches_have_one_each():
    module, x, true = tasks.tags()
    order = (true.sum(1) != 1).byte().argsort(stable=True)
    monitor, _ = fit(module, (x[order], true[order]), shuffle=False)
    assert not monitor.findings and monitor.label_issues().tag is not None


def test_one_hot_and_smoothed_labels_are_classes():
    module, x, true = tasks.mixed_up(share=1.0)
    given = true.clone()
    given[:20] = (true[:20] + 1) % 4
    issues = assert_flags(fit(module, (x, 0.9 * F.one_hot(given) + 0.025))[0], torch.arange(20))
    assert torch.equal(issues.given, given[issues.index])


@pytest.mark.parametrize("criterion", [F.mse_loss, F.l1_loss])
def test_noise_that_is_larger_in_one_region_is_no_error(criterion):
    module, x, values = tasks.regression(criterion, count=2000)
    is_loud = (x[:, 4] > 0) & (x[:, 5] > 0)
    values[is_loud] += 0.5 * torch.randn(int(is_loud.sum()), 1, generator=tasks.seeded())
    wrong = (~is_loud & (x[:, 4] < -0.3)).nonzero()[:40, 0]
    values[wrong] += 0.7  # which is common in the other region
    assert_flags(fit(module, (x, values))[0], wrong, 0.8)


def test_several_columns_with_missing_values():
    module, x, true = tasks.regression(lambda z, y: F.l1_loss(z[~y.isnan()], y[~y.isnan()]), 3)
    values = true.clone()
    values[:20, 1] += 3
    values[10:200, 2], values[-1] = torch.nan, torch.nan
    issues = assert_flags(fit(module, (x, values))[0], torch.arange(20))
    assert (issues.column[:20] == 1).all() and issues.index[-1] == 639 and issues.given[-1].isnan()
    assert_close(issues.suggested[:20], true[issues.index[:20], 1], atol=0.3, rtol=0)


def test_whole_numbers_can_be_real_valued_targets():
    module, x, values = tasks.regression(lambda z, y: F.l1_loss(z[:, 0], y.float()))
    module.make_optimizers = lambda module: torch.optim.Adam(module.parameters(), 0.3)
    ages = (4 * values[:, 0] + 12).round().long()
    ages[:20] += 15
    assert_flags(fit(module, (x, ages))[0], torch.arange(20))


def test_targets_that_no_layer_predicts_are_passed_over(capsys):
    module, x, values = tasks.regression(lambda z, y: F.mse_loss(z, (y - 100) / 10))
    assert not fit(module, (x, 100 + 10 * values))[0].findings
    assert "no layer's output predicts the real-valued targets" in capsys.readouterr().out


def test_inputs_whose_number_differs_from_batch_to_batch():
    def collate(samples):
        x, values = default_collate(samples)
        return F.pad(x, (0, int(x[0, 0] > 0))), values

    module, x, values = tasks.regression()
    module.unpack = lambda batch: (batch[0][:, :6], batch[1])
    values[:20] += 3
    assert_flags(fit(module, (x, values), collate=collate)[0], torch.arange(20))


def test_labels_that_no_output_has_the_shape_of_are_soon_passed_over_by_the_recommended_monitor(capsys):
    module, words, labels = tasks.tokens(lambda z, y: z.sum())
    monitor, _ = fit(module, (words, labels[:, :5]), monitor=recommended_monitors()[3], max_steps=3)
    assert not monitor.findings and "Not applicable" in capsys.readouterr().out


def test_values_that_cannot_be_predicted_are_inconclusive():
    module, x, _ = tasks.regression()
    monitor, _ = fit(module, (x, torch.randn(640, 1, generator=torch.Generator().manual_seed(5)).exp()))
    assert kinds(monitor) == ["inconclusive"] and not monitor.label_issues().flagged.any()


def test_a_tracker_names_a_batch_that_does_not_fit_its_task():
    with pytest.raises(ValueError, match="task must be one of"):
        SampleTracker(task="boxes")
    with pytest.raises(ValueError, match=r"do not fit task='tags'.*\(4, 3\).*\(4, 5\)"):
        SampleTracker(task="tags").update(torch.arange(4), torch.zeros(4, 3), torch.zeros(4, 5))
