"""Detecting a dataset's annotation format, and building its `Source`."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path

from fsodbench.data.directories import (
    IMAGE_DIRECTORY_PATTERN,
    LABEL_DIRECTORY_PATTERN,
    find_sibling_directories,
    get_directory,
    list_children,
    list_files,
    parse_subset_name,
)
from fsodbench.data.formats import coco, dota, nwpu, voc, yolo, yolo_settings
from fsodbench.data.formats.coco_source import CocoSource
from fsodbench.data.formats.labels import Source
from fsodbench.data.formats.per_image import PerImageSource
from fsodbench.data.formats.rows import Parser
from fsodbench.data.formats.yolo_settings import Settings
from fsodbench.data.names import IMAGE_SUFFIXES, fold_case, get_base_name, get_image_stem, get_suffix
from fsodbench.errors import DataError
from fsodbench.types import Problem

_TEXT_FORMATS = {"nwpu": nwpu.LINE_PATTERN, "yolo": yolo.LINE_PATTERN, "dota": dota.LINE_PATTERN}
_PARSERS = {"voc": voc.PARSER, "dota": dota.PARSER, "nwpu": nwpu.PARSER}
_FORMAT_BY_DIRECTORY = {"labels": "yolo", "labeltxt": "dota", "ground truth": "nwpu", "annotations": "voc"}
_LIST_DIRECTORY_PATTERN = re.compile(r"/imagesets(/main)?$", re.IGNORECASE)
_DOCUMENT_PATTERN = re.compile(r"(?:readme|licen[cs]e|notes|requirements|labelmap)\b(.*)\.txt", re.IGNORECASE)


def find_source(path: Path) -> Source:
    """Return the source for a dataset root, a split directory, a `data.yaml` or one annotation file."""
    if not path.exists():
        raise DataError(f"{path} does not exist.")
    path = Path(os.path.abspath(path))  # noqa: PTH100  (does not resolve symlinks)
    if path.is_dir():
        return _find_directory_source(path)
    if yolo_settings.is_yaml(path):
        return _find_yaml_source(yolo_settings.read_settings(path), path.parent)
    file = path.as_posix()
    if get_suffix(file) == "json":
        return CocoSource(
            path.parent.parent.as_posix(), [file], _find_nearby_images(path), search_nearby=True
        )
    format = _infer_format([file]) if get_suffix(file) in ("xml", "txt") else None
    if format is None:
        raise DataError(f"{path} is not an annotation file in COCO, VOC, YOLO, DOTA or NWPU format.")
    if format == "yolo":
        siblings = [child for child in list_children(path.parent) if child != path]
        settings = yolo_settings.find_settings(path.parent, siblings)
        parser, notes = yolo.build_parser([file], {get_directory(file): settings})
    else:
        parser = _PARSERS[format]
        notes = []
    source = PerImageSource(
        format, parser, get_directory(file), [file], _find_nearby_images(path), include_negatives=False
    )
    source.notes += notes
    return source


def _find_directory_source(directory: Path) -> Source:
    """Return the source in `directory`, or at the `path` that its `data.yaml` declares."""
    files = [file for file in list_children(directory) if file.name.lower() in ("data.yaml", "dataset.yaml")]
    settings = yolo_settings.load_best_settings(files)
    if settings is None or settings.dataset_root is None:
        return _build_source(directory, list_files(directory))
    source = _find_yaml_source(settings, directory)
    if not settings.dataset_root.is_relative_to(directory):
        message = f"The dataset is read from `path`, {settings.dataset_root}."
        source.notes.append(Problem(str(settings.file), None, message))
    return source


def _find_yaml_source(settings: Settings, yaml_directory: Path) -> Source:
    """Return the source in the directory that contains all subsets of `settings`."""
    base = settings.dataset_root or yaml_directory
    locations = [location for subset in settings.subsets.values() for location in subset]
    root = Path(os.path.commonpath(locations)) if locations else base
    if root.is_relative_to(base):
        # `path` may hold other datasets too, so only the subsets' branch of it is listed.
        is_branch = settings.dataset_root is not None and all(map(Path.is_dir, locations))
        parts = root.relative_to(base).parts if is_branch else ()
        root = base.joinpath(*takewhile(lambda part: not IMAGE_DIRECTORY_PATTERN.fullmatch(part), parts))
    while root.is_file() or IMAGE_DIRECTORY_PATTERN.fullmatch(root.name):
        root = root.parent
    return _build_source(root, list_files(root), settings)


def _build_source(root: Path, files: list[str], settings: Settings | None = None) -> Source:
    images = [file for file in files if get_suffix(file) in IMAGE_SUFFIXES]
    if images and len(images) == len(files) and any(map(IMAGE_DIRECTORY_PATTERN.fullmatch, root.parts[-2:])):
        files = [
            file
            for directory in find_sibling_directories(root, LABEL_DIRECTORY_PATTERN)
            for file in list_files(directory)
        ]
    metadata_files = _find_metadata_files(files, images)
    coco_files = [file for file in files if get_suffix(file) == "json" and coco.is_coco(file)]
    labels = _group_label_files(files, set(metadata_files))
    format = (
        "yolo" if settings else max(labels, key=lambda name: (len(labels[name]), name == "voc"), default="")
    )
    is_coco = bool(coco_files) and not settings and 2 * len(labels.get(format, ())) <= len(images)
    if not is_coco and not labels.get(format):
        raise DataError(
            f"No annotations were found in {root} ({len(images):,} images). Expected COCO JSON, VOC XML, "
            "or YOLO, DOTA or NWPU text files, in UTF-8."
        )
    has_images = bool(images)
    images = images or _find_nearby_images(Path(coco_files[0]) if is_coco else root / "labels")
    source: Source
    if is_coco:
        source = CocoSource(root.as_posix(), coco_files, images, search_nearby=not has_images)
    else:
        image_lists = [file for file in metadata_files if _is_image_list(file)]
        if format == "yolo":
            parser, declared_subsets, notes = _configure_yolo(root, labels[format], metadata_files, settings)
        else:
            parser = _PARSERS[format]
            declared_subsets = {}
            notes = []
        # A devkit keeps the images whose labels are withheld among the others.
        is_devkit = format == "voc" and any(
            _LIST_DIRECTORY_PATTERN.search(get_directory(file)) for file in image_lists
        )
        include_negatives = not is_devkit and (has_images or format == "yolo")
        source = PerImageSource(
            format,
            parser,
            root.as_posix(),
            labels[format],
            images,
            image_lists,
            declared_subsets,
            include_negatives,
        )
        source.notes += notes
    for other_format, other_files in {**labels, "coco": coco_files}.items():
        if other_files and other_format != source.format:
            message = (
                f"These {other_format} annotations were not read; pass their directory or file to read them."
            )
            source.notes.append(Problem(get_directory(other_files[0]), None, message))
    return source


def _configure_yolo(
    root: Path, label_files: Sequence[str], metadata_files: Sequence[str], explicit: Settings | None
) -> tuple[Parser, dict[str, list[Path]], list[Problem]]:
    """Return the parser, subsets and problems of a YOLO dataset. `explicit` is the user's YAML file."""
    candidates = [Path(file) for file in metadata_files if not _is_image_list(file)]
    if explicit:
        candidates = [file for file in candidates if not yolo_settings.is_yaml(file)]
    default = explicit or yolo_settings.find_settings(root, candidates)
    directories = dict.fromkeys(map(get_directory, label_files))
    assigned, notes = yolo_settings.assign_settings(directories, candidates, default)
    parser, keypoint_notes = yolo.build_parser(label_files, assigned)
    subsets: dict[str, list[Path]] = {}
    for settings in dict.fromkeys([default, *assigned.values()]):
        for name, locations in settings.subsets.items():
            subsets.setdefault(name, []).extend(path for path in locations if path.is_relative_to(root))
    if any(settings.names is None for settings in assigned.values()):
        message = (
            "No data.yaml, *.names or classes.txt names the classes, so they are named by their numbers."
        )
        notes.append(Problem(str(root), None, message))
    return parser, subsets, notes + keypoint_notes


def _group_label_files(files: Sequence[str], metadata_files: set[str]) -> dict[str, list[str]]:
    """Group label files by format. Files with one directory and suffix are classified together."""
    groups = defaultdict(list)
    for file in files:
        if get_suffix(file) in ("xml", "txt") and file not in metadata_files:
            groups[get_directory(file), get_suffix(file)].append(file)
    labels: defaultdict[str, list[str]] = defaultdict(list)
    for group in groups.values():
        if format := _infer_format(group):
            labels[format] += group
    return labels


def _detect_formats(file: str) -> set[str]:
    """Return the label formats that the first lines of `file` match."""
    with Path(file).open(encoding="utf-8-sig", errors="replace") as text:
        prefix = text.read(16384)
    if get_suffix(file) == "xml":
        return {"voc"} if re.search(r"<annotation[\s>/]|<!ENTITY", prefix.replace("\0", "")) else set()
    lines = [line.strip() for line in prefix.splitlines()[:20]]
    return {name for name, pattern in _TEXT_FORMATS.items() if any(map(pattern.match, lines))}


def _infer_format(files: Sequence[str]) -> str | None:
    """Return the majority format of the first recognised `files`, else the one their directory implies."""
    votes: Counter[str] = Counter()
    for file in files[:200]:
        votes.update(_detect_formats(file))
        if votes.total() >= 9:
            break
    if votes:
        return max(sorted(votes), key=votes.__getitem__)
    implied_formats = (_FORMAT_BY_DIRECTORY.get(part.lower()) for part in files[0].split("/")[-3:-1])
    return next(
        (
            format
            for format in implied_formats
            if format and (format == "voc") == (get_suffix(files[0]) == "xml")
        ),
        None,
    )


def _is_class_list(file: str) -> bool:
    return get_base_name(file).lower() in yolo_settings.CLASS_LIST_NAMES


def _is_image_list(file: str) -> bool:
    if get_suffix(file) != "txt":
        return False
    if "/imagesets/" in file.lower():
        return bool(_LIST_DIRECTORY_PATTERN.search(get_directory(file)))
    return bool(re.fullmatch(r"(trainval|train|val|valid|validation|test)\.txt", get_base_name(file).lower()))


def _find_metadata_files(files: Sequence[str], images: Sequence[str]) -> list[str]:
    """Return the settings, class lists, image lists and documents. A file with label rows is never one."""

    @cache
    def get_image_stems() -> set[str]:
        return {fold_case(get_image_stem(get_base_name(image))) for image in images}

    def is_metadata(file: str) -> bool:
        if get_suffix(file) != "txt":
            return get_suffix(file) in ("yaml", "yml", "names") or _is_class_list(file)
        document = _DOCUMENT_PATTERN.fullmatch(get_base_name(file))
        if not (document or _is_image_list(file) or _is_class_list(file) or "/imagesets/" in file.lower()):
            return False
        if document and fold_case(get_base_name(file)[: -len(".txt")]) in get_image_stems() and document[1]:
            return False  # Such as `license-plate-1.txt`, even if it is empty or corrupt.
        return not _detect_formats(file)

    return list(filter(is_metadata, files))


def _find_nearby_images(file: Path) -> list[str]:
    """Return the images in the directory of `file` and in nearby image or split directories."""
    sibling_images = [
        child.as_posix() for child in list_children(file.parent) if get_suffix(child.name) in IMAGE_SUFFIXES
    ]
    directories = find_sibling_directories(file.parent, IMAGE_DIRECTORY_PATTERN)
    if file.parent.name.lower() == "labels":  # FiftyOne keeps the images in `data`.
        directories += [
            child for child in list_children(file.parent.parent) if child.name == "data" and child.is_dir()
        ]
    if get_suffix(file.name) == "json":
        nearby = list_children(file.parent) + list_children(file.parent.parent)
        directories += [child for child in nearby if parse_subset_name(child.name) and child.is_dir()]
    nested_images = [
        image
        for directory in directories
        for image in list_files(directory)
        if get_suffix(image) in IMAGE_SUFFIXES
    ]
    return list(dict.fromkeys(sibling_images + nested_images))
