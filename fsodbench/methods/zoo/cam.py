"""CAM: Meta-DETR's correlational aggregation module (Zhang et al., 2022), here on R-CNN.

Meta-DETR predicts class slots, marked by task encodings. Our detectors predict classes, so those encodings
are left out and all classes are matched at once.
"""

from typing import Literal

import torch
from torch import Tensor, nn

from fsodbench.methods.aggregator import Aggregator, set_identity, to_maps, to_tokens
from fsodbench.methods.contract import Pyramid, SupportFeatures
from fsodbench.methods.ops.roi_align import roi_align
from fsodbench.methods.registry import Method, register, register_method


@register("aggregator", "cam")
class CAM(Aggregator):
    """Match each query cell to the classes' prototypes or the background, and filter it by the match."""

    def __init__(
        self, channels: int, levels: int, classes: int, *, start: Literal["random", "identity"] = "random"
    ) -> None:
        super().__init__(channels, levels, classes)
        self.level = levels // 2
        self.scale = channels**-0.5
        self.match = nn.Linear(channels, channels, bias=False)
        self.background_key = nn.Parameter(torch.randn(1, channels))
        self.product, self.difference = nn.Linear(channels, channels // 2), nn.Linear(channels, channels // 2)
        self.output = nn.Linear(2 * (channels // 2) + channels, channels)
        if start == "identity":
            set_identity(self.match)
            set_identity(self.output, offset=2 * (channels // 2))

    def encode(self, support: SupportFeatures) -> dict[str, Tensor]:
        maps = support.levels[self.level]
        objects = roi_align(
            [maps.flatten(0, 1)], [support.strides[self.level]], support.boxes.reshape(-1, 1, 4), None, 1
        ).to(self.match.weight.dtype)
        prototypes = objects.view(maps.shape[:3]).mean(dim=1)  # [N, C]
        return {"keys": self.match(prototypes), "filters": prototypes.sigmoid()}

    def match_tokens(self, tokens: Tensor, keys: Tensor) -> Tensor:
        """[B, T, C], [..., N, C] -> [B, T, N]. The background gets the remaining weight, and has no value."""
        keys = torch.cat([keys, self.background_key.expand_as(keys[..., :1, :])], dim=-2)
        logits: Tensor = tokens @ (keys * self.scale @ self.match.weight).mT
        return logits.softmax(dim=-1)[..., :-1]

    def filter_tokens(self, tokens: Tensor, filters: Tensor) -> Tensor:
        branches = [self.product(filters * tokens).relu(), self.difference(tokens - filters).relu(), tokens]
        output: Tensor = self.output(torch.cat(branches, dim=-1))
        return output

    def forward(self, query: Pyramid, memory: dict[str, Tensor]) -> Pyramid:
        def correlate_level(level: int, x: Tensor) -> Tensor:
            tokens = to_tokens(x)
            weights = self.match_tokens(tokens, memory["keys"])
            self.tap("attention", lambda: to_maps(weights, x), level)
            return to_maps(self.filter_tokens(tokens, weights @ memory["filters"]), x)[:, None]

        return [correlate_level(level, x) for level, x in enumerate(query)]


register_method(
    Method(
        "cam", detector="rcnn", aggregator="cam", fusion="nlf", settings={"detector": {"pairing": "balanced"}}
    )
)
