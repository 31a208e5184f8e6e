"""Converting annotation boxes to the displayed frame of images that have an EXIF orientation.

An image has two coordinate frames: its stored pixels, and its displayed pixels after the orientation is
applied. Annotation tools use either one and do not record which. Every command works in the displayed frame.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from enum import IntEnum

import numpy as np

from fsodbench.data.boxes import compute_iou
from fsodbench.data.directories import get_directory
from fsodbench.data.formats.labels import Labels
from fsodbench.data.imaging.images import Header, orient_boxes, read_header
from fsodbench.data.names import get_suffix
from fsodbench.errors import DataError
from fsodbench.types import Detections, Floats, ImageInfo, ImageSet, Problem

_OVERSHOOT_TOLERANCE = 0.02  # Fraction of the shorter side by which a box may exceed a frame that it fits.
_MIN_MATCH_RATIO = 1.5


class Frame(IntEnum):
    """The values are votes: the sign of their sum is the majority."""

    STORED = -1
    UNKNOWN = 0
    DISPLAYED = 1


def read_oriented_headers(images: Iterable[ImageInfo]) -> dict[int, Header]:
    """Return the headers of the readable images whose orientation is not 1, by image index."""
    headers = {}
    for index, image in enumerate(images):
        try:
            header = read_header(image.path) if image.path else None
        except DataError:  # Scoring needs no pixels, so an unreadable image keeps its boxes.
            continue
        if header and header.orientation != 1:
            headers[index] = header
    return headers


def infer_frame_from_boxes(boxes: Floats, header: Header) -> Frame:
    """Return the frame that contains all `boxes`, or `UNKNOWN` unless exactly one does."""
    if not _is_size_transposed(header) or not len(boxes):
        return Frame.UNKNOWN
    max_corner = boxes.reshape(-1, 2).max(axis=0)
    limits = np.array(header[:2]) + 1 + _OVERSHOOT_TOLERANCE * min(header[:2])
    return Frame(int((max_corner <= limits).all()) - int((max_corner <= limits[::-1]).all()))


def orient_labels(
    labels: Labels, headers: Mapping[int, Header], read_all_labels: Callable[[], Labels]
) -> tuple[Labels, list[Problem]]:
    """Return `labels` in the displayed frame, and a problem for each converted image.

    `headers` is the result of `read_oriented_headers`. An ambiguous image takes its frame from the entire
    dataset (`read_all_labels`), so that the result is the same for every subset.
    """
    if labels.fractional or not headers:  # Normalised boxes state no size, and refer to the displayed image.
        return labels, []
    content = labels.content
    frames = {index: _infer_image_frame(labels, index, header) for index, header in headers.items()}
    if Frame.UNKNOWN in frames.values():
        votes = _FrameVotes(read_all_labels())
        for index, frame in frames.items():
            frames[index] = frame or votes.infer_frame(labels, index, headers[index])

    images = list(content.images)
    boxes = content.objects.boxes.copy()
    problems = []
    converted_orientations = {}
    for index, header in headers.items():
        image = images[index]
        rows = content.get_object_rows(index)
        is_stored = frames[index] is Frame.STORED
        if is_stored and image.path:
            converted_orientations[image.path] = header.orientation
            boxes[rows] = orient_boxes(boxes[rows], header)
        message = f"{image.name} has EXIF orientation {header.orientation}"
        if has_stored_size := _is_stored_size_stated(image, header):
            images[index] = replace(image, width=header.width, height=header.height)
            message += (
                f" and is {header.width} x {header.height}, not {image.width} x {image.height} as stated"
            )
        if has_stored_size or (is_stored and len(rows)):
            outcome = "were converted to" if is_stored else "are already on"
            message += f"; its boxes {outcome} the displayed image."
            problems.append(Problem(labels.files[index], None, message))
    objects = replace(content.objects, boxes=boxes)
    content = replace(
        content, images=tuple(images), objects=objects, converted_orientations=converted_orientations
    )
    return replace(labels, content=content), problems


def orient_detections(detections: Detections, truth: ImageSet, notes: list[str]) -> Detections:
    """Return `detections` in the displayed frame, and append a note to `notes` if they were converted.

    A detector that ignores EXIF predicts in the stored frame, so its boxes need the annotations' conversion.
    It is applied if it raises the count of matched objects by more than a factor of `_MIN_MATCH_RATIO`.
    """
    if not truth.converted_orientations:
        return detections
    converted = detections.boxes.copy()
    match_counts: Counter[Frame] = Counter()
    for index, image in enumerate(truth.images):
        if image.path is None or image.path not in truth.converted_orientations:
            continue
        header = Header(image.width, image.height, truth.converted_orientations[image.path])
        rows = detections.image == index
        truth_boxes = truth.objects.boxes[truth.get_object_rows(index), None]
        converted[rows] = orient_boxes(detections.boxes[rows], header)
        for frame, boxes in ((Frame.DISPLAYED, detections.boxes[rows]), (Frame.STORED, converted[rows])):
            top_boxes = boxes[np.argsort(-detections.score[rows], kind="stable")[: len(truth_boxes)]]
            match_counts[frame] += int((compute_iou(truth_boxes, top_boxes) >= 0.5).any(axis=1).sum())
    if match_counts[Frame.STORED] <= _MIN_MATCH_RATIO * match_counts[Frame.DISPLAYED]:
        return detections
    notes.append("The detections ignore EXIF orientation, as the truth does; both were converted.")
    return replace(detections, boxes=converted)


class _FrameVotes:
    """Evidence about the annotation tool's frame, for each annotation batch and for the entire dataset."""

    def __init__(self, labels: Labels) -> None:
        self._stored_size_votes: Counter[str | None] = Counter()  # From images that state the stored size.
        self._all_votes: Counter[str | None] = Counter()
        headers = read_oriented_headers(labels.content.images)
        frames = {index: _infer_image_frame(labels, index, header) for index, header in headers.items()}
        stored_size_indices = {
            i for i in headers if _is_stored_size_stated(labels.content.images[i], headers[i])
        }
        for index in stored_size_indices:
            self._stored_size_votes.update(dict.fromkeys(_get_scopes(labels, index), frames[index]))
        for index, frame in frames.items():
            if index in stored_size_indices:
                frame = frame or self.infer_frame(labels, index, headers[index])
            self._all_votes.update(dict.fromkeys(_get_scopes(labels, index), frame))

    def infer_frame(self, labels: Labels, index: int, header: Header) -> Frame:
        """Return the majority frame of the narrowest scope with one, else the one the stated size implies."""
        if _is_stored_size_stated(labels.content.images[index], header):
            votes = self._stored_size_votes
            default = Frame.STORED
        else:
            votes = self._all_votes
            default = Frame.DISPLAYED
        totals = (votes[scope] for scope in _get_scopes(labels, index))
        return Frame.DISPLAYED if next(filter(None, totals), default) > 0 else Frame.STORED


def _infer_image_frame(labels: Labels, index: int, header: Header) -> Frame:
    """Return the frame that the annotation of image `index` alone determines."""
    image = labels.content.images[index]
    frame = Frame.UNKNOWN
    if _is_stored_size_stated(image, header) or not (image.width or image.height):
        frame = infer_frame_from_boxes(
            labels.content.objects.boxes[labels.content.get_object_rows(index)], header
        )
    elif _is_size_transposed(header):
        frame = Frame.DISPLAYED
    return frame or (
        Frame.DISPLAYED if labels.files[index] in labels.displayed_frame_files else Frame.UNKNOWN
    )


def _get_scopes(labels: Labels, index: int) -> tuple[str, None]:
    """Return the image's batch (a COCO file or a label directory), then None for the entire dataset."""
    file = labels.files[index]
    return file if get_suffix(file) == "json" else get_directory(file), None


def _is_size_transposed(header: Header) -> bool:
    return header.orientation > 4 and header.width != header.height


def _is_stored_size_stated(image: ImageInfo, header: Header) -> bool:
    return _is_size_transposed(header) and (image.height, image.width) == header[:2]
