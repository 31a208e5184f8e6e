"""Stable sorts of detections in linear time. NumPy's stable sort of floats takes O(n log n)."""

import numpy as np
from numba import njit
from numpy.typing import NDArray

from fsodbench.types import Floats, ImageSet, Ints

_SIGN_BIT = np.uint64(1 << 63)


def rank_image_ids(truth: ImageSet) -> Ints:
    """Each image's index among the sorted ids, by which pycocotools breaks score ties."""
    return np.argsort(np.argsort(np.array([image.id for image in truth.images]), kind="stable"))


@njit(cache=True)
def group_by_key(keys: Ints, group_count: int) -> tuple[Ints, Ints]:
    """Counting sort of `keys` in `range(group_count)`: the stable order, and each group's offset in it."""
    offsets = np.zeros(group_count + 1, np.int64)
    for key in keys:
        offsets[key + 1] += 1
    offsets = offsets.cumsum()
    next_index = offsets.copy()
    order = np.empty(len(keys), np.int64)
    for i, key in enumerate(keys):
        order[next_index[key]] = i
        next_index[key] += 1
    return order, offsets


@njit(cache=True)
def argsort_scores(score: Floats) -> Ints:
    """The stable descending order of finite scores, by a radix sort of their bits."""
    bits: NDArray[np.uint64] = (score + 0.0).view(np.uint64)  # Adding zero turns -0.0 into 0.0.
    counts = np.zeros((8, 256), np.int64)
    for i in range(len(bits)):
        if not bits[i] & _SIGN_BIT:
            bits[i] ^= ~_SIGN_BIT
        for byte in range(8):
            counts[byte, np.uint8(bits[i] >> np.uint64(8 * byte))] += 1
    order = np.arange(len(bits))
    next_order, next_bits = np.empty_like(order), np.empty_like(bits)
    for byte in range(8):
        if counts[byte].max() < len(bits):
            next_index = counts[byte].cumsum() - counts[byte]
            for i in range(len(bits)):
                digit = np.uint8(bits[i] >> np.uint64(8 * byte))
                next_order[next_index[digit]], next_bits[next_index[digit]] = order[i], bits[i]
                next_index[digit] += 1
            order, next_order, bits, next_bits = next_order, order, next_bits, bits
    return order
