"""Giving a model batches of any usual form."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lightning_nnlab._torch.batches import cloned, map_tensors, size_in_bytes
from lightning_nnlab._torch.modules import is_wrapper, named_layers

Forward = Callable[[Any], object]
"""Runs the model on one batch."""

_MAX_HELD_BYTES = 2**33


def check_batches(batches: object) -> None:
    if isinstance(batches, (Tensor, Mapping, str)) or not isinstance(batches, Iterable):
        raise TypeError(
            f"batches must be an iterable of batches, got {type(batches).__name__}. Put a single batch in a list"
        )


def held(batches: Iterable[Any]) -> list[Any]:
    """The batches as a list. Those of an iterator are copied, since it may refill one buffer."""
    if isinstance(batches, (list, tuple)):
        return [batch for batch in batches if batch is not None]
    kept, size = [], 0
    for batch in batches:
        if batch is not None:
            kept.append(cloned(batch))
            size += size_in_bytes(batch)
        if size > _MAX_HELD_BYTES:
            raise ValueError(
                f"batches must fit in {_MAX_HELD_BYTES >> 30} GiB, and the first {len(kept)} do not. "
                "Pass fewer, as itertools.islice(shuffled_loader, 50) does"
            )
    return kept


def unwrapped(model: nn.Module) -> nn.Module:
    """Without data parallelism, whose every call would wait for the other ranks or copy the layers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    inner = next(model.children()) if is_wrapper(model) else model
    return inner.module if isinstance(inner, (DistributedDataParallel, nn.DataParallel)) else model


def default_forward(model: nn.Module) -> Forward:
    """Move a batch to the model's device, and pass the parts of it that `model.forward` asks for."""
    device = next(chain(model.parameters(), model.buffers())).device
    parameters = inspect.signature(named_layers(model)[""].forward).parameters.values()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = [p.name for p in named if p.default is p.empty]
    open_ended = any(p.kind is p.VAR_KEYWORD for p in parameters)

    def forward(batch: Any) -> object:
        batch = map_tensors(batch, lambda tensor: tensor.to(device))
        if required == ["batch"] or not isinstance(batch, (tuple, list, Mapping)):
            return model(batch)
        if not isinstance(batch, Mapping):
            if len(required) > 1 and isinstance(batch[0], (tuple, list)):  # ((x, mask), y)
                batch = batch[0]
            return model(*batch[: max(1, len(required))])
        known = {key: x for key, x in batch.items() if any(key == p.name for p in named)}
        if known and set(required) <= set(known):
            return model(**(batch if open_ended else known))
        inputs = [x for x in batch.values() if isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 1]
        if len(inputs) != 1 or len(required) > 1:
            raise ValueError(
                f"cannot tell how a batch with the keys {list(batch)} goes into forward({', '.join(required)}). "
                "Pass forward=lambda batch: model(...)"
            )
        return model(inputs[0])

    return forward
