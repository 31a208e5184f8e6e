"""How the runner scales. Both measurements use temporary stores, and need an idle machine.

python benchmarks/runner.py workers [STUDY]   one single-thread worker against two, from an empty store
python benchmarks/runner.py jobs              `plan`, `status` and `report` on a store of 10,000 jobs
"""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fsodbench.bench.engine.runtime import Runtime
from fsodbench.bench.jobs.job import run_job
from fsodbench.bench.planning.plan import plan_study
from fsodbench.bench.run import run_plan
from fsodbench.store import Store

# Five methods, five shot counts and 134 seeds are 3,350 runs of three jobs each.
LARGE_STUDY = f"""
recipe = "tiny"
methods = ["meta_rcnn", "drd", "ffa", "xqsa", "tfa"]
shots = [1, 2, 3, 5, 10]
seeds = {list(range(134))}
dataset = {{ name = "scenes", scenes = {{ train_images = 100, test_images = 4 }} }}
"""


def time_command(*arguments: object) -> float:
    """Run a command, print its times, and return its wall seconds."""
    start_time = time.perf_counter()
    initial_usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "fsodbench", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    seconds = time.perf_counter() - start_time
    final_usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_seconds = (
        final_usage.ru_utime + final_usage.ru_stime - initial_usage.ru_utime - initial_usage.ru_stime
    )
    print(
        f"{arguments[0]}: {seconds:.1f} s, with {cpu_seconds:.1f} CPU seconds in the main process",
        flush=True,
    )
    return seconds


def measure_workers(directory: Path, study: str = "demo") -> None:
    seconds = []
    for worker_count in (1, 2):
        os.environ["FSODBENCH_HOME"] = str(directory / f"home{worker_count}")
        seconds.append(
            time_command(
                "run",
                study,
                "--out",
                directory / f"out{worker_count}",
                "--workers",
                worker_count,
                "--threads",
                1,
            )
        )
    has_equal_scores = (
        len({(directory / f"out{worker_count}" / "scores.csv").read_bytes() for worker_count in (1, 2)}) == 1
    )
    print(f"Two workers are {seconds[0] / seconds[1]:.2f}x as fast as one. Equal scores: {has_equal_scores}")


def measure_large_store(directory: Path) -> None:
    """One run is trained, and the other jobs are copies of its files under other keys."""
    os.environ["FSODBENCH_HOME"] = str(directory / "home")
    (study := directory / "large.toml").write_text(LARGE_STUDY)
    plan = plan_study(study)
    store = Store()
    source_keys = {}
    for job in plan.list_jobs():
        if job.kind not in source_keys:
            run_job(job, store, plan.runtime)
            source_keys[job.kind] = job.key
            continue
        with store.claim_job(job.key) as work_directory:
            record = store.read_job_record(source_keys[job.kind])
            assert work_directory and record
            for name in record["files"]:
                shutil.copyfile(
                    store.get_job_directory(source_keys[job.kind]) / name, work_directory / "out" / name
                )
            store.publish_job(job.key, record | {"name": job.name, "parents": job.parents})
    print(f"{len(plan.list_jobs()):,} jobs", flush=True)
    run_plan(plan, directory / "out", workers=1)
    time_command("plan", study, "--out", directory / "out")
    time_command("status", directory / "out")
    time_command("report", directory / "out")


if __name__ == "__main__":
    if sys.argv[1:2] not in (["workers"], ["jobs"]):
        sys.exit(__doc__)
    print(Runtime.from_options().describe_hardware(), flush=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        {"workers": measure_workers, "jobs": measure_large_store}[sys.argv[1]](
            Path(temporary_directory), *sys.argv[2:]
        )
