"""Running a graph of jobs through SLURM, with submitit.

Base trainings are one job array. The runs of each base model are another, which depends on it, and each of
its tasks runs the stages on shots, predicts and scores. Completion is read from the store, not from SLURM.
"""

import getpass
import os
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fsodbench.bench.config.cluster import run_slurm_command
from fsodbench.bench.engine.inputs.feature_cache import get_feature_cache
from fsodbench.bench.engine.runtime import Runtime
from fsodbench.bench.execution.distributed import distribute_job
from fsodbench.bench.execution.feature_jobs import precompute_job_features
from fsodbench.bench.execution.job_arrays import ArraySubmitter
from fsodbench.bench.execution.workers import WorkerConfig, start_workers
from fsodbench.bench.jobs.job import Job, read_failure, record_failure, run_job
from fsodbench.bench.monitoring.progress import JobTracker, create_progress_display
from fsodbench.bench.planning.plan import Plan
from fsodbench.bench.planning.request import Request, resolve_study
from fsodbench.data.files import format_truncated_list, write_file
from fsodbench.errors import UserError
from fsodbench.store import Store, encode_record, make_key, read_record

_MAX_ATTEMPTS = 3
_MIN_POLL_SECONDS = 2.0
_MAX_POLL_SECONDS = 30.0
_MAX_FAILED_POLLS = 20
_JOB_ID_FILE = "slurm.json"


@dataclass(frozen=True)
class _SlurmTask:
    """One SLURM task. It plans the study again, so changed code never stores outputs under an old key."""

    request: Request
    store_root: Path
    keys: tuple[str, ...]
    threads: int
    ranks: int
    features_only: bool = False

    def __call__(self) -> None:
        os.environ["FSODBENCH_HOME"] = str(self.store_root)
        store = Store()
        try:
            plan = Plan(resolve_study(self.request))
            jobs = {job.key: job for job in plan.list_jobs()}
            if not jobs.keys() >= set(self.keys):
                raise UserError("The study, its data or the code changed while this job waited in the queue.")
            config = WorkerConfig.from_options(
                Runtime.from_options(plan.runtime.device, plan.runtime.precision), 1, self.threads
            )
        except UserError as error:
            record_failure(store, self.keys[0], str(error))
            raise
        with store.lock_shared(), start_workers(config, plan.plugins) as pool:
            if self.features_only:
                get_feature_cache().start_run()
                precompute_job_features(
                    plan, [jobs[key] for key in self.keys], pool, create_progress_display(quiet=False)
                )
                return
            reasons = []
            for job in map(jobs.__getitem__, self.keys):
                if all(map(store.is_done, job.parents)):
                    job = distribute_job(job, self.ranks, self.threads, plan.plugins)
                    reasons.append(run_job(job, store, config.runtimes[0], wait=True)[1])
        if any(reasons):
            # A nonzero exit status makes SLURM cancel the dependent tasks.
            raise UserError(" ".join(filter(None, reasons)))

    def checkpoint(self) -> Any:
        """submitit requeues a task that has this method at its time limit, and when it is preempted."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


@dataclass(eq=False)
class _Bundle:
    """The jobs of one SLURM task, parents first."""

    jobs: list[Job]
    slurm_job_id: str | None = None
    attempts: int = 0


class Submitter:
    def __init__(
        self,
        plan: Plan,
        store: Store,
        output_directory: Path,
        concurrency: int,
        threads: int | None,
        ranks: int,
    ) -> None:
        self._plan = plan
        self._store = store
        self._concurrency = concurrency
        self._ranks = ranks
        assert plan.request.cluster is not None
        self._resources = plan.request.cluster.query_resources(plan.runtime.device)
        self._threads = threads or self._resources.choose_threads(ranks)
        self._log_directory = store.root / "slurm" / make_key(str(output_directory.resolve()))
        self._request = replace(plan.request, device=plan.runtime.device, precision=plan.runtime.precision)

    def execute_jobs(self, jobs: Sequence[Job], tracker: JobTracker) -> None:
        """Submit `jobs` and wait. Tasks that leave the queue unfinished are submitted again.

        If this process is killed, its tasks continue, and the next `run` adopts them.
        """
        bundles = self._create_bundles(jobs)
        arrays = ArraySubmitter(self._log_directory, tracker.print_message)
        feature_tasks: list[_SlurmTask] = []
        feature_job_id = None
        try:
            for poll_index, queued_ids in enumerate(self._poll_queue()):
                self._update_job_states(jobs, tracker)
                if not tracker.pending_keys:
                    return
                if poll_index == 0 and queued_ids.isdisjoint(bundle.slurm_job_id for bundle in bundles):
                    feature_tasks = self._list_feature_tasks(jobs)
                for (feature_job_id,) in arrays.submit_tasks(feature_tasks, self._build_parameters(1, None)):
                    feature_tasks = []
                    queued_ids.add(feature_job_id)
                if not feature_tasks:
                    dependency = f"afterany:{feature_job_id}" if feature_job_id in queued_ids else None
                    self._submit_missing_bundles(arrays, bundles, queued_ids, tracker, dependency)
                tracker.flush_results()
        except (KeyboardInterrupt, UserError):
            adopted_ids = (bundle.slurm_job_id for bundle in bundles if bundle.slurm_job_id)
            if slurm_job_ids := {*arrays.job_ids, *adopted_ids}:
                with suppress(UserError):
                    run_slurm_command("scancel", "--quiet", *sorted(slurm_job_ids & self._query_queue()))
            raise

    def _create_bundles(self, jobs: Sequence[Job]) -> list[_Bundle]:
        """One bundle for each base training, and one for each first stage on shots with its descendants."""
        root_keys: dict[str, str] = {}
        for run_jobs in self._plan.runs.values():
            members = [
                job for job in (*run_jobs.scored, run_jobs.attention, run_jobs.cost) if job.kind != "base"
            ]
            root_keys |= {job.key: members[0].key for job in members}
        groups = defaultdict(list)
        for job in jobs:
            groups[root_keys.get(job.key, job.key)].append(job)
        records = (
            read_record(self._store.get_work_directory(group[-1].key) / _JOB_ID_FILE)
            for group in groups.values()
        )
        return [
            _Bundle(group, (record or {}).get("ticket"))
            for group, record in zip(groups.values(), records, strict=True)
        ]

    def _query_queue(self) -> set[str]:
        """The user's tasks of this study that are waiting, running or ending."""
        filters = ("--user", getpass.getuser(), "--name", self._job_name)
        return set(run_slurm_command("squeue", "--noheader", "--array", "--format=%i", *filters).split())

    @property
    def _job_name(self) -> str:
        return f"fsodbench-{self._log_directory.name[:6]}"

    def _poll_queue(self) -> Iterator[set[str]]:
        """Yield the queued ids at a growing interval. Tolerates a controller that is briefly unresponsive."""
        start_time = time.monotonic()
        failed_poll_count = 0
        yield self._query_queue()
        while True:
            time.sleep(min(max(_MIN_POLL_SECONDS, (time.monotonic() - start_time) / 50), _MAX_POLL_SECONDS))
            try:
                queued_ids = self._query_queue()
                failed_poll_count = 0
            except UserError as error:
                if (failed_poll_count := failed_poll_count + 1) >= _MAX_FAILED_POLLS:
                    raise OSError(
                        f"{error} The submitted jobs continue; repeat the command to monitor them."
                    ) from None
            else:
                yield queued_ids

    def _update_job_states(self, jobs: Sequence[Job], tracker: JobTracker) -> None:
        for job in jobs:
            if job.key not in tracker.pending_keys or not tracker.pending_keys.isdisjoint(job.parents):
                continue
            if self._store.is_done(job.key, verify_checksums=True):
                tracker.mark_ended(job, "done")
            elif self._store.is_running(job.key):
                tracker.mark_started(job)
            elif reason := read_failure(self._store, job.key):
                tracker.mark_ended(job, "failed", reason)

    def _list_feature_tasks(self, jobs: Sequence[Job]) -> list[_SlurmTask]:
        keys = tuple(job.key for job in jobs if self._plan.variants[job.label].trunk and job.inputs_id)
        return [self._create_task(keys, 1, features_only=True)] if keys else []

    def _submit_missing_bundles(
        self,
        arrays: ArraySubmitter,
        bundles: list[_Bundle],
        queued_ids: set[str],
        tracker: JobTracker,
        feature_dependency: str | None,
    ) -> None:
        """Submit the bundles that are neither done nor queued, parents first, up to any submit limit."""
        bundle_by_key = {job.key: bundle for bundle in bundles for job in bundle.jobs}
        groups: dict[tuple[bool, _Bundle | None], list[_Bundle]] = defaultdict(list)
        for bundle in bundles:
            pending_jobs = [job for job in bundle.jobs if job.key in tracker.pending_keys]
            if not pending_jobs or bundle.slurm_job_id in queued_ids:
                continue
            parent = next(
                (bundle_by_key[key] for key in pending_jobs[0].parents if key in tracker.pending_keys), None
            )
            if parent is None and bundle.attempts >= _MAX_ATTEMPTS:
                reason = (
                    f"SLURM ended the job {_MAX_ATTEMPTS} times; it may need more memory (--sbatch mem=64G). "
                    f"See the logs of {bundle.slurm_job_id} in {self._log_directory}."
                )
                record_failure(self._store, pending_jobs[0].key, reason)
                tracker.mark_ended(pending_jobs[0], "failed", reason)
            else:
                groups[pending_jobs[0].kind == "base", parent].append(bundle)

        for (is_base, parent), members in sorted(groups.items(), key=lambda item: not item[0][0]):
            dependency = f"afterok:{parent.slurm_job_id}" if parent else feature_dependency
            ranks = self._ranks if is_base else 1
            keys = (
                tuple(job.key for job in bundle.jobs if job.key in tracker.pending_keys) for bundle in members
            )
            tasks = [self._create_task(task_keys, ranks) for task_keys in keys]
            for job_ids in arrays.submit_tasks(tasks, self._build_parameters(ranks, dependency)):
                id_list = format_truncated_list(job_ids, 2)
                tracker.print_message(
                    f"Submitted {id_list} to SLURM, starting with {members[0].jobs[0].name}"
                )
                for job_id in job_ids:
                    bundle = members.pop(0)
                    bundle.slurm_job_id = job_id
                    # Dependency failures do not increment `attempts`.
                    bundle.attempts += parent is None
                    path = self._store.get_work_directory(bundle.jobs[-1].key) / _JOB_ID_FILE
                    write_file(path, encode_record({"ticket": job_id}))
            if members:
                return

    def _create_task(self, keys: tuple[str, ...], ranks: int, features_only: bool = False) -> _SlurmTask:
        return _SlurmTask(self._request, self._store.root, keys, self._threads, ranks, features_only)

    def _build_parameters(self, ranks: int, dependency: str | None) -> dict[str, Any]:
        parameters = self._resources.build_parameters(self._threads, ranks, self._job_name)
        return parameters | {"array_parallelism": self._concurrency, "dependency": dependency}
