"""Detections and test labels as Parquet files."""

import io
import json
import os
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from fsodbench.data.files import write_file
from fsodbench.errors import DataError
from fsodbench.types import Detections, Floats, ImageInfo, ImageSet, Objects

FORMAT_VERSION = 1
_CORNERS = ("x1", "y1", "x2", "y2")
_SIDE_STEPS = 64
_SCORE_BITS = 10


def round_detections(detections: Detections) -> Detections:
    """Quantise boxes and scores, which shrinks their file by three quarters. Score the returned detections.

    A corner moves by at most 1/128 of its box's side and half a pixel, so the relative error is no larger for
    small objects. A score keeps ten bits of its distance from 0 or 1, so high scores keep their order.
    """
    sides = np.tile(detections.boxes[:, 2:] - detections.boxes[:, :2], 2)
    step_px = np.exp2(np.floor(np.log2(sides.clip(0.5, _SIDE_STEPS) / _SIDE_STEPS)))
    nearest_bound = detections.score > 0.5
    mantissa, exponent = np.frexp(detections.score - nearest_bound)
    score = nearest_bound + np.ldexp(np.round(mantissa * 2**_SCORE_BITS), exponent - _SCORE_BITS)
    boxes = np.round(detections.boxes / step_px) * step_px
    return replace(detections, boxes=boxes, score=_to_float32(score).astype(np.float64))


def save_detections(path: Path, detections: Detections) -> None:
    """Store detections exactly and in order; `image` and `label` index the truth they belong to."""
    _write_rows(path, detections, {})


def load_detections(path: Path) -> Detections:
    return _read_rows(path, Detections)[0]


def save_truth(path: Path, truth: ImageSet) -> None:
    """Store the objects as rows, and the classes and images in the file's metadata.

    Image paths are stored relative to the deepest directory that holds all of them.
    """
    directories = {image.path.absolute().parent for image in truth.images if image.path}
    root = os.path.commonpath(directories) if directories else ""
    images = [
        asdict(image) | {"path": image.path and image.path.absolute().relative_to(root).as_posix()}
        for image in truth.images
    ]
    header: dict[str, Any] = {"classes": truth.classes, "category_ids": truth.category_ids, "images": images}
    header |= {"format": truth.format, "parent_category_ids": truth.parent_category_ids}
    # Stored as pairs, because a JSON object would turn integer keys into strings.
    header["image_id_aliases"] = list(truth.image_id_aliases.items())
    header["category_id_aliases"] = list(truth.category_id_aliases.items())
    header["converted_orientations"] = [
        (index, truth.converted_orientations[image.path])
        for index, image in enumerate(truth.images)
        if image.path and image.path in truth.converted_orientations
    ]
    _write_rows(path, truth.objects, header)


def load_truth(path: Path) -> ImageSet:
    """Read what `save_truth` wrote. The metadata keys that older files lack default to empty values."""
    objects, header = _read_rows(path, Objects)
    for image in header["images"]:
        image.update(
            path=image["path"] and Path(image["path"]), window=image["window"] and tuple(image["window"])
        )
    images = tuple(ImageInfo(**image) for image in header["images"])
    return ImageSet(
        tuple(header["classes"]),
        images,
        objects,
        header["category_ids"],
        format=header.get("format", ""),
        parent_category_ids=header.get("parent_category_ids", {}),
        image_id_aliases=dict(header.get("image_id_aliases", ())),
        category_id_aliases=dict(header.get("category_id_aliases", ())),
        converted_orientations={
            header["images"][index]["path"]: orientation
            for index, orientation in header.get("converted_orientations", ())
        },
    )


def _write_rows(path: Path, rows: Detections | Objects, header: dict[str, Any]) -> None:
    columns = {field.name: getattr(rows, field.name) for field in fields(rows)}
    columns.update(zip(_CORNERS, columns.pop("boxes").T, strict=True))
    float_columns = [name for name, column in columns.items() if column.dtype == np.float64]
    columns |= {
        name: narrowed
        for name in float_columns
        if np.array_equal(narrowed := _to_float32(columns[name]), columns[name])
    }
    table = pa.table(
        columns, metadata={"fsodbench": json.dumps({"format_version": FORMAT_VERSION, **header})}
    )
    content = io.BytesIO()
    pq.write_table(
        table,
        content,
        compression="zstd",
        compression_level=12,
        use_dictionary=["label"],
        column_encoding={"image": "DELTA_BINARY_PACKED"} | dict.fromkeys(float_columns, "BYTE_STREAM_SPLIT"),
        write_statistics=False,
        write_page_checksum=True,
    )
    write_file(path, content.getvalue())


@np.errstate(over="ignore")
def _to_float32(values: Floats) -> NDArray[np.float32]:
    return values.astype(np.float32)


def _read_rows[Rows: (Detections, Objects)](path: Path, row_type: type[Rows]) -> tuple[Rows, dict[str, Any]]:
    with path.open("rb") as stream:
        try:
            table = pq.ParquetFile(stream, page_checksum_verification=True).read(use_threads=False)
            header = json.loads((table.schema.metadata or {})[b"fsodbench"])
            if header["format_version"] > FORMAT_VERSION:
                raise DataError(f"{path} was written by a newer fsodbench; upgrade to read it.")
            columns = {name: table[name].to_numpy() for name in table.column_names}
            boxes = np.stack([columns.pop(corner) for corner in _CORNERS], axis=1)
            return row_type.of(
                boxes=boxes, **{name: column.copy() for name, column in columns.items()}
            ), header
        except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
            raise DataError(f"{path} is corrupt ({error}); delete it and run the study again.") from None
