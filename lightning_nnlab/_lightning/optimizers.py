"""Putting optimisers and their schedules back as `configure_optimizers` made them."""

from collections.abc import Collection, Iterator
from copy import deepcopy
from typing import Any

from pytorch_lightning import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_nnlab._lightning.schedules import Rehearsal
from lightning_nnlab._torch.internals import FLAT_PARAMETER
from lightning_nnlab._torch.modules import named_layers


def parameters(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def untrained(trainer: Trainer) -> list[Tensor]:
    """Parameters that no optimiser holds, such as a teacher's. Training would never repair a change to them."""
    held = {id(parameter) for optimizer in trainer.optimizers for parameter in parameters(optimizer)}
    return [x for x in trainer.lightning_module.parameters() if held and id(x) not in held]


def untouched(model: nn.Module, changed: Collection[str]) -> set[int]:
    """The `id` of each parameter known to be outside `changed`. FSDP1's flat ones may hold anything."""
    changed = set(changed)
    named = [
        (f"{name}.{key}".lstrip("."), parameter)
        for name, layer in named_layers(model).items()
        for key, parameter in layer.named_parameters(recurse=False)
        if key != FLAT_PARAMETER
    ]
    return {id(parameter) for _, parameter in named} - {
        id(parameter) for name, parameter in named if name in changed
    }


def rates(trainer: Trainer) -> list[float]:
    return [float(group.get("lr") or 0) for x in trainer.optimizers for group in x.param_groups]


def set_option(group: dict[str, Any], key: str, value: Any) -> None:
    """A tensor is filled in place, since a compiled or captured optimiser holds on to it."""
    if isinstance(group.get(key), Tensor):
        group[key].fill_(value)
    else:
        group[key] = value


def schedulers(trainer: Trainer, optimizer: Optimizer) -> list[Any]:
    return [x.scheduler for x in trainer.lr_scheduler_configs if x.scheduler.optimizer is optimizer]


class InitialOptimizerState:
    """A record taken in `on_fit_start`, where even a resumed fit still has its optimisers as they were built."""

    def __init__(self, trainer: Trainer) -> None:
        self._states: dict[int, Any] = {}
        self._options: dict[Optimizer, list[dict[str, Any]]] = {}
        self._schedules: dict[Any, dict[str, Any]] = {}
        self._rehearsals: dict[Any, Rehearsal] = {}
        self.note_new(trainer)

    def note_new(self, trainer: Trainer) -> None:
        """Record each optimiser when it is first seen, before its first step. The module may replace one in mid-fit."""
        if list(self._options) == trainer.optimizers:
            return
        for optimizer in (x for x in trainer.optimizers if x not in self._options):
            for parameter in parameters(optimizer):
                self._states[id(parameter)] = deepcopy(optimizer.state.get(parameter))
            self._options[optimizer] = [
                {k: deepcopy(v) for k, v in group.items() if k not in ("params", "param_names")}
                for group in optimizer.param_groups
            ]
            for scheduler in schedulers(trainer, optimizer):
                self._schedules[scheduler] = deepcopy(scheduler.state_dict())
                self._rehearsals[scheduler] = Rehearsal(trainer, scheduler)
        self._options = {optimizer: self._options[optimizer] for optimizer in trainer.optimizers}

    def options(self, optimizer: Optimizer) -> list[dict[str, Any]]:
        """Each group's rate, momentum and so on."""
        return self._options[optimizer]

    def rehearsal(self, scheduler: Any) -> Rehearsal:
        return self._rehearsals[scheduler]

    def clear_state(self, optimizer: Optimizer, keep: Collection[int]) -> None:
        """Forget moments and step counts, except for the parameters whose `id` is in `keep`."""
        for parameter in [p for p in optimizer.state if isinstance(p, Tensor) and id(p) not in keep]:
            if self._states.get(id(parameter)):  # Adagrad fills its state when it is built
                optimizer.state[parameter] = deepcopy(self._states[id(parameter)])
            else:
                del optimizer.state[parameter]
        for inner in vars(optimizer).values():  # ZeRO, SAM and Lookahead keep the real optimiser inside
            if isinstance(inner, Optimizer):
                self.clear_state(inner, keep)

    def restart_schedule(self, trainer: Trainer, optimizer: Optimizer) -> bool:
        """Restart one optimiser's schedule, and say whether that was done. SWA's own is left to run."""
        own = schedulers(trainer, optimizer)
        if any(scheduler not in self._schedules for scheduler in own):
            return False
        for scheduler in own:
            scheduler.load_state_dict(deepcopy(self._schedules[scheduler]))
        # Groups added since, as by BackboneFinetuning, have no first value and stay with whoever added them.
        for group, options in zip(optimizer.param_groups, self._options[optimizer], strict=False):
            for key, value in options.items():
                set_option(group, key, deepcopy(value))
        return True
