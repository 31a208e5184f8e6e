"""Types and helpers for the formats that have one label file per image."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from fsodbench.data.files import read_lines

Box = tuple[float, float, float, float]
Row = tuple[str, Box, bool]  # Class name, box, difficult.


@dataclass(slots=True)
class LabelFile:
    """One image's annotations."""

    rows: list[Row] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    errors: list[tuple[int | None, str]] = field(default_factory=list)
    width: int = 0
    height: int = 0
    image_name: str = ""
    scores: list[str | None] = field(default_factory=list)  # For each row of a VOC file, its `<score>`.


@dataclass(frozen=True)
class Parser:
    """The parser of one format's label files."""

    parse_file: Callable[[str], LabelFile]
    category_ids: dict[str, str | int] = field(default_factory=dict)  # Empty unless classes are predefined.
    fractional: bool = False
    category_id_aliases: dict[str | int, str | int] = field(default_factory=dict)


def parse_lines(path: str, parse_row: Callable[[str], Row | None]) -> LabelFile:
    """Parse a text file with one object per line. `parse_row` raises `ValueError` for an invalid line."""
    parsed = LabelFile()
    for line_number, line in read_lines(path):
        try:
            row = None if line.startswith("#") else parse_row(line)
        except ValueError as error:
            parsed.errors.append((line_number, f"{line[:60]!r} cannot be read: {error}."))
            continue
        if row is not None:
            parsed.rows.append(row)
            parsed.lines.append(line_number)
    return parsed


def parse_numbers(texts: Sequence[str]) -> list[float]:
    """Parse `texts` as finite numbers, or raise `ValueError`."""
    try:
        values = list(map(float, texts))
    except ValueError:
        raise ValueError("coordinates must be numbers, with a point for decimals") from None
    if not math.isfinite(sum(values)):
        raise ValueError("coordinates must be finite")
    return values


def parse_optional_number(value: object) -> float | None:
    """Parse a number, boolean or string as a finite float. Return None for any other value."""
    try:
        number = float(value) if isinstance(value, int | float | str) else math.nan
    except (ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def parse_flag(value: object) -> bool:
    """Whether a field such as `iscrowd` or `difficult` is set: a non-zero number, `true` or `yes`."""
    if not value or value == "0":
        return False
    return bool(parse_optional_number(value)) or str(value).strip().lower() in ("true", "yes")


def compute_extent(points: Sequence[float]) -> Box:
    """Return the bounding box of a polygon `x1 y1 x2 y2 ...`."""
    xs, ys = points[0::2], points[1::2]
    return min(xs), min(ys), max(xs), max(ys)
