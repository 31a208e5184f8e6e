"""Copy-paste augmentation: close-ups with more shots pasted into their unoccupied regions.

A frozen transformer's features of a small object mostly encode its context, and ten shots give few contexts.
Some patches contain only background, so that blending artefacts do not predict objects.
"""

import zlib
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from fsodbench.data.boxes import compute_areas, intersect_boxes
from fsodbench.data.digests import compute_file_digest, get_image_path
from fsodbench.data.sampling.closeups import Closeup, Closeups
from fsodbench.data.sampling.training_sets import TrainingSet
from fsodbench.data.transforms.augment import Window, flip_pixels
from fsodbench.data.transforms.resize import QuerySize, read_pixels, resize_pixels
from fsodbench.types import Floats, ImageInfo, ImageSet

_MARGIN = 0.25  # On each side, as a fraction of the object. Opacity falls to zero across it.
_BACKGROUND_FRACTION = 0.25
_MAX_SIDE_FRACTION = 0.4  # Of the close-up's side.
_MIN_SIDE_PX = 4
_MAX_CROP_PX = 128
_CANDIDATE_COUNT = 12


@dataclass(frozen=True)
class Patch:
    image: ImageInfo
    source: Window  # The object's box in `image`, without its margin.
    destination: Window  # The same box in the close-up.
    flips: tuple[bool, bool]
    label: int | None  # None for background.

    def blend_into(self, canvas: Tensor) -> None:
        x1, y1, x2, y2 = _add_margin(np.array(self.destination)).tolist()
        left, top = self.destination[0] - x1, self.destination[1] - y1
        source_pixels = _load_patch_pixels(
            self.image, compute_file_digest(get_image_path(self.image)), self.source
        )
        patch = flip_pixels(resize_pixels(source_pixels, (y2 - y1, x2 - x1), antialias=True), self.flips)
        opacity = _compute_opacity_ramp(y2 - y1, top)[:, None] * _compute_opacity_ramp(x2 - x1, left)
        difference = patch - canvas[:, y1:y2, x1:x2]
        # Match the mean brightness in the margin to the canvas, which preserves the object's contrast.
        difference -= (difference.mean(dim=0) * (1 - opacity)).sum() / (1 - opacity).sum()
        canvas[:, y1:y2, x1:x2] += opacity * difference


@dataclass(frozen=True)
class Collage(Closeup):
    patches: tuple[Patch, ...] = ()

    def render_pixels(self) -> Tensor:
        canvas = super().render_pixels().float()
        for patch in self.patches:
            patch.blend_into(canvas)
        return canvas.round().clamp(0, 255).to(torch.uint8)


def _to_window(box: Floats) -> Window:
    x1, y1, x2, y2 = map(int, box)
    return x1, y1, x2, y2


def _add_margin(boxes: np.ndarray) -> np.ndarray:
    margins = np.ceil((boxes[..., 2:] - boxes[..., :2]) * _MARGIN).astype(int)
    return np.asarray(boxes + np.concatenate([-margins, margins], axis=-1))


def _compute_opacity_ramp(length: int, margin: int) -> Tensor:
    steps = torch.arange(length) + 0.5
    return (steps.minimum(length - steps) / margin).clamp(max=1)


@lru_cache(maxsize=2048)  # Avoids decoding a large scene for each patch.
def _load_patch_pixels(image: ImageInfo, digest: str, source: Window) -> Tensor:
    """The pixels of `source` and its margin, edge-padded. `digest` only invalidates the cache."""
    x1, y1, x2, y2 = _add_margin(np.array(source)).tolist()
    rows = torch.arange(y1, y2).clamp(0, image.height - 1)
    columns = torch.arange(x1, x2).clamp(0, image.width - 1)
    size = min(len(rows), _MAX_CROP_PX), min(len(columns), _MAX_CROP_PX)
    return (
        resize_pixels(read_pixels(image)[:, rows[:, None], columns], size, antialias=True)
        .round()
        .to(torch.uint8)
    )


def _sample_free_window(
    rng: Generator, sides: Floats, extent: Floats, occupied_boxes: Floats
) -> Window | None:
    """A window of size `sides` that, with its margin, is inside `extent` and avoids `occupied_boxes`."""
    margin = np.ceil(sides * _MARGIN)
    offset_range = extent - sides - 2 * margin
    corners = margin + np.floor(rng.random((_CANDIDATE_COUNT, 2)) * offset_range)
    candidates = np.hstack([corners, corners + sides])
    free = candidates[
        ~compute_areas(intersect_boxes(_add_margin(candidates)[:, None], occupied_boxes)).any(axis=1)
    ]
    return _to_window(free[0]) if len(free) and offset_range.min() >= 0 else None


def _get_source_window(images: ImageSet, row: int, is_background: bool) -> Window | None:
    """A shot's box or, with `is_background`, a deterministic background window of the same size."""
    index = int(images.objects.image[row])
    box = np.rint(images.objects.boxes[row])
    image = images.images[index]
    sides = np.maximum(box[2:] - box[:2], 1)
    if not is_background:
        return _to_window(np.concatenate([box[:2], box[:2] + sides]))
    rng = np.random.default_rng(zlib.crc32(box.tobytes()))
    extent = np.array([image.width, image.height])
    return _sample_free_window(rng, sides, extent, images.objects.boxes[images.get_object_rows(index)])


def make_collage(
    view: Closeup, data: TrainingSet, size: QuerySize, occupied_boxes: Floats, settings: Closeups
) -> Collage:
    """`view` with up to `settings.paste` patches, none of which overlaps `occupied_boxes`.

    The patches depend only on the view and the training set, so collages are cacheable like close-ups.
    """
    rng = np.random.default_rng([*view.origin, *view.size, *view.flips, view.image.width, view.image.height])
    images = data.images
    extent = np.array(view.size[::-1])
    patches = []
    for _ in range(settings.paste):
        label = int(rng.integers(len(data.supports)))
        is_background = rng.random() < _BACKGROUND_FRACTION
        row = int(rng.choice(data.supports[label]))
        image = images.images[images.objects.image[row]]
        source = _get_source_window(images, row, is_background)
        if source is None:
            continue
        scale = size.compute_scale(image.height, image.width) * settings.zoom ** rng.uniform(-1, 1)
        sides = np.subtract(source[2:], source[:2]) * scale
        if (side_fraction := (sides / extent).max()) > _MAX_SIDE_FRACTION:
            sides *= _MAX_SIDE_FRACTION / side_fraction * rng.uniform(0.3, 1)
        if destination := _sample_free_window(rng, np.rint(sides).clip(_MIN_SIDE_PX), extent, occupied_boxes):
            occupied_boxes = np.vstack([occupied_boxes, destination])
            flips = rng.random() < 0.5, rng.random() < settings.turn / 2
            patches.append(Patch(image, source, destination, flips, None if is_background else label))
    return Collage(**vars(view), patches=tuple(patches))
