"""DCNet: dense relation distillation, and regions pooled at three resolutions (Hu et al., 2021)."""

import math
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from fsodbench.methods.aggregator import (
    Aggregator,
    apply_attention,
    compute_attention_weights,
    reshape_pair_weights,
    set_identity,
    to_maps,
    to_tokens,
)
from fsodbench.methods.backbones.base import Backbone
from fsodbench.methods.config.recipes import merge_tables
from fsodbench.methods.contract import Pyramid, SupportFeatures
from fsodbench.methods.rcnn.fully_connected import FullyConnectedStage
from fsodbench.methods.rcnn.paper_settings import MPSR_FPN
from fsodbench.methods.registry import Method, register, register_method
from fsodbench.methods.support_cells import SupportCells


def _resize_maps(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    resized: Tensor = F.interpolate(maps, size, mode="bilinear", align_corners=True)
    return resized


class KeyValueEncoder(nn.Module):
    """Maps [M, C, h, w] to keys [M, hw, C / 8] and values [M, hw, C / 2]."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.key = nn.Conv2d(channels, math.ceil(channels / 8), 3, padding=1)
        self.value = nn.Conv2d(channels, math.ceil(channels / 2), 3, padding=1)

    def forward(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        return to_tokens(self.key(maps)), to_tokens(self.value(maps))


@register("aggregator", "dcnet")
class RelationDistillation(Aggregator):
    """Each level, resized to `grid` cells a side, reads every class's shot-averaged middle level.

    The softmax is over support cells, as the paper intends; the released code normalises over query cells.
    """

    def __init__(
        self,
        channels: int,
        levels: int,
        classes: int,
        *,
        grid: PositiveInt = 16,
        start: Literal["random", "identity"] = "random",
        mask_padding: bool = False,
    ) -> None:
        super().__init__(channels, levels, classes)
        self.level = levels // 2
        self.grid = grid
        self.mask_padding = mask_padding
        self.support_encoder = KeyValueEncoder(channels)
        self.query_encoders = nn.ModuleList(KeyValueEncoder(channels) for _ in range(levels))
        branch_width = 2 * self.support_encoder.value.out_channels
        self.norms = nn.ModuleList(nn.BatchNorm2d(branch_width) for _ in range(levels))
        self.output = nn.Linear(branch_width + channels, channels)
        if start == "identity":
            set_identity(self.output, offset=branch_width)

    def encode(self, support: SupportFeatures) -> dict[str, Tensor]:
        cells = SupportCells.from_level(support, self.level, self.mask_padding).average_shots()
        keys, values = self.support_encoder(cells.maps[:, 0])
        bias = cells.bias
        return {"keys": keys, "values": values} | ({} if bias is None else {"bias": bias[:, 0]})

    def distil_level(self, level: int, maps: Tensor, memory: dict[str, Tensor]) -> Tensor:
        """[B, C, grid, grid]: the sum over classes of the query's value and the class's attended values."""
        resized = _resize_maps(maps, (self.grid, self.grid))
        keys, values = self.query_encoders[level](resized)
        attended = apply_attention(keys, memory["keys"], memory["values"], memory.get("bias"))
        if level == self.level:
            self.tap("pairs", lambda: self._compute_pair_weights(keys, maps, memory), level, level)
        return to_maps(torch.cat([attended.shape[1] * values, attended.sum(dim=1)], dim=-1), resized)

    def _compute_pair_weights(self, keys: Tensor, maps: Tensor, memory: dict[str, Tensor]) -> Tensor:
        """The attention weights on the grid of `maps`."""
        weights = compute_attention_weights(keys, memory["keys"], memory.get("bias"))  # [B, N, T, S]
        planes = weights.flatten(0, 1).mT.unflatten(-1, (self.grid, self.grid))
        resized = to_tokens(_resize_maps(planes, maps.shape[2:])).unflatten(0, weights.shape[:2])
        return reshape_pair_weights(resized, maps, math.isqrt(weights.shape[-1]))

    def forward(self, query: Pyramid, memory: dict[str, Tensor]) -> Pyramid:
        outputs = []
        for level, x in enumerate(query):
            branch = self.norms[level](_resize_maps(self.distil_level(level, x, memory), x.shape[2:]))
            merged = self.output(torch.cat([to_tokens(branch), to_tokens(x)], dim=-1))
            outputs.append(to_maps(merged, x)[:, None])
        return outputs


@register("regions", "context_aware")
class ContextAwareStage(FullyConnectedStage):
    """Each box is pooled at every one of `resolutions`; the results are resized to `bins` and averaged.

    A softmax over one logit per resolution gives the weights. It was never released: the widths are ours.
    """

    def __init__(
        self,
        backbone: Backbone,
        *,
        resolutions: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (4, 8, 12),
        attention_width: PositiveInt = 64,
        **settings: Any,
    ) -> None:
        super().__init__(backbone, **settings)
        self.resolutions = resolutions
        self.attention = nn.ModuleList(
            nn.Sequential(
                nn.Linear(backbone.channels, attention_width), nn.ReLU(), nn.Linear(attention_width, 1)
            )
            for _ in resolutions
        )

    def pool_bins(self, levels: Pyramid, boxes: Tensor, level: int | None, bins: int) -> Tensor:
        pool = super().pool_bins
        pooled = [pool(levels, boxes, level, resolution) for resolution in self.resolutions]
        logits = [layers(x.mean(dim=(2, 3))) for layers, x in zip(self.attention, pooled, strict=True)]
        weights = torch.stack(logits).softmax(dim=0)[..., None, None]  # [resolutions, B * R, 1, 1, 1]
        first, *rest = (
            weight * F.interpolate(x, bins, mode="bilinear")
            for weight, x in zip(weights, pooled, strict=True)
        )
        total: Tensor = sum(rest, first)
        return total


_PAPER = merge_tables(
    MPSR_FPN,
    {
        "backbone": {"support_stem": True},
        "regions": MPSR_FPN["regions"] | {"kind": "context_aware"},
        "support": {"mode": "whole", "side_px": 256},
    },
)

register_method(
    Method(
        "dcnet",
        detector="rcnn",
        aggregator="dcnet",
        recipes={"paper": _PAPER, "*": {"aggregator": {"start": "identity", "mask_padding": True}}},
    )
)
