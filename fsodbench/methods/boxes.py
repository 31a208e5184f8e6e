"""Box arithmetic that all detectors use. Boxes are `xyxy`, and leading axes broadcast."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fsodbench.methods.batches import BoxBatch, Images
from fsodbench.methods.ops.nms import select_boxes
from fsodbench.methods.ops.padding import gather_rows

_MAX_LOG_RATIO = math.log(1000 / 16)
_MIN_AREA = 1e-7


def _split_boxes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Centres and sides."""
    low, high = boxes.chunk(2, dim=-1)
    return torch.lerp(low, high, 0.5), high - low


def encode_deltas(boxes: Tensor, references: Tensor) -> Tensor:
    """(dx, dy, log w, log h) that map each reference to its box."""
    centres, sides = _split_boxes(boxes)
    origins, units = _split_boxes(references)
    return torch.cat([(centres - origins) / units, (sides / units).log()], dim=-1)


def decode_deltas(deltas: Tensor, references: Tensor) -> Tensor:
    origins, units = _split_boxes(references)
    shifts, log_ratios = deltas.chunk(2, dim=-1)
    centres = torch.addcmul(origins, shifts, units)
    # Clamped on both sides, as in MMDetection; torchvision clamps only from above.
    sides = units * log_ratios.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()
    return torch.cat([centres.sub(sides, alpha=0.5), centres.add(sides, alpha=0.5)], dim=-1)


def clip_boxes(boxes: Tensor, extents: Tensor) -> Tensor:
    """Boxes [B, R, 4] limited to their images' widths and heights [B, 2]."""
    corners: Tensor = boxes.unflatten(-1, (2, 2))
    return corners.clamp(min=0).minimum(extents[:, None, None]).flatten(-2)


def compute_areas(boxes: Tensor) -> Tensor:
    width, height = (boxes[..., 2:] - boxes[..., :2]).unbind(dim=-1)
    return width * height


def compute_pairwise_iou(first: Tensor, second: Tensor) -> Tensor:
    """[..., M, 4], [..., R, 4] -> [..., M, R]. An empty box has an IoU of 0 with every box."""
    # With the coordinates on a leading axis, every product below reads contiguous memory.
    first, second = first.mT[..., None], second.mT.contiguous()[..., None, :]
    sides = (
        first[..., 2:, :, :]
        .minimum(second[..., 2:, :, :])
        .sub_(first[..., :2, :, :].maximum(second[..., :2, :, :]))
    )
    intersection = torch.mul(*sides.clamp_(min=0).unbind(dim=-3))
    areas = [torch.mul(*(x[..., 2:, :, :] - x[..., :2, :, :]).unbind(dim=-3)) for x in (first, second)]
    return intersection.div_((areas[0].clamp_(min=_MIN_AREA) + areas[1]).sub_(intersection))


def compute_giou_loss(first: Tensor, second: Tensor) -> Tensor:
    """One less the generalised IoU of each pair of boxes (Rezatofighi et al., 2019)."""
    lower, upper = first.minimum(second), first.maximum(second)
    intersection = torch.mul(*(lower[..., 2:] - upper[..., :2]).clamp(min=0).unbind(dim=-1))
    hull = torch.mul(*(upper[..., 2:] - lower[..., :2]).unbind(dim=-1))
    union = compute_areas(first) + compute_areas(second) - intersection
    return 1 - intersection / (union + _MIN_AREA) + (hull - union) / (hull + _MIN_AREA)


def mask_scores(scores: Tensor, is_valid: Tensor) -> Tensor:
    """The scores, with the padding value of a `BoxBatch` where they are not valid."""
    return torch.where(is_valid, scores, -torch.inf)


def suppress_boxes(candidates: BoxBatch, max_iou: float, limit: int, *, by_label: bool = True) -> BoxBatch:
    """At most `limit` survivors of non-maximum suppression in each image, by descending score."""
    limit = min(limit, candidates.scores.shape[1])
    groups = candidates.labels if by_label else None
    kept = select_boxes(candidates.boxes.detach(), candidates.scores.detach(), groups, max_iou, limit)
    rows = kept.clamp(min=0)
    scores = mask_scores(candidates.scores.gather(1, rows), kept >= 0)
    return BoxBatch(gather_rows(candidates.boxes, rows), scores, candidates.labels.gather(1, rows))


def restore_original_pixels(boxes: Tensor, images: Images) -> Tensor:
    """Boxes [B, R, 4] clipped to their resized images, and then scaled to the original ones."""
    return (
        clip_boxes(boxes, images.extents) / (images.extents / images.original_extents).repeat(1, 2)[:, None]
    )


def postprocess_detections(candidates: BoxBatch, images: Images, nms_iou: float, limit: int) -> BoxBatch:
    """Return to original pixels, suppress within each class, and keep the best `limit`."""
    boxes = restore_original_pixels(candidates.boxes, images)
    return suppress_boxes(BoxBatch(boxes, candidates.scores, candidates.labels), nms_iou, limit)


def flatten_classes(boxes: Tensor, scores: Tensor, labels: Tensor, threshold: float) -> BoxBatch:
    """Candidates from each region's boxes [B, R, N or 1, 4] and scores [B, R, N], for the N `labels`."""
    return BoxBatch(
        boxes.expand(*scores.shape, 4).flatten(1, 2),
        mask_scores(scores, scores > threshold).flatten(1),
        labels.expand(scores.shape).flatten(1),
    )


def concatenate_boxes(parts: Sequence[BoxBatch]) -> BoxBatch:
    """Each image's rows of all the parts."""
    if len(parts) == 1:
        return parts[0]
    columns = zip(*((part.boxes, part.scores, part.labels) for part in parts), strict=True)
    return BoxBatch(*(torch.cat(column, dim=1) for column in columns))


def select_top_boxes(candidates: BoxBatch, count: int) -> BoxBatch:
    """Each image's `count` best candidates, in any order."""
    if candidates.scores.shape[1] <= count:
        return candidates
    scores, rows = candidates.scores.topk(count, dim=1, sorted=False)
    return BoxBatch(gather_rows(candidates.boxes, rows), scores, candidates.labels.gather(1, rows))
