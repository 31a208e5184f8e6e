"""Converting detections to pseudo-labels, ignore regions and background."""

import numpy as np

from fsodbench.data.sampling.mining import Mining, build_mined_set, select_mining_images
from fsodbench.data.sampling.training_sets import IGNORED, build_base_set, build_shot_set
from fsodbench.types import Detections, ImageInfo, ImageSet, Objects

CAR, BUS, BIKE = range(3)
IMAGES = tuple(ImageInfo(i, f"{i}.png", 500, 100) for i in range(3))


def make_box(x):
    return [x, 0, x + 20, 20]


TRAIN = ImageSet(
    ("car", "bus", "bike"),
    IMAGES,
    Objects.of(
        [0, 0, 0, 1, 1, 2], [CAR, BUS, BIKE, CAR, BUS, CAR], [*map(make_box, [0, 50, 100, 0, 400, 0])]
    ),
)
SHOTS = build_shot_set(TRAIN, np.arange(3), "ignore")
BASE_IMAGES = select_mining_images(build_base_set(TRAIN, ["car"], "ignore"), SHOTS)


def build_set_from_detections(*rows):
    """The mined set for detections given as (base image, label, x, score) rows."""
    image, label, x, score = zip(*rows, strict=True) if rows else [()] * 4
    detections = Detections.of(image, label, [*map(make_box, x)], score)
    return build_mined_set(SHOTS, BASE_IMAGES, detections, Mining(sure=0.5, unsure=0.2))


def get_labels_by_x(data, image):
    objects = data.images.objects[data.images.get_object_rows(image)]
    return dict(zip(objects.boxes[:, 0].tolist(), objects.label.tolist(), strict=True))


def test_without_detections_novel_objects_stay_unlabelled():
    data = build_set_from_detections()
    assert data.images.images == IMAGES
    assert [get_labels_by_x(data, i) for i in range(3)] == [{0: CAR, 50: BUS, 100: BIKE}, {0: CAR}, {0: CAR}]


def test_score_thresholds_select_label_ignore_region_or_background():
    data = build_set_from_detections(
        (0, BUS, 100, 0.5), (0, BUS, 200, 0.49), (0, BUS, 300, 0.19), (1, BIKE, 100, 0.9)
    )
    assert get_labels_by_x(data, 1) == {0: CAR, 100: BUS, 200: IGNORED}
    assert get_labels_by_x(data, 2) == {0: CAR, 100: BIKE}


def test_duplicates_and_base_class_detections_are_discarded():
    data = build_set_from_detections(
        (0, BUS, 2, 0.99), (0, BUS, 101, 0.6), (0, BIKE, 100, 0.7), (0, CAR, 200, 0.99)
    )
    assert get_labels_by_x(data, 1) == {0: CAR, 100: BIKE}


def test_mined_objects_are_not_supports():
    data = build_set_from_detections((0, BUS, 100, 0.9), (1, BIKE, 100, 0.9))
    assert [pool.tolist() for pool in data.supports] == [[0], [1], [2]]
