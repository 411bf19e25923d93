"""The final gradient of a step, which no single callback hook gives."""

import math
from collections.abc import Collection, Mapping
from typing import cast

from pytorch_lightning import Trainer
from torch import nn
from torch.optim import Optimizer

from lightning_nnlab._lightning import optimizers
from lightning_nnlab._methods.signal.gradients import Share, gradient_shares, squares_by_layer
from lightning_nnlab._torch import internals
from lightning_nnlab._torch.capture import Guard


class StepGradient:
    """The gradient that the next optimiser step is given: accumulated, synchronised, unscaled and unclipped.

    It is read after each backward pass, the last moment before a module's own clipping, and is kept once an
    optimiser steps on it.
    """

    def __init__(
        self, trainer: Trainer, layers: Mapping[str, nn.Module], selected: Collection[str], guard: Guard
    ) -> None:
        self._trainer, self._layers, self._selected = trainer, layers, selected
        self._read: list[Share] | None = None
        self._kept: dict[int, list[Share]] = {}
        self._held: set[int] = set()
        self.is_scaled = False
        """Whether a `GradScaler` magnified it, which makes an overflow routine."""
        self._hooks = [
            # A module that steps the bare optimiser bypasses Lightning's hook.
            optimizer.register_step_post_hook(lambda stepped, *_: guard(self.keep, stepped))
            for optimizer in trainer.optimizers
            if internals.takes_step_hooks(optimizer)
        ]

    @property
    def stepped(self) -> bool:
        return bool(self._kept)

    def read(self) -> None:
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        scale = 1.0 if scaler is None else scaler.get_scale()
        self.is_scaled = scale > 1
        factor = 1 / scale**2 if scale else math.nan  # a scaler that never recovers ends at 0
        self._read = [share._replace(square=share.square * factor) for share in self._shares()]

    def keep(self, optimizer: Optimizer) -> None:
        if id(optimizer) not in self._kept:
            self._kept[id(optimizer)] = []
            held = {id(parameter) for parameter in optimizers.parameters(optimizer)}
            self._held |= held
            held -= {share.holder for kept in self._kept.values() for share in kept}  # count each once
            shares = self._shares() if self._read is None else self._read
            self._kept[id(optimizer)] = [share for share in shares if share.holder in held]

    def trained_layers(self) -> list[str]:
        """The layers with a trainable parameter in one of the optimisers that stepped."""
        return [
            name
            for name, layer in self._layers.items()
            if any(p.requires_grad and id(p) in self._held for p in layer.parameters(recurse=False))
        ]

    def squares(self) -> dict[str, float]:
        """This rank's part of each layer's squared norm."""
        return squares_by_layer(share for kept in self._kept.values() for share in kept)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _shares(self) -> list[Share]:
        shares = gradient_shares(self._layers, cast(nn.Module, self._trainer.model))
        return [share for share in shares if share.layer in self._selected]
