"""Running a graph of jobs on local workers."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from fsodbench.bench.engine.runtime import Runtime
from fsodbench.bench.engine.threads import ProgressCallback, run_in_threads
from fsodbench.bench.execution.workers import WorkerPool
from fsodbench.bench.jobs.failures import KILLED_MESSAGE
from fsodbench.bench.jobs.job import Job, JobOutcome, clear_failure, record_failure, run_job
from fsodbench.bench.monitoring.progress import JobTracker
from fsodbench.store import Store

_RETRY_SECONDS = 0.5


def execute_jobs(jobs: Sequence[Job], pool: WorkerPool, store: Store, tracker: JobTracker) -> None:
    """Run `jobs`, which come parents first. A failure blocks only its descendants.

    A job that another process is running is skipped, and retried until it has ended. On a GPU a worker gets
    a group of small jobs. One that fails there is retried alone, since the group may have been the cause.
    """
    waiting = {job.key: job for job in _sort_by_critical_path(jobs)}
    retry_at: dict[str, float] = defaultdict(float)
    groupable_keys = {job.key for job in jobs if job.is_small and not job.runs_alone}
    while tracker.pending_keys:
        running = [job for group in pool.running for job in group]
        ready = [
            job
            for job in waiting.values()
            if job.key in tracker.pending_keys and tracker.pending_keys.isdisjoint(job.parents)
        ]
        concurrent = [job for job in ready if not job.runs_alone]
        if any(job.runs_alone for job in running):
            ready = []
        elif concurrent or running:
            ready = concurrent
        ready = [job for job in ready if retry_at[job.key] < time.monotonic()]
        while ready and pool.idle_count:
            group = ready[:1]
            if ready[0].key in groupable_keys:
                small_jobs = [job for job in ready if job.key in groupable_keys]
                group = small_jobs[
                    : min(pool.config.group_size, math.ceil(len(small_jobs) / pool.idle_count))
                ]
            if group[0].kind == "cost":  # Results are written before a timing, never during one.
                tracker.flush_results()
            pool.submit_call(group, partial(_run_group, group, store))
            for job in group:
                tracker.mark_started(waiting.pop(job.key))
            ready = [] if group[0].runs_alone else [job for job in ready if job.key in waiting]
        if not any(job.kind == "cost" for group in pool.running for job in group):
            tracker.flush_results()
        for group, results in pool.collect_results(_RETRY_SECONDS):
            for job, (outcome, reason) in zip(
                group, results or [("failed", KILLED_MESSAGE)] * len(group), strict=True
            ):
                if outcome == "failed" and len(group) > 1:
                    clear_failure(store, job.key)
                    groupable_keys.remove(job.key)
                    outcome = "busy"
                elif results is None:
                    record_failure(store, job.key, reason)
                if outcome == "busy":
                    waiting[job.key] = job
                    retry_at[job.key] = time.monotonic() + _RETRY_SECONDS
                tracker.mark_ended(job, outcome, reason)


def _run_group(jobs: Sequence[Job], store: Store, runtime: Runtime) -> list[tuple[JobOutcome, str]]:
    def run_member(job: Job, _: ProgressCallback) -> tuple[JobOutcome, str]:
        return run_job(job, store, runtime)

    return run_in_threads([partial(run_member, job) for job in jobs], runtime.device)


def _sort_by_critical_path(jobs: Sequence[Job]) -> list[Job]:
    """Trainings with the most work after them go first, so that no worker runs alone at the end.

    Prediction and scoring precede them, so that rows of results arrive throughout a run.
    """
    descendant_work: dict[str, float] = defaultdict(float)
    for job in reversed(jobs):
        for parent in job.parents:
            descendant_work[parent] = max(descendant_work[parent], descendant_work[job.key] + job.weight)
    return sorted(
        jobs, key=lambda job: (job.kind not in ("predict", "score"), -descendant_work[job.key] - job.weight)
    )
