"""The cells of a support level as attention keys, with the crops' padding masked.

A cell's weight in a softmax or a mean is multiplied by its visibility, the fraction of it that shows the
image. A cell of pure padding therefore has no effect, and a crop without padding is unchanged.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from fsodbench.methods.aggregator import pool_supports, to_tokens
from fsodbench.methods.contract import SupportFeatures

_MASKED_LOGIT = -1e4  # Finite, and within the range of float16.
_MIN_VISIBILITY = 1e-6


def compute_cell_overlaps(boxes: Tensor, side: int, stride: int) -> Tensor:
    """The area in pixels of each cell of a square grid that is inside a box: [..., 4] -> [..., h, w]."""
    edges = torch.arange(side + 1, device=boxes.device) * stride
    spans = (boxes[..., 2:, None].minimum(edges[1:]) - boxes[..., :2, None].maximum(edges[:-1])).clamp(min=0)
    widths, heights = spans.unbind(dim=-2)
    return heights[..., None] * widths[..., None, :]


@dataclass(frozen=True)
class SupportCells:
    maps: Tensor  # [N, K, C, h, w]
    visibility: Tensor | None  # [N, K, 1, h, w]; None if padding is not masked.

    @classmethod
    def from_level(cls, support: SupportFeatures, level: int, mask_padding: bool) -> Self:
        maps, stride = support.levels[level], support.strides[level]
        if not mask_padding:
            return cls(maps, None)
        if support.visible_boxes is None:
            return cls(maps, torch.ones_like(maps[:, :, :1]))
        overlaps = compute_cell_overlaps(support.visible_boxes, maps.shape[-1], stride)
        return cls(maps, (overlaps / stride**2)[:, :, None].to(maps.dtype))

    @property
    def tokens(self) -> Tensor:
        """[N, K, hw, C]"""
        return to_tokens(self.maps)

    @property
    def bias(self) -> Tensor | None:
        """[N, K, 1, hw]: the term that `add_bias` adds to attention logits."""
        if self.visibility is None:
            return None
        return self.visibility.flatten(-2).log().clamp(min=_MASKED_LOGIT)

    def pool_mean(self, cells: int) -> Self:
        """The mean of each window of `cells` a side."""
        if self.visibility is None or cells == 1:
            return type(self)(pool_supports(self.maps, cells), self.visibility)
        return self._divide_by_visibility(
            pool_supports(self.maps * self.visibility, cells), pool_supports(self.visibility, cells)
        )

    def pool_max(self, cells: int) -> Self:
        """The maximum of each window of `cells` a side."""
        if self.visibility is None:
            return type(self)(pool_supports(self.maps, cells, F.max_pool2d), None)
        maps = pool_supports(torch.where(self.visibility > 0, self.maps, -torch.inf), cells, F.max_pool2d)
        visibility = pool_supports(self.visibility, cells)
        return type(self)(torch.where(visibility > 0, maps, 0.0), visibility)

    def average_shots(self) -> Self:
        """The mean over shots, which leaves K = 1."""
        if self.visibility is None:
            return type(self)(self.maps.mean(dim=1, keepdim=True), None)
        return self._divide_by_visibility(
            (self.maps * self.visibility).mean(dim=1, keepdim=True), self.visibility.mean(dim=1, keepdim=True)
        )

    @classmethod
    def _divide_by_visibility(cls, weighted_maps: Tensor, visibility: Tensor) -> Self:
        return cls(weighted_maps / visibility.clamp(min=_MIN_VISIBILITY), visibility)
