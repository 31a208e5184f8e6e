import json
import math

import pytest
from miniatures import format_voc_xml, write_test_file
from small_datasets import OBJECTS, list_objects, make_coco_document, make_image, write_single_image_dataset

from fsodbench.analysis.scoring import score
from fsodbench.data.datasets import open_dataset, read_labels
from fsodbench.errors import DataError


def read_document(directory, document, **options):
    return read_labels(write_test_file(directory / "labels.json", json.dumps(document)), **options)


@pytest.mark.parametrize("verify_images", [True, False])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"attributes": {"rotation": 90.0}, "segmentation": []}, (40, 20, 60, 60)),
        ({"attributes": {"rotation": "270"}}, (40, 20, 60, 60)),
        ({"rotation": -90}, (40, 20, 60, 60)),
        ({"attributes": {"rotation": math.degrees(math.atan2(3, 4))}}, (28, 20, 72, 60)),
        ({"attributes": {"rotation": 180}}, (30, 30, 70, 50)),
        ({"attributes": {"rotation": "left"}}, (30, 30, 70, 50)),
        ({"attributes": ["rotation"]}, (30, 30, 70, 50)),
        ({"attributes": {"rotation": 90}, "segmentation": {"counts": [5, 9]}}, (30, 30, 70, 50)),
    ],
)
def test_rotated_coco_box_is_read_as_axis_aligned_extent(tmp_path, fields, expected, verify_images):
    document = make_coco_document([("ship", (30, 30, 70, 50))])
    document["annotations"][0] |= fields
    assert list_objects(read_document(tmp_path, document, verify_images=verify_images)[0]) == (
        ("ship", expected),
    )


@pytest.mark.parametrize(
    "shape",
    [
        "{box}<attributes><attribute><name>id</name><value>7</value></attribute>"
        "<attribute><name>rotation</name><value>90.0</value></attribute></attributes>",
        "{box}<rotation>90</rotation>",
        f"<robndbox><cx>50</cx><cy>40</cy><w>40</w><h>20</h><angle>{math.pi / 2}</angle></robndbox>",
    ],
    ids=["cvat", "fiftyone", "rolabelimg"],
)
def test_rotated_voc_box_is_read_as_axis_aligned_extent(tmp_path, shape):
    box = "<bndbox><xmin>30</xmin><ymin>30</ymin><xmax>70</xmax><ymax>50</ymax></bndbox>"
    text = f"<annotation><object><name>ship</name>{shape.format(box=box)}</object></annotation>"
    assert list_objects(read_labels(write_test_file(tmp_path / "a.xml", text))[0]) == (
        ("ship", (40, 20, 60, 60)),
    )


@pytest.mark.parametrize(
    ("false_value", "true_value"), [(0.0, 1.0), ("0", "1"), ("0.0", "1.0"), (False, True), ("False", "True")]
)
def test_flags_accept_floats_strings_and_booleans(tmp_path, false_value, true_value):
    document = make_coco_document()
    document["annotations"][0] |= {"iscrowd": false_value, "difficult": true_value}
    document["annotations"][1] |= {"iscrowd": true_value, "difficult": false_value}
    objects = read_document(tmp_path, document)[0].objects
    assert (objects.crowd.tolist(), objects.difficult.tolist()) == ([False, True], [True, False])
    for flag, expected in ((false_value, False), (true_value, True)):
        dota = write_test_file(tmp_path / "a.txt", f"60 10 90 10 90 30 60 30 ship {flag}")
        voc = write_test_file(
            tmp_path / "a.xml", format_voc_xml(OBJECTS[1:], extra=f"<difficult>{flag}</difficult>")
        )
        for images, _ in map(read_labels, (dota, voc)):
            assert (list_objects(images), images.objects.difficult.tolist()) == (OBJECTS[1:], [expected])


@pytest.mark.parametrize("convert", [float, str, lambda value: f"{value}.0"])
def test_ids_and_sizes_accept_floats_and_strings(tmp_path, convert):
    document = make_coco_document(size=(convert(100), convert(80)))
    for annotation in document["annotations"]:
        annotation |= {key: convert(annotation[key]) for key in ("image_id", "category_id")}
        annotation |= {"bbox": list(map(convert, annotation["bbox"])), "area": convert(5)}
    images, problems = read_document(tmp_path, document, verify_images=False)
    assert (list_objects(images), images.images[0].width, problems) == (OBJECTS, 100, ())


@pytest.mark.parametrize("key", ["images", "categories"])
def test_identical_entries_are_deduplicated_and_conflicting_entries_raise(tmp_path, key):
    document = make_coco_document()
    document[key].insert(0, dict(document[key][0]))
    images, problems = read_document(tmp_path, document, verify_images=False)
    assert (list_objects(images), len(images.images), len(images.classes), problems) == (OBJECTS, 1, 2, ())
    document[key][0] |= {"file_name": "other", "name": "other"}
    with pytest.raises(DataError, match="two entries, 'other' and"):
        read_document(tmp_path, document)


@pytest.mark.parametrize("name", ["a.jpg", "C:/export/a.jpg"])
def test_image_entries_with_same_file_are_merged(tmp_path, name):
    document = make_coco_document([*OBJECTS, OBJECTS[0]])
    document["images"] = [{"id": image_id, "file_name": name} for image_id in (5, 6, 7)]
    for image_id, annotation in zip((5, 6, 7), document["annotations"], strict=True):
        annotation["image_id"] = image_id
    assert len(read_document(tmp_path, document)[0].images) == 3  # Without a file, names may be placeholders.
    write_test_file(tmp_path / "a.jpg", make_image())
    images, (problem,) = read_labels(tmp_path)
    assert ([image.name for image in images.images], list_objects(images)) == (["a.jpg"], OBJECTS)
    assert images.image_id_aliases == {6: 5, 7: 5} and "a.jpg" in problem.message


@pytest.mark.parametrize(
    ("label_path", "image_path", "stated_name"),
    [
        ("labels.json", "data/a.jpg", "a.jpg"),
        ("labels.json", "photos/day 1/a.jpg", "/home/user/a.jpg"),
        ("labels.json", "x/y/z/a.jpg", "x\\y\\z\\a.jpg"),
        ("annotations/labels.json", "photos/a.jpg", "a.jpg"),
        ("labels/a.xml", "data/a.jpg", "a.jpg"),
    ],
)
def test_annotation_file_and_dataset_root_resolve_same_images(tmp_path, label_path, image_path, stated_name):
    text = (
        json.dumps(make_coco_document(name=stated_name))
        if label_path.endswith("json")
        else format_voc_xml(OBJECTS)
    )
    label, image = (
        write_test_file(tmp_path / label_path, text),
        write_test_file(tmp_path / image_path, make_image()),
    )
    for path in (tmp_path, label.parent, label):
        assert [info.path for info in read_labels(path)[0].images] == [image]


@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_case_variants_with_distinct_ids_remain_separate_classes(tmp_path, format):
    for subset, objects in (("train", OBJECTS), ("val", OBJECTS[1:])):
        write_single_image_dataset(format, tmp_path / subset, objects)
    for file in [*tmp_path.rglob("*.json"), *tmp_path.rglob("classes.txt")]:
        write_test_file(file, file.read_text().replace("airplane", "K").replace("ship", "k"))
    dataset = open_dataset(tmp_path)
    assert dataset.train.category_ids == dataset.test.category_ids == {"K": 0, "k": 1}
    assert [name for images in (dataset.train, dataset.test) for name, _ in list_objects(images)] == [
        "K",
        "k",
        "k",
    ]


def test_case_variants_in_different_files_are_merged(tmp_path):
    write_single_image_dataset("coco", tmp_path / "train")
    document = make_coco_document([("Ship", OBJECTS[1][1])], "b.jpg", names=("Ship",))
    write_test_file(write_single_image_dataset("coco", tmp_path / "val", stem="b"), json.dumps(document))
    images, _ = read_labels(tmp_path)
    assert [name.lower() for name in images.classes] == ["airplane", "ship"]


@pytest.mark.parametrize("second_name", ["ship", "ship "])
def test_duplicate_category_name_creates_id_alias(tmp_path, second_name):
    document = make_coco_document()
    document["categories"] = [{"id": 0, "name": "ship"}, {"id": 1, "name": second_name}]
    images, _ = read_document(tmp_path, document)
    assert (images.category_ids, images.category_id_aliases, len(images.objects)) == ({"ship": 0}, {1: 0}, 2)


def test_scoring_resolves_image_and_category_id_aliases(tmp_path):
    document = make_coco_document()
    document["images"].append(document["images"][0] | {"id": 2})
    document["categories"][0]["name"] = "ship"
    document["annotations"][1]["image_id"] = 2
    write_test_file(tmp_path / "a.jpg", make_image())
    truth = write_test_file(tmp_path / "truth.json", json.dumps(document))
    rows = [annotation | {"score": 0.9} for annotation in document["annotations"]]
    assert score(truth, write_test_file(tmp_path / "detections.json", json.dumps(rows)))[
        "ap"
    ] == pytest.approx(1)


def test_data_dropped_is_set_only_for_exclusions(tmp_path):
    document = make_coco_document([("ship", (5, 5, 5, 9)), ("ship", (-9, 5, 20, 20)), OBJECTS[0]])
    document["annotations"][2]["image_id"] = 9
    document["images"].append({"id": 2, "file_name": "absent.jpg"})
    write_test_file(tmp_path / "a.jpg", make_image())
    _, problems = read_document(tmp_path, document)
    assert [problem.data_dropped for problem in problems] == [True, True, True, False]
    assert "clipped" in problems[-1].message
