"""The store and the feature cache: capacity, clearing and backward compatibility."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from runner_cases import read_job_records, read_outputs, run_study, start_study_process, write_scene_study

from fsodbench.analysis.storage.results import load_detections
from fsodbench.bench.engine.inputs.feature_cache import FeatureCache
from fsodbench.bench.jobs import tasks
from fsodbench.bench.monitoring.disk import disk_use
from fsodbench.bench.monitoring.status import study_status
from fsodbench.errors import UserError
from fsodbench.methods.io.model_file import load_model
from fsodbench.store import Store, make_key

VERSION_1 = Path(__file__).with_name("store-v1")


def compute_directory_size(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def test_store_of_format_version_1_opens(home):
    """Never regenerate this fixture: it represents the stores that users already have."""
    shutil.copytree(VERSION_1, home, dirs_exist_ok=True)
    store = Store()
    keys = {record["kind"]: key for key, record in read_job_records(home).items()}
    assert sorted(keys) == ["base", "finetune", "predict", "score"] and compute_directory_size(home) < 200_000
    assert all(store.is_done(key, verify_checksums=True) for key in keys.values())
    (status,) = study_status()
    assert [counts["done"] for counts in status.jobs.values()] == [1, 1, 1, 1]
    assert disk_use()["finished jobs"].unneeded_items == 0

    base, finetuned = (
        load_model(store.get_job_directory(keys[kind]) / tasks.MODEL) for kind in ("base", "finetune")
    )
    assert (len(base.classes), len(finetuned.classes)) == (2, 3)
    assert len(json.loads((store.get_job_directory(keys["base"]) / tasks.LOSSES).read_bytes())) == 3
    assert set(load_detections(store.get_job_directory(keys["predict"]) / tasks.DETECTIONS).image) == {0, 1}
    assert set(tasks.read_scores(store.get_job_directory(keys["score"])).classes["class"]) == set(
        finetuned.classes
    )


def test_newer_store_format_is_rejected_and_unmodified(scene_data, tmp_path, home):
    study = write_scene_study(tmp_path, scene_data)
    run_study(study)
    path = next(home.glob("jobs/*/*/job.json"))
    path.write_text(newer := json.dumps({"format_version": 2}))
    with pytest.raises(UserError, match="written by a newer fsodbench"):
        run_study(study)
    assert path.read_text() == newer


def test_key_depends_on_content_not_on_dict_order():
    assert make_key({"a": 1, "b": np.arange(3)}) == make_key({"b": np.arange(6)[:3], "a": 1})
    assert make_key({"a": 1, "b": np.arange(3)}) != make_key({"a": 1, "b": np.arange(1, 4)})


def test_clearing_keeps_jobs_referenced_by_results_or_plans(scene_data, tmp_path, home, run_cli):
    # The next run makes all four of these jobs stale.
    run_study(write_scene_study(tmp_path, scene_data, steps=(1, 1)))
    study = write_scene_study(tmp_path, scene_data)
    run_study(study)
    run_study(study, seeds=[1])
    run_study(write_scene_study(tmp_path, scene_data, "deleted", steps=(3, 1)), tmp_path / "deleted")
    shutil.rmtree(tmp_path / "deleted")
    (dataset := home / "datasets" / "voc").mkdir(parents=True)
    before = read_outputs(tmp_path / "out")

    parts = json.loads(run_cli("disk", "--json")[1])["parts"]
    assert (parts["finished jobs"]["items"], parts["finished jobs"]["unneeded_items"]) == (14, 7)
    assert parts["finished jobs"]["size_bytes"] == compute_directory_size(home / "jobs")
    assert len(read_job_records(home)) == 14
    with Store().lock_shared():
        assert "A study is running" in run_cli("disk", "--clear")[2]
    assert run_cli("disk", "--clear")[0] == 0
    assert len(read_job_records(home)) == 7 and compute_directory_size(home / "features") and dataset.exists()
    assert run_study(study, tmp_path / "rerun", seeds=[0, 1])[1].jobs_run == 0
    assert read_outputs(tmp_path / "rerun") == before
    run_cli("disk", "--clear", "--features")
    assert compute_directory_size(home / "features") == 0


def test_run_limits_cache_to_its_capacity(scene_data, tmp_path, home, monkeypatch):
    study = write_scene_study(tmp_path, scene_data)
    run_study(study)
    assert compute_directory_size(home / "features") > 1e6
    monkeypatch.setenv("FSODBENCH_CACHE_GB", "0.0004")
    assert not run_study(study, seeds=[1], workers=2)[1].failures
    assert 0 < compute_directory_size(home / "features") <= 4e5


def test_feature_precomputation_does_not_block_study_of_other_data(
    scene_data, mutable_data, tmp_path, monkeypatch
):
    processes = []

    def run_other_study(*arguments):
        processes.append(
            start_study_process(write_scene_study(tmp_path, mutable_data, "other"), tmp_path / "other")
        )
        processes[0].join(120)
        processes[0].kill()

    monkeypatch.setattr("fsodbench.bench.execution.feature_jobs.list_missing_inputs", run_other_study)
    run_study(write_scene_study(tmp_path, scene_data))
    assert processes[0].exitcode == 0 and read_outputs(tmp_path / "other")


def test_full_cache_evicts_oldest_entries_not_in_use(tmp_path):
    cache = FeatureCache(tmp_path, capacity_bytes=48_000)
    maps = [torch.ones(1, 50, 50)]  # Four entries.
    old, new = ([make_key(kind, index) for index in range(4)] for kind in ("old", "new"))
    for age, key in enumerate(old):
        cache.write_entry(key, maps)
        os.utime(cache.get_entry_path(key), (1000 - age, 1000 - age))
    assert cache.read_entry(old[3])
    for key in new[:2]:
        cache.write_entry(key, maps)
    assert {path.stem for path in tmp_path.glob("*/*")} == {old[0], old[3], *new[:2]}
    for key in new[2:]:
        cache.write_entry(key, maps)
    assert {path.stem for path in tmp_path.glob("*/*")} == {old[3], *new[:3]}


@pytest.mark.parametrize(
    "corrupt_bytes", [lambda content: content[:-8], lambda content: content[:-1] + b"?", lambda content: b""]
)
def test_corrupt_entry_is_a_cache_miss(tmp_path, corrupt_bytes):
    cache = FeatureCache(tmp_path, capacity_bytes=10**6)
    maps = [torch.arange(24.0).view(2, 3, 4).bfloat16()]
    cache.write_entry("key", maps)
    torch.testing.assert_close(cache.read_entry("key"), maps, rtol=0, atol=0)
    cache.get_entry_path("key").write_bytes(corrupt_bytes(cache.get_entry_path("key").read_bytes()))
    assert cache.read_entry("key") is None
