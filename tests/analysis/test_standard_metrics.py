"""AP75, AR and the combined groups in `score`, stored runs, `rescore` and `compare`; in-memory input."""

import json
import shutil
from statistics import harmonic_mean

import numpy as np
import pytest
from detection_cases import (
    GROUPS,
    PROTOCOL,
    make_image_set,
    make_perfect_detections,
    make_results,
    sample_detections,
    sample_truth,
    write_coco_file,
)

import fsodbench
from fsodbench.analysis.compare import write_paired_differences
from fsodbench.analysis.metrics.matching import Convention, match_detections
from fsodbench.analysis.metrics.recall import compute_weighted_recall
from fsodbench.analysis.metrics.scores import score_run
from fsodbench.analysis.metrics.standard_metrics import METRICS
from fsodbench.data.export.writers import build_coco_document
from fsodbench.errors import DataError, UserError
from fsodbench.types import Detections, Objects

CELL_COLUMNS = ["group", "size", "metric"]


@pytest.fixture
def case():
    rng = np.random.default_rng(0)
    truth = sample_truth(rng)
    return truth, sample_detections(rng, truth)


def test_recall_limits_apply_to_each_class_in_each_image():
    corners = np.arange(300.0)[:, None] * 20 + [0, 0, 10, 10]
    truth = make_image_set(Objects.of(0, np.arange(300) % 2, corners), ("a", "b"))
    result = fsodbench.score(truth, make_perfect_detections(truth), iou=0.1, cross_check=True)
    assert [result[name] for name in ("ar1", "ar10", "ar100")] == pytest.approx(
        [1 / 150, 10 / 150, 100 / 150]
    )
    assert result["ap"] == pytest.approx(1)
    assert result["cross_check"]["max_difference"] < 1e-9


def test_weighted_recall_counts_each_image_by_its_weight():
    box = [0, 0, 50, 50]
    truth = make_image_set(Objects.of([0, 1], 0, [box, box]), images=2)
    matches = match_detections(truth, Detections.of([0], [0], [box], [1]), Convention())
    recall = compute_weighted_recall(matches, np.array([[3, 0, 0], [1, 2, 0]]))[0, 0, -1]
    np.testing.assert_array_equal(recall, [3 / 4, 0, np.nan])


def test_combined_groups_are_the_class_mean_and_the_harmonic_mean(case):
    result = fsodbench.score(*case, novel=["cat"])
    for metric in METRICS:
        base, novel = (result["groups"][name][metric] for name in ("base", "novel"))
        assert result[metric] == pytest.approx((3 * base + novel) / 4)
        assert result["harmonic"][metric] == pytest.approx(harmonic_mean([base, novel]))
    assert "harmonic" not in fsodbench.score(*case)


def test_harmonic_mean_is_zero_without_detections_and_nan_without_objects():
    truth = make_image_set(Objects.of(0, [0, 1, 0], [[0, 0, 9, 9]] * 2 + [[0, 0, 200, 200]]), ("a", "b"))
    sizes = fsodbench.score(truth, [], novel=["b"])["harmonic"]["sizes"]
    assert (sizes["small"]["ap"], sizes["small"]["objects"]) == (0, 1)
    assert np.isnan(sizes["large"]["ap"]) and sizes["large"]["objects"] == 0


def test_stored_and_rescored_rows_equal_those_of_score(case):
    options = {"rule": "voc07", "max_detections": 100, "novel": GROUPS["novel"]}
    result = fsodbench.score(*case, **options)
    expected = {
        (group_name, size, metric): values[metric]
        for group_name, group in (result["groups"] | {"all": result, "harmonic": result["harmonic"]}).items()
        for size, values in ({"all": group} | group["sizes"]).items()
        for metric in METRICS
    }
    rescored = fsodbench.rescore_files(*case, **options).query("convention == 'as scored'")
    for table in (score_run(*case, PROTOCOL, GROUPS).groups, rescored):
        assert table.set_index(CELL_COLUMNS)["value"].to_dict() == pytest.approx(expected)


def test_run_without_base_classes_has_no_combined_groups(case):
    scores = score_run(*case, PROTOCOL, {"base": (), "novel": case[0].classes})
    assert set(scores.groups["group"]) == {"base", "novel"}


@pytest.mark.parametrize(("metric", "combined"), [("ap75", False), ("ar10", True), ("ap", True)])
def test_study_comparison_equals_the_difference_of_stored_scores(results, metric, combined):
    rows = fsodbench.compare(results.directory, "good", "poor", metric=metric, combined=combined)
    means = results.read_table("scores").groupby(["method", *CELL_COLUMNS])["value"].mean()
    expected = (means["good"] - means["poor"])[list(rows[CELL_COLUMNS].itertuples(index=False, name=None))]
    np.testing.assert_allclose(rows["difference"], expected)
    assert set(rows["group"]) == ({"all", "harmonic"} if combined else {"base", "novel"})
    assert set(rows["scope"]) == {"for these base models"}
    assert (rows["bootstrap_variance"] > 0).all()


def test_file_comparison_of_combined_groups(case, tmp_path, run_cli):
    truth, detections = case
    tables = truth.objects, detections, detections[::2]
    files = [write_coco_file(tmp_path / f"{index}.json", truth, rows) for index, rows in enumerate(tables)]
    options = ("--metric", "ar100", "--combined", "--json")
    rows = json.loads(run_cli("compare", *files, "--novel", "cat", *options)[1])
    row = next(row for row in rows if row["group"] == "harmonic")
    first, second = (
        fsodbench.score(truth, table, novel=["cat"])["harmonic"]["ar100"] for table in tables[1:]
    )
    assert 0 < row["low"] < row["difference"] == pytest.approx(first - second)
    assert "needs both base and novel" in run_cli("compare", *files, *options)[2]
    assert all(word in run_cli("score", *files[:2], "--novel", "cat")[1] for word in ("AR100", "harmonic"))


def test_results_of_an_earlier_version_compare_and_rescore(tmp_path):
    results = make_results(tmp_path, {"a": 0.9, "b": 0.3}, (0, 1))
    scores = results.read_table("scores")
    results.write_table("scores", scores.query("metric in ('ap50', 'ap') and group in ('base', 'novel')"))
    write_paired_differences(results)
    query = "method == 'a' and group == 'harmonic' and size == 'all' and metric == 'ap75'"
    rescored = fsodbench.rescore(tmp_path, ["a"]).query(f"{query} and convention == 'as scored'")
    assert rescored["value"].item() == pytest.approx(scores.query(query)["value"].mean())
    shutil.rmtree(tmp_path / "detections")
    assert fsodbench.compare(tmp_path, "a", "b")["difference"].min() > 0
    with pytest.raises(UserError, match="repeat `fsodbench run`"):
        fsodbench.compare(tmp_path, "a", "b", metric="ap75")


def test_dicts_and_lists_score_like_their_files(case, tmp_path):
    truth, detections = case
    tables = truth.objects, detections
    files = [write_coco_file(tmp_path / f"{index}.json", truth, rows) for index, rows in enumerate(tables)]
    truth_document, detection_document = (build_coco_document(truth, rows, {}) for rows in tables)
    rows = [
        row | {"bbox": np.array(row["bbox"]), "image_id": np.int64(row["image_id"])}
        for row in detection_document["annotations"]
    ]
    expected = fsodbench.score(*files)
    assert fsodbench.score(truth_document, rows) == expected
    assert fsodbench.score(files[0], detection_document) == expected
    differences = fsodbench.compare_files(truth_document, rows, files[1])
    assert (set(differences["method"]), set(differences["difference"])) == ({"method"}, {0})


@pytest.mark.parametrize(
    ("truth_override", "row_override", "message"),
    [
        ({}, {"score": np.nan}, "`detections`, detection 1 of 1: Its box or score is NaN"),
        ({}, {"bbox": {1, 2}}, "`detections` must be .* type set"),
        ({"images": 3}, {}, "^`truth` does not match"),
        (None, {}, "`truth` must be a path, or a COCO dict"),
    ],
)
def test_invalid_in_memory_input_names_its_argument(case, truth_override, row_override, message):
    document = build_coco_document(case[0], case[0].objects, {})
    row = {"image_id": 1, "category_id": 1, "bbox": [0, 0, 5, 5], "score": 1} | row_override
    with pytest.raises(DataError, match=message):
        fsodbench.score([] if truth_override is None else document | truth_override, [row])


def test_report_tabulates_the_added_metrics_and_groups(tmp_path):
    write_paired_differences(make_results(tmp_path, {"a": 0.9, "b": 0.3}, (0, 1)))
    fsodbench.write_report(tmp_path)
    for metric in ("ap75", "ar100"):
        assert "harmonic" in (tmp_path / "tables" / f"{metric}.csv").read_text(encoding="utf-8")
