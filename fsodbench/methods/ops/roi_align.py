"""RoIAlign (aligned, adaptive sampling, mean) over a pyramid, as one operator with a static output shape.

RoIAlign is linear and separable: a bin is a weighted sum of a few cells. On a CPU, `embedding_bag` computes
such sums over all channels at once, several times as fast as torchvision's kernel. On a GPU a Triton kernel
does. Both let a caller pool only the bins that it reads.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision import ops

from fsodbench.methods.ops.constants import get_constant
from fsodbench.methods.ops.triton_support import load_triton_kernels


def roi_align(
    levels: Sequence[Tensor],
    strides: Sequence[int],
    boxes: Tensor,
    level: Tensor | None,
    bins: int,
    step: int = 1,
) -> Tensor:
    """Every `step`th bin of each image's boxes [B, R, 4], from their `level` [B, R]: [B * R, C, side, side].

    `level` is None if there is only one.
    """
    if torch.compiler.is_exporting():
        return _pool_each_level(levels, strides, boxes, level, bins)[:, :, ::step, ::step]
    image_count, channels = levels[0].shape[:2]
    tables = [x.permute(0, 2, 3, 1).reshape(-1, channels) for x in levels]
    table = torch.cat(tables) if len(tables) > 1 else tables[0]
    # For each image and level: the map's first row in `table`, its height and width, and its stride.
    offsets = list(accumulate(map(len, tables), initial=0))
    layout = tuple(
        tuple(
            (offset + image * x.shape[2] * x.shape[3], *x.shape[2:], stride)
            for x, offset, stride in zip(levels, offsets, strides, strict=False)
        )
        for image in range(image_count)
    )
    grids = get_constant(layout, boxes.device, torch.long)
    shape = (*boxes.shape[:2], 4)
    grids = grids.expand(shape) if level is None else grids.gather(1, level[..., None].expand(shape))
    regions = (boxes.detach() / grids[..., 3:] - 0.5).flatten(0, 1)
    table = table.to(torch.promote_types(table.dtype, torch.float32)) if table.is_cpu else table
    pooled: Tensor = _pool_bins(table, regions, grids[..., :3].flatten(0, 1), bins, step)
    return pooled.view(-1, *[len(range(0, bins, step))] * 2, channels).permute(0, 3, 1, 2)


def _pool_each_level(
    levels: Sequence[Tensor], strides: Sequence[int], boxes: Tensor, level: Tensor | None, bins: int
) -> Tensor:
    """`roi_align` by torchvision's operator, which ONNX has. On the other levels a box is made empty."""
    images = torch.arange(len(boxes)).to(boxes)[:, None, None].expand(-1, boxes.shape[1], 1)
    pooled = []
    for index, (maps, stride) in enumerate(zip(levels, strides, strict=False)):
        regions = boxes if level is None else torch.where(level[..., None] == index, boxes, 0.0)
        regions = torch.cat([images, regions], dim=2).flatten(0, 1)
        pooled.append(ops.roi_align(maps.float(), regions, bins, 1 / stride, 0, aligned=True))
    total: Tensor = sum(pooled[1:], pooled[0])
    return total


@torch.library.custom_op("fsodbench::pool_bins", mutates_args=())
def _pool_bins(table: Tensor, regions: Tensor, grids: Tensor, bins: int, step: int) -> Tensor:
    """[R * side * side, C] from cells [T, C], for `regions` [R, 4] in cells of their `grids` [R, 3]."""
    pooled: Tensor = _allocate_output(table, regions, grids, bins, step)
    if kernels := load_triton_kernels(table):
        with torch.cuda.device(table.device):
            kernels.launch_roi_align(table.contiguous(), pooled, regions, grids, bins, step, backward=False)
    elif len(regions):
        output_bins, cells, weights = _list_terms(regions, grids, bins, step)
        pooled = _sum_rows(table, cells, weights, output_bins, len(pooled))
    return pooled


@_pool_bins.register_fake
def _allocate_output(table: Tensor, regions: Tensor, grids: Tensor, bins: int, step: int) -> Tensor:
    return table.new_empty(len(regions) * len(range(0, bins, step)) ** 2, table.shape[1])


@torch.library.custom_op("fsodbench::scatter_bins", mutates_args=())
def _scatter_bins(
    pooled: Tensor, regions: Tensor, grids: Tensor, bins: int, step: int, cell_count: int
) -> Tensor:
    """The transpose of `_pool_bins`, which is its gradient: [T, C] in float32."""
    kernels = load_triton_kernels(pooled)
    if len(regions) and not kernels:
        output_bins, cells, weights = _list_terms(regions, grids, bins, step)
        cells, order = cells.sort(stable=True)
        return _sum_rows(pooled.float(), output_bins[order], weights[order], cells, cell_count)
    table = pooled.new_zeros(cell_count, pooled.shape[-1], dtype=torch.float32)
    if kernels:
        with torch.cuda.device(table.device):
            kernels.launch_roi_align(table, pooled.contiguous(), regions, grids, bins, step, backward=True)
    return table


@_scatter_bins.register_fake
def _allocate_gradient(
    pooled: Tensor, regions: Tensor, grids: Tensor, bins: int, step: int, cell_count: int
) -> Tensor:
    return pooled.new_empty(cell_count, pooled.shape[-1], dtype=torch.float32)


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    table, regions, grids, bins, step = inputs
    ctx.save_for_backward(regions, grids)
    ctx.sizes = (bins, step, len(table))


def _compute_gradient(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return _scatter_bins(gradient, *ctx.saved_tensors, *ctx.sizes), None, None, None, None


_pool_bins.register_autograd(_compute_gradient, setup_context=_save_context)


def _sum_rows(table: Tensor, rows: Tensor, weights: Tensor, outputs: Tensor, output_count: int) -> Tensor:
    """Each output's weighted sum of `rows` of `table`. `outputs` is sorted."""
    offsets = torch.searchsorted(outputs, torch.arange(output_count, device=outputs.device))
    return F.embedding_bag(rows, table, offsets, mode="sum", per_sample_weights=weights.to(table.dtype))


def _list_terms(regions: Tensor, grids: Tensor, bins: int, step: int) -> tuple[Tensor, Tensor, Tensor]:
    """The output bin, the cell and the weight of every non-zero term, sorted by bin."""
    first, height, width = grids.unbind(dim=1)
    x1, y1, x2, y2 = regions.nan_to_num().unbind(dim=1)
    rows, row_weights = _compute_axis_weights(y1, y2, height, bins, step)
    columns, column_weights = _compute_axis_weights(x1, x2, width, bins, step)
    row_starts = first[:, None, None] + rows * width[:, None, None]
    # [R, side, side, S, S]
    weights = row_weights[:, :, None, :, None] * column_weights[:, None, :, None, :]
    cells = row_starts[:, :, None, :, None] + columns[:, None, :, None, :]
    terms = (weights > 0).flatten().nonzero()[:, 0]
    return terms // weights.shape[3:].numel(), cells.take(terms), weights.take(terms)


def _compute_axis_weights(
    start: Tensor, end: Tensor, cells: Tensor, bins: int, step: int
) -> tuple[Tensor, Tensor]:
    """The cells [R, bins, S] that each bin reads along one axis, and their weights."""
    extent = ((end - start) / bins)[:, None, None]
    sample_counts = extent.ceil().clamp(min=1)
    max_samples = int(sample_counts.max())
    sample = torch.arange(max_samples, device=start.device)
    bin_index = torch.arange(0, bins, step, device=start.device)[:, None]
    positions = start[:, None, None] + extent * (bin_index + (sample + 0.5) / sample_counts)
    cells = cells[:, None, None]
    sample_weights = ((sample < sample_counts) & (positions >= -1) & (positions <= cells)) / sample_counts
    positions = positions.clamp(min=0).minimum(cells - 1)
    index = positions[..., :1].long() + torch.arange(max_samples + 1, device=start.device)
    bilinear = (1 - (positions[..., None] - index[..., None, :]).abs()).clamp(min=0)
    return index, (bilinear * sample_weights[..., None]).sum(dim=2)
