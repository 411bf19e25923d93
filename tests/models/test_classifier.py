import pytest
import pytorch_lightning as pl
import torch
from sklearn.metrics import accuracy_score, log_loss
from torch import nn

from lightning_nnlab.data import DigitsData
from lightning_nnlab.models import ImageClassifier
from lightning_nnlab.models.networks import mlp
from lightning_nnlab.nn import Snake

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


def build(network="mlp", **options):
    torch.manual_seed(0)
    return ImageClassifier(network, **{"num_classes": 10, "image_shape": (1, 8, 8), **options})


@pytest.mark.parametrize(
    ("network", "options"),
    [
        ("logistic", {"optimizer": "sgd", "lr": 0.2, "schedule": "cosine"}),
        ("mlp", {"optimizer": "adamw", "weight_decay": 0.01, "activation": "snake"}),
        ("convnet", {"lr": 0.01, "channels_last": True, "schedule": "one_cycle"}),
        ("reference_resnet", {}),
        ("residual", {"lr": 0.01, "network_args": {"depth": 2, "kind": "mlp"}}),
    ],
)
def test_each_network_learns_and_reloads_with_scikit_learns_metrics(network, options, tmp_path):
    model, data = build(network, **options), DigitsData(train_size=320, batch_size=32)
    trainer = pl.Trainer(max_epochs=4, default_root_dir=tmp_path, limit_val_batches=0, **QUIET)
    trainer.fit(model, datamodule=data)
    (metrics,) = trainer.test(model, datamodule=data, verbose=False)

    path = trainer.checkpoint_callback.best_model_path
    loaded = ImageClassifier.load_from_checkpoint(path, weights_only=True)
    probabilities = torch.cat(trainer.predict(loaded, data.test_dataloader()))
    labels = torch.cat([labels for _, labels in data.test_dataloader()])
    assert metrics["test/accuracy"] == pytest.approx(accuracy_score(labels, probabilities.argmax(dim=1)))
    assert metrics["test/loss"] == pytest.approx(log_loss(labels, probabilities), rel=1e-3)
    assert metrics["test/accuracy"] > 0.7


@pytest.mark.parametrize("network", ["mlp", "convnet", "reference_resnet", "residual", "shufflenet_v2_x0_5"])
def test_the_activation_is_chosen_by_name(network):
    model = build(network, activation="snake", image_shape=(3, 12, 10))
    kinds = {type(module) for module in model.modules()}
    assert Snake in kinds and nn.ReLU not in kinds
    assert model(torch.rand(2, 3, 12, 10)).shape == (2, 10)


def test_each_epoch_logs_its_own_mean_and_a_nan_shows():
    class Losses(pl.Callback):
        def on_train_epoch_start(self, trainer, module):
            self.total = 0.0
            if trainer.current_epoch == 2:
                module.network.head.bias.data.fill_(torch.nan)

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.total += float(outputs["loss"]) * len(batch[1])

        def on_train_epoch_end(self, trainer, module):
            pairs.append((float(trainer.callback_metrics["train/loss"]), self.total / 50))

    pairs = []
    trainer = pl.Trainer(max_epochs=3, callbacks=[Losses()], enable_checkpointing=False, **QUIET)
    trainer.fit(build(), datamodule=DigitsData(train_size=50, batch_size=16))
    logged, expected = zip(*pairs, strict=True)
    assert logged == pytest.approx(expected, nan_ok=True)
    assert logged[1] < logged[0] and torch.tensor(logged[2]).isnan()


def test_a_selu_mlp_keeps_unit_variance():
    torch.manual_seed(0)
    network = mlp(128, hidden=[128] * 16, activation=lambda _: nn.SELU())
    assert network[:-1](torch.randn(256, 128)).std().item() == pytest.approx(1, abs=0.15)


def test_weight_decay_spares_the_shape_of_activations():
    model = build(activation="snake", optimizer="adamw", lr=1.0, weight_decay=0.5)
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    model.configure_optimizers().step()
    for name, parameter in model.named_parameters():
        assert torch.allclose(parameter, before[name] * (1 if ".act" in name else 0.5)), name


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"network": "resnet_18"}, "Did you mean 'resnet18'"),
        ({"pretrained": True}, "needs a torchvision network"),
        ({"num_classes": None}, "needs num_classes and image_shape"),
        ({"image_shape": (8, 8)}, r"\(channels, height, width\)"),
        ({"optimizer": "Adam"}, "optimizer must be one of 'adam'"),
        ({"lr": -1}, "lr must be"),
        ({"activation": "rleu"}, "activation must be one of"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        build(**options)


def test_a_class_count_that_differs_from_the_datas_is_refused():
    with pytest.raises(ValueError, match="num_classes=12, but the data has 10"):
        pl.Trainer(fast_dev_run=True, **QUIET).fit(build(num_classes=12), datamodule=DigitsData())
