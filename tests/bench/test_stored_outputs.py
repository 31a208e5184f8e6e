"""What a run stores beside its scores: rounded detections, repeats, pre-training and query overlap."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from runner_cases import run_study, write_scene_study

import fsodbench
from fsodbench.analysis.metrics.scores import score_run
from fsodbench.analysis.storage.parquet import load_detections, round_detections, save_detections
from fsodbench.analysis.storage.results import Results
from fsodbench.bench.attention.query_overlap import compute_overlap
from fsodbench.bench.planning import request
from fsodbench.bench.planning.plan import plan_study
from fsodbench.types import Detections

REPEAT = {"name": "ffa", "label": "again", "reseed": 1}


def generate_detections(count=20_000):
    rng = np.random.default_rng(0)
    corner = rng.uniform(0, 300, (count, 2))
    sides = np.exp(rng.uniform(1, 6, (count, 2)))
    score = 1 / (1 + np.exp(-rng.normal(0, 4, count)))
    return Detections.of(np.arange(count) // 50, np.arange(count) % 7, np.c_[corner, corner + sides], score)


def test_rounding_error_is_relative_to_box_size_and_preserves_score_order():
    exact = generate_detections()
    rounded = round_detections(exact)
    sides = np.tile(exact.boxes[:, 2:] - exact.boxes[:, :2], 2)
    assert (abs(rounded.boxes - exact.boxes) <= np.minimum(0.5, sides / 128)).all()
    assert (np.diff(rounded.score[np.argsort(exact.score)]) >= 0).all()
    assert (abs(rounded.score - exact.score) <= np.minimum(exact.score, 1 - exact.score) / 1024 + 3e-8).all()


def test_detections_round_trip_exactly_and_rounding_reduces_file_size(tmp_path):
    sizes = []
    for detections in (
        generate_detections(),
        round_detections(generate_detections()),
        round_detections(Detections.of()),
    ):
        save_detections(path := tmp_path / "detections.parquet", detections)
        for name, column in vars(load_detections(path)).items():
            np.testing.assert_array_equal(column, getattr(detections, name), strict=True)
        sizes.append(path.stat().st_size)
    assert sizes[1] < sizes[0] / 3


def test_overlap_is_one_for_identical_maps_and_zero_for_disjoint_ones():
    peaks = torch.eye(4).view(1, 4, 2, 2)
    assert compute_overlap(peaks) == (0, 0.25)
    assert compute_overlap(peaks[:, [0, 0]]) == (1, 0.25)
    assert compute_overlap(torch.ones(2, 3, 2, 2)) == (1, 1)
    assert compute_overlap(torch.tensor([[[[0.5, 0.5, 0, 0]], [[0, 0.5, 0.5, 0]]]])) == (0.5, 0.5)


def test_reseed_retrains_on_the_same_shots_and_each_run_stores_query_overlap(scene_data, tmp_path):
    single_method_plan = plan_study(
        write_scene_study(tmp_path, scene_data, methods=["ffa"]), precision="fp32"
    )
    plan, outcome = run_study(write_scene_study(tmp_path, scene_data, methods=["ffa", REPEAT, "tfa"]))
    (first, repeat, _) = plan.runs.values()
    results = Results(outcome.folder)
    assert [job.key for job in first.scored] == [
        job.key for job in next(iter(single_method_plan.runs.values())).scored
    ]
    assert first.trainings[0].key != repeat.trainings[0].key
    assert first.last_training.task.spec.data is repeat.last_training.task.spec.data
    assert results.info.repeats == {"again": "ffa"}
    assert {label: variant.method for label, variant in results.info.variants.items()} == {"again": "ffa"}
    assert len({results.read_detections(run).score.tobytes() for run in results.list_runs()}) == 3

    classes = results.read_truth(split := results.list_runs()[0].split).classes
    overlaps = results.read_table("query_overlap").groupby("method")["class"].agg(tuple)
    assert overlaps.to_dict() == {"again": classes, "ffa": classes}
    for stored in results.list_runs():
        scores = score_run(
            results.read_truth(split),
            results.read_detections(stored),
            plan.protocol,
            results.info.splits[split],
        )
        rows = results.read_table("scores").query("method == @stored.method")
        np.testing.assert_allclose(rows["value"], scores.groups["value"], rtol=1e-11)


def test_additional_pretraining_is_recorded_per_method(scene_data, tmp_path, monkeypatch):
    def add_pretraining(variant, *arguments, resolve=request.resolve_variant):
        extra_models = ("extra",) * (variant.label == "pretrained")
        return replace(
            resolved := resolve(variant, *arguments), pretraining=resolved.pretraining + extra_models
        )

    monkeypatch.setattr(request, "resolve_variant", add_pretraining)
    out = tmp_path / "out"
    pretrained = {"name": "meta_rcnn", "label": "pretrained"}
    for methods in (["meta_rcnn"], ["meta_rcnn", pretrained], ["meta_rcnn"]):
        assert (
            run_study(write_scene_study(tmp_path, scene_data, methods=methods))[0].protocol.pretraining
            == "none"
        )
    rows = fsodbench.load_results(out).groupby("method")["pretraining"].first()
    assert rows.to_dict() == {"meta_rcnn": "none", "pretrained": "none and extra"}
    assert "unlike pre-training" in fsodbench.compare(out, "pretrained", "meta_rcnn")["scope"][0]
    with pytest.raises(fsodbench.errors.UserError, match="`pretraining` is"):
        fsodbench.compare(out, "pretrained", "meta_rcnn", against=out)


def test_method_added_by_option_remains_in_study_json(scene_data, tmp_path):
    study = write_scene_study(tmp_path, scene_data, methods=["meta_rcnn"])
    run_study(study, methods=["tfa"])
    run_study(study)
    assert json.loads((tmp_path / "out" / "study.json").read_bytes())["methods"] == ["meta_rcnn", "tfa"]


def test_method_order_changes_only_when_a_run_includes_all_methods(scene_data, tmp_path):
    study = write_scene_study(tmp_path, scene_data, methods=["meta_rcnn"])

    def run_and_get_order(*methods):
        run_study(study, methods=methods)
        return Results(tmp_path / "out").info.methods

    assert run_and_get_order("tfa") == ("meta_rcnn", "tfa")
    assert run_and_get_order("ffa") == ("meta_rcnn", "tfa", "ffa")
    assert run_and_get_order() == ("meta_rcnn", "tfa", "ffa")
    assert run_and_get_order("ffa", "tfa") == ("meta_rcnn", "ffa", "tfa")
