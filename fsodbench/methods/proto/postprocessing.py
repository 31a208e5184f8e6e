"""Box voting and Soft-NMS."""

from dataclasses import replace

import torch
from torch import Tensor

from fsodbench.methods.boxes import compute_pairwise_iou
from fsodbench.methods.contract import BoxBatch
from fsodbench.methods.ops.backend import disable_autocast
from fsodbench.methods.ops.padding import gather_rows


def apply_box_voting(detections: BoxBatch, boxes: Tensor, scores: Tensor, min_iou: float) -> BoxBatch:
    """Each detection becomes the mean of the `boxes` [B, R, 4] that overlap it by at least `min_iou`.

    A box's weight is the cube of its score [B, R, N] for the detection's label, which indexes the last axis.
    """
    weights = gather_rows(scores.mT, detections.labels) ** 3 * (
        compute_pairwise_iou(detections.boxes, boxes) >= min_iou
    )
    totals = weights.sum(dim=2, keepdim=True)  # Zero for an empty box, which does not even overlap itself.
    with disable_autocast(boxes.device):
        return replace(detections, boxes=torch.where(totals > 0, weights @ boxes / totals, detections.boxes))


def apply_soft_nms(detections: BoxBatch) -> BoxBatch:
    """Lower each score by its box's overlap with a better one of its class, in one pass, and sort again."""
    boxes, labels = detections.boxes, detections.labels
    ious = compute_pairwise_iou(boxes, boxes) * (labels[:, :, None] == labels[:, None])
    factors = torch.exp(-2 * ious.triu(1).amax(dim=1) ** 2)
    scores, order = (detections.scores * factors).sort(descending=True, stable=True)
    return BoxBatch(gather_rows(boxes, order), scores, labels.gather(1, order))
