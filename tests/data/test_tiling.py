import numpy as np
import pytest
from miniatures import write_test_file
from small_datasets import make_image

from fsodbench.data.datasets import read_labels
from fsodbench.data.imaging.images import load_image, read_image_info
from fsodbench.data.transforms.tiling import tile_images
from fsodbench.errors import StudyError
from fsodbench.types import Detections, ImageInfo, ImageSet, Objects


def make_scene(boxes, width=1000, height=700, labels=0):
    return ImageSet(("a", "b"), (ImageInfo("s", "s.png", width, height),), Objects.of(0, labels, boxes))


def detect_ground_truth(tiling):
    """One exact detection for every fragment in every tile."""
    fragments = tiling.tiles.objects
    return Detections.of(
        fragments.image, fragments.label, fragments.boxes, np.where(fragments.crowd, 0.95, 0.9)
    )


def sort_rows(rows):
    return sorted(zip(rows.image.tolist(), rows.label.tolist(), rows.boxes.tolist(), strict=True))


def test_tiles_cover_scene_and_match_its_pixels(tmp_path):
    info = read_image_info(write_test_file(tmp_path / "a.png", make_image()))
    tiling = tile_images(ImageSet((), (info,), Objects.of()), 48, 0.25)
    assert [image.window[:2] for image in tiling.tiles.images] == [
        (x, y) for y in (0, 32) for x in (0, 36, 52)
    ]
    assert (load_image(tiling.tiles.images[-1]) == load_image(info)[32:, 52:]).all()
    assert len(tiling.merge_detections(Detections.of())) == 0
    assert tile_images(tiling.source, 100, 0.25).tiles.images == (info,)
    with pytest.raises(StudyError, match="overlap"):
        tile_images(tiling.source, 48, 1)


def test_fragment_under_half_of_object_area_is_crowd():
    tiling = tile_images(make_scene([(10, 10, 20, 20), (70, 10, 110, 30)], 200, 100), 100, 0)
    fragments = tiling.tiles.objects
    assert fragments.boxes.tolist() == [[10, 10, 20, 20], [70, 10, 100, 30], [0, 10, 10, 30]]
    assert (fragments.crowd.tolist(), tiling.source_rows.tolist()) == ([False, False, True], [0, 1, 1])


@pytest.mark.parametrize("overlap", [0, 0.2, 0.5])
@pytest.mark.parametrize("seed", range(5))
def test_exact_fragments_merge_into_source_objects(overlap, seed):
    rng = np.random.default_rng(seed)
    corners = np.array([(x, y) for x in range(0, 1000, 100) for y in range(0, 700, 100)]) + rng.integers(
        0, 30, (70, 2)
    )
    small = np.hstack([corners, corners + rng.integers(10, 60, (70, 2))])
    images = make_scene([*small, (130, 90, 870, 620)], labels=[0] * 70 + [1])
    tiling = tile_images(images, 256, overlap)
    assert sort_rows(tiling.merge_detections(detect_ground_truth(tiling))) == sort_rows(images.objects)


def test_merging_preserves_dense_overlapping_dota_objects(get_shared_path):
    images, _ = read_labels(get_shared_path("data/dota_sample"))
    tiling = tile_images(images, 512, 0.2)
    assert sort_rows(tiling.merge_detections(detect_ground_truth(tiling))) == sort_rows(images.objects)


def test_merging_keeps_higher_scoring_duplicate_per_class():
    tiling = tile_images(make_scene([], 150, 100), 100, 0.5)
    boxes = [(60, 10, 80, 30), (11, 11, 31, 31), (10, 10, 30, 30), (90, 50, 100, 70)]
    merged = tiling.merge_detections(Detections.of([0, 1, 1, 0], [0, 0, 1, 0], boxes, [0.6, 0.8, 0.5, 0.9]))
    assert (merged.boxes.tolist(), merged.score.tolist()) == (
        [[61, 11, 81, 31], [60, 10, 80, 30]],
        [0.8, 0.5],
    )
