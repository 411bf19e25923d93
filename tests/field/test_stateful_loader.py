"""torchdata's loader saves its place in the epoch, through the sampler that the monitors listen to."""

import pytest
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_nnlab import MemorizationMonitor
from tests import kit
from tests.conformance import promises


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_resume_in_mid_epoch_goes_on_as_without_the_monitor(workers):
    def fit(*callbacks, **options):
        promises.seed_everything()
        module, loader = kit.Net(), StatefulDataLoader(kit.blobs(), 16, shuffle=True, num_workers=workers)
        kit.fit(
            *callbacks,
            model=module,
            data=loader,
            max_epochs=2,
            reload_dataloaders_every_n_epochs=0,
            **options,
        )
        return kit.weights(module)

    resumed = []
    for folder, make in (("bare", list), ("watched", lambda: [MemorizationMonitor()])):
        fit(*make(), ModelCheckpoint(folder, "{step}", every_n_train_steps=4, save_top_k=-1))
        resumed.append(fit(*(monitors := make()), ckpt_path=f"{folder}/step=4.ckpt"))
    promises.assert_identical(*resumed)
    issues = monitors[0].label_issues()
    assert torch.equal(issues.given, kit.blobs().tensors[1][issues.index])
