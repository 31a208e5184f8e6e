"""NWPU VHR-10: `(x1,y1),(x2,y2),class` on each line, with classes numbered from 1."""

import re
from functools import partial

from fsodbench.data.catalog import NWPU_CLASSES
from fsodbench.data.formats.rows import Parser, Row, parse_lines, parse_numbers

LINE_PATTERN = re.compile(r"\(\s*[-\d.]+\s*,\s*[-\d.]+\s*\)\s*,\s*\(")
_ROW_PATTERN = re.compile(r"\(([^,()]+),([^,()]+)\),\(([^,()]+),([^,()]+)\),(\d{1,2})(?:\.0*)?")


def _parse_row(line: str) -> Row:
    match = _ROW_PATTERN.fullmatch(re.sub(r"\s*([(),])\s*", r"\1", " ".join(line.split())))
    if not match or not 1 <= int(match[5]) <= len(NWPU_CLASSES):
        raise ValueError("expected (x1,y1),(x2,y2),class with a class from 1 to 10")
    x1, y1, x2, y2 = parse_numbers(match.groups()[:4])
    return NWPU_CLASSES[int(match[5]) - 1], (x1, y1, x2, y2), False


PARSER = Parser(
    partial(parse_lines, parse_row=_parse_row), {name: i for i, name in enumerate(NWPU_CLASSES, start=1)}
)
