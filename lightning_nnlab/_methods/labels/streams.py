"""Following a stream of any length in bounded memory: a fair share of its samples, and the most suspect."""

import torch
from torch import Tensor

from lightning_nnlab._methods.labels.tracker import SampleTracker
from lightning_nnlab._torch.hashing import combine

WINDOW = 200_000
"""An epoch of a stream is judged in parts of this many samples."""
MOST = 500_000
_SUSPECTS = 50_000


def fair(ids: Tensor, thinning: int) -> Tensor | None:
    """One in 2^`thinning` of the ids, and the same ones each time. `None` for all."""
    return ids[torch.from_numpy(combine(ids.numpy(), 0) & 2**thinning - 1 == 0)] if thinning else None


def thin(tracker: SampleTracker, names: dict[int, str], thinning: int) -> int:
    """Make room for another window, and return the new `thinning`."""
    while (kept := fair(tracker.ids, thinning)) is None or len(kept) > MOST - WINDOW - _SUSPECTS:
        thinning += 1
    worst = tracker.column("score").topk(_SUSPECTS).indices
    tracker.keep(torch.cat([kept, tracker.ids[worst]]))
    remaining = {key: names[key] for key in tracker.ids.tolist() if key in names}
    names.clear()
    names.update(remaining)
    return thinning
