"""The learned optimiser. Nothing here imports Lightning."""

from lightning_nnlab.optim.learned import LearnedOptimizer
from lightning_nnlab.optim.lstm import CoordinateLSTM

__all__ = ["CoordinateLSTM", "LearnedOptimizer"]
