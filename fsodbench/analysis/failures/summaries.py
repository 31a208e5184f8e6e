"""Tidy summaries of one method's outcomes: errors by class, confusions, precision and recall."""

import numpy as np
import pandas as pd

from fsodbench.analysis.failures.outcomes import assign_size_bins, take_names
from fsodbench.analysis.metrics.error_analysis import MATCH_IOU
from fsodbench.analysis.metrics.matching import Convention, Matches
from fsodbench.analysis.metrics.precision import compute_average_precision
from fsodbench.analysis.metrics.ranking import group_by_key
from fsodbench.analysis.metrics.sizes import compute_object_area
from fsodbench.data.boxes import compute_iou
from fsodbench.types import Bools, Detections, ImageSet

COUNTED_OUTCOMES = ("hit", "missed", "wrong_class", "poor_box", "duplicate", "background")
RECALL_STAGES = ("proposals", "any_class", "hit")
_RECALL_POINTS = np.linspace(0, 1, 101)


def count_class_errors(outcomes: pd.DataFrame, matches: Matches) -> pd.DataFrame:
    """Columns: class, objects, ap50, and the count of each of `COUNTED_OUTCOMES` in `outcomes`.

    As in the error analysis, `hit` and `missed` count objects, and the other columns count false positives.
    """
    rows = outcomes[(outcomes["kind"] != "object") | outcomes["outcome"].isin(["hit", "missed"])]
    classes = matches.truth.classes
    counts = pd.crosstab(rows["class"], rows["outcome"]).reindex(
        index=classes, columns=COUNTED_OUTCOMES, fill_value=0
    )
    return pd.DataFrame(
        {
            "class": classes,
            "objects": matches.object_counts[:, 0],
            "ap50": compute_average_precision(matches)[:, 0, 0],
            **{outcome: counts[outcome].to_numpy(np.int64) for outcome in COUNTED_OUTCOMES},
        }
    )


def count_confusions(outcomes: pd.DataFrame) -> pd.DataFrame:
    """The non-zero cells of a confusion matrix. Columns: class, predicted_class, count.

    Each object is counted once, with no `predicted_class` if no detection has IoU 0.5 with it. A `background`
    false positive has no `class`.
    """
    objects = outcomes[(outcomes["kind"] == "object") & (outcomes["outcome"] != "ignored")]
    predicted = objects["class"].where(objects["outcome"] == "hit", objects["confused_with"])
    background = outcomes.loc[outcomes["outcome"] == "background", "class"]
    pairs = pd.DataFrame({"class": objects["class"], "predicted_class": pd.concat([predicted, background])})
    return pairs.groupby(["class", "predicted_class"], dropna=False).size().reset_index(name="count")


def compute_precision_recall(matches: Matches, detections: Detections) -> pd.DataFrame:
    """Interpolated precision at COCO's 101 recall points. Columns: class, recall, precision, score.

    `score` is the threshold that reaches the recall. Beyond a class's highest recall it is missing, and the
    precision is 0. A class without objects has no rows.
    """
    labels = np.flatnonzero(matches.object_counts[:, 0])
    precisions, scores = np.empty((2, len(labels), len(_RECALL_POINTS)))
    for index, (label, object_count) in enumerate(zip(labels, matches.object_counts[labels, 0], strict=True)):
        span = slice(matches.class_offsets[label], matches.class_offsets[label + 1])
        true_counts, false_counts = (
            np.cumsum(bits[0, span] & 1, dtype=np.int64)
            for bits in (matches.true_positive, matches.false_positive)
        )
        precision = true_counts / np.maximum(true_counts + false_counts, 1)
        ranks = np.searchsorted(true_counts / object_count, _RECALL_POINTS)
        precisions[index] = np.append(np.maximum.accumulate(precision[::-1])[::-1], 0)[ranks]
        scores[index] = np.append(detections.score[matches.order[span]], np.nan)[ranks]
    return pd.DataFrame(
        {
            "class": take_names(matches.truth.classes, labels.repeat(len(_RECALL_POINTS))),
            "recall": np.tile(_RECALL_POINTS.round(2), len(labels)),
            "precision": precisions.ravel(),
            "score": scores.ravel(),
        }
    )


def compute_proposal_recall(
    matches: Matches, detections: Detections, proposals: Detections | None, is_sampled: Bools
) -> pd.DataFrame:
    """Recall at IoU 0.5 after each of `RECALL_STAGES`. Columns: size, stage, recall, objects.

    Only the images for which `is_sampled` is true are counted. Without `proposals`, that stage has no rows.
    """
    truth, convention = matches.truth, matches.convention
    is_covered = {
        stage: _find_covered_objects(truth, boxes, convention)
        for stage, boxes in {"proposals": proposals, "any_class": detections}.items()
        if boxes is not None
    } | {"hit": matches.is_matched}
    is_counted = matches.is_counted[0] & is_sampled[truth.objects.image]
    bins = assign_size_bins(compute_object_area(truth.objects, convention.size_rule), convention)
    masks = [is_counted, *(is_counted & (bins == index) for index in range(len(convention.bins.names)))]
    rows = [
        (size, stage, flags[mask].mean() if mask.any() else np.nan, mask.sum())
        for size, mask in zip(convention.sizes, masks, strict=True)
        for stage, flags in is_covered.items()
    ]
    return pd.DataFrame(rows, columns=["size", "stage", "recall", "objects"])


def _find_covered_objects(truth: ImageSet, candidates: Detections, convention: Convention) -> Bools:
    """Whether any candidate, of any class, has IoU 0.5 with each object."""
    margin = np.repeat([0, convention.extra_px], 2)
    order, offsets = group_by_key(candidates.image, len(truth.images))
    is_covered = np.zeros(len(truth.objects), np.bool_)
    for image in range(len(truth.images)):
        rows = truth.get_object_rows(image)
        boxes = candidates.boxes[order[offsets[image] : offsets[image + 1]]]
        ious = compute_iou(truth.objects.boxes[rows, None] + margin, boxes + margin)
        is_covered[rows] = (ious >= MATCH_IOU).any(axis=1)
    return is_covered
