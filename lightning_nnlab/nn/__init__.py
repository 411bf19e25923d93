"""Layers, initialisers and helpers for any PyTorch model. Nothing here imports Lightning."""

from typing import TYPE_CHECKING, Any

from lightning_nnlab.nn._rotation import frobenius_loss, geodesic_angle, to_rotation
from lightning_nnlab.nn.activations import ACTIVATIONS, activation
from lightning_nnlab.nn.blocks import RescaleBlock, Residual, SkipInit
from lightning_nnlab.nn.groups import parameter_groups
from lightning_nnlab.nn.init import (
    InitializedConv2d,
    InitializedLinear,
    lecun_normal_,
    lecun_uniform_,
    measure_gain,
    siren_uniform_,
    snake_init_,
)
from lightning_nnlab.nn.mlp import MLP
from lightning_nnlab.nn.periodic import Sine, Snake
from lightning_nnlab.nn.prebias import PreBias
from lightning_nnlab.nn.rational import Rational
from lightning_nnlab.nn.residual_network import ResidualNetwork
from lightning_nnlab.nn.rotation import RotationHead
from lightning_nnlab.nn.swap import swap_activations
from lightning_nnlab.nn.swish import Swish

if TYPE_CHECKING:
    from lightning_nnlab.nn.metrics import GeodesicError

__all__ = [
    "ACTIVATIONS",
    "MLP",
    "GeodesicError",
    "InitializedConv2d",
    "InitializedLinear",
    "PreBias",
    "Rational",
    "RescaleBlock",
    "Residual",
    "ResidualNetwork",
    "RotationHead",
    "Sine",
    "SkipInit",
    "Snake",
    "Swish",
    "activation",
    "frobenius_loss",
    "geodesic_angle",
    "lecun_normal_",
    "lecun_uniform_",
    "measure_gain",
    "parameter_groups",
    "siren_uniform_",
    "snake_init_",
    "swap_activations",
    "to_rotation",
]


def __getattr__(name: str) -> Any:
    if name == "GeodesicError":
        from lightning_nnlab.nn.metrics import GeodesicError

        return GeodesicError
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
