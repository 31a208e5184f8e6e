"""The study files that ship with the package."""

import tomllib
from pathlib import Path

from fsodbench.errors import StudyError, format_unknown_name


def _get_studies_directory() -> Path:
    installed_directory = (
        Path(__file__).parents[1] / "studies"
    )  # A wheel carries a copy of the checkout's `bench/`.
    return installed_directory if installed_directory.is_dir() else Path(__file__).parents[3] / "bench"


def list_shipped_paths() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_get_studies_directory().glob("*.toml"))}


def list_studies() -> dict[str, str]:
    """Each shipped study's name and title."""
    return {
        name: tomllib.loads(path.read_text(encoding="utf-8"))["title"]
        for name, path in list_shipped_paths().items()
    }


def find_study(study: str | Path) -> Path:
    """A study file, by its path or by the name of a shipped one."""
    if Path(study).is_file():
        return Path(study)
    if str(study) in list_shipped_paths():
        return list_shipped_paths()[str(study)]
    if Path(study).suffix.lower() == ".toml":
        raise StudyError(f"There is no study file {study}.")
    raise StudyError(format_unknown_name("study", str(study), list_shipped_paths()))
