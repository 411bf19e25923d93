"""Training runs as data, for meta-training an optimiser."""

from functools import cache

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lightning_nnlab._lightning.namespaces import LightningDataModule
from lightning_nnlab._torch.checks import check_choice, check_int
from lightning_nnlab._torch.random_state import keyed_generator

_DIGIT_ROWS = {"train": slice(0, 900), "val": slice(900, 1300), "test": slice(1300, None)}


@cache
def _digits(split: str) -> tuple[Tensor, Tensor]:
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    rows = _DIGIT_ROWS[split]
    return torch.tensor(images[rows] / 16, dtype=torch.float32), torch.tensor(labels[rows])


class _Episodes(Dataset):
    def __init__(self, task: str, split: str, count: int, steps: int, batch_size: int, seed: int) -> None:
        self.task, self.split, self.count, self.seed = task, split, count, seed
        self.shape = (steps, batch_size)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        if index >= self.count:
            raise IndexError(index)
        generator = keyed_generator(self.seed, self.split, index)
        if self.task == "quadratic":
            problem = torch.randn(10, 11, generator=generator).expand(self.shape[0], -1, -1)
            return problem[..., :10], problem[..., 10:]
        images, labels = _digits(self.split)
        rows = torch.randint(len(labels), self.shape, generator=generator)
        return images[rows], labels[rows]


class EpisodeData(LightningDataModule):
    """One batch is one episode: inputs (steps, batch, features) and targets (steps, batch, …).

    Args:
        task: "digits" draws minibatches of scikit-learn's 8×8 digits (64 features, 10 classes), from
            different images for training, validation and test. "quadratic" repeats one random ‖Wθ − y‖²
            (10 features, 1 target) at every step.
        episodes: Training episodes in an epoch.
        eval_episodes: Episodes for validation, and for test.
        steps: Optimisation steps in an episode.
        batch_size: Digits a step.
        seed: Draws the episodes.

    >>> inputs, targets = next(iter(EpisodeData("quadratic", steps=5).train_dataloader()))
    >>> inputs.shape, targets.shape
    (torch.Size([5, 10, 10]), torch.Size([5, 10, 1]))
    """

    def __init__(
        self,
        task: str = "digits",
        episodes: int = 50,
        eval_episodes: int = 5,
        steps: int = 100,
        batch_size: int = 128,
        seed: int = 0,
    ) -> None:
        super().__init__()
        check_choice("task", task, ("digits", "quadratic"))
        check_int("eval_episodes", eval_episodes, 1)
        counts = {"train": check_int("episodes", episodes, 1), "val": eval_episodes, "test": eval_episodes}
        sizes = check_int("steps", steps, 2), check_int("batch_size", batch_size, 1), check_int("seed", seed)
        self.splits = {split: _Episodes(task, split, count, *sizes) for split, count in counts.items()}

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.splits["train"], batch_size=None, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.splits["val"], batch_size=None)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self.splits["test"], batch_size=None)
