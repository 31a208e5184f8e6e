"""Which anchors, regions and supports a training step learns from."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fsodbench.methods.batches import Targets
from fsodbench.methods.boxes import compute_pairwise_iou
from fsodbench.methods.ops.random import draw_uniform

Pairing = Literal["class_specific", "random", "balanced"]
BACKGROUND = -1
UNUSED = -2
_IGNORED_IOU = 0.3


def assign_boxes(
    boxes: Tensor,
    is_usable: Tensor,
    targets: Targets,
    positive_iou: float,
    negative_iou: float,
    *,
    allow_low_quality_matches: bool,
) -> tuple[Tensor, Tensor]:
    """For boxes [B or 1, R, 4]: each one's object index, BACKGROUND or UNUSED, and its best IoU. Both [B, R].

    With `allow_low_quality_matches`, each object also gets its best usable boxes that reach `negative_iou`.
    """
    object_count = targets.boxes.shape[1]
    all_ious = compute_pairwise_iou(torch.cat([targets.boxes, targets.ignored], dim=1), boxes)
    ious = all_ious[:, :object_count].mul_(is_usable[:, None])  # [B, M, R]
    best_iou, best_object = ious.max(dim=1)
    is_background = (
        is_usable & (best_iou < negative_iou) & (all_ious[:, object_count:].amax(dim=1) < _IGNORED_IOU)
    )
    assigned = torch.where(best_iou >= positive_iou, best_object, is_background + UNUSED)
    if allow_low_quality_matches:
        matches = ious >= ious.amax(dim=2, keepdim=True).clamp(min=negative_iou)
        # Of two objects that match one box, the later wins.
        numbers = torch.arange(1, object_count + 1, device=boxes.device, dtype=torch.int32)
        match_number = (matches * numbers[:, None]).amax(dim=1)
        assigned = torch.where(match_number > 0, match_number - 1, assigned)
    return assigned, best_iou


@dataclass(frozen=True)
class Samples:
    """S sampled boxes of each image: the positives, then the negatives, then any padding. All are [B, S]."""

    indices: Tensor
    objects: Tensor  # The assigned object's index; 0 where `is_positive` is false.
    is_positive: Tensor
    is_valid: Tensor


def sample_boxes(assigned: Tensor, count: int, positive_fraction: float, priorities: Tensor) -> Samples:
    """The positives of highest priority [B, R], up to their fraction of `count`, and then negatives."""
    max_positives = int(count * positive_fraction)
    count = min(count, assigned.shape[1])
    is_eligible = torch.stack([assigned >= 0, assigned == BACKGROUND], dim=1)
    best, indices = (x.flatten(1) for x in (is_eligible * priorities[:, None]).topk(count))  # [B, 2 * count]
    positive_count = (best[:, : min(count, max_positives)] > 0).sum(dim=1, keepdim=True)
    row = torch.arange(count, device=assigned.device)
    is_positive = row < positive_count
    position = torch.where(is_positive, row, row + count - positive_count)
    indices = indices.gather(1, position)
    return Samples(
        indices, assigned.gather(1, indices).clamp(min=0), is_positive, best.gather(1, position) > 0
    )


def draw_pairs(targets: Targets, ways: Tensor, pairing: Pairing) -> Tensor:
    """[B, pairs]: the indices in `ways` of the classes that each query is fused with.

    Meta R-CNN takes the class of one of the query's objects, VFA any class, and FPD's B-CAS one of each.
    As released, B-CAS's second class may also be in the image. A query without objects gets any class.
    """
    uniform = draw_uniform(targets.seeds, "pairs", 2)
    random_ways = (uniform * len(ways)).long()
    if pairing == "random":
        return random_ways[:, 1:]
    label = targets.labels.gather(1, (uniform[:, :1] * targets.count_objects()).long())
    is_present, way = (label == ways).max(dim=1, keepdim=True)
    present_way = torch.where(is_present, way, random_ways[:, :1])
    return torch.cat([present_way, random_ways[:, 1:]], dim=1) if pairing == "balanced" else present_way
