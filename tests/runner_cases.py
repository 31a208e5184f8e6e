"""Helpers for the runner's tests: small studies, and runs in this process or in a child process."""

import json
import os
import signal
import sys
import time
from pathlib import Path

from tiny import write_study

from fsodbench.bench.engine.forkserver import get_worker_context
from fsodbench.bench.jobs.job import Context
from fsodbench.bench.planning.plan import plan_study
from fsodbench.bench.run import run_plan
from fsodbench.data import scenes

NOVEL = list(scenes.NOVEL)
COMMAND = [sys.executable, "-m", "fsodbench"]


def write_scene_study(directory, data, name="small", *, dataset=None, steps=None, **keys):
    """A tiny study of the scenes in `data`. `steps` are those of base training and fine-tuning."""
    if steps:
        keys["settings"] = {"tiny": {"base": {"steps": steps[0]}, "finetune": {"steps": steps[1]}}}
    dataset = {"name": "scenes", "path": str(data), "novel": NOVEL} | (dataset or {})
    return write_study(Path(directory) / f"{name}.toml", dataset=dataset, **keys)


def run_study(study, out=None, *, profile=False, workers=1, ranks=1, tensorboard=False, **options):
    """Run into `out`, by default beside the study. `profile` adds the slow cost and attention jobs."""
    plan = plan_study(study, **{"precision": "fp32", "scores_only": not profile} | options)
    run_options = {"workers": workers, "threads": 1, "ranks": ranks, "tensorboard": tensorboard}
    return plan, run_plan(plan, out or Path(study).parent / "out", quiet=True, **run_options)


def count_jobs(study, **options):
    """The number of jobs that `run_study` runs for `study` with an empty store."""
    return len(plan_study(study, scores_only=True, **options).list_jobs())


def count_jobs_on_shots(run_jobs):
    """The number of jobs that one more seed adds: those after base training."""
    return sum(job.kind != "base" for job in run_jobs.scored)


def start_study_process(study, out=None, **options):
    """Start `run_study` in a process of the fork server. Its `jobs_run.value` is set when it ends."""
    context = get_worker_context()
    count = context.Value("i", -1, lock=False)
    process = context.Process(target=_run_in_child, args=(dict(os.environ), count, study, out, options))
    process.start()
    process.jobs_run = count
    return process


def _run_in_child(environment, count, study, out, options):
    os.environ.update(environment)
    count.value = run_study(study, out, **options)[1].jobs_run


def wait_until(condition, timeout_seconds=300):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {timeout_seconds} s"
        time.sleep(0.02)
    return result


def read_job_records(home):
    """The finished jobs of a store, by key."""
    return {path.parent.name: json.loads(path.read_bytes()) for path in Path(home).glob("jobs/*/*/job.json")}


def read_files(directory):
    """The content of every visible file under `directory`."""
    paths = (path for path in Path(directory).rglob("[!.]*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def read_outputs(directory):
    """The scores, and the detections, which show a change that leaves a tiny model's AP at zero."""
    result = {
        name: content
        for name, content in read_files(directory).items()
        if name.startswith(("scores.", "detections/"))
    }
    assert len(result) > 1
    return result


def edit_labels(data, subset, edit):
    """Call `edit` on the annotations of `train` or `test`, and save them."""
    path = Path(data) / "annotations" / f"instances_{subset}.json"
    document = json.loads(path.read_bytes())
    edit(document["annotations"])
    path.write_text(json.dumps(document))


def interrupt_at_call(monkeypatch, call_number):
    """Raise KeyboardInterrupt in progress report `call_number`, which precedes that step's checkpoint."""
    call_numbers = iter(range(1, 10**6))

    def report_progress(context, done, total):
        if next(call_numbers) == call_number:
            raise KeyboardInterrupt

    monkeypatch.setattr(Context, "report_progress", report_progress)


def kill_process(context):
    """A task that receives SIGKILL, as from the kernel's out-of-memory killer."""
    os.kill(os.getpid(), signal.SIGKILL)
