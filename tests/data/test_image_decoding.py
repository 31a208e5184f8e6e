"""High bit depths, nodata, outliers, transparency and orientation: no image may decode to a blank."""

import struct
import zlib
from dataclasses import replace

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from fsodbench.data.imaging.images import find_images, load_image, read_header, read_image_info
from fsodbench.errors import DataError

RGB = np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)
GREY = RGB[..., 0]
DATA = np.s_[:, 40:]  # The columns that contain data where the others are nodata.
SHAPE = np.s_[10:20, 10:30]


def decode_file(path):
    return load_image(read_image_info(path))


def decode_tiff(directory, samples, **options):
    photometric = "rgb" if samples.ndim == 3 else "minisblack"
    tifffile.imwrite(directory / "a.tif", samples, **{"photometric": photometric} | options)
    return decode_file(directory / "a.tif")


def decode_png(directory, samples):
    (directory / "a.png").write_bytes(imagecodecs.png_encode(np.ascontiguousarray(samples)))
    return decode_file(directory / "a.png")


@pytest.mark.parametrize(
    ("dtype", "nodata", "is_declared"),
    [
        *(("f4", value, False) for value in (-9999, np.nan, np.inf, -np.inf, -3.4e38, 9.97e36)),
        *((dtype, -9999, False) for dtype in ("i2", "i4", "f8", ">f4")),
        ("i2", -32768, False),
        ("i4", -(2**31), False),
        ("f8", -1.7e308, False),
        ("f4", -1234.56, True),
        ("u2", 40000, True),
        ("u2", 0, True),
    ],
)
def test_nodata_is_black_and_does_not_affect_the_range(tmp_path, dtype, nodata, is_declared):
    samples = np.full(GREY.shape, nodata, dtype)
    samples[DATA] = GREY[DATA] * 3.0 + 1000
    samples[0, -2:] = 1000, 1765
    tags = [(42113, "s", 0, str(nodata))] if is_declared else []
    pixels = decode_tiff(tmp_path, samples, extratags=tags, compression="lzw")[..., 0]
    np.testing.assert_array_equal(pixels[DATA][1:], GREY[DATA][1:])
    assert not pixels[:, :40].any()


@pytest.mark.parametrize("border_value", [0, 65535])
def test_undeclared_border_stays_distinct_from_the_data(tmp_path, border_value):
    samples = np.full(GREY.shape, border_value, np.uint16)
    samples[DATA] = GREY[DATA] + np.uint16(20000)
    pixels = decode_png(tmp_path, samples)[..., 0].astype(int)
    assert np.ptp(pixels[DATA]) > 160
    assert abs(pixels[DATA] - pixels[0, 0]).min() > 80


@pytest.mark.parametrize("outlier", [0, 60000, 65535])
@pytest.mark.parametrize("outlier_count", [1, 9])
def test_hot_and_dead_pixels_do_not_affect_the_range(tmp_path, outlier, outlier_count):
    samples = GREY * np.uint16(4) + 7000
    samples[0, :outlier_count] = outlier
    np.testing.assert_array_equal(decode_png(tmp_path, samples)[1:, :, 0], GREY[1:])


@pytest.mark.parametrize("background", [0, 1000])
def test_small_object_on_constant_background_is_visible_despite_hot_pixel(tmp_path, background):
    samples = np.full((200, 200), background, np.uint16)
    samples[50:55, 50:55] = 1200
    samples[0, 0] = 60000
    pixels = decode_png(tmp_path, samples)
    assert (pixels[52, 52, 0], pixels[100, 100, 0]) == (255, 0)


@pytest.mark.parametrize("factor", [1, 16, 257])
def test_16_bit_colour_keeps_the_low_byte(tmp_path, factor):
    samples = RGB * np.uint16(factor)
    opaque = np.full(GREY.shape, 65535, np.uint16)
    np.testing.assert_array_equal(decode_png(tmp_path, samples), RGB)
    np.testing.assert_array_equal(decode_png(tmp_path, np.dstack([samples, opaque])), RGB)
    np.testing.assert_array_equal(decode_png(tmp_path, np.dstack([samples[..., 0], opaque]))[..., 0], GREY)
    np.testing.assert_array_equal(decode_tiff(tmp_path, samples, compression="lzw"), RGB)
    (tmp_path / "a.ppm").write_bytes(b"P6 60 40 65535\n" + samples.astype(">u2").tobytes())
    np.testing.assert_array_equal(decode_file(tmp_path / "a.ppm"), RGB)


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
@pytest.mark.parametrize("band_count", [3, 4, 8])
@pytest.mark.parametrize("layout", ["contig", "separate"])
def test_multiband_tiff_gives_its_first_three_bands(tmp_path, dtype, band_count, layout):
    samples = np.dstack([RGB, *[GREY[::-1]] * (band_count - 3)]).astype(dtype)
    samples = np.moveaxis(samples, -1, 0) if layout == "separate" else samples
    pixels = decode_tiff(tmp_path, samples, photometric="minisblack", planarconfig=layout)
    np.testing.assert_array_equal(pixels, RGB)


def test_truncated_high_bit_depth_files_raise_data_error(tmp_path):
    decode_tiff(tmp_path, RGB.astype("f4"), compression="zlib")
    decode_png(tmp_path, RGB * np.uint16(16))
    for path in (tmp_path / "a.tif", tmp_path / "a.png"):
        content = path.read_bytes()
        for size in (6, 60, len(content) // 2):
            path.write_bytes(content[:size])
            with pytest.raises(DataError, match=path.name):
                read_header(path, verify=True)


@pytest.mark.parametrize("level", [0, 255])
@pytest.mark.parametrize("encoding", ["RGBA.png", "LA.png", "P.png", "P.gif", "RGBA.webp", "RGBA.tif", "16"])
def test_shape_on_transparent_background_is_visible(tmp_path, encoding, level):
    samples = np.full((*GREY.shape, 4), level, np.uint8)
    samples[..., 3] = 0
    samples[SHAPE][..., 3] = 255
    if encoding == "16":
        pixels = decode_png(tmp_path, samples * np.uint16(257))
    elif encoding.startswith("P."):
        image = Image.fromarray(samples[..., 3] // 255)
        image.putpalette([level] * 6)
        image.save(tmp_path / encoding, transparency=0, optimize=False)
        pixels = decode_file(tmp_path / encoding)
    else:
        Image.fromarray(samples).convert(encoding.partition(".")[0]).save(tmp_path / encoding)
        pixels = decode_file(tmp_path / encoding)
    assert abs(int(pixels[15, 15, 0]) - int(pixels[0, 0, 0])) > 120


def test_black_and_white_shapes_are_both_visible(tmp_path):
    samples = np.zeros((*GREY.shape, 4), np.uint8)
    samples[:10, :, 3] = 255
    samples[30:] = 255
    assert decode_png(tmp_path, samples)[[5, 20, 35], 0, 0].tolist() == [0, 128, 255]


@pytest.mark.parametrize("band", [GREY * 0, GREY * 0 + 255, GREY[::-1]], ids=["unused", "opaque", "infrared"])
def test_fourth_band_that_is_not_transparency_is_discarded(tmp_path, band):
    samples = np.dstack([RGB, band])
    np.testing.assert_array_equal(decode_png(tmp_path, samples), RGB)
    np.testing.assert_array_equal(decode_tiff(tmp_path, samples), RGB)
    np.testing.assert_array_equal(decode_tiff(tmp_path, samples * np.uint16(16)), RGB)


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "tif", "webp", "gif", "ppm", "avif"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_8_bit_images_decode_as_in_pillow(tmp_path, suffix, mode):
    Image.fromarray(RGB).convert(mode).save(tmp_path / f"a.{suffix}")
    (info,) = find_images(tmp_path)
    with Image.open(info.path) as expected:
        np.testing.assert_array_equal(load_image(info), expected.convert("RGB"))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_header_pixels_and_windows_agree_for_every_orientation(tmp_path, orientation):
    stored = Image.fromarray(GREY)
    exif = stored.getexif()
    exif[0x0112] = orientation
    expected = np.array(ImageOps.exif_transpose(stored))
    for name in ("a.png", "a.jpg", "a.webp", "a.avif"):
        stored.save(tmp_path / name, exif=exif.tobytes(), quality=100)
    for dtype in ("u1", "u2", "f4"):
        for compression in (None, "lzw"):
            for samples, photometric in ((GREY, "minisblack"), (RGB, "rgb")):
                path = tmp_path / f"{dtype}_{compression}_{samples.ndim}.tif"
                tags = [(0x0112, "H", 1, orientation)]
                options = {"extratags": tags, "compression": compression, "photometric": photometric}
                tifffile.imwrite(path, samples.astype(dtype), **options)
    chunk = b"eXIf" + exif.tobytes()[6:]
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    content = imagecodecs.png_encode(RGB * np.uint16(16))
    (tmp_path / "16_bit.png").write_bytes(content[:33] + chunk + content[33:])

    images = find_images(tmp_path)
    assert len(images) == 17
    for info in images:
        assert read_header(info.path, verify=True) == (*expected.shape[::-1], orientation), info.name
        pixels = load_image(info)
        np.testing.assert_allclose(pixels[..., 0].astype(int), expected, atol=8, err_msg=info.name)
        np.testing.assert_array_equal(load_image(replace(info, window=(5, 10, 8, 12))), pixels[10:12, 5:8])
