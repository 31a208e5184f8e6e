"""Geometry of `xyxy` boxes. Arrays of them broadcast against each other."""

import numpy as np

from fsodbench.types import Bools, Floats, Objects


def compute_areas(boxes: Floats) -> Floats:
    """Zero for a box with `x2 < x1` or `y2 < y1`."""
    with np.errstate(over="ignore", invalid="ignore"):  # Label files may contain non-finite values.
        sides = (boxes[..., 2:] - boxes[..., :2]).clip(0)
        return np.asarray(sides[..., 0] * sides[..., 1])


def compute_rotated_extents(boxes: Floats, angles_rad: Floats | float) -> Floats:
    """The axis-aligned boxes around `boxes` after each is rotated about its centre."""
    centres = (boxes[..., :2] + boxes[..., 2:]) / 2
    half_sizes = abs(boxes[..., 2:] - boxes[..., :2]) / 2
    # Rounding makes multiples of 90 degrees exact.
    cosines, sines = (abs(function(angles_rad)).round(15)[..., None] for function in (np.cos, np.sin))
    half_extents = half_sizes * cosines + half_sizes[..., ::-1] * sines
    return np.concatenate([centres - half_extents, centres + half_extents], axis=-1)


def intersect_boxes(first: Floats, second: Floats) -> Floats:
    """The intersection box. Its corners are inverted if the boxes are disjoint."""
    corners = np.maximum(first[..., :2], second[..., :2]), np.minimum(first[..., 2:], second[..., 2:])
    return np.concatenate(corners, axis=-1)


def compute_iou(first: Floats, second: Floats) -> Floats:
    intersections = compute_areas(intersect_boxes(first, second))
    return np.asarray(
        intersections / np.maximum(compute_areas(first) + compute_areas(second) - intersections, 1e-9)
    )


def compute_usable_mask(objects: Objects) -> Bools:
    """Which objects are eligible as shots: not difficult, not a crowd, and of positive width and height."""
    return ~objects.difficult & ~objects.crowd & (objects.boxes[:, 2:] > objects.boxes[:, :2]).all(axis=1)
