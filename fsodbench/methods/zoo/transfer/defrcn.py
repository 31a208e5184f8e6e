"""DeFRCN: decoupled gradients, and scores calibrated by prototypes (Qiao et al., 2021)."""

from typing import Annotated, Any

from pydantic import Field
from torch import Tensor

from fsodbench.methods.config.recipes import merge_tables
from fsodbench.methods.contract import BoxBatch, Images, Memory, Pyramid, Support
from fsodbench.methods.ops.padding import gather_rows
from fsodbench.methods.ops.random import draw_uniform
from fsodbench.methods.rcnn.affine import ChannelAffine
from fsodbench.methods.rcnn.calibration import Fraction, calibrate_scores, pool_boxes
from fsodbench.methods.rcnn.paper_settings import DETECTRON, tabulate_schedules
from fsodbench.methods.rcnn.transfer import TransferRCNN
from fsodbench.methods.registry import Method, register, register_method


@register("detector", "defrcn")
class DeFRCN(TransferRCNN):
    """The RPN and the region stage each read an affine transform of the gradient-scaled levels.

    `dropout` applies to the classifier's input, in fine-tuning. `calibration_weight` calibrates scores with
    the backbone's middle level; the `pcb` rescorer does so with a second network, as the paper does.
    """

    inference_settings = (*TransferRCNN.inference_settings, "calibration_weight")
    finetune_settings = ("dropout",)

    def __init__(
        self,
        *parts: Any,
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0,
        calibration_weight: Fraction = 0.0,
        **settings: Any,
    ) -> None:
        super().__init__(*parts, **settings)
        self.dropout = dropout
        self.calibration_weight = calibration_weight
        self.calibration_level = len(self.backbone.strides) // 2
        self.uses_support = calibration_weight > 0
        self.rpn_affine = ChannelAffine(self.backbone.channels, trailing_axes=2)
        self.region_affine = ChannelAffine(self.backbone.channels, trailing_axes=2)

    def split_levels(self, levels: Pyramid) -> tuple[Pyramid, Pyramid]:
        rpn_levels, region_levels = super().split_levels(levels)
        return [self.rpn_affine(x) for x in rpn_levels], [self.region_affine(x) for x in region_levels]

    def run_head(self, vectors: Tensor, seeds: Tensor | None = None) -> tuple[Tensor, Tensor]:
        deltas = self.head.compute_deltas(vectors)
        if seeds is not None and self.dropout:
            uniform = draw_uniform(seeds, "dropout", vectors.shape[2:].numel())
            is_kept = uniform.view(len(seeds), 1, *vectors.shape[2:]) >= self.dropout
            vectors = vectors * is_kept / (1 - self.dropout)
        return self.head.compute_logits(vectors), deltas

    def _embed_boxes(self, levels: Pyramid, boxes: Tensor) -> Tensor:
        return pool_boxes(
            levels[self.calibration_level], self.backbone.strides[self.calibration_level], boxes
        )

    def encode(self, support: Support) -> Memory:
        state = {"is_novel": support.labels >= self.base_count}
        if self.calibration_weight:
            levels = self.backbone.compute_support_levels(support)
            embeddings = self._embed_boxes(levels, support.boxes.reshape(-1, 1, 4))
            state["prototypes"] = embeddings.view(*support.boxes.shape[:2], -1).mean(dim=1)
        return Memory(support.labels, state=state)

    def detect_in_levels(self, query: Pyramid, images: Images, memory: Memory) -> BoxBatch:
        detections = super().detect_in_levels(query, images, memory)
        if not self.calibration_weight:
            return detections
        boxes, labels = detections.boxes, detections.labels
        embeddings = self._embed_boxes(
            query, boxes * (images.extents / images.original_extents).repeat(1, 2)[:, None]
        )
        scores, order = calibrate_scores(
            detections.scores, labels, embeddings, memory.state["prototypes"], memory, self.calibration_weight
        ).sort(descending=True, stable=True)
        return BoxBatch(gather_rows(boxes, order), scores, labels.gather(1, order))


_PAPER = merge_tables(
    DETECTRON,
    {
        "backbone": {"support_stem": False},
        "rpn": {"width": 1024, "candidates": 6000, "training_proposal_factor": 2},
        "regions": {"bins": 7},
        "detector": {"region_gradient_scale": 0.75, "dropout": 0.8},
        "rescorer": {"kind": "pcb"},
        "base": {"steps": 15_000, "drops": [10_000, 13_300], "weight_decay": 5e-5},
        "finetune": tabulate_schedules([1000, 1500, 2000, 2500, 4000], [800, 1200, 1600, 2000, 3200])
        | {
            "lr": 0.01,
            "weight_decay": 5e-5,
            "frozen": ["regions"],
            "parts": {"detector": {"region_gradient_scale": 0.001}},
        },
    },
)
_OTHER_RECIPES = {
    # On 256 inputs, a dropout of 1/3 adds as much noise to a logit as 0.8 does on 2,048.
    "detector": {"region_gradient_scale": 0.75, "dropout": 1 / 3, "calibration_weight": 0.5},
    # AdamW is invariant to the scale of a gradient, so the learning rate carries the factor.
    "finetune": {"frozen": ["regions"], "lr_scales": {"backbone": 0.01}},
}

register_method(
    Method(
        "defrcn",
        detector="defrcn",
        settings={"detector": {"rpn_gradient_scale": 0.0}, "head": {"keep_base_rows": True}},
        recipes={"paper": _PAPER, "*": _OTHER_RECIPES},
    )
)
