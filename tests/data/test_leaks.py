"""Training images that duplicate a test image are excluded; distinct images are kept."""

import json
import shutil

import numpy as np
import pytest
from miniatures import write_test_file
from PIL import Image, ImageDraw, ImageEnhance, ImageOps
from small_datasets import make_image
from tiny import write_study

from fsodbench.analysis.cross_validation import assign_folds
from fsodbench.bench.config.study import read_study
from fsodbench.bench.config.study_data import open_data
from fsodbench.data.check import check_dataset
from fsodbench.data.datasets import open_dataset, open_training_set, read_labels
from fsodbench.data.validation import image_copies, near_duplicates
from fsodbench.data.validation.copy_groups import assign_scene_groups
from fsodbench.errors import DataError

SIZE = (200, 160)
AUGMENTATIONS = {
    "recompressed": lambda image: image,
    "resized": lambda image: image.resize((128, 128)),
    "padded": lambda image: ImageOps.pad(image, (128, 128)),
    "flipped": ImageOps.mirror,
    "quarter_turn": lambda image: image.rotate(90, expand=True),
    "darkened": lambda image: ImageEnhance.Brightness(image.convert("L")).enhance(0.6),
    "rotated": lambda image: image.rotate(13),
    "cropped": lambda image: image.resize(SIZE, box=(35, 5, 195, 133)),
    "combined": lambda image: ImageOps.flip(image).resize(SIZE, box=(0, 10, 170, 146)).rotate(-8),
}


def write_image(dataset_root, name, image=None, label="0 0.5 0.5 0.3 0.3", **options):
    split, file_name = name.split("/")
    path = dataset_root / split / "images" / file_name
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or make_image(name, SIZE)).save(path, **options)
    write_test_file(dataset_root / split / "labels" / f"{path.stem}.txt", label)
    return path


def make_export_name(source, number):
    return f"{source}.rf.{number:032x}.jpg"


def list_training_names(dataset_root):
    names = [image.name for image in open_dataset(dataset_root).train.images]
    assert names == [image.name for image in open_training_set(dataset_root)[0].images]
    assert len(names) == check_dataset(dataset_root).train_images
    return names


def open_study_data(dataset_root, dev=False, **dataset):
    spec = {"name": "custom", "path": str(dataset_root), "novel": ["kite"]} | dataset
    study, path = read_study(write_study(dataset_root.parent / "study.toml", dataset=spec))
    return open_data(study.dataset, path.parent, None, dev)


@pytest.fixture
def dataset_root(tmp_path):
    write_test_file(tmp_path / "data/classes.txt", "kite\nbird\n")
    write_image(tmp_path / "data", "train/kept.jpg", label="0 0.5 0.5 0.3 0.3\n1 0.2 0.2 0.2 0.2")
    write_image(tmp_path / "data", "val/tested.jpg")
    return tmp_path / "data"


def test_images_in_both_val_and_test_are_excluded_from_training(dataset_root):
    write_test_file(
        dataset_root / "data.yaml",
        "train: train/images\nval: val/images\ntest: val/images\nnames: [kite, bird]\n",
    )
    assert list_training_names(dataset_root) == ["kept.jpg"]
    assert [image.name for image in open_study_data(dataset_root).train.images] == ["kept.jpg"]


def test_empty_training_set_raises_data_error(dataset_root):
    shutil.copy(dataset_root / "val/images/tested.jpg", dataset_root / "train/images/kept.jpg")
    for open_function in (open_dataset, open_training_set, open_study_data):
        with pytest.raises(DataError, match="the training set is empty"):
            open_function(dataset_root)
    assert "The training set is empty" in check_dataset(dataset_root).problems[-1].message


def test_training_list_selects_from_the_only_split(dataset_root, tmp_path):
    shutil.rmtree(dataset_root / "train")
    write_image(dataset_root, "val/listed.jpg")
    (list_path := tmp_path / "list.txt").write_text("listed.jpg\n")
    assert [image.name for image in open_training_set(dataset_root, str(list_path))[0].images] == [
        "listed.jpg"
    ]


def test_exact_duplicates_are_excluded_and_reported(dataset_root, run_cli):
    shutil.copy(dataset_root / "val/images/tested.jpg", write_image(dataset_root, "train/bytes.jpg"))
    with Image.open(dataset_root / "val/images/tested.jpg") as image:
        write_image(dataset_root, "train/pixels.png", image)
    assert list_training_names(dataset_root) == ["kept.jpg"]
    for problem in (open_training_set(dataset_root)[1][0], open_study_data(dataset_root).problems[0]):
        assert problem.data_dropped and "bytes.jpg is a duplicate of tested.jpg" in problem.message
    status, output, errors = run_cli("plan", dataset_root.parent / "study.toml", "--shots", 1, "--json")
    assert status == 0, errors
    assert "2 of 3 training images" in json.loads(output)["excluded_data"][0]


@pytest.mark.parametrize("augmentation", AUGMENTATIONS)
def test_roboflow_copies_are_excluded_and_distinct_images_with_same_name_are_kept(dataset_root, augmentation):
    source = make_image("source", SIZE)
    write_image(dataset_root, f"val/{make_export_name('IMG_0_jpg', 0)}", source)
    copy = AUGMENTATIONS[augmentation](source)
    write_image(dataset_root, f"train/{make_export_name('IMG_0_jpg', 1)}", copy, quality=40)
    distinct_image = write_image(dataset_root, f"train/{make_export_name('IMG_0_jpg', 2)}")
    assert set(list_training_names(dataset_root)) == {"kept.jpg", distinct_image.name}


@pytest.mark.parametrize(
    "name", ["my photo (1).png", make_export_name(f"my-photo-1-_png.rf.{'a' * 32}_jpg", 1)]
)
def test_source_image_and_repeated_export_are_detected_as_copies(dataset_root, name):
    write_image(
        dataset_root, f"val/{make_export_name('my-photo-1-_png', 0)}", make_image("source", (100, 100))
    )
    write_image(dataset_root, f"train/{name}", make_image("source", SIZE))
    assert list_training_names(dataset_root) == ["kept.jpg"]


@pytest.mark.parametrize("grid_size", [4, 8, 16])
def test_smooth_images_that_correlate_by_chance_are_kept(dataset_root, grid_size):
    for number, grid in enumerate(
        np.random.default_rng(0).integers(0, 256, (8, grid_size, grid_size), np.uint8)
    ):
        name = f"{('train', 'val')[number % 2]}/{make_export_name('image_jpg', number)}"
        write_image(dataset_root, name, Image.fromarray(grid).resize(SIZE))
    assert len(list_training_names(dataset_root)) == 5


def test_resized_copy_with_same_stem_is_excluded(dataset_root):
    write_image(dataset_root, "train/tested.png", make_image("val/tested.jpg", (100, 80)))
    assert list_training_names(dataset_root) == ["kept.jpg"]


@pytest.mark.parametrize("has_texture", [True, False])
def test_distinct_frames_of_a_fixed_camera_are_kept(dataset_root, has_texture):
    def write_frame(name, left):
        frame = make_image("street", SIZE) if has_texture else Image.new("RGB", SIZE, "grey")
        ImageDraw.Draw(frame).rectangle((left, 20, left + 30, 50), fill="white")
        write_image(dataset_root, name, frame, f"0 {(left + 15) / 200} {35 / 160} 0.15 {30 / 160}")

    write_frame(f"val/{make_export_name('video_mp4-7_jpg', 0)}", 20)
    write_frame(f"train/{make_export_name('video_mp4-8_jpg', 1)}", 21)
    write_frame(f"train/{make_export_name('video_mp4-7_jpg', 2)}", 70)
    assert len(list_training_names(dataset_root)) == 3


@pytest.mark.parametrize(
    ("train_stem", "test_stem", "is_leak"),
    [
        ("P1__1__0___0", "P1__1__824___0", True),
        ("P1", "P1__1__824___0", True),
        ("P1__1__0___0", "P1", True),
        ("P1_0_0_200_160", "P1_150_0_350_160", True),
        ("P1__1__0___0_png.rf.a1", "P1__1__824___0_png.rf.b2", True),
        ("P1__1__0___0", "P2__1__0___0", False),
        ("1_0_0_200_160", "1_0_0_200_160", False),
        ("cam_2024_01_02_1", "cam_2024_01_02_2", False),
        ("0001", "0001", False),
    ],
)
def test_tiles_of_a_test_scene_are_excluded(dataset_root, train_stem, test_stem, is_leak):
    write_image(dataset_root, f"train/{train_stem}.jpg")
    write_image(dataset_root, f"val/{test_stem}.jpg")
    assert len(list_training_names(dataset_root)) == 2 - is_leak


def test_unrelated_images_are_not_decoded_and_comparisons_are_cached(dataset_root, monkeypatch):
    for number, split in enumerate(("train", "val")):
        write_image(
            dataset_root,
            f"{split}/{make_export_name('a_jpg', number)}",
            label=f"0 0.{number + 3} 0.5 0.2 0.2",
        )
    write_image(dataset_root, "train/tested.jpg", label="0 0.2 0.2 0.1 0.1")
    decoded_paths = []
    load_thumbnail = near_duplicates.load_grey_thumbnail
    monkeypatch.setattr(
        near_duplicates,
        "load_grey_thumbnail",
        lambda path: decoded_paths.append(path) or load_thumbnail(path),
    )
    monkeypatch.setattr(image_copies, "load_pillow_image", None)
    assert len(open_dataset(dataset_root).train.images) == len(open_dataset(dataset_root).train.images) == 3
    assert [path.name[:8] for path in decoded_paths] == ["a_jpg.rf"] * 2


def test_dev_hold_out_contains_no_copy_of_a_training_image(dataset_root):
    for number in range(10):
        for name in (f"a{number}.png", f"b{number}.bmp"):
            write_image(dataset_root, f"train/{name}", make_image(number, SIZE))
    data = open_study_data(dataset_root, dev=True)
    train_sources, test_sources = (
        {image.name[1:-4] for image in subset.images} for subset in (data.train, data.test)
    )
    assert train_sources and test_sources and not train_sources & test_sources


def test_copies_are_assigned_to_same_cross_validation_fold(dataset_root):
    for number in range(6):
        for name in (f"{number}.png", f"x{number}.bmp", make_export_name(f"{number}_png", number)):
            write_image(dataset_root, f"train/{name}", make_image(number, SIZE))
    images, _ = open_training_set(dataset_root)
    folds = assign_folds(images, 3, seed=0)
    pairs = {(image.name.lstrip("x")[0], fold) for image, fold in zip(images.images, folds, strict=True)}
    assert len(pairs) == 7 and {fold for _, fold in pairs} >= {0, 1, 2}


def test_exports_with_generic_source_name_are_grouped_by_pixels(tmp_path):
    for number in range(6):
        name = f"train/{make_export_name('image_jpg', number)}"
        write_image(tmp_path, name, make_image(number // 2, SIZE), quality=50 + number)
    groups = assign_scene_groups(read_labels(tmp_path)[0].images)
    assert np.unique(groups, return_inverse=True)[1].tolist() == [0, 0, 1, 1, 2, 2]


def test_listed_shot_in_excluded_image_is_replaced(dataset_root):
    shutil.copy(dataset_root / "val/images/tested.jpg", write_image(dataset_root, "train/copy.jpg"))
    write_image(dataset_root, "train/listed.jpg")
    write_test_file(dataset_root / "lists/box_2shot_kite_train.txt", "copy.jpg\nlisted.jpg\n")
    data = open_study_data(dataset_root, shot_lists="lists", base=[])
    (split,) = data.splits.values()
    names = [
        split.train.images[index].name for index in split.train.objects.image[split.select_shot_rows(2, 0)]
    ]
    assert sorted(names) == ["kept.jpg", "listed.jpg"]
    assert "is replaced by an object of its class" in data.problems[0].message

    shutil.copy(dataset_root / "val/images/tested.jpg", dataset_root / "train/images/listed.jpg")
    (split,) = open_study_data(dataset_root, shot_lists="lists", base=[]).splits.values()
    with pytest.raises(DataError, match="only 1 other usable objects"):
        split.select_shot_rows(2, 0)


@pytest.mark.parametrize(
    ("name", "image_count"),
    [("voc2007_subset", 575), ("nwpu_vhr10", 487), ("road_vehicles", 435), ("bccd", 292)],
)
def test_real_training_sets_are_unchanged(get_shared_path, name, image_count):
    assert len(open_dataset(get_shared_path(f"data/{name}")).train.images) == image_count
