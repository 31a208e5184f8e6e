"""A rescorer, which reads original images and changes detections without any training."""

import numpy as np
import pandas as pd
import pytest
from plugin_cases import list_failed_checks, make_variant, run_methods

from fsodbench.data.imaging.images import load_image

BOX_COLUMNS = ["x1", "y1", "x2", "y2"]


def make_rescored_variant(label, weight):
    return make_variant(label, "meta_rcnn", rescorer={"kind": "colour", "weight": weight})


def compute_mean_colour(image, box):
    x1, y1, x2, y2 = np.rint(box).astype(int)
    return load_image(image)[y1:y2, x1:x2].mean(axis=(0, 1)) / 255


@pytest.mark.parametrize("method", ["tfa", "nearest_prototype"])
def test_rescored_method_passes_conformance_checks(method):
    assert list_failed_checks(method, {"rescorer": {"kind": "colour"}}) == []


def test_rescorer_reads_original_pixels_and_repeats_no_training(tmp_path):
    run_methods(tmp_path, ["meta_rcnn"])
    variants = [make_rescored_variant("unchanged", 0.0), make_rescored_variant("colour_only", 1.0)]
    study = run_methods(tmp_path, ["meta_rcnn", *variants])
    assert study.job_count == 4  # One prediction and one scoring for each variant.
    pd.testing.assert_frame_equal(study.read_detections("unchanged"), study.read_detections("meta_rcnn"))

    detections = study.read_detections("colour_only")
    assert detections.groupby("image")["score"].is_monotonic_decreasing.all()
    (split,) = study.plan.data.splits.values()
    shots = split.train.objects[split.select_shot_rows(2, seed=0)]
    shot_colours = np.array(
        [
            compute_mean_colour(split.train.images[x], box)
            for x, box in zip(shots.image, shots.boxes, strict=True)
        ]
    )
    large = detections.query("x2 - x1 > 20 and y2 - y1 > 20")  # Rounding their corners changes little.
    assert len(large) > 10
    expected = []
    for index, label, box in zip(large["image"], large["label"], large[BOX_COLUMNS].to_numpy(), strict=True):
        class_colour = shot_colours[shots.label == label].mean(axis=0)
        expected.append(1 - abs(compute_mean_colour(split.test.images[index], box) - class_colour).mean())
    np.testing.assert_allclose(large["score"], expected, atol=0.01)
