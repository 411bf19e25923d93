"""Residual blocks that keep a deep network trainable without normalisation."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nnlab._torch.checks import check_int, check_number


class Residual(nn.Module):
    """scale·(shortcut(x) + branch(x)). Further arguments of a call go to the branch.

    Args:
        branch: Any module that returns a tensor.
        shortcut: For a branch that changes the shape. `None` is the identity.
        scale: 1/√2 holds the variance, but trains poorly at depth.

    >>> Residual(nn.Identity())(torch.ones(2))
    tensor([2., 2.])
    """

    def __init__(self, branch: nn.Module, *, shortcut: nn.Module | None = None, scale: float = 1.0) -> None:
        super().__init__()
        if not isinstance(branch, nn.Module):
            raise TypeError(f"branch must be a torch.nn.Module, got {branch!r}")
        self.branch = branch
        self.shortcut = shortcut
        self.scale = check_number("scale", scale)

    def _paths(self, x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        skip = x if self.shortcut is None else self.shortcut(_protected(x, self.shortcut))
        branch = self.branch(_protected(x, self.branch), *args, **kwargs)
        if not isinstance(branch, Tensor):
            raise TypeError(f"the branch must return a tensor, got {type(branch).__name__}")
        if branch.shape != skip.shape:
            raise ValueError(
                f"the branch gives shape {tuple(branch.shape)} and the skip path {tuple(skip.shape)}: "
                "pass a `shortcut` that makes them equal"
            )
        return skip, branch

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        skip, branch = self._paths(x, *args, **kwargs)
        total = skip + branch
        return total if self.scale == 1 else self.scale * total


def _protected(x: Tensor, module: nn.Module) -> Tensor:
    """`x`, or a copy if `module` opens with the likes of `ReLU(inplace=True)`, which edits the skip."""
    while isinstance(module, nn.Sequential) and len(module):
        module = module[0]
    return x.clone() if getattr(module, "inplace", False) else x


class SkipInit(Residual):
    """x + α·branch(x), with one trained α (De and Smith 2020, arXiv 2002.10444).

    Leave the branch's last layer random: if it is zero as well, nothing in the branch ever gets a gradient.

    Args:
        branch: Any module that returns a tensor.
        alpha: The starting α: 0, or at most 1/√(number of blocks).
        shortcut: For a branch that changes the shape.

    >>> SkipInit(nn.Linear(2, 2))(torch.ones(2)).detach()
    tensor([1., 1.])
    """

    shape_parameters = ("alpha",)

    def __init__(self, branch: nn.Module, alpha: float = 0.0, *, shortcut: nn.Module | None = None) -> None:
        super().__init__(branch, shortcut=shortcut)
        self.start = check_number("alpha", alpha)
        self.alpha = nn.Parameter(torch.empty(1))  # not a scalar, which FSDP cannot shard
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Put α back to its start. The branch is left alone."""
        nn.init.constant_(self.alpha, self.start)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        skip, branch = self._paths(x, *args, **kwargs)
        return skip + self.alpha.squeeze() * branch  # as a scalar, α keeps the branch's dtype


class RescaleBlock(Residual):
    """αₖ·x + m·βₖ·branch(x), with βₖ = 1/√(k+c) and αₖ² + βₖ² = 1 (Shao et al. 2020, RescaleNet).

    Every branch then reaches the last block with the same weight, 1/√(L+c). m is trained and starts at 1.

    Args:
        branch: Any module that returns a tensor, initialised to keep the variance.
        index: k, this block's place in the whole network, from 1.
        blocks: L, the number of blocks in the whole network.
        c: `None` is the paper's L; the authors' code has L − 1.
        shortcut: For a branch that changes the shape.

    >>> block = RescaleBlock(nn.Identity(), index=1, blocks=3)
    >>> round(block.alpha, 3), block.beta
    (0.866, 0.5)
    """

    shape_parameters = ("multiplier",)

    def __init__(
        self,
        branch: nn.Module,
        index: int,
        blocks: int,
        *,
        c: float | None = None,
        shortcut: nn.Module | None = None,
    ) -> None:
        super().__init__(branch, shortcut=shortcut)
        if check_int("index", index, 1) > check_int("blocks", blocks, 1):
            raise ValueError(f"index must be at most blocks ({blocks}), got {index}")
        position = index + (blocks if c is None else check_number("c", c, 0))
        self.alpha = math.sqrt((position - 1) / position)
        self.beta = 1 / math.sqrt(position)
        self.multiplier = nn.Parameter(torch.empty(1))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Put the multiplier back to 1. The branch is left alone."""
        nn.init.ones_(self.multiplier)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        skip, branch = self._paths(x, *args, **kwargs)
        # α is within 1/(2L) of 1, which half precision would round away at depth.
        skip = skip.to(torch.promote_types(skip.dtype, self.multiplier.dtype))
        return self.alpha * skip + (self.beta * self.multiplier.squeeze()) * branch

    def extra_repr(self) -> str:
        return f"alpha={self.alpha:.4g}, beta={self.beta:.4g}"
