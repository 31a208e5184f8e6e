"""Find the studies under a directory, in the order that its `report.toml` declares."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

from fsodbench.analysis.storage.results import SEARCH_ROOTS, find_results, list_study_directories
from fsodbench.data.files import read_text
from fsodbench.errors import StudyError, UserError, format_unknown_name
from fsodbench.reports.study import StudyResults
from fsodbench.validation import parse_dataclass

CONFIG_NAME = "report.toml"


@dataclass(frozen=True, kw_only=True)
class OverviewConfig:
    """The content of `report.toml`."""

    title: str = "Few-shot detection results"
    featured: tuple[str, ...] = ()  # Relative paths of studies or of directories of studies.


@dataclass(frozen=True)
class Overview:
    """A directory of results directories. `studies` starts with `featured_studies`."""

    directory: Path
    title: str
    studies: list[StudyResults]
    featured_studies: list[StudyResults]


def find_overview(study_or_dir: str | Path) -> Overview | None:
    """Return the directory of studies with this path, or this name under `runs/` or `reports/`.

    Return None if the argument refers to one study, or to nothing.
    """
    for directory in (Path(study_or_dir), *(root / study_or_dir for root in SEARCH_ROOTS)):
        if (directory / "study.json").is_file():
            return None
        if list_study_directories(directory):
            return load_overview(directory)
    return None


def load_overview(directory: Path) -> Overview:
    """Order the studies: the featured ones as declared, then the others by name, with demonstrations last."""
    config = _read_config(directory / CONFIG_NAME)
    root = directory.resolve()
    studies = [StudyResults(path, root) for path in list_study_directories(root)]
    featured: dict[StudyResults, None] = {}
    for name in config.featured:
        matches = [study for study in studies if (root / name) in (study.directory, study.directory.parent)]
        if not matches:
            message = format_unknown_name("study", name, (study.name for study in studies))
            raise UserError(f"{directory / CONFIG_NAME}: `featured`: {message}")
        featured |= dict.fromkeys(matches)
    others = sorted(
        (study for study in studies if study not in featured), key=lambda study: bool(study.warnings)
    )
    return Overview(directory, config.title, [*featured, *others], list(featured))


def load_studies(study_or_dir: str | Path) -> list[StudyResults]:
    """Return one study, or the studies of a directory: the featured ones, if it declares any.

    A directory's studies without scores, such as a cost table, are omitted, unless none has scores.
    """
    if overview := find_overview(study_or_dir):
        studies = overview.featured_studies or overview.studies
        return [study for study in studies if len(study.summary)] or studies
    return [StudyResults(find_results(study_or_dir).directory.resolve())]


def _read_config(path: Path) -> OverviewConfig:
    if not path.exists():
        return OverviewConfig()
    try:
        return parse_dataclass(OverviewConfig, tomllib.loads(read_text(path)), "")
    except (tomllib.TOMLDecodeError, StudyError) as error:
        raise UserError(f"{path}: {error}") from None
