"""Outputs replace only unmodified earlier output, unless `overwrite` is set."""

import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from fsodbench.bench.heatmap import Heatmap
from fsodbench.data.export.drawing import draw_predictions
from fsodbench.data.export.writers import write_predictions
from fsodbench.data.imaging.images import find_images
from fsodbench.data.output_manifest import MANIFEST_NAME
from fsodbench.errors import DataError
from fsodbench.reports.plots.map_figure import check_figure_path, write_map_figure
from fsodbench.types import Detections, ImageSet, Objects

DETECTIONS = Detections.of([0], [0], [[2, 3, 20, 25]], [0.5])


@pytest.fixture
def images(tmp_path):
    (tmp_path / "images").mkdir()
    for name in ("a.jpg", "b.jpg"):
        Image.new("RGB", (40, 30)).save(tmp_path / "images" / name)
    return ImageSet(("cat",), tuple(find_images(tmp_path / "images")), Objects.of())


def write_output(images, path, format, **options):
    if format == "jpeg":
        draw_predictions(images, DETECTIONS, path, **options)
    else:
        write_predictions(images, DETECTIONS, path, format, **options)


@pytest.mark.parametrize(
    ("format", "name"),
    [("coco", ""), ("yolo", "a.txt"), ("yolo", "classes.txt"), ("voc", "b.xml"), ("jpeg", "a.jpg")],
)
def test_edit_with_unchanged_size_and_mtime_is_preserved(images, tmp_path, format, name):
    output_path = tmp_path / "out"
    for _ in range(2):
        write_output(images, output_path, format)
    original = (output_path / name).read_bytes()
    status = (output_path / name).stat()
    (output_path / name).write_bytes(edited := original[:-3] + b"\1" + original[-2:])
    os.utime(output_path / name, ns=(status.st_atime_ns, status.st_mtime_ns))

    with pytest.raises(DataError, match="--overwrite"):
        write_output(images, output_path, format)
    assert (output_path / name).read_bytes() == edited
    write_output(images, output_path, format, overwrite=True)
    assert (output_path / name).read_bytes() == original


def test_resaved_coco_file_is_preserved(images, tmp_path):
    write_output(images, path := tmp_path / "out.json", "coco")
    document = json.loads(path.read_text()) | {"annotations": []}
    path.write_text(json.dumps(document, separators=(",", ":")))
    with pytest.raises(DataError, match="--overwrite"):
        write_output(images, path, "coco")


def test_copied_directory_counts_as_unmodified_output(images, tmp_path):
    write_output(images, tmp_path / "out", "yolo")
    copy = shutil.copytree(tmp_path / "out", tmp_path / "copy")
    os.utime(copy / MANIFEST_NAME, (0, 0))
    write_predictions(images, DETECTIONS[:0], copy, "yolo")
    assert (copy / "a.txt").read_text() == ""


def test_version_1_manifest_is_read(images, tmp_path):
    write_output(images, output_path := tmp_path / "out", "voc")
    (output_path / MANIFEST_NAME).write_text("format version 1\na.xml")
    with pytest.raises(DataError, match=r"would replace b\.xml;"):
        write_output(images, output_path, "voc")


def test_interrupted_overwrite_records_only_written_files(images, tmp_path):
    (output_path := tmp_path / "out").mkdir()
    (output_path / "b.jpg").write_text("user content")
    (tmp_path / "images" / "b.jpg").write_text("corrupt")
    with pytest.raises(DataError, match="not an image"):
        write_output(images, output_path, "jpeg", overwrite=True)
    with pytest.raises(DataError, match=r"would replace b\.jpg;"):
        write_output(images, output_path, "jpeg")


@pytest.mark.parametrize(("format", "path"), [("coco", "images/a.jpg"), ("jpeg", "images")])
def test_overwrite_never_replaces_an_input_image(images, tmp_path, format, path):
    with pytest.raises(DataError, match="replace the input"):
        write_output(images, tmp_path / path, format, overwrite=True)


def test_edited_heatmap_is_preserved(tmp_path):
    maps = [Heatmap("ffa", "attention", 0, np.zeros((8, 8, 3), np.uint8), np.eye(2, dtype=np.float32))]
    write_map_figure(maps, (1, 1), "title", path := tmp_path / "map.pdf")
    check_figure_path(path)
    path.write_bytes(path.read_bytes() + b"% An annotation, saved as an incremental update.\n")
    with pytest.raises(DataError, match="--overwrite"):
        check_figure_path(path)
    check_figure_path(path, overwrite=True)
