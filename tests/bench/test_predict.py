"""The inputs and output formats of `predict`."""

import json
import shutil
from xml.etree import ElementTree

import av
import numpy as np
import pytest
import torch
from checkout import ROOT
from PIL import ExifTags, Image
from pycocotools.coco import COCO
from small_datasets import make_image

import fsodbench
from fsodbench.bench.fitting.predictions import Predictions
from fsodbench.data.imaging.video import iterate_frame_pixels, list_frames
from fsodbench.errors import UserError
from fsodbench.types import Detections, ImageInfo, ImageSet, Objects

RELEASED = ROOT / "tests/released/v0.1.0"
MODEL = RELEASED / "models/proto_rcnn.safetensors"
TRUTH = RELEASED / "data/annotations/instances_test.json"
SIZE = (121, 80)


@pytest.fixture(scope="module")
def detector():
    return fsodbench.load_detector(MODEL, precision="fp32")


def assert_equal_detections(actual, expected):
    assert len(expected)
    for column in ("image", "label", "boxes", "score"):
        np.testing.assert_array_equal(getattr(actual, column), getattr(expected, column))


@pytest.mark.parametrize("tile_px", [0, 64])
def test_images_arrays_tensors_and_batches_give_the_detections_of_their_files(detector, tmp_path, tile_px):
    images = [make_image(seed, SIZE) for seed in range(2)]
    for index, image in enumerate(images):
        image.save(tmp_path / f"{index}.png")
    expected = detector.predict(tmp_path, tile_px=tile_px).detections
    batch = np.stack(images)
    tensor = torch.tensor(batch).permute(0, 3, 1, 2)
    inputs = [iter(images), batch, (tensor / 255).requires_grad_(), [tmp_path / "0.png", tensor[1]]]
    for sources in inputs[: 1 if tile_px else None]:
        assert_equal_detections(detector.predict(sources, tile_px=tile_px).detections, expected)


def test_pillow_image_is_oriented_and_converted_like_its_file(detector, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    make_image(size=SIZE).convert("L").save(path := tmp_path / "rotated.png", exif=exif)
    with Image.open(path) as image:
        predictions = detector.predict(image, tile_px=0)
    assert_equal_detections(predictions.detections, detector.predict(path, tile_px=0).detections)
    with Image.open(*predictions.draw(tmp_path / "drawn")) as drawing:
        assert drawing.size == SIZE[::-1]
    with pytest.raises(UserError, match="refer to image files"):
        predictions.write(tmp_path / "tasks.json", "label-studio")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.zeros((40, 40, 2), np.uint8), r"got \[40, 40, 2\]"),
        (np.zeros((0, 40), np.uint8), r"got \[0, 40\]"),
        (np.full((40, 40, 3), 200.0), "from 0 to 1, got 200"),
        (torch.full((3, 40, 40), -2.0), "not normalised"),
        (np.full((40, 40), np.nan), "got nan"),
        (None, "got NoneType"),
    ],
)
def test_invalid_input_is_reported(detector, source, message):
    with pytest.raises(UserError, match=message):
        detector.predict(source)


def write_video(path, images, rotation=0):
    """Losslessly, at 10 frames per second."""
    with av.open(path, "w") as container:
        stream = container.add_stream("png", rate=10)
        (stream.cctx.width, stream.cctx.height), stream.cctx.pix_fmt = images[0].size, "rgb24"
        stream.set_display_rotation(rotation)
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    return path


def test_video_frames_give_the_detections_of_their_images(detector, tmp_path, run_cli, monkeypatch):
    monkeypatch.setattr("fsodbench.bench.fitting.sources._MAX_CHUNK_PIXELS", 2 * SIZE[0] * SIZE[1])
    images = [make_image(seed, SIZE) for seed in range(5)]
    video = write_video(tmp_path / "clip.mov", images)
    predictions = detector.predict(video, tile_px=0, frame_stride=2)
    assert_equal_detections(predictions.detections, detector.predict(images[::2], tile_px=0).detections)
    frames = predictions.to_frame()[["image", "video", "frame", "time_s"]].drop_duplicates()
    assert frames.values.tolist() == [
        [f"clip_00000{index}.jpg", "clip.mov", index, index / 10] for index in (0, 2, 4)
    ]

    options = ["--frame-stride", 2, "--tile", 0, "--draw", tmp_path / "drawn", "--threshold", 0]
    assert run_cli("predict", MODEL, video, "-o", tmp_path / "clip.json", *options)[0] == 0
    assert [image["frame"] for image in json.loads((tmp_path / "clip.json").read_text())["images"]] == [
        0,
        2,
        4,
    ]
    assert [frame.time_s for frame in list_frames(tmp_path / "drawn/clip.mp4", "")] == pytest.approx(
        [0, 0.2, 0.4]
    )


def test_video_rotation_is_applied(tmp_path):
    image = make_image(size=SIZE)
    (frame,) = list_frames(write_video(tmp_path / "phone.mov", [image], rotation=-90), "phone")
    (pixels,) = iterate_frame_pixels([frame])
    assert (frame.width, frame.height) == SIZE[::-1]
    assert pixels.tobytes() == image.transpose(Image.Transpose.ROTATE_270).tobytes()


def test_corrupt_video_is_reported_and_a_drawing_never_replaces_its_video(tmp_path, run_cli):
    (corrupt := tmp_path / "corrupt.mp4").write_text("not a video")
    status, _, message = run_cli("predict", MODEL, corrupt, "-o", tmp_path / "out.json")
    assert status == 2 and "cannot be read as a video" in message
    video = shutil.move(write_video(tmp_path / "clip.mov", [make_image()]), tmp_path / "clip.mp4")
    status, _, message = run_cli(
        "predict", MODEL, video, "-o", tmp_path / "out.json", "--draw", tmp_path, "--overwrite"
    )
    assert status == 2 and "would replace the input" in message


def test_results_list_loads_in_pycocotools_with_the_truths_ids(tmp_path, run_cli):
    document = json.loads(TRUTH.read_text())
    for rows, key in [
        ("images", "id"),
        ("categories", "id"),
        ("annotations", "image_id"),
        ("annotations", "category_id"),
    ]:
        for row in document[rows]:
            row[key] = 500 - row[key]
    (truth_path := tmp_path / "truth.json").write_text(json.dumps(document))
    command = [
        "predict",
        MODEL,
        RELEASED / "data/test",
        "-o",
        tmp_path / "results.json",
        "--format",
        "coco-results",
    ]
    assert run_cli(*command, "--ids-from", truth_path)[0] == 0
    truth = COCO(truth_path)
    rows = truth.loadRes(str(tmp_path / "results.json")).anns.values()
    assert len(rows) == fsodbench.score(truth_path, tmp_path / "results.json")["detections"] > 0
    for row in rows:
        assert truth.imgs[row["image_id"]]["file_name"].endswith(row["file_name"])
        assert truth.cats[row["category_id"]]["name"] == row["category_name"]


@pytest.fixture
def predictions(tmp_path):
    images = tuple(
        ImageInfo(name, name, 200, 100, tmp_path / "my photos" / name) for name in ("a&b.jpg", "empty.jpg")
    )
    image_set = ImageSet(("cat", '<b a="&">'), images, Objects.of())
    return Predictions(image_set, Detections.of([0], [1], [[20, 30, 120, 101]], [0.75]))


def test_label_studio_tasks_hold_percentages_and_match_their_configuration(predictions, tmp_path):
    predictions.write(tmp_path / "tasks.json", "label-studio")
    task, empty_task = json.loads((tmp_path / "tasks.json").read_text())
    assert task["data"] == {"image": "/data/local-files/?d=my%20photos/a%26b.jpg"}
    assert empty_task["predictions"][0]["result"] == []
    (region,) = task["predictions"][0]["result"]
    expected_box = {"x": 10, "y": 30, "width": 50, "height": 70, "rotation": 0}
    assert region["value"] == expected_box | {"rectanglelabels": ['<b a="&">']} and region["score"] == 0.75
    labels = ElementTree.parse(tmp_path / "tasks.label-config.xml").find("RectangleLabels")
    assert labels.attrib == {"name": region["from_name"], "toName": region["to_name"]}
    assert tuple(label.get("value") for label in labels) == predictions.images.classes


@pytest.mark.parametrize("format", ["coco-results", "label-studio"])
def test_only_an_unmodified_list_is_replaced(predictions, tmp_path, format):
    path = tmp_path / "out.json"
    for threshold in (1, 0, 0):
        predictions.above(threshold).write(path, format)
    path.write_text(path.read_text().replace("0.75", "0.5"))
    with pytest.raises(UserError, match="--overwrite"):
        predictions.write(path, format)
