"""SAM 2's masks of box and point prompts, each decoded in a small window around its prompt.

A window is resampled to 12 x 12 cells, where SAM decodes all 64 x 64, so a prompt costs about 20 times fewer
MACs and every shape is static.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fsodbench.methods.foundation.pooling import compute_mask_coverage
from fsodbench.methods.foundation.trunk import FoundationOutputs
from fsodbench.methods.ops.constants import get_constant

_WINDOW_CELLS = 12
_WINDOW_SPAN = 0.22  # A window gets the position encodings of this central fraction of SAM's input.
_BOX_CONTEXT = 1.6  # A window's side, in sides of its box.
_POINT_CONTEXT = 2.4
_EDGE_LOGIT = -0.5  # A mask's box is at this level, because labelled boxes are looser than masks.
_EDGE_UPSAMPLING = 4
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Masks:
    boxes: Tensor  # [R, 4]; without area for an empty mask.
    coverage: Tensor  # [R, cells] of the feature grid.
    predicted_ious: Tensor  # [R]
    is_truncated: Tensor  # [R]: whether it reaches an edge of its window that is not the image's.


def segment_boxes(segmenter: Any, outputs: FoundationOutputs, boxes: Tensor) -> Masks:
    """One mask for each box."""
    return _segment(segmenter, outputs, boxes, is_point=False)


def segment_centres(segmenter: Any, outputs: FoundationOutputs, boxes: Tensor) -> Masks:
    """Three consecutive masks, from part to whole, of each box's centre. The box only sizes the window."""
    return _segment(segmenter, outputs, boxes, is_point=True)


def _segment(segmenter: Any, outputs: FoundationOutputs, boxes: Tensor, *, is_point: bool) -> Masks:
    cell_counts = get_constant(tuple(outputs.mask_features[-1].shape[:0:-1]), boxes.device)
    centres, sides = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    context = _POINT_CONTEXT if is_point else _BOX_CONTEXT
    window_sides = (sides * context).maximum(_WINDOW_CELLS / cell_counts).clamp(max=1)
    # On a cell's edge, so that the smallest window needs no interpolation.
    origins = ((centres - window_sides / 2) * cell_counts).round().clamp(min=0) / cell_counts
    origins = origins.minimum(1 - window_sides)
    windows = torch.cat([origins, origins + window_sides], dim=1)

    points = centres[:, None] if is_point else boxes.view(-1, 2, 2)
    window_points = (points - origins[:, None]) / window_sides[:, None]
    logits, predicted_ious = _decode_windows(segmenter, outputs.mask_features, windows, window_points)
    windows = windows.repeat_interleave(logits.shape[1], dim=0)
    logits = logits.flatten(0, 1).float()
    mask_boxes = _find_boxes(logits, windows)
    is_inner_edge = (windows > _TOLERANCE) & (windows < 1 - _TOLERANCE)
    return Masks(
        mask_boxes,
        compute_mask_coverage(logits > 0, windows, outputs.grid),
        predicted_ious.flatten().float(),
        (((mask_boxes - windows).abs() < _TOLERANCE) & is_inner_edge).any(dim=1),
    )


def _decode_windows(
    segmenter: Any, levels: Sequence[Tensor], windows: Tensor, points: Tensor
) -> tuple[Tensor, Tensor]:
    """Logits [P, masks, L, L] and IoUs [P, masks], for each window's point or corners [P, 1 or 2, 2]."""
    encoder = segmenter.prompt_encoder
    is_point = points.shape[1] == 1
    points_px = (0.5 + (points - 0.5) * _WINDOW_SPAN) * encoder.input_image_size - 0.5
    if is_point:
        labels = torch.ones(len(points), 1, 1, dtype=torch.long, device=points.device)
        prompts, _ = encoder(points_px[:, None], labels, None, None)
    else:
        prompts, _ = encoder(None, None, points_px.view(-1, 1, 4), None)
    positions = 0.5 + (_create_grid(_WINDOW_CELLS, points.device) - 0.5) * _WINDOW_SPAN
    encodings = segmenter.shared_image_embedding(positions[None]).permute(0, 3, 1, 2)
    *details, embeddings = (
        _sample_windows(x, windows, _WINDOW_CELLS * zoom) for x, zoom in zip(levels, (4, 2, 1), strict=True)
    )
    logits, predicted_ious, *_ = segmenter.mask_decoder(
        image_embeddings=embeddings,
        image_positional_embeddings=encodings.expand_as(embeddings),
        sparse_prompt_embeddings=prompts,
        dense_prompt_embeddings=encoder.no_mask_embed.weight.view(1, -1, 1, 1),
        multimask_output=is_point,
        high_resolution_features=details,
    )
    return logits[:, 0], predicted_ious[:, 0]


def _create_grid(side: int, device: torch.device) -> Tensor:
    """[side, side, 2]: the x and y of each cell's centre in the unit square."""
    centres = (torch.arange(side, device=device) + 0.5) / side
    return torch.stack(torch.meshgrid(centres, centres, indexing="xy"), dim=2)


def _sample_windows(maps: Tensor, windows: Tensor, side: int) -> Tensor:
    """[C, H, W] -> [P, C, side, side]"""
    corners = windows[:, None, None]
    points = torch.lerp(corners[..., :2], corners[..., 2:], _create_grid(side, windows.device))
    samples = F.grid_sample(
        maps[None], 2 * points.view(1, -1, side, 2) - 1, padding_mode="border", align_corners=False
    )
    return samples.view(len(maps), -1, side, side).transpose(0, 1).contiguous()


def _find_boxes(logits: Tensor, windows: Tensor) -> Tensor:
    profiles = torch.stack([logits.amax(dim=1), logits.amax(dim=2)], dim=1)  # Along x, then along y.
    is_inside = F.interpolate(profiles, scale_factor=_EDGE_UPSAMPLING, mode="linear") > _EDGE_LOGIT
    length = is_inside.shape[2]
    indices = torch.arange(length, device=logits.device)
    starts = torch.where(is_inside, indices, length).amin(dim=2)
    ends = torch.where(is_inside, indices + 1, 0).amax(dim=2).maximum(starts)
    return torch.cat([torch.lerp(windows[:, :2], windows[:, 2:], x / length) for x in (starts, ends)], dim=1)
