"""The base of activations with one shape parameter, shared or per channel."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lightning_nnlab._torch.checks import check_bool, check_int, check_number
from lightning_nnlab._torch.elementwise import along


def register_shape(module: nn.Module, name: str, size: int, learnable: bool) -> None:
    """Add a vector under `name`: a parameter or a buffer, so that checkpoints load either way."""
    if check_bool("learnable", learnable):
        module.register_parameter(name, nn.Parameter(torch.empty(size)))
    else:
        module.register_buffer(name, torch.empty(size))


@torch.no_grad()
def assign(tensor: Tensor, values: Sequence[float]) -> None:
    """Set a vector to `values`."""
    tensor.copy_(torch.tensor(values, dtype=tensor.dtype, device=tensor.device))


class Channelwise(nn.Module):
    """Holds the vector that `shape_parameters` names, and lines it up with an input's channels."""

    shape_parameters: tuple[str, ...]

    def __init__(
        self, channels: int | None, start: float | Sequence[float], learnable: bool, dim: int
    ) -> None:
        super().__init__()
        (name,) = self.shape_parameters
        self.channels = None if channels is None else check_int("channels", channels, 1)
        self.dim = check_int("dim", dim, -64)
        size = self.channels or 1
        if hasattr(start, "tolist"):
            start = start.tolist()
        values = start if isinstance(start, (list, tuple)) else [start] * size
        if len(values) != size:
            raise ValueError(f"{name} has {len(values)} values, but channels is {channels}")
        self.start = tuple(check_number(name, value) for value in values)
        register_shape(self, name, size, learnable)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Go back to the starting value."""
        assign(getattr(self, self.shape_parameters[0]), self.start)

    def _aligned(self, values: Tensor, x: Tensor) -> Tensor:
        if self.channels is not None:
            return along(values, x, self.dim, type(self).__name__)
        return values if x.ndim else values[0]

    def extra_repr(self) -> str:
        return "" if self.channels is None else f"channels={self.channels}, dim={self.dim}"
