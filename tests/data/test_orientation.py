import json

import numpy as np
import pytest
from miniatures import format_voc_xml, write_test_file
from PIL import Image
from small_datasets import make_coco_document

from fsodbench.analysis.scoring import score
from fsodbench.data.check import check_dataset
from fsodbench.data.datasets import open_dataset, read_labels
from fsodbench.data.imaging.images import load_image

STORED_SIZE = (160, 96)
DISPLAYED_SIZE = (96, 160)
AMBIGUOUS_BOX = (8, 16, 40, 56)  # Fits both frames.
STORED_ONLY_BOX = (104, 8, 152, 48)
DISPLAYED_ONLY_BOX = (16, 112, 56, 152)


def write_image(path, orientation, stored_box=AMBIGUOUS_BOX, size=STORED_SIZE):
    """Write a black image with a white box on its stored pixels."""
    image = Image.new("RGB", size)
    exif = Image.Exif()
    image.paste((255, 255, 255), stored_box)
    exif[0x0112] = orientation
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".tif":
        image.save(path, exif=exif)
    else:
        image.save(path, exif=exif.tobytes(), quality=95)


def write_sample(path, orientation, box, stated_size=STORED_SIZE):
    write_image(path, orientation, box)
    write_test_file(path.with_suffix(".xml"), format_voc_xml([("ship", box)], path.name, stated_size))


def assert_boxes_cover_white_pixels(images):
    assert len(images.objects) == len(images.images) > 0
    for index, image in enumerate(images.images):
        pixels = load_image(image)
        rows, columns = np.nonzero(pixels[..., 1] > 127)
        expected = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert images.objects.boxes[images.get_object_rows(index)].tolist() == [expected], image.name
        assert pixels.shape[:2] == (image.height, image.width)


@pytest.mark.parametrize("verify_images", [True, False], ids=["train", "score"])
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
def test_stored_frame_boxes_are_converted_in_every_orientation(tmp_path, suffix, verify_images):
    for orientation in range(1, 9):
        write_sample(tmp_path / f"{orientation}.{suffix}", orientation, AMBIGUOUS_BOX)
    images, problems = read_labels(tmp_path, verify_images=verify_images)
    assert_boxes_cover_white_pixels(images)
    assert ["EXIF" in problem.message for problem in problems] == [True] * (7 if verify_images else 1)


@pytest.mark.parametrize("verify_images", [True, False], ids=["train", "score"])
def test_displayed_frame_boxes_are_unchanged_in_every_orientation(tmp_path, verify_images):
    for orientation in range(1, 9):
        size = DISPLAYED_SIZE if orientation > 4 else STORED_SIZE
        write_sample(tmp_path / f"{orientation}.jpg", orientation, AMBIGUOUS_BOX, size)
    images, problems = read_labels(tmp_path, verify_images=verify_images)
    assert (images.objects.boxes.tolist(), problems) == ([list(AMBIGUOUS_BOX)] * 8, ())


def test_subset_frame_is_inferred_from_entire_dataset(tmp_path):
    write_sample(tmp_path / "train/a.jpg", 6, STORED_ONLY_BOX)
    write_sample(tmp_path / "test/b.jpg", 3, AMBIGUOUS_BOX)
    write_image(tmp_path / "test/square.jpg", 8, size=(96, 96))
    write_test_file(tmp_path / "test/square.xml", format_voc_xml([("ship", AMBIGUOUS_BOX)], size=(96, 96)))
    assert_boxes_cover_white_pixels(open_dataset(tmp_path).test)
    assert_boxes_cover_white_pixels(read_labels(tmp_path, subset="test", verify_images=False)[0])
    assert sum("EXIF" in problem.message for problem in check_dataset(tmp_path).problems) == 3


def test_frame_is_inferred_per_directory(tmp_path):
    for directory, box in (("stored", STORED_ONLY_BOX), ("displayed", DISPLAYED_ONLY_BOX)):
        write_sample(tmp_path / directory / f"{directory}1.jpg", 6, box)
        write_sample(tmp_path / directory / f"{directory}2.jpg", 6, AMBIGUOUS_BOX)
        write_sample(tmp_path / directory / f"{directory}3.jpg", 3, AMBIGUOUS_BOX)
    images, _ = read_labels(tmp_path)
    expected = [DISPLAYED_ONLY_BOX, AMBIGUOUS_BOX, AMBIGUOUS_BOX]
    assert images.objects.boxes[:3].tolist() == list(map(list, expected))
    assert_boxes_cover_white_pixels(images.with_images([3, 4, 5]))


@pytest.mark.parametrize("verify_images", [True, False], ids=["train", "score"])
@pytest.mark.parametrize(
    ("contributor", "expected"), [("Label Studio", AMBIGUOUS_BOX), ("", (40, 8, 80, 40))]
)
def test_label_studio_boxes_are_in_the_displayed_frame(tmp_path, contributor, expected, verify_images):
    write_image(tmp_path / "images/a.jpg", 6)
    document = make_coco_document([("ship", AMBIGUOUS_BOX)], size=STORED_SIZE) | {
        "info": {"contributor": contributor}
    }
    images, _ = read_labels(
        write_test_file(tmp_path / "result.json", json.dumps(document)), verify_images=verify_images
    )
    assert images.objects.boxes.tolist() == [list(expected)]
    assert (images.images[0].width, images.images[0].height) == DISPLAYED_SIZE


@pytest.mark.parametrize("bbox", [[104, 8, 48, 40], [48, 104, 40, 48]], ids=["stored", "displayed"])
def test_exact_detections_in_either_frame_score_1_against_a_stored_frame_truth(tmp_path, bbox):
    write_image(tmp_path / "images/a.jpg", 6)
    truth = write_test_file(
        tmp_path / "truth.json", json.dumps(make_coco_document([("ship", STORED_ONLY_BOX)], size=STORED_SIZE))
    )
    rows = [{"image_id": 1, "category_id": 1, "bbox": bbox, "score": 0.9}]
    assert score(truth, write_test_file(tmp_path / "detections.json", json.dumps(rows)))[
        "ap"
    ] == pytest.approx(1)


def test_boxes_determine_the_frame_where_no_size_is_stated(tmp_path):
    write_sample(tmp_path / "a.jpg", 8, STORED_ONLY_BOX, (0, 0))
    assert_boxes_cover_white_pixels(read_labels(tmp_path)[0])
