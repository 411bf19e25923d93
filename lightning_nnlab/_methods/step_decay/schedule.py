"""Step decay of a learning rate."""

from collections.abc import Sequence


def step_decay(
    rate: float,
    epoch: int,
    every_n_epochs: int = 50,
    gamma: float = 0.1,
    *,
    milestones: Sequence[int] | None = None,
    min_lr: float = 0.0,
) -> float:
    """The rate in `epoch`: rate·gammaⁿ, after n whole periods or n milestones.

    The decay stops at `min_lr`. It never raises a rate that is already lower.

    >>> [step_decay(1.0, epoch, 2, 0.5, min_lr=0.2) for epoch in range(7)]
    [1.0, 1.0, 0.5, 0.5, 0.25, 0.25, 0.2]
    """
    drops = epoch // every_n_epochs if milestones is None else sum(epoch >= x for x in milestones)
    return max(rate * gamma**drops, min(rate, min_lr))
