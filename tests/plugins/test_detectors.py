"""Plug-in detectors: a training-free one, subclasses of R-CNN, and a wrapper around an external model."""

import ast

import numpy as np
import pandas as pd
import pytest
from plugin_cases import (
    BASE_CLASSES,
    NOVEL_CLASSES,
    PLUGINS,
    TRAINING_FREE_TEMPLATE,
    list_failed_checks,
    make_variant,
    run_methods,
)
from safetensors.torch import load_file

import fsodbench
from fsodbench.data.scenes import write_scenes

CLASSES = (*BASE_CLASSES, *NOVEL_CLASSES)


@pytest.fixture(scope="module")
def study(run_module_study):
    return run_module_study(
        [
            "meta_rcnn",
            "trivial",
            "top_detection",
            make_variant("unit_weight", "weighted", detector={"loss_weight": 1.0}),
            make_variant("fewer_samples", "weighted", detector={"loss_weight": 1.0, "samples": 4}),
            "nearest_prototype",
            make_variant("one_window", "nearest_prototype", detector={"window_cells": [5]}),
        ]
    )


@pytest.mark.parametrize("method", ["nearest_prototype", "trivial", "weighted", "open_vocabulary"])
def test_detector_passes_conformance_checks(method):
    assert list_failed_checks(method) == []


def test_training_free_template_is_short_and_uses_only_public_names():
    source = TRAINING_FREE_TEMPLATE.read_text(encoding="utf-8")
    assert len(source.splitlines()) <= 70
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
            assert not any(name.startswith("_") for name in names)
        elif isinstance(node, ast.Attribute) and node.attr.startswith("_") and node.attr != "__init__":
            assert f"def {node.attr}(" in source


@pytest.mark.parametrize("label", ["trivial", "unit_weight"])
def test_equivalent_rcnn_subclass_reproduces_rcnn_detections(study, label):
    expected = study.read_detections("meta_rcnn")
    assert len(expected) > 0
    pd.testing.assert_frame_equal(study.read_detections(label), expected)


def test_subclass_forwards_settings_of_its_base_class(study):
    assert not study.read_detections("fewer_samples").equals(study.read_detections("unit_weight"))


def test_region_cache_does_not_bypass_an_overridden_detect(study):
    assert study.read_detections("top_detection")["image"].tolist() == [0, 1, 2]


def test_inference_setting_of_training_free_detector_reuses_its_only_stage(study):
    (key,) = study.list_training_keys("nearest_prototype")
    assert study.list_training_keys("one_window") == [key]
    assert not study.read_detections("one_window").equals(study.read_detections("nearest_prototype"))


def test_untrained_detectors_get_cost_heatmaps_and_report(tmp_path):
    methods = ["nearest_prototype", "open_vocabulary"]
    study = run_methods(tmp_path, methods, scores_only=False)
    assert set(fsodbench.load_results(study.directory, table="cost")["method"]) == set(methods)
    report = fsodbench.write_report(study.directory).read_text(encoding="utf-8")
    assert all(method in report for method in methods)
    heatmaps = fsodbench.heatmap(
        tmp_path / "study.toml", "test_000000.jpg", "flag", plugins=PLUGINS, device="cpu", precision="fp32"
    )
    assert [(x.method, x.kind) for x in heatmaps.maps] == [(method, "class_score") for method in methods]
    assert all(x.values.max() > 0 for x in heatmaps.maps)


def test_external_model_runs_with_zero_shots_and_gets_class_names(tmp_path):
    study = run_methods(tmp_path, ["open_vocabulary"], shots=[0])
    detections = study.read_detections("open_vocabulary")
    assert len(detections) == 3 * len(CLASSES)
    np.testing.assert_allclose(detections["score"], [len(CLASSES[x]) / 16 for x in detections["label"]])
    assert study.read_stage_weights("open_vocabulary") == [{}]
    scores = fsodbench.load_results(study.directory)
    assert (set(scores["shots"].astype(int)), set(scores["pretraining"])) == ({0}, {"text-model-1"})
    assert run_methods(tmp_path, ["open_vocabulary"], shots=[0]).job_count == 0
    assert fsodbench.write_report(study.directory).is_file()


@pytest.mark.parametrize(
    ("method", "external_module"),
    [("nearest_prototype", "backbone.trunk"), ("open_vocabulary", "text_model")],
)
def test_fitted_model_predicts_and_omits_external_weights(method, external_module, tmp_path, run_cli):
    write_scenes(tmp_path / "data", train_images=8, test_images=1)
    path = tmp_path / "model.safetensors"
    plugins = [word for plugin in PLUGINS for word in ("--plugin", plugin)]
    options = ["--method", method, "--recipe", "tiny", "--classes", "cross,flag", "--shots", 1, *plugins]
    status, _, errors = run_cli("fit", tmp_path / "data", "-o", path, *options)
    assert status == 0, errors
    assert not [name for name in load_file(path) if external_module in name]
    detections = fsodbench.load_detector(path).predict(tmp_path / "data" / "test", quiet=True).to_frame()
    assert set(detections["class"]) == {"cross", "flag"}


@pytest.mark.parametrize("method", ["nearest_prototype", "open_vocabulary"])
def test_untrained_detector_can_be_profiled(method):
    (row,) = fsodbench.profile(method, recipe="tiny", classes=[2], shots=[1], repeats=1, plugins=PLUGINS)
    assert row["gmacs"] > 0
    assert row["params_total"] > 0
