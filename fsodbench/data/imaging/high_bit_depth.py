"""Decoding images with more than 8 bits per sample, or with more bands than Pillow reads."""

from typing import IO, TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps

from fsodbench.data.imaging.intensity import scale_to_uint8

if TYPE_CHECKING:
    from tifffile import TiffPage

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB = 0, 1, 2  # Values of TIFF's PhotometricInterpretation.
_ALPHA_SAMPLES = (1, 2)  # Values of TIFF's ExtraSamples.
_GDAL_NODATA_TAG = 42113


def is_pillow_compatible(page: "TiffPage") -> bool:
    """Whether Pillow decodes a TIFF page without loss."""
    if page.photometric not in (_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB):
        return True
    band_limit = 4 if page.photometric == _RGB else 1 + _has_alpha(page)
    return page.dtype in (np.uint8, np.bool_) and page.samplesperpixel <= band_limit


def get_tiff_orientation(page: "TiffPage") -> int:
    orientation = page.tags.valueof(ExifTags.Base.Orientation)
    return int(orientation) if orientation in range(1, 9) else 1


def decode_tiff_page(page: "TiffPage") -> Image.Image:
    """The first three bands (or the first, if there are fewer) and any alpha, in the stored orientation."""
    planes = page.asarray(squeeze=False)[:, 0]  # [separate bands, H, W, interleaved bands]
    samples = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)
    if samples.dtype.kind == "c":  # Radar products store complex amplitudes.
        samples = abs(samples)
    nodata = page.tags.valueof(_GDAL_NODATA_TAG)
    image = _convert_samples(samples, _has_alpha(page), float(nodata.replace(",", ".")) if nodata else None)
    return ImageOps.invert(image) if page.photometric == _MIN_IS_WHITE and image.mode == "L" else image


def decode_high_bit_depth(image: ImageFile.ImageFile, file: IO[bytes]) -> Image.Image | None:
    """An 8-bit version of the unloaded PNG or PPM `image` in `file`. None if it already has 8 bits."""
    if image.mode == "F" or image.mode.startswith("I"):
        return _convert_samples(np.asarray(image)[..., None], False, image.info.get("transparency"))
    if image.format not in ("PNG", "PPM") or not image.tile:
        return None
    codec, _, offset, arguments = image.tile[0]
    if arguments == "LA;16B":
        return _convert_samples(_decode_png_bytes(file, "RGBA").view(">u2"), True)
    if arguments in ("RGB;16B", "RGBA;16B"):
        # Pillow keeps one byte of each sample. The little-endian raw mode selects the other byte.
        high, low = (_decode_png_bytes(file, f"{image.mode};16{order}") for order in "BL")
        return _convert_samples(high.astype(np.uint16) << 8 | low, image.mode == "RGBA")
    if codec == "ppm" and image.mode == "RGB" and isinstance(arguments, tuple) and arguments[-1] > 255:
        file.seek(offset)
        samples = np.frombuffer(file.read(6 * image.width * image.height), ">u2")
        return _convert_samples(samples.reshape(image.height, image.width, 3), False)
    return None


def _decode_png_bytes(file: IO[bytes], raw_mode: str) -> NDArray[np.uint8]:
    with Image.open(file, formats=["PNG"]) as image:
        image.tile = [tile._replace(args=raw_mode) for tile in image.tile]
        return np.asarray(image)


def _has_alpha(page: "TiffPage") -> bool:
    return page.samplesperpixel in (2, 4) and any(
        sample in _ALPHA_SAMPLES for sample in page.extrasamples[-1:]
    )


def _convert_samples(samples: NDArray[Any], has_alpha: bool, nodata: float | None = None) -> Image.Image:
    """`[H, W, bands]` samples as an L, LA, RGB or RGBA image. If `has_alpha`, the last band is alpha."""
    alpha = samples[..., -1] if has_alpha and samples[..., -1].max() > 0 else None
    pixels = samples[..., : 3 if samples.shape[2] >= 3 else 1]
    if pixels.dtype != np.uint8:
        pixels = scale_to_uint8(pixels, nodata, None if alpha is None else alpha > 0)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    if alpha is not None:
        opacity = alpha.astype(np.float32).clip(0) * (255 / float(alpha.max()))
        image.putalpha(Image.fromarray(np.rint(opacity).astype(np.uint8)))
    return image
