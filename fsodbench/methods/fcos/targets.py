"""The object that each cell must detect. T counts the cells of all levels, finest first."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from fsodbench.methods.boxes import compute_areas
from fsodbench.methods.contract import Pyramid, Size, Targets
from fsodbench.methods.ops.constants import compute_once, get_constant
from fsodbench.methods.ops.padding import gather_rows
from fsodbench.methods.ops.random import draw_uniform

BACKGROUND = -1
UNUSED = -2
SizeRange = tuple[float, float]


@dataclass(frozen=True)
class CellTargets:
    centres: Tensor  # [B, T, 2] as x, y.
    assigned: Tensor  # [B, T]: the object's index, BACKGROUND or UNUSED.


def compute_cell_centres(grid: Size, stride: int, device: torch.device) -> Tensor:
    """[HW, 2] as x, y."""

    def build_centres() -> Tensor:
        cells = torch.cartesian_prod(*(torch.arange(side, device=device) for side in grid))
        return (cells.flip(1) + 0.5) * stride

    return compute_once(("centres", grid, stride), build_centres)


def compute_side_distances(centres: Tensor, boxes: Tensor) -> Tensor:
    """Left, top, right and bottom; all positive for a centre inside its box. Broadcasts."""
    return torch.cat([centres - boxes[..., :2], boxes[..., 2:] - centres], dim=-1)


def decode_distances(centres: Tensor, distances: Tensor) -> Tensor:
    """The inverse of `compute_side_distances`."""
    return torch.cat([centres - distances[..., :2], centres + distances[..., 2:]], dim=-1)


def compute_centerness(distances: Tensor) -> Tensor:
    near_sides, far_sides = distances.chunk(2, dim=-1)
    return torch.mul(*(near_sides.minimum(far_sides) / near_sides.maximum(far_sides)).unbind(dim=-1)).sqrt()


def compute_size_ranges(strides: tuple[int, ...], reach_strides: float) -> list[SizeRange]:
    """Each level's range, in pixels, of the distance to an object's farthest side. The last is unbounded."""
    return list(pairwise([0.0, *(reach_strides * stride for stride in strides[:-1]), torch.inf]))


def measure_sides(centres: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """[B, M, T]: the least and the greatest side distance from centres [(B,) T, 2] to boxes [B, M, 4]."""
    points = centres.mT.contiguous().unsqueeze(-3)
    before, after = points - boxes[..., :2, None], boxes[..., 2:, None] - points  # [B, M, 2, T]
    return torch.minimum(*before.minimum(after).unbind(dim=2)), torch.maximum(
        *before.maximum(after).unbind(dim=2)
    )


def assign_cells(
    levels: Pyramid,
    strides: Sequence[int],
    size_ranges: Sequence[SizeRange],
    targets: Targets,
    extents: Tensor,
) -> CellTargets:
    """A cell belongs to the smallest box around its centre whose farthest side is in its level's range.

    Cells over padding, and other cells inside ignored boxes, are not trained.
    """
    grids = tuple((x.shape[2], x.shape[3]) for x in levels)

    def build_cells() -> tuple[Tensor, Tensor]:
        centres = [
            compute_cell_centres(grid, stride, extents.device)
            for grid, stride in zip(grids, strides, strict=True)
        ]
        ranges = [
            get_constant(limits, extents.device).expand_as(x)
            for limits, x in zip(size_ranges, centres, strict=True)
        ]
        return torch.cat(centres), torch.cat(ranges).T.contiguous()

    centres, (min_distance, max_distance) = compute_once(("cells", grids, tuple(size_ranges)), build_cells)
    object_count = targets.boxes.shape[1]
    nearest, farthest = measure_sides(centres, torch.cat([targets.boxes, targets.ignored], dim=1))
    is_inside, farthest = nearest > 0, farthest[:, :object_count]
    is_unused = is_inside[:, object_count:].any(dim=1) | (centres >= extents[:, None]).any(dim=2)
    is_eligible = is_inside[:, :object_count] & (farthest >= min_distance) & (farthest <= max_distance)
    smallest, best_object = torch.where(is_eligible, compute_areas(targets.boxes)[..., None], torch.inf).min(
        dim=1
    )
    assigned = torch.where(smallest < torch.inf, best_object, ~is_unused + UNUSED)
    return CellTargets(centres.expand(len(extents), -1, -1), assigned)


def ignore_unlabelled_cells(cells: CellTargets, boxes: Tensor, is_selected: Tensor) -> CellTargets:
    """Exclude from the loss the selected cells [B, T] that are outside all of `boxes` [B, M, 4]."""
    is_outside = (measure_sides(cells.centres, boxes)[0] <= 0).all(dim=1)
    return CellTargets(cells.centres, cells.assigned.masked_fill(is_selected & is_outside, UNUSED))


def crop_windows(
    levels: Pyramid, cells: CellTargets, side: int, seeds: Tensor
) -> tuple[Pyramid, CellTargets]:
    """At most `side` cells a side of each map, around one of its positive cells if it has any."""
    cropped, indices, offset = [], [], 0
    for level, maps in enumerate(levels):
        height, width = maps.shape[2:]
        if max(height, width) <= side:
            index = torch.arange(height * width, device=maps.device).expand(len(maps), -1)
            cropped.append(maps)
        else:
            assigned = cells.assigned[:, offset : offset + height * width]
            uniform = draw_uniform(seeds, f"window{level}", height * width + 2)
            window = _draw_window(assigned, (height, width), side, uniform)
            index = window.flatten(1)
            cropped.append(gather_rows(maps.flatten(2).mT, index).view(*window.shape, -1).movedim(-1, 1))
        indices.append(offset + index)
        offset += height * width
    index = torch.cat(indices, dim=1)
    return cropped, CellTargets(gather_rows(cells.centres, index), cells.assigned.gather(1, index))


def _draw_window(assigned: Tensor, grid: Size, side: int, uniform: Tensor) -> Tensor:
    """The flat indices [B, rows, columns] of each image's window. `uniform` is [B, HW + 2]."""
    height, width = grid
    # Positive cells rank above background cells, and those above unused ones.
    centre = (assigned.clamp(max=0) + uniform[:, 2:]).argmax(dim=1)
    shifts = side // 4 + (uniform[:, :2] * (side // 2 + 1)).long()
    rows, columns = (
        (position - shift).clamp(0, max(0, size - side))[:, None]
        + torch.arange(min(side, size), device=centre.device)
        for position, shift, size in zip(
            (centre // width, centre % width), shifts.unbind(dim=1), (height, width), strict=True
        )
    )
    return rows[:, :, None] * width + columns[:, None]
