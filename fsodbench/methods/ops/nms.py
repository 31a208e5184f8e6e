"""Greedy non-maximum suppression of a batch, as one operator with a static output shape."""

import torch
from torch import Tensor
from torchvision.ops import batched_nms

from fsodbench.methods.ops.triton_support import load_triton_kernels


@torch.library.custom_op("fsodbench::select_boxes", mutates_args=())
def select_boxes(boxes: Tensor, scores: Tensor, groups: Tensor | None, max_iou: float, limit: int) -> Tensor:
    """Indices [B, limit] of the best boxes [B, R, 4] that survive, by descending score, padded with -1.

    A box suppresses only boxes of its own group [B, R]. A score [B, R] of -inf marks a padding row.
    """
    kept = torch.full((len(boxes), limit), -1, device=boxes.device)
    if groups is None:
        groups = torch.zeros_like(scores, dtype=torch.long)
    if kernels := load_triton_kernels(boxes):
        with torch.cuda.device(boxes.device):
            kernels.launch_nms(boxes, scores, groups, max_iou, kept)
        return kept
    for image, row in enumerate(kept):
        valid = (scores[image] > -torch.inf).nonzero()[:, 0]
        order = valid[scores[image, valid].argsort(descending=True, stable=True)]
        indices = _select_sorted(boxes[image, order], groups[image, order], max_iou, limit)
        row[: len(indices)] = order[indices]
    return kept


def _select_sorted(boxes: Tensor, groups: Tensor, max_iou: float, limit: int) -> Tensor:
    # A box is never suppressed by a worse one, so a prefix with `limit` survivors is enough.
    prefix = 6 * limit
    ranks = torch.arange(len(boxes), 0, -1, dtype=boxes.dtype, device=boxes.device)
    while True:
        kept: Tensor = batched_nms(boxes[:prefix], ranks[:prefix], groups[:prefix], max_iou)
        if len(kept) >= limit or prefix >= len(boxes):
            return kept[:limit]
        prefix *= 4


@select_boxes.register_fake
def _infer_output(boxes: Tensor, scores: Tensor, groups: Tensor | None, max_iou: float, limit: int) -> Tensor:
    return boxes.new_empty(len(boxes), limit, dtype=torch.long)
