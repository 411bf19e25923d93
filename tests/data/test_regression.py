"""The data of the regression, rotation and meta-training examples."""

import pytest
import torch
from torch.testing import assert_close

from lightning_nnlab.data.episodes import EpisodeData
from lightning_nnlab.data.point_clouds import PointCloudData
from lightning_nnlab.data.regression import MaunaLoaData, PeriodicData, SolitonData, two_solitons


def test_the_periodic_test_set_lies_beyond_the_rest():
    splits = PeriodicData(trend=0.1).splits
    assert splits["train"][0].abs().max() < splits["val"][0].abs().max() < splits["test"][0].abs().min()
    x, y = splits["test"]
    assert_close(y, torch.sin(15 * x) + 1.5 * x)


def test_the_co2_record_is_whole_in_order_and_scaled_by_its_training_years():
    data = MaunaLoaData(start=1958)
    x, y = (torch.cat(parts)[:, 0] for parts in zip(*data.splits.values(), strict=True))
    assert len(x) == 2225 and (x.diff() > 0).all()
    assert (y[[0, -1]] * data.scale + data.offset).tolist() == pytest.approx([316.1, 371.5])
    assert torch.std_mean(data.splits["train"][1]) == pytest.approx((1, 0), abs=1e-4)
    with pytest.raises(ValueError, match="years must satisfy"):
        MaunaLoaData(val_start=2000)


def test_the_smooth_function_solves_the_kdv_equation():
    x, t = (SolitonData(50).splits["train"][0].double() * torch.tensor([5, 0.2])).requires_grad_().unbind(1)

    def slope(y, by):
        return torch.autograd.grad(y.sum(), by, create_graph=True)[0]

    u = two_solitons(x, t)
    assert (slope(u, t) + 6 * u * slope(u, x) + slope(slope(slope(u, x), x), x)).abs().max() < 1e-8


def test_clouds_differ_by_their_rotation_which_is_uniform():
    state = torch.get_rng_state()
    data = PointCloudData(samples=4000, noise=0)
    assert torch.equal(state, torch.get_rng_state())
    clouds, rotated, rotations = next(iter(data.train_dataloader()))
    assert_close(torch.einsum("bij,bpj->bpi", rotations, clouds), rotated)
    assert data.splits["train"][2].mean(0).abs().max() < 0.04


def test_episodes_repeat_and_their_splits_share_no_image():
    splits = EpisodeData(steps=20).splits
    assert torch.equal(splits["train"][0][0], splits["train"][0][0])
    assert not torch.equal(splits["train"][0][0], splits["train"][1][0])
    train, val, test = (
        {tuple(row) for row in split[0][0].flatten(0, 1).tolist()} for split in splits.values()
    )
    assert not (train & val or train & test or val & test)
