"""A study's status, read from the store only: without torch, data or the process that runs it."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from fsodbench.bench.jobs.job import read_failure, read_progress
from fsodbench.bench.jobs.timings import (
    JobMetadata,
    Timing,
    estimate_job_seconds,
    estimate_wall_seconds,
    load_timings,
)
from fsodbench.data.files import write_file
from fsodbench.errors import UserError, format_unknown_name
from fsodbench.store import Store, encode_record, make_key, read_record
from fsodbench.store_files import KEY_PATTERN, list_entries

STATES = ("done", "running", "failed", "blocked", "waiting")


@dataclass(frozen=True)
class Manifest:
    """The jobs of the latest `run` into one results directory."""

    name: str
    output_directory: str
    data_directory: str
    workers: int
    jobs: Sequence[JobMetadata]

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "folder": self.output_directory,
            "data": self.data_directory,
            "workers": self.workers,
            "jobs": [[getattr(job, field.name) for field in fields(JobMetadata)] for job in self.jobs],
        }

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        jobs = [JobMetadata(*row) for row in record["jobs"]]
        return cls(record["name"], record["folder"], record["data"], record["workers"], jobs)


def write_manifest(store: Store, manifest: Manifest) -> None:
    path = store.root / "studies" / f"{make_key(manifest.output_directory)}.json"
    write_file(path, encode_record(manifest.to_json()))


def read_manifests(store: Store) -> dict[Path, Manifest]:
    """Every study that has run in the store, by its manifest's file."""
    manifests = {}
    for path in list_entries(store.root / "studies", rf"{KEY_PATTERN}\.json"):
        if record := read_record(path):
            manifests[path] = Manifest.from_json(record)
    return manifests


@dataclass(frozen=True)
class Status:
    """The field names are the keys of `status --json`."""

    study: str
    folder: str
    jobs: dict[str, dict[str, int]]  # Counts by kind, then by state.
    running: list[dict[str, Any]]  # Each has `job` and `share_done`.
    failed: list[dict[str, str]]  # Each has `job`, `reason` and the `folder` that holds its traceback.
    seconds_left: float | None  # None until something has been timed.


def study_status(study: str | Path | None = None) -> list[Status]:
    """The status of a study, by name, file or results directory; by default, of every study in the store."""
    store = Store()
    manifests = [
        manifest for manifest in read_manifests(store).values() if Path(manifest.output_directory).exists()
    ]
    if study is not None:
        name = Path(study).stem if Path(study).suffix.lower() == ".toml" else str(study)
        matches = [
            manifest
            for manifest in manifests
            if name in (manifest.name, manifest.name.partition("/")[0])  # The latter is a suite's name.
            or Path(manifest.output_directory) == Path(study).resolve()
        ]
        if not matches:
            hint = (
                f" {format_unknown_name('study', name, {manifest.name for manifest in manifests})}"
                if manifests
                else ""
            )
            raise UserError(
                f"{study} has not been run in {store.root}; `fsodbench plan` counts its jobs.{hint}"
            )
        manifests = matches
    return [_compute_status(manifest, store) for manifest in manifests]


def _compute_status(manifest: Manifest, store: Store) -> Status:
    states: dict[str, str] = {}
    running = []
    failed = []
    for job in manifest.jobs:
        if store.is_done(job.key):
            states[job.key] = "done"
        elif store.is_running(job.key):
            states[job.key] = "running"
            progress = read_progress(store, job.key)
            running.append(
                {"job": job.name, "share_done": progress.done / progress.total if progress else 0.0}
            )
        elif reason := read_failure(store, job.key):
            states[job.key] = "failed"
            failed.append(
                {"job": job.name, "reason": reason, "folder": str(store.get_work_directory(job.key))}
            )
        else:
            is_blocked = any(states.get(key) in ("failed", "blocked") for key in job.parents)
            states[job.key] = "blocked" if is_blocked else "waiting"
    counts = Counter((job.kind, states[job.key]) for job in manifest.jobs)
    table = {kind: {state: counts[kind, state] for state in STATES} for kind, _ in counts}
    pending_keys = {key for key, state in states.items() if state in ("running", "waiting")}
    seconds = estimate_remaining_seconds(manifest.jobs, pending_keys, store, manifest.workers)
    return Status(manifest.name, manifest.output_directory, table, running, failed, seconds)


def estimate_remaining_seconds(
    jobs: Sequence[JobMetadata], pending_keys: Collection[str], store: Store, workers: int
) -> float | None:
    """The remaining duration of the `pending_keys` jobs, from stored timings and running jobs' progress."""
    if not pending_keys:
        return 0.0
    timings = load_timings(store, jobs)
    pending_jobs = [job for job in jobs if job.key in pending_keys]
    started_keys = {path.name for path in store.root.glob("work/*")}
    job_progress = [
        (job, progress)
        for job in pending_jobs
        if job.key in started_keys and (progress := read_progress(store, job.key))
    ]
    for job, progress in job_progress:
        if progress.unit_seconds:
            timings.setdefault(job.timing_key, Timing(0.0, progress.unit_seconds))
    if (seconds := estimate_job_seconds(jobs, timings)) is None:
        return None
    for job, progress in job_progress:
        seconds[job.key] *= 1 - progress.done / progress.total
    return estimate_wall_seconds(pending_jobs, seconds, workers)
