"""Average precision from matches, optionally with a weight for each image.

Letters as in `matching`, and `D` bootstrap resamples, each a column of image weights.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from numba import njit

from fsodbench.analysis.metrics.matching import Bits, Matches
from fsodbench.types import Bools, Floats, Ints

Groups = Mapping[str, Sequence[str]]
_RECALL_STEPS = {"coco": 100, "voc07": 10, "voc": 0}


def compute_average_precision(matches: Matches) -> Floats:
    """AP [C, S, T]; NaN without objects."""
    return compute_weighted_precision(matches, np.ones((len(matches.truth.images), 1)))[..., 0]


def compute_weighted_precision(matches: Matches, weights: Floats) -> Floats:
    """AP [C, S, T, D] as if each image occurred `weights[image, d]` times in the test set."""
    weights = np.ascontiguousarray(weights, np.float64)
    ap: Floats = _integrate_precision(
        matches.class_offsets,
        matches.image,
        matches.true_positive,
        matches.false_positive,
        count_weighted_objects(matches, weights),
        weights,
        len(matches.convention.thresholds),
        _RECALL_STEPS[matches.convention.rule],
    )
    return ap


def count_weighted_objects(matches: Matches, weights: Floats) -> Floats:
    """[C, S, D] the total weight of the objects that count towards recall."""
    objects = matches.truth.objects
    return _sum_object_weights(
        objects.image, objects.label, matches.is_counted, weights, len(matches.truth.classes)
    )


def compute_class_mean(values: Floats) -> Floats:
    """The mean over the first axis, skipping the NaN of classes without objects; NaN if all are."""
    class_count = np.count_nonzero(~np.isnan(values), axis=0)
    return np.asarray(np.nansum(values, axis=0) / np.where(class_count, class_count, np.nan))


def get_group_labels(classes: Sequence[str], groups: Groups) -> dict[str, Ints]:
    """The labels of each group's classes."""
    return {
        group: np.array([classes.index(name) for name in names], np.int64) for group, names in groups.items()
    }


@njit(cache=True)
def _sum_object_weights(
    image: Ints, label: Ints, is_counted: Bools, weights: Floats, class_count: int
) -> Floats:
    object_counts = np.zeros((class_count, len(is_counted), weights.shape[1]))
    for size in range(len(is_counted)):
        for j in range(len(image)):
            if is_counted[size, j]:
                object_label, image_index = label[j], image[j]
                for d in range(weights.shape[1]):
                    object_counts[object_label, size, d] += weights[image_index, d]
    return object_counts


@njit(cache=True, inline="always")
def _count_recall_points(recall: float, steps: int) -> float:
    """The number of recall points that are at most `recall`.

    They are `i * step` in floating point, as in pycocotools and mmdet, so a recall of exactly 0.3 is below
    the point 3 * 0.1.
    """
    nearest = np.rint(recall * steps)
    return float(nearest + (1.0 if nearest * (1 / steps) <= recall else 0.0))


@njit(cache=True, error_model="numpy")
def _integrate_precision(
    class_offsets: Ints,
    image: Ints,
    true_positive: Bits,
    false_positive: Bits,
    object_counts: Floats,
    weights: Floats,
    threshold_count: int,
    recall_steps: int,
) -> Floats:
    """AP [C, S, T, D]. The innermost loops run over resamples, so that the compiler vectorises them."""
    class_count, size_count, resample_count = object_counts.shape
    all_bits = (1 << threshold_count) - 1
    ap = np.zeros((class_count, size_count, threshold_count, resample_count))
    # Most detections are false positives at every threshold. `common_fp` counts those once.
    common_fp = np.empty(resample_count)
    max_precision = np.empty((threshold_count, resample_count))
    tp, fp = np.empty((threshold_count, resample_count)), np.empty((threshold_count, resample_count))
    for label in range(class_count):
        for size in range(size_count):
            total, area = object_counts[label, size], ap[label, size]
            common_fp[:], max_precision[:], tp[:], fp[:] = 0, 0, 0, 0
            stop = class_offsets[label + 1]
            while stop > class_offsets[label] and not true_positive[size, stop - 1]:
                stop -= 1
            # A forward pass accumulates the counts up to the last true positive. A backward pass subtracts
            # them again, and integrates the running maximum of the precision.
            for sign in (1, -1):
                for rank in range(stop - class_offsets[label]):
                    i = class_offsets[label] + rank if sign > 0 else stop - 1 - rank
                    image_index = image[i]
                    tp_bits, fp_bits = true_positive[size, i], false_positive[size, i]
                    if fp_bits == all_bits:
                        for d in range(resample_count):
                            common_fp[d] += sign * weights[image_index, d]
                        continue
                    for t in range(threshold_count if tp_bits | fp_bits else 0):
                        if fp_bits >> t & 1:
                            for d in range(resample_count):
                                fp[t, d] += sign * weights[image_index, d]
                        elif tp_bits >> t & 1 and sign > 0:
                            for d in range(resample_count):
                                tp[t, d] += weights[image_index, d]
                        elif tp_bits >> t & 1:
                            for d in range(resample_count):
                                tp_after, recall_gain = tp[t, d], weights[image_index, d]
                                tp_before = tp_after - recall_gain
                                precision = max(
                                    max_precision[t, d],
                                    tp_after / max(tp_after + fp[t, d] + common_fp[d], 1.0),
                                )
                                if recall_steps:
                                    recall_gain = _count_recall_points(tp_after / total[d], recall_steps)
                                    recall_gain -= _count_recall_points(tp_before / total[d], recall_steps)
                                area[t, d] += precision * recall_gain
                                max_precision[t, d], tp[t, d] = precision, tp_before
            for t in range(threshold_count):
                for d in range(resample_count):
                    if not total[d]:
                        area[t, d] = np.nan
                    elif recall_steps:  # The point at recall 0 has the maximum precision.
                        area[t, d] = (area[t, d] + max_precision[t, d]) / (recall_steps + 1)
                    else:
                        area[t, d] /= total[d]
    return ap
