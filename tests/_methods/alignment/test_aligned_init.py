import pytest
import torch
from pytorch_lightning.callbacks import EMAWeightAveraging, LearningRateFinder, ModelCheckpoint
from torch.testing import assert_close
from torch.utils.data import DataLoader

from lightning_nnlab import AlignedInit
from lightning_nnlab._torch.random_state import keyed_generator
from lightning_nnlab.functional import aligned_init_
from tests import kit
from tests.conformance import promises
from tests.conformance.ranks_worker import still
from tests.conformance.setups import DictNet, Stream, Tunable

LAYERS = ["net.0", "net.3", "net.8"]


def filters(module):
    return [module.get_submodule(name).weight.detach().clone() for name in LAYERS]


def fit(*callbacks, model=None, batch_size=16, **options):
    model = model or kit.Net(optimizers=still)
    options = {"data": DataLoader(kit.blobs(), batch_size, shuffle=True), "max_epochs": 1} | options
    return kit.fit(*callbacks, model=model, **options)


def test_it_does_what_the_function_does_with_any_batch_size():
    expected = kit.Net()
    order = torch.randperm(96, generator=keyed_generator("draw", 0, 0))
    aligned_init_(expected, [kit.blobs().tensors[0][order]])
    assert not torch.allclose(filters(expected)[0], filters(kit.Net())[0], atol=1e-3)
    for batch_size in (16, 50):
        trainer = fit(callback := AlignedInit(), batch_size=batch_size)
        assert_close(filters(trainer.lightning_module), filters(expected), atol=1e-5, rtol=1e-4)
        assert callback.layers == LAYERS and kit.scalars(trainer)["aligned_init/layers"] == {0: 3}


def test_never_on_a_resume_or_a_second_fit():
    saver, callback = ModelCheckpoint(), AlignedInit(overwrite=True)
    fit(saver)  # a checkpoint that knows nothing of the callback
    resumed = fit(AlignedInit(overwrite=True), ckpt_path=saver.best_model_path, max_epochs=2)
    promises.assert_identical(filters(resumed.lightning_module), filters(kit.Net()))
    module = fit(callback).lightning_module
    once = filters(module)
    fit(callback, model=module)
    promises.assert_identical(filters(module), once)


def test_weights_loaded_from_an_earlier_run_are_kept():
    module = kit.Net(optimizers=still)
    module.load_state_dict(fit(model=kit.Net()).lightning_module.state_dict())
    before = filters(module)
    with kit.our_warnings() as said:
        fit(callback := AlignedInit(), model=module)
    assert len(said) == 1 and "look trained" in said[0] and not callback.layers
    promises.assert_identical(filters(module), before)


def test_frozen_and_unoptimised_layers_are_kept():
    class Late(kit.Net):
        def on_train_start(self):
            self.net[0].requires_grad_(False)

    module = Late(optimizers=lambda x: still(x.net[:-1]))
    fit(callback := AlignedInit(), model=module)
    assert callback.layers == ["net.3"]
    assert list(map(torch.equal, filters(module), filters(kit.Net()))) == [True, False, True]


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("start", [None, 100])
def test_an_average_does_not_hide_it(first, start):
    callbacks = [AlignedInit(), EMAWeightAveraging(update_starting_at_step=start)][:: 1 if first else -1]
    assert_close(filters(fit(*callbacks).lightning_module), filters(fit(AlignedInit()).lightning_module))


@pytest.mark.filterwarnings("ignore")
def test_a_learning_rate_search_is_not_taken_for_a_resume():
    fit(
        LearningRateFinder(1e-3, 0.1, 14, early_stop_threshold=None),
        callback := AlignedInit(),
        model=Tunable(),
    )
    assert callback.layers == LAYERS


def test_a_stream_loses_no_batch():
    spy, callback = kit.Spy(), AlignedInit()
    fit(callback, spy, model=DictNet(), data=DataLoader(Stream(kit.blobs()), 16))
    assert callback.layers == LAYERS and len(spy.labels) == 96


def test_like_a_checkpoint():
    trained = fit(model=kit.Net(seed=1))
    trained.save_checkpoint("trained.ckpt")
    expected = kit.Net()
    aligned_init_(expected, like=trained.lightning_module)
    promises.assert_identical(
        filters(fit(AlignedInit(like="trained.ckpt")).lightning_module), filters(expected)
    )
    with pytest.raises(FileNotFoundError, match="missing"):
        fit(AlignedInit(like="missing.ckpt"))


def test_a_failure_leaves_the_model_as_it_was():
    module = kit.Net()
    module.net[4].weight.data.fill_(torch.nan)
    before = kit.weights(module)
    with pytest.raises(ValueError, match=r"inputs of net\.8 are not finite"):
        fit(AlignedInit(), model=module)
    promises.assert_identical(kit.weights(module), before)
