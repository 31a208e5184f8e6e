"""Suites of datasets, and studies that consist of imports."""

import json
import shutil

import pandas as pd
import pytest
from cross_domain_cases import CLASSES, LABELS, make_study, write_coco_file, write_target
from pycocotools.coco import COCO
from runner_cases import NOVEL, run_study
from tiny import write_study

import fsodbench
from fsodbench.analysis.storage.results import Results
from fsodbench.bench.config.study import read_study
from fsodbench.bench.planning.request import Request, select_profiled_cell
from fsodbench.bench.suite import list_suite_datasets
from fsodbench.errors import UserError

SUITE = {"datasets": ["uodd", {"name": "deepfish", "path": "FISH"}, "neu-det"]}


@pytest.fixture
def root(tmp_path):
    for name in ("UODD", "fish"):
        write_target(tmp_path / "root" / name)
    return tmp_path / "root"


def write_perfect_detections(truth_path, path, count=None):
    annotations = json.loads(truth_path.read_text())["annotations"][:count]
    keys = ("image_id", "category_id", "bbox")
    path.write_text(json.dumps([{key: row[key] for key in keys} | {"score": 0.9} for row in annotations]))
    return path


def reverse_category_ids(document):
    for rows, key in ((document["categories"], "id"), (document["annotations"], "category_id")):
        for row in rows:
            row[key] = 9 - row[key]


def test_datasets_are_found_by_name_or_path(root):
    study = make_study(suite=SUITE)
    assert list_suite_datasets(study, root) == (["uodd", "deepfish"], ["neu-det"])
    assert list_suite_datasets(study, root, ["deepfish"])[0] == ["deepfish"]
    assert list_suite_datasets(study, root / "UODD")[0] == ["uodd"]
    assert list_suite_datasets(study) == (["uodd", "deepfish", "neu-det"], [])
    assert list_suite_datasets(make_study(suite={"size": 9}), root) == (["UODD", "fish"], [])


@pytest.mark.parametrize(
    ("suite", "datasets", "message"),
    [
        (SUITE, ["uod"], "did you mean 'uodd'"),
        (SUITE, ["neu-det"], "no directory of the dataset 'neu-det'"),
        ({"datasets": ["dior"]}, [], "no directory of the suite's datasets: dior"),
        ({"datasets": ["../dior"]}, [], "valid directory name"),
        ({"datasets": ["uodd", "UODD"]}, [], "more than once"),
        ({"datasets": [{"name": "uodd", "tset": "val"}]}, [], "did you mean 'suite.datasets.test'"),
        ({"size": 1}, [], "has 2 subdirectories"),
        (None, [], "no `suite` table"),
    ],
)
def test_invalid_suite_is_rejected(root, suite, datasets, message):
    with pytest.raises(UserError, match=message):
        list_suite_datasets(make_study(suite=suite), root, datasets)


def test_every_dataset_is_validated_before_training(root, tmp_path):
    (root / "fish/annotations/3_shot.json").unlink()
    with pytest.raises(UserError, match=r"deepfish: .*no 3-shot file"):
        fsodbench.run_suite(make_study(suite=SUITE), root, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_command_runs_a_partial_suite_on_one_source_model(
    root, scene_data, tmp_path, run_cli, skip_profiling, monkeypatch
):
    monkeypatch.setattr("fsodbench.bench.planning.request.select_profiled_cell", lambda shots, seeds: None)
    study = write_study(tmp_path / "mini.toml", **make_study(suite=SUITE, shots=[1], seeds=[0]))
    options = ["--data", root, "--source", scene_data, "--workers", 1, "--threads", 1]
    status, output, errors = run_cli("run", study, *options, "--json")
    assert status == 0, errors
    assert "not found: neu-det" in errors
    summary = json.loads(output)
    assert [dataset["jobs_run"] for dataset in summary["datasets"].values()] == [4, 3]
    assert [(row["datasets"], row["suite_size"], row["partial"]) for row in summary["means"]] == [
        (2, 3, True)
    ]
    assert Results(tmp_path / "runs/mini/deepfish").info.dataset == "deepfish"
    assert len(fsodbench.study_status("mini")) == 2
    assert "2 of 3 (partial)" in run_cli("run", study, *options, "--datasets", "uodd")[1]
    plans = json.loads(run_cli("plan", study, *options, "--json")[1])
    assert [(plan["study"], plan["jobs"]["score"]["done"]) for plan in plans] == [
        ("mini/uodd", 1),
        ("mini/deepfish", 1),
    ]
    monkeypatch.setattr("fsodbench.bench.planning.request.select_profiled_cell", select_profiled_cell)
    monkeypatch.setattr("fsodbench.bench.planning.plan.Request", Request)
    selection = [*options[:4], "--dataset", "uodd"]
    image = next((root / "UODD/test").iterdir())
    for command in (
        ["predict", study, image, "-o", "predictions.json"],
        ["export", study, "-o", "model.safetensors"],
        ["errors", study, "tfa", "-o", "errors", "--model-images", 1],
    ):
        status, _, errors = run_cli(*command, *selection)
        assert status == 0, errors
    assert fsodbench.load_detector("model.safetensors").classes == CLASSES


def test_heatmap_command_selects_a_dataset_of_a_suite(root, scene_data, tmp_path, run_cli):
    settings = make_study(suite=SUITE, methods=["ffa"], shots=[1], seeds=[0])
    study = write_study(tmp_path / "mini.toml", **settings)
    options = ["--data", root, "--source", scene_data]
    fsodbench.run_suite(study, root, tmp_path / "out", datasets=["uodd"], source=scene_data, scores_only=True)
    image = next((root / "UODD/test").iterdir())
    command = ["heatmap", study, image, "--class", CLASSES[0], "-o", tmp_path / "maps.png", *options]
    status, output, errors = run_cli(*command, "--dataset", "uodd", "--json")
    assert status == 0, errors
    assert "attention" in json.loads(output)["maps"]["ffa"]
    status, _, errors = run_cli(*command, "--dataset", "deepfish")
    assert status == 2 and "No model of ffa" in errors


def test_suite_of_imports_reports_mean_and_rank(root, tmp_path, monkeypatch):
    monkeypatch.setattr("fsodbench.reports.build.render_study_figures", lambda study: [])
    study = make_study(suite={"size": 2}, methods=[], shots=[1], seeds=[0])
    outcome = fsodbench.run_suite(study, root, tmp_path / "out", quiet=True)
    for member in outcome.outcomes.values():
        for label, count in (("perfect", None), ("crabs", 1)):
            path = write_perfect_detections(
                member.folder / "sets/split1-test.json", tmp_path / "found.json", count
            )
            fsodbench.import_detections(member.folder, path, label=label, shots=1, seed=0)
    page = fsodbench.write_report(outcome.directory)
    table = pd.read_csv(outcome.directory / "tables/suite.csv", index_col="method")
    assert table["mean"].to_dict() == pytest.approx({"perfect": 1, "crabs": 0.5})
    assert table["rank"].to_dict() == {"perfect": 1, "crabs": 2}
    assert "mean over the suite" in page.read_text()


def test_exported_sets_share_ids_and_withhold_novel_labels(scene_data, tmp_path):
    study = make_study(methods=[], shots=[2], seeds=[0], dataset={"name": "scenes", "novel": NOVEL})
    plan, outcome = run_study(study, tmp_path / "out", data=scene_data)
    assert outcome.jobs_run == 0
    paths = ("sets/split1-base.json", "sets/split1-test.json", "shots/split1-2shot-seed0.json")
    base, test, shots = (COCO(outcome.folder / path) for path in paths)
    assert test.cats == shots.cats
    assert base.cats == {key: entry for key, entry in test.cats.items() if entry["name"] not in NOVEL}
    original = COCO(scene_data / "annotations/instances_train.json")
    assert len(base.anns) == len(original.getAnnIds(catIds=list(base.cats)))
    assert len(test.anns) == len(plan.data.test.objects)
    for subset, document in (("train", base), ("test", test)):
        assert all((scene_data / subset / image["file_name"]).is_file() for image in document.imgs.values())

    path = write_perfect_detections(outcome.folder / paths[1], tmp_path / "found.json")
    fsodbench.import_detections(outcome.folder, path, label="other", shots=2, seed=0)
    run_study(study, outcome.folder, data=scene_data)
    assert [run.method for run in Results(outcome.folder).list_current_runs()] == ["other"]


def test_exports_have_the_category_ids_of_the_test_set(root, tmp_path):
    path = root / "UODD/annotations/test.json"
    document = json.loads(path.read_text())
    reverse_category_ids(document)
    path.write_text(json.dumps(document))
    study = make_study(methods=[], shots=[1], seeds=[0], dataset={"name": "uodd", "novel": ["kelp"]})
    _, outcome = run_study(study, tmp_path / "out", data=root / "UODD")
    expected = {entry["id"]: entry["name"] for entry in document["categories"]}
    for name in ("shots/split1-1shot-seed0.json", "sets/split1-base.json"):
        categories = json.loads((outcome.folder / name).read_text())["categories"]
        assert {entry["id"]: entry["name"] for entry in categories}.items() <= expected.items()

    # A stored list that differs only in its category ids holds the same shots.
    shots_path = outcome.folder / "shots/split1-1shot-seed0.json"
    stored = json.loads(shots_path.read_text())
    reverse_category_ids(stored)
    shots_path.write_text(json.dumps(stored))
    detections = write_perfect_detections(outcome.folder / "sets/split1-test.json", tmp_path / "found.json")
    fsodbench.import_detections(outcome.folder, detections, label="other")
    run_study(study, outcome.folder, data=root / "UODD")
    assert [run.method for run in Results(outcome.folder).list_current_runs()] == ["other"]


def test_load_results_finds_and_names_the_datasets_of_a_suite(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    study = make_study(name="mini", suite=SUITE, methods=[], shots=[1], seeds=[0])
    for member in fsodbench.run_suite(study, root, quiet=True).outcomes.values():
        path = write_perfect_detections(member.folder / "sets/split1-test.json", tmp_path / "found.json")
        fsodbench.import_detections(member.folder, path, label="perfect")
    assert set(fsodbench.load_results()["study"]) == {"mini/uodd", "mini/deepfish"}
    assert set(fsodbench.load_results("mini/uodd")["study"]) == {"mini/uodd"}
    with pytest.raises(UserError, match="did you mean 'mini/uodd'"):
        fsodbench.load_results("mini")


def test_study_without_methods_validates_its_shots(root):
    with pytest.raises(UserError, match="no 7-shot file"):
        fsodbench.plan_study(make_study(methods=[], shots=[7]), root / "UODD")


@pytest.mark.parametrize("name", ["rf100-vl", "odinw-13"])
def test_shipped_roboflow_suite_reads_its_layout(root, tmp_path, name):
    directory = tmp_path / name / "pothole"
    for subset, stem in (("train", "3_shot"), ("test", "test")):
        shutil.copytree(root / "UODD" / subset, directory / subset)
        write_coco_file(directory / subset / "_annotations.coco.json", LABELS[stem])
        if name == "odinw-13":  # Several COCO files describe each split.
            write_coco_file(directory / subset / "annotations_without_background.json", LABELS[stem])
            write_coco_file(directory / "train/fewshot_train_shot1_seed3.json", LABELS["1_shot"])
    options = {"recipe": "tiny", "methods": ["tfa"], "shots": [10], "seeds": [0]}
    plan = fsodbench.plan_study(name, directory.parent, dataset="pothole", **options)
    (run_jobs,) = plan.runs.values()
    assert (len(run_jobs.inference.shots.images.objects), len(plan.data.test.objects)) == (5, 3)
    assert plan.suite.size == {"rf100-vl": 100, "odinw-13": 13}[name]


def test_cd_fsod_has_six_targets():
    assert len(read_study("cd-fsod")[0].list_suite_datasets()) == 6
