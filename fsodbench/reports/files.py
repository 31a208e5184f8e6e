"""Overwrite an earlier report, preserving every file that a user wrote or edited."""

import hashlib
import json
import re
from collections.abc import Mapping
from itertools import count
from pathlib import Path

from fsodbench.data.files import write_file
from fsodbench.errors import UserError

_PAGE_NAMES = ("heatmaps/index.html", "index.html")
_GENERATOR_TAG = '<meta name="generator" content="fsodbench">'
_NAME_PATTERN = r"(?:tables|figures|heatmaps/figures)/\w+\.\w+"
_LINK_PATTERN = re.compile(rf'<a href="(?:\.\./)?({_NAME_PATTERN})">')
_MANIFEST_PATTERN = re.compile(r"<!-- checksums: (\{[^\n]*\}) -->\n")
_PAGE_KEY = "page"  # The manifest's entry for the page itself, without the manifest.


def write_report_files(directory: Path, files: Mapping[str, bytes], pages: Mapping[str, str]) -> None:
    """Write `files` and `pages`, by relative path, and delete the earlier report's other files.

    Each page ends with the checksums of the files that it links to. A file without a matching checksum is
    copied to `archive/report-N` before it is overwritten or deleted.
    """
    unmodified, unverifiable = _classify_earlier_files(directory)
    contents = {**files, **{name: _append_manifest(page, files) for name, page in pages.items()}}
    backup_directories = (directory / "archive" / f"report-{number}" for number in count(1))
    backup_directory = next(path for path in backup_directories if not path.exists())
    for name in (contents.keys() | unverifiable) - unmodified:
        path = directory / name
        if path.is_file() and (old_content := path.read_bytes()) != contents.get(name):
            write_file(backup_directory / name, old_content)
    for name, content in contents.items():
        write_file(directory / name, content)
    for name in (unmodified | unverifiable) - contents.keys():
        (directory / name).unlink(missing_ok=True)


def has_report_page(directory: Path) -> bool:
    path = directory / "index.html"
    return path.is_file() and _GENERATOR_TAG.encode() in path.read_bytes()


def _compute_checksum(content: bytes) -> str:
    """Line endings are normalised, because git can convert them on checkout."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:12]


def _append_manifest(page: str, files: Mapping[str, bytes]) -> bytes:
    checksums = {
        name: _compute_checksum(files[name]) for name in sorted(set(_LINK_PATTERN.findall(page)) & set(files))
    }
    checksums[_PAGE_KEY] = _compute_checksum(page.encode())
    return f"{page}<!-- checksums: {json.dumps(checksums)} -->\n".encode()


def _classify_earlier_files(directory: Path) -> tuple[set[str], set[str]]:
    """Return the earlier report's files whose checksum matches, and those without a recorded checksum."""
    unmodified = set[str]()
    unverifiable = set[str]()
    for page_name in _PAGE_NAMES:
        if not (path := directory / page_name).exists():
            continue
        page = path.read_text(encoding="utf-8", errors="replace")
        if _GENERATOR_TAG not in page:
            if page_name == "index.html":
                raise UserError(
                    f"{path} was not written by fsodbench; move or delete it, then write the report again."
                )
            continue
        if not (manifest := _MANIFEST_PATTERN.search(page)):  # Version 0.1.0 wrote no checksums.
            unmodified.add(page_name)
            unverifiable.update(_LINK_PATTERN.findall(page))
            continue
        checksums = dict(re.findall(rf'"({_NAME_PATTERN}|{_PAGE_KEY})": "(\w+)"', manifest[1]))
        if checksums.pop(_PAGE_KEY, None) == _compute_checksum(page.replace(manifest[0], "").encode()):
            unmodified.add(page_name)
        unmodified |= {
            name
            for name, checksum in checksums.items()
            if (directory / name).is_file() and _compute_checksum((directory / name).read_bytes()) == checksum
        }
    return unmodified, unverifiable
