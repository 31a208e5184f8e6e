"""The job store: finished jobs by key, under `FSODBENCH_HOME`.

A job writes to a work directory and is published by an atomic rename. Its `job.json` lists each file's
size and checksum, so a corrupt job is detected and rerun.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from filelock import BaseFileLock, FileLock, Timeout
from platformdirs import user_cache_path

from fsodbench.errors import UserError
from fsodbench.store_files import OUTPUT_PATTERN, WORK_PATTERN, delete_owned_files, list_entries

FORMAT_VERSION = 1
_RECORD_NAME = "job.json"


def get_home_directory() -> Path:
    return Path(os.environ.get("FSODBENCH_HOME") or user_cache_path("fsodbench")).expanduser().absolute()


def make_key(*content: object) -> str:
    """A machine-independent digest of JSON values and NumPy arrays.

    Dataclasses are rejected, so that renaming a field cannot change a key.
    """
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=_hash_array).encode()).hexdigest()[:32]


def _hash_array(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return hashlib.sha256(np.ascontiguousarray(value).data).hexdigest()
    raise TypeError(f"A {type(value).__name__} cannot be part of a key.")


def compute_checksum(path: Path | str) -> str:
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def encode_record(values: Mapping[str, Any]) -> bytes:
    """Encode `values` as JSON with the store's format version."""
    return json.dumps({"format_version": FORMAT_VERSION, **values}).encode()


def read_record(path: Path) -> dict[str, Any] | None:
    """Decode a file written with `encode_record`. None if it is absent or corrupt."""
    try:
        record = json.loads(path.read_bytes())
        is_newer = record.pop("format_version") > FORMAT_VERSION
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return None
    if is_newer:
        raise UserError(f"{path} was written by a newer fsodbench; upgrade, or set another FSODBENCH_HOME.")
    return dict(record)


def is_lock_held(path: Path) -> bool:
    """Whether a process holds the lock file at `path`."""
    try:
        with FileLock(path, timeout=0):
            return False
    except Timeout:
        return True


@dataclass(frozen=True)
class Store:
    root: Path = field(default_factory=get_home_directory)

    def get_job_directory(self, key: str) -> Path:
        """The directory of a finished job's files."""
        return self.root.joinpath("jobs", key[:2], key)

    def get_work_directory(self, key: str) -> Path:
        """The directory of an unfinished job's files, progress, checkpoint and traceback."""
        return self.root.joinpath("work", key)

    def read_job_record(self, key: str) -> dict[str, Any] | None:
        """A finished job's name, time, environment and files."""
        return read_record(self.get_job_directory(key) / _RECORD_NAME)

    def is_done(self, key: str, *, verify_checksums: bool = False) -> bool:
        """Whether the job is finished and its files are intact.

        A file with unchanged size and mtime is hashed only with `verify_checksums`; set it before reading.
        """
        job_directory = self.get_job_directory(key)
        if (record := read_record(job_directory / _RECORD_NAME)) is None:
            return False
        mtimes_ns = {} if verify_checksums else record.get("times", {})
        try:
            for name, (size, digest) in record["files"].items():
                status = os.stat(path := f"{job_directory}/{name}")  # noqa: PTH116  (a Path costs more than the call)
                if status.st_size != size or (
                    status.st_mtime_ns != mtimes_ns.get(name) and compute_checksum(path) != digest
                ):
                    return False
        except (FileNotFoundError, KeyError, ValueError):
            return False
        return True

    def get_lock(self, key: str) -> BaseFileLock:
        """The lock of the process that runs the job. The OS releases it when that process exits."""
        return FileLock(self.root / "locks" / key)

    def is_locked(self, key: str) -> bool:
        return is_lock_held(Path(self.get_lock(key).lock_file))

    def is_running(self, key: str) -> bool:
        return self.get_work_directory(key).exists() and self.is_locked(key)

    @contextmanager
    def claim_job(self, key: str, *, wait: bool = True) -> Iterator[Path | None]:
        """Lock the job and yield its work directory, or None if it is finished.

        If another process holds the lock, block or, without `wait`, raise `filelock.Timeout`.
        """
        with self.get_lock(key).acquire(timeout=-1 if wait else 0):
            if self.is_done(key, verify_checksums=True):
                yield None
                return
            work_directory = self.get_work_directory(key)
            self._remove_output(work_directory / "out")
            self._remove_output(self.get_job_directory(key))
            (work_directory / "out").mkdir(parents=True)
            yield work_directory

    def publish_job(self, key: str, record: Mapping[str, Any]) -> None:
        """Write `job.json` and rename the `out` subdirectory of a claimed job to its job directory."""
        output_directory = self.get_work_directory(key) / "out"
        job_directory = self.get_job_directory(key)
        paths = sorted(output_directory.iterdir())
        files = {path.name: (path.stat().st_size, compute_checksum(path)) for path in paths}
        mtimes_ns = {path.name: path.stat().st_mtime_ns for path in paths}
        (output_directory / _RECORD_NAME).write_bytes(
            encode_record({**record, "files": files, "times": mtimes_ns})
        )
        job_directory.parent.mkdir(parents=True, exist_ok=True)
        output_directory.rename(job_directory)
        delete_owned_files(output_directory.parent, WORK_PATTERN)

    def discard_job(self, key: str) -> None:
        """Delete a finished job's files, so that the job runs again."""
        with self.get_lock(key):
            self._remove_output(self.get_job_directory(key))

    @staticmethod
    def _remove_output(directory: Path) -> None:
        """Free the path `directory`. Files that no job wrote move to a sibling, `NAME.kept-SUFFIX`."""
        delete_owned_files(directory, OUTPUT_PATTERN)
        if os.path.lexists(directory):
            directory.rename(directory.with_name(f"{directory.name}.kept-{os.urandom(4).hex()}"))

    @contextmanager
    def lock_shared(self) -> Iterator[None]:
        """Acquire a shared lock, which blocks clearing of the store."""
        path = self.root / "users" / os.urandom(8).hex()
        with ExitStack() as stack:
            stack.callback(path.unlink, missing_ok=True)
            with self.get_lock("clearing"):
                stack.enter_context(FileLock(path))
            yield

    @contextmanager
    def lock_exclusively(self) -> Iterator[None]:
        """Acquire the exclusive lock; raise `UserError` if a study is running."""
        with self.get_lock("clearing"):
            for path in list_entries(self.root / "users", "[0-9a-f]{16}"):
                if is_lock_held(path):
                    raise UserError(
                        f"A study is running in {self.root}; clear the store when it has finished."
                    )
                path.unlink(missing_ok=True)
            yield
