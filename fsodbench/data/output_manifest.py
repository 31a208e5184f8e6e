"""The manifest of an output directory: the checksum of each file that fsodbench wrote there."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fsodbench.data.files import MAX_LIST_BYTES, read_text, write_file

MANIFEST_NAME = ".fsodbench-output"  # A header line, then "SHA256 NAME" for each file written by fsodbench.
_MANIFEST_HEADER, _MANIFEST_V1_HEADER = "format version 2", "format version 1"


def read_unmodified_outputs(directory: Path) -> dict[str, str]:
    """The SHA-256, by file name, of each file in the directory's manifest that is unmodified."""
    manifest = directory / MANIFEST_NAME
    if not manifest.is_file():
        return {}
    header, *lines = read_text(manifest, MAX_LIST_BYTES).split("\n")
    if header == _MANIFEST_V1_HEADER:  # Names only, so the modification time decides.
        paths, written_ns = (directory / name for name in lines), manifest.stat().st_mtime_ns
        return {
            path.name: _hash_file(path)
            for path in paths
            if path.is_file() and path.stat().st_mtime_ns <= written_ns
        }
    entries = ((checksum, directory / name) for checksum, _, name in (line.partition(" ") for line in lines))
    return {
        path.name: checksum for checksum, path in entries if path.is_file() and _hash_file(path) == checksum
    }


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def record_outputs(directory: Path) -> Iterator[Callable[[str, bytes], None]]:
    """Yield `write_output(name, content)`. On exit, even by an exception, its files enter the manifest."""
    checksums = read_unmodified_outputs(directory)

    def write_output(name: str, content: bytes) -> None:
        write_file(directory / name, content)
        checksums[name] = hashlib.sha256(content).hexdigest()

    try:
        yield write_output
    finally:
        lines = [_MANIFEST_HEADER, *(f"{checksums[name]} {name}" for name in sorted(checksums))]
        write_file(directory / MANIFEST_NAME, "\n".join(lines).encode())
