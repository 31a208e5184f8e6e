"""FCT: query and supports attend to each other in every layer of a transformer (Han et al., 2022).

"Few-Shot Object Detection with Fully Cross-Transformer", CVPR 2022. Support features depend on the query, so
the backbone runs once for each image and class, and `encode` keeps the supports' pixels.
"""

from typing import Any, Self

import torch
from torch import Tensor

from fsodbench.errors import StudyError
from fsodbench.methods.aggregator import Aggregator
from fsodbench.methods.backbones.base import Backbone
from fsodbench.methods.backbones.pvt import PVT, CrossStage
from fsodbench.methods.conditioned.detector import ConditionedRCNN, PairFeatures
from fsodbench.methods.conditioned.regions import MapStage
from fsodbench.methods.conditioned.relation import MAP_SIDE, RelationHead
from fsodbench.methods.conditioned.rpn import ConditionedRPN
from fsodbench.methods.config.recipes import merge_tables
from fsodbench.methods.contract import Batch, Images, Make, Memory, Pyramid, Support
from fsodbench.methods.fusion import Fusion
from fsodbench.methods.ops.roi_align import roi_align
from fsodbench.methods.rcnn.detector import RCNN
from fsodbench.methods.rcnn.head import RegionHead
from fsodbench.methods.registry import Method, register, register_method


@register("regions", "pvt_stage")
class PVTStage(MapStage):
    """PVT's fourth stage on 14 x 14 bins."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        if not isinstance(backbone, PVT):
            raise StudyError('regions.kind = "pvt_stage" needs backbone.kind = "pvt".')
        self.width = backbone.sizes[0][3]
        self.strides = backbone.strides
        self.weights = backbone.weights
        self.stage = CrossStage(3, *backbone.sizes)

    def load_pretrained(self) -> None:
        self.stage.load_weights(self.weights)

    def pool_bins(self, levels: Pyramid, boxes: Tensor) -> Tensor:
        """[B, R, C, 14, 14]"""
        bins: Tensor = roi_align(levels, self.strides, boxes, None, 2 * MAP_SIDE).unflatten(
            0, boxes.shape[:2]
        )
        return bins

    def compute_maps(self, levels: Pyramid, boxes: Tensor) -> Tensor:
        bins = self.pool_bins(levels, boxes)
        maps: Tensor = self.stage(bins.flatten(0, 1)).movedim(1, -1).unflatten(0, boxes.shape[:2])
        return maps


@register("detector", "fct")
class FCT(ConditionedRCNN):
    """With `single_branch`, `loss` is that of a plain Faster R-CNN, which pretrains the shared parts."""

    inference_settings = ConditionedRCNN.inference_settings
    keeps_support_pixels = True
    backbone: PVT
    regions: PVTStage

    def __init__(
        self,
        backbone: Backbone,
        rpn: ConditionedRPN,
        regions: MapStage,
        head: RelationHead,
        classes: int,
        *,
        single_branch: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__(backbone, rpn, regions, head, **settings)
        if not isinstance(regions, PVTStage):
            raise StudyError('FCT needs regions.kind = "pvt_stage".')
        self.compute_single_branch_loss = None
        if single_branch:
            self.single_branch_head = RegionHead(regions.width, classes, 0)
            aggregator, fusion = Aggregator(backbone.channels, 1, classes), Fusion(regions.width)
            parts = (backbone, aggregator, rpn, regions, fusion, self.single_branch_head)
            # Only the bound method is kept: as a child, the R-CNN would store the shared weights twice.
            self.compute_single_branch_loss = RCNN(*parts, samples=self.samples, box_beta=0.0).loss

    @classmethod
    def assemble(cls, make: Make, classes: int) -> Self:
        detector: Self = make("detector", *cls.make_parts(make), classes)
        return detector

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        return (self.compute_single_branch_loss or super().loss)(batch)

    def encode(self, support: Support) -> Memory:
        assert support.crops.pixel_batch is not None
        pixels = support.crops.pixel_batch.unflatten(0, support.boxes.shape[:2])
        return Memory(support.labels, state={"pixels": pixels, "boxes": support.boxes})

    def embed_query(self, images: Images) -> Pyramid:
        return [images.transform_pixels(self.backbone.normalise_pixels)]

    def condition_query(self, query: Pyramid, classes: Memory) -> PairFeatures:
        maps, shots = query[0][:, None], self.backbone.normalise_pixels(classes.state["pixels"])
        is_valid = maps.new_ones(len(maps), 1, dtype=torch.bool)
        for stage in self.backbone.list_stages():
            maps, shots = stage.run_branches(maps, shots, is_valid)
        bins = self.regions.pool_bins([shots.flatten(0, 1)], classes.state["boxes"].view(-1, 1, 4))
        support_bins = bins.squeeze(1).unflatten(0, shots.shape[:2]).mean(dim=1, keepdim=True)
        return PairFeatures([maps.squeeze(1)], support_bins.mean(dim=(3, 4)), support_bins)

    def compute_region_maps(
        self, pair: PairFeatures, boxes: Tensor, is_valid: Tensor
    ) -> tuple[Tensor, Tensor]:
        bins = self.regions.pool_bins(pair.levels, boxes)
        query, support = self.regions.stage.run_branches(bins, pair.support_maps, is_valid)
        return query.movedim(2, -1), support.movedim(2, -1)


_MODEL = {
    "stages": ["single_branch", "base", "finetune"],
    "backbone": {"kind": "pvt"},
    "regions": {"kind": "pvt_stage"},
    "head": {"kind": "relation"},
    "single_branch": {"data": "base", "parts": {"detector": {"single_branch": True}}},
}
_PAPER = {
    "rpn": {"width": 320},
    "single_branch": {
        "steps": 18_000,
        "lr": 0.0002,
        "drops": [12_000, 16_000],
        "warmup_steps": 100,
        "ways": "all",
        "support_shots": 1,
        "queries": "shuffled",
        "parts": {"detector": {"samples": 512}},
    },
    "base": {"steps": 10_000, "optimiser": "adamw", "lr": 0.00002, "warmup_steps": 500, "drops": [7500]},
    "finetune": {"steps": 5000, "optimiser": "adamw", "lr": 0.00002},
}
_TINY = {
    "rpn": {"anchor_strides": [1.5]},
    "head": {"start": "identity"},
    "backbone": {"weights": "random", "widths": [8, 8, 16, 16], "depths": [1] * 4, "heads": [1, 1, 2, 2]},
}

register_method(
    Method(
        "fct",
        detector="fct",
        recipes={"paper": merge_tables(_MODEL, _PAPER), "tiny": merge_tables(_MODEL, _TINY)},
    )
)
