"""Random numbers as a pure function of seeds that are tensors.

There is no generator state, so an image gets the same draws in any batch, on any rank and on any device, and
a CUDA graph draws new numbers whenever its input seeds change.
"""

import math
import zlib

import torch
from torch import Tensor

from fsodbench.methods.ops.constants import compute_once

# SplitMix64's constants (Steele et al., 2014), as signed 64-bit integers. Products wrap around.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9 - 2**64
_SECOND_MULTIPLIER = 0x94D049BB133111EB - 2**64
_BITS = 23


def draw_uniform(seeds: Tensor, purpose: str, count: int) -> Tensor:
    """[B, count] values in the open interval (0, 1), for integer seeds [B]. Each `purpose` is independent."""

    def compute_offsets() -> Tensor:
        first = zlib.crc32(purpose.encode()) << 30
        return torch.arange(first, first + count, device=seeds.device) * _INCREMENT

    x = seeds[:, None] + compute_once(("random", purpose, count), compute_offsets)
    x = (x ^ (x >> 30)).mul_(_FIRST_MULTIPLIER)
    x = (x ^ (x >> 27)).mul_(_SECOND_MULTIPLIER)
    # The arithmetic shift leaves a signed value, so adding one half centres the range.
    return ((x >> (64 - _BITS)) * 2.0**-_BITS).add_(0.5 + 2.0 ** -(_BITS + 1))


def draw_normal(seeds: Tensor, purpose: str, count: int) -> Tensor:
    """[B, count] standard normal values."""
    return math.sqrt(2) * (2 * draw_uniform(seeds, purpose, count) - 1).erfinv()
