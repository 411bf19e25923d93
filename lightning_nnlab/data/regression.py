"""Small regression problems: a periodic signal, a seasonal series and a smooth function."""

from importlib.resources import files

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from lightning_nnlab._lightning.namespaces import LightningDataModule
from lightning_nnlab._torch.checks import check_int, check_number


class _Rows(TensorDataset):
    """Fetches a batch with one indexing operation a tensor, which is most of a small model's step."""

    def __getitems__(self, indices: list[int]) -> list[Tensor]:
        rows = torch.tensor(indices)
        return [tensor[rows] for tensor in self.tensors]


class TensorData(LightningDataModule):
    """Serves `splits`: for each of "train", "val" and "test", tensors with one row per sample."""

    def __init__(self, splits: dict[str, tuple[Tensor, ...]], batch_size: int) -> None:
        super().__init__()
        self.splits = splits
        self.batch_size = check_int("batch_size", batch_size, 1)

    def _loader(self, split: str) -> DataLoader:
        rows = _Rows(*self.splits[split])
        return DataLoader(rows, self.batch_size, shuffle=split == "train", collate_fn=list)

    def train_dataloader(self) -> DataLoader:
        return self._loader("train")

    def val_dataloader(self) -> DataLoader:
        return self._loader("val")

    def test_dataloader(self) -> DataLoader:
        return self._loader("test")


class PeriodicData(TensorData):
    """sin(x) + trend·x, seen only for 5 ≤ |x| ≤ 15, as in the Snake paper. Inputs are x/15.

    Validation covers the gap and the stretch up to |x| = 25; the test set runs on to 52.5.

    Args:
        points: Training points on each side.
        trend: The slope under the wave.
        noise: The standard deviation of the noise on training targets.
        batch_size: Samples a step.
        seed: Draws the noise.

    >>> PeriodicData().splits["train"][0].shape
    torch.Size([128, 1])
    """

    def __init__(
        self, points: int = 64, trend: float = 0.0, noise: float = 0.0, batch_size: int = 128, seed: int = 0
    ) -> None:
        generator = torch.Generator().manual_seed(check_int("seed", seed))
        sides = {
            "train": torch.linspace(5, 15, check_int("points", points, 2)),
            "val": torch.cat([torch.linspace(0.1, 4.9, 20), torch.linspace(15.1, 25, 40)]),
            "test": torch.linspace(25.1, 52.5, 128),
        }
        splits: dict[str, tuple[Tensor, ...]] = {}
        for name, side in sides.items():
            x = torch.cat([-side.flip(0), side])[:, None]
            y = x.sin() + check_number("trend", trend) * x
            if name == "train":
                y += check_number("noise", noise, 0) * torch.randn(y.shape, generator=generator)
            splits[name] = (x / 15, y)
        super().__init__(splits, batch_size)


class MaunaLoaData(TensorData):
    """Weekly CO₂ at Mauna Loa, 1958 to 2001 (Keeling and Whorf 2004; public domain), split in time.

    The training years are mapped to [-1, 1] and their readings standardised; later years use the same maps.
    A loss is therefore in units of `scale`², and `scale` is in ppm.

    Args:
        start: The first training year.
        val_start: The first validation year.
        test_start: The first test year. The test set runs to the end of 2001.
        batch_size: Samples a step.

    >>> round(MaunaLoaData().scale, 1)
    4.6
    """

    def __init__(
        self, start: int = 1986, val_start: int = 1996, test_start: int = 1999, batch_size: int = 1024
    ) -> None:
        years = tuple(map(check_int, ("start", "val_start", "test_start"), (start, val_start, test_start)))
        if not 1958 <= start < val_start < test_start <= 2001:
            raise ValueError(
                f"the years must satisfy 1958 ≤ start < val_start < test_start ≤ 2001, got {years}"
            )
        lines = files(__package__).joinpath("mauna_loa_co2.csv").read_text(encoding="utf-8").splitlines()
        dates, readings = np.loadtxt(lines, dtype=[("", "M8[D]"), ("", "f4")], delimiter=",", unpack=True)
        time, co2 = torch.tensor(1970 + dates.astype(float) / 365.2425), torch.tensor(readings)
        year = torch.tensor(1970 + dates.astype("M8[Y]").astype(int))
        train = (year >= start) & (year < val_start)
        masks = {"train": train, "val": (year >= val_start) & (year < test_start), "test": year >= test_start}
        self.offset, self.scale = co2[train].mean().item(), co2[train].std().item()
        x = (2 * (time - start) / (val_start - start) - 1).float()[:, None]
        y = ((co2 - self.offset) / self.scale)[:, None]
        super().__init__({name: (x[mask], y[mask]) for name, mask in masks.items()}, batch_size)


def two_solitons(x: Tensor, t: Tensor) -> Tensor:
    """Two waves passing through each other: an exact solution of the KdV equation uₜ + 6u·uₓ + uₓₓₓ = 0.

    >>> two_solitons(torch.tensor(0.0), torch.tensor(0.0))
    tensor(6.)
    """
    upper = 3 + 4 * torch.cosh(2 * x - 8 * t) + torch.cosh(4 * x - 64 * t)
    return 12 * upper / (3 * torch.cosh(x - 28 * t) + torch.cosh(3 * x - 36 * t)) ** 2


class SolitonData(TensorData):
    """A smooth function of two inputs: `two_solitons` ÷ 8 for |x| ≤ 5 and |t| ≤ 0.2, both scaled to [-1, 1].

    Args:
        points: Random training points. Validation and test have 1,000 more each.
        batch_size: Samples a step.
        seed: Draws the points.

    >>> SolitonData(points=100).splits["train"][0].shape
    torch.Size([100, 2])
    """

    def __init__(self, points: int = 2000, batch_size: int = 250, seed: int = 0) -> None:
        generator = torch.Generator().manual_seed(check_int("seed", seed))
        splits: dict[str, tuple[Tensor, ...]] = {}
        for name, count in {"val": 1000, "test": 1000, "train": check_int("points", points, 1)}.items():
            inputs = 2 * torch.rand(count, 2, generator=generator) - 1
            splits[name] = (inputs, two_solitons(5 * inputs[:, :1], 0.2 * inputs[:, 1:]) / 8)
        super().__init__(splits, batch_size)
