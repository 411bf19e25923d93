"""Every private name of torch's that the package uses.

A name that this version of torch lacks is listed in `missing()`, which each callback checks in `setup`, and raises
`UnsupportedVersion` if it is called. Nothing falls back to a default, which would turn into a wrong diagnosis.
"""

import sys
from functools import cache
from importlib import import_module
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn


class UnsupportedVersion(RuntimeError):
    def __init__(self, library: str, version: str, names: list[str]) -> None:
        super().__init__(
            f"this version of {library} ({version}) is not supported, since it lacks {', '.join(names)}. "
            f"Upgrade lightning-nnlab, or install an earlier {library}"
        )


_ABSENT: list[str] = []


def absent(owner: Any, *paths: str) -> list[str]:
    """Those of the dotted `paths` that `owner` does not have."""
    found = []
    for path in paths:
        try:
            attrgetter(path)(owner)
        except AttributeError:
            found.append(f"{getattr(owner, '__name__', type(owner).__name__)}.{path}")
    return found


def _private(module: str, path: str) -> Any:
    try:
        return attrgetter(path)(import_module(module))
    except (ImportError, AttributeError):
        _ABSENT.append(name := f"{module}.{path}")

    class Absent:  # a class, since some of the names are base classes
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            raise UnsupportedVersion("torch", torch.__version__, [name])

    return Absent


if TYPE_CHECKING:
    from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
    from torch.utils._python_dispatch import TorchDispatchMode as DispatchMode
else:
    BatchNorm = _private("torch.nn.modules.batchnorm", "_BatchNorm")
    DispatchMode = _private("torch.utils._python_dispatch", "TorchDispatchMode")
without_dispatch_modes = _private("torch.utils._python_dispatch", "_disable_current_modes")
count_dispatch_modes = _private("torch._C", "_len_torch_dispatch_stack")
without_function_modes = _private("torch._C", "DisableTorchFunction")
function_modes = _private("torch.overrides", "_get_current_function_mode_stack")
push_mode, pop_mode = _private("torch.overrides", "_push_mode"), _private("torch.overrides", "_pop_mode")
without_autocast = _private("torch._C", "_DisableAutocast")
in_transform = _private("torch._C", "_are_functorch_transforms_active")
is_batched = _private("torch._C", "_functorch.is_legacy_batchedtensor")
_backward_pass = _private("torch._C", "_current_graph_task_id")

view_base, version_of = attrgetter("_base"), attrgetter("_version")
own_parameters, own_children = attrgetter("_parameters"), attrgetter("_modules")
"""A layer's own dicts. They list a shared item under each of its names, and no hook hears of an edit."""
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
WRAPPED = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
"""The attributes under which torch.compile, FSDP and activation checkpointing keep the real module."""
FLAT_PARAMETER = "_flat_param"
LOADER_WORKERS = "_iterator"
"""Where a DataLoader keeps the iterator of its persistent workers."""


def in_backward() -> bool:
    """Whether this forward call is activation checkpointing's second pass."""
    return bool(_backward_pass() != -1)


def written_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator writes to. A higher-order one writes to none itself."""
    if not isinstance(operator, torch._ops.OpOverload) or not operator._schema.is_mutable:
        return []
    given = dict(zip((x.name for x in operator._schema.arguments), args, strict=False)) | kwargs
    return [given.get(x.name) for x in operator._schema.arguments if x.is_write]


def initialiser(layer: nn.Module) -> Any:
    """`MultiheadAttention` and `Transformer` keep theirs private."""
    return getattr(layer, "reset_parameters", None) or getattr(layer, "_reset_parameters", None)


def takes_step_hooks(optimizer: Any) -> bool:
    """Not so of a wrapper that never called `Optimizer.__init__`."""
    return hasattr(optimizer, "_optimizer_step_post_hooks")


def makes_its_iterator_as(loader: Any, kind: Any) -> bool:
    return type(loader)._get_iterator is kind._get_iterator


def arrow_indices(table: Any) -> Any:
    """The rows that a Hugging Face dataset has selected from its table, or `None` for all."""
    return table._indices


def is_flattened(parameter: Tensor) -> bool:
    """Whether FSDP1 keeps this parameter's values in a flat one."""
    return hasattr(parameter, "_fsdp_flattened")


def free_gathered(unit: Any) -> None:
    """After a pass without a backward, FSDP1's root keeps its whole parameters, and prefers them to the shards."""
    if (handle := unit._handle) is not None and handle.uses_sharded_strategy and not handle.needs_unshard():
        handle.reshard(True)
        handle.post_reshard()


def flat_pieces(parameter: Any) -> list[tuple[nn.Module, int, int]] | None:
    """For one of FSDP1's flat parameters: each layer in this rank's shard, with its offset and size."""
    if not hasattr(parameter, "_is_flat_param"):
        return None
    pairs = zip(parameter._param_infos, parameter._shard_param_infos, strict=True)
    return [(x.module, shard.offset_in_shard, shard.numel_in_shard) for x, shard in pairs if shard.in_shard]


@cache
def _absent_attributes() -> list[str]:
    parameter = torch.empty(0, device="cpu")
    return [
        *absent(parameter, "_base", "_version"),
        *absent(nn.Module(), *MODULE_TABLES, "_load_from_state_dict"),
        *absent(nn.MultiheadAttention, "_reset_parameters"),
        *absent(torch.optim.SGD([parameter]), "_optimizer_step_post_hooks"),
        *absent(torch.utils.data.DataLoader([0]), LOADER_WORKERS, "_get_iterator"),  # type: ignore[arg-type]
        *absent(torch, "_ops.OpOverload", "ops.aten.add_.Tensor._schema"),
    ]


def missing(model: nn.Module) -> list[str]:
    compiled = [layer for layer in model.modules() if type(layer).__name__ == "OptimizedModule"]
    found = [
        *_ABSENT,
        *_absent_attributes(),
        *(x for layer in compiled[:1] for x in absent(layer, "_orig_mod")),
    ]
    if fsdp := sys.modules.get("torch.distributed.fsdp._common_utils"):
        names = [getattr(fsdp, x, None) for x in ("FSDP_WRAPPED_MODULE", "FSDP_FLATTENED")]
        found += ["FSDP's attribute names"] if names != ["_fsdp_wrapped_module", "_fsdp_flattened"] else []
    return found
