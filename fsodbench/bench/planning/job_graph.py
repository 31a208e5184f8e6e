"""The jobs of one run, built from its method's list of stages.

A job's key hashes the settings that it reads, the content of its data, the revisions of its code and its
parents' keys. Only scoring and attention maps receive test labels.
"""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields, replace
from functools import cache
from pathlib import Path
from typing import Any

from fsodbench.analysis.metrics import scores
from fsodbench.analysis.metrics.protocol import Protocol
from fsodbench.analysis.storage.results import Run
from fsodbench.bench.attention import maps
from fsodbench.bench.config.source_data import SourceData
from fsodbench.bench.config.study import Shots
from fsodbench.bench.config.study_data import SplitData, StudyData
from fsodbench.bench.engine import predictor, trainer
from fsodbench.bench.engine.inputs import loading
from fsodbench.bench.engine.stages import (
    InferenceSpec,
    TrainingSpec,
    compute_detection_limit,
    specify_trainings,
)
from fsodbench.bench.jobs import tasks, transfer
from fsodbench.bench.jobs.job import Job, Task
from fsodbench.bench.planning.variants import ResolvedVariant
from fsodbench.bench.profiling import cost
from fsodbench.data.digests import compute_file_digest
from fsodbench.data.sampling.episodes import Sampling
from fsodbench.data.sampling.training_sets import OtherObjects, TrainingSet
from fsodbench.methods.stages import StageSpec
from fsodbench.store import make_key
from fsodbench.types import ImageSet


@dataclass(frozen=True)
class RunJobs:
    """The jobs that produce one run's results."""

    trainings: tuple[Job, ...]  # One for each stage, in order.
    predict: Job
    score: Job
    attention: Job
    cost: Job
    inference: InferenceSpec

    @property
    def last_training(self) -> Job:
        return self.trainings[-1]

    @property
    def scored(self) -> tuple[Job, ...]:
        """The score job and its ancestors."""
        return *self.trainings, self.predict, self.score


@dataclass(frozen=True)
class _TestSet:
    unlabelled: ImageSet
    images_digest: str
    truth_digest: str
    input_count: int  # Images or tiles.
    max_detections: int  # For each input.


def compute_training_keys(
    variant: ResolvedVariant,
    run: Run,
    has_base_classes: bool,
    base_digest: str,
    shots_digest: str,
    precision: str,
) -> list[str]:
    """One key for each stage. With a source dataset, `base_digest` is that of the source's base set."""
    if isinstance(variant.source, Path):
        base_digest = compute_file_digest(variant.source)
    base = (base_digest, variant.derive_training_seed(run.base_seed))
    if variant.source:
        shots_digest = make_key("transfer", transfer.REVISION, shots_digest)
    shots = (shots_digest, variant.derive_training_seed(run.seed))
    keys = [make_key(loading.REVISION, trainer.REVISION, precision, base)]  # Of the initial weights.
    for data, settings_key in variant.compute_keys(run.shots, has_base_classes).stages:
        keys.append(make_key("train", keys[-1], settings_key, base if data == "base" else shots))
    return keys[1:]


class JobFactory:
    def __init__(
        self,
        data: StudyData,
        source_data: SourceData | None,
        dataset_name: str,
        protocol: Protocol,
        hardware: str,
    ) -> None:
        self._data = data
        self._source_data = source_data
        self._dataset_name = dataset_name
        self._protocol = protocol
        self._hardware = hardware
        # Methods share these sets, and hashing them is most of the work of planning.
        self._get_base_set = cache(self._build_base_set)
        self._get_shot_set = cache(self._build_shot_set)
        self._get_test_set = cache(self._build_test_set)

    def _build_base_set(self, source: SplitData, other_objects: OtherObjects) -> tuple[TrainingSet, str]:
        data = source.build_base_set(other_objects)
        return data, self._data.compute_digest(data.images)

    def _build_shot_set(
        self,
        split: str,
        shots: Shots,
        seed: int,
        sides_px: tuple[float, float] | None,
        other_objects: OtherObjects,
    ) -> tuple[TrainingSet, str]:
        data = (
            self._data.splits[split]
            .select_shot_source(shots)
            .build_shot_set(shots, seed, sides_px, other_objects)
        )
        return data, self._data.compute_digest(data.images)

    def _build_test_set(self, split: str) -> _TestSet:
        source = self._data.splits[split]
        unlabelled = source.test.with_objects(slice(0))
        inputs = source.tiles.tile_images(unlabelled).tiles if source.tiles else unlabelled
        return _TestSet(
            unlabelled,
            self._data.compute_digest(unlabelled),
            self._data.compute_digest(source.test),
            len(inputs.images),
            compute_detection_limit(source.train_inputs),
        )

    def create_jobs(self, run: Run, variant: ResolvedVariant, precision: str) -> RunJobs:
        source = self._data.splits[run.split]
        split = source.split
        settings = variant.settings.select_shots(run.shots)
        # Without base classes the base set only calibrates, which must not read another shot file's images.
        base_source = source if split.base else source.select_shot_source(run.shots)
        base, base_digest = self._get_base_set(base_source, settings.other_objects)
        shots, shots_digest = self._get_shot_set(
            run.split, run.shots, run.seed, settings.finetune.shot_side_px, settings.other_objects
        )
        test = self._get_test_set(run.split)
        tiles = astuple(source.tiles) if source.tiles else None
        inference_key = variant.compute_keys(run.shots, bool(split.base)).inference
        # What the time of a step or an image depends on, apart from the stage.
        timing = (inference_key, self._dataset_name, len(split.classes), tiles, precision, self._hardware)
        subject = f"{run.method}, split {run.split}" if len(self._data.splits) > 1 else run.method

        def create_job(kind: str, key: str, parents: Sequence[Job], task: Task, **options: Any) -> Job:
            detail = f"base seed {run.base_seed}" if kind == "base" else f"{run.shots} shots, seed {run.seed}"
            name = f"{options.pop('stage_name', kind)} {subject}, {detail}"
            timing_key = make_key(kind, timing, options.pop("step_settings", None))
            options.setdefault("units", 0)
            return Job(
                kind,
                key,
                name,
                tuple(job.key for job in parents),
                task=task,
                timing_key=timing_key,
                label=run.method,
                is_small=variant.trunk is not None,
                **options,
            )

        def create_child(
            kind: str, parents: Sequence[Job], content: object, task: Task, **options: Any
        ) -> Job:
            return create_job(
                kind, make_key(kind, [job.key for job in parents], content), parents, task, **options
            )

        base_seed, seed = map(variant.derive_training_seed, (run.base_seed, run.seed))
        specs = specify_trainings(settings, base, base_seed, shots, seed)
        if variant.source:
            source_base = base
            if isinstance(variant.source, str):
                assert self._source_data is not None
                source_base, base_digest = self._source_data.get_base_set(settings.other_objects)
            specs = _prepend_source_stages(specs, variant.list_stages(run.shots, False), source_base)
        keys = compute_training_keys(variant, run, bool(split.base), base_digest, shots_digest, precision)
        trainings: list[Job] = []
        for spec, key in zip(specs, keys, strict=True):
            schedule = spec.stage.schedule
            sampling = (schedule, spec.stage.mining, spec.is_first, id(spec.data), id(spec.base), spec.seed)
            job = create_job(
                "base" if spec.stage.data == "base" else "finetune",
                key,
                trainings[-1:],
                _create_training_task(spec, variant),
                stage_name=spec.stage.name,
                step_settings=_describe_step(spec, run.shots),
                units=schedule.steps,
                weight=variant.estimate_stage_work(schedule, len(spec.data.images.classes))
                + 2 * len(spec.data.images.images) * spec.fits_shots(),
                inputs_id=(settings.query, settings.support, sampling),
            )
            trainings.append(job)

        inference = InferenceSpec(settings, shots, source.tiles, test.max_detections)
        prediction = (inference_key, test.images_digest, tiles, test.max_detections)
        image_work = variant.estimate_image_work(len(split.classes))
        predict_job = create_child(
            "predict",
            trainings[-1:],
            (predictor.REVISION, tasks.PREDICT_REVISION, prediction),
            tasks.PredictTask(inference, test.unlabelled),
            units=test.input_count,
            weight=test.input_count * image_work,
            inputs_id=(settings.query, id(test)),
        )
        score_job = create_child(
            "score",
            [predict_job],
            (scores.REVISION, test.truth_digest, self._protocol.to_json(), split.base, split.novel),
            tasks.ScoreTask(source.test, self._protocol, split),
            weight=10,
        )
        attention_job = create_child(
            "attention",
            [trainings[-1], score_job],
            maps.REVISION,
            tasks.AttentionTask(inference, source.test, len(split.novel)),
            weight=100 * image_work,
        )
        cost_job = create_child(
            "cost",
            trainings[-1:],
            (cost.REVISION, prediction, self._hardware),
            tasks.CostTask(inference, test.unlabelled),
            weight=300,
            runs_alone=True,
        )
        return RunJobs(tuple(trainings), predict_job, score_job, attention_job, cost_job, inference)


def _prepend_source_stages(
    target_specs: Sequence[TrainingSpec], stages: Sequence[StageSpec], source_base: TrainingSet
) -> list[TrainingSpec]:
    """The base stages of `stages` on `source_base`, then `target_specs`, which start from their weights."""
    first = target_specs[0]
    source_spec = replace(first, data=source_base, base=source_base, seed=first.base_seed, adds_classes=False)
    templates = [source_spec] * (len(stages) - len(target_specs)) + list(target_specs)
    return [
        replace(spec, stage=stage, is_first=index == 0 and stage.data == "base")
        for index, (spec, stage) in enumerate(zip(templates, stages, strict=True))
    ]


def _create_training_task(spec: TrainingSpec, variant: ResolvedVariant) -> Task:
    if variant.source and spec.adds_classes:
        return tasks.TransferTask(spec, variant.source if isinstance(variant.source, Path) else None)
    return tasks.TrainTask(spec)


def _describe_step(spec: TrainingSpec, shots: Shots) -> str:
    """The settings of a stage that the time of one step depends on."""
    schedule = spec.stage.schedule
    sampling = [getattr(schedule, setting.name) for setting in fields(Sampling)]
    has_more_supports = spec.stage.data == "shots" and schedule.support_shots > 1
    return repr((sampling, schedule.frozen, bool(schedule.steps), shots if has_more_supports else None))
