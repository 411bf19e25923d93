"""A plain network that pairs each activation with its initialisation."""

from functools import partial
from typing import Any

from torch import nn

from lightning_nnlab._torch.checks import check_choice, check_int, check_number
from lightning_nnlab.nn import activations
from lightning_nnlab.nn._snake import snake_scales
from lightning_nnlab.nn.init import InitializedLinear, lecun_normal_, lecun_uniform_, siren_uniform_


class MLP(nn.Sequential):
    """`depth` hidden layers and a linear output, on (batch, in_features).

    "selu" makes a self-normalising network: LeCun's weights, and AlphaDropout. "sine" makes a SIREN, with
    ω = 30. "snake" gets those of `snake_init_`. The others keep torch's default.
    The layers remember their initialisation, so `reset_parameters()` draws from it again.

    Args:
        in_features: Inputs.
        out_features: Outputs.
        width: Units in each hidden layer.
        depth: Hidden layers. 0 is a linear model.
        activation: A name that `activation` knows.
        activation_options: Arguments for its constructor, such as Snake's `a`.
        init: "auto" as above, or "torch" for torch's default whatever the activation.
        dropout: The drop rate after each hidden layer.

    >>> [type(layer).__name__ for layer in MLP(4, 2, depth=1, activation="selu", dropout=0.05)]
    ['InitializedLinear', 'SELU', 'AlphaDropout', 'InitializedLinear']
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        width: int = 64,
        depth: int = 2,
        activation: str = "relu",
        *,
        activation_options: dict[str, Any] | None = None,
        init: str = "auto",
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        check_choice("activation", activation, activations.ACTIVATIONS)
        recipe = activation if check_choice("init", init, ("auto", "torch")) == "auto" else "torch"
        options = {**({"omega": 30.0} if recipe == "sine" else {}), **(activation_options or {})}
        dropout = check_number("dropout", dropout, 0, 1)
        sizes = [
            check_int("in_features", in_features, 1),
            *[check_int("width", width, 1)] * check_int("depth", depth),
        ]
        for index, size in enumerate(sizes):
            last = index == depth
            outputs = check_int("out_features", out_features, 1) if last else width
            self.append(_linear(size, outputs, recipe, options, first=index == 0))
            if not last:
                self.append(activations.activation(activation, width, **options))
                if dropout:
                    self.append((nn.AlphaDropout if activation == "selu" else nn.Dropout)(dropout))

    def __getitem__(self, index: Any) -> Any:
        # Sequential would build a slice by calling this class with its layers.
        return nn.Sequential(*list(self)[index]) if isinstance(index, slice) else super().__getitem__(index)


def _linear(inputs: int, outputs: int, recipe: str, options: dict[str, Any], first: bool) -> nn.Linear:
    if recipe == "selu":
        return InitializedLinear(inputs, outputs, init=lecun_normal_)
    if recipe == "sine":
        init = partial(siren_uniform_, omega=options["omega"], first=first)
        return InitializedLinear(inputs, outputs, init=init, bias_std=None)
    if recipe == "snake":
        a = options.get("a", 0.5)
        a = sum(a) / len(a) if isinstance(a, (list, tuple)) else a
        # The first layer is not fed by a Snake. Its biases are phases, which must differ from unit to unit.
        gain, bias_std = (1.0, None) if first else snake_scales(a)
        return InitializedLinear(inputs, outputs, init=partial(lecun_uniform_, gain=gain), bias_std=bias_std)
    return nn.Linear(inputs, outputs)
