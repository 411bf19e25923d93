"""The maths of `nn.Rational`."""

from lightning_nnlab.nn._rational import pole_free

__all__ = ["pole_free"]
