"""Stacking tensors of different sizes."""

from collections.abc import Sequence

import torch
from torch import Tensor


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def stack_padded(maps: Sequence[Tensor], multiple: int = 1, size: tuple[int, int] | None = None) -> Tensor:
    """[C, H, W] tensors as one channels-last batch, with zeros at the right and bottom, up to any `size`."""
    shapes = {x.shape[1:] for x in maps}
    height, width = size or (round_up(max(sides), multiple) for sides in zip(*shapes, strict=True))
    if shapes == {(height, width)}:
        return torch.stack([x.permute(1, 2, 0) for x in maps]).permute(0, 3, 1, 2)
    batch = maps[0].new_zeros(len(maps), height, width, len(maps[0])).permute(0, 3, 1, 2)
    for index, x in enumerate(maps):
        batch[index, :, : x.shape[1], : x.shape[2]] = x
    return batch


def stack_rows(rows: Sequence[Tensor], capacity: int, value: float = 0) -> Tensor:
    """Tensors [M, ...] as [B, max(capacity, M), ...], padded with `value`."""
    capacity = max(capacity, *map(len, rows))
    batch = rows[0].new_full((len(rows), capacity, *rows[0].shape[1:]), value)
    for index, x in enumerate(rows):
        batch[index, : len(x)] = x
    return batch


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Each image's rows: values [B, R, D] at indices [B, S] give [B, S, D]."""
    return values.gather(1, indices[..., None].expand(-1, -1, values.shape[2]))
