"""The measurements of Arpit et al. (2017), "A Closer Look at Memorization in Deep Networks"."""

from collections.abc import Callable
from contextlib import ExitStack

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_nnlab._methods.labels.probabilities import two_sided
from lightning_nnlab._torch.checks import check_int, check_number
from lightning_nnlab._torch.devices import wide_dtype
from lightning_nnlab._torch.random_state import borrowed_rng, keyed_generator


def gini(values: Tensor) -> float:
    """The Gini coefficient Σᵢ(2i − n − 1)·gᵢ / (n·Σg) of ascending g: 0 if all are equal, near 1 if one has all.

    >>> gini(torch.tensor([3.0, 3.0])), gini(torch.tensor([0.0, 0.0, 8.0, 0.0]))
    (0.0, 0.75)
    """
    ordered = values.detach().flatten().cpu().double().sort().values
    if not len(ordered) or not (ordered[0] >= 0 and ordered[-1].isfinite()):
        raise ValueError(f"values must be finite, at least 0 and not empty, got {values!r}")
    count, total = len(ordered), float(ordered.sum())
    return float(torch.arange(1 - count, count, 2, dtype=torch.float64) @ ordered) / (count * total or 1)


def critical_sample_ratio(
    model: Callable[[Tensor], Tensor],
    inputs: Tensor,
    radius: float,
    *,
    steps: int = 10,
    batch_size: int = 256,
    seed: int = 0,
) -> float:
    """The share of `inputs` that have a point within L∞ distance `radius` with another predicted class.

    It rises as a network fits noise, and needs no labels. The search repeats x̃ ← x̃ + α·sign(∇) + β·η with
    η ~ N(0, I), clipped to the box around x, where ∇ is the gradient of the cross-entropy of the class first
    predicted. α and β keep the paper's proportions, 0.25 : 0.2 : 0.3, to the radius. A search can miss, so the
    result is a lower bound. It is NaN if a prediction is not finite.

    Args:
        model: Gives logits. A module runs in eval mode, and is left as it was.
        inputs: Floats, one row for each sample. Use held-out data.
        radius: In the units of `inputs`. The paper's is 0.3 on a scale of 0 to 255.
        steps: Of the search.
        batch_size: How many samples are searched at once.
        seed: Of η.

    >>> critical_sample_ratio(lambda x: x, torch.tensor([[0.0, 0.1], [0.0, 5.0]]), radius=0.3)
    0.5
    """
    radius, steps = check_number("radius", radius, 0), check_int("steps", steps, 1)
    _check_inputs(inputs)
    generator, critical = keyed_generator("critical samples", check_int("seed", seed)), 0.0
    with evaluating(model), torch.inference_mode(False), torch.enable_grad():
        for batch in inputs.detach().split(check_int("batch_size", batch_size, 1)):
            critical += _search(model, batch.clone(), radius, steps, generator)
    return critical / len(inputs)


def evaluating(model: object) -> ExitStack:
    """Put a module in eval mode, until the stack closes and each layer has its own mode back."""
    stack = ExitStack()
    if isinstance(model, nn.Module):
        for layer in model.modules():
            stack.callback(setattr, layer, "training", layer.training)
        model.eval()
    return stack


def _search(
    model: Callable[[Tensor], Tensor], x: Tensor, radius: float, steps: int, generator: torch.Generator
) -> float:
    shift = torch.zeros_like(x, dtype=wide_dtype(x))
    logits = _logits(model(moved := x.clone().requires_grad_()), len(x))
    if not logits.isfinite().all():
        return torch.nan
    first = logits.argmax(1, keepdim=True)
    found = torch.zeros(len(x), dtype=torch.bool, device=logits.device)
    for _ in range(steps):
        # The log-odds against the class: the cross-entropy's direction, without its underflow when the model is sure.
        odds = logits.scatter(1, first, -torch.inf).logsumexp(1) - logits.gather(1, first)[:, 0]
        (gradient,) = torch.autograd.grad(odds.sum(), moved)
        noise = torch.randn(x.shape, generator=generator, dtype=torch.float32).to(shift)
        shift = (shift + radius / 0.3 * (0.25 * gradient.sign() + 0.2 * noise)).clamp(-radius, radius)
        logits = _logits(model(moved := (x + shift).to(x.dtype).requires_grad_()), len(x))
        found |= logits.argmax(1) != first[:, 0]
        if found.all():
            break
    return float(found.count_nonzero())


def loss_sensitivity(
    model: nn.Module,
    inputs: Tensor,
    labels: Tensor,
    *,
    steps: int = 100,
    lr: float = 0.1,
    batch_size: int | None = None,
    every: int = 10,
    seed: int = 0,
) -> Tensor:
    """How much each sample shapes training: the mean over t of ‖∂Lₜ/∂x‖₁, as a vector `(samples,)`.

    Lₜ is the cross-entropy on all the samples after t steps of plain SGD from the model's present weights, and the
    derivative runs back through those steps. `gini` of the result is high on real data, where a few samples matter
    most, and low on random data. The model is not changed. Every step stays in memory, so keep the network small.

    Args:
        model: Gives logits. It runs in the mode that it is in.
        inputs: Floats, one row for each sample.
        labels: Class indices.
        steps: Of SGD.
        lr: Its learning rate.
        batch_size: By default, all the samples.
        every: The mean is over every so many steps, counted back from the last. Time grows as steps² / every.
        seed: Of the batches and of any dropout.

    >>> loss_sensitivity(nn.Linear(2, 2), torch.eye(2), torch.tensor([0, 1]), steps=3).shape
    torch.Size([2])
    """
    steps, every, lr = check_int("steps", steps, 1), check_int("every", every, 1), check_number("lr", lr, 0)
    _check_inputs(inputs)
    if labels.shape != inputs.shape[:1] or labels.is_floating_point():
        raise ValueError(
            f"labels must be {len(inputs)} class indices, got {labels.dtype} {tuple(labels.shape)}"
        )
    size = len(inputs) if batch_size is None else check_int("batch_size", batch_size, 1)
    check_int("seed", seed)
    with torch.inference_mode(False), torch.enable_grad(), borrowed_rng("sensitivity", int(seed)):
        x, labels = inputs.detach().clone().requires_grad_(), labels.long().clone()
        weights = {k: p.detach().requires_grad_() for k, p in model.named_parameters() if p.requires_grad}
        if not weights:
            raise ValueError("model has no trainable parameters")

        def loss(rows: Tensor | slice) -> Tensor:
            buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
            logits = torch.func.functional_call(model, (weights, buffers), x[rows])
            return F.cross_entropy(_logits(logits, len(labels[rows])), labels[rows])

        norms: list[Tensor] = []
        batches: list[Tensor] = []
        for left in reversed(range(steps)):
            batches = batches or list(torch.randperm(len(x)).split(size))
            slopes = torch.autograd.grad(
                loss(batches.pop(0)), list(weights.values()), create_graph=True, materialize_grads=True
            )
            weights = {name: w - lr * slope for (name, w), slope in zip(weights.items(), slopes, strict=True)}
            if left % every == 0:
                (gradient,) = torch.autograd.grad(loss(slice(None)), x, retain_graph=True)
                norms.append(gradient.reshape(len(x), -1).abs().sum(1))
    return torch.stack(norms).mean(0)


def _check_inputs(inputs: Tensor) -> None:
    if not inputs.is_floating_point() or not inputs.ndim or not len(inputs):
        raise ValueError(
            f"inputs must be floats with a row for each sample, got {inputs.dtype} {tuple(inputs.shape)}"
        )


def _logits(output: object, rows: int) -> Tensor:
    if not isinstance(output, Tensor) or output.ndim not in (1, 2) or len(output) != rows:
        got = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ValueError(f"model must return logits of shape ({rows}, classes), got {got}")
    return two_sided(output.to(wide_dtype(output)))
