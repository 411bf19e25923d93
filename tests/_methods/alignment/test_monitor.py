import io

import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_nnlab import AlignmentMonitor
from lightning_nnlab.functional import layer_alignment
from tests import kit


def batches(x, y, size):
    """Whole batches, which are quick to load."""
    return DataLoader(list(zip(x.split(size), y.split(size), strict=True)), None, shuffle=True)


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_random_labels_align_a_layer_with_gaussian_inputs(seed):
    """The experiment of Maennel et al."""
    torch.manual_seed(seed)
    x, y = (
        torch.randn(1000, 10) * torch.logspace(-1, 0.5, 10) @ torch.linalg.qr(torch.randn(10, 10)).Q,
        torch.randint(10, (1000,)),
    )
    net = nn.Sequential(nn.Linear(10, 256), nn.ReLU(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 10))
    nn.init.normal_(net[0].weight, std=0.1)
    options = {"max_epochs": 120, "reload_dataloaders_every_n_epochs": 0}
    logs = kit.scalars(kit.fit(AlignmentMonitor(), model=kit.Net(net), data=batches(x, y, 125), **options))
    ratio = logs["alignment/misalignment_ratio"]
    assert list(ratio) == [*range(0, 960, 100), 959]
    assert 0.6 < ratio[0] < 1.4 and ratio[959] < 0.35


def test_an_ordinary_layer_with_fewer_filters_than_inputs():
    def net():
        return nn.Sequential(
            nn.Upsample(20, mode="bilinear"), nn.Flatten(), nn.Linear(400, 64), nn.ReLU(), nn.Linear(64, 10)
        )

    torch.manual_seed(0)
    trainer = kit.fit(
        AlignmentMonitor(every_n_train_steps=10),
        model=kit.Net(net),
        data=batches(*kit.digits()[0].tensors, 128),
    )
    energy, ratio = (
        kit.scalars(trainer)[f"alignment_layers/{tag}/net.2"]
        for tag in ("energy_ratio", "misalignment_ratio")
    )
    assert (
        energy[0] == pytest.approx(1, abs=0.15) and ratio[0] == pytest.approx(1, abs=0.3) and energy[59] > 3
    )
    assert Image.open(io.BytesIO(kit.images(trainer)["alignment/transfer_function"])).width > 300


class Backwards(nn.Module):
    """Its layers are registered in another order than they run, and one is called by keyword."""

    def __init__(self):
        super().__init__()
        self.head, self.unused, self.stem = nn.Linear(64, 4), nn.Linear(8, 8), nn.Conv2d(1, 16, 3, 2, 1, 2)

    def forward(self, x):
        return self.head(self.stem(input=x).relu_().flatten(1))


def test_the_default_is_the_first_layer_to_run_with_the_functional_figures():
    module, (x, y) = kit.Net(Backwards), kit.blobs().tensors
    expected = layer_alignment(module.net.stem, x)
    logs = kit.scalars(kit.fit(AlignmentMonitor(), model=module, data=batches(x, y, 96), max_epochs=2))
    assert {tag.rpartition("/")[2] for tag in logs if tag.startswith("alignment_layers")} == {"net.stem"}
    found = [logs[f"alignment/{tag}"][0] for tag in ("misalignment", "misalignment_ratio", "energy_ratio")]
    assert found == pytest.approx(expected[:3], rel=1e-5)


def test_layers_that_cannot_be_measured_are_named():
    monitor = AlignmentMonitor([nn.Linear, nn.Conv2d])
    with kit.our_warnings() as said:
        trainer = kit.fit(monitor, model=kit.Net(Backwards))
    assert {finding.subject for finding in monitor.findings} == {"net.unused", "net.head"} and len(said) == 2
    assert "alignment/depth" in kit.images(trainer)


@pytest.mark.parametrize(("width", "measured"), [(50_000, True), (70_000, False)])
def test_a_very_wide_layer_is_measured_in_bounded_memory_or_skipped_by_name(width, measured):
    monitor, data = AlignmentMonitor(), TensorDataset(torch.randn(16, width), torch.arange(16))
    with kit.our_warnings() as said:
        kit.fit(monitor, model=kit.Net(nn.Linear(width, 16)), data=DataLoader(data, 16), max_epochs=1)
    if measured:
        assert not said and monitor.state_dict()["spectra"]["net"][1].numel() <= 24 * width
    else:
        assert "net: not measured, being wider than 65,536" in said[0]
