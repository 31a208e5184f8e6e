"""The output of every format's reader, before images are opened or boxes repaired."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from fsodbench.data.directories import StemIndex
from fsodbench.data.files import MAX_LIST_BYTES, format_truncated_list, read_lines
from fsodbench.data.names import fold_case, get_base_name, get_image_stem, normalise_name
from fsodbench.errors import DataError
from fsodbench.types import ImageSet, Ints, Objects, Problem


@dataclass(frozen=True, eq=False)
class Labels:
    """Annotations as parsed, with the file and line of each."""

    content: ImageSet
    files: Sequence[str]  # The annotation file of each image.
    lines: Ints  # The line of each object in its file; 0 in JSON, which is often one line.
    problems: list[Problem] = field(default_factory=list)
    unreadable: list[Problem] = field(default_factory=list)  # Labels that could not be parsed.
    fractional: bool = False  # Boxes are normalised by the image's width and height.
    displayed_frame_files: frozenset[str] = frozenset()  # Written by a tool that applies EXIF orientation.

    def make_problem(self, row: int, message: str, *, data_dropped: bool = False) -> Problem:
        """Return a problem located at the annotation of object `row`."""
        objects = self.content.objects
        image = int(objects.image[row])
        subject = f"{self.content.classes[objects.label[row]]!r} in {self.content.images[image].name}"
        return Problem(self.files[image], int(self.lines[row]) or None, f"{subject} {message}", data_dropped)

    def select_images(self, indices: Sequence[int]) -> "Labels":
        """Return the labels of the images at `indices`, which must be distinct."""
        return replace(
            self,
            content=self.content.with_images(indices),
            files=[self.files[index] for index in indices],
            lines=self.lines[np.isin(self.content.objects.image, indices)],
        )


class Source(Protocol):
    """The annotations of one format under one directory."""

    format: str
    notes: list[Problem]

    def list_subsets(self) -> list[str]:
        """Return the names of lists and splits, as `directory/name` if several directories have lists."""

    def is_usable(self, subset: str) -> bool:
        """Whether `subset` has both labels and image files."""

    def get_image_paths(self, subsets: Sequence[str | Path] | None) -> set[Path]:
        """Return the image paths of `read_subsets(subsets)`, without parsing labels where possible."""

    def find_unresolved_names(self, subsets: Sequence[str | Path]) -> list[Problem]:
        """Return a problem for each line of the subsets' lists that matches no labelled image."""

    def read_subsets(self, subsets: Sequence[str | Path] | None) -> Labels:
        """Read the images of the named subsets and list files, each once. None selects all images."""


def concatenate_labels(parts: Sequence[Labels]) -> Labels:
    """Concatenate the images of `parts`, with the union of their classes."""
    if len(parts) == 1:
        return parts[0]
    classes = tuple(dict.fromkeys(name for part in parts for name in part.content.classes))
    contents = [part.content for part in parts]
    starts = np.cumsum([0] + [len(part.content.images) for part in parts])
    objects = [part.content.with_classes(classes).objects for part in parts]
    content = ImageSet(
        classes,
        tuple(image for part in parts for image in part.content.images),
        Objects.concatenate(
            [replace(part, image=part.image + start) for part, start in zip(objects, starts, strict=False)]
        ),
        _merge_category_ids(contents, classes, _build_class_key(contents)),
        parts[0].content.format,
        parts[0].content.parent_category_ids,
        image_id_aliases={
            alias: image_id
            for part in reversed(contents)
            for alias, image_id in part.image_id_aliases.items()
        },
        category_id_aliases=contents[0].category_id_aliases,
    )
    return Labels(
        content,
        [file for part in parts for file in part.files],
        np.concatenate([part.lines for part in parts]),
        [problem for part in parts for problem in part.problems],
        [problem for part in parts for problem in part.unreadable],
        parts[0].fractional,
        frozenset(file for part in parts for file in part.displayed_frame_files),
    )


def unify_classes(image_sets: Sequence[ImageSet], location: str) -> tuple[list[ImageSet], list[Problem]]:
    """Return `image_sets` with one class list, and a problem for each class that has several spellings.

    Names that differ in case or surrounding spaces are one class, except that names which differ in case
    stay separate where one file gives them separate ids.
    """
    get_key = _build_class_key(image_sets)
    spelling_counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for images in image_sets:
        counts = np.bincount(images.objects.label, minlength=len(images.classes))
        for name, count in zip(images.classes, counts.tolist(), strict=True):
            spelling_counts[get_key(name)][name] += count
    spelling = {
        key: max(sorted(variants), key=variants.__getitem__).strip()
        for key, variants in spelling_counts.items()
    }
    problems = []
    for key, variants in spelling_counts.items():
        if len(variants) > 1:
            names = format_truncated_list(map(repr, sorted(variants)))
            problems.append(Problem(location, None, f"The names {names} are one class, {spelling[key]!r}."))
    classes = tuple(spelling.values())
    if not any(images.category_ids for images in image_sets):  # The format defines no class order.
        classes = tuple(sorted(classes, key=fold_case))
    label_by_key = {get_key(name): label for label, name in enumerate(classes)}
    unified_sets = []
    for images in image_sets:
        labels = np.array([label_by_key[get_key(name)] for name in images.classes], np.int64)
        objects = replace(images.objects, label=labels[images.objects.label])
        ids = _merge_category_ids([images, *image_sets], classes, get_key)
        aliases = images.category_id_aliases | {
            category_id: kept_id
            for name, category_id in images.category_ids.items()
            if (kept_id := ids.get(spelling[get_key(name)], category_id)) != category_id
        }
        problems += [
            Problem(
                location, None, f"The category ids {kept_id!r} and {alias!r} have one name and are one class."
            )
            for alias, kept_id in images.category_id_aliases.items()
        ]
        unified_sets.append(
            replace(images, classes=classes, objects=objects, category_ids=ids, category_id_aliases=aliases)
        )
    return unified_sets, problems


def _build_class_key(image_sets: Sequence[ImageSet]) -> Callable[[str], str]:
    """Return a function that maps all spellings of one class to one key."""
    case_sensitive_keys: set[str] = set()
    for images in image_sets:
        counts = Counter(map(fold_case, set(map(normalise_name, images.category_ids))))
        case_sensitive_keys.update(key for key, count in counts.items() if count > 1)
    return lambda name: normalise_name(name) if fold_case(name) in case_sensitive_keys else fold_case(name)


def _merge_category_ids(
    image_sets: Sequence[ImageSet], classes: Sequence[str], get_key: Callable[[str], str]
) -> dict[str, str | int]:
    """Return each class's id from the first image set that defines one. Ids are unique."""
    spelling = {get_key(name): name for name in reversed(classes)}
    ids: dict[str, str | int] = {}
    used_ids = set()
    for images in image_sets:
        for name, category_id in images.category_ids.items():
            if spelling[get_key(name)] not in ids and category_id not in used_ids:
                ids[spelling[get_key(name)]] = category_id
                used_ids.add(category_id)
    return ids


def read_image_list(path: Path | str, stem_index: StemIndex) -> tuple[list[int], list[Problem]]:
    """Return the indices that a list of image names or paths selects, and a problem for each unknown name."""
    if not Path(path).is_file():
        raise DataError(f"The image list {path} does not exist.")
    by_number: defaultdict[str, list[int]] = defaultdict(list)
    indices = []
    problems = []
    for line_number, line in read_lines(path, MAX_LIST_BYTES):
        name = line.strip('"')
        first_field, *flag = name.rsplit(maxsplit=1) or [""]
        if flag in (["-1"], ["0"], ["1"]) and not stem_index.find_candidates(
            name
        ):  # VOC's lists for one class
            if flag == ["-1"]:
                continue
            name = first_field
        candidates = stem_index.find_candidates(name)
        if not candidates and name.isdecimal():  # A spreadsheet drops leading zeros.
            if not by_number:
                for index, known_path in enumerate(stem_index.paths):
                    by_number[get_image_stem(get_base_name(known_path)).lstrip("0")].append(index)
            candidates = by_number.get(name.lstrip("0"), [])
        reference_path = name if get_base_name(name) != name else Path(path).with_name("list").as_posix()
        match = stem_index.select_nearest(candidates, reference_path)
        if match is None:
            message = f"{name!r} is listed but has no labels; excluded."
            problems.append(Problem(str(path), line_number, message, data_dropped=True))
        else:
            indices.append(match)
    return list(dict.fromkeys(indices)), problems
