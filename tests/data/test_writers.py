import json
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from miniatures import write_test_file
from PIL import Image
from small_datasets import OBJECTS, list_objects, make_image, write_single_image_dataset

from fsodbench.data.datasets import read_labels
from fsodbench.data.export.drawing import draw_predictions, get_class_colour
from fsodbench.data.export.writers import write_predictions
from fsodbench.data.imaging.images import find_images
from fsodbench.errors import DataError
from fsodbench.types import Detections, ImageSet, Objects

DETECTIONS = Detections.of([0, 0], [1, 0], [(60, 10, 90, 30), (10, 20, 50, 60)], [0.5, 0.75])


@pytest.fixture
def images(tmp_path):
    for name in ("a", "b"):
        write_test_file(tmp_path / f"photos/{name}.jpg", make_image(name))
    return ImageSet(("<b> & é", "NA"), tuple(find_images(tmp_path / "photos")), Objects.of())


def test_coco_predictions_keep_ids_names_and_scores(images, tmp_path):
    for _ in range(2):
        write_predictions(replace(images, category_ids={"NA": 1}), DETECTIONS, tmp_path / "out.json", "coco")
    document = json.loads((tmp_path / "out.json").read_text())
    assert document["categories"] == [{"id": 2, "name": "<b> & é"}, {"id": 1, "name": "NA"}]
    assert [image["file_name"] for image in document["images"]] == ["a.jpg", "b.jpg"]
    first = document["annotations"][0]
    assert [first[key] for key in ("image_id", "category_id", "bbox", "score")] == [
        "a",
        1,
        [60, 10, 30, 20],
        0.5,
    ]


def test_yolo_and_voc_predictions_keep_boxes_names_and_scores(images, tmp_path):
    write_predictions(images, DETECTIONS, tmp_path / "yolo", "yolo")
    assert np.loadtxt(tmp_path / "yolo/a.txt").tolist() == [
        [0, 0.3, 0.5, 0.4, 0.5, 0.75],
        [1, 0.75, 0.25, 0.3, 0.25, 0.5],
    ]
    assert (tmp_path / "yolo/b.txt").read_text() == ""
    assert (tmp_path / "yolo/classes.txt").read_text().splitlines() == list(images.classes)
    write_predictions(images, DETECTIONS, tmp_path / "voc", "voc")
    assert list_objects(read_labels(tmp_path / "voc")[0]) == (
        ("<b> & é", (10, 20, 50, 60)),
        ("NA", (60, 10, 90, 30)),
    )
    assert float(ElementTree.parse(tmp_path / "voc/a.xml").findtext("object/score")) == 0.75


def test_boxes_are_drawn_at_their_coordinates(images, tmp_path):
    drawn = np.array(Image.open(draw_predictions(images, DETECTIONS, tmp_path / "drawn")[0]), float)
    before = np.array(Image.open(images.images[0].path), float)
    distance = [np.abs(pixels[60, 12:48] - get_class_colour(0)).mean() for pixels in (drawn, before)]
    assert distance[0] < 0.6 * distance[1]
    assert np.abs(drawn[70:] - before[70:]).mean() < 5


def test_image_names_cannot_escape_output_directory(images, tmp_path):
    names = [
        "../../up.jpg",
        str(tmp_path / "absolute.jpg"),
        "..\\up.jpg",
        "..",
        "A.png",
        "a.jpg",
        "classes.jpg",
        "x" * 300,
    ]
    unsafe_images = replace(images, images=tuple(replace(images.images[0], name=name) for name in names))
    before = set(tmp_path.rglob("*"))
    output_directory = tmp_path / "one/out"
    write_predictions(unsafe_images, DETECTIONS, output_directory, "yolo")
    write_predictions(unsafe_images, DETECTIONS, output_directory, "voc")
    draw_predictions(unsafe_images, DETECTIONS, output_directory)
    written = {path for path in set(tmp_path.rglob("*")) - before if path.is_file()}
    assert {path.parent for path in written} == {output_directory}
    assert len(written) == 3 * len(names) + 2


@pytest.mark.parametrize("format", ["coco", "yolo", "voc"])
def test_labels_are_not_overwritten_and_predictions_are_not_read_as_labels(tmp_path, format):
    label = write_single_image_dataset(format, tmp_path)
    images, _ = read_labels(tmp_path)
    with pytest.raises(DataError, match="choose"):
        write_predictions(images, DETECTIONS[:1], label if format == "coco" else label.parent, format)
    with pytest.raises(DataError, match="replace the input"):
        draw_predictions(images, DETECTIONS, tmp_path / "images")
    write_predictions(images, DETECTIONS[:1], tmp_path / ("0.json" if format == "coco" else "0"), format)
    draw_predictions(images, DETECTIONS, tmp_path / "0 drawn")
    reloaded, problems = read_labels(tmp_path)
    assert (list_objects(reloaded), reloaded.images, problems) == (OBJECTS, images.images, ())


def test_edited_predictions_are_preserved(images, tmp_path):
    for _ in range(2):
        write_predictions(images, DETECTIONS, tmp_path / "out", "voc")
    (tmp_path / "out/a.xml").write_text("<annotation/>")
    with pytest.raises(DataError, match=r"would replace a\.xml"):
        write_predictions(images, DETECTIONS, tmp_path / "out", "voc")
