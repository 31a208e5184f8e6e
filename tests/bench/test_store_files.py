"""Only files that fsodbench wrote are deleted from the store."""

import os
import re
import shutil

import pytest
import torch
from runner_cases import interrupt_at_call, read_job_records, run_study, write_scene_study

from fsodbench.bench.engine.inputs.feature_cache import FeatureCache
from fsodbench.bench.monitoring.disk import disk_use
from fsodbench.store import Store
from fsodbench.store_files import OUTPUT_PATTERN

KEY = "ab" * 16
PARTS = ("jobs", "work", "features", "scenes", "slurm", "timings", "studies", "locks", "users", "running")


def write_files(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("user content")
    return [root / name for name in names]


def test_clearing_deletes_owned_files_and_preserves_user_files(scene_data, tmp_path, home, monkeypatch):
    run_study(write_scene_study(tmp_path, scene_data, methods=["ffa"]), profile=True)
    assert all(
        re.fullmatch(OUTPUT_PATTERN, name)
        for record in read_job_records(home).values()
        for name in record["files"]
    )
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at_call(patch, 2)
        run_study(write_scene_study(tmp_path, scene_data, steps=(3, 3)))
    shutil.rmtree(tmp_path / "out")
    write_files(home, [f"slurm/{KEY}/12_3_0_log.out", f"scenes/{'c' * 32}/test/test_000000.jpg"])
    owned_files = [path for part in PARTS[:5] for path in (home / part).rglob("*") if path.is_file()]

    names = [path.relative_to(home) / "notes.txt" for path in home.rglob("*") if path.is_dir()]
    names = [name for name in names if name.parts[0] != "scenes"]
    names += [f"{part}/{name}" for part in PARTS for name in ("thesis/a.tex", "a.json", "ab/c/d.json")]
    names += ["features/mo/model.safetensors", f"work/{'d' * 32}/a.tex", f"scenes/{KEY}/a.tex"]
    user_files = write_files(home, names) + write_files(tmp_path, ["linked/progress.json", "linked/job.json"])
    links = [home / "work" / KEY, home / "jobs/ab" / KEY, home / f"features/ab/{KEY}.safetensors"]
    for link in links:
        link.symlink_to(tmp_path / "linked")

    disk_use(clear=True, features=True)
    assert all(path.read_text() == "user content" for path in user_files) and all(map(os.path.islink, links))
    assert [path for path in owned_files if path.exists()] == []
    assert not any(usage.items for usage in disk_use().values())

    assert not run_study(write_scene_study(tmp_path, scene_data, methods=["ffa"]))[1].failures
    assert sum(path.read_bytes() == b"user content" for path in home.rglob("*") if path.is_file()) == len(
        names
    )


def test_publishing_preserves_user_file_in_work_directory(home):
    store = Store()
    with store.claim_job(KEY) as work_directory:
        (user_file,) = write_files(work_directory, ["notes.txt"])
        write_files(work_directory, ["progress.json", "out/cost.json"])
        store.publish_job(KEY, {})
    assert list(work_directory.iterdir()) == [user_file] and store.is_done(KEY)


def test_eviction_deletes_only_cache_entries(tmp_path):
    user_files = write_files(
        tmp_path, ["thesis/a.tex", "ab/a.safetensors", f"cd/{KEY}.safetensors", "ab/c/d"]
    )
    FeatureCache(tmp_path, capacity_bytes=10**6).write_entry(KEY, [torch.ones(1, 50, 50)])
    FeatureCache(tmp_path, capacity_bytes=1).start_run()
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == set(user_files)
