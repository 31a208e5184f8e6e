"""The studies of the papers' tables, and the search for their datasets under one directory."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from fsodbench.bench.config.shipped_studies import list_shipped_paths
from fsodbench.bench.config.study import DatasetSpec, read_study
from fsodbench.bench.config.study_data import list_class_splits
from fsodbench.bench.planning.plan import plan_study
from fsodbench.bench.run import Outcome, run_plan
from fsodbench.data.datasets import open_dataset
from fsodbench.data.directories import (
    IMAGE_DIRECTORY_PATTERN,
    LABEL_DIRECTORY_PATTERN,
    list_children,
    parse_subset_name,
)
from fsodbench.data.sampling.splits import resolve_split
from fsodbench.errors import DataError, UserError

_SEARCH_DEPTH = 3
# Glob patterns that identify a dataset's root, as distributed, when the root is not named after the dataset.
_ROOT_PATTERNS = {
    "voc": ("VOCdevkit", "VOC2007"),
    "coco": ("annotations/instances_*.json",),
    "dota": ("train/labelTxt*",),
    "dior": ("JPEGImages-trainval",),
}


@dataclass(frozen=True)
class StudyLocation:
    study: str
    dataset: str
    directory: Path | None
    note: str = ""  # The reason if `directory` is None.


class PapersOutcome(NamedTuple):
    outcomes: dict[str, Outcome]
    not_run: dict[str, str]  # The reason, by study.
    has_rejected_study: bool  # Whether planning failed for a study whose dataset exists.


def run_papers(
    data: str | Path | None,
    out: str | Path | None = None,
    options: Mapping[str, Any] | None = None,
    **run_options: Any,
) -> PapersOutcome:
    """Run each paper's study whose dataset is in or under `data`, into a separate directory under `out`.

    `options` go to `plan_study` and the rest to `run_plan`. All are planned before any is trained.
    """
    plans = {}
    not_run = {}
    has_rejected_study = False
    for location in locate_paper_studies(data):
        if location.directory is None:
            not_run[location.study] = f"{location.dataset}: {location.note}"
            continue
        try:
            plans[location.study] = plan_study(location.study, location.directory, **options or {})
        except UserError as error:
            not_run[location.study] = str(error)
            has_rejected_study = True
    if not plans:
        data_description = f"with the data in {data}" if data else "without --data (DATA= for make)"
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in not_run.items())
        raise UserError(f"None of the papers' studies can run {data_description}.{reasons}")
    outcomes = {
        name: run_plan(plan, Path(out or "runs") / plan.name, **run_options) for name, plan in plans.items()
    }
    return PapersOutcome(outcomes, not_run, has_rejected_study)


def locate_paper_studies(data: str | Path | None) -> list[StudyLocation]:
    """Each shipped study of a paper's table, with the directory of its dataset if `data` is or holds one."""
    if data is not None and not Path(data).is_dir():
        raise DataError(f"There is no directory {data}.")
    directories = list(_walk_directories(Path(data), _SEARCH_DEPTH)) if data is not None else []
    locate_dataset = cache(lambda spec: _locate_dataset(spec, directories))
    locations = []
    for name in list_shipped_paths():
        study, _ = read_study(name)
        if study.paper_table:
            locations.append(StudyLocation(name, study.dataset.name, *locate_dataset(study.dataset)))
    return locations


def _walk_directories(root: Path, depth: int) -> Iterator[Path]:
    """The root and its subdirectories down to `depth`, without listing a dataset's images or labels."""
    yield root
    for child in list_children(root) if depth else ():
        is_content = IMAGE_DIRECTORY_PATTERN.fullmatch(child.name) or LABEL_DIRECTORY_PATTERN.fullmatch(
            child.name
        )
        is_split = parse_subset_name(child.name) and re.fullmatch(r"[A-Za-z]+\d*", child.name)
        if not (is_content or is_split or child.name.startswith(".")) and child.is_dir():
            yield from _walk_directories(child, depth - 1)


def _matches_dataset(directory: Path, dataset: str) -> bool:
    is_named = re.search(rf"(?<![a-z])(ms|pascal)?{re.escape(dataset)}", directory.resolve().name.lower())
    return bool(is_named) or any(any(directory.glob(pattern)) for pattern in _ROOT_PATTERNS.get(dataset, ()))


def _locate_dataset(spec: DatasetSpec, directories: list[Path]) -> tuple[Path | None, str]:
    """The only directory that opens with the study's lists and classes, or None and the reason."""
    candidates = [directory for directory in directories if _matches_dataset(directory, spec.name)]
    # A directory that holds VOCdevkit beside other datasets is not VOC's root.
    candidates = [directory for directory in candidates if not (directory / "VOCdevkit").is_dir()]
    is_unnamed = not any(
        _matches_dataset(directory, name) for directory in directories for name in (*_ROOT_PATTERNS, "nwpu")
    )
    valid_directories: list[Path] = []
    reasons = []
    for directory in directories[:1] if is_unnamed else candidates:
        if any(directory.is_relative_to(other) for other in valid_directories):
            continue
        try:
            classes = open_dataset(directory, train=spec.train, test=spec.test).train.classes
            for split in list_class_splits(spec):
                resolve_split(split, classes)
            valid_directories.append(directory)
        except UserError as error:
            reasons.append(f"{directory}: {error}" if str(directory) not in str(error) else str(error))
    if len(valid_directories) > 1:
        first, second, *_ = valid_directories
        return None, f"{first} and {second} both hold it; run this study alone, with one of them."
    if valid_directories:
        return valid_directories[0], ""
    return None, reasons[0] if reasons and not is_unnamed else "not found"
