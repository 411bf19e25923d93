"""The signal by depth: its variance, the weight of residual branches, and dead, dormant and saturated units."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from lightning_nnlab._methods.signal.readings import Reading, pool, signal_size
from lightning_nnlab._methods.signal.trace import SignalTrace
from lightning_nnlab._torch.batches import cloned
from lightning_nnlab._torch.capture import extra_pass
from lightning_nnlab._torch.checks import check_int, check_number
from lightning_nnlab._torch.feeding import Forward, check_batches, default_forward, unwrapped
from lightning_nnlab._torch.modules import Selector, network_layers, select

_SATURATED = 0.9  # the share of a unit's values that must lie where its activation is flat
_SUSPICIOUS = 0.1  # the share of `min_samples` after which a unit that has not fired is worth mentioning


class SignalPoint(NamedTuple):
    """The output of one weight layer, activation or residual sum. Units are given by their index."""

    name: str
    """The module; `module:relu` for a function called in a larger one; with `#2` for its second use."""
    kind: str
    """`"layer"`, `"activation"` or `"residual"`."""
    module: str
    source: str
    """For an activation, the weight or normalisation layer that feeds it."""
    depth: int
    """How many weight layers have run by here."""
    units: int
    variance: float
    """Each unit's variance over samples and positions, averaged over units. NaN if each has one value."""
    squared_mean: float
    """Each unit's mean, squared and averaged over units. With `variance` it adds up to the mean square."""
    finite: bool
    branch_ratio: float | None = None
    """The root mean square of a residual branch, over that of its skip path."""
    dead: Sequence[int] = ()
    """Units that were off for the last `min_samples` samples or more."""
    silent: Sequence[int] = ()
    """Units that were off lately, but for too few samples to be called dead."""
    dormant: Sequence[int] = ()
    """Units whose mean absolute output is a negligible share of the layer's, dead or not."""
    saturated: Sequence[int] = ()
    """Units with at least 90% of their values where the activation is flat."""


def signal_profile(
    model: nn.Module,
    batches: Iterable[Any],
    modules: Selector = None,
    *,
    forward: Forward | None = None,
    min_samples: int = 1000,
    dormant_below: float = 0.025,
) -> dict[str, SignalPoint]:
    """Run `model` in the mode that it is in, and describe each point in the order of the forward pass.

    The model, its buffers and the random state are left as they were. The statistics are those of De and
    Smith (2020, arXiv 2002.10444). A unit is dormant if E|h| ÷ the layer's mean of that is at most
    `dormant_below` (Sokar et al. 2023).

    Args:
        model: Any module.
        batches: Tensors, tuples or mappings, such as a loader gives. Labels are left out.
        modules: Name patterns or module types. The default is the whole model.
        forward: Runs the model on one batch, where its signature does not show how.
        min_samples: For how many samples a unit must be off to be dead. An image or a sequence counts as four.
        dormant_below: The score at or below which a unit is dormant.

    >>> net = nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 1))
    >>> net[0].bias.data = torch.tensor([0.0, -100.0, 0.0])
    >>> signal_profile(net, [torch.randn(1000, 4)])["1"].dead
    [1]
    """
    check_int("min_samples", min_samples, 1)
    check_number("dormant_below", dormant_below, 0, 1)
    check_batches(batches)
    model = unwrapped(model)
    layers, selected, readings = network_layers(model), select(model, modules), list[Reading]()
    forward = forward or default_forward(model)
    with extra_pass(model), torch.no_grad(), np.errstate(all="ignore"):
        for batch in batches:
            batch = cloned(batch)  # the model may open with an in-place layer
            with (trace := SignalTrace(layers, selected)).running():
                forward(batch)
            readings = pool([*readings, *trace.readings()])
    if not readings:
        raise ValueError("no weight layer or activation ran: batches is empty, or modules selects none")
    points = signal_points(readings, layers, {}, min_samples, dormant_below)
    return {point.name: point for point in points}


def signal_points(
    readings: Iterable[Reading],
    layers: Mapping[str, nn.Module],
    history: dict[str, dict[str, Any]],
    min_samples: int,
    dormant_below: float,
) -> list[SignalPoint]:
    """Pool one measurement's readings, and judge units by those and by `history`, which is updated."""
    points, uses = [], Counter[str]()
    with np.errstate(all="ignore"):
        for reading in pool(readings):
            name = _name(reading, layers)
            uses[name] += 1
            name += f"#{uses[name]}" if uses[name] > 1 else ""
            values, more = reading.values, dict[str, Any]()
            if reading.kind == "residual":
                more["branch_ratio"] = float(np.sqrt(values["branch"] / values["skip"]))
            elif reading.kind == "activation":
                past = UnitHistory(**history[name]) if name in history else None
                history[name] = (memory := _remember(reading, past, min_samples))._asdict()
                more = _judge(memory, min_samples, dormant_below)
            where = name, reading.kind, reading.module, reading.source, reading.depth, len(values["mean"])
            points.append(SignalPoint(*where, *signal_size(reading), not values["broken"], **more))
    return points


def _name(reading: Reading, layers: Mapping[str, nn.Module]) -> str:
    layer = layers.get(reading.module)
    is_whole = layer is not None and (
        {name for name, _ in layer.named_children()} <= {"parametrizations"}
        or isinstance(layer, nn.MultiheadAttention)
    )
    if is_whole and reading.module and reading.kind != "residual":
        return reading.module
    return f"{reading.module}:{reading.op}".lstrip(":")


class UnitHistory(NamedTuple):
    """For each unit: the samples since it last fired, and its score and flat share over about `min_samples`."""

    source: str
    seen: int
    off_for: torch.Tensor
    averages: torch.Tensor


def _remember(reading: Reading, past: UnitHistory | None, min_samples: int) -> UnitHistory:
    values = reading.values
    magnitude = np.where(np.isfinite(values["magnitude"]), values["magnitude"], 1.0)
    now = np.array([magnitude / (magnitude.mean() or 1.0), values.get("flat", 0 * magnitude)])
    seen, off_for = reading.samples, np.full(len(magnitude), reading.samples)
    if past is not None and (past.source, len(past.off_for)) == (reading.source, len(magnitude)):
        seen, off_for = seen + past.seen, off_for + past.off_for.cpu().numpy()
        weight = min(1.0, reading.samples / min(seen, min_samples))
        now = weight * now + (1 - weight) * past.averages.cpu().numpy()
    off_for = off_for * (values["active"] == 0)
    return UnitHistory(reading.source, seen, torch.from_numpy(off_for), torch.from_numpy(now).float())


def _judge(memory: UnitHistory, min_samples: int, dormant_below: float) -> dict[str, list[int]]:
    off_for, (score, flat) = memory.off_for.numpy(), memory.averages.numpy()
    dead = off_for >= min_samples
    masks = {
        "dead": dead,
        "silent": ~dead & (off_for >= min(memory.seen, _SUSPICIOUS * min_samples)),
        "dormant": dead | (score <= dormant_below),
        "saturated": flat >= _SATURATED,
    }
    return {name: mask.nonzero()[0].tolist() for name, mask in masks.items()}
