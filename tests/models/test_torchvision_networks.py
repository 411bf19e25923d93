import pytest
import pytorch_lightning as pl
import torch
from torchvision import models
from torchvision.transforms.functional import normalize

from lightning_nnlab.models import ImageClassifier
from lightning_nnlab.models.torchvision_networks import torchvision_network


@pytest.mark.parametrize(
    ("name", "head"), [("shufflenet_v2_x0_5", "fc."), ("squeezenet1_1", "classifier.1.")]
)
@pytest.mark.parametrize("source", ["file", "download"])
def test_pretrained_weights_load_under_a_new_head(name, head, source, tmp_path, monkeypatch):
    published = models.get_model(name).state_dict()
    torch.save(published, tmp_path / "weights.pt")
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: published)
    network = torchvision_network(name, 3, 32, source == "download" or str(tmp_path / "weights.pt"))
    for key, value in network.state_dict().items():
        assert len(value) == 3 if key.startswith(head) else torch.equal(value, published[key]), key


def test_weights_of_another_network_are_refused(tmp_path):
    torch.save(models.squeezenet1_0().state_dict(), tmp_path / "weights.pt")
    with pytest.raises(ValueError, match="does not fit squeezenet1_1"):
        torchvision_network("squeezenet1_1", 3, 32, str(tmp_path / "weights.pt"))


@pytest.mark.parametrize("name", ["googlenet", "vit_b_16", "maxvit_t"])
def test_models_with_side_outputs_or_a_fixed_size_give_plain_logits(name):
    size = 224 if name == "maxvit_t" else 64
    with torch.device("meta"):
        assert torchvision_network(name, 3, size)(torch.empty(2, 3, size, size)).shape == (2, 3)


def test_grey_images_are_normalised_as_imagenets_and_the_checkpoint_stands_alone(tmp_path):
    torch.save(models.squeezenet1_1().state_dict(), tmp_path / "weights.pt")
    model = ImageClassifier("squeezenet1_1", 3, (1, 32, 32), pretrained=str(tmp_path / "weights.pt")).eval()
    images = torch.rand(2, 1, 32, 32)
    recipe = models.SqueezeNet1_1_Weights.DEFAULT.transforms()
    expected = model.network(normalize(images.repeat(1, 3, 1, 1), recipe.mean, recipe.std))

    trainer = pl.Trainer(logger=False, accelerator="cpu")
    trainer.strategy.connect(model)
    trainer.save_checkpoint(tmp_path / "model.ckpt")
    (tmp_path / "weights.pt").unlink()
    loaded = ImageClassifier.load_from_checkpoint(tmp_path / "model.ckpt", weights_only=True).eval()
    assert torch.allclose(loaded(images), expected, atol=1e-6)
    assert model.hparams.pretrained == str(tmp_path / "weights.pt")
