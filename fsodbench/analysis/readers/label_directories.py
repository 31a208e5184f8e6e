"""Detections in one file for each image: YOLO text, as `save_txt` writes it, or VOC XML with scores."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fsodbench.analysis.readers.class_index import ClassIndex
from fsodbench.analysis.readers.detection_rows import build_detections, convert_rows, look_up_indices
from fsodbench.analysis.readers.image_index import ImageIndex, normalise_stem
from fsodbench.data.export.writers import make_output_names
from fsodbench.data.files import read_lines
from fsodbench.data.formats import voc
from fsodbench.data.formats.rows import compute_extent, parse_numbers
from fsodbench.data.imaging.images import read_header
from fsodbench.data.output_manifest import MANIFEST_NAME
from fsodbench.errors import DataError
from fsodbench.types import Detections, ImageInfo, ImageSet

CLASS_LIST = "classes.txt"
_MAX_BOX_VALUES = 6  # x, y, width, height, score and a tracker's id.
_ROTATED_BOX_VALUES = (8, 9)
_NO_SCORES_NOTE = (
    "The detections have no scores, so all have score 1 and AP does not measure their ranking. "
    "Ultralytics writes scores with `save_conf=True`."
)

_Row = tuple[Path, int, float | str, Sequence[float], float | None]  # File, line, class, `xyxy` box, score.


def read_yolo_detections(files: Sequence[Path], truth: ImageSet, notes: list[str]) -> Detections:
    """Rows are a class number, a box or polygon in fractions of the image, and an optional score."""
    class_list = files[0].with_name(CLASS_LIST) if files else None
    names = [name for _, name in read_lines(class_list)] if class_list and class_list.is_file() else None
    lines = [(file, *line) for file in files if file != class_list for line in read_lines(file)]
    lines = [line for line in lines if not line[2].startswith("#")]

    def locate_line(index: int) -> str:
        return f"{lines[index][0]}, line {lines[index][1]}"

    fields = convert_rows(
        lines, lambda entries: [parse_numbers(entry[2].split()) for entry in entries], locate_line
    )
    value_counts = {len(row) - 1 for row in fields}
    is_polygon = max(value_counts, default=0) > _MAX_BOX_VALUES
    if is_polygon and len(value_counts) == 1 and value_counts.isdisjoint(_ROTATED_BOX_VALUES):
        raise DataError(
            f"{locate_line(0)}: Every row has {max(value_counts)} values after its class, which could be "
            "keypoints or a polygon. Score the file that `save_json=True` writes instead."
        )

    def parse_entries(indices: Sequence[int]) -> list[_Row]:
        return [(*lines[i][:2], *_parse_yolo_row(fields[i], names, is_polygon)) for i in indices]

    rows = convert_rows(range(len(lines)), parse_entries, locate_line)
    category_ids = [int(row[2]) for row in rows] if names is None else []
    classes = ClassIndex(truth, names=names or (), category_ids=category_ids, convention="yolo")
    detections = _index_rows(rows, truth, classes, {}, notes)
    sizes = np.zeros((len(truth.images), 2))
    for index in np.unique(detections.image).tolist():
        sizes[index] = _get_image_size(truth.images[index])
    detections.boxes[:] *= np.tile(sizes, 2)[detections.image]
    return classes.resolve_labels(detections, notes)


def _parse_yolo_row(
    fields: Sequence[float], names: Sequence[str] | None, is_polygon: bool
) -> tuple[float | str, Sequence[float], float | None]:
    number, *values = fields
    if not number.is_integer() or number < 0 or len(values) < 4:
        raise ValueError("A line must be: class x y width height [score], with a class number from 0.")
    if names is not None and number >= len(names):
        raise ValueError(f"Class {number:g} is not in {CLASS_LIST}, which names {len(names)} classes.")
    coordinate_count = len(values) // 2 * 2 if is_polygon else 4
    coordinates, (score, *track_ids) = values[:coordinate_count], values[coordinate_count:] or [math.nan]
    if max(coordinates) > 2:
        raise ValueError("Coordinates must be fractions of the image, from 0 to 1, not pixels.")
    if score < 0 or score > 1 or not all(map(float.is_integer, track_ids)):
        raise ValueError("A box may be followed by a score from 0 to 1, and then by an integer track id.")
    if coordinate_count > 4:
        box = compute_extent(coordinates)
    else:
        x, y, width, height = coordinates
        box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    return number if names is None else names[int(number)], box, None if math.isnan(score) else score


def _get_image_size(image: ImageInfo) -> tuple[int, int]:
    if image.path and not image.window and image.path.is_file():
        header = read_header(image.path)
        return header.width, header.height
    if not (image.width and image.height):
        raise DataError(
            f"YOLO boxes are fractions of their image, and the truth has neither the file nor the size of "
            f"{image.name!r}."
        )
    return image.width, image.height


def read_voc_detections(files: Sequence[Path], truth: ImageSet, notes: list[str]) -> Detections:
    """Each `<object>` may have a `<score>` or a `<confidence>`."""
    rows: list[_Row] = []
    image_names = {}
    for file in files:
        parsed = voc.parse_label_file(str(file))
        for line, message in parsed.errors:
            raise DataError(f"{file}, line {line}: {message}")
        image_names[file] = parsed.image_name
        for (name, box, _), line, score in zip(parsed.rows, parsed.lines, parsed.scores, strict=True):
            try:
                rows.append((file, line, name, box, None if score is None else float(score)))
            except ValueError:
                raise DataError(f"{file}, line {line}: The score {score!r} is not a number.") from None
    classes = ClassIndex(truth, names={str(row[2]) for row in rows})
    return classes.resolve_labels(_index_rows(rows, truth, classes, image_names, notes), notes)


def _index_rows(
    rows: Sequence[_Row], truth: ImageSet, classes: ClassIndex, image_names: dict[Path, str], notes: list[str]
) -> Detections:
    """Convert `rows` to detections with provisional labels. `image_names` are those that the files state."""
    if not rows:
        return Detections.of()
    images = ImageIndex(truth)
    has_scores = rows[0][4] is not None
    is_predict_output = rows[0][0].with_name(MANIFEST_NAME).is_file()
    names_by_output = _map_output_names(truth, rows[0][0].suffix) if is_predict_output else {}
    if not has_scores:
        notes.append(_NO_SCORES_NOTE)

    def find_image(file: Path) -> int:
        # Annotation tools leave a stale `<filename>` in renamed files, so it must agree with the file's name.
        stated_name = image_names.get(file)
        if stated_name and (is_predict_output or normalise_stem(stated_name) == normalise_stem(file.stem)):
            return images.find_by_name(stated_name)
        return images.find_by_name(names_by_output.get(file.name, file.stem))

    def find_label(key: float | str) -> int:
        return classes.find_by_name(key) if isinstance(key, str) else classes.find_by_id(int(key))

    def convert_entries(entries: Sequence[_Row]) -> Detections:
        files, _, class_keys, boxes, scores = zip(*entries, strict=True)
        if any((score is not None) != has_scores for score in scores):
            raise ValueError("Either every detection must have a score, or none.")
        return build_detections(
            look_up_indices(files, find_image),
            look_up_indices(class_keys, find_label),
            np.array(boxes, np.float64),
            np.array(scores, np.float64) if has_scores else np.ones(len(entries)),
        )

    return convert_rows(rows, convert_entries, lambda index: f"{rows[index][0]}, line {rows[index][1]}")


def _map_output_names(truth: ImageSet, suffix: str) -> dict[str, str]:
    """The image name for each file name that `write_predictions` gives to the truth's images."""
    images = sorted(truth.images, key=lambda image: image.name)
    return dict(zip(make_output_names(images, suffix), (image.name for image in images), strict=True))
