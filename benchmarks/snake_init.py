"""How each of `snake_init_`'s corrections holds the signal: python -m benchmarks.snake_init"""

import statistics

import torch
from torch import nn

from lightning_nnlab import nn as layers


def spread(values):
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def scale():
    """The second moment after 50 Snake layers of width 512, and the gradient's gain through them."""
    for a in (0.5, 5.0):
        for correction in ("none", "variance", "second_moment", "stable"):
            moments, gains = [], []
            for seed in range(5):
                torch.manual_seed(seed)
                y = x = torch.randn(32, 512, requires_grad=True)
                for _ in range(50):
                    linear = nn.Linear(512, 512).requires_grad_(False)
                    layers.snake_init_(linear, a, correction)
                    y = linear(layers.Snake(a=a)(y))
                moments.append(y.square().mean(1).median().item())
                gains.append(
                    torch.autograd.grad(y, x, torch.randn_like(y))[0].square().mean(1).median().item()
                )
            print(f"| {a} | {correction} | {spread(moments)} | {spread(gains)} |", flush=True)


if __name__ == "__main__":
    scale()
