"""The monitors together: one summary, which is empty for healthy networks and names each planted fault."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_nnlab import LabelNoise, recommended_monitors
from lightning_nnlab.models.networks import mlp, reference_resnet
from tests import kit

pytestmark = pytest.mark.filterwarnings("ignore::lightning_nnlab.NNLabWarning")


def transformer():
    from torchvision.models import VisionTransformer

    return nn.Sequential(nn.Conv2d(1, 3, 1), VisionTransformer(8, 4, 2, 2, 32, 64, num_classes=10))


NETWORKS = {"resnet": lambda: reference_resnet(10, 1), "mlp": lambda: mlp(64, 10), "transformer": transformer}


def fit(module, *others, seed=0):
    torch.manual_seed(seed)
    monitors = recommended_monitors(module)
    data = DataLoader(kit.digits()[0], 128, shuffle=True), DataLoader(kit.digits()[1], 128)
    trainer = kit.fit(*others, *monitors, model=module, data=data, max_epochs=8, check_val_every_n_epoch=8)
    return trainer, {x.kind for monitor in monitors for x in monitor.findings}


def adam(module):
    return torch.optim.Adam(module.parameters(), 2e-3)


@pytest.mark.parametrize("seed", [0, 1, 2])
@pytest.mark.parametrize("network", NETWORKS)
def test_a_healthy_network_has_no_finding(network, seed, capsys):
    kinds = fit(kit.Net(NETWORKS[network], adam, seed), seed=seed)[1]
    printed = capsys.readouterr().out
    if network == "transformer":
        # It gets several percent of these clean labels wrong, and so cannot vouch for them.
        assert kinds <= {"inconclusive"} and "failed" not in printed
    else:
        assert not kinds and printed.count("No findings") == 1 and "failed" not in printed


def test_planted_faults_share_one_summary(capsys):
    module = kit.Net(lambda: mlp(64, 10, batch_norm=True), adam)
    module.net.bn1.momentum = 1e-5
    module.net.bn1.running_mean += 3
    module.net.bn2.bias.data[:128] = -20
    trainer, kinds = fit(module, LabelNoise(0.3))
    assert {"stale", "dead", "wrong_labels"} <= kinds
    for summary in (capsys.readouterr().out, kit.texts(trainer)["findings/text_summary"].decode()):
        assert summary.count(" findings from ") == 1
        assert "net.bn1" in summary and "net.act2" in summary and "Not applicable" in summary
