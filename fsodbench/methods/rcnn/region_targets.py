"""The regions that a training step samples, and the head's two losses on them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from fsodbench.methods.boxes import encode_deltas
from fsodbench.methods.contract import BoxBatch, Targets
from fsodbench.methods.ops.constants import get_constant
from fsodbench.methods.ops.normaliser import compute_loss_normaliser
from fsodbench.methods.ops.padding import gather_rows
from fsodbench.methods.ops.random import draw_uniform
from fsodbench.methods.rcnn import sampling
from fsodbench.methods.rcnn.head import DELTA_UNITS


@dataclass(frozen=True)
class RegionTargets:
    """The R regions that each query trains on, positives first."""

    boxes: Tensor  # [B, R, 4]
    labels: Tensor  # [B, R]; the background's is the number of classes.
    deltas: Tensor  # [B, R, 4], in DELTA_UNITS; zero for background.
    ious: Tensor  # [B, proposals + objects]: of every candidate, before sampling.
    samples: sampling.Samples


def sample_region_targets(
    proposals: BoxBatch,
    targets: Targets,
    count: int,
    positive_fraction: float,
    positive_iou: float,
    background_label: int,
) -> RegionTargets:
    """`count` of each image's proposals and objects."""
    boxes = torch.cat([proposals.boxes, targets.boxes], dim=1)  # Last, so that padding shifts no index.
    is_usable = torch.cat([proposals.is_valid, targets.labels >= 0], dim=1)
    assigned, ious = sampling.assign_boxes(
        boxes, is_usable, targets, positive_iou, positive_iou, allow_low_quality_matches=False
    )
    priorities = draw_uniform(targets.seeds, "regions", boxes.shape[1])
    samples = sampling.sample_boxes(assigned, count, positive_fraction, priorities)
    boxes = gather_rows(boxes, samples.indices)
    deltas = encode_deltas(gather_rows(targets.boxes, samples.objects), boxes) / get_constant(
        DELTA_UNITS, boxes.device
    )
    return RegionTargets(
        boxes,
        torch.where(samples.is_positive, targets.labels.gather(1, samples.objects), background_label),
        torch.where(samples.is_positive[..., None], deltas, 0.0),
        ious,
        samples,
    )


def compute_head_losses(
    logits: Tensor, deltas: Tensor, regions: RegionTargets, box_beta: float
) -> dict[str, Tensor]:
    """For logits [B, P, R, classes + 1] and deltas [B, P, R, classes or 1, 4], summed over the P pairs.

    A region keeps its true class whichever class it is fused with.
    """
    samples = regions.samples
    labels = regions.labels[:, None].expand(logits.shape[:3])
    valid_labels = torch.where(samples.is_valid[:, None], labels, -1)
    if deltas.shape[3] > 1:
        rows = labels.clamp(max=deltas.shape[3] - 1)
        deltas = deltas.gather(3, rows[..., None, None].expand(-1, -1, -1, 1, 4))
    deltas = deltas.squeeze(3) * samples.is_positive[:, None, :, None]
    class_loss = F.cross_entropy(
        logits.flatten(0, 2), valid_labels.flatten(), ignore_index=-1, reduction="sum"
    )
    box_loss = F.smooth_l1_loss(
        deltas, regions.deltas[:, None].expand_as(deltas), reduction="sum", beta=box_beta
    )
    normaliser = compute_loss_normaliser(samples.is_valid.sum())
    return {"class": class_loss / normaliser, "box": box_loss / normaliser}
