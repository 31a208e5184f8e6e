"""Close-ups: small windows around single objects, with random zoom, translation and orientation.

Ten objects per class are too few to train box regression, and each new view of a full image costs a
backbone pass. A close-up is much cheaper, and each object has a fixed set, so their features are cached.
"""

import math
import zlib
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from fsodbench.data.transforms.augment import Probability, View
from fsodbench.types import Bools, Floats, ImageInfo

_MIN_WINDOW_RATIO = 1.4  # A window is at least this many times its object's long side.


@dataclass(frozen=True, kw_only=True)
class Closeups:
    """A fraction `share` of the steps train on `batch` close-ups instead of on full images."""

    share: Probability = 0.75
    batch: PositiveInt = 4
    per_object: PositiveInt = 6
    side_px: PositiveInt = 224
    zoom: Annotated[float, Field(ge=1)] = 1.5  # Maximum zoom factor, in or out.
    jitter: Probability = 0.0  # Maximum change of brightness, contrast and saturation.
    turn: Probability = 0.5  # Probability of a vertical flip, a transposition or both.
    paste: NonNegativeInt = 0  # Maximum number of patches pasted from other shots.


@dataclass(frozen=True)
class Closeup(View):
    origin: tuple[int, int] = (0, 0)  # The window's top-left corner in the source image.
    transposed: bool = False

    @property
    def is_cacheable(self) -> bool:
        return True

    def render_pixels(self) -> Tensor:
        return super().render_pixels().mT if self.transposed else super().render_pixels()

    def transform_boxes(self, boxes: Floats) -> tuple[Floats, Bools]:
        transformed, visible = super().transform_boxes(boxes - self.origin * 2)
        return transformed[:, [1, 0, 3, 2]] if self.transposed else transformed, visible


def make_closeup(image: ImageInfo, box: Floats, index: int, scale: float, settings: Closeups) -> Closeup:
    """An object's deterministic close-up number `index`. `scale` is its image's resize factor as a query."""
    rng = np.random.default_rng([zlib.crc32(box.tobytes()), index])
    extent = np.array([image.width, image.height])
    low = box[:2]
    high = box[2:]
    side = settings.side_px / scale * settings.zoom ** rng.uniform(-1, 1)
    side = max(side, (high - low).max() * _MIN_WINDOW_RATIO * rng.uniform(1, settings.zoom))
    sides = np.minimum(math.ceil(side), extent)
    min_origin = np.maximum(high - sides, 0)
    max_origin = np.minimum(low, extent - sides)
    x, y = (
        np.rint(min_origin + rng.random(2) * (max_origin - min_origin))
        .clip(0, extent - sides)
        .astype(int)
        .tolist()
    )
    width, height = sides.tolist()
    left, top = image.window[:2] if image.window else (0, 0)
    region = replace(
        image, width=width, height=height, window=(left + x, top + y, left + x + width, top + y + height)
    )
    size = max(1, round(height * settings.side_px / side)), max(1, round(width * settings.side_px / side))
    orientation = int(rng.integers(1, 4)) if rng.random() < settings.turn else 0
    # Only a square can be transposed without changing its size.
    transposed = orientation > 1 and width == height
    jitter = tuple((1 + settings.jitter * rng.uniform(-1, 1, 3)).tolist()) if settings.jitter else ()
    flips = bool(index % 2), bool(orientation % 2)
    return Closeup(region, size, True, flips, jitter=jitter, origin=(x, y), transposed=transposed)
