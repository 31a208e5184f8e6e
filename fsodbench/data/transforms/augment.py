"""Query augmentation. A `View` fixes every random choice, so equal views have equal pixels."""

import math
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor
from torchvision.transforms.v2 import functional as colour

from fsodbench.data.transforms.resize import QuerySize, read_pixels, resize_pixels
from fsodbench.types import Bools, Floats, ImageInfo

Probability = Annotated[float, Field(ge=0, le=1)]
Window = tuple[int, int, int, int]


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """Flips and sizes give cacheable views; the other augmentations are computed at every step."""

    flip: Probability = 0.5
    vertical_flip: Probability = 0.0
    flip_supports: bool = False
    short_sides_px: tuple[PositiveInt, ...] = ()  # Sampled per query; empty means the test size.
    jitter: Probability = 0.0  # Maximum brightness, contrast and saturation change; a quarter for hue.
    erase: Probability = 0.0
    crop: Probability = 0.0


@dataclass(frozen=True)
class View:
    image: ImageInfo
    size: tuple[int, int]  # Height and width after resizing.
    antialias: bool
    flips: tuple[bool, bool] = (False, False)  # Horizontal, vertical.
    window: Window | None = None  # The crop window, in the image's pixels.
    jitter: tuple[float, ...] = ()
    erased: Window | None = None  # In the view's pixels.

    @classmethod
    def from_image(cls, image: ImageInfo, size: QuerySize) -> "View":
        return cls(image, size.compute_size(image.height, image.width), size.antialias)

    @property
    def is_cacheable(self) -> bool:
        """Whether the same view is likely to be sampled again."""
        return not (self.window or self.jitter or self.erased)

    def render_pixels(self) -> Tensor:
        pixels = read_pixels(self.image)
        if self.window:
            x1, y1, x2, y2 = self.window
            pixels = pixels[:, y1:y2, x1:x2]
        pixels = flip_pixels(
            resize_pixels(pixels, self.size, self.antialias).round().to(torch.uint8), self.flips
        )
        adjustments = (
            colour.adjust_brightness,
            colour.adjust_contrast,
            colour.adjust_saturation,
            colour.adjust_hue,
        )
        for adjust, amount in zip(adjustments, self.jitter, strict=False):
            pixels = adjust(pixels, amount)
        if self.erased:
            x1, y1, x2, y2 = self.erased
            pixels[:, y1:y2, x1:x2] = pixels.float().mean(dim=(1, 2), keepdim=True).to(torch.uint8)
        return pixels

    def transform_boxes(self, boxes: Floats) -> tuple[Floats, Bools]:
        """Boxes in the view's pixels, and which of them keep at least half of their area."""
        x1, y1, x2, y2 = self.window or (0, 0, self.image.width, self.image.height)
        extent = np.array([self.size[1], self.size[0]] * 2, np.float64)
        scaled = (boxes - [x1, y1] * 2) * extent / ([x2 - x1, y2 - y1] * 2)
        clipped = scaled.clip(0, extent)
        full_areas, visible_areas = (
            (corners[:, 2:] - corners[:, :2]).prod(axis=1) for corners in (scaled, clipped)
        )
        return flip_boxes(clipped, self.size, self.flips), (visible_areas >= full_areas / 2) & (
            visible_areas > 0
        )


def flip_pixels(pixels: Tensor, flips: tuple[bool, bool]) -> Tensor:
    return pixels.flip([axis for axis, flip in zip((2, 1), flips, strict=True) if flip])


def flip_boxes(boxes: Floats, size: tuple[int, int], flips: tuple[bool, bool]) -> Floats:
    mirrored = np.array([size[1], size[0]] * 2) - boxes[..., [2, 3, 0, 1]]
    return np.where(flips * 2, mirrored, boxes)


def sample_flips(settings: Augmentation, rng: np.random.Generator) -> tuple[bool, bool]:
    return rng.random() < settings.flip, rng.random() < settings.vertical_flip


def sample_view(
    image: ImageInfo, boxes: Floats, size: QuerySize, settings: Augmentation, rng: np.random.Generator
) -> View:
    """A random view of an image whose labelled objects are `boxes`."""
    flips = sample_flips(settings, rng)
    short_side_px = int(rng.choice(settings.short_sides_px)) if settings.short_sides_px else None
    window = _sample_crop_window(image, boxes, rng) if len(boxes) and rng.random() < settings.crop else None
    x1, y1, x2, y2 = window or (0, 0, image.width, image.height)
    view = View(image, size.compute_size(y2 - y1, x2 - x1, short_side_px), size.antialias, flips, window)
    if settings.jitter:
        amounts = rng.uniform(-settings.jitter, settings.jitter, 4) * [1, 1, 1, 0.25] + [1, 1, 1, 0]
        view = replace(view, jitter=tuple(amounts.tolist()))
    return (
        replace(view, erased=_sample_erase_window(view.size, rng)) if rng.random() < settings.erase else view
    )


def _sample_crop_window(image: ImageInfo, boxes: Floats, rng: np.random.Generator) -> Window:
    """A window that contains one or two of `boxes`, and is as square as the image allows."""
    kept = boxes[rng.integers(len(boxes), size=rng.integers(1, 3))]
    extent = np.array([image.width, image.height])
    fractions = rng.normal(0.5, 0.25, (2, 2)).clip(0, 1)
    low, high = kept[:, :2].min(axis=0), kept[:, 2:].max(axis=0)
    low, high = np.floor(low * (1 - fractions[0])), np.ceil(high + (extent - high) * fractions[1])
    sides = np.minimum((high - low).max(), extent)
    low = np.floor((low + high - sides) / 2).clip(0, extent - sides)
    return int(low[0]), int(low[1]), int(low[0] + sides[0]), int(low[1] + sides[1])


def _sample_erase_window(size: tuple[int, int], rng: np.random.Generator) -> Window:
    """2 to 20% of the area, at an aspect ratio from 0.3 to 3.3."""
    area = rng.uniform(0.02, 0.2) * size[0] * size[1]
    ratio = math.exp(rng.uniform(-1.2, 1.2))
    height, width = min(size[0], int((area * ratio) ** 0.5)), min(size[1], int((area / ratio) ** 0.5))
    y = int(rng.integers(size[0] - height + 1))
    x = int(rng.integers(size[1] - width + 1))
    return x, y, x + width, y + height
