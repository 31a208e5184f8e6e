"""A detector from a few labelled images, with no base classes."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from fsodbench.analysis.cross_validation import (
    NO_FOLD,
    Estimate,
    assign_folds,
    estimate_ap,
    select_validation_images,
)
from fsodbench.bench.engine.inputs.loading import Loader
from fsodbench.bench.engine.inputs.precompute import list_missing_inputs, precompute_features
from fsodbench.bench.engine.runtime import Runtime, keep_freed_memory
from fsodbench.bench.engine.stages import (
    InferenceSpec,
    TrainingSpec,
    compute_detection_limit,
    initialise_weights,
    list_supports,
    restore_for_inference,
    specify_trainings,
    train_stages,
)
from fsodbench.bench.engine.threads import ProgressCallback, run_in_threads
from fsodbench.bench.fitting.detector import DEFAULT_THRESHOLD, TILE_OVERLAP
from fsodbench.bench.monitoring.progress import create_progress_display, show_progress
from fsodbench.data.boxes import compute_usable_mask
from fsodbench.data.datasets import open_training_set
from fsodbench.data.names import find_class
from fsodbench.data.sampling.shots import sample_shots
from fsodbench.data.sampling.training_sets import TrainingSet, build_base_set, build_shot_set
from fsodbench.data.transforms.scale import (
    MAX_INPUT_PX,
    Scale,
    choose_scale,
    compute_size_range,
    find_modal_size,
)
from fsodbench.data.transforms.tiling import TileConfig, Tiling, tile_images
from fsodbench.errors import DataError, UserError
from fsodbench.methods.config.resolution import resolve_fit_settings, resolve_settings
from fsodbench.methods.config.settings import Settings, build_model
from fsodbench.methods.io.model_file import check_output, check_shareable, save_model
from fsodbench.methods.state import get_cacheable_trunk
from fsodbench.types import Detections, ImageSet, Ints, Problem

_FOLD_COUNT = 3
_IMAGES_PER_FOLD = 40  # The maximum number of held-out images that are scored.
_CLOSEUP_COUNT = 600  # Over all objects.
_GENERAL_METHOD = "proto_rcnn"
_MAX_MASK_PROTO_IMAGES = 100


@dataclass(frozen=True)
class FitResult:
    path: Path
    method: str
    objects: dict[str, int]  # Training objects, by class.
    images: int
    scale: Scale
    threshold: float
    estimate: Estimate | None  # None if no image could be held out.
    problems: tuple[Problem, ...]
    is_cross_validated: bool  # Otherwise the estimate is of the model itself, on images outside the shots.


def fit(
    data: str | Path,
    out: str | Path,
    *,
    shots: int | None = None,
    seed: int = 0,
    method: str | None = None,
    classes: Sequence[str] = (),
    train: str | None = None,
    recipe: str = "laptop",
    device: str = "auto",
    precision: str = "auto",
    overwrite: bool = False,
    quiet: bool = False,
) -> FitResult:
    """Train on `shots` objects of each class, or on all of them, and write the model file `out`.

    A dataset's test split is never used. The estimate and the threshold come from labelled images outside the
    shots. If there are too few, they come from three more models, each trained without a third of the shots'
    images and scored against all the labels of that third.
    Without `method`, `choose_method` selects one.
    Without `overwrite`, only a fitted model of the same classes is replaced.
    """
    out = Path(out)
    runtime = Runtime.from_options(device, precision)
    check_output(out, overwrite=overwrite)
    if not 0 <= seed < 2**32:
        raise UserError(f"`seed` must be from 0 to {2**32 - 1}, not {seed}.")
    check_shareable(resolve_settings(method or _GENERAL_METHOD, recipe))
    labelled, problems = open_training_set(Path(data).absolute(), train)
    names = [find_class(name, labelled.classes) for name in dict.fromkeys(classes)]
    present_labels = np.unique(labelled.objects.label[compute_usable_mask(labelled.objects)])
    names = names or [labelled.classes[label] for label in present_labels]
    if not names:
        raise DataError(f"{data} has no usable objects; see `fsodbench data check`.")
    check_output(out, names, overwrite=overwrite)
    labelled = labelled.with_classes(names)
    rows = (
        np.flatnonzero(compute_usable_mask(labelled.objects))
        if shots is None
        else sample_shots(labelled, names, shots, seed)
    )

    shot_image_indices = np.unique(labelled.objects.image[rows])
    shot_images = labelled.with_objects(rows).with_images(shot_image_indices)
    scale = choose_scale(shot_images)
    method = method or choose_method(scale, len(shot_image_indices), recipe)
    settings = _build_settings(method, recipe, scale, len(rows))
    validation_images = select_validation_images(labelled, shot_image_indices, seed)
    subsets = [rows]
    if validation_images is None:
        image_folds = assign_folds(shot_images, _FOLD_COUNT, seed)
        folds = [
            shot_image_indices[image_folds == fold] for fold in np.unique(image_folds) if fold != NO_FOLD
        ]
        subsets += [rows[~np.isin(labelled.objects.image[rows], fold)] for fold in folds]
        held_out = {index: fold[:_IMAGES_PER_FOLD] for index, fold in enumerate(folds, 1)}
    else:
        held_out = {0: validation_images[: _FOLD_COUNT * _IMAGES_PER_FOLD]}
    tiling = tile_images(labelled, scale.tile_px, TILE_OVERLAP) if scale.tile_px else None
    training_sets = [
        _build_training_set(labelled, tiling, subset, settings, with_empty_images=shots is None)
        for subset in subsets
    ]

    unlabelled = build_base_set(training_sets[0].images.with_objects(slice(0)), [], settings.other_objects)
    trainings = [
        specify_trainings(settings, unlabelled, seed, training_set, seed) for training_set in training_sets
    ]
    tiles = TileConfig(scale.tile_px, TILE_OVERLAP) if scale.tile_px else None
    max_detections = compute_detection_limit(training_sets[0].images)

    def predict_held_out(index: int, progress: ProgressCallback) -> Detections:
        spec = InferenceSpec(settings, training_sets[index], tiles, max_detections)
        predictor, _ = spec.create_predictor(weights[index], runtime)
        return predictor.predict(labelled.with_images(held_out[index]), tiles, progress)

    keep_freed_memory()
    with create_progress_display(quiet) as display:
        with show_progress(display, "computing features") as progress:
            _precompute_features(trainings, runtime, progress)
        with show_progress(display, "training") as progress:
            initial_weights = initialise_weights(trainings[0][0], runtime)
            weights = run_in_threads(
                [partial(train_stages, specs, initial_weights, runtime) for specs in trainings],
                runtime.device,
                progress,
            )
        with show_progress(display, "validating") as progress:
            fold_detections = run_in_threads(
                [partial(predict_held_out, index) for index in held_out], runtime.device, progress
            )
    estimate = (
        _estimate_pooled_ap(labelled, list(held_out.values()), fold_detections) if fold_detections else None
    )

    threshold = estimate.threshold if estimate and estimate.f1 else DEFAULT_THRESHOLD
    notes = {
        "method": method,
        "threshold": threshold,
        "estimate": estimate and asdict(estimate),
        **asdict(scale),
    }
    notes["image_range_px"] = compute_size_range(shot_images)
    notes["image_size_px"] = find_modal_size(shot_images)
    saved = restore_for_inference(settings, labelled.classes, weights[0], max_detections)
    support = Loader(None, runtime).load_support(list_supports(settings, training_sets[0]), labelled.classes)
    save_model(out, replace(saved, model=saved.model.to(runtime.device), support=support, notes=notes))
    counts = dict(zip(names, np.bincount(labelled.objects.label[rows]).tolist(), strict=True))
    is_cross_validated = validation_images is None
    return FitResult(
        out, method, counts, len(shot_image_indices), scale, threshold, estimate, problems, is_cross_validated
    )


def choose_method(scale: Scale, image_count: int, recipe: str) -> str:
    """MaskProto for small objects in few images, from which Proto R-CNN learns poor boxes.

    MaskProto learns little from more labels, and is too slow for the many tiles of a large image.
    """
    has_small_objects = scale.input_px == MAX_INPUT_PX
    is_suitable = recipe == "laptop" and has_small_objects and image_count <= _MAX_MASK_PROTO_IMAGES
    return "mask_proto" if is_suitable else _GENERAL_METHOD


def _build_settings(method: str, recipe: str, scale: Scale, object_count: int) -> Settings:
    size = {"short_side_px": scale.input_px, "long_side_px": scale.input_px}
    settings = resolve_fit_settings(method, recipe, {"query": size})
    if closeups := settings.finetune.closeups:
        closeups = replace(closeups, per_object=math.ceil(_CLOSEUP_COUNT / object_count))
    return replace(settings, finetune=replace(settings.finetune, closeups=closeups))


def _build_training_set(
    labelled: ImageSet, tiling: Tiling | None, rows: Ints, settings: Settings, *, with_empty_images: bool
) -> TrainingSet:
    """The objects at `rows`, with their scenes' empty tiles, and perhaps the empty images, as negatives."""
    scenes = np.arange(len(labelled.images))
    is_empty = ~np.isin(scenes, labelled.objects.image)
    allowed = np.isin(scenes, labelled.objects.image[rows]) | (is_empty & with_empty_images)
    if tiling:
        labelled = tiling.tiles
        rows = tiling.find_largest_fragments(rows)
        allowed = allowed[tiling.source_images]
    allowed[labelled.objects.image] = False
    # At most one negative per positive image; otherwise most steps would have no object.
    negatives = np.random.default_rng(0).permutation(np.flatnonzero(allowed))[
        : len(set(labelled.objects.image[rows]))
    ]
    return build_shot_set(labelled, rows, settings.other_objects, negatives.tolist())


def _precompute_features(
    trainings: Sequence[Sequence[TrainingSpec]], runtime: Runtime, progress: ProgressCallback
) -> None:
    if trunk := get_cacheable_trunk(build_model(trainings[0][0].stage.parts, class_count=0)):
        identity = trunk.identity
        inputs = (item for specs in trainings for spec in specs for item in spec.list_inputs())
        precompute_features(identity, list_missing_inputs(identity, inputs, runtime), runtime, progress)


def _estimate_pooled_ap(
    labelled: ImageSet, held_out: Sequence[Ints], fold_detections: Sequence[Detections]
) -> Estimate:
    offsets = np.cumsum([0, *map(len, held_out[:-1])])
    pooled = [
        replace(part, image=part.image + offset)
        for part, offset in zip(fold_detections, offsets, strict=True)
    ]
    return estimate_ap(labelled.with_images(np.concatenate(held_out)), Detections.concatenate(pooled))
