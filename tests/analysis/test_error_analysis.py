import numpy as np
import pytest
from detection_cases import GROUPS, make_image_set, make_perfect_detections, sample_detections, sample_truth

import fsodbench
from fsodbench.types import Detections, Objects

FIRST_CAT, SECOND_CAT, DOG, COW = [0, 0, 19, 19], [100, 0, 119, 19], [200, 0, 249, 49], [300, 0, 349, 49]
# Two small cats, a dog and a cow; cats and dogs are novel.
TRUTH = make_image_set(Objects.of(0, [0, 0, 1, 2], [FIRST_CAT, SECOND_CAT, DOG, COW]), ("cat", "dog", "cow"))
TRUE_POSITIVES = [(0, FIRST_CAT, 0.9), (1, DOG, 0.9), (2, COW, 0.9)]


def compute_errors(rows):
    label, boxes, score = zip(*rows, strict=True)
    detections = Detections.of([0] * len(rows), label, boxes, score)
    table = fsodbench.score(TRUTH, detections, rule="voc", novel=["cat", "dog"], errors=True)["errors"]
    return {
        (row["size"], row["error"]): (row["count"], row["ap50_lost"])
        for row in table
        if row["group"] == "novel" and row["count"]
    }


@pytest.mark.parametrize(
    ("rows", "error", "size", "ap50_lost"),
    [
        ([], "missed", "small", 1 / 4),
        ([(0, [110, 0, 129, 19], 0.5)], "poor_box", "small", 1 / 4),
        ([(2, SECOND_CAT, 0.5)], "wrong_class_base", "small", 1 / 4),
        ([(1, SECOND_CAT, 0.5)], "wrong_class_novel", "small", 1 / 4),
        ([(0, SECOND_CAT, 0.5), (0, COW, 0.7)], "wrong_class_base", "medium", 1 / 12),
        ([(0, SECOND_CAT, 0.5), (0, FIRST_CAT, 0.7)], "duplicate", "small", 1 / 12),
        ([(0, SECOND_CAT, 0.5), (0, [0, 200, 200, 400], 0.7)], "background", "large", 1 / 12),
    ],
)
def test_single_error_has_expected_type_size_and_ap_loss(rows, error, size, ap50_lost):
    table = compute_errors(TRUE_POSITIVES + rows)
    assert table.keys() == {("all", error), (size, error)}
    assert table["all", error] == (1, pytest.approx(ap50_lost))


def test_perfect_detections_have_no_errors():
    assert compute_errors([*TRUE_POSITIVES, (0, SECOND_CAT, 0.5)]) == {}


def test_undetected_class_attributes_all_ap_loss_to_missed_objects():
    assert compute_errors(TRUE_POSITIVES[1:])["all", "missed"] == (2, 0.5)


@pytest.mark.parametrize("rule", ["coco", "voc07"])
def test_each_false_positive_has_one_type_and_corrections_raise_ap(rule):
    rng = np.random.default_rng(0)
    truth = sample_truth(rng)
    false_positives = sample_detections(rng, truth)
    detections = Detections.concatenate([make_perfect_detections(truth), false_positives])
    table = fsodbench.score(truth, detections, rule=rule, errors=True)["errors"]
    assert sum(row["count"] for row in table if row["size"] == "all") == len(false_positives)
    table = fsodbench.score(truth, false_positives, rule=rule, errors=True, novel=GROUPS["novel"])["errors"]
    assert min(row["ap50_lost"] for row in table if row["size"] == "all") > 0
