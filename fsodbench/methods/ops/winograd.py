"""3x3 convolution by Winograd's minimal filtering (Lavin and Gray, 2016), as matrix products.

Along one axis, m outputs take m + 2 products instead of 3m: y = A [(G w) * (B x)]. Maps are cut into tiles
of 4 x 4 outputs, which take 36 products instead of 144. A 7 x 7 region is one tile, which takes 81 instead of
441; its rounding errors are ten times as large, about 1e-5 of the output, but it is only three layers deep.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

# By outputs a side: where the polynomials are evaluated, besides infinity. These keep rounding errors small.
_POINTS = {4: (0, 2 / 3, -2 / 3, 1.5, -1.5), 7: (0.25, -0.25, 0.7, -0.7, 1.1, -1.1, 2, -2)}


def _build_vandermonde(outputs: int, terms: int) -> Tensor:
    """From a polynomial's `terms` coefficients to its values at the points."""
    finite = torch.tensor(_POINTS[outputs], dtype=torch.float64)[:, None] ** torch.arange(terms)
    return torch.cat([finite, torch.eye(terms)[-1:]])


@cache
def _build_matrices(outputs: int) -> tuple[Tensor, Tensor, Tensor]:
    """A, G and B."""
    a, g, b = (_build_vandermonde(outputs, terms) for terms in (outputs, 3, outputs + 2))
    return a.T.float(), g.float(), b.inverse().T.float()


def convolve_3x3(x: Tensor, weight: Tensor, linear: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """`F.conv2d(x, weight, padding=1)`, channels last, with `linear` for the large products."""
    height, width = x.shape[2:]
    cells = x.permute(0, 2, 3, 1)
    if (height, width) == (7, 7):
        a, g, b = _build_matrices(7)
        tiles = _filter_tiles(cells.permute(1, 2, 0, 3), weight, a, g, b[:, 1:-1], linear)  # No need to pad.
        return tiles.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)
    padded = F.pad(cells, (0, 0, 1, 1 + -width % 4, 1, 1 + -height % 4))
    # [6, 6, B, rows, columns, C] -> [4, 4, B, rows, columns, C] -> [B, C, H, W]
    tiles = _filter_tiles(
        padded.unfold(1, 6, 4).unfold(2, 6, 4).movedim((4, 5), (0, 1)), weight, *_build_matrices(4), linear
    )
    outputs = tiles.permute(2, 3, 0, 4, 1, 5).flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)
    return outputs[..., :height, :width].contiguous(memory_format=torch.channels_last)


def _filter_tiles(
    tiles: Tensor, weight: Tensor, a: Tensor, g: Tensor, b: Tensor, linear: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """[n, n, ..., C] -> [m, m, ..., C], one row of points at a time so that the work stays in the cache."""
    (outputs, inputs), points, side = weight.shape[:2], len(g), len(a)
    rows = tiles.flatten(1)
    taps = weight.permute(2, 3, 0, 1).reshape(9, -1)
    filtered = rows.new_empty(points, side, tiles[0, 0, ..., 0].numel() * outputs)
    for reads, filters, row in zip(b, torch.kron(g, g).split(points), filtered, strict=True):
        signals = (b @ (reads @ rows).view(len(rows), -1)).view(points, -1, inputs)
        kernels = (filters @ taps).view(points, outputs, inputs)
        torch.mm(a, torch.stack(list(map(linear, signals, kernels))).flatten(1), out=row)
    del rows
    return (a @ filtered.flatten(1)).view(side, side, *tiles.shape[2:-1], outputs)
