"""Dataset statistics and validation, as reported by `fsodbench data check`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fsodbench.data.boxes import compute_areas, compute_usable_mask
from fsodbench.data.datasets import build_image_set, choose_split
from fsodbench.data.export.drawing import write_contact_sheet
from fsodbench.data.files import format_error_without_path
from fsodbench.data.formats.labels import Labels
from fsodbench.data.formats.recognise import find_source
from fsodbench.data.validation.leaks import describe_leaks, find_leaks
from fsodbench.data.validation.near_duplicates import find_near_duplicates, load_grey_thumbnail
from fsodbench.errors import DataError, UserError
from fsodbench.types import Bools, ImageInfo, Problem

TOO_SMALL_PX = 8  # About the finest stride of a feature pyramid.
# A dataset above either limit is decoded only with `thorough=True`.
MAX_DECODED_IMAGES = 10_000
MAX_DECODED_PIXELS = 4 * 10**9


@dataclass(frozen=True)
class DataReport:
    """Counts after repairs, with dictionaries keyed by class name. Field names are the JSON output's keys."""

    format: str
    images: int
    objects: int
    objects_left_out: int
    negatives: int  # Images without objects.
    classes: dict[str, int]
    usable: dict[str, int]  # Objects that can be sampled as shots.
    sizes: dict[str, dict[str, int]]  # Small, medium and large, by COCO's rule.
    image_size_px: int
    too_small: dict[str, int]  # Under `TOO_SMALL_PX` once the longer side is `image_size_px`.
    train: str | None  # The subsets that a study uses; None where images are divided by seed.
    test: str | None
    train_images: int | None
    test_images: int | None
    decoded: bool  # Whether every image was decoded, and searched for near-duplicates.
    contact_sheet: str | None
    problems: list[Problem]


def check_dataset(
    path: Path,
    *,
    train: str | None = None,
    test: str | None = None,
    image_size_px: int = 640,
    sheet: Path | None = None,
    thorough: bool = False,
) -> DataReport:
    """Count a dataset's objects, list its problems, and write a contact sheet to `sheet`.

    Files in `problems` are relative to `path` if they are under it.
    """
    if image_size_px < 1:
        raise UserError(f"`image_size_px` must be at least 1, got {image_size_px}.")
    path = Path(path)
    source = find_source(path)
    labels = source.read_subsets(None)
    images, problems = build_image_set(labels, source, path)
    train_names, test_names, notes = choose_split(source, path, train, test)
    problems = source.notes + notes + problems + _find_duplicate_boxes(labels)
    problems += source.find_unresolved_names([*(train_names or []), *test_names])

    existing_images = [image for image in images.images if image.path]
    pixel_count = sum(image.width * image.height for image in existing_images)
    decoded = bool(existing_images) and (
        thorough or (len(existing_images) <= MAX_DECODED_IMAGES and pixel_count <= MAX_DECODED_PIXELS)
    )
    train_set = test_set = images.with_images([])
    if test_names:
        test_paths = source.get_image_paths(test_names)
        train_paths = source.get_image_paths(train_names) - (set() if train_names else test_paths)
        train_set, test_set = [
            images.with_images([i for i, image in enumerate(images.images) if image.path in paths])
            for paths in (train_paths, test_paths)
        ]
    leaks = find_leaks(train_set, test_set)
    problems += describe_leaks(train_set, test_set, leaks, path)
    leaked_indices = {leak.train_index for leak in leaks}
    train_images = [image for index, image in enumerate(train_set.images) if index not in leaked_indices]
    problems += _check_decoded_images(train_images, test_set.images, existing_images if decoded else [])
    if sheet is not None and existing_images:
        write_contact_sheet(images, Path(sheet))

    objects = images.objects

    def count_by_class(rows: Bools | slice) -> dict[str, int]:
        counts = np.bincount(objects.label[rows], minlength=len(images.classes))
        return dict(zip(images.classes, counts.tolist(), strict=True))

    size_bins = np.digitize(objects.area_px, [32**2, 96**2])
    longer_side_px = np.array([max(image.width, image.height) or image_size_px for image in images.images])
    side_px = np.sqrt(compute_areas(objects.boxes))
    return DataReport(
        format=source.format,
        images=len(images.images),
        objects=len(objects),
        objects_left_out=len(labels.content.objects) - len(objects),
        negatives=len(images.images) - len(np.unique(objects.image)),
        classes=count_by_class(slice(None)),
        usable=count_by_class(compute_usable_mask(objects)),
        sizes={
            name: count_by_class(size_bins == index)
            for index, name in enumerate(("small", "medium", "large"))
        },
        image_size_px=image_size_px,
        too_small=count_by_class(side_px * image_size_px / longer_side_px[objects.image] < TOO_SMALL_PX),
        train="+".join(map(str, train_names or ["the rest"])) if test_names else None,
        test="+".join(map(str, test_names)) or None,
        train_images=len(train_images) if test_names else None,
        test_images=len(test_set.images) if test_names else None,
        decoded=decoded,
        contact_sheet=str(sheet) if sheet is not None and existing_images else None,
        problems=_make_paths_relative(problems, path),
    )


def _find_duplicate_boxes(labels: Labels) -> list[Problem]:
    objects = labels.content.objects
    keys = np.column_stack([objects.image, objects.label, objects.boxes])
    order = np.lexsort(keys.T)
    duplicate_rows = order[1:][(keys[order[1:]] == keys[order[:-1]]).all(axis=1)]
    return [
        labels.make_problem(row, "has the same box twice; kept.") for row in sorted(duplicate_rows.tolist())
    ]


def _check_decoded_images(
    train: Sequence[ImageInfo], test: Sequence[ImageInfo], images_to_decode: Sequence[ImageInfo]
) -> list[Problem]:
    """Return a problem for each undecodable image and each near-duplicate of a training image in `test`."""
    problems = []
    thumbnails: dict[Path | None, NDArray[np.uint8]] = {}
    for image in images_to_decode:
        assert image.path is not None
        try:
            thumbnails[image.path] = load_grey_thumbnail(image.path)
        except DataError as error:
            problems.append(Problem(str(image.path), None, format_error_without_path(error, image.path)))
    train = [image for image in train if image.path in thumbnails]
    test = [image for image in test if image.path in thumbnails]
    train_pixels, test_pixels = ([thumbnails[image.path] for image in subset] for subset in (train, test))
    for train_index, test_index in find_near_duplicates(train_pixels, test_pixels):
        message = f"This test image is a near-duplicate of {train[train_index].name} in training; kept."
        problems.append(Problem(str(test[test_index].path), None, message))
    return problems


def _make_paths_relative(problems: Sequence[Problem], path: Path) -> list[Problem]:
    directory = Path(os.path.normpath((path if path.is_dir() else path.parent).absolute()))
    prefix = f"{directory.as_posix()}/"
    return [replace(problem, file=problem.file.removeprefix(prefix)) for problem in dict.fromkeys(problems)]
