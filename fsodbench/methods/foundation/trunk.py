"""Three frozen models, whose outputs for an image are computed once and cached.

Each gets the whole image, resized to about a given area, so its maps cover exactly the image and its cost
does not depend on the aspect ratio. All coordinates in this package are fractions of an image's sides.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import box_convert

from fsodbench.errors import StudyError
from fsodbench.methods.backbones.downloads import fetch_timm_weights
from fsodbench.methods.backbones.timm_models import count_channels, list_output_strides
from fsodbench.methods.backbones.trunk import CacheableTrunk, round_for_cache
from fsodbench.methods.contract import Size
from fsodbench.methods.external.hub_models import import_transformers, load_hub_model
from fsodbench.methods.ops.backend import get_backend
from fsodbench.methods.ops.constants import get_constant
from fsodbench.methods.seeding import seed_global_rng

_HUB_MODEL_STATISTICS = {"mean": timm.data.IMAGENET_DEFAULT_MEAN, "std": timm.data.IMAGENET_DEFAULT_STD}
_HUB_MODEL_STRIDE = 32
SOURCE_CLASS_COUNT = 91  # COCO's category ids.
_SMALL_CONFIGS: dict[str, dict[str, Any]] = {
    "Sam2Model": {
        "vision_config": {
            "backbone_config": {
                "model_type": "sam2_hiera_det_model",
                "hidden_size": 4,
                "blocks_per_stage": [1, 1, 1, 1],
                "embed_dim_per_stage": [4, 8, 16, 32],
                "window_size_per_stage": [8, 4, 2, 2],
                "num_attention_heads_per_stage": [1, 1, 1, 1],
                "global_attention_blocks": [],
            },
            "backbone_channel_list": [32, 16, 8, 4],
            "fpn_hidden_size": 16,
        },
        "prompt_encoder_config": {"hidden_size": 16},
        "mask_decoder_config": {"hidden_size": 16, "mlp_dim": 16, "num_attention_heads": 1},
    },
    "DetrForObjectDetection": {
        "backbone_config": {
            "model_type": "resnet",
            "embedding_size": 4,
            "hidden_sizes": [8] * 4,
            "depths": [1] * 4,
        },
        "num_labels": SOURCE_CLASS_COUNT,
        "num_queries": 8,
        "init_std": 0.3,
        "d_model": 16,
        **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 16),
        **dict.fromkeys(("encoder_layers", "decoder_layers"), 1),
    },
}


@dataclass(frozen=True)
class FoundationOutputs:
    """The frozen models' outputs for one image."""

    cells: Tensor  # [H * W, C]: the feature model's, as unit vectors.
    grid: Size  # H and W.
    mask_features: Sequence[Tensor]  # SAM's [C, H, W] at strides 4, 8 and 16.
    boxes: Tensor  # [Q, 4]: the source detector's.
    probabilities: Tensor  # [Q, its classes]; a row's sum is the box's objectness.

    @property
    def cell_counts(self) -> Tensor:
        """W and H."""
        return get_constant(self.grid[::-1], self.cells.device)

    def measure_sides(self, boxes: Tensor) -> Tensor:
        """[R, 2]: the widths and heights in cells."""
        return (boxes[:, 2:] - boxes[:, :2]) * self.cell_counts


class FoundationTrunk(CacheableTrunk):
    """The members are the feature model, SAM 2's encoder and the source detector, in that order."""

    multiple = 1
    strides = (None,) * 5
    encodes_crops = False

    def __init__(
        self,
        weights: str,
        features: tuple[str, float],
        masks: tuple[str, float],
        proposals: tuple[str, int],
    ) -> None:
        super().__init__()
        self.weights = weights
        self.members = [("foundation", *member, weights) for member in (features, masks, proposals)]
        self.arguments = (weights, features, masks, proposals)
        self._names = (features[0], masks[0], proposals[0])
        self._sizes = (features[1], masks[1], proposals[1])
        self._patch_px = list_output_strides(features[0])[-1]
        self.channels = count_channels(features[0])
        if weights == "random":
            self.load_pretrained()

    def load_pretrained(self) -> None:
        is_random = self.weights == "random"
        path = None if is_random else fetch_timm_weights(self._names[:1])[0]
        self.feature_model = _get_feature_model(self._names[0], path)
        self.segmenter = _get_hub_model("Sam2Model", None if is_random else self._names[1])
        self.source_detector = _get_hub_model("DetrForObjectDetection", None if is_random else self._names[2])
        if (count := self.source_detector.config.num_labels) != SOURCE_CLASS_COUNT:
            raise StudyError(
                f"backbone.source_detector must be a DETR with COCO's {SOURCE_CLASS_COUNT} category ids, and "
                f"{self._names[2]} has {count}."
            )

    @torch.no_grad()
    def forward(self, member: int, pixels: Sequence[Tensor]) -> list[Tensor]:
        batch = torch.stack(list(pixels)).float()
        side_px = self._sizes[member] * (1 if member == 2 else max(batch.shape[2:]))
        batch = _resize_to_area(batch, side_px, _HUB_MODEL_STRIDE if member else self._patch_px)
        statistics = _HUB_MODEL_STATISTICS if member else self.feature_model.pretrained_cfg
        mean, std = (get_constant(statistics[key], batch.device).view(3, 1, 1) for key in ("mean", "std"))
        batch = ((batch / 255 - mean) / std).contiguous(memory_format=torch.channels_last)
        if member == 0:
            (maps,) = self.feature_model.forward_intermediates(batch, 1, norm=True, intermediates_only=True)
            return [round_for_cache(F.normalize(maps, dim=1))]
        with get_backend().route_operators(is_frozen=True):
            return self._encode_masks(batch) if member == 1 else self._detect_objects(batch)

    def _encode_masks(self, batch: Tensor) -> list[Tensor]:
        fine, middle, coarse = self.segmenter.vision_encoder(batch).fpn_hidden_states
        decoder = self.segmenter.mask_decoder
        coarse = coarse + self.segmenter.no_memory_embedding.view(-1, 1, 1)
        return [round_for_cache(x) for x in (decoder.conv_s0(fine), decoder.conv_s1(middle), coarse)]

    def _detect_objects(self, batch: Tensor) -> list[Tensor]:
        """[B, 4 + classes, Q, 1], in float32, because 16 bits would move a box by a pixel or more."""
        outputs = self.source_detector(batch)
        boxes = box_convert(outputs.pred_boxes.float(), "cxcywh", "xyxy").clamp(0, 1)
        return [torch.cat([boxes, outputs.logits.float().softmax(dim=2)[..., :-1]], dim=2).mT[..., None]]


def _resize_to_area(batch: Tensor, side_px: float, multiple: int) -> Tensor:
    scale = side_px / math.sqrt(batch.shape[2] * batch.shape[3])
    size = [max(1, round(side * scale / multiple)) * multiple for side in batch.shape[2:]]
    resized: Tensor = F.interpolate(batch, size, mode="bicubic", antialias=True)
    return resized


@cache  # Frozen weights never change, so all the models of a process share them.
def _get_feature_model(name: str, path: str | None) -> Any:
    overlay = {"file": path, "custom_load": False} if path else None
    with seed_global_rng(0):
        model = timm.create_model(name, bool(path), pretrained_cfg_overlay=overlay, dynamic_img_size=True)
    return model.eval().requires_grad_(False)


@cache
def _get_hub_model(class_name: str, source: str | None) -> Any:
    """Without a `source`, a small model of the same architecture, with random weights."""
    model: nn.Module = load_hub_model(class_name, source) if source else _create_small_model(class_name)
    return model.to(memory_format=torch.channels_last).eval().requires_grad_(False)


def _create_small_model(class_name: str) -> Any:
    model_type = getattr(import_transformers(), class_name)
    with seed_global_rng(0):
        return model_type(model_type.config_class(**copy.deepcopy(_SMALL_CONFIGS[class_name])))
