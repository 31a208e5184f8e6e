"""Finding the training images that duplicate a test image, and excluding them from training."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fsodbench.data.files import format_truncated_list
from fsodbench.data.validation.copy_groups import hash_candidate_duplicates
from fsodbench.data.validation.image_copies import (
    CandidateGroup,
    LabelledFile,
    compute_pixel_digest,
    describe_file,
    match_copies,
)
from fsodbench.data.validation.source_names import (
    get_stem,
    make_source_key,
    parse_roboflow_prefix,
    parse_scene_name,
    parse_source_stem,
)
from fsodbench.errors import DataError
from fsodbench.types import ImageInfo, ImageSet, Problem

_MAX_GROUP_SIZE = 64  # Labels or a stem common to more images are no evidence of a copy.
_BOX_TOLERANCE = 0.02  # As a fraction of the image's side.
_SIGNATURE_WEIGHTS = np.array([1_000_003, 7_368_787, 15_485_863, 32_452_843])


class Leak(NamedTuple):
    train_index: int
    test_index: int
    relation: str  # Completes "This training image ... the test image".


def find_leaks(train: ImageSet, test: ImageSet, digests: Mapping[Path, str] | None = None) -> list[Leak]:
    """Return a leak for each training image that duplicates a test image, in the order of `train`.

    `digests` holds the files' checksums if they are known. Only suspected copies are decoded.
    """
    if digests is None:
        digests = hash_candidate_duplicates(image.path for image in train.images + test.images if image.path)
    train_keys, test_keys = (
        [image.path and digests.get(image.path, image.path) for image in subset.images]
        for subset in (train, test)
    )
    leaks = {
        index: Leak(index, test_indices[0], "is a duplicate of")
        for train_indices, test_indices in _join_keys(train_keys, test_keys)
        for index in train_indices
    }
    for relation, find_pairs in (
        ("is from the same scene as", _find_common_scenes),
        ("is a duplicate of", _find_equal_pixels),
        ("is a resaved copy of", _find_resaved_copies),
    ):
        remaining = [i for i, image in enumerate(train.images) if i not in leaks and image.path]
        for index, test_index in find_pairs(train.with_images(remaining), test):
            leaks.setdefault(remaining[index], Leak(remaining[index], test_index, relation))
    return sorted(leaks.values())


def exclude_leaks(
    train: ImageSet, test: ImageSet, dataset_path: Path, digests: Mapping[Path, str] | None = None
) -> tuple[ImageSet, list[Problem]]:
    """Return `train` without duplicates of `test` images, and one problem that summarises any exclusions."""
    if not (leaks := find_leaks(train, test, digests)):
        return train, []
    description = _summarise_leaks(train, test, leaks)
    if len(leaks) == len(train.images):
        raise DataError(
            f"{dataset_path}: {description}, so the training set is empty. List different images for "
            "training and testing, or remove the test split so that one is held out by seed."
        )
    kept_indices = np.setdiff1d(np.arange(len(train.images)), [leak.train_index for leak in leaks])
    message = f"{description}; excluded from training."
    return train.with_images(kept_indices), [Problem(str(dataset_path), None, message, data_dropped=True)]


def describe_leaks(
    train: ImageSet, test: ImageSet, leaks: Sequence[Leak], dataset_path: Path
) -> list[Problem]:
    """Return a problem for each copy, and one for all files that are listed in both splits."""
    same_file_leaks = [
        leak for leak in leaks if train.images[leak.train_index].path == test.images[leak.test_index].path
    ]
    entries = [(dataset_path, _summarise_leaks(train, test, same_file_leaks))] if same_file_leaks else []
    for leak in sorted(set(leaks) - set(same_file_leaks)):
        path = train.images[leak.train_index].path
        test_name = test.images[leak.test_index].name
        assert path is not None
        entries.append((path, f"This training image {leak.relation} the test image {test_name}"))
    problems = [
        Problem(str(file), None, f"{text}; excluded from training.", data_dropped=True)
        for file, text in entries
    ]
    if leaks and len(leaks) == len(train.images):
        problems.append(
            Problem(str(dataset_path), None, "The training set is empty, so `run` and `fit` fail.")
        )
    return problems


def _summarise_leaks(train: ImageSet, test: ImageSet, leaks: Sequence[Leak]) -> str:
    def describe_leak(leak: Leak) -> str:
        image = train.images[leak.train_index]
        test_image = test.images[leak.test_index]
        if image.path == test_image.path:
            return f"{image.name} is in both splits"
        return f"{image.name} {leak.relation} {test_image.name}"

    verb = "duplicates a test image" if len(leaks) == 1 else "duplicate test images"
    examples = format_truncated_list(map(describe_leak, leaks), 3)
    return f"{len(leaks):,} of {len(train.images):,} training images {verb} ({examples})"


def _join_keys(
    train_keys: Iterable[Hashable], test_keys: Iterable[Hashable]
) -> list[tuple[list[int], list[int]]]:
    """Return the training and test indices of each common key. None matches nothing."""
    groups: defaultdict[Hashable, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for index, key in enumerate(test_keys):
        if key is not None:
            groups[key][1].append(index)
    for index, key in enumerate(train_keys):
        if key in groups:
            groups[key][0].append(index)
    return [group for group in groups.values() if group[0]]


def _describe_files(images: ImageSet, indices: Iterable[int]) -> list[LabelledFile]:
    existing_indices = (i for i in indices if images.images[i].path)
    return [
        describe_file(i, images.images[i], images.objects.boxes[images.get_object_rows(i)])
        for i in existing_indices
    ]


def _find_common_scenes(train: ImageSet, test: ImageSet) -> Iterator[tuple[int, int]]:
    """Yield index pairs whose images are tiles of one scene, or a tile and its scene."""
    train_scenes, test_scenes = (
        [parse_scene_name(image) for image in subset.images] for subset in (train, test)
    )
    if not any(train_scenes + test_scenes):
        return
    train_keys, test_keys = (
        [scene or parse_source_stem(image) for scene, image in zip(scenes, subset.images, strict=True)]
        for scenes, subset in ((train_scenes, train), (test_scenes, test))
    )
    for train_indices, test_indices in _join_keys(train_keys, test_keys):
        test_tiles = {get_stem(test.images[i]): i for i in test_indices if test_scenes[i]}
        train_tiles = {get_stem(train.images[i]): i for i in train_indices if train_scenes[i]}
        # Two tiles at one position with different pixels come from distinct scenes of one name.
        if stem := min(train_tiles.keys() & test_tiles.keys(), default=None):
            files = _describe_files(train, [train_tiles[stem]]), _describe_files(test, [test_tiles[stem]])
            if not match_copies([CandidateGroup(*files, search_warps=False)]):
                continue
        test_index = next(iter(test_tiles.values()), test_indices[0])
        yield from ((index, test_index) for index in (train_indices if test_tiles else train_tiles.values()))


def _find_equal_pixels(train: ImageSet, test: ImageSet) -> Iterator[tuple[int, int]]:
    """Yield index pairs with equal boxes and pixels, whose files differ in metadata or lossless format."""

    def compute_signatures(images: ImageSet) -> list[Hashable]:
        weights = np.rint(images.objects.boxes) @ _SIGNATURE_WEIGHTS
        sums = np.bincount(images.objects.image, weights, len(images.images)).tolist()
        return [
            (image.width, image.height, total) if total else None
            for image, total in zip(images.images, sums, strict=True)
        ]

    for train_indices, test_indices in _join_keys(compute_signatures(train), compute_signatures(test)):
        if len(train_indices) + len(test_indices) <= _MAX_GROUP_SIZE:
            train_digests = [compute_pixel_digest(train.images[i]) for i in train_indices]
            test_digests = [compute_pixel_digest(test.images[i]) for i in test_indices]
            for first, second in _join_keys(train_digests, test_digests):
                yield from ((train_indices[i], test_indices[second[0]]) for i in first)


def _find_resaved_copies(train: ImageSet, test: ImageSet) -> list[tuple[int, int]]:
    """Return index pairs with one source name, matching pixels and, except for Roboflow, equal boxes."""

    def make_key(image: ImageInfo) -> str | None:
        return None if image.window else make_source_key(image)

    groups = []
    for train_indices, test_indices in _join_keys(map(make_key, train.images), map(make_key, test.images)):
        images = [*(train.images[i] for i in train_indices), *(test.images[i] for i in test_indices)]
        is_export = any(map(parse_roboflow_prefix, images))
        if is_export or len(images) <= _MAX_GROUP_SIZE:
            first, second = _describe_files(train, train_indices), _describe_files(test, test_indices)
            if is_export:
                groups.append(CandidateGroup(first, second, search_warps=True))
            else:
                pairs = (pair for pair in product(first, second) if _have_equal_boxes(*pair))
                groups += (
                    CandidateGroup([file], [test_file], search_warps=False) for file, test_file in pairs
                )
    return match_copies(groups)


def _have_equal_boxes(first: LabelledFile, second: LabelledFile) -> bool:
    if not 0 < len(first.boxes) == len(second.boxes):
        return False
    return bool(abs(np.sort(first.boxes, axis=0) - np.sort(second.boxes, axis=0)).max() <= _BOX_TOLERANCE)
