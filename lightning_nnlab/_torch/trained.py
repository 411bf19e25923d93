"""Telling trained weights from newly drawn ones."""

import math

import torch
from torch import Tensor

_TESTED_ROWS, _TESTED_COLUMNS = 256, 4096
_CHANCE = 1e-9  # of taking independent draws for trained weights


def looks_trained(weight: Tensor) -> bool:
    """Whether the filters are more alike than independent draws would be. Orthogonal ones are less so.

    For independent rows of length d, d·cos² of each pair is about χ² with one degree of freedom.
    """
    rows = weight.flatten(1)
    rows = (rows if len(rows) <= rows.shape[1] else rows.T)[:_TESTED_ROWS, :_TESTED_COLUMNS].cpu().double()
    rows = torch.nn.functional.normalize(rows[rows.any(1)], dim=1)
    if not (pairs := math.comb(len(rows), 2)):
        return False
    statistic = rows.shape[1] * (rows @ rows.T).triu(1).square().sum()
    return bool(torch.special.gammaincc(statistic.new_tensor(pairs / 2), statistic / 2) < _CHANCE)
