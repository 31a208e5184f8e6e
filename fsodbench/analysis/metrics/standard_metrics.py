"""The named metrics of each class, and their means over groups of classes. Letters as in `precision`."""

from collections.abc import Sequence

import numpy as np

from fsodbench.analysis.metrics.matching import IOU_THRESHOLDS, Matches
from fsodbench.analysis.metrics.precision import (
    Groups,
    compute_class_mean,
    compute_weighted_precision,
    get_group_labels,
)
from fsodbench.analysis.metrics.recall import RECALL_LIMITS, compute_weighted_recall
from fsodbench.errors import UserError, format_unknown_name
from fsodbench.types import Floats, Ints

AP_METRICS = ("ap50", "ap", "ap75")
AR_METRICS = tuple(f"ar{limit}" for limit in RECALL_LIMITS)
METRICS = (*AP_METRICS, *AR_METRICS)
PAIRED_METRICS = METRICS[:2]  # Those whose paired differences a study stores.
COMBINED_GROUPS = ("all", "harmonic")  # They exist where there are both base and novel classes.


def check_metric(metric: str) -> None:
    if metric not in METRICS:
        raise UserError(format_unknown_name("metric", metric, METRICS))


def name_metrics(ap: Floats | None, recall: Floats | None = None) -> dict[str, Floats]:
    """[C, S, ...] by metric, from AP [C, S, T, ...] and from recall [C, S, L, ...]."""
    values: dict[str, Floats] = {}
    if ap is not None:
        values |= {
            "ap50": ap[:, :, 0],
            "ap": ap[:, :, : len(IOU_THRESHOLDS)].mean(axis=2),
            "ap75": ap[:, :, 5],
        }
    if recall is not None:
        values |= {name: recall[:, :, index] for index, name in enumerate(AR_METRICS)}
    return values


def compute_weighted_metrics(matches: Matches, weights: Floats, metrics: Sequence[str]) -> Floats:
    """[C, S, metrics, D] as if each image occurred `weights[image, d]` times; NaN without objects."""
    values = name_metrics(
        compute_weighted_precision(matches, weights) if set(metrics) & set(AP_METRICS) else None,
        compute_weighted_recall(matches, weights) if set(metrics) & set(AR_METRICS) else None,
    )
    return np.stack([values[name] for name in metrics], axis=2)


def compute_metrics(matches: Matches) -> Floats:
    """[C, S, metrics] in the order of `METRICS`."""
    return compute_weighted_metrics(matches, np.ones((len(matches.truth.images), 1)), METRICS)[..., 0]


def has_combined_groups(groups: Groups) -> bool:
    return bool(groups.get("base") and groups.get("novel"))


def average_groups(values: Floats, classes: Sequence[str], groups: Groups) -> dict[str, Floats]:
    """[C, ...] -> [...] for each of `groups`, then for `COMBINED_GROUPS` where they exist."""
    labels = get_group_labels(classes, groups)
    means = {name: compute_class_mean(values[members]) for name, members in labels.items()}
    if has_combined_groups(groups):
        means["all"] = compute_class_mean(values[np.append(labels["base"], labels["novel"])])
        total = means["base"] + means["novel"]
        means["harmonic"] = 2 * means["base"] * means["novel"] / np.where(total, total, 1)
    return means


def count_group_objects(matches: Matches, groups: Groups) -> dict[str, Ints]:
    """[S] for each group of `average_groups`. The harmonic mean gets the lower count of base and novel."""
    object_counts = matches.object_counts
    labels = get_group_labels(matches.truth.classes, groups)
    counts = {name: object_counts[members].sum(axis=0) for name, members in labels.items()}
    if has_combined_groups(groups):
        counts["all"] = counts["base"] + counts["novel"]
        counts["harmonic"] = np.minimum(counts["base"], counts["novel"])
    return counts
