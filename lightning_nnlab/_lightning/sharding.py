"""Editing parameters that FSDP has sharded, without gathering the whole model."""

import sys
from collections.abc import Iterator
from typing import Any, cast

from pytorch_lightning import Trainer
from torch import nn

from lightning_nnlab._torch import sharded
from lightning_nnlab._torch.ranks import check_in


def is_sharded(trainer: Trainer) -> bool:
    return sharded.is_sharded(cast(nn.Module, trainer.model))


def reshard(trainer: Trainer) -> None:
    """After validation FSDP2 leaves gathered copies in place of some parameters, and edits to those are lost."""
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        for unit in [x for x in trainer.lightning_module.modules() if isinstance(x, fsdp.FSDPModule)]:
            unit.reshard()


def editable(trainer: Trainer, layers: dict[str, nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """Yield each layer while its own parameters have their full shape and edits to them last.

    Under FSDP2 they are DTensors. FSDP1 gathers one unit at a time, so all ranks must iterate together.
    """
    reshard(trainer)
    units = sharded.fsdp1_units(cast(nn.Module, trainer.model))
    for outermost in units[:1]:
        check_in()
        outermost.check_is_root()  # before any forward pass, FSDP1 takes the first unit used for the root
    owners = {id(x): unit for unit in units for x in unit.modules()}  # the innermost wins
    groups: dict[Any, list[tuple[str, nn.Module]]] = {}
    for name, layer in layers.items():
        groups.setdefault(owners.get(id(layer)), []).append((name, layer))
    for unit, members in groups.items():
        if unit is None:
            yield from members
        else:
            check_in()
            with unit.summon_full_params(unit, recurse=False, writeback=True):
                yield from members
