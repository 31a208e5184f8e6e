"""Validating annotations against their images: sizes come from image headers, and boxes are clipped."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fsodbench.data.boxes import compute_areas
from fsodbench.data.files import LimitError, format_error_without_path, format_truncated_list
from fsodbench.data.formats.labels import Labels
from fsodbench.data.imaging.images import Header, read_header
from fsodbench.data.validation.orientation import orient_labels, read_oriented_headers
from fsodbench.errors import DataError
from fsodbench.types import Floats, ImageInfo, ImageSet, Problem

_ROUNDING_PX = 0.5  # A box that overshoots by less is clipped without a problem being reported.


def convert_labels(labels: Labels, read_all_labels: Callable[[], Labels]) -> tuple[ImageSet, list[Problem]]:
    """Return unrepaired boxes in pixels of the displayed images, and one problem for all EXIF conversions."""
    if not labels.fractional:
        labels, problems = orient_labels(
            labels, read_oriented_headers(labels.content.images), read_all_labels
        )
        if len(problems) > 1:  # Scoring prints every problem.
            message = f"{problems[0].message} `fsodbench data check` lists {len(problems) - 1:,} more."
            problems = [replace(problems[0], message=message)]
        return labels.content, problems
    _require_images(labels)
    images = []
    for image in labels.content.images:
        assert image.path is not None
        width, height, _ = read_header(image.path)
        images.append(replace(image, width=width, height=height))
    return _denormalise_boxes(replace(labels.content, images=tuple(images))), []


def repair_labels(labels: Labels, read_all_labels: Callable[[], Labels]) -> tuple[ImageSet, list[Problem]]:
    """Return the loadable images with valid boxes, and a problem for each change.

    If no image file exists, all images are kept, with the sizes that their annotations state.
    """
    problems: list[Problem] = []
    if any(image.path for image in labels.content.images):
        labels = _apply_image_sizes(labels, read_all_labels, problems)
    elif labels.fractional:
        _require_images(labels)
    elif labels.files:
        problems.append(Problem(labels.files[0], None, "No image was found; only annotations were read."))
    if labels.fractional:
        labels = replace(labels, content=_denormalise_boxes(labels.content))
    return _repair_boxes(labels, problems), problems


def _require_images(labels: Labels) -> None:
    if files_without_image := [
        file for file, image in zip(labels.files, labels.content.images, strict=True) if not image.path
    ]:
        files = format_truncated_list(files_without_image, 3)
        raise DataError(f"YOLO boxes are normalised by the image size, but there is no image for {files}.")


def _compute_box_limits(images: ImageSet) -> Floats:
    """Return `[M, 4]` (width, height, width, height) of each object's image; infinite where unknown."""
    sizes = np.array([(image.width, image.height) for image in images.images], np.float64).reshape(-1, 2)
    return np.tile(np.where(sizes > 0, sizes, np.inf), 2)[images.objects.image]


def _denormalise_boxes(images: ImageSet) -> ImageSet:
    with np.errstate(over="ignore"):
        boxes = images.objects.boxes * _compute_box_limits(images)
    return replace(images, objects=replace(images.objects, boxes=boxes, area_px=compute_areas(boxes)))


def _apply_image_sizes(
    labels: Labels, read_all_labels: Callable[[], Labels], problems: list[Problem]
) -> Labels:
    headers = _read_verified_headers(labels, problems)
    oriented_headers = {index: header for index, header in headers.items() if header.orientation != 1}
    labels, conversions = orient_labels(labels, oriented_headers, read_all_labels)
    problems += conversions
    images = list(labels.content.images)
    for index, header in headers.items():
        image = images[index]
        if (image.width, image.height) == header[:2]:
            continue
        images[index] = ImageInfo(image.id, image.name, header.width, header.height, image.path)
        if image.width or image.height:
            sizes = f"{image.name} is {header.width} x {header.height}, not {image.width} x {image.height}"
            problems.append(
                Problem(labels.files[index], None, f"{sizes} as stated; the image's size is used.")
            )
    return replace(labels, content=replace(labels.content, images=tuple(images))).select_images(list(headers))


def _read_verified_headers(labels: Labels, problems: list[Problem]) -> dict[int, Header]:
    """Return each loadable image's header by index. Append missing and corrupt images to `problems`."""
    images = labels.content.images
    headers = {}
    files_with_images = {file for file, image in zip(labels.files, images, strict=True) if image.path}
    missing_names: dict[tuple[str, int | None], list[str]] = {}
    for index, (image, file) in enumerate(zip(images, labels.files, strict=True)):
        if image.path is None:
            missing_names.setdefault((file, index if file in files_with_images else None), []).append(
                image.name
            )
            continue
        try:
            headers[index] = read_header(image.path, verify=True)
        except LimitError:
            raise
        except DataError as error:
            message = format_error_without_path(error, image.path).rstrip(".")
            problems.append(Problem(str(image.path), None, f"{message}; excluded.", data_dropped=True))
    for (file, _), names in missing_names.items():
        problems.append(
            Problem(
                file, None, f"No image for {format_truncated_list(names, 3)}; excluded.", data_dropped=True
            )
        )
    return headers


def _repair_boxes(labels: Labels, problems: list[Problem]) -> ImageSet:
    objects = labels.content.objects
    stated_boxes = objects.boxes
    ordered = np.hstack(
        [
            np.minimum(stated_boxes[:, :2], stated_boxes[:, 2:]),
            np.maximum(stated_boxes[:, :2], stated_boxes[:, 2:]),
        ]
    )
    boxes = ordered.clip(0, _compute_box_limits(labels.content))
    is_degenerate = (ordered[:, 2:] <= ordered[:, :2]).any(axis=1)
    is_kept = np.asarray((boxes[:, 2:] > boxes[:, :2]).all(axis=1))
    masks_by_message = {
        "has no width or height; excluded.": is_degenerate,
        "lies outside the image; excluded.": ~is_kept & ~is_degenerate,
        "has its corners reversed; swapped.": is_kept & (ordered != stated_boxes).any(axis=1),
        "extends outside the image; clipped.": is_kept & (abs(boxes - ordered) > _ROUNDING_PX).any(axis=1),
    }
    for message, rows in masks_by_message.items():
        for row in np.flatnonzero(rows).tolist():
            corners = ", ".join(f"{value:g}" for value in stated_boxes[row].round(1))
            problems.append(
                labels.make_problem(row, f"at ({corners}) {message}", data_dropped=not is_kept[row])
            )
    # A stated area may be a mask's, so it is kept unless it is not positive or exceeds a changed box's area.
    is_changed = (boxes != stated_boxes).any(axis=1)
    area_px = np.where(is_changed, np.minimum(objects.area_px, compute_areas(boxes)), objects.area_px)
    area_px = np.where(area_px > 0, area_px, compute_areas(boxes))
    return replace(labels.content, objects=replace(objects, boxes=boxes, area_px=area_px)[is_kept])
