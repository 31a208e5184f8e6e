"""The failure explorer's tables, against pycocotools, the error analysis and cases checked by hand."""

import contextlib
import io

import numpy as np
import pandas as pd
import pytest
from detection_cases import CLASSES, make_image_set, make_results, sample_detections, sample_truth
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import fsodbench
from fsodbench.analysis.failures.analysis import MethodOutput, build_analysis
from fsodbench.analysis.metrics.matching import Convention
from fsodbench.analysis.storage.results import Run
from fsodbench.data.export.writers import build_coco_document
from fsodbench.errors import UserError
from fsodbench.types import Detections, Objects


def sample_case(seed):
    """Coarse coordinates and scores give ties in both IoU and score."""
    rng = np.random.default_rng(seed)
    options = {"grid": int(rng.choice([1, 16, 32])), "extent_px": 130}
    truth = sample_truth(rng, images=6, objects=70, crowd=0.1, **options)
    return truth, sample_detections(rng, truth, false_positives=60, score_steps=12, **options)


def evaluate_with_pycocotools(truth, detections, max_detections):
    with contextlib.redirect_stdout(io.StringIO()):
        reference = COCO()
        reference.dataset = build_coco_document(truth, truth.objects, {})
        reference.createIndex()
        results = reference.loadRes(build_coco_document(truth, detections, {})["annotations"])
        evaluation = COCOeval(reference, results, "bbox")
        parameters = evaluation.params
        parameters.iouThrs, parameters.maxDets = np.array([0.5]), [max_detections]
        parameters.areaRng, parameters.areaRngLbl = [[0, 1e10]], ["all"]
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation


@pytest.mark.parametrize("seed", range(25))
def test_hits_misses_false_positives_and_curves_agree_with_pycocotools(seed):
    truth, detections = sample_case(seed)
    max_detections = 4 if seed % 3 else 100
    evaluation = evaluate_with_pycocotools(truth, detections, max_detections)
    expected_hits, expected_misses, expected_false_positives = {}, set(), set()
    for entry in filter(None, evaluation.evalImgs):  # Ids are row indices plus one.
        for object_id, match, is_ignored in zip(
            entry["gtIds"], entry["gtMatches"][0], entry["gtIgnore"], strict=True
        ):
            if not is_ignored and match:
                expected_hits[object_id - 1] = match - 1
            elif not is_ignored:
                expected_misses.add(object_id - 1)
        is_false = (entry["dtMatches"][0] == 0) & ~entry["dtIgnore"][0]
        expected_false_positives.update((np.array(entry["dtIds"], int)[is_false] - 1).tolist())

    analysis = fsodbench.analyse_errors(truth, detections, max_detections=max_detections)
    rows = analysis.objects
    hits = rows.query("outcome == 'hit'")
    assert expected_hits and expected_misses and expected_false_positives
    assert dict(zip(hits["object_index"], hits["detection_index"], strict=True)) == expected_hits
    assert (
        set(rows.query("kind == 'object' and outcome not in ['hit', 'ignored']")["object_index"])
        == expected_misses
    )
    assert sorted(rows.query("kind == 'false_positive'")["detection_index"]) == sorted(
        expected_false_positives
    )
    assert (hits["iou"] >= 0.5).all()
    expected_precision = evaluation.eval["precision"][0, :, :, 0, 0].T.ravel()
    np.testing.assert_allclose(analysis.precision_recall["precision"], expected_precision, atol=1e-12)


@pytest.mark.parametrize("rule", ["coco", "voc07"])
def test_counts_agree_with_the_error_analysis(rule):
    rng = np.random.default_rng(0)
    truth = sample_truth(rng, difficult=0.1)
    detections = sample_detections(rng, truth)
    options = {"rule": rule, "size_rule": "box"}
    analysis = fsodbench.analyse_errors(truth, detections, threshold=0, **options)
    rows = analysis.objects.query("kind == 'false_positive' or outcome == 'missed'")
    scores = fsodbench.score(truth, detections, errors=True, **options)
    for error in scores["errors"]:
        if error["size"] == "all":
            assert analysis.class_errors[error["error"]].sum() == error["count"] > 0
        else:
            assert ((rows["outcome"] == error["error"]) & (rows["size"] == error["size"])).sum() == error[
                "count"
            ]
    assert analysis.class_errors["ap50"].mean() == pytest.approx(scores["ap50"])
    row_sums = analysis.confusion.groupby("class")["count"].sum()
    assert row_sums.to_dict() == {name: values["objects"] for name, values in scores["per_class"].items()}


@pytest.fixture
def small_case():
    """Five cats of 20 px in a row, one 100 px dog, and a detection of each outcome."""
    boxes = [[100 * index, 0, 100 * index + 20, 20] for index in range(5)] + [[0, 200, 100, 300]]
    objects = Objects.of(0, [0, 0, 0, 0, 0, 1], boxes, difficult=[0, 0, 0, 0, 1, 0])
    rows = [
        (0, boxes[0], 0.9),
        (0, boxes[0], 0.8),
        (1, boxes[1], 0.7),
        (0, [200, 0, 205, 20], 0.6),
        (1, [500, 500, 550, 550], 0.5),
        (1, boxes[5], 0.1),
    ]
    return make_image_set(objects, ("cat", "dog")), Detections.of([0] * 6, *zip(*rows, strict=True))


def list_rows(table, columns):
    return list(table[columns].astype(object).where(table[columns].notna(), None).itertuples(False, None))


def test_each_outcome_in_a_case_checked_by_hand(small_case):
    rows = fsodbench.analyse_errors(*small_case).objects
    assert list_rows(rows, ["kind", "class", "size", "x1", "outcome", "iou", "score", "confused_with"]) == [
        ("object", "cat", "small", 0, "hit", 1, 0.9, None),
        ("object", "cat", "small", 100, "wrong_class", 1, 0.7, "dog"),
        ("object", "cat", "small", 200, "poor_box", 0.25, 0.6, None),
        ("object", "cat", "small", 300, "missed", None, None, None),
        ("object", "cat", "small", 400, "ignored", None, None, None),
        ("object", "dog", "large", 0, "hit", 1, 0.1, None),
        ("false_positive", "cat", "small", 0, "duplicate", 1, 0.8, None),
        ("false_positive", "dog", "small", 100, "wrong_class", 1, 0.7, "cat"),
        ("false_positive", "cat", "small", 200, "poor_box", 0.25, 0.6, None),
        ("false_positive", "dog", "medium", 500, "background", None, 0.5, None),
    ]


def test_threshold_applies_to_the_confusion_matrix_and_class_errors(small_case):
    analysis = fsodbench.analyse_errors(*small_case, threshold=0.3)
    assert set(list_rows(analysis.confusion, ["class", "predicted_class", "count"])) == {
        ("cat", "cat", 1),
        ("cat", "dog", 1),
        ("cat", None, 2),
        ("dog", None, 1),
        (None, "dog", 1),
    }
    columns = ["class", "objects", "hit", "missed", "wrong_class", "poor_box", "duplicate", "background"]
    assert list_rows(analysis.class_errors, columns) == [
        ("cat", 4, 1, 1, 0, 1, 1, 0),
        ("dog", 1, 0, 1, 1, 0, 0, 1),
    ]


def test_recall_separates_missing_proposals_from_wrong_classes(small_case):
    truth, detections = small_case
    proposals = Detections.of([0] * 3, [0] * 3, truth.objects.boxes[:3], [0] * 3)
    outputs = {"a": MethodOutput(detections, proposals)}
    recall = build_analysis("", truth, Convention(), outputs, None, []).proposal_recall
    assert list_rows(recall.query("size == 'small'"), ["stage", "recall", "objects"]) == [
        ("proposals", 0.75, 4),
        ("any_class", 0.5, 4),
        ("hit", 0.25, 4),
    ]
    assert recall.query("size == 'medium'")["recall"].isna().all()


def test_load_results_gives_a_studys_objects_and_detections(tmp_path):
    results = make_results(tmp_path / "study", {"a": 0.8, "b": 0.3}, seeds=(0, 1))
    objects = fsodbench.load_results(results.directory, "objects")
    hit_counts = objects.query("outcome == 'hit'").groupby(["method", "seed"]).size()
    assert len(hit_counts) == 4 and hit_counts["a"].min() > hit_counts["b"].max()

    actual = fsodbench.load_results(results.directory, "detections", method="b", seed=1)
    expected = results.read_detections(Run("b", "1", 5, 1, 0))
    assert actual["class"].tolist() == [CLASSES[label] for label in expected.label]
    np.testing.assert_array_equal(actual[["x1", "y1", "x2", "y2"]], expected.boxes)
    for selection, message in [({"seed": 7}, "no current run"), ({"methods": "a"}, "did you mean 'method'")]:
        with pytest.raises(UserError, match=message):
            fsodbench.load_results(results.directory, "objects", **selection)
    with pytest.raises(UserError, match="`method` selects only"):
        fsodbench.load_results(results.directory, method="a")


def test_written_tables_load_unchanged_and_hold_no_formula(tmp_path, run_cli, monkeypatch):
    monkeypatch.setattr("fsodbench.reports.explorer.build._PLOTS", {})  # Figures take seconds.
    results = make_results(tmp_path / "study", {"a": 0.8}, seeds=(0,))
    status, output, _ = run_cli("errors", results.directory, "a", "-o", tmp_path / "errors")
    assert status == 0 and "60 image files were not found" in output
    assert '"=SUM' not in (tmp_path / "errors/objects.csv").read_text()
    with pytest.raises(UserError, match="Unknown table 'scores'"):
        fsodbench.load_results(tmp_path / "errors")
    for table in ("objects", "detections"):
        expected = fsodbench.load_results(results.directory, table).drop(columns=["split", "shots", "seed"])
        pd.testing.assert_frame_equal(
            fsodbench.load_results(tmp_path / "errors", table), expected, check_dtype=False
        )
