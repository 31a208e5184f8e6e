"""COCO's average recall from matches. Letters as in `precision`, and `L` limits on detections."""

import numpy as np
from numba import njit

from fsodbench.analysis.metrics.matching import IOU_THRESHOLDS, Bits, Matches
from fsodbench.analysis.metrics.precision import count_weighted_objects
from fsodbench.types import Floats, Ints

RECALL_LIMITS = (1, 10, 100)  # Detections for each class in each image, as in pycocotools.


def compute_weighted_recall(matches: Matches, weights: Floats) -> Floats:
    """Recall [C, S, L, D], averaged over IoU 0.50:0.95; NaN without objects. `weights` is as for AP."""
    weights = np.ascontiguousarray(weights, np.float64)
    threshold_count = len(IOU_THRESHOLDS)
    true_positive_counts: Floats = _count_true_positives(
        matches.class_offsets,
        matches.image,
        matches.true_positive,
        weights,
        np.array(RECALL_LIMITS),
        threshold_count,
    )
    object_counts = count_weighted_objects(matches, weights)[:, :, None]
    return np.asarray(true_positive_counts / np.where(object_counts, object_counts, np.nan) / threshold_count)


@njit(cache=True)
def _count_true_positives(
    class_offsets: Ints, image: Ints, true_positive: Bits, weights: Floats, limits: Ints, threshold_count: int
) -> Floats:
    """[C, S, L, D], summed over the first `threshold_count` thresholds.

    Matching is greedy by score, so a limit does not change the outcomes of the detections that it keeps.
    """
    counts = np.zeros((len(class_offsets) - 1, len(true_positive), len(limits), weights.shape[1]))
    detection_counts = np.zeros(len(weights), np.int64)  # Of the current class so far, by image.
    for label in range(len(counts)):
        detection_counts[:] = 0
        for i in range(class_offsets[label], class_offsets[label + 1]):
            image_index = image[i]
            detection_counts[image_index] += 1
            for size in range(len(true_positive)):
                if not true_positive[size, i]:
                    continue
                match_count = 0
                for t in range(threshold_count):
                    match_count += true_positive[size, i] >> t & 1
                for k in range(len(limits)):
                    if detection_counts[image_index] <= limits[k]:
                        for d in range(weights.shape[1]):
                            counts[label, size, k, d] += match_count * weights[image_index, d]
    return counts
