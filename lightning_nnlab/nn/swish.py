"""Swish with a learnable slope."""

from collections.abc import Sequence

from torch import Tensor

from lightning_nnlab._torch.elementwise import working_dtype
from lightning_nnlab.nn._channelwise import Channelwise


class Swish(Channelwise):
    """x·sigmoid(βx) (Ramachandran, Zoph and Le 2017, arXiv 1710.05941). β = 1 is SiLU; large β nears ReLU.

    Args:
        channels: Give each of this many channels its own β. `None` shares one, and takes any shape.
        beta: The starting β, or one per channel.
        learnable: Whether β is trained.
        dim: The channel dimension.

    >>> import torch
    >>> Swish(beta=0.0, learnable=False)(torch.tensor([-2.0, 4.0]))
    tensor([-1.,  2.])
    """

    shape_parameters = ("beta",)
    beta: Tensor

    def __init__(
        self,
        channels: int | None = None,
        beta: float | Sequence[float] = 1.0,
        *,
        learnable: bool = True,
        dim: int = 1,
    ) -> None:
        super().__init__(channels, beta, learnable, dim)

    def forward(self, x: Tensor) -> Tensor:
        wide = x.to(working_dtype(x))
        return (wide * (self._aligned(self.beta, x).to(wide.dtype) * wide).sigmoid()).to(x.dtype)
