"""Dense proposals, classified by prototypes of the frozen features: for a few boxes and a CPU.

This is not a published method. It is what `fit` trains, so it must work without any base training:

1. A class-agnostic FCOS head proposes boxes. Every cell inside a true box trains it, not a few anchors.
2. A small MLP over each box and its margin regresses the box. It also trains on jittered true boxes.
3. The regressed box is classified by its mean frozen feature, with prototypes that start as the class means.
"""

import math
from dataclasses import replace
from typing import Annotated, ClassVar, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from fsodbench.errors import StudyError
from fsodbench.methods import boxes as box_ops
from fsodbench.methods.backbones.base import Backbone
from fsodbench.methods.backbones.frozen import FrozenPyramid
from fsodbench.methods.contract import (
    Batch,
    BoxBatch,
    FewShotDetector,
    Images,
    Make,
    Memory,
    Pyramid,
    StageSpec,
    Support,
    Targets,
)
from fsodbench.methods.fcos import dense
from fsodbench.methods.fcos.head import Towers
from fsodbench.methods.fcos.targets import assign_cells, compute_size_ranges
from fsodbench.methods.ops.constants import get_constant
from fsodbench.methods.ops.normaliser import compute_loss_normaliser
from fsodbench.methods.ops.padding import gather_rows
from fsodbench.methods.ops.random import draw_normal, draw_uniform
from fsodbench.methods.ops.roi_align import roi_align
from fsodbench.methods.proto.class_statistics import ClassStatistics
from fsodbench.methods.proto.ignore_regions import IgnoreMask
from fsodbench.methods.proto.postprocessing import apply_box_voting, apply_soft_nms
from fsodbench.methods.proto.size_prior import SizePrior
from fsodbench.methods.rcnn.regions import pool_with_margin
from fsodbench.methods.registry import Method, register, register_method

_Fraction = Annotated[float, Field(ge=0, lt=1)]
_BINS = 4
_SPAN_CELLS = 10
_REACH_STRIDES = 6
_DELTA_UNIT = 0.2
_JITTER = (0.15, 0.15, 0.3, 0.3)  # Of the centre, in sides, and of the sides' logarithms.
# A box between these two IoUs is regressed, but is classified neither as its class nor as background.
_REGRESSION_IOU = 0.3
_POSITIVE_IOU = 0.5
_PROPOSAL_THRESHOLD = 0.005
_PROPOSAL_NMS_IOU = 0.6
_CANDIDATES_PER_PROPOSAL = 8
_VOTING_IOU = 0.6


@register("detector", "proto")
class ProtoRCNN(FewShotDetector):
    """A step samples `samples` boxes in each image: `jittered` copies of true boxes, then the best proposals.

    `judge` adds an IoU head and box voting. With `remember`, base training stores class means and a metric
    for the prototypes, and ignores the fraction `doubt` of each image that is most similar to those classes,
    because unlabelled novel objects are there. `soft_nms` also lowers the scores of the boxes that survive
    suppression by their overlap. `size_prior` is the exponent of `SizePrior` in a score.
    """

    revision = 4
    slots = ("backbone", "detector")
    selects_proposals_by_nms = True
    inference_settings = ("score_threshold", "nms_iou", "soft_nms")
    stored_names: ClassVar = {"box_regressor": "mover", "iou_head": "judge"}
    uses_support = False

    def __init__(
        self,
        backbone: Backbone,
        classes: int,
        *,
        width: PositiveInt = 48,
        hidden: PositiveInt = 128,
        samples: PositiveInt = 48,
        jittered: PositiveInt = 16,
        sharpness: PositiveFloat = 10.0,
        dropout: _Fraction = 0.1,
        judge: bool = False,
        remember: bool = False,
        doubt: _Fraction = 0.25,
        score_threshold: float = 0.02,
        nms_iou: float = 0.4,
        soft_nms: bool = False,
        size_prior: NonNegativeFloat = 0.0,
    ) -> None:
        super().__init__()
        if not isinstance(backbone, FrozenPyramid):
            raise StudyError('The proto detector needs backbone.kind = "frozen".')
        self.backbone = backbone
        self.samples = samples
        self.jittered = jittered
        self.sharpness = sharpness
        self.dropout = dropout
        self.ignore_fraction = doubt
        self.score_threshold = score_threshold
        self.nms_iou = nms_iou
        self.soft_nms = soft_nms
        self.is_base_stage = True
        self.narrow = nn.Conv2d(backbone.channels, width, 1)
        self.proposer = Towers(
            width, backbone.strides, width=width, kernels=(3,), groups=0, stride_units=True
        )
        self.layout = nn.Sequential(
            nn.Linear((_BINS + 2) ** 2 * width, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()
        )
        self.box_regressor = nn.Linear(hidden, 4)
        nn.init.normal_(self.box_regressor.weight, std=0.001)
        nn.init.zeros_(self.box_regressor.bias)
        self.iou_head = nn.Linear(hidden, 1) if judge else None
        self.statistics = ClassStatistics(classes, backbone.principal) if remember else None
        self.size_prior = SizePrior(classes, size_prior) if size_prior else None
        # The last row of each is the background's.
        self.prototypes = nn.Parameter(0.1 * torch.randn(classes + 1, backbone.principal))
        self.layout_rows = nn.Parameter(torch.zeros(classes + 1, 1 + hidden))

    @property
    def proposals(self) -> int:
        return 2 * self.max_detections

    @classmethod
    def assemble(cls, make: Make, classes: int) -> Self:
        detector: Self = make("detector", make("backbone"), classes)
        return detector

    def _get_frozen_maps(self, levels: Pyramid) -> tuple[Tensor, int]:
        """The middle level's principal components, which no training changes, and their stride."""
        middle = len(levels) // 2
        return levels[middle].detach()[:, : self.backbone.principal], self.backbone.strides[middle]

    def _pool_content(self, levels: Pyramid, boxes: Tensor) -> Tensor:
        """[B, R, C]: each box's mean principal components, as a unit vector."""
        maps, stride = self._get_frozen_maps(levels)
        return F.normalize(
            roi_align([maps], (stride,), boxes, None, 1).float().view(*boxes.shape[:2], -1), dim=2
        )

    def _pool_layout(self, narrowed: Pyramid, boxes: Tensor) -> Tensor:
        layout: Tensor = self.layout(
            pool_with_margin(narrowed, self.backbone.strides, boxes, _BINS, _SPAN_CELLS).flatten(2)
        )
        return layout

    def _regress_boxes(self, layout: Tensor, boxes: Tensor) -> Tensor:
        return box_ops.decode_deltas(self.box_regressor(layout).float() * _DELTA_UNIT, boxes)

    def _compute_logits(self, content: Tensor, layout: Tensor) -> Tensor:
        content = content if self.statistics is None else self.statistics(content)
        layout_logits = F.linear(layout, self.layout_rows[:, 1:], self.layout_rows[:, 0])
        return self.sharpness * F.linear(content, self.prototypes).float() + layout_logits.float()

    @torch.no_grad()
    def _propose_regions(self, narrowed: Pyramid, extents: Tensor, limit: int) -> BoxBatch:
        label = get_constant((0,), extents.device, torch.long)
        cells = box_ops.concatenate_boxes(
            [
                dense.decode_level(self.proposer, maps, level, _PROPOSAL_THRESHOLD, label)
                for level, maps in enumerate(narrowed)
            ]
        )
        boxes = box_ops.clip_boxes(cells.boxes, extents)
        scores = box_ops.mask_scores(cells.scores, (boxes[..., 2:] > boxes[..., :2] + 1).all(dim=2))
        candidates = box_ops.select_top_boxes(
            BoxBatch(boxes, scores, cells.labels), _CANDIDATES_PER_PROPOSAL * limit
        )
        return box_ops.suppress_boxes(candidates, _PROPOSAL_NMS_IOU, limit, by_label=False)

    def _sample_boxes(self, proposals: BoxBatch, targets: Targets) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Boxes [B, S, 4], and for each [B, S]: its best object's index, their IoU, and its validity."""
        object_counts = targets.count_objects()
        choices, amplitudes = draw_uniform(targets.seeds, "jitter", 2 * self.jittered).chunk(2, dim=1)
        noise = draw_normal(targets.seeds, "noise", 4 * self.jittered).view(len(targets), -1, 4)
        deltas = noise * get_constant(_JITTER, noise.device) * (0.3 + 1.2 * amplitudes[..., None])
        jittered = box_ops.decode_deltas(deltas, gather_rows(targets.boxes, (choices * object_counts).long()))
        boxes = torch.cat([jittered, proposals.boxes], dim=1)
        is_valid = torch.cat([(object_counts > 0).expand_as(choices), proposals.is_valid], dim=1)
        ious, objects = box_ops.compute_pairwise_iou(targets.boxes, boxes).max(dim=1)
        is_valid &= box_ops.compute_pairwise_iou(targets.ignored, boxes).amax(dim=1) < ious.clamp(
            min=_REGRESSION_IOU
        )
        rows = is_valid.int().argsort(descending=True, stable=True)[:, : self.samples]
        return (
            gather_rows(boxes, rows),
            objects.gather(1, rows),
            ious.gather(1, rows),
            is_valid.gather(1, rows),
        )

    @torch.no_grad()
    def _update_statistics(self, statistics: ClassStatistics, levels: Pyramid, batch: Batch) -> IgnoreMask:
        """Add the batch's objects to the class means. Returns the regions that resemble those means."""
        boxes = batch.targets.boxes
        statistics.add_vectors(
            self._pool_content(levels, boxes).flatten(0, 1), batch.targets.labels.flatten()
        )
        maps, stride = self._get_frozen_maps(levels)
        return IgnoreMask.from_similarity(
            maps, stride, statistics.sums, boxes, batch.images.extents, self.ignore_fraction
        )

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        targets, extents, strides = batch.targets, batch.images.extents, self.backbone.strides
        levels = self.backbone(batch.images)
        is_kept = draw_uniform(targets.seeds, "dropout", self.backbone.channels) >= self.dropout
        channel_scales = (is_kept / (1 - self.dropout)).to(levels[0].dtype)[..., None, None]
        narrowed = [self.narrow(x * channel_scales).relu() for x in levels]
        cells = assign_cells(
            narrowed, strides, compute_size_ranges(strides, _REACH_STRIDES), targets, extents
        )
        proposals = self._propose_regions(narrowed, extents, 2 * self.samples)
        if self.statistics is not None and self.is_base_stage:
            ignore_mask = self._update_statistics(self.statistics, levels, batch)
            cells = ignore_mask.mask_cells(cells)
            proposals = ignore_mask.mask_proposals(proposals)
        losses = dense.compute_losses(
            self.proposer, narrowed, cells, targets.boxes, torch.zeros_like(targets.labels), balanced=True
        )

        boxes, objects, ious, is_valid = self._sample_boxes(proposals, targets)
        is_regressed = is_valid & (ious >= _REGRESSION_IOU)
        is_classified = is_valid & (~is_regressed | (ious >= _POSITIVE_IOU))
        labels = torch.where(is_regressed, targets.labels.gather(1, objects), len(self.prototypes) - 1)
        layout = self._pool_layout(narrowed, boxes)
        logits = self._compute_logits(self._pool_content(levels, boxes), layout)
        class_losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(
            labels
        )
        box_losses = box_ops.compute_giou_loss(
            self._regress_boxes(layout, boxes), gather_rows(targets.boxes, objects)
        )
        normaliser = compute_loss_normaliser(is_valid.sum())
        losses["region_class"] = (class_losses * is_classified).sum() / normaliser
        losses["region_box"] = (
            2 * (box_losses * is_regressed).sum() / compute_loss_normaliser(is_regressed.sum())
        )
        if self.iou_head is not None:
            iou_logits = self.iou_head(layout).squeeze(2).float()
            iou_targets = (2 * ious - 0.5).clamp(0, 1)
            iou_loss = F.binary_cross_entropy_with_logits(
                iou_logits, iou_targets, is_valid.float(), reduction="sum"
            )
            losses["region_iou"] = 2 * iou_loss / normaliser
        return losses

    @torch.no_grad()
    def add_classes(self, support: Support) -> None:
        """Every class restarts from its mean, or the trained base rows would outscore the novel ones."""
        features = self.backbone.encode(support)
        base_count = len(self.prototypes) - 1
        shots = self._pool_content(
            [x.flatten(0, 1) for x in features.levels], features.boxes.reshape(-1, 1, 4)
        )
        shots = shots.view(*features.boxes.shape[:2], -1)
        means = F.normalize(shots.mean(dim=1), dim=1)
        if self.statistics is not None:
            self.statistics.add_shots(shots)
            means = self.statistics(self.statistics.sums)
        if self.size_prior is not None:
            self.size_prior.fit_sizes(support)
        mean_row = self.layout_rows[:-1].sum(dim=0) / max(1, base_count)
        self.prototypes = nn.Parameter(F.pad(means, (0, 0, 0, 1)))
        self.layout_rows = nn.Parameter(torch.cat([mean_row.expand(len(means), -1), self.layout_rows[-1:]]))
        self.is_base_stage = False

    def start_stage(self, stage: StageSpec) -> None:
        self.is_base_stage = stage.data == "base"

    def detect(self, images: Images, memory: Memory) -> BoxBatch:
        levels = self.backbone(images)
        narrowed = [self.narrow(x).relu() for x in levels]
        proposals = self._propose_regions(narrowed, images.extents, self.proposals)
        boxes = self._regress_boxes(self._pool_layout(narrowed, proposals.boxes), proposals.boxes)
        layout = self._pool_layout(narrowed, boxes)
        logits = self._compute_logits(self._pool_content(levels, boxes), layout)
        factors = [logits.softmax(dim=2)[..., memory.labels], proposals.scores.clamp(min=0)[..., None]]
        factors += [] if self.iou_head is None else [self.iou_head(layout).float().sigmoid()]
        scores = math.prod(factors[1:], start=factors[0]) ** (1 / len(factors))
        if self.size_prior is not None:
            scores = scores * self.size_prior(boxes)[..., memory.labels]

        boxes = box_ops.restore_original_pixels(boxes, images)
        ways = torch.arange(len(memory.labels), device=boxes.device)
        scores = box_ops.mask_scores(scores, proposals.is_valid[..., None])
        candidates = box_ops.flatten_classes(boxes[:, :, None], scores, ways, self.score_threshold)
        detections = box_ops.suppress_boxes(candidates, self.nms_iou, self.max_detections)
        if self.iou_head is not None:
            detections = apply_box_voting(
                detections, boxes, candidates.scores.clamp(min=0).view_as(scores), _VOTING_IOU
            )
        if self.soft_nms:
            detections = apply_soft_nms(detections)
        return replace(detections, labels=memory.labels[detections.labels])


register_method(
    Method("proto_rcnn", detector="proto", settings={"detector": {"judge": True, "remember": True}})
)
