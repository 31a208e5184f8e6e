"""MPSR: additional positive samples of each object at several scales (Wu et al., 2020)."""

import math
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from fsodbench.errors import StudyError
from fsodbench.methods.config.recipes import merge_tables
from fsodbench.methods.contract import Batch, Images, Memory, Pyramid
from fsodbench.methods.ops.normaliser import compute_loss_normaliser
from fsodbench.methods.ops.padding import gather_rows
from fsodbench.methods.ops.random import draw_uniform
from fsodbench.methods.rcnn.paper_settings import MPSR_FPN
from fsodbench.methods.rcnn.regions import MLPStage
from fsodbench.methods.rcnn.transfer import TransferRCNN
from fsodbench.methods.registry import Method, register, register_method
from fsodbench.methods.state import get_cacheable_trunk

Scale = tuple[PositiveInt, NonNegativeInt, NonNegativeInt]  # Side in pixels, RPN level, region level.
_MAX_SHIFT = 1 / 14  # A random crop of 7/8 of a centred square, as a fraction of the crop's side.


def jitter_squares(boxes: Tensor, uniform: Tensor) -> Tensor:
    """[B, 4]: a square of each box's longer side, shifted from its centre according to `uniform` [B, 2]."""
    low, high = boxes.chunk(2, dim=1)
    side = (high - low).amax(dim=1, keepdim=True)
    centre = (low + high) / 2 + (2 * uniform - 1) * _MAX_SHIFT * side
    return torch.cat([centre - side / 2, centre + side / 2], dim=1)


def resample_windows(maps: Tensor, stride: int, windows: Tensor, is_flipped: Tensor, cells: int) -> Tensor:
    """[B, C, cells, cells]: each map's window [B, 4], in pixels, and mirrored where `is_flipped` [B]."""
    fractions = (torch.arange(cells, device=maps.device) + 0.5) / cells
    x1, y1, x2, y2 = windows[..., None].unbind(dim=1)
    xs = torch.lerp(x1, x2, torch.where(is_flipped[:, None], 1 - fractions, fractions))
    ys = torch.lerp(y1, y2, fractions)
    height, width = maps.shape[2:]
    grid = torch.stack(torch.broadcast_tensors(xs[:, None] / width, ys[..., None] / height), dim=-1)
    return F.grid_sample(maps.float(), 2 * grid / stride - 1, align_corners=False)


@register("detector", "mpsr")
class MPSR(TransferRCNN):
    """In training, one object of each query is also a positive of the RPN and the classifier at each scale.

    With `source = "pixels"`, the backbone runs on the object at each of `scales`. With "features", its maps
    of the query are resampled instead. Without `scales`, each level has one, of its median anchor's size.
    """

    inference_settings = TransferRCNN.inference_settings

    def __init__(
        self,
        *parts: Any,
        source: Literal["features", "pixels"] = "features",
        scales: tuple[Scale, ...] = (),
        refinement_weight: NonNegativeFloat = 0.1,
        **settings: Any,
    ) -> None:
        super().__init__(*parts, **settings)
        if not isinstance(self.regions, MLPStage):
            raise StudyError('MPSR needs regions.kind = "mlp" or "fully_connected".')
        if source == "pixels" and get_cacheable_trunk(self) is not None:
            raise StudyError('detector.source = "pixels" needs a trained backbone; use "features".')
        strides, region_level_count = self.backbone.strides, len(self.regions.strides)
        median_anchor = sorted(self.rpn.anchor_strides)[len(self.rpn.anchor_strides) // 2]
        self.scales = scales or tuple(
            (round(median_anchor * stride), level, min(level, region_level_count - 1))
            for level, stride in enumerate(strides)
        )
        if any(rpn >= len(strides) or region >= region_level_count for _, rpn, region in self.scales):
            raise StudyError(
                f"detector.scales needs RPN levels below {len(strides)} and region levels below "
                f"{region_level_count}."
            )
        self.source = source
        self.refinement_weight = refinement_weight

    def compute_losses(
        self, batch: Batch, query: Pyramid, memory: Memory, shot_vectors: Tensor
    ) -> dict[str, Tensor]:
        losses = super().compute_losses(batch, query, memory, shot_vectors)
        anchor_logits, region_logits, labels = self.score_object_scales(batch, query)
        is_object = labels >= 0
        object_count = compute_loss_normaliser(is_object.sum(), minimum=0)

        # The anchors join the mean over the RPN's own samples.
        sample_count = self.rpn.samples * len(labels)
        anchor_loss = -(anchor_logits.log_softmax(dim=2)[..., 0] * is_object[:, None]).sum()
        anchor_count = sample_count + object_count * anchor_logits.shape[1]
        region_labels = labels[:, None].expand(region_logits.shape[:2])
        region_loss = F.cross_entropy(
            region_logits.mT, region_labels, ignore_index=-1, reduction="none"
        ).sum()
        region_count = compute_loss_normaliser(is_object.sum() * len(self.scales))
        return losses | {
            "rpn_class": (losses["rpn_class"] * sample_count + anchor_loss) / anchor_count,
            "refinement": self.refinement_weight * region_loss / region_count,
        }

    def score_object_scales(self, batch: Batch, query: Pyramid) -> tuple[Tensor, Tensor, Tensor]:
        """For one object per query: anchor logits [B, A, 2], class logits [B, S, classes + 1] and its label.

        The label of a query without objects is -1.
        """
        targets = batch.targets
        rows = (draw_uniform(targets.seeds, "refined object", 1) * targets.count_objects()).long()
        boxes = gather_rows(targets.boxes, rows)[:, 0]
        draws = draw_uniform(targets.seeds, "refined windows", 3 * len(self.scales)).split(3, dim=1)
        anchor_logits, vectors = [], []
        for (side_px, rpn_level, region_level), uniform in zip(self.scales, draws, strict=True):
            windows, is_flipped = jitter_squares(boxes, uniform[:, :2]), uniform[:, 2] < 0.5
            stride = self.backbone.strides[rpn_level]
            cells = math.ceil(side_px / stride)
            if self.source == "pixels":
                levels = self.backbone(self._crop_objects(batch.images, windows, is_flipped, side_px))
                rpn_maps = levels[rpn_level][..., :cells, :cells]
                windows = F.pad(torch.full_like(windows[:, 2:], side_px), (2, 0))
            else:
                levels = query
                rpn_maps = resample_windows(query[rpn_level], stride, windows, is_flipped, cells)
            anchor_logits.append(self._score_central_anchors(rpn_maps, side_px / stride))
            vectors.append(self.regions(levels, windows[:, None], region_level))
        region_logits = self.head.compute_logits(torch.cat(vectors, dim=1))
        return torch.cat(anchor_logits, dim=1), region_logits, targets.labels.gather(1, rows)[:, 0]

    def _crop_objects(self, images: Images, windows: Tensor, is_flipped: Tensor, side_px: int) -> Images:
        assert images.pixel_batch is not None
        factor = max(scale[0] for scale in self.scales) // side_px  # Supersampling, against aliasing.
        pixels = resample_windows(images.pixel_batch, 1, windows, is_flipped, factor * side_px)
        extents = torch.full_like(images.extents, side_px)
        return Images(extents, extents, F.avg_pool2d(pixels, factor))

    def _score_central_anchors(self, maps: Tensor, side_cells: float) -> Tensor:
        """Logits of the anchors of the nearest size, in the central 2 x 2 cells, or 3 x 3 of an odd grid."""
        cells = maps.shape[-1]
        centre = slice(max(cells // 2 - 1, 0), (cells + 3) // 2)
        features = self.rpn.conv(maps)[..., centre, centre].flatten(2).mT.relu()
        distances = [abs(math.log(side / side_cells)) for side in self.rpn.anchor_strides]
        logits = self.rpn.compute_logits(features, self.rpn.objectness)
        # [B, cells, sizes, aspect ratios, 2]
        logits = logits.view(*features.shape[:2], len(distances), -1, 2)
        return logits[:, :, distances.index(min(distances))].flatten(1, 2)


_PAPER_SCALES = [(32, 0, 0), (64, 1, 0), (128, 2, 0), (256, 3, 1), (512, 4, 2), (800, 4, 3)]

register_method(
    Method(
        "mpsr",
        detector="mpsr",
        recipes={
            "paper": merge_tables(MPSR_FPN, {"detector": {"source": "pixels", "scales": _PAPER_SCALES}})
        },
    )
)
