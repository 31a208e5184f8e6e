"""One run's scores, as the rows that a results directory stores."""

from dataclasses import dataclass

import pandas as pd

from fsodbench.analysis.metrics.error_analysis import ERROR_COLUMNS, compute_error_rows
from fsodbench.analysis.metrics.matching import Convention, match_detections
from fsodbench.analysis.metrics.precision import Groups, get_group_labels
from fsodbench.analysis.metrics.protocol import Protocol
from fsodbench.analysis.metrics.standard_metrics import (
    METRICS,
    average_groups,
    compute_metrics,
    count_group_objects,
)
from fsodbench.errors import StudyError
from fsodbench.types import Detections, Floats, ImageSet, Ints

REVISION = 2  # Increment when a change to matching, a metric or the error analysis alters stored rows.
_COLUMNS = ["size", "metric", "value", "objects"]


@dataclass(frozen=True, eq=False)
class RunScores:
    """Metrics as fractions, NaN where there are no objects."""

    groups: pd.DataFrame  # group, size, metric, value, objects
    classes: pd.DataFrame  # group, class, size, metric, value, objects
    errors: pd.DataFrame  # group, size, error, count, ap50_lost, objects


def score_run(truth: ImageSet, detections: Detections, protocol: Protocol, groups: Groups) -> RunScores:
    """Every metric by size, for each group and each class, and the error analysis."""
    if protocol.scoring != "whole-set":
        raise StudyError(
            f"`scoring` must be 'whole-set', got {protocol.scoring!r}; "
            "`fsodbench rescore` gives episodic scores."
        )
    convention = Convention.from_protocol(protocol)
    matches = match_detections(truth, detections, convention)
    class_values = compute_metrics(matches)
    object_counts = matches.object_counts

    def build_rows(values: Floats, counts: Ints, *keys: str) -> list[tuple[object, ...]]:
        return [
            (*keys, size, metric, values[size_index, metric_index], counts[size_index])
            for size_index, size in enumerate(convention.sizes)
            for metric_index, metric in enumerate(METRICS)
        ]

    group_counts = count_group_objects(matches, groups)
    group_rows, class_rows = [], []
    for group, means in average_groups(class_values, truth.classes, groups).items():
        group_rows += build_rows(means, group_counts[group], group)
    for group, labels in get_group_labels(truth.classes, groups).items():
        for label in labels:
            class_rows += build_rows(class_values[label], object_counts[label], group, truth.classes[label])
    return RunScores(
        pd.DataFrame(group_rows, columns=["group", *_COLUMNS]),
        pd.DataFrame(class_rows, columns=["group", "class", *_COLUMNS]),
        pd.DataFrame(compute_error_rows(truth, detections, convention, groups), columns=list(ERROR_COLUMNS)),
    )
