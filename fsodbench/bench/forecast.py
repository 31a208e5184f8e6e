"""`fsodbench plan`: a study's jobs, and the hours and disk that the pending ones will take."""

import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fsodbench.bench.config.study import StudySource
from fsodbench.bench.engine.inputs.feature_cache import get_feature_cache
from fsodbench.bench.engine.inputs.loading import ModelInput
from fsodbench.bench.engine.inputs.precompute import list_missing_inputs, precompute_features
from fsodbench.bench.engine.runtime import Runtime
from fsodbench.bench.execution.feature_jobs import collect_job_inputs
from fsodbench.bench.execution.workers import WorkerConfig, start_workers
from fsodbench.bench.jobs.job import Job, run_job
from fsodbench.bench.jobs.timings import (
    estimate_job_seconds,
    estimate_wall_seconds,
    load_timings,
    save_timing,
)
from fsodbench.bench.planning.job_graph import RunJobs, compute_training_keys
from fsodbench.bench.planning.plan import Plan, list_pending_jobs
from fsodbench.bench.planning.request import Request, ResolvedStudy, resolve_study
from fsodbench.bench.results.result_index import index_results
from fsodbench.bench.run import count_workers, open_results
from fsodbench.errors import UserError
from fsodbench.methods.backbones.trunk import TrunkIdentity
from fsodbench.store import Store

# Steps or images. On a GPU the first steps capture graphs, and progress is reported only every 50.
_CPU_TRIAL_UNITS = 6
_GPU_TRIAL_UNITS = 400


@dataclass(frozen=True)
class Forecast:
    """The field names are the keys of `plan --json`."""

    study: str
    data_checked: bool
    jobs: dict[str, dict[str, int]]  # `done` and `to_do`, by kind. Without data, none counts as done.
    workers: int | None = None
    hours: float | None = None  # None until every kind of training and prediction has been timed.
    disk_gb: float | None = None
    features_counted: bool = False  # Whether those two include the frozen features that the cache lacks.
    excluded_data: tuple[str, ...] = ()  # Messages about the first images and objects that were excluded.


def forecast(
    study: StudySource,
    data: str | Path | None = None,
    *,
    out: str | Path | None = None,
    workers: int | None = None,
    threads: int | None = None,
    timed: bool = False,
    **options: Any,
) -> Forecast:
    """What `run` would do. Estimates come from stored timings, which `timed` measures on real steps.

    The other options are those of `plan_study`.
    """
    resolved = resolve_study(Request(study=study, data=data, **options))
    if timed and resolved.request.cluster:
        raise UserError("--time measures this machine, so run it on a node, without --slurm.")
    if not (resolved.data_directory or timed or resolved.study.dataset.path or resolved.study.dataset.scenes):
        return Forecast(
            resolved.name,
            False,
            {kind: {"done": 0, "to_do": count} for kind, count in _count_jobs(resolved).items()},
        )

    plan = Plan(resolved)
    store = Store()
    excluded = tuple(
        f"{problem.file}: {problem.message}" for problem in plan.data.problems if problem.data_dropped
    )[:5]
    worker_count = count_workers(plan, workers, threads)
    try:
        required_jobs = index_results(plan, open_results(plan.name, out), store).jobs
    except UserError:
        if out:
            raise
        required_jobs = plan.list_jobs()  # The default directory holds other results, so `run` needs `--out`.
    jobs = list_pending_jobs(required_jobs, store)
    total_counts, pending_counts = (
        Counter(job.kind for job in listed) for listed in (plan.list_jobs(), jobs)
    )
    counts = {
        kind: {"done": count - pending_counts[kind], "to_do": pending_counts[kind]}
        for kind, count in total_counts.items()
    }
    feature_seconds = feature_bytes = 0.0
    if timed:
        config = WorkerConfig.from_options(plan.runtime, workers, threads)
        with store.lock_shared(), start_workers(replace(config, is_inline=True), plan.plugins):
            for identity, inputs in collect_job_inputs(plan, jobs).items():
                seconds, size_bytes = _time_features(identity, inputs, config.runtimes[0])
                feature_seconds = feature_seconds + seconds
                feature_bytes = feature_bytes + size_bytes
            _time_jobs(plan, jobs, store, config.runtimes[0])

    timings = load_timings(store, required_jobs)
    if any(job.timing_key not in timings for job in jobs if job.kind in ("base", "finetune", "predict")):
        return Forecast(plan.name, True, counts, worker_count, excluded_data=excluded)
    wall_seconds = (
        estimate_wall_seconds(jobs, estimate_job_seconds(required_jobs, timings) or {}, worker_count)
        + feature_seconds / worker_count
    )
    output_bytes = sum(
        timings[job.timing_key].estimate_bytes(job) for job in jobs if job.timing_key in timings
    )
    disk_bytes = output_bytes + min(feature_bytes, get_feature_cache().capacity_bytes)
    return Forecast(
        plan.name, True, counts, worker_count, wall_seconds / 3600, disk_bytes / 1e9, timed, excluded
    )


def _count_jobs(resolved: ResolvedStudy) -> dict[str, int]:
    """Jobs by kind, with those that variants share counted once."""
    keys: dict[str, set[object]] = defaultdict(set)
    has_base_classes = resolved.study.dataset.has_base_classes
    for run in resolved.runs:
        variant = resolved.variants[run.method]
        settings_keys = variant.compute_keys(run.shots, has_base_classes)
        shots = repr((run.shots, run.seed, variant.settings.select_shots(run.shots).finetune.shot_side_px))
        training_keys = compute_training_keys(variant, run, has_base_classes, run.split, shots, "")
        for (data, _), key in zip(settings_keys.stages, training_keys, strict=True):
            keys["base" if data == "base" else "finetune"].add(key)
        for kind in ("predict", "score", *(("attention", "cost") if run in resolved.profiled_runs else ())):
            keys[kind].add((training_keys[-1], settings_keys.inference))
    return {kind: len(kind_keys) for kind, kind_keys in keys.items()}


def _compute_area(model_input: ModelInput) -> int:
    return model_input.size[0] * model_input.size[1]


def _time_features(identity: TrunkIdentity, inputs: set[ModelInput], runtime: Runtime) -> tuple[float, float]:
    """The seconds and bytes that the uncached `inputs` will take, extrapolated by area from a sample."""
    missing = list_missing_inputs(identity, inputs, runtime)
    precompute_features(identity, missing[:1], runtime)  # Loads the weights.
    if not (remaining := missing[1:]):
        return 0.0, 0.0
    by_area = sorted(remaining, key=_compute_area)
    sample = by_area[:: max(1, len(remaining) // (2 * _count_trial_units(runtime)))]
    cache = get_feature_cache()
    start_time = time.perf_counter()
    initial_bytes = cache.written_bytes
    precompute_features(identity, sample, runtime)
    scale = sum(map(_compute_area, remaining)) / sum(map(_compute_area, sample))
    return scale * (time.perf_counter() - start_time), scale * (cache.written_bytes - initial_bytes)


def _time_jobs(plan: Plan, jobs: Sequence[Job], store: Store, runtime: Runtime) -> None:
    """Run shortened jobs in a temporary store, for each `timing_key` that has no timing."""
    untimed_keys = {job.timing_key for job in jobs if job.kind in ("base", "finetune", "predict")}
    untimed_keys -= load_timings(store, jobs).keys()
    work_root = store.get_work_directory("trial").parent  # `disk` clears what a killed process leaves there.
    work_root.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=work_root, prefix="trial-") as directory:
        trial_store = Store(Path(directory))
        for run_jobs in plan.runs.values():
            if untimed_keys.isdisjoint(job.timing_key for job in run_jobs.scored):
                continue
            trials = _shorten_jobs(run_jobs, _count_trial_units(runtime))
            for identity, inputs in collect_job_inputs(plan, trials).items():
                precompute_features(identity, list_missing_inputs(identity, inputs, runtime), runtime)
            for job in trials:
                if reason := run_job(job, trial_store, runtime)[1]:
                    raise UserError(f"A trial of {job.name} failed: {reason}")
            for key, timing in load_timings(trial_store, trials).items():
                if key in untimed_keys:
                    untimed_keys.remove(key)
                    save_timing(store, key, timing)


def _count_trial_units(runtime: Runtime) -> int:
    return _CPU_TRIAL_UNITS if runtime.device == "cpu" else _GPU_TRIAL_UNITS


def _shorten_jobs(run_jobs: RunJobs, max_units: int) -> list[Job]:
    """A run's trainings and prediction, limited to `max_units` steps and images."""
    return [
        replace(
            job,
            task=job.task.limit_units(max_units),
            units=min(job.units, max_units),
            inputs_id=job.key,
        )
        for job in (*run_jobs.trainings, run_jobs.predict)
    ]
