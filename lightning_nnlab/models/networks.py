"""The example networks. Each takes a batch of images and returns one logit per class."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn

from lightning_nnlab._torch.checks import check_bool, check_int
from lightning_nnlab.nn import InitializedConv2d, InitializedLinear, lecun_normal_

ActivationFactory = Callable[[int], nn.Module]
"""Builds an activation for a given number of channels."""


def _relu(channels: int) -> nn.Module:
    return nn.ReLU()


class BasicBlock(nn.Module):
    """The post-activation residual block of He et al. (2016): act(BN(conv(act(BN(conv(x))))) + x)."""

    def __init__(self, inputs: int, outputs: int, stride: int, activation: ActivationFactory = _relu) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.act1 = activation(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.act2 = activation(outputs)
        self.shortcut: nn.Module = nn.Identity()
        if stride != 1 or inputs != outputs:
            projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.shortcut = nn.Sequential(projection, nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return self.act2(self.bn2(self.conv2(self.act1(self.bn1(self.conv1(x))))) + self.shortcut(x))


def reference_resnet(
    num_classes: int = 10, in_channels: int = 3, *, activation: ActivationFactory = _relu, stride: int = 2
) -> nn.Sequential:
    """The network behind this project's benchmarks: a strided stem and blocks of 32, 64 and 128 channels.

    With `stride=4` the stem's kernel is 7×7, and a step takes a third of the time.

    >>> sum(p.numel() for p in reference_resnet().parameters())
    308650
    """
    check_int("in_channels", in_channels, 1)
    check_int("stride", stride, 2)
    return nn.Sequential(
        OrderedDict(
            conv=nn.Conv2d(in_channels, 32, 2 * stride - 1, stride, padding=stride - 1, bias=False),
            bn=nn.BatchNorm2d(32),
            act=activation(32),
            block1=BasicBlock(32, 32, 1, activation),
            block2=BasicBlock(32, 64, 2, activation),
            block3=BasicBlock(64, 128, 2, activation),
            pool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            head=nn.Linear(128, check_int("num_classes", num_classes, 1)),
        )
    )


def convnet(
    num_classes: int = 10,
    in_channels: int = 3,
    hidden: Sequence[int] = (16, 32),
    *,
    activation: ActivationFactory = _relu,
    batch_norm: bool = True,
    strides: Sequence[int] | None = None,
) -> nn.Sequential:
    """3×3 conv-BN layers, then a linear head on a 4×4 grid.

    By default each layer after the first has stride 2. Without BatchNorm the layers get He's initialisation.

    >>> import torch
    >>> convnet(10, in_channels=1)(torch.zeros(5, 1, 8, 8)).shape
    torch.Size([5, 10])
    """
    check_bool("batch_norm", batch_norm)
    if strides is None:
        strides = [2 if depth else 1 for depth in range(len(hidden))]
    if len(strides) != len(hidden):
        raise ValueError(f"strides must have one entry for each of hidden={hidden!r}, got {strides!r}")
    he = partial(InitializedConv2d, init=partial(lecun_normal_, gain=2**0.5))
    conv: Callable[..., nn.Module] = partial(nn.Conv2d, bias=False) if batch_norm else he
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    width = check_int("in_channels", in_channels, 1)
    for depth, (size, stride) in enumerate(zip(hidden, strides, strict=True), 1):
        check_int("hidden", size, 1)
        layers[f"conv{depth}"] = conv(width, size, 3, check_int("each of strides", stride, 1), padding=1)
        if batch_norm:
            layers[f"bn{depth}"] = nn.BatchNorm2d(size)
        layers[f"act{depth}"] = activation(size)
        width = size
    layers["pool"] = nn.AdaptiveAvgPool2d(4)
    layers["flatten"] = nn.Flatten()
    layers["head"] = nn.Linear(16 * width, check_int("num_classes", num_classes, 1))
    return nn.Sequential(layers)


def mlp(
    in_features: int,
    num_classes: int = 10,
    hidden: Sequence[int] = (256, 256),
    *,
    batch_norm: bool = False,
    activation: ActivationFactory = _relu,
) -> nn.Sequential:
    """A multilayer perceptron on flattened inputs. With `hidden=()` it is logistic regression.

    Layers that feed SELU get LeCun's initialisation, which makes the network self-normalising.

    >>> import torch
    >>> mlp(64, 10, hidden=[32])(torch.zeros(5, 1, 8, 8)).shape
    torch.Size([5, 10])
    """
    check_bool("batch_norm", batch_norm)
    layers: OrderedDict[str, nn.Module] = OrderedDict(flatten=nn.Flatten())
    width = check_int("in_features", in_features, 1)
    for depth, size in enumerate(hidden, 1):
        act = activation(check_int("hidden", size, 1))
        linear = partial(InitializedLinear, init=lecun_normal_) if isinstance(act, nn.SELU) else nn.Linear
        layers[f"linear{depth}"] = linear(width, size, bias=not batch_norm)
        if batch_norm:
            layers[f"bn{depth}"] = nn.BatchNorm1d(size)
        layers[f"act{depth}"] = act
        width = size
    layers["head"] = nn.Linear(width, check_int("num_classes", num_classes, 1))
    return nn.Sequential(layers)
