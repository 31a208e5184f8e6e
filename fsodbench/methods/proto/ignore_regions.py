"""Unlabelled regions of base images that may hold novel objects.

Base images show novel objects without labels. A class-agnostic head that is trained to treat them as
background learns to miss exactly those, and a few shots cannot undo it.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from fsodbench.methods.boxes import mask_scores
from fsodbench.methods.contract import BoxBatch
from fsodbench.methods.fcos.targets import (
    BACKGROUND,
    UNUSED,
    CellTargets,
    compute_cell_centres,
    measure_sides,
)


@dataclass(frozen=True)
class IgnoreMask:
    cells: Tensor  # [B, H, W], true where ignored.
    stride: int

    @classmethod
    def from_similarity(
        cls, maps: Tensor, stride: int, class_means: Tensor, boxes: Tensor, extents: Tensor, fraction: float
    ) -> Self:
        """The `fraction` of each map with the highest cosine to any class's mean.

        Labelled `boxes` [B, M, 4] and their margins are never ignored: they supervise object boundaries.
        """
        cosines = F.conv2d(F.normalize(maps, dim=1), F.normalize(class_means, dim=1)[..., None, None]).float()
        similarity = F.max_pool2d(cosines.amax(dim=1), 3, stride=1, padding=1).flatten(1)
        centres = compute_cell_centres((maps.shape[2], maps.shape[3]), stride, maps.device)
        is_image = (centres - stride / 2 < extents[:, None]).all(dim=2)
        rank = ((is_image.sum(dim=1, keepdim=True) - 1) * (1 - fraction)).long()
        quantile = torch.where(is_image, similarity, torch.inf).sort().values.gather(1, rank)
        sides = boxes[..., 2:] - boxes[..., :2]
        margins = (sides / 4).clamp(stride / 2, stride) * (sides > 0)  # Padding rows stay empty.
        distances, _ = measure_sides(centres, boxes + torch.cat([-margins, margins], dim=2))
        is_ignored = (similarity > quantile) & ~(distances > 0).any(dim=1)
        return cls(is_ignored.view(len(maps), *maps.shape[2:]), stride)

    def _look_up_points(self, points: Tensor) -> Tensor:
        height, width = self.cells.shape[1:]
        column, row = (points / self.stride).long().unbind(dim=2)
        return self.cells.flatten(1).gather(1, row.clamp(0, height - 1) * width + column.clamp(0, width - 1))

    def mask_cells(self, cells: CellTargets) -> CellTargets:
        """The targets, with ignored background cells excluded from training."""
        is_ignored = self._look_up_points(cells.centres) & (cells.assigned == BACKGROUND)
        return replace(cells, assigned=cells.assigned.masked_fill(is_ignored, UNUSED))

    def mask_proposals(self, proposals: BoxBatch) -> BoxBatch:
        """The proposals, with those whose centre is ignored marked as padding."""
        is_ignored = self._look_up_points((proposals.boxes[..., :2] + proposals.boxes[..., 2:]) / 2)
        return replace(proposals, scores=mask_scores(proposals.scores, ~is_ignored))
