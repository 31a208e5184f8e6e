"""The `mmdet` commands, against the real MMDetection. `make test-mmdet` builds its environment."""

import json
import os
import subprocess

import numpy as np
import pandas as pd
import pytest
import torch
from checkout import ROOT
from miniatures import write_miniature
from mmdet_environment import MMDET_PYTHON
from tiny import write_study

pytestmark = pytest.mark.mmdet
PYTHON_OPTION = ["--python", MMDET_PYTHON]


@pytest.fixture(scope="module")
def voc_directory(tmp_path_factory):
    return write_miniature("voc", tmp_path_factory.mktemp("data") / "voc")


@pytest.fixture(scope="module")
def image_path(voc_directory):
    return voc_directory / "VOCdevkit/VOC2007/JPEGImages/000001.jpg"


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory, image_path):
    directory = tmp_path_factory.mktemp("models")
    subprocess.run([MMDET_PYTHON, ROOT / "tests/mmdet_reference.py", directory, image_path], check=True)
    return directory


@pytest.fixture
def get_model(model_directory):
    return lambda name: (model_directory / f"{name}.py", model_directory / f"{name}.pth")


@pytest.fixture
def expected(model_directory):
    return json.loads((model_directory / "expected.json").read_text())


def run_predict(run_cli, model, images, out, *options):
    arguments = [*model, images, "-o", out, "--json", *PYTHON_OPTION, *options]
    status, output, errors = run_cli("mmdet", "predict", *arguments)
    assert status == 0, errors
    assert json.loads(output)["unused_keys"] == []
    return json.loads(out.read_text())


@pytest.mark.parametrize(
    ("name", "reference", "offset_px"),
    [("faster_rcnn", "faster_rcnn", 0), ("fcos", "fcos", 0), ("voc_faster_rcnn", "faster_rcnn", 1)],
)
def test_detections_equal_mmdet_inference_plus_the_voc_reader_offset(
    run_cli, tmp_path, image_path, get_model, expected, name, reference, offset_px
):
    document = run_predict(run_cli, get_model(name), image_path, tmp_path / "detections.json")
    detections = pd.DataFrame(document["annotations"])
    expected = expected[reference]
    names = {category["id"]: category["name"] for category in document["categories"]}
    assert len(detections) == 10
    assert detections["category_id"].map(names).tolist() == expected["classes"]
    corners = np.array(detections["bbox"].tolist()).reshape(-1, 2, 2).cumsum(axis=1).reshape(-1, 4)
    np.testing.assert_allclose(corners, np.add(expected["boxes"], offset_px), atol=1e-3)
    np.testing.assert_allclose(detections["score"], expected["scores"], atol=1e-6)


def test_model_is_scored_imported_and_profiled_in_a_study(run_cli, tmp_path, voc_directory, get_model):
    dataset = {"name": "voc", "path": str(voc_directory), "novel": ["bird"], "base": ["cat", "dog"]}
    study = write_study(tmp_path / "study.toml", dataset=dataset)
    results = tmp_path / "results"
    model = get_model("faster_rcnn")
    detections = tmp_path / "detections.json"
    profile = [
        "mmdet",
        "profile",
        *model,
        voc_directory,
        "--subset",
        "test",
        "--study",
        results,
        "--label",
        "frcnn",
    ]
    profile += PYTHON_OPTION
    assert len(run_predict(run_cli, model, voc_directory, detections, "--subset", "test")["images"]) == 2
    assert run_cli("run", study, "--out", results, "--workers", 1, "--threads", 1)[0] == 0
    assert "Run `fsodbench import` first" in run_cli(*profile)[2]
    for command in (
        ["score", voc_directory, detections, "--subset", "test"],
        ["import", results, detections, "--label", "frcnn", "--shots", 2, "--seed", 0],
        profile,
        profile,
        ["report", results],
    ):
        status, _, errors = run_cli(*command)
        assert status == 0, errors
    cost = pd.read_csv(results / "cost.csv").set_index("method")
    assert list(cost.index) == ["meta_rcnn", "frcnn"]
    assert cost.loc["frcnn", ["classes", "height", "width", "proposals"]].tolist() == [3, 64, 64, 20]
    assert cost.loc["frcnn", "threads"] == cost.loc["meta_rcnn", "threads"]
    assert pd.notna(cost.loc["frcnn", "latency_ms"]) == cost.loc["frcnn", "timed_alone"]
    assert "frcnn (imported)" in (results / "tables/cost.md").read_text()


def test_parameters_and_macs_agree_with_mmengine(run_cli, image_path, get_model, expected):
    status, output, errors = run_cli(
        "mmdet", "profile", *get_model("fcos"), image_path, "--json", *PYTHON_OPTION
    )
    assert (status, errors) == (0, "")
    row = json.loads(output)
    assert row["params_total"] == expected["fcos"]["parameter_count"]
    assert row["gmacs"] == pytest.approx(expected["fcos"]["macs"] / 1e9)
    assert row["peak_memory_mb"] > 4 * row["params_total"] / 2**20
    assert 0 < row["latency_ms"] <= row["latency_p95_ms"]


class CallsFunctionOnUnpickling:
    def __reduce__(self):
        return os.getcwd, ()


def test_mismatched_config_checkpoint_or_classes_are_rejected(run_cli, tmp_path, image_path, get_model):
    config, checkpoint = get_model("unnamed_fcos")
    other_config, other_checkpoint = get_model("faster_rcnn")
    (invalid_config := tmp_path / "broken.py").write_text("model = dict(type='Nothing')")
    torch.save(
        {"state_dict": {}, "meta": CallsFunctionOnUnpickling()}, unsafe_checkpoint := tmp_path / "unsafe.pth"
    )
    for arguments, message in (
        ([config, checkpoint], "does not name its classes"),
        ([config, checkpoint, "--classes", "a,b"], "has 3 classes but 2 names"),
        ([config, checkpoint, "--device", "cuda:99"], "There is no device 'cuda:99'"),
        ([config, other_checkpoint], "does not fit"),
        ([other_checkpoint, other_config], "give the .py file first"),
        ([invalid_config, checkpoint], "MMDetection cannot use"),
        ([config, unsafe_checkpoint], "unsafe.pth"),
    ):
        status, _, errors = run_cli(
            "mmdet", "predict", *arguments, image_path, "-o", tmp_path / "detections.json", *PYTHON_OPTION
        )
        assert status == 2
        assert message in errors
    named = run_predict(
        run_cli, (config, checkpoint), image_path, tmp_path / "detections.json", "--classes", "a, b, c"
    )
    assert [category["name"] for category in named["categories"]] == ["a", "b", "c"]
