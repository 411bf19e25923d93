"""Replacing BatchNorm's running averages with the statistics of the data."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nnlab._torch import feeding
from lightning_nnlab._torch.batch_norm import has_statistics, unfrozen, write_statistics
from lightning_nnlab._torch.batches import cloned
from lightning_nnlab._torch.checks import check_bool, check_number
from lightning_nnlab._torch.feeding import Forward
from lightning_nnlab._torch.modules import Selector, listing, select
from lightning_nnlab._torch.moments import Moments, moments, pooled, quick_moments
from lightning_nnlab._torch.passes import CACHE_MB, Passes, Stop, hold, in_evaluation, pacing, padding
from lightning_nnlab._torch.ranks import run_on_all_ranks
from lightning_nnlab._torch.sharded import full_tensor

Layers = Mapping[str, Any]
_MAX_SWEEPS = 60


class NoStatistics(ValueError):
    """The batches give no statistics, or none that are finite."""


def recalibrate_batch_norm(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    exact: bool = True,
    modules: Selector = None,
    forward: Forward | None = None,
    sync: bool = True,
    cache_mb: float = CACHE_MB,
) -> dict[str, float]:
    """Set each BatchNorm layer's mean and variance to those of its inputs over all of `batches`, in eval mode.

    With nᵢ values of mean μᵢ and variance vᵢ in batch i: μ = Σnᵢμᵢ/N and σ² = Σnᵢ(vᵢ + (μᵢ − μ)²)/N. A layer's
    inputs depend on the statistics of those before it, so the layers are settled one after another. Nothing else
    in the model changes, and after an error nothing at all. Returns how far each layer's statistics moved, in
    standard deviations.

    Args:
        model: The network. Layers left in eval mode while others train are frozen, and keep their statistics.
        batches: Any iterable of tensors, tuples or dicts. It is read once.
        exact: `False` makes a single pass, in which each batch is normalised by its own statistics, as in precise
            BN (Wu & Johnson 2021, arXiv 2105.07576). That is close only if the batches are shuffled and not tiny.
        modules: Name patterns or module types. The default is every BatchNorm layer.
        forward: Runs the model on one batch. By default it gets the leading items of a tuple that its `forward`
            requires, or the entries of a dict that it names.
        sync: Pool over all ranks, which must all make this call. They may have any number of batches.
        cache_mb: Memory for the activations that `exact` keeps between layers, and at most a quarter of what is
            free on the device. What does not fit is recomputed.

    >>> layer = nn.BatchNorm1d(1)
    >>> _ = recalibrate_batch_norm(layer, [torch.zeros(3, 1), torch.full((1, 1), 8.0)])
    >>> layer.running_mean.item(), layer.running_var.item()
    (2.0, 12.0)
    """
    model = feeding.unwrapped(model)
    feeding.check_batches(batches)
    exact, sync = check_bool("exact", exact), check_bool("sync", sync)
    memory = int(check_number("cache_mb", cache_mb, 0) * 2**20)
    layers = tracking_layers(model, modules)
    live = unfrozen(model, layers)
    if not live:
        raise ValueError(
            f"every BatchNorm layer is frozen ({listing(list(layers))}). To recalibrate them all the same, "
            "call model.eval() first"
        )
    forward = forward or feeding.default_forward(model)
    moved = replace_statistics_(live, measure(model, live, batches, forward, exact, sync, memory))
    if missed := [name for name in live if name not in moved]:
        message = f"{listing(missed)} did not run in eval mode, and kept the old statistics"
        warnings.warn(message, stacklevel=2)
    return moved


def tracking_layers(model: nn.Module, modules: Selector) -> dict[str, Any]:
    """The selected BatchNorm layers that have running statistics. There must be one."""
    layers = {name: layer for name, layer in select(model, modules).items() if has_statistics(layer)}
    if not layers:
        where = "the model has" if modules is None else f"modules={modules!r} selects"
        raise ValueError(f"{where} no BatchNorm layer with running statistics")
    return layers


def measure(
    model: nn.Module,
    layers: Layers,
    batches: Iterable[Any],
    forward: Forward,
    exact: bool,
    sync: bool,
    memory: int = CACHE_MB * 2**20,
) -> dict[str, Moments]:
    """The statistics for those of `layers` that run. The model is left as it was."""
    with in_evaluation(model):
        if exact:
            passes = Passes(model, layers, hold(batches, sync), forward, memory, sync)
            found = passes.solve(partial(_layer_by_layer, layers, passes), lambda: None)
        else:
            found = _one_pass(model, layers, batches, forward, sync)
    if not found:
        raise NoStatistics(
            "no batch reached a BatchNorm layer. Is batches empty, or an iterator that was used up?"
        )
    for name, statistics in found.items():
        _check(name, layers[name], statistics)
    return found


def replace_statistics_(layers: Layers, found: Mapping[str, Moments]) -> dict[str, float]:
    """Write what `measure` found, and return how far each layer moved."""
    moved = {name: _distance(_current(layers[name]), x, layers[name].eps) for name, x in found.items()}
    for name, statistics in found.items():
        write_statistics(layers[name], statistics)
    return moved


def _layer_by_layer(layers: Layers, passes: Passes) -> dict[str, Moments]:
    """One sweep is exact if each layer comes up in just one round.

    A layer that is called twice also shapes its own later inputs. Then the sweeps go on to the fixed point.
    """
    by_round: dict[str, dict[int, Moments]] = {}
    seen: dict[str, list[Moments]] = defaultdict(list)
    found: dict[str, Moments] = {}
    dtypes = {layer.running_mean.dtype for layer in layers.values()}
    precision, step, last = 0.0, 1.0, math.inf

    def see(name: str, x: Tensor) -> None:
        seen[name].append(moments(full_tensor(x)))
        dtypes.add(x.dtype)

    def collect() -> tuple[dict[str, Moments], float]:
        part = {name: pooled(seen.pop(name)).cpu() for name in list(seen)}
        return part, max(torch.finfo(dtype).eps for dtype in dtypes)

    def settle(name: str, at: int, parts: list[Moments]) -> float:
        """Pool this round with the layer's others, and return how far that is from what the layer had."""
        by_round.setdefault(name, {})[at] = pooled(parts)
        new, layer = pooled(by_round[name].values()), layers[name]
        if not (new.mean + new.variance).isfinite().all():
            _check(name, layer, new)
        old = found.get(name, new)
        share = step if len(by_round[name]) > 1 else 1.0
        mean, variance = old.mean.lerp(new.mean, share), old.variance.lerp(new.variance, share)
        found[name] = Moments(new.values, mean, variance)
        write_statistics(layer, found[name])
        return _distance(old, new, layer.eps)

    for sweep in range(_MAX_SWEEPS):
        change, rounds = 0.0, defaultdict(list)
        with closing(passes.sweep(see, collect)) as results:
            for at, parts in enumerate(results):
                precision = max(precision, *(eps for _, eps in parts))
                for name in dict.fromkeys(name for part, _ in parts for name in part):
                    rounds[name].append(at)
                    change = max(change, settle(name, at, [part[name] for part, _ in parts if name in part]))
        # A model that routes by its data may have moved a layer to other rounds.
        by_round = {name: {at: by_round[name][at] for at in rounds[name]} for name in rounds}
        found = {name: found[name] for name in rounds}
        if not sweep:
            if all(len(at) == 1 for at in rounds.values()):
                return found
            continue
        if change <= max(1e-9, min(8 * precision, max(precision, 1e-4))):
            return found
        if change > 0.7 * last:  # it is swinging about the fixed point
            step = max(step / 2, 0.125)
        last = change
    warnings.warn(
        f"shared BatchNorm layers still moved by {change:.1g}σ after {_MAX_SWEEPS} sweeps", stacklevel=5
    )
    return found


def _one_pass(
    model: nn.Module, layers: Layers, batches: Iterable[Any], forward: Forward, sync: bool
) -> dict[str, Moments]:
    seen: dict[str, list[Moments]] = defaultdict(list)
    calls: list[str] = []
    route: list[str] | None = None  # the first batch's calls, if it meets each layer once
    rest = (batch for batch in batches if batch is not None)
    first = hold(islice(rest, 1), sync)
    forward, lockstep = pacing(model, layers.values(), first, forward, sync)
    batches = hold(chain(first, rest), sync) if lockstep else chain(first, rest)
    spare = padding(batches, sync) if lockstep else 0  # type: ignore[arg-type]

    def see(name: str, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x = args[0] if args else next(iter(kwargs.values()))
        calls.append(name)
        if x.numel():
            seen[name].append(own := quick_moments(full_tensor(x)))
            write_statistics(layer, own)
            if len(seen[name]) > 256:
                seen[name] = [pooled(seen[name])]
        if calls == route:
            raise Stop

    def run() -> dict[str, Moments]:
        nonlocal route
        with ExitStack() as hooks:
            for name, layer in layers.items():
                hooks.enter_context(layer.register_forward_pre_hook(partial(see, name), with_kwargs=True))
            for number, batch in enumerate(batches):
                calls.clear()
                with suppress(Stop):
                    forward(cloned(batch))
                if not number and not lockstep and sorted(calls) == sorted(layers):
                    route = list(calls)
            part = {name: pooled(parts).cpu() for name, parts in seen.items()}
            for _ in range(spare):
                forward(cloned(batch))
        return part

    parts = run_on_all_ranks(run, sync)
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: pooled(part[name] for part in parts if name in part) for name in names}


def _check(name: str, layer: Any, statistics: Moments) -> None:
    name, dtype = name or "the layer", layer.running_var.dtype
    if not torch.cat(statistics[1:]).to(dtype).isfinite().all():
        raise NoStatistics(
            f"the statistics of {name}'s inputs are not finite in {dtype}. Look at the batches and weights"
        )
    if statistics.values < 2:
        raise NoStatistics(f"{name} saw one value in each channel, and a variance needs more")


def _current(layer: Any) -> Moments:
    return Moments(0, layer.running_mean.cpu().double(), layer.running_var.cpu().double())


def _distance(old: Moments, new: Moments, eps: float) -> float:
    """`BatchNormMonitor`'s drift: the root mean square over channels of √((Δμ² + Δσ²) ÷ (σ·σ′))."""
    before, after = (old.variance + eps).sqrt(), (new.variance + eps).sqrt()
    distance = ((old.mean - new.mean).square() + (before - after).square()) / (before * after)
    return float(distance.mean().sqrt().nan_to_num(math.inf, math.inf))
