"""Exact area weights of boxes and masks on a feature grid. A product with the features pools them."""

import torch
from torch import Tensor

from fsodbench.methods.contract import Size


def compute_axis_weights(edges: Tensor, cell_count: int, *, is_centred: bool = False) -> Tensor:
    """[..., E] -> [..., E - 1, cell_count]: the fraction of each interval that lies in each cell.

    `is_centred` weights an interval by a parabola, which is zero at its ends.
    """
    cell_edges = torch.arange(cell_count + 1, device=edges.device) / cell_count
    lengths = edges.diff(dim=-1).clamp(min=1e-6)[..., None]
    cumulative = ((cell_edges - edges[..., :-1, None]) / lengths).clamp(0, 1)
    return (cumulative**2 * (3 - 2 * cumulative) if is_centred else cumulative).diff(dim=-1)


def _divide_boxes(boxes: Tensor, bin_count: int) -> tuple[Tensor, Tensor]:
    """The edges [R, bin_count + 1] of equal bins, along y and along x."""
    steps = torch.arange(bin_count + 1, device=boxes.device) / bin_count
    return torch.lerp(boxes[:, 1:2], boxes[:, 3:], steps), torch.lerp(boxes[:, :1], boxes[:, 2:3], steps)


def compute_bin_weights(boxes: Tensor, grid: Size, bin_count: int, *, is_centred: bool = False) -> Tensor:
    """[R, bin_count ** 2, cells]. A row sums to the fraction of its bin that is inside the image."""
    rows, columns = (
        compute_axis_weights(edges, side, is_centred=is_centred)
        for edges, side in zip(_divide_boxes(boxes, bin_count), grid, strict=True)
    )
    return (rows[:, :, None, :, None] * columns[:, None, :, None, :]).flatten(3).flatten(1, 2)


def compute_box_weights(boxes: Tensor, grid: Size, *, is_centred: bool = False) -> Tensor:
    """[R, cells]"""
    return compute_bin_weights(boxes, grid, 1, is_centred=is_centred)[:, 0]


def compute_mask_coverage(masks: Tensor, windows: Tensor, grid: Size) -> Tensor:
    """[R, cells]: the fraction of each cell that a mask [R, L, L] over its window [R, 4] covers."""
    rows, columns = (
        compute_axis_weights(edges, side) * (edges.diff() * side)[..., None]
        for edges, side in zip(_divide_boxes(windows, masks.shape[-1]), grid, strict=True)
    )
    return (rows.mT @ masks.to(rows) @ columns).flatten(1)


def normalise_weights(coverage: Tensor) -> Tensor:
    """Rows that sum to 1, or to 0 for an empty mask."""
    return coverage / coverage.sum(dim=1, keepdim=True).clamp(min=1e-3)


def compute_containment(coverage: Tensor) -> Tensor:
    """[R, R]: the fraction of mask i that lies in mask j, exactly so for masks of whole cells."""
    roots = coverage.clamp(0, 1).sqrt()
    return (roots @ roots.T / coverage.sum(dim=1, keepdim=True).clamp(min=1e-3)).clamp(max=1)
