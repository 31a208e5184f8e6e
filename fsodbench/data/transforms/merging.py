"""Merging the detections of one scene's overlapping tiles into one detection per object."""

from dataclasses import replace

import numpy as np

from fsodbench.data.boxes import compute_areas, compute_iou, intersect_boxes
from fsodbench.types import Bools, Detections, Floats, Ints

_SAME_OBJECT_IOU = 0.5


def merge_scene(detections: Detections, tile_windows: Ints) -> Detections:
    """`detections` are in scene pixels and sorted by `image`, which indexes `tile_windows`."""
    windows = tile_windows.astype(np.float64)
    outward = np.array([-1.0, -1.0, 1.0, 1.0])
    margin = max(2.0, 0.005 * (windows[0, 2:] - windows[0, :2]).max())  # Truncated boxes end near a border.
    is_inner = windows != [0, 0, *windows[:, 2:].max(axis=0)]
    padded = windows + margin * outward

    def find_truncated_sides(boxes: Floats, tile: Ints | int) -> Bools:
        return np.asarray(is_inner[tile] & ((windows[tile] - boxes) * outward < margin))

    truncated_sides = find_truncated_sides(detections.boxes, detections.image)
    is_truncated = np.asarray(truncated_sides.any(axis=1))
    # Extend truncated sides, so that fragments intersect even if their tiles only touch.
    extended_boxes = np.where(truncated_sides, padded[detections.image], detections.boxes)
    starts = np.searchsorted(detections.image, np.arange(len(windows) + 1))
    rows = [np.arange(starts[tile], starts[tile + 1]) for tile in range(len(windows))]
    neighbours = [
        np.flatnonzero(compute_areas(intersect_boxes(window, padded)) > 0).tolist() for window in padded
    ]

    kept = np.ones(len(detections), bool)
    for tile, tile_rows in enumerate(rows):
        fragments = tile_rows[is_truncated[tile_rows]]
        for other in neighbours[tile] if len(fragments) else ():
            kept[fragments] &= find_truncated_sides(detections.boxes[fragments], other).any(axis=1)
    rows = [tile_rows[kept[tile_rows]] for tile_rows in rows]

    links: list[tuple[float, int, int]] = []
    for tile, tile_rows in enumerate(rows):
        for other in neighbours[tile]:
            if other <= tile or not len(tile_rows) or not len(rows[other]):
                continue
            shared_window = intersect_boxes(padded[tile], padded[other])
            first_candidates, second_candidates = (
                candidates[compute_areas(intersect_boxes(extended_boxes[candidates], shared_window)) > 0]
                for candidates in (tile_rows, rows[other])
            )
            i, j = np.nonzero(detections.label[first_candidates, None] == detections.label[second_candidates])
            first_rows = first_candidates[i]
            second_rows = second_candidates[j]
            # Two fragments of one object agree only within the intersection of their tiles.
            shared_iou = compute_iou(
                intersect_boxes(extended_boxes[first_rows], shared_window),
                intersect_boxes(extended_boxes[second_rows], shared_window),
            )
            overlap = np.where(
                is_truncated[first_rows] & is_truncated[second_rows],
                shared_iou,
                compute_iou(detections.boxes[first_rows], detections.boxes[second_rows]),
            )
            is_match = overlap > _SAME_OBJECT_IOU
            low, high = np.sort(
                detections.score[np.stack([first_rows[is_match], second_rows[is_match]])].clip(1e-9), axis=0
            )
            # Match similar scores first, so that a low-scoring box cannot displace the duplicate.
            affinity = overlap[is_match] * np.sqrt(low / high)
            links += zip(
                (-affinity).tolist(),
                first_rows[is_match].tolist(),
                second_rows[is_match].tolist(),
                strict=True,
            )

    boxes = detections.boxes.copy()
    for group in _group_links(sorted(links), detections.image):
        best = group[detections.score[group].argmax()]
        if is_truncated[group].all():
            boxes[best] = [*boxes[group, :2].min(axis=0), *boxes[group, 2:].max(axis=0)]
        elif is_truncated[best]:
            complete = group[~is_truncated[group]]
            boxes[best] = boxes[complete[detections.score[complete].argmax()]]
        kept[group] = group == best
    return replace(detections, boxes=boxes)[kept]


def _group_links(links: list[tuple[float, int, int]], tile_indices: Ints) -> list[Ints]:
    """Greedily merge rows along `links`. A group has at most one row from each tile."""
    group_by_row: dict[int, dict[int, int]] = {}
    for _, first_row, second_row in links:
        first, second = (
            group_by_row.setdefault(row, {int(tile_indices[row]): row}) for row in (first_row, second_row)
        )
        if first.keys().isdisjoint(second):
            first |= second
            group_by_row |= dict.fromkeys(second.values(), first)
    distinct = {id(group): group for group in group_by_row.values()}
    return [np.array(sorted(group.values())) for group in distinct.values()]
