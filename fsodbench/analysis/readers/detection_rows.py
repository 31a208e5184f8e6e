"""Bulk conversion of a detection file's rows, with errors that name the first invalid row."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fsodbench.errors import DataError
from fsodbench.types import Detections, Floats, Ints

Id = int | float | str


def convert_rows[T](
    rows: Sequence[Any], convert: Callable[[Sequence[Any]], T], locate_row: Callable[[int], str]
) -> T:
    """Return `convert(rows)`. If it fails, bisect `rows` and report `locate_row` of the first invalid one."""
    try:
        return convert(rows)
    except (DataError, ValueError) as error:
        message = str(error)
    start, stop = 0, len(rows)
    while True:
        middle = (start + stop + 1) // 2
        try:
            convert(rows[start:middle])
        except (DataError, ValueError) as error:
            stop, message = middle, str(error)
            if stop - start <= 1:
                break
        else:
            if middle == stop:
                break
            start = middle
    raise DataError(f"{locate_row(start)}: {message.replace('$[0].', '').replace(' - at `$[0]`', '')}")


def look_up_indices(keys: Sequence[Any], find_index: Callable[[Any], int]) -> Ints:
    """Apply `find_index` to `keys`, calling it once for each distinct key."""
    indices = {key: find_index(key) for key in dict.fromkeys(keys)}
    return np.fromiter(map(indices.__getitem__, keys), np.int64, len(keys))


def build_detections(image: Ints, label: Ints, boxes: Floats, score: Floats) -> Detections:
    """Raise ValueError unless `boxes` and `score` are finite and the corners are in order."""
    if not (np.isfinite(boxes).all() and np.isfinite(score).all()):
        raise ValueError("Its box or score is NaN or infinite.")
    if (boxes[:, 2:] < boxes[:, :2]).any():
        raise ValueError("Its width or height is negative.")
    return Detections.of(image, label, boxes, score)
