"""The stage that turns a box, or a support, into one vector."""

from typing import cast

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from fsodbench.methods.backbones.base import Backbone
from fsodbench.methods.contract import Part, Pyramid, SupportFeatures
from fsodbench.methods.ops.constants import get_constant
from fsodbench.methods.ops.roi_align import roi_align
from fsodbench.methods.registry import register


class RegionStage(Part):
    """`forward(levels, boxes [B, R, 4])` gives region vectors [B, R, width]."""

    width: int

    def compute_shot_vectors(self, support: SupportFeatures) -> Tensor:
        """One class vector for each shot: [N, K, width]."""
        raise NotImplementedError


class MLPStage(RegionStage):
    """A stage whose vectors end with the activations of `output_layer`, and that can pool from any level."""

    strides: tuple[int, ...]  # Of the levels that it reads.

    @property
    def output_layer(self) -> nn.Linear:
        raise NotImplementedError

    def compute_hidden(self, levels: Pyramid, boxes: Tensor, level: int | None) -> tuple[Tensor, Tensor]:
        """The leading features of the vectors, which bypass `output_layer`, and that layer's input."""
        raise NotImplementedError

    def forward(
        self, levels: Pyramid, boxes: Tensor, level: int | None = None, extra_layer: nn.Linear | None = None
    ) -> Tensor:
        """`level` overrides the choice by box size. The activations of `extra_layer` are appended."""
        bypass, hidden = self.compute_hidden(levels, boxes, level)
        layers = [self.output_layer] if extra_layer is None else [self.output_layer, extra_layer]
        return torch.cat([bypass, *(layer(hidden).relu() for layer in layers)], dim=2)

    def compute_shot_vectors(self, support: SupportFeatures) -> Tensor:
        vectors: Tensor = self(
            [x.flatten(0, 1) for x in support.levels], support.boxes.reshape(-1, 1, 4)
        ).sigmoid()
        return vectors.view(*support.boxes.shape[:2], -1)


def pool_with_margin(
    levels: Pyramid, strides: tuple[int, ...], boxes: Tensor, bins: int, span_cells: int
) -> Tensor:
    """[B, R, bins + 2, bins + 2, C]: each box [B, R, 4] in `bins` a side, with a margin of one bin.

    A box is read from the finest level on which it spans at most `span_cells`.
    """
    sides = boxes[..., 2:] - boxes[..., :2]
    max_sides = get_constant(tuple(stride * span_cells for stride in strides[:-1]), boxes.device)
    # Anchors lie exactly on these limits, and the square root removes their areas' rounding error.
    level = torch.bucketize((sides[..., 0] * sides[..., 1]).sqrt(), max_sides)
    expanded = boxes.add(torch.cat([-sides, sides], dim=-1), alpha=1 / bins)
    cells: Tensor = (
        roi_align(levels, strides, expanded, level, bins + 2).movedim(1, -1).unflatten(0, boxes.shape[:2])
    )
    return cells


@register("regions", "mlp")
class PooledStage(MLPStage):
    """The box's mean feature, for classification, and a small MLP over its bins, for regression."""

    def __init__(
        self,
        backbone: Backbone,
        *,
        bins: PositiveInt = 4,
        reduced: PositiveInt = 32,
        hidden: PositiveInt = 128,
        span_cells: PositiveInt = 8,
    ) -> None:
        super().__init__()
        self.width = backbone.channels + hidden
        self.strides = backbone.strides
        self.bins = bins
        self.span_cells = span_cells
        self.reduce = nn.Linear(backbone.channels, reduced)
        # Model files store these layers under the indices 0 and 2.
        self.layout = nn.Sequential(
            nn.Linear((bins + 2) ** 2 * reduced, hidden), nn.ReLU(), nn.Linear(hidden, hidden)
        )

    @property
    def output_layer(self) -> nn.Linear:
        return cast("nn.Linear", self.layout[2])

    def compute_hidden(self, levels: Pyramid, boxes: Tensor, level: int | None) -> tuple[Tensor, Tensor]:
        selected = slice(None) if level is None else slice(level, level + 1)
        cells = pool_with_margin(levels[selected], self.strides[selected], boxes, self.bins, self.span_cells)
        content = F.layer_norm(
            cells[:, :, 1:-1, 1:-1].mean(dim=(2, 3), dtype=torch.float32), cells.shape[-1:]
        )
        return content, self.layout[:2](self.reduce(cells).relu().flatten(2))
