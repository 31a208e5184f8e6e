"""The datasets of a suite, and the search for their directories under the suite's root."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fsodbench.analysis.storage.results import SuiteInfo
from fsodbench.bench.config.study import DatasetSpec, Study
from fsodbench.data.directories import find_descendant, list_children
from fsodbench.data.files import format_truncated_list
from fsodbench.data.names import strip_separators
from fsodbench.errors import DataError, StudyError, format_unknown_name


@dataclass(frozen=True)
class SuiteMember:
    spec: DatasetSpec  # Without a `path`.
    directory: Path | None  # None if the dataset is absent, or the suite has no root directory.


def get_suite_root(study: Study, study_directory: Path, data: str | Path | None) -> Path | None:
    root = Path(data) if data else study_directory / study.dataset.path if study.dataset.path else None
    if root and not root.is_dir():
        raise DataError(f"There is no directory {root}.")
    return root


def list_members(study: Study, root: Path | None) -> list[SuiteMember]:
    """The listed datasets or, if the suite lists none, one for each subdirectory of `root`."""
    assert study.suite is not None
    if specs := study.list_suite_datasets():
        return [SuiteMember(replace(spec, path=None), root and _find_directory(spec, root)) for spec in specs]
    if root is None:
        raise StudyError("The suite's datasets are the subdirectories of its root; give that with --data.")
    directories = [path for path in list_children(root) if path.is_dir() and path.name[0] not in "._"]
    if not directories:
        raise DataError(f"{root} has no subdirectory; --data must be the directory that holds the datasets.")
    if study.suite.size and len(directories) > study.suite.size:
        raise DataError(
            f"{root} has {len(directories)} subdirectories, but `suite.size` is {study.suite.size}; "
            "remove those that are not datasets of the suite."
        )
    return [SuiteMember(replace(study.dataset, name=path.name, path=None), path) for path in directories]


def describe_suite(study: Study, members: Sequence[SuiteMember]) -> SuiteInfo:
    assert study.suite is not None
    return SuiteInfo(study.dataset.name, study.title or study.dataset.name, study.suite.size or len(members))


def select_members(
    members: Sequence[SuiteMember], names: Sequence[str], root: Path | None
) -> list[SuiteMember]:
    """The members in `names`, which must be under `root` if there is one. No names select all present."""
    if not names:
        if selected := [member for member in members if member.directory or not root]:
            return selected
        expected = format_truncated_list((member.spec.name for member in members), 13)
        raise DataError(f"{root} has no directory of the suite's datasets: {expected}.")
    by_name = {member.spec.name: member for member in members}
    for name in names:
        if name not in by_name:
            raise StudyError(format_unknown_name("dataset", name, by_name))
        if root and not by_name[name].directory:
            raise DataError(f"{root} has no directory of the dataset {name!r}.")
    return [by_name[name] for name in dict.fromkeys(names)]


def _find_directory(spec: DatasetSpec, root: Path) -> Path | None:
    """`spec.path` under `root`, else the subdirectory named after the dataset, else `root` if it is."""
    if spec.path and (path := find_descendant(root, Path(spec.path).parts) or root / spec.path).is_dir():
        return path
    names = {strip_separators(name) for name in (spec.name, spec.path) if name}
    candidates = (*list_children(root), root.resolve())
    return next((path for path in candidates if strip_separators(path.name) in names and path.is_dir()), None)
