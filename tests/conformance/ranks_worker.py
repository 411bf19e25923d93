"""What each process of `test_ranks.py` runs. One launch covers every strategy, as starting processes is slow."""

import os
import socket
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import TensorBoardLogger
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from pytorch_lightning.utilities import rank_zero_only
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from lightning_nnlab import Retrain, ShrinkAndPerturb
from lightning_nnlab._torch.modules import named_layers
from lightning_nnlab._torch.ranks import RollCall
from lightning_nnlab._torch.sharded import full_tensor
from tests import kit
from tests.conformance import promises
from tests.conformance.catalogue import CALLBACKS, INTERVENTIONS, MONITORS, build

GLOBAL_BATCH = 24


class Launched(LightningEnvironment):
    creates_processes_externally = True


class CPUFSDP(FSDPStrategy):
    """Lightning refuses the stock class on a CPU."""

    def _setup_model(self, model):
        return FSDP(
            model, device_id=torch.device("cpu"), mixed_precision=self.mixed_precision_config, **self.kwargs
        )

    def lightning_module_state_dict(self):
        """Not offloaded: torch 2.9 frees a CPU tensor that it has "moved" to the CPU, and crashes."""
        return self.model.state_dict()


def units(module, recurse, **_):
    return recurse or isinstance(module, nn.Conv2d)


class Sharded(kit.Net):
    def configure_model(self):
        if self.trainer.world_size > 1 and not hasattr(self.net, "reshard"):
            for part in (self.net[0], self.net[3], self.net):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])


class Flat(kit.Net):
    def configure_optimizers(self):
        return self.make_optimizers(self.trainer.model)


STRATEGIES = {
    "ddp": (lambda world: DDPStrategy(), kit.Net),
    "fsdp": (lambda world: CPUFSDP(auto_wrap_policy=units, use_orig_params=True), kit.Net),
    "fsdp_flat": (lambda world: CPUFSDP(auto_wrap_policy=units, use_orig_params=False), Flat),
    "fsdp2": (lambda world: ModelParallelStrategy(world, 1, save_distributed_checkpoint=False), Sharded),
}


SAVING = ["ddp", "fsdp", "fsdp2"]  # Lightning cannot save an optimiser of flat parameters


class Unsynced(kit.Net):
    def log(self, *args, **kwargs):
        pass


def still(module):
    """An optimiser that changes nothing, so that only the callbacks move the weights."""
    return torch.optim.SGD(module.parameters(), 0.0)


class FullWeights(pl.Callback):
    """Reads the weights as the last training step's forward pass used them."""

    def on_train_batch_start(self, trainer, pl_module, *_):
        self.found, self.hooks = {}, []
        for name, layer in named_layers(pl_module).items():
            if hasattr(layer, "reset_parameters"):
                self.hooks.append(layer.register_forward_pre_hook(lambda x, _, name=name: self.read(name, x)))

    def read(self, name, layer):
        self.found[name] = full_tensor(layer.weight).clone()

    def on_train_batch_end(self, *_):
        for hook in self.hooks:
            hook.remove()


def fit(folder, world, strategy, callbacks, *others, optimizers=kit.sgd, data=None, **options):
    make, module = STRATEGIES[strategy] if world > 1 else (None, kit.Net)
    if world > 1:
        options |= {"strategy": make(world), "devices": world, "plugins": [Launched()]}
    spy, reader = kit.Spy(), FullWeights()
    logger = TensorBoardLogger(folder, name="", version="", default_hp_metric=False)
    if data is None:
        data = kit.Growing((24, 24, 48, 48, 72), build=lambda x: loader(x, world))
    options = {"logger": logger, "model": module(optimizers=optimizers), "data": data} | options
    trainer = kit.fit(*callbacks, spy, reader, *others, **options)
    return {
        "logs": str(folder),
        "weights": getattr(reader, "found", None),
        "left": {
            name: full_tensor(x).clone() for name, x in trainer.strategy.lightning_module_state_dict().items()
        },
        "labels": dict(spy.labels),
        "rates": spy.first_rates(),
        "states": {callback.name: callback.state_dict() for callback in callbacks},
        "metrics": {tag: float(value) for tag, value in trainer.callback_metrics.items()},
        "hooks": promises.traces(trainer, trainer.lightning_module)["hooks"],
    }


def heavy_steps(module):
    return torch.optim.Adam(module.parameters(), 0.02)


def loader(data, world):
    """Each step's global batch is the same on any number of ranks."""
    sampler = torch.utils.data.DistributedSampler(data, shuffle=False) if world > 1 else None
    return DataLoader(data, GLOBAL_BATCH // world, sampler=sampler)


on_two_ranks = partial(loader, world=2)


class UnevenStream(IterableDataset):
    def __iter__(self):
        rank = dist.get_rank()
        for index in range(rank, 40 + 32 * rank, 2):
            yield *kit.blobs()[index], f"sample-{index}"


class Split(kit.Net):
    def configure_model(self):
        parallelize_module(
            self.net[-1], self.device_mesh["tensor_parallel"], ColwiseParallel(output_layouts=Replicate())
        )

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, foreach=False)


def tensor_parallel_outcomes():
    """What each callback says about a set-up that the suite does not cover."""
    outcomes = {}
    for callback in build(*CALLBACKS):
        options = {
            "strategy": ModelParallelStrategy(1, 2),
            "devices": 2,
            "plugins": [Launched()],
            "logger": False,
        }
        try:
            kit.fit(callback, model=Split(), max_epochs=1, **options)
            outcomes[callback.name] = str(callback.findings)
        except RuntimeError as error:
            outcomes[callback.name] = str(error)
    return outcomes


def nights(folder, world, strategy):
    """The deployed weights after two nights, the same if the second is resumed, and the steps of an idle third."""

    def night(size, name, path=None):
        saver = ModelCheckpoint(folder / name, "{epoch}", save_top_k=-1)
        data = loader(Subset(kit.blobs(), range(size)), world), loader(kit.blobs(48, seed=1), world)
        callbacks = [Retrain(epochs=2), *build(*MONITORS)]
        options = {"data": data, "max_epochs": 2, "ckpt_path": path and folder / path}
        result = fit(folder / "logs", world, strategy, callbacks, saver, **options)
        if not result["rates"]:
            return 0
        saved = torch.load(saver.best_model_path, weights_only=True)
        return {"saved": saved["state_dict"], "left": result["left"], "state": saved["callbacks"]["Retrain"]}

    night(48, "first")
    night(72, "second", "first/epoch=1.ckpt")
    whole = night(96, "third", "second/epoch=3.ckpt")
    return whole, night(96, "again", "third/epoch=4.ckpt"), night(96, "idle", "third/epoch=5.ckpt")


def scenarios(root, rank, world):
    """Yields each scenario's name and result."""

    def run(name, strategy, *args, **options):
        return name, fit(root / name, world, strategy, *args, **options)

    for strategy in STRATEGIES if world > 1 else ["single"]:
        torch.manual_seed(100 + rank)
        yield run(f"event-{strategy}", strategy, build("ShrinkAndPerturb"), optimizers=still)
        if world == 2:  # before any forward pass
            at_start = [ShrinkAndPerturb(0.5, 0.0, when="fit_start")]
            yield run(
                f"start-{strategy}",
                strategy,
                at_start,
                optimizers=still,
                num_sanity_val_steps=0,
                max_epochs=1,
            )
        if world == 3:
            continue
        # Retrain's losses pass through BatchNorm, and so depend a little on the local batch.
        exact = [name for name in CALLBACKS if name != "Retrain"]
        yield run(f"still-{strategy}", strategy, build(*exact), optimizers=still)
        yield run(f"retrain-{strategy}", strategy, build("Retrain"), optimizers=heavy_steps)
        folder = root / f"saved-{strategy}"
        saver = ModelCheckpoint(folder, "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
        yield run(
            f"all-{strategy}", strategy, build(*CALLBACKS), *([] if strategy == "fsdp_flat" else [saver])
        )
        if world == 2:
            yield run(f"unwatched-{strategy}", strategy, build(*INTERVENTIONS))
        if strategy in SAVING:
            yield run(f"resumed-{strategy}", strategy, build(*CALLBACKS), ckpt_path=folder / "epoch=2.ckpt")
            yield run(f"bf16-{strategy}", strategy, build(*CALLBACKS), precision="bf16-mixed")
        if strategy in SAVING:
            yield f"nights-{strategy}", nights(root / f"nights-{strategy}", world, strategy)
    if world != 2:
        return

    # Lightning adds a shuffling DistributedSampler, which pads 25 and 47 samples to even counts.
    yield run("padded", "ddp", build(*CALLBACKS), data=kit.Growing((25, 47), lambda x: DataLoader(x, 8)))

    shrink = ShrinkAndPerturb(when=[99])
    ask = kit.hook("on_train_batch_end", lambda t, *_: rank == 1 and t.global_step == 3 and shrink.trigger())
    yield run("one-rank-triggers", "ddp", [shrink], ask)

    # Each rank holds its own part, only rank 1's grows, and their validation sets differ in length.
    parts = kit.Growing((16, 16, 16 + 8 * rank), lambda x: DataLoader(Subset(x, range(rank, len(x))), 12))
    parts.val_dataloader = lambda: DataLoader(kit.blobs(8 + 40 * rank, seed=1), 8)
    yield run(
        "own-parts", "ddp", build(*CALLBACKS), data=parts, model=Unsynced(), use_distributed_sampler=False
    )

    callbacks = build(*CALLBACKS, LabelNoise={"sample_id": 2, "target": 1})
    options = {"max_steps": 12, "max_epochs": -1, "reload_dataloaders_every_n_epochs": 0}
    yield run(
        "uneven-streams", "ddp", callbacks, data=DataLoader(UnevenStream(), 4), model=Unsynced(), **options
    )

    def dealt_anew(_):
        epoch = dealt.trainer.current_epoch
        order = torch.randperm(48, generator=torch.Generator().manual_seed(epoch)) + 4 * (epoch >= 2)
        return DataLoader(TensorDataset(*kit.blobs()[order[rank::2]]), 12)

    dealt = kit.Growing(build=dealt_anew)
    options = {"data": dealt, "max_epochs": 4, "use_distributed_sampler": False}
    yield run("dealt-anew", "ddp", build("ShrinkAndPerturb", "WarmStartMonitor"), **options)

    calls, counts = [], []
    note = kit.hook("on_train_batch_end", lambda *_: counts.append(len(calls)))
    with pytest.MonkeyPatch.context() as patch:
        for owner, name in ((dist, "all_reduce"), (dist, "all_gather_object"), (RollCall, "meet")):
            real = getattr(owner, name)
            patch.setattr(owner, name, lambda *a, real=real, **k: (calls.append(real), real(*a, **k))[1])
        callbacks = build("ShrinkAndPerturb", "Retrain", "WarmStartMonitor", "LabelNoise")
        run("quiet", "ddp", callbacks, note, data=loader(kit.blobs(), 2), model=Unsynced(), max_epochs=1)
    yield "collectives", counts

    yield "tensor-parallel", tensor_parallel_outcomes()

    gathered = []
    original = FSDP.summon_full_params

    def counting(module, **options):
        gathered.append(options.get("recurse", True))
        return original(module, **options)

    FSDP.summon_full_params = staticmethod(counting)
    fit(root / "units", world, "fsdp", build("ShrinkAndPerturb"))
    FSDP.summon_full_params = staticmethod(original)
    yield "gathered", gathered


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def join(rank, world, port):
    """Meet the other ranks on loopback, through the kind of store that Lightning's own launch makes."""
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    rank_zero_only.rank = rank
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", timedelta(minutes=2), world, rank)


def main(root, rank, world, port):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    root = Path(root)
    os.chdir(root)
    if world > 1:
        join(rank, world, port)
    torch.save(dict(scenarios(root, rank, world)), root / f"rank{rank}.pt")
