"""A binary Faster R-CNN that runs once for each class (Fan et al., 2020). It has no per-class weights."""

from dataclasses import dataclass
from typing import Self

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from fsodbench.errors import StudyError
from fsodbench.methods.backbones.base import Backbone
from fsodbench.methods.boxes import (
    concatenate_boxes,
    decode_deltas,
    flatten_classes,
    mask_scores,
    postprocess_detections,
)
from fsodbench.methods.conditioned import pairs
from fsodbench.methods.conditioned.regions import MapStage
from fsodbench.methods.conditioned.relation import RelationHead
from fsodbench.methods.conditioned.rpn import ConditionedRPN
from fsodbench.methods.contract import (
    Batch,
    BoxBatch,
    FewShotDetector,
    Images,
    Make,
    Memory,
    Pyramid,
    Support,
)
from fsodbench.methods.ops.backend import get_backend
from fsodbench.methods.ops.constants import get_constant
from fsodbench.methods.ops.padding import gather_rows
from fsodbench.methods.ops.roi_align import roi_align
from fsodbench.methods.ops.structures import repeat_images
from fsodbench.methods.rcnn.head import DELTA_UNITS
from fsodbench.methods.rcnn.region_targets import sample_region_targets
from fsodbench.methods.registry import register

_POSITIVE_FRACTION = 0.5
_POSITIVE_IOU = 0.5


@dataclass(frozen=True)
class PairFeatures:
    """B images, each paired with one class."""

    levels: Pyramid
    prototypes: Tensor  # [B, levels, C], for the RPN.
    support_maps: Tensor  # [B, 1, ...], for `compute_region_maps`.


@register("detector", "conditioned_rcnn")
class ConditionedRCNN(FewShotDetector):
    """Training pairs each query with a class that it shows and `negatives` others, on `samples` regions each.

    The RPN's `proposals` are for each class.
    """

    slots = ("backbone", "rpn", "regions", "head", "detector")
    inference_settings = ("score_threshold", "nms_iou")
    selects_proposals_by_nms = True

    def __init__(
        self,
        backbone: Backbone,
        rpn: ConditionedRPN,
        regions: MapStage,
        head: RelationHead,
        *,
        negatives: NonNegativeInt = 1,
        samples: PositiveInt = 128,
        score_threshold: float = 0.0,
        nms_iou: float = 0.5,
    ) -> None:
        super().__init__()
        if not isinstance(rpn, ConditionedRPN):
            raise StudyError(f'{type(self).__name__} needs rpn.kind = "conditioned".')
        if not isinstance(regions, MapStage):
            raise StudyError(f'{type(self).__name__} needs regions that have maps, such as "pooled_maps".')
        self.backbone = backbone
        self.rpn = rpn
        self.regions = regions
        self.head = head
        self.negatives = negatives
        self.samples = samples
        self.score_threshold = score_threshold
        self.nms_iou = nms_iou

    @classmethod
    def make_parts(cls, make: Make) -> tuple[Backbone, ConditionedRPN, MapStage, RelationHead]:
        backbone = make("backbone")
        regions = make("regions", backbone)
        return backbone, make("rpn", backbone), regions, make("head", regions.width)

    @classmethod
    def assemble(cls, make: Make, classes: int) -> Self:
        detector: Self = make("detector", *cls.make_parts(make))
        return detector

    @property
    def proposals(self) -> int:
        """For each class. It grows with `max_detections`, which the runner raises for dense images."""
        return max(self.rpn.proposals * self.max_detections // FewShotDetector.max_detections, 1)

    def encode(self, support: Support) -> Memory:
        features = self.backbone.encode(support)
        levels, boxes = [x.flatten(0, 1) for x in features.levels], support.boxes.reshape(-1, 1, 4)
        means = [roi_align([x], [s], boxes, None, 1) for x, s in zip(levels, features.strides, strict=True)]
        shots = {
            "prototypes": torch.stack(means, dim=1).flatten(2),
            "maps": self.regions.compute_maps(levels, boxes),
        }
        state = {name: x.unflatten(0, support.boxes.shape[:2]).mean(dim=1) for name, x in shots.items()}
        return Memory(support.labels, state=state)

    def embed_query(self, images: Images) -> Pyramid:
        """The part of the query's computation that all classes share."""
        levels: Pyramid = self.backbone(images)
        return levels

    def condition_query(self, query: Pyramid, classes: Memory) -> PairFeatures:
        """`classes` has one row for each image."""
        return PairFeatures(query, classes.state["prototypes"], classes.state["maps"])

    def compute_region_maps(
        self, pair: PairFeatures, boxes: Tensor, is_valid: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The head's two inputs, for `boxes` [B, R, 4]."""
        return self.regions.compute_maps(pair.levels, boxes), pair.support_maps

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        memory = self.encode(batch.support)
        ways = pairs.draw_contrastive_ways(batch.targets, memory.labels, self.negatives)  # [B, P]
        query, targets, extents = repeat_images(
            (self.embed_query(batch.images), batch.targets, batch.images.extents), ways.shape[1]
        )
        classes = memory[ways.flatten()]
        pair = self.condition_query(query, classes)
        anchors = self.rpn.score_anchors(pair.levels, pair.prototypes)
        # Sampling ignores the class, so that the objects of one pair are hard negatives in the others.
        samples = self.rpn.sample_anchors(anchors.anchors, batch.targets, batch.images.extents)
        samples = pairs.restrict_positives(repeat_images(samples, ways.shape[1]), targets, classes.labels)
        logits, deltas = (gather_rows(x, samples.indices) for x in (anchors.logits, anchors.deltas))
        losses = self.rpn.compute_sample_losses(logits, deltas, anchors.anchors, targets, samples)

        proposals = self.rpn.propose_regions(anchors, extents)
        regions = sample_region_targets(
            proposals, targets, self.samples, _POSITIVE_FRACTION, _POSITIVE_IOU, background_label=-1
        )
        samples = pairs.restrict_positives(regions.samples, targets, classes.labels)
        logits, deltas = self.head(*self.compute_region_maps(pair, regions.boxes, samples.is_valid))
        outputs = (logits, deltas - regions.deltas, samples.is_positive, samples.is_valid)
        return losses | pairs.compute_pair_losses(
            *(x.unflatten(0, ways.shape) for x in outputs), max_negatives=max(self.samples // 2, 1)
        )

    def detect(self, images: Images, memory: Memory) -> BoxBatch:
        with get_backend().route_operators():
            query = self.embed_query(images)
            # Classes go in chunks: small enough for a CPU's cache, or for a GPU's memory.
            chunk_size = max(1, (2**21 if query[0].is_cpu else 2**25) // query[0].numel())
            candidates = [
                self._detect_classes(query, images.extents, x) for x in memory.split_classes(chunk_size)
            ]
        return postprocess_detections(
            concatenate_boxes(candidates), images, self.nms_iou, self.max_detections
        )

    def _detect_classes(self, query: Pyramid, extents: Tensor, chunk: Memory) -> BoxBatch:
        image_count, way_count = len(extents), len(chunk.labels)
        query, extents = repeat_images((query, extents), way_count)
        pair = self.condition_query(
            query, chunk[torch.arange(len(extents), device=extents.device) % way_count]
        )
        anchors = self.rpn.score_anchors(pair.levels, pair.prototypes)
        proposals = self.rpn.propose_regions(anchors, extents, self.proposals)
        logits, deltas = self.head(*self.compute_region_maps(pair, proposals.boxes, proposals.is_valid))
        boxes = decode_deltas(deltas * get_constant(DELTA_UNITS, deltas.device), proposals.boxes)
        scores = mask_scores(logits.softmax(dim=2)[..., 0], proposals.is_valid)
        boxes, scores = (x.unflatten(0, (image_count, way_count)).transpose(1, 2) for x in (boxes, scores))
        return flatten_classes(boxes, scores, chunk.labels, self.score_threshold)
