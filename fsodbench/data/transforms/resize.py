"""Resizing queries to the model's input size."""

from dataclasses import dataclass

import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn import functional as F

from fsodbench.data.imaging.images import load_image
from fsodbench.types import ImageInfo


@dataclass(frozen=True, kw_only=True)
class QuerySize:
    """An image is scaled until either side reaches its limit. The papers' OpenCV does not antialias."""

    short_side_px: PositiveInt = 800
    long_side_px: PositiveInt = 1333
    antialias: bool = False

    def compute_scale(self, height: float, width: float, short_side_px: int | None = None) -> float:
        return min(
            self.long_side_px / max(height, width), (short_side_px or self.short_side_px) / min(height, width)
        )

    def compute_size(self, height: float, width: float, short_side_px: int | None = None) -> tuple[int, int]:
        scale = self.compute_scale(height, width, short_side_px)
        return max(1, int(height * scale + 0.5)), max(1, int(width * scale + 0.5))


def read_pixels(image: ImageInfo) -> Tensor:
    """[3, height, width], RGB bytes."""
    return torch.tensor(load_image(image)).permute(2, 0, 1)


def resize_pixels(pixels: Tensor, size: tuple[int, int], antialias: bool = False) -> Tensor:
    """Bilinear; the result is floating point and not rounded."""
    resized: Tensor = F.interpolate(pixels[None].float(), size, mode="bilinear", antialias=antialias)[0]
    return resized
