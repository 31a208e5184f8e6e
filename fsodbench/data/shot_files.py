"""CD-FSOD's layout: `annotations/K_shot.json` is the complete training set of the K-shot setting."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fsodbench.data.datasets import read_labels
from fsodbench.data.directories import find_descendant, list_children, parse_shot_count, parse_subset_name
from fsodbench.data.names import match_class
from fsodbench.types import Dataset, ImageSet, Problem


def find_shot_files(dataset_directory: Path, lists_directory: Path | None) -> dict[int, Path]:
    """The dataset's shot files by shot count; empty unless they are the study's source of shots.

    They are if `lists_directory` is their directory, or if it is None and there is no other training file.
    """
    directory = find_descendant(dataset_directory, ["annotations"])
    if directory is None or (lists_directory and lists_directory.resolve() != directory.resolve()):
        return {}
    files = [file for file in list_children(directory) if file.suffix.lower() == ".json"]
    subsets = {parse_subset_name(word) for file in files for word in re.split(r"[-_. ]", file.stem)}
    if "test" not in subsets or (lists_directory is None and subsets & {"train", "trainval"}):
        return {}
    return dict(sorted((count, file) for file in files if (count := parse_shot_count(file.stem))))


def read_shot_file(path: Path, classes: Sequence[str]) -> tuple[ImageSet, tuple[Problem, ...]]:
    """The file's partly labelled images, with labels that index `classes`, and its problems."""
    images, problems = read_labels(path.parents[1], subset=path.stem)
    names = tuple(match_class(name, classes) or name for name in images.classes)
    return replace(images, classes=names, is_partly_labelled=True).with_classes(classes), problems


def restore_test_boxes(dataset: Dataset, directory: Path, subset: str) -> Dataset:
    """`dataset` with its test boxes unclipped, as published scores use them, unless a repair excluded any."""
    stated, stated_problems = read_labels(directory, subset=subset, verify_images=False)
    stated = stated.with_classes(dataset.test.classes)
    if (len(stated.images), len(stated.objects)) != (len(dataset.test.images), len(dataset.test.objects)):
        return dataset
    test = replace(dataset.test, objects=stated.objects)
    # The repairs are reverted, but the file's parsing problems still apply.
    problems = tuple(
        problem
        for problem in dataset.problems
        if Path(problem.file).stem != Path(subset).stem or problem in stated_problems
    )
    return replace(dataset, test=test, problems=problems)
