"""Training and decoding the dense head. Maps come as [B * N, C, H, W]: N of them for each image.

On a CPU the box tower runs only on the maps that hold a positive cell or a detection. That is exact, because
centerness is on the other tower and no layer mixes maps.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from fsodbench.methods.boxes import compute_giou_loss, mask_scores
from fsodbench.methods.contract import BoxBatch, Pyramid
from fsodbench.methods.fcos import targets
from fsodbench.methods.fcos.head import Towers
from fsodbench.methods.ops.backend import get_backend
from fsodbench.methods.ops.constants import get_constant
from fsodbench.methods.ops.normaliser import compute_loss_normaliser
from fsodbench.methods.ops.padding import gather_rows

_FOCAL_ALPHA = 0.25  # Its gamma is 2.


def _regress_distances(head: Towers, maps: Tensor, level: int, is_needed: Tensor) -> Tensor:
    """[B * N, HW, 4]; valid only in maps that have a needed cell [B * N, HW]."""
    return get_backend().apply_to_rows(
        partial(head.regress_distances, level=level), maps, is_needed.any(dim=1)
    )


def compute_balanced_weights(assigned: Tensor, object_count: int) -> Tensor:
    """Weights [B, T] under which an image's objects count equally. Their mean over positive cells is 1."""
    objects, is_positive = assigned.clamp(min=0), (assigned >= 0).float()
    cell_counts = is_positive.new_zeros(len(objects), object_count).scatter_add_(1, objects, is_positive)
    totals = cell_counts.sum(dim=1, keepdim=True)
    weights = totals / ((cell_counts > 0).sum(dim=1, keepdim=True) * cell_counts).clamp(min=1)
    return is_positive * weights.gather(1, objects)


def compute_losses(
    head: Towers,
    levels: Pyramid,
    cells: targets.CellTargets,
    boxes: Tensor,
    object_ways: Tensor,
    balanced: bool,
) -> dict[str, Tensor]:
    """`object_ways` [B, M] says which of its image's N maps must detect each of `boxes` [B, M, 4].

    Every positive cell counts equally or, if `balanced`, every object of an image does.
    """
    image_count = len(boxes)
    way_count = len(levels[0]) // image_count
    cell_ways = object_ways.gather(1, cells.assigned.clamp(min=0))[:, None]
    # [B, N, T]. A positive cell of one class is a negative in every other class's map.
    is_target = (cells.assigned >= 0)[:, None] & (
        cell_ways == torch.arange(way_count, device=boxes.device)[:, None]
    )
    outputs = torch.cat([head.classify_cells(maps) for maps in levels], dim=1).view(
        image_count, way_count, -1, 2
    )
    logits, centre_logits = outputs.unbind(dim=3)
    level_targets = is_target.flatten(0, 1).split([maps.shape[2:].numel() for maps in levels], dim=1)
    distances = torch.cat(
        [_regress_distances(head, maps, level, level_targets[level]) for level, maps in enumerate(levels)],
        dim=1,
    ).view(image_count, way_count, -1, 4)
    distances = distances.gather(1, cell_ways[..., None].expand(-1, -1, -1, 4)).squeeze(1)
    centre_logits = centre_logits.gather(1, cell_ways).squeeze(1)
    return compute_cell_losses(logits, is_target, centre_logits, distances, cells, boxes, balanced)


def compute_cell_losses(
    logits: Tensor,
    is_target: Tensor,
    centre_logits: Tensor,
    distances: Tensor,
    cells: targets.CellTargets,
    boxes: Tensor,
    balanced: bool,
) -> dict[str, Tensor]:
    """For `logits` and `is_target` [B, N, T], and the target map's centerness [B, T] and sides [B, T, 4]."""
    is_positive, objects = cells.assigned >= 0, cells.assigned.clamp(min=0)
    weights = compute_balanced_weights(cells.assigned, boxes.shape[1]) if balanced else is_positive.float()
    # The focal loss, in terms of the logit of the wrong answer.
    error_logits = torch.where(is_target, -logits, logits)
    class_weights = torch.where(is_positive, weights, cells.assigned != targets.UNUSED)[:, None]
    class_weights = class_weights * torch.where(is_target, _FOCAL_ALPHA, 1 - _FOCAL_ALPHA)
    class_loss = (class_weights * error_logits.sigmoid().square() * F.softplus(error_logits)).sum()

    target_distances = targets.compute_side_distances(cells.centres, gather_rows(boxes, objects))
    target_distances = torch.where(is_positive[..., None], target_distances, 1.0)
    centerness = targets.compute_centerness(target_distances)
    box_weights = centerness * weights
    signs = get_constant((-1, -1, 1, 1), boxes.device)  # Distances as a box around the origin.
    box_loss = (compute_giou_loss(distances * signs, target_distances * signs) * box_weights).sum()
    centre_loss = F.binary_cross_entropy_with_logits(centre_logits, centerness, weights, reduction="sum")
    normaliser = compute_loss_normaliser(is_positive.sum())
    return {
        "class": class_loss / normaliser,
        "box": box_loss / compute_loss_normaliser(box_weights.sum(), minimum=1e-6),
        "centerness": centre_loss / normaliser,
    }


def decode_level(head: Towers, maps: Tensor, level: int, threshold: float, labels: Tensor) -> BoxBatch:
    """One candidate for each image, class in `labels` and cell; valid above probability `threshold`."""
    probabilities, centerness = head.classify_cells(maps).sigmoid().unbind(dim=2)  # [B * N, HW]
    is_valid = probabilities > threshold
    centres = targets.compute_cell_centres((maps.shape[2], maps.shape[3]), head.strides[level], maps.device)
    boxes = targets.decode_distances(centres, _regress_distances(head, maps, level, is_valid))
    scores = mask_scores((probabilities * centerness).sqrt(), is_valid).view(len(maps) // len(labels), -1)
    cell_labels = labels[:, None].expand(-1, len(centres)).flatten().expand_as(scores)
    return BoxBatch(boxes.reshape(*scores.shape, 4), scores, cell_labels)
