"""Layers, initialisers and helpers for any PyTorch model. Nothing here imports Lightning."""

from lightning_nnlab.nn.activations import ACTIVATIONS, activation
from lightning_nnlab.nn.blocks import RescaleBlock, Residual, SkipInit
from lightning_nnlab.nn.groups import parameter_groups
from lightning_nnlab.nn.init import (
    InitializedConv2d,
    InitializedLinear,
    lecun_normal_,
    measure_gain,
    siren_uniform_,
    snake_uniform_,
)
from lightning_nnlab.nn.periodic import Sine, Snake
from lightning_nnlab.nn.prebias import PreBias
from lightning_nnlab.nn.rational import Rational
from lightning_nnlab.nn.residual_network import ResidualNetwork
from lightning_nnlab.nn.swish import Swish

__all__ = [
    "ACTIVATIONS",
    "InitializedConv2d",
    "InitializedLinear",
    "PreBias",
    "Rational",
    "RescaleBlock",
    "Residual",
    "ResidualNetwork",
    "Sine",
    "SkipInit",
    "Snake",
    "Swish",
    "activation",
    "lecun_normal_",
    "measure_gain",
    "parameter_groups",
    "siren_uniform_",
    "snake_uniform_",
]
