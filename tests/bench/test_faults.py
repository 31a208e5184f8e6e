"""Kills, interrupts, full disks and concurrent runs lose no finished job and change no score."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from runner_cases import (
    COMMAND,
    count_jobs,
    count_jobs_on_shots,
    interrupt_at_call,
    kill_process,
    read_job_records,
    read_outputs,
    run_study,
    start_study_process,
    wait_until,
    write_scene_study,
)

from fsodbench.bench.engine.runtime import Runtime
from fsodbench.bench.execution import feature_jobs, workers
from fsodbench.bench.execution.scheduler import execute_jobs
from fsodbench.bench.jobs.failures import KILLED_MESSAGE
from fsodbench.bench.jobs.job import CHECKPOINT, Job, read_failure
from fsodbench.bench.monitoring.progress import JobTracker, create_progress_display
from fsodbench.bench.monitoring.status import study_status
from fsodbench.bench.planning.plan import plan_study
from fsodbench.methods.plugins.loader import PluginSnapshot
from fsodbench.methods.rcnn.detector import RCNN
from fsodbench.store import Store

STUDY = {"methods": ["ffa", "xqsa"], "seeds": [0, 1], "steps": (6, 6)}
OPTIONS = ["--threads", "1", "--precision", "fp32"]


@pytest.fixture(scope="module")
def expected_outputs(scene_data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("undisturbed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FSODBENCH_HOME", str(directory / "home"))
        return read_outputs(run_study(write_scene_study(directory, scene_data, **STUDY))[1].folder)


@pytest.fixture
def study(scene_data, tmp_path, monkeypatch):
    monkeypatch.setenv("FSODBENCH_CHECKPOINT_SECONDS", "0")
    return write_scene_study(tmp_path, scene_data, **STUDY)


def test_sigkill_preserves_finished_jobs_and_scores(study, expected_outputs, tmp_path, home):
    rng = random.Random(0)
    finished = {}
    job_count = count_jobs(study)
    for _ in range(4):
        process = start_study_process(study)
        target_count = len(finished) + rng.randint(1, 2)
        wait_until(
            lambda target_count=target_count: len(list(home.glob("jobs/*/*"))) >= min(target_count, job_count)
        )
        time.sleep(rng.uniform(0, 0.2))
        process.kill()
        process.join()
        assert read_job_records(home).items() >= finished.items()
        finished = read_job_records(home)
    assert run_study(study)[1].jobs_run == job_count - len(finished)
    assert read_outputs(tmp_path / "out") == expected_outputs


@pytest.mark.slow
def test_twenty_sigkills_of_the_command_preserve_scores(study, expected_outputs, tmp_path, home):
    """SIGKILL goes to the command or its process group, a seeded delay after a seeded progress line."""
    command = [*COMMAND, "run", study, "--out", tmp_path / "out", "--workers", "2", *OPTIONS]
    rng = random.Random(1)
    kill_count = 0
    finished = {}
    while True:
        with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as process:
            if kill_count < 20:
                for _ in range(rng.randint(1, 3)):
                    process.stderr.readline()
                time.sleep(rng.uniform(0, 1) ** 2)
                with suppress(ProcessLookupError):
                    rng.choice([os.kill, os.killpg])(process.pid, signal.SIGKILL)
            error = process.stderr.read()  # Returns when the last worker has exited.
        assert process.returncode in (0, -signal.SIGKILL) and b"Traceback" not in error, error
        assert read_job_records(home).items() >= finished.items()
        finished = read_job_records(home)
        kill_count += process.returncode != 0
        if process.returncode == 0:
            assert read_outputs(tmp_path / "out") == expected_outputs
            if kill_count >= 20:
                break
            for directory in (home, tmp_path / "out"):
                shutil.rmtree(directory)
            finished = {}


def test_sigint_prints_one_message_and_exits_with_130(study, expected_outputs, tmp_path, home):
    command = [*COMMAND, "run", study, "--out", tmp_path / "out", "--workers", "2", *OPTIONS]
    restore_sigint = partial(
        signal.signal, signal.SIGINT, signal.SIG_DFL
    )  # pytest may have inherited SIG_IGN.
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, start_new_session=True, preexec_fn=restore_sigint
    ) as process:
        wait_until(lambda: len(list(home.glob("jobs/*/*"))) >= 2)
        os.killpg(process.pid, signal.SIGINT)
        lines = process.stderr.read().splitlines()
    assert process.returncode == 130
    (message,) = [line for line in lines[1:] if not line.startswith("[")]
    assert message.startswith("Interrupted. Finished jobs are kept")
    # The command also runs cost and attention jobs, which `run_study` omits.
    finished_count = sum(row["kind"] not in ("cost", "attention") for row in read_job_records(home).values())
    outcome = run_study(study)[1]
    assert outcome.jobs_run == count_jobs(study) - finished_count and not outcome.failures
    assert read_outputs(tmp_path / "out") == expected_outputs


@pytest.mark.parametrize(
    ("optimiser", "call_number", "corrupt", "steps"),
    [
        ("sgd", 4, None, 9),
        ("adamw", 10, None, 3),  # In fine-tuning, after FFA has transferred queries to the novel classes.
        ("adamw", 10, lambda content: content[:-100], 6),
        ("adamw", 10, lambda content: content[:-4] + b"\1\2\3\4", 6),
    ],
    ids=["base", "finetune", "truncated", "altered"],
)
def test_training_resumes_from_checkpoint(
    scene_data, tmp_path, home, monkeypatch, caplog, optimiser, call_number, corrupt, steps
):
    stage = {"steps": 6, "optimiser": optimiser, "warmup_steps": 2, "cosine": True}
    settings = {"tiny": {"base": stage, "finetune": stage}}
    study = write_scene_study(tmp_path, scene_data, methods=["ffa"], settings=settings)
    monkeypatch.setenv("FSODBENCH_CHECKPOINT_SECONDS", "0")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at_call(patch, call_number)
        run_study(study)
    (checkpoint,) = home.glob(f"work/*/{CHECKPOINT}")
    if corrupt:
        checkpoint.write_bytes(corrupt(checkpoint.read_bytes()))

    loss_calls = []
    loss = RCNN.loss
    monkeypatch.setattr(RCNN, "loss", lambda *arguments: loss_calls.append(1) or loss(*arguments))
    run_study(study)
    assert len(loss_calls) == steps
    assert caplog.messages == [
        f"The checkpoint {checkpoint} is corrupt, so its training starts again."
    ] * bool(corrupt)
    monkeypatch.setenv("FSODBENCH_HOME", str(tmp_path / "other"))
    run_study(study, tmp_path / "uninterrupted")
    assert read_outputs(tmp_path / "out") == read_outputs(tmp_path / "uninterrupted")


@pytest.mark.parametrize(
    ("error_number", "message"), [(errno.ENOSPC, "disk is full"), (errno.EROFS, "is read-only")]
)
def test_disk_error_stops_the_run_with_one_message(
    study, expected_outputs, tmp_path, home, run_cli, skip_profiling, monkeypatch, error_number, message
):
    write_bytes = Path.write_bytes

    def write_or_fail(path, content):
        if len(list(home.glob("jobs/*/*"))) >= 5:
            write_bytes(path, content[:10])
            raise OSError(error_number, os.strerror(error_number), str(path))
        return write_bytes(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_or_fail)
        status, _, error = run_cli("run", study, "--out", tmp_path / "out", "--workers", 1, *OPTIONS)
    assert status == 2
    assert error.count("Error") == error.count(message) == 1
    assert run_study(study)[1].jobs_run == count_jobs(study) - 5
    assert read_outputs(tmp_path / "out") == expected_outputs


@pytest.mark.slow
def test_run_recovers_from_full_and_read_only_tmpfs(study, expected_outputs, tmp_path, monkeypatch):
    monkeypatch.delenv("FSODBENCH_CHECKPOINT_SECONDS")  # Finished jobs, not checkpoints, must fill the disk.
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs permission to mount")
    script = """
        mount -t tmpfs -o size=600k tmpfs disk
        for state in size=600k ro,size=99m rw; do
            mount -o remount,$state disk
            FSODBENCH_HOME=disk "$@" 2>>errors >>printed; echo $? $(ls -d disk/jobs/*/* | wc -l)
        done
    """
    (tmp_path / "disk").mkdir()
    command = [*COMMAND, "run", study, "--out", "out", "--workers", "2", *OPTIONS]
    process = subprocess.run(
        ["unshare", "--mount", "sh", "-c", script, "sh", *command],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    (full, job_count_when_full), (read_only, job_count_when_read_only), (recovered, _) = map(
        str.split, process.stdout.splitlines()
    )
    errors = (tmp_path / "errors").read_text()
    assert (full, read_only, recovered) == ("2", "2", "0"), errors
    assert job_count_when_full == job_count_when_read_only != "0"
    assert errors.count("Error") == 2 and "disk is full" in errors and "is read-only" in errors
    assert "Traceback" not in errors
    assert read_outputs(tmp_path / "out") == expected_outputs


def test_worker_resumes_checkpoint_of_inline_run(study, expected_outputs, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at_call(patch, 4)
        run_study(study)
    assert not run_study(study, workers=2)[1].failures
    assert read_outputs(tmp_path / "out") == expected_outputs


def test_out_of_memory_prints_one_message(study, run_cli, skip_profiling, monkeypatch):
    monkeypatch.setattr(RCNN, "detect", lambda *arguments: torch.empty(2**58))
    status, out, error = run_cli("run", study, "--workers", 1, "--methods", "ffa", "--json", *OPTIONS)
    assert status == 1
    assert error.count("The job ran out of memory. Use fewer --workers") == 1 and "Traceback" not in error
    assert len(json.loads(out)["failures"]) == 2
    assert study_status("small")[0].jobs["finetune"]["done"] == 2


def test_killed_worker_fails_one_job_and_is_replaced():
    def create_job(key, task, *parents):
        return Job("base", key, key, parents, 1.0, 0, "any", task)

    jobs = [
        create_job("killed", kill_process),
        create_job("child", repr, "killed"),
        create_job("other", repr),
        create_job("last", repr, "other"),
    ]
    store = Store()
    with workers.start_workers(
        workers.WorkerConfig((Runtime("cpu", "fp32"),), 1, is_inline=False), PluginSnapshot()
    ) as pool:
        tracker = JobTracker(
            jobs, store, 1, create_progress_display(quiet=True), lambda unfinished_keys: None, None
        )
        execute_jobs(jobs, pool, store, tracker)
    assert tracker.failures == {"killed": KILLED_MESSAGE} and read_failure(store, "killed") == KILLED_MESSAGE
    assert [job.key for job in jobs if store.is_done(job.key)] == ["other", "last"]


def test_concurrent_runs_execute_each_job_once(study, expected_outputs, tmp_path):
    processes = [start_study_process(study) for _ in range(2)]
    running = wait_until(lambda: [job for status in study_status() for job in status.running])
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0]
    assert sum(process.jobs_run.value for process in processes) == count_jobs(study)
    assert read_outputs(tmp_path / "out") == expected_outputs
    assert 0 <= running[0]["share_done"] <= 1


def test_run_reports_that_it_waits_for_the_features_of_another(study, monkeypatch):
    plan = plan_study(study, scores_only=True)
    monkeypatch.setattr(feature_jobs, "make_key", lambda *parts: "features")
    monkeypatch.setattr(feature_jobs, "list_missing_inputs", lambda *arguments: [])
    progress = Mock()
    with ThreadPoolExecutor(1) as pool:
        with Store().get_lock("features"):
            future = pool.submit(feature_jobs.precompute_job_features, plan, plan.list_jobs(), None, progress)
            (message,) = wait_until(lambda: progress.console.print.call_args, timeout_seconds=60).args
            assert "Waiting for another run" in message and not future.done()
        future.result()


@pytest.mark.parametrize("name", ["model.safetensors", "detections.parquet", "groups.parquet", "job.json"])
def test_corrupt_job_output_is_recomputed(scene_data, tmp_path, home, name):
    study = write_scene_study(tmp_path, scene_data)
    run_study(study)
    before = read_outputs(tmp_path / "out")
    corrupt_paths = list(home.glob(f"jobs/*/*/{name}"))
    for path in corrupt_paths:
        path.write_bytes(path.read_bytes()[:-2] + b"??")
    assert run_study(study)[1].jobs_run == len(corrupt_paths) > 0
    assert read_outputs(tmp_path / "out") == before


def test_checksum_detects_corruption_with_unchanged_mtime(scene_data, tmp_path):
    study = write_scene_study(tmp_path, scene_data)
    (run_jobs,) = run_study(study)[0].runs.values()
    path = Store().get_job_directory(run_jobs.trainings[0].key) / "model.safetensors"
    content = path.read_bytes()
    status = path.stat()
    path.write_bytes(content[:-2] + b"??")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert run_study(study, seeds=[1])[1].jobs_run == 1 + count_jobs_on_shots(run_jobs)
    assert path.read_bytes() == content
