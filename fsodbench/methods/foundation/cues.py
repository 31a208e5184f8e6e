"""The evidence that a candidate is a whole object of a class. Its score is a logistic function of these."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fsodbench.methods.boxes import compute_areas, compute_pairwise_iou
from fsodbench.methods.foundation.candidates import Candidates
from fsodbench.methods.foundation.class_model import ClassModel, Regions, pool_layouts
from fsodbench.methods.foundation.pooling import compute_box_weights
from fsodbench.methods.foundation.trunk import FoundationOutputs

# Each cue's weight and standard deviation, which `benchmarks/cue_weights.py` fits on four tuning datasets.
CUES = {
    "class_log_probability": (0.51, 2.17),
    "discriminant": (2.32, 0.13),
    "box_similarity": (7.19, 0.08),
    "margin_similarity": (-8.33, 0.05),
    "layout_similarity": (2.28, 0.08),
    "undersize": (-0.79, 1.00),
    "elongation_error": (-1.28, 0.37),
    "fill_error": (-1.84, 0.15),
    "source_class": (4.43, 0.09),
    "source_objectness": (0.72, 0.26),
    "has_detector_box": (-0.76, 0.33),
    "predicted_iou": (0.86, 0.31),
    "consensus": (0.81, 0.29),
    "is_truncated": (-1.00, 0.48),
}
BIAS = -5.0
# The reliability of these depends on the domain, and the shots can measure it: they fit none of them.
ADAPTED_CUES = ("source_objectness", "has_detector_box", "predicted_iou", "consensus", "is_truncated")
_ADAPTATION_PENALTY = 15.0  # In shots.
_SHARPNESS = 15.0
_MARGIN = 0.2  # In sides of the box; half a cell is added.
_NEWTON_STEPS = 20


def create_weights() -> Tensor:
    return torch.tensor([weight for weight, _ in CUES.values()])


def compute_cues(
    model: ClassModel, outputs: FoundationOutputs, cells: Tensor, candidates: Candidates, regions: Regions
) -> Tensor:
    """[R, N, cues], in the order of `CUES`."""
    masks, boxes = candidates.masks, candidates.masks.boxes
    similarities = cells @ model.prototypes.T
    margins = (boxes[:, 2:] - boxes[:, :2]) * _MARGIN + 0.5 / outputs.cell_counts
    outer_boxes = boxes + torch.cat([-margins, margins], dim=1)
    inner, outer = (compute_box_weights(x, outputs.grid) @ similarities for x in (boxes, outer_boxes))
    inner_areas, outer_areas = (compute_areas(x)[:, None] for x in (boxes, outer_boxes))
    layouts = F.normalize(pool_layouts(outputs, cells @ model.layout_basis, boxes).flatten(1), dim=1)
    is_independent = (candidates.prompts[:, None] != candidates.prompts) & candidates.is_valid
    by_class = {
        "class_log_probability": (_SHARPNESS * regions.vectors @ model.prototypes.T).log_softmax(dim=1),
        "discriminant": regions.vectors @ model.discriminants.T,
        "box_similarity": inner,
        "margin_similarity": (outer * outer_areas - inner * inner_areas) / (outer_areas - inner_areas),
        "layout_similarity": layouts @ model.layouts.T,
        "undersize": ((model.log_sides - regions.log_sides[:, None]) / model.log_side_std).clamp(0, 4),
        "elongation_error": (regions.elongations[:, None] - model.elongations).abs(),
        "fill_error": (regions.fills[:, None] - model.fills).abs(),
        "source_class": (regions.source_probabilities[:, None] * model.source_weights).amax(dim=2),
    }
    shared = {
        "source_objectness": regions.source_probabilities.amax(dim=1),
        "has_detector_box": candidates.has_detector_box,
        "predicted_iou": masks.predicted_ious,
        "consensus": (compute_pairwise_iou(boxes, boxes) * is_independent).amax(dim=1),
        "is_truncated": masks.is_truncated,
    }
    cues = by_class | {name: x.float()[:, None].expand_as(inner) for name, x in shared.items()}
    return torch.stack([cues[name] for name in CUES], dim=2)


def compute_quality(ious: Tensor) -> Tensor:
    """What a score estimates: about the fraction of COCO's IoU thresholds that a box passes."""
    return ((ious - 0.4) / 0.5).clamp(0, 1)


def fit_logistic(
    inputs: Tensor, targets: Tensor, weights: Tensor, offsets: Tensor, penalties: Tensor
) -> Tensor:
    """The coefficients [D] of weighted logistic regression with a ridge penalty, by damped Newton steps."""
    inputs, targets, weights, penalties = (x.double() for x in (inputs, targets, weights, penalties))
    coefficients = torch.zeros_like(penalties)
    for _ in range(_NEWTON_STEPS):
        probabilities = (inputs @ coefficients + offsets).sigmoid()
        gradient = inputs.T @ (weights * (probabilities - targets)) + penalties * coefficients
        hessian = inputs.T * (weights * probabilities * (1 - probabilities)) @ inputs + penalties.diag()
        step = torch.linalg.solve(hessian, gradient)
        coefficients -= step / step.abs().max().clamp(min=1)
    return coefficients.float()


def adapt_weights(weights: Tensor, cues: Tensor, qualities: Tensor, shot_count: int) -> Tensor:
    """`weights`, with those of `ADAPTED_CUES` refitted on the `cues` [S, cues] of candidates near shots."""
    if not qualities.any():
        return weights
    columns = [list(CUES).index(name) for name in ADAPTED_CUES]
    deviations = cues.new_tensor([CUES[name][1] for name in ADAPTED_CUES])
    centred = cues - cues.mean(dim=0)
    changes = fit_logistic(
        F.pad(centred[:, columns] / deviations, (0, 1), value=1.0),
        qualities,
        (shot_count / qualities.sum()).expand_as(qualities),
        centred @ weights,
        cues.new_tensor([_ADAPTATION_PENALTY] * len(columns) + [1e-3]),
    )
    return weights.index_add(0, weights.new_tensor(columns).long(), changes[:-1] / deviations)
