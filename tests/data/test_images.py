import pytest
import torch
from torch.utils.data import DataLoader, Subset
from torchvision.transforms.v2 import functional as reference

from lightning_nnlab.data.images import TensorImages, augment, collate


@pytest.fixture
def dataset():
    pixels = torch.randint(256, (12, 3, 5, 7), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return TensorImages(pixels, torch.arange(12))


@pytest.mark.parametrize("collate_fn", [collate, None])
def test_whole_batches_equal_stacked_samples_under_either_collate(dataset, collate_fn):
    images, labels = next(iter(DataLoader(Subset(dataset, [7, 2, 9]), batch_size=3, collate_fn=collate_fn)))
    assert labels.tolist() == [7, 2, 9]
    assert torch.equal(images, dataset.images[[7, 2, 9]] / 255)
    assert images.is_contiguous()


def test_indexing_behaves_as_a_sequence(dataset):
    assert torch.equal(dataset[-1][0], dataset.images[11] / 255)
    assert [int(label) for _, label in dataset] == list(range(12))


def test_augmentation_draws_torchvisions_crops_and_flips_evenly(dataset):
    image = dataset.images[0]
    padded = reference.pad(image, [1])
    crops = [reference.crop(padded, top, left, 5, 7) for top in range(3) for left in range(3)]
    possible = torch.stack(crops + [reference.horizontal_flip(crop) for crop in crops])
    torch.manual_seed(0)
    drawn = augment(image.expand(1800, -1, -1, -1), flip=True, shift=1)
    matches = (drawn[:, None] == possible).flatten(2).all(dim=2)
    assert matches.sum(dim=1).eq(1).all()
    assert matches.sum(dim=0).sub(100).abs().max() < 40


@pytest.mark.parametrize(("flip", "shift"), [(True, 0), (False, 2), (True, 2)])
def test_an_augmented_view_leaves_its_source_alone(dataset, flip, shift):
    torch.manual_seed(0)
    before = dataset.images.clone()
    batch = dataset.augmented(flip, shift).__getitems__(range(12)).images
    assert batch.is_contiguous()
    assert not torch.equal(batch, before / 255)
    assert torch.equal(dataset.__getitems__(range(12)).images, before / 255)


def test_float_images_are_refused():
    with pytest.raises(ValueError, match="must be uint8"):
        TensorImages(torch.rand(2, 1, 4, 4), torch.zeros(2))
