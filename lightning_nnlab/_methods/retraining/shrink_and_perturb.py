"""Shrink and perturb the weights when new data arrives."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, Literal

from pytorch_lightning import Trainer
from torch import nn

from lightning_nnlab._lightning import optimizers, sharding
from lightning_nnlab._methods.retraining.restart import Restarting
from lightning_nnlab._methods.retraining.shrink import (
    PERTURB,
    SHRINK,
    Noise,
    check_arguments,
    default_shrink,
    shrink_layers_,
)
from lightning_nnlab._torch.checks import check_bool, check_int
from lightning_nnlab._torch.internals import BatchNorm
from lightning_nnlab._torch.modules import Selector, listing
from lightning_nnlab._torch.random_state import derive_seed

_GENTLE = 0.95  # a periodic event that keeps this much is a regulariser, not the start of a new round


class ShrinkAndPerturb(Restarting):
    """Set θ ← shrink·θ + perturb·noise when new data arrives, so that a warm start generalises like a fresh one.

    Ash & Adams 2020, arXiv 1910.08475. An event comes just before a training step, and starts a new round:
    the optimiser state is cleared, the schedule restarts, and BatchNorm forgets its old statistics.

    Args:
        shrink: The share of each weight that is kept. The default is 0.3, or 0.6 for a transformer, and leaves
            pretrained layers alone.
        perturb: The scale of the noise. The default is 0.01, and none for the layers that are left alone.
        noise: `"init"` is a fresh initialisation of each layer, `"gaussian"` is N(0, 1). A function either
            initialises the one module that it is given, or takes no argument and builds a new model.
        when: `"new_data"`: samples have been added, removed or relabelled, or a `data_version` has changed.
            `"fit_start"`: each fit that is not a plain resume. A list: at the start of those epochs.
        every_n_train_steps: Fire after each n optimiser steps instead, as a regulariser.
        modules: Name patterns or module types. The default is the whole model. Layers named here are shrunk
            even if they are pretrained.
        reset_optimizer: Clear the optimiser's state. The default is yes, except for a regulariser that keeps
            at least 0.95.
        restart_schedule: Put the learning rates and their schedules back to the start. The same default.
        sample_id: The key or position of an id in each sample, or a function of the batch that returns the ids.
        seed: The noise depends only on this, the number of the event and the layer's name.
    """

    tag = "shrink_and_perturb"
    dashboard: ClassVar = {"Events so far": ["events"], "Training samples": ["samples"]}

    def __init__(
        self,
        shrink: float | None = None,
        perturb: float | None = None,
        *,
        noise: Noise = "init",
        when: Literal["new_data", "fit_start"] | Sequence[int] = "new_data",
        every_n_train_steps: int | None = None,
        modules: Selector = None,
        reset_optimizer: bool | None = None,
        restart_schedule: bool | None = None,
        sample_id: int | str | Callable[[Any], Any] | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(when, modules, sample_id, seed)
        self._chooses_shrink, self._chooses_perturb = shrink is None, perturb is None
        perturb = PERTURB if perturb is None else perturb
        shrink = SHRINK if shrink is None else shrink
        check_arguments(shrink, perturb, noise, seed)
        self.shrink, self.perturb, self.noise = shrink, perturb, noise
        self.every_n_train_steps = every_n_train_steps
        if every_n_train_steps is not None:
            check_int("every_n_train_steps", every_n_train_steps, 1)
            if when != "new_data":
                raise ValueError(
                    f"pass when or every_n_train_steps but not both, got {when!r} and {every_n_train_steps}"
                )
        self._new_round = every_n_train_steps is None or shrink < _GENTLE
        self.reset_optimizer = (
            self._new_round if reset_optimizer is None else check_bool("reset_optimizer", reset_optimizer)
        )
        self.restart_schedule = (
            self._new_round if restart_schedule is None else check_bool("restart_schedule", restart_schedule)
        )

    @property
    def keeps_pretrained(self) -> bool:
        return self.modules is None and self._chooses_shrink

    def shrink_for(self, model: nn.Module) -> float:
        """The share that an event keeps of this model's weights."""
        return default_shrink(model) if self._chooses_shrink else self.shrink

    def ready(self, trainer: Trainer) -> None:
        self.shrink = self.shrink_for(trainer.lightning_module)

    def change(self, trainer: Trainer, layers: dict[str, nn.Module]) -> list[str]:
        model, seed = trainer.lightning_module, derive_seed(self.seed, self.ordinal, self.state.count)
        spare, visit = optimizers.untrained(trainer), partial(sharding.editable, trainer)
        kept, kept_perturb = set(self.pretrained()), 0.0 if self._chooses_perturb else self.perturb
        recipe = self.shrink, self.perturb, self.noise, seed
        changed = shrink_layers_(model, layers, *recipe, spare, visit, kept=kept, kept_perturb=kept_perturb)
        norms = [name for name, x in layers.items() if isinstance(x, BatchNorm) and not x.training]
        frozen = [name for name in norms if f"{name}.weight" in changed and name not in kept]
        if frozen and self.shrink < 1 and self._new_round:
            self.warn(
                f"{listing(frozen)} are in eval mode, so their statistics will not follow the shrunk weights. "
                "Train them, or leave that part of the model out with modules="
            )
        return changed
