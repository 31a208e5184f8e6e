"""The region proposal network, with MMDetection's conventions rather than torchvision's."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fsodbench.errors import StudyError
from fsodbench.methods.backbones.base import Backbone
from fsodbench.methods.boxes import clip_boxes, decode_deltas, encode_deltas, mask_scores, suppress_boxes
from fsodbench.methods.contract import BoxBatch, Part, Pyramid, Size, Targets
from fsodbench.methods.ops.constants import compute_once, get_constant
from fsodbench.methods.ops.normaliser import compute_loss_normaliser
from fsodbench.methods.ops.padding import gather_rows
from fsodbench.methods.ops.random import draw_uniform
from fsodbench.methods.rcnn import sampling
from fsodbench.methods.registry import register

_ASPECT_RATIOS = (0.5, 1.0, 2.0)  # Height over width.
_NEGATIVE_IOU = 0.3
_NMS_IOU = 0.7


@dataclass(frozen=True)
class AnchorOutputs:
    anchors: Tensor  # [A, 4]
    logits: Tensor  # [B, A, 2]: object first, then background.
    deltas: Tensor  # [B, A, 4]
    level_counts: tuple[int, ...] = ()  # The number of anchors on each level.
    features: Tensor | None = None  # [B, cells, width]: the input of both 1x1 convolutions.


def _apply_to_cells(layer: nn.Conv2d, cells: Tensor, outputs_per_anchor: int) -> Tensor:
    outputs = F.linear(cells, layer.weight.flatten(1), layer.bias)
    return outputs.float().view(len(cells), -1, outputs_per_anchor)


def _gather_patches(levels: Pyramid, cells: Tensor) -> Tensor:
    """[B, S, 9 * C]: the zero-padded 3 x 3 patch of each of `cells` [B, S], which index all the levels."""
    grids = tuple((x.shape[2], x.shape[3]) for x in levels)

    def build_neighbours() -> Tensor:
        """[cells, 9]: indices from 1, and 0 for the padding."""
        tables, offset = [], 1
        for height, width in grids:
            indices = torch.arange(offset, offset + height * width, device=cells.device).view(height, width)
            tables.append(F.pad(indices, (1, 1, 1, 1)).unfold(0, 3, 1).unfold(1, 3, 1).reshape(-1, 9))
            offset += height * width
        return torch.cat(tables)

    tokens = [x.flatten(2).mT for x in levels]
    table = torch.cat([torch.zeros_like(tokens[0][:, :1]), *tokens], dim=1)
    neighbours = compute_once(("neighbours", grids), build_neighbours)[cells]
    return gather_rows(table, neighbours.flatten(1)).view(*cells.shape, -1)


@register("rpn", "rpn")
class RPN(Part):
    """`anchor_strides` are the anchors' sides in strides, the same on every level.

    `candidates` anchors enter suppression and `proposals` leave it, in training as in testing, as in FPD's
    code. With `inside_only`, anchors that cross the image's border are not trained.
    """

    revision = 2
    logits_per_anchor: ClassVar[int] = 2  # With 1, the background's logit is zero, which gives a sigmoid.

    def __init__(
        self,
        backbone: Backbone,
        *,
        width: int = 512,
        anchor_strides: tuple[float, ...] = (2, 4, 8, 16, 32),
        anchor_offset: float = 0.0,
        inside_only: bool = True,
        positive_iou: float = 0.7,
        samples: int = 256,
        candidates: int = 6000,
        proposals: int = 300,
    ) -> None:
        super().__init__()
        if not anchor_strides:
            raise StudyError("rpn.anchor_strides needs at least one size.")
        self.strides = backbone.strides
        self.anchor_strides = anchor_strides
        self.anchor_offset = anchor_offset
        self.inside_only = inside_only
        self.positive_iou = positive_iou
        self.samples = samples
        self.candidates = candidates
        self.proposals = proposals
        self.anchors_per_cell = len(anchor_strides) * len(_ASPECT_RATIOS)
        self.conv = nn.Conv2d(backbone.channels, width, 3, padding=1)
        self.objectness = nn.Conv2d(width, self.logits_per_anchor * self.anchors_per_cell, 1)
        self.regressor = nn.Conv2d(width, 4 * self.anchors_per_cell, 1)
        for name, parameter in self.named_parameters():
            nn.init.normal_(parameter, std=0.01 if name.endswith("weight") else 0.0)

    def forward(self, levels: Pyramid) -> AnchorOutputs:
        # The two 1x1 convolutions run once, as products over the cells of all levels.
        cells = torch.cat([self.conv(x).flatten(2).mT for x in levels], dim=1).relu()
        grids = tuple((x.shape[2], x.shape[3]) for x in levels)
        return AnchorOutputs(
            compute_once((self, grids), partial(self._build_anchors, grids, cells.device)),
            self.compute_logits(cells, self.objectness),
            _apply_to_cells(self.regressor, cells, 4),
            tuple(height * width * self.anchors_per_cell for height, width in grids),
            cells,
        )

    def compute_logits(self, features: Tensor, objectness: nn.Conv2d) -> Tensor:
        """[B, A, 2], from `AnchorOutputs.features` and a layer of the shape of `self.objectness`."""
        logits = _apply_to_cells(objectness, features, self.logits_per_anchor)
        return logits if self.logits_per_anchor == 2 else F.pad(logits, (0, 1))

    def _build_anchors(self, grids: tuple[Size, ...], device: torch.device) -> Tensor:
        """[A, 4], by level, row, column, side and then aspect ratio; not rounded."""
        roots = get_constant(_ASPECT_RATIOS, device).sqrt()
        shapes = get_constant(self.anchor_strides, device)[:, None, None] * torch.stack(
            [1 / roots, roots], dim=1
        )
        anchors = []
        for grid, stride in zip(grids, self.strides, strict=True):
            cells = torch.cartesian_prod(*(torch.arange(side, device=device) for side in grid))
            centres = (cells.flip(1)[:, None] + self.anchor_offset) * stride
            half_sides = shapes.flatten(0, 1) * (stride / 2)
            anchors.append(torch.cat([centres - half_sides, centres + half_sides], dim=2).flatten(0, 1))
        return torch.cat(anchors)

    @torch.no_grad()
    def propose_regions(self, outputs: AnchorOutputs, extents: Tensor, limit: int | None = None) -> BoxBatch:
        """Each image's proposals by descending logit margin. Dense scenes need a higher `limit`."""
        limit = limit or self.proposals
        candidate_count = min(self.candidates * limit // self.proposals, len(outputs.anchors))
        margins, best = torch.sub(*outputs.logits.unbind(dim=2)).topk(candidate_count, dim=1)
        return self.suppress_anchors(outputs, best, margins, extents, limit)

    def suppress_anchors(
        self,
        outputs: AnchorOutputs,
        indices: Tensor,
        margins: Tensor,
        extents: Tensor,
        limit: int,
        groups: Tensor | None = None,
    ) -> BoxBatch:
        """The decoded boxes of the anchors `indices` [B, R] that survive NMS within their `groups`."""
        boxes = decode_deltas(gather_rows(outputs.deltas, indices), outputs.anchors[indices])
        boxes = clip_boxes(boxes, extents)
        scores = mask_scores(margins, (boxes[..., 2:] > boxes[..., :2]).all(dim=2))
        candidates = BoxBatch(boxes, scores, indices if groups is None else groups)
        return suppress_boxes(candidates, _NMS_IOU, limit, by_label=groups is not None)

    def assign_anchors(self, anchors: Tensor, targets: Targets, extents: Tensor) -> Tensor:
        """[B, A]: each anchor's object index, BACKGROUND or UNUSED."""
        x1, y1, x2, y2 = anchors.unbind(dim=1)
        width, height = extents[..., None].unbind(dim=1)
        if self.inside_only:
            is_usable = (x1.minimum(y1) >= 0) & (x2 < width) & (y2 < height)
        else:
            is_usable = (torch.lerp(x1, x2, 0.5) < width) & (torch.lerp(y1, y2, 0.5) < height)
        return sampling.assign_boxes(
            anchors[None],
            is_usable,
            targets,
            self.positive_iou,
            _NEGATIVE_IOU,
            allow_low_quality_matches=True,
        )[0]

    def sample_anchors(self, anchors: Tensor, targets: Targets, extents: Tensor) -> sampling.Samples:
        assigned = self.assign_anchors(anchors, targets, extents)
        priorities = draw_uniform(targets.seeds, "anchors", len(anchors))
        return sampling.sample_boxes(assigned, self.samples, 0.5, priorities)

    def compute_losses(
        self, levels: Pyramid, anchors: Tensor, targets: Targets, extents: Tensor
    ) -> dict[str, Tensor]:
        """The sampled anchors are scored again, so that the backward pass skips all the other cells."""
        samples = self.sample_anchors(anchors, targets, extents)
        return self.compute_sample_losses(
            *self.score_samples(levels, samples.indices), anchors, targets, samples
        )

    def score_samples(self, levels: Pyramid, indices: Tensor) -> tuple[Tensor, Tensor]:
        """`forward`'s logits and deltas for the anchors `indices` [B, S], from their cells' 3 x 3 patches."""
        patches = _gather_patches(levels, indices // self.anchors_per_cell)
        cells = F.linear(patches, self.conv.weight.permute(0, 2, 3, 1).flatten(1), self.conv.bias).relu()
        rows = torch.arange(indices.shape[1], device=indices.device) * self.anchors_per_cell
        rows = rows + indices % self.anchors_per_cell
        logits, deltas = (
            self.compute_logits(cells, self.objectness),
            _apply_to_cells(self.regressor, cells, 4),
        )
        return gather_rows(logits, rows), gather_rows(deltas, rows)

    def compute_sample_losses(
        self, logits: Tensor, deltas: Tensor, anchors: Tensor, targets: Targets, samples: sampling.Samples
    ) -> dict[str, Tensor]:
        """`logits` [B, S, 2] and `deltas` [B, S, 4] are those of the `samples`."""
        target_deltas = encode_deltas(gather_rows(targets.boxes, samples.objects), anchors[samples.indices])
        box_errors = torch.where(samples.is_positive[..., None], deltas - target_deltas, 0.0)
        class_losses = F.cross_entropy(
            logits.flatten(0, 1), (~samples.is_positive).long().flatten(), reduction="none"
        )
        normaliser = compute_loss_normaliser(samples.is_valid.sum())
        return {
            "rpn_class": (class_losses * samples.is_valid.flatten()).sum() / normaliser,
            "rpn_box": box_errors.abs().sum() / normaliser,
        }
