"""Scaling integer and floating-point samples of any range to 8 bits."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsodbench.types import Bools, Floats

_TAIL_FRACTION = 0.01  # The central interval excludes this fraction of the values at each end.
_OUTLIER_DISTANCE = 2  # Beyond the central interval, in multiples of its width.
_MIN_QUANTILE_COUNT = 8  # With fewer values, none is an outlier.
_SAMPLED_PIXELS = 2**20
_CHUNK_ROWS = 256
# Conventional nodata values, which files often use without declaring them.
_NODATA_VALUES = (-999, -9999, -32767, -32768, -99999, -999999, -(2**31), 1 - 2**31, 2**31 - 1, 2**32 - 1)
_NODATA_MAGNITUDE = 1e19  # Such as -3.4e38, the lowest float32.
# Either a border without data, or real black and real saturation.
_LIMIT_VALUES = (0, 2**15 - 1, 2**16 - 1)


def scale_to_uint8(
    samples: NDArray[Any], nodata: float | None = None, is_visible: Bools | None = None
) -> NDArray[np.uint8]:
    """Map `[H, W, C]` samples linearly to 0..255, with one range for all channels so that hue is preserved.

    The range excludes outliers, which are clipped, pixels where `is_visible` is false, and nodata values.
    """
    stride = math.ceil(math.sqrt(samples.shape[0] * samples.shape[1] / _SAMPLED_PIXELS))
    subset = samples[::stride, ::stride]
    values = _mask_nodata(subset if is_visible is None else subset[is_visible[::stride, ::stride]], nodata)
    low, high = _estimate_range(values[~np.isnan(values) & ~np.isin(values, _NODATA_VALUES)])
    scaled = np.empty(samples.shape, np.uint8)
    for start in range(0, len(samples), _CHUNK_ROWS):
        chunk = _mask_nodata(samples[start : start + _CHUNK_ROWS], nodata) - low
        chunk = chunk * (255 / (high - low)) if high > low else 128 + 128 * np.sign(chunk)
        scaled[start : start + _CHUNK_ROWS] = np.rint(np.nan_to_num(chunk, copy=False).clip(0, 255))
    return scaled


def _mask_nodata(samples: NDArray[Any], nodata: float | None) -> Floats:
    """`samples` as float64, with NaN for `nodata` and for infinite or huge values."""
    values = samples.astype(np.float64)
    values[abs(values) >= _NODATA_MAGNITUDE] = np.nan
    if nodata is not None:
        with np.errstate(over="ignore"):  # Compared in the dtype of `samples`, as it was written.
            values[samples == nodata] = np.nan
    return values


def _estimate_range(values: Floats) -> tuple[float, float]:
    """The minimum and maximum of `values` without outliers."""
    if not values.size:
        return 0.0, 0.0
    is_limit = np.isin(values, _LIMIT_VALUES)
    interior = values if is_limit.all() else values[~is_limit]
    low, high = _compute_central_interval(interior)
    if low == high:  # On a constant background, the other values give the range.
        others = interior[interior != low]
        if others.size < _MIN_QUANTILE_COUNT and is_limit.sum() > _TAIL_FRACTION * values.size:
            others = values[values != low]
        if others.size or (others := values[values != low]).size:
            other_low, other_high = _compute_central_interval(others)
            low, high = min(low, other_low), max(high, other_high)
    distance = _OUTLIER_DISTANCE * (high - low)
    inliers = values[(values >= low - distance) & (values <= high + distance)]
    low, high = float(inliers.min()), float(inliers.max())
    # A large region at a limit value keeps a margin, so that it stays distinct from the extreme inliers.
    limits = values[is_limit]
    margin = (high - low) / 2
    has_dark_region = (limits < low).sum() > _TAIL_FRACTION * values.size
    has_bright_region = (limits > high).sum() > _TAIL_FRACTION * values.size
    return low - margin * bool(has_dark_region), high + margin * bool(has_bright_region)


def _compute_central_interval(values: Floats) -> tuple[float, float]:
    tail_count = math.ceil(_TAIL_FRACTION * values.size) if values.size >= _MIN_QUANTILE_COUNT else 0
    indices = [tail_count, values.size - 1 - tail_count]
    low, high = np.partition(values, indices)[indices].tolist()
    return low, high
