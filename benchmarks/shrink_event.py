"""One shrink-and-perturb event on ResNet-50, against the authors' way of building a fresh model.

python -m benchmarks.shrink_event
"""

import torch
from torchvision.models import resnet50

from benchmarks._timing import interleave, print_ratios
from lightning_nnlab.functional import shrink_and_perturb_


@torch.no_grad()
def from_a_fresh_model(model: torch.nn.Module) -> None:
    for parameter, fresh in zip(model.parameters(), resnet50().parameters(), strict=True):
        parameter.mul_(0.3).add_(fresh, alpha=0.01)


if __name__ == "__main__":
    model = resnet50()
    contenders = {
        "ours": lambda: shrink_and_perturb_(model),
        "a fresh model": lambda: from_a_fresh_model(model),
    }
    print_ratios(interleave(contenders, 15), "ours")
