"""A pass over the training data without gradients, where the steps' own logits will not do.

In a first epoch the network has yet to learn, and under mixup a step's logits are of two samples at once.
"""

import copy
from collections.abc import Generator
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Trainer

from lightning_nnlab._lightning import dry_run, ranks
from lightning_nnlab._lightning.data import loader_tap, refetch
from lightning_nnlab._methods.labels.label_watch import Arguments, LabelWatch, Notes, Sites
from lightning_nnlab._methods.labels.tracker import SampleTracker
from lightning_nnlab._torch.batches import Integers, cloned
from lightning_nnlab._torch.random_state import borrowed_rng, keyed_generator
from lightning_nnlab._torch.ranks import RankLeft, RanksApart
from lightning_nnlab._torch.sets import is_among
from lightning_nnlab._torch.unmixing import Unmixed, collate_apart

_TRIALS = 8  # a step may happen to mix very little, or not at all
_SPACING = 3


def is_due(epochs: int, most: int | None, last: int) -> bool:
    """After 3, 9, 27, ... `epochs`, unless the pass after the `most` is near. `last` is when the one before was."""
    return epochs >= _SPACING * max(1, last) and not (0 < (most or 0) < 1.5 * epochs)


class ExtraPass:
    """It runs the module's own training step, in eval mode and with none of its effects. All methods are collective."""

    def __init__(
        self, trainer: Trainer, tap: loader_tap.SampleTap, sites: Sites, arguments: Arguments
    ) -> None:
        self._trainer, self._tap, self._sites, self._arguments = trainer, tap, sites, arguments
        self._collates_apart = False

    def is_possible(self) -> bool:
        found = None if dry_run.obstacle(self._trainer) else refetch.sources(self._trainer)
        is_simple = found is not None and len(found) == 1 and found[0].batch_size is not None
        return not ranks.any_rank(self._trainer, not is_simple)

    def can_unmix(self, *, in_collate: bool) -> bool:
        """Whether the loss trains each row towards its own label alone, once mixing is switched off."""
        self._collates_apart = in_collate
        trainer, watch = self._trainer, LabelWatch(self._trainer, self._tap, self._sites, self._arguments)

        def trials() -> bool:
            with closing(self._parts(None, _TRIALS, repeats=True)) as parts:
                for number, part in enumerate(parts):
                    with ExitStack() as stack:
                        watch.begin([part], stack, check=True)
                        unmixed = Unmixed(len(part.indices))  # type: ignore[arg-type]
                        dry_run.loss_and_gradient(
                            trainer, self._whole(part), False, key=(number,), around=unmixed
                        )
                    watch.end(0, None)
            return bool(self._sites) and not watch.notes().off_label

        try:
            return all(ranks.run_on_all(trainer, trials))
        except (RankLeft, RanksApart):
            raise
        except Exception:  # not every step can be run again, and this one may train no classes at all
            return False

    def run(self, tracker: SampleTracker, step: int, ignored: list[int], *, is_mixed: bool) -> Notes:
        """Add a visit to each sample to `tracker`. It covers no more batches than the `step` that were trained on."""
        trainer, watch = self._trainer, LabelWatch(self._trainer, self._tap, self._sites, self._arguments)
        watch.ignored, seen = ignored, None if is_mixed else tracker.ids.numpy()

        def work(forward: Any) -> None:
            trainer.lightning_module.eval()
            with closing(self._parts(seen, step)) as parts, torch.no_grad(), borrowed_rng("labels", step):
                for part in parts:
                    with ExitStack() as stack:
                        watch.begin([part], stack, check=False)
                        if is_mixed:
                            stack.enter_context(Unmixed(len(part.indices)))  # type: ignore[arg-type]
                        forward(self._whole(part))
                    watch.end(step, tracker)

        dry_run.without_autograd(trainer, False, work)
        return watch.notes()

    def _whole(self, part: loader_tap.Samples) -> Any:
        """As the step takes it, and may edit it."""
        return refetch.combine(self._trainer, [[cloned(part.batch)]])[0]

    def _parts(
        self, seen: Integers | None, most: int, *, repeats: bool = False
    ) -> Generator[loader_tap.Samples, None, None]:
        """This rank's batches of the samples `seen`, or of all. Every rank has as many, and all are full."""
        trainer, data = self._trainer, self._tap.data
        source = copy.copy(refetch.sources(trainer)[0])  # type: ignore[index]
        if self._collates_apart:
            source.collate = partial(collate_apart, source.collate)
        positions = (data.loaded or data.look()).loaders[0].positions  # type: ignore[union-attr]
        if seen is not None:
            ids = data.present(0) if self._arguments.sample_id is None else data.ids(0)
            positions = positions if ids is None else positions[is_among(ids, seen)]
        if (chosen := source.groups) is None:
            size = min(source.batch_size or 1, len(positions))
            order = positions[torch.randperm(len(positions), generator=keyed_generator("labels")).numpy()]
            chosen = np.resize(order, (-(-len(order) // size), size)).tolist()
        if source.shared and len(chosen) >= trainer.world_size:
            chosen = chosen[trainer.global_rank :: trainer.world_size]
        count = most if repeats else min(most, max(ranks.gather(trainer, len(chosen))))
        return refetch.as_trained(trainer, source, 0, [chosen[at % len(chosen)] for at in range(count)])
