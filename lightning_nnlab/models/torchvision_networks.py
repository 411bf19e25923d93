"""torchvision's classifiers, with a head for the user's classes."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lightning_nnlab._torch.files import load_weights

_IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
_CENTRED = ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))
_INCEPTIONS = ("googlenet", "inception_v3")


def torchvision_names() -> list[str]:
    from torchvision import models

    return models.list_models(module=models)


def input_statistics(name: str) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The channel means and deviations that the published weights of a model were trained with."""
    return _CENTRED if name in _INCEPTIONS else _IMAGENET


def torchvision_network(
    name: str, num_classes: int, image_size: int, pretrained: bool | str = False, **options: Any
) -> nn.Module:
    """Build a torchvision classifier for `num_classes`.

    `pretrained` is True for torchvision's default weights, or the path of a saved state dict. Every tensor
    must fit, except those of a head for another number of classes, which keep their fresh values.
    """
    from torchvision.models import get_model

    if name in _INCEPTIONS:  # Auxiliary heads would make the output a tuple.
        options = {"aux_logits": False, "init_weights": True, **options}
    elif name.startswith("vit_"):
        options = {"image_size": image_size, **options}
    elif name.startswith("maxvit"):
        options = {"input_size": (image_size, image_size), **options}
    network = get_model(name, num_classes=num_classes, **options)
    if pretrained is True:
        try:
            weights = get_model(name, weights="DEFAULT").state_dict()
        except OSError as error:
            raise OSError(
                f"Could not download the weights of {name}: {error}. Set pretrained to a local file instead."
            ) from error
    elif pretrained:
        weights = load_weights(Path(pretrained).expanduser())
    else:
        return network
    _load_all_but_the_head(network, weights, num_classes, f"pretrained={pretrained!r} does not fit {name}")
    return network


def _load_all_but_the_head(network: nn.Module, weights: dict[str, Tensor], classes: int, misfit: str) -> None:
    state = network.state_dict()
    head = list(state)[-1].rpartition(".")[0] + "."
    for key, fresh in state.items():
        if key not in weights:
            if not key.endswith("num_batches_tracked"):  # Older files have no such counter.
                raise ValueError(f"{misfit}: it has no tensor {key!r}")
        elif weights[key].shape == fresh.shape:
            state[key] = weights[key]
        elif not (key.startswith(head) and fresh.shape == (classes, *weights[key].shape[1:])):
            raise ValueError(
                f"{misfit} at this image size: {key!r} has shape {tuple(weights[key].shape)}, "
                f"and the network needs {tuple(fresh.shape)}"
            )
    unused = [key for key in weights if key not in state and not key.lower().startswith("aux")]
    if unused:
        raise ValueError(f"{misfit}: the network has no place for {unused[0]!r}")
    network.load_state_dict(state)
