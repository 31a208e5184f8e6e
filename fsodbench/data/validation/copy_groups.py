"""Grouping copies of one image and tiles of one scene, so that a split by seed keeps them together."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path

import numpy as np

from fsodbench.data.names import get_image_stem
from fsodbench.data.validation.image_copies import (
    CandidateGroup,
    compute_pixel_digest,
    describe_file,
    match_copies,
)
from fsodbench.data.validation.source_names import make_source_key, parse_roboflow_prefix, parse_scene_name
from fsodbench.store import compute_checksum
from fsodbench.types import ImageInfo

_MAX_EXPORTS_PER_SOURCE = 50  # A source name with more files is generic, such as `image_jpg`.


def hash_candidate_duplicates(paths: Iterable[Path]) -> dict[Path, str]:
    """Return the SHA-256 of each file whose size and middle block equal those of another file."""
    groups = [list(dict.fromkeys(paths))]
    keys: list[Callable[[Path], Hashable]] = [lambda path: path.stat().st_size, _hash_middle_block]
    for key in keys:
        subgroups = defaultdict(list)
        for group_index, group in enumerate(groups):
            for path in group:
                subgroups[group_index, key(path)].append(path)
        groups = [group for group in subgroups.values() if len(group) > 1]
    return {path: compute_checksum(path) for group in groups for path in group}


def assign_scene_groups(images: Sequence[ImageInfo], *, compare_pixels: bool = False) -> list[str]:
    """Return a group name for each image, equal for copies and for tiles of one scene.

    `compare_pixels` decodes every image, to also group equal pixels in files that differ.
    """
    is_file = [bool(image.path and image.path.is_file()) for image in images]
    digests = hash_candidate_duplicates(
        image.path for image, exists in zip(images, is_file, strict=True) if image.path and exists
    )
    names = [
        parse_scene_name(image) or parse_roboflow_prefix(image) or get_image_stem(image.name)
        for image in images
    ]
    by_key: defaultdict[Hashable, list[int]] = defaultdict(list)
    for index, image in enumerate(images):
        if image.path:
            by_key[digests.get(image.path, image.path)].append(index)
        if compare_pixels and is_file[index] and (digest := compute_pixel_digest(image)):
            by_key[digest].append(index)
    groups: list[Sequence[int]] = list(by_key.values())
    for indices in _group_exports(images):
        if len(indices) <= _MAX_EXPORTS_PER_SOURCE and len(indices) < len(images):
            groups.append(indices)
        else:  # The source name is generic, so compare pixels.
            for index in indices:
                names[index] = get_image_stem(images[index].name)
            files = [describe_file(i, images[i], np.zeros((0, 4))) for i in indices if is_file[i]]
            groups += match_copies([CandidateGroup(files, files, search_warps=True)])

    parents = {name: name for name in names}  # A union-find forest.

    def find_root(name: str) -> str:
        while parents[name] != name:
            parents[name] = parents[parents[name]]
            name = parents[name]
        return name

    for first, *others in groups:
        for other in others:
            low, high = sorted((find_root(names[first]), find_root(names[other])))
            parents[high] = low
    return [find_root(name) for name in names]


def _group_exports(images: Sequence[ImageInfo]) -> list[list[int]]:
    """Return the image indices of each source name that has a Roboflow export."""
    groups: dict[str, list[int]] = {
        make_source_key(image): [] for image in images if parse_roboflow_prefix(image)
    }
    for index, image in enumerate(images if groups else ()):
        groups.get(make_source_key(image), []).append(index)
    return list(groups.values())


def _hash_middle_block(path: Path) -> int:
    with path.open("rb", buffering=0) as file:
        file.seek(file.seek(0, 2) // 2)
        return hash(file.read(4096))
