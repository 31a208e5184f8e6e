"""Other tools' detections: detecting the format of a file or directory, and reading VOC `comp4` text."""

import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from fsodbench.analysis.readers.class_index import ClassIndex
from fsodbench.analysis.readers.coco_results import parse_coco_results
from fsodbench.analysis.readers.detection_rows import build_detections, convert_rows, look_up_indices
from fsodbench.analysis.readers.image_index import ImageIndex
from fsodbench.analysis.readers.label_directories import CLASS_LIST, read_voc_detections, read_yolo_detections
from fsodbench.data.directories import list_children
from fsodbench.data.files import MAX_JSON_BYTES, read_text
from fsodbench.data.names import match_class
from fsodbench.errors import DataError
from fsodbench.types import Detections, ImageSet

_COMP4_NAME = re.compile(r"(?:(?:.*?_)?det_[^_]+_|task2_)?(.+)", re.IGNORECASE)
_YOLO_ROW = re.compile(r"\s*\d+(\.0*)?([ \t]+-?([01](\.\d*)?|[\d.]+e-\d+)(?!\S)){4}")


def read_detections(path: str | Path, truth: ImageSet, notes: list[str] | None = None) -> Detections:
    """Detections that index `truth`, in file order. Messages for the user are appended to `notes`."""
    path = Path(path)
    notes = [] if notes is None else notes
    if not path.exists():
        raise DataError(f"There are no detections at {path}.")
    if path.is_file() and path.suffix.lower() not in (".txt", ".xml"):
        return parse_coco_results(read_text(path, MAX_JSON_BYTES), str(path), truth, notes)
    files = [file for file in list_children(path) if file.name[0] != "."] if path.is_dir() else [path]
    text_files, xml_files = (
        [file for file in files if file.suffix.lower() == suffix] for suffix in (".txt", ".xml")
    )
    if xml_files and len(xml_files) >= len([file for file in text_files if file.name != CLASS_LIST]):
        return read_voc_detections(xml_files, truth, notes)
    if text_files and not _is_yolo(text_files, truth):
        return _read_comp4(text_files, truth, notes)
    if text_files or (path.name == "labels" and not files):  # Ultralytics writes no file for an empty image.
        return read_yolo_detections(text_files, truth, notes)
    for name in ("predictions.json", "labels"):  # In the directory of an Ultralytics run.
        if (path / name).exists():
            return read_detections(path / name, truth, notes)
    raise DataError(
        f"{path} holds no predictions.json, no YOLO or VOC file for each image, and no files such as "
        "comp4_det_test_CLASS.txt."
    )


def _is_yolo(files: Sequence[Path], truth: ImageSet) -> bool:
    """Whether text files hold one image each, and not one class each, judged by the first nonempty file."""
    if any(file.name == CLASS_LIST for file in files) and "classes" not in truth.classes:
        return True
    file = next((file for file in files if file.stat().st_size), files[0])
    names_image = bool(ImageIndex(truth).list_candidates(file.stem))
    names_class = match_class(_parse_class_name(file, truth), truth.classes) is not None
    return (
        names_image if names_image != names_class else bool(_YOLO_ROW.match(read_text(file, MAX_JSON_BYTES)))
    )


def _parse_class_name(file: Path, truth: ImageSet) -> str:
    return file.stem if file.stem in truth.classes else _COMP4_NAME.sub(r"\1", file.stem)


def _read_comp4(files: Sequence[Path], truth: ImageSet, notes: list[str]) -> Detections:
    classes, images = ClassIndex(truth), ImageIndex(truth)
    by_label: dict[int, Path] = {}
    parts = []
    for file in files:
        try:
            label = classes.find_by_name(_parse_class_name(file, truth))
        except DataError as error:
            raise DataError(f"{file} must be named like comp4_det_test_CLASS.txt. {error}") from None
        if label >= 0 and by_label.setdefault(label, file) != file:
            raise DataError(f"{by_label[label]} and {file} both hold {truth.classes[label]!r}; keep one.")
        parts.append(_read_class_file(file, label, images))
    return classes.resolve_labels(Detections.concatenate(parts), notes)


def _read_class_file(path: Path, label: int, images: ImageIndex) -> Detections:
    lines = read_text(path, MAX_JSON_BYTES).splitlines()
    line_numbers = [number for number, line in enumerate(lines, 1) if line.strip()]

    def convert_lines(entries: Sequence[str]) -> Detections:
        rows = [tuple(line.strip().rsplit(maxsplit=5)) for line in entries]
        if set(map(len, rows)) - {6}:
            raise ValueError("A line must be: image score xmin ymin xmax ymax.")
        fields = chain.from_iterable(row[1:] for row in rows)
        values = np.fromiter(map(float, fields), np.float64).reshape(-1, 5)
        image = look_up_indices([row[0] for row in rows], images.find_by_name)
        # VOC's corners are inclusive, so a box under a pixel wide is written with xmax < xmin.
        min_corner, max_corner = values[:, 1:3], values[:, 3:]
        np.copyto(max_corner, min_corner, where=(max_corner < min_corner) & (max_corner > min_corner - 1.5))
        return build_detections(image, np.full(len(rows), label), values[:, 1:], values[:, 0])

    return convert_rows(
        [lines[line_number - 1] for line_number in line_numbers],
        convert_lines,
        lambda row: f"{path}, line {line_numbers[row]}",
    )
