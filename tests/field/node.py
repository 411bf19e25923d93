"""What `torchrun` starts on each node. It writes its results in the node's own folder."""

import gc

import pytorch_lightning as pl
import torch
import torch.distributed.nn  # if imported later, it would keep the process group alive
from torch.utils.data import DataLoader

import lightning_nnlab as lab
from tests import kit


class Communicating(kit.Net):
    def loss(self, batch):
        return super().loss(batch) * len(batch[1]) / self.all_gather(torch.tensor(len(batch[1]))).sum()


def fit(*callbacks, **options):
    pl.seed_everything(0)
    module, data = Communicating(), kit.Growing((48, 48, 90), lambda x: DataLoader(x, 8, shuffle=True))
    trainer = kit.fit(*callbacks, model=module, data=data, strategy="ddp", num_nodes=2, devices=1, **options)
    return {name: p.detach() for name, p in module.named_parameters()}, sorted(trainer.callback_metrics)


if __name__ == "__main__":
    monitors = lab.recommended_monitors()
    interventions = [
        lab.ShrinkAndPerturb(),
        lab.Retrain(),
        lab.LabelNoise(0.2),
        lab.RecalibrateBatchNorm(num_samples=20),
    ]
    results = {
        "bare": fit(logger=False),
        "watched": fit(*monitors, logger=False),
        "changed": fit(*interventions, lab.StepDecay(2), lab.AlignedInit(), logger=False),
        "findings": [finding.kind for monitor in monitors for finding in monitor.findings],
        "events": interventions[0].events,
    }
    torch.save(results, "results.pt")
    torch.distributed.barrier()
    gc.collect()  # the Trainers hold the group, whose threads must stop before Python does
    torch.distributed.destroy_process_group()
