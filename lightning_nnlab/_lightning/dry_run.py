"""Running the user's own steps for our purposes, with none of their effects.

`forward` will not do: a module need not have one, and may prepare its batches in `training_step`.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.loggers.logger import DummyLogger
from torch import Tensor, nn

from lightning_nnlab._lightning import internals, loop, other_callbacks, ranks, sharding
from lightning_nnlab._torch.batches import cloned
from lightning_nnlab._torch.capture import extra_pass
from lightning_nnlab._torch.devices import is_out_of_memory, l2_norm
from lightning_nnlab._torch.feeding import Forward
from lightning_nnlab._torch.internals import own_parameters
from lightning_nnlab._torch.random_state import borrowed_rng
from lightning_nnlab._torch.ranks import RanksApart, check_in
from lightning_nnlab._torch.sharded import full_tensor
from lightning_nnlab._torch.snapshot import Snapshot

T = TypeVar("T")
_LOSS_SCALE = 128.0  # lifts float16 gradients clear of underflow, with room for those of new data


class _Backward(BaseException):
    """Manual optimisation has reached its first loss, or its first update."""


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _stop_at(loss: Any = None, *args: Any, **kwargs: Any) -> None:
    raise _Backward(loss)


class _Idle:
    """An optimiser or scheduler that can be read, and does nothing."""

    zero_grad = _nothing

    def __init__(self, real: Any) -> None:
        self._real = real

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def step(self, closure: Any = None, *args: Any, **kwargs: Any) -> None:
        if callable(closure):
            closure()


def _idle(lookup: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    found = lookup(*args, **kwargs)
    return [_Idle(x) for x in found] if isinstance(found, list) else found and _Idle(found)


def obstacle(trainer: Trainer) -> str | None:
    """Why the module's step cannot be rehearsed, if it cannot."""
    if "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters:
        return "a training_step that takes dataloader_iter cannot be given other batches. Take a batch"
    return None


@contextmanager
def muted(trainer: Trainer, edited: Iterable[Tensor] = ()) -> Iterator[ExitStack]:
    """Whatever happens inside to the module, other callbacks, the random state or the loggers is undone.

    Changes to the `edited` tensors last.
    """
    module = trainer.lightning_module
    sharding.reshard(trainer)
    others = [*trainer.callbacks, *other_callbacks.averaged_copies(trainer)]  # type: ignore[attr-defined]
    others += [x.param_groups for x in trainer.optimizers]
    others += [x.scheduler for x in trainer.lr_scheduler_configs]
    machinery = [trainer, trainer.strategy, *trainer.loggers, *trainer.optimizers, loop.datamodule(trainer)]
    with extra_pass(module, *others, skip=[*machinery, *edited]) as stack:
        stack.callback(sharding.reshard, trainer)
        for name in ("loggers", "should_stop"):
            stack.callback(setattr, trainer, name, getattr(trainer, name))
        trainer.loggers = [DummyLogger()] if trainer.loggers else []
        vars(module)["print"] = _nothing
        yield stack


@contextmanager
def dry_running(trainer: Trainer, on_device: bool, edited: Iterable[Tensor] = ()) -> Iterator[Forward]:
    """A function from a batch to its training loss, or to `None` if the step gives none.

    Batches that are `on_device` have been through the transfer hooks already. Modes and autograd are the caller's.
    """
    module, strategy = trainer.lightning_module, trainer.strategy
    takes_index = len(inspect.signature(module.training_step).parameters) > 1

    def step(batch: Any) -> Any:
        try:
            output = module.training_step(batch, 0) if takes_index else module.training_step(batch)
        except _Backward as reached:  # caught here, since FSDP's forward must end as usual
            return reached.args[0]
        return output.get("loss") if isinstance(output, Mapping) else output

    def forward(batch: Any) -> Any:
        if not on_device:
            batch = internals.transfer(trainer, batch)
        with trainer.precision_plugin.train_step_context():
            if strategy.model is module or not sharding.is_sharded(trainer):  # DDP's wrapper must not know
                return step(batch)
            return internals.call_through_wrapper(trainer, "_dry_run_step", batch)

    with muted(trainer, edited) as stack:
        stack.callback(setattr, trainer.state, "stage", trainer.state.stage)
        trainer.training = True
        vars(module).update(dict.fromkeys(("log", "log_dict", "zero_grad", "clip_gradients"), _nothing))
        vars(module).update({x: partial(_idle, getattr(module, x)) for x in ("optimizers", "lr_schedulers")})
        vars(module).update(manual_backward=_stop_at, _dry_run_step=step)
        yield forward


def without_autograd(
    trainer: Trainer,
    on_device: bool,
    work: Callable[[Forward], T],
    own: tuple[type[Exception], ...] = (),
    edited: Sequence[Tensor] = (),
) -> T:
    """Give the training step to `work`, which turns autograd off and may set eval mode.

    Some steps cannot run so: a detector returns boxes in place of losses, or a penalty needs gradients. They are
    run again with autograd, and with only the innermost layers in eval mode. The ranks decide that together, and
    never after an error of `work`'s `own` kind, or for want of memory.
    """
    module = trainer.lightning_module
    outer = [x for x in module.modules() if list(x.children()) and not isinstance(x, nn.MultiheadAttention)]

    def as_in_training(forward: Forward, batch: Any) -> object:
        for layer in outer:
            layer.training = True
        with torch.enable_grad():
            return forward(batch)

    def attempt(with_autograd: bool) -> T:
        results: list[T] = []

        def run() -> None:
            with dry_running(trainer, on_device, edited) as forward:
                check_in()
                results.append(work(partial(as_in_training, forward) if with_autograd else forward))

        ranks.run_on_all(trainer, run)
        return results[0]

    try:
        return attempt(with_autograd=False)
    except RanksApart:
        raise
    except Exception as error:
        is_final = isinstance(error, own) or is_out_of_memory(error)
        if sharding.is_sharded(trainer) or ranks.any_rank(trainer, is_final):  # FSDP stays broken
            raise
    return attempt(with_autograd=True)


def loss_and_gradient(
    trainer: Trainer,
    batch: Any,
    on_device: bool,
    weight: float = 1.0,
    *,
    key: tuple[int, ...] = (),
    around: AbstractContextManager[Any] | None = None,
) -> tuple[float, float]:
    """The training loss of one batch, and the L2 norm of its gradient. A sharded model needs every rank.

    Its gradient is the mean over the ranks, each multiplied by its `weight`. The step runs inside `around`.
    Batches of one training step get the same dropout, unless they have another `key`.
    """
    sharded = sharding.is_sharded(trainer)
    scale = _LOSS_SCALE if getattr(trainer.precision_plugin, "scaler", None) is not None else 1.0
    with dry_running(trainer, on_device) as forward, ExitStack() as stack, torch.enable_grad():
        parameters = _set_gradients_aside(trainer, stack) if sharded else _swap_in_twins(trainer, stack)
        with borrowed_rng("gradient", loop.step(trainer), *key):
            batch = cloned(batch)
            check_in()  # the step may hold collectives
            with around or nullcontext():
                loss = forward(batch)
            if not isinstance(loss, Tensor) or not loss.requires_grad:
                raise ValueError("training_step gave no loss to differentiate")
            (loss.mean() * (scale * weight if sharded else scale)).backward()
        check_in()
        if hasattr(trainer.model, "clip_grad_norm_"):  # FSDP1 knows which ranks hold copies
            norm = trainer.model.clip_grad_norm_(torch.inf)  # type: ignore[union-attr,operator]
        else:
            sharding.reshard(trainer)
            gradients = [p.grad for p in parameters if p.grad is not None]
            norms = [full_tensor(l2_norm(x.coalesce().values() if x.is_sparse else x)) for x in gradients]
            norm = torch.stack([x.to(loss.device, torch.float32) for x in norms]).norm()
        return float(full_tensor(loss).float().mean()), float(norm) / scale


def _swap_in_twins(trainer: Trainer, stack: ExitStack) -> list[Tensor]:
    """Give the layers new parameters on the same memory. No reducer, hook or optimiser knows of those."""
    twins: dict[int, Tensor] = {}
    for layer in trainer.lightning_module.modules():
        for key, parameter in (own := own_parameters(layer)).items():
            if parameter is not None and parameter.requires_grad and not nn.parameter.is_lazy(parameter):
                stack.callback(own.__setitem__, key, parameter)
                own[key] = twins.setdefault(id(parameter), nn.Parameter(parameter.detach()))
    return list(twins.values())


def _set_gradients_aside(trainer: Trainer, stack: ExitStack) -> list[Tensor]:
    parameters = list(trainer.model.parameters())  # type: ignore[union-attr]
    for parameter in parameters:
        stack.callback(setattr, parameter, "grad", None if parameter.grad is None else parameter.grad.clone())
        parameter.grad = None
    return parameters


def validation_metrics(trainer: Trainer, batches: list[list[Any]] | None = None) -> dict[str, Tensor]:
    """What the coming validation would log, from a run of it that only weight averaging hears of.

    `batches` stand in for those of each loader.
    """
    validation, connector = trainer.fit_loop.epoch_loop.val_loop, internals.logger_connector(trainer)
    with muted(trainer) as stack, Snapshot(vars(connector), skip=[trainer, *trainer.loggers]):
        stack.callback(setattr, trainer, "callbacks", trainer.callbacks)  # type: ignore[attr-defined]
        internals.restore_validation_progress(trainer, stack)
        trainer.callbacks = other_callbacks.callbacks(trainer, "WeightAveraging")  # type: ignore[attr-defined]
        stack.callback(setattr, trainer.state, "stage", trainer.state.stage)
        trainer.validating = True
        if batches is not None:
            combined = internals.validation_loader(trainer)
            stack.callback(setattr, combined, "flattened", combined.flattened)
            combined.flattened = batches
        trainer.callback_metrics.clear()
        type(validation).run(validation)
        return dict(trainer.callback_metrics)


@contextmanager
def averaged_weights(trainer: Trainer) -> Iterator[None]:
    """Hold the model that checkpoints save, which is the average where there is one. Its edits last."""
    other_callbacks.swap_average(trainer)
    try:
        yield
    finally:
        other_callbacks.swap_average(trainer)
