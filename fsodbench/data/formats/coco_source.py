"""A dataset of COCO files: their subsets, and the image files that their entries name."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fsodbench.data.directories import (
    LABEL_DIRECTORY_PATTERN,
    StemIndex,
    get_directory,
    get_distinctive_name,
    infer_subset,
    list_files,
    parse_shot_count,
    parse_subset_name,
)
from fsodbench.data.files import format_truncated_list
from fsodbench.data.formats.coco import read_coco
from fsodbench.data.formats.labels import Labels, concatenate_labels, read_image_list
from fsodbench.data.names import IMAGE_SUFFIXES, fold_case, get_base_name, get_suffix
from fsodbench.types import ImageInfo, Problem

_SEARCH_DEPTH = 2  # Levels of subdirectories. Bounds the search cost for a file in a home directory.


class CocoSource:
    """A `Source` in which each COCO file is a subset."""

    format = "coco"

    def __init__(
        self, root: str, files: Sequence[str], images: Sequence[str], *, search_nearby: bool = False
    ) -> None:
        """With `search_nearby`, a file that has no image in `images` triggers a search of its directory."""
        self._search_nearby = search_nearby
        self.notes: list[Problem] = []
        self._root = root
        self._images = StemIndex(images)
        self._cache: dict[str, Labels] = {}
        short_names = [self._infer_subset_name(file) for file in files]
        self._files = {
            name if short_names.count(name) == 1 else f"{file[len(root) + 1 : -len('.json')]}/{name}": file
            for name, file in zip(short_names, files, strict=True)
        }

    def _infer_subset_name(self, file: str) -> str:
        stem = re.sub(r"^instances_|\.coco$", "", get_base_name(file)[: -len(".json")])
        if re.search(r"(train|val|test)\d{4}$|5k$", stem):
            return stem
        subset_names = set(map(parse_subset_name, re.split(r"[-_. ]", stem))) - {None}
        return (
            (subset_names.pop() if len(subset_names) == 1 else None)
            or infer_subset(get_directory(file), self._root)
            or stem
        )

    def list_subsets(self) -> list[str]:
        return list(self._files)

    def is_usable(self, subset: str) -> bool:
        content = self._read_subset(subset).content
        return len(content.objects) > 0 and any(image.path for image in content.images)

    def get_image_paths(self, subsets: Sequence[str | Path] | None) -> set[Path]:
        return {image.path for image in self.read_subsets(subsets).content.images if image.path}

    def find_unresolved_names(self, subsets: Sequence[str | Path]) -> list[Problem]:
        lists = [subset for subset in map(self._resolve_file, subsets) if isinstance(subset, Path)]
        return self.read_subsets(lists).problems if lists else []

    def read_subsets(self, subsets: Sequence[str | Path] | None) -> Labels:
        parts = []
        for subset in map(self._resolve_file, subsets or self.list_subsets()):
            if isinstance(subset, Path):
                all_labels = self.read_subsets(None)
                indices, problems = read_image_list(
                    subset, StemIndex([image.name for image in all_labels.content.images])
                )
                parts.append(all_labels.select_images(indices))
                parts[-1].problems.extend(problems)
            else:
                parts.append(self._read_subset(subset))
        labels = concatenate_labels(parts)
        if len(parts) > 1:  # Files such as `train` and `trainval` hold the same images.
            first_indices: dict[object, int] = {}
            for index, image in enumerate(labels.content.images):
                first_indices.setdefault(image.path or (image.id, image.name, labels.files[index]), index)
            labels = labels.select_images(list(first_indices.values()))
        return labels

    def _resolve_file(self, subset: str | Path) -> str | Path:
        """Return the subset's name if `subset` is the path of a COCO file. Other paths are image lists."""
        if isinstance(subset, str):
            return subset
        return next((name for name, file in self._files.items() if subset.samefile(file)), subset)

    def _read_subset(self, subset: str) -> Labels:
        if subset not in self._cache:
            labels = read_coco(self._files[subset])
            stated = labels.content.images
            located = self._locate_images(stated, subset, self._images)
            if self._search_nearby and not any(image.path for image in located):
                nearby = _list_nearby_images(Path(self._files[subset]), stated)
                located = self._locate_images(stated, subset, StemIndex(nearby))
            labels = replace(labels, content=replace(labels.content, images=located))
            self._cache[subset] = _merge_duplicate_images(labels)
        return self._cache[subset]

    def _locate_images(
        self, stated: Sequence[ImageInfo], subset: str, images: StemIndex
    ) -> tuple[ImageInfo, ...]:
        name_counts = Counter(map(get_base_name, {image.name for image in stated}))
        return tuple(
            ImageInfo(
                image.id,
                name if name_counts[name := get_base_name(image.name)] == 1 else image.name,
                image.width,
                image.height,
                self._find_image(images, image.name, subset, name_counts[name] > 1) if images.paths else None,
            )
            for image in stated
        )

    def _find_image(self, images: StemIndex, name: str, subset: str, match_directory: bool) -> Path | None:
        file_stem = get_base_name(subset)
        subset_name = "train" if parse_shot_count(file_stem) else parse_subset_name(file_stem)
        candidates = images.find_candidates(name)
        if match_directory and (
            directory_name := get_distinctive_name(get_directory(name.replace("\\", "/")))
        ):
            candidates = [
                i
                for i in candidates
                if get_distinctive_name(get_directory(images.paths[i])) == directory_name
            ]
        if (
            images.has_duplicate_stems
            and subset_name in ("train", "val", "test")
            and get_base_name(name) == name
        ):
            # Stems are not unique, so a file in another split's directory is a different image.
            candidates = [
                index
                for index in candidates
                if infer_subset(get_directory(images.paths[index]), self._root)
                in (None, subset_name, "trainval")
            ]
        match = images.select_nearest(
            candidates, f"{get_directory(self._files[subset])}/{get_base_name(subset)}/{name}"
        )
        return None if match is None else Path(images.paths[match])


def _list_nearby_images(file: Path, stated: Sequence[ImageInfo]) -> list[str]:
    """Return the images at the `stated` paths if any exist, else those in the dataset directory of `file`."""
    root = file.parent.parent if LABEL_DIRECTORY_PATTERN.fullmatch(file.parent.name) else file.parent
    paths = (os.path.normpath(root / image.name.replace("\\", "/")) for image in stated)
    files = [path.replace(os.sep, "/") for path in dict.fromkeys(paths) if os.path.isfile(path)]  # noqa: PTH113
    if not files and os.access(root, os.R_OK):
        files = list_files(root, _SEARCH_DEPTH)
    return [path for path in files if get_suffix(path) in IMAGE_SUFFIXES]


def _merge_duplicate_images(labels: Labels) -> Labels:
    """Merge the image entries that resolve to one existing file, keeping their distinct boxes.

    Entries without a file stay separate, because their names may be placeholders.
    """
    content = labels.content
    objects = content.objects
    first_index: dict[object, int] = {}
    targets = np.array(
        [
            first_index.setdefault(
                (image.path, fold_case(get_base_name(image.name)), image.width, image.height), index
            )
            if image.path
            else index
            for index, image in enumerate(content.images)
        ],
        np.int64,
    )
    is_first = targets == np.arange(len(targets))
    if is_first.all():
        return labels
    # A box is dropped only where another entry of the file has the same box.
    keys = np.column_stack([targets[objects.image], objects.label, objects.boxes])
    _, first_rows, inverse = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    is_kept = objects.image == objects.image[first_rows][inverse]
    duplicates = [(content.images[i], content.images[targets[i]]) for i in np.flatnonzero(~is_first)]
    names = format_truncated_list(dict.fromkeys(first.name for _, first in duplicates), 3)
    message = f"Several image ids name one file, so their boxes are merged: {names}."
    content = replace(
        content,
        objects=replace(objects, image=targets[objects.image])[is_kept],
        image_id_aliases={duplicate.id: first.id for duplicate, first in duplicates},
    )
    problems = [*labels.problems, Problem(labels.files[0], None, message)]
    merged = replace(labels, content=content, lines=labels.lines[is_kept], problems=problems)
    return merged.select_images(np.flatnonzero(is_first).tolist())
