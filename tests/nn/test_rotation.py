import math

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from torch import nn
from torch.autograd import grad, gradcheck, gradgradcheck
from torch.testing import assert_close

from lightning_nnlab.nn import GeodesicError, RotationHead, frobenius_loss, geodesic_angle, to_rotation
from lightning_nnlab.nn._rotation import REPRESENTATIONS


def rotations(count, seed=0):
    return torch.tensor(Rotation.from_quat(np.random.default_rng(seed).normal(size=(count, 4))).as_matrix())


def nearest_rotation(x):
    u, _, vt = np.linalg.svd(x.reshape(-1, 3, 3))
    u[:, :, 2] *= np.linalg.det(u @ vt)[:, None]
    return u @ vt


def gram_schmidt(x):
    first = x[:, :3] / np.linalg.norm(x[:, :3], axis=1, keepdims=True)
    third = np.cross(first, x[:, 3:])
    third /= np.linalg.norm(third, axis=1, keepdims=True)
    return np.stack([first, np.cross(third, first), third], axis=-1)


ORACLES = {
    "svd": nearest_rotation,
    "6d": gram_schmidt,
    "quaternion": lambda x: Rotation.from_quat(x).as_matrix(),
    "axis_angle": lambda x: Rotation.from_rotvec(x).as_matrix(),
    "euler": lambda x: Rotation.from_euler("xyz", x).as_matrix(),
}


@pytest.mark.parametrize("name", REPRESENTATIONS)
@pytest.mark.parametrize("scale", [1e-8, 0.02, 1.0, 10.0])
def test_matches_numpy_and_scipy(name, scale):
    x = scale * np.random.default_rng(0).normal(size=(200, REPRESENTATIONS[name]))
    assert_close(to_rotation(torch.tensor(x), name), torch.tensor(ORACLES[name](x)), atol=1e-9, rtol=0)
    single = to_rotation(torch.tensor(x).float().view(2, 100, -1), name)
    assert_close(single.flatten(0, 1), torch.tensor(ORACLES[name](x)).float(), atol=2e-4, rtol=0)


def test_gradients_are_finite_and_right_at_exact_rotations():
    exact = torch.cat([torch.eye(3)[None], rotations(500).float()]).requires_grad_()
    weights = torch.randn(exact.shape, generator=torch.Generator().manual_seed(0))
    (got,) = grad(to_rotation(exact.flatten(1)), exact, weights)
    assert_close(got, (weights - exact @ weights.mT @ exact) / 2, atol=1e-4, rtol=0)  # the tangent part


@pytest.mark.parametrize(
    ("name", "point"),
    [
        ("svd", [1, 0, 0, 0, 1, 0, 0, 0, 1]),
        ("svd", [2, 0, 0, 0, 2, 0, 0, 0, -1]),
        ("axis_angle", [0, 0, 0]),
        ("euler", [0, 0, 0]),
    ],
)
def test_two_derivatives_at_the_awkward_points(name, point):
    x = torch.tensor(point, dtype=torch.float64, requires_grad=True)
    assert gradcheck(lambda x: to_rotation(x, name), x)
    assert gradgradcheck(lambda x: to_rotation(x, name), x)


@pytest.mark.parametrize("name", REPRESENTATIONS)
def test_a_head_of_zeros_gives_the_identity_and_learns(name):
    head, target, x = RotationHead(1, name), rotations(1).float(), torch.ones(1, 1)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    assert_close(head(x)[0], torch.eye(3))
    optimizer = torch.optim.SGD(head.parameters(), 0.1)
    for _ in range(60):
        optimizer.zero_grad()
        frobenius_loss(head(x), target).backward()
        optimizer.step()
    assert geodesic_angle(head(x), target) < 0.5 * geodesic_angle(torch.eye(3)[None], target)


@pytest.mark.parametrize("name", REPRESENTATIONS)
def test_autocast_gives_true_rotations_and_nan_stays_nan(name):
    head = RotationHead(4, name)
    with torch.autocast("cpu", torch.bfloat16):
        y = head(torch.randn(20, 4, generator=torch.Generator().manual_seed(0)))
    assert_close(y @ y.mT, torch.eye(3).expand_as(y), atol=1e-5, rtol=0)
    assert head(torch.full((1, 4), torch.nan)).isnan().any()


def test_svd_inference_projects_only_in_eval_mode():
    head, x = RotationHead(4, "svd_inference").double(), torch.randn(5, 4, dtype=torch.float64)
    raw = head(x).detach()
    assert_close(raw.flatten(1), x @ head.weight.T + head.bias)
    assert_close(head.eval()(x), torch.tensor(nearest_rotation(raw.numpy())))


def test_angle_and_loss_match_scipy():
    first, second = rotations(100), rotations(100, seed=1)
    angles = torch.tensor(Rotation.from_matrix((first.mT @ second).numpy()).magnitude())
    assert_close(geodesic_angle(first, second), angles)
    assert_close(frobenius_loss(first, second, "none"), 4 * torch.sin(angles / 2) ** 2)
    metric = GeodesicError()
    metric.update(first[:90], second[:90])
    metric.update(first[90:].view(2, 5, 3, 3), second[90:].view(2, 5, 3, 3))
    assert metric.compute().item() == pytest.approx(math.degrees(angles.mean()))


def test_tiny_angles_are_resolved_and_have_a_finite_gradient():
    turned = torch.tensor(Rotation.from_rotvec([0, 0, 1e-5]).as_matrix()).float()
    assert geodesic_angle(torch.eye(3), turned).item() == pytest.approx(1e-5, rel=1e-3)
    same = rotations(5).float().requires_grad_()
    assert grad(geodesic_angle(same, same.detach()).sum(), same)[0].isfinite().all()


def test_bad_shapes():
    with pytest.raises(ValueError, match="takes 9 numbers"):
        to_rotation(torch.zeros(3, 3))
    with pytest.raises(ValueError, match="must both have shape"):
        frobenius_loss(torch.zeros(5, 3, 3), torch.zeros(5, 1, 3, 3))
