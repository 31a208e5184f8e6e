"""Greedy matching under the COCO and VOC rules: each detection is a true or false positive, or is ignored.

Letters: `C` classes, `S` sizes ("all", then the bins), `T` IoU thresholds, `N` detections, `M` objects.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numba import njit
from numpy.typing import NDArray

from fsodbench.analysis.metrics.difficult import apply_difficult_policy
from fsodbench.analysis.metrics.protocol import Protocol, Rule, SizeRule
from fsodbench.analysis.metrics.ranking import argsort_scores, group_by_key, rank_image_ids
from fsodbench.analysis.metrics.sizes import COCO_BINS, SizeBins, compute_box_area, compute_object_area
from fsodbench.errors import DataError
from fsodbench.types import Bools, Detections, Floats, ImageSet, Ints

IOU_THRESHOLDS: tuple[float, ...] = tuple(np.linspace(0.5, 0.95, 10).tolist())
COCO_MAX_DETECTIONS = 100

Bits = NDArray[np.uint16]  # A bit mask with bit t for IoU threshold t.


@dataclass(frozen=True)
class Convention:
    """The part of a protocol that decides how given detections are scored."""

    rule: Rule = "coco"
    max_detections: int | None = None  # For each class in each image.
    size_rule: SizeRule = "area"
    bins: SizeBins = COCO_BINS
    thresholds: tuple[float, ...] = IOU_THRESHOLDS  # At most 16.

    @classmethod
    def from_protocol(cls, protocol: Protocol) -> Self:
        bins = SizeBins(protocol.size_names, protocol.size_edges_px)
        return cls(protocol.rule, protocol.max_detections, protocol.size_rule, bins)

    @property
    def sizes(self) -> tuple[str, ...]:
        return ("all", *self.bins.names)

    @property
    def extra_px(self) -> float:
        """VOC's corners are inclusive, so its boxes are one pixel wider and higher."""
        return 0.0 if self.rule == "coco" else 1.0


@dataclass(frozen=True, eq=False)
class Matches:
    """The outcome of each detection, sorted by class and then by descending score."""

    truth: ImageSet
    convention: Convention
    is_counted: Bools  # [S, M] whether an object counts towards recall
    order: Ints  # [N] row indices into the detections
    class_offsets: Ints  # [C + 1] the index in `order` at which each class starts
    image: Ints  # [N]
    true_positive: Bits  # [S, N]
    false_positive: Bits  # [S, N]; a detection with neither bit is ignored
    matched_detection: Ints  # [M] the row that matches an object of any size at the first threshold, or -1

    @property
    def is_matched(self) -> Bools:
        return self.matched_detection >= 0

    @property
    def object_counts(self) -> Ints:
        """[C, S] the number of objects that count towards recall."""
        label = self.truth.objects.label
        class_count = len(self.truth.classes)
        return np.stack([np.bincount(label[mask], minlength=class_count) for mask in self.is_counted], axis=1)


def choose_max_detections(truth: ImageSet) -> int | None:
    """COCO's limit of 100 detections per class and image, or None if the truth's objects exceed it."""
    keys = truth.objects.image * len(truth.classes) + truth.objects.label
    max_object_count = np.unique(keys, return_counts=True)[1].max(initial=0)
    return None if max_object_count > COCO_MAX_DETECTIONS else COCO_MAX_DETECTIONS


def match_detections(truth: ImageSet, detections: Detections, convention: Convention) -> Matches:
    """Match detections to the objects of their class and image, greedily by score."""
    truth = apply_difficult_policy(truth, convention.rule)
    objects = truth.objects
    bins, size_rule = convention.bins, convention.size_rule
    class_count, image_count = len(truth.classes), len(truth.images)
    _validate_detections(detections, class_count, image_count)
    is_ignored = objects.difficult | objects.crowd
    is_counted = bins.compute_membership(compute_object_area(objects, size_rule), size_rule) & ~is_ignored
    id_ranks = rank_image_ids(truth)
    thresholds = np.array(convention.thresholds)
    true_order, true_class_offsets = group_by_key(objects.label, class_count)
    order, class_offsets = group_by_key(detections.label, class_count)
    image = np.empty_like(order)
    matched_detection = np.full(len(objects), -1)
    true_positive, false_positive = np.empty((2, len(is_counted), len(order)), np.uint16)

    # Iterate over classes, then over images, so that the working set fits in the CPU cache.
    for label in range(class_count):
        span = slice(class_offsets[label], class_offsets[label + 1])
        true_rows = true_order[true_class_offsets[label] : true_class_offsets[label + 1]]
        if span.start == span.stop and not len(true_rows):
            continue
        rows = order[span]
        row_images = detections.image.take(rows)
        if convention.rule == "coco":  # COCO breaks score ties by image id, then row; VOC by row only.
            by_id = group_by_key(id_ranks.take(row_images), image_count)[0]
            rows, row_images = rows.take(by_id), row_images.take(by_id)
        by_score = argsort_scores(detections.score.take(rows))
        order[span], image[span] = rows.take(by_score), row_images.take(by_score)
        ranks, image_offsets = group_by_key(image[span], image_count)
        boxes = detections.boxes.take(order[span].take(ranks), axis=0)
        area_px = compute_box_area(boxes)

        by_image, true_image_offsets = group_by_key(objects.image[true_rows], image_count)
        true_rows = true_rows[by_image]
        true_boxes = objects.boxes.take(true_rows, axis=0)
        outcome, matched_ranks = _match_class(
            image_offsets,
            ranks,
            boxes,
            compute_box_area(boxes, convention.extra_px) if convention.extra_px else area_px,
            bins.compute_membership(area_px, size_rule),
            true_image_offsets,
            true_boxes,
            compute_box_area(true_boxes, convention.extra_px),
            objects.crowd[true_rows],
            is_counted.take(true_rows, axis=1),
            thresholds,
            convention.max_detections or len(detections),
            convention.rule != "coco",
        )
        true_positive[:, span], false_positive[:, span] = outcome.transpose(2, 1, 0)
        matched_detection[true_rows[matched_ranks >= 0]] = order[span][matched_ranks[matched_ranks >= 0]]
    return Matches(
        truth,
        convention,
        is_counted,
        order,
        class_offsets,
        image,
        true_positive,
        false_positive,
        matched_detection,
    )


def _validate_detections(detections: Detections, class_count: int, image_count: int) -> None:
    """Raise `DataError` for an invalid row: the compiled kernels do not check array bounds."""
    lengths = {name: len(getattr(detections, name)) for name in ("image", "label", "boxes", "score")}
    if len(set(lengths.values())) > 1:
        raise DataError(f"The columns of `detections` differ in length: {lengths}.")
    for description, column, low, high in (
        (f"an image index outside range({image_count})", detections.image, -1, image_count),
        (f"a label outside range({class_count})", detections.label, -1, class_count),
        ("a box that is not finite", detections.boxes, -np.inf, np.inf),
        ("a score that is not finite", detections.score, -np.inf, np.inf),
    ):
        if len(column) and not (column.min() > low and column.max() < high):
            row = np.argwhere(~((column > low) & (column < high)))[0, 0]
            raise DataError(f"Detection {row + 1} has {description}: {column[row]}.")


@njit(cache=True, inline="always")
def compute_intersection(boxes: Floats, i: int, other_boxes: Floats, j: int, extra_px: float) -> float:
    """The area of the intersection of `boxes[i]` and `other_boxes[j]`."""
    height = min(boxes[i, 3], other_boxes[j, 3]) - max(boxes[i, 1], other_boxes[j, 1]) + extra_px
    width = min(boxes[i, 2], other_boxes[j, 2]) - max(boxes[i, 0], other_boxes[j, 0]) + extra_px
    return float(max(width, 0.0) * max(height, 0.0))


@njit(cache=True, error_model="numpy")
def _match_class(
    image_offsets: Ints,
    ranks: Ints,
    boxes: Floats,
    area: Floats,
    in_size_bin: Bools,
    true_image_offsets: Ints,
    true_boxes: Floats,
    true_area: Floats,
    is_crowd: Bools,
    is_counted: Bools,
    thresholds: Floats,
    max_detections: int,
    is_voc: bool,
) -> tuple[Bits, Ints]:
    """True and false positive bits [N, S, 2] by rank, and the rank of each object's true positive or -1.

    `image_offsets` and `true_image_offsets` hold each image's start index. Within an image, `boxes` are
    sorted by descending score and `true_boxes` are in file order.
    """
    size_count, object_count = is_counted.shape
    outcome = np.zeros((len(boxes), size_count, 2), np.uint16)
    matched_bits = np.zeros((size_count, object_count), np.uint16)
    matched_ranks = np.full(object_count, -1)
    # Each image's objects are sorted by left edge. A binary search on the running maximum of their right
    # edges then skips the objects that cannot intersect a detection.
    by_left = np.arange(object_count)
    max_right = np.empty(object_count)
    candidates, candidate_iou = np.empty(object_count, np.int64), np.empty(object_count)
    extra_px = 1.0 if is_voc else 0.0
    all_bits = (1 << len(thresholds)) - 1
    min_threshold = thresholds.min()

    for image in range(len(image_offsets) - 1):
        start, stop = true_image_offsets[image], true_image_offsets[image + 1]
        if stop - start > 1:
            by_left[start:stop] = start + np.argsort(true_boxes[start:stop, 0])
        for k in range(start, stop):
            max_right[k] = max(max_right[k - 1] if k > start else -np.inf, true_boxes[by_left[k], 2])

        for i in range(
            image_offsets[image], min(image_offsets[image + 1], image_offsets[image] + max_detections)
        ):
            low, high = start, stop
            while low < high:
                middle = (low + high) // 2
                low, high = (
                    (low, middle) if max_right[middle] + extra_px > boxes[i, 0] else (middle + 1, high)
                )
            candidate_count = 0
            for position in range(low, stop):
                j = by_left[position]
                if true_boxes[j, 0] >= boxes[i, 2] + extra_px:
                    break
                intersection = compute_intersection(boxes, i, true_boxes, j, extra_px)
                if not intersection:
                    continue
                iou = intersection / (
                    area[i] if is_crowd[j] and not is_voc else area[i] + true_area[j] - intersection
                )
                if iou < min_threshold:
                    continue
                # Insertion sort by descending IoU. On a tie, COCO prefers the last object in the file,
                # and VOC the first that is not difficult.
                k = candidate_count
                while k and iou >= candidate_iou[k - 1]:
                    previous = candidates[k - 1]
                    if iou == candidate_iou[k - 1]:
                        has_priority = (j > previous) != is_voc
                        if is_voc and is_counted[0, j] != is_counted[0, previous]:
                            has_priority = is_counted[0, j]
                        if not has_priority:
                            break
                    candidates[k], candidate_iou[k] = previous, candidate_iou[k - 1]
                    k -= 1
                candidates[k], candidate_iou[k] = j, iou
                candidate_count += 1
            if is_voc:
                candidate_count = min(candidate_count, 1)  # VOC considers only the highest IoU.

            for size in range(size_count):
                unmatched = all_bits
                true_positive = duplicate = 0
                # Two passes over the candidates: counted objects, then ignored ones.
                for step in range(2 * candidate_count):
                    is_counted_pass = step < candidate_count
                    k = step if is_counted_pass else step - candidate_count
                    j = candidates[k]
                    if is_counted[size, j] != is_counted_pass:
                        continue
                    passed_bits = 0
                    for t in range(len(thresholds)):
                        passed_bits |= (candidate_iou[k] >= thresholds[t]) << t
                    new_bits = unmatched & passed_bits
                    if is_counted_pass or not (is_voc or is_crowd[j]):
                        new_bits &= ~int(matched_bits[size, j])
                    matched_bits[size, j] |= new_bits
                    unmatched &= ~new_bits
                    if is_counted_pass:
                        true_positive |= new_bits
                        if size == 0 and new_bits & 1:
                            matched_ranks[j] = ranks[i]
                    if is_counted_pass and is_voc:  # A duplicate counts in the size bin of its object.
                        duplicate = passed_bits & ~new_bits
                outcome[ranks[i], size, 0] = true_positive
                outcome[ranks[i], size, 1] = unmatched if in_size_bin[size, i] else duplicate
    return outcome, matched_ranks
