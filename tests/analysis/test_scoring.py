"""`fsodbench score` on COCO JSON, `comp4` text and arrays."""

import json
import math
import subprocess
import sys

import numpy as np
import pytest
from detection_cases import make_image_set, make_perfect_detections, sample_detections, sample_truth

import fsodbench
from fsodbench.analysis.metrics.ranking import argsort_scores
from fsodbench.analysis.metrics.sizes import resolve_size_bins
from fsodbench.errors import UserError
from fsodbench.types import Detections, Objects


def make_annotation(image=1, category=1, bbox=(10, 10, 50, 50), **extra_fields):
    return {"image_id": image, "category_id": category, "bbox": list(bbox), **extra_fields}


def make_coco_truth(annotations, images=(1,), categories=((1, "cat"),)):
    return {
        "images": [
            {"id": i, "file_name": f"image {n}.jpg", "width": 999, "height": 999}
            for n, i in enumerate(images)
        ],
        "categories": [{"id": i, "name": name} for i, name in categories],
        "annotations": annotations,
    }


@pytest.fixture
def run_score(run_cli, tmp_path):
    """Score against a COCO truth. The function returns the JSON result, or the error message."""

    def run_score(truth, detections, *options):
        (tmp_path / "truth.json").write_text(json.dumps(truth))
        path = tmp_path / "detections.json"
        if isinstance(detections, dict) and "annotations" not in detections:
            (path := tmp_path / "comp4").mkdir(exist_ok=True)
            for name, text in detections.items():
                (path / name).write_bytes(text.encode())
        else:
            path.write_bytes(detections if isinstance(detections, bytes) else json.dumps(detections).encode())
        status, stdout, stderr = run_cli("score", tmp_path / "truth.json", path, "--json", *options)
        assert status == (2 if stderr else 0)
        return stderr or json.loads(stdout)

    return run_score


def add_scores(rows):
    return [row | {"score": 0.9} for row in rows]


@pytest.mark.parametrize("ids", [(0, 1), (5, 5)])
def test_annotation_ids_never_affect_matching(run_score, ids):
    rows = [make_annotation(id=ids[0]), make_annotation(bbox=(200, 200, 40, 40), id=ids[1])]
    result = run_score(make_coco_truth(rows), add_scores(rows), "--cross-check")
    assert result["ap"] == 1
    assert result["cross_check"]["ap"] == pytest.approx(1)


def test_detection_limit_is_disabled_when_truth_exceeds_it(run_score):
    rows = [make_annotation(bbox=(20 * (i % 20), 20 * (i // 20), 15, 15)) for i in range(300)]
    result = run_score(make_coco_truth(rows), add_scores(rows))
    assert (result["ap"], result["protocol"]["max_detections"]) == (1, None)
    assert "No cap" in result["notes"][-1]
    assert run_score(make_coco_truth(rows), add_scores(rows), "--max-detections", 100)["ap"] == pytest.approx(
        34 / 101
    )
    assert run_score(make_coco_truth(rows[:100]), add_scores(rows[:100]))["protocol"]["max_detections"] == 100


@pytest.mark.parametrize("rule", ["coco", "voc07", "voc"])
def test_no_detections_score_zero_and_an_empty_bin_is_null(run_score, rule):
    result = run_score(make_coco_truth([make_annotation()]), [], "--rule", rule, "--errors", "--curve")
    assert (result["ap"], result["ap_medium"], result["ap_small"]) == (0, 0, None)
    assert result["sizes"]["small"]["objects"] == 0


def test_a_class_without_objects_is_not_averaged(run_score):
    result = run_score(
        make_coco_truth([make_annotation()], categories=[(1, "cat"), (2, "dog")]),
        add_scores([make_annotation(), make_annotation(category=2)]),
    )
    assert result["ap"] == 1
    assert result["per_class"].get("dog", {}).get("ap") is None


def test_objects_in_images_without_detections_are_missed(run_score):
    assert (
        run_score(
            make_coco_truth([make_annotation(1), make_annotation(2)], images=(1, 2)),
            add_scores([make_annotation(1)]),
            "--rule",
            "voc",
        )["ap50"]
        == 0.5
    )


def test_size_rule_selects_annotation_area_or_box_area(run_score):
    rows = [make_annotation(bbox=(0, 0, 60, 60), area=500)]
    by_area, by_box = (
        run_score(make_coco_truth(rows), add_scores(rows)),
        run_score(make_coco_truth(rows), add_scores(rows), "--size-rule", "box"),
    )
    assert (by_area["protocol"]["size_rule"], by_area["ap_small"], by_area["ap_medium"]) == ("area", 1, None)
    assert (by_box["protocol"]["size_rule"], by_box["ap_small"], by_box["ap_medium"]) == ("box", None, 1)


def test_ids_are_matched_without_type_conversion(run_score):
    images, categories = ("tile_a", "0001", 1), ((4, "NA"), (7, "1"), (90, "=SUM(A1)"))
    rows = [make_annotation(image, category) for image, (category, _) in zip(images, categories, strict=True)]
    result = run_score(make_coco_truth(rows, images, categories), add_scores(rows[:2]), "--cross-check")
    assert {name: value["ap"] for name, value in result["per_class"].items()} == {
        "NA": 1,
        "1": 1,
        "=SUM(A1)": 0,
    }
    assert result["cross_check"]["max_difference"] < 1e-9
    assert "no image with the id '1'" in run_score(
        make_coco_truth(rows, images, categories), add_scores([make_annotation("1", 4)])
    )


def test_a_coco_file_is_matched_by_names_not_ids(run_score):
    truth = make_coco_truth(
        [make_annotation(1, 1), make_annotation(2, 2, (99, 99, 20, 20))], (1, 2), [(1, "cat"), (2, "dog")]
    )
    detections = make_coco_truth(
        add_scores([make_annotation(2, 2), make_annotation(1, 1, (99, 99, 20, 20))]),
        (2, 1),
        [(1, " Dog"), (2, "cat"), (3, "unused")],
    )
    detections["images"][0]["file_name"] = "C:\\val\\image 0.JPG"
    assert run_score(truth, detections)["ap"] == 1


@pytest.mark.parametrize(
    ("invalid_row", "message"),
    [
        (make_annotation(score=math.nan), "NaN"),
        (make_annotation(bbox=(0, 0, math.inf, 1), score=1), "infinite"),
        (make_annotation(score=None), "score"),
        (make_annotation(), "score"),
        (make_annotation(image=9, score=1), "no image with the id 9"),
        (make_annotation(category=0, score=1), "no class with the id 0"),
        (make_annotation(bbox=(1, 2, 3), score=1), "bbox"),
        (make_annotation(bbox=(9, 9, -3, 4), score=1), "negative"),
        ("text", "object"),
    ],
)
def test_error_identifies_first_invalid_detection(run_score, invalid_row, message):
    error = run_score(
        make_coco_truth([make_annotation()]),
        [*add_scores([make_annotation()] * 5), invalid_row, make_annotation(image=77, score=math.nan)],
    )
    assert "detection 6 of 7" in error
    assert message in error


@pytest.mark.parametrize(
    "content", [b"", b"[{", b"3", b"[" * 100_000, b"\xff\xfe[\x00]\x00", b'{"images": []}']
)
def test_malformed_json_file_is_rejected(run_score, content):
    assert "detections.json" in run_score(make_coco_truth([make_annotation()]), content)


def test_comp4_reader_accepts_bom_crlf_and_subpixel_boxes(run_score):
    truth = make_coco_truth(
        [make_annotation(), make_annotation(category=2)], categories=[(1, "tennis court"), (2, "court")]
    )
    text = "\ufeff\r\nimage 0  0.9\t10 10 60 60 \r\n\r\nimage 0 0 5 5 4.5 9"
    detections = {"comp4_1f-2_det_test_tennis_court.txt": text}
    result = run_score(truth, detections | {"court.txt": ""}, "--rule", "voc07")
    assert [value["ap50"] for value in result["per_class"].values()] == [1, 0]


@pytest.mark.parametrize(
    ("detections", "message"),
    [
        ({"comp4_det_test_cat.txt": "image 0 1 1 1 9 9\n\nimage 0 nan 1 1 9 9"}, "line 3"),
        ({"comp4_det_test_cat.txt": "other 1 1 1 9 9"}, "no image 'other'"),
        ({"comp4_det_test_cat.txt": "1 1 9 9"}, "image score xmin"),
        ({"cat.txt": "val/image 0 1 1 1 9 9\ntrain/image 0 1 1 1 9 9"}, "would both be"),
        ({"comp4_det_test_wild_cat.txt": ""}, "'wild_cat'"),
        ({"comp3_det_test_cat.txt": "", "comp4_det_test_cat.txt": ""}, "keep one"),
    ],
)
def test_invalid_comp4_text_is_rejected(run_score, detections, message):
    assert message in run_score(make_coco_truth([make_annotation()]), detections)


@pytest.mark.parametrize(
    "options",
    [
        ("--rule", "vok"),
        ("--max-detections", 0),
        ("--sizes", "96,32"),
        ("--sizes", "tiny"),
        ("--iou", 50),
        ("--novel", "dog"),
    ],
)
def test_invalid_option_is_rejected(run_score, options):
    assert run_score(make_coco_truth([make_annotation()]), [], *options).startswith("Error: ")


def test_out_of_range_image_index_is_rejected():
    truth = make_image_set(Objects.of([0], [0], [0, 0, 9, 9]))
    with pytest.raises(UserError, match="Detection 2 has an image"):
        fsodbench.score(truth, Detections.of([0, 1], [0, 0], np.ones((2, 4)), [1, 1]))


def test_argsort_scores_equals_numpy_stable_sort():
    rng = np.random.default_rng(0)
    score = rng.choice([0.0, -0.0, 1e-310, 1e300, *rng.normal(size=300)], 5000)
    np.testing.assert_array_equal(argsort_scores(score), np.argsort(-score, kind="stable"))


def test_voc_rules_match_closed_form_ap():
    # A true positive, a duplicate that must not match the adjacent object, a detection of a difficult
    # object, and a true positive at IoU 10/20.
    boxes = [[0, 0, 99, 99], [0, 0, 99, 89], [200, 0, 240, 40], [300, 0, 319, 9]]
    truth = make_image_set(Objects.of(0, 0, boxes, difficult=[0, 0, 1, 0]))
    detections = Detections.of(
        [0] * 4, [0] * 4, [boxes[0], boxes[0], boxes[2], [300, 0, 309, 9]], [4, 3, 2, 1]
    )
    assert fsodbench.score(truth, detections, rule="voc")["ap50"] == pytest.approx((1 + 2 / 3) / 3)
    assert fsodbench.score(truth, detections, rule="voc07")["ap50"] == pytest.approx((4 + 3 * 2 / 3) / 11)


def test_size_bins_resolve_from_name_quantile_and_edges():
    sides = np.arange(1.0, 91)
    truth = make_image_set(Objects.of(0, 0, np.column_stack([0 * sides, 0 * sides, sides, sides])))

    def count_objects(sizes):
        result = fsodbench.score(truth, make_perfect_detections(truth), rule="voc", sizes=sizes)
        return {name: value["objects"] for name, value in result["sizes"].items()}

    assert count_objects("terciles") == {"small": 30, "medium": 30, "large": 30}
    assert count_objects("aitod") == {"very_tiny": 7, "tiny": 8, "small": 16, "medium": 59}
    assert (
        count_objects("10, 20") == count_objects([10, 20]) == {"under 10": 9, "10 to 20": 10, "from 20": 71}
    )
    with pytest.raises(UserError, match="too few different sizes"):
        resolve_size_bins("terciles", truth.objects[:1])


def test_size_curve_is_zero_for_undetected_small_objects():
    truth = sample_truth(np.random.default_rng(0), extent_px=5000)
    detections = make_perfect_detections(truth.with_objects(truth.objects.area_px > 50**2))
    curve = fsodbench.score(truth, detections, curve=True, size_rule="box")["curve"]
    assert sum(point["objects"] for point in curve) == len(truth.objects)
    assert {point["ap50"] for point in curve if point["median_px"] < 40} == {0}
    assert {point["ap50"] for point in curve if point["median_px"] > 65} == {1}


def test_ap_is_invariant_to_row_order_with_distinct_scores():
    rng = np.random.default_rng(1)
    truth = sample_truth(rng)
    detections = sample_detections(rng, truth)
    assert fsodbench.score(truth, detections) == fsodbench.score(
        truth, detections[rng.permutation(len(detections))]
    )


def test_the_table_is_printed_without_torch_or_pandas(tmp_path):
    rows = [make_annotation(), make_annotation(bbox=(99, 99, 9, 9))]
    (tmp_path / "t.json").write_text(json.dumps(make_coco_truth(rows, categories=[(1, "[bold]")])))
    (tmp_path / "d.json").write_text(json.dumps(add_scores(rows)))
    script = (
        "import sys; sys.modules.update(torch=None, pandas=None); from fsodbench.cli.app import main; main()"
    )
    command = [
        sys.executable,
        "-c",
        script,
        "score",
        "t.json",
        "d.json",
        "--errors",
        "--curve",
        "--iou",
        "0.3",
    ]
    stdout = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert "[bold] 100.0 100.0 100.0 100.0 2 (too few)" in " ".join(stdout.split())
