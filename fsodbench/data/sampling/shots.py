"""Sampling K objects of each class, and storing the sample as a list of boxes."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from hashlib import blake2b
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from fsodbench.data.boxes import compute_usable_mask
from fsodbench.data.export.writers import build_coco_document
from fsodbench.data.files import read_json, write_file
from fsodbench.data.formats.coco import CONTENT_TYPE_KEY, read_coco
from fsodbench.data.names import find_class, fold_case, get_image_stem
from fsodbench.errors import DataError
from fsodbench.types import ImageSet, Ints

FORMAT_VERSION = 2  # Version 1 has no ignore regions.


def sample_shots(
    images: ImageSet,
    classes: Sequence[str],
    shots: int,
    seed: int,
    *,
    side_range_px: tuple[float, float] | None = None,
    allow_fewer: bool = False,
) -> Ints:
    """Rows of `images.objects`: exactly `shots` distinct objects of each class, grouped by class.

    Each object's rank is a hash of its class, image name, box and `seed`. The sample is thus independent of
    file order and of other classes, and a smaller sample is a prefix of a larger one.
    `side_range_px` restricts it to objects with `low <= sqrt(width * height) < high`.
    With `allow_fewer`, a class with at least one but fewer than `shots` objects contributes them all.
    """
    if shots < 1:
        raise DataError(f"`shots` must be at least 1, got {shots}.")
    objects = images.objects
    allowed = compute_usable_mask(images.objects)
    range_note = ""
    if side_range_px is not None:
        sides = np.sqrt(np.abs((objects.boxes[:, 2:] - objects.boxes[:, :2]).prod(axis=1)))
        allowed &= (side_range_px[0] <= sides) & (sides < side_range_px[1])
        range_note = f" with sides from {side_range_px[0]:g} to {side_range_px[1]:g} pixels"
    sampled = [np.zeros(0, np.int64)]
    shortfalls = []
    for name in classes:
        in_class = objects.label == images.classes.index(find_class(name, images.classes))
        rows = shuffle_rows(images, np.flatnonzero(in_class & allowed), name, seed)
        if len(rows) < (1 if allow_fewer else shots):
            shortfalls.append(f"{name!r} has {len(rows)} usable objects{range_note} (of {in_class.sum()})")
        sampled.append(rows[:shots])
    if shortfalls:
        raise DataError(
            f"{', '.join(shortfalls)} but {shots} shots were requested; "
            "lower `shots` or remove the class from the split."
        )
    return np.concatenate(sampled)


def shuffle_rows(images: ImageSet, rows: Ints, name: str, seed: int) -> Ints:
    """`rows` of class `name`, permuted by `seed`. Duplicate boxes in an image count once."""
    distinct, position = np.unique(images.objects.image[rows], return_inverse=True)
    texts = (f"{seed}/{fold_case(name)}/{get_image_stem(images.images[i].name)}" for i in distinct.tolist())
    digests = b"".join(blake2b(text.encode(errors="replace"), digest_size=8).digest() for text in texts)
    keys = np.frombuffer(digests, "<u8")[position]
    # Rounded to 0.1 pixel, so that a dataset converted to another format gives the same shots.
    for column in np.rint(images.objects.boxes[rows] * 10).astype(np.int64).astype(np.uint64).T:
        keys = _mix_splitmix64(keys + column)
    return rows[np.unique(keys, return_index=True)[1]]


def _mix_splitmix64(keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The SplitMix64 finaliser. Unlike a NumPy generator's stream, it is the same in every version."""
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> np.uint64(31))


def list_ignored_rows(images: ImageSet, rows: Ints, other_objects: Literal["ignore", "background"]) -> Ints:
    """The rows of `images.objects` that are neither labels nor background when training on `rows`."""
    return np.setdiff1d(np.arange(len(images.objects)), rows) if other_objects == "ignore" else rows[:0]


def write_shots(
    images: ImageSet, rows: Ints, path: Path, other_objects: Literal["ignore", "background"] = "ignore"
) -> None:
    """Store shots as a COCO file, with file names relative to the common ancestor directory of `images`.

    With `other_objects="ignore"`, the other objects in the shots' images follow the shots with `iscrowd` 1.
    They have no `ignore` key: MMDetection discards such annotations, which makes them background.
    """
    subset = images.with_objects(np.concatenate([rows, list_ignored_rows(images, rows, other_objects)]))
    subset = replace(
        subset, objects=replace(subset.objects, crowd=np.arange(len(subset.objects)) >= len(rows))
    )
    subset = subset.with_images(np.unique(images.objects.image[rows]))
    info = {CONTENT_TYPE_KEY: "shots", "format_version": FORMAT_VERSION}
    write_file(Path(path), msgspec.json.encode(build_labelled_document(subset, images, info)))


def build_labelled_document(subset: ImageSet, images: ImageSet, info: Mapping[str, object]) -> dict[str, Any]:
    """`subset` as a COCO document, with file names relative to the common ancestor directory of `images`."""
    document = build_coco_document(subset, subset.objects, info)
    directories = {image.path.absolute().parent for image in images.images if image.path}
    root = os.path.commonpath(directories) if directories else ""
    for entry, image in zip(document["images"], subset.images, strict=True):
        entry["name"] = image.name
        if image.path:
            entry["file_name"] = image.path.absolute().relative_to(root).as_posix()
        if image.window:
            entry["window"] = image.window
    return document


class _Info(msgspec.Struct):
    format_version: int = 0


class _Image(msgspec.Struct):
    name: str = ""


class _ShotListHeader(msgspec.Struct):
    info: _Info = msgspec.field(default_factory=_Info)
    images: list[_Image] = []


def read_shots(images: ImageSet, path: Path) -> Ints:
    """The rows of `images.objects` that `write_shots` stored as shots, in the same order."""
    header = read_json(path, _ShotListHeader)
    if header.info.format_version not in range(1, FORMAT_VERSION + 1):
        raise DataError(f"{path} is not a shot list of format version 1 to {FORMAT_VERSION}.")
    labels = read_coco(path)
    if problems := labels.unreadable + labels.problems:
        raise DataError(f"{path}: {problems[0].message}")
    stored = labels.content.with_objects(~labels.content.objects.crowd)
    image_indices = {image.name: index for index, image in enumerate(images.images)}
    rows: dict[int, None] = {}
    for image, label, box in zip(
        stored.objects.image, stored.objects.label, stored.objects.boxes, strict=True
    ):
        image_name = header.images[image].name
        name = find_class(stored.classes[label], images.classes)
        if image_name not in image_indices:
            raise DataError(f"{path} names the image {image_name!r}, which is not among the training images.")
        matches = images.get_object_rows(image_indices[image_name])
        matches = matches[images.objects.label[matches] == images.classes.index(name)]
        matches = matches[(abs(images.objects.boxes[matches] - box) < 0.01).all(axis=1)]
        unused_rows = [row for row in matches.tolist() if row not in rows]
        if not unused_rows:
            raise DataError(
                f"{path} has a {name!r} in {image_name} that the dataset lacks; its labels changed."
            )
        rows[unused_rows[0]] = None
    return np.array(list(rows), np.int64)
