"""Published AP values for real detections."""

import json

import numpy as np
import pytest
from detection_cases import make_image_set

import fsodbench
from fsodbench.types import Detections, Objects

DATABASE = "data/eval_fixtures/padilla/data/database"


@pytest.mark.parametrize("as_list", [False, True])
def test_coco_sample_matches_published_ap(run_cli, get_shared_path, tmp_path, as_list):
    directory = get_shared_path("data/eval_fixtures/padilla/tests/test_coco_eval")
    detections = directory / "dets/sampled_bbox_results.json"
    if as_list:
        rows = json.loads(detections.read_text())["annotations"]
        (detections := tmp_path / "list.json").write_text(json.dumps(rows))
    result = json.loads(
        run_cli("score", directory / "gts/sampled_gts_bbox_area.json", detections, "--json")[1]
    )
    values = [result[key] for key in ("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large")]
    assert values == pytest.approx([0.503647, 0.696973, 0.571667, 0.593252, 0.557991, 0.489363], abs=1e-6)


@pytest.mark.parametrize(
    ("iou", "ap_11_point", "ap_all_points"),
    [(0.1, 0.3333333, 0.3371981), (0.3, 0.2683983, 0.2456867), (0.5, 0.0303030, 0.0222222), (0.75, 0, 0)],
)
def test_padilla_example_matches_published_ap(get_shared_path, iou, ap_11_point, ap_all_points):
    def read_rows(name):
        files = sorted((get_shared_path("data/eval_fixtures/padilla/tests/test_case_1") / name).iterdir())
        lines = [(i, line) for i, file in enumerate(files) for line in file.read_text().splitlines() if line]
        rows = np.array([[i, *line.split()[1:]] for i, line in lines], float)
        rows[:, -2:] += rows[:, -4:-2]
        return rows[:, 0], np.zeros(len(rows)), rows[:, -4:], rows[:, 1]

    truth, detections = (
        make_image_set(Objects.of(*read_rows("gts")[:3]), images=7),
        Detections.of(*read_rows("dets")),
    )
    values = [fsodbench.score(truth, detections, rule=rule, iou=iou)["ap_iou"] for rule in ("voc07", "voc")]
    assert values == pytest.approx([ap_11_point, ap_all_points], abs=1e-7)


@pytest.mark.parametrize(
    ("model", "ap50"),
    [("res101_faster_rcnn_iter_40000", 0.876280), ("vgg16_faster_rcnn_iter_50000", 0.889004)],
)
def test_faster_rcnn_on_nwpu_matches_reference_ap50(get_shared_path, model, ap50):
    directory = get_shared_path("data/eval_fixtures/nwpu_faster_rcnn")
    result = fsodbench.score(
        get_shared_path("data/nwpu_vhr10"), directory / model, rule="voc", subset=str(directory / "test.txt")
    )
    assert (result["images"], result["ap50"]) == (196, pytest.approx(ap50, abs=1e-6))


@pytest.mark.parametrize(
    ("truth", "expected"),
    [
        ("pascalvoc_format", [0.607511, 0.613875]),
        ("imagenet_format", [0.598969, 0.610913]),
        ("coco_format_v1/instances_default.json", [0.598969, 0.610913]),
        ("coco_format_v2/instances_v2.json", [0.598969, 0.610913]),
        ("yolo_format", [0.598969, 0.610913]),
    ],
)
def test_each_annotation_format_gives_reference_ap50(get_shared_path, truth, expected):
    files = (
        get_shared_path(f"{DATABASE}/gts/{truth}"),
        get_shared_path(f"{DATABASE}/dets/coco_format/coco_dets.json"),
    )
    assert [fsodbench.score(*files, rule=rule)["ap50"] for rule in ("voc07", "voc")] == pytest.approx(
        expected, abs=1e-6
    )
