"""Maps from a network's outputs to rotation matrices, and distances between rotations.

After Levinson et al. 2020, arXiv 2006.14616. RoMa is imported on first use, as it loads torch's compiler.
"""

import math

import torch
from torch import Tensor

from lightning_nnlab._torch.checks import check_bool, check_choice
from lightning_nnlab._torch.elementwise import full_precision, working_dtype

REPRESENTATIONS = {"svd": 9, "6d": 6, "quaternion": 4, "axis_angle": 3, "euler": 3}


def to_rotation(x: Tensor, representation: str = "svd") -> Tensor:
    """Rotation matrices (…, 3, 3), in float32 at least, from unconstrained numbers (…, n).

    Args:
        x: The numbers.
        representation: "svd" (n = 9) is the nearest rotation to the matrix they fill row by row. "6d" makes
            two columns orthonormal. "quaternion" (x, y, z, w) is normalised. "axis_angle" is the axis times
            the angle. "euler" gives Rz(x₂)·Ry(x₁)·Rx(x₀). Numbers that name no rotation, such as all
            zeros, give the identity and its gradient, so a head that starts at zero can learn.

    >>> to_rotation(torch.tensor([2.0, 0, 0, 0, 3, 0, 0, 0, 4])).round().abs()
    tensor([[1., 0., 0.],
            [0., 1., 0.],
            [0., 0., 1.]])
    """
    import roma

    size = REPRESENTATIONS[check_choice("representation", representation, REPRESENTATIONS)]
    if x.ndim == 0 or x.shape[-1] != size:
        raise ValueError(
            f"{representation!r} takes {size} numbers in the last dimension, got {tuple(x.shape)}"
        )
    with full_precision(x):
        flat = x.to(working_dtype(x)).reshape(-1, size)
        if representation == "svd":
            flat = _or_identity(flat, _vanishes(flat), (1, 0, 0, 0, 1, 0, 0, 0, 1))
            rotation = roma.special_procrustes(flat.view(-1, 3, 3))
        elif representation == "6d":
            first, second = torch.nn.functional.normalize(flat.detach().view(-1, 2, 3), dim=-1).unbind(1)
            parallel = torch.linalg.cross(first, second).norm(dim=-1, keepdim=True) < 1e-6
            flat = _or_identity(flat, parallel, (1, 0, 0, 0, 1, 0))
            rotation = roma.special_gramschmidt(flat.view(-1, 2, 3).mT)
        elif representation == "quaternion":
            flat = _or_identity(flat, _vanishes(flat), (0, 0, 0, 1))
            rotation = roma.unitquat_to_rotmat(flat / flat.norm(dim=-1, keepdim=True))
        elif representation == "axis_angle":
            rotation = roma.unitquat_to_rotmat(_axis_angle_to_quaternion(flat))
        else:
            rotation = _euler_to_matrix(flat)
        return rotation.reshape(*x.shape[:-1], 3, 3)


def _vanishes(x: Tensor) -> Tensor:
    return x.abs().amax(-1, keepdim=True) < 1e-18  # its square would underflow


def _or_identity(x: Tensor, degenerate: Tensor, identity: tuple[int, ...]) -> Tensor:
    return torch.where(degenerate, x - x.detach() + torch.tensor(identity, device=x.device), x).contiguous()


def _axis_angle_to_quaternion(x: Tensor) -> Tensor:
    """Written in the squared angle near zero, where RoMa's second derivative is wrong."""
    square = x.square().sum(-1, keepdim=True)
    near = square < 1e-3
    angle = torch.where(near, 1.0, square).sqrt()
    ratio = torch.where(near, 0.5 - square / 48 + square**2 / 3840, (angle / 2).sin() / angle)
    cosine = torch.where(near, 1 - square / 8 + square**2 / 384, (angle / 2).cos())
    return torch.cat([ratio * x, cosine], dim=-1)


def _euler_to_matrix(angles: Tensor) -> Tensor:
    """Written out, since RoMa's version cannot be vmapped."""
    (sx, sy, sz), (cx, cy, cz) = angles.sin().unbind(-1), angles.cos().unbind(-1)
    rows = [
        *(cz * cy, cz * sy * sx - sz * cx, cz * sy * cx + sz * sx),
        *(sz * cy, sz * sy * sx + cz * cx, sz * sy * cx - cz * sx),
        *(-sy, cy * sx, cy * cx),
    ]
    return torch.stack(rows, dim=-1)


def _paired(predicted: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    if predicted.shape != target.shape or predicted.shape[-2:] != (3, 3):
        raise ValueError(
            f"rotations must both have shape (…, 3, 3), got {tuple(predicted.shape)} and {tuple(target.shape)}"
        )
    dtype = torch.promote_types(working_dtype(predicted), target.dtype)
    return predicted.to(dtype), target.to(dtype)


def frobenius_loss(predicted: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    """½‖R − R_true‖², which for two rotations an angle θ apart is 4·sin²(θ/2).

    >>> frobenius_loss(torch.eye(3), torch.diag(torch.tensor([1.0, -1.0, -1.0])))
    tensor(4.)
    """
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    predicted, target = _paired(predicted, target)
    losses = (predicted - target).square().sum((-2, -1)) / 2
    return losses if reduction == "none" else getattr(losses, reduction)()


def geodesic_angle(predicted: Tensor, target: Tensor, degrees: bool = False) -> Tensor:
    """The angle of the rotation that takes each `predicted` to its `target`.

    It comes from atan2 of the sine and cosine. The usual arccos of the trace cannot resolve angles below
    0.02° in float32, and has an infinite slope at 0.

    >>> geodesic_angle(torch.eye(3), torch.diag(torch.tensor([1.0, -1.0, -1.0])), degrees=True)
    tensor(180.)
    """
    predicted, target = _paired(predicted, target)
    twice_sine = torch.linalg.cross(predicted, target).sum(-2).norm(dim=-1)
    angle = torch.atan2(twice_sine, (predicted * target).sum((-2, -1)) - 1)
    return angle * (180 / math.pi) if check_bool("degrees", degrees) else angle
