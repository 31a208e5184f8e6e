"""DOTA: `x1 y1 ... x4 y4 class [difficult]` on each line. An object's box is its polygon's extent."""

import re
from collections.abc import Iterable, Sequence
from functools import partial

from fsodbench.data.formats.rows import Parser, Row, compute_extent, parse_flag, parse_lines, parse_numbers
from fsodbench.data.names import strip_separators

LINE_PATTERN = re.compile(r"imagesource:|gsd:|(?:[-+\d.e]+\s+){8}\S*[^-+\d.,e\s]")
VERSION_1_5 = "dota-v1.5"
_HEADER_PATTERN = re.compile(r"[A-Za-z][A-Za-z _]*:")
_FLAG_PATTERN = re.compile(r"\d+(\.0*)?|true|false", re.IGNORECASE)
_VERSION_PATTERN = re.compile(r"(?:dota|labeltxt)[-_ ]?v?(\d)[._](\d)", re.IGNORECASE)


def is_version_1_5(label_files: Sequence[str], classes: Iterable[str]) -> bool:
    """Whether labels use the class that v1.5 added, or the last version in their path is 1.5."""
    versions = (_VERSION_PATTERN.findall(file)[-1:] for file in label_files)
    return "containercrane" in map(strip_separators, classes) or [("1", "5")] in versions


def _parse_row(line: str) -> Row | None:
    if _HEADER_PATTERN.match(line):
        return None
    fields = line.split()
    if len(fields) < 9:
        raise ValueError("expected eight coordinates, a class and an optional difficult flag")
    flag = fields.pop() if len(fields) > 9 and _FLAG_PATTERN.fullmatch(fields[-1]) else "0"
    return " ".join(fields[8:]), compute_extent(parse_numbers(fields[:8])), parse_flag(flag)


PARSER = Parser(partial(parse_lines, parse_row=_parse_row))
