"""BatchNorm's statistics for the weights that are in place, from the user's own training step and data."""

import math
from collections.abc import Callable
from typing import Any

from pytorch_lightning import Trainer

from lightning_nnlab._lightning import dry_run, loop, ranks
from lightning_nnlab._lightning.data import refetch
from lightning_nnlab._torch import recalibrate
from lightning_nnlab._torch.feeding import Forward
from lightning_nnlab._torch.modules import listing
from lightning_nnlab._torch.moments import Moments

_ONE_PASS_BATCH = 32


class Recalibration:
    """`exact` is as for `RecalibrateBatchNorm`. `warn` takes a message and its topic."""

    def __init__(
        self, trainer: Trainer, num_samples: int, exact: bool | None, warn: Callable[[str, str], None]
    ) -> None:
        self._trainer, self._num_samples, self._exact, self._warn = trainer, num_samples, exact, warn
        self._recent = refetch.Recent(math.ceil(num_samples / trainer.world_size))
        self._load: object = None
        self._found: list[refetch.RefetchSource] | None = None

    def note(self, batch: Any) -> None:
        """Show it each training batch. Of a stream, it keeps the latest."""
        if self._sources() is None:
            self._recent.add(batch, self._trainer.strategy.root_device)

    def run(self, layers: dict[str, Any]) -> dict[str, float]:
        """Replace the layers' statistics, and say how far each moved. Empty if none did. Collective."""
        trainer, sources, batches = self._trainer, self._sources(), self._recent.batches()

        def draw() -> int:
            if sources is not None:
                batches[:] = refetch.draw(trainer, sources, self._num_samples, deal=True)
            return len(batches)

        if not any(ranks.run_on_all(trainer, draw)):
            return {}  # a stream, resumed and not yet read
        exact = self._exact
        if exact is None:
            shuffled = sources is not None and all(x.batch_size and x.groups is None for x in sources)
            small = any(refetch.size_of(batch) < _ONE_PASS_BATCH for batch in batches)
            exact = ranks.any_rank(trainer, small or not shuffled)

        def work(forward: Forward) -> dict[str, Moments]:
            run = forward if sources is not None else lambda batch: forward(self._recent.on_device(batch))
            return recalibrate.measure(trainer.lightning_module, layers, batches, run, bool(exact), sync=True)

        try:
            found = dry_run.without_autograd(trainer, sources is None, work, (recalibrate.NoStatistics,))
        except recalibrate.NoStatistics as error:
            self._warn(f"the statistics are left as they are: {error}", "unusable")
            return {}
        # The old statistics differ by rank.
        moved = ranks.gather(trainer, recalibrate.replace_statistics_(layers, found))[0]
        if missed := [name for name in layers if name not in moved]:
            self._warn(f"{listing(missed)} did not run, and kept the old statistics", "missed")
        return moved

    def _sources(self) -> list[refetch.RefetchSource] | None:
        if self._load is not loop.current_load(self._trainer):
            self._load, self._found = loop.current_load(self._trainer), refetch.sources(self._trainer)
        return self._found
