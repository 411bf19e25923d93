"""What a depth profile says is wrong. Each function returns findings by topic, `None` where all is well."""

import math
from collections.abc import Mapping, Sequence
from statistics import median

from lightning_nnlab._methods.signal.profile import SignalPoint
from lightning_nnlab._report.findings import Finding
from lightning_nnlab._torch.modules import listing

# A signal must pass both a level and a change from the first layer's: inputs come in any unit.
_EXPLODED_LEVEL, _EXPLODED_GROWTH = 1e4, 1e3
_VANISHED_LEVEL, _VANISHED_DECAY = 1e-5, 1e-4
_GRADIENT_EXPLODED, _GRADIENT_VANISHED = 1e3, 1e-4
_OVERFLOW = "lower the learning rate, clip gradients, or look for NaN in the inputs and the loss"
_SCALE = "add normalisation, or start residual branches at zero with lightning_nnlab.nn.SkipInit"
_GAIN = "initialise with the activation's gain, or add normalisation or residual connections"

Findings = dict[str, Finding | None]


def deepest(points: Sequence[SignalPoint]) -> SignalPoint:
    """The last hidden point. The last weight layer is often a head, on a scale of its own."""
    return next((point for point in reversed(points) if point.kind != "layer"), points[-1])


def undecided(points: Sequence[SignalPoint], threshold: float) -> list[SignalPoint]:
    """The activations that more samples may show to have too many dead units."""
    return [x for x in points if len(x.dead) < threshold * x.units <= len(x.dead) + len(x.silent)]


def of_units(points: Sequence[SignalPoint], threshold: float, min_samples: int) -> Findings:
    def finding(
        kind: str, field: str, among: Sequence[SignalPoint], state: str, remedy: str
    ) -> Finding | None:
        if not among:
            return None
        worst, *rest = sorted(among, key=lambda x: len(getattr(x, field)) / x.units, reverse=True)
        count = f"{len(getattr(worst, field))} of {worst.units} units"
        where = f" after {worst.source}" if worst.source else ""
        return Finding(kind, listing([x.name for x in (worst, *rest)]), f"{count}{where} {state}", remedy)

    def over(field: str) -> list[SignalPoint]:
        return [x for x in points if len(getattr(x, field)) >= max(1, threshold * x.units)]

    return {
        "dead": finding(
            "dead",
            "dead",
            over("dead"),
            f"are dead: off for {min_samples} samples or more",
            "lower the learning rate or warm it up, normalise before the activation, or use a leaky one",
        ),
        "too_few_samples": finding(
            "too_few_samples",
            "silent",
            [] if over("dead") else undecided(points, threshold),
            f"were off lately, but for fewer than the {min_samples} samples that would show them dead",
            "train for more steps, or lower min_samples, to settle it",
        ),
        "saturated": finding(
            "saturated",
            "saturated",
            over("saturated"),
            "are saturated, and pass almost no gradient",
            "normalise the activation's inputs, or start the weights that feed it smaller",
        ),
    }


def of_signal(points: Sequence[SignalPoint]) -> Findings:
    found: Findings = dict.fromkeys(["non_finite", "exploding_signal", "vanishing_signal"])
    if broken := next((point for point in points if not point.finite), None):
        evidence = "the forward pass first gives NaN or infinity here"
        return found | {"non_finite": Finding("non_finite", broken.name, evidence, _OVERFLOW)}
    first, last = points[0], deepest(points)
    if math.isnan(last.variance):  # a batch of one says nothing new
        return {"non_finite": None}
    peak = max(points, key=lambda x: x.variance if x.variance >= 0 else 0.0)

    def change(verb: str, point: SignalPoint) -> str:
        return f"the signal {verb}: variance {point.variance:.2g}, from {first.variance:.2g} at {first.name}"

    if peak.variance > max(_EXPLODED_LEVEL, _EXPLODED_GROWTH * first.variance):
        found["exploding_signal"] = Finding("exploding_signal", peak.name, change("explodes", peak), _SCALE)
    elif last.variance < min(_VANISHED_LEVEL, _VANISHED_DECAY * first.variance):
        found["vanishing_signal"] = Finding("vanishing_signal", last.name, change("vanishes", last), _GAIN)
    return found


def _ends(norms: Mapping[str, float]) -> tuple[list[float], list[float]]:
    """The first and last quarters. A norm of exactly 0 lies behind a weight that starts at 0, by design."""
    values = [norm for norm in norms.values() if norm > 0]
    quarter = math.ceil(len(values) / 4)
    return values[:quarter], values[len(values) - quarter :]


def gradient_ratio(norms: Mapping[str, float]) -> float | None:
    """The median norm in the first quarter of the weight layers, over that in the last."""
    early, late = _ends(norms)
    return median(early) / median(late) if early else None


def of_gradient(norms: Mapping[str, float], by_depth: Mapping[str, float]) -> Findings:
    found: Findings = dict.fromkeys(["non_finite_gradient", "exploding_gradient", "vanishing_gradient"])
    if broken := [name for name, norm in norms.items() if not math.isfinite(norm)]:
        finding = Finding("non_finite", listing(broken), "the gradient is NaN or infinite", _OVERFLOW)
        return found | {"non_finite_gradient": finding}
    early, late = _ends(by_depth)
    if not early:
        return found
    subject = listing([name for name, norm in by_depth.items() if norm > 0][: len(early)], 2)
    sizes = f"norm {median(early):.2g} in the first layers, {median(late):.2g} in the last"
    # Each end is given the benefit of the doubt, as layers of different kinds differ a hundredfold.
    if median(early) > _GRADIENT_EXPLODED * max(late):
        remedy = "add residual connections, or start the weights smaller"
        found["exploding_gradient"] = Finding(
            "exploding_gradient", subject, f"the gradient explodes: {sizes}", remedy
        )
    elif max(early) < _GRADIENT_VANISHED * median(late):
        found["vanishing_gradient"] = Finding(
            "vanishing_gradient", subject, f"the gradient vanishes: {sizes}", _GAIN
        )
    return found
