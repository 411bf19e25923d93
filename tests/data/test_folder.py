import io
import json
import os
import pickle
import re
import shutil
import zlib
from pathlib import Path

import pytest
import torch
from PIL import Image
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import to_tensor

from lightning_nnlab.data import ImageFolderData
from lightning_nnlab.data.image_data import lot


def add(root, classes=("cat", "dog"), numbers=range(20)):
    for shade, label in enumerate(classes):
        (root / label).mkdir(parents=True, exist_ok=True)
        for number in numbers:
            Image.new("RGB", (4, 4), (number, shade, 9)).save(root / label / f"{number}.png")
    return root


def open_folder(root, **options):
    return ImageFolderData(str(root), image_size=4, **{"val_fraction": 0.3, **options})


def files(subset):
    """{index in the base dataset: "class/name"}"""
    return {row: "/".join(Path(subset.dataset.samples[row][0]).parts[-2:]) for row in subset.indices}


def test_samples_equal_torchvisions(tmp_path):
    data, oracle = open_folder(add(tmp_path)), ImageFolder(tmp_path, to_tensor)
    images = data.train_dataset(0).dataset
    assert (images.samples, images.classes) == (oracle.samples, oracle.classes)
    assert all(torch.equal(images[row][0], oracle[row][0]) for row in range(40))
    copy = pickle.loads(pickle.dumps(images))
    assert torch.equal(copy[7][0], oracle[7][0])


def test_validation_is_held_out_of_train_and_test_stays_apart(tmp_path):
    add(tmp_path / "Train")
    add(tmp_path / "test", classes=["dog"], numbers=[200])
    data = open_folder(tmp_path)
    train, val = files(data.train_dataset(0)), files(data.val_dataloader().dataset)
    assert val and sorted([*train, *val]) == list(range(40))
    images, labels = next(iter(data.test_dataloader()))
    assert labels.tolist() == [1]
    assert round(float(images.max()) * 255) == 200


def test_a_val_folder_replaces_the_held_out_share(tmp_path):
    add(tmp_path / "train")
    add(tmp_path / "valid", numbers=[100])
    data = open_folder(tmp_path)
    assert len(data.train_dataset(0)) == 40
    assert sorted(files(data.val_dataloader().dataset).values()) == ["cat/100.png", "dog/100.png"]
    with pytest.raises(FileNotFoundError, match="has no test images"):
        data.test_dataloader()


def test_a_class_may_be_called_train(tmp_path):
    assert open_folder(add(tmp_path, ["bus", "train"])).classes == ["bus", "train"]


def test_a_name_is_the_same_class_in_either_unicode_form(tmp_path):
    add(tmp_path / "train", ["caf\u00e9", "猫", ".ipynb_checkpoints"])
    add(tmp_path / "test", ["cafe\u0301"], [0])
    data = open_folder(tmp_path)
    assert data.classes == ["caf\u00e9", "猫"]
    assert data.test_dataloader().dataset[0][1] == 0


@pytest.mark.parametrize("route", ["next fit", "resume", "resume after loading"])
def test_files_keep_their_side_and_index_as_the_folder_changes(route, tmp_path):
    data = open_folder(add(tmp_path))
    train, val = files(data.train_dataset(0)), files(data.val_dataloader().dataset)
    saved = io.BytesIO()
    torch.save(data.state_dict(), saved)

    add(tmp_path, numbers=range(100, 130))
    deleted = train.pop(next(iter(train)))
    (tmp_path / deleted).unlink()
    moved = val.pop(next(row for row, name in val.items() if name.startswith("cat")))
    (tmp_path / moved).replace(tmp_path / moved.replace("cat/", "dog/0"))

    if route != "next fit":
        data = open_folder(tmp_path)
    data.setup("fit")
    if route == "resume after loading":
        data.train_dataset(0)
    if route != "next fit":
        data.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    subset = data.train_dataset(0)
    new_train, new_val = files(subset), files(data.val_dataloader().dataset)
    assert train.items() < new_train.items()
    assert val.items() < new_val.items()
    assert len(new_train) + len(new_val) == 99
    assert deleted not in new_train.values()
    assert moved.replace("cat/", "dog/0") in new_val.values()
    for row, name in new_train.items():
        image, label = subset.dataset[row]
        assert f"{data.classes[label]}/{round(float(image[0].max()) * 255)}.png" == re.sub(
            "/0(?=[0-9])", "/", name
        )


def sides(data):
    return [set(files(part).values()) for part in (data.train_dataset(0), data.val_dataloader().dataset)]


def test_renaming_or_copying_a_file_keeps_its_side_without_a_checkpoint(tmp_path):
    before = sides(open_folder(add(tmp_path)))
    for path in list(tmp_path.glob("*/*.png")):
        shutil.copy(path, f"{path}.copy.png")
        path.rename(f"{path}.renamed.png")
    expected = [{f"{name}.{how}.png" for name in side for how in ("copy", "renamed")} for side in before]
    assert sides(open_folder(tmp_path)) == expected


def test_an_edited_file_keeps_its_side_in_a_resume(tmp_path):
    before = sides(data := open_folder(add(tmp_path)))
    for path in tmp_path.glob("*/*.png"):
        path.write_bytes(path.read_bytes() + b"edited")
    (later := open_folder(tmp_path)).load_state_dict(data.state_dict())
    assert sides(later) == before


def test_a_checkpoint_of_0_2_0_keeps_the_sides_that_it_drew_from_the_names(tmp_path):
    names = [f"{label}/{number}.png" for label in ("cat", "dog") for number in range(20)]
    held = {name for name in names if lot("split", name[4:]) < 0.3}
    data = open_folder(add(tmp_path))
    data.load_state_dict({"classes": ["cat", "dog"], "files": zlib.compress(json.dumps(names).encode())})
    assert sides(data) == [set(names) - held, held]
    for name in names:
        (tmp_path / name).rename(tmp_path / f"{name}.png")
    (later := open_folder(tmp_path)).load_state_dict(data.state_dict())
    assert sides(later)[1] == {f"{name}.png" for name in held}


def test_an_edited_image_is_read_again_at_the_next_fit(tmp_path):
    data = open_folder(add(tmp_path), val_fraction=0)
    path, _ = data.train_dataset(0).dataset.samples[0]
    Image.new("RGB", (4, 4), "white").save(path)
    os.utime(path, (1, 1))
    data.setup("fit")
    assert data.train_dataset(0).dataset[0][0].min() == 1


def test_unlabelled_test_images_are_no_test_set(tmp_path):
    add(tmp_path / "train")
    assert not open_folder(add(tmp_path, ["test"])).has_test_set


def test_a_checkpoint_of_other_classes_is_refused(tmp_path):
    state = open_folder(add(tmp_path)).state_dict()
    (tmp_path / "cat").rename(tmp_path / "tiger")
    with pytest.raises(ValueError, match=r"\['cat', 'tiger'\] are in only one"):
        open_folder(tmp_path).load_state_dict(state)


def test_an_empty_class_is_named(tmp_path):
    add(add(tmp_path), ["emu"], [])
    (tmp_path / "emu" / "notes.txt").touch()
    with pytest.raises(ValueError, match="emu has no images"):
        open_folder(tmp_path).train_dataloader()


def test_an_unreadable_image_is_named_before_training(tmp_path):
    (add(tmp_path) / "dog" / "broken.JPG").touch()
    with pytest.raises(OSError, match=r"broken\.JPG"):
        open_folder(tmp_path, val_fraction=0).train_dataloader()


def test_a_test_class_that_training_lacks_is_named(tmp_path):
    add(tmp_path / "train")
    add(tmp_path / "test", ["emu"], [0])
    with pytest.raises(ValueError, match="emu is not one of the 2 classes"):
        open_folder(tmp_path).test_dataloader()


def test_a_class_with_only_validation_images_is_named(tmp_path):
    held_out = next(iter(files(open_folder(add(tmp_path)).val_dataloader().dataset).values()))
    (tmp_path / "emu").mkdir()
    shutil.copy(tmp_path / held_out, tmp_path / "emu")
    with pytest.warns(UserWarning, match="class 'emu' is held out"):
        open_folder(tmp_path).train_dataloader()


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ([], "does not exist"),
        (["cat"], "at least two"),
        (["train", "test"], "needs one subfolder per class"),
        (["bus", "train/steam", "train/diesel"], "could be a split, or a class like 'bus'"),
        (["cat", "dog", "test/cat"], "looks like a split"),
    ],
)
def test_a_wrong_layout_is_explained(folders, message, tmp_path):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        open_folder(add(tmp_path / "photos", folders, [0]))


def test_validating_first_does_not_stop_the_cache_from_growing(tmp_path):
    data = open_folder(add(tmp_path))
    with torch.inference_mode():
        data.val_dataloader()
    assert sum(len(labels) for _, labels in data.train_dataloader()) == len(data.train_dataset(0)) > 0
