"""Weight initialisers in the style of `torch.nn.init`, and layers that remember theirs."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nnlab._torch.checks import check_bool, check_number
from lightning_nnlab.nn._snake import snake_scales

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


def lecun_uniform_(weight: Tensor, gain: float = 1.0) -> Tensor:
    """Fill `weight` from U(±gain·√(3/fan_in)). Gain 1 is the Snake paper's initialisation.

    >>> round(lecun_uniform_(torch.empty(4000, 3)).max().item(), 2)
    1.0
    """
    bound = check_number("gain", gain, 0) * math.sqrt(3 / _fan_in(weight))
    return nn.init.uniform_(weight, -bound, bound)


def snake_init_(
    layer: nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d, a: float = 0.5, correction: str = "stable"
) -> None:
    """Initialise the weight and the bias of a layer that is fed by `Snake(a=a)`.

    Args:
        layer: A Linear or Conv layer.
        a: The frequency of the Snake before it.
        correction: "none" is the paper's gain of 1, and right for a first layer. "variance" is the paper's
            correction, and "second_moment" is exact at infinite width. "stable" holds at real widths too,
            and needs a bias. `functional.snake.snake_scales` has the formulas.

    >>> layer = nn.Linear(3, 4000)
    >>> snake_init_(layer)
    >>> round(layer.bias.std().item(), 1)
    0.3
    """
    if not isinstance(layer, (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)):
        raise TypeError(f"layer must be a Linear or Conv layer, got {type(layer).__name__}")
    gain, bias_std = snake_scales(a, correction)
    if layer.bias is not None:
        nn.init.normal_(layer.bias, std=bias_std)
    elif bias_std:
        raise ValueError("correction='stable' needs a layer with a bias. Without one use 'second_moment'")
    lecun_uniform_(layer.weight, gain)


def siren_uniform_(weight: Tensor, omega: float = 30.0, first: bool = False) -> Tensor:
    """SIREN's weights (Sitzmann et al. 2020): U(±1/fan_in) in the first layer, then U(±√(6/fan_in)/ω).

    >>> round(siren_uniform_(torch.empty(4000, 6), omega=10.0).max().item(), 2)
    0.1
    """
    if check_number("omega", omega) == 0:
        raise ValueError("omega must not be 0")
    bound = 1 / _fan_in(weight) if check_bool("first", first) else math.sqrt(6 / _fan_in(weight)) / abs(omega)
    return nn.init.uniform_(weight, -bound, bound)


def measure_gain(activation: nn.Module, centered: bool = False) -> float:
    """The gain for `lecun_normal_` that undoes an elementwise activation's effect on a unit normal signal.

    It is 1/√E[f(z)²], by quadrature, or 1/√Var f(z) when the next layer's input is `centered`, as by
    `PreBias`. The activation must be on the CPU and accept a vector.

    >>> round(measure_gain(nn.ReLU()), 3), round(measure_gain(nn.ReLU(), centered=True), 3)
    (1.414, 1.713)
    """
    check_bool("centered", centered)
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

    def __init__(self, *args: Any, init: Initializer, bias_std: float | None = 0.0, **kwargs: Any) -> None:
        self.init = init
        self.bias_std = None if bias_std is None else check_number("bias_std", bias_std, 0)
        super().__init__(*args, **kwargs)

    def reset_parameters(self) -> None:
        """Redraw the weight with `init`. The bias is normal, or with no `bias_std` torch's U(±1/√fan_in)."""
        with torch.no_grad():
            self.init(self.weight)
            if self.bias is not None and self.bias_std is not None:
                self.bias.normal_(std=self.bias_std)
            elif self.bias is not None:
                bound = _fan_in(self.weight) ** -0.5
                self.bias.uniform_(-bound, bound)


class InitializedLinear(_Remembering, nn.Linear):  # type: ignore[misc]
    """`nn.Linear` with two more keywords: `init`, which fills the weight, and `bias_std=0.0`.

    >>> layer = InitializedLinear(2, 1, init=nn.init.ones_)
    >>> layer.reset_parameters()
    >>> layer.weight.tolist(), layer.bias.abs().tolist()
    ([[1.0, 1.0]], [0.0])
    """


class InitializedConv2d(_Remembering, nn.Conv2d):
    """`nn.Conv2d` with the `init` and `bias_std` of `InitializedLinear`."""
