"""Periodic activations."""

from collections.abc import Sequence

from torch import Tensor, nn

from lightning_nnlab._torch.checks import check_number
from lightning_nnlab._torch.elementwise import working_dtype
from lightning_nnlab.nn._channelwise import Channelwise
from lightning_nnlab.nn._snake import snake


class Snake(Channelwise):
    """x + sin²(ax)/a (Ziyin, Hartwig and Ueda 2020, arXiv 2006.08195): a trend with a ripple of period π/a.

    Args:
        channels: Give each of this many channels its own `a`. `None` shares one, and takes any shape.
        a: The starting frequency, or one per channel. 0.5 suits most tasks, 5 to 50 periodic data.
        learnable: Whether `a` is trained.
        dim: The channel dimension: 1 for (batch, channel, …), -1 for (batch, time, channel).

    >>> import torch
    >>> Snake(a=1.0, learnable=False)(torch.tensor([0.0, torch.pi / 2]))
    tensor([0.0000, 2.5708])
    """

    shape_parameters = ("a",)
    a: Tensor

    def __init__(
        self,
        channels: int | None = None,
        a: float | Sequence[float] = 0.5,
        *,
        learnable: bool = True,
        dim: int = 1,
    ) -> None:
        super().__init__(channels, a, learnable, dim)

    def forward(self, x: Tensor) -> Tensor:
        return snake(x, self._aligned(self.a, x))


class Sine(nn.Module):
    """sin(ωx), SIREN's activation (Sitzmann et al. 2020, arXiv 2006.09661).

    Args:
        omega: The frequency ω. SIREN's 30 needs weights from `siren_uniform_`; with ordinary ones use 1.

    >>> import torch
    >>> Sine(omega=2.0)(torch.tensor([torch.pi / 4]))
    tensor([1.])
    """

    def __init__(self, omega: float = 30.0) -> None:
        super().__init__()
        self.omega = check_number("omega", omega)

    def forward(self, x: Tensor) -> Tensor:
        return (self.omega * x.to(working_dtype(x))).sin().to(x.dtype)

    def extra_repr(self) -> str:
        return f"omega={self.omega:g}"
