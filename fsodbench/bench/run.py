"""Running a study's missing jobs, and writing its results directory as they finish."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fsodbench.analysis.storage.results import Results
from fsodbench.bench.engine.checkpoints import get_checkpoint_interval
from fsodbench.bench.engine.inputs.feature_cache import get_feature_cache
from fsodbench.bench.execution.distributed import distribute_job, validate_ranks
from fsodbench.bench.execution.feature_jobs import precompute_job_features
from fsodbench.bench.execution.scheduler import execute_jobs
from fsodbench.bench.execution.slurm import Submitter
from fsodbench.bench.execution.workers import WorkerConfig, require_positive, start_workers
from fsodbench.bench.jobs.job import Job, clear_failure
from fsodbench.bench.jobs.tasks import COST
from fsodbench.bench.monitoring.events import EventWriter
from fsodbench.bench.monitoring.progress import JobTracker, create_progress_display
from fsodbench.bench.monitoring.status import Manifest, write_manifest
from fsodbench.bench.planning.plan import Plan, list_pending_jobs
from fsodbench.bench.profiling.contention import get_idle_timeout, wait_for_idle_machine
from fsodbench.bench.results.result_index import ResultIndex, index_results
from fsodbench.bench.results.result_writer import ResultWriter, lock_results
from fsodbench.bench.results.set_exports import write_sets
from fsodbench.data.files import format_truncated_list
from fsodbench.errors import UserError
from fsodbench.methods.config.settings import build_model
from fsodbench.methods.registry import restore_plugins
from fsodbench.methods.state import load_pretrained
from fsodbench.store import Store

_DEFAULT_SLURM_CONCURRENCY = 64


@dataclass(frozen=True)
class Outcome:
    folder: Path  # The results directory.
    jobs_run: int
    failures: dict[str, str]  # Failure messages by job name.


def open_results(name: str, out: str | Path | None) -> Results:
    return Results(Path(out or Path("runs") / name))


def count_workers(plan: Plan, workers: int | None, threads: int | None) -> int:
    """The number of jobs that run concurrently."""
    require_positive(workers=workers, threads=threads)
    if plan.request.cluster:
        return workers or _DEFAULT_SLURM_CONCURRENCY
    config = WorkerConfig.from_options(plan.runtime, workers, threads)
    are_small = all(variant.trunk for variant in plan.variants.values())
    return len(config.runtimes) * (config.group_size if are_small else 1)


def run_plan(
    plan: Plan,
    out: str | Path | None = None,
    *,
    workers: int | None = None,
    threads: int | None = None,
    ranks: int = 1,
    tensorboard: bool = False,
    export_sets: bool = False,
    quiet: bool = False,
) -> Outcome:
    """Run the plan's missing jobs and write its results to `out`, by default `runs/STUDY`.

    `ranks` processes share each base training. Unless `workers` is 1, which keeps the work in this process, a
    script must call this under `if __name__ == "__main__":`. `export_sets` writes the test and base sets as
    COCO files, as a study without methods always does.
    """
    store = Store()
    results = open_results(plan.name, out)
    worker_count = count_workers(plan, workers, threads)
    events = EventWriter(results.directory / "tensorboard", store) if tensorboard else None
    validate_ranks(plan, ranks)
    restore_plugins(plan.plugins)
    # These three validate their environment variables before anything is written.
    cache = get_feature_cache()
    get_checkpoint_interval()
    get_idle_timeout()
    with store.lock_shared(), create_progress_display(quiet) as progress:
        with lock_results(results, store):
            index = index_results(plan, results, store)
            keys_to_read = (job.key for job in index.jobs if job.kind not in ("base", "finetune"))
            _discard_contended_costs(plan, index.jobs, store)
            jobs = list_pending_jobs(index.jobs, store, keys_to_read)
            _fetch_weights(plan, jobs)
            writer = ResultWriter(plan, store, results, index)
            writer.initialise_directory()
            if export_sets or not plan.variants:
                write_sets(plan, results)
        output_directory = str(results.directory.resolve())
        write_manifest(
            store, Manifest(plan.name, output_directory, str(plan.data.directory), worker_count, index.jobs)
        )
        for job in jobs:
            clear_failure(store, job.key)
        tracker = JobTracker(jobs, store, worker_count, progress, writer.write_finished_runs, events)
        _print_plan_warnings(plan, index, tracker.print_message)
        if events:
            for job in index.jobs:
                if job.key not in tracker.pending_keys:
                    events.write_finished_losses(job)
        try:
            with tracker.monitor_jobs():
                if jobs and plan.request.cluster:
                    Submitter(plan, store, results.directory, worker_count, threads, ranks).execute_jobs(
                        jobs, tracker
                    )
                elif jobs:
                    config = WorkerConfig.from_options(plan.runtime, workers, threads)
                    cache.start_run()
                    with start_workers(config, plan.plugins) as pool:
                        precompute_job_features(plan, jobs, pool, progress)
                        distributed_jobs = [distribute_job(job, ranks, threads, plan.plugins) for job in jobs]
                        execute_jobs(distributed_jobs, pool, store, tracker)
        except (KeyboardInterrupt, UserError, OSError):
            with suppress(OSError):
                writer.write_finished_runs(tracker.unfinished_keys, is_final=True)
            raise
        writer.write_finished_runs(tracker.unfinished_keys, is_final=True)
    return Outcome(results.directory, tracker.jobs_run, tracker.failures)


def _discard_contended_costs(plan: Plan, jobs: Sequence[Job], store: Store) -> None:
    """Make the cost jobs that recorded no latency run again, unless this machine is still busy."""
    keys = [
        job.key
        for job in jobs
        if job.kind == "cost"
        and store.is_done(job.key, verify_checksums=True)
        and json.loads((store.get_job_directory(job.key) / COST).read_bytes()).get("timed_alone") is False
    ]
    if keys and get_idle_timeout() > 0 and (plan.request.cluster or wait_for_idle_machine(store)):
        for key in keys:
            store.discard_job(key)


def _fetch_weights(plan: Plan, jobs: Sequence[Job]) -> None:
    """Download pretrained weights once, so that a failed download is one error and not one for each job."""
    labels = dict.fromkeys(job.label for job in jobs if job.kind != "score")
    all_parts = [plan.variants[label].settings.prepare_inference().parts for label in labels]
    for parts in {repr(parts): parts for parts in all_parts}.values():
        load_pretrained(build_model(parts, class_count=1))


def _print_plan_warnings(plan: Plan, index: ResultIndex, print_message: Callable[[str], None]) -> None:
    problems = plan.data.problems + (plan.source_data.problems if plan.source_data else ())
    for note in plan.data.notes:
        print_message(note)
    for problem in [problem for problem in problems if problem.data_dropped][:5]:
        print_message(f"{problem.file}: {problem.message}")
    if problems:
        print_message(
            f"{len(problems)} problems in the data were repaired or noted; `fsodbench data check` lists them."
        )
    if index.outdated:
        labels = format_truncated_list(dict.fromkeys(run.method for run in index.outdated))
        print_message(
            f"Settings, data or code have changed, so {len(index.outdated)} runs of {labels} are outdated. "
            "Their rows remain until they are replaced, and are kept under archive/."
        )
    if index.absent_from_store:
        print_message(
            f"{len(index.absent_from_store)} runs are not in the store, and keep their existing rows."
        )
