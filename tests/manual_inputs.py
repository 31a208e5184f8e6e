"""Miniatures of the studies, recipes, datasets and files that the manual's examples name."""

import shutil
import tomllib
from pathlib import Path

import numpy as np
from checkout import ROOT
from cross_domain_cases import write_target
from miniatures import write_miniature, write_test_file
from report_cases import make_results
from small_datasets import make_image
from tiny import STUDY, write_study

import fsodbench
from fsodbench.bench.config.shipped_studies import list_shipped_paths
from fsodbench.bench.config.study import read_study
from fsodbench.data.catalog import CLASSES
from fsodbench.data.export.writers import write_predictions
from fsodbench.methods.config.recipes import select_recipe_table
from fsodbench.types import Detections

_OBJECTS_PER_CLASS = 18  # Enough for 10 shots when `--dev` has held some out.


def write_small_study(path, text):
    """A study, or part of one, at its last number of shots and its first seed."""
    keys = STUDY | {"recipe": "laptop", "dataset": {"name": "voc", "splits": ["1"]}} | tomllib.loads(text)
    keys |= {"shots": keys["shots"][-1:], "seeds": keys["seeds"][:1], "base_seeds": None}
    if "shot_lists" in keys["dataset"]:  # A published protocol's methods and step counts are full size.
        keys |= {"recipe": "laptop", "methods": ["tfa"], "settings": None}
    if "scenes" in keys["dataset"]:
        keys["dataset"] = keys["dataset"] | {"scenes": {"train_images": 160, "test_images": 4}}
    return write_study(path, **keys)


def patch_recipes_and_studies(directory, monkeypatch):
    """Every recipe becomes `tiny` under its original name, and every shipped study a small one."""
    (recipes := directory / "recipes").mkdir()
    for recipe in ROOT.glob("fsodbench/methods/recipes/*.toml"):
        shutil.copy(recipe.with_stem("tiny"), recipes / recipe.name)
    for path in list_shipped_paths().values():
        write_small_study(directory / "studies" / path.name, path.read_text(encoding="utf-8"))
    monkeypatch.setattr("fsodbench.methods.config.recipes._BUILT_IN_DIRECTORY", recipes)
    monkeypatch.setattr(
        "fsodbench.methods.config.resolution.select_recipe_table",
        lambda tables, recipe: select_recipe_table(tables, "tiny"),
    )
    monkeypatch.setattr(
        "fsodbench.bench.config.shipped_studies._get_studies_directory", lambda: directory / "studies"
    )
    monkeypatch.setattr("fsodbench.data.transforms.scale._MIN_INPUT_PX", 112)  # For `fit` and `new`.


def write_study_dataset(study, path):
    parsed_study, _ = read_study(study)
    dataset = parsed_study.dataset
    if parsed_study.suite:
        annotations = write_target(path / "uodd") / "annotations"
        shutil.copy(annotations / "3_shot.json", annotations / "10_shot.json")
        return path
    if dataset.name in CLASSES:
        root = write_miniature(dataset.name, path, _OBJECTS_PER_CLASS)
        if dataset.name == "nwpu" and dataset.train:  # NWPU is distributed without image lists.
            held_out = fsodbench.open_dataset(path)
            for name, images in (("train", held_out.train), ("test", held_out.test)):
                write_test_file(path / f"{name}.txt", "".join(f"{image.path}\n" for image in images.images))
        return root
    return write_miniature("voc", path, _OBJECTS_PER_CLASS, classes=(*dataset.base, *dataset.novel))


def _write_voc(path):
    return write_miniature("voc", path, _OBJECTS_PER_CLASS)


def _write_birds(path):
    write_miniature("voc", path, 10, classes=("robin", "wren"))


def _perturb_objects(truth):
    objects = truth.objects
    rng = np.random.default_rng(0)
    boxes = objects.boxes + rng.normal(0, 1.5, objects.boxes.shape)
    return Detections.of(objects.image, objects.label, boxes, rng.random(len(objects)))


def _write_coco_truth(path):
    shutil.copy(write_miniature("coco", Path("coco"), 1) / "annotations/instances_val2017.json", path)


def _write_coco_detections(path):
    _write_coco_truth(truth := Path("instances.json"))
    images, _ = fsodbench.read_labels(truth, verify_images=False)
    write_predictions(images, _perturb_objects(images), path)


def _write_voc_detections(path):
    test = fsodbench.open_dataset(_write_voc(Path("VOCdevkit"))).test
    write_predictions(test, _perturb_objects(test), path)


def _write_nwpu_detections(path):
    """VOC's `comp4` text, for the images of `test.txt`."""
    truth, _ = fsodbench.read_labels(write_miniature("nwpu", Path("nwpu")) / "positive image set")
    write_test_file(Path("test.txt"), "".join(f"{image.id}\n" for image in truth.images))
    detections = _perturb_objects(truth)
    for label, name in enumerate(truth.classes):
        class_detections = detections[detections.label == label]
        rows = zip(class_detections.image, class_detections.score, class_detections.boxes, strict=True)
        text = "".join(
            f"{truth.images[index].id} {score} {' '.join(map(str, box))}\n" for index, score, box in rows
        )
        write_test_file(path / f"comp4_det_test_{name}.txt", text)


def _write_nwpu_lists(path):
    """SAE-FSDet's layout, for the dataset in `nwpu`."""
    names = "".join(f"{image.name}\n" for image in fsodbench.open_dataset("nwpu").train.images)
    for name in CLASSES["nwpu"]:
        write_test_file(path / f"benchmark_20shot/box_20shot_{name.replace(' ', '-')}_train.txt", names)


def _write_model(path):
    _write_birds(Path("birds"))
    fsodbench.fit("birds", path, quiet=True)


# The writer of each input that an example reads and no earlier example of its page wrote.
INPUT_WRITERS = {
    **dict.fromkeys(["VOCdevkit", "BCCD_Dataset", "street-scenes", "data"], _write_voc),
    **dict.fromkeys(["photos", "new-photos", "labelled-photos", "my-images", "new"], _write_birds),
    **dict.fromkeys(["truth.json", "instances.json"], _write_coco_truth),
    **dict.fromkeys(["detections.json", "results.json", "a.json", "b.json"], _write_coco_detections),
    **dict.fromkeys(["res101", "vgg16"], _write_nwpu_detections),
    **dict.fromkeys(["found.json", "voc-detections.json"], _write_voc_detections),
    "vhr10": _write_nwpu_lists,
    "my.safetensors": _write_model,
    "photo.jpg": lambda path: write_test_file(path, make_image(size=(200, 160))),
    "template.py": lambda path: write_test_file(path, (ROOT / "methods/template.py").read_bytes()),
    "template_training_free.py": lambda path: write_test_file(path, (ROOT / path).read_bytes()),
    "reports": lambda path: make_results(path / "study"),
}
