"""Deformable attention on one level (Zhu et al., 2021), and the sinusoidal encodings of its inputs.

P counts the sequences of a batch, T the cells of a map, and Q the queries.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fsodbench.methods.contract import Size

# The paper trains the offsets at a tenth of the learning rate. Under Adam, scaling their output does that.
_OFFSET_SCALE = 0.1


def encode_positions(positions: Tensor, width: int) -> Tensor:
    """[...] -> [..., width]: the sine and the cosine of each of `width / 2` geometric frequencies."""
    frequencies = 1e-4 ** (torch.arange(0, width, 2, device=positions.device) / width)
    angles = positions[..., None] * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)


@dataclass(frozen=True)
class Grid:
    """The geometry of padded maps, in cells."""

    size: Size
    centres: Tensor  # [1, T, 2] as x, y.
    extents: Tensor  # [P, 1, 2]: each image's width and height.

    @classmethod
    def from_maps(cls, maps: Tensor, extents_px: Tensor, stride: int) -> Self:
        height, width = maps.shape[-2:]
        cells = torch.cartesian_prod(*(torch.arange(side, device=maps.device) for side in (height, width)))
        return cls((height, width), cells.flip(1)[None] + 0.5, extents_px[:, None] / stride)

    @property
    def is_inside(self) -> Tensor:
        """[P, T, 1]: whether a cell shows any of its image."""
        return (self.centres - 0.5 < self.extents).all(dim=2, keepdim=True)

    def encode_cells(self, width: int) -> Tensor:
        """[P, T, width]: each cell's position, relative to its image's extent."""
        return encode_positions(2 * math.pi * self.centres / self.extents, width // 2).flatten(-2)


class DeformableAttention(nn.Module):
    """Each head reads `points` bilinear samples around a reference point, with predicted weights."""

    def __init__(self, width: int, heads: int, points: int) -> None:
        super().__init__()
        self.heads = heads
        self.offsets = nn.Linear(width, heads * points * 2)
        self.weights = nn.Linear(width, heads * points)
        self.to_value, self.to_output = nn.Linear(width, width), nn.Linear(width, width)
        for name, parameter in self.named_parameters():
            is_projection = name in ("to_value.weight", "to_output.weight")
            (nn.init.xavier_uniform_ if is_projection else nn.init.zeros_)(parameter)
        # Initially each head looks in a direction of its own, and its points are 1, 2, ... cells away.
        angles = torch.arange(heads) * (2 * math.pi / heads)
        directions = F.normalize(torch.stack([angles.cos(), angles.sin()], dim=1), p=math.inf, dim=1)
        distances = torch.arange(1, points + 1)[:, None]
        self.offsets.bias.data = (directions[:, None] * distances).flatten() / _OFFSET_SCALE

    def forward(self, queries: Tensor, references: Tensor, cells: Tensor, grid: Grid) -> Tensor:
        """Queries [P, Q, C] at `references` [P or 1, Q, 2], in cells, read `cells` [P, T, C]."""
        sequence_count, query_count, width = queries.shape
        # [P * heads, C / heads, H, W]. Float32, because bfloat16 cannot resolve a fraction of a cell.
        values = (self.to_value(cells) * grid.is_inside).mT.reshape(-1, width // self.heads, *grid.size)
        offsets = self.offsets(queries).float().view(sequence_count, query_count, self.heads, -1, 2)
        x, y = (references[:, :, None, None] + _OFFSET_SCALE * offsets).transpose(1, 2).unbind(dim=-1)
        points = 2 * torch.stack([x / grid.size[1], y / grid.size[0]], dim=-1).flatten(0, 1) - 1
        samples = F.grid_sample(values.float(), points, align_corners=False)  # [P * heads, d, Q, points]
        weights = self.weights(queries).view(sequence_count, query_count, self.heads, -1).softmax(dim=-1)
        attended = (samples * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum(dim=-1)
        output: Tensor = self.to_output(attended.reshape(sequence_count, width, query_count).mT)
        return output
