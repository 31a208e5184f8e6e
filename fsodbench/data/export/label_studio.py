"""Detections as Label Studio tasks with pre-annotations, and the labelling configuration that they need."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.etree import ElementTree

import numpy as np

from fsodbench.errors import DataError
from fsodbench.types import Detections, ImageInfo, ImageSet

# The names in Label Studio's template for bounding boxes.
_IMAGE_TAG_NAME, _LABEL_TAG_NAME = "image", "label"


def list_image_urls(images: Sequence[ImageInfo], prefix: str | None = None) -> list[str]:
    """`prefix`, then each file's path below the directory that holds them all.

    The default is for Label Studio's local storage, with that directory's parent as the document root.
    """
    paths = [image.path.absolute() for image in images if image.path]
    if len(paths) < len(images):
        name = next(image.name for image in images if not image.path)
        raise DataError(
            f"Label Studio tasks refer to image files, and {name} has none; choose another format."
        )
    root = Path(os.path.commonpath([path.parent for path in paths] or [Path()]))
    prefix = f"/data/local-files/?d={quote(root.name)}/" if prefix is None else prefix
    return [prefix + quote(path.relative_to(root).as_posix()) for path in paths]


def build_tasks(
    images: ImageSet, detections_by_image: Sequence[Detections], url_prefix: str | None
) -> list[dict[str, Any]]:
    """One task for each image. Label Studio's boxes are percentages of the image's sides."""
    tasks = []
    urls = list_image_urls(images.images, url_prefix)
    for image, url, detections in zip(images.images, urls, detections_by_image, strict=True):
        corners = (100 * detections.boxes.reshape(-1, 2, 2) / (image.width, image.height)).clip(0, 100)
        rectangles = np.hstack([corners[:, 0], corners[:, 1] - corners[:, 0]]).tolist()
        rows = zip(rectangles, detections.label.tolist(), detections.score.tolist(), strict=True)
        regions = [
            {
                "id": f"box{index}",
                "type": "rectanglelabels",
                "from_name": _LABEL_TAG_NAME,
                "to_name": _IMAGE_TAG_NAME,
                "original_width": image.width,
                "original_height": image.height,
                "image_rotation": 0,
                "value": dict(zip(("x", "y", "width", "height"), rectangle, strict=True))
                | {"rotation": 0, "rectanglelabels": [images.classes[label]]},
                "score": score,
            }
            for index, (rectangle, label, score) in enumerate(rows)
        ]
        mean_score = float(detections.score.mean()) if len(detections) else 0.0
        prediction = {"model_version": "fsodbench", "score": mean_score, "result": regions}
        tasks.append({"data": {_IMAGE_TAG_NAME: url}, "predictions": [prediction]})
    return tasks


def format_label_config(classes: Sequence[str], comment: str) -> bytes:
    """The XML of a project's labelling interface."""
    view = ElementTree.Element("View")
    view.append(ElementTree.Comment(f" {comment} "))
    ElementTree.SubElement(view, "Image", name=_IMAGE_TAG_NAME, value=f"${_IMAGE_TAG_NAME}", zoom="true")
    labels = ElementTree.SubElement(view, "RectangleLabels", name=_LABEL_TAG_NAME, toName=_IMAGE_TAG_NAME)
    for name in classes:
        ElementTree.SubElement(labels, "Label", value=name)
    ElementTree.indent(view)
    return ElementTree.tostring(view, encoding="unicode").encode() + b"\n"
