"""A results directory never counts an outdated row as current, and never loses a current one."""

import json
import shutil

import pandas as pd
import pytest
from runner_cases import (
    NOVEL,
    count_jobs,
    count_jobs_on_shots,
    edit_labels,
    read_files,
    read_job_records,
    read_outputs,
    run_study,
    write_scene_study,
)

from fsodbench.analysis.importing import import_detections
from fsodbench.analysis.storage.flags import select_current
from fsodbench.analysis.storage.results import Results
from fsodbench.bench.jobs import tasks
from fsodbench.bench.results import result_writer
from fsodbench.errors import UserError
from fsodbench.reports.study import StudyResults
from fsodbench.reports.tables.cost import build_cost_table


def list_current_runs(directory, table="scores"):
    frame = select_current(Results(directory).read_table(table))
    return sorted(set(zip(frame["method"], frame["seed"], strict=True)))


def import_external_run(directory, label="third_party"):
    path = directory.parent / "third_party.json"
    path.write_text(json.dumps([{"image_id": 1, "category_id": 1, "bbox": [1, 1, 20, 20], "score": 0.5}]))
    import_detections(directory, path, label=label, shots=2, seed=0)


def test_changed_settings_outdate_only_affected_rows(scene_data, tmp_path):
    out = tmp_path / "out"
    tuned = {"name": "ffa", "settings": {"finetune": {"lr": 0.01}}}
    run_study(
        write_scene_study(tmp_path, scene_data, methods=["meta_rcnn", "ffa"]),
        methods=["meta_rcnn", "ffa", "tfa"],
    )
    import_external_run(out)

    run_study(
        write_scene_study(tmp_path, scene_data, methods=["meta_rcnn", tuned]),
        methods=["meta_rcnn"],
        seeds=[1],
    )
    measured = [("meta_rcnn", 0), ("meta_rcnn", 1), ("tfa", 0)]
    for table in ("scores", "class_scores", "errors"):
        assert list_current_runs(out, table) == [*measured, ("third_party", 0)]
    assert list_current_runs(out, "keys") == list_current_runs(out, "curves") == measured
    assert "ffa" not in set(Results(out).read_table("paired")["baseline"])
    assert list(out.glob("detections/ffa*"))

    run_study(write_scene_study(tmp_path, scene_data, steps=(2, 2)))
    assert list_current_runs(out) == [("meta_rcnn", 0), ("third_party", 0)]


def test_removed_variant_is_current_until_shared_settings_change(scene_data, tmp_path):
    run_study(write_scene_study(tmp_path, scene_data, methods=[{"name": "meta_rcnn", "label": "old"}]))
    run_study(write_scene_study(tmp_path, scene_data))
    assert list_current_runs(tmp_path / "out") == [("meta_rcnn", 0), ("old", 0)]
    run_study(write_scene_study(tmp_path, scene_data, steps=(2, 2)))
    assert list_current_runs(tmp_path / "out") == [("meta_rcnn", 0)]


def test_edited_training_labels_trigger_retraining(mutable_data, tmp_path):
    study = write_scene_study(tmp_path, mutable_data)
    run_study(study)
    before = read_outputs(tmp_path / "out")
    edit_labels(
        mutable_data, "train", lambda annotations: [row["bbox"].__setitem__(2, 9) for row in annotations]
    )
    assert run_study(study)[1].jobs_run == count_jobs(study)
    assert read_outputs(tmp_path / "out") != before


def test_mismatched_data_or_out_is_rejected_without_writing(scene_data, mutable_data, tmp_path):
    study = write_scene_study(tmp_path, scene_data)
    out = tmp_path / "out"
    run_study(study)
    import_external_run(out, "tfa")
    before = read_files(out)

    def assert_rejected(message, *arguments, **options):
        with pytest.raises(UserError, match=message):
            run_study(*arguments, **options)
        assert read_files(out) == before

    edit_labels(mutable_data, "train", lambda annotations: annotations.pop())
    assert_rejected("trained on other images or labels", study, data=mutable_data)
    edit_labels(mutable_data, "test", lambda annotations: annotations.pop())
    assert_rejected("`test_images` is", study, data=mutable_data)
    assert_rejected("No annotations were found", study, data=out / "detections")
    assert_rejected("`dev` is False against True", study, dev=True, shots=[1])
    assert_rejected(
        "results of the study 'small', not 'other'",
        write_scene_study(tmp_path, scene_data, "other", steps=(1, 1)),
    )
    assert_rejected("imported scores labelled 'tfa'", study, methods=["tfa"])
    assert_rejected("is a file", study, out / "scores.csv")
    assert_rejected("another split", write_scene_study(tmp_path, scene_data, dataset={"novel": NOVEL[:1]}))
    (out / "keys.csv").unlink()
    before = read_files(out)
    assert_rejected("has no key for", write_scene_study(tmp_path, scene_data))
    (out / "study.json").unlink()
    before = read_files(out)
    assert_rejected("is not a results directory, and its scores.csv", study)


def test_existing_rows_are_reused_after_store_deletion(scene_data, tmp_path, monkeypatch):
    study = write_scene_study(tmp_path, scene_data, methods=["meta_rcnn", "tfa"], seeds=[0, 1])
    out = tmp_path / "out"
    run_study(study, tmp_path / "complete")
    run_study(study, seeds=[0])
    for directory in ("detections", "truth", "shots"):  # As in a fresh clone.
        shutil.rmtree(out / directory)
    monkeypatch.setenv("FSODBENCH_HOME", str(tmp_path / "new"))

    assert run_study(study, seeds=[0])[1].jobs_run == 0
    run_study(study)
    assert not any(
        "shots, seed 0" in record["name"] for record in read_job_records(tmp_path / "new").values()
    )
    for name in ("scores", "class_scores", "errors", "keys", "curves"):
        assert (out / f"{name}.csv").read_bytes() == (tmp_path / "complete" / f"{name}.csv").read_bytes()


def test_auto_precision_keeps_rows_of_another_precision(scene_data, tmp_path, monkeypatch):
    study = write_scene_study(tmp_path, scene_data)
    run_study(study)
    monkeypatch.setattr("fsodbench.methods.ops.onednn.has_native_bfloat16", lambda: True)
    plan, outcome = run_study(study, precision="auto", device="cpu")
    assert (plan.runtime.precision, outcome.jobs_run) == ("bf16", 0)
    (row,) = pd.read_csv(tmp_path / "out" / "keys.csv").to_dict("records")
    assert (row["precision"], row["threads"], row["device"]) == ("fp32", 1, plan.runtime.describe_hardware())
    assert "fsodbench 0." in row["software"] and "torch 2." in row["software"]


def test_rows_are_written_as_runs_finish(scene_data, tmp_path, monkeypatch):
    run_counts = []
    train_stage = tasks.train_stage

    def record_run_count(spec, *arguments):
        if spec.stage.data == "shots":
            run_counts.append(len(Results(tmp_path / "out").list_runs()))
        return train_stage(spec, *arguments)

    monkeypatch.setattr(tasks, "train_stage", record_run_count)
    monkeypatch.setattr(result_writer, "_MAX_WRITE_FRACTION", 1)
    run_study(write_scene_study(tmp_path, scene_data, seeds=[0, 1, 2]))
    assert run_counts == [0, 1, 2]


def test_cost_and_examples_accumulate_by_method_and_are_archived_when_outdated(
    scene_data, tmp_path, monkeypatch
):
    cost_row = {"gmacs": 1.0, "device": "Toy CPU", "precision": "fp32"}
    monkeypatch.setattr("fsodbench.bench.profiling.cost.measure_cost", lambda *arguments: cost_row)
    out = tmp_path / "out"
    study = write_scene_study(tmp_path, scene_data, methods=["meta_rcnn", "frw"])
    for method in ("meta_rcnn", "frw"):
        run_study(study, methods=[method], profile=True)
    run_study(study, tmp_path / "together", profile=True)
    assert read_files(out) == read_files(tmp_path / "together")
    plan, outcome = run_study(study, seeds=[1], profile=True)
    assert outcome.jobs_run == sum(map(count_jobs_on_shots, plan.runs.values()))
    for table in ("cost", "map_scores", "heatmaps/maps"):
        assert list_current_runs(out, table) == [("frw", 0), ("meta_rcnn", 0)]

    changed = {"name": "frw", "settings": {"base": {"lr": 0.1}}}
    run_study(
        write_scene_study(tmp_path, scene_data, methods=["meta_rcnn", changed]),
        methods=["meta_rcnn"],
        profile=True,
    )
    for table in ("cost", "map_scores", "heatmaps/maps"):
        assert list_current_runs(out, table) == [("meta_rcnn", 0)]
    maps, boxes = (Results(out).read_table(f"heatmaps/{name}") for name in ("maps", "boxes"))
    assert {path.name for path in out.glob("heatmaps/*.jpg")} == {*maps["picture"], *boxes["picture"]}
    assert set(boxes["method"].fillna("truth")) == {"frw", "meta_rcnn", "truth"}
    assert "FRW (outdated, archive/0001)" in [
        row.cells[0] for row in build_cost_table(StudyResults(out)).rows
    ]

    run_study(write_scene_study(tmp_path, scene_data, methods=["meta_rcnn", changed]), profile=True)
    archive = Results(out / "archive/0001")
    for table in ("cost", "map_scores", "heatmaps/maps"):
        assert list_current_runs(archive.directory, table) == [("frw", 0)] and "outdated" not in Results(
            out
        ).read_table(table)
    assert all(
        (archive.directory / "heatmaps" / name).exists()
        for name in archive.read_table("heatmaps/maps")["picture"]
    )
