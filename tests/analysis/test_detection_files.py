"""Detection files of Ultralytics and of `predict`, against each kind of truth."""

import json
from dataclasses import replace

import numpy as np
import pytest
from detection_cases import make_perfect_detections, make_results
from miniatures import COCO_IDS, format_voc_xml, write_test_file
from PIL import Image

import fsodbench
from fsodbench.analysis.readers.detection_files import read_detections
from fsodbench.data.catalog import CLASSES
from fsodbench.data.export.writers import write_predictions
from fsodbench.data.imaging.images import find_images
from fsodbench.errors import DataError
from fsodbench.types import Detections, ImageInfo, ImageSet, Objects

NAMES = ("ant", "bee", "cow")
STEMS = ("000012", "000034", "field.7")
SIZE = (200, 100)


def list_objects(labels):
    """`(stem, label, xywh box)` for each label in each image. No two boxes are equal."""
    return [
        (stem, label, [40 * column, 20 * row, 20, 20])
        for row, stem in enumerate(STEMS)
        for column, label in enumerate(labels)
    ]


def format_yolo_row(label, box, suffix=""):
    x, y, width, height = np.divide(box, SIZE * 2)
    return f"{label} {x + width / 2:g} {y + height / 2:g} {width:g} {height:g}{suffix}\n"


def write_yolo_files(directory, objects, suffix=""):
    for stem in {stem for stem, *_ in objects}:
        rows = [format_yolo_row(label, box, suffix) for other, label, box in objects if other == stem]
        write_test_file(directory / f"{stem}.txt", "".join(rows))
    return directory


def write_truth(format, directory, objects, names=NAMES):
    for stem in STEMS:
        write_test_file(directory / "images" / f"{stem}.jpg", Image.new("RGB", SIZE))
    if format in ("yolo", "unnamed"):
        if format == "yolo":
            write_test_file(directory / "data.yaml", json.dumps({"names": names}))
        write_yolo_files(directory / "labels", objects)
        return directory
    if format == "voc":
        for stem in STEMS:
            rows = [(names[n], (x, y, x + w, y + h)) for other, n, (x, y, w, h) in objects if other == stem]
            write_test_file(
                directory / "Annotations" / f"{stem}.xml", format_voc_xml(rows, f"{stem}.jpg", SIZE)
            )
        return directory
    categories = [{"id": n + 1, "name": name, "supercategory": "farm"} for n, name in enumerate(names)]
    document = {
        "images": [
            {"id": n, "file_name": f"{stem}.jpg", "width": 200, "height": 100} for n, stem in enumerate(STEMS)
        ],
        "categories": [{"id": 0, "name": "farm", "supercategory": "none"}] * (format == "roboflow")
        + categories,
        "annotations": [
            {"image_id": STEMS.index(stem), "category_id": label + 1, "bbox": box}
            for stem, label, box in objects
        ],
    }
    return write_test_file(directory / "truth.json", json.dumps(document))


def build_ultralytics_rows(objects, category_ids, has_file_name=False):
    return [
        {"image_id": int(stem) if stem.isnumeric() else stem, "category_id": category_ids[label], "bbox": box}
        | {"score": 0.9}
        | ({"file_name": f"{stem}.jpg"} if has_file_name else {})
        for stem, label, box in objects
    ]


def score_rows(truth, rows, directory):
    return fsodbench.score(truth, write_test_file(directory / "val/predictions.json", json.dumps(rows)))


@pytest.mark.parametrize("format", ["yolo", "unnamed", "coco", "roboflow", "voc"])
@pytest.mark.parametrize(("first_id", "has_file_name"), [(0, False), (1, False), (1, True), (0, True)])
@pytest.mark.parametrize("labels", [(0, 1, 2, 0), (0, 1, 1, 0)])
def test_predictions_json_of_each_ultralytics_release_is_read(
    tmp_path, format, first_id, has_file_name, labels
):
    objects = list_objects(labels)
    truth = write_truth(format, tmp_path / "truth", objects)
    rows = build_ultralytics_rows(objects, range(first_id, first_id + 3), has_file_name)
    assert score_rows(truth, rows, tmp_path)["ap"] == 1
    assert fsodbench.score(truth, tmp_path / "val")["ap"] == 1


@pytest.mark.parametrize("format", ["yolo", "unnamed"])
@pytest.mark.parametrize("labels", [(0, 11, 79, 40), (0, 11, 12, 40), (0, 0, 0, 30)])
def test_coco_91_ids_are_mapped_to_yolo_truth(tmp_path, format, labels):
    objects = list_objects(labels) * 4
    truth = write_truth(format, tmp_path / "truth", objects, CLASSES["coco"])
    assert score_rows(truth, build_ultralytics_rows(objects, COCO_IDS, True), tmp_path)["ap"] == 1


@pytest.mark.parametrize("convert_id", [str, float])
def test_numeric_ids_may_be_strings_or_floats(tmp_path, convert_id):
    truth = write_truth("yolo", tmp_path / "truth", objects := list_objects([0, 1, 2])[:6])
    rows = [
        row | {key: convert_id(row[key]) for key in ("image_id", "category_id")}
        for row in build_ultralytics_rows(objects, [1, 2, 3])
    ]
    assert score_rows(truth, rows, tmp_path)["ap"] == 1


def test_file_name_marks_ids_from_1_even_without_overlap(tmp_path):
    truth = write_truth("yolo", tmp_path / "truth", list_objects([0, 1]))
    rows = build_ultralytics_rows([(STEMS[0], 1, [150, 70, 9, 9])], [1, 2, 3], True)
    assert "2 is 'bee'" in score_rows(truth, rows, tmp_path)["notes"][0]


def test_class_errors_of_a_detector_do_not_change_the_numbering(tmp_path):
    truth = write_truth("yolo", tmp_path / "truth", list_objects([0, 1, 1, 1]))
    result = score_rows(truth, build_ultralytics_rows(list_objects([1, 1, 1, 2]), range(3)), tmp_path)
    assert (result["per_class"]["ant"]["ap"], result["notes"]) == (0, [])


def test_an_ambiguous_numbering_is_an_error(tmp_path):
    truth = write_truth("yolo", tmp_path / "truth", objects := list_objects([0, 1]))
    with pytest.raises(DataError, match=r"numbered from 1.*category_name"):
        score_rows(truth, build_ultralytics_rows(objects, [1, 2]), tmp_path)


def test_results_that_use_the_truths_ids_score_as_in_pycocotools(tmp_path):
    truth = write_truth("roboflow", tmp_path / "truth", objects := list_objects([0, 1, 2, 0]))
    rows = [
        {"image_id": STEMS.index(stem), "category_id": label, "bbox": box, "score": 1}
        for stem, label, box in objects
    ]
    result = score_rows(truth, rows, tmp_path)
    assert result["ap"] == 0 and "numbered from 0" in result["notes"][0]


@pytest.mark.parametrize("format", ["yolo", "coco", "voc"])
def test_names_in_rows_take_precedence_over_ids(tmp_path, format):
    truth = write_truth(format, tmp_path / "truth", objects := list_objects([0, 1, 2]))
    rows = [
        {"file_name": f"C:\\val\\{stem}.jpg", "category_name": NAMES[label].title(), "bbox": box, "score": 1}
        for stem, label, box in objects
    ]
    assert score_rows(truth, rows, tmp_path)["ap"] == 1
    assert score_rows(truth, [row | {"image_id": 1, "category_id": 1} for row in rows], tmp_path)["ap"] == 1
    for key, name in (("file_name", "other.jpg"), ("category_name", "bees")):
        with pytest.raises(DataError, match=f"detection 2 of 2.*{name}"):
            score_rows(truth, [rows[0], rows[1] | {key: name}], tmp_path)


@pytest.mark.parametrize("category", [{"category_id": 0}, {"category_name": "farm"}])
def test_detections_of_a_parent_category_are_skipped(tmp_path, category):
    truth = write_truth("roboflow", tmp_path / "truth", objects := list_objects([0, 1, 2]))
    rows = [
        {"image_id": STEMS.index(stem), "category_id": label + 1, "bbox": box, "score": 0.5}
        for stem, label, box in objects
    ]
    result = score_rows(
        truth, [*rows, {"image_id": 0, "bbox": [0, 0, 9, 9], "score": 1} | category], tmp_path
    )
    assert (result["ap"], result["detections"]) == (1, len(rows))


@pytest.mark.parametrize("format", ["yolo", "unnamed", "coco", "roboflow", "voc"])
@pytest.mark.parametrize("suffix", ["", " 0.83", " 0.83 7"])
def test_label_directories_with_and_without_scores(tmp_path, format, suffix):
    truth = write_truth(format, tmp_path / "truth", objects := list_objects([1, 2, 0]))
    directory = write_yolo_files(tmp_path / "predict/labels", objects[:6], suffix)
    for path in (directory, directory.parent):
        result = fsodbench.score(truth, path, rule="voc")
        assert result["ap"] == pytest.approx(2 / 3)
        assert any("save_conf" in note for note in result["notes"]) == (suffix == "")
    assert fsodbench.score(truth, directory / f"{STEMS[0]}.txt", rule="voc")["ap"] == pytest.approx(1 / 3)


def test_polygon_rows_give_their_extent(tmp_path):
    truth = ImageSet(("ant",), (ImageInfo("a", "a.jpg", *SIZE),), Objects.of(), {"ant": 0}, "yolo")
    path = write_test_file(
        tmp_path / "a.txt", "0 0.1 0.1 0.5 0.1 0.3 0.8 0.7\n0 0 0 0.2 0 0.2 0.5 0 0.5 0.4\n"
    )
    detections = read_detections(path, truth)
    np.testing.assert_allclose(detections.boxes, [[20, 10, 100, 80], [0, 0, 40, 50]])
    assert detections.score.tolist() == [0.7, 0.4]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 0.5 0.5 0.1 0.1 0.9\n0 100 50 20 20 0.9", "line 2.*not pixels"),
        ("0 0.5 0.5 0.1 0.1 0.9\n0 0.5 0.5 0.1 0.1", "line 2.*score"),
        ("0 0,5 0,5 0,1 0,1", "line 1.*decimals"),
        ("0 0.5 0.5 0.1 0.1 17", "line 1.*score from 0 to 1"),
        ("7 0.5 0.5 0.1 0.1 0.9", "line 1.*no class with the id 7"),
        ("0" + " 0.5" * 56, "keypoints"),
    ],
)
def test_invalid_yolo_rows_are_errors(tmp_path, text, message):
    truth = write_truth("yolo", tmp_path / "truth", list_objects([0]))
    with pytest.raises(DataError, match=message):
        fsodbench.score(truth, write_test_file(tmp_path / f"labels/{STEMS[0]}.txt", text).parent)


@pytest.mark.parametrize("format", ["coco", "voc"])
def test_different_class_order_requires_a_class_list(tmp_path, format):
    truth = write_truth(format, tmp_path / "truth", list_objects([0, 0, 0, 1, 2]))
    directory = write_yolo_files(tmp_path / "labels", list_objects([0, 0, 0, 2, 1]), " 0.9")
    with pytest.raises(DataError, match=r"classes\.txt"):
        fsodbench.score(truth, directory)
    write_test_file(directory / "classes.txt", "ant\ncow\nbee\n")
    assert fsodbench.score(truth, directory)["ap"] == 1


@pytest.mark.parametrize("truth_format", ["yolo", "coco", "voc"])
@pytest.mark.parametrize("format", ["coco", "yolo", "voc"])
def test_every_output_format_of_predict_scores(tmp_path, truth_format, format):
    truth = write_truth(truth_format, tmp_path / "truth", list_objects([0, 1]))
    images = ImageSet(NAMES[::-1], tuple(find_images(tmp_path / "truth/images")), Objects.of())
    rows = [
        (STEMS.index(stem), 2 - label, [*box[:2], *np.add(box[:2], 20)], 0.9)
        for stem, label, box in list_objects(range(3))
    ]
    write_predictions(images, Detections.of(*zip(*rows, strict=True)), tmp_path / "output", format)
    assert fsodbench.score(truth, tmp_path / "output")["ap"] == 1


@pytest.mark.parametrize("format", ["coco", "yolo", "voc"])
def test_predictions_round_trip_with_colliding_file_names(tmp_path, format):
    names = ["a.jpg", "a.png", "classes.jpg", "day/1.jpg", "night/1.jpg", "what?.jpg"]
    images = tuple(ImageInfo(n, name, *SIZE) for n, name in enumerate(names))
    truth = ImageSet(("1", "sea lion"), images, Objects.of())
    boxes = np.arange(6)[:, None] + [0.25, 1.5, 30, 40.75]
    expected = Detections.of(range(6), [0, 1] * 3, boxes, np.linspace(0.1, 0.9, 6))
    write_predictions(truth, expected, tmp_path / "output", format)
    actual = read_detections(tmp_path / "output", replace(truth, images=images[::-1]))
    actual = actual[np.argsort(-actual.image)]
    assert (actual.image.tolist(), actual.label.tolist()) == ([5, 4, 3, 2, 1, 0], [0, 1] * 3)
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=1e-3)
    np.testing.assert_allclose(actual.score, expected.score, atol=1e-6)


def test_import_and_compare_read_label_directories(tmp_path):
    results = make_results(tmp_path / "study", {"good": 0.9}, (0,))
    truth = results.read_truth("1")
    for format in ("yolo", "voc"):
        write_predictions(truth, make_perfect_detections(truth), tmp_path / format, format)
        scores = fsodbench.import_detections(
            results.directory, tmp_path / format, label=format, shots=5, seed=0
        )
        assert (scores.query("size == 'all' and metric == 'ap50'").value == 1).all()
    table = fsodbench.compare_files(truth, tmp_path / "yolo", tmp_path / "voc")
    assert table.query("size == 'all'").difference.item() == 0
