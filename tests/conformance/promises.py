"""The promises that every callback keeps, as checks. `make` returns a new list of the callbacks under test."""

import copy
import io
import pickle
import random
import signal
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from pytorch_lightning.strategies import SingleDeviceStrategy
from torch.testing import assert_close

from lightning_nnlab._lightning.monitor import Monitor
from tests import kit


def seed_everything(seed=0):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def random_state():
    return (
        torch.get_rng_state().tolist(),
        torch.sim.get_rng_state().tolist() if hasattr(torch, "sim") else None,
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
    )


def everything(module):
    """All that a monitor must leave bit-identical."""
    gradients = {name: None if p.grad is None else p.grad.clone() for name, p in module.named_parameters()}
    return kit.weights(module), gradients, [float(layer.training) for layer in module.modules()]


def assert_identical(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_same_state(actual, expected, where="state", **tolerance):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_same_state(actual[key], expected[key], f"{where}.{key}", **tolerance)
    elif isinstance(expected, (list, tuple)):
        assert len(actual) == len(expected), where
        for index, (a, b) in enumerate(zip(actual, expected, strict=True)):
            assert_same_state(a, b, f"{where}[{index}]", **tolerance)
    elif isinstance(expected, (torch.Tensor, float)):
        assert_close(actual, expected, equal_nan=True, msg=lambda message: f"{where}: {message}", **tolerance)
    else:
        assert actual == expected, where


def traces(trainer, module):
    """Hooks, patches and changed settings, for comparison with a run that had no callback."""
    hooks = {
        (name, key): len(value)
        for name, layer in module.named_modules()
        for key, value in vars(layer).items()
        if key.endswith("_hooks") and isinstance(value, dict) and value
    }
    hooks |= {name: len(p._backward_hooks) for name, p in module.named_parameters() if p._backward_hooks}
    owners = [*module.modules(), trainer.strategy, *trainer.optimizers]
    patches = [
        key for owner in owners for key, x in vars(owner).items() if callable(x) and hasattr(type(owner), key)
    ]
    return {
        "hooks": hooks,
        "global hooks": len(torch.nn.modules.module._global_forward_hooks),
        "patches": patches,
        "momenta": [getattr(layer, "momentum", None) for layer in module.modules()],
        "schedulers": [type(config.scheduler) for config in trainer.lr_scheduler_configs],
        "loaders": [type(loader) for loader in getattr(trainer.fit_loop._combined_loader, "flattened", [])],
        "stance": torch._dynamo.eval_frame._stance.stance,
        "modes": torch._C._len_torch_function_stack() + torch._C._len_torch_dispatch_stack(),
    }


def assert_at_work(callbacks, tags, unmeasured=()):
    """Each callback logged a summary, and none gave up."""
    for callback in callbacks:
        if type(callback).__name__ in unmeasured:
            assert not callback.active and not callback.findings, callback
            continue
        assert any(tag.startswith(f"{callback.group}/") for tag in tags), f"{callback.name} logged nothing"
        for finding in getattr(callback, "findings", []):
            assert finding.kind != "not_measured", str(finding)
    assert not [tag for tag in tags if "_orig_mod" in tag or "_wrapped_module" in tag]


def with_dropout():
    net = kit.conv_net()
    return net.insert(len(net) - 1, torch.nn.Dropout(0.2))


def scheduled(module):
    optimizer = kit.sgd(module)
    return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3, 1e-3)]


def is_drop_in(make):
    callbacks = make()
    before = copy.deepcopy(kit.blobs().tensors)
    assert_at_work(callbacks, kit.scalars(kit.fit(*callbacks)))
    assert_identical(kit.blobs().tensors, before)


def has_only_its_stated_effect(make):
    """No callback moves the global generators, and a monitor changes nothing at all."""
    outcomes = []
    for callbacks in ([], make()):
        seed_everything()
        module = kit.Net(with_dropout)
        kit.fit(*callbacks, model=module)
        outcomes.append((random_state(), everything(module)))
    assert outcomes[1][0] == outcomes[0][0], "the global random state moved"
    if all(isinstance(callback, Monitor) for callback in callbacks):
        assert_identical(outcomes[1][1], outcomes[0][1])


def is_never_silent(make):
    """Under a strategy that has never been run, an intervention refuses and a monitor warns once."""
    for callback in make():
        strategy, module = type("DeepSpeedStrategy", (SingleDeviceStrategy,), {})(), kit.Net()
        if isinstance(callback, Monitor):
            with kit.our_warnings() as said:
                kit.fit(callback, strategy=strategy, max_epochs=2)
            assert len(said) == 1 and "DeepSpeedStrategy" in said[0]
            assert [finding.kind for finding in callback.findings] == ["not_measured"]
        else:
            with pytest.raises(RuntimeError, match="DeepSpeedStrategy"):
                kit.fit(callback, model=module, strategy=strategy)
            assert_identical(kit.weights(module), kit.weights(kit.Net()))


def survives_divergence(make):
    callbacks = [callback for callback in make() if isinstance(callback, Monitor)]

    def poison(trainer, module, batch, batch_idx):
        if trainer.global_step == 2:
            module.net[0].weight.data.fill_(torch.nan)

    assert kit.fit(kit.hook("on_train_batch_start", poison), *callbacks).current_epoch == 6
    for callback in callbacks:
        assert callback.findings, f"{callback.name} took a diverged run for a healthy one"
        assert not [finding for finding in callback.findings if "measurement failed" in finding.evidence]


def resumes_exactly(make):
    saver = ModelCheckpoint(Path.cwd() / "epochs", "{epoch}", save_top_k=-1, save_on_train_epoch_end=True)
    callbacks, module = make(), kit.Net(optimizers=scheduled)
    kit.fit(*callbacks, saver, model=module)
    for epoch in (1, 2):  # just before an arrival, and just after one
        path = f"{saver.dirpath}/epoch={epoch}.ckpt"
        torch.load(path, weights_only=True)
        again, resumed = make(), kit.Net(optimizers=scheduled, seed=1)
        kit.fit(*again, model=resumed, ckpt_path=path)
        assert_identical(kit.weights(resumed), kit.weights(module))
        assert_same_state([x.state_dict() for x in again], [x.state_dict() for x in callbacks])


def keeps_its_results_through_a_test(make):
    """`validate` with the best checkpoint, or with another module, leaves the fit's results as they were."""
    callbacks, saver = make(), ModelCheckpoint(monitor="val_loss", mode="max")
    trainer = kit.fit(*callbacks, saver)
    before = copy.deepcopy([callback.state_dict() for callback in callbacks])
    trainer.validate(datamodule=kit.Growing(), ckpt_path="best", verbose=False)
    trainer.validate(kit.Net(seed=1), kit.Growing(), verbose=False)
    assert_same_state([callback.state_dict() for callback in callbacks], before)


def leaves_nothing_behind(make):
    """After success, and after an exception or Ctrl-C in the middle of a watched step or a validation."""
    endings = [
        (None, None, 0),
        ("on_before_backward", ZeroDivisionError, 0),
        ("on_before_backward", KeyboardInterrupt, 4),
        ("on_validation_batch_end", ZeroDivisionError, 2),
    ]
    for where, error, step in endings:

        def fail(trainer, *_, error=error, step=step):
            if trainer.global_step == step:
                raise error

        found = []
        for callbacks in ([], make()):
            module = kit.Net(optimizers=scheduled)
            trainer = kit.trainer(*([kit.hook(where, fail)] if where else []), *callbacks, max_epochs=3)
            if error is None:
                trainer.fit(module, kit.Growing())
            else:
                with pytest.raises((error, SystemExit)), restoring_ctrl_c():
                    trainer.fit(module, kit.Growing())
            found.append(traces(trainer, module))
        assert found[1] == found[0], f"after {error} in {where}"
        torch.save(module, io.BytesIO())
        pickle.loads(pickle.dumps(callbacks))


@contextmanager
def restoring_ctrl_c():
    """Lightning ignores SIGINT for good once it has handled one."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def is_readable(make):
    """Few summary tags, one dashboard that finds them, and `monitor=` can use them."""
    callbacks = make()
    trainer = kit.fit(*callbacks)
    tags = kit.scalars(trainer)
    layouts = [value for _, value in kit.summaries(trainer) if value.tag == "custom_scalars__config__"]
    assert len(layouts) == 1
    for callback in callbacks:
        summary = [tag for tag in tags if tag.startswith(f"{callback.group}/")]
        assert 1 <= len(summary) <= 12 and all(tag.count("/") == 1 for tag in summary)
        assert set(summary) <= set(trainer.callback_metrics)
        assert callback.group.encode() in layouts[0].tensor.string_val[0]
        if isinstance(callback, Monitor):
            assert any(tag.startswith(f"{callback.group}/") for tag in kit.images(trainer))
            assert callback.name.encode() in kit.texts(trainer)["findings/text_summary"]
    # Whatever is known by the end of the first epoch can stop a fit.
    early = [
        tag for tag, points in tags.items() if min(points) <= 1 and tag.startswith(f"{callbacks[0].group}/")
    ]
    if early:
        stopper = EarlyStopping(
            early[0], min_delta=1e9, patience=1, check_on_train_epoch_end=True, check_finite=False
        )
        assert kit.fit(make()[0], stopper).current_epoch == 2


PROMISES = [
    is_drop_in,
    has_only_its_stated_effect,
    is_never_silent,
    survives_divergence,
    resumes_exactly,
    keeps_its_results_through_a_test,
    leaves_nothing_behind,
    is_readable,
]
