"""The functional API, against what a user would otherwise write, or else against one training step."""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.speed.networks import WORKLOADS, Classifier
from benchmarks.speed.timing import DEVICE, Row, interleave, ratio, took, versus
from lightning_nnlab import functional as lab
from lightning_nnlab.nn import swap_activations


@torch.no_grad()
def from_a_fresh_model(model, build):
    for parameter, fresh in zip(model.parameters(), build().parameters(), strict=True):
        parameter.mul_(0.3).add_(fresh.to(DEVICE), alpha=0.01)


def shrink():
    for key, workload in WORKLOADS.items():
        model = workload.build().to(DEVICE)
        ours, other = (
            partial(lab.shrink_and_perturb_, model),
            partial(from_a_fresh_model, model, workload.build),
        )
        target = 0.5 if key == "resnet50" else None
        yield versus("`shrink_and_perturb_`", workload.title, ours, "a fresh model", other, target, rounds=9)


def on_a_network(workload):
    model = Classifier(workload.build()).to(DEVICE)
    x, y = (
        torch.randn(workload.batch, *workload.shape, device=DEVICE),
        torch.randint(10, (workload.batch,), device=DEVICE),
    )
    first = next(layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d))
    fresh = copy.deepcopy(model)
    contenders = {
        "step": lambda: model.training_step((x, y)).backward(),
        "signal_profile": partial(lab.signal_profile, model, [x]),
        "gradient_norms": partial(lab.gradient_norms, model),
        "layer_alignment": partial(
            lab.layer_alignment, first, x if isinstance(first, nn.Conv2d) else x.flatten(1)
        ),
        "aligned_init_": partial(lab.aligned_init_, fresh, [x], overwrite=True),
    }
    with torch.autocast(DEVICE, torch.bfloat16, workload.mixed, cache_enabled=False):
        seconds = interleave(contenders, 3)
    for name in list(contenders)[1:]:
        yield Row(
            f"`{name}`",
            workload.title,
            "forward and backward",
            ratio(seconds[name], seconds["step"]),
            None,
            took(seconds[name]),
        )


def networks():
    for workload in WORKLOADS.values():
        yield from on_a_network(workload)


def tensors():
    for count in (1000, 200_000):
        logits, labels = 3 * torch.randn(count, 10), torch.randint(10, (count,))
        labels = logits.argmax(1).where(torch.rand(count) < 0.8, labels)

        def track(logits=logits, labels=labels):
            tracker = lab.SampleTracker()
            for ids in torch.randperm(len(labels)).split(128):
                tracker.update(ids, logits[ids], labels[ids])
            tracker.end_epoch()

        def losses(logits=logits, labels=labels):
            for ids in torch.randperm(len(labels)).split(128):
                F.cross_entropy(logits[ids], labels[ids])

        def redraw(labels=labels):
            return labels.where(torch.rand(len(labels)) > 0.2, torch.randint_like(labels, 10))

        input = f"{count:,} samples"
        yield versus(
            "`corrupt_labels`",
            input,
            partial(lab.corrupt_labels, labels, 0.2, 10),
            "an unkeyed `torch.where`",
            redraw,
        )
        yield versus(
            "`SampleTracker`, an epoch", input, track, "`cross_entropy` on its batches", losses, rounds=3
        )
        yield versus(
            "`score_labels`",
            input,
            partial(lab.score_labels, logits, labels),
            "`cross_entropy` on its batches",
            losses,
            rounds=3,
        )
    model, x, y = WORKLOADS["tiny"].build().eval(), torch.randn(256, 1, 8, 8), torch.randint(10, (256,))

    def steps():
        for _ in range(10):
            F.cross_entropy(model(x), y).backward()

    yield versus(
        "`critical_sample_ratio`",
        "tiny MLP",
        partial(lab.critical_sample_ratio, model, x, 0.01),
        "its 10 steps",
        steps,
    )
    yield versus(
        "`loss_sensitivity`",
        "tiny MLP",
        partial(lab.loss_sensitivity, model, x, y, steps=10),
        "its 10 steps",
        steps,
    )
    build = WORKLOADS["resnet50"].build
    yield versus(
        "`swap_activations`, with building",
        "ResNet-50",
        lambda: swap_activations(build(), "gelu"),
        "building",
        build,
        rounds=3,
    )


def rows(*only):
    for part in (shrink, networks, tensors):
        if part.__name__ in (only or [part.__name__]):
            yield from part()
