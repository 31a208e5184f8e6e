"""`import` into a results directory."""

import json
from dataclasses import replace

import numpy as np
import pytest
from detection_cases import (
    CLASSES,
    OVERALL,
    make_perfect_detections,
    make_results,
    write_coco_file,
)
from miniatures import write_test_file

import fsodbench
from fsodbench.data.export.writers import build_coco_document
from fsodbench.data.sampling.shots import write_shots
from fsodbench.types import ImageInfo, ImageSet, Objects


def test_imported_copy_of_a_run_has_zero_paired_difference(results, tmp_path, run_cli):
    for run in results.list_runs()[:2]:
        path = write_coco_file(
            tmp_path / "detections.json", results.read_truth("1"), results.read_detections(run)
        )
        arguments = (
            "import",
            results.directory,
            path,
            "--label",
            "=other/tool",
            "--shots",
            5,
            "--seed",
            run.seed,
        )
        assert run_cli(*arguments)[0] == 0
    rows = results.read_table("paired").query("method == '=other/tool' and baseline == 'good'")
    assert (len(rows), set(rows.seeds), set(rows.difference), set(rows.high)) == (16, {2}, {0}, {0})
    assert set(results.read_table("scores").query("source == 'imported'").method) == {"=other/tool"}
    assert "--overwrite" in run_cli(*arguments)[2]
    assert run_cli(*arguments, "--overwrite")[0] == 0


@pytest.mark.parametrize(
    ("label", "shots", "seed", "message"),
    [
        ("good", 5, 0, "measures"),
        ("x", 7, 0, "shots 7"),
        ("x", 5, 9, "seed 9"),
        (" ", 5, 0, "--label"),
        ("x", 5, 0, "detection 1"),
    ],
)
def test_rejected_import_modifies_no_file(results, tmp_path, run_cli, label, shots, seed, message):
    (tmp_path / "d.json").write_text("[{}]")
    before = {path: path.read_bytes() for path in results.directory.rglob("*.*")}
    assert (
        message
        in run_cli(
            "import",
            results.directory,
            tmp_path / "d.json",
            "--label",
            label,
            "--shots",
            shots,
            "--seed",
            seed,
        )[2]
    )
    assert {path: path.read_bytes() for path in results.directory.rglob("*.*")} == before


def test_import_accepts_category_ids_of_exported_shot_lists(results, tmp_path):
    truth = replace(results.read_truth("1"), category_ids={})
    results.write_truth("1", truth)
    training = truth.with_classes(CLASSES[::-1])
    write_shots(training, np.arange(9), results.directory / "shots" / "list.json")
    (tmp_path / "d.json").write_text(
        json.dumps(build_coco_document(training, make_perfect_detections(training), {})["annotations"])
    )
    scores = fsodbench.import_detections(results.directory, tmp_path / "d.json", label="x", shots=5, seed=0)
    assert scores.query(OVERALL).value.item() == 1


def test_import_accepts_zero_shots(tmp_path, run_cli):
    results = make_results(tmp_path / "study", {"a": 0.9}, (0,), shots=(0, "all"))
    truth = results.read_truth("1")
    path = write_coco_file(tmp_path / "detections.json", truth, make_perfect_detections(truth))
    assert run_cli("import", results.directory, path, "--label", "x", "--shots", 0, "--seed", 0)[0] == 0
    assert [run.shots for run in results.list_runs() if run.method == "x"] == [0]


def test_import_resolves_aliases_and_exif_orientation_like_score(tmp_path):
    results = make_results(tmp_path / "study", {"a": 0.9}, (0,))
    stored_box, displayed_box = [104, 8, 48, 40], [48, 104, 88, 152]
    truth = ImageSet(
        CLASSES,
        (ImageInfo(1, "a.jpg", 96, 160, tmp_path / "images/a.jpg"),),
        Objects.of(0, 2, displayed_box),
        {name: label + 1 for label, name in enumerate(CLASSES)},
        image_id_aliases={7: 1},
        category_id_aliases={9: 3},
        converted_orientations={tmp_path / "images/a.jpg": 6},
    )
    results.write_truth("1", truth)
    rows = [{"image_id": 7, "category_id": 9, "bbox": stored_box, "score": 0.9}]
    path = write_test_file(tmp_path / "detections.json", json.dumps(rows))
    scores = fsodbench.import_detections(results.directory, path, label="x", shots=5, seed=0)
    expected = fsodbench.score(truth, path, rule="voc07")
    assert scores.query(OVERALL).value.item() == expected["ap50"] == 1
    assert scores.attrs["notes"] == expected["notes"]


@pytest.fixture
def study_with_files(tmp_path):
    """A study with shots 1 and 5 and two seeds, and a copy of each of its runs as a COCO file."""
    results = make_results(tmp_path / "study", {"a": 0.9}, (0, 1), shots=(1, 5))
    for run in results.list_runs():
        path = tmp_path / f"{run.shots}shot-{run.seed}.json"
        write_coco_file(path, results.read_truth("1"), results.read_detections(run))
    return results


def read_overall_scores(results, method):
    rows = results.read_table("scores").query(f"{OVERALL} and method == '{method}'")
    return rows.set_index(["shots", "seed"])["value"].to_dict()


def test_path_template_imports_every_shot_count_and_seed(study_with_files, tmp_path, run_cli):
    template = tmp_path / "{shots}shot-{seed}.json"
    status, stdout, _ = run_cli("import", study_with_files.directory, template, "--label", "x")
    assert status == 0 and stdout.count("Imported x") == 4
    assert read_overall_scores(study_with_files, "x") == read_overall_scores(study_with_files, "a")


def test_several_paths_are_matched_to_seeds_in_order(study_with_files, tmp_path, run_cli):
    paths = [tmp_path / f"5shot-{seed}.json" for seed in (1, 0)]
    options = ("--label", "x", "--shots", 5, "--seeds", "1,0")
    assert run_cli("import", study_with_files.directory, *paths, *options)[0] == 0
    expected = {
        key: value for key, value in read_overall_scores(study_with_files, "a").items() if key[0] == 5
    }
    assert read_overall_scores(study_with_files, "x") == expected


def test_invalid_multi_run_import_stores_no_run(study_with_files, tmp_path, run_cli):
    (tmp_path / "5shot-1.json").write_text("[{}]")
    before = {path: path.read_bytes() for path in study_with_files.directory.rglob("*.*")}
    for names, options, message in (
        (["{shots}shot-{seed}.json"], (), "5shot-1.json, detection 1"),
        (["1shot-0.json"], ("--shots", 1), "put {seed} in the path"),
        (["1shot-{seed}.json"], (), "put {shots} in the path"),
        (["1shot-0.json", "1shot-1.json"], (), "2 paths need one value of --shots"),
        (["{shots}-{seed}.json"], (), "There are no detections at"),
        (["1shot-{seed}.json"], ("--shots", 1, "--seed", "0,0"), "distinct"),
        (["1shot-{seed}.json"], ("--shots", 1, "--seed", "x"), "non-negative integer"),
    ):
        paths = [tmp_path / name for name in names]
        assert message in run_cli("import", study_with_files.directory, *paths, "--label", "x", *options)[2]
    assert {path: path.read_bytes() for path in study_with_files.directory.rglob("*.*")} == before


def test_one_zero_shot_file_serves_every_seed(tmp_path):
    results = make_results(tmp_path / "study", {"a": 0.9}, (0, 1), shots=(0,))
    truth = results.read_truth("1")
    path = write_coco_file(tmp_path / "detections.json", truth, make_perfect_detections(truth))
    scores = fsodbench.import_detections(results.directory, path, label="x").query(OVERALL)
    assert scores[["seed", "value"]].values.tolist() == [[0, 1], [1, 1]]
