"""Faster R-CNN with a class vector fused into each region, as MMFewShot's Meta R-CNN and FPD arrange it.

An aggregator that gives one map for all classes feeds both the RPN and the regions. One that gives a map
for each class feeds only the regions, and the RPN reads the plain query, so proposals are computed once.
"""

from collections.abc import Callable
from typing import Annotated, ClassVar, Self

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor
from torch.nn import functional as F

from fsodbench.errors import StudyError
from fsodbench.methods.aggregator import Aggregator
from fsodbench.methods.backbones.base import Backbone
from fsodbench.methods.boxes import (
    decode_deltas,
    flatten_classes,
    mask_scores,
    postprocess_detections,
)
from fsodbench.methods.contract import (
    Batch,
    BoxBatch,
    FewShotDetector,
    Images,
    Make,
    Memory,
    Pyramid,
    Support,
    Targets,
)
from fsodbench.methods.fusion import Fusion
from fsodbench.methods.ops.backend import disable_autocast, get_backend
from fsodbench.methods.ops.constants import get_constant
from fsodbench.methods.ops.gradients import scale_gradient
from fsodbench.methods.rcnn import sampling
from fsodbench.methods.rcnn.head import DELTA_UNITS, RegionHead, select_class_outputs
from fsodbench.methods.rcnn.region_loss import RegionLoss, SampledRegions
from fsodbench.methods.rcnn.region_targets import RegionTargets, compute_head_losses, sample_region_targets
from fsodbench.methods.rcnn.regions import RegionStage
from fsodbench.methods.rcnn.rpn import RPN
from fsodbench.methods.registry import register


@register("detector", "rcnn")
class RCNN(FewShotDetector):
    """The two gradient scales multiply what the RPN and the region stage propagate into the feature maps."""

    revision = 2
    slots = ("backbone", "aggregator", "rpn", "regions", "fusion", "head", "detector")
    optional_slots = ("region_loss",)
    selects_proposals_by_nms = True
    inference_settings: ClassVar[tuple[str, ...]] = ("score_threshold", "nms_iou")

    def __init__(
        self,
        backbone: Backbone,
        aggregator: Aggregator,
        rpn: RPN,
        regions: RegionStage,
        fusion: Fusion,
        head: RegionHead,
        region_loss: RegionLoss | None = None,
        *,
        pairing: sampling.Pairing = "class_specific",
        samples: int = 128,
        positive_share: float = 0.25,
        positive_iou: Annotated[float, Field(gt=0, le=1)] = 0.5,
        box_beta: float = 1.0,
        rpn_gradient_scale: NonNegativeFloat = 1.0,
        region_gradient_scale: NonNegativeFloat = 1.0,
        score_threshold: float = 0.05,
        nms_iou: float = 0.3,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.aggregator = aggregator
        self.rpn = rpn
        self.regions = regions
        self.fusion = fusion
        self.head = head
        self.region_loss = region_loss
        self.pairing = pairing
        self.samples = samples
        self.positive_share = positive_share
        self.positive_iou = positive_iou
        self.box_beta = box_beta
        self.rpn_gradient_scale = rpn_gradient_scale
        self.region_gradient_scale = region_gradient_scale
        self.score_threshold = score_threshold
        self.nms_iou = nms_iou
        self.uses_support = self.is_conditioned = head.has_meta or type(aggregator) is not Aggregator
        if head.cosine_scale is not None and self.is_conditioned:
            raise StudyError("head.cosine_scale works only without an aggregator and a fusion.")

    @property
    def proposals(self) -> int:
        return max(self.rpn.proposals, self.max_detections)

    @classmethod
    def assemble(cls, make: Make, classes: int) -> Self:
        backbone = make("backbone")
        aggregator = make("aggregator", backbone.channels, len(backbone.strides), classes)
        rpn = make("rpn", backbone)
        regions = make("regions", backbone)
        fusion = make("fusion", regions.width)
        head = make("head", fusion.output_width, classes, 0 if type(fusion) is Fusion else regions.width)
        region_loss = make("region_loss", regions.width, classes)
        detector: Self = make("detector", backbone, aggregator, rpn, regions, fusion, head, region_loss)
        return detector

    def _encode_shots(self, support: Support) -> tuple[Memory, Tensor]:
        """The aggregator's memory, and each shot's class vector [N, K, D]."""
        features = self.backbone.encode(support) if self.is_conditioned else None
        memory = Memory(support.labels, self.aggregator.encode(features) if features else {})
        if features and self.head.has_meta:
            return memory, self.regions.compute_shot_vectors(features)
        return memory, self.head.classifier.weight.new_zeros(len(support.labels), 1, self.regions.width)

    def _aggregate_shared(self, query: Pyramid, memory: Memory) -> Pyramid:
        """The maps that the RPN reads."""
        if self.aggregator.per_class:
            return query
        return [x.squeeze(1) for x in self.aggregator(query, memory.aggregator)]

    def _create_class_pooler(self, query: Pyramid, image: int, boxes: Tensor) -> Callable[[Memory], Tensor]:
        """A function that pools one image's boxes [R, 4] from the maps of some classes: [N, R, D]."""
        aggregate = self.aggregator.for_query([x[image : image + 1] for x in query])

        def pool_regions(classes: Memory) -> Tensor:
            levels = [x[0] for x in aggregate(classes.aggregator)]
            vectors: Tensor = self.regions(levels, boxes.expand(len(classes.labels), -1, -1))
            return vectors

        return pool_regions

    def sample_regions(self, proposals: BoxBatch, targets: Targets) -> RegionTargets:
        return sample_region_targets(
            proposals, targets, self.samples, self.positive_share, self.positive_iou, self.head.classes
        )

    def split_levels(self, levels: Pyramid) -> tuple[Pyramid, Pyramid]:
        """The inputs of the RPN and of the region stage."""
        return (
            [scale_gradient(x, self.rpn_gradient_scale) for x in levels],
            [scale_gradient(x, self.region_gradient_scale) for x in levels],
        )

    def embed_regions(self, levels: Pyramid, boxes: Tensor) -> Tensor:
        """The vectors [B, R, D] of boxes [B, R, 4], unless the aggregator makes a map for each class."""
        vectors: Tensor = self.regions(levels, boxes)
        return vectors

    def run_head(self, vectors: Tensor, seeds: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The logits and deltas of vectors [B, ..., D]. Training passes the queries' `seeds`.

        Prediction with an aggregator or a fusion uses the folded heads instead.
        """
        outputs: tuple[Tensor, Tensor] = self.head(vectors)
        return outputs

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        encoded_shots = self._encode_shots(batch.support)
        return self.compute_losses(batch, self.backbone(batch.images), *encoded_shots)

    def compute_losses(
        self, batch: Batch, query: Pyramid, memory: Memory, shot_vectors: Tensor
    ) -> dict[str, Tensor]:
        """All of `loss` after the backbone, whose output is `query`."""
        targets, extents = batch.targets, batch.images.extents
        rpn_levels, levels = self.split_levels(self._aggregate_shared(query, memory))
        # Not under `no_grad`: autocast would cache weights that have no gradient, for the losses too.
        anchors = self.rpn(rpn_levels)
        losses = self.rpn.compute_losses(rpn_levels, anchors.anchors, targets, extents)

        regions = self.sample_regions(self.rpn.propose_regions(anchors, extents), targets)
        pairs = sampling.draw_pairs(targets, memory.labels, self.pairing)  # [B, P]
        if self.aggregator.per_class:
            poolers = [
                self._create_class_pooler(levels, image, boxes) for image, boxes in enumerate(regions.boxes)
            ]
            vectors = torch.stack([pool(memory[ways]) for pool, ways in zip(poolers, pairs, strict=True)])
        else:
            vectors = self.embed_regions(levels, regions.boxes)[:, None]
        shots = self.fusion.encode_shots(shot_vectors, targets.seeds)
        if self.head.has_meta:
            # Not by indexing: its gradient adds repeated rows in the order in which threads reach them.
            class_vectors = shots.class_vectors.index_select(0, pairs.flatten()).view(*pairs.shape, 1, -1)
            fused = self.fusion.fuse_samples(vectors, class_vectors, regions.samples.is_valid)
        else:
            fused = vectors.expand(*pairs.shape, -1, -1)
        logits, deltas = self.run_head(fused, targets.seeds)  # [B, P, R, ...]
        losses |= self.compute_region_losses(fused, logits, deltas, regions) | shots.losses

        if self.head.meta is not None:
            shot_labels = memory.labels[:, None].expand(shot_vectors.shape[:2]).flatten()
            # The released code divides this mean by the number of classes once more.
            losses["meta"] = F.cross_entropy(
                self.head.meta(shots.meta_vectors).float().flatten(0, 1), shot_labels
            ) / len(shot_vectors)
        if self.region_loss is not None:
            ious = regions.ious.gather(1, regions.samples.indices) * regions.samples.is_positive
            columns = (vectors[:, 0], logits[:, 0], regions.labels, ious, regions.samples.is_valid)
            vector, logit, label, iou, valid = (x.flatten(0, 1) for x in columns)
            losses |= self.region_loss(
                SampledRegions(vector, logit, label, iou, valid, shot_vectors, memory.labels, batch.step)
            )
        return losses

    def compute_region_losses(
        self, vectors: Tensor, logits: Tensor, deltas: Tensor, regions: RegionTargets
    ) -> dict[str, Tensor]:
        """The losses of `run_head`'s outputs for `vectors` [B, P, R, D]."""
        return compute_head_losses(logits, deltas, regions, self.box_beta)

    @torch.no_grad()
    def add_classes(self, support: Support) -> None:
        if self.is_conditioned:
            self.aggregator.add_classes(self.backbone.encode(support.take_first_shots()))
        self.head.add_classes(len(support.labels))
        if self.region_loss is not None:
            self.region_loss.add_classes(len(support.labels))

    def encode(self, support: Support) -> Memory:
        memory, shot_vectors = self._encode_shots(support)
        with disable_autocast(memory.labels.device):
            folded = self.fusion.fold_heads(
                shot_vectors.float().mean(dim=1), *self.head.select_rows(memory.labels)
            )
        return Memory(memory.labels, memory.aggregator, folded)

    def apply_heads(self, vectors: Tensor, memory: Memory) -> Tensor:
        """For vectors [B, R, D] and each class: its logit, the background's, and four deltas. [B, R, N, 6]"""
        if not self.is_conditioned:
            return select_class_outputs(*self.run_head(vectors), memory.labels)
        outputs = self.fusion.apply_folded_heads(vectors.flatten(0, 1), memory.fusion)
        return outputs.float().reshape(*vectors.shape[:2], -1, 6)

    def find_proposals(self, levels: Pyramid, images: Images) -> BoxBatch:
        """The proposals of prediction, from the RPN's input."""
        return self.rpn.propose_regions(self.rpn(levels), images.extents, self.proposals)

    def score_regions(self, vectors: Tensor, proposals: Tensor, is_valid: Tensor, memory: Memory) -> BoxBatch:
        """The candidate detections of regions [B, R, ...], in resized pixels and before suppression."""
        return self.decode_outputs(self.apply_heads(vectors, memory), proposals, is_valid, memory)

    def detect(self, images: Images, memory: Memory) -> BoxBatch:
        return self.detect_in_levels(self.backbone(images), images, memory)

    def detect_in_levels(self, query: Pyramid, images: Images, memory: Memory) -> BoxBatch:
        """All of `detect` after the backbone, whose output is `query`."""
        with get_backend().route_operators():
            rpn_levels, levels = self.split_levels(self._aggregate_shared(query, memory))
            proposals = self.find_proposals(rpn_levels, images)
            if self.aggregator.per_class:
                rows = []
                for image, boxes in enumerate(proposals.boxes):
                    pool = self._create_class_pooler(levels, image, boxes)
                    outputs = [self.apply_heads(pool(way), way) for way in memory.split_classes(1)]
                    rows.append(torch.cat(outputs, dim=2))
                candidates = self.decode_outputs(torch.cat(rows), proposals.boxes, proposals.is_valid, memory)
            else:
                vectors = self.embed_regions(levels, proposals.boxes)
                candidates = self.score_regions(vectors, proposals.boxes, proposals.is_valid, memory)
        return postprocess_detections(candidates, images, self.nms_iou, self.max_detections)

    @property
    def region_parts(self) -> tuple[str, ...]:
        # An override of one of these may read weights or settings outside the three parts.
        methods = ("detect", "detect_in_levels", "split_levels", "find_proposals", "embed_regions")
        is_standard = all(getattr(type(self), name) is getattr(RCNN, name) for name in methods)
        return ("backbone", "rpn", "regions") if is_standard and type(self.aggregator) is Aggregator else ()

    def find_regions(self, images: Images) -> tuple[Tensor, ...]:
        levels = self.backbone(images)
        with get_backend().route_operators():
            proposals = self.find_proposals(levels, images)
            return proposals.boxes, proposals.is_valid[..., None], self.regions(levels, proposals.boxes)

    def classify_regions(self, regions: tuple[Tensor, ...], images: Images, memory: Memory) -> BoxBatch:
        boxes, is_valid, vectors = regions
        with get_backend().route_operators():
            candidates = self.score_regions(vectors, boxes, is_valid[..., 0], memory)
        return postprocess_detections(candidates, images, self.nms_iou, self.max_detections)

    def decode_outputs(
        self, outputs: Tensor, proposals: Tensor, is_valid: Tensor, memory: Memory
    ) -> BoxBatch:
        """The candidates above `score_threshold`, from the outputs [B, R, N, 6] of `apply_heads`."""
        scores = mask_scores(collect_class_logits(outputs).softmax(dim=-1)[..., :-1], is_valid[..., None])
        boxes = decode_deltas(
            outputs[..., 2:] * get_constant(DELTA_UNITS, outputs.device), proposals[:, :, None]
        )
        return flatten_classes(boxes, scores, memory.labels, self.score_threshold)


def collect_class_logits(outputs: Tensor) -> Tensor:
    """[..., N, 6] -> [..., N + 1]: each class's logit from its own pass, then the mean background logit."""
    return torch.cat([outputs[..., 0], outputs[..., 1].mean(dim=-1, keepdim=True)], dim=-1)
