"""Optimiser parameter groups that keep shapes out of weight decay."""

from typing import Any

from torch import nn

from lightning_nnlab._torch.checks import check_bool, check_number


def parameter_groups(
    model: nn.Module, weight_decay: float, *, decay_vectors: bool = True
) -> list[dict[str, Any]]:
    """Split a model's parameters into those that weight decay should pull to zero and those it should not.

    Spared are PReLU's slope and whatever a module lists in `shape_parameters`: Snake's `a`, rational
    coefficients, Swish's β, SkipInit's α, RescaleNet's multiplier and PreBias's bias. A tied parameter
    appears once, a frozen one is kept so that it can be unfrozen, and an empty group is left out.

    Args:
        model: Any module.
        weight_decay: The decay of everything else.
        decay_vectors: `False` also spares biases and normalisation gains: all with under two dimensions.

    >>> from lightning_nnlab.nn import Snake
    >>> groups = parameter_groups(nn.Sequential(nn.Linear(2, 4), Snake(4)), 0.01)
    >>> [(len(group["params"]), group["weight_decay"]) for group in groups]
    [(2, 0.01), (1, 0.0)]
    """
    weight_decay = check_number("weight_decay", weight_decay, 0)
    check_bool("decay_vectors", decay_vectors)
    shapes = {
        id(parameter)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if isinstance(module, nn.PReLU) or name in getattr(module, "shape_parameters", ())
    }
    decayed: list[nn.Parameter] = []
    spared: list[nn.Parameter] = []
    for parameter in model.parameters():
        spare = id(parameter) in shapes or (not decay_vectors and parameter.ndim < 2)
        (spared if spare else decayed).append(parameter)
    groups = [{"params": decayed, "weight_decay": weight_decay}, {"params": spared, "weight_decay": 0.0}]
    return [group for group in groups if group["params"]]
