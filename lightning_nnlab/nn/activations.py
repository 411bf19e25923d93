"""Activations by name."""

from typing import Any

from torch import nn

from lightning_nnlab._torch.checks import check_choice, check_int
from lightning_nnlab.nn.periodic import Sine, Snake
from lightning_nnlab.nn.rational import Rational
from lightning_nnlab.nn.swish import Swish

ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "prelu": nn.PReLU,
    "rrelu": nn.RReLU,
    "elu": nn.ELU,
    "selu": nn.SELU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "identity": nn.Identity,
    "snake": Snake,
    "sine": Sine,
    "rational": Rational,
    "swish": Swish,
}
_CHANNEL_ARGUMENT = {"prelu": "num_parameters", "snake": "channels", "swish": "channels"}


def activation(name: str, channels: int | None = None, **options: Any) -> nn.Module:
    """A new activation module, torch's or this package's.

    Args:
        name: A key of `ACTIVATIONS`. "sine" is sin(x) here, which suits ordinary weights; pass `omega=30`
            with SIREN's initialisation.
        channels: Gives PReLU, Snake and Swish one parameter per channel. The others have no use for it.
        options: Passed to the module's constructor.

    >>> activation("snake", 16, a=5.0)
    Snake(channels=16, dim=1)
    """
    check_choice("activation", name, ACTIVATIONS)
    if name == "sine":
        options.setdefault("omega", 1.0)
    if channels is not None and name in _CHANNEL_ARGUMENT:
        options[_CHANNEL_ARGUMENT[name]] = check_int("channels", channels, 1)
    return ACTIVATIONS[name](**options)
