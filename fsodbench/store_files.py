"""The names of the files that fsodbench writes under `FSODBENCH_HOME`, which are the only ones it deletes.

`FSODBENCH_HOME` can be any directory, so a user's files can be at any depth of it. No symbolic link below
the store's top-level directories is listed, followed or deleted.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

KEY_PATTERN = "[0-9a-f]{32}"
SHARD_PATTERN = "[0-9a-f]{2}"
PARTIAL_PATTERN = r"\.[0-9a-f]{16}\.partial"  # The temporary file of `write_file`.

# Regular expressions for a file's path, relative to the directory of its job, scenes or study.
OUTPUT_PATTERN = (
    r"(job|losses|cost)\.json|model\.safetensors|maps\.npz|[0-9a-f]{16}\.jpg|"
    r"(detections|query_overlap|groups|classes|errors|maps|boxes|map_scores|level_draw)\.parquet|"
    + PARTIAL_PATTERN
)
WORK_PATTERN = (
    r"checkpoint\.safetensors|traceback\.txt|(progress|failure|slurm)\.json|ranks\.log|"
    f"{PARTIAL_PATTERN}|out/({OUTPUT_PATTERN})"
)
SCENES_PATTERN = r"(train/train|test/test)_\d{6,}\.jpg|annotations/instances_(train|test)\.json"
SLURM_PATTERN = (  # submitit chooses these names.
    r"\d+(_\d+)*_(submission\.sh|submitted\.pkl|result\.pkl|log\.out|log\.err)|"
    rf"{KEY_PATTERN}\.pkl|\.submission_file_{KEY_PATTERN}\.sh"
)


def list_entries(directory: Path, pattern: str, *, directories: bool = False) -> list[Path]:
    """The regular files, or else the `directories`, in `directory` whose names match `pattern`."""
    try:
        with os.scandir(directory) as entries:
            return sorted(
                Path(entry.path)
                for entry in entries
                if re.fullmatch(pattern, entry.name)
                and (entry.is_dir if directories else entry.is_file)(follow_symlinks=False)
            )
    except (FileNotFoundError, NotADirectoryError):
        return []


def list_job_directories(jobs_directory: Path) -> list[Path]:
    shards = list_entries(jobs_directory, SHARD_PATTERN, directories=True)
    return [path for shard in shards for path in _list_shard_entries(shard, KEY_PATTERN, directories=True)]


def list_feature_files(features_directory: Path) -> list[Path]:
    """The feature cache's entries, and the temporary files of interrupted writes."""
    return [
        path
        for shard in list_entries(features_directory, SHARD_PATTERN, directories=True)
        for path in _list_shard_entries(shard, rf"{KEY_PATTERN}\.safetensors|{PARTIAL_PATTERN}")
    ]


def _list_shard_entries(shard: Path, pattern: str, *, directories: bool = False) -> list[Path]:
    paths = list_entries(shard, pattern, directories=directories)
    return [path for path in paths if path.name.startswith((shard.name, "."))]


def partition_files(directory: Path, pattern: str) -> tuple[list[Path], list[Path]]:
    """The regular files under `directory` whose relative paths match `pattern`, and all other files."""
    if directory.is_symlink():
        return [], [directory]
    owned: list[Path] = []
    foreign: list[Path] = []
    for parent, _, names in directory.walk():  # `names` includes symbolic links to directories.
        for path in (parent / name for name in names):
            matches = re.fullmatch(pattern, path.relative_to(directory).as_posix())
            (owned if matches and not path.is_symlink() else foreign).append(path)
    return owned, foreign


def delete_owned_files(directory: Path, pattern: str) -> None:
    """Delete the files under `directory` that match `pattern`, and the directories that this leaves empty."""
    delete_files(directory, partition_files(directory, pattern)[0])


def delete_files(directory: Path, paths: Iterable[Path]) -> None:
    """Delete `paths`, then their parents, `directory/out` and `directory`, each only if it is empty."""
    if directory.is_symlink():
        return
    parents = {directory, directory / "out"}
    for path in paths:
        path.unlink(missing_ok=True)
        parents.add(path.parent)
    for parent in sorted(parents, reverse=True):
        with suppress(OSError):
            parent.rmdir()
