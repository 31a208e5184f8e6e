"""`fsodbench score`: AP and AR of any detector's output. It does not import pandas, to keep start-up fast."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from fsodbench.analysis.metrics.difficult import apply_difficult_policy
from fsodbench.analysis.metrics.error_analysis import compute_error_rows
from fsodbench.analysis.metrics.matching import (
    IOU_THRESHOLDS,
    Convention,
    Matches,
    choose_max_detections,
    match_detections,
)
from fsodbench.analysis.metrics.precision import Groups, compute_average_precision, compute_class_mean
from fsodbench.analysis.metrics.protocol import Rule, SizeRule
from fsodbench.analysis.metrics.recall import compute_weighted_recall
from fsodbench.analysis.metrics.reference_evaluators import evaluate_with_mmdet, evaluate_with_pycocotools
from fsodbench.analysis.metrics.sizes import (
    MIN_OBJECTS,
    build_size_bins,
    compute_object_area,
    compute_quantile_edges,
    resolve_size_bins,
)
from fsodbench.analysis.metrics.standard_metrics import average_groups, count_group_objects, name_metrics
from fsodbench.analysis.readers.coco_results import parse_coco_results
from fsodbench.analysis.readers.detection_files import read_detections
from fsodbench.analysis.readers.in_memory import CocoDocument, CocoResults, encode_json, read_truth_document
from fsodbench.data.datasets import read_labels
from fsodbench.data.names import find_class
from fsodbench.data.validation.orientation import orient_detections
from fsodbench.errors import DataError, UserError, format_unknown_name
from fsodbench.mmdet_client import start_server
from fsodbench.types import Detections, Floats, ImageSet, Ints

MaxDetections = int | Literal["auto"] | None
Source = str | Path
TruthSource = Source | ImageSet | CocoDocument
DetectionSource = Source | Detections | CocoResults
_MAX_CURVE_BINS = 8


@dataclass(frozen=True, kw_only=True)
class ScoringOptions:
    """Options for scoring detection files, which have no protocol."""

    rule: Rule = "coco"
    max_detections: MaxDetections = (
        "auto"  # COCO's 100 unless the truth exceeds it; none under the VOC rules.
    )
    sizes: str | Sequence[float] = "coco"
    size_rule: SizeRule | None = None  # `area` under the COCO rule, else `box`.
    novel: Sequence[str] = ()  # The other classes are base.
    subset: str | None = None  # A split's name or a list of images, where the truth holds several.

    def prepare_truth(self, truth: TruthSource) -> tuple[ImageSet, Convention, Groups, list[str]]:
        """The truth, its convention, its class groups, and notes for the user."""
        size_rule = self.size_rule or ("area" if self.rule == "coco" else "box")
        for option_name, value, literal_type in (
            ("rule", self.rule, Rule),
            ("size rule", size_rule, SizeRule),
        ):
            if value not in get_args(literal_type):
                raise UserError(format_unknown_name(option_name, value, get_args(literal_type)))
        if isinstance(self.max_detections, int) and self.max_detections < 1:
            raise UserError(f"`max_detections` must be at least 1 or None, got {self.max_detections}.")
        notes = []
        if isinstance(truth, str | PathLike):
            truth, problems = read_labels(Path(truth), subset=self.subset, verify_images=False)
            notes += [f"{problem.file}: {problem.message}" for problem in problems]
        elif not isinstance(truth, ImageSet):
            truth, notes = read_truth_document(truth, self.subset)
        objects = apply_difficult_policy(truth, self.rule).objects
        if (objects.difficult | objects.crowd).all():
            raise DataError(
                "The truth has no objects other than difficult or crowd ones, so AP is undefined."
            )
        max_detections = self.max_detections
        if max_detections == "auto":
            max_detections = choose_max_detections(truth) if self.rule == "coco" else None
            if max_detections is None and self.rule == "coco":
                notes.append("No cap on detections: an image holds more objects of a class than COCO's 100.")
        bins = resolve_size_bins(self.sizes, objects, size_rule)
        return truth, Convention(self.rule, max_detections, size_rule, bins), self._build_groups(truth), notes

    def _build_groups(self, truth: ImageSet) -> Groups:
        if not self.novel:
            return {"all": truth.classes}
        novel = {find_class(name, truth.classes) for name in self.novel}
        return {
            "base": [name for name in truth.classes if name not in novel],
            "novel": [name for name in truth.classes if name in novel],
        }


def resolve_detections(
    detections: DetectionSource, truth: ImageSet, notes: list[str] | None = None
) -> Detections:
    """Read `detections` into the truth's EXIF frame. Inferences are appended to `notes`."""
    if isinstance(detections, Detections):
        return detections
    notes = [] if notes is None else notes
    if isinstance(detections, str | PathLike):
        parsed = read_detections(detections, truth, notes)
    else:
        parsed = parse_coco_results(encode_json(detections, "detections"), "`detections`", truth, notes)
    return orient_detections(parsed, truth, notes)


def score(
    truth: TruthSource,
    detections: DetectionSource,
    *,
    iou: float | None = None,
    curve: bool = False,
    errors: bool = False,
    cross_check: bool = False,
    python: str | Path | None = None,
    **scoring: Any,
) -> dict[str, Any]:
    """AP and AR overall and by size, group and class: the content of `score --json`, with NaN for its null.

    `truth` may be a COCO dict, and `detections` a COCO results list.
    `scoring` takes the fields of `ScoringOptions`. `iou` adds `ap_iou`, the AP at that one threshold.
    `python` is the interpreter with MMDetection, for `cross_check` under a VOC rule.
    """
    if iou is not None and not 0 < iou < 1:
        raise UserError(f"`iou` must be between 0 and 1, got {iou}.")
    truth, convention, groups, notes = ScoringOptions(**scoring).prepare_truth(truth)
    if python and (not cross_check or convention.rule == "coco"):
        raise UserError("--python requires --cross-check and a VOC rule: only those run MMDetection.")
    truth = apply_difficult_policy(truth, convention.rule)
    detections = resolve_detections(detections, truth, notes)
    convention = replace(convention, thresholds=IOU_THRESHOLDS + ((iou,) if iou else ()))
    matches = match_detections(truth, detections, convention)
    ap, recall = _compute_precision_and_recall(matches)
    metric_names, class_values = _stack_metrics(ap, recall)
    object_counts = matches.object_counts

    if empty_image_count := int((np.bincount(detections.image, minlength=len(truth.images)) == 0).sum()):
        hint = " If the truth holds more than the test images, choose those with --subset."
        notes.append(
            f"Images without detections, whose objects count as missed: {empty_image_count:,}."
            + (hint if empty_image_count > len(truth.images) / 5 else "")
        )

    def summarise_sizes(values: Floats, counts: Ints) -> dict[str, Any]:
        overall, *bins = (_format_metrics(metric_names, *row) for row in zip(values, counts, strict=True))
        sizes = dict(zip(convention.bins.names, bins, strict=True))
        by_size = {
            f"{prefix}_{name}": sizes[name][metric]
            for prefix, metric in (("ap", "ap"), ("ar", "ar100"))
            for name in sizes
        }
        return overall | by_size | {"sizes": sizes}

    group_values = average_groups(class_values, truth.classes, groups)
    group_counts = count_group_objects(matches, groups)
    result = summarise_sizes(compute_class_mean(class_values), object_counts.sum(axis=0)) | {
        "per_class": dict(zip(truth.classes, map(summarise_sizes, class_values, object_counts), strict=True)),
        "groups": {name: summarise_sizes(group_values[name], group_counts[name]) for name in groups},
        "images": len(truth.images),
        "detections": len(detections),
        "protocol": {
            "rule": convention.rule,
            "max_detections": convention.max_detections,
            "size_rule": convention.size_rule,
            "size_names": convention.bins.names,
            "size_edges_px": convention.bins.edges_px,
        },
        "notes": notes,
    }
    if "harmonic" in group_values:
        result["harmonic"] = summarise_sizes(group_values["harmonic"], group_counts["harmonic"])
    if curve:
        result["curve"] = compute_size_curve(truth, detections, convention)
    if errors:
        result["errors"] = compute_error_rows(truth, detections, convention, groups)
    if cross_check:
        result["cross_check"] = _run_cross_check(
            truth, detections, convention, ap, recall, int(object_counts[:, 0].sum()), python
        )
    return result


def _compute_precision_and_recall(matches: Matches) -> tuple[Floats, Floats]:
    """AP [classes, sizes, thresholds] and average recall [classes, sizes, limits]."""
    recall = compute_weighted_recall(matches, np.ones((len(matches.truth.images), 1)))[..., 0]
    return compute_average_precision(matches), recall


def _stack_metrics(ap: Floats, recall: Floats | None) -> tuple[list[str], Floats]:
    """The metrics' names, and their values [classes, sizes, metrics]."""
    values = name_metrics(ap, recall)
    if ap.shape[2] > len(IOU_THRESHOLDS):
        values["ap_iou"] = ap[:, :, -1]
    return list(values), np.stack(list(values.values()), axis=2)


def _format_metrics(names: Sequence[str], values: Floats, object_count: int) -> dict[str, Any]:
    return dict(zip(names, values.tolist(), strict=True)) | {"objects": int(object_count)}


def compute_size_curve(
    truth: ImageSet, detections: Detections, convention: Convention
) -> list[dict[str, Any]]:
    """AP by size, in up to eight equally populated bins, each with its objects' median side."""
    object_count = int((~(truth.objects.difficult | truth.objects.crowd)).sum())
    edges = compute_quantile_edges(
        truth.objects, min(max(object_count // MIN_OBJECTS, 2), _MAX_CURVE_BINS), convention.size_rule
    )
    if not edges:
        return []
    matches = match_detections(truth, detections, replace(convention, bins=build_size_bins(edges)))
    sides = np.sqrt(compute_object_area(truth.objects, convention.size_rule))
    names, class_values = _stack_metrics(*_compute_precision_and_recall(matches))
    points = zip(matches.convention.sizes, matches.is_counted, compute_class_mean(class_values), strict=True)
    return [
        {
            "size": size,
            "median_px": float(np.median(sides[mask])),
            **_format_metrics(names, values, mask.sum()),
        }
        for size, mask, values in list(points)[1:]
        if mask.any()
    ]


def _run_cross_check(
    truth: ImageSet,
    detections: Detections,
    convention: Convention,
    ap: Floats,
    recall: Floats,
    object_count: int,
    python: str | Path | None,
) -> dict[str, Any]:
    is_coco = convention.rule == "coco"
    reference_recall = None
    if is_coco:
        reference_ap, reference_recall = evaluate_with_pycocotools(truth, detections, convention)
        actual, expected = np.dstack([ap, recall]), np.dstack([reference_ap, reference_recall])
    else:
        with start_server(python) as server:
            reference_ap = evaluate_with_mmdet(truth, detections, convention, server)
        actual, expected = ap[:, :1], reference_ap
    has_same_nan_mask = np.array_equal(np.isnan(actual), np.isnan(expected))
    names, class_values = _stack_metrics(reference_ap, reference_recall)
    return {
        "peer": "pycocotools" if is_coco else "mmdet",
        **_format_metrics(names, compute_class_mean(class_values)[0], object_count),
        # Over every class, size, IoU threshold and recall limit.
        "max_difference": float(np.nan_to_num(np.abs(actual - expected)).max())
        if has_same_nan_mask
        else math.inf,
    }
