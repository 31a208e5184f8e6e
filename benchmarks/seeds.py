"""One more seed of a finished study, with the caches and without: `python benchmarks/seeds.py`.

Times are wall-clock, on all cores, at the default precision. Each study's first seed is run first, unless
the store already has it. The VOC images are found through FSODBENCH_SHARED.
"""

import argparse
import os
import secrets
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

from common import SHARED, run_jobs

from fsodbench.bench.engine.runtime import keep_freed_memory
from fsodbench.bench.jobs import tasks
from fsodbench.bench.jobs.job import Context, Job
from fsodbench.bench.planning.plan import Plan, plan_study
from fsodbench.cli.output import print_table
from fsodbench.store import Store

# The full model and image size, but untrained: a CPU cannot train it. The RPN is frozen as in MMFewShot.
PAPER_STUDY = """
recipe = "paper"
shots = [1]
seeds = [0]
methods = ["meta_rcnn"]
dataset = { name = "voc", splits = ["1"] }

[settings.paper.detectors.rcnn]
backbone.weights = "random"
base.steps = 0
finetune = { steps = 0, frozen = ["backbone", "rpn", "regions"] }
"""


def time_jobs(plan: Plan, jobs: Sequence[Job]) -> tuple[float, bytes]:
    """Run a chain of jobs outside the store. Returns the seconds elapsed and the detections file."""
    with tempfile.TemporaryDirectory() as directory:
        parent_directory = Store().get_job_directory(jobs[0].parents[0])
        start = time.perf_counter()
        for job in jobs:
            output_directory = Path(directory, job.kind)
            output_directory.mkdir()
            job.task(Context(output_directory, output_directory, [parent_directory], plan.runtime))
            parent_directory = output_directory
        return time.perf_counter() - start, Path(directory, "predict", tasks.DETECTIONS).read_bytes()


def measure_row(case: str, target_ratio: int, plan: Plan, untimed_count: int) -> list[object]:
    """Time the jobs of the second of the plan's two seeds, except for the first `untimed_count`."""
    first_jobs, second_jobs = (jobs.scored for jobs in plan.runs.values())
    run_jobs([*first_jobs, *second_jobs[:untimed_count]], plan.runtime)
    cached_seconds, cached_detections = time_jobs(plan, second_jobs[untimed_count:])
    with patch.dict(os.environ, FSODBENCH_CACHE_GB="0"):
        uncached_seconds, uncached_detections = time_jobs(plan, second_jobs[untimed_count:])
    timings = [
        f"{value:.1f}" for value in (uncached_seconds, cached_seconds, uncached_seconds / cached_seconds)
    ]
    return [
        case,
        len(plan.data.test.images),
        *timings,
        target_ratio,
        cached_detections == uncached_detections,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["laptop", "paper"])
    parser.add_argument("--data", type=Path, default=SHARED / "data" / "voc2007_subset")
    arguments = parser.parse_args()
    rows = []
    seeds = [0, 1000 + secrets.randbelow(10**6)]  # A new seed each time, so that its shots are not cached.
    keep_freed_memory()
    if arguments.only != "paper":
        plan = plan_study("voc-laptop", arguments.data, methods=["ffa"], shots=[10], seeds=seeds)
        rows.append(measure_row("ffa, laptop: fine-tune, predict and score", 3, plan, untimed_count=1))
    if arguments.only != "laptop":
        with tempfile.TemporaryDirectory() as directory:
            (study := Path(directory, "paper.toml")).write_text(PAPER_STUDY)
            plan = plan_study(study, arguments.data, seeds=seeds, dev=True)  # Fewer images than the test set.
        rows.append(measure_row("meta_rcnn, paper: predict and score", 20, plan, untimed_count=2))
    print_table(["Case", "Images", "Caches off (s)", "On (s)", "Ratio", "Target", "Same detections"], rows)
    print(plan.runtime.describe_environment())


if __name__ == "__main__":
    main()
