"""A method's stages applied to data. `run` and `fit` both train through `train_stage`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fsodbench.bench.engine.inputs.loading import Loader, ModelInput
from fsodbench.bench.engine.inputs.reading import create_target
from fsodbench.bench.engine.predictor import Predictor
from fsodbench.bench.engine.region_cache import RegionCache
from fsodbench.bench.engine.runtime import Runtime
from fsodbench.bench.engine.threads import ProgressCallback, ignore_progress
from fsodbench.bench.engine.trainer import train_model
from fsodbench.data.sampling.episodes import Episodes, Sampling, Supports
from fsodbench.data.sampling.mining import build_mined_set, select_mining_images
from fsodbench.data.sampling.training_sets import TrainingSet
from fsodbench.data.transforms.augment import View
from fsodbench.data.transforms.tiling import TileConfig
from fsodbench.methods.config.parts import find_detector_type
from fsodbench.methods.config.settings import Settings, build_model
from fsodbench.methods.contract import FewShotDetector, Images, Part, Support, Target
from fsodbench.methods.io.model_file import SavedModel
from fsodbench.methods.ops.structures import move_tensors
from fsodbench.methods.seeding import seed_global_rng
from fsodbench.methods.stages import StageSpec
from fsodbench.methods.state import get_model_state, interpolate_weights, load_pretrained, restore_model
from fsodbench.types import Detections, ImageSet

_CALIBRATION_IMAGES = 200


@dataclass(frozen=True)
class TrainingSpec:
    """One stage with its data. A stage on base data gets no shots."""

    stage: StageSpec
    settings: Settings
    data: TrainingSet
    seed: int
    base: TrainingSet  # Calibrates a new model, and is what mining searches.
    base_seed: int  # Seeds a new model.
    is_first: bool
    adds_classes: bool

    def create_episodes(self, data: TrainingSet) -> Episodes:
        return Episodes(data, self.stage.schedule, self.settings.query, self.settings.support, self.seed)

    def list_calibration_inputs(self) -> list[View]:
        images = self.base.images.images
        indices = np.linspace(0, len(images) - 1, min(len(images), _CALIBRATION_IMAGES)).astype(int)
        return [View.from_image(images[index], self.settings.query) for index in indices]

    def fits_shots(self) -> bool:
        detector_type = find_detector_type(self.stage.parts["detector"]["kind"])
        return detector_type.fit_shots is not FewShotDetector.fit_shots

    def list_inputs(self) -> Iterator[ModelInput]:
        """The images and crops that the stage will load, so that their features can be precomputed."""
        data = self.data
        if self.is_first and not self.fits_shots():  # Such a detector has its statistics from the shots.
            yield from self.list_calibration_inputs()
        if self.stage.data == "shots":
            yield from list_supports(self.settings, data).crops
        if self.adds_classes and self.fits_shots():
            yield from (query.view for query in self.create_episodes(data).list_whole_images())
        if self.stage.mining:
            searched = select_mining_images(self.base, data)
            yield from (View.from_image(image, self.settings.query) for image in searched.images)
            data = build_mined_set(data, searched, Detections.of(), self.stage.mining)
        episodes = self.create_episodes(data)
        for step in range(self.stage.schedule.steps):
            episode = episodes[step]
            yield from (query.view for query in episode.queries)
            yield from episode.supports.crops


@dataclass(frozen=True)
class _ShotExamples:
    """Loads the images again for each pass, so that memory use does not grow with their number."""

    episodes: Episodes
    loader: Loader

    def __iter__(self) -> Iterator[tuple[Images, Target]]:
        for query in self.episodes.list_whole_images():
            target = move_tensors(create_target(query), self.loader.runtime.device)
            yield self.loader.load_images([query.view]), target


def specify_trainings(
    settings: Settings, base: TrainingSet, base_seed: int, shots: TrainingSet, seed: int
) -> list[TrainingSpec]:
    """Every stage of a method, in order. `base` holds unlabelled images if there are no base classes."""
    specs: list[TrainingSpec] = []
    for stage in settings.list_stages(has_base_classes=bool(base.images.classes)):
        data, stage_seed = (base, base_seed) if stage.data == "base" else (shots, seed)
        adds_classes = stage.data == "shots" and not any(spec.adds_classes for spec in specs)
        specs.append(
            TrainingSpec(stage, settings, data, stage_seed, base, base_seed, not specs, adds_classes)
        )
    return specs


def list_supports(settings: Settings, shots: TrainingSet) -> Supports:
    """The support crops that prediction uses."""
    return Episodes(shots, Sampling(), settings.query, settings.support, seed=0).build_all_supports()


def initialise_weights(spec: TrainingSpec, runtime: Runtime) -> dict[str, Tensor]:
    """The weights that the first stage starts from: seeded, pretrained and calibrated."""
    model = build_model(spec.stage.parts, len(spec.base.images.classes), spec.base_seed)
    load_pretrained(model)
    loader = Loader.for_model(model, runtime)
    model.calibrate(loader.load_images([view]) for view in spec.list_calibration_inputs())
    return get_model_state(model)


def train_stage(
    spec: TrainingSpec,
    initial_weights: Mapping[str, Tensor],
    runtime: Runtime,
    progress: ProgressCallback = ignore_progress,
    checkpoint: Path | None = None,
) -> tuple[SavedModel, list[float]]:
    """Train from the previous stage's weights. Returns the model and each step's loss."""
    stage, data, classes = spec.stage, spec.data, spec.data.images.classes
    class_count = len(spec.base.images.classes if spec.adds_classes else classes)
    model = restore_model(stage.parts, class_count, initial_weights, seed=spec.seed, strict=False)
    loader = Loader.for_model(model, runtime)
    if stage.mining:
        searched = select_mining_images(spec.base, data)
        support = loader.load_support(list_supports(spec.settings, data), classes)
        detections = Predictor(model, support, spec.settings.query, loader).predict(searched)
        data = build_mined_set(data, searched, detections, stage.mining)
    with interpolate_weights(model, stage.interpolation_weight):
        if spec.adds_classes:  # Before a checkpoint is restored, which holds the weights of all classes.
            support = loader.load_support(list_supports(spec.settings, data), classes)
            with seed_global_rng(spec.seed, runtime.device), runtime.activate(), torch.no_grad():
                model.add_classes(support)
                model.fit_shots(_ShotExamples(spec.create_episodes(data), loader))
        parts = [module for module in model.modules() if isinstance(module, Part)]
        with seed_global_rng(spec.seed, runtime.device):
            for part in parts:
                part.start_stage(replace(stage, is_partly_labelled=data.is_partly_labelled))
        losses = train_model(model, stage.schedule, spec.create_episodes(data), loader, progress, checkpoint)
    with seed_global_rng(spec.seed, runtime.device):
        for part in parts:
            part.finish_stage(stage)
    return SavedModel(model, replace(spec.settings, parts=stage.parts), classes), losses


def train_stages(
    specs: Sequence[TrainingSpec], weights: Mapping[str, Tensor], runtime: Runtime, progress: ProgressCallback
) -> Mapping[str, Tensor]:
    """The weights after all the stages, which are neither stored nor checkpointed."""
    step_counts = [spec.stage.schedule.steps for spec in specs]
    for index, spec in enumerate(specs):

        def report_progress(completed: float, _: int, offset: int = sum(step_counts[:index])) -> None:
            progress(offset + completed, sum(step_counts))

        weights = get_model_state(train_stage(spec, weights, runtime, report_progress)[0].model)
    return weights


def restore_for_inference(
    settings: Settings, classes: tuple[str, ...], weights: Mapping[str, Tensor], max_detections: int
) -> SavedModel:
    """The model of the last stage's weights, with the settings that only prediction reads."""
    settings = settings.prepare_inference()
    model = restore_model(settings.parts, len(classes), weights, strict=False)
    model.max_detections = max_detections
    return SavedModel(model, settings, classes)


@dataclass(frozen=True)
class InferenceSpec:
    """How a run's trained weights are applied to test images."""

    settings: Settings
    shots: TrainingSet
    tiles: TileConfig | None
    max_detections: int

    def create_predictor(
        self, weights: Mapping[str, Tensor], runtime: Runtime, *, use_cache: bool = True
    ) -> tuple[Predictor, Support]:
        classes = self.shots.images.classes
        saved = restore_for_inference(self.settings, classes, weights, self.max_detections)
        loader = Loader.for_model(saved.model, runtime) if use_cache else Loader(None, runtime)
        regions = RegionCache.create_if_applicable(saved.model, saved.settings, loader) if use_cache else None
        support = loader.load_support(list_supports(self.settings, self.shots), classes)
        return Predictor(saved.model, support, self.settings.query, loader, regions), support

    def apply_tiling(self, images: ImageSet) -> ImageSet:
        return self.tiles.tile_images(images).tiles if self.tiles else images


def compute_detection_limit(train: ImageSet) -> int:
    """Detections allowed in an image: the default, unless a training image holds more objects."""
    max_objects = int(np.bincount(train.objects.image, minlength=1).max())
    default = FewShotDetector.max_detections
    return default if max_objects <= default else 2 * max_objects
