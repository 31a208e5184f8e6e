"""A study records a latency only if the model was timed alone, always with the same thread count."""

import itertools
import os
import subprocess
import sys
import threading
import time
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from runner_cases import run_study, write_scene_study

from fsodbench.analysis.storage.results import Results
from fsodbench.bench.execution import workers
from fsodbench.bench.planning.plan import plan_study
from fsodbench.bench.profiling import contention, cost
from fsodbench.bench.results import result_writer
from fsodbench.bench.run import run_plan
from fsodbench.store import Store


def test_running_job_invalidates_a_timing_and_timing_blocks_new_jobs():
    with contention.register_job(Store()):
        assert contention.time_alone(lambda: 1) == (1, False)
    started = threading.Event()

    def start_job():
        with contention.register_job(Store()):
            started.set()

    thread = threading.Thread(target=start_job)
    assert contention.time_alone(lambda: thread.start() or started.wait(0.2)) == (False, True)
    thread.join()
    assert started.is_set()


def test_contended_timing_is_retried(monkeypatch):
    monkeypatch.setenv("FSODBENCH_IDLE_SECONDS", "1")
    verdicts = iter([True, False])
    attempts = iter([1, 2, 3])
    monkeypatch.setattr(contention, "is_machine_idle", lambda: True)
    monkeypatch.setattr(contention, "_is_contended", lambda start, end: next(verdicts))
    assert contention.time_alone(lambda: next(attempts)) == (2, True)


def test_limited_waits_only_probe_after_a_timeout_until_the_machine_is_idle(monkeypatch):
    monkeypatch.setenv("FSODBENCH_IDLE_SECONDS", "2.5")
    probes = []

    def probe_machine():
        probes.append(is_idle)
        return is_idle

    monkeypatch.setattr(contention, "is_machine_idle", probe_machine)
    # Each reading of the clock advances it by a second.
    monkeypatch.setattr(contention, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    probe_counts = []
    with contention.limit_idle_waits():
        for is_idle in (False, False, True, False):
            assert contention.wait_for_idle_machine(Store()) == is_idle
            probe_counts.append(len(probes))
    assert probe_counts == [3, 4, 5, 8]


@pytest.mark.parametrize(
    ("process_seconds", "busy_seconds", "queued_seconds", "expected"),
    [
        (1, 1.1, 0.01, False),
        (0, 0, 0, False),
        (1, 2, 0, True),
        (0.5, 1, 0.5, True),
        (1, None, None, False),
        (0.5, None, None, True),
    ],
)
def test_contention_is_foreign_load_or_waiting_for_a_core(
    process_seconds, busy_seconds, queued_seconds, expected, is_contended
):
    assert (
        is_contended(
            contention.Usage(0, 0, 2, 0, 0),
            contention.Usage(1, process_seconds, 2, busy_seconds, queued_seconds),
        )
        == expected
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs sched_setaffinity")
def test_foreign_process_on_the_same_core_is_detected(monkeypatch, is_contended):
    monkeypatch.setattr(contention, "_is_contended", is_contended)
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    process = subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"])

    def busy_wait():
        deadline = time.monotonic() + 0.3
        while time.monotonic() < deadline:
            pass

    try:
        assert contention.time_alone(busy_wait) == (None, False)
    finally:
        process.kill()
        process.wait()
        os.sched_setaffinity(0, cores)


def test_contended_latency_is_omitted_and_measured_by_the_next_run(scene_data, tmp_path, monkeypatch):
    study = write_scene_study(tmp_path, scene_data)
    results = Results(tmp_path / "out")
    monkeypatch.setattr(cost, "measure_detection_cost", measure := Mock(wraps=cost.measure_detection_cost))
    with contention.register_job(Store()):
        run_study(study, profile=True)
    (row,) = results.read_table("cost").to_dict("records")
    assert row["gmacs"] > 0 and not row["timed_alone"]
    assert (
        results.read_table("cost")[["latency_ms", "latency_p95_ms", "fps", "support_ms"]]
        .isna()
        .all(axis=None)
    )

    monkeypatch.setenv("FSODBENCH_IDLE_SECONDS", "1")
    monkeypatch.setattr(contention, "is_machine_idle", lambda: True)
    pools = []
    thread_counts = set()
    submit_call = workers.WorkerPool.submit_call
    write_finished_runs = result_writer.ResultWriter.write_finished_runs
    time_call = cost.time_call

    def record_pool(pool, *arguments):
        pools.append(pool)
        submit_call(pool, *arguments)

    def write_unless_timing(*arguments, **options):
        assert not any(job.kind == "cost" for pool in pools for job in pool.running)
        write_finished_runs(*arguments, **options)

    def record_thread_count(*arguments):
        thread_counts.add(torch.get_num_threads())
        return time_call(*arguments)

    monkeypatch.setattr(workers.WorkerPool, "submit_call", record_pool)
    monkeypatch.setattr(result_writer.ResultWriter, "write_finished_runs", write_unless_timing)
    monkeypatch.setattr(cost, "time_call", record_thread_count)
    plan = plan_study(study, precision="fp32")
    assert run_plan(plan, results.directory, workers=1, threads=2, quiet=True).jobs_run == 1
    (row,) = results.read_table("cost").to_dict("records")
    assert row["timed_alone"] and row["latency_ms"] > 0 and thread_counts == {row["threads"]} == {1}
    contended_repeats, idle_repeats = (call.args[3] for call in measure.call_args_list)
    assert contended_repeats == 1 < idle_repeats
