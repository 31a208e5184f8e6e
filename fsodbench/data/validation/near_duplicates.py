"""Finding near-duplicates of training images: resaved copies, adjacent video frames and shifted views."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import fft, ndimage

from fsodbench.data.imaging.images import load_thumbnail

SIDE_PX = 64
MAX_SHIFTED_PAIRS = 400_000  # The search over shifts costs about 100 times more per pair.
_MIN_GRADIENT_SIMILARITY = 0.8
_MIN_DETAIL_CORRELATION = 0.65
_MIN_OVERLAP_FRACTION = 0.25

Maps = NDArray[np.float32]


def load_grey_thumbnail(path: Path) -> NDArray[np.uint8]:
    """Return the `[SIDE_PX, SIDE_PX]` greyscale thumbnail used for comparison. Decodes the entire file."""
    grey = load_thumbnail(path, 2 * SIDE_PX).convert("L")
    return np.asarray(grey.resize((SIDE_PX, SIDE_PX), Image.Resampling.BOX))


def find_near_duplicates(
    train: Sequence[NDArray[np.uint8]], test: Sequence[NDArray[np.uint8]]
) -> list[tuple[int, int]]:
    """Return `(train_index, test_index)` for each test thumbnail that has a near-duplicate in `train`."""
    if not len(train) or not len(test):
        return []
    descriptors = np.array([_compute_gradient_descriptor(pixels) for pixels in train])
    matches = {}
    for start in range(0, len(test), 256):
        similarities = (
            np.array([_compute_gradient_descriptor(pixels) for pixels in test[start : start + 256]])
            @ descriptors.T
        )
        for row in np.flatnonzero(similarities.max(axis=1) > _MIN_GRADIENT_SIMILARITY).tolist():
            matches[start + row] = int(similarities[row].argmax())
    if len(train) * len(test) <= MAX_SHIFTED_PAIRS:
        spectra = np.array([_compute_coarse_spectrum(pixels) for pixels in train])
        for index in sorted(set(range(len(test))) - matches.keys()):
            products = spectra * _compute_coarse_spectrum(test[index]).conj()
            peaks = fft.irfft2(products, overwrite_x=True, workers=-1).max(axis=(1, 2))
            if (
                _compute_max_correlation(train[best_index := int(peaks.argmax())], test[index])
                > _MIN_DETAIL_CORRELATION
            ):
                matches[index] = best_index
    return [(matches[index], index) for index in sorted(matches)]


def _normalise_l2(values: Maps) -> Maps:
    return values / max(float(np.linalg.norm(values)), 1e-6)


def _compute_gradient_descriptor(pixels: NDArray[np.uint8]) -> Maps:
    """Return the unit-norm gradients of a 12 x 12 version, which are robust to exposure and compression."""
    coarse = np.asarray(Image.fromarray(pixels).resize((12, 12), Image.Resampling.BOX), np.float32)
    return _normalise_l2(np.concatenate([np.diff(coarse, axis=0).ravel(), np.diff(coarse, axis=1).ravel()]))


def extract_detail(pixels: Maps, sigma: float) -> Maps:
    """Return the contrast-normalised high frequencies, so that one strong edge cannot dominate."""
    high_pass = pixels - ndimage.gaussian_filter(pixels, sigma)
    return np.asarray(high_pass / (np.sqrt(ndimage.gaussian_filter(high_pass**2, 2 * sigma)) + 1), np.float32)


def _compute_coarse_spectrum(pixels: NDArray[np.uint8]) -> NDArray[np.complex64]:
    downsampled = pixels.reshape(SIDE_PX // 2, 2, SIDE_PX // 2, 2).mean(axis=(1, 3), dtype=np.float32)
    return np.asarray(fft.rfft2(_normalise_l2(extract_detail(downsampled, 1))), np.complex64)


def _compute_max_correlation(first: NDArray[np.uint8], second: NDArray[np.uint8]) -> float:
    """Return the maximum, over all shifts, of the images' detail correlation within their overlap."""

    def correlate_maps(fixed: Maps, moving: Maps) -> Maps:
        size = (2 * SIDE_PX, 2 * SIDE_PX)
        return np.asarray(fft.irfft2(fft.rfft2(fixed, size) * fft.rfft2(moving, size).conj()), np.float32)

    first_detail, second_detail = (
        extract_detail(first.astype(np.float32), 1.5),
        extract_detail(second.astype(np.float32), 1.5),
    )
    ones = np.ones_like(first_detail)
    has_min_overlap = correlate_maps(ones, ones) >= _MIN_OVERLAP_FRACTION * first_detail.size
    energy = (correlate_maps(first_detail**2, ones) * correlate_maps(ones, second_detail**2))[
        has_min_overlap
    ].clip(1)
    return float((correlate_maps(first_detail, second_detail)[has_min_overlap] / np.sqrt(energy)).max())
