"""Scores from the reference evaluators: pycocotools for the COCO rule, mmdet for the VOC rules."""

import io
from contextlib import redirect_stdout
from itertools import pairwise
from typing import Any

import numpy as np

from fsodbench.analysis.metrics.matching import IOU_THRESHOLDS, Convention
from fsodbench.analysis.metrics.ranking import rank_image_ids
from fsodbench.analysis.metrics.recall import RECALL_LIMITS
from fsodbench.analysis.metrics.sizes import compute_box_sides, compute_object_area
from fsodbench.errors import UserError
from fsodbench.mmdet_client import MMDetServer
from fsodbench.types import Detections, Floats, ImageSet


def build_coco_dataset(truth: ImageSet, area_px: Floats) -> dict[str, Any]:
    """The truth as a COCO document, with each image id replaced by its rank among the ids."""
    objects = truth.objects
    id_ranks = rank_image_ids(truth)
    # A COCO evaluator ignores a non-crowd object only if its area is outside every range.
    columns = (
        id_ranks[objects.image],
        objects.label,
        _to_xywh(objects.boxes),
        np.where(objects.difficult, -1, area_px),
    )
    keys = "image_id", "category_id", "bbox", "area", "iscrowd"
    rows = zip(*(column.tolist() for column in (*columns, objects.crowd.astype(int))), strict=True)
    return {
        "info": {},
        "images": [{"id": number} for number in id_ranks.tolist()],
        "categories": [{"id": label} for label in range(len(truth.classes))],
        "annotations": [dict(zip(keys, row, strict=True), id=number) for number, row in enumerate(rows, 1)],
    }


def _to_xywh(boxes: Floats) -> Floats:
    return np.hstack([boxes[:, :2], compute_box_sides(boxes)])


def evaluate_with_pycocotools(
    truth: ImageSet, detections: Detections, convention: Convention
) -> tuple[Floats, Floats]:
    """AP [C, S, T] and average recall [C, S, L] under the COCO rule; NaN without objects."""
    try:
        from pycocotools.coco import COCO
        from pycocotools.cocoeval import COCOeval
    except ImportError:
        raise UserError("--cross-check needs pycocotools: pip install 'fsodbench[cross-check]'.") from None
    with redirect_stdout(io.StringIO()):
        coco_truth, coco_detections = COCO(), COCO()
        coco_truth.dataset = build_coco_dataset(
            truth, compute_object_area(truth.objects, convention.size_rule)
        )
        coco_truth.createIndex()
        if len(detections):  # `loadRes` fails on an empty list.
            image = rank_image_ids(truth)[detections.image]
            coco_detections = coco_truth.loadRes(
                np.column_stack([image, _to_xywh(detections.boxes), detections.score, detections.label])
            )
        evaluation = COCOeval(coco_truth, coco_detections, "bbox")
        edges = np.square([0, *convention.bins.edges_px, np.inf])[: len(convention.sizes)]
        upper_edges = edges if convention.size_rule == "area" else np.nextafter(edges, 0)
        evaluation.params.areaRng = [[0, np.inf], *map(list, zip(edges[:-1], upper_edges[1:], strict=True))]
        evaluation.params.iouThrs = np.array(convention.thresholds)
        max_detections = convention.max_detections or len(detections)
        recall_limits = [min(limit, max_detections) for limit in RECALL_LIMITS]
        evaluation.params.maxDets = [*recall_limits, max_detections]
        evaluation.evaluate()
        evaluation.accumulate()
    # [T, recall, C, S] -> [C, S, T]
    ap = evaluation.eval["precision"][..., -1].mean(axis=1).transpose(1, 2, 0)
    # [T, C, S, L] -> [C, S, L]
    recall = evaluation.eval["recall"][: len(IOU_THRESHOLDS), ..., :-1].mean(axis=0)
    return np.where(ap < 0, np.nan, ap), np.where(recall < 0, np.nan, recall)


def evaluate_with_mmdet(
    truth: ImageSet, detections: Detections, convention: Convention, server: MMDetServer
) -> Floats:
    """[C, 1, T] under a VOC rule, for all sizes together; NaN without objects."""
    # mmdet sorts ties in an order that depends on the platform, so it gets each detection's rank instead.
    ranked = detections[np.argsort(-detections.score, kind="stable")]
    rows = np.column_stack([ranked.boxes, -np.arange(len(ranked))])
    class_count = len(truth.classes)
    keys = ranked.image * class_count + ranked.label
    order = np.argsort(keys, kind="stable")
    offsets = np.searchsorted(keys[order], np.arange(len(truth.images) * class_count + 1))
    row_groups = [rows[order[start:stop]][: convention.max_detections] for start, stop in pairwise(offsets)]
    annotations = []
    for image in range(len(truth.images)):
        objects = truth.objects[truth.get_object_rows(image)]
        is_ignored = objects.difficult | objects.crowd
        counted, ignored = objects[~is_ignored], objects[is_ignored]
        annotations.append(
            {
                "bboxes": counted.boxes,
                "labels": counted.label,
                "bboxes_ignore": ignored.boxes,
                "labels_ignore": ignored.label,
            }
        )
    ap = np.empty((class_count, 1, len(convention.thresholds)))
    for threshold_index, threshold in enumerate(convention.thresholds):
        by_class = server.call_method(
            "eval_map",
            det_results=[
                row_groups[start : start + class_count] for start in range(0, len(row_groups), class_count)
            ],
            annotations=annotations,
            iou_thr=threshold,
            eval_mode="11points" if convention.rule == "voc07" else "area",
            use_legacy_coordinate=True,
        )
        ap[:, 0, threshold_index] = [result["ap"] if result["num_gts"] else np.nan for result in by_class]
    return ap
