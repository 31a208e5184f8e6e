"""GPU kernels for the two operators whose work depends on their input values: NMS and RoIAlign.

Their loops run on the device, so each is one launch that a CUDA graph can capture. Import this module only
through `load_triton_kernels`, because some builds of PyTorch have no Triton.
"""

# mypy: ignore-errors
# Triton compiles these functions from their source, and reads only `tl.constexpr` annotations.

import triton
import triton.language as tl
from torch import Tensor

_NMS_BLOCK = 128
_MAX_CHANNEL_BLOCK = 1024


@triton.jit
def _load_boxes(boxes, groups, index, mask):
    x1 = tl.load(boxes + 4 * index, mask, 0.0)
    y1 = tl.load(boxes + 4 * index + 1, mask, 0.0)
    x2 = tl.load(boxes + 4 * index + 2, mask, 0.0)
    y2 = tl.load(boxes + 4 * index + 3, mask, 0.0)
    return x1, y1, x2, y2, tl.load(groups + index, mask, 0).to(tl.int32)


@triton.jit
def _compare_boxes(ax1, ay1, ax2, ay2, a_group, bx1, by1, bx2, by2, b_group, max_iou):
    """[a, b]: whether two boxes of one group overlap by more than `max_iou`."""
    width = tl.minimum(ax2[:, None], bx2[None, :]) - tl.maximum(ax1[:, None], bx1[None, :])
    height = tl.minimum(ay2[:, None], by2[None, :]) - tl.maximum(ay1[:, None], by1[None, :])
    intersection = tl.maximum(width, 0.0) * tl.maximum(height, 0.0)
    union = ((ax2 - ax1) * (ay2 - ay1))[:, None] + ((bx2 - bx1) * (by2 - by1))[None, :] - intersection
    return (intersection > max_iou * union) & (a_group[:, None] == b_group[None, :])


@triton.jit(do_not_specialize=["box_count", "limit"])
def _nms_kernel(boxes, groups, scores, order, kept, box_count, limit, max_iou, BLOCK: tl.constexpr):
    """One program for each image. It visits blocks of boxes by descending score until `limit` are kept."""
    image = tl.program_id(0)
    boxes += image * box_count * 4
    groups += image * box_count
    scores += image * box_count
    order += image * box_count
    kept += image * limit
    lane = tl.arange(0, BLOCK)
    start = 0
    kept_count = 0
    while (start < box_count) & (kept_count < limit):
        is_valid = tl.load(scores + start + lane, start + lane < box_count, -float("inf")) > -float("inf")
        index = tl.load(order + start + lane, is_valid, 0)
        x1, y1, x2, y2, group = _load_boxes(boxes, groups, index, is_valid)
        candidate = is_valid.to(tl.int32)
        for first in range(0, kept_count, BLOCK):
            is_kept = first + lane < kept_count
            kept_index = tl.load(kept + first + lane, is_kept, 0, volatile=True)
            kx1, ky1, kx2, ky2, kept_group = _load_boxes(boxes, groups, kept_index, is_kept)
            overlaps = _compare_boxes(x1, y1, x2, y2, group, kx1, ky1, kx2, ky2, kept_group, max_iou)
            candidate *= 1 - tl.max(overlaps.to(tl.int32), axis=1)
        # Greedy NMS within the block is the fixed point of "keep what no kept, better box overlaps".
        overlaps = _compare_boxes(x1, y1, x2, y2, group, x1, y1, x2, y2, group, max_iou)
        is_suppressed_by = (overlaps & (lane[None, :] < lane[:, None])).to(tl.int32)
        keep = candidate
        change_count = 1
        while change_count > 0:
            updated = candidate * (1 - tl.max(is_suppressed_by * keep[None, :], axis=1))
            change_count = tl.sum((updated != keep).to(tl.int32), axis=0)
            keep = updated
        position = kept_count + tl.cumsum(keep, axis=0) - 1
        tl.store(kept + position, index, (keep > 0) & (position < limit))
        tl.debug_barrier()  # The next block reads what this one stored.
        kept_count += tl.sum(keep, axis=0)
        start = tl.where(tl.sum(is_valid.to(tl.int32), axis=0) == BLOCK, start + BLOCK, box_count)


def launch_nms(boxes: Tensor, scores: Tensor, groups: Tensor, max_iou: float, kept: Tensor) -> None:
    """Write the indices that `nms.select_boxes` returns into `kept` [B, limit], which is filled with -1."""
    scores, order = scores.contiguous().sort(descending=True, stable=True)
    arguments = (boxes.contiguous(), groups.contiguous(), scores, order, kept)
    _nms_kernel[(len(boxes),)](
        *arguments, boxes.shape[1], kept.shape[1], max_iou, _NMS_BLOCK, num_warps=16, enable_fp_fusion=True
    )


@triton.jit
def _locate_bin(regions, side_cells, index, BINS: tl.constexpr):
    """Along one axis: a bin's start, its samples' count and spacing, and the range of cells read."""
    region_start = tl.load(regions)
    extent = (tl.load(regions + 2) - region_start) / BINS
    start = region_start + extent * index
    sample_count = tl.maximum(tl.ceil(extent), 1.0)
    spacing = extent / sample_count
    last_cell = (side_cells - 1).to(tl.float32)
    first = tl.minimum(tl.maximum(start + 0.5 * spacing, 0.0), last_cell)
    last = tl.minimum(tl.maximum(start + extent - 0.5 * spacing + 1.0, 0.0), last_cell)
    return start, sample_count, spacing, first.to(tl.int32), last.to(tl.int32) + 1


@triton.jit
def _compute_cell_weight(cell, start, sample_count, spacing, side_cells):
    """The mean bilinear weight of a cell. Samples are over half a cell apart, so at most 4 are near it."""
    centre = cell * 1.0
    size = side_cells.to(tl.float32)
    first_sample = tl.floor((centre - 1.0 - start) / tl.maximum(spacing, 1e-6) - 0.5)
    first_sample = tl.minimum(tl.maximum(first_sample, 0.0), sample_count - 1.0)
    weight = 0.0
    for offset in tl.static_range(6):
        position = start + spacing * (first_sample + offset + 0.5)
        is_read = (first_sample + offset < sample_count) & (position >= -1.0) & (position <= size)
        distance = tl.abs(tl.minimum(tl.maximum(position, 0.0), size - 1.0) - centre)
        weight += tl.where(is_read, tl.maximum(1.0 - distance, 0.0), 0.0)
    return weight / sample_count


@triton.jit
def _roi_align_kernel(
    table, pooled, regions, grids, channels,
    BINS: tl.constexpr, STEP: tl.constexpr, SIDE: tl.constexpr, BACKWARD: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program for each bin and block of channels. With `BACKWARD`, it adds `pooled` into `table`."""
    output_bin = tl.program_id(0)
    region = output_bin // (SIDE * SIDE)
    first_cell = tl.load(grids + 3 * region)
    height = tl.load(grids + 3 * region + 1).to(tl.int32)
    width = tl.load(grids + 3 * region + 2).to(tl.int32)
    row_index = output_bin // SIDE % SIDE * STEP
    column_index = output_bin % SIDE * STEP
    top, row_samples, row_spacing, first_row, end_row = _locate_bin(
        regions + 4 * region + 1, height, row_index, BINS
    )
    left, column_samples, column_spacing, first_column, end_column = _locate_bin(
        regions + 4 * region, width, column_index, BINS
    )
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = channel < channels
    output = pooled + output_bin.to(tl.int64) * channels + channel
    values = tl.load(output, mask, 0.0).to(tl.float32) if BACKWARD else tl.zeros([BLOCK], tl.float32)
    for row in range(first_row, end_row):
        row_weight = _compute_cell_weight(row, top, row_samples, row_spacing, height)
        for column in range(first_column, end_column):
            weight = row_weight * _compute_cell_weight(column, left, column_samples, column_spacing, width)
            cell = table + (first_cell + row * width + column) * channels + channel
            if BACKWARD:
                tl.atomic_add(cell, weight * values, mask, sem="relaxed")
            else:
                values += weight * tl.load(cell, mask, 0.0).to(tl.float32)
    if not BACKWARD:
        tl.store(output, values, mask)


def launch_roi_align(
    table: Tensor, pooled: Tensor, regions: Tensor, grids: Tensor, bins: int, step: int, *, backward: bool
) -> None:
    """Fill `pooled` [R * side * side, C] from `table` [cells, C], or add its transpose into `table`."""
    channels = pooled.shape[1]
    side = len(range(0, bins, step))
    block = min(triton.next_power_of_2(channels), _MAX_CHANNEL_BLOCK)
    if len(pooled):
        _roi_align_kernel[(len(pooled), triton.cdiv(channels, block))](
            table, pooled, regions.contiguous(), grids.contiguous(), channels,
            bins, step, side, backward, block, num_warps=max(1, block // 512), enable_fp_fusion=True,
        )  # fmt: skip
