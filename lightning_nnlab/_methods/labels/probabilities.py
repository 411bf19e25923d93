"""A predicted distribution for each sample, in two bytes a class or, for many classes, in 24 bytes."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

SLOTS = 6
"""The given label and its five strongest rivals."""
_FLOOR = -60.0  # a masked logit is -inf, and would spoil every sum
_CHUNK = 2**18


class ClassProbabilities(NamedTuple):
    """Log-probabilities `(n, k)` in float16, of every class or of the classes listed."""

    log_p: Tensor
    classes: Tensor | None
    """`(n, SLOTS)`, with the given label first. `None` when column j is class j."""

    def rows(self, which: Tensor | slice) -> "ClassProbabilities":
        return ClassProbabilities(self.log_p[which], None if self.classes is None else self.classes[which])

    def shifted(self, offsets: Tensor) -> "ClassProbabilities":
        """In float32, with each class's offset added to its log-probability, and not normalised again."""
        by_slot = offsets if self.classes is None else offsets[self.classes.long()]
        return ClassProbabilities(self.log_p.float() + by_slot, self.classes)

    def likeliest(self) -> tuple[Tensor, Tensor]:
        """That class, and its log-odds against the next."""
        top, slots = self.log_p.topk(2)
        return (slots if self.classes is None else self.classes.gather(1, slots))[:, 0].long(), top[
            :, 0
        ] - top[:, 1]

    def contest(self, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The given label's log-probability, its strongest rival's, and that rival."""
        log_p = self.log_p.float()
        if self.classes is None:
            given = log_p.gather(1, column := labels.long()[:, None])[:, 0]
            return given, *log_p.scatter(1, column, -torch.inf).max(1)
        rival, slot = log_p[:, 1:].max(1)
        return log_p[:, 0], rival, self.classes.gather(1, slot[:, None] + 1)[:, 0].long()


def fits_whole(samples: int, classes: int) -> bool:
    """Whether every class's probability is kept: it must cost no more than the short list, or under 50 MB."""
    return classes <= 2 * SLOTS or (classes <= 256 and samples * classes <= 25_000_000)


def chunks(rows: int, width: int) -> Iterator[slice]:
    """Runs of rows so short that temporary copies of them do not count."""
    step = max(1, _CHUNK // max(width, 1))
    return (slice(start, start + step) for start in range(0, rows, step))


def drawn(count: int, most: int) -> Tensor | slice:
    """At `most` so many rows. Not a stride: labels often repeat with a period."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(count, (most,), generator=generator) if count > most else slice(None)


def two_sided(logits: Tensor) -> Tensor:
    """Logits `(n, classes)`. One logit for each sample, as binary losses take it, becomes two."""
    is_single = logits.shape[1:] in ((), (1,))
    return torch.nn.functional.pad(logits.reshape(-1, 1), (1, 0)) if is_single else logits


def check_batch(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    if logits.ndim not in (1, 2) or not logits.is_floating_point():
        raise ValueError(
            f"logits must be floats of shape (samples, classes), got {logits.dtype} {tuple(logits.shape)}"
        )
    if labels.shape != logits.shape[:1] or labels.is_floating_point():
        raise ValueError(
            f"labels must be {len(logits)} class indices, got {labels.dtype} {tuple(labels.shape)}. "
            "Soft or mixed labels cannot be scored"
        )
    return two_sided(logits.detach()), labels.long()


def from_logits(logits: Tensor, labels: Tensor, *, whole: bool) -> ClassProbabilities:
    """Compress logits on their own device, without waiting for it. Rows that hold NaN stay NaN."""
    predicted = ClassProbabilities(logits.float().log_softmax(1).clamp_(min=_FLOOR), None)
    return ClassProbabilities(predicted.log_p.half(), None) if whole else truncated(predicted, labels)


def truncated(predicted: ClassProbabilities, labels: Tensor) -> ClassProbabilities:
    """Keep the given label and its strongest rivals."""
    if predicted.classes is not None:
        return predicted
    log_p, column = predicted.log_p.float(), labels.long()[:, None]
    classes = log_p.scatter(1, column, -torch.inf).topk(SLOTS - 1).indices
    classes = torch.cat([column, classes], 1)
    dtype = torch.int16 if log_p.shape[1] <= 2**15 else torch.int32
    return ClassProbabilities(log_p.gather(1, classes).half(), classes.to(dtype))


def mixed(old: ClassProbabilities, new: ClassProbabilities, share: Tensor) -> ClassProbabilities:
    """`(1 − share)·old + share·new` in probability. A class that a list lacks counts there as 0."""
    share = share[:, None]
    a, b = old.log_p.float().exp_().mul_(1 - share), new.log_p.float().exp_().mul_(share)
    if old.classes is None or new.classes is None:
        return ClassProbabilities(a.add_(b).log_().clamp_(min=_FLOOR).half(), None)
    same = old.classes[:, :, None] == new.classes[:, None, :]
    a += (same * b[:, None, :]).sum(2)
    p = torch.cat([a, b.masked_fill_(same.any(1), -1)], 1)  # a class in both lists must not be chosen twice
    slots = torch.nn.functional.pad(p[:, 1:].topk(SLOTS - 1).indices + 1, (1, 0))
    classes = torch.cat([old.classes, new.classes.to(old.classes.dtype)], 1)
    return ClassProbabilities(p.gather(1, slots).log_().clamp_(min=_FLOOR).half(), classes.gather(1, slots))
