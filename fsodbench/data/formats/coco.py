"""COCO JSON, with Roboflow's exports and HIT-UAV's keys."""

import mmap
import re
from collections import Counter
from collections.abc import Iterable
from itertools import chain
from operator import attrgetter
from pathlib import Path

import msgspec
import numpy as np

from fsodbench.data.boxes import compute_rotated_extents
from fsodbench.data.files import MAX_JSON_BYTES, read_json
from fsodbench.data.formats.labels import Labels
from fsodbench.data.formats.rows import parse_flag, parse_optional_number
from fsodbench.data.names import get_base_name
from fsodbench.errors import DataError
from fsodbench.types import ImageInfo, ImageSet, Ints, Objects, Problem

# The `info` key that marks fsodbench's shot lists and predictions, so that they are not read as labels.
CONTENT_TYPE_KEY = "fsodbench_content"


class _Image(msgspec.Struct, gc=False):
    id: int | str
    file_name: str | int | None = None
    filename: str | None = None
    coco_url: str | None = None
    width: float | str | None = None
    height: float | str | None = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int | str
    bbox: tuple[float, ...] | None = None
    area: float | None = None
    iscrowd: bool | float | str | None = None
    difficult: bool | float | str | None = None
    attributes: object = None
    rotation: object = None
    segmentation: msgspec.Raw = msgspec.Raw()


class _Category(msgspec.Struct, gc=False):
    id: int | str
    name: str | int | float | None = None
    supercategory: object = None


class _Document(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation] = []
    annotation: list[_Annotation] = []
    info: object = None


def is_coco(path: str) -> bool:
    """Whether a JSON file holds a dataset's boxes, determined by a byte search without parsing.

    An empty or truncated export counts, so that it raises an error instead of silently removing a split.
    """
    if get_base_name(path).startswith(("captions_", "person_keypoints_", "stuff_", "panoptic_")):
        return False
    if not Path(path).stat().st_size:
        return True
    with Path(path).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        has_keys = (content.find(key, 0, MAX_JSON_BYTES) >= 0 for key in (b'"images"', b'"annotation'))
        is_truncated = not content[-200:].rstrip().endswith((b"}", b"]"))
        return (any if is_truncated else all)(has_keys) and content.find(
            CONTENT_TYPE_KEY.encode(), 0, 200
        ) < 0


def read_coco(path: Path | str) -> Labels:
    """Parse one COCO file. Image names are unchanged, and image paths are not resolved."""
    document = read_json(path, _Document)
    annotations = document.annotations or document.annotation
    images = tuple(
        _deduplicate_entries(
            ((image.id, image.name, image) for image in map(_make_image_info, document.images)),
            "image_id",
            path,
        )
    )
    categories = _deduplicate_entries(
        ((entry.id, str(entry.name), entry) for entry in document.categories), "category_id", path
    )
    image = _find_id_indices([info.id for info in images], annotations, "image_id")
    category = _find_id_indices([entry.id for entry in categories], annotations, "category_id")

    bboxes = [entry.bbox if entry.bbox and len(entry.bbox) == 4 else (np.nan,) * 4 for entry in annotations]
    boxes = np.fromiter(chain.from_iterable(bboxes), np.float64, 4 * len(bboxes)).reshape(-1, 4)
    stated_area = np.array([entry.area for entry in annotations], np.float64)  # None becomes NaN.
    with np.errstate(over="ignore", invalid="ignore"):
        area_px = np.where(np.isfinite(stated_area), stated_area, boxes[:, 2] * boxes[:, 3])
        boxes[:, 2:] += boxes[:, :2]
        angles_deg = np.fromiter(map(_parse_rotation_deg, annotations), np.float64, len(annotations))
        is_rotated = angles_deg != 0
        boxes[is_rotated] = compute_rotated_extents(boxes[is_rotated], np.radians(angles_deg[is_rotated]))

    names = [str(entry.id if entry.name in (None, "") else entry.name) for entry in categories]
    is_used = np.bincount(category[category >= 0], minlength=len(names)) > 0
    # Roboflow adds the project as a category, the parent of all the others.
    child_counts = Counter(str(entry.supercategory) for entry in categories)
    ids: dict[str, str | int] = {}
    parent_ids: dict[str, str | int] = {}
    aliases: dict[str | int, str | int] = {}
    for entry, name, has_boxes in zip(categories, names, is_used, strict=True):
        if not has_boxes and child_counts[name] and entry.supercategory != name:
            parent_ids[name] = entry.id
        elif ids.setdefault(name, entry.id) != entry.id:
            aliases[entry.id] = ids[name]
    label_by_name = {name: label for label, name in enumerate(ids)}
    labels = np.array([label_by_name.get(name, -1) for name in names] + [-1], np.int64)

    def make_problems(rows: Ints, message: str) -> list[Problem]:
        return [
            Problem(str(path), None, message.format(row + 1, annotations[row]), data_dropped=True)
            for row in rows.tolist()
        ]

    is_readable = np.isfinite(boxes).all(axis=1)
    problems = make_problems(
        np.flatnonzero(image < 0), "Annotation {} has the unknown `image_id` {.image_id!r}; excluded."
    )
    problems += make_problems(
        np.flatnonzero(category < 0),
        "Annotation {} has the unknown `category_id` {.category_id!r}; excluded.",
    )
    unreadable = make_problems(
        np.flatnonzero(~is_readable), "Annotation {} needs a `bbox` of four numbers, not {.bbox}."
    )
    difficult, crowd = (
        np.fromiter(map(parse_flag, map(attrgetter(flag), annotations)), np.bool_, len(annotations))
        for flag in ("difficult", "iscrowd")
    )
    objects = Objects(image, labels[category], boxes, difficult, crowd, area_px)
    objects = objects[is_readable & (image >= 0) & (category >= 0)]
    content = ImageSet(tuple(ids), images, objects, ids, "coco", parent_ids, category_id_aliases=aliases)
    # Label Studio states an image's stored size, but its boxes are on the image as a browser displays it.
    is_label_studio = isinstance(document.info, dict) and document.info.get("contributor") == "Label Studio"
    return Labels(
        content,
        [str(path)] * len(images),
        np.zeros(len(objects), np.int64),
        problems,
        unreadable,
        displayed_frame_files=frozenset([str(path)] if is_label_studio else []),
    )


def _make_image_info(image: _Image) -> ImageInfo:
    name = image.file_name or image.filename or get_base_name(image.coco_url or "") or image.id
    sides = map(parse_optional_number, (image.width, image.height))
    width, height = (round(side) if side and 0 < side < 2**31 else 0 for side in sides)
    return ImageInfo(image.id, str(name), width, height)


def _parse_rotation_deg(annotation: _Annotation) -> float:
    """Return CVAT's `attributes.rotation`, which FiftyOne exports as `rotation`."""
    attributes = annotation.attributes
    value = annotation.rotation
    if isinstance(attributes, dict):
        value = attributes.get("rotation", value)
    # The `bbox` of a mask, such as a rotated ellipse, is already the rotated shape's extent.
    if not value or re.search(rb"\d", annotation.segmentation):
        return 0.0
    return parse_optional_number(value) or 0.0


def _deduplicate_entries[T](
    entries: Iterable[tuple[int | str, str, T]], key: str, path: Path | str
) -> list[T]:
    """Return the first entry of each id, from `(id, name, entry)`. Equal ids must have equal names."""
    first_by_id: dict[int | str, tuple[str, T]] = {}
    for entry_id, name, entry in entries:
        first_name, _ = first_by_id.setdefault(entry_id, (name, entry))
        if name != first_name:
            raise DataError(
                f"{path} gives the {key} {entry_id!r} to two entries, {first_name!r} and {name!r}, so its "
                "boxes are ambiguous; give each entry a unique id."
            )
    return [entry for _, entry in first_by_id.values()]


def _find_id_indices(ids: list[int | str], annotations: list[_Annotation], key: str) -> Ints:
    """Return the index in `ids` of each annotation's `key`, or -1. `7` falls back to matching `"7"`."""
    index_by_id = {value: index for index, value in enumerate(ids)}
    values = list(map(attrgetter(key), annotations))
    if unknown_ids := set(values) - index_by_id.keys():
        index_by_text = {_format_id(value): index for value, index in index_by_id.items()}
        index_by_id |= {value: index_by_text.get(_format_id(value), -1) for value in unknown_ids}
    return np.fromiter(map(index_by_id.__getitem__, values), np.int64, len(values))


def _format_id(value: int | str) -> str:
    """Return the same string for `7`, `"7"` and `"7.0"`."""
    return re.sub(r"^(\d+)\.0+$", r"\1", str(value))
