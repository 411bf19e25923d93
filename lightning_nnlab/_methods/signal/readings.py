"""Per-unit statistics of one point in a network, in a form that pools over calls, batches and ranks."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from lightning_nnlab._methods.signal.ops import Curve
from lightning_nnlab._torch.random_state import keyed_generator

_ROWS, _VALUES = 256, 1 << 13  # a subsample has at least this many values for each unit, and in all
_POSITIONS = 4  # the most that one sample counts for: its pixels or tokens are far from independent


@dataclass
class Reading:
    kind: str
    """"layer", "activation" or "residual"."""
    module: str
    op: str
    source: str
    use: int
    depth: int
    curve: Curve = field(default_factory=Curve)
    rows: int = 0
    """The values that each unit took."""
    samples: int = 0
    """How many independent samples those are worth."""
    noise: float = 0.0
    """The variance of a unit's mean that is due to subsampling, as a share of the unit's variance."""
    values: dict[str, Any] = field(default_factory=dict)
    """Statistics over the rows, as tensors while tracing and as float64 arrays afterwards."""
    held: dict[str, Tensor] = field(default_factory=dict)
    """Subsamples that wait for `reduce`. Between two layers the caches are cold, and arithmetic is slow."""

    @property
    def key(self) -> tuple[str, str, str, int]:
        """The same for calls that see the same units, such as the time steps of a loop."""
        return self.module, self.op, self.source, self.use


def subsample(x: Tensor, axis: int) -> Tensor:
    """A copy, as (rows, units), of all of a small tensor or of positions spread evenly over a large one."""
    units = x.shape[axis]
    rows, limit = x.numel() // units, max(_ROWS, _VALUES // units)
    last = x.movedim(axis, -1)
    if rows <= limit:
        return last.reshape(rows, units).clone()
    index = _spread(rows, limit).to(x.device)
    if last.is_contiguous():
        return last.view(rows, units).index_select(0, index)
    inner = last.shape[-2]
    return last.reshape(-1, inner, units)[index // inner, index % inner]


@lru_cache(maxsize=64)
def _spread(rows: int, count: int) -> Tensor:
    """One row from each of `count` equal stretches. A fixed stride could meet the same pixel every time."""
    edges = torch.arange(count + 1, device="cpu") * rows // count
    jitter = torch.randint(rows, (count,), generator=keyed_generator("signal", rows), device="cpu")
    return edges[:-1] + jitter % edges.diff()


def _wide(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def read_output(reading: Reading, y: Tensor, axis: int) -> None:
    reading.rows = y.numel() // y.shape[axis]
    reading.samples = min(reading.rows, _POSITIONS * y.shape[0])
    reading.held["output"] = sample = subsample(y, axis)
    if reading.kind == "layer" and sample.shape[0] < reading.rows:
        # The quickest full pass that any NaN or infinity spoils. One from elsewhere shows at the next layer.
        reading.values["total"] = y.sum(dtype=torch.float32) if y.dtype == torch.float16 else y.sum()
    elif reading.curve.is_relu:
        _read_range(reading, sample, y, axis)


def read_input(reading: Reading, x: Tensor, axis: int) -> None:
    """What an activation's output cannot show: how far into its off and flat regions each unit is."""
    sample = subsample(x, axis)
    _read_range(reading, sample, x, axis)
    if reading.curve.saturates:
        reading.held["input"] = sample


def _read_range(reading: Reading, sample: Tensor, x: Tensor, axis: int) -> None:
    """Enough of each unit's extremes to say exactly whether it was ever on."""
    sample, off = _wide(sample), max(reading.curve.off, reading.curve.gate_off)
    peak = sample.amax(0)
    trough = peak if reading.curve.is_relu else sample.amin(0)
    # One value proves a unit alive. Only those left in doubt need a full pass.
    if sample.numel() < x.numel() and not float(peak.min()) > 0:
        doubtful = ((peak <= off) | (peak == 0)).nonzero().squeeze(1)
        if len(doubtful):
            rest = _wide(x.movedim(axis, 0)[doubtful].flatten(1))
            trough[doubtful] = rest.amin(1)
            peak[doubtful] = rest.amax(1)
    reading.values.update(peak=peak, trough=trough)


def read_path(reading: Reading, path: str, scale: float, x: Tensor, axis: int) -> None:
    """One of the two terms of a residual sum."""
    sample = subsample(x, axis)
    reading.held[path] = sample if scale == 1 else _wide(sample) * scale


def reduce(reading: Reading) -> None:
    """Turn the subsamples into statistics, in float32 or better."""
    values, curve = reading.values, reading.curve
    for name, sample in reading.held.items():
        sample = _wide(sample)
        if name == "output":
            count = sample.shape[0]
            values["mean"] = mean = sample.mean(0)
            if reading.kind == "activation":
                values["magnitude"] = mean if curve.is_relu else sample.abs().mean(0)
            values["variance"] = sample.sub_(mean).square_().mean(0)
            reading.noise = (1 - count / reading.rows) / max(1, count - 1)
        elif name == "input":
            values["flat"] = ((sample <= curve.low) | (sample >= curve.high)).to(sample.dtype).mean(0)
        else:
            values[name] = sample.square_().mean()
    reading.held.clear()


def finished(reading: Reading) -> Reading:
    """The reading on the CPU, with every value one that can be averaged."""
    total = float(reading.values.pop("total", 0.0))
    values = {name: x.cpu().numpy().astype(float) for name, x in reading.values.items()}
    values["broken"] = float(not math.isfinite(total + values["mean"].sum()))
    values["noise"] = reading.noise * _mean(values["variance"]) if reading.noise else 0.0
    if "peak" in values:
        peak, trough = values.pop("peak"), values.pop("trough")
        values["active"] = 1.0 - ((peak <= reading.curve.off) | ((peak == 0) & (trough == 0)))
    if not reading.curve.saturates:
        values.pop("flat", None)
    reading.values = values
    return reading


def _mean(values: Any) -> float:
    return float(values.sum()) / len(values)  # a third of the time that numpy's own takes


def signal_size(reading: Reading) -> tuple[float, float]:
    """The units' mean variance and squared mean. Subsampling moves a little from one to the other."""
    values = reading.values
    squared_mean = _mean(values["mean"] ** 2)
    noise = min(squared_mean, float(values["noise"]))
    variance = _mean(values["variance"]) + noise if reading.rows > 1 else math.nan
    return variance, squared_mean - noise


def pool(readings: Iterable[Reading], *, same_batch: bool = False) -> list[Reading]:
    """Merge the readings of each point, in the order of the forward pass. `same_batch` adds no samples."""
    pooled: dict[Any, Reading] = {}
    for new in readings:
        key = (*new.key, len(new.values["mean"]), *sorted(new.values))
        if (old := pooled.get(key)) is None:
            pooled[key] = new
            continue
        rows = old.rows + new.rows
        share = new.rows / rows
        values = {name: (1 - share) * x + share * new.values[name] for name, x in old.values.items()}
        values["variance"] += share * (1 - share) * (new.values["mean"] - old.values["mean"]) ** 2
        values["noise"] = (1 - share) ** 2 * old.values["noise"] + share**2 * new.values["noise"]
        samples = max(old.samples, new.samples) if same_batch else old.samples + new.samples
        pooled[key] = replace(old, rows=rows, samples=samples, values=values)
    return list(pooled.values())
