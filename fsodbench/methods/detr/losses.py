"""The set loss of Deformable DETR. L counts decoder layers, P sequences, Q queries, S slots, M objects."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from fsodbench.methods.boxes import compute_giou_loss, compute_pairwise_iou
from fsodbench.methods.detr.matching import match_queries
from fsodbench.methods.ops.normaliser import compute_loss_normaliser

_CLASS_WEIGHT, _L1_WEIGHT, _GIOU_WEIGHT = 2.0, 5.0, 2.0  # The same in the matching cost and in the loss.
_FOCAL_ALPHA = 0.25  # Its gamma is 2.
_IGNORED_IOU = 0.3


@dataclass(frozen=True)
class SetTargets:
    """Boxes are `xyxy`, as fractions of their image."""

    boxes: Tensor  # [P, M, 4]
    slots: Tensor  # [P, M]: the slot of each object's class, or -1 if it has none.
    ignored: Tensor  # [P, I, 4]


def convert_to_corners(boxes: Tensor) -> Tensor:
    centres, sides = boxes.chunk(2, dim=-1)
    return torch.cat([centres - sides / 2, centres + sides / 2], dim=-1)


def _compute_box_losses(boxes: Tensor, target_corners: Tensor) -> tuple[Tensor, Tensor]:
    """The weighted L1 and GIoU losses of boxes as centres and sides. Leading axes broadcast."""
    low, high = target_corners.chunk(2, dim=-1)
    distances = (boxes - torch.cat([(low + high) / 2, high - low], dim=-1)).abs().sum(dim=-1)
    return _L1_WEIGHT * distances, _GIOU_WEIGHT * compute_giou_loss(convert_to_corners(boxes), target_corners)


def _compute_focal_losses(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each logit's weighted loss if it is a positive, and if it is a negative."""
    return (
        _CLASS_WEIGHT * _FOCAL_ALPHA * (-logits).sigmoid().square() * F.softplus(-logits),
        _CLASS_WEIGHT * (1 - _FOCAL_ALPHA) * logits.sigmoid().square() * F.softplus(logits),
    )


@torch.no_grad()
def match_objects(logits: Tensor, boxes: Tensor, targets: SetTargets) -> Tensor:
    """[L, P, Q]: each query's object, or -1. Every decoder layer is matched separately."""
    layer_count, _, query_count, _ = logits.shape
    slots = targets.slots.clamp(min=0)[..., None].expand(layer_count, -1, -1, query_count)
    class_costs = torch.sub(*_compute_focal_losses(logits)).mT.gather(2, slots)  # [L, P, M, Q]
    costs = class_costs + torch.add(*_compute_box_losses(boxes[:, :, None], targets.boxes[:, :, None]))
    objects: Tensor = match_queries(costs.flatten(0, 1), (targets.slots >= 0).repeat(layer_count, 1))
    return objects.view(logits.shape[:3])


def compute_set_losses(logits: Tensor, boxes: Tensor, targets: SetTargets) -> dict[str, Tensor]:
    """Losses for logits [L, P, Q, S] and boxes [L, P, Q, 4], summed over layers and divided by objects."""
    objects = match_objects(logits, boxes, targets)
    is_matched, rows = objects >= 0, objects.clamp(min=0)
    slots = targets.slots.expand(len(logits), -1, -1).gather(2, rows)
    target_boxes = targets.boxes.expand(len(logits), -1, -1, -1).gather(2, rows[..., None].expand_as(boxes))
    ignored_ious = compute_pairwise_iou(targets.ignored, convert_to_corners(boxes.detach())).amax(dim=2)
    is_trained = is_matched | (ignored_ious < _IGNORED_IOU)
    is_target = is_matched[..., None] & (
        slots[..., None] == torch.arange(logits.shape[3], device=slots.device)
    )
    class_losses = torch.where(is_target, *_compute_focal_losses(logits)).sum(dim=3)
    l1_losses, giou_losses = _compute_box_losses(boxes, target_boxes)
    normaliser = compute_loss_normaliser((targets.slots >= 0).sum())
    return {
        "class": (class_losses * is_trained).sum() / normaliser,
        "box": (l1_losses * is_matched).sum() / normaliser,
        "giou": (giou_losses * is_matched).sum() / normaliser,
    }
