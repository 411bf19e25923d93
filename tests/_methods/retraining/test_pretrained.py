"""At their defaults the interventions leave pretrained layers alone. `tests/field/` has real pretrained models."""

import copy
from functools import cache

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision.ops import MLP

from lightning_nnlab import AlignedInit, Retrain, ShrinkAndPerturb
from lightning_nnlab.functional import shrink_and_perturb_
from tests import kit


@cache
def _trained(from_library):
    torch.manual_seed(0)
    hidden = MLP(36, [32, 32], nn.LayerNorm)
    module = kit.Net(
        nn.Sequential(
            nn.Flatten(), hidden if from_library else nn.Sequential(*hidden), nn.ReLU(), nn.Linear(32, 4)
        ),
        lambda x: torch.optim.Adam(x.parameters(), 0.03),
    )
    kit.fit(model=module, data=DataLoader(kit.blobs(), 16), max_epochs=10, logger=False)
    return module.net


def fine_tuned(from_library=False):
    """A trained backbone with a new head, and an optimiser that moves nothing."""
    net = copy.deepcopy(_trained(from_library))
    torch.manual_seed(1)
    net[3].reset_parameters()
    return kit.Net(net, lambda x: torch.optim.SGD(x.parameters(), 0.0))


def changed_by(callback, module, **options):
    before = kit.weights(module)
    kit.fit(callback, model=module, **{"max_epochs": 3} | options)
    assert len(callback.events) == 1
    return {
        name.rsplit(".", 1)[0] for name, x in kit.weights(module).items() if not torch.equal(x, before[name])
    }


BACKBONE, HEAD = {"net.1.0", "net.1.1", "net.1.4"}, {"net.3"}


def test_what_was_trained_before_the_first_step_is_left_alone_and_named(capsys):
    assert changed_by(ShrinkAndPerturb(), fine_tuned()) == HEAD
    assert "pretrained layers are left alone: net.1.0, net.1.1" in capsys.readouterr().out
    retrain = Retrain()
    assert not changed_by(retrain, fine_tuned()) & BACKBONE and set(retrain.pretrained()) >= BACKBONE


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"shrink": 0.3}, BACKBONE | HEAD),
        ({"modules": "net.1"}, BACKBONE),
        ({"perturb": 0.1}, BACKBONE | HEAD),
    ],
)
def test_the_users_numbers_and_modules_are_obeyed(arguments, expected):
    module = fine_tuned()
    before = module.net[1][0].weight.norm().item()
    assert changed_by(ShrinkAndPerturb(**arguments), module) == expected
    kept = {"shrink": 0.3, "modules": 0.6, "perturb": 1.0}[next(iter(arguments))]
    assert module.net[1][0].weight.norm().item() == pytest.approx(kept * before, rel=0.03)


def test_loaded_weights_count_as_pretrained_in_a_librarys_architecture(capsys):
    assert changed_by(ShrinkAndPerturb(when="fit_start"), fine_tuned(from_library=True)) == HEAD
    assert "from scratch" not in capsys.readouterr().out
    assert changed_by(ShrinkAndPerturb(when="fit_start"), fine_tuned()) == BACKBONE | HEAD
    assert "trained from scratch on your data. If some are pretrained" in capsys.readouterr().out


def test_the_verdict_is_checkpointed_and_the_schedule_still_restarts():
    def one_cycle(module):
        optimizer = torch.optim.SGD(module.net[1].parameters(), 1e-9)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-9, total_steps=4)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    kit.fit(ShrinkAndPerturb(), model=kit.Net(fine_tuned().net, one_cycle), max_epochs=2).save_checkpoint(
        "a.ckpt"
    )
    module, spy = kit.Net(fine_tuned().net, one_cycle), kit.Spy()
    kit.fit(shrink := ShrinkAndPerturb(), spy, model=module, max_epochs=3, ckpt_path="a.ckpt")
    assert shrink.events == [4] and spy.first_rates() == [pytest.approx(1e-9 / 25)]
    torch.testing.assert_close(kit.weights(module), kit.weights(fine_tuned()))


def test_aligned_filters_are_not_taken_for_pretrained_ones():
    kit.fit(
        shrink := ShrinkAndPerturb(),
        AlignedInit(transfer=lambda sigma: sigma**3),
        model=kit.Net(lambda: kit.conv_net(4, 32)),
    )
    assert shrink.pretrained() == []


def test_the_function_does_the_same():
    assert shrink_and_perturb_(fine_tuned(from_library=True).net) == ["3.weight", "3.bias"]
    assert len(shrink_and_perturb_(fine_tuned(from_library=True).net, 0.5)) == 8
    with pytest.warns(UserWarning, match="every layer is pretrained"):
        assert shrink_and_perturb_(fine_tuned(from_library=True).net[1]) == []
