import numpy as np
import pytest
from miniatures import write_test_file
from small_datasets import list_objects, make_image

from fsodbench.data.datasets import open_dataset, read_labels
from fsodbench.errors import DataError

ROW = "0 0.5 0.5 0.2 0.4"
BOX = (40, 24, 60, 56)


def write_sample(directory, stem, rows=ROW, subset=""):
    write_test_file(directory / "images" / subset / f"{stem}.jpg", make_image(stem))
    return write_test_file(directory / "labels" / subset / f"{stem}.txt", rows)


def write_split_dataset(directory, prefix):
    for subset in ("train", "val"):
        write_sample(directory, f"{prefix}_{subset}_1", subset=subset)


def get_class_by_image(images):
    rows = zip(images.objects.image, images.objects.label, strict=True)
    return {images.images[image].id: images.classes[label] for image, label in rows}


@pytest.mark.parametrize(
    ("name", "template"),
    [("classes.txt", "{}\n{}"), ("labels/classes.txt", "{}\n{}"), ("data.yaml", "names: [{}, {}]")],
)
@pytest.mark.parametrize("has_root_yaml", [False, True])
def test_each_directory_uses_nearest_class_list(tmp_path, name, template, has_root_yaml):
    for batch, names in (("a", ("cat", "dog")), ("b", ("dog", "cat")), ("c", ("fox", "Cat"))):
        write_sample(tmp_path / batch, batch)
        write_test_file(tmp_path / batch / name, template.format(*names))
    if has_root_yaml:
        write_test_file(tmp_path / "data.yaml", "names: [cat, dog, fox]")
    images, _ = read_labels(tmp_path)
    assert (get_class_by_image(images), len(images.classes)) == ({"a": "cat", "b": "dog", "c": "fox"}, 3)


def test_missing_class_list_raises_when_other_lists_conflict(tmp_path):
    for batch in "abc":
        write_sample(tmp_path / batch, batch)
    write_test_file(tmp_path / "a/classes.txt", "cat\ndog")
    write_test_file(tmp_path / "b/classes.txt", "cat")
    assert get_class_by_image(read_labels(tmp_path)[0])["c"] == "cat"
    write_test_file(tmp_path / "b/classes.txt", "dog\ncat")
    with pytest.raises(DataError, match=r"c/labels has no class list.*a/classes.txt.*b/classes.txt"):
        read_labels(tmp_path)


def test_data_yaml_overrides_single_conflicting_class_list(tmp_path):
    write_sample(tmp_path, "a")
    write_test_file(tmp_path / "labels/classes.txt", "dog\nperson")
    write_test_file(tmp_path / "data.yaml", "names: [mug]")
    images, (problem,) = read_labels(tmp_path)
    assert images.classes == ("mug",) and problem.file.endswith("classes.txt")


def test_several_exports_under_one_root_keep_their_splits(tmp_path):
    for batch in "ab":
        write_split_dataset(tmp_path / batch, batch)
        write_test_file(
            tmp_path / batch / "data.yaml", f"train: images/train\nval: images/val\nnames: [{batch}]"
        )
    assert get_class_by_image(open_dataset(tmp_path).test) == {"a_val_1": "a", "b_val_1": "b"}


@pytest.mark.parametrize("declaration", ["", "kpt_shape: [2, 3]"])
@pytest.mark.parametrize(
    "keypoints",
    [
        "0.45 0.4 2 0.55 0.6 2",
        "0.45 0.4 2.000000",
        "0.45 0.4 1 0.55 0.6 1",
        "0 0 0 0 0 0",
        "0.45 0.4 1 0 0 0 0.9 0.9 1",
        "0.45 0.4 0.93 0.55 0.6 0.71 0.5 0.5 0.2",
        "0.45 0.4 0.55 0.6",
        "0.45 0.4 0.55 0.6 0 0",
    ],
)
def test_pose_row_is_read_as_bounding_box(tmp_path, keypoints, declaration):
    write_sample(tmp_path, "a", f"{ROW} {keypoints}")
    write_test_file(tmp_path / "data.yaml", f"names: [fish]\n{declaration}")
    assert list_objects(read_labels(tmp_path, verify_images=False)[0]) == (("fish", BOX),)


@pytest.mark.parametrize("vertex_count", [3, 4, 5, 8, 11])
def test_polygons_are_not_read_as_poses(tmp_path, vertex_count):
    rng = np.random.default_rng(vertex_count)
    label = write_sample(tmp_path, "a")
    for _ in range(40):
        angles = rng.uniform(0, 7) + np.linspace(0, 2 * np.pi, vertex_count, endpoint=False)
        offsets = np.column_stack([np.cos(angles), np.sin(angles)]) * rng.uniform(0.02, 0.3, 2)
        points = (rng.uniform(0.1, 0.9, 2) + offsets).clip(0, 1)
        write_test_file(label, " ".join(map(str, [0, *points.ravel()])))
        expected = np.hstack([points.min(axis=0), points.max(axis=0)]) * (100, 80, 100, 80)
        assert read_labels(tmp_path, verify_images=False)[0].objects.boxes[0] == pytest.approx(expected)


@pytest.mark.parametrize("stem", ["license-plate-1", "License (3)", "notes", "test", "classes", "readme.1"])
def test_label_file_with_metadata_file_name_is_parsed(tmp_path, stem):
    dataset = tmp_path / "imagesets/plates"
    write_sample(dataset, stem)
    write_sample(dataset, "car")
    write_test_file(dataset / "classes.txt", "plate")
    write_test_file(dataset / "labels/README.dataset.txt", "Exported in 2024.")
    images, problems = read_labels(dataset)
    assert (list_objects(images), problems) == ((("plate", BOX),) * 2, ())


@pytest.mark.parametrize(
    ("class_count", "class_list", "expected"),
    [("nc: 2", "", ("0", "1")), ("nc: 2.0\nnames:", "", ("0", "1")), ("nc: 2", "a\nb", ("a", "b"))],
)
def test_data_yaml_names_key_is_optional(tmp_path, class_count, class_list, expected):
    write_sample(tmp_path, "a", subset="day")
    write_sample(tmp_path, "b", subset="night")
    if class_list:
        write_test_file(tmp_path / "classes.txt", class_list)
    settings = write_test_file(tmp_path / "data.yaml", f"train: images/day\nval: images/night\n{class_count}")
    for path in (tmp_path, settings):
        test = open_dataset(path).test
        assert (test.classes, get_class_by_image(test)) == (expected, {"b": expected[0]})


@pytest.mark.parametrize(
    ("location", "declared_path"),
    [("v2", "{root}/v2"), ("v2", "../v2"), ("v2", "..\\v2"), ("v2", "v2"), ("project/v2", "v2")],
)
def test_path_key_overrides_data_yaml_directory(tmp_path, location, declared_path):
    write_split_dataset(tmp_path / "project", "unused")
    write_sample(tmp_path / "project", "unused_test", subset="test")
    write_split_dataset(tmp_path / location, "expected")
    subsets = "train: images/train\nval: images/val\ntest: images/test\nnames: [a]"
    settings = write_test_file(
        tmp_path / "project/data.yaml", f"path: {declared_path.format(root=tmp_path)}\n{subsets}"
    )
    for path in (settings, settings.parent):
        assert list(get_class_by_image(open_dataset(path).test)) == ["expected_val_1"]
        assert len(read_labels(path)[0].images) == 2


def test_nonexistent_path_key_falls_back_to_data_yaml_directory(tmp_path):
    write_split_dataset(tmp_path, "local")
    text = f"path: {tmp_path}/absent\ntrain: images/train\nval: images/val\nnames: [a]"
    assert list(get_class_by_image(open_dataset(write_test_file(tmp_path / "data.yaml", text)).test)) == [
        "local_val_1"
    ]


def test_single_label_file_uses_class_names_at_dataset_root(tmp_path):
    write_test_file(tmp_path / "data.yaml", "names: [mug]")
    assert read_labels(write_sample(tmp_path, "a", subset="train"))[0].classes == ("mug",)
