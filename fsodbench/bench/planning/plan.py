"""A study whose data has been opened and validated, and its jobs."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

from fsodbench.analysis.metrics.matching import choose_max_detections
from fsodbench.analysis.metrics.protocol import Protocol
from fsodbench.analysis.metrics.sizes import resolve_size_bins
from fsodbench.bench.config.source_data import SourceData
from fsodbench.bench.config.study import StudySource
from fsodbench.bench.config.study_data import open_data
from fsodbench.bench.jobs.job import Job
from fsodbench.bench.planning.job_graph import JobFactory
from fsodbench.bench.planning.request import Request, ResolvedStudy, resolve_study
from fsodbench.data.sampling.training_sets import OtherObjects
from fsodbench.errors import StudyError, format_unknown_name
from fsodbench.methods.config.recipes import merge_tables, read_recipe
from fsodbench.store import Store


class Plan:
    def __init__(self, resolved: ResolvedStudy, source_data: SourceData | None = None) -> None:
        """`source_data` is the study's source, if another dataset of its suite has already opened it."""
        self.request = resolved.request
        self.name = resolved.name
        self.study = resolved.study
        self.suite = resolved.suite
        self.cells = resolved.cells
        self.recipe = resolved.recipe
        self.runtime = resolved.runtime
        self.plugins = resolved.plugins
        self.variants = resolved.variants
        self.profiled_runs = resolved.profiled_runs
        self.data = open_data(
            self.study.dataset,
            resolved.path.parent,
            resolved.data_directory,
            self.request.dev,
            self.study.scoring.rule,
        )
        self.source_data = None
        if self.study.source:
            self.source_data = source_data or SourceData(self.study.source, resolved.path.parent)
            self.source_data.reject_leaks(self.data)
        if not self.variants:  # Otherwise the jobs sample, and so validate, the shots.
            for split, shots, seed in self.cells:
                self.data.splits[split].select_shot_source(shots).select_shot_rows(shots, seed)
        self.protocol = self._build_protocol()
        self.job_factory = JobFactory(
            self.data,
            self.source_data,
            self.study.dataset.name,
            self.protocol,
            self.runtime.describe_hardware(),
        )
        self.runs = {
            run: self.job_factory.create_jobs(run, self.variants[run.method], self.runtime.precision)
            for run in resolved.runs
        }

    def list_jobs(self) -> list[Job]:
        """Every job once, parents first."""
        jobs = [job for run_jobs in self.runs.values() for job in run_jobs.scored]
        jobs += [job for run in self.profiled_runs for job in (self.runs[run].attention, self.runs[run].cost)]
        return deduplicate_jobs(jobs)

    @cached_property
    def training_digest(self) -> str:
        return self.data.compute_digest(self.data.train)

    def _build_protocol(self) -> Protocol:
        study, data = self.study, self.data
        variants = list(self.variants.values())
        classes = sorted({name for split in data.splits.values() for name in split.split.classes})
        bins = resolve_size_bins(
            study.scoring.sizes, data.train.with_classes(classes).objects, study.scoring.size_rule
        )
        return Protocol(
            test_images=data.compute_digest(data.test),
            test_count=len(data.test.images),
            shot_source=data.shot_source,
            rule=study.scoring.rule,
            max_detections=study.scoring.max_detections or choose_max_detections(data.test),
            size_rule=study.scoring.size_rule,
            size_names=bins.names,
            size_edges_px=bins.edges_px,
            other_objects=variants[0].settings.other_objects if variants else self._read_other_objects(),
            scoring="whole-set",
            recipe=study.recipe,
            pretraining=" and ".join(sorted({variant.pretraining[0] for variant in variants}))
            or "not stated",
            dev=self.request.dev,
        )

    def _read_other_objects(self) -> OtherObjects:
        """The setting that a method would get from the recipe and the study."""
        table = merge_tables(read_recipe(self.recipe), self.study.settings.get(self.study.recipe, {}))
        other_objects: OtherObjects = table.get("other_objects", "ignore")
        if other_objects not in get_args(OtherObjects):
            raise StudyError(
                format_unknown_name("`other_objects`", str(other_objects), get_args(OtherObjects))
            )
        return other_objects


def plan_study(study: StudySource, data: str | Path | None = None, **options: Any) -> Plan:
    """Validate a study and its data, and build its job graph. Nothing is trained.

    `study` is a shipped study's name, a file, or a dict with a file's keys. Options: `methods`, `shots`,
    `seeds`, `dev`, `recipe`, `plugins`, `device`, `precision`, `cluster`, `scores_only`, `shot_lists`,
    `source`, and `dataset`, which selects one dataset of a suite.
    """
    return Plan(resolve_study(Request(study=study, data=data, **options)))


def deduplicate_jobs(jobs: Iterable[Job]) -> list[Job]:
    """Each key's first job, in order."""
    by_key: dict[str, Job] = {}
    for job in jobs:
        by_key.setdefault(job.key, job)
    return list(by_key.values())


def list_pending_jobs(jobs: Sequence[Job], store: Store, keys_to_read: Iterable[str] = ()) -> list[Job]:
    """The jobs that are missing or corrupt. The checksums of those that will be read are verified."""
    read_keys = set(keys_to_read)
    pending = []
    for job in reversed(jobs):
        if not store.is_done(job.key, verify_checksums=job.key in read_keys):
            pending.append(job)
            read_keys.update(job.parents)
    return pending[::-1]
