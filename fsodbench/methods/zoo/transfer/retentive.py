"""Retentive R-CNN: frozen base heads beside the fine-tuned ones, against forgetting (Fan et al., 2021)."""

import copy
from dataclasses import replace
from typing import Any

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from fsodbench.methods.boxes import concatenate_boxes
from fsodbench.methods.config.recipes import merge_tables
from fsodbench.methods.contract import BoxBatch, Images, Memory, Pyramid, Support
from fsodbench.methods.ops.normaliser import compute_loss_normaliser
from fsodbench.methods.rcnn.head import COSINE_HEAD, MASKED_LOGIT, select_class_outputs
from fsodbench.methods.rcnn.paper_settings import TFA_FPN, tabulate_schedules
from fsodbench.methods.rcnn.region_targets import RegionTargets
from fsodbench.methods.rcnn.transfer import TransferRCNN
from fsodbench.methods.registry import Method, register, register_method

_BONUS_THRESHOLD = 0.05


def compute_base_divergence(logits: Tensor, base_logits: Tensor, is_base: Tensor) -> Tensor:
    """KL(new ‖ base) of each region, between softmaxes over the columns `is_base` alone."""
    new, base = (x.masked_fill(~is_base, MASKED_LOGIT).log_softmax(dim=-1) for x in (logits, base_logits))
    return (new.exp() * (new - base)).sum(dim=-1)


@register("detector", "retentive")
class RetentiveRCNN(TransferRCNN):
    """`add_classes` stores the base model's objectness layer and linear head, and prediction uses both pairs.

    The base head's scores gain `base_bonus`. All scores are then divided by 1 + `base_bonus`.
    """

    base_stage_kind = "rcnn"
    inference_settings = (*TransferRCNN.inference_settings, "base_bonus")

    def __init__(
        self,
        *parts: Any,
        consistency_weight: NonNegativeFloat = 0.1,
        base_bonus: NonNegativeFloat = 0.1,
        **settings: Any,
    ) -> None:
        super().__init__(*parts, **settings)
        self.consistency_weight = consistency_weight
        self.base_bonus = base_bonus
        self.base_objectness = copy.deepcopy(self.rpn.objectness).requires_grad_(False)
        self.base_head = copy.deepcopy(self.head).requires_grad_(False)
        self.base_head.cosine_scale = None
        self.base_head.keep_base_rows = True

    def add_classes(self, support: Support) -> None:
        self.base_objectness.load_state_dict(self.rpn.objectness.state_dict())
        self.base_head.load_state_dict(self.head.state_dict())
        # It grows too, because a model is rebuilt from its class count alone. The new rows are never read.
        self.base_head.add_classes(len(support.labels))
        self.base_head.requires_grad_(False)
        super().add_classes(support)

    def compute_region_losses(
        self, vectors: Tensor, logits: Tensor, deltas: Tensor, regions: RegionTargets
    ) -> dict[str, Tensor]:
        base_logits = self.base_head.compute_logits(vectors)
        divergences = compute_base_divergence(logits, base_logits, self.get_base_mask())
        is_valid = regions.samples.is_valid
        mean = (divergences * is_valid[:, None]).sum() / compute_loss_normaliser(is_valid.sum())
        losses = super().compute_region_losses(vectors, logits, deltas, regions)
        return losses | {"consistency": self.consistency_weight * mean}

    def find_proposals(self, levels: Pyramid, images: Images) -> BoxBatch:
        outputs = self.rpn(levels)
        base_logits = self.rpn.compute_logits(outputs.features, self.base_objectness)
        is_higher = base_logits.diff(dim=2) < outputs.logits.diff(dim=2)  # The object's logit comes first.
        outputs = replace(outputs, logits=torch.where(is_higher, base_logits, outputs.logits))
        return self.rpn.propose_regions(outputs, images.extents, self.proposals)

    def score_regions(self, vectors: Tensor, proposals: Tensor, is_valid: Tensor, memory: Memory) -> BoxBatch:
        logits, deltas = self.base_head(vectors)
        outputs = select_class_outputs(logits, deltas, memory.labels)
        outputs[..., 0].masked_fill_(memory.labels >= self.base_count, MASKED_LOGIT)
        base = self.decode_outputs(outputs, proposals, is_valid, memory)
        base = replace(base, scores=base.scores + self.base_bonus * (base.scores > _BONUS_THRESHOLD))
        merged = concatenate_boxes([super().score_regions(vectors, proposals, is_valid, memory), base])
        return replace(merged, scores=merged.scores / (1 + self.base_bonus))


_PAPER_FINETUNING = tabulate_schedules([5000, 1000, 2000, 1000, 6000]) | {
    "lr": 0.05,
    "warmup_steps": 100,
    "parts": {"head": {"keep_base_rows": False}},
}

register_method(
    Method(
        "retentive",
        detector="retentive",
        settings={
            "finetune": {
                "frozen": ["backbone", "rpn.conv", "rpn.regressor", "regions"],
                "parts": {"head": {"cosine_scale": COSINE_HEAD["cosine_scale"]}},
            }
        },
        recipes={"paper": merge_tables(TFA_FPN, {"finetune": _PAPER_FINETUNING})},
    )
)
