"""The P classes that each query is paired with in training, and the head's losses over those pairs."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from fsodbench.methods.contract import Targets
from fsodbench.methods.ops.normaliser import compute_loss_normaliser
from fsodbench.methods.ops.random import draw_uniform
from fsodbench.methods.rcnn.sampling import Samples, draw_pairs


def draw_contrastive_ways(targets: Targets, labels: Tensor, negative_count: int) -> Tensor:
    """[B, P] distinct indices into `labels`: the class of one object, then classes absent from the image.

    Classes that are present follow only if too few are absent.
    """
    positive = draw_pairs(targets, labels, "class_specific")
    is_present = (targets.labels[..., None] == labels).any(dim=1)
    priorities = (draw_uniform(targets.seeds, "negatives", len(labels)) + ~is_present).scatter(1, positive, 0)
    return torch.cat([positive, priorities.topk(min(negative_count, len(labels) - 1)).indices], dim=1)


def restrict_positives(samples: Samples, targets: Targets, labels: Tensor) -> Samples:
    """Samples on objects of other classes than each image's entry of `labels` [B] become negatives."""
    is_own_class = targets.labels.gather(1, samples.objects) == labels[:, None]
    return replace(samples, is_positive=samples.is_positive & is_own_class)


def select_hardest(losses: Tensor, is_eligible: Tensor, counts: Tensor) -> Tensor:
    """A mask [B, R] of each image's `counts` [B, 1] eligible rows with the highest `losses`."""
    order = torch.where(is_eligible, losses.detach(), -1.0).argsort(dim=1, descending=True, stable=True)
    return is_eligible & (order.argsort(dim=1) < counts)


def compute_pair_losses(
    logits: Tensor, box_errors: Tensor, is_positive: Tensor, is_valid: Tensor, *, max_negatives: int
) -> dict[str, Tensor]:
    """The means over images, for logits [B, P, R, 2] and delta errors [B, P, R, 4]. Pair 0 is the positive.

    An image's class loss covers its F positives, the hardest min(2 F, `max_negatives`) negatives of the
    positive pair, and at most F of the other pairs. Each of those two counts is at least 1.
    """
    region_count = logits.shape[2]
    logits, box_errors, is_positive, is_valid = (
        x.flatten(1, 2) for x in (logits, box_errors, is_positive, is_valid)
    )
    losses = F.cross_entropy(logits.mT, (~is_positive).long(), reduction="none")  # [B, P * R]
    is_first_pair = torch.arange(losses.shape[1], device=losses.device) < region_count
    is_negative = is_valid & ~is_positive
    positive_counts = is_positive.sum(dim=1, keepdim=True)
    is_selected = (
        is_positive
        | select_hardest(losses, is_negative & is_first_pair, (2 * positive_counts).clamp(1, max_negatives))
        | select_hardest(losses, is_negative & ~is_first_pair, positive_counts.clamp(1, max_negatives))
    )
    class_losses = (losses * is_selected).sum(dim=1) / is_selected.sum(dim=1).clamp(min=1)
    box_losses = (box_errors.abs().sum(dim=2) * is_positive).sum(dim=1) / is_valid.sum(dim=1).clamp(min=1)
    image_count = compute_loss_normaliser(torch.ones_like(class_losses).sum())
    return {"class": class_losses.sum() / image_count, "box": box_losses.sum() / image_count}
