"""Reading and writing data files within stated limits."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

import msgspec

from fsodbench.errors import DataError

MAX_PIXELS = 500_000_000
MAX_JSON_BYTES = 2 * 2**30
MAX_LIST_BYTES = 128 * 2**20
MAX_LABEL_BYTES = 16 * 2**20  # One image's labels.
MAX_YAML_BYTES = 2**20
MAX_NESTING = 100
MAX_FILES = 5_000_000


class LimitError(DataError):
    """Input exceeds a limit. It aborts the read, whereas a corrupt file is only reported."""


def read_bytes(path: Path | str, max_bytes: int = MAX_LABEL_BYTES) -> bytes:
    """A file's content. Raises `LimitError` if it exceeds `max_bytes`."""
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123  (a Path costs more than a small read)
        size = os.fstat(file.fileno()).st_size
        if size > max_bytes:
            raise LimitError(f"{path} is {size / 2**20:,.1f} MiB; the limit is {max_bytes // 2**20:,} MiB.")
        return file.read() if size else file.read(max_bytes)


def read_text(path: Path | str, max_bytes: int = MAX_LABEL_BYTES) -> str:
    """UTF-8 text, with or without a byte-order mark."""
    try:
        return read_bytes(path, max_bytes).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8.") from None


def read_lines(path: Path | str, max_bytes: int = MAX_LABEL_BYTES) -> list[tuple[int, str]]:
    """The non-blank lines, stripped, with their 1-based line numbers."""
    lines = enumerate(read_text(path, max_bytes).splitlines(), start=1)
    return [(number, text) for number, line in lines if (text := line.strip())]


def read_json[T](path: Path | str, schema: type[T]) -> T:
    """Decode JSON as `schema`. Fields outside `schema`, such as masks, are skipped."""
    text = read_text(path, MAX_JSON_BYTES)
    try:
        return msgspec.json.decode(text, type=schema, strict=False)
    except msgspec.ValidationError as error:
        raise DataError(f"{path} does not match the expected JSON schema: {error}.") from None
    except msgspec.DecodeError as error:
        location = ""
        if match := re.search(r"byte (\d+)", str(error)):
            start = len(text[: int(match[1])].encode()[: int(match[1])].decode(errors="ignore"))
            line = text.count("\n", 0, start) + 1
            location = f" on line {line}, at {text[start : start + 20]!r}"
        raise DataError(f"{path} is not valid JSON{location}: {error}.") from None
    except RecursionError:
        raise LimitError(f"{path} is nested more than {MAX_NESTING} levels deep.") from None


def write_file(path: Path, content: bytes) -> None:
    """Replace `path` atomically. A symbolic link at `path` is replaced, not followed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def format_error_without_path(error: DataError, path: object) -> str:
    """The message of `error` without `path`, for a `Problem`, which has a separate `file` field."""
    return str(error).replace(f"{path} ", "The file ", 1)


def format_truncated_list(items: Iterable[object], max_items: int = 5) -> str:
    """Join the first `max_items` items and append a count of the rest."""
    texts = [str(item) for item in items]
    return ", ".join(texts[:max_items]) + (
        f" and {len(texts) - max_items:,} more" if len(texts) > max_items else ""
    )
