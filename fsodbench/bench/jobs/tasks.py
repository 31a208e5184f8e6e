"""The specification of each kind of job: what it reads, and which files it writes."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
from torch import Tensor

from fsodbench.analysis.metrics.protocol import Protocol
from fsodbench.analysis.metrics.scores import RunScores, score_run
from fsodbench.analysis.storage.parquet import load_detections, round_detections, save_detections
from fsodbench.bench.attention import maps
from fsodbench.bench.attention.extractor import AttentionExtractor
from fsodbench.bench.attention.query_overlap import tabulate_query_overlap
from fsodbench.bench.engine.inputs.loading import ModelInput
from fsodbench.bench.engine.predictor import Predictor
from fsodbench.bench.engine.runtime import Runtime
from fsodbench.bench.engine.stages import (
    InferenceSpec,
    TrainingSpec,
    initialise_weights,
    list_supports,
    train_stage,
)
from fsodbench.bench.jobs.job import Context, Task
from fsodbench.bench.jobs.transfer import remove_classes
from fsodbench.bench.profiling import cost
from fsodbench.data.sampling.splits import ClassSplit
from fsodbench.data.sampling.training_sets import TrainingSet
from fsodbench.data.transforms.augment import View
from fsodbench.methods.contract import Support
from fsodbench.methods.io.model_file import save_model
from fsodbench.methods.io.tensor_file import read_tensors
from fsodbench.types import ImageSet

MODEL = "model.safetensors"
LOSSES = "losses.json"
DETECTIONS = "detections.parquet"
COST = "cost.json"
OVERLAP = "query_overlap.parquet"
# Covers what `PredictTask` adds to the predictor: rounding, and the overlap of feature queries.
PREDICT_REVISION = 2
_COST_IMAGES = 8


@dataclass(frozen=True)
class TrainTask(Task):
    spec: TrainingSpec

    def load_initial_weights(self, context: Context) -> dict[str, Tensor]:
        if self.spec.is_first:
            return initialise_weights(self.spec, context.runtime)
        return read_tensors(context.parent_directories[0] / MODEL)[0]

    def __call__(self, context: Context) -> None:
        weights = self.load_initial_weights(context)
        saved, losses = train_stage(
            self.spec, weights, context.runtime, context.report_progress, context.checkpoint_path
        )
        save_model(context.output_directory / MODEL, saved)
        (context.output_directory / LOSSES).write_text(json.dumps(losses))

    def list_inputs(self) -> Iterator[ModelInput]:
        return self.spec.list_inputs()

    def limit_units(self, count: int) -> Self:
        schedule = self.spec.stage.schedule
        stage = replace(self.spec.stage, schedule=replace(schedule, steps=min(count, schedule.steps)))
        base = TrainingSet(sample_images(self.spec.base.images, count))  # Calibration and mining read it all.
        return replace(self, spec=replace(self.spec, stage=stage, base=base))


@dataclass(frozen=True)
class TransferTask(TrainTask):
    """The first stage on a target's shots. It starts from `model_file`, or else from its parent's model."""

    model_file: Path | None

    def load_initial_weights(self, context: Context) -> dict[str, Tensor]:
        weights, _ = read_tensors(self.model_file or context.parent_directories[0] / MODEL)
        return remove_classes(weights, self.spec.stage.parts)


def load_predictor(
    spec: InferenceSpec, model_directory: Path, runtime: Runtime, *, use_cache: bool = True
) -> tuple[Predictor, Support]:
    return spec.create_predictor(read_tensors(model_directory / MODEL)[0], runtime, use_cache=use_cache)


def sample_images(images: ImageSet, count: int) -> ImageSet:
    """At most `count` evenly spaced images."""
    return images.with_images(np.unique(np.linspace(0, len(images.images) - 1, count).astype(int)))


@dataclass(frozen=True)
class PredictTask(Task):
    spec: InferenceSpec
    unlabelled: ImageSet

    def __call__(self, context: Context) -> None:
        predictor, support = load_predictor(self.spec, context.parent_directories[0], context.runtime)
        detections = predictor.predict(self.unlabelled, self.spec.tiles, context.report_progress)
        save_detections(context.output_directory / DETECTIONS, round_detections(detections))
        # Computed here, where the supports are loaded anyway, so that every base training and seed has it.
        if len(
            overlaps := tabulate_query_overlap(predictor.model, support, support.class_names, context.runtime)
        ):
            overlaps.to_parquet(context.output_directory / OVERLAP)

    def list_inputs(self) -> Iterator[ModelInput]:
        return (
            View.from_image(image, self.spec.settings.query)
            for image in self.spec.apply_tiling(self.unlabelled).images
        )

    def limit_units(self, count: int) -> Self:
        inputs = sample_images(self.spec.apply_tiling(self.unlabelled), count)
        return replace(self, spec=replace(self.spec, tiles=None), unlabelled=inputs)


@dataclass(frozen=True)
class ScoreTask(Task):
    truth: ImageSet
    protocol: Protocol
    split: ClassSplit

    def __call__(self, context: Context) -> None:
        groups = {"base": self.split.base, "novel": self.split.novel}
        scores = score_run(
            self.truth, load_detections(context.parent_directories[0] / DETECTIONS), self.protocol, groups
        )
        for table in fields(scores):
            getattr(scores, table.name).to_parquet(context.output_directory / f"{table.name}.parquet")


def read_scores(directory: Path) -> RunScores:
    return RunScores(*(pd.read_parquet(directory / f"{table.name}.parquet") for table in fields(RunScores)))


@dataclass(frozen=True)
class AttentionTask(Task):
    spec: InferenceSpec
    truth: ImageSet
    novel_class_count: int

    def __call__(self, context: Context) -> None:
        viewer = AttentionExtractor(
            *load_predictor(self.spec, context.parent_directories[0], context.runtime)
        )
        crops = list_supports(self.spec.settings, self.spec.shots).crops
        maps.write_maps(
            viewer,
            self.spec.apply_tiling(self.truth),
            self.novel_class_count,
            crops,
            context.output_directory,
        )


@dataclass(frozen=True)
class CostTask(Task):
    """The cost of the complete model on test images, with nothing cached."""

    spec: InferenceSpec
    unlabelled: ImageSet

    def __call__(self, context: Context) -> None:
        predictor, support = load_predictor(
            self.spec, context.parent_directories[0], context.runtime, use_cache=False
        )
        images = sample_images(self.spec.apply_tiling(self.unlabelled), _COST_IMAGES).images
        queries = [
            predictor.loader.load_images([View.from_image(image, predictor.query_size)]) for image in images
        ]
        (context.output_directory / COST).write_text(
            json.dumps(cost.measure_cost(predictor, support, queries))
        )
