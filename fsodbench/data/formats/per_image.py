"""Datasets with one label file per image: pairing labels with images, and resolving lists and splits."""

import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fsodbench.data.directories import (
    StemIndex,
    compute_path_similarity,
    get_directory,
    infer_subset,
    parse_subset_name,
)
from fsodbench.data.files import LimitError, format_error_without_path, format_truncated_list
from fsodbench.data.formats import dota
from fsodbench.data.formats.labels import Labels, read_image_list
from fsodbench.data.formats.rows import LabelFile, Parser
from fsodbench.data.names import fold_case, get_base_name, get_image_stem
from fsodbench.errors import DataError
from fsodbench.types import ImageInfo, ImageSet, Objects, Problem

# NWPU's negative images reuse the stems of its positive images.
_NEGATIVE_DIRECTORY_PATTERN = re.compile(r"negative.image.set", re.IGNORECASE)


class _Entry(NamedTuple):
    label: str | None
    image: str | None

    @property
    def path(self) -> str:
        """The image, or else the label file without its suffix."""
        return self.image or (self.label or "").rpartition(".")[0]


class PerImageSource:
    """A `Source` of label files paired with images by stem. Subsets come from settings, lists or paths."""

    def __init__(
        self,
        format: str,
        parser: Parser,
        root: str,
        labels: Sequence[str],
        images: Sequence[str],
        image_lists: Sequence[str] = (),
        declared_subsets: Mapping[str, Sequence[Path]] | None = None,
        include_negatives: bool = True,
    ) -> None:
        self.format = format
        self.notes: list[Problem] = []
        self._parser = parser
        self._root = root
        self._images = StemIndex(images)
        self._subsets: dict[str, Sequence[Path] | list[int]] = {}
        declared_subsets = {
            name: locations for name, locations in (declared_subsets or {}).items() if locations
        }

        self._entries = self._pair_files(labels)
        if include_negatives:
            self._entries += self._find_negatives(
                [location for locations in declared_subsets.values() for location in locations]
            )
        self._entries.sort(key=lambda entry: entry.path)

        by_subset = defaultdict(list)
        for index, entry in enumerate(self._entries):
            names = (infer_subset(get_directory(path), root) for path in (entry.image, entry.label) if path)
            by_subset[next(filter(None, names), "")].append(index)
        self._subsets |= {name: indices for name, indices in by_subset.items() if name}
        scopes = {_get_list_scope(file) for file in image_lists}
        for file in image_lists:
            stem = get_base_name(file).rpartition(".")[0]
            name = (parse_subset_name(stem) if "_" not in stem else None) or stem
            scope = _get_list_scope(file)[len(root) + 1 :]
            self._subsets[f"{scope}/{name}" if len(scopes) > 1 and scope else name] = [Path(file)]
        self._subsets |= declared_subsets

    def _pair_files(self, labels: Sequence[str]) -> list[_Entry]:
        """Pair each label file with its image, keeping the preferred label file of each image."""
        best: dict[str, tuple[tuple[object, ...], _Entry]] = {}
        ignored_counts: Counter[tuple[str, str]] = Counter()
        for entry in self._match_images(labels):
            name = (entry.label or "").rpartition(".")[0]
            directory = get_directory(entry.label or "")
            subset = infer_subset(directory, self._root)
            key = entry.image or (
                f"{subset}/{get_base_name(name)}" if _is_version_directory(directory) else name
            )
            rank = (
                *_rank_label_directory(directory),
                compute_path_similarity(directory, get_directory(entry.path)),
            )
            if key in best:
                (_, ignored), best[key] = sorted([(rank, entry), best[key]], key=lambda ranked: ranked[0])
                ignored_counts[
                    get_directory(ignored.label or ""), get_directory(best[key][1].label or "")
                ] += 1
            else:
                best[key] = rank, entry
        self.notes += [
            Problem(ignored, None, f"{count:,} label files are ignored in favour of those in {preferred}.")
            for (ignored, preferred), count in ignored_counts.items()
        ]
        return [entry for _, entry in best.values()]

    def _match_images(self, labels: Sequence[str]) -> list[_Entry]:
        images = self._images
        matches = []
        max_similarities: defaultdict[str, float] = defaultdict(float)
        for label in labels:
            name = label.rpartition(".")[0]
            directory = get_directory(label)
            subset = infer_subset(directory, self._root)
            candidates = [
                index
                for index in images.find_candidates(f"{name}.jpg") or images.find_candidates(name)
                if _can_pair_with_directory(subset, get_directory(images.paths[index]), self._root)
            ]
            match = images.select_nearest(candidates, name)
            image = None if match is None else images.paths[match]
            similarity = compute_path_similarity(directory, get_directory(image)) if image else 0
            max_similarities[directory] = max(max_similarities[directory], similarity)
            matches.append((label, image, similarity))
        # If stems are not unique, a match less similar than its directory's best is a different image.
        entries = []
        for label, image, similarity in matches:
            is_distant = similarity < max_similarities[get_directory(label)] - 0.5
            entries.append(_Entry(label, None if images.has_duplicate_stems and is_distant else image))
        return entries

    def _find_negatives(self, declared_locations: Sequence[Path]) -> list[_Entry]:
        """Return entries for the images without a label file whose directory also has labelled images."""
        labelled = {entry.image for entry in self._entries if entry.image}
        directories = {get_directory(image) for image in labelled}
        subsets = {infer_subset(directory, self._root) for directory in directories} - {None}
        unlabelled = defaultdict(list)
        for image in self._images.paths:
            if image not in labelled:
                unlabelled[get_directory(image)].append(image)
        entries = []
        for directory, images in unlabelled.items():
            is_declared = any(Path(directory).is_relative_to(location) for location in declared_locations)
            if _NEGATIVE_DIRECTORY_PATTERN.search(get_base_name(directory)):
                entries += [_Entry(None, image) for image in images]
                continue
            are_negatives = directory in directories or (
                is_declared and infer_subset(directory, self._root) in subsets
            )
            if are_negatives:
                entries += [_Entry(None, image) for image in images]
            outcome = "kept as negatives" if are_negatives else "excluded"
            names = format_truncated_list(map(get_base_name, images), 3)
            message = f"Images without a label file are {outcome}: {names}."
            self.notes.append(Problem(directory, None, message, data_dropped=not are_negatives))
        return entries

    @cached_property
    def _entry_index(self) -> StemIndex:
        return StemIndex([entry.path for entry in self._entries])

    def list_subsets(self) -> list[str]:
        return list(self._subsets)

    def is_usable(self, subset: str) -> bool:
        indices, unresolved = self._select_entries(subset)
        entries = [self._entries[index] for index in indices]
        return len(entries) >= len(unresolved) and any(entry.label and entry.image for entry in entries)

    def _select_entries(self, subset: str | Path) -> tuple[list[int], list[Problem]]:
        indices: list[int] = []
        problems: list[Problem] = []
        for location in [subset] if isinstance(subset, Path) else self._subsets[subset]:
            if isinstance(location, int):
                indices.append(location)
            elif location.is_dir():
                prefix = f"{location.as_posix()}/"
                indices += [i for i, path in enumerate(self._entry_index.paths) if path.startswith(prefix)]
            else:
                listed_indices, unresolved = read_image_list(location, self._entry_index)
                indices += listed_indices
                problems += unresolved
        return indices, problems

    def get_image_paths(self, subsets: Sequence[str | Path] | None) -> set[Path]:
        indices = [i for subset in subsets or () for i in self._select_entries(subset)[0]]
        entries = self._entries if subsets is None else [self._entries[index] for index in indices]
        return {Path(entry.image) for entry in entries if entry.image}

    def find_unresolved_names(self, subsets: Sequence[str | Path]) -> list[Problem]:
        return [problem for subset in subsets for problem in self._select_entries(subset)[1]]

    def read_subsets(self, subsets: Sequence[str | Path] | None) -> Labels:
        if subsets is None:
            return self._parse_entries(self._entries, [])
        selected = [self._select_entries(subset) for subset in subsets]
        indices = sorted({index for indices, _ in selected for index in indices})
        return self._parse_entries(
            [self._entries[i] for i in indices], [problem for _, problems in selected for problem in problems]
        )

    def _parse_entries(self, entries: Sequence[_Entry], problems: list[Problem]) -> Labels:
        label_by_name = {name: label for label, name in enumerate(self._parser.category_ids)}
        images: list[ImageInfo] = []
        files = []
        unreadable = []
        boxes = array("d")
        columns = array("q")
        paired_images = {entry.image for entry in self._entries if entry.label}
        # Negatives come last, so that a label file's `image_name` can still match one of them.
        for label, image in sorted(entries, key=lambda entry: entry.label is None):
            if label is None and image in paired_images:
                continue
            parsed = self._parse_file(label)
            unreadable += [
                Problem(label or "", line, message, data_dropped=True) for line, message in parsed.errors
            ]
            if parsed.errors and not parsed.rows:
                continue
            if label and image is None and parsed.image_name and not self._images.has_duplicate_stems:
                unpaired_indices = [
                    i
                    for i in self._images.find_candidates(parsed.image_name)
                    if self._images.paths[i] not in paired_images
                ]
                match = self._images.select_nearest(unpaired_indices, label)
                image = None if match is None else self._images.paths[match]
                paired_images.add(image)
            for (name, box, difficult), line in zip(parsed.rows, parsed.lines, strict=True):
                boxes.extend(box)
                columns.extend(
                    (len(images), label_by_name.setdefault(name, len(label_by_name)), difficult, line)
                )
            images.append(_make_image_info(label, image, parsed))
            files.append(label or image or "")
        image_indices, labels, flags, lines = np.array(columns, np.int64).reshape(-1, 4).T
        with np.errstate(over="ignore", invalid="ignore"):
            objects = Objects.of(image_indices, labels, boxes, flags)
        is_dota_v15 = self.format == "dota" and dota.is_version_1_5(files, label_by_name)
        format = dota.VERSION_1_5 if is_dota_v15 else self.format
        content = ImageSet(
            tuple(label_by_name),
            tuple(images),
            objects,
            self._parser.category_ids,
            format,
            category_id_aliases=self._parser.category_id_aliases,
        )
        if self.format == "yolo" and not content.category_ids:  # Unnamed classes use their numbers.
            ids: dict[str, str | int] = {name: int(name) for name in sorted(label_by_name, key=int)}
            content = replace(content.with_classes(list(ids)), category_ids=ids)
        return Labels(content, files, lines, problems, unreadable, self._parser.fractional)

    def _parse_file(self, label: str | None) -> LabelFile:
        try:
            return self._parser.parse_file(label) if label else LabelFile()
        except LimitError:
            raise
        except DataError as error:
            return LabelFile(errors=[(None, format_error_without_path(error, label))])


def _make_image_info(label: str | None, image: str | None, parsed: LabelFile) -> ImageInfo:
    if image is None:
        stem = get_image_stem(get_base_name(label or "").rpartition(".")[0])
        stated_name = get_base_name(parsed.image_name)
        name = stated_name if fold_case(get_image_stem(stated_name)) == fold_case(stem) else stem
        return ImageInfo(stem, name, parsed.width, parsed.height)
    directory, _, name = image.rpartition("/")
    if label is None and _NEGATIVE_DIRECTORY_PATTERN.search(get_base_name(directory)):
        name = f"{get_base_name(directory)}/{name}"
    return ImageInfo(get_image_stem(name), name, parsed.width, parsed.height, Path(image))


def _get_list_scope(list_file: str) -> str:
    """Return the directory that a list applies to: `VOC2007` for `VOC2007/ImageSets/Main/test.txt`."""
    return re.sub(r"/imagesets(/main)?$", "", get_directory(list_file), flags=re.IGNORECASE)


@lru_cache(maxsize=4096)
def _can_pair_with_directory(subset: str | None, image_directory: str, root: str) -> bool:
    image_subset = infer_subset(image_directory, root)
    is_same_split = subset is None or image_subset is None or subset in image_subset or image_subset in subset
    return is_same_split and not _NEGATIVE_DIRECTORY_PATTERN.search(get_base_name(image_directory))


@lru_cache(maxsize=4096)
def _is_version_directory(directory: str) -> bool:
    """Whether `directory` is one of several in which DOTA or DIOR label the same images."""
    return bool(re.search(r"/labeltxt|bounding boxes$", directory, re.IGNORECASE))


@lru_cache(maxsize=4096)
def _rank_label_directory(directory: str) -> tuple[bool, float]:
    """Rank DIOR's horizontal boxes above its oriented boxes, and DOTA's labels by version."""
    version = re.search(r"labeltxt-v(\d+\.\d+)", directory, re.IGNORECASE)
    is_horizontal = not re.search("oriented|rotate", get_base_name(directory), re.IGNORECASE)
    return is_horizontal, float(version[1]) if version else 0
