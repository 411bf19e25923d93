"""Scaling learning rates so that everyone sees the scaled value except the schedulers.

Some schedulers compute the next rate from the current one and others overwrite it, so a scaled rate left in
their sight is either scaled twice or lost. Scaling only inside `optimizer.step` would hide it from loggers.
"""

import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_nnlab._lightning.optimizers import set_option
from lightning_nnlab._torch import internals
from lightning_nnlab._torch.patching import patched_by_class


class ScaledRates:
    """Keeps each group's rate at `scale(base)`, where the base is what the rate would be without us.

    `pairs` holds a `[base, rate]` for each group, and is kept up to date for the checkpoint. `on_foreign_write`
    hears when other code sets a scaled rate, and says whether that code builds on the rates that it reads.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        pairs: list[list[float]],
        scale: Callable[[float], float],
        on_foreign_write: Callable[[float, float], bool],
    ) -> None:
        self._optimizer, self._pairs = optimizer, pairs
        self._scale, self._on_foreign_write = scale, on_foreign_write
        self._versions: dict[int, tuple[Tensor, int]] = {}
        self._applied = False

    def apply(self) -> None:
        """Take in what others have changed, and write the scaled rates."""
        for index, group in enumerate(self._optimizer.param_groups):
            found = self._read(index, group)
            if index == len(self._pairs):
                # A group added in mid-run keeps the rate that it was given, as it would under StepLR.
                first_base, first_rate = self._pairs[0] if self._pairs and self._applied else (1, 1)
                self._pairs.append([found * first_base / first_rate if first_rate else found, found])
            base, rate = self._pairs[index]
            if found != rate:
                base = found if base == rate or not rate else self._base_behind(found, base, rate)
            self._pairs[index] = [base, scaled := self._scale(base)]
            if scaled != found:
                set_option(group, "lr", scaled)
        self._applied = True

    def rebase(self) -> None:
        """Take the present rates as bases."""
        for pair, group in zip(self._pairs, self._optimizer.param_groups, strict=False):
            pair[:] = [float(group["lr"])] * 2

    def hide_from(self, scheduler: Any, cleanup: ExitStack) -> None:
        """Show `scheduler` the bases while it steps."""

        def step(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            self.apply()
            for (base, _), group in zip(self._pairs, self._optimizer.param_groups, strict=False):
                set_option(group, "lr", base)
            try:
                original(*args, **kwargs)
            finally:
                self.rebase()
                self.apply()

        cleanup.enter_context(patched_by_class(scheduler, "step", step))

    def _base_behind(self, found: float, base: float, rate: float) -> float:
        """Other code set `found`. If that is nearer the base than the scaled rate, it was meant as a base."""
        relative = self._on_foreign_write(rate, found) or found < math.sqrt(base * rate)
        return found * base / rate if relative else found

    def _read(self, index: int, group: dict[str, Any]) -> float:
        """The group's rate. Reading a tensor waits for its device, so it is read only if it has changed."""
        rate = group["lr"]
        if not isinstance(rate, Tensor):
            return float(rate)
        last, version = self._versions.get(index, (None, -1))
        self._versions[index] = rate, internals.version_of(rate)
        if last is rate and version == internals.version_of(rate):
            return self._pairs[index][1]
        found = float(rate)
        ours = self._pairs[index][1] if index < len(self._pairs) else found
        return ours if math.isclose(found, ours, rel_tol=1e-6) else found  # float32 has rounded what we wrote
