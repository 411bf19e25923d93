"""A checkpoint written by each release must open in every later one.

`python -m tests.test_checkpoint_format PATH` writes one. Add it to tests/fixtures/ at a release, and keep the old ones.
"""

import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from lightning_nnlab import nn as layers
from lightning_nnlab.functional import corrupt_labels
from tests import kit
from tests.conformance import promises
from tests.conformance.catalogue import CALLBACKS, build

FIXTURES = sorted((Path(__file__).parent / "fixtures").glob("*.ckpt"))


def network():
    branches = [nn.Sequential(layers.PreBias(8), nn.Linear(8, 8)), nn.Linear(8, 8)]
    return nn.Sequential(
        *kit.conv_net(classes=8),
        layers.Snake(8),
        layers.SkipInit(branches[0]),
        layers.Rational(),
        layers.RescaleBlock(branches[1], 1, 2),
        layers.Swish(8),
        nn.Linear(8, kit.CLASSES),
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("path", FIXTURES, ids=lambda path: path.stem)
def test_a_released_checkpoint_opens_whole_and_resumes(path):
    stored = torch.load(path, weights_only=True)["callbacks"]
    callbacks = {name: build(name)[0] for name in stored}
    for name, callback in callbacks.items():
        callback.load_state_dict(stored[name])
        promises.assert_same_state({key: callback.state_dict()[key] for key in stored[name]}, stored[name])
    assert len(callbacks["MemorizationMonitor"].label_issues().index) == 48
    old = callbacks["LabelNoise"].corrupted()
    assert torch.equal(corrupt_labels(kit.blobs().tensors[1], 0.3)[old.index], old.given), (
        "the noise has changed"
    )

    spy = kit.Spy()
    trainer = kit.fit(*callbacks.values(), spy, model=kit.Net(network), ckpt_path=path)
    promises.assert_at_work([x for x in callbacks.values() if x.name != "AlignedInit"], kit.scalars(trainer))
    assert callbacks["ShrinkAndPerturb"].events == [4, 10] and spy.first_rates() == [0.025, 0.05, 0.025]


def test_there_is_a_fixture():
    assert FIXTURES


if __name__ == "__main__":
    kit.fit(*build(*CALLBACKS), model=kit.Net(network), max_epochs=3, logger=False).save_checkpoint(
        sys.argv[1]
    )
