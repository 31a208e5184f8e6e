"""Helpers for the benchmarks on real images."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from fsodbench.bench.engine.runtime import Runtime
from fsodbench.bench.jobs.job import Job, run_job
from fsodbench.store import Store

SHARED = Path(os.environ.get("FSODBENCH_SHARED", Path(__file__).resolve().parents[2] / "shared"))


def run_jobs(jobs: Iterable[Job], runtime: Runtime) -> None:
    """Run the jobs that the store lacks, and exit with the message of the first failure."""
    for job in jobs:
        if failure := run_job(job, Store(), runtime, wait=True)[1]:
            sys.exit(f"{job.name}: {failure}")
