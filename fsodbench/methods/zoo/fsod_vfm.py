"""FSOD-VFM (arXiv 2602.03137): prototypes of masked DINOv2 features, rescored by graph diffusion."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Self

import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn import functional as F

from fsodbench.methods import boxes as box_ops
from fsodbench.methods.contract import BoxBatch, FewShotDetector, Images, Make, Memory, Support, Target
from fsodbench.methods.foundation.backbone import RECIPES, FoundationBackbone, require_foundation_backbone
from fsodbench.methods.foundation.masks import segment_boxes
from fsodbench.methods.foundation.pooling import compute_containment, normalise_weights
from fsodbench.methods.foundation.trunk import FoundationOutputs
from fsodbench.methods.ops.backend import disable_autocast
from fsodbench.methods.ops.structures import concatenate_tensors
from fsodbench.methods.registry import Method, register, register_method

_DAMPING = 0.3
_ITERATIONS = 30


def compute_diffusion_factors(containment: Tensor, labels: Tensor) -> Tensor:
    """[R]: the factors of the scores of masks in descending order of proposal score."""
    edges = containment * (labels[:, None] == labels).tril(-1)
    restarts = edges.amax(dim=1)
    penalties = torch.full_like(restarts, 1 / len(labels))
    for _ in range(_ITERATIONS):
        penalties = _DAMPING * edges @ penalties + (1 - _DAMPING) * restarts
    return (1 - penalties).clamp(min=0).sqrt()


@register("detector", "fsod_vfm")
class FsodVfm(FewShotDetector):
    """It scores the source detector's best `proposals` boxes whose objectness exceeds `min_objectness`."""

    slots = ("backbone", "detector")
    stages = ()
    inference_settings = ("proposals", "min_objectness")
    uses_support = False
    is_deterministic = True
    prototypes: Tensor

    def __init__(
        self,
        backbone: FoundationBackbone,
        classes: int,
        *,
        proposals: PositiveInt = 100,
        min_objectness: float = 0.01,
    ) -> None:
        super().__init__()
        self.backbone = require_foundation_backbone(backbone)
        self.proposal_count = proposals
        self.min_objectness = min_objectness
        self.register_buffer("prototypes", torch.zeros(classes, backbone.channels))

    @classmethod
    def assemble(cls, make: Make, classes: int) -> Self:
        detector: Self = make("detector", make("backbone"), classes)
        return detector

    @property
    def proposals(self) -> int:
        return self.proposal_count

    def _pool_masks(self, outputs: FoundationOutputs, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Each box's mask [R, cells], and the mean feature under it as a unit vector."""
        coverage = segment_boxes(self.backbone.trunk.segmenter, outputs, boxes).coverage
        return coverage, F.normalize(normalise_weights(coverage) @ outputs.cells, dim=1)

    def add_classes(self, support: Support) -> None:
        self.prototypes = self.prototypes.new_zeros(len(support.labels), self.backbone.channels)

    def fit_shots(self, examples: Iterable[tuple[Images, Target]]) -> None:
        with disable_autocast(self.prototypes.device):
            for outputs, target in self.backbone.encode_examples(examples):
                if len(target.labels):
                    self.prototypes.index_add_(0, target.labels, self._pool_masks(outputs, target.boxes)[1])
        self.prototypes = F.normalize(self.prototypes, dim=1)

    def _detect_image(self, outputs: FoundationOutputs, labels: Tensor) -> BoxBatch:
        objectness, rows = outputs.probabilities.sum(dim=1).topk(min(self.proposal_count, len(outputs.boxes)))
        coverage, vectors = self._pool_masks(outputs, outputs.boxes[rows])
        cosines, ways = (vectors @ self.prototypes[labels].T).max(dim=1)
        factors = compute_diffusion_factors(compute_containment(coverage), ways)
        scores = box_ops.mask_scores(cosines.clamp(min=0) * factors, objectness > self.min_objectness)
        scores, order = scores.topk(min(self.max_detections, len(scores)))
        return BoxBatch(outputs.boxes[rows[order]][None], scores[None], labels[ways[order]][None])

    def detect(self, images: Images, memory: Memory) -> BoxBatch:
        all_outputs = self.backbone(images)
        with disable_autocast(images.extents.device):
            detections = concatenate_tensors([self._detect_image(x, memory.labels) for x in all_outputs])
        return replace(detections, boxes=detections.boxes * images.original_extents.repeat(1, 2)[:, None])


register_method(Method("fsod_vfm", detector="fsod_vfm", recipes=RECIPES))
