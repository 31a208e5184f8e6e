"""Choosing an input size and a tile size at which a dataset's smallest class is detectable."""

from dataclasses import dataclass
from statistics import mode

import numpy as np

from fsodbench.data.boxes import compute_usable_mask
from fsodbench.types import ImageSet

_TARGET_OBJECT_PX = 24  # The median side of the smallest class, in the model's input.
_MIN_INPUT_PX = 448
MAX_INPUT_PX = 896
_TILE_PX = 672
_MIN_TARGET_FRACTION = 0.7  # Tiling starts below this fraction of the target object size.
_MAX_ZOOM = 2.0
_STEP_PX = 28


@dataclass(frozen=True)
class Scale:
    input_px: int  # The long side of an image, or the side of a tile, after resizing.
    tile_px: int | None  # In source image pixels.
    image_px: int  # The median long side of the images.


def choose_scale(images: ImageSet) -> Scale:
    """Uses only the labelled objects. Tiles bound the input size, in which attention is quadratic."""
    objects = images.objects[compute_usable_mask(images.objects)]
    long_sides = np.array([max(image.width, image.height) for image in images.images])[objects.image]
    sides = np.sqrt((objects.boxes[:, 2:] - objects.boxes[:, :2]).prod(axis=1))
    class_masks = [objects.label == label for label in np.unique(objects.label)]
    image_px = int(np.median(long_sides))
    side_fraction = min(np.median((sides / long_sides)[mask]) for mask in class_masks)
    target_input_px = min(_TARGET_OBJECT_PX / side_fraction, _MAX_ZOOM * image_px)
    if target_input_px * _MIN_TARGET_FRACTION <= MAX_INPUT_PX:
        return Scale(
            _STEP_PX * round(np.clip(target_input_px, _MIN_INPUT_PX, MAX_INPUT_PX) / _STEP_PX),
            None,
            image_px,
        )
    zoom = min(_TARGET_OBJECT_PX / min(np.median(sides[mask]) for mask in class_masks), _MAX_ZOOM)
    return Scale(_TILE_PX, round(_TILE_PX / zoom), image_px)


def compute_size_range(images: ImageSet) -> tuple[int, int]:
    """The 10th and 90th percentiles of the images' long sides, which a few outliers do not move."""
    long_sides = [max(image.width, image.height) for image in images.images]
    low_px, high_px = np.percentile(long_sides, [10, 90], method="nearest")
    return int(low_px), int(high_px)


def find_modal_size(images: ImageSet) -> tuple[int, int]:
    """The most frequent width and height."""
    return mode((image.width, image.height) for image in images.images)
