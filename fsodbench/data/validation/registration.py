"""Deciding whether one thumbnail is a resized, recompressed or augmented copy of another."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage

from fsodbench.data.validation.near_duplicates import SIDE_PX, Maps, extract_detail
from fsodbench.types import Bools, Floats

_ANGLES = np.radians(np.arange(-45, 46, 9))  # Flips and quarter turns extend these to the full circle.
_SCALES = 1.125 ** np.arange(-4, 5)
_COARSE_PX = SIDE_PX // 2
_MAX_COARSE_SHIFT_PX = 8
_REFINEMENT_STEPS = 10
_UNWARPED_CORRELATION = 0.85  # Minimum correlation of a copy's detail.
_MIN_OVERLAP_FRACTION = 0.35
# The minimum correlation after warping, by the fraction of textured pixels. With little texture, a warp
# also aligns distinct images, such as two rectangles on plain backgrounds.
_TEXTURED_FRACTIONS = (0.1, 0.45)
_WARPED_CORRELATIONS = (0.7, 0.5)
# Smooth images correlate by chance, so a correlation below the first value needs the second as its z-score.
_CONCLUSIVE_CORRELATION = 0.75
_MIN_Z_SCORE = 8
_MOVED_OBJECT_RESIDUAL = 0.5  # In standard deviations of the image.


@dataclass(frozen=True, eq=False)
class Thumbnail:
    pixels: NDArray[np.uint8]  # [SIDE_PX, SIDE_PX], grey
    aspect_ratio: float  # Width over height of the image.
    box_mask: Bools  # [SIDE_PX, SIDE_PX], true inside labelled boxes.

    @cached_property
    def detail(self) -> Maps:
        return extract_detail(self.pixels.astype(np.float32), 1.5)


def correlate_unwarped(first: Thumbnail, others: Maps) -> Maps:
    """Return `[N, 8]` correlations of the 8 symmetries of `first` with `[N, pixels]` normalised maps."""
    return others @ normalise_maps(_list_symmetries(first.detail)).reshape(8, -1).T


def normalise_maps(maps: Maps) -> Maps:
    return np.asarray(maps / np.linalg.norm(maps, axis=(-2, -1), keepdims=True).clip(1e-3), np.float32)


def is_copy(first: Thumbnail, second: Thumbnail, *, search_warps: bool = True) -> bool:
    """Whether both show one photograph. `search_warps` adds rotation, crop, shear and padding to flips."""
    if abs(first.pixels.astype(np.int16) - second.pixels).max() <= 2:
        return True
    (correlations,) = correlate_unwarped(first, normalise_maps(second.detail).reshape(1, -1))
    if correlations.max() > _UNWARPED_CORRELATION:
        return not _have_objects_moved(first, second, int(correlations.argmax()), np.eye(2, 3))
    textured_fraction = min((abs(thumbnail.detail) > 0.5).mean() for thumbnail in (first, second))
    if not search_warps or textured_fraction < _TEXTURED_FRACTIONS[0]:
        return False
    symmetry, transform = _search_transform(first, second)
    fixed = _list_symmetries(first.pixels.astype(np.float32))[symmetry]
    transform = _refine_transform(fixed, second.pixels.astype(np.float32), transform)
    overlap = _find_overlap(transform)
    if overlap.mean() < _MIN_OVERLAP_FRACTION:
        return False
    details = [
        extract_detail(x, 1.5) * overlap for x in (fixed, _warp_pixels(second.pixels, transform, "nearest"))
    ]
    normalised = normalise_maps(np.array(details))
    correlation = float(normalised.prod(axis=0).sum())
    # Bartlett's formula gives the variance of a chance correlation from the two power spectra.
    variance = (abs(fft.fft2(normalised, norm="ortho")) ** 2).prod(axis=0).sum() / overlap.mean()
    if correlation < min(_CONCLUSIVE_CORRELATION, math.tanh(_MIN_Z_SCORE * math.sqrt(variance))):
        return False
    threshold = float(np.interp(textured_fraction, _TEXTURED_FRACTIONS, _WARPED_CORRELATIONS))
    return correlation > threshold and not _have_objects_moved(first, second, symmetry, transform)


def _list_symmetries[T: np.generic](pixels: NDArray[T]) -> NDArray[T]:
    return np.array([np.rot90(flipped, turns) for flipped in (pixels, pixels[::-1]) for turns in range(4)])


def _make_grid(side_px: int) -> Floats:
    """Return `[3, pixels]` homogeneous (y, x) coordinates, with the origin at the centre."""
    return np.vstack([np.indices((side_px, side_px)).reshape(2, -1) - (side_px - 1) / 2, np.ones(side_px**2)])


def _warp_pixels(pixels: NDArray[np.generic], transforms: Floats, mode: str = "constant") -> Maps:
    """Sample `pixels` where each `[..., 2, 3]` transform maps the pixel grid."""
    side_px = len(pixels)
    coordinates = np.moveaxis(transforms @ _make_grid(side_px), -2, 0) + (side_px - 1) / 2
    sampled = ndimage.map_coordinates(pixels.astype(np.float32), coordinates, order=1, mode=mode)  # type: ignore[call-overload]
    return np.asarray(sampled, np.float32).reshape(*transforms.shape[:-2], side_px, side_px)


def _find_overlap(transform: Floats) -> Bools:
    return _warp_pixels(np.ones((SIDE_PX, SIDE_PX)), transform) > 0.5


def _search_transform(first: Thumbnail, second: Thumbnail) -> tuple[int, Floats]:
    """Return the best-correlated symmetry of `first` and transform of `second`, by exhaustive search."""
    stretch = np.diag([1, second.aspect_ratio])
    rotations = [
        np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
        for angle in _ANGLES
    ]
    matrices = [
        scale * np.linalg.inv(stretch) @ rotation @ stretch for rotation in rotations for scale in _SCALES
    ]
    ratio = first.aspect_ratio / second.aspect_ratio  # Padding or cropping to another shape scales one axis.
    matrices += [np.diag(factors) for factors in ([1, ratio], [ratio, 1], [1, 1 / ratio], [1 / ratio, 1])]
    transforms = np.pad(np.array(matrices), ((0, 0), (0, 0), (0, 1)))

    fixed, moving = (
        extract_detail(
            thumbnail.pixels.reshape(_COARSE_PX, 2, _COARSE_PX, 2).mean(axis=(1, 3), dtype=np.float32), 1.5
        )
        for thumbnail in (first, second)
    )
    fixed_spectra = fft.rfft2(normalise_maps(_list_symmetries(fixed)))
    moving_spectra = fft.rfft2(normalise_maps(_warp_pixels(moving, transforms)))
    shifts = np.arange(-_MAX_COARSE_SHIFT_PX, _MAX_COARSE_SHIFT_PX + 1)
    correlations = fft.irfft2(fixed_spectra[:, None] * moving_spectra.conj())[..., shifts[:, None], shifts]
    symmetry, index, row, column = np.unravel_index(correlations.argmax(), correlations.shape)
    transform = transforms[index]
    transform[:, 2] = transform[:, :2] @ (-2.0 * shifts[[row, column]])
    return int(symmetry), transform


def _refine_transform(fixed: Maps, moving: Maps, transform: Floats) -> Floats:
    """Apply Gauss-Newton steps on the squared difference of the images' smoothed detail."""
    fixed, moving = (extract_detail(ndimage.gaussian_filter(x, 1), 3) for x in (fixed, moving))
    grid = _make_grid(SIDE_PX)
    for _ in range(_REFINEMENT_STEPS):
        warped = _warp_pixels(moving, transform, "nearest")
        overlap = _find_overlap(transform).ravel()
        gradients = np.array(np.gradient((fixed + warped) / 2)).reshape(2, 1, -1)
        jacobian = (gradients * grid).reshape(6, -1) * overlap
        step = np.linalg.solve(jacobian @ jacobian.T + np.eye(6), jacobian @ (fixed - warped).ravel())
        transform = transform + transform[:, :2] @ step.reshape(2, 3)
    return transform


def _have_objects_moved(first: Thumbnail, second: Thumbnail, symmetry: int, transform: Floats) -> bool:
    """Whether both the boxes and their pixels differ after alignment, as in two frames of a fixed camera."""
    overlap = _find_overlap(transform)
    masks = (
        _list_symmetries(first.box_mask)[symmetry] & overlap,
        _warp_pixels(second.box_mask, transform) > 0.5,
    )
    areas = [int(mask.sum()) for mask in masks]
    if 2 * (masks[0] & masks[1]).sum() > min(areas) or not max(areas):
        return False
    images = _list_symmetries(first.pixels)[symmetry], _warp_pixels(second.pixels, transform, "nearest")
    fixed, warped = ((x - x[overlap].mean()) / max(x[overlap].std(), 1) for x in images)
    return bool(np.mean((fixed - warped)[masks[0] ^ masks[1]] ** 2) > _MOVED_OBJECT_RESIDUAL**2)
