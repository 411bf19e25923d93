"""A `torch.optim.Optimizer` whose updates come from a trained LSTM."""

from collections.abc import Callable, Iterable
from os import PathLike
from typing import Any

import torch
from torch import Tensor

from lightning_nnlab._torch.checks import check_number
from lightning_nnlab._torch.files import load_weights
from lightning_nnlab.optim.lstm import CoordinateLSTM

CHECKPOINT_KEY = "learned_optimizer"
_CHUNK = 4096  # coordinates a pass on the CPU, so that the gates stay in cache
_DEVICE_CHUNK = 1 << 20  # elsewhere the aim is only to bound their memory


class LearnedOptimizer(torch.optim.Optimizer):
    """θ ← θ + lr·LSTM(g), coordinate by coordinate (Andrychowicz et al. 2016, arXiv 1606.04474).

    It is only good at problems like those it was meta-trained on, so there is no default network. Its state
    is 80 floats per parameter at the default size. `state_dict()` includes the network.

    Args:
        params: Parameters or parameter groups.
        network: A checkpoint written by `MetaLearner`, or a `CoordinateLSTM`, which is copied.
        lr: A factor on the updates, for schedulers to act on. Meta-training uses 1.
        weight_decay: Added to the gradient as weight_decay·θ, as in SGD.

    >>> weight = torch.ones(3, requires_grad=True)
    >>> optimizer = LearnedOptimizer([weight], CoordinateLSTM())
    >>> weight.square().sum().backward()
    >>> optimizer.step()
    >>> optimizer.state[weight]["memory"].shape
    torch.Size([4, 3, 20])
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
        network: str | PathLike | CoordinateLSTM,
        lr: float = 1.0,
        weight_decay: float = 0.0,
    ) -> None:
        defaults = {"lr": check_number("lr", lr, 0)}
        defaults["weight_decay"] = check_number("weight_decay", weight_decay, 0)
        self.network = _frozen(network.pack() if isinstance(network, CoordinateLSTM) else _read(network))
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return the closure's loss."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        work = [(p, group) for group in self.param_groups for p in group["params"] if p.grad is not None]
        for parameter, _ in work:
            if parameter.grad.is_sparse or parameter.is_complex() or hasattr(parameter, "device_mesh"):
                raise TypeError("LearnedOptimizer takes dense, real, unsharded parameters and gradients")
        for parameter, group in work:
            if parameter.numel():
                gradient = parameter.grad.to(torch.float32)
                if group["weight_decay"]:
                    gradient = gradient.add(parameter, alpha=group["weight_decay"])
                parameter.add_(self._update(self.state[parameter], gradient) * group["lr"])
        return loss

    def _update(self, state: dict[str, Tensor], gradient: Tensor) -> Tensor:
        if self.network.output.weight.device != gradient.device:
            self.network.to(gradient.device)
        if "memory" not in state:
            state["memory"] = self.network.initial_memory(gradient)
        size = _CHUNK if gradient.is_cpu else _DEVICE_CHUNK
        updates = []
        for part, memory in zip(gradient.flatten().split(size), state["memory"].split(size, 1), strict=True):
            update, following = self.network(part, memory)
            memory.copy_(following)
            updates.append(update)
        return torch.cat(updates).view(gradient.shape)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "network": self.network.pack()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the memory and the network it belongs to."""
        if "network" not in state_dict:
            raise ValueError("this optimiser state was not saved by a LearnedOptimizer: it holds no network")
        network = _frozen(state_dict["network"])
        super().load_state_dict(state_dict)
        self.network = network
        # torch has cast the memory to each parameter's dtype, which in half precision loses most of it.
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=True):
            for key, parameter in zip(saved["params"], group["params"], strict=True):
                if (memory := state_dict["state"].get(key, {}).get("memory")) is not None:
                    self.state[parameter]["memory"] = memory.to(parameter.device, copy=True)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "network": self.network}


def _frozen(packed: dict[str, Any]) -> CoordinateLSTM:
    return CoordinateLSTM.unpack(packed).requires_grad_(False)


def _read(path: object) -> dict[str, Any]:
    if not isinstance(path, (str, PathLike)):
        raise TypeError(f"network must be a checkpoint's path or a CoordinateLSTM, got {path!r}")
    checkpoint = load_weights(path)
    if not isinstance(checkpoint, dict) or CHECKPOINT_KEY not in checkpoint:
        raise ValueError(f"{path} holds no learned optimiser: pass a checkpoint written by MetaLearner")
    return checkpoint[CHECKPOINT_KEY]
