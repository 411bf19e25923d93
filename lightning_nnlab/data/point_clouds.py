"""Pairs of point clouds that differ by a rotation."""

import torch
from torch import Tensor

from lightning_nnlab._torch.checks import check_int, check_number
from lightning_nnlab.data.regression import TensorData
from lightning_nnlab.nn._rotation import to_rotation

# A toy aeroplane, as the ends of its struts: fuselage, two swept wings, and fin. No rotation maps it to itself.
_STRUTS = (
    ((-1.0, 0.0, 0.0), (1.0, 0.0, 0.0)),
    ((0.3, 0.0, 0.0), (-0.3, 0.9, 0.0)),
    ((0.3, 0.0, 0.0), (-0.3, -0.9, 0.0)),
    ((-0.8, 0.0, 0.0), (-1.0, 0.0, 0.6)),
)


class PointCloudData(TensorData):
    """Generated aeroplanes of varied proportions. A batch is (clouds, rotated clouds, rotations).

    Rotations are uniform on SO(3), and rotated = cloud·Rᵀ + noise. Every sample has its own aeroplane.

    Args:
        samples: Training pairs. Validation and test have 1,000 more each.
        points: Points in a cloud.
        noise: The standard deviation of the noise on the rotated cloud.
        batch_size: Pairs a step.
        seed: Draws everything.

    >>> [tuple(tensor.shape) for tensor in PointCloudData(samples=10).splits["train"]]
    [(10, 32, 3), (10, 32, 3), (10, 3, 3)]
    """

    def __init__(
        self, samples: int = 16384, points: int = 32, noise: float = 0.01, batch_size: int = 64, seed: int = 0
    ) -> None:
        generator = torch.Generator().manual_seed(check_int("seed", seed))
        points, noise = check_int("points", points, 8), check_number("noise", noise, 0)
        counts = {"val": 1000, "test": 1000, "train": check_int("samples", samples, 1)}
        splits = {name: _pairs(n, points, noise, generator) for name, n in counts.items()}
        super().__init__(splits, batch_size)


def _pairs(count: int, points: int, noise: float, generator: torch.Generator) -> tuple[Tensor, ...]:
    struts = torch.tensor(_STRUTS)[torch.arange(points) % len(_STRUTS)]
    along = torch.arange(points)[:, None] // 4 + torch.rand(count, points, 1, generator=generator)
    along /= points / 4
    proportions = 0.8 + 0.4 * torch.rand(count, 1, 3, generator=generator)
    clouds = torch.lerp(struts[:, 0], struts[:, 1], along) * proportions
    rotations = to_rotation(torch.randn(count, 4, generator=generator), "quaternion")
    return clouds, clouds @ rotations.mT + noise * torch.randn(clouds.shape, generator=generator), rotations
