"""A node of a study's job graph, and its execution in any process."""

from __future__ import annotations

import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from filelock import Timeout

from fsodbench.bench.jobs.failures import explain_error, is_fatal_error
from fsodbench.bench.jobs.timings import JobMetadata, Timing, save_timing
from fsodbench.bench.profiling.contention import register_job
from fsodbench.data.files import write_file
from fsodbench.store import Store, encode_record, read_record
from fsodbench.store_files import PARTIAL_PATTERN, list_entries

if TYPE_CHECKING:  # `status` reads this module without torch.
    from fsodbench.bench.engine.inputs.loading import ModelInput
    from fsodbench.bench.engine.runtime import Runtime

CHECKPOINT = "checkpoint.safetensors"
TRACEBACK = "traceback.txt"
_PROGRESS_FILE = "progress.json"
_FAILURE_FILE = "failure.json"
_PROGRESS_INTERVAL_SECONDS = 0.5
# `cached`: another process has finished the job. `busy`: another process holds its lock.
JobOutcome = Literal["done", "cached", "busy", "failed"]


@dataclass(frozen=True)
class JobProgress:
    """The progress of a started job, in units: steps or images. The field names are stored."""

    first: float  # The first unit that this attempt finished: more than 1 if it resumed from a checkpoint.
    done: float
    total: int
    unit_seconds: float


@dataclass
class Context:
    """The directories, runtime and progress callback of a running task."""

    work_directory: Path
    output_directory: Path
    parent_directories: list[Path]  # In the order of `Job.parents`.
    runtime: Runtime
    reports_progress: bool = True
    _first_report: tuple[float, float] | None = field(default=None, init=False)
    _last_report_time: float = field(default=0.0, init=False)

    @property
    def checkpoint_path(self) -> Path:
        return self.work_directory / CHECKPOINT

    def report_progress(self, done: float, total: int) -> None:
        """Write the progress to a file, which any process or machine can read."""
        now = time.monotonic()
        first, first_time = self._first_report = self._first_report or (done, now)
        if self.reports_progress and (
            now - self._last_report_time > _PROGRESS_INTERVAL_SECONDS or done == total
        ):
            self._last_report_time = now
            progress = JobProgress(first, done, total, (now - first_time) / max(1, done - first))
            write_file(self.work_directory / _PROGRESS_FILE, encode_record(vars(progress)))


class Task(ABC):
    """The picklable specification of a job's work."""

    @abstractmethod
    def __call__(self, context: Context) -> None:
        """Write the job's files into `context.output_directory`."""

    def list_inputs(self) -> Iterable[ModelInput]:
        """The images and crops that it will read from the feature cache."""
        return ()

    def limit_units(self, count: int) -> Self:
        """A version with at most `count` steps or images, for timing."""
        return self


@dataclass(frozen=True)
class Job(JobMetadata):
    task: Task
    inputs_id: Hashable = None  # Equal for jobs whose `task.list_inputs()` are equal; None without inputs.
    label: str = ""  # The variant that first needed it.
    runs_alone: bool = False  # It measures latency, or uses every device.
    is_small: bool = False  # Its trunk is frozen, so a GPU has room to run several such jobs at once.


def run_job(job: Job, store: Store, runtime: Runtime, *, wait: bool = False) -> tuple[JobOutcome, str]:
    """Run `job` unless another process has claimed it. Returns the outcome and any failure message."""
    try:
        with store.claim_job(job.key, wait=wait) as work_directory:
            if not work_directory:
                return "cached", ""
            with nullcontext() if job.kind == "cost" else register_job(store):
                return _run_claimed_job(job, store, work_directory, runtime)
    except Timeout:
        return "busy", ""


def _run_claimed_job(
    job: Job, store: Store, work_directory: Path, runtime: Runtime
) -> tuple[JobOutcome, str]:
    clear_failure(store, job.key)
    for path in (work_directory / _PROGRESS_FILE, *list_entries(work_directory, PARTIAL_PATTERN)):
        path.unlink(missing_ok=True)
    start_time = time.monotonic()
    try:
        job.task(
            Context(
                work_directory,
                work_directory / "out",
                [store.get_job_directory(key) for key in job.parents],
                runtime,
            )
        )
    except Exception as error:
        if is_fatal_error(error):
            raise
        (work_directory / TRACEBACK).write_text(traceback.format_exc(), encoding="utf-8")
        reason = (
            explain_error(error)
            or f"{type(error).__name__}: {error} (traceback in {work_directory / TRACEBACK})"
        )
        record_failure(store, job.key, reason)
        return "failed", reason
    seconds = time.monotonic() - start_time
    progress = read_progress(store, job.key) or JobProgress(1, 0, 0, 0.0)
    size_bytes = sum(path.stat().st_size for path in (work_directory / "out").iterdir())
    record = {"kind": job.kind, "name": job.name, "parents": job.parents, "seconds": seconds}
    store.publish_job(job.key, record | {"environment": runtime.describe_environment()})
    fixed_seconds = max(0.0, seconds - (progress.done - progress.first + 1) * progress.unit_seconds)
    save_timing(store, job.timing_key, Timing(fixed_seconds, progress.unit_seconds, job.units, size_bytes))
    return "done", ""


def read_progress(store: Store, key: str) -> JobProgress | None:
    record = read_record(store.get_work_directory(key) / _PROGRESS_FILE)
    return JobProgress(**record) if record else None


def record_failure(store: Store, key: str, reason: str) -> None:
    with suppress(OSError):
        write_file(store.get_work_directory(key) / _FAILURE_FILE, encode_record({"reason": reason}))


def read_failure(store: Store, key: str) -> str | None:
    """The failure message of the job's last attempt, or None if it did not fail."""
    return (read_record(store.get_work_directory(key) / _FAILURE_FILE) or {}).get("reason")


def clear_failure(store: Store, key: str) -> None:
    for name in (_FAILURE_FILE, TRACEBACK):
        (store.get_work_directory(key) / name).unlink(missing_ok=True)
