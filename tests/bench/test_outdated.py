"""Rows remain until they are replaced, are archived, and are never mixed with those of other settings."""

import json
import shutil

import pandas as pd
import pyarrow.parquet as pq
import pytest
from runner_cases import (
    NOVEL,
    edit_labels,
    interrupt_at_call,
    read_files,
    read_outputs,
    run_study,
    write_scene_study,
)

import fsodbench
from fsodbench.analysis.importing import import_detections
from fsodbench.analysis.rescoring import rescore
from fsodbench.analysis.storage import journal
from fsodbench.analysis.storage.results import Results
from fsodbench.analysis.summary import summarise
from fsodbench.bench.jobs import tasks
from fsodbench.bench.results import result_writer
from fsodbench.errors import UserError
from fsodbench.reports import build
from fsodbench.reports.study import StudyResults

CELL = "group == 'novel' and size == 'all' and metric == 'ap50'"


def list_archive_entries(directory, table="scores"):
    rows = fsodbench.load_results(directory, table)
    return sorted(set(zip(rows["method"], rows["seed"], rows["archive"].fillna(""), strict=True)))


def read_live_files(directory):
    return {
        name: content for name, content in read_files(directory).items() if not name.startswith("archive/")
    }


def import_box(directory, score=0.5, **options):
    path = directory.parent / "third_party.json"
    path.write_text(json.dumps([{"image_id": 1, "category_id": 1, "bbox": [1, 1, 20, 20], "score": score}]))
    import_detections(directory, path, label="third_party", shots=2, seed=0, **options)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_interrupted_run_keeps_rows_and_reverted_settings_restore_them(
    scene_data, tmp_path, out, monkeypatch
):
    settings = {"methods": ["meta_rcnn", "tfa"], "seeds": [0, 1]}
    run_study(write_scene_study(tmp_path, scene_data, **settings))
    files = read_files(out)
    scores = Results(out).read_table("scores")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_at_call(patch, 1)
        run_study(write_scene_study(tmp_path, scene_data, steps=(2, 2), **settings), seeds=[0])

    marked = Results(out).read_table("scores")
    assert marked["outdated"].all()
    pd.testing.assert_frame_equal(marked[scores.columns], scores)
    assert all((out / name).read_bytes() == files[name] for name in files if name.startswith("detections/"))
    assert Results(out).read_table("paired").empty
    archived = read_files(out / "archive/0001")
    assert archived == files
    for command in (lambda: fsodbench.compare(out, "tfa", "meta_rcnn"), lambda: rescore(out)):
        with pytest.raises(UserError, match=r"is outdated.*archive.0001"):
            command()
    assert len(fsodbench.compare(out / "archive/0001", "tfa", "meta_rcnn"))

    monkeypatch.setenv("FSODBENCH_HOME", str(tmp_path / "empty-store"))
    assert run_study(write_scene_study(tmp_path, scene_data, **settings), seeds=[0])[1].jobs_run == 0
    assert read_live_files(out) == files


def test_three_configurations_are_never_averaged_or_paired(
    scene_data, tmp_path, out, run_cli, force_scores_only, monkeypatch
):
    def write_study(lr):
        variant = {"name": "meta_rcnn", "label": "tuned", "settings": {"finetune": {"lr": lr}}}
        return write_scene_study(tmp_path, scene_data, methods=["meta_rcnn", variant], seeds=[0, 1, 2])

    run_study(write_study(0.01))
    first_detections = {
        name: content for name, content in read_outputs(out).items() if name.startswith("detections/tuned")
    }
    run_study(write_study(0.02), seeds=[0, 1])

    monkeypatch.setattr(build, "render_study_figures", lambda study: [])
    options = ("--out", out, "--seeds", 0, "--workers", 1, "--threads", 1, "--precision", "fp32")
    status, printed, _ = run_cli("run", write_study(0.03), *options)

    assert status == 0 and "tuned (outdated, archive/0002)" in printed
    expected = [("tuned", 0, ""), ("tuned", 1, "archive/0002"), ("tuned", 2, "archive/0001")]
    for table in ("scores", "class_scores", "errors", "keys"):
        assert list_archive_entries(out, table) == [
            *(("meta_rcnn", seed, "") for seed in range(3)),
            *expected,
        ]
    summary = summarise(fsodbench.load_results(out)).query(CELL)
    assert summary["seeds"].tolist() == [3, 1, 1, 1]
    assert set(Results(out).read_table("paired")["seeds"]) == {1}
    assert set(fsodbench.compare(out, "tuned", "meta_rcnn")["seeds"]) == {1}
    assert set(rescore(out, ["tuned"])["seeds"]) == {1}
    assert set(StudyResults(out).get_table("errors").query("method == 'tuned'")["seed"]) == {0}
    assert "tuned (outdated, archive/0001)" in (out / "tables/ap50.md").read_text()
    assert pd.read_csv(out / "tables/ap50.csv").query(CELL)["outdated"].tolist() == [False, False, True, True]
    assert "Outdated: 1 run of tuned (archive/0002)" in (out / "index.html").read_text()
    assert first_detections.items() <= read_files(out / "archive/0001").items()
    assert list_archive_entries(out / "archive/0002") == [("tuned", 0, ""), ("tuned", 1, "")]


def test_archive_keeps_truth_and_shots_of_previous_class_split(scene_data, tmp_path, out):
    run_study(write_scene_study(tmp_path, scene_data, seeds=[0, 1]))
    files = read_files(out)
    expected = rescore(out)
    run_study(write_scene_study(tmp_path, scene_data, seeds=[0, 1], dataset={"novel": NOVEL[:1]}), seeds=[0])
    assert read_files(out)["truth/1.parquet"] != files["truth/1.parquet"]
    assert all(read_files(out / "archive/0001")[name] == files[name] for name in files if "/" in name)
    pd.testing.assert_frame_equal(rescore(out / "archive/0001"), expected)


def test_imports_are_archived_when_overwritten_and_outdated_with_their_shots(mutable_data, tmp_path, out):
    study = write_scene_study(tmp_path, mutable_data)
    run_study(study)
    import_box(out)
    import_box(out, score=0.25, overwrite=True)
    archive = Results(out / "archive/0001")
    (imported_run,) = archive.list_runs()
    assert [results.read_detections(imported_run).score.tolist() for results in (archive, Results(out))] == [
        [0.5],
        [0.25],
    ]

    labels_path = mutable_data / "annotations/instances_train.json"
    original_labels = labels_path.read_bytes()
    edit_labels(
        mutable_data, "train", lambda annotations: [row["bbox"].__setitem__(2, 9) for row in annotations]
    )
    run_study(study)
    assert list_archive_entries(out) == [("meta_rcnn", 0, ""), ("third_party", 0, "archive/0002")]
    labels_path.write_bytes(original_labels)
    run_study(study)
    assert list_archive_entries(out) == [("meta_rcnn", 0, ""), ("third_party", 0, "")]


def test_concurrent_runs_with_other_settings_never_mix_their_rows(scene_data, tmp_path, out, monkeypatch):
    write_finished_runs = result_writer.ResultWriter.write_finished_runs

    def write_after_other_run(writer, unfinished_keys, *, is_final=False):
        if is_final:
            monkeypatch.setattr(result_writer.ResultWriter, "write_finished_runs", write_finished_runs)
            run_study(write_scene_study(tmp_path, scene_data, steps=(2, 2)), seeds=[0, 1])
        write_finished_runs(writer, unfinished_keys, is_final=is_final)

    monkeypatch.setattr(result_writer.ResultWriter, "write_finished_runs", write_after_other_run)
    plan, _ = run_study(write_scene_study(tmp_path, scene_data))
    (run_jobs,) = plan.runs.values()
    (current, outdated) = fsodbench.load_results(out, "keys").to_dict("records")
    assert (current["key"], current["outdated"], outdated["outdated"]) == (run_jobs.score.key, False, True)
    assert len(Results(out / outdated["archive"]).list_runs()) == 2


def test_transaction_is_atomic_between_any_two_file_moves(scene_data, tmp_path, out, monkeypatch):
    run_study(write_scene_study(tmp_path, scene_data, seeds=[0, 1]))
    original = read_outputs(out)
    snapshots = []
    move = shutil.move

    def move_after_snapshot(source, destination):
        snapshots.append(shutil.copytree(out, tmp_path / f"killed{len(snapshots)}"))
        move(source, destination)

    with monkeypatch.context() as patch:
        patch.setattr(journal.shutil, "move", move_after_snapshot)
        run_study(write_scene_study(tmp_path, scene_data, seeds=[0, 1], steps=(2, 2)), seeds=[0])
    assert len(snapshots) > 10
    for directory in snapshots:
        entries = list_archive_entries(directory)
        assert entries == list_archive_entries(directory, "keys") == list_archive_entries(directory, "errors")
        assert read_outputs(directory / "archive/0001") == original
        is_replaced = entries[0][2] == ""
        name = "detections/meta_rcnn.1.2shot.seed0.parquet"
        assert read_outputs(directory)[name] == (read_outputs(out) if is_replaced else original)[name]


def test_version_1_directory_is_archived_completely_without_absolute_paths(
    mutable_data, tmp_path, out, home, monkeypatch
):
    for subset in ("train", "test"):  # Some annotation tools write absolute file names.
        path = mutable_data / f"annotations/instances_{subset}.json"
        document = json.loads(path.read_bytes())
        for image in document["images"]:
            image["file_name"] = str(mutable_data / subset / image["file_name"])
        path.write_text(json.dumps(document))
    study = write_scene_study(tmp_path, mutable_data, seeds=[0, 1])

    def find_leaks():
        contents = read_files(out)
        for name in (name for name in contents if name.endswith(".parquet")):
            table = pq.read_table(out / name)
            contents[name] = f"{table.schema.metadata}{table.to_pydict()}".encode()
        return [
            name for name, content in contents.items() if bytes(tmp_path) in content or bytes(home) in content
        ]

    run_study(study)
    truth = pq.read_table(out / "truth/1.parquet")
    header = json.loads(truth.schema.metadata[b"fsodbench"])
    for image in header["images"]:
        image["path"] = str(mutable_data / "test" / image["path"])
    pq.write_table(truth.replace_schema_metadata({"fsodbench": json.dumps(header)}), out / "truth/1.parquet")
    (out / "study.json").write_text(
        json.dumps(json.loads((out / "study.json").read_bytes()) | {"format_version": 1})
    )
    assert find_leaks() == ["truth/1.parquet"]
    scores = (out / "scores.csv").read_bytes()

    monkeypatch.setattr(tasks, "PREDICT_REVISION", tasks.PREDICT_REVISION + 1)
    monkeypatch.setattr(build, "render_study_figures", lambda study: [])
    monkeypatch.setattr(build, "render_heatmap_figures", lambda study: [])
    run_study(study, seeds=[0], profile=True, tensorboard=True)
    build.write_report(out)
    assert find_leaks() == []
    assert (out / "archive/0001/scores.csv").read_bytes() == scores
    assert list_archive_entries(out) == [("meta_rcnn", 0, ""), ("meta_rcnn", 1, "archive/0001")]
    import_box(out)
    assert set(rescore(out)["method"]) == {"meta_rcnn", "third_party"}
