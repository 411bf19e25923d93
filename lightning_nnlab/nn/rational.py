"""The trainable rational activation."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lightning_nnlab._torch.checks import check_bool, check_choice, check_int, check_number
from lightning_nnlab.nn._channelwise import assign, register_shape
from lightning_nnlab.nn._rational import rational
from lightning_nnlab.nn._rational_fit import Coefficients, fit_rational

MAX_DEGREE = 10  # beyond it the powers of x are too alike for float32 coefficients to hold a fit

# The paper's minimax fits to ReLU on [-1, 1].
_PUBLISHED: dict[tuple[int, int], Coefficients] = {
    (3, 2): ((0.0218, 0.5, 1.5957, 1.1915), (1.0, 0.0, 2.383)),
    (5, 4): ((0.0043, 0.5, 8.3779, 40.9101, 69.9321, 37.5756), (1.0, 0.0, 81.8202, 0.0, 75.1512)),
}
_SHAPES: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "leaky_relu": F.leaky_relu,
    "elu": F.elu,
    "selu": F.selu,
    "gelu": F.gelu,
    "silu": F.silu,
    "swish": F.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "identity": torch.clone,
}
_fit_once = lru_cache(maxsize=64)(fit_rational)


class Rational(nn.Module):
    """P(x)/Q(x) with trained coefficients (Boullé, Nakatsukasa and Townsend 2020, arXiv 2004.01902).

    `numerator` and `denominator` hold the coefficients, lowest power first. The default is the paper's
    seven, which follow ReLU on [-1, 1] only: R(-3) = -0.86.

    Args:
        degrees: The degrees of P and Q, each from 1 to 10.
        init: The starting shape: relu, leaky_relu, elu, selu, gelu, silu, swish, tanh, sigmoid, identity,
            or a function of a float64 tensor.
        interval: Where to fit that shape. `None` takes the paper's coefficients for ReLU at degrees (3, 2)
            and (5, 4), and fits anything else on [-3, 3].
        safe: Keep Q positive whatever its coefficients become. `False` is the paper's unguarded form.
        learnable: Whether the coefficients are trained.

    >>> Rational(learnable=False)(torch.tensor([-1.0, 0.0, 1.0]))
    tensor([-0.0219,  0.0218,  0.9781])
    """

    shape_parameters = ("numerator", "denominator")
    numerator: Tensor
    denominator: Tensor

    def __init__(
        self,
        degrees: tuple[int, int] = (3, 2),
        init: str | Callable[[Tensor], Tensor] = "relu",
        *,
        interval: tuple[float, float] | None = None,
        safe: bool = True,
        learnable: bool = True,
    ) -> None:
        super().__init__()
        upper, lower = (check_int("each of degrees", degree, 1) for degree in _pair("degrees", degrees))
        if max(upper, lower) > MAX_DEGREE:
            raise ValueError(f"each of degrees must be at most {MAX_DEGREE}, got {degrees!r}")
        self.degrees = (upper, lower)
        self.safe = check_bool("safe", safe)
        low, high = (check_number("each end of interval", x) for x in _pair("interval", interval or (-3, 3)))
        if low >= high:
            raise ValueError(f"interval must run from low to high, got {interval!r}")
        if callable(init):
            self.start = fit_rational(init, self.degrees, (low, high), safe)
        elif init == "relu" and interval is None and self.degrees in _PUBLISHED:
            self.start = _PUBLISHED[self.degrees]
        else:
            shape = _SHAPES[check_choice("init", init, _SHAPES)]
            self.start = _fit_once(shape, self.degrees, (low, high), safe)
        for name, values in zip(self.shape_parameters, self.start, strict=True):
            register_shape(self, name, len(values), learnable)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Go back to the starting shape."""
        assign(self.numerator, self.start[0])
        assign(self.denominator, self.start[1])

    def forward(self, x: Tensor) -> Tensor:
        return rational(x, self.numerator, self.denominator, safe=self.safe)

    def extra_repr(self) -> str:
        return f"degrees={self.degrees}, safe={self.safe}"


def _pair(name: str, value: object) -> tuple[object, object]:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise ValueError(f"{name} must be a pair, got {value!r}")
    return value[0], value[1]
