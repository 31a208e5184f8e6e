"""Overwrite protection: checksums that distinguish unmodified fsodbench output from other files."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

from fsodbench.data.files import format_truncated_list
from fsodbench.data.output_manifest import read_unmodified_outputs
from fsodbench.errors import DataError

OVERWRITE_HINT = "choose another path, or pass --overwrite"
CHECKSUM_PLACEHOLDER = "fsodbench-sha256:" + "0" * 64
_CHECKSUM_PATTERN = re.compile(rb"fsodbench-sha256:[0-9a-f]{64}")


def embed_checksum(content: bytes) -> bytes:
    """`content` with its SHA-256 in place of the first `CHECKSUM_PLACEHOLDER`."""
    checksum = f"fsodbench-sha256:{hashlib.sha256(content).hexdigest()}"
    return content.replace(CHECKSUM_PLACEHOLDER.encode(), checksum.encode(), 1)


def _has_valid_checksum(content: bytes) -> bool:
    template, count = _CHECKSUM_PATTERN.subn(CHECKSUM_PLACEHOLDER.encode(), content, count=1)
    return count == 1 and embed_checksum(template) == content


def check_output_file(path: Path, *, overwrite: bool = False) -> None:
    """Raise unless `path` is absent, empty, unmodified since `embed_checksum`, or `overwrite` is set."""
    if not path.exists():
        return
    if not path.is_file():
        raise DataError(f"{path} is not a regular file; choose another path.")
    if not overwrite and path.stat().st_size and not _has_valid_checksum(path.read_bytes()):
        raise DataError(f"{path} exists and is not unmodified fsodbench output; {OVERWRITE_HINT}.")


def check_not_input(output_paths: Iterable[Path], input_paths: Iterable[Path]) -> None:
    """Raise if an output is one of the command's inputs. `overwrite` never permits that."""
    if existing := {path.resolve() for path in output_paths if path.exists()}:
        for path in input_paths:
            if path.resolve() in existing:
                raise DataError(f"The output would replace the input {path}; choose another path.")


def check_output_directory(directory: Path, names: Iterable[str], *, overwrite: bool = False) -> None:
    """Raise if writing `names` would replace a file that is not unmodified output, without `overwrite`."""
    if directory.exists() and not directory.is_dir():
        raise DataError(f"{directory} is a file, but this output needs a directory.")
    if overwrite:
        return
    unmodified = read_unmodified_outputs(directory)
    if conflicts := [name for name in names if name not in unmodified and (directory / name).exists()]:
        raise DataError(
            f"Writing to {directory} would replace {format_truncated_list(conflicts, 3)}; {OVERWRITE_HINT}."
        )
