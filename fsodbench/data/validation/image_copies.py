"""Comparing the pixels of candidate copies, which are selected by name or by labels."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fsodbench.data.digests import get_file_stamp
from fsodbench.data.files import write_file
from fsodbench.data.imaging.images import load_pillow_image
from fsodbench.errors import DataError
from fsodbench.store import get_home_directory, make_key
from fsodbench.types import Floats, ImageInfo

if TYPE_CHECKING:  # Imported on demand, because it loads SciPy and most datasets need no comparison.
    from fsodbench.data.validation.registration import Thumbnail

_REVISION = 1  # Of the comparison, for its cached results.
_MAX_MISMATCHES = 4  # Per image and per copy found, so that a generic stem does not cost quadratic time.


class LabelledFile(NamedTuple):
    image_index: int
    path: Path
    aspect_ratio: float
    boxes: Floats  # [M, 4], normalised by the image's width and height.


class CandidateGroup(NamedTuple):
    """Each file of `first` may be a copy of any file of `second`."""

    first: Sequence[LabelledFile]
    second: Sequence[LabelledFile]
    search_warps: bool


def describe_file(image_index: int, image: ImageInfo, boxes: Floats) -> LabelledFile:
    assert image.path is not None
    size = max(image.width, 1), max(image.height, 1)
    return LabelledFile(image_index, image.path, size[0] / size[1], boxes / np.tile(size, 2))


def compute_pixel_digest(image: ImageInfo) -> str | None:
    """Return a digest of the decoded pixels, invariant to metadata and lossless conversion."""
    with suppress(DataError):
        decoded = load_pillow_image(image)
        return f"{decoded.size}{hashlib.sha256(decoded.tobytes()).hexdigest()}"
    return None


def match_copies(groups: Sequence[CandidateGroup]) -> list[tuple[int, int]]:
    """Return the `image_index` pair (`first`, `second`) of each copy. The result is cached."""
    if not groups:
        return []
    inputs = [
        [
            [(file.image_index, str(file.path), get_file_stamp(file.path), file.boxes) for file in files]
            for files in group[:2]
        ]
        for group in groups
    ]
    cache_path = get_home_directory() / "digests" / f"{make_key(_REVISION, inputs)}.json"
    with suppress(OSError, ValueError, TypeError):
        return [(first, second) for first, second in json.loads(cache_path.read_bytes())]
    pairs = [pair for group in groups for pair in _match_group(group)]
    with suppress(OSError):
        write_file(cache_path, json.dumps(pairs).encode())
    return pairs


def _match_group(group: CandidateGroup) -> Iterator[tuple[int, int]]:
    from fsodbench.data.validation.registration import correlate_unwarped, is_copy, normalise_maps

    candidates = list(_load_thumbnails(group.first))
    if not candidates:
        return
    details = normalise_maps(np.array([thumbnail.detail for _, thumbnail in candidates])).reshape(
        len(candidates), -1
    )
    for file, reference in _load_thumbnails(group.second):
        remaining_mismatches = _MAX_MISMATCHES
        for index in np.argsort(-correlate_unwarped(reference, details).max(axis=1), kind="stable"):
            candidate_file, candidate = candidates[index]
            if candidate_file.path == file.path:
                continue
            if is_copy(candidate, reference, search_warps=group.search_warps):
                remaining_mismatches += _MAX_MISMATCHES
                yield candidate_file.image_index, file.image_index
            elif not (remaining_mismatches := remaining_mismatches - 1):
                break


def _load_thumbnails(files: Sequence[LabelledFile]) -> Iterator[tuple[LabelledFile, "Thumbnail"]]:
    from fsodbench.data.validation.near_duplicates import SIDE_PX, load_grey_thumbnail
    from fsodbench.data.validation.registration import Thumbnail

    for file in files:
        box_mask = np.zeros((SIDE_PX, SIDE_PX), bool)
        for left, top, right, bottom in (file.boxes.clip(0, 1) * SIDE_PX).astype(int).tolist():
            box_mask[top : bottom + 1, left : right + 1] = True
        with suppress(DataError):  # `data check` reports files that cannot be decoded.
            yield file, Thumbnail(load_grey_thumbnail(file.path), file.aspect_ratio, box_mask)
