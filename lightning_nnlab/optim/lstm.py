"""The recurrent network inside the learned optimiser."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nnlab._torch.checks import check_int, check_number
from lightning_nnlab._torch.elementwise import full_precision


class CoordinateLSTM(nn.Module):
    """Turns each gradient coordinate into its update (Andrychowicz et al. 2016, arXiv 1606.04474).

    update = scale·Linear(LSTM(features(g))). All coordinates share the weights, and each has its own state.

    Args:
        hidden: Units in each LSTM layer.
        layers: LSTM layers.
        scale: The factor on the output.
        p: The features are max(log|g|/p, −1) and clamp(g·eᵖ, −1, 1). `None` feeds g itself.

    >>> network = CoordinateLSTM()
    >>> gradient = torch.ones(7)
    >>> update, memory = network(gradient, network.initial_memory(gradient))
    >>> update.shape, memory.shape
    (torch.Size([7]), torch.Size([4, 7, 20]))
    """

    def __init__(self, hidden: int = 20, layers: int = 2, scale: float = 0.1, p: float | None = 10.0) -> None:
        super().__init__()
        self.hidden = check_int("hidden", hidden, 1)
        self.scale = check_number("scale", scale, 0)
        self.p = None if p is None else check_number("p", p, 1, 80)
        inputs = [1 if p is None else 2] + [hidden] * (check_int("layers", layers, 1) - 1)
        self.cells = nn.ModuleList(nn.LSTMCell(size, hidden) for size in inputs)
        self.output = nn.Linear(hidden, 1)

    def initial_memory(self, like: Tensor) -> Tensor:
        """Zeros of shape (2·layers, coordinates, hidden): each layer's output, then its cell."""
        shape = (2 * len(self.cells), like.numel(), self.hidden)
        return torch.zeros(shape, dtype=self.output.weight.dtype, device=like.device)

    def forward(self, gradient: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """The update for a gradient vector, and the next memory. Autocast would blur both, so it is off."""
        with full_precision(gradient):
            x = gradient.to(memory.dtype)[:, None]
            if self.p is not None:
                size = x.abs().clamp_min(math.exp(-self.p)).log() / self.p
                x = torch.cat([size, (x * math.exp(self.p)).clamp(-1, 1)], dim=1)
            previous, following = memory.unbind(), []
            for index, cell in enumerate(self.cells):
                x, kept = cell(x, previous[2 * index : 2 * index + 2])
                following += [x, kept]
            return self.scale * self.output(x)[:, 0], torch.stack(following)

    def pack(self) -> dict[str, Any]:
        """The settings and a copy of the weights, as plain data for `torch.save`."""
        settings = {"hidden": self.hidden, "layers": len(self.cells), "scale": self.scale, "p": self.p}
        weights = {name: x.to("cpu", torch.float32, copy=True) for name, x in self.state_dict().items()}
        return {"settings": settings, "weights": weights}

    @classmethod
    def unpack(cls, packed: dict[str, Any]) -> "CoordinateLSTM":
        """The network that `pack` described, in float32 on the CPU. The random generator is not touched."""
        with torch.device("meta"):
            network = cls(**packed["settings"])
        network.float().to_empty(device="cpu").load_state_dict(packed["weights"])
        return network
