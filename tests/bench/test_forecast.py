"""`plan` and `status` before, during and after a run."""

import json
import subprocess
import sys

import pytest
from runner_cases import read_job_records, run_study, write_scene_study

from fsodbench.bench.forecast import forecast
from fsodbench.bench.jobs.job import Context
from fsodbench.bench.jobs.timings import JobMetadata, Timing, save_timing
from fsodbench.bench.monitoring.status import Manifest, study_status, write_manifest
from fsodbench.store import Store


def get_pending_counts(estimate):
    return {kind: counts["to_do"] for kind, counts in estimate.jobs.items()}


def test_planning_without_data_counts_the_same_jobs(scene_data, tmp_path, run_cli):
    methods = [
        "xqsa",
        {"name": "ffa", "grid": {"finetune.lr": [0.1, 0.2]}},
        "tfa",
        {"name": "tfa", "label": "twin"},
    ]
    keys = {"methods": methods, "shots": [1, 2], "seeds": [0, 1, 2], "base_seeds": [0, 1]}
    study = write_scene_study(tmp_path, scene_data, dataset={"path": ""}, **keys)
    without_data = forecast(study)
    with_data = forecast(study, scene_data)
    assert (without_data.data_checked, with_data.data_checked) == (False, True)
    assert get_pending_counts(without_data) == get_pending_counts(with_data)
    assert get_pending_counts(with_data) == {
        "base": 6,
        "finetune": 24,
        "predict": 24,
        "score": 24,
        "attention": 4,
        "cost": 4,
    }
    status, out, _ = run_cli("plan", study)
    assert status == 0 and "The data was not checked" in out
    assert run_cli("run", study, "--workers", 1)[0] == 2


@pytest.mark.parametrize(
    ("entry", "dataset"),
    [
        ({"grid": {"detector.nms_iou": [0.3, 0.6]}}, {}),
        ({"grid": {"aggregator.transfer": [True, False]}}, {}),
        ({"grid": {"finetune.mining.steps": [1, 2]}}, {}),
        ({"grid": {"finetune.shot_side_px": [[0, 500], [21, 500]]}}, {}),
        ({"grid": {"base.lr": [0.1, 0.2]}, "reseed": 1}, {"base": []}),
    ],
    ids=["inference", "transfer", "mining", "shot_size", "no_base_classes"],
)
def test_shared_jobs_are_counted_equally_with_and_without_data(scene_data, tmp_path, entry, dataset):
    keys = {"methods": [{"name": "ffa"} | entry], "shots": [1], "seeds": [0, 1]}
    study = write_scene_study(tmp_path, scene_data, dataset={"path": ""} | dataset, **keys)
    assert forecast(study).jobs == forecast(study, scene_data).jobs


def test_timed_steps_estimate_hours_and_disk(scene_data, tmp_path, home, monkeypatch):
    monkeypatch.chdir(tmp_path)
    study = write_scene_study(tmp_path, scene_data, steps=(10, 10))
    options = {"workers": 1, "precision": "fp32", "scores_only": True}
    assert forecast(study, **options).hours is None
    timed = forecast(study, timed=True, **options)
    assert timed.features_counted and not read_job_records(home)
    longer = forecast(write_scene_study(tmp_path, scene_data, "longer", steps=(10**6, 10)), **options)
    assert longer.hours > 100 * timed.hours > 0

    initial_bytes = sum(path.stat().st_size for path in home.glob("features/*/*"))
    remaining = forecast(study, timed=True, **options)
    run_study(study, "runs/small")
    added_bytes = (
        sum(path.stat().st_size for pattern in ("features/*/*", "jobs/*/*/*") for path in home.glob(pattern))
        - initial_bytes
    )
    assert remaining.disk_gb * 1e9 == pytest.approx(added_bytes, rel=0.3)
    finished = forecast(study, **options)
    assert (finished.hours, set(get_pending_counts(finished).values())) == (0, {0})


def test_remaining_time_depends_on_timings_progress_and_workers(tmp_path):
    def create_job(kind, key, units, *parents):
        return JobMetadata(kind, key, key, parents, units, units, kind)

    store = Store()
    jobs = [create_job("base", "b", 100), *(create_job("finetune", f"f{i}", 50, "b") for i in range(8))]
    write_manifest(store, Manifest("study", str(tmp_path), "data", 1, jobs))
    assert study_status("study")[0].seconds_left is None
    save_timing(store, "base", Timing(fixed_seconds=0, unit_seconds=2))
    assert study_status("study")[0].seconds_left == 200 + 8 * 100  # Jobs without a timing use `weight`.
    save_timing(store, "finetune", Timing(fixed_seconds=10, unit_seconds=1))
    with store.claim_job("b") as directory:
        Context(directory, directory / "out", [], None).report_progress(75, 100)
        (status,) = study_status(tmp_path)
    assert status.running == [{"job": "b", "share_done": 0.75}]
    assert status.seconds_left == 50 + 8 * 60
    write_manifest(store, Manifest("study", str(tmp_path), "data", 64, jobs))
    (status,) = study_status()
    assert (status.running, status.seconds_left) == ([], 50 + 60)  # The critical path.


def test_status_needs_no_torch_and_names_an_unknown_study(tmp_path, run_cli):
    write_manifest(Store(), Manifest("study", str(tmp_path), "data", 1, []))
    code = "import sys, fsodbench; fsodbench.study_status(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    status, _, error = run_cli("status", "stuyd")
    assert status == 2 and "did you mean 'study'?" in error
    assert json.loads(run_cli("status", "--json")[1])[0]["seconds_left"] == 0
