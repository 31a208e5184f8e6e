import struct
import zlib
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from miniatures import format_voc_xml, write_test_file
from PIL import Image, ImageOps
from small_datasets import make_image, write_single_image_dataset

from fsodbench.data.datasets import read_labels
from fsodbench.data.files import LimitError
from fsodbench.data.imaging.images import find_images, load_image, orient_boxes, read_header, read_image_info
from fsodbench.errors import DataError

BOX = (8, 16, 40, 32)


def save_oriented_image(path, orientation):
    """A white box on 96 x 64 stored pixels."""
    stored = Image.new("RGB", (96, 64))
    stored.paste("white", BOX)
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored.save(path, exif=exif)
    return path


def find_white_box(pixels):
    return list(Image.fromarray(pixels[..., 0] > 127).getbbox())


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_to_pixels_and_boxes(tmp_path, suffix, orientation):
    info = read_image_info(save_oriented_image(tmp_path / f"a.{suffix}", orientation))
    with Image.open(save_oriented_image(tmp_path / "reference.jpg", orientation)) as reference:
        expected = np.array(ImageOps.exif_transpose(reference))
    assert load_image(info).shape == expected.shape == (info.height, info.width, 3)
    assert find_white_box(load_image(info)) == find_white_box(expected)
    header = read_header(tmp_path / "reference.jpg")
    assert orient_boxes(np.array([BOX], float), header).tolist() == [find_white_box(expected)]


@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_labels_are_converted_to_oriented_coordinates(tmp_path, orientation):
    info = read_image_info(save_oriented_image(tmp_path / "a.jpg", orientation))
    oriented_box = find_white_box(load_image(info))
    write_test_file(tmp_path / "a.xml", format_voc_xml([("x", oriented_box)], size=(info.width, info.height)))
    images, problems = read_labels(tmp_path)
    assert (images.objects.boxes.tolist(), problems) == ([oriented_box], ())
    if orientation != 3:
        write_test_file(tmp_path / "a.xml", format_voc_xml([("x", BOX)], size=(96, 64)))
        images, (problem,) = read_labels(tmp_path)
        assert images.objects.boxes.tolist() == [oriented_box] and "EXIF" in problem.message


@pytest.mark.parametrize(("dtype", "suffix"), [(np.uint16, "png"), (np.uint16, "tif"), (np.float32, "tif")])
def test_high_bit_depth_greyscale_is_scaled_to_its_range(tmp_path, dtype, suffix):
    info = read_image_info(
        write_test_file(tmp_path / f"a.{suffix}", Image.fromarray(np.array([[7000, 7200, 8000]], dtype)))
    )
    assert load_image(info).tolist() == [[[0] * 3, [51] * 3, [255] * 3]]
    assert load_image(replace(info, window=(1, 0, 2, 1))).tolist() == [[[51] * 3]]


@pytest.mark.parametrize(
    ("mode", "suffix"), [("L", "png"), ("LA", "png"), ("P", "png"), ("RGBA", "png"), ("CMYK", "jpg")]
)
def test_every_mode_decodes_to_three_channels(tmp_path, mode, suffix):
    colour = (102, 102, 102) if mode[0] == "L" else (204, 51, 0)
    pixels = load_image(
        read_image_info(
            write_test_file(tmp_path / f"a.{suffix}", Image.new("RGB", (8, 4), colour).convert(mode))
        )
    )
    assert (pixels.shape, pixels.dtype, pixels.flags.writeable) == ((4, 8, 3), np.uint8, True)
    assert pixels[0, 0].tolist() == pytest.approx(colour, abs=3)


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp"])
def test_truncated_image_is_reported_and_excluded(tmp_path, suffix):
    write_single_image_dataset("voc", tmp_path)
    write_single_image_dataset("voc", tmp_path, stem="b")
    (tmp_path / "images/b.jpg").unlink()
    path = write_test_file(tmp_path / f"images/b.{suffix}", make_image())
    write_test_file(path, path.read_bytes() + b"trailing bytes")
    assert len(read_labels(tmp_path)[0].images) == 2
    write_test_file(path, path.read_bytes()[:-500])
    images, (problem,) = read_labels(tmp_path)
    assert (len(images.images), problem.file) == (1, str(path)) and "truncated" in problem.message.lower()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [23_000, 100_000])
def test_pixel_limit_is_checked_from_header(tmp_path, side):
    content = bytearray(write_test_file(tmp_path / "a.png", make_image()).read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(LimitError, match="500,000,000 pixels"):
        read_image_info(write_test_file(tmp_path / "a.png", bytes(content)))


def test_consecutive_tiles_decode_their_scene_once(tmp_path, monkeypatch):
    info = read_image_info(write_test_file(tmp_path / "a.png", make_image()))
    expected = load_image(info)
    open_image = Mock(wraps=Image.open)
    monkeypatch.setattr(Image, "open", open_image)
    for left in (0, 30, 60):
        assert (
            load_image(replace(info, window=(left, 10, left + 40, 50))) == expected[10:50, left : left + 40]
        ).all()
    assert open_image.call_count == 1


def test_find_images_deduplicates_and_disambiguates_names(tmp_path):
    for name in ("x/a.jpg", "y/a.jpg", "y/é b.JPG", "y/._a.jpg"):
        write_test_file(tmp_path / name, make_image())
    images = find_images([tmp_path, tmp_path / "x/a.jpg"])
    assert [image.name for image in images] == ["x/a.jpg", "y/a.jpg", "é b.JPG"]
    with pytest.raises(DataError, match="is not an image"):
        find_images([write_test_file(tmp_path / "notes.txt", "text")])
