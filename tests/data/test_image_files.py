import numpy as np
import pytest
import torch
from PIL import Image, JpegImagePlugin

from lightning_nnlab.data.image_files import FileImages, find_images, read_image


def palette():
    image = Image.new("P", (9, 9), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    return image


@pytest.mark.parametrize(
    ("name", "image", "options", "colour"),
    [
        ("wide.bmp", Image.new("RGB", (50, 7), (10, 200, 30)), {}, (10, 200, 30)),
        ("tiny.png", Image.new("L", (1, 1), 77), {}, (77, 77, 77)),
        ("bilevel.png", Image.new("1", (9, 9), 1), {}, (255, 255, 255)),
        ("opaque.png", Image.new("RGBA", (9, 9), (10, 200, 30, 255)), {}, (10, 200, 30)),
        ("clear.png", Image.new("RGBA", (9, 9), (0, 0, 0, 0)), {}, (255, 255, 255)),
        ("half.png", Image.new("LA", (9, 9), (0, 128)), {}, (127, 127, 127)),
        ("palette.gif", palette(), {}, (10, 200, 30)),
        ("clear-palette.png", palette(), {"transparency": 1}, (255, 255, 255)),
        ("deep.png", Image.new("I;16", (9, 9), 100 * 257), {}, (100, 100, 100)),
        ("deep.tiff", Image.new("I;16B", (9, 9), 100 * 257), {}, (100, 100, 100)),
        ("float.tiff", Image.new("F", (9, 9), 0.2), {}, (51, 51, 51)),
        ("bytes-in-32-bits.tiff", Image.new("I", (9, 9), 200), {}, (200, 200, 200)),
        ("bytes-in-16-bits.tiff", Image.new("I;16", (9, 9), 200), {}, (200, 200, 200)),
        ("bytes-in-floats.tiff", Image.new("F", (9, 9), 200.0), {}, (200, 200, 200)),
        ("deep-in-32-bits.tiff", Image.new("I", (9, 9), 100 * 257), {}, (100, 100, 100)),
        ("print.jpg", Image.new("CMYK", (9, 9), (255, 0, 0, 0)), {}, (0, 255, 255)),
    ],
)
def test_every_mode_gives_the_colour_a_viewer_shows(name, image, options, colour, tmp_path):
    image.save(tmp_path / name, **options)
    pixels = read_image(str(tmp_path / name), 4, 3)
    assert (pixels.shape, pixels.dtype) == ((3, 4, 4), np.uint8)
    assert np.abs(pixels - np.reshape(colour, (3, 1, 1))).max() <= 1
    assert read_image(str(tmp_path / name), 4, 1).shape == (1, 4, 4)


def test_a_sideways_photo_is_turned_upright(tmp_path):
    stored = np.zeros((32, 32), np.uint8)
    stored[:, :16] = 255
    exif = Image.Exif()
    exif[0x0112] = 6  # Turn clockwise to view: the left edge becomes the top.
    Image.fromarray(stored).save(tmp_path / "photo.jpg", exif=exif)
    pixels = read_image(str(tmp_path / "photo.jpg"), 32, 1)[0]
    assert pixels[:16].min() > 250 > 5 > pixels[16:].max()


def test_the_centre_is_cropped_not_squeezed(tmp_path):
    stored = np.zeros((8, 40), np.uint8)
    stored[:, 12:28] = 255
    Image.fromarray(stored).save(tmp_path / "wide.png")
    assert read_image(str(tmp_path / "wide.png"), 4, 1).min() == 255


def test_a_large_jpeg_is_decoded_small(tmp_path, monkeypatch):
    Image.new("RGB", (1600, 1200)).save(tmp_path / "large.jpg")
    sizes, load = [], JpegImagePlugin.JpegImageFile.load
    monkeypatch.setattr(
        JpegImagePlugin.JpegImageFile, "load", lambda self: sizes.append(self.size) or load(self)
    )
    read_image(str(tmp_path / "large.jpg"), 32, 3)
    assert set(sizes) == {(200, 150)}


@pytest.mark.parametrize("fault", ["empty", "text", "truncated", "range"])
def test_an_unreadable_image_is_named(fault, tmp_path):
    path = tmp_path / "bad.tiff"
    Image.new("F", (64, 64), 300.0 if fault == "range" else 0.5).save(path)
    content = path.read_bytes()
    path.write_bytes({"empty": b"", "text": b"<html>", "truncated": content[:500], "range": content}[fault])
    with pytest.raises(OSError, match=r"Cannot read the image .*bad\.tiff"):
        read_image(str(path), 8, 3)


def test_stray_files_hidden_files_and_link_loops_are_skipped(tmp_path):
    for name in ("b.JPG", "a.png", "._a.png", "Thumbs.db", "notes.txt", "more/猫.webp", ".cache/c.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "more" / "loop").symlink_to(tmp_path)
    assert find_images(tmp_path) == ["a.png", "b.JPG", "more/猫.webp"]


@pytest.mark.parametrize("threads", [1, 3])
def test_held_images_are_read_once_and_the_rest_each_time(threads, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    samples = [(str(tmp_path / f"{value}.png"), 0) for value in range(40)]
    for value, (path, _) in enumerate(samples):
        Image.new("L", (2, 2), value).save(path)
    images = FileImages(samples, ["only"], (1, 2, 2), cache_bytes=4 * 35)
    images.hold([39, 38])
    with pytest.warns(UserWarning, match="5 images do not fit in cache_mb"):
        images.hold(range(40))
    for value in [*range(33), 38, 39]:
        (tmp_path / f"{value}.png").unlink()
    order = torch.randperm(40)
    assert torch.equal(images.pixels(order)[:, 0, 0, 0].long(), order)
