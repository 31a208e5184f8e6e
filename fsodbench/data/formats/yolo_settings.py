"""A YOLO dataset's `data.yaml` and class lists: parsing them, and selecting one for each label directory."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import yaml

from fsodbench.data.directories import find_descendant, list_children, parse_subset_name
from fsodbench.data.files import (
    MAX_NESTING,
    MAX_YAML_BYTES,
    LimitError,
    format_truncated_list,
    read_lines,
    read_text,
)
from fsodbench.data.names import fold_case, get_suffix
from fsodbench.errors import DataError
from fsodbench.types import Problem

CLASS_LIST_NAMES = ("classes.txt", "labels.txt", "_darknet.labels", "_classes.txt", "names.txt")
MAX_CLASS_COUNT = 100_000


@dataclass(frozen=True, eq=False)
class Settings:
    """The content of a `data.yaml` or a class list."""

    file: Path | None = None
    names: dict[int, str] | None = None
    class_count: int | None = None  # `nc`, where there are no names.
    subsets: dict[str, list[Path]] = field(default_factory=dict)  # Image directories or image lists.
    keypoints: bool = False
    dataset_root: Path | None = None  # The directory of `path`, if it holds a subset and is not the file's.


def is_yaml(path: Path) -> bool:
    return get_suffix(path.name) in ("yaml", "yml")


def is_settings(path: Path) -> bool:
    """Whether a file names YOLO classes, or counts them and names a subset."""
    if not is_yaml(path):
        return path.suffix.lower() == ".names" or path.name.lower() in CLASS_LIST_NAMES
    text = read_text(path, MAX_YAML_BYTES) if path.is_file() else ""
    keys = set(re.findall(r"\b(names|nc|kpt_shape|train|val|test)[\"']?\s*:", text))
    return "names" in keys or bool(keys & {"nc", "kpt_shape"} and keys & {"train", "val", "test"})


def load_best_settings(files: Iterable[Path]) -> Settings | None:
    """Load the preferred settings among `files`: YAML before class lists, then the shallowest."""
    ranked = sorted(files, key=lambda file: (not is_yaml(file), len(file.parts), file.stem != "data"))
    return next((read_settings(file) for file in ranked if is_settings(file)), None)


def find_settings(directory: Path, files: Iterable[Path]) -> Settings:
    """Load the settings among `files`, else the nearest in the two parents of `directory`."""
    groups = [files, *map(list_children, directory.parents[:2])]
    return next(filter(None, map(load_best_settings, groups)), Settings())


def assign_settings(
    label_directories: Iterable[str], settings_files: Sequence[Path], default: Settings
) -> tuple[dict[str, Settings], list[Problem]]:
    """Return each label directory's settings, and a problem for each overridden class list.

    `default` applies to all directories unless their nearest `settings_files` disagree with each other.
    Then the directories were labelled separately, and each takes its nearest file.
    """
    files_by_directory: dict[Path, list[Path]] = {}
    for file in settings_files:
        files_by_directory.setdefault(file.parent, []).append(file)
    loaded: dict[Path, Settings | None] = {default.file.parent: default} if default.file else {}

    def find_nearest_settings(directory: Path) -> Settings | None:
        for ancestor in (directory, *directory.parents):
            if ancestor not in loaded:
                loaded[ancestor] = load_best_settings(files_by_directory.get(ancestor, ()))
            if loaded[ancestor]:
                return loaded[ancestor]
        return None

    nearest = {directory: find_nearest_settings(Path(directory)) for directory in label_directories}
    distinct = list(dict.fromkeys(filter(None, nearest.values())))
    has_conflict = _detect_conflict([entry for entry in distinct if entry is not default])
    if not has_conflict and default.file and is_yaml(default.file) and default.names:
        # Labels that were renumbered for a `data.yaml` often keep the annotation tool's outdated list.
        overridden = [entry for entry in distinct if entry.file and not is_yaml(entry.file)]
    else:
        overridden = []
    assigned = {
        directory: default if entry is None or entry in overridden else entry
        for directory, entry in nearest.items()
    }
    unassigned = [directory for directory, entry in nearest.items() if entry is None]
    if unassigned and _detect_conflict(distinct):
        files = format_truncated_list(entry.file for entry in distinct)
        raise DataError(
            f"{unassigned[0]} has no class list, and {files} number the classes differently; "
            "copy the correct list into it."
        )
    message = f"This class list differs from {default.file}, whose names are used."
    return assigned, [
        Problem(str(entry.file), None, message) for entry in overridden if _detect_conflict([entry, default])
    ]


def _detect_conflict(settings: Iterable[Settings]) -> bool:
    """Whether two of `settings` give different names to one class number."""
    pairs = {(number, fold_case(name)) for entry in settings for number, name in (entry.names or {}).items()}
    return len(pairs) > len({number for number, _ in pairs})


def read_settings(path: Path) -> Settings:
    """Read a class list or YAML file. A YAML file without `names` uses a class list in its directory."""
    if not is_yaml(path):
        return Settings(path, dict(enumerate(name for _, name in read_lines(path))))
    document = _read_yaml(path)
    locations = {
        name: [
            item.strip() for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)
        ]
        for key, value in document.items()
        if (name := parse_subset_name(key))
    }
    dataset_root, subsets = _resolve_subsets(locations, path.parent, document.get("path"))
    settings = Settings(path, None, None, subsets, "kpt_shape" in document, dataset_root)
    if names := document.get("names"):
        return replace(settings, names=_parse_names(names, path))
    if not locations and "nc" not in document:
        raise DataError(f"{path} must hold keys such as `names`, `train` and `val`.")
    if class_list := load_best_settings(file for file in list_children(path.parent) if not is_yaml(file)):
        return replace(settings, names=class_list.names)
    return replace(settings, class_count=_parse_class_count(document.get("nc"), path))


def _parse_names(names: object, path: Path) -> dict[int, str]:
    if isinstance(names, list):
        names = {str(index): name for index, name in enumerate(names)}
    if not isinstance(names, dict) or not all(
        key.isdecimal() and isinstance(name, str) and name.strip() for key, name in names.items()
    ):
        raise DataError(f"{path}: `names` must be a list of class names, or map class numbers to names.")
    return {int(key): name for key, name in names.items()}


def _parse_class_count(value: object, path: Path) -> int | None:
    if not value:
        return None
    match = re.fullmatch(r"(\d{1,9})(\.0*)?", str(value).strip())
    if not match or not 1 <= int(match[1]) <= MAX_CLASS_COUNT:
        raise DataError(f"{path}: `nc` must be an integer from 1 to {MAX_CLASS_COUNT:,}, not {value!r}.")
    return int(match[1])


def _read_yaml(path: Path) -> dict[str, object]:
    text = read_text(path, MAX_YAML_BYTES)
    try:
        depth = 0
        for event in yaml.parse(text, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_NESTING:
                raise LimitError(f"{path} is nested more than {MAX_NESTING} levels deep.")
        # The base loader builds only text, lists and maps, so classes called `no`, `1` or `007` stay text.
        document = yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise DataError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(document, dict):
        raise DataError(f"{path} must hold keys such as `names`, `train` and `val`.")
    return document


def _resolve_subsets(
    locations: dict[str, list[str]], yaml_directory: Path, path_value: object
) -> tuple[Path | None, dict[str, list[Path]]]:
    """Return `dataset_root` and `subsets`, with all subsets resolved against one directory."""

    def resolve_locations(base: Path, literal_first: bool) -> dict[str, list[Path]]:
        return {
            name: [
                resolved
                for item in items
                if item and (resolved := _resolve_location(item, base, literal_first))
            ]
            for name, items in locations.items()
        }

    declared_path = path_value.strip() if isinstance(path_value, str) else ""
    # YOLOv5 and Ultralytics resolve `path` against their repository root or the working directory.
    bases = (
        [yaml_directory, yaml_directory.parent, Path.cwd()]
        if declared_path.strip("./\\")
        else [yaml_directory]
    )
    for base in bases if declared_path else ():
        root = _join_existing(base, declared_path)
        if root and any((subsets := resolve_locations(root, True)).values()):
            if root.samefile(yaml_directory):
                return None, resolve_locations(yaml_directory, True)
            return root, subsets
    return None, resolve_locations(yaml_directory, False)


def _resolve_location(location: str, base: Path, literal_first: bool) -> Path | None:
    """Resolve a subset's path, which exports often prefix with `../` or another machine's directories."""
    parts = [part for part in re.split(r"[/\\]", location) if part not in ("", ".", "..")]
    literal = _join_existing(base, location)
    suffix_matches = [find_descendant(base, parts[start:]) for start in range(len(parts))]
    suffix_matches.insert(0 if literal_first else 1, literal)
    return next(filter(None, suffix_matches), None)


def _join_existing(base: Path, location: str) -> Path | None:
    """Return `base / location` if it exists. Symlinks stay unresolved unless that changes the target."""
    joined = os.path.join(base, os.path.expanduser(location.replace("\\", "/").replace("\0", "")))  # noqa: PTH111, PTH118
    if not os.path.exists(joined):  # noqa: PTH110  (Path.exists raises for an overlong name before 3.14)
        return None
    normalised = Path(os.path.normpath(joined))
    resolved = Path(joined).resolve()
    return normalised if normalised.resolve() == resolved else resolved
