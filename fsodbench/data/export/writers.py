"""Writing detections in COCO, Label Studio, YOLO or VOC format."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any, Literal, get_args
from xml.etree import ElementTree

import msgspec
import numpy as np

from fsodbench.data.export import label_studio
from fsodbench.data.files import write_file
from fsodbench.data.formats.coco import CONTENT_TYPE_KEY
from fsodbench.data.imaging.video import VideoFrame
from fsodbench.data.names import fold_case, get_image_stem
from fsodbench.data.output_manifest import record_outputs
from fsodbench.data.overwrite import (
    CHECKSUM_PLACEHOLDER,
    check_not_input,
    check_output_directory,
    check_output_file,
    embed_checksum,
)
from fsodbench.errors import DataError, format_unknown_name
from fsodbench.types import Detections, ImageInfo, ImageSet, Objects

FORMAT_VERSION = 1
Format = Literal["coco", "coco-results", "label-studio", "yolo", "voc"]
FORMATS = get_args(Format)
_SUFFIXES = {"yolo": ".txt", "voc": ".xml"}  # Of the formats that have a file for each image.
_EMPTY_LIST = b"[]"  # It has no row to hold a checksum.


def write_predictions(
    images: ImageSet,
    detections: Detections,
    path: Path,
    format: Format = "coco",
    *,
    overwrite: bool = False,
    image_url: str | None = None,
) -> None:
    """Write one JSON file, or a directory with a YOLO or VOC file for each image.

    Label Studio's tasks have URLs that start with `image_url`, and get an XML configuration beside them.
    YOLO rows end with the score and `classes.txt` names the classes; VOC objects have a `<score>`.
    Without `overwrite`, only unmodified earlier predictions are replaced.
    """
    path = Path(path)
    if format not in FORMATS:
        raise DataError(format_unknown_name("format", format, FORMATS))
    check_output(path, format, images.images, overwrite=overwrite)
    if format == "coco":
        info = {
            CONTENT_TYPE_KEY: "predictions",
            "format_version": FORMAT_VERSION,
            "checksum": CHECKSUM_PLACEHOLDER,
        }
        write_file(path, embed_checksum(msgspec.json.encode(build_coco_document(images, detections, info))))
        return
    if format == "coco-results":
        _write_json_list(path, _build_coco_results(images, detections), {"checksum": CHECKSUM_PLACEHOLDER})
        return
    if format == "label-studio":
        tasks = label_studio.build_tasks(images, group_by_image(images, detections), image_url)
        _write_json_list(path, tasks, {"meta": {"checksum": CHECKSUM_PLACEHOLDER}})
        config = label_studio.format_label_config(images.classes, CHECKSUM_PLACEHOLDER)
        write_file(get_label_config_path(path), embed_checksum(config))
        return
    names = make_output_names(images.images, _SUFFIXES[format])
    with record_outputs(path) as write_output:
        if format == "yolo":
            write_output(
                "classes.txt", "".join(f"{' '.join(name.split())}\n" for name in images.classes).encode()
            )
        render = _format_yolo_text if format == "yolo" else _format_voc_xml
        for image, name, image_detections in zip(
            images.images, names, group_by_image(images, detections), strict=True
        ):
            write_output(name, render(image, image_detections, images.classes))


def check_output(
    path: Path, format: str, images: Sequence[ImageInfo] = (), *, overwrite: bool = False
) -> None:
    """Raise if the predictions for `images` cannot be written to `path`. Call it before predicting.

    `format` is one of `FORMATS`, or "jpeg" for drawings.
    """
    sources = {image.video if isinstance(image, VideoFrame) else image.path for image in images}
    input_paths = filter(None, sources)
    if format == "jpeg" or format in _SUFFIXES:
        names = (
            list(group_drawings(images))
            if format == "jpeg"
            else make_output_names(images, _SUFFIXES[format]) + ["classes.txt"] * (format == "yolo")
        )
        check_not_input((path / name for name in names), input_paths)
        check_output_directory(path, names, overwrite=overwrite)
        return
    if path.is_dir():
        raise DataError(f"{path} is a directory; name a file such as {path / 'predictions.json'}.")
    check_not_input([path], input_paths)
    is_empty_list = (
        path.is_file() and path.stat().st_size == len(_EMPTY_LIST) and path.read_bytes() == _EMPTY_LIST
    )
    check_output_file(path, overwrite=overwrite or is_empty_list)
    if format == "label-studio":
        label_studio.list_image_urls(images)
        check_output_file(get_label_config_path(path), overwrite=overwrite)


def get_label_config_path(tasks_path: Path) -> Path:
    return tasks_path.with_suffix(".label-config.xml")


def _write_json_list(path: Path, rows: list[dict[str, Any]], first_row_fields: Mapping[str, object]) -> None:
    rows = [*(row | dict(first_row_fields) for row in rows[:1]), *rows[1:]]
    write_file(path, embed_checksum(msgspec.json.encode(rows)))


def _build_coco_results(images: ImageSet, detections: Detections) -> list[dict[str, Any]]:
    """The list that pycocotools' `loadRes` reads. It ignores the names, by which `score` matches rows."""
    annotations = build_coco_document(images, detections, {})["annotations"]
    return [
        {key: row[key] for key in ("image_id", "category_id", "bbox", "score")}
        | {"file_name": images.images[image].name, "category_name": images.classes[label]}
        for row, image, label in zip(annotations, detections.image, detections.label, strict=True)
    ]


def build_coco_document(
    images: ImageSet, rows: Objects | Detections, info: Mapping[str, object]
) -> dict[str, Any]:
    """A COCO document that preserves the image ids and category ids of `images`."""
    unused_ids = (number for number in count(1) if number not in images.category_ids.values())
    ids = [
        images.category_ids[name] if name in images.category_ids else next(unused_ids)
        for name in images.classes
    ]
    sizes = rows.boxes[:, 2:] - rows.boxes[:, :2]
    columns: dict[str, Iterable[object]] = {
        "id": range(1, len(rows) + 1),
        "image_id": [images.images[index].id for index in rows.image.tolist()],
        "category_id": [ids[label] for label in rows.label.tolist()],
        "bbox": np.hstack([rows.boxes[:, :2], sizes]).tolist(),
    }
    if isinstance(rows, Objects):
        columns |= {"area": rows.area_px.tolist(), "iscrowd": rows.crowd.astype(int).tolist()}
    else:
        columns |= {
            "area": sizes.prod(axis=1).tolist(),
            "iscrowd": [0] * len(rows),
            "score": rows.score.tolist(),
        }
    return {
        "info": dict(info),
        "images": [
            {"id": image.id, "file_name": image.name, "width": image.width, "height": image.height}
            | (get_frame_fields(image) if isinstance(image, VideoFrame) else {})
            for image in images.images
        ],
        "categories": [{"id": i, "name": name} for i, name in zip(ids, images.classes, strict=True)],
        "annotations": [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)],
    }


def get_frame_fields(frame: VideoFrame) -> dict[str, object]:
    return {"video": frame.video.name, "frame": frame.index, "time_s": round(frame.time_s, 6)}


def group_drawings(images: Sequence[ImageInfo]) -> dict[str, list[int]]:
    """The indices into `images` of each drawing, by file name: a JPEG of an image, or an MP4 of a video."""
    stills: list[int] = []
    videos: dict[Path, list[int]] = defaultdict(list)
    for index, image in enumerate(images):
        (videos[image.video] if isinstance(image, VideoFrame) else stills).append(index)
    names = make_output_names([images[index] for index in stills], ".jpg")
    names += make_output_names([ImageInfo(0, path.stem, 0, 0) for path in videos], ".mp4")
    return dict(zip(names, [*([index] for index in stills), *videos.values()], strict=True))


def group_by_image(images: ImageSet, detections: Detections) -> list[Detections]:
    """Each image's detections, by descending score."""
    ordered = detections[np.lexsort((-detections.score, detections.image))]
    starts = np.searchsorted(ordered.image, np.arange(len(images.images) + 1)).tolist()
    return [ordered[starts[index] : starts[index + 1]] for index in range(len(images.images))]


def make_output_names(images: Sequence[ImageInfo], suffix: str) -> list[str]:
    """A unique, sanitised file name without directory components for each image."""
    names = []
    used_stems = {"classes"} if suffix == ".txt" else set[str]()
    for image in images:
        sanitised = re.sub(r'[\x00-\x1f/\\:*?"<>|]', "_", get_image_stem(image.name)).lstrip(". ") or "image"
        stem = sanitised = sanitised.encode(errors="replace")[:230].decode(errors="ignore")
        copy_numbers = count(2)
        while fold_case(stem) in used_stems:
            stem = f"{sanitised}_{next(copy_numbers)}"
        used_stems.add(fold_case(stem))
        names.append(stem + suffix)
    return names


def _format_yolo_text(image: ImageInfo, detections: Detections, classes: Sequence[str]) -> bytes:
    corners = detections.boxes.reshape(-1, 2, 2) / (image.width, image.height)
    values = np.column_stack([corners.mean(axis=1), corners[:, 1] - corners[:, 0], detections.score])
    rows = zip(detections.label.tolist(), values.tolist(), strict=True)
    return "".join(f"{label} {' '.join(f'{value:.6f}' for value in row)}\n" for label, row in rows).encode()


def _format_voc_xml(image: ImageInfo, detections: Detections, classes: Sequence[str]) -> bytes:
    def add_children(parent: ElementTree.Element, **fields: object) -> ElementTree.Element:
        for tag, value in fields.items():
            ElementTree.SubElement(parent, tag).text = re.sub(r"[\x00-\x1f]", " ", str(value))
        return parent

    root = add_children(ElementTree.Element("annotation"), filename=image.name)
    add_children(ElementTree.SubElement(root, "size"), width=image.width, height=image.height, depth=3)
    for label, box, score in zip(detections.label, detections.boxes.round(2), detections.score, strict=True):
        element = add_children(
            ElementTree.SubElement(root, "object"), name=classes[label], difficult=0, score=f"{score:.6f}"
        )
        add_children(
            ElementTree.SubElement(element, "bndbox"), xmin=box[0], ymin=box[1], xmax=box[2], ymax=box[3]
        )
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8")) + b"\n"
