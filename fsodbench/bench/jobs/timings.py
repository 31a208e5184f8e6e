"""Estimates of a job's duration and output size, from finished jobs with the same `timing_key`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from fsodbench.data.files import write_file
from fsodbench.store import Store, encode_record, read_record


@dataclass(frozen=True)
class JobMetadata:
    """A job without its task. Manifests store the fields in this order."""

    kind: str  # base, finetune, predict, score, attention or cost
    key: str
    name: str
    parents: tuple[str, ...]
    weight: float  # Estimated relative cost, for scheduling and for jobs without a timing.
    units: int  # Steps or images.
    timing_key: str  # Shared by the jobs whose units take equally long.


@dataclass(frozen=True)
class Timing:
    fixed_seconds: float
    unit_seconds: float
    units: int = 0
    size_bytes: int = 0

    def estimate_seconds(self, job: JobMetadata) -> float:
        return self.fixed_seconds + job.units * self.unit_seconds

    def estimate_bytes(self, job: JobMetadata) -> float:
        """Detections scale with the image count, and the results directory holds a second copy."""
        return self.size_bytes * (2 * job.units / max(1, self.units) if job.kind == "predict" else 1)


def save_timing(store: Store, timing_key: str, timing: Timing) -> None:
    write_file(store.root / "timings" / f"{timing_key}.json", encode_record(vars(timing)))


def load_timings(store: Store, jobs: Iterable[JobMetadata]) -> dict[str, Timing]:
    """The stored timings, by timing key."""
    keys = {job.timing_key for job in jobs}
    records = {key: read_record(store.root / "timings" / f"{key}.json") for key in keys}
    return {key: Timing(**record) for key, record in records.items() if record}


def estimate_job_seconds(
    jobs: Sequence[JobMetadata], timings: Mapping[str, Timing]
) -> dict[str, float] | None:
    """Each job's duration by key, from its `weight` if it has no timing. None if no job has a timing."""
    timed_seconds = {
        job.key: timings[job.timing_key].estimate_seconds(job) for job in jobs if job.timing_key in timings
    }
    if not timed_seconds:
        return None
    seconds_per_weight = sum(timed_seconds.values()) / sum(
        job.weight for job in jobs if job.key in timed_seconds
    )
    return {job.key: timed_seconds.get(job.key, seconds_per_weight * job.weight) for job in jobs}


def estimate_wall_seconds(jobs: Sequence[JobMetadata], seconds: Mapping[str, float], workers: int) -> float:
    """The total duration divided by `workers`, or the critical path's duration if that is longer."""
    end_seconds: dict[str, float] = {}
    for job in jobs:
        end_seconds[job.key] = seconds[job.key] + max(
            (end_seconds.get(key, 0.0) for key in job.parents), default=0.0
        )
    return max([sum(seconds[job.key] for job in jobs) / workers, *end_seconds.values()])
