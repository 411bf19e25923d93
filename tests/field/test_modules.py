"""The monitors, and each intervention that applies, on other people's modules."""

import pytest
import torch

import lightning_nnlab as lab
from lightning_nnlab.functional import corrupt_labels
from tests import kit
from tests.conformance import promises
from tests.field.cases import ALWAYS, CASES

pytestmark = pytest.mark.filterwarnings("ignore")
every_case = pytest.mark.parametrize("name", CASES)
ARGUMENTS = {"LabelNoise": {"rate": 0.3}, "StepDecay": {"every_n_epochs": 1, "gamma": 0.5}}


def built(name):
    promises.seed_everything()
    return CASES[name]()


def fit(case, callbacks, share=1.0, epochs=None):
    options = {"max_epochs": epochs or case.epochs, "reload_dataloaders_every_n_epochs": 0, "kind": case.kind}
    trainer = kit.trainer(*callbacks, **options, logger=False)
    trainer.fit(case.module, case.loader(share), case.validation)
    return trainer


def outcome(case):
    return promises.everything(case.module), promises.random_state()


def assert_same(actual, expected):
    promises.assert_identical(actual[0], expected[0])
    assert actual[1] == expected[1]


def groups(trainer):
    return {tag.partition("/")[0] for tag in trainer.callback_metrics if "/" in tag}


@every_case
def test_a_healthy_fit_is_measured_unchanged_and_has_no_finding(name, capsys):
    fit(bare := built(name), [])
    expected, case, monitors = outcome(bare), built(name), lab.recommended_monitors()
    with kit.our_warnings() as said:
        trainer = fit(case, monitors)
    assert_same(outcome(case), expected)
    found = {finding.kind for monitor in monitors for finding in monitor.findings}
    assert not said and found <= ({"inconclusive"} if case.is_cut_short else set())
    assert groups(trainer) >= {x.group for x in monitors if x.name in ("SignalMonitor", *case.measured)}
    assert capsys.readouterr().out.count("Not applicable") == 1


@every_case
def test_the_extra_passes_after_an_arrival_change_nothing(name):
    outcomes = []
    for monitors in ([], lab.recommended_monitors()):
        case = built(name)
        with kit.our_warnings() as said:
            trainer = [fit(case, monitors, share, epochs=1) for share in (0.5, 1.0)][-1]
        outcomes.append(outcome(case))
    assert_same(*outcomes)
    assert not said and trainer.callback_metrics["warm_start/grad_norm_new"] > 0


@every_case
def test_the_interventions_do_their_jobs(name):
    case = built(name)
    callbacks = {x: getattr(lab, x)(**ARGUMENTS.get(x, {})) for x in (*ALWAYS, *case.interventions)}
    with kit.our_warnings() as said:
        trainer = [fit(case, callbacks.values(), share, epochs=2) for share in (0.5, 1.0)][-1]
    assert not [x for x in said if "the loader's own sampler" not in x]
    assert groups(trainer) >= {callback.group for callback in callbacks.values()}
    assert all(parameter.isfinite().all() for parameter in case.module.parameters())
    assert len(callbacks["ShrinkAndPerturb"].events) == len(callbacks["Retrain"].events) == 1
    if "LabelNoise" in callbacks:
        assert trainer.callback_metrics["label_noise/rate"] == pytest.approx(0.3, abs=0.12)
    if "AlignedInit" in callbacks:
        assert callbacks["AlignedInit"].layers


@every_case
def test_a_night_from_the_checkpoint_of_the_day_before(name, capsys):
    path = None
    for share, epochs in ((0.5, 1), (1.0, 2), (1.0, 2)):
        case = built(name)
        options = {
            "max_epochs": 1,
            "reload_dataloaders_every_n_epochs": 0,
            "kind": case.kind,
            "logger": False,
        }
        with kit.our_warnings() as said:
            trainer = kit.trainer(lab.Retrain(epochs=1), **options)
            trainer.fit(case.module, case.loader(share), case.validation, ckpt_path=path, weights_only=False)
        trainer.save_checkpoint(path := "last.ckpt")
        assert trainer.current_epoch == epochs and not said
        assert all(parameter.isfinite().all() for parameter in case.module.parameters())
    out = capsys.readouterr().out
    assert out.count("has not changed") == 1 and (case.validation is None or "previous model's" in out)


@pytest.mark.parametrize("when", ["new_data", "fit_start"])
@pytest.mark.parametrize(
    ("name", "backbone", "new"),
    [
        ("timm_with_mixup", "model.layer", "model.fc."),
        ("hugging_face_token_classifier", "model.bert.", "model.classifier."),
        ("segmentation", "model.encoder.", "model.decoder."),
    ],
)
def test_the_default_shrink_leaves_pretrained_layers_alone(name, backbone, new, when):
    case, shrink = built(name), lab.ShrinkAndPerturb(when=when)
    fit(case, [shrink] if when == "new_data" else [], 0.5, epochs=1)
    before, case.module.lr = {key: p.detach().clone() for key, p in case.module.named_parameters()}, 0.0
    fit(case, [shrink], epochs=1)
    changed = {key for key, p in case.module.named_parameters() if not torch.equal(p, before[key])}
    assert len(shrink.events) == 1 and not [key for key in changed if key.startswith(backbone)]
    if when == "new_data":
        assert changed >= {key for key in before if key.startswith(new)}
    fit(case, [lab.ShrinkAndPerturb(0.5, 0.0, when="fit_start")], epochs=1)
    for key, parameter in case.module.named_parameters():
        assert key in changed or torch.equal(parameter, before[key] / 2)


@pytest.mark.parametrize(
    "name", ["tutorial_classifier", "hugging_face_with_lora", "tabular", "graph_classifier"]
)
def test_scores_land_on_their_own_samples(name):
    noise, monitor = lab.LabelNoise(0.1), lab.MemorizationMonitor()
    fit(built(name), [noise, monitor])
    planted, issues = noise.corrupted(), monitor.label_issues()
    assert torch.equal(issues.given[issues.index.argsort()][planted.index], planted.given)
    assert_on_top(issues, planted.index)


def assert_on_top(issues, planted):
    assert len(planted) >= 4 and torch.isin(issues.index[: len(planted)], planted).float().mean() > 0.7


@pytest.mark.parametrize(
    ("name", "rate", "epochs", "lr"),
    [
        ("hugging_face_token_classifier", 0.05, 4, 1e-4),
        ("segmentation", 0.05, 8, 3e-3),
        ("timm_with_mixup", 0.1, 8, 2e-3),
    ],
)
def test_planted_errors_are_found_in_tokens_and_masks_and_under_mixup(name, rate, epochs, lr):
    case, noise, monitor = built(name), lab.LabelNoise(rate), lab.MemorizationMonitor()
    case.module.lr = lr
    fit(case, [noise, monitor], epochs=epochs)
    assert_on_top(monitor.label_issues(), noise.corrupted().index.unique())


def test_planted_errors_are_found_under_mixup_in_collate():
    promises.seed_everything()
    true, monitor = kit.digits()[0].tensors[1][:640], lab.MemorizationMonitor()
    given = corrupt_labels(true, 0.1)
    fit(CASES["timm_with_mixup_in_collate"](640, lambda _: given), [monitor], epochs=16)
    issues = monitor.label_issues()
    assert torch.equal(issues.given, given[issues.index])
    assert_on_top(issues, (given != true).nonzero()[:, 0])
