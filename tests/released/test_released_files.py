"""Files written by version 0.1.0 still open. `write_fixtures.py` describes how they were made."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fsodbench
from fsodbench.analysis.metrics.scores import score_run
from fsodbench.analysis.storage.results import Results
from fsodbench.data.sampling.shot_lists import import_shots
from fsodbench.data.sampling.shots import sample_shots
from fsodbench.methods.io.model_file import load_model
from fsodbench.store import Store, make_key

FIXTURE_DIRECTORY = Path(__file__).with_name("v0.1.0")
CLASSES = ("cross", "target", "flag")
BOX_COLUMNS = ["x1", "y1", "x2", "y2"]
JOB_COUNTS = {"base": 1, "finetune": 2, "predict": 2, "score": 2, "attention": 1, "cost": 1}
SCORE_TABLES = ("scores", "class_scores", "errors")


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """A copy of the fixtures, whose manifest has the copy's absolute paths."""
    root = shutil.copytree(FIXTURE_DIRECTORY, tmp_path.resolve() / "released")
    monkeypatch.setenv("FSODBENCH_HOME", str(root / "store"))
    (path,) = root.glob("store/studies/*.json")
    manifest = json.loads(path.read_bytes())
    assert path.stem == make_key(manifest["folder"])
    path.unlink()
    manifest |= {"folder": str(root / "results"), "data": str(root / "data")}
    path.with_stem(make_key(manifest["folder"])).write_text(json.dumps(manifest))
    return root


def read_released_table(name):
    return pd.read_csv(FIXTURE_DIRECTORY / "results" / f"{name}.csv", dtype={"split": str})


def assert_includes_rows(actual, expected):
    """Every row of `expected` is in `actual`, which may have more rows and columns."""

    def list_rows(table):
        return set(map(repr, table[expected.columns].astype(object).values.tolist()))

    assert len(expected) > 0
    assert list_rows(expected) <= list_rows(actual)


def list_released_job_keys():
    return [path.name for path in FIXTURE_DIRECTORY.glob("store/jobs/*/*")]


def test_fixtures_stay_under_400_kb():
    assert sum(path.stat().st_size for path in FIXTURE_DIRECTORY.rglob("*") if path.is_file()) < 400_000


@pytest.mark.parametrize("table", [*SCORE_TABLES, "cost", "map_scores", "query_overlap"])
def test_released_table_loads_with_its_stored_values(directory, table):
    expected = read_released_table(table)
    if table == "cost":  # Version 0.1.0 measured these while other jobs ran, so loading masks them.
        expected[["latency_ms", "latency_p95_ms", "fps", "support_ms"]] = np.nan
    actual = fsodbench.load_results(directory / "results", table=table)
    pd.testing.assert_frame_equal(actual[expected.columns], expected, check_dtype=False)


def test_released_results_render_a_report_with_heatmaps(directory):
    page = fsodbench.write_report(directory / "results").read_text(encoding="utf-8")
    assert "FFA" in page
    assert (directory / "results" / "tables" / "ap50.md").is_file()
    assert (directory / "results" / "heatmaps" / "figures" / "attention.png").is_file()


def test_released_detections_rescore_to_the_stored_scores(directory):
    results = Results(directory / "results")
    scores = read_released_table("scores").query("group == 'novel' and size == 'all' and metric == 'ap50'")
    for run, expected in zip(results.list_runs(), scores["value"], strict=True):
        groups = results.info.splits[run.split]
        truth = results.read_truth(run.split)
        rescored = score_run(truth, results.read_detections(run), results.info.protocol, groups).groups
        (actual,) = rescored.query("group == 'novel' and size == 'all' and metric == 'ap50'")["value"]
        assert expected > 0
        assert actual == pytest.approx(expected)


def test_status_and_disk_read_the_released_store(directory):
    (status,) = fsodbench.study_status("study")
    assert {kind: counts["done"] for kind, counts in status.jobs.items()} == JOB_COUNTS
    usage = fsodbench.disk_use(clear=True)["finished jobs"]
    assert (usage.items, usage.unneeded_items) == (sum(JOB_COUNTS.values()), 0)
    assert all(Store().is_done(key, verify_checksums=True) for key in list_released_job_keys())


def test_models_in_the_released_store_load(directory):
    paths = directory.glob("store/jobs/*/*/model.safetensors")
    assert sorted(load_model(path).classes for path in paths) == [CLASSES[:2], CLASSES, CLASSES]


def test_run_into_released_results_keeps_every_row(directory):
    """The 1-shot run is not requested, so its rows stay. The 2-shot run's are replaced, and archived."""
    results = directory / "results"
    plan = fsodbench.plan_study(directory / "study.toml", shots=[2], precision="fp32", scores_only=True)
    assert fsodbench.run_plan(plan, results, workers=1, threads=1, quiet=True).failures == {}

    released_info = json.loads((FIXTURE_DIRECTORY / "results" / "study.json").read_bytes())
    assert json.loads((results / "study.json").read_bytes())["protocol"] == released_info["protocol"]
    for name in (*SCORE_TABLES, "cost", "curves", "keys", "map_scores", "query_overlap"):
        expected = read_released_table(name)
        tables = [pd.read_csv(path, dtype={"split": str}) for path in results.rglob(f"{name}.csv")]
        assert_includes_rows(pd.concat(tables), expected)
    scores = pd.read_csv(results / "scores.csv", dtype={"split": str})
    released_cells = scores.query("metric in ('ap50', 'ap') and group in ('base', 'novel')")
    assert len(released_cells) == len(read_released_table("scores"))
    assert_includes_rows(scores, read_released_table("scores").query("shots == 1"))
    keys = pd.read_csv(results / "keys.csv")
    assert set(keys["training_data"]) == set(read_released_table("keys")["training_data"])
    assert all(Store().is_done(key) for key in list_released_job_keys())


@pytest.mark.parametrize("shots", [1, 2])
def test_released_shot_list_gives_the_shots_that_its_seed_samples(shots):
    train = fsodbench.open_dataset(FIXTURE_DIRECTORY / "data").train.with_classes(CLASSES)
    path = FIXTURE_DIRECTORY / "results" / "shots" / f"split1-{shots}shot-seed0.json"
    expected = sorted(entry["bbox"][:2] for entry in json.loads(path.read_bytes())["annotations"])
    imported_rows = import_shots(train, path.parent, CLASSES, shots, seed=0)
    assert sorted(train.objects.boxes[imported_rows, :2].tolist()) == expected
    assert sorted(sample_shots(train, CLASSES, shots, seed=0)) == sorted(imported_rows)


@pytest.mark.parametrize("method", ["proto_rcnn", "ffa", "xqsa"])
def test_released_model_predicts_the_released_detections(method):
    """The CSV holds each image's 10 best detections. Rounding may reorder near ties."""
    path = FIXTURE_DIRECTORY / "models" / f"{method}.safetensors"
    detector = fsodbench.load_detector(path, device="cpu", precision="fp32")
    actual = detector.predict(FIXTURE_DIRECTORY / "data" / "test", quiet=True).to_frame()
    expected = pd.read_csv(path.with_suffix(".csv"))
    assert detector.classes == CLASSES
    assert len(expected) == 60
    best_scores = actual.groupby("image").head(10)["score"]
    np.testing.assert_allclose(best_scores, expected["score"], rtol=2e-3)
    for _, row in expected.iterrows():
        candidates = actual[(actual["image"] == row["image"]) & (actual["class"] == row["class"])]
        distances_px = abs(candidates[BOX_COLUMNS] - row[BOX_COLUMNS]).max(axis=1)
        assert distances_px.min() < 0.05
