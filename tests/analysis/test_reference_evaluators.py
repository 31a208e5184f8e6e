"""The matcher against pycocotools and mmdet, on seeded cases with crowds, difficult objects and ties."""

import contextlib
import io
import json
from dataclasses import replace

import numpy as np
import pytest
from detection_cases import sample_detections, sample_truth
from mmdet_environment import MMDET_PYTHON
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import fsodbench
from fsodbench.analysis.metrics.matching import Convention, match_detections
from fsodbench.analysis.metrics.precision import compute_average_precision
from fsodbench.analysis.metrics.recall import compute_weighted_recall
from fsodbench.analysis.metrics.reference_evaluators import evaluate_with_mmdet, evaluate_with_pycocotools
from fsodbench.analysis.metrics.sizes import resolve_size_bins
from fsodbench.mmdet_client import start_server


@pytest.fixture(scope="module")
def mmdet_server():
    with start_server(MMDET_PYTHON) as server:
        yield server


def sample_case_with_ties(seed, **flags):
    """Few images with boxes on a coarse grid, so that scores, IoUs and size edges all tie."""
    rng = np.random.default_rng(seed)
    boxes = {"grid": int(rng.choice([1, 8, 16])), "extent_px": int(rng.choice([48, 200]))}
    truth = sample_truth(rng, int(rng.integers(1, 6)), int(rng.integers(3, 60)), ("a", "b"), **flags, **boxes)
    ids = rng.permutation(len(truth.images)).tolist()
    truth = replace(
        truth, images=tuple(replace(image, id=7 * i) for image, i in zip(truth.images, ids, strict=True))
    )
    return (
        rng,
        truth,
        sample_detections(
            rng, truth, copies=3, false_positives=25, score_steps=rng.choice([1, 4, 100]), **boxes
        ),
    )


@pytest.mark.parametrize("seed", range(40))
def test_file_scores_equal_pycocotools(seed, tmp_path):
    rng, truth, detections = sample_case_with_ties(seed, crowd=0.2)
    offset = rng.integers(100) / 100  # Makes (x + w) - x inexact.

    def build_rows(table, **columns):
        boxes = np.hstack([(table.boxes[:, :2] + offset).round(2), table.boxes[:, 2:] - table.boxes[:, :2]])
        return [
            {"image_id": truth.images[table.image[i]].id, "category_id": [90, 4][table.label[i]], "bbox": box}
            | {key: column[i].item() for key, column in columns.items()}
            for i, box in enumerate(boxes.tolist())
        ]

    objects = truth.objects
    area = objects.area_px * rng.choice([1, 0.5], len(objects))
    document = {
        "info": {},
        "images": [{"id": i.id, "file_name": i.name, "width": 640, "height": 640} for i in truth.images],
        "categories": [{"id": 90, "name": "a"}, {"id": 4, "name": "b"}],
        "annotations": build_rows(
            objects, id=np.arange(len(objects)) + 1, area=area, iscrowd=objects.crowd * 1
        ),
    }
    files = tmp_path / "truth.json", tmp_path / "detections.json"
    files[0].write_text(json.dumps(document))
    files[1].write_text(json.dumps(build_rows(detections, score=detections.score)))
    with contextlib.redirect_stdout(io.StringIO()):
        coco_truth = COCO(files[0])
        reference = COCOeval(coco_truth, coco_truth.loadRes(str(files[1])), "bbox")
        reference.evaluate()
        reference.accumulate()
        reference.summarize()
    actual = fsodbench.score(*files)
    values = [actual[key] for key in ("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large")]
    values += [actual[key] for key in ("ar1", "ar10", "ar100", "ar_small", "ar_medium", "ar_large")]
    np.testing.assert_allclose(np.nan_to_num(values, nan=-1), reference.stats, rtol=0, atol=1e-9)


@pytest.mark.parametrize("seed", range(100, 160))
def test_every_class_size_and_threshold_equals_pycocotools(seed):
    rng, truth, detections = sample_case_with_ties(seed, crowd=0.15, difficult=0.15)
    bins = resolve_size_bins(str(rng.choice(["coco", "aitod", "16,48"])), truth.objects)
    convention = Convention("coco", [None, 3, 100][seed % 3], ["area", "box"][seed % 2], bins)
    matches = match_detections(truth, detections, convention)
    expected_ap, expected_recall = evaluate_with_pycocotools(truth, detections, convention)
    np.testing.assert_allclose(compute_average_precision(matches), expected_ap, rtol=0, atol=1e-9)
    recall = compute_weighted_recall(matches, np.ones((len(truth.images), 1)))[..., 0]
    np.testing.assert_allclose(recall, expected_recall, rtol=0, atol=1e-9)


@pytest.mark.mmdet
@pytest.mark.parametrize("rule", ["voc07", "voc"])
@pytest.mark.parametrize("seed", range(30))
def test_voc_rules_equal_mmdet(rule, seed, mmdet_server):
    _, truth, detections = sample_case_with_ties(seed, crowd=0.05, difficult=0.2)
    convention = Convention(rule, [None, 3][seed % 2], "box", thresholds=(0.3, 0.5, 0.75))
    actual = compute_average_precision(match_detections(truth, detections, convention))[:, :1]
    expected = evaluate_with_mmdet(truth, detections, convention, mmdet_server)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6)


@pytest.mark.mmdet
@pytest.mark.parametrize("seed", range(15))
def test_voc_size_bins_equal_mmdets_scale_ranges(seed, mmdet_server):
    rng, truth, detections = sample_case_with_ties(seed, difficult=0.2)
    detections = replace(detections, score=rng.permutation(len(detections)).astype(float))
    # mmdet measures sizes with the extra pixel and we do not. Squares make that a shift of the edges.
    for rows in (truth.objects, detections):
        rows.boxes[:, 3] = rows.boxes[:, 1] + rows.boxes[:, 2] - rows.boxes[:, 0]
    det_results, annotations = [], []
    for image in range(len(truth.images)):
        objects, image_detections = (
            truth.objects[truth.get_object_rows(image)],
            detections[detections.image == image],
        )
        det_results.append(
            [
                np.column_stack([image_detections.boxes, image_detections.score])[
                    image_detections.label == label
                ]
                for label in range(2)
            ]
        )
        counted, ignored = objects[~objects.difficult], objects[objects.difficult]
        annotations.append(
            {
                "bboxes": counted.boxes,
                "labels": counted.label,
                "bboxes_ignore": ignored.boxes,
                "labels_ignore": ignored.label,
            }
        )
    ranges = [(0, 33), (33, 97), (97, 1e4)]
    reference = mmdet_server.call_method(
        "eval_map",
        det_results=det_results,
        annotations=annotations,
        scale_ranges=ranges,
        use_legacy_coordinate=True,
    )
    expected = [np.where(result["num_gts"] > 0, result["ap"], np.nan) for result in reference]
    actual = compute_average_precision(match_detections(truth, detections, Convention("voc", None, "box")))[
        :, 1:, 0
    ]
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6)


@pytest.mark.mmdet
def test_cross_check_runs_mmdet_on_real_detections(run_cli, get_shared_path):
    directory = get_shared_path("data/eval_fixtures/padilla/data/database")
    files = directory / "gts/pascalvoc_format", directory / "dets/coco_format/coco_dets.json"
    options = ["--rule", "voc07", "--cross-check", "--python", MMDET_PYTHON, "--json"]
    check = json.loads(run_cli("score", *files, *options)[1])["cross_check"]
    assert check["peer"] == "mmdet"
    assert check["ap50"] == pytest.approx(0.607511, abs=1e-6)
    assert check["max_difference"] < 1e-6
