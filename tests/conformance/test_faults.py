"""A fault anywhere in a monitor's code switches that monitor off, with one message, and the fit goes on unchanged."""

import os
import sys
import warnings
from contextlib import nullcontext
from datetime import timedelta

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.utils.data import DataLoader, default_collate

from lightning_nnlab import BatchNormMonitor, WarmStartMonitor
from lightning_nnlab._report import charts
from lightning_nnlab._torch import ranks
from tests import kit
from tests.conformance import faults, promises, ranks_worker
from tests.conformance.catalogue import MONITORS, build

pytestmark = pytest.mark.skipif(
    sys.version_info < (3, 11), reason="functions are found by their qualified names"
)

# Entering these cannot be guarded. They are the guards, or do nothing but call a guard and the user's code.
ENTRANCES = {
    *("Monitor._hook", "Monitor._catching", "Monitor.guard", "SampleTap.guard"),
    *("ValidationTap.guard", "ValidationTap._reset"),
    *("Monitor._open_roll_call", "RollCall.__init__", "_all_gather"),
    *("NNLabCallback.state_key", "NNLabCallback.name", "SampleTap._process_dataloader"),
    *(f"LoaderStandIn.__{x}__" for x in ("class", "getattr", "setattr", "len", "iter")),
    *("IndexedLoader.open", "IndexedLoader._open_library_iterator", "_NotingSampler.__iter__"),
    *(f"{kind}.__{x}__" for kind in ("_Drawing", "_Delivery") for x in ("init", "next")),
    *(f"{kind}.__call__" for kind in ("TracingCollate", "Patch", "_Listener")),
    *("_before", "SignalTrace.around"),
    *("LayerFollower._hook.<locals>.enter", "LayerFollower._hook.<locals>.leave"),
    *("Capture.inputs.<locals>.hook", "SignalTrace.__torch_function__"),
}
# If the code that puts something back is never entered, that thing is not put back.
RESTORERS = {
    "_refill",
    "_rebind",
    "SampleTap.remove",
    "LayerFollower._withdraw",
    "LayerFollower._unhook",
    "_remove",
}


@pytest.fixture(autouse=True, scope="module")
def quick_pictures():
    """Rendering would take most of these hundreds of fits."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(charts, "draw", lambda panels: np.zeros((4, 4, 3), np.uint8))
        yield


def targets(counts):
    """Each named function, and a call of it in the middle of the fit."""
    names = {place: place.partition(".")[2] for place in counts if not place.endswith(">")}
    return {
        place: (counts[place] + 1) // 2 for place, name in names.items() if name not in ENTRANCES | RESTORERS
    }


def fit(monitors, around=None, module=kit.Net, **options):
    promises.seed_everything()
    model = module(promises.with_dropout)
    data = kit.Growing(
        (32, 48), lambda x: DataLoader(x, 16, shuffle=True, collate_fn=lambda x: default_collate(x))
    )
    trainer = kit.trainer(
        *monitors, max_epochs=2, num_sanity_val_steps=0, enable_checkpointing=True, **options
    )
    with kit.our_warnings() as said, around or nullcontext() as seen:
        trainer.fit(model, data)
    return (promises.everything(model), promises.random_state(), promises.traces(trainer, model)), said, seen


def switched_off(monitors):
    return [monitor.name for monitor in monitors if "not_measured" in [x.kind for x in monitor.findings]]


@pytest.mark.parametrize("share", range(4))
def test_a_fault_in_any_function(share):
    bare, *_ = fit([])
    fit(build(*MONITORS))  # what is cached is entered only in the first fit
    _, said, counts = fit(build(*MONITORS), faults.counting())
    chosen = list(targets(counts).items())
    assert not said and len(chosen) > 300
    for place, call in chosen[share::4]:
        outcome, said, seen = fit(monitors := build(*MONITORS), faults.failing(place, call))
        assert len(seen) == call and len(said) == 1 and len(switched_off(monitors)) == 1, (place, said)
        assert switched_off(monitors)[0] in said[0], place
        promises.assert_identical(outcome[0], bare[0])
        assert outcome[1:] == bare[1:], place


@pytest.mark.parametrize("hook", [name for name in vars(pl.Callback) if name.startswith("on_")])
def test_a_fault_in_a_hook_that_a_subclass_adds(hook):
    calls = []

    def fail(*args, **kwargs):
        calls.append(hook)
        raise ZeroDivisionError

    monitor = type("Mine", (BatchNormMonitor,), {hook: fail})()
    _, said, _ = fit([monitor])
    assert len(calls) == len(said) == len(switched_off([monitor])) <= 1


def test_a_monitor_that_failed_works_again_in_the_next_fit():
    fit(
        monitors := build("BatchNormMonitor"),
        faults.failing("monitor.BatchNormMonitor.measure", 1),
    )
    assert switched_off(monitors)
    fit(monitors)
    assert not switched_off(monitors)


class Mine(Exception):
    pass


@pytest.mark.parametrize("where", ["step", "layer", "backward", "dataset", "collate", "sampler"])
def test_the_users_own_exceptions_pass_through(where):
    error = Mine(where)

    def fail(place, value=None):
        if place == where:
            raise error
        return value

    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 96

        def __getitem__(self, index):
            return fail("dataset", kit.blobs()[index])

    class Order(torch.utils.data.SequentialSampler):
        def __iter__(self):
            return (fail("sampler", index) for index in range(96))

    class Failing(kit.Net):
        def loss(self, batch):
            (loss := super().loss(fail("step", batch))).register_hook(lambda x: fail("backward", x))
            return loss

    module = Failing()
    module.net[3].register_forward_hook(lambda *_: fail("layer"))
    loader = DataLoader(
        Data(), 16, sampler=Order(Data()), collate_fn=lambda x: fail("collate", default_collate(x))
    )
    with kit.our_warnings() as said, pytest.raises(Mine) as caught:
        kit.fit(*build(*MONITORS), model=module, data=loader)
    assert caught.value is error and not said


class Communicating(kit.Net):
    """Fails on rank 1, before its all-reduce, in any pass that is not a real step."""

    def training_step(self, batch, batch_idx):
        if self.global_rank == 1 and "manual_backward" in vars(self):
            raise torch.OutOfMemoryError("CUDA out of memory")
        dist.all_reduce(torch.ones(1))
        return self.loss(batch)


def on_each_rank(rank, root, port):
    warnings.simplefilter("ignore")
    os.chdir(root)
    ranks_worker.join(rank, 2, port)
    found = {}
    for name in ("ddp", "fsdp2"):
        strategy, module = ranks_worker.STRATEGIES[name]

        def run(monitors, around=None, strategy=strategy, module=module):
            options = {
                "strategy": strategy(2),
                "devices": 2,
                "plugins": [ranks_worker.Launched()],
                "logger": False,
            }
            outcome, said, seen = fit(monitors, around, module, **options)
            return [ranks_worker.full_tensor(x) for x in outcome[0][0].values()], said, seen

        bare, *_ = run([])
        counts = ranks.gather(run(build(*MONITORS), faults.counting())[2])[1]
        # The monitors' own methods, which between them stand before, between and after all the collectives.
        own = [
            x for x in targets(counts).items() if "Monitor." in x[0] or os.environ.get("NNLAB_EVERY_FAULT")
        ]
        for number, (place, call) in enumerate(own if name == "ddp" else own[::4]):
            failing = faults.failing(place, call) if rank == (number % 4 > 0) else None
            weights, said, seen = run(monitors := build(*MONITORS), failing)
            same = all(map(torch.equal, weights, bare))
            found[name, place] = same, switched_off(monitors), len(said), seen and len(seen) == call
    ranks._PATIENCE = timedelta(seconds=1)
    torch.save(found, f"{rank}.pt")
    options = {"strategy": ranks_worker.DDPStrategy(), "devices": 2, "plugins": [ranks_worker.Launched()]}
    try:
        fit([WarmStartMonitor()], module=Communicating, logger=False, **options)
    except ranks.RanksApart as error:
        torch.save(str(error), "apart.pt")
    except RuntimeError:  # rank 1 has gone
        pass


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("faults")
    mp.start_processes(on_each_rank, (root, ranks_worker.free_port()), 2, start_method="fork")
    return root


@pytest.mark.xdist_group("faults")
def test_a_fault_on_one_rank_switches_the_monitor_off_on_both(folder):
    first, second = (torch.load(folder / f"{rank}.pt") for rank in range(2))
    assert sum(bool(x[3] or second[key][3]) for key, x in first.items()) > 80
    for key, (same, off, messages, _) in first.items():
        assert same and second[key][0], key
        if "_end_run" not in key[1] and "teardown" not in key[1]:  # by then there is nothing left to agree on
            assert (messages, second[key][2]) == (len(off), 0) and off == second[key][1], key
            assert len(off) == bool(first[key][3] or second[key][3]), key


@pytest.mark.xdist_group("faults")
def test_a_rank_that_cannot_finish_a_pass_that_communicates_says_so_and_does_not_hang(folder):
    assert "rank 1 failed with OutOfMemoryError" in torch.load(folder / "apart.pt")
