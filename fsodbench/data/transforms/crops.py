"""Cropping a support from its image.

| Mode | The square shows |
|---|---|
| `whole` | The full image, stretched (MMFewShot) |
| `fpd_voc`, `fpd_coco` | The object with a little context, black beyond the image (FPD) |
| `same_size` | The object and its image context, every object at one size (AAF) |
| `keep_size` | The object at its size in the query, on a uniform canvas; shrunk only if it does not fit |
| `context`, `reflect` | As `keep_size`, with the image context or reflection padding as the canvas |
| `mixed` | `keep_size` for objects up to 32 pixels, else `same_size` |
| `adaptive` | Image context, zoomed so that the object spans from 32 pixels to the full square |
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from fsodbench.data.transforms.augment import flip_boxes, flip_pixels
from fsodbench.data.transforms.resize import read_pixels, resize_pixels
from fsodbench.types import Floats, ImageInfo, Ints

Box = tuple[float, float, float, float]
Mode = Literal[
    "whole", "fpd_voc", "fpd_coco", "same_size", "keep_size", "context", "reflect", "mixed", "adaptive"
]
_MEAN_RGB = (124, 116, 104)
_SMALL_PX = 32


@dataclass(frozen=True, kw_only=True)
class Cropping:
    mode: Mode = "same_size"
    side_px: PositiveInt = 128
    # On each side, as a fraction of the object. `whole`, `fpd_voc` and `fpd_coco` ignore it.
    margin: NonNegativeFloat = 0.2


@dataclass(frozen=True)
class Crop:
    """One support crop, with every random choice fixed."""

    image: ImageInfo
    source: Box
    settings: Cropping
    query_scale: float = 1.0  # The image's resize factor as a query.
    flips: tuple[bool, bool] = (False, False)
    is_cacheable = True

    @property
    def size(self) -> tuple[int, int]:
        return self.settings.side_px, self.settings.side_px

    @property
    def side_in_query_px(self) -> float:
        x1, y1, x2, y2 = self.source
        return math.sqrt((x2 - x1) * (y2 - y1)) * self.query_scale

    def compute_box(self) -> Floats:
        """The object's box in the crop's pixels."""
        side_px = self.settings.side_px
        source = np.array(self.source)
        if self.settings.mode == "whole":
            # In float32, as in the released code: the mask truncates this box, so its last bit can matter.
            factors = side_px / np.array([self.image.width, self.image.height] * 2)
            box = np.multiply(source, factors, dtype=np.float32).clip(0, side_px).astype(np.float64)
        elif self.settings.mode.startswith("fpd"):
            side, _, _, canvas_box = self._compute_fpd_layout()
            box = np.trunc(canvas_box * (side_px / side))
        else:
            origin, side = self._compute_square()
            box = ((source - np.tile(origin, 2)) * side_px / side).clip(0, side_px)
        return flip_boxes(box, self.size, self.flips)

    def compute_visible_box(self) -> Floats:
        """The part of the crop, in its pixels, that is not filled with a constant colour."""
        if self.settings.mode in ("whole", "reflect"):
            return np.array([0.0, 0.0, *self.size])
        if self.settings.mode.startswith("fpd"):
            side, (x1, y1, x2, y2), (x, y), _ = self._compute_fpd_layout()
            box = np.array([x, y, x + x2 - x1, y + y2 - y1])
        else:
            origin, side = self._compute_square()
            box = self._compute_source_window() - np.tile(origin, 2)
        return flip_boxes(box * (self.settings.side_px / side), self.size, self.flips)

    def render_pixels(self) -> Tensor:
        pixels = read_pixels(self.image)
        if self.settings.mode == "whole":
            crop = resize_pixels(pixels, self.size)
        elif self.settings.mode.startswith("fpd"):
            side, (x1, y1, x2, y2), (x, y), _ = self._compute_fpd_layout()
            canvas = pixels.new_zeros(3, side, side)
            canvas[:, y : y + y2 - y1, x : x + x2 - x1] = pixels[:, y1:y2, x1:x2]
            crop = resize_pixels(canvas, self.size).to(torch.uint8)  # Truncated, as the released code does.
        else:
            crop = (
                resize_pixels(self._render_canvas(pixels), self.size, antialias=True).round().to(torch.uint8)
            )
        return flip_pixels(crop, self.flips)

    def _compute_fpd_layout(self) -> tuple[int, list[int], list[int], Floats]:
        """The canvas side, the source window, its paste origin, and the box on the canvas.

        This follows FPD's released code, whose box can be offset from the object by a pixel.
        """
        box = [int(x) for x in self.source]
        limits = (self.image.width, self.image.height)
        width, height = box[2] - box[0], box[3] - box[1]
        context = 16
        if self.settings.mode == "fpd_coco":
            context = int(0.07 * (width + height) + 0.04 * (max(0, 224 - width) + max(0, 224 - height)))
        long_axis, short_axis = (0, 1) if width >= height else (1, 0)
        window = [0] * 4
        paste_origin = [0, 0]
        canvas_box = np.zeros(4)
        window[long_axis], window[long_axis + 2] = (
            max(box[long_axis] - context, 0),
            min(box[long_axis + 2] + context, limits[long_axis]),
        )
        side = window[long_axis + 2] - window[long_axis]
        canvas_box[long_axis::2] = box[long_axis] - window[long_axis], box[long_axis + 2] - window[long_axis]
        centre = (box[short_axis] + box[short_axis + 2]) // 2
        span = box[short_axis + 2] - box[short_axis]
        start = int(centre - side / 2)
        window[short_axis], window[short_axis + 2] = (
            max(start, 0),
            min(int(centre + side / 2), limits[short_axis]),
        )
        paste_origin[short_axis] = (side - (window[short_axis + 2] - window[short_axis])) // 2
        first = math.ceil((side - span) / 2) + min(start, 0) + paste_origin[short_axis]
        canvas_box[short_axis::2] = first, first + span
        return side, window, paste_origin, canvas_box

    def _resolve_mode(self) -> Mode:
        if self.settings.mode != "mixed":
            return self.settings.mode
        x1, y1, x2, y2 = self.source
        return (
            "keep_size" if math.sqrt((x2 - x1) * (y2 - y1)) * self.query_scale <= _SMALL_PX else "same_size"
        )

    def _compute_square(self) -> tuple[Floats, int]:
        """The corner and side, in the image's pixels, of the square that the crop shows."""
        low, high = np.reshape(self.source, (2, 2))
        long_side = float((high - low).max())
        side_px = self.settings.side_px
        side = long_side * (1 + 2 * self.settings.margin)
        if self._resolve_mode() == "adaptive":
            side = long_side * side_px / min(max(long_side * self.query_scale, _SMALL_PX), side_px)
        elif self._resolve_mode() != "same_size":
            side = max(side, side_px / self.query_scale)
        return np.rint((low + high - math.ceil(side)) / 2), math.ceil(side)

    def _compute_source_window(self) -> Ints:
        """The box, in the image's pixels, that is copied to the canvas."""
        origin, side = self._compute_square()
        low, high = origin, origin + side
        if self._resolve_mode() in ("keep_size", "reflect"):
            start, end = np.reshape(self.source, (2, 2))
            margins = (end - start) * self.settings.margin
            low, high = np.maximum(low, np.floor(start - margins)), np.minimum(high, np.ceil(end + margins))
        limits = [self.image.width, self.image.height]
        return np.concatenate([corner.clip(0, limits) for corner in (low, high)]).astype(np.int64)

    def _render_canvas(self, pixels: Tensor) -> Tensor:
        origin, side = self._compute_square()
        x1, y1, x2, y2 = self._compute_source_window()
        left, top = x1 - int(origin[0]), y1 - int(origin[1])
        region = pixels[:, y1:y2, x1:x2]
        if self._resolve_mode() == "reflect":
            pads = ((0, 0), (top, side - top - (y2 - y1)), (left, side - left - (x2 - x1)))
            return torch.from_numpy(np.pad(region.numpy(), pads, mode="symmetric"))
        canvas = pixels.new_tensor(_MEAN_RGB).view(3, 1, 1).repeat(1, side, side)
        canvas[:, top : top + y2 - y1, left : left + x2 - x1] = region
        return canvas
