import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from miniatures import format_voc_xml, write_test_file
from small_datasets import (
    FORMATS,
    NAMES,
    OBJECTS,
    list_objects,
    make_coco_document,
    make_image,
    write_single_image_dataset,
)

from fsodbench.data.datasets import open_dataset, read_labels
from fsodbench.data.files import MAX_JSON_BYTES, MAX_LABEL_BYTES, LimitError
from fsodbench.errors import DataError

DETERMINISTIC_SETTINGS = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", "  \n\n"),
        str.rstrip,
        lambda text: text.replace(" ", "\t"),
    ],
    ids=["bom", "crlf", "blank lines", "no final newline", "tabs"],
)
def test_parsing_ignores_bom_line_endings_and_whitespace(tmp_path, format, resave):
    write_single_image_dataset(format, tmp_path)
    for file in tmp_path.rglob("*.[txj][xms]*"):
        write_test_file(file, resave(file.read_text()))
    images, problems = read_labels(tmp_path)
    assert (list_objects(images), problems) == (OBJECTS, ())


@pytest.mark.parametrize("format", ["voc", "coco", "yolo", "nwpu"])
def test_invalid_boxes_are_repaired_or_excluded_and_reported(tmp_path, format):
    boxes = [(0, 0.5, 20.25, 30), (40, 30, 10, 20), (5, 9, 25, 9), (-10, 70, 30, 95), (110, 5, 130, 20)]
    label = write_single_image_dataset(format, tmp_path, [("ship", box) for box in boxes])
    images, problems = read_labels(tmp_path)
    assert images.objects.boxes.round(6).tolist() == [[0, 0.5, 20.25, 30], [10, 20, 40, 30], [0, 70, 30, 80]]
    assert images.objects.area_px.tolist() == pytest.approx([20.25 * 29.5, 300, 300])
    assert [problem.file for problem in problems] == [str(label)] * 4
    lines = {"voc": [4, 6, 3, 5], "coco": [None] * 4}.get(format, [3, 5, 2, 4])
    assert [problem.line for problem in problems] == lines
    assert [box for _, box in list_objects(read_labels(tmp_path, verify_images=False)[0])] == boxes


def test_voc_parser_ignores_part_elements(tmp_path):
    part = format_voc_xml([("head", (1, 1, 2, 2))]).splitlines()[1].replace("object", "part")
    text = format_voc_xml(OBJECTS, extra="<difficult>1</difficult>").replace("<object>", "<object>" + part)
    images, _ = read_labels(write_test_file(tmp_path / "a.xml", text))
    assert list_objects(images) == OBJECTS and images.objects.difficult.all()


@pytest.mark.parametrize("size", [(0, 0), (640, 480)])
@pytest.mark.parametrize("format", ["voc", "coco"])
def test_image_file_overrides_stated_size_and_suffix(tmp_path, format, size):
    write_test_file(tmp_path / "a.PNG", make_image())
    if format == "voc":
        write_test_file(tmp_path / "a.xml", format_voc_xml(OBJECTS, "a.jpg", size))
    else:
        write_test_file(
            tmp_path / "labels.json", json.dumps(make_coco_document(name="C:\\old\\a.jpg", size=size))
        )
    images, problems = read_labels(tmp_path)
    assert (images.images[0].width, images.images[0].height, images.images[0].path.name) == (100, 80, "a.PNG")
    assert len(problems) == (size != (0, 0))


def test_renamed_voc_file_resolves_image_by_filename_element(tmp_path):
    write_test_file(tmp_path / "photo.jpg", make_image())
    write_test_file(tmp_path / "labels 1.xml", format_voc_xml(OBJECTS, "photo.jpg", (100, 80)))
    images, _ = read_labels(tmp_path)
    assert ([image.name for image in images.images], list_objects(images)) == (["photo.jpg"], OBJECTS)


@pytest.mark.parametrize("header", ["", "imagesource:GoogleEarth\ngsd:null\n", "gsd:0.1\n"])
def test_dota_headers_and_flags_are_optional(tmp_path, header):
    rows = "30 20 50 40 30 60 10 40 airplane\n60 10 90 10 90 30 60 30 ship 2\n"
    images, _ = read_labels(write_test_file(tmp_path / "P1.txt", header + rows))
    assert (list_objects(images), images.objects.difficult.tolist()) == (OBJECTS, [False, True])


def test_yolo_reader_accepts_polygons_and_negative_images(tmp_path):
    write_test_file(
        write_single_image_dataset("yolo", tmp_path), "0 0.3 0.5 0.4 0.5\n1 0.6 0.25 0.75 0.125 0.9 0.375\n"
    )
    write_single_image_dataset("yolo", tmp_path, (), stem="empty")
    write_test_file(tmp_path / "images/without a file.jpg", make_image())
    images, _ = read_labels(tmp_path)
    assert (list_objects(images), len(images.images)) == (OBJECTS, 3)


def test_unnamed_yolo_classes_default_to_class_numbers(tmp_path):
    write_test_file(tmp_path / "a/b/c/a.txt", "10 .5 .5 .2 .2\n2 .5 .5 .4 .4")
    write_test_file(tmp_path / "a/b/c/a.jpg", make_image())
    images, _ = read_labels(tmp_path / "a/b/c")
    assert (images.classes, images.category_ids) == (("2", "10"), {"2": 2, "10": 10})


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("0 0,5 0,5 0,1 0,1", "point for decimals"),
        ("7 .5 .5 .1 .1", "class 7 has no name"),
        ("0 50 40 10 10", "not pixels"),
        ("0 .5 .5 nan .1", "finite"),
        ("0 .5 .5 .1 .1 .9", "four numbers"),
    ],
)
def test_invalid_line_is_reported_and_raises_in_training_and_scoring(tmp_path, line, cause):
    label = write_single_image_dataset("yolo", tmp_path)
    write_test_file(label, label.read_text() + line)
    images, (problem,) = read_labels(tmp_path)
    assert (list_objects(images), problem.line) == (OBJECTS, 3) and cause in problem.message
    for read_dataset in (open_dataset, lambda path: read_labels(path, verify_images=False)):
        with pytest.raises(DataError, match=f"a.txt, line 3: .*{cause}"):
            read_dataset(tmp_path)


@pytest.mark.parametrize("format", FORMATS)
def test_utf16_parses_as_xml_and_raises_for_other_formats(tmp_path, format):
    label = write_single_image_dataset(format, tmp_path)
    write_test_file(label, label.read_text().encode("utf-16"))
    if format == "voc":
        assert list_objects(read_labels(tmp_path)[0]) == OBJECTS
    else:
        with pytest.raises(DataError, match="UTF-8"):
            read_labels(tmp_path)


def test_class_names_differing_in_case_or_whitespace_are_merged(tmp_path):
    spellings = ["Car", "car ", "car", "car", "NA", "=SUM(A1)", "&lt;b&gt;", "1"]
    images, problems = read_labels(
        write_test_file(tmp_path / "a.xml", format_voc_xml([(n, (1, 1, 5, 5)) for n in spellings])),
        verify_images=False,
    )
    assert [name for name, _ in list_objects(images)] == ["car"] * 4 + ["NA", "=SUM(A1)", "<b>", "1"]
    assert ["one class" in problem.message for problem in problems] == [True]


def test_coco_ids_are_opaque_and_areas_are_kept(tmp_path):
    document = {
        "images": [{"id": i, "file_name": f"{n}.jpg"} for n, i in enumerate(["tile_a", "0001", 1])],
        "categories": [{"id": 90, "name": "x"}, {"id": 4, "name": 1}],
        "annotations": [
            {"image_id": 1, "category_id": 4, "bbox": [0, 0, 60, 60], "area": 500, "iscrowd": 1},
            {"image_id": "0001", "category_id": 90, "bbox": ["0", "0", "6.5", "2"]},
            {"image_id": 5, "category_id": 90, "bbox": [0, 0, 1, 1]},
        ],
    }
    images, problems = read_labels(
        write_test_file(tmp_path / "a.json", json.dumps(document)), verify_images=False
    )
    assert [image.id for image in images.images] == ["tile_a", "0001", 1]
    assert images.category_ids == {"x": 90, "1": 4}
    objects = images.objects
    assert (objects.image.tolist(), objects.area_px.tolist(), objects.crowd.tolist()) == (
        [2, 1],
        [500, 13],
        [True, False],
    )
    assert [problem.message for problem in problems] == [
        "Annotation 3 has the unknown `image_id` 5; excluded."
    ]
    document["images"][0]["id"] = 1
    with pytest.raises(DataError, match="two entries"):
        read_labels(write_test_file(tmp_path / "a.json", json.dumps(document)))


ENTITIES = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
NESTING_DEPTH = 200_000


@pytest.mark.parametrize(
    ("format", "name", "text", "cause"),
    [
        (
            "voc",
            "Annotations/b.xml",
            f'<!DOCTYPE a [<!ENTITY e0 "x">{ENTITIES}]><annotation>&e9;</annotation>',
            "entity",
        ),
        ("voc", "Annotations/b.xml", "<annotation>" + "<a>" * NESTING_DEPTH, "nested"),
        ("coco", "a.json", '{"images": [], "annotations": [], "info": ' + "[" * NESTING_DEPTH, "nested"),
        ("yolo", "data.yaml", "names: " + "[" * NESTING_DEPTH, "nested"),
        ("yolo", "data.yaml", "names: [a]\n" + "#" * 2**20, "limit"),
    ],
    ids=["entities", "deep xml", "deep json", "deep yaml", "long yaml"],
)
def test_input_exceeding_limit_raises_limit_error(tmp_path, format, name, text, cause):
    write_single_image_dataset(format, tmp_path)
    write_test_file(tmp_path / name, text)
    with pytest.raises(LimitError, match=cause):
        read_labels(tmp_path)


@pytest.mark.parametrize("format", FORMATS)
def test_oversized_label_file_raises_limit_error(tmp_path, format):
    with write_single_image_dataset(format, tmp_path).open("ab") as file:
        file.truncate(1 + (MAX_JSON_BYTES if format == "coco" else MAX_LABEL_BYTES))
    with pytest.raises(LimitError, match="the limit is"):
        read_labels(tmp_path)


def test_yaml_loader_ignores_python_tags(tmp_path):
    write_single_image_dataset("yolo", tmp_path)
    write_test_file(tmp_path / "data.yaml", "names: !!python/object/apply:str.upper [a, b]")
    assert read_labels(tmp_path)[0].classes == ("a", "b")


def make_interval_strategy(limit):
    quarters = st.lists(st.integers(0, 4 * limit), min_size=2, max_size=2, unique=True)
    return quarters.map(lambda pair: sorted(value / 4 for value in pair))


OBJECT_STRATEGY = st.builds(
    lambda name, x, y: (name, (x[0], y[0], x[1], y[1])),
    st.sampled_from(NAMES),
    make_interval_strategy(100),
    make_interval_strategy(80),
)


@pytest.mark.parametrize("format", FORMATS)
@DETERMINISTIC_SETTINGS
@given(objects=st.lists(OBJECT_STRATEGY, min_size=1, max_size=5))
def test_valid_objects_round_trip(tmp_path, format, objects):
    write_single_image_dataset(format, tmp_path, objects)
    images, problems = read_labels(tmp_path)
    assert (list_objects(images), problems) == (tuple(objects), ())


CORRUPTION_STRATEGY = st.sampled_from(
    [b"", b"-", b"1e999", b"9" * 30, b"nan", b"\xff", b"\n", b" ", b"null", b"[", b'"', b"<", b"\0"]
)


@pytest.mark.parametrize("format", [*FORMATS, "yaml"])
@settings(DETERMINISTIC_SETTINGS, max_examples=80)
@given(
    edits=st.lists(st.tuples(st.floats(0, 1), st.integers(0, 4), CORRUPTION_STRATEGY), min_size=1, max_size=3)
)
def test_corrupt_file_yields_valid_boxes_or_data_error(tmp_path, format, edits):
    label = write_single_image_dataset("yolo" if format == "yaml" else format, tmp_path)
    if format == "yaml":
        label = write_test_file(
            tmp_path / "data.yaml", "path: .\ntrain: images\nval: [images]\nnames:\n  0: a\n  1: b\n"
        )
    content = label.read_bytes()
    for fraction, length, inserted in edits:
        offset = int(fraction * len(content))
        content = content[:offset] + inserted + content[offset + length :]
    write_test_file(label, content)
    try:
        images, _ = read_labels(tmp_path)
    except DataError as error:
        assert str(tmp_path) in str(error) or "a.txt" in str(error)
        return
    boxes = images.objects.boxes
    assert (boxes[:, :2] >= 0).all() and (boxes[:, 2:] > boxes[:, :2]).all()
    assert images.images[0].path is None or (boxes[:, 2:] <= (100, 80)).all()


@pytest.mark.parametrize(
    ("corrupt_text", "cause"),
    [
        (lambda text: "", "truncated"),
        (lambda text: text[:40], "truncated"),
        (lambda text: text.replace("100", "NaN"), "line 6, at 'NaN"),
    ],
)
def test_corrupt_coco_split_raises_data_error(tmp_path, corrupt_text, cause):
    write_single_image_dataset("coco", tmp_path / "train")
    label = write_single_image_dataset("coco", tmp_path / "val", stem="b")
    write_test_file(label, corrupt_text(label.read_text()))
    with pytest.raises(DataError, match=f"b.json is not valid JSON.*{cause}"):
        open_dataset(tmp_path)
