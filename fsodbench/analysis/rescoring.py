"""`fsodbench rescore`: the same detections, scored with one convention changed at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np
import pandas as pd

from fsodbench.analysis.metrics.matching import COCO_MAX_DETECTIONS, Convention, match_detections
from fsodbench.analysis.metrics.precision import Groups, compute_class_mean, get_group_labels
from fsodbench.analysis.metrics.protocol import Rule, SizeRule
from fsodbench.analysis.metrics.ranking import group_by_key
from fsodbench.analysis.metrics.standard_metrics import METRICS, average_groups, compute_metrics
from fsodbench.analysis.scoring import (
    DetectionSource,
    ScoringOptions,
    Source,
    TruthSource,
    resolve_detections,
)
from fsodbench.analysis.storage.results import find_results
from fsodbench.errors import UserError
from fsodbench.types import Detections, Floats, ImageSet, Ints

EPISODE_COUNT = 10
EPISODE_SEED = 42
IMAGES_PER_CLASS = 100
MAX_WAYS = 5
REFERENCE = "as scored"


def rescore(study: Source, methods: Sequence[str] = ()) -> pd.DataFrame:
    """A study's mean scores under each convention, and their `change` from those under the study's protocol.

    Outdated runs are omitted, and nothing is stored.
    """
    results = find_results(study)
    info = results.info
    runs = results.list_runs()
    if not runs:
        raise UserError(f"{results.directory} holds no scores yet.")
    current_runs = results.list_current_runs()
    for method in methods or [(current_runs or runs)[0].method]:
        results.require_current_method(method)
    runs = [run for run in current_runs if not methods or run.method in methods]
    truths = {split: results.read_truth(split) for split in {run.split for run in runs}}
    frames = []
    for run in runs:
        frame = _build_table(
            truths[run.split],
            results.read_detections(run),
            Convention.from_protocol(info.protocol),
            info.splits[run.split],
        )
        frames.append(frame.assign(method=run.method, split=run.split, shots=run.shots, source=run.source))
    keys = ["method", "split", "shots", "source", "convention", "valid", "group", "size", "metric"]
    by_seed = pd.concat(frames).groupby(keys, sort=False)
    return by_seed.agg(
        value=("value", "mean"), change=("change", "mean"), seeds=("value", "size")
    ).reset_index()


def rescore_files(truth: TruthSource, detections: DetectionSource, **scoring: Any) -> pd.DataFrame:
    """One file's scores under each convention. `scoring` sets the reference, as for `score`.

    The table's `attrs["notes"]` lists what the readers reported.
    """
    truth, convention, groups, notes = ScoringOptions(**scoring).prepare_truth(truth)
    table = _build_table(truth, resolve_detections(detections, truth, notes), convention, groups)
    table.attrs["notes"] = notes
    return table


def _build_table(
    truth: ImageSet, detections: Detections, convention: Convention, groups: Groups
) -> pd.DataFrame:
    labels = get_group_labels(truth.classes, groups)
    rows = []
    scored = [
        (name, is_valid, average_groups(values, truth.classes, groups))
        for name, is_valid, values in _score_conventions(truth, detections, convention, list(labels.values()))
    ]
    for group, reference in scored[0][2].items():
        for name, is_valid, means in scored:
            value = means[group]
            for (size_index, metric_index), change in np.ndenumerate(value - reference):
                rows.append(
                    (
                        name,
                        is_valid,
                        group,
                        convention.sizes[size_index],
                        METRICS[metric_index],
                        value[size_index, metric_index],
                        change,
                    )
                )
    return pd.DataFrame(rows, columns=["convention", "valid", "group", "size", "metric", "value", "change"])


def _score_conventions(
    truth: ImageSet, detections: Detections, reference: Convention, groups: Sequence[Ints]
) -> Iterator[tuple[str, bool, Floats]]:
    """Each convention's name, whether it is a valid way to score, and [classes, sizes, metrics]."""
    yield REFERENCE, True, _score_classes(truth, detections, reference)
    for rule in get_args(Rule):
        if rule != reference.rule:
            yield f"rule: {rule}", True, _score_classes(truth, detections, replace(reference, rule=rule))
    for size_rule in get_args(SizeRule):
        if size_rule != reference.size_rule:
            yield (
                f"size rule: {size_rule}",
                True,
                _score_classes(truth, detections, replace(reference, size_rule=size_rule)),
            )
    for max_detections, name in ((None, "none"), (COCO_MAX_DETECTIONS, f"{COCO_MAX_DETECTIONS} a class")):
        if max_detections != reference.max_detections:
            yield (
                f"cap: {name}",
                True,
                _score_classes(truth, detections, replace(reference, max_detections=max_detections)),
            )
    yield (
        f"cap: {COCO_MAX_DETECTIONS} an image",
        True,
        _score_classes(truth, _limit_per_image(detections), reference),
    )
    episodic = replace(reference, rule="coco", max_detections=COCO_MAX_DETECTIONS)
    corrected_values, published_values = _score_episodes(truth, detections, episodic, groups)
    yield "episodic", True, corrected_values
    yield "error: episodic, with images repeated and dropped", False, published_values
    yield (
        "error: images without detections dropped",
        False,
        _score_classes(_keep_image_objects(truth, detections.image), detections, reference),
    )


def _score_classes(truth: ImageSet, detections: Detections, convention: Convention) -> Floats:
    return compute_metrics(match_detections(truth, detections, convention))


def _keep_image_objects(truth: ImageSet, images: Ints) -> ImageSet:
    return truth.with_objects(np.isin(truth.objects.image, images))


def _limit_per_image(detections: Detections) -> Detections:
    if np.bincount(detections.image).max(initial=0) <= COCO_MAX_DETECTIONS:
        return detections
    order = np.lexsort((-detections.score, detections.image))
    image = detections.image[order]
    return detections[
        np.sort(order[np.arange(len(order)) - np.searchsorted(image, image) < COCO_MAX_DETECTIONS])
    ]


def sample_episodes(truth: ImageSet, groups: Sequence[Ints]) -> Iterator[tuple[Ints, Ints]]:
    """The labels and query images of each task. An image that is sampled for two classes occurs twice."""
    rng = np.random.default_rng(EPISODE_SEED)
    groups = [group for group in groups if len(group)]
    ways = min(MAX_WAYS, *map(len, groups))
    class_images = [
        np.unique(truth.objects.image[truth.objects.label == label]) for label in range(len(truth.classes))
    ]
    for _ in range(EPISODE_COUNT):
        for group in groups:
            # The last task is padded with classes from the first.
            for task in np.resize(rng.permutation(group), (-(-len(group) // ways), ways)):
                labels = np.sort(task)
                task_rng = np.random.default_rng([EPISODE_SEED, *labels])  # Equal labels give equal images.
                yield (
                    labels,
                    np.concatenate(
                        [task_rng.permutation(class_images[label])[:IMAGES_PER_CLASS] for label in labels]
                    ),
                )


def _score_episodes(
    truth: ImageSet, detections: Detections, convention: Convention, groups: Sequence[Ints]
) -> Floats:
    """[2, classes, sizes, metrics]: each class's mean over its tasks, corrected and as XQSA computes it."""

    def score_task(labels: Ints, images: Ints) -> list[Floats]:
        sample_counts = np.bincount(images, minlength=len(truth.images))
        task_truth = truth.with_objects(np.isin(truth.objects.label, labels))
        rows = np.sort(np.concatenate([class_rows[label] for label in labels]))
        task_detections = _limit_per_image(detections[rows[sample_counts[detections.image[rows]] > 0]])
        repeated = task_detections[
            np.repeat(np.arange(len(task_detections)), sample_counts[task_detections.image])
        ]
        return [
            _score_classes(_keep_image_objects(task_truth, images), task_detections, convention),
            _score_classes(_keep_image_objects(task_truth, task_detections.image), repeated, convention),
        ]

    order, offsets = group_by_key(detections.label, len(truth.classes))
    class_rows = np.split(order, offsets[1:-1])
    tasks = list(sample_episodes(truth, groups))
    distinct_tasks = {labels.tobytes(): (labels, images) for labels, images in tasks}
    task_values = {key: score_task(labels, images) for key, (labels, images) in distinct_tasks.items()}
    return compute_class_mean(np.array([task_values[labels.tobytes()] for labels, _ in tasks]))
