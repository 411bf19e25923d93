"""What counts as new data, without a fit."""

from types import SimpleNamespace

import pytest
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler

from lightning_nnlab._lightning.data.arrival import Arrivals, DataRecord


class Samples(list):
    pass


def loader(size, version=None, **options):
    data = Samples(range(size))
    if version is not None:
        data.data_version = version
    return DataLoader(Subset(data, range(size)), **options)


def trainer_with(*loaders, reloads=1):
    loop = SimpleNamespace(
        _combined_loader=SimpleNamespace(flattened=list(loaders)),
        _data_fetcher=object(),
        epoch_loop=SimpleNamespace(batch_idx=0),
    )
    return SimpleNamespace(
        fit_loop=loop, world_size=1, is_global_zero=True, reload_dataloaders_every_n_epochs=reloads
    )


@pytest.mark.parametrize(
    ("loads", "expected"),
    [
        ([[loader(4)], [loader(4)], [loader(5)], [loader(5)]], [0, 0, 1, 0]),
        ([[loader(8)], [loader(4)], [loader(6)]], [0, 0, 1]),
        ([[loader(4, "a")], [loader(4, "a")], [loader(4, "b")], [loader(3, "c")]], [0, 0, 1, 1]),
        ([[loader(4), loader(2)], [loader(4), loader(3)]], [0, 1]),
        ([[loader(9, sampler=SubsetRandomSampler(range(n)))] for n in (3, 3, 5)], [0, 0, 1]),
    ],
)
@pytest.mark.parametrize("resumes", [False, True])
def test_growth_and_a_new_version_arrive_once(loads, expected, resumes):
    arrivals, record, seen = Arrivals(pytest.fail), DataRecord(), []
    for loaders in loads:
        trainer = trainer_with(*loaders)
        arrivals = Arrivals(pytest.fail) if resumes else arrivals
        seen.append(sum(arrivals.check(trainer, record)[0] for _ in range(3)))
    assert seen == expected


def test_growth_that_was_never_reloaded_is_named_and_is_no_arrival():
    said, data, record = [], [0, 1], DataRecord()
    arrivals, trainer = Arrivals(lambda text, _: said.append(text)), trainer_with(DataLoader(data), reloads=0)
    arrivals.check(trainer, record)
    data.append(2)
    assert arrivals.check(trainer, record) == (False, False) and "from 2 to 3" in said[0]
