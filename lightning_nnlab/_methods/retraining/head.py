"""Carrying the last layer over to other classes: old ones keep their rows, by name, and a new one gets their mean."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import Tensor, nn

from lightning_nnlab._lightning import optimizers, sharding
from lightning_nnlab._torch.internals import WRAPPED
from lightning_nnlab._torch.modules import each_parameter, named_layers
from lightning_nnlab._torch.sharded import full_tensor, laid_out_like

_KINDS = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d


def rearranged(rows: Tensor, labels: Sequence[int], count: int) -> Tensor:
    """`count` rows, with row i of `rows` at `labels[i]`. The mean gives a new class a middling logit.

    >>> rearranged(torch.tensor([1.0, 2.0, 6.0]), [2, -1, 0], 4).tolist()
    [6.0, 3.0, 1.0, 3.0]
    """
    found = rows[: len(labels)].mean(0, keepdim=True).repeat_interleave(count, 0)
    for old, new in enumerate(labels):
        if 0 <= new < count:
            found[new] = rows[old]
    return found


def _width(layer: Any) -> int:
    return int(layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels)


class Head:
    """A checkpoint is read before the data, so its rows go in by position first, and by name once that is known."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.resized: dict[str, Tensor] = {}
        """The checkpoint's own tensors, by the parameter's name."""

    def load_checkpoint(
        self, load: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        """Wraps the strategy's method. Any mismatch but in the number of classes is left for Lightning to report."""
        try:
            checkpoint = load(*args, **kwargs)
        except RuntimeError as error:
            if "size mismatch" not in str(error):
                raise
            raise RuntimeError(
                f"{error}\nRetrain cannot change the number of classes under FSDP. Run this night with DDP or on one "
                "device"
            ) from error
        saved, model = checkpoint.get("state_dict", {}), self._trainer.lightning_module
        if not saved or sharding.is_sharded(self._trainer):
            return checkpoint
        own = {name: x for name, x in model.state_dict(keep_vars=True).items() if isinstance(x, Tensor)}
        own = {name: x for name, x in own.items() if name in saved and not nn.parameter.is_lazy(x)}
        unlike = {name: x for name, x in own.items() if x.shape != saved[name].shape}
        weights = {name: x for name, x in unlike.items() if isinstance(x, nn.Parameter)}
        sizes = {(saved[name].shape[:1], x.shape[:1]) for name, x in weights.items()}
        if len(sizes) != 1 or any(x.shape[1:] != saved[name].shape[1:] for name, x in weights.items()):
            return checkpoint
        for name in weights:
            self.resized[".".join(part for part in name.split(".") if part not in WRAPPED)] = saved[name]
        for state in filter(
            None, (saved, checkpoint.get("current_model_state"))
        ):  # the second is WeightAveraging's
            for (
                name,
                x,
            ) in unlike.items():  # a buffer, such as the class weights, is as tonight's model has it
                old = state[name]
                state[name] = (
                    rearranged(old, range(len(old)), len(x)) if name in weights else x.detach().clone()
                )
        return checkpoint

    @torch.no_grad()
    def reset_moments(self, names: Sequence[str]) -> None:
        """Give every class the mean of the optimiser's state for these parameters."""
        trainer = self._trainer
        if sharding.is_sharded(trainer):
            return
        for name, _, parameter in each_parameter(named_layers(trainer.lightning_module).items()):
            states = [
                x.state[parameter] for x in trainer.optimizers if name in names and parameter in x.state
            ]
            for state in states:
                for key, x in state.items():
                    if isinstance(x, Tensor) and x.ndim == parameter.ndim and len(x) > 1:
                        like = (
                            parameter
                            if x.shape[1:] == parameter.shape[1:]
                            else x.new_empty(len(parameter), *x.shape[1:])
                        )
                        state[key] = torch.empty_like(like, dtype=x.dtype).copy_(x.mean(0, keepdim=True))

    @torch.no_grad()
    def follow(self, labels: Sequence[int], count: int) -> list[str]:
        """Move each old class's row to its new label, and name the parameters. None if there is no such layer."""
        trainer, changed = self._trainer, []
        layers = named_layers(trainer.lightning_module)
        if self.resized:
            heads = {name.rpartition(".")[0] for name, x in self.resized.items() if len(x) == len(labels)}
        else:
            spare = set(map(id, optimizers.untrained(trainer)))
            trained = [
                name for name, x in layers.items() if isinstance(x, _KINDS) and id(x.weight) not in spare
            ]
            exact = [name for name in trained if _width(layers[name]) == count == len(labels)]
            wider = [name for name in trained[-1:] if _width(layers[name]) > max(count, len(labels))]
            roomy = [name for name in trained[-1:] if _width(layers[name]) == len(labels) > count]
            heads = set(exact[-1:] or wider or roomy)
        chosen = {name: layer for name, layer in layers.items() if name in heads}
        for name, _, parameter in each_parameter(sharding.editable(trainer, chosen)):
            rows = self.resized.get(name, full_tensor(parameter)).to(parameter.device, parameter.dtype)
            parameter.copy_(laid_out_like(parameter, rearranged(rows, labels, len(parameter))))
            changed.append(name)
        self.resized = {}
        self.reset_moments(changed)
        return changed
