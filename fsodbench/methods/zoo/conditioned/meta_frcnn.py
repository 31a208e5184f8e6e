"""Meta Faster R-CNN: a class-conditioned RPN, and regions aligned with supports (Han et al., 2022).

"Meta Faster R-CNN: Towards Accurate Few-Shot Object Detection with Attentive Feature Alignment", AAAI 2022.
This follows the released code, which trains on the base classes three times and adds parts each time.
"""

import fsodbench.methods.conditioned.detector  # noqa: F401  (registers the parts)
from fsodbench.methods.config.recipes import merge_tables
from fsodbench.methods.registry import Method, register_method

_MODEL = {
    "rpn": {"kind": "conditioned", "fusion": True},
    "regions": {"kind": "pooled_maps"},
    "head": {"kind": "relation", "fusion": True, "alignment": "learned"},
}
_STAGED_MODEL = _MODEL | {
    "stages": ["attention_rpn", "feature_fusion", "base", "finetune"],
    "attention_rpn": {
        "data": "base",
        "parts": {"rpn": {"fusion": False}, "head": {"fusion": False, "alignment": "off"}},
    },
    "feature_fusion": {"data": "base", "parts": {"head": {"alignment": "off"}}},
}
_PAPER = {
    "backbone": {"kind": "resnet_c4", "support_stem": False},
    "rpn": {"width": 1024},
    "regions": {"kind": "layer4_maps"},
    "head": {"alignment": "fixed"},
    "attention_rpn": {"steps": 20_000, "lr": 0.002, "drops": [15_000]},
    "base": {"steps": 10_000, "lr": 0.001, "drops": [7500]},
    "finetune": {"steps": 3000, "lr": 0.001, "drops": [2000]},
}
# One base stage, of the same length as every other method's.
_FROZEN_BACKBONE = {
    "detector": {"negatives": 2, "samples": 32, "score_threshold": 0.01, "nms_iou": 0.4},
    "rpn": {
        "width": 48,
        "anchor_strides": [4, 6, 10],
        "anchor_offset": 0.5,
        "inside_only": False,
        "positive_iou": 0.6,
        "candidates": 100,
        "proposals": 20,
        "training_proposal_factor": 3,
    },
    "head": {"start": "identity"},
    "base": {"ways": 6, "support_shots": 3},
    "finetune": {"ways": 8, "support_shots": 5, "parts": {"detector": {"negatives": 3}}},
}

register_method(
    Method(
        "meta_frcnn",
        detector="conditioned_rcnn",
        recipes={
            "paper": merge_tables(_STAGED_MODEL, _PAPER),
            "tiny": _STAGED_MODEL,
            "*": merge_tables(_MODEL, _FROZEN_BACKBONE),
        },
    )
)
