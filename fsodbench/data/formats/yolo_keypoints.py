"""Distinguishing YOLO pose rows from polygon rows where no `kpt_shape` is declared.

A row is the values after the class number. A pose row is `x y width height`, then `x y` or
`x y visibility` for each keypoint.
"""

from collections.abc import Sequence

import numpy as np

from fsodbench.data.files import read_lines
from fsodbench.data.formats.rows import parse_numbers
from fsodbench.errors import DataError
from fsodbench.types import Bools, Floats

_SAMPLE_FILE_COUNT = 100
_BOX_MARGIN = 0.1  # Fraction of a box's size by which a keypoint may lie outside it.
_MIN_POSE_FRACTION = 0.8  # Of the sampled rows.
_CONCLUSIVE_ROW_COUNT = 10


def is_pose_row(values: Sequence[float]) -> bool:
    """Whether a row has visibility flags and cannot be a polygon, whose coordinates are pairs from 0 to 1."""
    flags = set(values[6::3])
    return (
        len(values) > 4
        and len(values) % 3 == 1
        and flags <= {0, 1, 2}
        and (2 in flags or len(values) % 2 == 1)
    )


def detect_pose_labels(label_files: Sequence[str]) -> bool:
    """Whether the sampled rows all have one length, and their points lie in the box of their first four."""
    sample = _sample_rows(label_files)
    if len({len(row) for row in sample}) != 1 or len(sample[0]) < 7:
        return False
    rows = np.array(sample)
    value_count = rows.shape[1]
    if value_count % 3 == 1:
        triples = rows[:, 4:].reshape(len(rows), -1, 3)
        has_flags = value_count % 2 == 1 or np.isin(triples[..., 2], (0, 1, 2)).all()
        if has_flags and _match_keypoints(rows, triples[..., :2] * (triples[..., 2:] > 0)):
            return True
    if value_count % 2 or _are_parallelograms(rows):
        return False
    # Read as a pose, a small polygon is a large box that contains all of its vertices, the second included.
    is_conclusive = (
        len(rows) >= _CONCLUSIVE_ROW_COUNT or not _compute_containment_mask(rows, rows[:, None, 2:4]).all()
    )
    return is_conclusive and _match_keypoints(rows, rows[:, 4:].reshape(len(rows), -1, 2))


def _sample_rows(label_files: Sequence[str]) -> list[list[float]]:
    rows = []
    for file in label_files[:: len(label_files) // _SAMPLE_FILE_COUNT + 1]:
        try:
            rows += [
                parse_numbers(line.split())[1:] for _, line in read_lines(file) if not line.startswith("#")
            ]
        except (DataError, ValueError):  # The parser reports these files.
            continue
    return rows


def _compute_containment_mask(rows: Floats, points: Floats) -> Bools:
    """`[M, K]`: whether each of `points` `[M, K, 2]` lies in its row's box."""
    return np.asarray(
        (abs(points - rows[:, None, :2]) <= rows[:, None, 2:4] * (0.5 + _BOX_MARGIN)).all(axis=2)
    )


def _match_keypoints(rows: Floats, points: Floats) -> bool:
    """Whether most boxes lie in the image and contain their keypoints. (0, 0) is an unlabelled keypoint."""
    is_in_image = (abs(rows[:, :2] - 0.5) + rows[:, 2:4] * (0.5 - _BOX_MARGIN) <= 0.5).all(axis=1)
    has_all_points = (_compute_containment_mask(rows, points) | (points == 0).all(axis=2)).all(axis=1)
    return bool((is_in_image & has_all_points).mean() >= _MIN_POSE_FRACTION)


def _are_parallelograms(rows: Floats) -> bool:
    """Whether the rows are oriented boxes: four corners whose diagonals have one midpoint."""
    return rows.shape[1] == 8 and np.allclose(
        rows[:, 0:2] + rows[:, 4:6], rows[:, 2:4] + rows[:, 6:8], atol=0.01
    )
