"""Validation of a small training set: held-out images or folds, an AP50 estimate, and a score threshold."""

from dataclasses import dataclass

import numpy as np

from fsodbench.analysis.metrics.matching import Convention, Matches, match_detections
from fsodbench.analysis.metrics.precision import compute_average_precision, compute_class_mean
from fsodbench.analysis.metrics.sizes import NO_BINS
from fsodbench.analysis.stats.bootstrap import bootstrap_precision
from fsodbench.data.boxes import compute_usable_mask
from fsodbench.data.validation.copy_groups import assign_scene_groups
from fsodbench.types import Detections, Floats, ImageSet, Ints

NO_FOLD = -1
_CANDIDATE_FACTOR = 2  # Some candidates are copies of the shots' images.
_THRESHOLDS = np.arange(5, 96) / 100


@dataclass(frozen=True)
class Estimate:
    """Fractions. `low` and `high` are a 95% interval over the choice of images."""

    ap50: float
    low: float
    high: float
    per_class: dict[str, float | None]  # None for a class that was never held out.
    images: int
    threshold: float  # Where the mean F1 of the classes is highest.
    f1: float


def assign_folds(shots: ImageSet, fold_count: int, seed: int) -> Ints:
    """The fold that holds out each image. Copies of a scene share a fold, and every fold trains every class.

    An image gets `NO_FOLD` if holding it out would leave a class without training objects.
    """
    scene = np.unique(assign_scene_groups(shots.images, compare_pixels=True), return_inverse=True)[1]
    has_class = np.zeros((scene.max() + 1, len(shots.classes)), np.int64)  # [scenes, classes]
    has_class[scene[shots.objects.image], shots.objects.label] = 1
    scene_counts = has_class.sum(axis=0)
    held_out_counts = np.zeros((fold_count, len(shots.classes)), np.int64)
    scene_folds = np.full(len(has_class), NO_FOLD)
    shuffled = np.random.default_rng(seed).permutation(len(has_class))
    min_class_count = np.where(has_class, scene_counts, len(has_class) + 1).min(axis=1)
    for index in shuffled[np.argsort(min_class_count[shuffled], kind="stable")]:
        allowed_folds = [
            fold
            for fold in range(fold_count)
            if (held_out_counts[fold] + has_class[index] < scene_counts).all()
        ]
        if allowed_folds:
            loads = [
                ((held_out_counts[fold] / scene_counts) @ has_class[index], (scene_folds == fold).sum(), fold)
                for fold in allowed_folds
            ]
            scene_folds[index] = min(loads)[2]
            held_out_counts[scene_folds[index]] += has_class[index]
    return scene_folds[scene]


def select_validation_images(labelled: ImageSet, shot_images: Ints, seed: int) -> Ints | None:
    """Images that share no scene with `shot_images`, and that hold each class at least as often as those do.

    Returns None if `labelled` has too few. The order is random.
    """
    objects = labelled.objects
    is_usable = compute_usable_mask(objects)
    has_class = np.zeros((len(labelled.images), len(labelled.classes)), bool)
    has_class[objects.image[is_usable], objects.label[is_usable]] = True
    required_counts = has_class[shot_images].sum(axis=0)

    def select_covering(indices: Ints, counts: Ints) -> Ints:
        return indices[(has_class[indices] & (has_class[indices].cumsum(axis=0) <= counts)).any(axis=1)]

    shuffled = np.random.default_rng(seed).permutation(len(labelled.images))
    candidates = select_covering(
        shuffled[~np.isin(shuffled, shot_images)], _CANDIDATE_FACTOR * required_counts
    )
    if (has_class[candidates].sum(axis=0) < required_counts).any():
        return None
    compared = [labelled.images[index] for index in (*candidates, *shot_images)]
    scenes = np.array(assign_scene_groups(compared, compare_pixels=True))
    is_unseen = ~np.isin(scenes[: len(candidates)], scenes[len(candidates) :])
    selected = select_covering(candidates[is_unseen], required_counts)
    return selected if (has_class[selected].sum(axis=0) >= required_counts).all() else None


def estimate_ap(truth: ImageSet, detections: Detections) -> Estimate:
    """Estimate AP50 and the best threshold from `detections` on held-out images."""
    matches = match_detections(truth, detections, Convention(bins=NO_BINS))
    by_class = compute_average_precision(matches)[:, 0, 0]
    ap50 = float(compute_class_mean(by_class))
    margin = 1.96 * float(np.nanstd(bootstrap_precision(matches, {"all": truth.classes})[0, 0, 0]))

    return Estimate(
        ap50,
        max(0.0, ap50 - margin),
        min(1.0, ap50 + margin),
        {name: None if np.isnan(ap) else float(ap) for name, ap in zip(truth.classes, by_class, strict=True)},
        len(truth.images),
        *choose_score_threshold(matches, detections),
    )


def choose_score_threshold(matches: Matches, detections: Detections) -> tuple[float, float]:
    """The score threshold at which the classes' mean F1 is highest, and that F1."""
    scores = detections.score[matches.order]
    outcomes = matches.true_positive[0] & 1, matches.false_positive[0] & 1
    f1: list[Floats] = []
    for label in np.flatnonzero(matches.object_counts[:, 0]):
        span = slice(matches.class_offsets[label], matches.class_offsets[label + 1])
        is_kept = scores[span] >= _THRESHOLDS[:, None]
        true_positives, false_positives = (is_kept @ outcome[span].astype(np.float64) for outcome in outcomes)
        f1.append(2 * true_positives / (true_positives + false_positives + matches.object_counts[label, 0]))
    mean_f1 = np.mean(f1, axis=0)
    best_indices = np.flatnonzero(mean_f1 == mean_f1.max())
    return float(_THRESHOLDS[best_indices[len(best_indices) // 2]]), float(mean_f1.max())
