"""One row for each object and each false positive, with its outcome at IoU 0.5."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from fsodbench.analysis.metrics import error_analysis
from fsodbench.analysis.metrics.error_analysis import MATCH_IOU, classify_detections
from fsodbench.analysis.metrics.matching import Convention, Matches, match_detections
from fsodbench.analysis.metrics.sizes import compute_object_area
from fsodbench.data.boxes import compute_iou
from fsodbench.types import Detections, Floats, ImageSet, Ints

KINDS = ("object", "false_positive")
_ERROR_NAMES = {
    error_analysis.DUPLICATE: "duplicate",
    error_analysis.WRONG_CLASS: "wrong_class",
    error_analysis.POOR_BOX: "poor_box",
    error_analysis.BACKGROUND: "background",
}
OUTCOMES = ("hit", "missed", "wrong_class", "poor_box", "duplicate", "background", "ignored")
CORNERS = ["x1", "y1", "x2", "y2"]


def match_at_iou50(truth: ImageSet, detections: Detections, convention: Convention) -> Matches:
    return match_detections(truth, detections, replace(convention, thresholds=(MATCH_IOU,)))


def tabulate_outcomes(matches: Matches, detections: Detections) -> pd.DataFrame:
    """The rows of `objects.csv`: the objects in the truth's order, then the false positives by score.

    `matches` is from `match_at_iou50`. An unmatched object takes the outcome, IoU and score of the
    top-scoring false positive whose correction would match it. Without one it is `missed`.
    """
    truth, convention = matches.truth, matches.convention
    objects = truth.objects
    classified = classify_detections(matches, detections)
    errors = np.flatnonzero(classified.error_type != error_analysis.NO_ERROR)
    errors = errors[np.argsort(-detections.score[classified.rows[errors]], kind="stable")]
    error_rows, targets = classified.rows[errors], classified.target[errors]
    outcome_by_type = np.array([OUTCOMES.index(name) for _, name in sorted(_ERROR_NAMES.items())])
    error_outcomes = outcome_by_type[classified.error_type[errors]]

    is_counted, is_hit = matches.is_counted[0], matches.is_matched
    object_outcomes = np.select(
        [is_hit, is_counted], [OUTCOMES.index("hit"), OUTCOMES.index("missed")], OUTCOMES.index("ignored")
    )
    object_detections = matches.matched_detection.copy()
    has_unmatched_target = np.isin(targets, np.flatnonzero(is_counted & ~is_hit))
    causes = np.flatnonzero(classified.is_correctable[errors] & has_unmatched_target)
    causes = causes[np.unique(targets[causes], return_index=True)[1]]
    object_outcomes[targets[causes]] = error_outcomes[causes]
    object_detections[targets[causes]] = error_rows[causes]

    false_positives = detections[error_rows]
    outcomes = np.concatenate([object_outcomes, error_outcomes])
    object_index = np.concatenate([np.arange(len(objects)), targets])
    detection_index = np.concatenate([object_detections, error_rows])
    # A row is appended to each array, which the index -1 selects.
    true_labels = np.append(objects.label, -1)[object_index]
    predicted_labels = np.append(detections.label, -1)[detection_index]
    pair_boxes = [
        np.vstack([boxes, np.full(4, np.nan)])[index] + np.repeat([0, convention.extra_px], 2)
        for boxes, index in ((objects.boxes, object_index), (detections.boxes, detection_index))
    ]
    is_object = np.arange(len(outcomes)) < len(objects)
    other_labels = np.where(is_object, predicted_labels, true_labels)
    area_px = np.concatenate([compute_object_area(objects, convention.size_rule), classified.area_px[errors]])
    image_index = np.concatenate([objects.image, false_positives.image])
    return pd.DataFrame(
        {
            "image": take_names([image.name for image in truth.images], image_index),
            "kind": take_names(KINDS, (~is_object).astype(np.int64)),
            "class": take_names(truth.classes, np.where(is_object, true_labels, predicted_labels)),
            "size": take_names(convention.bins.names, assign_size_bins(area_px, convention)),
            **dict(zip(CORNERS, np.vstack([objects.boxes, false_positives.boxes]).T, strict=True)),
            "outcome": take_names(OUTCOMES, outcomes),
            "iou": compute_iou(*pair_boxes),
            "score": np.append(detections.score, np.nan)[detection_index],
            "confused_with": take_names(
                truth.classes, np.where(outcomes == OUTCOMES.index("wrong_class"), other_labels, -1)
            ),
            "image_index": image_index,
            "object_index": object_index,
            "detection_index": detection_index,
        }
    )


def tabulate_detections(images: ImageSet, detections: Detections) -> pd.DataFrame:
    """Columns: image, class, x1, y1, x2, y2, score."""
    return pd.DataFrame(
        {
            "image": take_names([image.name for image in images.images], detections.image),
            "class": take_names(images.classes, detections.label),
            **dict(zip(CORNERS, detections.boxes.T, strict=True)),
            "score": detections.score,
        }
    )


def assign_size_bins(area_px: Floats, convention: Convention) -> Ints:
    """Each area's index in `convention.bins`. An area on an edge goes to the larger bin."""
    return np.searchsorted(np.square(convention.bins.edges_px), area_px, side="right")


def take_names(names: Sequence[str], indices: Ints) -> "pd.Index[str]":
    """`names[index]` for each index, and a missing value for -1."""
    return pd.Index([*names, None], dtype="str").take(indices)
