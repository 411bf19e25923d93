"""What torch's functions mean for the signal: which hold weights, and where each activation is off or flat."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

INF = math.inf


class Curve(NamedTuple):
    """The regions of an activation's input. Where it is off or flat, its slope is under 2% of its steepest."""

    off: float = -INF
    """At or below this it passes on neither signal nor gradient."""
    low: float = -INF
    """Below this it is flat, at a value that counts as saturation."""
    high: float = INF
    gate_off: float = -INF
    """`off` of the rectifier x·f(x), should it turn out to be part of one, as in a hand-written GELU."""

    @property
    def is_relu(self) -> bool:
        return self.off == 0 and self.high == INF

    @property
    def saturates(self) -> bool:
        return self.low > -INF or self.high < INF


_CURVES = {
    "relu": Curve(off=0.0),
    "relu6": Curve(off=0.0, high=6.0),
    "gelu": Curve(off=-3.0),
    "silu": Curve(off=-6.0),
    "mish": Curve(off=-6.0),
    "hardswish": Curve(off=-3.0),
    "tanh": Curve(low=-2.65, high=2.65, gate_off=-3.0),
    "sigmoid": Curve(low=-5.3, high=5.3, gate_off=-6.0),
    "hardsigmoid": Curve(low=-3.0, high=3.0, gate_off=-3.0),
    "softsign": Curve(low=-6.1, high=6.1),
    "elu": Curve(low=-4.0),
    "selu": Curve(low=-4.0),
    **dict.fromkeys(["leaky_relu", "prelu", "rrelu", "sin"], Curve()),
}
ACTIVATIONS = frozenset({*_CURVES, "hardtanh", "softplus", "celu", "clamp", "clamp_min"})
# Snake and Sine never flatten, and a rational's shape is learned. Swish is found as x·sigmoid(βx).
_OWN_ACTIVATIONS = frozenset({"Snake", "Sine", "Rational"})

_CONVOLUTIONS = {f"conv{kind}{n}d": n for kind in ("", "_transpose") for n in (1, 2, 3)}
_PRODUCTS = frozenset({"matmul", "mm", "bmm", "addmm", "einsum"})
_DEEP = {"multi_head_attention_forward": "attention", "rnn_tanh": "rnn", "rnn_relu": "rnn"}
_DEEP |= {name: name for name in ("lstm", "gru", "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell")}
WEIGHTED = frozenset({"linear", "bilinear", "embedding", "embedding_bag", *_CONVOLUTIONS, *_PRODUCTS, *_DEEP})
CHANNEL_NORMS = frozenset({"batch_norm", "group_norm", "instance_norm"})
FEATURE_NORMS = frozenset({"layer_norm", "rms_norm"})
# No signal comes in through these functions' later arguments.
FIRST_ONLY = CHANNEL_NORMS | FEATURE_NORMS | {"to", "type_as", "view_as", "reshape_as", "expand_as"}


def curve(op: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Curve | None:
    """The curve of a call to one of `ACTIVATIONS`. `None` for a clamp that is not a ReLU."""

    def argument(position: int, name: str, default: Any) -> Any:
        return args[position] if len(args) > position else kwargs.get(name, default)

    if op == "hardtanh":
        low, high = argument(1, "min_val", -1.0), argument(2, "max_val", 1.0)
        return Curve(off=0.0, high=high) if low == 0 else Curve(low=low, high=high)
    if op == "softplus":
        beta = argument(1, "beta", 1.0)
        return Curve(off=-4.0 / beta) if beta > 0 else Curve()
    if op == "celu":
        alpha = argument(1, "alpha", 1.0)
        return Curve(low=-4.0 * alpha) if alpha > 0 else Curve()
    if op.startswith("clamp"):
        low = argument(1, "min", None)
        is_relu = isinstance(low, (int, float)) and low == 0 and argument(2, "max", None) is None
        return _CURVES["relu"] if is_relu else None
    return _CURVES[op]


def is_own_activation(layer: nn.Module) -> bool:
    """Whether this is one of the package's activations, whose kernels are not worth looking into."""
    return any(
        kind.__name__ in _OWN_ACTIVATIONS and kind.__module__.startswith("lightning_nnlab.")
        for kind in type(layer).__mro__
    )


def is_product(op: str) -> bool:
    """Whether `op` is a weight layer only if one factor is a weight, unlike the products inside attention."""
    return op in _PRODUCTS


def is_projection(op: str) -> bool:
    """Whether this weight layer is simple enough to be the shortcut of a residual block."""
    return op not in _DEEP


def label(op: str) -> str:
    return _DEEP.get(op, op)


def unit_axis(op: str, output: Tensor, weight: Tensor | None) -> int | None:
    """The dimension along which a weight layer lays out its units. `weight` is that of a product."""
    if op in _CONVOLUTIONS:
        return output.ndim - 1 - _CONVOLUTIONS[op]
    if weight is None:
        return output.ndim - 1
    if weight.ndim < 2:
        return None
    return next((axis for axis in range(output.ndim - 1, -1, -1) if output.shape[axis] in weight.shape), None)
