"""Each row of a batch is matched to its own sample, or said to be unmatched. The user's code runs once."""

import dataclasses
import random

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate

from lightning_nnlab import LabelNoise, MemorizationMonitor, recommended_monitors
from lightning_nnlab._lightning.data.collate import Reordered, TracingCollate
from lightning_nnlab.functional import corrupt_labels
from tests import kit
from tests.conformance import promises

X, Y = kit.blobs().tensors


def sequences(count, classes, seed):
    """The first token is the same for all, as a tokeniser's is, and the second says which sample it is."""
    draw = random.Random(seed)
    tokens = [[1, 100 + at, *draw.choices(range(2, 9), k=draw.randrange(6))] for at in range(count)]
    return [(torch.tensor(x), draw.randrange(classes)) for x in tokens]


def padded(samples, batch_first=True):
    tokens, labels = zip(*samples, strict=True)
    return pad_sequence(tokens, batch_first), torch.tensor(labels), torch.tensor(list(map(len, tokens)))


def by_length(samples):
    return sorted(samples, key=lambda sample: -len(sample[0]))


def indexed_by_length(samples):
    tokens, labels, lengths = padded(samples)
    return [x[lengths.argsort(descending=True)] for x in (tokens, labels, lengths)]


COLLATES = {
    "pads": padded,
    "sorts a copy": lambda x: padded(by_length(x)),
    "sorts in place": lambda x: x.sort(key=lambda sample: len(sample[0])) or padded(x),
    "sorts the tensors": indexed_by_length,
    "sorts by label": lambda x: padded(sorted(x, key=lambda sample: sample[1])),
    "puts time first": lambda x: (lambda batch: (batch[0].T, *batch[1:], batch[0]))(
        padded(by_length(x), False)
    )[1:],
    "drops": lambda x: padded([sample for sample in x if len(sample[0]) > 3] or x),
    "repeats": lambda x: padded(x + x[::-1]),
    "reverses": lambda x: padded(x[::-1]),
}


@pytest.mark.parametrize("classes", [1, 2, 50])
@pytest.mark.parametrize("size", [1, 3, 32])
@pytest.mark.parametrize("name", COLLATES)
def test_rows_are_matched_by_their_content(name, size, classes):
    calls = []
    collate = TracingCollate(lambda samples: calls.append(1) or COLLATES[name](samples))
    for seed in range(8):
        result = collate(sequences(size, classes, seed))
        batch, order = result if type(result) is Reordered else (result, list(range(size)))
        tokens = batch[-1].T if name == "puts time first" else batch[0]
        assert order == (tokens[:, 1] - 100).tolist()
    assert len(calls) == 8


def tokenised(samples):
    """Nothing of the samples is in the batch as it stood."""
    texts, names = zip(*samples, strict=True)
    return torch.tensor([[len(x), int(x.split()[0])] for x in texts]), torch.tensor(
        ["abc".index(x) for x in names]
    )


def texts(seed, count=32):
    draw = random.Random(seed)
    return [(f"{at} " + "x" * draw.randrange(30), draw.choice("abc")) for at in range(count)]


def test_text_with_class_names():
    assert type(TracingCollate(tokenised)(texts(0))) is tuple
    in_place = TracingCollate(lambda x: x.sort(key=lambda sample: len(sample[0])) or tokenised(x))(texts(0))
    assert in_place.order == in_place.batch[0][:, 1].tolist()
    assert TracingCollate(lambda x: tokenised(by_length(x)))(texts(0)).order is None


def test_batches_that_never_show_their_order_are_not_trusted_for_long():
    collate = TracingCollate(lambda rows: (X[rows], Y[rows]))
    results = [collate(list(range(40, 72))) for _ in range(10)]
    assert type(results[0]) is tuple and results[-1].order is None


class Skipping(DataLoader):
    def __iter__(self):
        return (batch for number, batch in enumerate(super().__iter__()) if number != 2)

    def __len__(self):
        return super().__len__() - 1


class Prefetching(DataLoader):
    epochs = 0

    def __iter__(self):
        self.epochs += 1
        for x, y in reversed(list(super().__iter__())):
            yield x * 1, y.clone()


class Forgiving(DataLoader):
    def __iter__(self):
        batches = super().__iter__()
        for _ in range(len(batches)):
            try:
                yield next(batches)
            except KeyError:
                continue


class Shuffling(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            order = torch.randperm(len(batch[0]))
            batch[:] = [x[order] for x in batch]
            yield batch


class Independent(DataLoader):
    def __iter__(self):
        return (self.collate_fn([self.dataset[at] for at in rows][::-1]) for rows in self.batch_sampler)


def failing_for_sample_7(samples):
    batch = default_collate(samples)
    return {}["sample 7"] if 7 in kit.indices_of(batch[0]) else batch


def noisy_and_shuffled(samples):
    (x, y), order = default_collate(samples), torch.randperm(len(samples))
    return (x + 1e-5)[order], y[order]


LOADERS = {
    "skips": (lambda data: Skipping(data, 16, True), True),
    "prefetches": (lambda data: Prefetching(data, 16, True), True),
    "forgives": (lambda data: Forgiving(data, 16, True, collate_fn=failing_for_sample_7), True),
    "shuffles rows": (lambda data: Shuffling(data, 16, True), False),
    "iterates alone": (lambda data: Independent(data, 16, True), False),
    "hides the order": (lambda data: DataLoader(data, 16, True, collate_fn=noisy_and_shuffled), False),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_score_lands_on_its_own_sample_or_on_none(name):
    (build, is_matched), monitor, outcomes = LOADERS[name], MemorizationMonitor(), []
    labels = torch.randint(4, (96,), generator=torch.Generator().manual_seed(0))
    for callbacks in ([], [monitor]):
        promises.seed_everything()
        module, loader = kit.Net(), build(TensorDataset(X, labels))
        with kit.our_warnings() as said:
            kit.fit(*callbacks, model=module, data=loader, max_epochs=3, reload_dataloaders_every_n_epochs=0)
        outcomes.append((kit.weights(module), getattr(loader, "epochs", 0)))
    promises.assert_identical(*outcomes)
    if is_matched:
        issues = monitor.label_issues()
        seen = issues.given >= 0
        assert not said and seen.sum() > 80 and torch.equal(issues.given[seen], labels[issues.index[seen]])
    else:
        assert len(said) == 1 and "cannot be matched" in said[0] and "sample_id=" in said[0]


def test_workers_that_the_user_has_started_are_not_restarted():
    outcomes = []
    for callbacks in ([], recommended_monitors()):
        promises.seed_everything()
        module, loader = kit.Net(), DataLoader(kit.blobs(), 16, True, num_workers=1, persistent_workers=True)
        next(iter(loader))
        with kit.our_warnings():
            kit.fit(*callbacks, model=module, data=loader, max_epochs=2)
        outcomes.append(kit.weights(module))
    promises.assert_identical(*outcomes)


def test_a_monitor_does_not_have_the_data_loaded_again():
    class Early(kit.Growing):
        loads = 0

        def setup(self, stage):
            assert self.trainer.estimated_stepping_batches

        def train_dataloader(self):
            self.loads += 1
            return DataLoader(kit.blobs(), 16, shuffle=True)

    kit.fit(monitor := MemorizationMonitor(), data=(data := Early()), reload_dataloaders_every_n_epochs=0)
    assert data.loads == 1 and (monitor.dynamics().visits == 5).all()


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: torch.Tensor
    y: torch.Tensor


class Plain:
    def __init__(self, x, y):
        self.x, self.y, self.me = x, y, self


class Slotted:
    __slots__ = ("x", "y")

    def __init__(self, x, y):
        self.x, self.y = x, y


FORMS = {
    "index last": (lambda x, y, i: (x, y, i), lambda b: (b[0], b[1]), {}),
    "index second": (lambda x, y, i: (x, i, y), lambda b: (b[0], b[2]), {}),
    "ids of its own": (lambda x, y, i: (x, 1000 + 7 * i, y), lambda b: (b[0], b[2]), {}),
    "frozen": (lambda x, y, i: Frozen(x, y), lambda b: (b.x, b.y), {}),
    "plain object": (lambda x, y, i: Plain(x, y), lambda b: (b.x, b.y), {}),
    "slots": (lambda x, y, i: Slotted(x, y), lambda b: (b.x, b.y), {}),
    "function": (lambda x, y, i: (x, y * 0, y), lambda b: (b[0], b[2]), {"target": lambda b: b[2]}),
    "function of a column": (
        lambda x, y, i: (x, torch.stack([i, y], 1)),
        lambda b: (b[0], b[1][:, 1]),
        {"target": lambda b: b[1][:, 1], "sample_id": lambda b: b[1][:, 0]},
    ),
}


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("name", FORMS)
def test_batches_of_any_form(name, shuffle):
    form, read, arguments = FORMS[name]

    class Module(kit.Net):
        def transfer_batch_to_device(self, batch, *_):
            return batch

        def unpack(self, batch):
            return read(batch)

    data = Subset(TensorDataset(X, Y, torch.arange(96)), range(96))
    loader = DataLoader(data, 4, shuffle, collate_fn=lambda samples: form(*default_collate(samples)))
    noise, monitor, spy = LabelNoise(0.3, **arguments), MemorizationMonitor(**arguments), kit.Spy()
    if (
        name == "index second" and not shuffle
    ):  # the first batch is the same in both fields, and has been edited
        with pytest.raises(ValueError, match="Pass target=2"):
            kit.fit(noise, model=Module(), data=loader)
        return
    with kit.our_warnings() as said:
        kit.fit(noise, monitor, spy, model=Module(), data=loader, max_epochs=2)
    noisy, issues = corrupt_labels(Y, 0.3), monitor.label_issues()
    assert not said and spy.labels == {at: {y} for at, y in enumerate(noisy.tolist())}
    assert torch.equal(issues.given, noisy[issues.index]) and torch.equal(Y, torch.arange(96) % 4)


def test_string_ids_from_a_function():
    class Stream(IterableDataset):
        def __iter__(self):
            return ((X[at], Y[at], f"photos/{at}.png") for at in range(96))

    monitor = MemorizationMonitor(sample_id=lambda batch: [x.removeprefix("photos/") for x in batch[2]])
    kit.fit(monitor, data=DataLoader(Stream(), 16), max_epochs=2)
    issues = monitor.label_issues()
    assert issues.given.tolist() == [int(name.removesuffix(".png")) % 4 for name in issues.id]


def test_label_noise_refuses_a_function_that_makes_a_copy():
    with pytest.raises(ValueError, match="not a copy"):
        kit.fit(LabelNoise(0.3, 4, target=lambda batch: batch[1] + 0))
