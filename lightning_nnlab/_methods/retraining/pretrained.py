"""Telling the layers that were pretrained elsewhere from those that this data has trained.

Shrinking throws away what the weights hold and relies on training to rebuild it. The user's data can rebuild only
what it built, so pretrained layers are kept. A mistake in that direction costs no more than a plain warm start.
"""

from torch import nn

from lightning_nnlab._torch.modules import Layers, Visit, has_values, is_installed, named_layers
from lightning_nnlab._torch.sharded import full_tensor
from lightning_nnlab._torch.trained import looks_trained

_FRAMEWORKS = ("torch", "torchmetrics", "lightning", "pytorch_lightning", "lightning_fabric")
_PRETRAINING_STEPS = 100_000  # ImageNet recipes take 375,000 or more


def pretrained_layers(
    model: nn.Module, layers: Layers, visit: Visit = dict.items, *, fresh: bool
) -> list[str]:
    """The names of those of `layers` that hold pretrained weights. Collective if `visit` is.

    If the run is `fresh`, whatever is trained already came from elsewhere. Otherwise an earlier run on this data
    may have trained it, and it counts only in an installed library's architecture or after very long training.
    """
    if not (fresh or _comes_from_elsewhere(model, list(layers.values()))):
        return []  # without testing any weight
    sizes: dict[str, tuple[int, bool]] = {}
    for name, layer in visit(layers):
        weights = [p for p in layer.parameters(recurse=False) if has_values(p) and p.ndim > 1]
        if weights := [p for p in weights if not p.is_complex()]:
            largest = max(weights, key=lambda p: p.numel())
            sizes[name] = largest.numel(), looks_trained(full_tensor(largest))
    trained = [name for name in layers if name in sizes and sizes[name][1]]
    if not trained or not (fresh or _comes_from_elsewhere(model, [layers[name] for name in trained])):
        return []
    # The test cannot see training in a small tensor or a normalisation layer. So the backbone is taken to be all
    # that comes before the first untrained weight after the last trained one.
    names = list(layers)
    later = range(names.index(trained[-1]) + 1, len(names))
    end = next((at for at in later if names[at] in sizes), len(names))
    backbone = [sizes[name] for name in names[:end] if name in sizes]
    mostly_trained = sum(size if is_trained else -size for size, is_trained in backbone) > 0
    return names[:end] if mostly_trained else trained


def _comes_from_elsewhere(model: nn.Module, trained: list[nn.Module]) -> bool:
    wanted = set(map(id, trained))
    for layer in named_layers(model).values():
        steps = getattr(layer, "num_batches_tracked", None)
        if steps is not None and int(steps) >= _PRETRAINING_STEPS:
            return True
        if any(map(_is_a_librarys, type(layer).__mro__)) and not wanted.isdisjoint(map(id, layer.modules())):
            return True
    return False


def _is_a_librarys(kind: type) -> bool:
    """Whether this layer class was installed or downloaded, as timm's, torchvision's and Hugging Face's are."""
    is_layer = issubclass(kind, nn.Module) and kind.__module__.partition(".")[0] not in (
        *_FRAMEWORKS,
        "lightning_nnlab",
    )
    return is_layer and is_installed(kind)
