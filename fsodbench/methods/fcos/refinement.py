"""Refinement of a dense head's boxes: a correction of each box, and an estimate of its IoU.

A narrow tower regresses a box from one cell, far from the object's sides. Features pooled along the predicted
box locate them better (Jiang et al., 2018, IoU-Net). Nothing here depends on a class or a support.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fsodbench.methods.boxes import compute_pairwise_iou, decode_deltas, encode_deltas
from fsodbench.methods.contract import Pyramid, Targets
from fsodbench.methods.ops.constants import get_constant
from fsodbench.methods.ops.normaliser import compute_loss_normaliser
from fsodbench.methods.ops.padding import gather_rows
from fsodbench.methods.ops.random import draw_normal
from fsodbench.methods.rcnn import sampling
from fsodbench.methods.rcnn.head import DELTA_UNITS
from fsodbench.methods.rcnn.regions import pool_with_margin

_BINS = 4
_SPAN_CELLS = 8
_REDUCED_CHANNELS = 32
_HIDDEN_WIDTH = 128
_MIN_IOU = 0.3  # A box that overlaps every object less is background.
_QUALITY_RANGE = (0.25, 0.75)  # The IoUs whose target qualities are 0 and 1.
_JITTER_STD = 0.1  # Of a training box's deltas. The towers fit the training objects better than new ones.


class BoxRefiner(nn.Module):
    def __init__(self, channels: int, strides: tuple[int, ...]) -> None:
        super().__init__()
        self.strides = strides
        self.reduce = nn.Conv2d(channels, _REDUCED_CHANNELS, 1)
        self.hidden = nn.Sequential(
            nn.ReLU(),
            nn.Linear((_BINS + 2) ** 2 * _REDUCED_CHANNELS, _HIDDEN_WIDTH),
            nn.ReLU(),
            nn.Linear(_HIDDEN_WIDTH, _HIDDEN_WIDTH),
            nn.ReLU(),
        )
        self.output = nn.Linear(_HIDDEN_WIDTH, 5)
        nn.init.normal_(self.output.weight, std=0.01)
        nn.init.zeros_(self.output.bias)

    def _limit_sides(self, levels: Pyramid, boxes: Tensor) -> Tensor:
        """Untrained towers give empty boxes, which have no deltas, and huge ones, which pool slowly."""
        max_side = 2 * self.strides[0] * max(levels[0].shape[2:])
        low, high = boxes.chunk(2, dim=-1)
        excess = ((high - low) - (high - low).clamp(1, max_side)) / 2
        return torch.cat([low + excess, high - excess], dim=-1)

    def _predict_outputs(self, levels: Pyramid, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """The deltas [B, R, 4], and the quality's logit [B, R]."""
        cells = pool_with_margin([self.reduce(x) for x in levels], self.strides, boxes, _BINS, _SPAN_CELLS)
        outputs = self.output(self.hidden(cells.flatten(2))).float()
        return outputs[..., :4] * get_constant(DELTA_UNITS, boxes.device), outputs[..., 4]

    def forward(self, levels: Pyramid, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """The corrected boxes [B, R, 4], and their qualities [B, R] between 0 and 1."""
        boxes = self._limit_sides(levels, boxes)
        deltas, logits = self._predict_outputs(levels, boxes)
        return decode_deltas(deltas, boxes), logits.sigmoid()

    def compute_losses(self, levels: Pyramid, boxes: Tensor, targets: Targets) -> dict[str, Tensor]:
        """The losses on jittered `boxes` [B, R, 4], without those that overlap only an ignored object."""
        noise = draw_normal(targets.seeds, "refined_boxes", 4 * boxes.shape[1]).view_as(boxes)
        boxes = decode_deltas(_JITTER_STD * noise, self._limit_sides(levels, boxes))
        is_usable = torch.ones_like(boxes[..., 0], dtype=torch.bool)
        assigned, _ = sampling.assign_boxes(
            boxes, is_usable, targets, _MIN_IOU, _MIN_IOU, allow_low_quality_matches=False
        )
        is_positive, is_used = assigned >= 0, assigned != sampling.UNUSED
        objects = torch.where(
            is_positive[..., None], gather_rows(targets.boxes, assigned.clamp(min=0)), boxes
        )
        deltas, logits = self._predict_outputs(levels, boxes)
        errors = (deltas - encode_deltas(objects, boxes)) / get_constant(DELTA_UNITS, boxes.device)
        box_losses = F.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none", beta=0.5)
        ious = compute_pairwise_iou(targets.boxes, decode_deltas(deltas.detach(), boxes)).amax(dim=1)
        low, high = _QUALITY_RANGE
        qualities = ((ious - low) / (high - low)).clamp(0, 1)
        quality_losses = F.binary_cross_entropy_with_logits(logits, qualities, reduction="none")
        return {
            "refined_box": (box_losses.mean(dim=2) * is_positive).sum()
            / compute_loss_normaliser(is_positive.sum()),
            "quality": (quality_losses * is_used).sum() / compute_loss_normaliser(is_used.sum()),
        }
