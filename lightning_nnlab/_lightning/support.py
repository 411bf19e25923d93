"""The set-ups that the conformance suite has never run."""

from pytorch_lightning import Trainer

# By name, because each namespace has its own classes.
_TESTED = {"SingleDeviceStrategy", "DDPStrategy", "FSDPStrategy", "ModelParallelStrategy"}
_UNTESTED = ("DeepSpeed", "XLA", "HPU", "Bitsandbytes", "TransformerEngine")


def unsupported(trainer: Trainer) -> str | None:
    """The name of the strategy or precision plugin that is not supported, if there is one."""
    strategy = type(trainer.strategy)
    for kind in (strategy, type(trainer.precision_plugin)):
        if any(word in parent.__name__ for parent in kind.__mro__ for word in _UNTESTED):
            return kind.__name__
    return None if any(parent.__name__ in _TESTED for parent in strategy.__mro__) else strategy.__name__


def tensor_parallel(trainer: Trainer) -> bool:
    """Whether some weight is split by tensor parallelism, which only shows once the model is configured."""
    for parameter in trainer.lightning_module.parameters():
        mesh = getattr(parameter, "device_mesh", None)
        if mesh is not None and "tensor_parallel" in (mesh.mesh_dim_names or ()):
            return bool(mesh["tensor_parallel"].size() > 1)
    return False
