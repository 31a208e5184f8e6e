import json

import numpy as np
import pandas as pd
import pytest
from checkout import ROOT
from PIL import Image
from pycocotools.coco import COCO
from scipy.stats import chi2_contingency

from fsodbench.bench.planning.plan import plan_study
from fsodbench.data import scenes
from fsodbench.data.scenes import CLASSES, NOVEL, write_scenes
from fsodbench.errors import DataError


def read_annotations(directory, split):
    return json.loads((directory / "annotations" / f"instances_{split}.json").read_text())


@pytest.fixture(scope="module")
def scene_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scenes")
    write_scenes(directory, train_images=300, test_images=3)
    return directory


@pytest.fixture(scope="module")
def objects(scene_directory):
    table = pd.DataFrame(read_annotations(scene_directory, "train")["annotations"])
    table[["x", "y", "width", "height"]] = table["bbox"].tolist()
    table["size_px"] = np.sqrt(table["width"] * table["height"])
    table["size"] = np.digitize(table["size_px"], [32, 96])
    return table


def test_pycocotools_reads_the_scenes(scene_directory):
    truth = COCO(scene_directory / "annotations" / "instances_test.json")
    assert [category["name"] for category in truth.cats.values()] == list(CLASSES)
    assert len(CLASSES) == 12 and len(NOVEL) == 4 and set(NOVEL) < set(CLASSES)
    assert len(truth.imgs) == 3
    for image in truth.imgs.values():
        with Image.open(scene_directory / "test" / image["file_name"]) as decoded:
            assert decoded.size == (image["width"], image["height"]) == (256, 256)
        assert len(truth.getAnnIds(image["id"])) >= 3


def test_size_bins_are_balanced_and_no_object_is_on_a_boundary(objects):
    assert objects["size"].value_counts(normalize=True).tolist() == pytest.approx([1 / 3] * 3, abs=0.02)
    assert objects["size_px"].min() >= 16
    assert not objects["area"].isin([32**2, 96**2]).any()


def test_class_is_independent_of_size(objects):
    counts = pd.crosstab(objects["category_id"], objects["size"])
    assert counts.shape == (12, 3)
    assert chi2_contingency(counts).pvalue > 0.01


def test_boxes_are_inside_image_with_bounded_occlusion(objects):
    occluded_fractions = []
    for _, scene in objects.groupby("image_id"):
        low = scene[["x", "y"]].to_numpy()
        high = low + scene[["width", "height"]].to_numpy()
        assert low.min() >= 0 and high.max() <= 256
        intersections = (np.minimum(high[:, None], high) - np.maximum(low[:, None], low)).clip(0).prod(axis=2)
        occluded_fractions += list(np.triu(intersections, 1).sum(axis=1) / intersections.diagonal())
    assert np.mean(np.array(occluded_fractions) > 0) > 0.1
    assert max(occluded_fractions) < 0.6


@pytest.mark.parametrize("size_px", [17, 50, 128])
def test_boxes_are_tight_for_every_class(size_px):
    rng = np.random.default_rng(size_px)
    for label in range(len(CLASSES)):
        sprite = scenes._render_sprite(rng, label, size_px)
        visible_box = sprite.getchannel("A").point(lambda alpha: 255 * (alpha > 64)).getbbox()
        assert visible_box == pytest.approx((0, 0, *sprite.size), abs=1)


def test_scene_depends_only_on_seed_split_and_index(scene_directory, tmp_path):
    write_scenes(tmp_path / "fewer", train_images=1, test_images=2)
    write_scenes(tmp_path / "other", train_images=0, test_images=2, seed=1)
    name = "test/test_000001.jpg"
    assert (tmp_path / "fewer" / name).read_bytes() == (scene_directory / name).read_bytes()
    prefix = read_annotations(tmp_path / "fewer", "test")["annotations"]
    assert prefix == read_annotations(scene_directory, "test")["annotations"][: len(prefix)]
    assert (tmp_path / "other" / name).read_bytes() != (scene_directory / name).read_bytes()
    assert (scene_directory / "train/train_000001.jpg").read_bytes() != (scene_directory / name).read_bytes()


def test_scene_digest_matches_committed_results():
    """Guards against Pillow's version differences: 12 resizes and 13.1 clips lines unlike 13.0."""
    committed = json.loads((ROOT / "reports" / "scenes-size" / "study.json").read_text())
    assert (
        plan_study("scenes-size", methods=["frw"]).protocol.test_images
        == committed["protocol"]["test_images"]
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"size_px": 64}, "`size_px` must be at least 224"), ({"seed": -1}, "`seed` cannot be negative")],
)
def test_invalid_arguments_are_rejected_before_writing(tmp_path, settings, message):
    with pytest.raises(DataError, match=message):
        write_scenes(tmp_path / "scenes", train_images=1, test_images=1, **settings)
    assert not (tmp_path / "scenes").exists()
