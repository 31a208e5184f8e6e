"""Atomic updates of several files in one directory. The caller holds that directory's lock.

New files are written to a staging directory, and renaming that directory commits them. They then move to
their destinations. After a kill, `apply_commit` completes the move, so either all files change or none does.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fsodbench.data.files import write_file

_STAGING_NAME, _COMMIT_NAME = ".fsodbench-staging", ".fsodbench-commit"
_TOMBSTONE_SUFFIX = ".deleted"


@contextmanager
def stage_files(directory: Path) -> Iterator[Path]:
    """Yield a staging directory whose files replace those in `directory`, unless the block raises."""
    apply_commit(directory)
    staging_directory = directory / _STAGING_NAME
    shutil.rmtree(staging_directory, ignore_errors=True)  # Left by a process killed before its commit.
    staging_directory.mkdir()
    try:
        yield staging_directory
        staging_directory.rename(directory / _COMMIT_NAME)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
        apply_commit(directory)


def stage_deletion(staged_path: Path) -> None:
    """Make the commit delete the file that `staged_path` would replace."""
    write_file(staged_path.with_name(staged_path.name + _TOMBSTONE_SUFFIX), b"")


def has_pending_commit(directory: Path) -> bool:
    return (directory / _COMMIT_NAME).is_dir()


def apply_commit(directory: Path) -> None:
    """Move the committed files into `directory`. It is idempotent."""
    if not has_pending_commit(directory):
        return
    commit_directory = directory / _COMMIT_NAME
    names = [path.relative_to(commit_directory) for path in commit_directory.rglob("*") if path.is_file()]
    # For programs that read the files directly: the archive precedes the files that it preserves.
    for name in sorted(names, key=lambda name: (name.parts[0] != "archive", name.name != "study.json", name)):
        destination = directory / name
        if name.suffix == _TOMBSTONE_SUFFIX:
            destination.with_suffix("").unlink(missing_ok=True)
        else:
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(commit_directory / name, destination)
    shutil.rmtree(commit_directory)
