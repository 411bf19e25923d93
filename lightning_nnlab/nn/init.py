"""Weight initialisers in the style of `torch.nn.init`, and layers that remember theirs."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nnlab.functional._checks import check_choice, check_number
from lightning_nnlab.functional.snake import snake_moments

Initializer = Callable[[Tensor], object]


def _fan_in(weight: Tensor) -> int:
    if weight.ndim < 2:
        raise ValueError(f"weight must have at least 2 dimensions, got shape {tuple(weight.shape)}")
    return max(1, math.prod(weight.shape[1:]))


def lecun_normal_(weight: Tensor, gain: float = 1.0) -> Tensor:
    """Fill `weight` from N(0, gain²/fan_in). Gain 1 is what SELU needs (Klambauer et al. 2017).

    torch's `calculate_gain("selu")` is 0.75, under which the signal fades with depth.

    >>> round(lecun_normal_(torch.empty(4000, 100)).std().item(), 2)
    0.1
    """
    return nn.init.normal_(weight, std=check_number("gain", gain, 0) / math.sqrt(_fan_in(weight)))


def snake_uniform_(weight: Tensor, a: float = 0.5, correction: str = "second_moment") -> Tensor:
    """Fill the weight of a layer that is fed by `Snake(a=a)` from U(±gain·√(3/fan_in)).

    Args:
        weight: Of a Linear or Conv layer.
        a: The frequency of the Snake before it.
        correction: "second_moment" sets the gain to 1/√E[snake(z)²], which holds the scale with depth.
            "variance" is the paper's correction, 1/√Var, under which it still grows. "none" is the paper's
            plain gain of 1, and right for a first layer.

    >>> round(snake_uniform_(torch.empty(4000, 3), correction="none").max().item(), 2)
    1.0
    """
    mean, second_moment = snake_moments(check_number("a", a))
    divisors = {"second_moment": second_moment, "variance": second_moment - mean**2, "none": 1.0}
    bound = math.sqrt(3 / _fan_in(weight) / divisors[check_choice("correction", correction, divisors)])
    return nn.init.uniform_(weight, -bound, bound)


def siren_uniform_(weight: Tensor, omega: float = 30.0, first: bool = False) -> Tensor:
    """SIREN's weights (Sitzmann et al. 2020): U(±1/fan_in) in the first layer, then U(±√(6/fan_in)/ω).

    >>> round(siren_uniform_(torch.empty(4000, 6), omega=10.0).max().item(), 2)
    0.1
    """
    if check_number("omega", omega) == 0:
        raise ValueError("omega must not be 0")
    bound = 1 / _fan_in(weight) if first else math.sqrt(6 / _fan_in(weight)) / abs(omega)
    return nn.init.uniform_(weight, -bound, bound)


def measure_gain(activation: nn.Module, centered: bool = False) -> float:
    """The gain for `lecun_normal_` that undoes an elementwise activation's effect on a unit normal signal.

    It is 1/√E[f(z)²], by quadrature, or 1/√Var f(z) when the next layer's input is `centered`, as by
    `PreBias`. The activation must be on the CPU and accept a vector.

    >>> round(measure_gain(nn.ReLU()), 3), round(measure_gain(nn.ReLU(), centered=True), 3)
    (1.414, 1.713)
    """
    z = torch.linspace(-8, 8, 8001, device="cpu")
    density = torch.softmax(-z.double().square() / 2, dim=0)
    was_training = activation.training
    with torch.no_grad():
        y = activation.eval()(z).double()  # in eval mode RReLU draws nothing
    activation.train(was_training)
    return float(density @ (y - centered * (density @ y)).square()) ** -0.5


class _Remembering:
    """Keeps the initialiser, so that `reset_parameters()` draws from it and not from torch's default."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, *args: Any, init: Initializer, zero_bias: bool = True, **kwargs: Any) -> None:
        self.init, self.zero_bias = init, zero_bias
        super().__init__(*args, **kwargs)

    def reset_parameters(self) -> None:
        """Redraw the weight with `init`. The bias is zero, or torch's usual U(±1/√fan_in)."""
        with torch.no_grad():
            self.init(self.weight)
            if self.bias is not None:
                bound = 0.0 if self.zero_bias else _fan_in(self.weight) ** -0.5
                self.bias.uniform_(-bound, bound)


class InitializedLinear(_Remembering, nn.Linear):  # type: ignore[misc]
    """`nn.Linear` with two more keywords: `init`, which fills the weight, and `zero_bias=True`.

    >>> layer = InitializedLinear(2, 1, init=nn.init.ones_)
    >>> layer.reset_parameters()
    >>> layer.weight.tolist(), layer.bias.abs().tolist()
    ([[1.0, 1.0]], [0.0])
    """


class InitializedConv2d(_Remembering, nn.Conv2d):  # type: ignore[misc]
    """`nn.Conv2d` with the `init` and `zero_bias` of `InitializedLinear`."""
