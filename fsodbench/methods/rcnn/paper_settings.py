"""The `paper` settings that several methods' released code has in common. Schedules are those of VOC."""

from typing import Any

from fsodbench.methods.config.recipes import merge_tables

SHORT_SIDES_PX = list(range(480, 801, 32))
RESNET_STAGES = ["backbone.layer2", "backbone.layer3", "backbone.layer4"]  # Earlier layers never train.


def tabulate_schedules(steps: list[int], drops: list[int] | None = None) -> dict[str, Any]:
    """A stage's steps, and any one milestone, at 1, 2, 3, 5 and 10 shots. Other counts get those of 10."""
    tables = [{"steps": count, "drops": [drops[index]] if drops else []} for index, count in enumerate(steps)]
    return tables[-1] | {"by_shots": dict(zip(("1", "2", "3", "5"), tables[:-1], strict=True))}


# Detectron2's Faster R-CNN, without its backbone and region stage.
DETECTRON = {
    "rpn": {"kind": "levelwise", "inside_only": False, "proposals": 1000},
    "head": {"keep_base_rows": True},
    "detector": {"samples": 512, "box_beta": 0.0, "nms_iou": 0.5},
    "base": {"batch": 16, "lr": 0.02, "warmup_steps": 100, "augment": {"short_sides_px": SHORT_SIDES_PX}},
    "finetune": {"batch": 16, "augment": {"short_sides_px": SHORT_SIDES_PX}},
}

# TFA's FPN detector and its base training.
TFA_FPN = merge_tables(
    DETECTRON,
    {
        "backbone": {"kind": "resnet_fpn_p2"},
        "rpn": {"width": 256, "anchor_strides": [8], "candidates": 1000},
        "regions": {"kind": "fully_connected"},
        "base": {"steps": 18_000, "drops": [12_000, 16_000]},
    },
)

_MPSR_OPTIMISER = {
    "batch": 4,
    "lr": 0.005,
    "biases": "double_lr_no_decay",
    "warmup_steps": 500,
    "warmup": "one_third",
    "augment": {"short_sides_px": []},
}

# MPSR's variant of that detector, and its schedules.
MPSR_FPN = merge_tables(
    TFA_FPN,
    {
        "regions": {"bins": 8, "box_branch": True},
        "head": {"split_inputs": True, "shared_boxes": True, "keep_base_rows": False, "keep_regressor": True},
        "detector": {"box_beta": 1.0},
        "base": _MPSR_OPTIMISER | {"steps": 36_000, "drops": [24_000, 32_000]},
        "finetune": _MPSR_OPTIMISER
        | {"steps": 2000, "drops": [1300, 1700], "frozen": [], "parts": {"head": {"classifier_std": 0.001}}},
    },
)
