"""Finding files in a dataset's directories, regardless of case, suffix or depth.

Paths are strings here: a dataset may have millions, and building a `Path` costs more than listing a file.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path

from fsodbench.data.files import MAX_FILES, LimitError
from fsodbench.data.names import fold_case, get_base_name, get_image_stem
from fsodbench.data.output_manifest import read_unmodified_outputs

IMAGE_DIRECTORY_PATTERN = re.compile(
    r"(jpeg|png)?images([-_ ].*)?|imgs?|(posi|nega)tive.image.set", re.IGNORECASE
)
LABEL_DIRECTORY_PATTERN = re.compile(r"labels|labeltxt.*|annotations|ground.truth", re.IGNORECASE)
_SKIPPED_DIRECTORIES = frozenset({"__macosx", "segmentationclass", "segmentationobject", "site-packages"})
_SPLIT_NAMES = ("train", "val", "valid", "test")
_SUBSET_PATTERN = re.compile(
    r"(?:.*[-_. ])?(trainval|train|val|test)(?:ing|id|idation)?(?:[-_ ]?(?:\d{4}|set|data|images|labels))?"
)


def list_files(root: Path, max_depth: int | None = None) -> list[str]:
    """Return the sorted absolute paths of all non-hidden files under `root`, following each symlink once.

    Unmodified fsodbench output in a subdirectory is skipped, so that predictions are never read as labels.
    `max_depth` limits the levels of subdirectories that are listed.
    """
    files: list[str] = []
    visited = set()
    pending = [os.path.abspath(root)]  # noqa: PTH100  (does not resolve symlinks)
    for directory in pending:
        if (real_path := os.path.realpath(directory)) in visited:
            continue
        visited.add(real_path)
        output_names = read_unmodified_outputs(Path(directory)) if len(visited) > 1 else {}
        is_leaf = max_depth is not None and len(Path(directory).relative_to(pending[0]).parts) >= max_depth
        with os.scandir(directory) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                if entry.name.startswith(".") or entry.name in output_names:
                    continue
                if entry.is_file():
                    files.append(entry.path.replace(os.sep, "/"))
                elif is_leaf:
                    continue
                elif (
                    entry.is_dir()
                    and entry.name.lower() not in _SKIPPED_DIRECTORIES
                    and os.access(entry, os.R_OK)
                ):
                    pending.append(entry.path)
        if len(files) > MAX_FILES:
            raise LimitError(f"{root} has more than {MAX_FILES:,} files; pass the dataset's root directory.")
    return sorted(files)


def list_children(directory: Path) -> list[Path]:
    """Return the sorted entries of `directory`, or an empty list if it is missing or unreadable."""
    return sorted(directory.iterdir()) if directory.is_dir() and os.access(directory, os.R_OK) else []


def find_descendant(directory: Path, parts: Iterable[str]) -> Path | None:
    """Return the path of `parts` under `directory`, matched case-insensitively, or None."""
    for part in parts:
        matches = [child for child in list_children(directory) if fold_case(child.name) == fold_case(part)]
        if not matches:
            return None
        directory = directory / part if directory / part in matches else matches[0]
    return directory


def find_sibling_directories(directory: Path, pattern: re.Pattern[str]) -> list[Path]:
    """Return the nearest directories that match `pattern`, such as `images/val` for `labels/val`."""
    for ancestor in [directory, *directory.parents[:2]]:
        matches = [
            child for child in list_children(ancestor) if pattern.fullmatch(child.name) and child.is_dir()
        ]
        if matches:
            return [
                find_descendant(child, directory.relative_to(ancestor).parts[1:]) or child
                for child in matches
            ]
    return []


def get_directory(path: str) -> str:
    return path.rpartition("/")[0]


def parse_subset_name(name: str) -> str | None:
    """Return `train`, `val`, `test` or `trainval` if a directory name or file stem denotes it."""
    match = _SUBSET_PATTERN.fullmatch(name.lower())
    return match[1] if match else None


def parse_shot_count(name: str) -> int | None:
    """Return K if a file stem is `K_shot`, as those of CD-FSOD's training files are."""
    match = re.fullmatch(r"([0-9]{1,6})[-_]?shots?", name.lower())
    return int(match[1]) if match else None


@lru_cache(maxsize=4096)
def infer_subset(directory: str, root: str) -> str | None:
    """Return the subset of the deepest component of `directory` under `root` that names one."""
    parts = directory[len(root) :].split("/") if directory.startswith(root) else []
    return next(filter(None, map(parse_subset_name, reversed(parts))), None)


@lru_cache(maxsize=65536)
def get_distinctive_name(directory: str) -> str:
    """Return the last non-conventional path component: `flight 7` for `flight 7/train/images`."""
    for part in reversed(directory.split("/")):
        if not _is_content_directory(part) and part.lower() not in _SPLIT_NAMES:
            return fold_case(part)
    return ""


class StemIndex:
    """An index of paths by case-folded stem, for resolving the names in label files and image lists."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = paths
        self._by_stem: defaultdict[str, list[int]] = defaultdict(list)
        for index, path in enumerate(paths):
            self._by_stem[fold_case(get_image_stem(get_base_name(path)))].append(index)
        self.has_duplicate_stems = len(self._by_stem) < len(paths)

    def find_candidates(self, name: str) -> list[int]:
        """Return the indices of the paths with the stem of `name`, preferring a matching directory."""
        stem = fold_case(get_image_stem(get_base_name(name)))
        indices = self._by_stem.get(stem, [])
        if len(indices) > 1 and (
            directory_name := get_distinctive_name(get_directory(name.replace("\\", "/")))
        ):
            return self._by_directory.get((directory_name, stem), indices)
        return indices

    @cached_property
    def _by_directory(self) -> dict[tuple[str, str], list[int]]:
        by_directory = defaultdict(list)
        for stem, indices in self._by_stem.items():
            for index in indices:
                by_directory[get_distinctive_name(get_directory(self.paths[index])), stem].append(index)
        return by_directory

    def select_nearest(self, candidates: Sequence[int], path: str) -> int | None:
        """Return the candidate most similar to `path`: by directory, then by exact file name."""
        if len(candidates) < 2:
            return candidates[0] if candidates else None
        path = path.replace("\\", "/")

        def compute_rank(index: int) -> tuple[float, bool]:
            candidate = self.paths[index]
            similarity = compute_path_similarity(get_directory(candidate), get_directory(path))
            return similarity, get_base_name(candidate) == get_base_name(path)

        return max(candidates, key=compute_rank)


@lru_cache(maxsize=65536)
def compute_path_similarity(first: str, second: str) -> float:
    """Return the number of common components, minus a small penalty for each differing component."""
    first_parts, second_parts = (
        {parse_subset_name(part) or fold_case(part) for part in directory.split("/")}
        for directory in (first, second)
    )
    differing = first_parts ^ second_parts
    distinctive_count = sum(not _is_content_directory(part) for part in differing)
    return len(first_parts & second_parts) - distinctive_count / 100 - len(differing) / 10_000


def _is_content_directory(name: str) -> bool:
    """Whether `name` is a conventional name for a directory of images or labels."""
    return bool(IMAGE_DIRECTORY_PATTERN.fullmatch(name) or LABEL_DIRECTORY_PATTERN.fullmatch(name))
