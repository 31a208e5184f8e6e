"""MaskProto: SAM 2's masks and a COCO detector's boxes, scored against DINOv2 prototypes.

This is not a published method. It takes no gradient step: `fit_shots` solves for everything, in three passes.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Annotated, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from fsodbench.methods import boxes as box_ops
from fsodbench.methods.contract import BoxBatch, FewShotDetector, Images, Make, Memory, Support, Target
from fsodbench.methods.foundation import cues
from fsodbench.methods.foundation.backbone import RECIPES, FoundationBackbone, require_foundation_backbone
from fsodbench.methods.foundation.candidates import Candidates, find_candidates
from fsodbench.methods.foundation.class_model import ClassModel, Regions, Shots, pool_layouts
from fsodbench.methods.foundation.masks import segment_boxes
from fsodbench.methods.foundation.pooling import compute_containment
from fsodbench.methods.foundation.trunk import FoundationOutputs
from fsodbench.methods.ops.backend import disable_autocast
from fsodbench.methods.ops.nms import select_boxes
from fsodbench.methods.ops.structures import concatenate_tensors
from fsodbench.methods.registry import Method, register, register_method

_Fraction = Annotated[float, Field(ge=0, le=1)]
_BACKGROUND_IOU = 0.2
_BACKGROUND_CONTAINMENT = 0.3
_BACKGROUND_NMS_IOU = 0.5
_NEARBY_CONTAINMENT = 0.5


@register("detector", "mask_proto")
class MaskProto(FewShotDetector):
    """SAM is prompted with `points` cells and `boxes` of the source detector in each image.

    Only the `background_fraction` of a shot image's unlabelled candidates that least resemble a class are
    background. A detection's score falls by up to `part_penalty` for lying in a better one of its class, and
    by up to `group_penalty` for containing one.
    """

    slots = ("backbone", "detector")
    stages = ()
    inference_settings = ("score_threshold", "nms_iou", "part_penalty", "group_penalty")
    uses_support = False
    is_deterministic = True
    cue_weights: Tensor

    def __init__(
        self,
        backbone: FoundationBackbone,
        classes: int,
        *,
        points: PositiveInt = 48,
        boxes: NonNegativeInt = 24,
        background_fraction: _Fraction = 0.5,
        score_threshold: float = 0.0,
        nms_iou: _Fraction = 0.45,
        part_penalty: _Fraction = 0.3,
        group_penalty: _Fraction = 0.7,
    ) -> None:
        super().__init__()
        self.backbone = require_foundation_backbone(backbone)
        self.point_count = points
        self.box_count = boxes
        self.background_fraction = background_fraction
        self.score_threshold = score_threshold
        self.nms_iou = nms_iou
        self.part_penalty = part_penalty
        self.group_penalty = group_penalty
        self.class_model = ClassModel(classes, backbone.channels)
        self.register_buffer("cue_weights", cues.create_weights())

    @classmethod
    def assemble(cls, make: Make, classes: int) -> Self:
        detector: Self = make("detector", make("backbone"), classes)
        return detector

    @property
    def proposals(self) -> int:
        return 3 * self._point_limit + 2 * self.box_count

    @property
    def _point_limit(self) -> int:
        """`points`, raised in proportion where the runner allows more detections for dense images."""
        return self.point_count * max(self.max_detections, 100) // 100

    def add_classes(self, support: Support) -> None:
        self.class_model = ClassModel(len(support.labels), self.backbone.channels).to(self.cue_weights.device)
        self.cue_weights = cues.create_weights().to(self.cue_weights.device)

    def fit_shots(self, examples: Iterable[tuple[Images, Target]]) -> None:
        model = self.class_model
        with disable_autocast(self.cue_weights.device):
            model.fit_whitening(outputs.cells for outputs, _ in self.backbone.encode_examples(examples))
            shots, foreground_products = self._measure_shots(examples)
            model.fit_classes(shots, foreground_products)
            # The discriminants are still zero here, so the adaptation ignores that cue, which fits the shots.
            unlabelled, nearby_cues, qualities = concatenate_tensors(list(self._measure_candidates(examples)))
            model.fit_discriminants(shots, unlabelled, self.background_fraction)
            self.cue_weights = cues.adapt_weights(self.cue_weights, nearby_cues, qualities, len(shots.labels))

    def _measure_shots(self, examples: Iterable[tuple[Images, Target]]) -> tuple[Shots, Tensor]:
        parts = []
        foreground_products = torch.zeros_like(self.class_model.whitening)
        for outputs, target in self.backbone.encode_examples(examples):
            if len(target.labels):
                cells = self.class_model.whiten_cells(outputs)
                masks = segment_boxes(self.backbone.trunk.segmenter, outputs, target.boxes)
                regions = Regions.measure(outputs, cells, masks, target.boxes)
                mask_log_sides = outputs.measure_sides(masks.boxes).clamp(min=0.01).log().mean(dim=1)
                layouts = pool_layouts(outputs, cells, target.boxes)
                parts.append(Shots(regions, target.labels, layouts, mask_log_sides))
                cell_weights = F.normalize(masks.coverage, p=1, dim=1).sum(dim=0)
                foreground_products += cells.T * cell_weights @ cells
        return concatenate_tensors(parts), foreground_products

    def _measure_candidates(
        self, examples: Iterable[tuple[Images, Target]]
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each image's unlabelled candidates' vectors, and the cues and qualities of those near a shot."""
        for outputs, target in self.backbone.encode_examples(examples):
            candidates, regions, all_cues = self.describe_candidates(outputs)
            boxes = candidates.masks.boxes
            # The empty box overlaps nothing, and lets an image without labels take the same path.
            known = F.pad(torch.cat([target.boxes, target.ignored]), (0, 0, 0, 1))
            ious = box_ops.compute_pairwise_iou(boxes, known)
            areas, known_areas = (box_ops.compute_areas(x) for x in (boxes[:, None], known))
            intersections = ious * (areas + known_areas) / (1 + ious)
            is_overlapping = (ious >= _BACKGROUND_IOU) | (intersections >= _BACKGROUND_CONTAINMENT * areas)
            scores = box_ops.mask_scores(
                candidates.masks.predicted_ious, candidates.is_valid & ~is_overlapping.any(dim=1)
            )
            (kept,) = select_boxes(boxes[None], scores[None], None, _BACKGROUND_NMS_IOU, len(boxes))

            best_ious, nearest = ious.max(dim=1)
            is_nearby = (intersections > _NEARBY_CONTAINMENT * areas.minimum(known_areas)).any(dim=1)
            is_nearby &= candidates.is_valid & (nearest < len(target.labels))
            nearby_cues = all_cues[is_nearby, target.labels[nearest[is_nearby]]]
            yield regions.vectors[kept[kept >= 0]], nearby_cues, cues.compute_quality(best_ious[is_nearby])

    def describe_candidates(self, outputs: FoundationOutputs) -> tuple[Candidates, Regions, Tensor]:
        """An image's candidates, their measurements and their cues [R, N, cues]."""
        model = self.class_model
        cells = model.whiten_cells(outputs)
        candidates = find_candidates(
            self.backbone.trunk.segmenter,
            outputs,
            cells @ model.prototypes.T,
            model.log_sides.exp(),
            self._point_limit,
            self.box_count,
        )
        regions = Regions.measure(outputs, cells, candidates.masks, candidates.masks.boxes)
        return candidates, regions, cues.compute_cues(model, outputs, cells, candidates, regions)

    def select_detections(self, candidates: Candidates, scores: Tensor, labels: Tensor) -> BoxBatch:
        """The detections of one image, from its candidates' `scores` [R, N] for the N `labels`."""
        boxes, count = candidates.masks.boxes, len(labels)
        corrections = self.class_model.box_corrections[labels] * ~candidates.has_detector_box[:, None]
        deltas = F.pad(corrections[..., None].expand(-1, -1, 2), (2, 0))
        class_boxes = box_ops.decode_deltas(deltas, boxes[:, None]).clamp(0, 1).flatten(0, 1)
        is_kept = candidates.is_valid[:, None] & (scores > self.score_threshold)
        scores = box_ops.mask_scores(scores, is_kept).flatten()
        flat_labels = labels.repeat(len(boxes))
        limit = min(self.max_detections, len(scores))
        (kept,) = select_boxes(class_boxes[None], scores[None], flat_labels[None], self.nms_iou, limit)
        rows = kept.clamp(min=0)

        containment = compute_containment(candidates.masks.coverage[rows // count])
        is_better = (flat_labels[rows, None] == flat_labels[rows]).tril(-1)
        factors = (1 - self.part_penalty * (containment * is_better).amax(dim=1)) * (
            1 - self.group_penalty * (containment.T * is_better).amax(dim=1)
        )
        scores, order = box_ops.mask_scores(scores[rows] * factors, kept >= 0).sort(
            descending=True, stable=True
        )
        return BoxBatch(class_boxes[rows[order]][None], scores[None], flat_labels[rows[order]][None])

    def detect(self, images: Images, memory: Memory) -> BoxBatch:
        parts = []
        for outputs in self.backbone(images):
            with disable_autocast(images.extents.device):
                candidates, _, all_cues = self.describe_candidates(outputs)
                scores = (all_cues @ self.cue_weights + cues.BIAS).sigmoid()[:, memory.labels]
                parts.append(self.select_detections(candidates, scores, memory.labels))
        detections = concatenate_tensors(parts)
        return replace(detections, boxes=detections.boxes * images.original_extents.repeat(1, 2)[:, None])


register_method(Method("mask_proto", detector="mask_proto", recipes=RECIPES))
