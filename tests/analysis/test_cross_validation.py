import numpy as np
import pytest

from fsodbench.analysis.cross_validation import NO_FOLD, assign_folds, estimate_ap
from fsodbench.types import Detections, ImageInfo, ImageSet, Objects

BOX, BACKGROUND_BOX = (0, 0, 10, 10), (50, 50, 60, 60)


def make_labelled_set(image, label, classes="abc"):
    images = tuple(ImageInfo(i, f"{i}.jpg", 99, 99) for i in range(max(image) + 1))
    return ImageSet(tuple(classes), images, Objects.of(image, label, [BOX] * len(image)))


@pytest.mark.parametrize("seed", range(20))
def test_every_fold_trains_on_every_class(seed):
    rng = np.random.default_rng(seed)
    shots = make_labelled_set([*range(8), *rng.integers(8, size=5)], [0, 1, 2, *rng.integers(3, size=10)])
    folds = assign_folds(shots, 3, seed)
    for fold in range(3):
        assert set(shots.objects.label[folds[shots.objects.image] != fold]) == {0, 1, 2}


def test_folds_are_stratified_and_singleton_class_is_not_held_out():
    folds = assign_folds(make_labelled_set(range(10), [0] * 6 + [1] * 3 + [2]), 3, seed=0)
    assert sorted(folds[:6]) == [0, 0, 1, 1, 2, 2]
    assert sorted(folds[6:9]) == [0, 1, 2]
    assert folds[9] == NO_FOLD


def test_threshold_separates_true_and_false_positives():
    truth = make_labelled_set(range(4), [0] * 4, classes="ab")
    detections = Detections.of(
        [0, 1, 2, 0, 1], [0] * 5, [BOX] * 3 + [BACKGROUND_BOX] * 2, [0.9, 0.8, 0.605, 0.195, 0.1]
    )
    estimate = estimate_ap(truth, detections)
    assert estimate.threshold == pytest.approx(0.4)
    assert estimate.f1 == pytest.approx(2 * 3 / (3 + 4))
    assert estimate.ap50 == pytest.approx(76 / 101)  # Precision 1 at the 76 recall points up to 0.75.
    assert estimate.low < estimate.ap50 < estimate.high
    assert estimate.per_class == {"a": estimate.ap50, "b": None}
