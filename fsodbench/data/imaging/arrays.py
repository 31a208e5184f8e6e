"""Converting Pillow images, NumPy arrays and tensors to 8-bit RGB images."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fsodbench.data.imaging.images import convert_to_rgb
from fsodbench.data.imaging.intensity import scale_to_uint8
from fsodbench.errors import DataError

_CHANNEL_COUNTS = (1, 3, 4)
_ROUNDING_ERROR = 0.01


def convert_pillow_image(image: Image.Image) -> Image.Image:
    """An RGB copy with its EXIF orientation applied, as if it were read from a file."""
    image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):
        image = Image.fromarray(scale_to_uint8(np.asarray(image)[..., None])[..., 0])
    return convert_to_rgb(image)


def convert_array(array: NDArray[Any], *, prefers_channels_first: bool) -> list[Image.Image]:
    """The images of [H, W], [H, W, C], [C, H, W], or a batch of either of the last two.

    `prefers_channels_first` decides the layout where both axes could be the channels.
    """
    batch = array[None, ..., None] if array.ndim == 2 else array[None] if array.ndim == 3 else array
    axes = (1, 3) if prefers_channels_first else (3, 1)
    channel_axes = [axis for axis in axes if batch.ndim == 4 and batch.shape[axis] in _CHANNEL_COUNTS]
    if not channel_axes or 0 in batch.shape[1:]:
        raise DataError(
            "An image array must have the shape [H, W], [H, W, C] or [C, H, W], or be a batch of those with "
            f"channels, where C is 1, 3 or 4; got {list(array.shape)}."
        )
    batch = np.moveaxis(batch, 3 if array.ndim == 2 else channel_axes[0], 3)
    converted = map(_convert_samples, batch)
    return [convert_to_rgb(Image.fromarray(x[..., 0] if x.shape[2] == 1 else x)) for x in converted]


def _convert_samples(samples: NDArray[Any]) -> NDArray[np.uint8]:
    """Floats are fractions of full intensity. 16-bit samples are scaled as in a file."""
    if samples.dtype == np.uint16:
        return scale_to_uint8(samples[..., :3])
    if samples.dtype.kind not in "fiub":
        raise DataError(f"An image array must hold integers or floats, got dtype {samples.dtype}.")
    limit = 255 if samples.dtype.kind in "iu" else 1
    low, high = float(samples.min()), float(samples.max())
    if not -_ROUNDING_ERROR <= low <= high <= limit + _ROUNDING_ERROR:
        raise DataError(
            f"An image array of dtype {samples.dtype} must hold values from 0 to {limit}, got {low:g} to "
            f"{high:g}. Pass uint8 values, or floats from 0 to 1 that are not normalised."
        )
    return (samples if limit == 255 else np.rint(samples.clip(0, 1) * 255.0)).astype(np.uint8)
