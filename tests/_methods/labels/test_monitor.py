import codecs
import csv
import itertools
import os
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from PIL import Image
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.testing import assert_close
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    IterableDataset,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    random_split,
)

from lightning_nnlab import LabelNoise, MemorizationMonitor
from lightning_nnlab._methods.labels import streams
from lightning_nnlab.functional import corrupt_labels
from tests import kit
from tests.conformance.promises import restoring_ctrl_c
from tests.conformance.ranks_worker import Launched

pytestmark = pytest.mark.filterwarnings("ignore")
X, Y = kit.blobs().tensors
NOISY = corrupt_labels(Y, 0.2)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU())
        self.branch = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16))
        self.head = nn.Linear(256, 10)

    def forward(self, x):
        return self.head(F.relu((x := self.stem(x)) + self.branch(x)).flatten(1))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(16, 24), nn.Linear(96, 10)
        self.layer = nn.TransformerEncoderLayer(24, 2, 32, dropout=0, batch_first=True)

    def forward(self, x):
        return self.head(self.layer(self.embed(x.view(-1, 4, 16))).flatten(1))


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))


def linear():
    return nn.Sequential(nn.Flatten(), nn.Linear(36, kit.CLASSES))


def on_digits(*callbacks, net=mlp, seed=0, labels=None, epochs=8, **options):
    torch.manual_seed(seed)
    x, y = kit.digits()[0][:640]
    loader = DataLoader(TensorDataset(x, y if labels is None else labels), 64, shuffle=True)
    model = kit.Net(net, lambda module: torch.optim.Adam(module.parameters(), 0.01), seed)
    data = (loader, DataLoader(kit.digits()[1], 600)) if options.pop("validate", False) else loader
    return kit.fit(*callbacks, model=model, data=data, max_epochs=epochs, **options)


def on_blobs(*callbacks, data=None, **options):
    data = DataLoader(TensorDataset(X, NOISY), 16) if data is None else data
    return kit.fit(*callbacks, model=kit.Net(linear), data=data, **{"max_epochs": 3} | options)


def table(trainer, name="label_issues.csv"):
    with (Path(trainer.log_dir) / name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def kinds(monitor):
    return [finding.kind for finding in monitor.findings]


def assert_same(first, second):
    results = [(x.label_issues()[:5], x.dynamics()) for x in (first, second)]
    assert_close(*results, rtol=0, atol=0, equal_nan=True)


def test_a_run_that_memorises_all_its_noise(capsys):
    noise, monitor = LabelNoise(0.2), MemorizationMonitor(critical_sample_radius=0.1)
    trainer = on_digits(noise, monitor, epochs=50, validate=True, check_val_every_n_epoch=5)
    issues, rows, curves = monitor.label_issues(), table(trainer), kit.scalars(trainer)
    last = {
        tag.partition("/")[2]: kit.last(trainer, tag) for tag in curves if tag.startswith("memorization/")
    }
    wrong = torch.isin(issues.index, noise.corrupted().index)
    hits = int((wrong & issues.flagged).sum())

    assert last["corrupted_accuracy"] > 0.9 and last["clean_accuracy"] > 0.95 and last["memorized"] > 0.9
    assert last["precision"] == pytest.approx(hits / int(issues.flagged.sum())) and last["precision"] > 0.9
    assert last["recall"] == pytest.approx(hits / int(wrong.sum())) and last["recall"] > 0.8
    assert last["noise_rate"] == pytest.approx(float(wrong.float().mean()), abs=0.04)
    assert (issues.suggested == kit.digits()[0].tensors[1][issues.index])[issues.flagged].float().mean() > 0.9
    ratios = list(curves["memorization/critical_sample_ratio"].values())
    assert len(ratios) == 10 and ratios[-1] > ratios[0] + 0.1

    assert list(rows[0]) == ["index", "given", "suggested", "score", "flagged", "source_row"]
    assert sorted(issues.index.tolist()) == list(range(640)) and (issues.score.diff() <= 0).all()
    for name in rows[0]:
        assert [float(row[name]) for row in rows] == pytest.approx(
            getattr(issues, name).float().tolist(), rel=1e-5
        )
    assert not list(Path(trainer.log_dir).glob("*.tmp"))
    assert {"memorization/suspects", "memorization/scores"} <= set(kit.images(trainer))
    assert kinds(monitor) == ["wrong_labels", "memorizing"] and "label_issues.csv" in capsys.readouterr().out


def on_two_classes(true, given, distance, seed, **options):
    torch.manual_seed(seed)
    x, monitor = torch.randn(len(true), 10), MemorizationMonitor()
    x[:, 0] += distance * true
    data = TensorDataset(x, given.long())
    data.classes = ["common", "rare"]
    layers = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 2))
    model = kit.Net(layers, lambda module: torch.optim.Adam(module.parameters(), 0.01))
    loader = DataLoader(data, 128, **(options or {"shuffle": True}))
    kit.fit(monitor, model=model, data=loader, max_epochs=6, logger=False)
    return monitor, monitor.label_issues()


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("rare", "distance"), [(370, 1), (80, 1), (80, 2)])
def test_a_rare_class_that_overlaps_a_common_one_is_not_called_wrong(rare, distance, seed):
    labels = torch.arange(4080) < rare
    monitor, issues = on_two_classes(labels, labels, distance, seed)
    assert "wrong_labels" not in kinds(monitor) and issues.flagged[issues.given == 1].float().mean() <= 0.05
    assert distance > 1 or kinds(monitor) == ["inconclusive"]


@pytest.mark.parametrize("wrong", [20, 400])
def test_wrong_labels_in_a_rare_class_are_found_and_named(wrong, capsys):
    at = torch.arange(4080)
    monitor, issues = on_two_classes((at >= wrong) & (at < wrong + 60), at < wrong + 60, 6, 0)
    flags, out = issues.index[issues.flagged], capsys.readouterr().out
    assert kinds(monitor) == ["wrong_labels"] and 0.9 * max(wrong, len(flags)) <= (flags < wrong).sum()
    count = int(issues.flagged[issues.given == 1].sum())
    assert f"most flags: {count} of {wrong + 60} labelled 'rare'" in out
    assert f"likeliest mistakes: 'common' labelled 'rare' ({count})" in out
    assert wrong > 40 or f"among them {count} of 80 labelled 'rare'" in monitor.findings[0].evidence


def test_a_balancing_sampler_does_not_put_the_common_class_on_top():
    at = torch.arange(4080)
    sampler = WeightedRandomSampler(torch.where(at < 80, 50.0, 1.0), len(at))
    _, issues = on_two_classes((at >= 20) & (at < 80), at < 80, 6, 0, sampler=sampler)
    assert (issues.index[:20] < 20).sum() >= 15


def test_the_summary_names_the_table_of_clean_labels(capsys):
    on_digits(monitor := MemorizationMonitor())
    disputed = int((monitor.label_issues().score > 0).sum())
    assert not monitor.findings
    assert f"label_issues.csv ranks 640 labels. The network disputes {disputed}," in capsys.readouterr().out


def test_many_disputes_without_flags_are_no_clean_bill():
    torch.manual_seed(0)
    labels, monitor = torch.arange(4000) % 10, MemorizationMonitor()
    data = DataLoader(TensorDataset(2.2 * F.one_hot(labels) + torch.randn(4000, 10), labels), 128, True)
    model = kit.Net(lambda: nn.Linear(10, 10), lambda module: torch.optim.Adam(module.parameters(), 0.1))
    trainer = kit.fit(monitor, model=model, data=data, max_epochs=6)
    assert kinds(monitor) == ["inconclusive"] and kit.last(trainer, "memorization/noise_rate") < 0.01
    share = (monitor.label_issues().score > 0).float().mean()
    assert f"disputes {share:.1%} of them" in monitor.findings[0].evidence


def test_the_signal_stops_a_fit_and_picks_a_checkpoint_before_memorisation():
    tag, monitor = "memorization/separation", MemorizationMonitor()
    saver = ModelCheckpoint("best", monitor=tag, mode="max")
    trainer = on_digits(
        EarlyStopping(tag, mode="max"), saver, LabelNoise(0.3), monitor, epochs=50, validate=True
    )
    assert 3 < trainer.current_epoch < 15 and kit.last(trainer, "memorization/corrupted_accuracy") < 0.3
    assert float(saver.best_model_score) == pytest.approx(max(kit.scalars(trainer)[tag].values()))
    assert kinds(monitor) == ["wrong_labels"]


def test_the_signal_exists_before_the_first_epoch_ends():
    stopper = EarlyStopping("memorization/separation", mode="max", patience=9)
    assert kit.fit(MemorizationMonitor(), stopper, val_check_interval=1, max_epochs=1).global_step == 2


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("net", [Residual, mlp, Transformer])
def test_clean_labels_give_no_finding(net, seed):
    on_digits(monitor := MemorizationMonitor(), net=net, seed=seed, logger=False)
    assert not monitor.findings and monitor.label_issues().flagged.sum() <= 3


@pytest.mark.parametrize("net", [Residual, Transformer])
def test_planted_labels_are_found(net):
    true = kit.digits()[0].tensors[1][:640]
    given = corrupt_labels(true, 0.1)
    on_digits(monitor := MemorizationMonitor(), net=net, labels=given, logger=False)
    issues = monitor.label_issues()
    wrong = (given != true)[issues.index]
    assert "wrong_labels" in kinds(monitor)
    assert 2 * (wrong & issues.flagged).sum() / (wrong.sum() + issues.flagged.sum()) > 0.85


def test_random_labels_are_not_called_healthy():
    on_digits(LabelNoise(1.0, kind="uniform"), monitor := MemorizationMonitor(), epochs=2, logger=False)
    assert kinds(monitor) == ["inconclusive"] and not monitor.label_issues().flagged.any()


def test_the_injected_truth_does_not_reach_the_scores():
    on_blobs(LabelNoise(0.2), told := MemorizationMonitor(), data=DataLoader(TensorDataset(X, Y), 16))
    on_blobs(untold := MemorizationMonitor())
    assert_same(told, untold)


class Files(TensorDataset):
    classes = ("zero", "ünë", "two\nlines", "three")

    def __init__(self, names):
        super().__init__(X, NOISY)
        self.samples = [(name, int(label)) for name, label in zip(names, NOISY, strict=True)]


def test_index_is_the_position_in_the_training_set_and_the_path_stays_text():
    names = ["=cmd().png", 'a, "b"\n.png', "día/猫.png"] + [f"{index}.png" for index in range(3, 96)]
    chosen = [*range(95, 40, -1), 2, 1, 0]
    trainer = on_blobs(
        monitor := MemorizationMonitor(), data=DataLoader(Subset(Files(names), chosen), 16, True)
    )
    issues, rows = monitor.label_issues(), table(trainer)
    assert issues.path == [names[chosen[index]] for index in issues.index]
    assert torch.equal(issues.given, NOISY[chosen][issues.index])
    assert [row["path"] for row in rows] == [path.replace("=", "./=") for path in issues.path]
    Path("sheet.png").write_bytes(kit.images(trainer)["memorization/suspects"])
    assert Image.open("sheet.png").width > 800


def test_a_sampler_over_part_of_the_dataset_and_samples_never_drawn():
    loader = DataLoader(
        TensorDataset(X, NOISY), 16, sampler=SubsetRandomSampler(range(40, 96)), drop_last=True
    )
    trainer = on_blobs(monitor := MemorizationMonitor(), data=loader, max_epochs=1)
    rows = table(trainer)
    assert sorted(int(row["index"]) for row in rows) == list(range(40, 96)) and "unseen" in kinds(monitor)
    assert [(row["given"], row["score"], row["flagged"]) for row in rows[48:]] == [("-1", "nan", "0")] * 8


class Stream(IterableDataset):
    def __init__(self, name, rounds=1):
        self.name, self.rounds = name, rounds

    def __iter__(self):
        for index in list(range(96)) * self.rounds:
            yield X[index], NOISY[index], self.name(index)


def test_streams():
    trainer = on_blobs(
        monitor := MemorizationMonitor(sample_id=2, target=1), data=DataLoader(Stream(lambda i: f"-{i}"), 16)
    )
    issues = monitor.label_issues()
    assert torch.equal(issues.given, NOISY[[-int(name) for name in issues.id]])
    assert [row["id"] for row in table(trainer)] == [f"'{name}" for name in issues.id]
    with kit.our_warnings() as said:
        on_blobs(MemorizationMonitor(), data=DataLoader(Stream(str), 16))
    assert len(said) == 1 and "sample_id=" in said[0]


def test_an_endless_epoch_is_cut_into_passes():
    monitor = MemorizationMonitor(sample_id=2, target=1)
    trainer = on_blobs(monitor, data=DataLoader(Stream(int, 10**4), 3), max_steps=288)
    issues = monitor.label_issues()
    assert (monitor.dynamics().visits == 9).all() and len(
        kit.scalars(trainer)["memorization/separation"]
    ) == 2
    assert torch.equal(issues.given, NOISY[issues.index])


def test_labels_that_never_stay_put_get_a_message():
    class Drawn(TensorDataset):
        def __getitem__(self, index):
            return super().__getitem__(int(torch.randint(96, ())))

    with kit.our_warnings() as said:
        on_blobs(monitor := MemorizationMonitor(), data=DataLoader(Drawn(X, Y), 16))
    assert len(said) == 1 and "change from epoch to epoch" in said[0] and kinds(monitor) == ["not_measured"]


def test_the_table_leads_to_the_row_in_each_source_and_opens_in_a_spreadsheet():
    first, second = TensorDataset(X[:50], NOISY[:50]), TensorDataset(X[50:], NOISY[50:])
    first.classes = ["=zero", "ünë", "猫", "a,b"]
    train, _ = random_split(ConcatDataset([first, Subset(second, range(5, 46))]), [70, 21])
    trainer = on_blobs(MemorizationMonitor(), data=DataLoader(train, 16))
    assert Path(trainer.log_dir, "label_issues.csv").read_bytes().startswith(codecs.BOM_UTF8)
    for row in table(trainer):
        image, label = (first, second)[int(row["source"])][int(row["source_row"])]
        assert torch.equal(image, train[int(row["index"])][0])
        assert row["given_name"] == ["'=zero", "ünë", "猫", "a,b"][label]


class Endless(IterableDataset):
    def __iter__(self):
        for number in itertools.count():
            label = Y[number % 96]
            yield X[number % 96], (label + 1) % 4 if number % 50 == 7 else label, f"sample {number}"


def test_an_endless_stream_is_thinned_and_keeps_its_suspects(monkeypatch):
    for name, size in {"WINDOW": 2000, "MOST": 5000, "_SUSPECTS": 500}.items():
        monkeypatch.setattr(streams, name, size)
    monitor = MemorizationMonitor(sample_id=2, target=1)
    trainer = on_blobs(monitor, data=DataLoader(Endless(), 8), max_steps=2048)
    issues = monitor.label_issues()
    assert len(issues.id) <= 5000 and len(monitor.state.names) == len(issues.id)
    assert {f"sample {number}" for number in range(4107, 16384, 50)} <= set(issues.id[:400])
    assert kit.last(trainer, "memorization/noise_rate") == pytest.approx(0.02, abs=0.01)


def test_ctrl_c_in_a_stream_writes_the_table():
    def interrupt(trainer, *_):
        if trainer.global_step == 30:
            raise KeyboardInterrupt

    with pytest.raises(SystemExit), restoring_ctrl_c():
        monitor, stop = MemorizationMonitor(sample_id=2, target=1), kit.hook("on_before_backward", interrupt)
        on_blobs(monitor, stop, data=DataLoader(Endless(), 8), logger=False)
    assert len(Path("nnlab_logs/version_0/label_issues.csv").read_text().splitlines()) == 241


def test_new_data_in_the_same_places_starts_afresh():
    def versioned(_):
        data.data_version = data.trainer.current_epoch // 2
        return DataLoader(kit.blobs(seed=data.data_version), 16)

    on_blobs(monitor := MemorizationMonitor(), data=(data := kit.Growing(build=versioned)))
    assert (monitor.dynamics().visits == 1).all()


def rotating(done):
    """Lightning restarts a loader after a resume, so this one's first epoch starts at the batch that was next."""

    class Order(RandomSampler):
        start = 16 * (done % 6)

        def __iter__(self):
            start, self.start = self.start, 0
            return iter(range(start, 96))

    return DataLoader(data := TensorDataset(X, NOISY), 16, sampler=Order(data))


@pytest.mark.parametrize("step", [3, 8])
def test_resuming_in_mid_epoch(step):
    saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)
    options = {"reload_dataloaders_every_n_epochs": 0, "logger": False}
    on_blobs(whole := MemorizationMonitor(), saver, data=rotating(0), **options)
    on_blobs(
        resumed := MemorizationMonitor(), data=rotating(step), ckpt_path=f"saved/step={step}.ckpt", **options
    )
    assert (whole.dynamics().visits == 3).all()
    assert_same(resumed, whole)


def test_an_interrupted_fit_keeps_its_table():
    def fail(trainer, *_):
        if trainer.global_step == 14:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        on_blobs(monitor := MemorizationMonitor(), kit.hook("on_before_backward", fail), logger=False)
    assert (monitor.dynamics().visits == 2).all() and len(
        Path("nnlab_logs/version_0/label_issues.csv").read_text().splitlines()
    ) == 97


def test_a_failed_write_leaves_the_old_table_and_the_run(monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    Path("label_issues.csv").write_text("old")
    monkeypatch.setattr("lightning_nnlab._methods.labels.issue_table._cells", full_disk)
    with kit.our_warnings() as said:
        on_blobs(monitor := MemorizationMonitor(), logger=False)
    assert len(said) == 1 and "No space left" in said[0] and len(monitor.label_issues().index) == 96
    assert [path.read_text() for path in Path().glob("label_issues*")] == ["old"]


def test_the_critical_sample_ratio_says_when_it_has_no_data():
    with kit.our_warnings() as said:
        on_blobs(MemorizationMonitor(critical_sample_radius=0.1), max_epochs=1)
    assert len(said) == 1 and "needs validation data" in said[0]


def test_bad_arguments_and_asking_too_soon():
    with pytest.raises(TypeError, match="logits must be a name"):
        MemorizationMonitor(logits=3)
    with pytest.raises(ValueError, match="critical_sample_radius"):
        MemorizationMonitor(critical_sample_radius=-1)
    with pytest.raises(RuntimeError, match="no epoch has ended"):
        MemorizationMonitor().label_issues()


def _two_ranks(rank, root):
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    dist.init_process_group("gloo", f"file://{root}/store", timedelta(minutes=5), 2, rank)

    def run(data, *others, step=None, **options):
        model, monitor = kit.Net(linear), MemorizationMonitor()
        model.unpack = step or model.unpack
        options |= {
            "strategy": "ddp",
            "devices": 2,
            "plugins": [Launched()],
            "logger": False,
            "max_epochs": 3,
        }
        kit.fit(monitor, *others, model=model, data=data, **options)
        return monitor

    odd = DataLoader(TensorDataset(X[:95], NOISY[:95]), 8)
    found = {"padded": run(odd, ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1))}
    own = TensorDataset(*(part[rank : rank + 48] for part in (X, Y)))
    found["own"] = run(DataLoader(own, 8), use_distributed_sampler=False)
    found["same"] = run(odd, use_distributed_sampler=False)
    found["one rank mixes"] = run(odd, step=lambda batch: (batch[0], (batch[1] + rank) % 4))
    torch.save({name: monitor.state_dict() for name, monitor in found.items()}, f"rank{rank}.pt")


def test_two_ranks(tmp_path):
    mp.start_processes(_two_ranks, (str(tmp_path),), 2, start_method="fork")
    for rank in range(2):
        found = {}
        for name, state in torch.load(f"rank{rank}.pt", weights_only=True).items():
            found[name] = MemorizationMonitor()
            found[name].load_state_dict(state)
        for name in ("padded", "same"):  # nobody is lost, and nobody is counted twice
            issues = found[name].label_issues()
            assert found[name].dynamics().visits.tolist() == [3] * 95 and torch.equal(
                issues.given, NOISY[issues.index]
            )
        assert "sample_id=" in found["own"].findings[0].remedy
        assert "mixup" in found["one rank mixes"].findings[0].remedy

    # Rank 0's checkpoint in mid-epoch holds both ranks' batches.
    monitor = MemorizationMonitor()
    monitor.load_state_dict(
        torch.load("saved/step=8.ckpt", weights_only=True)["callbacks"]["MemorizationMonitor"]
    )
    monitor.state.tracker.end_epoch()
    assert monitor.dynamics().visits.bincount().tolist() == [0, 95 - 32, 32]
