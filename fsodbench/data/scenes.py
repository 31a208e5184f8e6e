"""Synthetic scenes in which an object's class is independent of its size.

Shape and markings determine the class. Colour is a weak cue (each hue occurs in eight classes); rotation,
aspect ratio and shading are nuisance variables. Distractors are unlabelled blobs and occluding strokes.
"""

import colorsys
import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw

from fsodbench.errors import DataError
from fsodbench.types import Bools, Floats, Ints

REVISION = 2  # Increment when any pixel or box changes: stored results depend on it.

# Each class is (body, markings) over x and y in [-1, 1], their radius r and their angle a.
_SHAPES: dict[str, Callable[[Floats, Floats, Floats, Floats], tuple[Bools, Bools]]] = {
    "cross": lambda x, y, r, a: (np.minimum(abs(x), abs(y)) < 0.3, np.minimum(abs(x), abs(y)) < 0.08),
    "target": lambda x, y, r, a: (r < 1, (r > 0.36) & (r < 0.68)),
    "flag": lambda x, y, r, a: (abs(y) < 0.8, np.cos(3.5 * np.pi * x) < 0),
    "crescent": lambda x, y, r, a: ((r < 1) & (np.hypot(x - 0.55, y) > 0.78), np.hypot(x - 0.55, y) < 0.9),
    "die": lambda x, y, r, a: (x**6 + y**6 < 1, np.hypot(abs(x) - 0.44, abs(y) - 0.44) < 0.26),
    "flower": lambda x, y, r, a: (r < 0.5 + 0.5 * abs(np.cos(3 * a)), r < 0.36),
    "ladder": lambda x, y, r, a: (
        (abs(x) < 0.7) & ((abs(x) > 0.42) | (np.cos(3.2 * np.pi * y) > 0.1) & (abs(y) < 0.8)),
        abs(x) < 0.42,
    ),
    "star": lambda x, y, r, a: (r * np.cos(np.arccos(np.sin(5 * a)) / 5 - 1.2) < 0.36, r < 0),
    "bowtie": lambda x, y, r, a: (abs(y) < 0.1 + 0.7 * abs(x), abs(x) > 0.72),
    "wheel": lambda x, y, r, a: (r < 1, (np.sin(4 * a) > 0) & (r < 0.88)),
    "checker": lambda x, y, r, a: (r < 2, np.sin(2 * np.pi * x) * np.sin(2 * np.pi * y) > 0),
    "triangle": lambda x, y, r, a: (abs(x) < (y + 1) / 2, (abs(x) < (y + 0.25) / 2) & (y < 0.66)),
}
CLASSES = tuple(_SHAPES)
NOVEL = CLASSES[1::3]  # Evenly spread around the hue circle.

# Ranges of sqrt(width * height), a pixel inside COCO's bins so that rounding never changes an object's bin.
_SIZES_PX = np.array([(17, 31), (33, 95), (97, 128)])
_MIN_SCENE_PX = 224
_SPLITS = ("train", "test")
_MAX_ROTATION_DEGREES = 45
_HUE_SPREAD = 1 / 3
_MAX_OVERLAP = 0.2  # Intersection, as a fraction of the smaller box's area.
_TEMPLATE_PX = 128


def write_scenes(
    directory: Path, *, train_images: int, test_images: int, size_px: int = 256, seed: int = 0
) -> None:
    """Write a COCO dataset of square scenes. Each depends only on `size_px`, `seed`, split and index."""
    if size_px < _MIN_SCENE_PX:
        raise DataError(f"`size_px` must be at least {_MIN_SCENE_PX} to fit large objects, got {size_px}.")
    for name, value in {"train_images": train_images, "test_images": test_images, "seed": seed}.items():
        if value < 0:
            raise DataError(f"`{name}` cannot be negative, got {value}.")
    (directory / "annotations").mkdir(parents=True, exist_ok=True)
    for split, count in zip(_SPLITS, (train_images, test_images), strict=True):
        (directory / split).mkdir(exist_ok=True)
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for index in range(count):
            image, labels, boxes = _render_scene(
                np.random.default_rng([seed, _SPLITS.index(split), index]), size_px
            )
            name = f"{split}_{index:06d}.jpg"
            image.save(directory / split / name, quality=92, subsampling=0)
            images.append({"id": index + 1, "file_name": name, "width": size_px, "height": size_px})
            for label, (x1, y1, x2, y2) in zip(labels.tolist(), boxes.tolist(), strict=True):
                annotations.append(
                    {
                        "id": len(annotations) + 1,
                        "image_id": index + 1,
                        "category_id": label + 1,
                        "bbox": [x1, y1, x2 - x1, y2 - y1],
                        "area": (x2 - x1) * (y2 - y1),
                        "iscrowd": 0,
                    }
                )
        document = {
            "info": {"description": f"fsodbench scenes, revision {REVISION}, seed {seed}"},
            "images": images,
            "annotations": annotations,
            "categories": [{"id": label + 1, "name": name} for label, name in enumerate(CLASSES)],
        }
        (directory / "annotations" / f"instances_{split}.json").write_text(
            json.dumps(document), encoding="utf-8"
        )


def _render_scene(rng: Generator, size_px: int) -> tuple[Image.Image, Ints, Ints]:
    """An image, its labels and its boxes."""
    area_ratio = (size_px / 256) ** 2
    image = _render_background(rng, size_px)
    _add_blobs(rng, image, round(7 * area_ratio))

    # Bins are assigned round-robin and no object is dropped, so crowding cannot skew the size distribution.
    count = max(3, int(rng.uniform(3, 7) * area_ratio))
    bins = (rng.integers(3) + np.arange(count)) % 3
    sizes_px = np.sort(np.exp(rng.uniform(*np.log(_SIZES_PX[bins]).T)))[::-1]
    labels = rng.integers(len(CLASSES), size=count)
    boxes = np.zeros((count, 4), np.int64)
    for index, (label, object_px) in enumerate(zip(labels, sizes_px, strict=True)):
        sprite = _render_sprite(rng, label, object_px)
        boxes[index] = _sample_box(rng, sprite.size, boxes[:index], size_px)
        image.paste(sprite, tuple(boxes[index, :2].tolist()), sprite)

    _add_strokes(rng, image, round(9 * area_ratio))
    illumination = 1 + 0.25 * _sample_noise(rng, 4, size_px)[..., None]
    pixel_noise = rng.integers(-8, 9, (size_px, size_px, 1), np.int8)
    pixels = np.asarray(image) * illumination + pixel_noise
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), labels, boxes


def _sample_noise(rng: Generator, cell_count: int, size_px: int) -> Floats:
    """Value noise in [-1, 1], interpolated from a grid with `cell_count` cells per side."""
    coarse = Image.fromarray(rng.uniform(-1, 1, (cell_count, cell_count)).astype(np.float32))
    return np.asarray(coarse.resize((size_px, size_px), Image.Resampling.BILINEAR))


def _convert_hsv_to_rgb(hue: float, saturation: float, value: float) -> tuple[int, ...]:
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(hue % 1, saturation, value))


def _render_background(rng: Generator, size_px: int) -> Image.Image:
    """Low-saturation colour patches with additive value noise."""
    cell_count = size_px // 48
    base_colour = np.array(_convert_hsv_to_rgb(rng.random(), rng.uniform(0.1, 0.4), rng.uniform(0.3, 0.55)))
    patches = Image.fromarray(
        (base_colour + rng.uniform(-28, 28, (cell_count, cell_count, 3))).astype(np.uint8)
    )
    texture = 22 * _sample_noise(rng, size_px // int(rng.integers(3, 12)), size_px)
    pixels = np.asarray(patches.resize((size_px, size_px), Image.Resampling.BICUBIC)) + texture[..., None]
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def _sample_colours(rng: Generator, hue: float) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The colours of a body and of its markings."""
    body_colour = _convert_hsv_to_rgb(hue, rng.uniform(0.3, 0.9), rng.uniform(0.65, 1))
    return body_colour, _convert_hsv_to_rgb(rng.random(), rng.uniform(0, 0.6), rng.uniform(0.03, 0.3))


def _add_blobs(rng: Generator, image: Image.Image, count: int) -> None:
    """Draw `count` unlabelled blobs in the objects' colour range, half of them with a polyline."""
    draw = ImageDraw.Draw(image)
    angles = np.linspace(0, 2 * np.pi, 36, endpoint=False)
    harmonics = np.arange(1, 5)[:, None]
    for _ in range(count):
        centre = rng.uniform(0, image.width, 2)
        radius = np.exp(rng.uniform(np.log(7), np.log(48)))
        perturbation = (
            rng.uniform(0, 0.25, (4, 1)) * np.cos(harmonics * angles + rng.uniform(0, 7, (4, 1)))
        ).sum(axis=0)
        outline = centre + (radius * (1 + perturbation) * [np.cos(angles), np.sin(angles)]).T
        body_colour, marking_colour = _sample_colours(rng, rng.random())
        draw.polygon(outline.ravel().tolist(), body_colour)
        if rng.random() < 0.5:
            polyline = centre + radius * rng.uniform(-0.6, 0.6, (3, 2))
            _draw_line(image, polyline, marking_colour, round(radius / 5))


def _add_strokes(rng: Generator, image: Image.Image, count: int) -> None:
    """Draw `count` thin random-walk polylines over the image."""
    for _ in range(count):
        stroke = rng.uniform(0, image.width, 2) + rng.normal(0, 24, (4, 2)).cumsum(axis=0)
        colour = _convert_hsv_to_rgb(rng.random(), rng.uniform(0, 0.7), rng.uniform(0.1, 0.9))
        _draw_line(image, stroke, (*colour, 170), int(rng.integers(1, 4)))


def _draw_line(image: Image.Image, points: Floats, colour: tuple[int, ...], width: int) -> None:
    """A 1-pixel line is drawn on an enclosing canvas, because clipping differs between Pillow versions."""
    corners = points.astype(int)
    if width > 1:
        ImageDraw.Draw(image, "RGBA").line(corners.ravel().tolist(), colour, width)
        return
    (left, top) = corners.min(axis=0).tolist()
    (right, bottom) = corners.max(axis=0).tolist()
    canvas = image.crop((left, top, right + 1, bottom + 1))
    ImageDraw.Draw(canvas, "RGBA").line((corners - (left, top)).ravel().tolist(), colour)
    image.paste(canvas, (left, top))


@cache
def _render_template(label: int) -> Image.Image:
    """A class's markings, with its body as the alpha channel."""
    y, x = (np.indices((_TEMPLATE_PX, _TEMPLATE_PX)) + 0.5) * 2 / _TEMPLATE_PX - 1
    body, markings = _SHAPES[CLASSES[label]](x, y, np.hypot(x, y), np.arctan2(y, x))
    return Image.fromarray(np.dstack([markings, body]).astype(np.uint8) * 255)


def _render_sprite(rng: Generator, label: int, size_px: float) -> Image.Image:
    """One RGBA object, cropped to its bounding box."""
    rotated = _render_template(label).rotate(
        rng.uniform(-_MAX_ROTATION_DEGREES, _MAX_ROTATION_DEGREES), expand=True
    )
    rotated = rotated.crop(rotated.getbbox())
    aspect_factor = np.sqrt(rotated.width / rotated.height * np.exp(rng.uniform(-0.2, 0.2)))
    size = round(size_px * aspect_factor), round(size_px / aspect_factor)
    # Pillow rounds between its two resize passes, whose order varies by version. This is 13.0's order.
    height_first = rotated.height - size[1] > max(0, 2 * (rotated.width - size[0]))
    intermediate_size = (rotated.width, size[1]) if height_first else (size[0], rotated.height)
    resized = rotated.convert("La").resize(intermediate_size, Image.Resampling.BILINEAR)
    markings, body = resized.resize(size, Image.Resampling.BILINEAR).convert("LA").split()

    body_colour, marking_colour = _sample_colours(
        rng, label / len(CLASSES) + rng.uniform(-_HUE_SPREAD, _HUE_SPREAD)
    )
    sprite = Image.composite(
        Image.new("RGB", size, marking_colour), Image.new("RGB", size, body_colour), markings
    )
    sprite.putalpha(body)
    return sprite


def _sample_box(rng: Generator, size: tuple[int, int], occupied_boxes: Ints, size_px: int) -> Ints:
    """The first random box with overlap at most `_MAX_OVERLAP`, or else the one with the least overlap."""
    corners = rng.integers(0, size_px - np.array(size) + 1, (200, 2))
    candidates = np.hstack([corners, corners + size])
    sides = np.minimum(candidates[:, None, 2:], occupied_boxes[:, 2:]) - np.maximum(
        candidates[:, None, :2], occupied_boxes[:, :2]
    )
    # Objects are sampled largest first, so this one is the smaller of every pair.
    overlap = sides.clip(0).prod(axis=2).sum(axis=1) / np.prod(size)
    box: Ints = candidates[np.maximum(overlap, _MAX_OVERLAP).argmin()]
    return box
