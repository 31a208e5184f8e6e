"""Detections in JSON: a COCO results list, as Ultralytics also writes, or a COCO file with scores."""

import json
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

import msgspec
import numpy as np

from fsodbench.analysis.readers.class_index import ClassIndex, IdConvention, UnknownIdError
from fsodbench.analysis.readers.detection_rows import Id, build_detections, convert_rows
from fsodbench.analysis.readers.image_index import ImageIndex, is_file_stem
from fsodbench.errors import DataError
from fsodbench.types import Detections, ImageSet, Ints

_Key = tuple[Id | None, str | None]  # The id and the name of a row's image or category.


class _Row(msgspec.Struct, gc=False):
    bbox: tuple[float, float, float, float]
    score: float
    image_id: Id | None = None
    file_name: str | None = None
    category_id: Id | None = None
    category_name: Id | None = None


class _Image(msgspec.Struct):
    id: Id
    file_name: str | None = None


class _Category(msgspec.Struct):
    id: Id
    name: Id | None = None


class _File(msgspec.Struct):
    annotations: list[_Row]
    images: list[_Image] = []
    categories: list[_Category] = []


class _Names:
    """The names that a file gives to its image or category ids, in its header or in its rows."""

    def __init__(self, kind: str, header: Iterable[_Key], row_keys: Sequence[_Key], origin: str) -> None:
        self._kind = kind
        self._by_id: dict[Id | None, str] = {}
        for identifier, name in header:
            if name and self._by_id.setdefault(identifier, name) != name:
                raise DataError(
                    f"{origin} gives the {kind} id {identifier!r} to "
                    f"{self._by_id[identifier]!r} and {name!r}."
                )
        self._has_header = bool(self._by_id)
        self._by_id = {i: name for i, name in row_keys if name and i is not None} | self._by_id
        self.names = {name for _, name in row_keys if name} | set(self._by_id.values())
        self.unnamed_ids = [
            i for i, name in row_keys if not (name or self._has_header or i is None or i in self._by_id)
        ]

    def get_name_or_id(self, key: _Key) -> tuple[str, None] | tuple[None, Id]:
        identifier, name = key
        if name := name or self._by_id.get(identifier):
            return name, None
        if identifier is None:
            fields = (
                "`image_id` or `file_name`" if self._kind == "image" else "`category_id` or `category_name`"
            )
            raise DataError(f"It needs {fields}.")
        if self._has_header:
            raise DataError(f"The file lists no {self._kind} with the id {identifier!r}.")
        return None, identifier


def parse_coco_results(text: str, origin: str, truth: ImageSet, notes: list[str]) -> Detections:
    """`origin` names `text` in errors. A row's `file_name` and `category_name` take precedence over ids."""
    document = _parse_document(text, origin)
    rows = document.annotations
    image_keys, image_codes = _factorise_keys([row.image_id for row in rows], [row.file_name for row in rows])
    class_keys, class_codes = _factorise_keys(
        [row.category_id for row in rows], [row.category_name for row in rows]
    )
    image_names = _Names(
        "image", ((image.id, image.file_name) for image in document.images), image_keys, origin
    )
    class_names = _Names(
        "class",
        ((category.id, _format_name(category.name)) for category in document.categories),
        class_keys,
        origin,
    )
    images = ImageIndex(truth)
    find_image_by_id = images.choose_id_lookup(image_names.unnamed_ids, notes)
    classes = ClassIndex(
        truth,
        names=class_names.names,
        category_ids=class_names.unnamed_ids,
        convention=_detect_convention(image_keys, images, truth),
    )

    def find_image(key: _Key) -> int:
        name, image_id = image_names.get_name_or_id(key)
        return images.find_by_name(str(name), key[0]) if image_id is None else find_image_by_id(image_id)

    def find_label(key: _Key) -> int:
        name, category_id = class_names.get_name_or_id(key)
        return classes.find_by_name(str(name)) if category_id is None else classes.find_by_id(category_id)

    def convert_range(indices: Sequence[int]) -> Detections:
        span = slice(indices[0], indices[-1] + 1) if indices else slice(0)
        boxes = np.fromiter(chain.from_iterable([row.bbox for row in rows[span]]), np.float64).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        return build_detections(
            _look_up_codes(image_codes[span], image_keys, find_image),
            _look_up_codes(class_codes[span], class_keys, find_label),
            boxes,
            np.fromiter([row.score for row in rows[span]], np.float64),
        )

    detections = convert_rows(range(len(rows)), convert_range, lambda i: _locate_row(origin, i, len(rows)))
    try:
        return classes.resolve_labels(detections, notes)
    except UnknownIdError as error:
        index = [row.category_id for row in rows].index(error.category_id)
        raise DataError(f"{_locate_row(origin, index, len(rows))}: {error}") from None


def _factorise_keys(ids: Sequence[Id | None], names: Sequence[Id | None]) -> tuple[list[_Key], Ints]:
    """The distinct (id, name) pairs in order of appearance, and each row's index into them."""
    has_names = names.count(None) < len(names)
    values: Sequence[Any] = list(zip(ids, names, strict=True)) if has_names else ids
    codes = {value: code for code, value in enumerate(dict.fromkeys(values))}
    keys = [(value[0], _format_name(value[1])) if has_names else (value, None) for value in codes]
    return keys, np.fromiter(map(codes.__getitem__, values), np.int64, len(values))


def _look_up_codes(codes: Ints, keys: Sequence[_Key], find_index: Callable[[_Key], int]) -> Ints:
    indices = np.zeros(len(keys), np.int64)
    for code in np.flatnonzero(np.bincount(codes)).tolist():
        indices[code] = find_index(keys[code])
    return indices[codes]


def _format_name(name: Id | None) -> str | None:
    return None if name is None else str(name)


def _detect_convention(image_keys: Sequence[_Key], images: ImageIndex, truth: ImageSet) -> IdConvention:
    if all(name and i is not None and is_file_stem(i, name) for i, name in image_keys):
        return "ultralytics"
    if truth.format in ("coco", "") and all(i in images.by_id for i, _ in image_keys):
        return "pycocotools"
    return "results"


def _locate_row(origin: str, index: int, row_count: int) -> str:
    return f"{origin}, detection {index + 1} of {row_count}"


def _parse_document(text: str, origin: str) -> _File:
    try:
        content = msgspec.json.decode(text, type=list[_Row] | _File, strict=False)
        return content if isinstance(content, _File) else _File(content)
    except (msgspec.DecodeError, RecursionError):
        pass
    # Python writes NaN, which is not JSON. The `json` module accepts it, so the error can name the row.
    rows: list[Any] | None = None
    try:
        document = _File([])
        parsed = json.loads(text)
        if isinstance(parsed, list):
            rows = parsed
        elif isinstance(parsed, dict) and isinstance(parsed.get("annotations"), list):
            document = msgspec.convert(parsed | {"annotations": []}, _File, strict=False)
            rows = parsed["annotations"]
    except (ValueError, RecursionError) as error:
        raise DataError(
            f"{origin} is neither COCO JSON nor a .txt or .xml detection file: {error}."
        ) from None
    if rows is None:
        raise DataError(f"{origin} must hold a list of detections, or a COCO object with `annotations`.")
    row_count = len(rows)
    document.annotations = convert_rows(
        rows,
        lambda entries: msgspec.convert(entries, list[_Row], strict=False),
        lambda index: _locate_row(origin, index, row_count),
    )
    return document
