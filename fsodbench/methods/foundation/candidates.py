"""Candidate objects: the masks at the cells that most resemble a class, and the source detector's boxes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fsodbench.methods.boxes import suppress_boxes
from fsodbench.methods.contract import BoxBatch
from fsodbench.methods.foundation.masks import Masks, segment_boxes, segment_centres
from fsodbench.methods.foundation.trunk import FoundationOutputs
from fsodbench.methods.ops.structures import concatenate_tensors

_POINT_SPACING = 0.6  # In sides of the class's typical object, within the next two limits.
_MIN_SPACING_CELLS = 1.5
_MAX_SPACING_CELLS = 5.0
_POINT_NMS_IOU = 0.05
_DETECTOR_NMS_IOU = 0.7
_MIN_SIDE_CELLS = 0.4


@dataclass(frozen=True)
class Candidates:
    masks: Masks
    prompts: Tensor  # [R]: an index that the candidates of one prompt share.
    has_detector_box: Tensor  # [R]: whether its box is the source detector's, and not its mask's.
    is_valid: Tensor  # [R]


def find_candidates(
    segmenter: Any,
    outputs: FoundationOutputs,
    similarities: Tensor,
    class_sides_cells: Tensor,
    point_count: int,
    box_count: int,
) -> Candidates:
    """From each cell's `similarities` [cells, N] to the classes, and their typical sides [N].

    A point gives three candidates. A detector's box gives two: its mask with either box.
    """
    point_boxes, is_point_valid = _select_points(outputs, similarities, class_sides_cells, point_count)
    point_masks = segment_centres(segmenter, outputs, point_boxes)
    parts, prompt_validity = [point_masks], [is_point_valid.repeat_interleave(3)]
    prompts = [torch.arange(len(point_boxes), device=point_boxes.device).repeat_interleave(3)]
    detector_box_count = 0
    if box_count:
        objectness = outputs.probabilities.sum(dim=1)
        kept = _suppress(outputs.boxes, objectness, _DETECTOR_NMS_IOU, box_count)
        masks = segment_boxes(segmenter, outputs, kept.boxes[0])
        detector_box_count = len(masks.boxes)
        is_truncated = torch.zeros_like(masks.is_truncated)
        parts += [masks, Masks(kept.boxes[0], masks.coverage, masks.predicted_ious, is_truncated)]
        prompt_validity += [kept.is_valid[0]] * 2
        prompts += [len(point_boxes) + torch.arange(detector_box_count, device=point_boxes.device)] * 2
    masks = concatenate_tensors(parts)
    rows = torch.arange(len(masks.boxes), device=point_boxes.device)
    is_valid = torch.cat(prompt_validity) & (outputs.measure_sides(masks.boxes) > _MIN_SIDE_CELLS).all(dim=1)
    return Candidates(masks, torch.cat(prompts), rows >= len(rows) - detector_box_count, is_valid)


def _select_points(
    outputs: FoundationOutputs, similarities: Tensor, class_sides_cells: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Squares of their class's size around the best cells that are not too close, and their validity."""
    scores, labels = similarities.max(dim=1)
    cells = torch.arange(len(scores), device=scores.device)
    centres = torch.stack([cells % outputs.grid[1], cells // outputs.grid[1]], dim=1) + 0.5
    sides = class_sides_cells[labels, None]
    radii = (sides * _POINT_SPACING).clamp(_MIN_SPACING_CELLS, _MAX_SPACING_CELLS) / 2
    kept = _suppress(torch.cat([centres - radii, centres + radii], dim=1), scores, _POINT_NMS_IOU, count)
    boxes = torch.cat([centres - sides / 2, centres + sides / 2], dim=1) / outputs.cell_counts.repeat(2)
    return boxes[kept.labels[0]], kept.is_valid[0]


def _suppress(boxes: Tensor, scores: Tensor, max_iou: float, limit: int) -> BoxBatch:
    """A batch of one image, whose labels are the survivors' rows."""
    rows = torch.arange(len(boxes), device=boxes.device)
    return suppress_boxes(BoxBatch(boxes[None], scores[None], rows[None]), max_iou, limit, by_label=False)
