"""One residual network, with the way it controls its scale as an argument."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_nnlab._torch.checks import check_choice, check_int, check_number
from lightning_nnlab.nn import activations
from lightning_nnlab.nn.blocks import RescaleBlock, Residual, SkipInit
from lightning_nnlab.nn.init import InitializedConv2d, InitializedLinear, lecun_normal_, measure_gain
from lightning_nnlab.nn.prebias import PreBias

SCHEMES = ("none", "sqrt2", "batch_norm", "skipinit", "regularized_skipinit", "rescale")


class ResidualNetwork(nn.Module):
    """A stem, `depth` pre-activation residual blocks and a linear head.

    Each layer of a branch is (BatchNorm), activation, (PreBias), weights. Weights are normal, with the gain
    that makes a branch keep a unit variance: He's √2 for ReLU.

    Args:
        in_features: Input features, or image channels.
        out_features: Outputs, such as classes.
        depth: The number of residual blocks.
        width: Features or channels. A list makes stages, over which the blocks are spread evenly; in a
            convolutional network each later stage halves the resolution.
        scheme: "none", "sqrt2" (each block divided by √2), "batch_norm", "skipinit",
            "regularized_skipinit" (with biases and dropout) or "rescale" (RescaleNet).
        kind: "mlp" flattens each sample; "conv" takes (batch, channel, height, width) and uses 3×3 kernels.
        activation: A name that `activation` knows.
        activation_options: Arguments for its constructor.
        branch_layers: Weight layers in each branch.
        alpha: SkipInit's starting α.
        dropout: The drop rate before the head. `None` is 0.2 for "regularized_skipinit" and 0 otherwise.

    >>> ResidualNetwork(3, 10, depth=4, width=[8, 16], kind="conv")(torch.zeros(2, 3, 8, 8)).shape
    torch.Size([2, 10])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        depth: int = 8,
        width: int | Sequence[int] = 64,
        scheme: str = "skipinit",
        kind: str = "mlp",
        *,
        activation: str = "relu",
        activation_options: dict[str, Any] | None = None,
        branch_layers: int = 2,
        alpha: float = 0.0,
        dropout: float | None = None,
    ) -> None:
        super().__init__()
        self.scheme = check_choice("scheme", scheme, SCHEMES)
        self.kind = check_choice("kind", kind, ("mlp", "conv"))
        widths = [check_int("width", w, 1) for w in (width if isinstance(width, Sequence) else [width])]
        if not 1 <= len(widths) <= check_int("depth", depth, 1):
            raise ValueError(f"width must list between 1 and depth ({depth}) stages, got {width!r}")
        check_int("branch_layers", branch_layers, 1)
        if alpha != 0 and "skipinit" not in scheme:
            raise ValueError(f"alpha is SkipInit's, and has no effect with scheme={scheme!r}")
        if dropout is None:
            dropout = 0.2 if scheme == "regularized_skipinit" else 0.0
        self._activation: Callable[..., nn.Module] = partial(
            activations.activation, activation, **(activation_options or {})
        )
        with torch.device("cpu"):
            gain = measure_gain(self._activation(), centered=scheme == "rescale")

        self.stem = self._weights(check_int("in_features", in_features, 1), widths[0], gain=1.0)
        self.blocks = nn.Sequential()
        stage = 0
        for index in range(depth):
            previous, stage = stage, index * len(widths) // depth
            before, after = widths[previous], widths[stage]
            stride = 2 if stage != previous and kind == "conv" else 1
            layers = [*self._prepare(before), self._weights(before, after, gain, stride)]
            for _ in range(branch_layers - 1):
                layers += [*self._prepare(after), self._weights(after, after, gain)]
            branch, shortcut = nn.Sequential(*layers), self._shortcut(before, after, stride)
            if scheme == "rescale":
                self.blocks.append(RescaleBlock(branch, index + 1, depth, shortcut=shortcut))
            elif "skipinit" in scheme:
                self.blocks.append(SkipInit(branch, alpha, shortcut=shortcut))
            else:
                scale = math.sqrt(0.5) if scheme == "sqrt2" else 1.0
                self.blocks.append(Residual(branch, shortcut=shortcut, scale=scale))
        self.head = nn.Sequential(
            *self._prepare(widths[-1]),
            *([nn.AdaptiveAvgPool2d(1), nn.Flatten()] if kind == "conv" else []),
            *([nn.Dropout(dropout)] if check_number("dropout", dropout, 0, 1) else []),
            nn.Linear(widths[-1], check_int("out_features", out_features, 1)),
        )

    def _prepare(self, channels: int) -> list[nn.Module]:
        """What comes before each weight layer."""
        layers = [self._activation(channels)]
        if self.scheme == "batch_norm":
            layers.insert(0, (nn.BatchNorm2d if self.kind == "conv" else nn.BatchNorm1d)(channels))
        if self.scheme == "rescale":
            layers.append(PreBias(channels))
        return layers

    def _weights(self, before: int, after: int, gain: float, stride: int = 1, kernel: int = 3) -> nn.Module:
        init, bias = partial(lecun_normal_, gain=gain), self.scheme == "regularized_skipinit"
        if self.kind == "mlp":
            return InitializedLinear(before, after, bias=bias, init=init)
        return InitializedConv2d(before, after, kernel, stride, kernel // 2, bias=bias, init=init)

    def _shortcut(self, before: int, after: int, stride: int) -> nn.Module | None:
        if before == after and stride == 1:
            return None
        layers: list[nn.Module] = [nn.AvgPool2d(stride, ceil_mode=True)] if stride > 1 else []
        if self.scheme == "rescale":
            layers.append(PreBias(before))
        return nn.Sequential(*layers, self._weights(before, after, gain=1.0, kernel=1))

    def forward(self, x: Tensor) -> Tensor:
        if self.kind == "conv" and x.ndim != 4:
            raise ValueError(f"kind='conv' takes (batch, channel, height, width), got shape {tuple(x.shape)}")
        return self.head(self.blocks(self.stem(x.flatten(1) if self.kind == "mlp" else x)))
