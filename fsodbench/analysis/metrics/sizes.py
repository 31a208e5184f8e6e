"""Bins of object size. A size is the side of a square with the object's area, in pixels."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numba import njit

from fsodbench.analysis.metrics.protocol import SizeRule
from fsodbench.errors import UserError, format_unknown_name
from fsodbench.types import Bools, Floats, Objects

MAX_BINS = 32
MIN_OBJECTS = 30  # Below this count, a score has `too_few` set and gets no verdict.


@dataclass(frozen=True)
class SizeBins:
    """Named bins, smallest first, and the side lengths between them."""

    names: tuple[str, ...]
    edges_px: tuple[float, ...]

    def compute_membership(self, area_px: Floats, size_rule: SizeRule) -> Bools:
        """[1 + bins, M]: whether each area lies in "all" and in each bin.

        pycocotools counts an area that lies exactly on an edge in both bins, so the `area` rule does too.
        """
        limits = np.square([0.0, *self.edges_px, math.inf])[: len(self.names) + 1]
        is_below = np.less_equal if size_rule == "area" else np.less
        bins = [(area_px >= low) & is_below(area_px, high) for low, high in pairwise(limits)]
        return np.array([np.ones(len(area_px), np.bool_), *bins])


COCO_BINS = SizeBins(("small", "medium", "large"), (32.0, 96.0))
NO_BINS = SizeBins((), ())
# AI-TOD names 32 to 64 px "medium" and has next to nothing larger; here that bin is open above.
_NAMED_BINS = {
    "coco": COCO_BINS,
    "aitod": SizeBins(("very_tiny", "tiny", "small", "medium"), (8.0, 16.0, 32.0)),
}
_QUANTILE_COUNTS = {"halves": 2, "terciles": 3, "quartiles": 4, "quintiles": 5, "deciles": 10}


@njit(cache=True, inline="always")
def _compute_side(start: float, stop: float) -> float:
    """`stop - start`, restored to the width or height in the COCO file.

    (x + w) - x is not always w in floating point, which could move a box of exactly 32 x 32, or an IoU of
    exactly 0.5, across its threshold.
    """
    rounded_side = float(np.rint((stop - start) * 1e9) / 1e9)
    return rounded_side if start + rounded_side == stop else stop - start


@njit(cache=True)
def compute_box_sides(boxes: Floats) -> Floats:
    """[M, 2] width and height."""
    sides = np.empty((len(boxes), 2))
    for i in range(len(boxes)):
        sides[i, 0], sides[i, 1] = (
            _compute_side(boxes[i, 0], boxes[i, 2]),
            _compute_side(boxes[i, 1], boxes[i, 3]),
        )
    return sides


def compute_box_area(boxes: Floats, extra_px: float = 0.0) -> Floats:
    """Width times height, each with `extra_px` added."""
    sides: Floats = compute_box_sides(np.ascontiguousarray(boxes))
    return (sides[:, 0] + extra_px) * (sides[:, 1] + extra_px)


def compute_object_area(objects: Objects, size_rule: SizeRule) -> Floats:
    """The annotation's `area` under COCO's rule, else the box's."""
    return objects.area_px if size_rule == "area" else compute_box_area(objects.boxes)


def resolve_size_bins(spec: str | Sequence[float], objects: Objects, size_rule: SizeRule = "box") -> SizeBins:
    """Bins by name (`coco`, `aitod`), by quantiles of `objects` (`terciles`, `deciles`, ...) or by edges.

    Edges are side lengths in pixels, as numbers or as text such as "16,32,96".
    """
    if not isinstance(spec, str):
        return build_size_bins([float(edge) for edge in spec])
    name = spec.strip().lower().replace("ai-tod", "aitod")
    if name in _NAMED_BINS:
        return _NAMED_BINS[name]
    if name in _QUANTILE_COUNTS:
        edges = compute_quantile_edges(objects, _QUANTILE_COUNTS[name], size_rule)
        if len(edges) + 1 < _QUANTILE_COUNTS[name]:
            raise UserError(
                f"sizes={name!r} needs {_QUANTILE_COUNTS[name]} bins, "
                "but the objects have too few different sizes; give edges such as 32,96."
            )
        return SizeBins(COCO_BINS.names, edges) if name == "terciles" else build_size_bins(edges)
    try:
        return build_size_bins([float(edge) for edge in re.findall(r"[^\s,;\[\]]+", name)])
    except ValueError:
        raise UserError(
            f"{format_unknown_name('size bins', spec, [*_NAMED_BINS, *_QUANTILE_COUNTS])} "
            "Edges such as 16,32,96 are also accepted."
        ) from None


def compute_quantile_edges(objects: Objects, bin_count: int, size_rule: SizeRule) -> tuple[float, ...]:
    """Edges of equally populated bins, rounded to 0.1 px. Repeated sizes may give fewer than `bin_count`."""
    sides = np.sqrt(compute_object_area(objects, size_rule)[~(objects.difficult | objects.crowd)])
    if not len(sides):
        return ()
    edges = np.unique(np.quantile(sides, np.arange(1, bin_count) / bin_count).round(1))
    return tuple(edges[edges > sides.min()].tolist())


def build_size_bins(edges: Sequence[float]) -> SizeBins:
    if not 0 < len(edges) < MAX_BINS or not all(low < high for low, high in pairwise([0, *edges, math.inf])):
        raise UserError(
            f"Size edges must be 1 to {MAX_BINS - 1} increasing, positive numbers, not {list(edges)}."
        )
    inner_names = [f"{low:g} to {high:g}" for low, high in pairwise(edges)]
    return SizeBins((f"under {edges[0]:g}", *inner_names, f"from {edges[-1]:g}"), tuple(edges))
