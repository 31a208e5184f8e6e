"""Metrics on resamples of the test images. Detections are matched once, and images are reweighted."""

from collections.abc import Iterator, Sequence

import numpy as np

from fsodbench.analysis.metrics.matching import Matches
from fsodbench.analysis.metrics.precision import Groups, get_group_labels
from fsodbench.analysis.metrics.standard_metrics import (
    COMBINED_GROUPS,
    PAIRED_METRICS,
    average_groups,
    compute_weighted_metrics,
)
from fsodbench.types import Floats, Ints

RESAMPLE_COUNT = 1000
_BLOCK_SIZE = 128  # Resamples per kernel call: fills the vector registers and fits in the CPU cache.


def sample_image_weights(image_count: int, resample_count: int = RESAMPLE_COUNT) -> Iterator[Floats]:
    """Blocks [images, resamples] of each image's multiplicity. The seed is fixed, so all runs are paired."""
    rng = np.random.default_rng(0)
    for start in range(0, resample_count, _BLOCK_SIZE):
        indices = rng.integers(image_count, size=(min(_BLOCK_SIZE, resample_count - start), image_count))
        yield np.stack([np.bincount(row, minlength=image_count) for row in indices], axis=1, dtype=np.float64)


def compute_group_precision(
    matches: Matches,
    groups: Groups,
    weights: Floats,
    metrics: Sequence[str] = PAIRED_METRICS,
    combined: bool = False,
) -> Floats:
    """[groups, sizes, metrics, resamples]: each group's score under each column of `weights`.

    With `combined`, the first axis is `COMBINED_GROUPS`.
    """
    means = average_groups(compute_weighted_metrics(matches, weights, metrics), matches.truth.classes, groups)
    return np.stack([means[name] for name in (COMBINED_GROUPS if combined else groups)])


def bootstrap_precision(
    matches: Matches, groups: Groups, metrics: Sequence[str] = PAIRED_METRICS, combined: bool = False
) -> Floats:
    """As `compute_group_precision`, on resamples. Use it only for variances: its mean is biased."""
    counts = [
        matches.object_counts[labels] for labels in get_group_labels(matches.truth.classes, groups).values()
    ]
    corrections = list(map(_compute_bessel_correction, counts))
    if combined:
        corrections = [_compute_bessel_correction(np.concatenate(counts)), np.max(corrections, axis=0)]
    blocks = [
        compute_group_precision(matches, groups, weights, metrics, combined)
        for weights in sample_image_weights(len(matches.truth.images))
    ]
    return np.asarray(np.concatenate(blocks, axis=-1) * np.array(corrections)[:, :, None, None])


def _compute_bessel_correction(object_counts: Ints) -> Floats:
    """[classes, sizes] -> [sizes], pooled over the classes.

    Resampling underestimates each class's variance by one degree of freedom, which matters where a size bin
    has two or three objects per class.
    """
    return np.asarray(
        np.sqrt(object_counts.sum(axis=0) / np.maximum((object_counts - 1).clip(0).sum(axis=0), 1))
    )
