"""Error analysis: the count of each error type, and the AP50 that correcting only that type would gain.

The types and the IoU thresholds of 0.1 and 0.5 follow Hoiem et al. (2012). Weighting a type by correcting it
follows TIDE (Bolya et al., 2020). The gains do not sum to 1 - AP50.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numba import njit

from fsodbench.analysis.metrics.matching import Convention, Matches, compute_intersection, match_detections
from fsodbench.analysis.metrics.precision import (
    Groups,
    compute_average_precision,
    compute_class_mean,
    get_group_labels,
)
from fsodbench.analysis.metrics.sizes import compute_box_area, compute_object_area
from fsodbench.types import Bools, Detections, Floats, ImageSet, Ints

ERROR_COLUMNS = ("group", "size", "error", "count", "ap50_lost", "objects")
MATCH_IOU, BACKGROUND_IOU = 0.5, 0.1
DUPLICATE, WRONG_CLASS, POOR_BOX, BACKGROUND, NO_ERROR = range(5)


def compute_error_rows(
    truth: ImageSet, detections: Detections, convention: Convention, groups: Groups
) -> list[dict[str, Any]]:
    """One row of `ERROR_COLUMNS` for each group, size and error type."""
    convention = replace(convention, thresholds=(MATCH_IOU,))
    matches = match_detections(truth, detections, convention)
    ap = compute_average_precision(matches)[..., 0]
    object_counts = matches.object_counts
    labels = get_group_labels(truth.classes, groups)
    rows = []
    for group, error, counts, corrected_ap in _evaluate_corrections(matches, detections, labels):
        ap_gain = compute_class_mean((corrected_ap - ap)[labels[group]])
        totals = object_counts[labels[group]].sum(axis=0)
        for size, *values in zip(
            convention.sizes, counts.tolist(), ap_gain.tolist(), totals.tolist(), strict=True
        ):
            rows.append(dict(zip(ERROR_COLUMNS, (group, size, error, *values), strict=True)))
    return sorted(
        rows, key=lambda row: (list(groups).index(row["group"]), convention.sizes.index(row["size"]))
    )


class ClassifiedDetections(NamedTuple):
    """The true and false positives, sorted by class and then by descending score."""

    rows: Ints  # Indices into the detections.
    error_type: Ints
    target: Ints  # The object that a false positive overlaps, or -1.
    is_correctable: Bools  # Whether the error's correction would match `target`.
    area_px: Floats  # Of `target`, or else of the detection.


def classify_detections(matches: Matches, detections: Detections) -> ClassifiedDetections:
    """The error type of each scored detection. `matches` must have the one threshold `MATCH_IOU`."""
    truth, convention = matches.truth, matches.convention
    objects = truth.objects
    # Detections beyond `max_detections` must stay excluded when a correction removes others.
    is_scored = (matches.true_positive | matches.false_positive).any(axis=0)
    ranked = detections[matches.order[is_scored]]
    by_image = np.argsort(objects.image, kind="stable")
    error_type, target, is_correctable = _classify_false_positives(
        ranked.image,
        ranked.label,
        ranked.boxes,
        compute_box_area(ranked.boxes, convention.extra_px),
        matches.false_positive[0, is_scored] > 0,
        np.searchsorted(objects.image[by_image], np.arange(len(truth.images) + 1)),
        by_image,
        objects.label,
        objects.boxes,
        compute_box_area(objects.boxes, convention.extra_px),
        convention.extra_px,
    )
    has_target = target >= 0
    area_px = compute_box_area(ranked.boxes)
    area_px[has_target] = compute_object_area(objects, convention.size_rule)[target[has_target]]
    return ClassifiedDetections(matches.order[is_scored], error_type, target, is_correctable, area_px)


def _evaluate_corrections(
    matches: Matches, detections: Detections, labels: dict[str, Ints]
) -> Iterator[tuple[str, str, Ints, Floats]]:
    """Yield the group, the error type, its count [S], and AP [C, S] after correcting it."""
    truth, convention = matches.truth, matches.convention
    objects = truth.objects
    scored_rows, error_type, target, is_correctable, area_px = classify_detections(matches, detections)
    ranked = detections[scored_rows]
    has_target = target >= 0
    target_label = np.full(len(ranked), -1)
    target_label[has_target] = objects.label[target[has_target]]
    in_size_bin = convention.bins.compute_membership(area_px, convention.size_rule)
    is_unmatched = matches.is_counted[0] & ~matches.is_matched
    adds_match = is_correctable & np.isin(target, np.flatnonzero(is_unmatched))
    unlimited = replace(convention, max_detections=None)

    def compute_corrected_ap(is_error: Bools) -> Floats:
        """Turn the top-scoring error on each unmatched object into a true positive, and remove the rest."""
        rows = np.flatnonzero(is_error & adds_match)
        rows = rows[np.argsort(-ranked.score[rows], kind="stable")]
        rows = rows[np.unique(target[rows], return_index=True)[1]]
        corrected = replace(ranked, label=ranked.label.copy(), boxes=ranked.boxes.copy())
        corrected.label[rows] = target_label[rows]
        corrected.boxes[rows] = objects.boxes[target[rows]]
        is_kept = ~is_error
        is_kept[rows] = True
        return compute_average_precision(match_detections(truth, corrected[is_kept], unlimited))[..., 0]

    is_missed = is_unmatched.copy()
    is_missed[target[adds_match]] = False
    without_missed = replace(matches, is_counted=matches.is_counted & ~is_missed)
    # A class whose objects were all missed has none left, which counts as AP 1.
    ap_without_missed = np.nan_to_num(compute_average_precision(without_missed)[..., 0], nan=1.0)
    error_masks = {
        "poor_box": error_type == POOR_BOX,
        "duplicate": error_type == DUPLICATE,
        "background": error_type == BACKGROUND,
    }
    corrected_ap = {error: compute_corrected_ap(mask) for error, mask in error_masks.items()}
    predicted_in = {group: np.isin(ranked.label, members) for group, members in labels.items()}
    target_in = {group: np.isin(target_label, members) for group, members in labels.items()}
    for group, members in labels.items():
        counts = (matches.is_counted & is_missed & np.isin(objects.label, members)).sum(axis=1)
        yield group, "missed", counts, ap_without_missed
        for other in labels:
            is_between = predicted_in[group] & target_in[other] | predicted_in[other] & target_in[group]
            mask = (error_type == WRONG_CLASS) & is_between
            error = "wrong_class" if other == "all" else f"wrong_class_{other}"
            yield group, error, (in_size_bin & mask).sum(axis=1), compute_corrected_ap(mask)
        for error, mask in error_masks.items():
            yield group, error, (in_size_bin & mask & predicted_in[group]).sum(axis=1), corrected_ap[error]


@njit(cache=True, error_model="numpy")
def _classify_false_positives(
    image: Ints,
    label: Ints,
    boxes: Floats,
    area: Floats,
    is_false_positive: Bools,
    image_offsets: Ints,
    by_image: Ints,
    true_label: Ints,
    true_boxes: Floats,
    true_area: Floats,
    extra_px: float,
) -> tuple[Ints, Ints, Bools]:
    """Each false positive's error type, its target object or -1, and whether a correction matches it."""
    error_type, target = np.full(len(image), NO_ERROR), np.full(len(image), -1)
    is_correctable = np.zeros(len(image), np.bool_)
    for i in range(len(image)):
        if not is_false_positive[i]:
            continue
        same_iou, same_class_index = 0.0, -1
        other_iou, other_class_index = 0.0, -1
        for k in range(image_offsets[image[i]], image_offsets[image[i] + 1]):
            j = by_image[k]
            intersection = compute_intersection(boxes, i, true_boxes, j, extra_px)
            iou = intersection / (area[i] + true_area[j] - intersection) if intersection else 0.0
            if true_label[j] == label[i] and iou > same_iou:
                same_iou, same_class_index = iou, j
            elif true_label[j] != label[i] and iou > other_iou:
                other_iou, other_class_index = iou, j
        if same_iou >= MATCH_IOU:
            error_type[i], target[i] = DUPLICATE, same_class_index
        elif other_iou >= MATCH_IOU:
            error_type[i], target[i], is_correctable[i] = WRONG_CLASS, other_class_index, True
        elif same_iou >= BACKGROUND_IOU:
            error_type[i], target[i], is_correctable[i] = POOR_BOX, same_class_index, True
        elif other_iou >= BACKGROUND_IOU:
            error_type[i], target[i] = WRONG_CLASS, other_class_index
        else:
            error_type[i] = BACKGROUND
    return error_type, target, is_correctable
