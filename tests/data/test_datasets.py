import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from miniatures import format_voc_xml, write_miniature, write_test_file
from small_datasets import (
    FORMATS,
    OBJECTS,
    list_objects,
    make_coco_document,
    make_image,
    write_single_image_dataset,
)

from fsodbench.data.catalog import CLASSES
from fsodbench.data.datasets import open_dataset, read_labels
from fsodbench.data.sampling.shots import sample_shots
from fsodbench.data.sampling.splits import get_named_split, resolve_split
from fsodbench.errors import DataError


def list_image_names(images):
    return sorted(image.name for image in images.images)


@pytest.mark.parametrize(
    ("name", "format", "images", "objects", "train", "test"),
    [
        ("voc2007_subset", "voc", 1154, None, 575, 579),
        ("nwpu_vhr10", "nwpu", 650, 3896, 487, 163),
        ("road_vehicles", "yolo", 660, 5209, 435, 225),
        ("hit_uav_val", "coco", 290, 2460, None, None),
        ("bccd", "voc", 364, 4888 - 2, 205 + 87, 72),
        ("dota_sample", "dota", 2, 600, 1, 1),
        ("tiny_coco", "coco", 50, 382, None, None),
        ("voc_original_xml_samples", "voc", 10, None, 5, 5),  # `trainval` includes the test images.
    ],
)
def test_real_datasets_match_published_counts(get_shared_path, name, format, images, objects, train, test):
    all_images, _ = read_labels(get_shared_path(f"data/{name}"))
    assert len(all_images.images) == images
    assert objects in (None, len(all_images.objects))
    dataset = open_dataset(get_shared_path(f"data/{name}"))
    assert (dataset.format, dataset.train.classes) == (format, dataset.test.classes)
    sizes = len(dataset.train.images), len(dataset.test.images)
    assert sizes == (train, test) if train else sum(sizes) == images


def test_unverified_read_keeps_degenerate_boxes_and_missing_images(get_shared_path):
    assert len(read_labels(get_shared_path("data/bccd"), verify_images=False)[0].objects) == 4888
    assert len(read_labels(get_shared_path("data/dota_sample"), verify_images=False)[0].images) == 7
    list_file = get_shared_path("data/eval_fixtures/nwpu_faster_rcnn/test.txt")
    assert len(read_labels(get_shared_path("data/nwpu_vhr10"), subset=str(list_file))[0].images) == 196


@pytest.mark.parametrize("name", ["coco_format_v1", "coco_format_v2", "imagenet_format", "yolo_format"])
def test_real_dataset_has_equal_objects_in_every_format(get_shared_path, name):
    def read_sorted_objects(directory):
        images, _ = read_labels(get_shared_path("data/eval_fixtures/padilla/data/database/gts") / directory)
        files = [images.images[index].name for index in images.objects.image]
        return sorted(
            (file, label, *np.round(box))
            for file, (label, box) in zip(files, list_objects(images), strict=True)
        )

    assert read_sorted_objects(name) == read_sorted_objects("pascalvoc_format")


@pytest.mark.parametrize("name", list(CLASSES))
@pytest.mark.parametrize("per_class", [1, 5])
def test_official_layouts_open_with_named_class_splits(tmp_path, name, per_class):
    dataset = open_dataset(write_miniature(name, tmp_path, objects_per_class=per_class))
    assert sorted(dataset.train.classes) == sorted(CLASSES[name])
    split = resolve_split(get_named_split(name, "1"), dataset.train.classes)
    assert len(sample_shots(dataset.train, split.classes, per_class, 0)) == per_class * len(split.classes)
    assert set(dataset.test.objects.label) == set(range(len(split.classes)))
    assert not {image.path for image in dataset.train.images} & {image.path for image in dataset.test.images}


def test_voc_devkit_defaults_to_2007_2012_trainval_and_2007_test(tmp_path):
    devkit = write_miniature("voc", tmp_path, objects_per_class=2) / "VOCdevkit"
    write_test_file(devkit / "VOC2012/ImageSets/Main/test.txt", "2008_999999\n")
    write_test_file(devkit / "VOC2012/JPEGImages/2008_999999.jpg", make_image())
    write_test_file(devkit / "VOC2007/SegmentationClass/000001.png", make_image())
    dataset = open_dataset(tmp_path)
    assert list_image_names(dataset.train) == [
        "000001.jpg",
        "000002.jpg",
        "2008_000003.jpg",
        "2008_000004.jpg",
    ]
    assert list_image_names(dataset.test) == ["000005.jpg", "000006.jpg"]
    explicit = open_dataset(tmp_path, train="VOC2007/train+VOC2012/val", test="voc2007/val")
    assert (list_image_names(explicit.train), list_image_names(explicit.test)) == (
        ["000001.jpg", "2008_000004.jpg"],
        ["000002.jpg"],
    )
    with pytest.raises(DataError, match="did you mean 'VOCdevkit/VOC2007/test'"):
        open_dataset(tmp_path, test="VOC2007/tset")


def test_coco_5k_and_2017_splits_are_never_mixed(tmp_path):
    write_miniature("coco", tmp_path, objects_per_class=1)
    train, val = (tmp_path / f"annotations/instances_{name}2017.json" for name in ("train", "val"))
    default = open_dataset(tmp_path)
    write_test_file(tmp_path / "cocosplit/datasplit/5k.json", train.read_text())
    write_test_file(tmp_path / "cocosplit/datasplit/trainvalno5k.json", val.read_text())
    few_shot = open_dataset(tmp_path)
    assert (list_image_names(few_shot.train), list_image_names(few_shot.test)) == (
        list_image_names(default.test),
        list_image_names(default.train),
    )
    assert list_image_names(open_dataset(tmp_path, test="val2017").train) == list_image_names(default.train)
    assert len(read_labels(tmp_path)[0].objects) == 160


def test_nwpu_negatives_do_not_match_labels_with_same_stem(tmp_path):
    images, _ = read_labels(write_miniature("nwpu", tmp_path, objects_per_class=1))
    counts = {image.id: len(images.get_object_rows(index)) for index, image in enumerate(images.images)}
    assert (counts["001"], counts["negative image set/001"]) == (10, 0)


def test_dior_oriented_directory_yields_same_extents_as_root(tmp_path):
    write_miniature("dior", tmp_path, objects_per_class=1)
    oriented, _ = read_labels(tmp_path / "Annotations/Oriented Bounding Boxes")
    assert list_objects(oriented) == list_objects(read_labels(tmp_path)[0])
    assert all(image.path for image in oriented.images)


@pytest.mark.parametrize("format", FORMATS)
def test_root_label_directory_and_label_file_yield_equal_labels(tmp_path, format):
    label = write_single_image_dataset(format, tmp_path / "my dätaset")
    for path in (tmp_path, label.parent, label):
        images, problems = read_labels(path)
        assert (list_objects(images), problems) == (OBJECTS, ())
        assert images.images[0].path == tmp_path / "my dätaset/images/a.jpg"


@pytest.mark.parametrize("format", FORMATS)
def test_split_directories_allow_duplicate_file_names(tmp_path, format):
    for name, objects in (("Train", OBJECTS[:1]), ("valid", OBJECTS[:1] * 2), ("test", OBJECTS[1:])):
        write_single_image_dataset(format, tmp_path / name, objects)
    dataset = open_dataset(tmp_path)
    assert (list_objects(dataset.train), list_objects(dataset.test)) == (OBJECTS[:1] * 3, OBJECTS[1:])
    assert list_image_names(dataset.train) == ["Train/images/a.jpg", "valid/images/a.jpg"]
    assert len({image.id for image in dataset.train.images}) == 2
    assert dataset.test.images[0].path == tmp_path / "test/images/a.jpg"


@pytest.mark.parametrize("format", FORMATS)
def test_label_is_not_paired_with_image_of_another_split(tmp_path, format):
    for name in ("train", "val", "test"):
        write_single_image_dataset(format, tmp_path / name)
    (tmp_path / "train/images/a.jpg").unlink()
    images, problems = read_labels(tmp_path)
    assert list_image_names(images) == ["test/images/a.jpg", "val/images/a.jpg"]
    assert "/train/" in problems[0].file and "No image" in problems[0].message


def test_unlabelled_test_directory_is_not_read_as_negatives(tmp_path):
    write_single_image_dataset("yolo", tmp_path / "train")
    write_single_image_dataset("yolo", tmp_path / "valid", stem="b")
    write_test_file(tmp_path / "test/images/c.jpg", make_image())
    write_test_file(
        tmp_path / "data.yaml", "train: train/images\nval: valid/images\ntest: test/images\nnames: [x, y]"
    )
    dataset = open_dataset(tmp_path)
    assert (list_image_names(dataset.train), list_image_names(dataset.test)) == (["a.jpg"], ["b.jpg"])


@pytest.mark.parametrize(
    "pattern",
    ["../{}/images", "/content/drive/set/{}/images", r"C:\Users\me\{}\images\\", "./{}/IMAGES", "{}"],
)
def test_data_yaml_subset_paths_are_resolved(tmp_path, pattern):
    write_single_image_dataset("yolo", tmp_path / "Day")
    write_single_image_dataset("yolo", tmp_path / "night", stem="b")
    text = f"train: {pattern.format('day')}\nval: {pattern.format('night')}\nnames:\n  0: no\n  1: 007\n"
    settings = write_test_file(tmp_path / "data.yaml", text)
    for path in (tmp_path, settings):
        dataset = open_dataset(path)
        assert (list_image_names(dataset.train), list_image_names(dataset.test)) == (["a.jpg"], ["b.jpg"])
        assert dataset.train.classes == ("no", "007")


def test_data_yaml_outside_dataset_root_is_resolved(tmp_path):
    for name in ("train", "val"):
        write_test_file(tmp_path / f"sets/cars/images/{name}/{name}.JPG", make_image(name))
        write_test_file(tmp_path / f"sets/cars/Labels/{name}/{name}1.txt", "0 .5 .5 .2 .2")
        shutil.move(
            tmp_path / f"sets/cars/images/{name}/{name}.JPG",
            tmp_path / f"sets/cars/images/{name}/{name}1.JPG",
        )
    text = "path: ../sets/cars\ntrain: images/train\nval: images/val\nnames: [car]"
    dataset = open_dataset(write_test_file(tmp_path / "config/cars.yaml", text))
    assert (list_image_names(dataset.train), list_image_names(dataset.test), dataset.test.classes) == (
        ["train1.JPG"],
        ["val1.JPG"],
        ("car",),
    )
    assert list_image_names(read_labels(tmp_path / "sets/cars/images/val")[0]) == ["val1.JPG"]


def test_image_lists_accept_paths_flags_and_unpadded_numbers(tmp_path):
    for stem in ("001", "002", "003", "004"):
        write_single_image_dataset("voc", tmp_path, stem=stem)
    write_test_file(
        tmp_path / "ImageSets/Main/train.txt", "\ufeff1\r\n\r\nC:\\old\\002.jpg\r\n003 -1\r\n009\r\n"
    )
    write_test_file(tmp_path / "ImageSets/Main/val.txt", "003  1\n004")
    dataset = open_dataset(tmp_path)
    assert (list_image_names(dataset.train), list_image_names(dataset.test)) == (
        ["001.jpg", "002.jpg"],
        ["003.jpg", "004.jpg"],
    )
    assert [(problem.line, "'009'" in problem.message) for problem in dataset.problems] == [(5, True)]


def test_dataset_without_test_split_is_split_by_seed(tmp_path):
    for number in range(12):
        write_single_image_dataset("voc", tmp_path, stem=f"{number}")
    first, repeated, other = (list_image_names(open_dataset(tmp_path, seed=seed).test) for seed in (0, 0, 1))
    assert len(first) == 3 and first == repeated != other


def test_roboflow_parent_category_is_not_a_class(tmp_path):
    for name in ("train", "valid"):
        document = make_coco_document(name=f"{name}.jpg", names=("vehicles", "airplane", "ship", "unseen"))
        for category in document["categories"]:
            category["supercategory"] = "none" if category["id"] == 0 else "vehicles"
        write_test_file(tmp_path / name / "_annotations.coco.json", json.dumps(document))
        write_test_file(tmp_path / name / f"{name}.jpg", make_image(name))
    dataset = open_dataset(tmp_path)
    assert dataset.train.category_ids == {"airplane": 1, "ship": 2, "unseen": 3}
    assert (list_image_names(dataset.test), list_objects(dataset.test)) == (["valid.jpg"], OBJECTS)


def test_missing_path_annotations_or_images_raise_specific_errors(tmp_path):
    with pytest.raises(DataError, match="does not exist"):
        open_dataset(tmp_path / "absent")
    write_test_file(tmp_path / "photos/a.jpg", make_image())
    with pytest.raises(DataError, match="No annotations were found"):
        open_dataset(tmp_path)
    label = write_test_file(tmp_path / "x/y/z/labels/b.xml", format_voc_xml(OBJECTS))
    assert list_objects(read_labels(label.parent)[0]) == OBJECTS
    with pytest.raises(DataError, match="No readable images"):
        open_dataset(label.parent)


def test_reading_imports_neither_torch_nor_scipy():
    code = (
        "import sys, fsodbench.data.catalog; assert 'numpy' not in sys.modules;"
        "import fsodbench.data.datasets;"
        "assert not {'torch', 'scipy', 'pandas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("format", ["voc", "yolo", "coco"])
def test_label_is_not_paired_with_same_stem_in_another_directory(tmp_path, format):
    frames = [("day", "1"), ("day", "2"), ("night", "1"), ("night", "2")]
    if format == "coco":
        document = make_coco_document()
        document["images"] = [
            {"id": index, "file_name": f"{video}/{frame}.jpg"} for index, (video, frame) in enumerate(frames)
        ]
        write_test_file(tmp_path / "labels.json", json.dumps(document))
        for video, frame in frames:
            write_test_file(tmp_path / video / "images" / f"{frame}.jpg", make_image())
    else:
        labels = [
            write_single_image_dataset(format, tmp_path / video, OBJECTS * (video == "day"), frame)
            for video, frame in frames
        ]
        labels[3].unlink()
    (tmp_path / "day/images/2.jpg").unlink()
    images, _ = read_labels(tmp_path)
    assert len(images.images) == 3
    assert all("day" in images.images[index].path.parts for index in images.objects.image)


@pytest.mark.parametrize(
    "pattern", ["{}_annotations.json", "annotations/instances_{}2021.json", "my.{}.json"]
)
def test_coco_subsets_are_inferred_from_file_names(tmp_path, pattern):
    for name in ("train", "test"):
        write_test_file(tmp_path / pattern.format(name), json.dumps(make_coco_document(name=f"{name} 1.jpg")))
        write_test_file(tmp_path / f"images/{name} 1.jpg", make_image(name))
    for seed in range(3):
        dataset = open_dataset(tmp_path, seed=seed)
        assert (list_image_names(dataset.train), list_image_names(dataset.test), dataset.problems) == (
            ["train 1.jpg"],
            ["test 1.jpg"],
            (),
        )
