"""The scale search, with a stub detector that is accurate only near its training scale."""

import math

import numpy as np
import pytest

from fsodbench.data.transforms.scale_search import ScaleCandidate, TrainingScale, search_scales
from fsodbench.types import Detections, ImageInfo, ImageSet, Objects

INPUT_PX = 448
OBJECT_PX = 40
UNTILED = TrainingScale(448, (448, 448))
TILED = TrainingScale(2000, (2000, 2000), 448)
TRUE_LABEL = 0
FALSE_LABEL = 1


def run_search(training_scale, cases):
    """`cases` holds (long side, object zoom) pairs. Returns the detections and the candidates that ran."""
    infos = tuple(ImageInfo(index, f"{index}.jpg", side, side) for index, (side, _) in enumerate(cases))
    calls = []

    def detect_objects(images, candidate):
        calls.append(candidate)
        rows = []
        for index, image in enumerate(images.images):
            window_px = candidate.tile_px or image.width / candidate.input_scale
            side_px = OBJECT_PX * cases[image.id][1]
            octaves = abs(math.log2(side_px * INPUT_PX / window_px / OBJECT_PX))
            if octaves <= 0.5:
                rows.append((index, TRUE_LABEL, [0, 0, side_px, side_px], 0.9 - 0.2 * octaves))
            else:  # One marginal false positive per tile.
                rows += [(index, FALSE_LABEL, [0, 0, 9, 9], 0.56)] * math.ceil(image.width / window_px) ** 2
        return Detections.of(*zip(*rows, strict=True))

    candidates = [training_scale.list_candidates(side) for side, _ in cases]
    return search_scales(detect_objects, ImageSet(("a", "b"), infos, Objects.of()), candidates, 0.5), calls


@pytest.mark.parametrize("training_scale", [UNTILED, TILED])
def test_every_zoom_in_range_is_detected_without_false_positives(training_scale):
    cases = [
        (round(training_scale.median_px * ratio), ratio**exponent)
        for ratio in (1 / 4, 1 / 2, 1, 2, 3, 7)
        for exponent in np.linspace(0, 1, 6)
    ]
    detections, _ = run_search(training_scale, cases)
    assert detections.image.tolist() == list(range(len(cases)))
    assert set(detections.label) == {TRUE_LABEL}


@pytest.mark.parametrize(
    ("training_scale", "side_px", "expected"),
    [
        (UNTILED, 330, ScaleCandidate()),
        (UNTILED, 620, ScaleCandidate()),
        (TILED, 2500, ScaleCandidate(448)),
        (TrainingScale(800, (300, 2400)), 2400, ScaleCandidate()),
    ],
)
def test_image_in_training_size_range_has_one_candidate(training_scale, side_px, expected):
    assert run_search(training_scale, [(side_px, 1)])[1] == [expected]


@pytest.mark.parametrize(("zoom", "expected"), [(1, [0, 1639, 857, 448]), (7, [0, 1639, 857])])
def test_finest_tiles_are_skipped_only_after_confident_coarse_result(zoom, expected):
    assert [candidate.tile_px for candidate in run_search(UNTILED, [(3136, zoom)])[1]] == expected


def test_image_without_detections_gives_empty_result():
    images = ImageSet(("a",), (ImageInfo(0, "a.jpg", 3136, 50),), Objects.of())
    assert len(search_scales(lambda *_: Detections.of(), images, [UNTILED.list_candidates(3136)], 0.5)) == 0
