"""Metrics. `lightning_nnlab.nn` loads this file on first use, as torchmetrics is slow to import."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_nnlab._torch.checks import check_bool
from lightning_nnlab.nn._rotation import geodesic_angle


class GeodesicError(Metric):
    """The mean angle between predicted and true rotations, both (…, 3, 3).

    Args:
        degrees: `False` gives radians.
        kwargs: Those of `torchmetrics.Metric`.

    >>> quarter_turn = torch.tensor([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]])
    >>> GeodesicError()(torch.eye(3), quarter_turn)
    tensor(90.)
    """

    is_differentiable = True
    higher_is_better = False
    full_state_update = False
    total: Tensor
    count: Tensor

    def __init__(self, degrees: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.degrees = check_bool("degrees", degrees)
        self.add_state("total", torch.zeros((), dtype=torch.float32), dist_reduce_fx="sum")
        self.add_state("count", torch.zeros((), dtype=torch.long), dist_reduce_fx="sum")

    def update(self, preds: Tensor, target: Tensor) -> None:
        angles = geodesic_angle(preds, target, self.degrees)
        self.total = self.total + angles.sum()
        self.count = self.count + angles.numel()

    def compute(self) -> Tensor:
        return self.total / self.count
