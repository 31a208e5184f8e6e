"""Opening a dataset in any supported format, and selecting its training and test subsets."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from fsodbench.data.directories import parse_subset_name
from fsodbench.data.formats.labels import Labels, Source, unify_classes
from fsodbench.data.formats.recognise import find_source
from fsodbench.data.imaging.images import disambiguate_names
from fsodbench.data.names import fold_case, get_base_name
from fsodbench.data.sampling.splits import hold_out_images
from fsodbench.data.validation.leaks import exclude_leaks
from fsodbench.data.validation.repair import convert_labels, repair_labels
from fsodbench.errors import DataError, format_unknown_name
from fsodbench.types import Dataset, ImageSet, Problem

TEST_FRACTION = 0.25  # Held out where a dataset defines no test split.

# COCO's conventions are (train, test) pairs. Mixing them leaks test images into training.
_COCO_SPLITS = (("trainvalno5k", "5k"), ("train2017", "val2017"), ("train2014", "val2014"))


def open_dataset(path: Path, *, train: str | None = None, test: str | None = None, seed: int = 0) -> Dataset:
    """Return the training and test images, verified and with repaired boxes, and a problem for each change.

    `train` and `test` name lists, splits or list files, joined by `+`. By default the test set is a labelled
    `test`, else `val`, and the other subsets are the training set. A dataset without a split is divided by
    `seed`. Training images that duplicate a test image are excluded, and the first problem reports them.
    """
    dataset = open_listed_dataset(path, train=train, test=test, seed=seed)
    training_images, problems = exclude_leaks(dataset.train, dataset.test, Path(path))
    return replace(dataset, train=training_images, problems=(*problems, *dataset.problems))


def open_listed_dataset(path: Path, *, train: str | None, test: str | None, seed: int = 0) -> Dataset:
    """As `open_dataset`, but the training set keeps the images that duplicate a test image."""
    path = Path(path)
    format, image_sets, problems = _read_split(path, train, test)
    if len(image_sets) == 1:
        problems.append(
            Problem(str(path), None, f"There is no test split; {TEST_FRACTION:.0%} is held out by seed.")
        )
        image_sets = list(hold_out_images(image_sets[0], TEST_FRACTION, seed))
    return Dataset(format, image_sets[0], image_sets[1], tuple(problems))


def open_training_set(path: Path, train: str | None = None) -> tuple[ImageSet, tuple[Problem, ...]]:
    """Return the training images of `open_dataset`, or all images if there is no test split."""
    _, image_sets, problems = _read_split(Path(path), train, None)
    if len(image_sets) == 1:
        return image_sets[0], tuple(problems)
    images, leaks = exclude_leaks(image_sets[0], image_sets[1], Path(path))
    return images, (*leaks, *problems)


def _read_split(path: Path, train: str | None, test: str | None) -> tuple[str, list[ImageSet], list[Problem]]:
    """Return the format, the image sets (training, then test if it exists) and the problems."""
    source = find_source(path)
    train_names, test_names, notes = choose_split(source, path, train, test)
    parts = [source.read_subsets(train_names)] + ([source.read_subsets(test_names)] if test_names else [])
    if test_names and train_names is None:
        parts[0] = _exclude_images(parts[0], parts[1])
    image_sets = []
    problems = source.notes + notes
    read_all_labels = cache(lambda: source.read_subsets(None))
    for labels, names in zip(parts, (train_names, test_names), strict=False):
        _check_readable(labels)
        images, repairs = repair_labels(labels, read_all_labels)
        if not any(image.path for image in images.images):
            qualifier = f"of {'+'.join(map(str, names))} " if names else ""
            raise DataError(
                f"No readable images {qualifier}were found in {path}; see `fsodbench data check`."
            )
        image_sets.append(replace(images, images=disambiguate_names(images.images)))
        problems += labels.problems + repairs
    image_sets, merges = unify_classes(image_sets, str(path))
    return source.format, list(image_sets), list(dict.fromkeys(problems + merges))


def read_labels(
    path: Path, *, subset: str | None = None, verify_images: bool = True
) -> tuple[ImageSet, tuple[Problem, ...]]:
    """Return the labelled images and problems of an annotation file, a split directory or a dataset root.

    `subset` names lists, splits or list files, joined by `+`. With `verify_images=False`, which scoring uses,
    boxes are not repaired and an unreadable label raises `DataError`.
    """
    path = Path(path)
    source = find_source(path)
    labels = source.read_subsets(None if subset is None else find_subsets(source, path, str(subset)))
    images, problems = build_image_set(labels, source, path, verify_images=verify_images)
    return images, tuple(source.notes + problems)


def build_image_set(
    labels: Labels, source: Source, path: Path, *, verify_images: bool = True
) -> tuple[ImageSet, list[Problem]]:
    """Convert `labels` to an image set, and return it with all parsing and repair problems."""
    if not verify_images or not len(labels.content.objects):
        _check_readable(labels)
    process_labels = repair_labels if verify_images else convert_labels
    images, repairs = process_labels(labels, lambda: source.read_subsets(None))
    problems = labels.unreadable + labels.problems + repairs
    if not images.images:
        raise DataError(f"No labelled images were found in {path}. {_summarise_problems(problems)}".strip())
    (images,), merges = unify_classes([images], str(path))
    return replace(images, images=disambiguate_names(images.images)), problems + merges


def find_subsets(source: Source, root: Path, request: str) -> list[str | Path]:
    """Resolve `request`, such as `VOC2007/test`, `train+val` or a list file's path, to subsets."""
    if Path(request).is_absolute() and Path(request).is_file():
        return [Path(request)]
    known_subsets = source.list_subsets()
    subsets: list[str | Path] = []
    for name in map(str.strip, request.split("+")):
        suffixes = (fold_case(name), parse_subset_name(name) if name.isalpha() else None)
        matches = [
            key
            for key in known_subsets
            if any(f"/{fold_case(key)}".endswith(f"/{suffix}") for suffix in suffixes if suffix)
        ]
        if not matches and fold_case(name) in ("train", "val", "test"):
            matches = [key for key in known_subsets if _get_subset_kind(key) == fold_case(name)][-1:]
        files = [file.absolute() for file in (root / name, Path(name)) if file.is_file()]
        if not matches and not files:
            raise DataError(f"{root}: {format_unknown_name('list or split', name, known_subsets)}")
        subsets += matches or files[:1]
    return subsets


def choose_split(
    source: Source, root: Path, train: str | None = None, test: str | None = None
) -> tuple[list[str | Path] | None, list[str | Path], list[Problem]]:
    """Return the training subsets, the test subsets and the problems.

    The training subsets are None for all images outside the test set. No test subsets means a split by seed.
    """
    train_names = find_subsets(source, root, train) if train else None
    test_names = find_subsets(source, root, test) if test else []
    if train_names and test_names:
        return train_names, test_names, []
    notes: list[Problem] = []

    def find_usable_subsets(*names: str) -> list[str | Path]:
        keys = [key for key in source.list_subsets() if get_base_name(key) in names]
        keys = keys or [key for key in source.list_subsets() if _get_subset_kind(key) in names]
        keys = [key for key in keys if key not in (train_names or []) and key not in test_names]
        unusable = [key for key in keys if not source.is_usable(key)]
        for key in unusable:
            message = f"Subset {key!r} has no images or no labels; excluded."
            notes.append(Problem(str(root), None, message, data_dropped=True))
        return [key for key in keys if key not in unusable]

    selected_names = {get_base_name(str(name)) for name in [*(train_names or []), *test_names]}
    for coco_train, coco_test in _COCO_SPLITS:
        if selected_names <= {coco_train, coco_test} <= set(map(get_base_name, source.list_subsets())):
            pair = (
                train_names or find_usable_subsets(coco_train),
                test_names or find_usable_subsets(coco_test),
            )
            if all(pair):
                return *pair, notes
    if not test_names:
        test_names = find_usable_subsets("test") or (
            [] if "trainval" in selected_names else find_usable_subsets("val")
        )
        test_names = [name for name in test_names if "voc2007" in fold_case(str(name))] or test_names
    if train_names is None and test_names:
        test_kinds = {_get_subset_kind(str(name)) for name in test_names}
        if test_kinds == {"test"}:
            train_names = find_usable_subsets("trainval") or find_usable_subsets("train", "val") or None
        elif test_kinds == {"val"}:
            train_names = find_usable_subsets("train") or None
    # A list file only selects images, so it does not turn a dataset's only split into a test split.
    has_training_split = any(not isinstance(name, Path) for name in train_names or [])
    if test_names and not (
        has_training_split or test or source.get_image_paths(None) - source.get_image_paths(test_names)
    ):
        test_names = []  # The test subsets contain all labelled images.
    return train_names, test_names, list(dict.fromkeys(notes))


def _get_subset_kind(subset: str) -> str:
    """Return `val` for `VOC2007/val` or `val2017`."""
    return re.sub(r"\d{4}$", "", get_base_name(subset))


def _exclude_images(labels: Labels, excluded: Labels) -> Labels:
    excluded_paths = {image.path for image in excluded.content.images if image.path}
    return labels.select_images(
        [i for i, image in enumerate(labels.content.images) if image.path not in excluded_paths]
    )


def _check_readable(labels: Labels) -> None:
    if labels.unreadable:
        raise DataError(_summarise_problems(labels.unreadable))


def _summarise_problems(problems: Sequence[Problem]) -> str:
    if not problems:
        return ""
    first = problems[0]
    other_count = len(problems) - 1
    location = f"{first.file}, line {first.line}" if first.line else first.file
    hint = f" `fsodbench data check` lists {other_count:,} more." if other_count else ""
    return f"{location}: {first.message}{hint}"
